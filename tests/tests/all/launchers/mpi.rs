//! The launchers of Open MPI 4, Open MPI 5 and MPICH.

use std::path::Path;
use std::process::Command;

use trunkline_tests::{Host, find_program, find_tool, run_command};

use super::ssh::Sshd;
use super::{TestCluster, check_job_isolation, start_launcher};

const ALLOW_ROOT: [(&str, &str); 2] =
    [("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")];

/// `options` place four ranks on two hosts, through the ssh that `RSH` stands for.
fn check_launcher(mpiexec: &Path, options: &str) {
    let test_cluster = TestCluster::start();
    let sshd = Sshd::start(&test_cluster.network);
    let build_launcher = || -> Command {
        let mut command = test_cluster.network.hosts[0].build_command(mpiexec);
        command.args(
            options.split(' ').map(|option| if option == "RSH" { &sshd.client } else { option }),
        );
        // Two launchers that start together race to create the same session directory.
        let session_directory =
            tempfile::tempdir_in(test_cluster.cluster.directory()).unwrap().keep();
        command.envs(ALLOW_ROOT).env("TMPDIR", session_directory);
        command
    };
    let refusal =
        run_command(build_launcher().arg(find_program("ring")).arg("word")).expect_failure();
    assert!(refusal.contains("set TRUNKLINE_ROOT"), "{refusal}");
    check_job_isolation(4, |_, arguments| {
        start_launcher(build_launcher().args(["env", "TRUNKLINE_ROOT=alpha"]), arguments)
    });
    test_cluster.check_trunk_was_used();

    // On one node nothing needs setting, and `trunkline run` provides a private service.
    let host = Host::create_isolated_network();
    let mut wrapper_command = host.build_command(find_program("trunkline"));
    wrapper_command.args(["run", "--"]).arg(mpiexec).args(["-host", "localhost:2", "-n", "2"]);
    let output =
        run_command(wrapper_command.arg(find_program("ring")).arg("word").envs(ALLOW_ROOT))
            .expect_success();
    assert!(output.contains("0/2 word") && output.contains("1/2 word"), "{output}");
}

#[test]
fn open_mpi_4_jobs_are_isolated() {
    let options = "--mca plm_rsh_agent RSH --bind-to none --host alpha:2,beta:2 -n 4";
    check_launcher(Path::new("/usr/bin/mpiexec.openmpi"), options);
}

#[test]
fn open_mpi_5_jobs_are_isolated() {
    let options = "--prtemca plm_ssh_agent RSH --bind-to none --host alpha:2,beta:2 -n 4";
    check_launcher(&find_tool("openmpi", "bin/mpiexec"), options);
}

#[test]
fn mpich_jobs_are_isolated() {
    let options = "-launcher ssh -launcher-exec RSH -hosts alpha:2,beta:2 -n 4";
    check_launcher(&find_tool("mpich", "bin/mpiexec"), options);
}
