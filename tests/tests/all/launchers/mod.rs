//! Jobs under real launchers, on hosts in network namespaces.

mod mpi;
mod networks;
mod slurm;
mod slurm_site;
mod ssh;

use std::collections::BTreeSet;
use std::process::Command;

use trunkline_tests::{
    Cluster, Network, Process, build_cli_command, find_program, find_tool, run_command,
};

/// Two hosts, each with a service at the socket and port that an installed one has.
struct TestCluster {
    // Declared first, so that the services are dropped before their namespaces.
    cluster: Cluster,
    network: Network,
}

impl TestCluster {
    fn start() -> Self {
        let (network, mut cluster) = (Network::pair(), Cluster::start(0, &[]));
        for host in &network.hosts {
            cluster.add_node(
                &host.get_command_prefix(),
                &["peer_listen=[::]:7470", "metrics_listen=off"],
            );
            let socket = cluster.nodes.last().unwrap().socket.display();
            host.run_shell(&format!(
                "mkdir /run/trunkline && ln -s '{socket}' /run/trunkline/trunkline.sock && \
                 ln -s '{socket}.fds' /run/trunkline/trunkline.sock.fds"
            ));
        }
        Self { cluster, network }
    }

    /// Checks that jobs used the hosts' own services, and crossed from one to the other.
    fn check_trunk_was_used(&self) {
        for node in &self.cluster.nodes {
            let frames = &node.get_status()["trunks"][0]["frames_received"]["count"];
            assert!(frames.as_u64().is_some_and(|count| count > 0), "{}", node.get_status());
        }
    }
}

/// Runs two jobs of `size` ranks at once. `launch` starts one, given a rank's command line.
/// They must be isolated, each under its own name, which is also its label.
fn check_job_isolation(size: usize, launch: impl Fn(usize, &[&str]) -> Vec<Process>) {
    let (barrier_directory, ring) = (tempfile::tempdir().unwrap(), find_program("ring"));
    let (ring, barrier_path) = (ring.to_str().unwrap(), barrier_directory.path().to_str().unwrap());
    let jobs = [(0, "first"), (1, "second")]
        .map(|(index, token)| launch(index, &[ring, token, barrier_path, "2"]));
    let [first, second] = jobs.map(|processes| {
        let output: String =
            processes.into_iter().map(|process| process.wait().expect_success()).collect();
        let get_column = |index| -> BTreeSet<String> {
            output.lines().map(|line| line.split(' ').nth(index).unwrap().into()).collect()
        };
        assert_eq!(get_column(0), (0..size).map(|rank| format!("{rank}/{size}")).collect());
        assert_eq!(get_column(2).len(), 1, "{output}");
        assert_eq!(get_column(3), get_column(2));
        (get_column(2), get_column(3))
    });
    assert!(first.0.is_disjoint(&second.0) && first.1.is_disjoint(&second.1));
}

/// The sorted `RANK/SIZE` fields of the output of `ring`.
fn list_ranks(output: &str) -> String {
    let mut ranks: Vec<_> = output.lines().filter_map(|line| line.split(' ').next()).collect();
    ranks.sort_unstable();
    ranks.join(" ")
}

fn start_launcher(launcher: &mut Command, arguments: &[&str]) -> Vec<Process> {
    let mut process = Process::start(launcher.args(arguments));
    // MPICH's launcher dies of SIGPIPE if its input ends while its proxy exits.
    process.close_stdin();
    vec![process]
}

#[test]
fn concurrent_runs_share_a_service_and_are_isolated() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    check_job_isolation(3, |_, arguments| {
        start_launcher(&mut node.build_cli_command(&["run", "-n", "3"]), arguments)
    });
    let socket = run_command(&mut node.build_cli_command(&["run", "printenv", "TRUNKLINE_SOCKET"]))
        .expect_success();
    assert_eq!(socket.trim(), node.socket.to_str().unwrap());
}

#[test]
fn run_variables_override_the_outer_launcher() {
    let mut command = build_cli_command(&["run", "-n", "2"]);
    command.envs([("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1")]);
    let output = run_command(command.arg(find_program("ring")).arg("word")).expect_success();
    assert!(output.contains("0/2 word") && output.contains("1/2 word"), "{output}");
}

#[test]
fn torchrun_jobs_without_run_id_are_isolated() {
    let test_cluster = TestCluster::start();
    check_job_isolation(4, |job, arguments| {
        let start_worker = |rank: usize| {
            let mut command = test_cluster.network.hosts[rank / 2].build_command(arguments[0]);
            command.envs([("TORCHELASTIC_RUN_ID", "none"), ("MASTER_ADDR", "alpha")]);
            command.env("MASTER_PORT", (29500 + job).to_string()).env("RANK", rank.to_string());
            command.envs([("WORLD_SIZE", "4"), ("LOCAL_WORLD_SIZE", "2")]);
            Process::start(command.args(&arguments[1..]))
        };
        (0..4).map(start_worker).collect()
    });
    test_cluster.check_trunk_was_used();
}

#[test]
fn gforker_jobs_are_isolated() {
    let cluster = Cluster::start(1, &[]);
    check_job_isolation(3, |_, arguments| {
        let mut gforker = cluster.nodes[0].build_command(find_tool("mpich", "bin/mpiexec.gforker"));
        start_launcher(gforker.args(["-n", "3"]), arguments)
    });
}

#[test]
fn prterun_without_job_size_is_rejected() {
    let (cluster, directory) = (Cluster::start(1, &[]), tempfile::tempdir().unwrap());
    let mut prterun = cluster.nodes[0].build_command(find_tool("openmpi", "bin/prterun"));
    prterun.args(["--allow-run-as-root", "--map-by", ":oversubscribe", "--bind-to", "none"]);
    prterun.env("TMPDIR", directory.path()).args(["-n", "2"]).arg(find_program("ring")).arg("word");
    let refusal = run_command(&mut prterun).expect_failure();
    assert!(refusal.contains("does not say how many ranks"), "{refusal}");
}
