//! Unmodified MPI programs, and libfabric's own interface, over the provider.

#[cfg(target_arch = "x86_64")]
mod intel_mpi;
mod interface;
mod tools;

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{Process, find_tool, for_each_mpi, run_command, wait_until};

use self::interface::compile_fabric_program;

const ONE_NODE: [usize; 2] = [2, 0];
const TWO_NODES: [usize; 2] = [1, 1];

/// Makes ranks of one node use the provider, and not their library's shared memory.
const NO_SHARED_MEMORY: [&str; 2] = ["OMPI_MCA_btl=self,ofi", "MPIR_CVAR_NOLOCAL=1"];

/// The launcher's command up to the program. Some of the job's messages will use the provider.
fn build_provider_launcher(mpi_cluster: &MpiCluster, mpi: Mpi, rank_counts: [usize; 2]) -> Command {
    let mut launcher = mpi_cluster.build_launcher(mpi, rank_counts);
    if rank_counts[1] == 0 {
        launcher.arg("env").args(NO_SHARED_MEMORY);
    }
    launcher
}

/// Runs a job that must succeed, and checks by the services' counters that it used them.
#[track_caller]
fn run_checked_job(
    mpi_cluster: &MpiCluster,
    mpi: Mpi,
    rank_counts: [usize; 2],
    program: &Path,
    arguments: &[&str],
) -> String {
    mpi_cluster.check_traffic(rank_counts[1] > 0, || {
        run_command(
            build_provider_launcher(mpi_cluster, mpi, rank_counts).arg(program).args(arguments),
        )
        .expect_success()
    })
}

fn benchmark_runs(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let benchmark = mpi_cluster.compile_program(mpi, "benchmark");
    for rank_counts in [ONE_NODE, TWO_NODES] {
        let output =
            run_checked_job(&mpi_cluster, mpi, rank_counts, &benchmark, &["stream", "65536"]);
        assert!(output.starts_with("stream 65536 B, 2 ranks"), "{output}");
    }
    assert!(mpi_cluster.sum_job_counter("direct_sent_bytes") >= f64::from(64 * 65536));
    let output = run_checked_job(&mpi_cluster, mpi, [2, 2], &benchmark, &["footprint"]);
    assert!(output.starts_with("footprint 4 ranks"), "{output}");
}

fn mpi4py_semantics_checks_pass(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let script = MpiCluster::find_source("semantics.py");
    let python = mpi.find_python();
    let run_checks = |variables: &[&str], selection: &[&str], count: usize| {
        let command = [python.to_str().unwrap(), "-m", "mpi4py", script.to_str().unwrap()];
        let arguments = [variables, &command, selection].concat();
        let output = run_checked_job(&mpi_cluster, mpi, [2, 2], Path::new("env"), &arguments);
        assert!(output.ends_with(&format!("{count} checks passed\n")), "{output}");
    };
    if mpi != Mpi::OpenMpi4 {
        return run_checks(&[], &[], 13);
    }
    // Its `osc/pt2pt` refuses `MPI_THREAD_MULTIPLE`, and needs calls by the target.
    let passive_check = "check_passive_target_progress";
    run_checks(&[], &["--except", "check_window_flavors", passive_check], 11);
    run_checks(&["MPI4PY_RC_THREAD_LEVEL=serialized"], &["check_window_flavors"], 1);
    run_checks(&["OMPI_MCA_osc_rdma_btls=ofi"], &[passive_check], 1);
}

fn edge_cases_pass(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let edges = mpi_cluster.compile_program(mpi, "edges");
    for rank_counts in [ONE_NODE, TWO_NODES] {
        assert!(
            run_checked_job(&mpi_cluster, mpi, rank_counts, &edges, &["edge_cases"])
                .ends_with("passed\n")
        );
    }
    let abort_output =
        run_command(mpi_cluster.build_launcher(mpi, TWO_NODES).arg(&edges).arg("abort"));
    assert!(
        !abort_output.status.success() && !abort_output.stdout.contains("passed"),
        "{abort_output:?}"
    );
    mpi_cluster.wait_for_no_jobs();
}

fn concurrent_launches_are_separate_jobs(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let edges = mpi_cluster.compile_program(mpi, "edges");
    let start = |_| Process::start(mpi_cluster.build_launcher(mpi, [2, 1]).arg(&edges).arg("wait"));
    let mut jobs = [0, 1].map(start);
    jobs.iter_mut().for_each(|job| drop(job.wait_for_output("waiting", 1)));
    let status = mpi_cluster.cluster.nodes[0].get_status();
    let [first, second] = &status["jobs"].as_array().unwrap()[..] else { panic!("{status}") };
    assert!(first["name"] != second["name"] && first["endpoint_count"] == second["endpoint_count"]);
    jobs.into_iter().for_each(|job| drop(job.wait().expect_success()));
}

fn missing_service_is_reported_once_per_node(mpi: Mpi) {
    let mut mpi_cluster = MpiCluster::start();
    let edges = mpi_cluster.compile_program(mpi, "edges");
    mpi_cluster.cluster.nodes.clear();
    let output = run_command(mpi_cluster.build_launcher(mpi, [3, 0]).arg(&edges).arg("wait"));
    // `trunkline env` prints it too, for the host where it runs.
    let line_count = output.stderr.matches("trunkline: no Trunkline service is running").count();
    assert_eq!(line_count, 2, "{output:?}");
    // Open MPI needs no network on one node, and has no other between two.
    assert_eq!(output.status.success(), mpi != Mpi::Mpich, "{output:?}");
    run_command(mpi_cluster.build_launcher(mpi, TWO_NODES).arg(&edges).arg("wait"))
        .expect_failure();
}

