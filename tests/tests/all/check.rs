//! `trunkline check` on real services, each with a typical installation error.

use std::process::Command;

use rustix::process::Signal;
use trunkline_server::ClusterKey;
use trunkline_tests::{Cluster, Network, build_cli_command, run_command, write_script};

/// Checks the cluster's nodes as `n0`, `n1` and so on. Each is entered with its prefix, if any.
fn build_check_command(cluster: &Cluster, prefixes: &[String], arguments: &[&str]) -> Command {
    let mut script = "case $1 in\n".to_owned();
    for (index, node) in cluster.nodes.iter().enumerate() {
        let (socket, prefix) = (node.socket.display(), prefixes.get(index).map_or("", |p| p));
        script +=
            &format!("n{index}) shift; TRUNKLINE_SOCKET='{socket}' exec {prefix} sh -c \"$*\";;\n");
    }
    let rsh = cluster.directory().join("rsh");
    write_script(&rsh, &(script + "*) exit 255;;\nesac"));
    let mut command = build_cli_command(&["check", "--rsh"]);
    command.arg(rsh).args(arguments);
    command
}

/// Asserts that the check exits with `expected_code`, and returns its report.
#[track_caller]
fn run_check(command: &mut Command, expected_code: i32) -> String {
    let output = run_command(command);
    assert_eq!(output.status.code(), Some(expected_code), "{output:?}");
    output.stdout
}

#[track_caller]
fn assert_finding(report: &str, line_prefix: &str, problem: &str, expected_fix: &str) {
    let mut pairs = report.lines().zip(report.lines().skip(1));
    let is_found = pairs.any(|(line, next)| {
        line.starts_with(line_prefix) && line.contains(problem) && next.contains(expected_fix)
    });
    assert!(is_found, "no {line_prefix} {problem} in:\n{report}");
}

#[test]
fn healthy_nodes_from_a_crlf_host_file_pass_with_all_links_measured() {
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    cluster.add_node(&[], &["transport=tcp", "link_timeout=2m"]);
    let hosts = cluster.directory().join("hosts");
    std::fs::write(&hosts, "\u{feff}n0\tslots=2 \r\nn1  \r\nn2\r\n").unwrap();
    let report =
        run_check(build_check_command(&cluster, &[], &["--all-pairs", "--hostfile"]).arg(hosts), 0);
    let links = report.lines().filter(|line| line.contains(" tcp ") && line.contains("B/s"));
    assert_eq!(links.count(), 3, "{report}");
    assert_finding(&report, "warning: n2:", "link_timeout is \"2m\", but \"1m\" on n0, n1", "one");
}

#[test]
fn missing_adapter_and_low_limits_fail_only_in_strict_mode() {
    let mut cluster = Cluster::start(0, &[]);
    // A machine that has adapters shows none to a service without /sys/class and /dev/infiniband.
    let hide_adapters_script = r#"for directory in /sys/class /dev/infiniband; do
        [ ! -d $directory ] || mount -t tmpfs none $directory; done; exec "$@""#;
    let network = Network::new(&["alone"]);
    let limits =
        ["sh", "-c", hide_adapters_script, "sh", "prlimit", "--memlock=65536", "--nofile=512"];
    cluster.add_node(&[&network.hosts[0].get_command_prefix()[..], &limits].concat(), &[]);
    let node = &cluster.nodes[0];
    let text = run_check(&mut node.build_cli_command(&["check"]), 0);
    assert_finding(&text, "warning:", "this node has no RDMA adapter", "ibv_devinfo");
    assert_finding(&text, "warning:", "locked-memory limit is 64.0 KiB", "LimitMEMLOCK=infinity");
    assert_finding(&text, "warning:", "only 512 descriptors", "LimitNOFILE");
    run_check(&mut node.build_cli_command(&["check", "--strict"]), 1);
}

#[test]
fn wrong_or_missing_key_is_reported_for_its_node_only() {
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    let keys = ["other.key", "absent.key"].map(|name| cluster.directory().join(name));
    ClusterKey::generate().write(&keys[0]).unwrap();
    for key in keys {
        cluster.add_node(&[], &["transport=tcp", &format!("key_file={}", key.display())]);
    }
    let report = run_check(&mut build_check_command(&cluster, &[], &["--hosts", "n[0-3]"]), 1);
    assert_finding(&report, "error: n", "n1 to n2", "trunkline keygen");
    assert_finding(&report, "error: n", "another cluster key", "trunkline keygen");
    assert_finding(&report, "error: n3:", "no cluster key", "trunkline keygen");
    assert_eq!((report.matches("BROKEN").count(), report.matches("B/s").count()), (2, 1));
}

#[test]
fn terminated_suspended_and_unreachable_nodes_are_distinguished() {
    let mut cluster = Cluster::start(3, &["transport=tcp"]);
    cluster.nodes[1].stop(Signal::TERM);
    cluster.nodes[2].process.send_signal(Signal::STOP);
    let report = run_check(
        &mut build_check_command(&cluster, &[], &["--hosts", "n[0-3]", "--timeout", "3s"]),
        1,
    );
    assert_finding(&report, "error: n1:", "no service is running", "systemctl start trunkline");
    assert_finding(&report, "error: ", "n2: the service did not answer", "systemctl restart");
    assert_finding(&report, "error: n3:", "status 255", "ssh NODE true");
}

#[test]
fn mtu_mismatch_reports_both_values() {
    let (network, mut cluster) = (Network::pair(), Cluster::start(0, &[]));
    network.hosts[0].run_shell("ip link set eth0 mtu 9000");
    for host in &network.hosts {
        cluster.add_node(&host.get_command_prefix(), &["peer_listen=[::]:7470", "transport=tcp"]);
    }
    let prefixes: Vec<_> =
        network.hosts.iter().map(|host| host.get_command_prefix().join(" ")).collect();
    let report = run_check(&mut build_check_command(&cluster, &prefixes, &["--hosts", "n0,n1"]), 0);
    assert_finding(
        &report,
        "warning: n0 to n1:",
        "MTU is 9000 at the first end and 1500",
        "ip link",
    );
}
