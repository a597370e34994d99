//! The allocator, through the cases of `allocator.c`.

use std::process::Command;

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{Process, for_each_mpi, run_command};

const ONE_NODE: [usize; 2] = [2, 0];
const TWO_NODES: [usize; 2] = [1, 1];
const TRANSFER_CASES: [&str; 6] =
    ["reuse", "fresh_buffers", "slices", "adjacent_transfers", "other_memory", "windows"];

/// The command that runs `cases`, with the statistics on.
fn build_job(
    mpi_cluster: &MpiCluster,
    mpi: Mpi,
    rank_counts: [usize; 2],
    variables: &[&str],
    cases: &[&str],
) -> Command {
    let variables = [variables, &["TRUNKLINE_STATS=1"]].concat();
    let mut launcher = mpi_cluster.build_exec_launcher(mpi, rank_counts, &variables);
    launcher.arg(mpi_cluster.compile_program(mpi, "allocator")).args(cases);
    launcher
}

/// Checks that `job` passes `cases`, and returns its standard error.
#[track_caller]
fn expect_cases(mut job: Command, cases: &[&str]) -> String {
    let output = run_command(&mut job);
    let stderr = output.stderr.clone();
    let expected: String = cases.iter().map(|case| format!("{case} passed\n")).collect();
    assert_eq!(output.expect_success(), expected);
    stderr
}

#[track_caller]
fn check_cases(mpi: Mpi, rank_counts: [usize; 2], variables: &[&str], cases: &[&str]) -> String {
    let mpi_cluster = start_cluster();
    expect_cases(build_job(&mpi_cluster, mpi, rank_counts, variables, cases), cases)
}

/// Starts services whose engines carry all large messages, as they do on RDMA.
fn start_cluster() -> MpiCluster {
    MpiCluster::start_with_settings(&["direct_connections=0"])
}

/// The sum of the event counts that follow `name` in `statistics`.
fn sum_counts(statistics: &str, name: &str) -> usize {
    let parse_count = |text: &str| text.split(' ').nth(1).unwrap().parse::<usize>().unwrap();
    statistics.split(name).skip(1).map(parse_count).sum()
}

fn transfers_between_nodes_are_correct(mpi: Mpi) {
    let statistics = check_cases(mpi, TWO_NODES, &[], &TRANSFER_CASES);
    assert!(sum_counts(&statistics, "region_transfers") > 200, "{statistics}");
    assert!(sum_counts(&statistics, "recycled") > 0, "{statistics}");
}

fn reused_buffer_is_converted_once_and_never_staged(mpi: Mpi) {
    let statistics = check_cases(mpi, TWO_NODES, &[], &["reuse"]);
    let counts = ["converted", "staged", "zero_copy"].map(|name| sum_counts(&statistics, name));
    assert_eq!(counts, [2, 0, 20], "{statistics}");
}

for_each_mpi!(
    transfers_between_nodes_are_correct,
    reused_buffer_is_converted_once_and_never_staged
);

#[test]
fn converted_buffers_are_correct_on_direct_connections() {
    let mpi_cluster = MpiCluster::start();
    let job = build_job(&mpi_cluster, Mpi::OpenMpi5, TWO_NODES, &[], &TRANSFER_CASES);
    let statistics = expect_cases(job, &TRANSFER_CASES);
    assert!(sum_counts(&statistics, ", direct") > 100, "{statistics}");
}

#[test]
fn local_ranks_read_through_a_mapping() {
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        let cases = [&TRANSFER_CASES[..], &["realloc", "mapping_calls", "fork"]].concat();
        let statistics = check_cases(mpi, ONE_NODE, &[], &cases);
        assert!(sum_counts(&statistics, "mapped_reads") > 100, "{statistics}");
    }
}

#[test]
fn converted_memory_behaves_as_private_memory() {
    let cases =
        ["fork", "system", "realloc", "alignment", "mapping_calls", "threads", "after_finalize"];
    check_cases(Mpi::OpenMpi5, TWO_NODES, &[], &cases);
}

#[test]
fn converted_memory_outlives_the_main_thread() {
    check_cases(Mpi::Mpich, TWO_NODES, &[], &["after_main_thread"]);
}

#[test]
fn fork_does_not_deadlock_with_stream_locks() {
    check_cases(Mpi::Mpich, TWO_NODES, &[], &["stream_locks"]);
}

#[test]
fn signal_handler_can_discard_pages_and_fork_during_a_conversion() {
    check_cases(Mpi::Mpich, TWO_NODES, &[], &["signal_handlers"]);
}

#[test]
fn realloc_is_not_a_cancellation_point() {
    check_cases(Mpi::Mpich, TWO_NODES, &[], &["cancellation"]);
}

#[test]
fn memory_use_follows_the_program() {
    let cases = ["sparse_allocations", "large_buffers"];
    check_cases(Mpi::Mpich, TWO_NODES, &[], &cases);
}

#[test]
fn file_size_limit_stops_conversions() {
    let statistics = check_cases(Mpi::Mpich, TWO_NODES, &[], &["file_size_limit"]);
    assert!(statistics.contains("ulimit -f allows 1073741824 bytes"), "{statistics}");
}

#[test]
fn allocator_is_off_on_request_and_beside_another() {
    for (variable, reason) in [
        ("TRUNKLINE_ALLOCATOR=0", "TRUNKLINE_ALLOCATOR=0"),
        ("LD_PRELOAD=libjemalloc.so.2", "the program has its own allocator"),
    ] {
        let statistics = check_cases(Mpi::Mpich, TWO_NODES, &[variable], &["slices"]);
        assert!(statistics.contains(&format!("rank 1 allocator: off ({reason})")), "{statistics}");
        assert_eq!(sum_counts(&statistics, "zero_copy"), 0, "{statistics}");
    }
}

#[test]
fn transfers_continue_after_restarts_of_the_services() {
    let mut mpi_cluster = start_cluster();
    let mut job =
        Process::start(&mut build_job(&mpi_cluster, Mpi::OpenMpi5, TWO_NODES, &[], &["restart"]));
    job.wait_for_output("exchanging", 1);
    for node in &mut mpi_cluster.cluster.nodes {
        node.restart();
        let count = job.stdout().matches("exchanging").count();
        job.wait_for_output("exchanging", count + 2);
    }
    std::fs::write(mpi_cluster.directory().join("stop"), "").unwrap();
    assert!(job.wait().expect_success().ends_with("restart passed\n"));
}
