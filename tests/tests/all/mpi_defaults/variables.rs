//! What evaluating `trunkline env` does to a shell's environment.

use std::collections::BTreeMap;
use std::process::Command;

use trunkline_tests::{build_cli_command, find_program, run_command};

const APPLY_SCRIPT: &str = r#"eval "$("$0" env)""#;
const UNDO_SCRIPT: &str = r#"eval "$("$0" env --undo)""#;
const ABSENT_SOCKET: (&str, &str) = ("TRUNKLINE_SOCKET", "/nonexistent/trunkline.sock");
const USER_VARIABLES: [(&str, &str); 10] = [
    ("FI_PROVIDER", "verbs"),
    ("FI_PROVIDER_PATH", "/it's $(a) directory"),
    ("I_MPI_FABRICS", "shm"),
    ("I_MPI_OFI_PROVIDER", "mlx"),
    ("MPIR_CVAR_CH4_NETMOD", ""),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("OMPI_MCA_btl_ofi_mode", "2"),
    ("OMPI_MCA_osc", "sm,pt2pt"),
    ("OMPI_MCA_osc_rdma_acc_use_amo", "1"),
    ("OMPI_MCA_pml", "ucx"),
];

struct ShellOutput {
    environment: BTreeMap<String, String>,
    stderr: String,
}

/// Runs `steps` in a shell whose environment is `USER_VARIABLES`.
#[track_caller]
fn run_shell(steps: &[&str]) -> ShellOutput {
    let script = [steps, &["/usr/bin/env -0"]].concat().join(" && ");
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &script]).arg(find_program("trunkline"));
    let finished = run_command(shell.env_clear().envs(USER_VARIABLES).envs([ABSENT_SOCKET]));
    let stderr = finished.stderr.clone();
    let output = finished.expect_success();
    let variables = output.split('\0').filter_map(|entry| entry.split_once('='));
    let environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
    ShellOutput { environment, stderr }
}

#[test]
fn each_user_value_is_kept_or_reported() {
    let ShellOutput { environment, stderr } = run_shell(&[APPLY_SCRIPT]);
    let own_directory = find_program("trunkline").parent().unwrap().canonicalize().unwrap();
    for (name, value) in USER_VARIABLES {
        let expected = match name {
            "FI_PROVIDER" | "I_MPI_OFI_PROVIDER" => "trunkline".into(),
            "I_MPI_FABRICS" => "shm:ofi".into(),
            "OMPI_MCA_osc_rdma_acc_use_amo" => "0".into(),
            "FI_PROVIDER_PATH" => format!("{}:{value}", own_directory.display()),
            "MPIR_CVAR_CH4_NETMOD" => "ofi".into(),
            "OMPI_MCA_pml" => "ob1".into(),
            _ => value.to_owned(),
        };
        assert_eq!(environment[name], expected, "{name}");
    }
    let reported_variables =
        stderr.lines().filter_map(|line| line.strip_prefix("trunkline: replacing "));
    let reported_variables: Vec<_> =
        reported_variables.filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(
        reported_variables,
        [
            "FI_PROVIDER=verbs",
            "OMPI_MCA_pml=ucx",
            "OMPI_MCA_osc_rdma_acc_use_amo=1",
            "MPIR_CVAR_CH4_NETMOD=",
            "I_MPI_FABRICS=shm",
            "I_MPI_OFI_PROVIDER=mlx"
        ]
    );
}

#[test]
fn second_evaluation_changes_nothing() {
    assert_eq!(
        run_shell(&[APPLY_SCRIPT, APPLY_SCRIPT]).environment,
        run_shell(&[APPLY_SCRIPT]).environment
    );
}

#[test]
fn undo_restores_the_earlier_environment() {
    let expected = run_shell(&[]).environment;
    for steps in [
        &[UNDO_SCRIPT][..],
        &[APPLY_SCRIPT, UNDO_SCRIPT],
        &[APPLY_SCRIPT, APPLY_SCRIPT, UNDO_SCRIPT, UNDO_SCRIPT],
    ] {
        assert_eq!(run_shell(steps).environment, expected, "{steps:?}");
    }
}

#[test]
fn undo_keeps_values_assigned_after_the_evaluation() {
    let export_command = "export OMPI_MCA_pml=cm OMPI_MCA_osc_rdma_acc_use_amo=1";
    let expected = run_shell(&[export_command]).environment;
    for steps in [
        &[APPLY_SCRIPT, export_command, UNDO_SCRIPT][..],
        &[APPLY_SCRIPT, export_command, APPLY_SCRIPT, UNDO_SCRIPT],
    ] {
        assert_eq!(run_shell(steps).environment, expected, "{steps:?}");
    }
}

#[test]
fn malformed_undo_log_is_an_error() {
    for log in ["{", r#"{"A; false":{"old":null,"new":""}}"#] {
        let output =
            run_command(build_cli_command(&["env", "--undo"]).env("TRUNKLINE_ENV_UNDO", log));
        assert_eq!(output.stdout, "");
        assert!(output.expect_failure().contains("TRUNKLINE_ENV_UNDO is malformed"));
    }
}

#[test]
fn missing_service_is_only_a_warning() {
    let output = run_command(build_cli_command(&["env"]).env_clear().envs([ABSENT_SOCKET]));
    let warning = &output.stderr;
    assert!(warning.lines().count() == 1 && warning.contains("no Trunkline service"), "{warning}");
    assert!(output.expect_success().contains("export FI_PROVIDER=trunkline\n"));
}
