//! Connections between services: keys, unauthenticated clients, trunks and lost nodes.

mod unresponsive;

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use trunkline::launcher::Placement;
use trunkline::{Job, Joining, Source};
use trunkline_proto::address::{Address, Contact};
use trunkline_server::ClusterKey;
use trunkline_tests::{
    Cluster, Node, Process, WAIT_TIMEOUT, find_program, run_command, wait_until,
};

pub fn start_joining(cluster: &Cluster, node: usize, rank: u32, size: u32) -> Joining {
    let placement = cluster.build_placement("job", rank, size);
    Job::start_joining(&cluster.nodes[node].socket, &placement).unwrap()
}

/// A rank that joins, and then makes no call until it is killed.
pub fn start_idle_rank(cluster: &Cluster, node: usize, rank: usize, size: usize) -> Process {
    let barrier_directory = cluster.directory().join("idle");
    std::fs::create_dir_all(&barrier_directory).unwrap();
    let mut command = cluster.build_rank_command(node, "job", (rank, size), find_program("ring"));
    Process::start(command.arg("word").arg(barrier_directory).arg("2"))
}

fn run_ring_job(cluster: &Cluster, ranks_per_node: &[usize]) {
    cluster.launch_job("ring", ranks_per_node, find_program("ring"), &["word"]).expect_success();
}

#[test]
fn unauthenticated_connections_are_dropped_and_counted() {
    let cluster = Cluster::start(2, &[]);
    let connect_client = || TcpStream::connect(cluster.get_root_address()).unwrap();
    let mut idle_connections: Vec<_> = (0..600).map(|_| connect_client()).collect();
    idle_connections.last_mut().unwrap().write_all(b"\x16\x03").unwrap();
    for invalid_request in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"L-a-made-up-token"] {
        let mut stream = connect_client();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream.write_all(invalid_request).unwrap();
        let end = stream.read_to_end(&mut Vec::new());
        assert!(!end.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
    run_ring_job(&cluster, &[1, 1]);
    drop(idle_connections);
    let get_dropped_count =
        || cluster.nodes[0].get_metric("trunkline_peer_connections_dropped_total", &[]);
    wait_until("all dropped connections are counted", || get_dropped_count() == 602.0);
}

#[test]
fn key_rotation_succeeds_and_wrong_key_is_reported() {
    let [old_key, new_key] = [(); 2].map(|()| ClusterKey::generate().to_text());
    let get_secret = |text: &str| text.lines().last().unwrap().to_owned();
    let start = |keys: [String; 2]| {
        let mut cluster = Cluster::start(0, &[]);
        for (index, key) in keys.iter().enumerate() {
            let path = cluster.directory().join(format!("{index}.key"));
            ClusterKey::parse(key).unwrap().write(&path).unwrap();
            cluster.add_node(&[], &[&format!("key_file={}", path.display()), "log_level=debug"]);
        }
        cluster
    };
    run_ring_job(&start([old_key.clone(), old_key.clone() + &get_secret(&new_key)]), &[1, 1]);
    run_ring_job(
        &start([old_key.clone() + &get_secret(&new_key), new_key.clone() + &get_secret(&old_key)]),
        &[1, 1],
    );

    let cluster = start([old_key.clone(), new_key.clone()]);
    let _waiting_rank = start_joining(&cluster, 1, 1, 2);
    let read_status =
        || run_command(&mut cluster.nodes[1].build_cli_command(&["status"])).expect_success();
    wait_until("status names the key", || read_status().contains("another cluster key"));
    let logs = cluster.nodes[0].read_log() + &cluster.nodes[1].read_log();
    assert!(!logs.contains(&get_secret(&old_key)) && !logs.contains(&get_secret(&new_key)));
}

#[test]
fn missing_cluster_key_is_reported() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.nodes.push(Node::start(&cluster.directory().join("keyless/t.sock"), &[]));
    let error = start_joining(&cluster, 1, 1, 2).wait().unwrap_err().to_string();
    assert!(error.contains("has no cluster key"), "{error}");
}

#[test]
fn conflicting_job_parameters_fail_on_all_nodes() {
    let cluster = Cluster::start(2, &[]);
    for ((rank, size), reason) in [((0, 3), "rank 0 joined on"), ((1, 4), "its size is")] {
        let ranks = [start_joining(&cluster, 0, 0, 3), start_joining(&cluster, 1, rank, size)];
        for error in ranks.map(|rank| rank.wait().unwrap_err().to_string()) {
            assert!(error.contains(reason), "{error}");
        }
    }
    let ranks = [start_joining(&cluster, 0, 0, 2), start_joining(&cluster, 1, 1, 2)];
    assert_eq!(ranks.map(|rank| rank.wait().unwrap().rank()), [0, 1]);
}

