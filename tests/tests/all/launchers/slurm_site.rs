//! A Slurm cluster as sites run one: node names that do not resolve, batch scripts, interactive
//! shells, and the files of `deploy/slurm`.

use std::fs;
use std::io::Write;
use std::path::Path;

use rustix::process::Signal;
use trunkline_tests::{Process, find_program, run_command, wait_until};

use super::slurm::Slurm;
use super::{TestCluster, list_ranks};
use crate::run::{TWO_PROCESS_SCRIPT, have_exited, sort_lines};

const SITE_CONFIG: &str = "NodeName=n[1-2] NodeHostname=alpha,beta NodeAddr=10.7.0.[1-2] CPUs=8
    SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1";

fn get_deploy_file(name: &str) -> String {
    format!("{}/../deploy/slurm/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Hosts on which `trunkline` and `ring` are installed.
fn start_hosts() -> TestCluster {
    let test_cluster = TestCluster::start();
    for host in &test_cluster.network.hosts {
        let [trunkline, ring] = ["trunkline", "ring"].map(find_program);
        host.run_shell(&format!(
            "mount -t tmpfs tmpfs /usr/local/bin && ln -s '{}' '{}' /usr/local/bin",
            trunkline.display(),
            ring.display()
        ));
    }
    test_cluster
}

#[track_caller]
fn run_script(slurm: &Slurm, prefix: &str, script: &str) -> String {
    let mut command = slurm.build_client_command(format!("{prefix} sh -c").trim());
    run_command(command.arg(script).current_dir(slurm.directory())).expect_success()
}

#[track_caller]
fn wait_for_file(path: &Path, text: &str) -> String {
    let read_file = || fs::read_to_string(path).unwrap_or_default();
    wait_until(&format!("{} has {text:?}", path.display()), || read_file().contains(text));
    read_file()
}

#[test]
fn steps_scripts_and_shells_get_the_expected_ranks() {
    let test_cluster = start_hosts();
    let slurm = Slurm::start_with_config(&test_cluster, SITE_CONFIG);
    assert_eq!(list_ranks(&run_script(&slurm, "", "srun -N 2 -n 3 ring word")), "0/3 1/3 2/3");
    test_cluster.check_trunk_was_used();

    let batch_script = "#!/bin/sh\nring script; srun -n 2 ring step; exec ring last";
    fs::write(slurm.directory().join("job"), batch_script).unwrap();
    let submission = "[ $SLURM_PROCID = 0 ] || sbatch -n 2 --output=job.out job";
    run_script(&slurm, "srun --mpi=pmi2 -N 2 -n 2", submission);
    let output = wait_for_file(&slurm.directory().join("job.out"), "last");
    assert_eq!(list_ranks(&output), "0/1 0/1 0/2 1/2", "{output}");

    // `script` gives srun a terminal.
    let start_on_terminal = |command: &str| {
        let mut script = slurm.build_client_command("script -qec");
        Process::start(
            script.args([command, "/dev/null"]).envs([("SHELL", "/bin/sh"), ("PS1", "ready> ")]),
        )
    };
    let mut shell = start_on_terminal("srun -N 2 -n 4 --pty sh");
    shell.wait_for_output("ready> ", 1);
    let mut input = shell.take_stdin();
    input.write_all(b"ring typed; trunkline run ring launched; exit\n").unwrap();
    let output = shell.wait().expect_success();
    assert!(output.contains("0/1 typed") && output.matches("/4 launched").count() == 4, "{output}");
    start_on_terminal("srun -N 2 -n 4 --pty ring direct").wait_for_output("0/4 direct", 1);
}

#[test]
fn run_uses_the_nodes_of_its_allocation() {
    let test_cluster = start_hosts();
    let slurm = Slurm::start_with_config(&test_cluster, SITE_CONFIG);
    let script = r#"set -e
        export SRUN_CPUS_PER_TASK=2 SLURM_LABELIO=1
        trunkline run --label sh -c 'echo $(hostname) $SLURMD_NODENAME $SLURM_CPUS_ON_NODE; ring word >&2'
        trunkline run -ppn 1 --transport tcp ring private >private.out
        trunkline run -np 1 cat <bytes.in >bytes.out"#;
    let bytes: Vec<u8> = (0..=u8::MAX).cycle().take(300_000).collect();
    fs::write(slurm.directory().join("bytes.in"), &bytes).unwrap();
    let output = run_script(&slurm, "salloc -N 2 --ntasks-per-node 2 -c 2", script);
    let expected = ["[0] alpha n1 4", "[1] alpha n1 4", "[2] beta n2 4", "[3] beta n2 4"];
    assert_eq!(sort_lines(&output), expected);
    assert_eq!(list_ranks(&wait_for_file(&slurm.directory().join("private.out"), "")), "0/2 1/2");
    assert!(fs::read(slurm.directory().join("bytes.out")).unwrap() == bytes);

    // The allocation outlives the launcher, so it is not Slurm that ends the ranks.
    let script = r#"trunkline run sh -c "$0" & echo launcher $!; wait; exec cat"#;
    let mut command = slurm.build_client_command("salloc -N 2 sh -c");
    let mut allocation = Process::start(command.args([script, TWO_PROCESS_SCRIPT]));
    let output = allocation.wait_for_output("\n", 3);
    let launcher_pid = output.lines().find_map(|line| line.strip_prefix("launcher ")).unwrap();
    run_script(&slurm, "", &format!("kill -KILL {launcher_pid}"));
    wait_until("the ranks have exited", || have_exited(&output));
}

#[test]
fn example_job_and_health_check_run_under_slurmd() {
    let mut test_cluster = start_hosts();
    let health_check = get_deploy_file("health-check");
    let config = format!("{SITE_CONFIG}\nHealthCheckProgram={health_check}\nHealthCheckInterval=2");
    let mut beta_service = test_cluster.cluster.nodes.pop().unwrap();
    let slurm = Slurm::start_with_config(&test_cluster, &config);
    run_script(&slurm, "", &format!("sbatch --output=job.out '{}'", get_deploy_file("job.sbatch")));
    wait_for_file(&slurm.directory().join("job.out"), "latency");

    let read_state = || run_script(&slurm, "", "sinfo --noheader --nodes=n2 --format='%t %E'");
    wait_until("the job has ended", || read_state().starts_with("idle"));
    beta_service.stop(Signal::TERM);
    wait_until("n2 is drained", || read_state().starts_with("drain trunkline: no service"));
    beta_service.restart();
    wait_until("n2 is resumed", || read_state().starts_with("idle"));
}
