//! This guest's node in a two-node cluster: its service, and its ranks of jobs that span both.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;
use trunkline_proto::grpc::StatusRequest;
use trunkline_server::ClusterKey;
use trunkline_tests::{Node, Process, Ranks, find_program, wait_until};

use crate::guest::Guest;
use crate::kernel;

pub struct GuestNode<'a> {
    pub guest: &'a Guest,
    pub node: Node,
    root: String,
    _directory: TempDir,
}

impl<'a> GuestNode<'a> {
    /// Starts a service under the emulation layer, with `transport=rdma` and listening on `eth0`
    /// unless `settings` override that.
    pub fn start(guest: &'a Guest, settings: &[&str]) -> Self {
        Self::start_with_prefix(guest, &[], settings)
    }

    /// With `variables` for the emulation layer.
    pub fn start_with_variables(
        guest: &'a Guest,
        variables: &[(&str, &str)],
        settings: &[&str],
    ) -> Self {
        let assignments =
            Vec::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}")));
        let prefix = ["env"].into_iter().chain(assignments.iter().map(String::as_str));
        Self::start_with_prefix(guest, &Vec::from_iter(prefix), settings)
    }

    pub fn start_with_prefix(guest: &'a Guest, prefix: &[&str], settings: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let [key, _] = guest.exchange_text(&ClusterKey::generate().to_text());
        let key_file = directory.path().join("cluster.key");
        fs::write(&key_file, key).unwrap();
        fs::set_permissions(&key_file, fs::Permissions::from_mode(0o600)).unwrap();
        let listen_setting = format!("peer_listen={}:0", guest.get_address(0));
        let settings = [&["transport=rdma", &listen_setting], settings].concat();
        let library = find_program("lab-tests").with_file_name("libverbs_emulation.so");
        assert!(library.exists(), "{library:?} is missing; use tests/lab/run-tests");
        let emulation = [
            "env".into(),
            format!("LD_PRELOAD={}", library.display()),
            format!("VERBS_PROFILES={}", guest.get_profile()),
            format!("VERBS_DIRECTORY={}", directory.path().display()),
        ];
        let prefix = [&emulation.each_ref().map(String::as_str), prefix].concat();
        let node = Node::start_with_prefix(&prefix, &directory.path().join("node.sock"), &settings);
        let mut root = node.peer_address.unwrap();
        if root.ip().is_unspecified() {
            root.set_ip(guest.get_address(0).parse().unwrap());
        }
        let [root, _] = guest.exchange_text(&root.to_string());
        Self { guest, node, root, _directory: directory }
    }

    /// Starts this guest's `rank_count` ranks of a job that has the same number on the other guest.
    pub fn launch_ranks(
        &self,
        job: &str,
        rank_count: usize,
        program: &Path,
        arguments: &[&str],
    ) -> Ranks {
        let start = |local_rank: usize| {
            let mut command = self.node.build_command(program);
            command.env("TRUNKLINE_JOB", job).env("TRUNKLINE_ROOT", &self.root);
            // Under emulation, oversubscribed ranks that poll starve the service.
            command.env("TRUNKLINE_WAIT", if rank_count > 1 { "block" } else { "auto" });
            command.env("TRUNKLINE_RANK", (self.guest.index * rank_count + local_rank).to_string());
            Process::start(
                command.env("TRUNKLINE_SIZE", (2 * rank_count).to_string()).args(arguments),
            )
        };
        Ranks((0..rank_count).map(start).collect())
    }

    /// Starts ranks that run `workload`, as [`rank`](crate::rank) defines it.
    pub fn start_traffic(&self, job: &str, rank_count: usize, workload: &str) -> Ranks {
        self.launch_ranks(
            job,
            rank_count,
            &find_program("lab-tests"),
            &workload.split(' ').collect::<Vec<_>>(),
        )
    }

    /// Like `start_traffic`, and waits for the first round to complete.
    #[track_caller]
    pub fn start_traffic_and_wait(&self, job: &str, rank_count: usize, workload: &str) -> Ranks {
        let mut ranks = self.start_traffic(job, rank_count, workload);
        wait_for_rounds(&mut ranks, 1);
        ranks
    }

    /// Stops `jobs` after a barrier, and asserts that they succeed.
    #[track_caller]
    pub fn finish_jobs(&self, jobs: impl IntoIterator<Item = Ranks>) {
        self.guest.wait_at_barrier();
        let mut jobs: Vec<_> = jobs.into_iter().collect();
        jobs.iter_mut().flat_map(|job| &mut job.0).for_each(Process::close_stdin);
        jobs.into_iter().for_each(|job| drop(job.expect_success()));
        self.guest.wait_at_barrier();
    }

    /// The status of the trunk to the other guest.
    pub fn get_trunk_status(&self) -> Value {
        self.node.get_status()["trunks"][0].clone()
    }

    #[track_caller]
    pub fn wait_for_transport(&self, transport: &str) {
        let is_up = || self.node.get_metric("trunkline_trunks", &[("transport", transport)]) == 1.0;
        wait_until(&format!("the trunk is on {transport}"), is_up);
    }

    /// The status of each bulk lane of that trunk.
    pub fn list_rails(&self) -> Vec<Value> {
        let status =
            self.node.call_grpc(async |mut node| node.status(StatusRequest::default()).await);
        let rails = status.unwrap().trunks.into_iter().flat_map(|trunk| trunk.bulk_lanes);
        rails.map(|rail| serde_json::to_value(rail).unwrap()).collect()
    }

    /// Waits until that trunk has `count` bulk lanes, and each has carried data.
    #[track_caller]
    pub fn wait_for_traffic_on_rails(&self, count: usize) {
        wait_until(&format!("{count} rails carry data"), || {
            let rails = self.list_rails();
            let has_traffic = |rail: &Value| rail["sent_bytes"] != 0 || rail["received_bytes"] != 0;
            rails.len() == count && rails.iter().all(has_traffic)
        });
    }

    /// The control verbs and the data-path verbs that the service has called.
    pub fn read_verbs_call_counts(&self) -> [u64; 2] {
        let bytes = fs::read(self.node.socket.with_file_name("calls")).unwrap();
        [0, 8].map(|offset| u64::from_ne_bytes(bytes[offset..][..8].try_into().unwrap()))
    }

    /// The sum of the series called `trunkline_rdma_NAME`.
    pub fn get_rdma_metric(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        self.node.get_metric(&format!("trunkline_rdma_{name}"), labels) as u64
    }

    /// A number in the status of the first port; zero if no port is usable.
    pub fn get_port_field(&self, field: &str) -> u64 {
        self.node.get_status()["rdma"]["ports"][0][field].as_u64().unwrap_or(0)
    }

    /// What the kernel has pinned for the service.
    pub fn read_pinned_bytes(&self) -> u64 {
        kernel::read_pinned_bytes(self.node.process.id())
    }
}

impl Drop for GuestNode<'_> {
    fn drop(&mut self) {
        // Stopping the service early would break the other guest's final assertions on its trunk.
        if !std::thread::panicking() {
            self.guest.wait_at_barrier();
        }
    }
}

/// Waits until a job from [`GuestNode::start_traffic`] has completed `rounds` more rounds.
#[track_caller]
pub fn wait_for_rounds(ranks: &mut Ranks, rounds: usize) {
    let completed_rounds = ranks.0[0].stdout().lines().count();
    ranks.0[0].wait_for_output("round", completed_rounds + rounds);
}
