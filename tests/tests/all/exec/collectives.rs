//! The interposed MPI functions, through the scenarios of `interposed.c`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{find_program, for_each_mpi, run_command};

const STATS: &str = "TRUNKLINE_STATS=1";
/// With more than four ranks on a node, Trunkline runs small collectives on any number of CPUs.
const ONE_NODE: [usize; 2] = [6, 0];
const TWO_NODES: [usize; 2] = [5, 2];

const PYTHON_REDUCTION: &str = "
from array import array
from mpi4py import MPI
values = array('d', [1] * 100)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
assert values[99] == MPI.COMM_WORLD.size
if MPI.COMM_WORLD.rank == 0: print('passed')
";

/// Checks that `job` passes, and returns its standard error.
#[track_caller]
fn expect_passed(job: &mut Command) -> String {
    let output = run_command(job);
    let stderr = output.stderr.clone();
    assert_eq!(output.expect_success(), "passed\n", "{stderr}");
    stderr
}

#[track_caller]
fn run_scenarios(
    mpi: Mpi,
    rank_counts: [usize; 2],
    variables: &[&str],
    scenarios: &[&str],
) -> String {
    let mpi_cluster = MpiCluster::start();
    let mut job =
        mpi_cluster.build_exec_launcher(mpi, rank_counts, &[variables, &[STATS]].concat());
    let stderr =
        expect_passed(job.arg(mpi_cluster.compile_program(mpi, "interposed")).args(scenarios));
    mpi_cluster.wait_for_no_jobs();
    stderr
}

/// Returns the text after `part` in the statistics of rank 1.
#[track_caller]
fn find_stats<'a>(stderr: &'a str, part: &str) -> &'a str {
    let (_, text) =
        stderr.split_once(&format!("rank 1 {part}: ")).unwrap_or_else(|| panic!("{stderr}"));
    text.lines().next().unwrap()
}

/// Returns how many calls of `collective` Trunkline has run on rank 1, and how many there were.
#[track_caller]
fn get_call_counts(stderr: &str, collective: &str) -> [usize; 2] {
    let mut entries = find_stats(stderr, "collectives").split([',', ';']).map(str::trim);
    let counts = entries.find_map(|entry| entry.strip_prefix(collective)?.split_once(" of "));
    <[_; 2]>::from(counts.unwrap()).map(|count| count.trim().parse().unwrap())
}

fn results_are_right_on_one_node(mpi: Mpi) {
    let scenarios = [
        "results",
        "operators",
        "reproducibility",
        "errors",
        "delete",
        "types",
        "progress",
        "finalize",
    ];
    let stderr = run_scenarios(mpi, ONE_NODE, &[], &scenarios);
    for collective in ["barrier", "allreduce", "allgather", "alltoall"] {
        assert_ne!(get_call_counts(&stderr, collective)[0], 0, "{collective}: {stderr}");
    }
}

fn results_are_right_on_two_nodes(mpi: Mpi) {
    let scenarios = ["wildcard", "results", "reproducibility", "communicators", "progress"];
    let stderr = run_scenarios(mpi, TWO_NODES, &[], &scenarios);
    for collective in ["barrier", "allreduce", "allgather", "alltoall", "bcast", "reduce"] {
        assert_ne!(get_call_counts(&stderr, collective)[0], 0, "{collective}: {stderr}");
    }
    assert!(find_stats(&stderr, "collectives").ends_with("; 1 groups"), "{stderr}");
}

fn only_blocking_calls_sleep(mpi: Mpi) {
    let stderr = run_scenarios(mpi, [3, 2], &[], &["late", "polling"]);
    let long_sleep_count: usize =
        find_stats(&stderr, "waits").split(' ').next().unwrap().parse().unwrap();
    assert_ne!(long_sleep_count, 0);
}

/// The second command of the launch has only the provider.
fn rank_without_the_library_disables_the_collectives(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(mpi, "interposed");
    let mut job = mpi_cluster.build_launcher(mpi, [3, 2]);
    let is_open_mpi = mpi != Mpi::Mpich;
    job.args(is_open_mpi.then_some("--oversubscribe")).args(["env", STATS]);
    job.arg(find_program("trunkline")).arg("exec").arg(&program).args(["wildcard", ":", "-n", "1"]);
    job.args(["--host", "beta"].iter().filter(|_| is_open_mpi));
    let stderr = expect_passed(job.arg(&program).arg("wildcard"));
    assert!(
        stderr.contains("the MPI library runs all collectives: the launch has several"),
        "{stderr}"
    );
    assert_eq!(get_call_counts(&stderr, "allreduce"), [0, 1]);
}

