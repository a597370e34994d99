//! The client's examples, as real processes.

use rustix::process::Signal;
use trunkline_tests::{Cluster, Process, build_cli_command, find_program, run_command};

/// Class S, as NASA published it.
const REFERENCE_SUMS: [f64; 2] = [-3.247_834_652_034_74e3, -6.958_407_078_382_297e3];

#[track_caller]
fn assert_reference_sums(output: &str) {
    let line = output.lines().find_map(|line| line.strip_prefix("sums: ")).expect(output);
    let sums: Vec<f64> = line.split(' ').map(|sum| sum.parse().unwrap()).collect();
    assert!((0..2).all(|axis| (sums[axis] / REFERENCE_SUMS[axis] - 1.0).abs() < 1e-8), "{output}");
    assert!(output.contains("Gaussian pairs: 13176389 "), "{output}");
}

fn run_ep(options: &[&str]) -> String {
    run_command(
        build_cli_command(&["run"]).args(options).arg("--").arg(find_program("ep")).arg("S"),
    )
    .expect_success()
}

#[test]
fn ep_matches_reference_sums_for_any_rank_count() {
    for ranks in ["1", "7", "64"] {
        assert_reference_sums(&run_ep(&["-n", ranks]));
    }
}

#[test]
#[ignore = "it is slow; `make test-long` runs it"]
fn ep_matches_reference_sums_on_2048_ranks() {
    assert_reference_sums(&run_ep(&["-n", "2048"]));
}

#[test]
fn ep_matches_reference_sums_across_nodes() {
    assert_reference_sums(&run_ep(&["-n", "23", "--nodes", "5"]));
}

#[test]
fn halo_result_is_independent_of_placement() {
    let cluster = Cluster::start(2, &[]);
    let run_halo = |job, counts: &[usize]| {
        let output =
            cluster.launch_job(job, counts, find_program("halo"), &["9", "50"]).expect_success();
        output.lines().last().unwrap().to_owned()
    };
    let single_rank_result = run_halo("alone", &[1]);
    assert!(
        single_rank_result.starts_with("after 50 steps: mean temperature 2"),
        "{single_rank_result}"
    );
    assert_eq!(run_halo("spread", &[3, 4]), single_rank_result);
}

#[test]
fn all_ranks_fail_when_one_is_killed() {
    let cluster = Cluster::start(2, &[]);
    let mut ranks =
        cluster.launch_job("killed", &[3, 3], find_program("halo"), &["64", "4000000000"]).0;
    ranks[0].wait_for_output("halo: 64 rows", 1);
    ranks.remove(4).send_signal(Signal::KILL);
    let errors: Vec<_> = ranks.into_iter().map(|rank| rank.wait().expect_failure()).collect();
    let names_killed_rank = |error: &String| error.contains("rank 4 has died");
    // A rank that waits for a neighbour's row may first see that neighbour exit.
    let is_expected = |error| names_killed_rank(error) || error.contains(" has left");
    assert!(errors.iter().any(names_killed_rank) && errors.iter().all(is_expected), "{errors:?}");
}

#[test]
fn block_store_survives_client_kills() {
    let cluster = Cluster::start(2, &[]);
    let start_block_store = |node: usize, arguments: &[&str]| {
        Process::start(
            cluster.nodes[node].build_command(find_program("block_store")).args(arguments),
        )
    };
    let mut server = start_block_store(0, &["serve"]);
    server.wait_for_output("serving", 1);
    let host = cluster.get_root_address().to_string();
    for (round, node) in [0, 1, 1, 0].into_iter().enumerate() {
        let mut killed_client = start_block_store(node, &["read", "1000000000", &host]);
        killed_client.wait_for_output("reading", 1);
        let surviving_client = start_block_store(1 - node, &["read", "40", &host]);
        killed_client.send_signal(Signal::KILL);
        assert!(surviving_client.wait().expect_success().contains("read and checked 640 blocks"));
        server.wait_for_output("has died", round + 1);
        server.wait_for_output("has left", round + 1);
    }
    assert!(server.is_running());
}
