//! Intel MPI, which has its own libfabric and the ABI of MPICH.

use std::path::PathBuf;
use std::process::Command;

use trunkline_tests::mpi::MpiCluster;
use trunkline_tests::{find_tool, run_command};

/// The launcher's command up to the program, with one rank on each of `hosts`.
fn build_launcher(mpi_cluster: &MpiCluster, hosts: &str) -> Command {
    let mut launcher = mpi_cluster.build_provider_command(find_tool("impi", "bin/mpiexec"));
    launcher.env("I_MPI_ROOT", find_tool("impi", "")).env("I_MPI_PIN", "0");
    launcher.env("LD_LIBRARY_PATH", find_tool("impi", "lib"));
    launcher.args(["-launcher", "rsh", "-localhost", "127.0.0.1", "-launcher-exec"]);
    launcher.arg(MpiCluster::find_source("remote-shell"));
    launcher.args(["-hosts", hosts, "-ppn", "1", "-n", &hosts.split(',').count().to_string()]);
    launcher
}

/// The runtime package has no headers.
fn compile_with_mpich_headers(mpi_cluster: &MpiCluster, name: &str) -> PathBuf {
    let (program, mut compiler) = (mpi_cluster.directory().join(name), Command::new("cc"));
    compiler.arg(MpiCluster::find_source(&format!("{name}.c"))).arg("-o").arg(&program);
    compiler
        .arg("-I")
        .arg(find_tool("mpich", "include"))
        .arg(find_tool("impi", "lib/libmpi.so.12"));
    run_command(&mut compiler).expect_success();
    program
}

#[test]
fn benchmarks_run_across_two_services() {
    let mpi_cluster = MpiCluster::start();
    std::fs::write(mpi_cluster.directory().join("sizes"), "0\n8\n8192\n262144\n").unwrap();
    for (program, last_benchmark) in [("IMB-MPI1", "Barrier"), ("IMB-RMA", "Compare_and_swap")] {
        let mut launcher = build_launcher(&mpi_cluster, "alpha,beta");
        launcher.arg(find_tool("impi", "bin").join(program));
        launcher.args(["-msglen", "sizes", "-iter", "2"]);
        let output =
            mpi_cluster.check_traffic(true, || run_command(&mut launcher).expect_success());
        let expected_lines = [&format!("Benchmarking {last_benchmark}"), "entering MPI_Finalize"];
        assert!(expected_lines.iter().all(|line| output.contains(line)), "{output}");
    }
}

#[test]
fn programs_give_correct_results() {
    let mpi_cluster = MpiCluster::start();
    let cases = [
        "strided_matched_receive",
        "synchronous_matched_receive",
        "accumulates",
        "dynamic_window",
        "contended_swaps",
        "unfreed_window",
    ];
    let mut launcher = build_launcher(&mpi_cluster, "alpha,beta");
    launcher.arg(compile_with_mpich_headers(&mpi_cluster, "standard")).args(cases);
    let output = mpi_cluster.check_traffic(true, || run_command(&mut launcher).expect_success());
    assert_eq!(output, cases.map(|case| format!("{case} passed\n")).concat());
}

#[test]
fn ranks_of_a_launch_share_one_job() {
    let mpi_cluster = MpiCluster::start();
    let mut launcher = build_launcher(&mpi_cluster, "alpha,beta");
    launcher.env("TRUNKLINE_STATS", "1").arg(find_tool("impi", "bin/IMB-MPI1")).arg("Barrier");
    let output = run_command(&mut launcher);
    // Each rank prints its job's name in quotes.
    let names: Vec<_> = output.stderr.lines().filter_map(|line| line.split('"').nth(1)).collect();
    assert!(
        names.len() == 2 && names[0] == names[1] && names[0].starts_with("impi-"),
        "{output:?}"
    );
    output.expect_success();
}

/// The user's `I_MPI_FABRICS=shm` is the default of recent versions on one node.
#[test]
fn launch_on_one_node_needs_the_provider() {
    let mut mpi_cluster = MpiCluster::start();
    mpi_cluster.cluster.nodes.clear();
    let mut launcher = build_launcher(&mpi_cluster, "alpha");
    launcher.env("I_MPI_FABRICS", "shm").arg(find_tool("impi", "bin/IMB-MPI1")).arg("Barrier");
    let errors = run_command(&mut launcher).expect_failure();
    // `trunkline env` prints it too, for the host where it runs.
    assert_eq!(errors.matches("trunkline: no Trunkline service is running").count(), 2, "{errors}");
}
