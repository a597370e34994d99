//! An MPI job of `tests/mpi/fault_traffic.c` over the provider, on two of a cluster's services.
//!
//! The launcher runs on a host of its own, so faults reach only the traffic that Trunkline carries.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Mutex;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use trunkline_proto::socket::get_handoff_socket;
use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{Cluster, Process, WAIT_TIMEOUT, poll_until};

use crate::plan::JobPlan;

/// A mpi_cluster whose own services have been stopped.
fn create_mpi_cluster() -> MpiCluster {
    let mut mpi_cluster = MpiCluster::start();
    mpi_cluster.cluster.nodes.clear();
    mpi_cluster
}

/// The program, compiled for each library when it is first needed.
pub struct MpiPrograms {
    mpi_cluster: MpiCluster,
    paths: Mutex<HashMap<String, PathBuf>>,
}

impl MpiPrograms {
    pub fn new() -> Self {
        Self { mpi_cluster: create_mpi_cluster(), paths: Mutex::default() }
    }

    fn get_path(&self, mpi: Mpi) -> PathBuf {
        let mut paths = self.paths.lock().expect("the program compiles");
        paths
            .entry(format!("{mpi:?}"))
            .or_insert_with(|| self.mpi_cluster.compile_program(mpi, "fault_traffic"))
            .clone()
    }
}

pub struct MpiJob {
    pub launcher: Process,
    /// By rank. The ranks are the launcher's children, so their ids alone could be reused.
    pidfds: HashMap<usize, OwnedFd>,
    mpi_cluster: MpiCluster,
}

impl MpiJob {
    /// Returns once every rank has completed a first allreduce, or the job has failed.
    pub fn launch(mpi: Mpi, plan: &JobPlan, cluster: &Cluster, programs: &MpiPrograms) -> Self {
        let (mpi_cluster, size) = (create_mpi_cluster(), plan.nodes.len());
        let nodes = [plan.nodes[0], plan.nodes[size - 1]];
        for (host, node) in ["alpha", "beta"].into_iter().zip(nodes) {
            let (socket, link) = (
                &cluster.nodes[node].socket,
                mpi_cluster.directory().join(host).join("trunkline.sock"),
            );
            for (socket, link) in
                [(get_handoff_socket(socket), get_handoff_socket(&link)), (socket.clone(), link)]
            {
                std::fs::remove_file(&link).unwrap();
                symlink(socket, link).unwrap();
            }
        }
        let rank_counts =
            nodes.map(|node| plan.nodes.iter().filter(|other| **other == node).count());
        let mut command = mpi_cluster.build_launcher(mpi, rank_counts);
        command
            .arg(programs.get_path(mpi))
            .args([plan.key.to_string(), u8::from(plan.has_access).to_string()]);
        let mut launcher = Process::start(command.arg(mpi_cluster.directory().join("finish")));
        let is_ready =
            |launcher: &Process| launcher.stdout().matches(" is ready\n").count() == size;
        poll_until(WAIT_TIMEOUT, || (is_ready(&launcher) || !launcher.is_running()).then_some(()));
        assert!(
            !is_ready(&launcher)
                || nodes
                    .iter()
                    .any(|&node| cluster.nodes[node].read_log().contains("a trunk is up")),
            "the first allreduce of {mpi:?} did not use Trunkline"
        );
        let parse_line = |line: &str| {
            let (rank, suffix) = line.strip_prefix("rank ")?.split_once(" in process ")?;
            let id = Pid::from_raw(suffix.strip_suffix(" is ready")?.parse().ok()?)?;
            Some((rank.parse().ok()?, pidfd_open(id, PidfdFlags::empty()).ok()?))
        };
        Self {
            pidfds: launcher.stdout().lines().filter_map(parse_line).collect(),
            launcher,
            mpi_cluster,
        }
    }

    pub fn signal_rank(&self, rank: usize, signal: Signal) {
        if let Some(pidfd) = self.pidfds.get(&rank) {
            // It fails only if the rank has exited.
            let _ = pidfd_send_signal(pidfd, signal);
        }
    }

    /// Kills a launcher whose ranks have all exited, and returns its status. Open MPI 5's can hang
    /// when several ranks abort at once.
    pub fn kill_idle_launcher(&mut self) -> Option<ExitStatus> {
        let directory = self.mpi_cluster.directory().to_string_lossy().into_owned();
        let is_rank = |command_line: &String| {
            command_line.split('\0').next().is_some_and(|program| program.contains("fault_traffic"))
                && command_line.contains(&directory)
        };
        let mut command_lines = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| std::fs::read_to_string(entry.ok()?.path().join("cmdline")).ok());
        if command_lines.any(|command_line| is_rank(&command_line)) {
            return None;
        }
        self.launcher.send_signal(Signal::KILL);
        self.launcher.wait_for_exit(WAIT_TIMEOUT)
    }

    pub fn request_finish(&self) {
        std::fs::write(self.mpi_cluster.directory().join("finish"), "").unwrap();
    }
}

impl Drop for MpiJob {
    fn drop(&mut self) {
        self.pidfds.keys().for_each(|&rank| self.signal_rank(rank, Signal::KILL));
    }
}
