//! Tests of `trunkline check`, the health metric and engine affinity on verbs devices.

use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;

use trunkline_tests::{Process, ProcessOutput, WAIT_TIMEOUT, run_command, wait_until};

use crate::guest::Guest;
use crate::guest_node::GuestNode;
use crate::kernel::{CleanupCommand, ExtraRails, build_memlock_prefix, run_command_line};
use crate::test_list::{TwoGuestTests, list_tests};

pub const TESTS: TwoGuestTests = list_tests![
    check_measures_rdma_link_and_reports_mtu_mismatch_and_memlock_limit,
    rdma_check_tests_each_rail_and_names_a_dead_one,
    health_and_check_track_port_state,
    engine_is_pinned_to_adapter_local_cpus,
];

/// Runs `check` from guest 0, and returns the report only there. A TCP connection replaces ssh.
fn run_check_on_both_guests(local: &GuestNode<'_>, options: &[&str]) -> Option<ProcessOutput> {
    let listener = TcpListener::bind((local.guest.get_address(1), 0)).unwrap();
    let [_, remote_address] =
        local.guest.exchange_text(&listener.local_addr().unwrap().to_string());
    if local.guest.index == 1 {
        let stream = OwnedFd::from(listener.accept().unwrap().0);
        let mut agent = local.node.build_cli_command(&["agent"]);
        agent.stdin(stream.try_clone().unwrap()).stdout(stream).status().unwrap();
        return None;
    }
    let remote_address = remote_address.replace(':', " ");
    let rsh = format!(r#"sh -c '[ $0 = node1 ] || exec "$@"; exec busybox nc {remote_address}'"#);
    let arguments = ["check", "--hosts", "node[0-1]", "--timeout", "80s", "--rsh", &rsh];
    let check = Process::start(local.node.build_cli_command(&arguments).args(options));
    Some(check.wait_with_timeout(3 * WAIT_TIMEOUT))
}

fn check_measures_rdma_link_and_reports_mtu_mismatch_and_memlock_limit(guest: &Guest) {
    let _cleanup = CleanupCommand("ip link set eth0 mtu 9000".into());
    let limit = build_memlock_prefix("--memlock=8388608");
    if guest.index == 1 {
        run_command_line("ip link set eth0 mtu 1500");
    }
    let local =
        GuestNode::start_with_prefix(guest, if guest.index == 0 { &limit } else { &[] }, &[]);
    let Some(output) = run_check_on_both_guests(&local, &[]) else { return };
    let report = output.expect_success();
    let is_measured = |line: &str| line.contains(" rdma ") && line.contains("B/s");
    assert!(report.lines().any(is_measured), "{report}");
    for finding in [
        "node1: the RDMA MTU is 1024, but 4096 on node0\n  fix: give the interfaces",
        "node0 to node1: the MTU is 9000 at the first end and 1500 at the other",
        "node0: the service's locked-memory limit is 8.0 MiB",
        "Errors: 0. Warnings: 3.",
    ] {
        assert!(report.contains(finding), "no {finding} in:\n{report}");
    }
}

fn rdma_check_tests_each_rail_and_names_a_dead_one(guest: &Guest) {
    // The guests' second adapters are on different links.
    let _rails = ExtraRails::add(&[2 + guest.index]);
    let local = GuestNode::start(guest, &["transport=tcp"]);
    let options = ["--rdma", "--light", "--case=truncation", "--case=fork_during_transfers"];
    let Some(output) = run_check_on_both_guests(&local, &options) else { return };
    print!("{}", output.stdout);
    let find_line = |start| output.stdout.lines().find(|line| line.starts_with(start));
    let rail = find_line("node0 rxe0:1 to node1 rxe0:1").unwrap_or_else(|| panic!("{output:?}"));
    assert!(rail.contains("B/s") && rail.contains("Gbit/s") && rail.ends_with("SLOW"), "{rail}");
    assert!(find_line("error: node1 rxe1:1: it reaches no free port of node0").is_some());
    assert!(output.stdout.contains("SRQ depth") && output.status.code() == Some(1));
}

fn health_and_check_track_port_state(guest: &Guest) {
    let _cleanup = CleanupCommand("ip link set eth0 up".into());
    // A port that has never worked is taken to be uncabled.
    run_command_line("ip link set eth0 down");
    let listen_setting = format!("peer_listen={}:0", guest.get_address(1));
    let local = GuestNode::start(guest, &["transport=auto", &listen_setting]);
    let is_healthy = || local.node.get_metric("trunkline_healthy", &[]) == 1.0;
    assert!(is_healthy());
    run_command(&mut local.node.build_cli_command(&["check"])).expect_success();
    run_command_line("ip link set eth0 up");
    wait_until("the port is usable", || local.get_port_field("mtu_bytes") > 0);
    run_command_line("ip link set eth0 down");
    wait_until("the node is unhealthy", || !is_healthy());
    let output = run_command(&mut local.node.build_cli_command(&["check"]));
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(output.stdout.contains("rxe0:1: the port is down)\n  fix: bring"), "{output:?}");
    run_command_line("ip link set eth0 up");
    wait_until("it is healthy again", is_healthy);
}

fn engine_is_pinned_to_adapter_local_cpus(guest: &Guest) {
    // Soft-RoCE has no PCI device, so the service gets a fake sysfs directory with a
    // `local_cpulist`.
    let fake_sysfs_script = r#"real=$(realpath /sys/class/infiniband/rxe0) && cd /sys/class &&
        mount -t tmpfs none infiniband && mkdir -p infiniband/rxe0/device &&
        ln -s "$real"/* infiniband/rxe0 && echo 1 >infiniband/rxe0/device/local_cpulist &&
        exec "$@""#;
    let settings: &[&str] = if guest.index == 0 { &["engine_cpus=[0]"] } else { &[] };
    let local = GuestNode::start_with_prefix(
        guest,
        &["unshare", "--mount", "sh", "-c", fake_sysfs_script, "sh"],
        settings,
    );
    let threads = fs::read_dir(format!("/proc/{}/task", local.node.process.id())).unwrap();
    let mut threads =
        threads.flat_map(|entry| fs::read_to_string(entry.unwrap().path().join("status")));
    let engine = threads.find(|status| status.starts_with("Name:\tengine-0\n")).unwrap();
    assert!(engine.contains(&format!("Cpus_allowed_list:\t{}\n", guest.index)), "{engine}");
}
