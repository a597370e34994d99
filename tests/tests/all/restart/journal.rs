//! A journal that cannot be written or read.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use trunkline::Ending;
use trunkline_tests::{
    Cluster, Node, WAIT_TIMEOUT, build_cli_command, find_tool, run_command, wait_until,
};

use crate::open_jobs::exchange_messages;

/// Puts a directory at the journal's path, which makes writes fail even for root.
fn block_journal(node: &Node) -> PathBuf {
    let path = node.socket.with_extension("sock.journal");
    fs::create_dir(&path).unwrap();
    path
}

fn is_serving(node: &Node) -> bool {
    let mut grpcurl = Command::new(find_tool("grpcurl", "bin/grpcurl"));
    grpcurl.arg("-plaintext").arg(format!("unix://{}", node.socket.display()));
    run_command(grpcurl.arg("grpc.health.v1.Health/Check")).expect_success().contains("\"SERVING\"")
}

#[test]
fn failed_write_is_unhealthy_and_retried() {
    let mut cluster = Cluster::start(2, &[]);
    let journal = block_journal(&cluster.nodes[0]);
    let [mut first, mut second] = [0, 1].map(|node| cluster.open_endpoint(node, "j"));
    let node = &mut cluster.nodes[0];
    assert_eq!(node.get_metric("trunkline_healthy", &[]), 0.0);
    assert!(
        run_command(&mut node.build_cli_command(&["status"]))
            .expect_success()
            .contains("Unhealthy: cannot write")
    );
    wait_until("gRPC health shows the failure", || !is_serving(node));

    fs::remove_dir(journal).unwrap();
    wait_until("the write has been retried", || is_serving(node));
    assert_eq!(node.get_status()["healthy"], true);
    node.restart();
    exchange_messages(&mut first, &mut second);
}

#[test]
fn endpoint_missing_from_journal_is_reported_as_lost() {
    let mut cluster = Cluster::start(2, &[]);
    let journal = block_journal(&cluster.nodes[0]);
    let [unrecorded_endpoint, mut sender] = [0, 1].map(|node| cluster.open_endpoint(node, "j"));
    cluster.nodes[0].stop(Signal::KILL);
    fs::remove_dir(journal).unwrap();
    cluster.nodes[0].restart();
    let peer = sender.connect(&unrecorded_endpoint.address()).unwrap();
    sender.send(peer, 0, &[1u8]).unwrap();
    assert_eq!(
        sender.departure(WAIT_TIMEOUT).expect("no departure was reported").ending,
        Ending::Lost
    );
}

#[test]
fn unreadable_journal_prevents_start() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    node.stop(Signal::TERM);
    block_journal(node);
    let mut serve_command =
        build_cli_command(&["serve", "--config", "/dev/null", "--until-stdin-closes"]);
    let error = run_command(
        serve_command.args(["--set", "metrics_listen=off", "--socket"]).arg(&node.socket),
    )
    .expect_failure();
    assert!(error.contains("cannot read the journal"), "{error}");
}