/// mpi4py loads the MPI library with `RTLD_LOCAL`, and requests `MPI_THREAD_MULTIPLE`.
fn python_program_reaches_the_collectives(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let mut job = mpi_cluster.build_exec_launcher(mpi, ONE_NODE, &[STATS]);
    let stderr = expect_passed(job.arg(mpi.find_python()).args(["-c", PYTHON_REDUCTION]));
    assert_eq!(get_call_counts(&stderr, "allreduce"), [1, 1]);
}

for_each_mpi!(
    results_are_right_on_one_node,
    results_are_right_on_two_nodes,
    only_blocking_calls_sleep,
    rank_without_the_library_disables_the_collectives,
    python_program_reaches_the_collectives
);

#[test]
fn results_are_right_without_the_allocator() {
    let stderr = run_scenarios(Mpi::OpenMpi5, ONE_NODE, &["TRUNKLINE_ALLOCATOR=0"], &["results"]);
    assert_ne!(get_call_counts(&stderr, "alltoall")[0], 0);
}

#[test]
fn switch_leaves_all_collectives_to_the_library() {
    let stderr = run_scenarios(Mpi::Mpich, ONE_NODE, &["TRUNKLINE_COLLECTIVES=0"], &["wildcard"]);
    assert_eq!(get_call_counts(&stderr, "allreduce"), [0, 1]);
}

#[test]
fn concurrent_threads_use_trunkline_only_on_the_world() {
    let stderr = run_scenarios(Mpi::OpenMpi5, ONE_NODE, &[], &["multiple", "threads"]);
    assert!(matches!(get_call_counts(&stderr, "allreduce"), [20, 20..=60]), "{stderr}");
}

#[test]
fn communicator_of_a_session_works() {
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich] {
        assert_eq!(
            get_call_counts(&run_scenarios(mpi, ONE_NODE, &[], &["session"]), "allreduce")[1],
            1
        );
    }
}

#[test]
fn communicator_with_spawned_ranks_is_left_to_the_library() {
    let stderr = run_scenarios(Mpi::Mpich, ONE_NODE, &[], &["spawn"]);
    assert_eq!(get_call_counts(&stderr, "allreduce"), [0, 2]);
}

fn compile(compiler: &str, output: &Path, source: &str, flags: &[&OsStr]) {
    let mut command = Command::new(compiler);
    command.current_dir(output.parent().unwrap()).arg("-o").arg(output);
    run_command(command.arg(MpiCluster::find_source(source)).args(flags)).expect_success();
}

/// Open MPI's Fortran bindings call `PMPI_Allreduce`.
#[test]
fn fortran_program_reaches_the_collectives() {
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.directory().join("reduction");
    compile("mpif90.openmpi", &program, "reduction.f90", &[]);
    let stderr = expect_passed(
        mpi_cluster.build_exec_launcher(Mpi::OpenMpi4, TWO_NODES, &[STATS]).arg(program),
    );
    assert_eq!(get_call_counts(&stderr, "allreduce"), [2, 2]);
    assert_eq!(get_call_counts(&stderr, "allgather"), [1, 1]);
}

#[test]
fn profiler_sees_the_calls_that_trunkline_runs() {
    let mpi_cluster = MpiCluster::start();
    let [profiler, linked_program] =
        ["profiler.so", "linked"].map(|name| mpi_cluster.directory().join(name));
    compile("mpicc.openmpi", &profiler, "profiler.c", &["-shared".as_ref(), "-fPIC".as_ref()]);
    compile("mpicc.openmpi", &linked_program, "interposed.c", &[profiler.as_os_str()]);
    let preload = format!("LD_PRELOAD={}", profiler.display());
    let plain_program = mpi_cluster.compile_program(Mpi::OpenMpi4, "interposed");
    for (program, variables) in
        [(linked_program, &[STATS][..]), (plain_program, &[STATS, &preload])]
    {
        let mut job = mpi_cluster.build_exec_launcher(Mpi::OpenMpi4, ONE_NODE, variables);
        let stderr = expect_passed(job.arg(program).arg("wildcard"));
        assert_eq!(stderr.matches("profiler saw 1\n").count(), ONE_NODE[0], "{stderr}");
        assert_eq!(get_call_counts(&stderr, "allreduce"), [1, 1]);
    }
}
