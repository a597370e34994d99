//! Sockets, links and services that fail under a direct connection.

use std::net::SocketAddrV4;

use trunkline_tests::{Cluster, Host, Network, pattern, wait_until};

use super::delivery::crash_endpoint;
use super::{EndpointPair, TCP, expect_number, get_closed_count, get_connection_count};
use crate::faults::start_cluster_on_veth;

/// More than the socket buffers hold.
const LARGE_BYTES: usize = 24 << 20;

/// Interrupts a large payload that has partly arrived, with small messages before and after it.
fn interrupt_transfer(pair: &mut EndpointPair, seed: u64, inject_fault: impl FnOnce()) {
    let requests = pair.start_transfer(LARGE_BYTES, seed);
    pair.exchange_pings();
    pair.receiver.progress();
    assert!(!pair.receiver.test(&requests[1]), "the payload has arrived before the fault");
    pair.sender.send(pair.to, 0, &[0u64]).unwrap();
    inject_fault();
    let later_send = pair.sender.isend(pair.to, 0, vec![1u64]);
    pair.finish_transfer(requests, seed);
    pair.sender.wait(later_send).0.unwrap();
    (0..2).for_each(|number| expect_number(&mut pair.receiver, pair.from, number));
}

#[test]
fn payload_continues_through_the_trunk_after_a_reset() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open(&cluster, "job");
    for (seed, node) in (1..).zip(&cluster.nodes) {
        pair.wait_for_direct();
        interrupt_transfer(&mut pair, seed, || {
            node.break_lane();
            wait_until("the connection is reset", || get_connection_count(node) == 0);
        });
    }
    assert!(cluster.nodes.iter().any(|node| get_closed_count(node, "trunk") > 0));
    assert!(pair.sender.stats().staged.messages > 0);
}

#[test]
fn payload_survives_a_restart_of_either_service() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open(&cluster, "job");
    for (seed, node) in (1..).zip(&mut cluster.nodes) {
        pair.wait_for_direct();
        interrupt_transfer(&mut pair, seed, || node.restart());
    }
    pair.wait_for_direct();
}

/// Opens a pair, and makes the receiver's host drop all packets of its direct connection.
fn open_stalled_pair(network: &Network, cluster: &Cluster) -> EndpointPair {
    let host = &network.hosts[1];
    let mut pair = EndpointPair::open(cluster, "job");
    pair.exchange_pings();
    wait_until("only the two lanes are open", || host.list_connections().len() == 2);
    let lanes = host.list_connections();
    pair.wait_for_direct();
    let is_new = |connection: &[SocketAddrV4; 2]| !lanes.contains(connection);
    for (index, [local, remote]) in host.list_connections().into_iter().filter(is_new).enumerate() {
        let condition = format!("tcp dport {} tcp sport {}", local.port(), remote.port());
        host.add_filter(&format!("stall{index}"), &condition);
    }
    pair
}

#[test]
fn complete_send_on_a_stalled_socket_arrives_without_a_further_call() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=60s");
    let mut pair = open_stalled_pair(&network, &cluster);
    let initial_count = pair.sender.stats().direct.messages;
    (0..3).for_each(|number| pair.sender.send(pair.to, 1, &[number as u64]).unwrap());
    assert_eq!(pair.sender.stats().direct.messages, initial_count + 3);
    (0..3).for_each(|number| expect_number(&mut pair.receiver, pair.from, number));
    assert_eq!(cluster.nodes[0].get_status()["trunks"][0]["breaks"], 0);
}

#[test]
fn messages_of_a_dead_sender_bypass_a_stalled_socket() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=60s");
    let mut pair = open_stalled_pair(&network, &cluster);
    (0..3).for_each(|number| pair.sender.send(pair.to, 1, &[number as u64]).unwrap());
    crash_endpoint(pair.sender);
    (0..3).for_each(|number| expect_number(&mut pair.receiver, pair.from, number));
}

#[test]
fn payload_on_a_stalled_socket_is_requested_again() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=60s");
    let mut pair = open_stalled_pair(&network, &cluster);
    pair.run_transfer(1 << 20, 1);
    pair.wait_for_direct();
}

#[test]
fn pushed_send_continues_through_the_trunk_with_an_enlarged_window() {
    const PUSHED_BYTES: usize = 90 << 10;
    let (host, mut cluster) = (Host::create_isolated_network(), Cluster::start(0, &[]));
    // Each packet empties the bucket, so its ACK waits for 0.5 ms.
    host.run_shell("tc qdisc add dev lo root tbf rate 1gbit burst 70000 mpu 65000 limit 10m");
    (0..2).for_each(|_| cluster.add_node(&host.get_command_prefix(), &[TCP]));
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    host.run_shell("tc qdisc delete dev lo root");
    // This enlarges the socket buffers.
    pair.run_transfer(LARGE_BYTES, 9);
    pair.wait_for_direct();
    // The first three exceed the window of the trunk.
    let sends = [0, 1, 2, 3].map(|seed| {
        if seed == 3 {
            cluster.nodes[0].break_lane();
            wait_until("the connection is reset", || get_connection_count(&cluster.nodes[0]) == 0);
        }
        pair.sender.isend(pair.to, seed, pattern::generate(PUSHED_BYTES, seed))
    });
    for (seed, send) in (0..).zip(sends) {
        let receive = pair.receiver.irecv(pair.from, seed, vec![0u8; PUSHED_BYTES]);
        pair.finish_transfer([send, receive], seed);
    }
}
