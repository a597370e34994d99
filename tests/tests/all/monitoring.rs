//! The monitoring interfaces: status, Prometheus metrics and gRPC reflection.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Signal;
use trunkline::{Endpoint, Source};
use trunkline_proto::address::Address;
use trunkline_server::ClusterKey;
use trunkline_tests::{Cluster, Process, find_tool, run_command, wait_until};

use crate::peers::{start_idle_rank, start_joining};

const JOB_NAME_WITH_ESCAPES: &str = "a\\\"b\n\u{1b}[2J\\";

/// Sends one message from node 0 to node 1.
fn send_one_message(cluster: &Cluster) -> [Endpoint; 2] {
    let [mut sender, mut receiver] =
        [0, 1].map(|node| cluster.open_endpoint(node, JOB_NAME_WITH_ESCAPES));
    let peer = sender.connect(&receiver.address()).unwrap();
    sender.send(peer, 0, &[0u8; 100]).unwrap();
    receiver.recv(Source::Any, 0, &mut [0u8; 100]).unwrap();
    [sender, receiver]
}

#[test]
fn job_series_are_valid_escaped_and_removed_with_the_job() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let (endpoints, node) = (send_one_message(&cluster), &cluster.nodes[0]);
    let mut promtool = Process::start(Command::new("promtool").args(["check", "metrics"]));
    promtool.take_stdin().write_all(node.scrape_metrics().as_bytes()).unwrap();
    promtool.wait().expect_success();
    let job = ("job_name", "a\\\\\\\"b\\n\u{1b}[2J\\\\");
    assert_eq!(node.get_metric("trunkline_job_bytes_total", &[job, ("protocol", "trunk")]), 100.0);
    assert_eq!(
        node.get_metric("trunkline_job_sent_messages_total", &[job, ("transport", "tcp")]),
        1.0
    );
    assert_eq!(node.get_metric("trunkline_grpc_requests_total", &[("method", "Node/Attach")]), 1.0);
    assert!(
        run_command(&mut node.build_cli_command(&["status"]))
            .expect_success()
            .contains(r#"a\"b\n\u{1b}[2J\"#)
    );
    drop(endpoints);
    wait_until("the job's series are removed", || !node.scrape_metrics().contains("job_name"));
    assert!(!node.read_log().contains('\u{1b}'));
}

#[test]
fn counters_without_job_labels_persist_after_jobs_end() {
    let cluster = Cluster::start(2, &["metrics_job_labels=false"]);
    let node = &cluster.nodes[0];
    drop(send_one_message(&cluster));
    wait_until("the first job has ended", || node.get_status()["job_count"] == 0);
    let _second_endpoints = send_one_message(&cluster);
    assert!(!node.scrape_metrics().contains("job_name") && !node.scrape_metrics().contains("uid"));
    assert_eq!(node.get_metric("trunkline_job_bytes_total", &[]), 200.0);
}

#[test]
fn only_key_mismatch_counts_as_refused_connection() {
    let mut cluster = Cluster::start(3, &["transport=tcp"]);
    let get_connection_count = |cluster: &Cluster, result: &str| {
        cluster.nodes[0].get_metric(&format!("trunkline_peer_connections_{result}_total"), &[])
    };
    // A connection that closes before its handshake, and then connections meant for another node.
    drop(TcpStream::connect(cluster.get_root_address()).unwrap());
    wait_until("the closed connection is dropped", || {
        get_connection_count(&cluster, "dropped") == 1.0
    });
    let [local, mut initiator, target] = [0, 1, 2].map(|node| cluster.open_endpoint(node, "job"));
    let wrong_address = Address::new(target.address().id(), local.address().contact());
    let peer = initiator.connect(&wrong_address).unwrap();
    initiator.send(peer, 0, &[0u8]).unwrap();
    // Closing would wait for that message.
    std::mem::forget(initiator);
    wait_until("the misdirected connections are dropped", || {
        get_connection_count(&cluster, "dropped") > 2.0
    });
    assert_eq!(get_connection_count(&cluster, "refused"), 0.0);

    let key = cluster.directory().join("other.key");
    ClusterKey::generate().write(&key).unwrap();
    cluster.nodes[1].stop(Signal::KILL);
    cluster.add_node(&[], &[&format!("key_file={}", key.display())]);
    let _wrong_key_rank = start_idle_rank(&cluster, 3, 1, 2);
    wait_until("the other key is counted", || get_connection_count(&cluster, "refused") > 0.0);
    wait_until("the key mismatch is logged", || {
        cluster.nodes[0].read_log().contains("it has another cluster key")
    });
}

#[test]
fn job_status_lists_missing_ranks_on_every_node() {
    let cluster = Cluster::start(2, &[]);
    let _ranks = [start_idle_rank(&cluster, 0, 0, 6), start_idle_rank(&cluster, 1, 2, 6)];
    for node in &cluster.nodes {
        let read_status =
            || run_command(&mut node.build_cli_command(&["status", "--job", "job"])).stdout;
        wait_until("status lists the missing ranks", || {
            read_status().contains("missing ranks: 1, 3-5")
        });
    }
}

#[test]
fn grpcurl_lists_and_calls_the_node_by_reflection() {
    let cluster = Cluster::start(1, &[]);
    let run_grpcurl = |arguments: &[&str]| {
        let mut command = Command::new(find_tool("grpcurl", "bin/grpcurl"));
        let target = format!("unix://{}", cluster.nodes[0].socket.display());
        run_command(command.arg("-plaintext").arg(target).args(arguments)).expect_success()
    };
    assert!(run_grpcurl(&["list"]).contains("trunkline.v1.Node"));
    assert!(run_grpcurl(&["list", "trunkline.v1.Node"]).contains("trunkline.v1.Node.Attach"));
    assert!(run_grpcurl(&["trunkline.v1.Node/Limits"]).contains("\"maxNameBytes\": 255"));
    assert!(run_grpcurl(&["grpc.health.v1.Health/Check"]).contains("\"SERVING\""));
    run_grpcurl(&["trunkline.v1.Node/Drain"]);
    wait_until("health shows the drain", || {
        run_grpcurl(&["grpc.health.v1.Health/Check"]).contains("NOT_SERVING")
    });
}

#[test]
fn job_status_shows_a_stopped_remote_rank() {
    let mut cluster = Cluster::start(3, &[]);
    let mut stopped_rank = start_idle_rank(&cluster, 2, 2, 3);
    let ranks = [start_joining(&cluster, 0, 0, 3), start_joining(&cluster, 1, 1, 3)];
    let [mut sender, mut receiver] = ranks.map(|rank| rank.wait().unwrap());
    stopped_rank.send_signal(Signal::STOP);
    let receive_thread = std::thread::spawn(move || receiver.recv(0, 0, &mut [0u8]).is_ok());
    let has_line = |cluster: &Cluster, [prefix, text]: [&str; 2]| {
        let status =
            run_command(&mut cluster.nodes[1].build_cli_command(&["status", "--job", "job"]))
                .expect_success();
        status.lines().any(|line| line.starts_with(prefix) && line.contains(text))
    };
    wait_until("status shows rank 1 as waiting", || {
        has_line(&cluster, ["1 ", "a message from rank 0"])
    });
    wait_until("status shows rank 2 as stopped", || has_line(&cluster, ["2 ", "stopped"]));
    cluster.nodes[2].stop(Signal::KILL);
    assert!(has_line(&cluster, ["127.0.0.1:", "unreachable"]));
    sender.send(1, 0, &[1u8]).unwrap();
    assert!(receive_thread.join().unwrap());
    stopped_rank.send_signal(Signal::KILL);
}
