//! Ranks and the service under the debugging tools that users run them with.

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{Cluster, Node, find_program, run_command};

use super::TWO_NODES;

const VALGRIND: [&str; 3] = ["valgrind", "--quiet", "--error-exitcode=99"];

#[test]
fn mpi_ranks_run_under_valgrind_and_strace() {
    let mpi_cluster = MpiCluster::start();
    let benchmark = mpi_cluster.compile_program(Mpi::Mpich, "benchmark");
    // Memcheck's findings in the MPI library itself are not under test.
    for tool in [["valgrind", "--quiet", "--tool=none"], ["strace", "-fo", "/dev/null"]] {
        let mut launcher = mpi_cluster.build_launcher(Mpi::Mpich, TWO_NODES);
        let output =
            run_command(launcher.args(tool).arg(&benchmark).arg("footprint")).expect_success();
        assert!(output.starts_with("footprint 2 ranks"), "{output}");
    }
}

#[test]
fn hidden_verbs_provider_does_not_read_kernel_symbols() {
    let mpi_cluster = MpiCluster::start();
    let mut command = mpi_cluster.build_provider_command("strace");
    let output = run_command(command.args(["-e", "trace=openat", "fi_info", "--list"]));
    assert!(output.stderr.contains("libtrunkline_fi.so"), "{output:?}");
    assert!(!output.stderr.contains("/proc/kallsyms"), "{output:?}");
}

#[test]
fn rust_ranks_pass_memcheck() {
    let (cluster, command) = (Cluster::start(2, &["transport=tcp"]), find_program("trunkline"));
    let rank = [command.to_str().unwrap(), "bench", "latency", "8"];
    let arguments = [&VALGRIND[1..], &rank].concat();
    let output = cluster.launch_job("memcheck", &[1, 1], VALGRIND[0], &arguments).expect_success();
    assert!(output.contains("latency 8 B, 2 ranks"), "{output}");
}

#[test]
fn service_runs_under_valgrind() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("trunkline.sock");
    let node = Node::start_with_prefix(&["valgrind", "--quiet", "--tool=none"], &socket, &[]);
    assert!(
        run_command(node.build_command(find_program("ring")).arg("word"))
            .expect_success()
            .starts_with("0/1 word")
    );
}
