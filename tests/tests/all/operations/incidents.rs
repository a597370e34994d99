//! The common incidents of an MPI job on three nodes, each diagnosed by one command.

use std::path::PathBuf;

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{Network, Node, Process, run_command, wait_until};

use super::{
    ALL_HOSTS, find_row, find_sample, run_cli, scrape_metrics, start_hosts, wait_for_output,
};

const JOB: &str = "solver";
const SLURM_JOB: &str = "4711";

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Env,
    Exec,
}

/// A running scenario of `incidents.c`.
struct Incident {
    launcher: Process,
    stop_file: PathBuf,
    mpi_cluster: MpiCluster,
    network: Network,
}

impl Incident {
    fn start(
        mpi: Mpi,
        mode: Mode,
        rank_counts: [usize; 3],
        scenario: &str,
        settings: &[&str],
    ) -> Self {
        let (network, cluster) = start_hosts(settings);
        let mpi_cluster = MpiCluster::from_cluster(cluster);
        // The launchers do not see the Slurm job, which they would try to use.
        let variables = [format!("TRUNKLINE_JOB={JOB}"), format!("SLURM_JOB_ID={SLURM_JOB}")];
        let variables = variables.each_ref().map(String::as_str);
        let mut command = match mode {
            Mode::Exec => mpi_cluster.build_exec_launcher(mpi, rank_counts, &variables),
            Mode::Env => mpi_cluster.build_launcher(mpi, rank_counts),
        };
        if mode == Mode::Env {
            command.arg("env").args(variables);
        }
        let stop_file = mpi_cluster.directory().join("stop");
        command.arg(mpi_cluster.compile_program(mpi, "incidents")).arg(scenario).arg(&stop_file);
        let mut launcher = Process::start(&mut command);
        launcher.wait_for_output("started", 1);
        Self { launcher, stop_file, mpi_cluster, network }
    }

    fn get_node(&self, index: usize) -> &Node {
        &self.mpi_cluster.cluster.nodes[index]
    }

    fn scrape_metrics(&self, index: usize) -> String {
        scrape_metrics(&self.network, &self.mpi_cluster.cluster, index)
    }

    /// Repeats `status --job` on a node until its last line starts with `expected`.
    #[track_caller]
    fn wait_for_conclusion(&self, node: usize, job: &str, expected: &str) -> String {
        wait_for_output(self.get_node(node), &["status", "--job", job], |text| {
            let conclusion = text.lines().last().and_then(|line| line.strip_prefix("Conclusion: "));
            conclusion.is_some_and(|conclusion| conclusion.starts_with(expected))
        })
    }

    /// Lets the job end, and returns its one summary on the first node.
    fn finish(self) -> String {
        std::fs::write(&self.stop_file, "").unwrap();
        self.launcher.wait().expect_success();
        let node = &self.mpi_cluster.cluster.nodes[0];
        wait_until("the summary is logged", || node.read_log().contains(&format!("job=\"{JOB}\"")));
        let log = node.read_log();
        let summaries =
            log.lines().filter(|line| line.contains("a job has ended") && line.contains(JOB));
        let [summary] = Vec::from_iter(summaries)[..] else { panic!("{log}") };
        summary.to_owned()
    }
}

fn check_stuck_rank(mpi: Mpi, mode: Mode) {
    let incident = Incident::start(mpi, mode, [2, 1, 1], "stuck", &[]);
    // Under Open MPI, gamma has no trunk to beta.
    let text = incident.wait_for_conclusion(2, JOB, "ranks 0-1, 3 wait for rank 2 (beta, pid ");
    assert!(text.contains("which has not waited in an MPI call for"), "{text}");
    assert!(text.contains("in Slurm job 4711. MPI ranks: 4. Nodes: 3."), "{text}");
    for (rank, host, state) in
        [("0", "alpha", "waiting"), ("2", "beta", "computing"), ("3", "gamma", "waiting")]
    {
        let row = find_row(&text, rank);
        assert_eq!([row[1], row[3]], [host, state], "{text}");
    }
    if mpi == Mpi::Mpich {
        assert_eq!(find_row(&text, "1").last(), Some(&"a message from rank 2"), "{text}");
    }

    let user = run_command(std::process::Command::new("id").arg("-un")).expect_success();
    let (user, status) = (user.trim(), run_cli(incident.get_node(0), &["status"]));
    assert_eq!(
        find_row(&status, JOB)[1..6],
        [user, SLURM_JOB, "running", "2 of 4", "0-1"],
        "{status}"
    );
    assert!(status.contains("Jobs: 1,") && !status.contains("collectives"), "{status}");
    let scrape = incident.scrape_metrics(0);
    let labels = [
        r#"job_name="solver""#,
        &format!("user=\"{user}\""),
        r#"slurm_job="4711""#,
        r#"kind="mpi""#,
    ];
    assert_eq!(find_sample(&scrape, &labels), 1.0);
    let counts = ["job_size", "job_ranks", "job_missing_ranks"];
    assert_eq!(counts.map(|name| find_sample(&scrape, &[name])), [4.0, 2.0, 0.0]);
    let summary = incident.finish();
    for field in [
        &format!("user=\"{user}\""),
        "slurm_job=4711",
        "ranks=4",
        r#"host="alpha""#,
        r#"local_ranks="0-1""#,
    ] {
        assert!(summary.contains(field), "no {field} in {summary}");
    }
}

#[test]
fn stuck_rank_is_named_for_open_mpi_4_under_env() {
    check_stuck_rank(Mpi::OpenMpi4, Mode::Env);
}

#[test]
fn stuck_rank_is_named_for_open_mpi_5_under_exec() {
    check_stuck_rank(Mpi::OpenMpi5, Mode::Exec);
}

