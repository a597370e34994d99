//! The environment of ranks on other hosts: our variables, and those that the user forwards.

use std::process::Command;

use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{find_program, for_each_mpi, run_command};

/// Both hosts are remote to the launcher, and start with an empty environment.
const RANK_COUNTS: [usize; 2] = [1, 1];

/// Checks that both ranks have the provider's name, and `expected` as the value of `name`.
#[track_caller]
fn check_forwarded_variables(launcher: &mut Command, name: &str, expected: &str) {
    let script = format!(r#"printf '%s %s\n' "$FI_PROVIDER" "${name}""#);
    let output = run_command(launcher.args(["sh", "-c", &script])).expect_success();
    assert_eq!(output, format!("trunkline {expected}\n").repeat(2));
}

fn variables_reach_other_hosts_unchanged(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let value = r#"it's a=b; "$(c)" 100% \ é"#;
    check_forwarded_variables(
        mpi_cluster.build_launcher(mpi, RANK_COUNTS).env("TRUNKLINE_JOB", value),
        "TRUNKLINE_JOB",
        value,
    );
    let own_directory = find_program("trunkline").parent().unwrap().canonicalize().unwrap();
    let expected = format!("{}:{value}", own_directory.display());
    let mut launcher = mpi_cluster.build_launcher(mpi, RANK_COUNTS);
    check_forwarded_variables(
        launcher.env("FI_PROVIDER_PATH", value),
        "FI_PROVIDER_PATH",
        &expected,
    );
}

for_each_mpi!(variables_reach_other_hosts_unchanged);

#[test]
fn open_mpi_forwarding_options_still_work() {
    let mpi_cluster = MpiCluster::start();
    let tune_file = mpi_cluster.directory().join("tune.conf");
    std::fs::write(&tune_file, "-x COLOR=blue\n").unwrap();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        let launch = || mpi_cluster.build_launcher(mpi, RANK_COUNTS);
        for launcher in [
            launch().args(["-x", "COLOR=blue"]),
            launch().args(["--mca", "mca_base_env_list", "COLOR=blue"]),
            launch().env("OMPI_MCA_mca_base_env_list", "COLOR=blue"),
            launch().arg("--tune").arg(&tune_file),
        ] {
            check_forwarded_variables(launcher, "COLOR", "blue");
        }
    }
}

#[test]
fn open_mpi_keeps_the_users_launch_agent_and_patterns() {
    let mpi_cluster = MpiCluster::start();
    let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi4, RANK_COUNTS);
    launcher.env("OMPI_MCA_orte_launch_agent", "env COLOR=blue orted");
    check_forwarded_variables(&mut launcher, "COLOR", "blue");
    let mut launcher = mpi_cluster.build_launcher(Mpi::OpenMpi5, RANK_COUNTS);
    launcher.envs([("PMIX_MCA_pmdl_ompi_include_envars", "COL*"), ("COLOR", "blue")]);
    check_forwarded_variables(&mut launcher, "COLOR", "blue");
}
