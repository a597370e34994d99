//! The provider's features, threads, closing and scale, through libfabric's own interface.

use std::path::{Path, PathBuf};
use std::process::Command;

use trunkline_tests::mpi::MpiCluster;
use trunkline_tests::{Process, find_program, find_tool, run_command};

/// The services of a program's two endpoints.
const SAME_NODE: [usize; 2] = [0, 0];
const DIFFERENT_NODES: [usize; 2] = [0, 1];

/// Compiles `tests/mpi/NAME.c` against libfabric.
pub(super) fn compile_fabric_program(mpi_cluster: &MpiCluster, name: &str) -> PathBuf {
    let program = mpi_cluster.directory().join(name);
    let mut compiler = Command::new("cc");
    compiler
        .arg(MpiCluster::find_source(&format!("{name}.c")))
        .arg("-o")
        .arg(&program)
        .arg("-lfabric");
    run_command(&mut compiler).expect_success();
    program
}

/// Runs `program` with the sockets of `nodes` and then `arguments`, prefixed by the command `wrapper`.
#[track_caller]
fn run_program(
    mpi_cluster: &MpiCluster,
    wrapper: &[&str],
    program: &Path,
    nodes: [usize; 2],
    arguments: &[&str],
) {
    let mut command = mpi_cluster.build_provider_command("env");
    command
        .args(wrapper)
        .arg(program)
        .args(nodes.map(|node| &mpi_cluster.cluster.nodes[node].socket));
    assert_eq!(run_command(command.args(arguments)).expect_success(), "passed\n");
}

#[track_caller]
fn run_case(name: &str, case: &str, placements: &[[usize; 2]]) {
    let mpi_cluster = MpiCluster::start();
    let program = compile_fabric_program(&mpi_cluster, name);
    for &nodes in placements {
        run_program(&mpi_cluster, &[], &program, nodes, &[case]);
    }
}

#[test]
fn control_calls_are_thread_safe_under_fi_thread_domain() {
    run_case("fabric_threads", "messages", &[SAME_NODE]);
}

#[test]
fn mrs_and_endpoints_close_concurrently() {
    run_case("fabric_threads", "windows", &[SAME_NODE]);
}