for_each_mpi!(
    benchmark_runs,
    mpi4py_semantics_checks_pass,
    edge_cases_pass,
    concurrent_launches_are_separate_jobs,
    missing_service_is_reported_once_per_node
);

#[test]
#[ignore = "it is slow; `make test-long` runs it"]
fn message_above_2_gib_is_delivered() {
    let mpi_cluster = MpiCluster::start();
    let edges = mpi_cluster.compile_program(Mpi::OpenMpi5, "edges");
    run_checked_job(&mpi_cluster, Mpi::OpenMpi5, TWO_NODES, &edges, &["huge"]);
    // Open MPI sends the last few KiB as small messages.
    assert!(mpi_cluster.sum_job_counter("bulk_received_bytes") > f64::from((1u32 << 31) - 65536));
}

#[test]
fn open_mpi_4_supports_dynamic_windows_across_nodes() {
    let mpi_cluster = MpiCluster::start();
    let edges = mpi_cluster.compile_program(Mpi::OpenMpi4, "edges");
    run_checked_job(&mpi_cluster, Mpi::OpenMpi4, [2, 2], &edges, &["windows"]);
}

#[test]
fn hpcc_verification_passes() {
    let mpi_cluster = MpiCluster::start();
    let input = std::fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt").unwrap();
    // Its table sizes follow from HPL's matrix, and its grid is 2 by 2.
    let input = input.replace("1000         Ns", "300 Ns");
    std::fs::write(mpi_cluster.directory().join("hpccinf.txt"), input).unwrap();
    run_checked_job(&mpi_cluster, Mpi::OpenMpi4, [2, 2], Path::new("hpcc"), &[]);
    let report = std::fs::read_to_string(mpi_cluster.directory().join("hpccoutf.txt")).unwrap();
    for line in ["Success=1", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0", "PASSED"]
    {
        assert!(report.contains(line) && !report.contains("FAILED"), "{line}: {report}");
    }
}

#[test]
fn netpipe_integrity_check_passes() {
    let mpi_cluster = MpiCluster::start();
    for rank_counts in [ONE_NODE, TWO_NODES] {
        let mut netpipe = build_provider_launcher(&mpi_cluster, Mpi::OpenMpi4, rank_counts);
        netpipe.args(["NPopenmpi", "-i", "-n", "5", "-u", "4194304"]);
        let output = mpi_cluster.check_traffic(rank_counts[1] > 0, || run_command(&mut netpipe));
        let report = output.stderr.clone() + &output.expect_success();
        assert!(report.matches("Integrity check passed").count() > 30, "{report}");
        assert!(!report.contains("Integrity check failed"), "{report}");
    }
}

#[test]
fn fi_pingpong_data_check_passes() {
    let mpi_cluster = MpiCluster::start();
    for (mode, port) in [("msg", "4000"), ("tagged", "4001")] {
        let build_pingpong_command = |node: usize| {
            let mut command = mpi_cluster.build_provider_command("fi_pingpong");
            command.env("TRUNKLINE_SOCKET", &mpi_cluster.cluster.nodes[node].socket);
            command.args(["-p", "trunkline", "-e", "rdm", "-c", "-I", "3", "-m", mode]);
            command
        };
        let output = mpi_cluster.check_traffic(true, || {
            let server = Process::start(build_pingpong_command(0).args(["-B", port]));
            wait_until("the server is listening", || {
                mpi_cluster.host.run_shell("ss -ltn").contains(port)
            });
            run_command(build_pingpong_command(1).args(["-P", port, "127.0.0.1"])).expect_success();
            server.wait().expect_success()
        });
        assert!(output.contains("\n1m "), "{output}");
    }
}

#[test]
fn lost_service_and_lost_node_errors_name_their_timeouts() {
    let mut mpi_cluster = MpiCluster::start();
    for (node, setting) in [(0, "link_timeout=4s"), (1, "restart_timeout=500ms")] {
        mpi_cluster.cluster.nodes[node].settings.push(setting.into());
        mpi_cluster.cluster.nodes[node].restart();
    }
    let mut command =
        mpi_cluster.build_provider_command(compile_fabric_program(&mpi_cluster, "fabric"));
    command.args(mpi_cluster.cluster.nodes.iter().map(|node| &node.socket)).arg("lost");
    let mut process = Process::start(&mut command);
    process.wait_for_output("waiting", 1);
    mpi_cluster.cluster.nodes[1].stop(Signal::KILL);
    assert!(process.wait().expect_success().contains("passed"));
}

#[test]
fn interface_works_with_libfabric_1_and_2() {
    let mpi_cluster = MpiCluster::start();
    let fabric = compile_fabric_program(&mpi_cluster, "fabric");
    for (major, library) in [(1, PathBuf::new()), (2, find_tool("mpich", "lib/libfabric.so.1"))] {
        for second_node in 0..2 {
            let mut command = mpi_cluster.build_provider_command("env");
            command.arg(format!("LD_PRELOAD={}", library.display())).arg(&fabric);
            command.args([0, second_node].map(|node| &mpi_cluster.cluster.nodes[node].socket));
            let output = mpi_cluster.check_traffic(second_node == 1, || run_command(&mut command));
            assert!(output.stderr.contains("has died"), "{output:?}");
            assert_eq!(output.expect_success(), format!("passed on libfabric {major}\n"));
        }
    }
}
