//! The conformance suite on shared memory and on TCP. The lab runs it on verbs.

use std::process::Command;

use trunkline_tests::{Cluster, find_program, run_command};

/// Runs the suite, and returns the cluster so that its metrics can be read.
fn run_suite(ranks_per_node: &[usize], settings: &[&str], arguments: &[&str]) -> Cluster {
    let cluster = Cluster::start(ranks_per_node.len(), &[&["transport=tcp"], settings].concat());
    let output = cluster
        .launch_job("suite", ranks_per_node, find_program("conformance"), arguments)
        .expect_success();
    assert!(output.contains("conform"), "{output}");
    cluster
}

#[test]
fn shared_memory_and_tcp_conform() {
    run_suite(&[2, 1], &[], &["--light"]);
}

#[test]
#[ignore = "it is slow; `make test-long` runs it"]
fn shared_memory_and_tcp_conform_under_the_full_workload() {
    run_suite(&[2, 1], &[], &[]);
}

#[test]
fn suite_passes_with_two_engines_and_minimum_sizes() {
    let settings = [
        "engines=2",
        "eager_limit=64",
        "chunk_size=16KiB",
        "chunks_in_flight=1",
        "fast_ring_slots=4",
        "fast_ring_threshold=1",
    ];
    run_suite(&[2, 1, 1], &settings, &["--light"]);
}

#[test]
fn inboxes_conform_without_fast_rings() {
    run_suite(&[2], &["fast_ring_peers=0", "eager_limit=32KiB"], &["--light"]);
}

#[test]
#[ignore = "it is slow; `make test-long` runs it"]
fn messages_above_four_gibibytes_arrive_on_one_node_and_over_tcp() {
    // One after the other, as each takes 9 GiB.
    for ranks_per_node in [&[2][..], &[1, 1]] {
        run_suite(ranks_per_node, &[], &["above_four_gibibytes"]);
    }
}

#[test]
fn full_dev_shm_has_no_effect() {
    let fill_script = r#"mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/full &&
        ! head -c 1 /dev/zero >/dev/shm/more && exec "$@""#;
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-c", fill_script, "sh"])
        .arg(find_program("trunkline"));
    command.args(["run", "-n", "3", "--nodes", "2", "--transport", "tcp", "--"]);
    command.arg(find_program("conformance")).args([
        "--light",
        "sizes_around_thresholds",
        "puts_and_gets",
    ]);
    assert!(run_command(&mut command).expect_success().contains("2 cases conform"));
}

fn run_on_shm_and_tcp(case: &str) {
    std::thread::scope(|scope| {
        for ranks_per_node in [&[3][..], &[2, 1]] {
            scope.spawn(|| run_suite(ranks_per_node, &[], &[case]));
        }
    });
}

#[test]
fn messages_are_delivered_before_sender_exit_is_reported() {
    run_on_shm_and_tcp("exit_after_sending");
}

#[test]
fn messages_are_delivered_before_sender_close_is_reported() {
    run_on_shm_and_tcp("close_after_sending");
}

#[test]
fn pending_operations_fail_with_the_dead_rank() {
    run_on_shm_and_tcp("exit_under_waiters");
}

#[test]
fn rank_exit_is_detected_while_its_child_runs() {
    run_on_shm_and_tcp("exit_with_living_child");
}

#[test]
fn close_with_unreceived_messages_does_not_block() {
    run_on_shm_and_tcp("close_with_unreceived");
}
