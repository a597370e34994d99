//! `srun` on a real Slurm cluster of two nodes.

use std::fs;
use std::process::Command;

use trunkline_tests::mpi::MpiCluster;
use trunkline_tests::{
    Host, Process, WAIT_TIMEOUT, find_program, poll_until, run_command, wait_until,
};

use super::{TestCluster, check_job_isolation, start_launcher};

pub(super) struct Slurm<'a> {
    test_cluster: &'a TestCluster,
    daemons: Vec<Process>,
}

impl<'a> Slurm<'a> {
    fn start(test_cluster: &'a TestCluster) -> Self {
        Self::start_with_config(test_cluster, "NodeName=alpha,beta CPUs=8")
    }

    /// `node_config` holds the lines of `slurm.conf` that define two nodes, and any others.
    pub(super) fn start_with_config(test_cluster: &'a TestCluster, node_config: &str) -> Self {
        let (directory, hosts) =
            (test_cluster.cluster.directory().display(), &test_cluster.network.hosts);
        let user = run_command(Command::new("id").arg("-un")).expect_success();
        let user = user.trim();
        let config = format!(
            "ClusterName=test
            SlurmctldHost=alpha
            SlurmUser={user}
            SlurmdUser={user}
            AuthInfo=socket={directory}/munge.socket
            StateSaveLocation={directory}
            SlurmdSpoolDir=/run/slurmd
            ProctrackType=proctrack/pgid
            MailProg=/bin/true
            MpiDefault=none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            {node_config}
            PartitionName=all Nodes=ALL Default=YES\n"
        );
        fs::write(format!("{directory}/slurm.conf"), config).unwrap();
        // The services and the health check have no SLURM_CONF.
        for host in hosts {
            host.run_shell(&format!(
                "mount -t tmpfs tmpfs /etc/slurm && ln -s '{directory}/slurm.conf' /etc/slurm"
            ));
        }
        run_command(
            hosts[0].build_command("mungekey").arg(format!("--keyfile={directory}/munge.key")),
        )
        .expect_success();
        let mut munged_command = hosts[0].build_user_command("munged");
        // `--force`, as munged rejects a socket in a directory that other users cannot access.
        munged_command.args([
            "--foreground",
            "--force",
            &format!("--socket={directory}/munge.socket"),
        ]);
        munged_command.args(
            ["key", "pid", "seed"].map(|file| format!("--{file}-file={directory}/munge.{file}")),
        );
        let mut slurm = Self { test_cluster, daemons: vec![Process::start(&mut munged_command)] };
        wait_until("munged listens", || fs::exists(format!("{directory}/munge.pid")).unwrap());

        for (host, daemon) in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")] {
            let daemon = Process::start(slurm.build_command(&hosts[host], daemon).arg("-D"));
            slurm.daemons.insert(0, daemon);
        }
        wait_until("both nodes are idle", || {
            run_command(slurm.build_command(&hosts[0], "sinfo").args(["-h", "-o", "%D %t"])).stdout
                == "2 idle\n"
        });
        slurm
    }

    fn build_command(&self, host: &Host, program: &str) -> Command {
        let mut command = host.build_user_command(program);
        command.env("SLURM_CONF", self.test_cluster.cluster.directory().join("slurm.conf"));
        command
    }

    pub(super) fn directory(&self) -> &std::path::Path {
        self.test_cluster.cluster.directory()
    }

    pub(super) fn build_client_command(&self, arguments: &str) -> Command {
        let mut arguments = arguments.split(' ');
        let mut command =
            self.build_command(&self.test_cluster.network.hosts[0], arguments.next().unwrap());
        command.args(arguments);
        command
    }
}

/// Prints the name of each process in the caller's network namespace.
const LIST_PROCESSES_SCRIPT: &str = "for process in /proc/[0-9]*; do
    [ $process/ns/net -ef /proc/self/ns/net ] && cat $process/comm; done; true";

impl Drop for Slurm<'_> {
    /// Ends the cluster's steps while its daemons run. A `slurmstepd` reports to the controller even
    /// after its job has left the queue, and would retry that for ever.
    fn drop(&mut self) {
        run_command(&mut self.build_client_command("scancel --partition=all"));
        let has_step = |host: &Host| host.run_shell(LIST_PROCESSES_SCRIPT).contains("slurmstepd");
        let hosts = &self.test_cluster.network.hosts;
        let result = poll_until(WAIT_TIMEOUT, || (!hosts.iter().any(has_step)).then_some(()));
        assert!(
            result.is_some() || std::thread::panicking(),
            "a slurmstepd still runs {WAIT_TIMEOUT:?} after scancel"
        );
    }
}

