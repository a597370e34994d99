//! Compares `trunkline plan` with a job's measured memory use.

use std::process::Command;

use serde_json::Value;
use trunkline_tests::{Cluster, build_cli_command, find_program, procfs, run_command};

fn run_plan(nodes: usize, ranks: usize) -> Value {
    let mut command = build_cli_command(&["plan", "--json", "--config", "/dev/null"]);
    command.args([format!("--nodes={nodes}"), format!("--ranks-per-node={ranks}")]);
    serde_json::from_str(&run_command(&mut command).expect_success()).unwrap()
}

/// The shared memory of one node after an exchange between all pairs of ranks.
fn measure_ring_bytes(nodes: usize, ranks: usize) -> u64 {
    let cluster = Cluster::start(nodes, &[]);
    let arguments = ["bench", "footprint", "echo measure; cat"];
    let mut job =
        cluster.launch_job("j", &vec![ranks; nodes], find_program("trunkline"), &arguments);
    job.0[0].wait_for_output("measure", 1);
    let measured_bytes = procfs::get_shared_bytes(cluster.nodes[0].process.id());
    job.expect_success();
    measured_bytes
}

#[test]
fn ring_memory_is_within_ten_percent_of_the_plan() {
    for (nodes, ranks) in [(1, 32), (2, 8), (4, 2)] {
        // A ring touches more pages while its consumer is descheduled, and the plan's expected
        // value is for consumers that keep up.
        let measured_bytes = (0..5).map(|_| measure_ring_bytes(nodes, ranks)).min().unwrap() as f64;
        let plan = run_plan(nodes, ranks);
        let mut components = plan["components"].as_array().unwrap().iter();
        let rings = components.find(|component| component["name"] == "ranks' rings").unwrap();
        let ratio = rings["expected_bytes"].as_f64().unwrap() / measured_bytes;
        assert!(
            (0.9..1.1).contains(&ratio),
            "{nodes} x {ranks}: {rings} for {measured_bytes} bytes"
        );
    }
}

#[test]
fn idle_pair_takes_no_more_memory_than_planned() {
    let mut command = Command::new(find_program("pair_memory"));
    let output = run_command(command.arg("384")).expect_success();
    let measured_bytes: Value = serde_json::from_str(&output).unwrap();
    let measured_bytes: u64 =
        ["client", "service"].iter().map(|side| measured_bytes[side].as_u64().unwrap()).sum();
    let plan = run_plan(200, 128);
    let mut components = plan["components"].as_array().unwrap().iter();
    let peers = components.find(|component| component["name"] == "ranks' peers").unwrap();
    let planned_bytes = peers["expected_bytes"].as_u64().unwrap() / (200 * 128 * 128);
    assert!(
        measured_bytes <= planned_bytes,
        "{measured_bytes} for a plan of {planned_bytes} bytes"
    );
}

#[test]
fn queue_pair_count_depends_only_on_node_count() {
    assert_eq!(
        [run_plan(256, 4), run_plan(256, 64)].map(|plan| plan["queue_pairs"].clone()),
        [765, 765]
    );
    assert_eq!(run_plan(256, 4)["per_process"]["queue_pairs"], 4 * 1020 * 2);
}
