//! Legal programs that fail under other settings of the MPI libraries.

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{for_each_mpi, run_command};

/// Rank 0 has a peer on its own node and one on the other.
const RANK_COUNTS: [usize; 2] = [2, 1];

/// Runs cases of `standard.c` in one job.
#[track_caller]
fn check_cases(mpi_cluster: &MpiCluster, mpi: Mpi, cases: &[&str]) {
    let program = mpi_cluster.compile_program(mpi, "standard");
    let mut launcher = mpi_cluster.build_launcher(mpi, RANK_COUNTS);
    let output = mpi_cluster
        .check_traffic(true, || run_command(launcher.arg(program).args(cases)).expect_success());
    for case in cases {
        assert!(output.contains(&format!("{case} passed\n")), "{case}: {output}");
    }
}

fn matched_receives_complete(mpi: Mpi) {
    check_cases(
        &MpiCluster::start(),
        mpi,
        &["strided_matched_receive", "synchronous_matched_receive"],
    );
}

fn windows_give_correct_results(mpi: Mpi) {
    let cases = [
        "shared_memory",
        "accumulates",
        "dynamic_window",
        "contended_swaps",
        "early_unmap",
        "unfreed_window",
    ];
    check_cases(&MpiCluster::start(), mpi, &cases);
}

fn flooded_rank_has_bounded_memory(mpi: Mpi) {
    let mut mpi_cluster = MpiCluster::start();
    mpi_cluster.cluster.nodes[0].settings.push("unexpected_limit=1MiB".into());
    mpi_cluster.cluster.nodes[0].restart();
    check_cases(&mpi_cluster, mpi, &["flood"]);
}

for_each_mpi!(
    matched_receives_complete,
    windows_give_correct_results,
    flooded_rank_has_bounded_memory
);

#[test]
fn open_mpi_buffers_64_kib_and_finalizes_without_sleeping() {
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        check_cases(&MpiCluster::start(), mpi, &["eager_limit", "finalize_without_sleep"]);
    }
}

/// The case calls `fi_getinfo` before `MPI_Init`, after it, and after `MPI_Finalize`.
#[test]
fn open_mpi_program_can_call_libfabric_itself() {
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        check_cases(&MpiCluster::start(), mpi, &["own_getinfo", "synchronous_matched_receive"]);
    }
}

/// The provider answers the BTL's `fi_getinfo`, but the BTL's include list names another.
#[test]
fn open_mpi_over_another_provider_is_not_adapted() {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(Mpi::OpenMpi4, "standard");
    let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi4, [2, 0]);
    launcher.args(["env", "FI_PROVIDER=trunkline,sockets", "OMPI_MCA_btl=self,ofi"]);
    launcher.args(["OMPI_MCA_opal_common_ofi_provider_include=sockets", "FI_SOCKETS_IFACE=lo"]);
    let output = run_command(launcher.arg(program).arg("strided_matched_receive"));
    assert_eq!(output.expect_success(), "strided_matched_receive passed\n");
}

#[test]
fn open_mpi_5_completes_large_gathers() {
    check_cases(&MpiCluster::start(), Mpi::OpenMpi5, &["gathers"]);
}

#[test]
fn open_mpi_5_attaches_memory_during_an_access() {
    check_cases(&MpiCluster::start(), Mpi::OpenMpi5, &["concurrent_attach"]);
}

#[test]
fn open_mpi_5_keeps_windows_of_one_node_in_shared_memory() {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(Mpi::OpenMpi5, "standard");
    let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi5, [2, 0]);
    let output = run_command(launcher.arg(program).args(["accumulates", "dynamic_window"]));
    assert_eq!(output.expect_success(), "accumulates passed\ndynamic_window passed\n");
    mpi_cluster.wait_for_no_jobs();
    assert_eq!(mpi_cluster.sum_job_counter("messages"), 0.0);
}

#[test]
fn open_mpi_5_uses_the_provider_for_windows_that_shared_memory_cannot_serve() {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(Mpi::OpenMpi5, "standard");
    for (flags, case) in [
        (&["--mca", "btl_sm_backing_directory", "/nonexistent"][..], "dynamic_window"),
        (&["--oversubscribe"], "spawned_window"),
    ] {
        let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi5, [2, 0]);
        launcher.args(flags).arg(&program).arg(case);
        let output =
            mpi_cluster.check_traffic(false, || run_command(&mut launcher).expect_success());
        assert!(output.contains(&format!("{case} passed\n")), "{output}");
    }
}

#[test]
fn open_mpi_5_creates_local_and_global_windows_concurrently() {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(Mpi::OpenMpi5, "window_threads");
    let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi5, RANK_COUNTS);
    assert_eq!(run_command(launcher.arg(program)).expect_success(), "passed\n".repeat(3));
}

/// With one rank on each node, no local message can arrive between a probe and its receive.
#[test]
fn mpich_creates_correct_distributed_graphs() {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(Mpi::Mpich, "standard");
    let mut launcher = mpi_cluster.build_launcher(Mpi::Mpich, [1, 1]);
    launcher.arg(program).arg("distributed_graph");
    let output = mpi_cluster.check_traffic(true, || run_command(&mut launcher).expect_success());
    assert_eq!(output, "distributed_graph passed\n");
}

#[test]
fn ulfm_job_survives_a_killed_rank() {
    let (mpi_cluster, rank_counts) = (MpiCluster::start(), [1, 2]);
    let program = mpi_cluster.compile_program(Mpi::OpenMpi5, "fault_tolerance");
    let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi5, rank_counts);
    launcher.args(["--with-ft", "ulfm"]).arg(program);
    assert_eq!(
        mpi_cluster.check_traffic(true, || run_command(&mut launcher).expect_success()),
        "2 ranks survived\n"
    );
}