#[test]
fn srun_jobs_and_steps_are_isolated_in_any_distribution() {
    let test_cluster = TestCluster::start();
    let slurm = Slurm::start(&test_cluster);
    check_job_isolation(5, |job, arguments| {
        let distribution = ["cyclic", "plane=2"][job];
        start_launcher(
            &mut slurm.build_client_command(&format!("srun -N 2 -n 5 -m {distribution}")),
            arguments,
        )
    });
    test_cluster.check_trunk_was_used();

    // Two steps of one allocation at once. In the second, rank 0 is not on the root node.
    let (barrier_directory, hosts) =
        (tempfile::tempdir().unwrap(), test_cluster.cluster.directory().join("hosts"));
    fs::write(&hosts, "beta\nalpha\nbeta\n").unwrap();
    let script = r#"srun --overlap -n 4 -m block "$0" first "$1" 2 &
        SLURM_HOSTFILE=$2 srun --overlap -n 3 -m arbitrary "$0" second "$1" 2 && wait $!"#;
    let mut allocation = slurm.build_client_command("salloc -N 2 -n 4 --ntasks-per-node 2 sh -c");
    allocation.arg(script).arg(find_program("ring")).arg(barrier_directory.path()).arg(hosts);
    let output = run_command(&mut allocation).expect_success();
    let counts = ["/4 first slurm-", "/3 second slurm-"].map(|text| output.matches(text).count());
    assert_eq!(counts, [4, 3], "{output}");

    check_nested_launchers(&slurm);
    check_mpi_under_exec(&slurm);
}

fn check_mpi_under_exec(slurm: &Slurm) {
    let directory = slurm.test_cluster.cluster.directory();
    let mut compiler = Command::new(MpiCluster::find_source("compile"));
    run_command(compiler.arg(directory).arg("allocator")).expect_success();
    let mut launcher = slurm.build_client_command("srun --mpi=pmi2 -N 2 -n 2");
    launcher.arg(find_program("trunkline")).args(["exec", "--"]);
    launcher.arg(directory.join("allocator-mpich")).arg("reuse").env("TRUNKLINE_STATS", "1");
    let output = run_command(&mut launcher);
    assert!(output.stderr.contains("rank 1 allocator: converted 1 "), "{output:?}");
    assert_eq!(output.expect_success(), "reuse passed\n");
}

fn check_nested_launchers(slurm: &Slurm) {
    let pytorch_workers = r#"export WORLD_SIZE=2 MASTER_ADDR=alpha MASTER_PORT=29500
        RANK=0 "$RING" word & RANK=1 "$RING" word && wait $!"#;
    for (script, expected_ranks) in [
        (r#"srun -n 1 sh -c "$WORKERS""#, "0/2 1/2"),
        (r#""$RUN" run -- srun -N 2 -n 3 "$RING" word"#, "0/3 1/3 2/3"),
        (r#"srun -n 2 "$RUN" run -n 1 "$RING" word"#, "0/1 0/1"),
        (r#"srun --mpi=pmi2 -N 2 -n 2 "$RING" word"#, "0/2 1/2"),
    ] {
        let mut shell = slurm.build_client_command("sh -c");
        shell.envs([("RUN", find_program("trunkline")), ("RING", find_program("ring"))]);
        let output =
            run_command(shell.arg(script).env("WORKERS", pytorch_workers)).expect_success();
        assert_eq!(super::list_ranks(&output), expected_ranks, "{script}");
    }
}

#[test]
fn drain_between_two_steps_lets_the_slurm_job_finish() {
    // Slurm and the services must see the same user id.
    if trunkline_tests::users::rerun_as_root() {
        return;
    }
    let test_cluster = TestCluster::start();
    let slurm = Slurm::start(&test_cluster);
    let mut allocation = slurm.build_client_command("salloc -N 2 -n 2 sh -c");
    allocation.arg(r#"srun "$0" first && echo between && cat && srun "$0" second"#);
    let mut allocation = Process::start(allocation.arg(find_program("ring")));
    allocation.wait_for_output("between", 1);

    // No process of the job is on this node now.
    let (host, node) = (&test_cluster.network.hosts[1], &test_cluster.cluster.nodes[1]);
    let mut drain = slurm.build_command(host, find_program("trunkline").to_str().unwrap());
    let mut drain = Process::start(drain.arg("drain").arg("--socket").arg(&node.socket));
    wait_until("the drain names the job", || drain.stderr().contains("Still running: Slurm job 1"));
    let error = trunkline::Endpoint::open_at(&node.socket, "other").unwrap_err();
    assert!(error.to_string().contains("is draining") && drain.is_running(), "{error}");
    assert_eq!(allocation.wait().expect_success().matches("/2 second").count(), 2);
    drain.wait().expect_success();
}
