//! The three MPI libraries, on hosts that are only names in one isolated network namespace.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use trunkline_proto::socket::get_handoff_socket;

use crate::{Cluster, Host, find_program, find_tool, run_command, wait_until};

/// The hosts of an [`MpiCluster`], which may have only the first two.
pub const HOSTS: [&str; 3] = ["alpha", "beta", "gamma"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's.
    OpenMpi4,
    OpenMpi5,
    Mpich,
}

impl Mpi {
    fn find_program(self, name: &str) -> PathBuf {
        match self {
            Self::OpenMpi4 => format!("/usr/bin/{name}.openmpi").into(),
            Self::OpenMpi5 => find_tool("openmpi", &format!("bin/{name}")),
            Self::Mpich => find_tool("mpich", &format!("bin/{name}")),
        }
    }

    /// The interpreter whose mpi4py uses it.
    pub fn find_python(self) -> PathBuf {
        if self == Self::OpenMpi4 { "/usr/bin/python3".into() } else { self.find_program("python") }
    }
}

/// Makes a module of three tests, one for each library, from each function that takes an [`Mpi`].
#[macro_export]
macro_rules! for_each_mpi {
    ($($test:ident),*) => {$(
        mod $test {
            use $crate::mpi::Mpi;

            #[test]
            fn open_mpi_4() {
                super::$test(Mpi::OpenMpi4);
            }

            #[test]
            fn open_mpi_5() {
                super::$test(Mpi::OpenMpi5);
            }

            #[test]
            fn mpich() {
                super::$test(Mpi::Mpich);
            }
        }
    )*};
}

/// Services, each at the default socket of its host.
pub struct MpiCluster {
    pub cluster: Cluster,
    /// The network namespace of the launchers.
    pub host: Host,
}

impl MpiCluster {
    pub fn start() -> Self {
        Self::start_with_settings(&[])
    }

    pub fn start_with_settings(settings: &[&str]) -> Self {
        // Without job labels, the counters outlast their jobs.
        let settings = [&["transport=tcp", "metrics_job_labels=false"], settings].concat();
        Self::from_cluster(Cluster::start(2, &settings))
    }

    /// The nodes of `cluster` become the [`HOSTS`], in order.
    pub fn from_cluster(cluster: Cluster) -> Self {
        for (host, node) in HOSTS.iter().zip(&cluster.nodes) {
            let link = cluster.directory().join(host).join("trunkline.sock");
            std::fs::create_dir(cluster.directory().join(host))
                .expect("the test directory is writable");
            std::os::unix::fs::symlink(&node.socket, &link).unwrap();
            std::os::unix::fs::symlink(get_handoff_socket(&node.socket), get_handoff_socket(&link))
                .unwrap();
        }
        let host = Host::create_isolated_network();
        // Open MPI 5's daemons refuse loopback. Both ends of this veth pair stay in the namespace.
        host.run_shell(
            "ip link add eth0 up type veth peer eth1 && ip link set eth1 up && \
             ip address add 10.7.0.1/24 dev eth0",
        );
        Self { cluster, host }
    }

    /// A file of `tests/mpi`.
    pub fn find_source(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("mpi").join(name)
    }

    /// The jobs' working directory.
    pub fn directory(&self) -> &Path {
        self.cluster.directory()
    }