#[test]
fn close_discards_operations_to_a_stopped_peer() {
    run_case("fabric_close", "stopped_peer", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn completed_sends_are_delivered_after_close() {
    run_case("fabric_close", "completed_sends", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn close_releases_the_buffer_of_a_partial_receive() {
    run_case("fabric_close", "partial_receive", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn mr_closes_while_initiator_is_not_polling() {
    let mpi_cluster = MpiCluster::start();
    let program = compile_fabric_program(&mpi_cluster, "fabric_close");
    for nodes in [SAME_NODE, DIFFERENT_NODES] {
        // Otherwise the target would finish the write by reading the initiator's heap.
        run_program(&mpi_cluster, &["TRUNKLINE_HEAP_READS=0"], &program, nodes, &["mr_close"]);
    }
}

/// Runs a case of `fabric_arena.c` under `trunkline exec`, with engines that carry all large messages.
#[track_caller]
fn run_arena_case(case: &str, placements: &[[usize; 2]]) {
    let mpi_cluster = MpiCluster::start_with_settings(&["direct_connections=0"]);
    let program = compile_fabric_program(&mpi_cluster, "fabric_arena");
    let variable = format!("SENDER_SERVICE_PID={}", mpi_cluster.cluster.nodes[0].process.id());
    let command = find_program("trunkline");
    let wrapper = [&variable, command.to_str().unwrap(), "exec", "--"];
    for &nodes in placements {
        run_program(&mpi_cluster, &wrapper, &program, nodes, &[case]);
    }
}

#[test]
fn read_from_the_arena_survives_the_close_of_its_mr() {
    run_arena_case("mr_close", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn discarded_send_keeps_its_payload_in_the_arena() {
    run_arena_case("discarded_send", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn discarded_receive_is_detached_from_the_arena() {
    run_arena_case("discarded_receive", &[DIFFERENT_NODES]);
}

#[test]
fn virtual_addresses_reach_only_permitted_mrs() {
    let mpi_cluster = MpiCluster::start();
    let program = compile_fabric_program(&mpi_cluster, "fabric_mr");
    let preload = format!("LD_PRELOAD={}", find_tool("openmpi", "lib/libopen-pal.so.80").display());
    for nodes in [SAME_NODE, DIFFERENT_NODES] {
        run_program(&mpi_cluster, &[&preload], &program, nodes, &["virtual_addresses"]);
    }
}

#[test]
fn generic_applications_use_offsets_and_exact_keys() {
    run_case("fabric_mr", "offsets", &[SAME_NODE]);
}

#[test]
fn virtual_addresses_need_exact_keys() {
    run_case("fabric_mr", "basic_mode", &[SAME_NODE]);
}

#[test]
fn mr_can_cover_the_address_space() {
    run_case("fabric_mr", "address_space", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn counters_count_remote_accesses() {
    run_case("fabric_mr", "rma_events", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn every_api_version_is_accepted() {
    run_case("fabric_setup", "versions", &[SAME_NODE]);
}

#[test]
fn objects_enforce_their_bindings() {
    run_case("fabric_setup", "objects", &[SAME_NODE]);
}

#[test]
fn node_and_service_name_an_endpoint() {
    run_case("fabric_setup", "names", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn transfers_take_several_buffers() {
    run_case("fabric_transfers", "vectors", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn completion_levels_and_empty_writes_are_accepted() {
    run_case("fabric_transfers", "flags", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn fence_defers_later_operations_to_its_peer() {
    run_case("fabric_transfers", "fence", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn wait_descriptors_are_readable_only_after_events() {
    run_case("fabric_wait", "descriptors", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn atomics_match_c_arithmetic() {
    run_case("fabric_atomics", "arithmetic", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn atomics_check_counts_ranges_and_permissions() {
    run_case("fabric_atomics", "limits", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn injected_atomics_have_backpressure() {
    run_case("fabric_atomics", "injects", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn atomics_apply_once_and_in_order_across_restarts() {
    let mut mpi_cluster = MpiCluster::start();
    let program = compile_fabric_program(&mpi_cluster, "fabric_atomics");
    let mut command = mpi_cluster.build_provider_command(program);
    command.args(mpi_cluster.cluster.nodes.iter().map(|node| &node.socket)).arg("sequence");
    let mut process = Process::start(&mut command);
    let mut output = process.wait_for_output("batch", 1);
    for node in [0, 1, 0, 1] {
        mpi_cluster.cluster.nodes[node].restart();
        output = process.wait_for_output("batch", output.matches("batch").count() + 5);
    }
    std::fs::write(mpi_cluster.directory().join("stop"), "").unwrap();
    assert!(process.wait().expect_success().ends_with("passed\n"));
}

#[test]
fn readerr_never_writes_through_err_data() {
    run_case("fabric_close", "error_data", &[SAME_NODE]);
}

#[test]
fn memory_is_flat_under_client_churn() {
    run_case("fabric_churn", "memory", &[SAME_NODE, DIFFERENT_NODES]);
}

#[test]
fn removed_map_address_stays_invalid() {
    run_case("fabric_churn", "stale_address", &[SAME_NODE]);
}

#[test]
fn polling_never_sleeps_with_a_cpu_per_rank() {
    run_case("fabric_idle", "own_cpu", &[SAME_NODE]);
}

#[test]
fn polling_on_a_shared_cpu_sleeps_in_few_of_its_calls() {
    run_case("fabric_idle", "shared_cpu", &[SAME_NODE]);
}

#[test]
fn sixty_thousand_operations_can_be_outstanding() {
    let mpi_cluster = MpiCluster::start();
    let program = compile_fabric_program(&mpi_cluster, "fabric_scale");
    run_program(&mpi_cluster, &[], &program, DIFFERENT_NODES, &["60000"]);
}

/// Instructions are counted, as times depend on the machine's load.
#[test]
fn instruction_counts_are_linear_in_outstanding_operations() {
    let mpi_cluster = MpiCluster::start();
    let (program, profile) = (
        compile_fabric_program(&mpi_cluster, "fabric_scale"),
        mpi_cluster.directory().join("profile"),
    );
    let output_option = format!("--callgrind-out-file={}", profile.display());
    let callgrind = ["valgrind", "--tool=callgrind", "--toggle-collect=test_*", &output_option];
    let count_instructions = |count: &str| {
        run_program(&mpi_cluster, &callgrind, &program, SAME_NODE, &[count]);
        let text = std::fs::read_to_string(&profile).unwrap();
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        total.expect("a profile has a total").parse::<u64>().unwrap()
    };
    let (short_run_count, long_run_count) = (count_instructions("500"), count_instructions("5000"));
    assert!(
        short_run_count > 0 && long_run_count < 15 * short_run_count,
        "{short_run_count} instructions for 500, {long_run_count} for 5000"
    );
}