#[test]
fn simultaneous_connects_leave_one_trunk() {
    let cluster = Cluster::start(2, &["transport=tcp", "log_level=warn"]);
    let mut endpoints = [0, 1].map(|node| cluster.open_endpoint(node, "j"));
    let addresses = [endpoints[1].address(), endpoints[0].address()];
    let peers = [0, 1].map(|end| endpoints[end].connect(&addresses[end]).unwrap());
    for round in 0..1000u32 {
        for end in [0, 1] {
            endpoints[end].send(peers[end], 0, &[round]).unwrap();
        }
        for end in &mut endpoints {
            let mut received = [0];
            end.recv(Source::Any, 0, &mut received).unwrap();
            assert_eq!(received, [round]);
        }
        cluster.nodes[round as usize % 2].break_lane();
    }
    for node in &cluster.nodes {
        let status = node.get_status();
        assert_eq!(status["trunks"].as_array().unwrap().len(), 1);
        assert!(status["trunks"][0]["links"].as_u64().unwrap() >= 999, "{status}");
    }
}

#[test]
fn preconnect_opens_all_trunks_and_status_reports_transport_reason() {
    let cluster = Cluster::start(3, &["transport=tcp"]);
    let ranks = [0, 1, 2].map(|rank| {
        let placement = Placement { preconnect: true, ..cluster.build_placement("j", rank, 3) };
        Job::start_joining(&cluster.nodes[rank as usize].socket, &placement).unwrap()
    });
    let _ranks = ranks.map(|rank| rank.wait().unwrap());
    for node in &cluster.nodes {
        assert_eq!(node.get_metric("trunkline_trunks", &[("transport", "tcp")]), 2.0);
        let reason = node.get_status()["trunks"][0]["reason"].clone();
        assert!(reason.as_str().unwrap().ends_with("transport is \"tcp\""), "{reason}");
    }
}

#[test]
fn node_loss_fails_an_idle_receive() {
    for (lost_node, survivor) in [(1, 2), (0, 1)] {
        let mut cluster = Cluster::start(3, &["link_timeout=3s", "restart_timeout=200ms"]);
        let mut ranks =
            Vec::from([0, 1, 2].map(|node| start_joining(&cluster, node, node as u32, 3)));
        wait_until("all have joined", || ranks.iter_mut().all(|rank| rank.is_ready().unwrap()));
        cluster.nodes[lost_node].stop(Signal::KILL);
        let mut job = ranks.swap_remove(survivor).wait().unwrap();
        let error = job.recv(Source::Any, 0, &mut [0u8]).unwrap_err().to_string();
        assert!(error.contains(&format!("rank {lost_node}")), "{error}");
    }
}

#[test]
fn published_name_resolves_remotely_until_close() {
    let cluster = Cluster::start(2, &[]);
    let [mut server, mut client] = [0, 1].map(|node| cluster.open_endpoint(node, "j"));
    let node = cluster.get_root_address().to_string();
    server.publish("store").unwrap();
    assert_eq!(client.resolve(&node, "store").unwrap(), server.address());
    assert!(matches!(client.resolve("", "store"), Err(trunkline::Error::NotFound(_))));
    server.close().unwrap();
    wait_until("the name is unpublished", || client.resolve(&node, "store").is_err());
}

#[test]
fn stale_address_does_not_block_other_jobs() {
    let cluster = Cluster::start(2, &[]);
    let [mut stale_sender, mut sender, mut receiver] =
        [(0, "misled"), (0, "j"), (1, "j")].map(|(node, job)| cluster.open_endpoint(node, job));
    let wrong_address = cluster.get_root_address();
    let stale_address = Address::new(
        receiver.address().id(),
        Contact::new(wrong_address.port(), [wrong_address.ip()]),
    );
    let peer = stale_sender.connect(&stale_address).unwrap();
    stale_sender.send(peer, 1, &[1u8]).unwrap();
    wait_until("the stale address has been tried", || {
        cluster.nodes[0].get_status()["trunks"].to_string().contains("another service answers")
    });
    let peer = sender.connect(&receiver.address()).unwrap();
    sender.send(peer, 0, &[2u8]).unwrap();
    sender.flush().unwrap();
    let mut received = [0u8];
    receiver.recv(Source::Any, 0, &mut received).unwrap();
    assert_eq!(received, [2]);
}