#[test]
fn stuck_rank_is_named_for_mpich_under_env() {
    check_stuck_rank(Mpi::Mpich, Mode::Env);
}

#[test]
fn deadlock_is_named_and_eviction_ends_the_job() {
    let incident = Incident::start(Mpi::Mpich, Mode::Exec, [1, 1, 1], "deadlock", &[]);
    let text = incident.wait_for_conclusion(1, SLURM_JOB, "probable deadlock");
    let cycle = "rank 0 waits for rank 1, which waits for rank 2, which waits for rank 0.";
    assert!(text.contains(cycle), "{text}");
    let text = run_cli(incident.get_node(1), &["evict", SLURM_JOB]);
    assert!(text.contains("from beta, alpha, gamma."), "{text}");
    incident.launcher.wait().expect_failure();
    for node in &incident.mpi_cluster.cluster.nodes {
        wait_until("the node has no job", || node.get_status()["job_count"] == 0);
    }
}

fn check_lossy_link(mpi: Mpi, mode: Mode, settings: &[&str]) -> Incident {
    let incident = Incident::start(mpi, mode, [1, 1, 1], "stream", settings);
    for (host, source) in [(0, 2), (2, 0)] {
        let source = Network::get_bridged_address(source);
        let expression = format!("ip saddr {source} numgen random mod 100 < 3");
        incident.network.hosts[host].add_filter("loss", &expression);
    }
    let expected = "the link between alpha and gamma is degraded (at ";
    let text = incident.wait_for_conclusion(1, JOB, expected);
    assert!(
        text.contains("% retransmitted") && text.matches("the link between").count() == 2,
        "{text}"
    );
    incident
}

#[test]
fn lossy_link_under_a_trunk_is_named_in_status_top_metrics_and_log() {
    let incident = check_lossy_link(Mpi::OpenMpi5, Mode::Env, &["direct_connections=0"]);
    let (alpha, beta) = (incident.get_node(0), incident.get_node(1));
    for arguments in [&["status"][..], &["top", "--interval=100ms"]] {
        let text = wait_for_output(alpha, arguments, |text| {
            find_row(text, "gamma").concat().contains("packet loss")
        });
        let row = find_row(&text, "beta").join(" ");
        assert!(row.contains("% ") && !row.contains("loss"), "{text}");
    }
    for command in ["status", "top"] {
        wait_for_output(beta, &[command, "--hosts", ALL_HOSTS], |text| {
            text.contains("warning: the link between alpha and gamma is degraded")
        });
    }
    let scrape = incident.scrape_metrics(0);
    assert!(find_sample(&scrape, &["trunk_retransmissions_total", r#"peer="gamma""#]) >= 10.0);
    assert!(find_sample(&scrape, &["trunk_round_trip_seconds", r#"peer="gamma""#]) > 0.0);
    assert!(find_sample(&scrape, &["rail_retransmissions_total", r#"rail="eth0""#]) >= 10.0);
    assert_eq!(find_sample(&scrape, &["trunk_degraded", r#"peer="beta""#]), 0.0);
    wait_until("the metric names the link", || {
        find_sample(&incident.scrape_metrics(0), &["trunk_degraded", r#"peer="gamma""#]) == 1.0
    });
    assert!(alpha.read_log().contains("the link to gamma is degraded: packet loss"));
    incident.finish();
}

#[test]
fn lossy_link_under_direct_connections_is_named() {
    let incident = check_lossy_link(Mpi::Mpich, Mode::Exec, &[]);
    let status = incident.get_node(0).get_status();
    let trunk = status["trunks"].as_array().unwrap().iter().find(|trunk| trunk["host"] == "gamma");
    assert!(trunk.unwrap()["direct_sent_bytes"].as_u64() > Some(0), "{status}");
    assert!(trunk.unwrap()["health"]["round_trip_seconds"].as_f64() > Some(0.0), "{status}");
    incident.finish();
}

#[test]
fn job_that_moves_its_data_by_get_is_first_in_top() {
    let incident = Incident::start(Mpi::OpenMpi5, Mode::Exec, [1, 1, 1], "get", &[]);
    // This job sends more messages, and far fewer bytes.
    let [mut sender, mut receiver] =
        [0, 1].map(|node| incident.mpi_cluster.cluster.open_endpoint(node, "chat"));
    let peer = sender.connect(&receiver.address()).unwrap();
    for hosts in [&["--hosts", ALL_HOSTS][..], &[]] {
        let arguments = [&["top", "--interval=300ms", "--count=1000"], hosts].concat();
        let top = Process::start(&mut incident.get_node(0).build_cli_command(&arguments));
        wait_until("the job is first, with its rate", || {
            sender.send(peer, 0, &[0u8; 8192]).unwrap();
            receiver.recv(trunkline::Source::Any, 0, &mut [0u8; 8192]).unwrap();
            top.stdout().split("HELD BACK\n").skip(1).any(|rows| {
                let row = find_row(rows.lines().next().unwrap_or_default(), JOB);
                let ranks = if hosts.is_empty() { "1 of 3" } else { "3 of 3" };
                row.get(3) == Some(&ranks) && row.get(7).is_some_and(|rate| rate.ends_with("MiB"))
            })
        });
    }
    // The first exchange accounts for 2 MiB.
    let get_traffic = |node, direction: &str| {
        find_sample(&incident.scrape_metrics(node), &["job_traffic_bytes_total", JOB, direction])
    };
    wait_until("both ends count the gets", || {
        get_traffic(0, "received").min(get_traffic(2, "sent")) > 8e6
    });
    drop((sender, receiver));
    incident.finish();
}
