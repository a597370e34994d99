//! `trunkline run --hostfile` through a real sshd on each host.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;
use trunkline_tests::{Network, Process, find_program, run_command, wait_until, write_script};

use super::{TestCluster, check_job_isolation, start_launcher};
use crate::run::{TWO_PROCESS_SCRIPT, check_bytes_are_preserved, have_exited, sort_lines};

/// Daemons that accept only a key made for the test, and use none of the machine's ssh files.
pub struct Sshd {
    /// An `ssh` that logs in to them.
    pub client: String,
    daemons: Vec<Process>,
    directory: TempDir,
}

impl Sshd {
    pub fn start(network: &Network) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().display();
        let mut keygen = Command::new("ssh-keygen");
        run_command(keygen.args(["-q", "-t", "ed25519", "-N", "", "-f", &format!("{path}/key")]))
            .expect_success();
        let public_key = fs::read_to_string(format!("{path}/key.pub")).unwrap();
        let write_file = |name, text: String| fs::write(format!("{path}/{name}"), text).unwrap();
        write_file("known_hosts", format!("* {public_key}"));
        write_file(
            "sshd_config",
            format!(
                "Port 2222\nHostKey {path}/key\nAuthorizedKeysFile {path}/key.pub\nPidFile none\n\
                 AuthenticationMethods publickey\nStrictModes no\nPermitUserRC no\n\
                 SetEnv HOME={path}\n"
            ),
        );
        write_file(
            "ssh_config",
            format!(
                "Port 2222\nIdentityFile {path}/key\nIdentitiesOnly yes\nIdentityAgent none\n\
                 UserKnownHostsFile {path}/known_hosts\nBatchMode yes\n\
                 KexAlgorithms curve25519-sha256\nHost alias\nHostName alpha\n"
            ),
        );
        let client = format!("{path}/ssh");
        write_script(
            Path::new(&client),
            &format!("exec /usr/bin/ssh -F '{path}/ssh_config' \"$@\""),
        );

        let daemons = network.hosts.iter().map(|host| {
            host.run_shell("mkdir -m 755 /run/sshd");
            let mut command = host.build_user_command("/usr/sbin/sshd");
            let daemon =
                Process::start(command.args(["-De", "-f", &format!("{path}/sshd_config")]));
            wait_until("sshd listens", || daemon.stderr().contains("Server listening"));
            daemon
        });
        Self { client, daemons: daemons.collect(), directory }
    }

    /// `trunkline run` on the first host, with a host file of `hosts`.
    fn build_launcher(&self, network: &Network, hosts: &str) -> Command {
        let file = tempfile::NamedTempFile::new_in(&self.directory).unwrap().keep().unwrap().1;
        fs::write(&file, hosts).unwrap();
        let mut command = network.hosts[0].build_command(find_program("trunkline"));
        command.args(["run", "--rsh", &self.client, "--hostfile"]).arg(file);
        command
    }
}