    #[track_caller]
    pub fn compile_program(&self, mpi: Mpi, name: &str) -> PathBuf {
        let (mpicc, executable) =
            (mpi.find_program("mpicc"), self.directory().join(format!("{name}-{mpi:?}")));
        let mut command = Command::new(&mpicc);
        command.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]).args(["-O2", "-o"]).arg(&executable);
        if mpi != Mpi::OpenMpi4 {
            command.arg(format!("-Wl,-rpath,{}", mpicc.with_file_name("../lib").display()));
        }
        run_command(command.arg(Self::find_source(&format!("{name}.c")))).expect_success();
        executable
    }

    /// A command that runs after `eval "$(trunkline env)"`.
    pub fn build_provider_command(&self, command: impl AsRef<OsStr>) -> Command {
        self.build_command_after(r#"eval "$("$0" env)""#, command)
    }

    /// A command that runs after the shell command `set_up`, in which `$0` is `trunkline`.
    fn build_command_after(&self, set_up: &str, command: impl AsRef<OsStr>) -> Command {
        let mut shell = self.host.build_command("sh");
        shell.args(["-c", &format!(r#"cd "$HOSTS" && {set_up} && exec "$@""#)]);
        // Two launchers that start together race to make the same session directory.
        let session_directory =
            tempfile::tempdir_in(self.directory()).expect("the test directory is writable").keep();
        shell
            .env("HOSTS", self.directory())
            .env("TMPDIR", session_directory)
            .env_remove("XDG_RUNTIME_DIR");
        shell.arg(find_program("trunkline")).arg(command);
        shell
    }

    /// The launcher's command up to the program, with `rank_counts` ranks on the hosts.
    pub fn build_launcher<const N: usize>(&self, mpi: Mpi, rank_counts: [usize; N]) -> Command {
        Self::add_placement(
            self.build_provider_command(mpi.find_program("mpiexec")),
            mpi,
            rank_counts,
        )
    }

    /// The same on the library's own transports.
    pub fn build_native_launcher<const N: usize>(
        &self,
        mpi: Mpi,
        rank_counts: [usize; N],
    ) -> Command {
        let launcher = self.build_command_after(":", mpi.find_program("mpiexec"));
        Self::add_placement(launcher, mpi, rank_counts)
    }

    /// The same with `trunkline exec`, and without `trunkline env`. Each rank has the `NAME=VALUE`
    /// `variables` when it starts that command.
    pub fn build_exec_launcher<const N: usize>(
        &self,
        mpi: Mpi,
        rank_counts: [usize; N],
        variables: &[&str],
    ) -> Command {
        let mut launcher = self.build_native_launcher(mpi, rank_counts);
        launcher.arg("env").args(variables).arg(find_program("trunkline")).args(["exec", "--"]);
        launcher
    }

    fn add_placement<const N: usize>(
        mut launcher: Command,
        mpi: Mpi,
        rank_counts: [usize; N],
    ) -> Command {
        let (shell, rank_count) =
            (Self::find_source("remote-shell"), rank_counts.iter().sum::<usize>().to_string());
        let used_hosts = HOSTS.iter().zip(rank_counts).filter(|(_, count)| *count > 0);
        let hosts =
            used_hosts.map(|(host, count)| format!("{host}:{count}")).collect::<Vec<_>>().join(",");
        if mpi == Mpi::Mpich {
            launcher.args(["-launcher", "rsh", "-localhost", "127.0.0.1", "-launcher-exec"]);
            launcher.arg(shell).args(["-hosts", &hosts, "-n", &rank_count]);
            return launcher;
        }
        launcher.args(["--allow-run-as-root", "--bind-to", "none", "-n", &rank_count]);
        // Version 5 accepts version 4's names for these.
        launcher.args(["--host", &hosts, "--mca", "plm_rsh_no_tree_spawn", "1"]);
        launcher.args(["--mca", "plm_rsh_agent"]).arg(shell);
        launcher
    }

    /// The sum of `trunkline_job_NAME_total` over both nodes and all jobs so far.
    pub fn sum_job_counter(&self, name: &str) -> f64 {
        let name = format!("trunkline_job_{name}_total");
        self.cluster.nodes.iter().map(|node| node.get_metric(&name, &[])).sum()
    }

    /// Runs `job`, and checks by the services' counters that its messages used them.
    #[track_caller]
    pub fn check_traffic<T>(&self, spans_nodes: bool, job: impl FnOnce() -> T) -> T {
        let name = if spans_nodes { "received_messages" } else { "messages" };
        let initial_count = self.sum_job_counter(name);
        let output = job();
        self.wait_for_no_jobs();
        assert!(
            self.sum_job_counter(name) > initial_count,
            "the counter {name} stayed at {initial_count}"
        );
        output
    }

    #[track_caller]
    pub fn wait_for_no_jobs(&self) {
        let is_empty = |node: &crate::Node| node.get_metric("trunkline_jobs", &[]) == 0.0;
        wait_until("no node has a job", || self.cluster.nodes.iter().all(is_empty));
    }
}
