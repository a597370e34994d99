//! The command: its environment, and the kinds of program that it starts.

use std::path::{Path, PathBuf};
use std::process::Command;

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{build_cli_command, find_program, for_each_mpi, run_command, write_script};

const PRINT_PRELOAD: &str = r#"
    #include <stdio.h>
    #include <stdlib.h>
    int main(void) { free(malloc(1 << 20)); puts(getenv("LD_PRELOAD") ? "preloaded" : "unchanged"); }"#;

const PYTHON_EXCHANGE: &str = "
from mpi4py import MPI
world, buffer = MPI.COMM_WORLD, bytearray(1 << 20)
for value in range(4):
    if world.rank == 0:
        buffer[:] = bytes([value]) * len(buffer)
        world.Send(buffer, 1)
    else:
        world.Recv(buffer, 0)
        assert buffer.count(value) == len(buffer)
";

fn compile_source(directory: &Path, source: &str, flags: &[&str]) -> PathBuf {
    let (source_path, program) = (directory.join("program.c"), directory.join("program"));
    std::fs::write(&source_path, source).unwrap();
    run_command(Command::new("cc").arg(source_path).arg("-o").arg(&program).args(flags))
        .expect_success();
    program
}

#[test]
fn preload_list_keeps_the_users_libraries_first_and_has_no_duplicate() {
    let trunkline = find_program("trunkline");
    let mut command = build_cli_command(&["exec", "--"]);
    command.arg(&trunkline).args(["exec", "printenv", "LD_PRELOAD", "FI_PROVIDER"]);
    let output = run_command(command.env("LD_PRELOAD", "libm.so.6")).expect_success();
    let library = trunkline.canonicalize().unwrap().with_file_name("libtrunkline_preload.so");
    assert_eq!(output, format!("libm.so.6:{}\ntrunkline\n", library.display()));
}

#[test]
fn exit_code_is_the_programs_or_says_why_it_did_not_start() {
    for (command, expected_code) in
        [(&["sh", "-c", "exit 7"][..], 7), (&["/nonexistent"], 127), (&["/etc/passwd"], 126)]
    {
        let output = run_command(build_cli_command(&["exec"]).args(command));
        assert_eq!(output.status.code(), Some(expected_code), "{output:?}");
    }
    let mut command = build_cli_command(&["exec", "true"]);
    let error = run_command(command.env("TRUNKLINE_ALLOCATOR", "no")).expect_failure();
    assert!(error.contains(r#"TRUNKLINE_ALLOCATOR is "no"; use 0 or 1"#), "{error}");
}

#[test]
fn statically_linked_program_runs_unchanged_with_one_line() {
    let directory = tempfile::tempdir().unwrap();
    let static_mpi = format!("{PRINT_PRELOAD} int ompi_mpi_init(void) {{ return 0; }}");
    for (source, flags, reason) in [
        (PRINT_PRELOAD, &["-static"][..], "is a static executable"),
        (&static_mpi, &[], "has its MPI library linked statically"),
    ] {
        let program = compile_source(directory.path(), source, flags);
        let output = run_command(build_cli_command(&["exec"]).arg(&program));
        let expected = format!("trunkline: {} {reason}, so it runs unchanged\n", program.display());
        assert_eq!(output.stderr, expected);
        assert_eq!(output.expect_success(), "unchanged\n");
    }
}

#[test]
fn program_that_is_linked_with_another_allocator_runs() {
    let directory = tempfile::tempdir().unwrap();
    for flag in ["-fsanitize=address", "-l:libjemalloc.so.2"] {
        let program = compile_source(directory.path(), PRINT_PRELOAD, &[flag]);
        let output = run_command(build_cli_command(&["exec"]).arg(program));
        assert_eq!(output.expect_success(), "preloaded\n", "{flag}");
    }
}

#[test]
fn mpi_library_without_the_provider_is_reported_once() {
    let mpi_cluster = MpiCluster::start();
    let mut launcher = mpi_cluster.build_exec_launcher(Mpi::OpenMpi5, [2, 0], &[]);
    launcher.args(["env", "OMPI_MCA_btl=self,sm"]);
    launcher.arg(mpi_cluster.compile_program(Mpi::OpenMpi5, "allocator")).arg("reuse");
    let output = run_command(&mut launcher);
    assert_eq!(
        output.stderr.matches("has not loaded the libfabric provider").count(),
        1,
        "{output:?}"
    );
    output.expect_success();
}

fn python_program_behind_a_wrapper_script_uses_the_allocator(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let wrapper = mpi_cluster.directory().join("wrapper");
    write_script(&wrapper, r#"ls / | sort >/dev/null && "$@""#);
    let mut launcher = mpi_cluster.build_exec_launcher(mpi, [1, 1], &["TRUNKLINE_STATS=1"]);
    launcher.arg(wrapper).arg(mpi.find_python()).args(["-c", PYTHON_EXCHANGE]);
    let output = mpi_cluster.check_traffic(true, || run_command(&mut launcher));
    assert!(output.stderr.contains("rank 0 allocator: converted 1 "), "{output:?}");
    output.expect_success();
}

for_each_mpi!(python_program_behind_a_wrapper_script_uses_the_allocator);