#[test]
fn one_login_per_host_starts_services_and_ranks() {
    let network = Network::pair();
    let sshd = Sshd::start(&network);
    // Login scripts often print something.
    fs::write(sshd.directory.path().join(".bashrc"), "printf Welcome").unwrap();
    let mut command = sshd.build_launcher(&network, "alias\nbeta slots=3\nalias\n");
    command.args(["--label", "--fan-out", "1", "sh", "-c", r#"echo $(hostname) $(cat); "$0" >&2"#]);
    let mut launcher = Process::start(command.arg(find_program("all_pairs")));
    launcher.take_stdin().write_all(b"typed").unwrap();
    let result = launcher.wait();
    assert!(result.stderr.contains("[0] 5 ranks checked"), "{}", result.stderr);
    let expected = ["[0] alpha typed", "[1] beta", "[2] beta", "[3] beta", "[4] alpha"];
    assert_eq!(sort_lines(&result.expect_success()), expected);
    for daemon in &sshd.daemons {
        assert_eq!(daemon.stderr().matches("Accepted publickey").count(), 1);
    }
    check_bytes_are_preserved(&mut sshd.build_launcher(&network, "alpha\nbeta"));
}

#[test]
fn installed_services_are_used_unless_one_is_missing() {
    let mut test_cluster = TestCluster::start();
    let sshd = Sshd::start(&test_cluster.network);
    let launcher = || sshd.build_launcher(&test_cluster.network, "alpha:2\nbeta");
    check_job_isolation(3, |_, arguments| start_launcher(&mut launcher(), arguments));
    test_cluster.check_trunk_was_used();

    test_cluster.cluster.nodes[1].stop(Signal::TERM);
    let result = run_command(launcher().arg(find_program("all_pairs")));
    assert!(result.stderr.contains("beta has no service"), "{}", result.stderr);
    assert!(result.expect_success().contains("3 ranks checked"));
}

#[test]
fn remote_ranks_exit_on_failure_or_launcher_kill() {
    let network = Network::pair();
    let sshd = Sshd::start(&network);
    let start_job = |hosts, script| {
        Process::start(sshd.build_launcher(&network, hosts).args(["sh", "-c", script]))
    };

    let error = start_job("alpha\nbeta", "[ $TRUNKLINE_RANK = 1 ] && exit 3; sleep 600")
        .wait()
        .expect_failure();
    assert!(error.contains("rank 1 on beta exited with status 3"), "{error}");
    let error = start_job("alpha\nbeta port=2223", "true").wait().expect_failure();
    assert!(error.contains("trunkline: beta: ") && error.contains("status 255"), "{error}");

    let mut launcher = start_job("alpha\nbeta", TWO_PROCESS_SCRIPT);
    let pids = launcher.wait_for_output("\n", 2);
    launcher.send_signal(Signal::KILL);
    wait_until("the ranks have exited", || have_exited(&pids));
}

#[test]
fn this_node_needs_no_login_under_any_of_its_names() {
    let network = Network::pair();
    let sshd = Sshd::start(&network);
    network.hosts[0].set_host_entries("10.7.0.1 alpha alpha-ib\n10.7.0.2 beta");
    network.hosts[1].set_host_entries("10.7.0.2 beta");
    // An address that every node has, as on a container bridge, is the first that alpha advertises.
    for host in &network.hosts {
        host.run_shell("ip link add a0 up type veth peer a1 && ip link set a1 up && ip address add 10.9.0.1/24 dev a0");
    }
    for (first_host, port) in [("localhost", 7470), ("10.7.0.1", 0), ("alpha-ib", 0)] {
        let mut command = network.hosts[0].build_command(find_program("trunkline"));
        command.args([
            "run",
            "--hosts",
            &format!("{first_host} beta"),
            "--set",
            "interfaces=a0,eth0",
        ]);
        command.args(["--set", &format!("peer_listen=[::]:{port}")]);
        // The user has logged in to alpha at an address that beta cannot reach.
        command.env("SSH_CONNECTION", "192.0.2.9 50000 192.0.2.1 22");
        command.env("PATH", format!("{}:/usr/bin:/bin", sshd.directory.path().display()));
        let output = run_command(command.arg(find_program("all_pairs"))).expect_success();
        assert!(output.contains("2 ranks checked"), "{output}");
    }
    let count_logins = |daemon: &Process| daemon.stderr().matches("Accepted publickey").count();
    assert_eq!(sshd.daemons.iter().map(count_logins).collect::<Vec<_>>(), [0, 3]);
}

#[test]
fn nodes_that_cannot_meet_are_named_before_any_rank_starts() {
    let mut test_cluster = TestCluster::start();
    let sshd = Sshd::start(&test_cluster.network);
    let expect_refusal = |network: &Network, options: &[&str], expected_error: &str| {
        let output =
            run_command(sshd.build_launcher(network, "alpha\nbeta").args(options).arg("hostname"));
        assert_eq!(output.stdout, "");
        let error = output.expect_failure();
        assert!(error.contains("trunkline: beta: ") && error.contains(expected_error), "{error}");
    };
    // An sshd without privileges has one user, so a user namespace gives the login another id.
    let wrapper = sshd.directory.path().join("as-other-user");
    write_script(
        &wrapper,
        &format!(
            "[ $(hostname) = beta ] && prefix='unshare --map-user=4242'; exec $prefix '{}' \"$@\"",
            find_program("trunkline").display()
        ),
    );
    expect_refusal(
        &test_cluster.network,
        &["--remote-path", wrapper.to_str().unwrap()],
        "user id 4242",
    );

    let other_key = test_cluster.cluster.directory().join("other.key");
    run_command(trunkline_tests::build_cli_command(&["keygen"]).arg(&other_key)).expect_success();
    test_cluster.cluster.nodes[1].settings.push(format!("key_file={}", other_key.display()));
    test_cluster.cluster.nodes[1].restart();
    expect_refusal(&test_cluster.network, &[], "another cluster key");
}
