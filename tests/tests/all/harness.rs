//! The harness's own guarantees, on which other tests depend.

use std::process::Command;

use trunkline_tests::{Network, Process};

#[test]
fn dropped_process_is_terminated() {
    let process = Process::start(Command::new("sleep").arg("600"));
    let proc_directory = format!("/proc/{}", process.id());
    drop(process);
    assert!(!std::fs::exists(proc_directory).unwrap());
}

#[test]
fn hosts_have_own_hostnames_and_only_their_link_route() {
    let network = Network::pair();
    let beta_host = &network.hosts[1];
    assert_eq!(beta_host.run_shell("hostname"), "beta\n");
    assert!(beta_host.run_shell("getent hosts alpha").starts_with("10.7.0.1 "));
    let routes = beta_host.run_shell("ip route");
    assert!(routes.starts_with("10.7.0.0/24 dev eth0") && routes.lines().count() == 1, "{routes}");
}
