//! Bootstrap of a ranked job: many ranks, missing ranks, late services and long socket paths.

use std::process::Command;

use rustix::process::Signal;
use trunkline_tests::{Cluster, Process, build_cli_command, find_program, run_command, wait_until};

#[test]
fn concurrent_attach_of_512_clients_succeeds() {
    let cluster = Cluster::start(1, &[]);
    // Every rank blocks on standard input, so that all start together.
    let ring = find_program("ring");
    let arguments = ["-c", r#"read -r _; exec "$0" word"#, ring.to_str().unwrap()];
    assert_eq!(
        cluster.launch_job("large", &[512], "sh", &arguments).expect_success().lines().count(),
        512
    );
}

#[test]
fn missing_rank_is_reported_in_status_and_at_join_timeout() {
    let start = |cluster: &Cluster| {
        [(0, 0), (1, 1), (1, 3)].map(|(node, rank)| {
            Process::start(
                cluster
                    .build_rank_command(node, "gap", (rank, 4), find_program("ring"))
                    .arg("word"),
            )
        })
    };
    let default_cluster = Cluster::start(2, &[]);
    let _ranks = start(&default_cluster);
    wait_until("status names rank 2", || {
        default_cluster.nodes[0].get_status()["jobs"][0]["missing_ranks"] == "2"
    });
    let status = default_cluster.nodes[0].get_status();
    let host = status["host"].as_str().unwrap();
    assert_eq!(status["jobs"][0]["problem"], format!("nodes that have reported: {host}, {host}"));

    let short_timeout_cluster = Cluster::start(2, &["join_timeout=4s"]);
    for rank in start(&short_timeout_cluster) {
        let error = rank.wait().expect_failure();
        assert!(error.contains("missing ranks: 2"), "{error}");
        assert_eq!(error.matches("did not start").count(), 1, "{error}");
    }
}

#[test]
fn root_service_may_start_last() {
    let mut cluster = Cluster::start(2, &[]);
    cluster.nodes[0].stop(Signal::TERM);
    let rank = |cluster: &Cluster, rank| {
        Process::start(
            cluster.build_rank_command(rank, "late", (rank, 2), find_program("ring")).arg("word"),
        )
    };
    let first_rank = rank(&cluster, 1);
    wait_until("rank 1 has attached", || cluster.nodes[1].get_status()["endpoint_count"] == 1);
    cluster.nodes[0].restart();
    assert!(rank(&cluster, 0).wait().expect_success().starts_with("0/2"));
    assert!(first_rank.wait().expect_success().starts_with("1/2"));
}

#[test]
fn terminal_progress_lists_missing_ranks() {
    let directory = tempfile::tempdir().unwrap();
    let rank = r#"[ $TRUNKLINE_RANK != 2 ] || until [ -e go ]; do sleep 0.1; done; "$RING" word"#;
    // `script` gives the launcher a terminal.
    let mut terminal = Command::new("script");
    terminal.args(["-qec", r#"stty cols 100 rows 20; "$RUN" run -n 3 sh -c "$RANK""#, "/dev/null"]);
    terminal.envs([("RUN", find_program("trunkline")), ("RING", find_program("ring"))]);
    terminal.envs([("RANK", rank), ("TERM", "xterm"), ("SHELL", "/bin/sh")]);
    let mut terminal = Process::start(terminal.current_dir(&directory));
    terminal.wait_for_output("2/3 waiting for ranks 2", 1);
    std::fs::write(directory.path().join("go"), "").unwrap();
    assert_eq!(terminal.wait().expect_success().matches("/3 word").count(), 3);
}

#[test]
fn temporary_directory_may_exceed_socket_path_limit() {
    let parent_directory = tempfile::tempdir().unwrap();
    let directory = parent_directory.path().join("long ".repeat(40));
    std::fs::create_dir(&directory).unwrap();
    let mut launcher = build_cli_command(&["run", "-n", "3", "--nodes", "2"]);
    let output = run_command(launcher.arg(find_program("all_pairs")).env("TMPDIR", &directory))
        .expect_success();
    assert!(output.starts_with("3 ranks checked"), "{output}");
    assert_eq!(directory.read_dir().unwrap().count(), 0);
}

#[test]
fn many_endpoints_join_across_uneven_nodes() {
    let output =
        run_command(Command::new(find_program("scale")).args(["500", "70"])).expect_success();
    assert!(output.contains("500 endpoints, held by 8 processes"), "{output}");
}
