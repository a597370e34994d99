//! The limits on direct connections, and their revocation for rate caps and shares.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use trunkline::Endpoint;
use trunkline_tests::{Cluster, Network, Node, raise_descriptor_limit, wait_until};

use super::{
    EndpointPair, TCP, exchange_pings, expect_number, get_closed_count, get_connection_count,
};

/// Keeps `pair` busy for several request periods, and checks that it gets no connection.
#[track_caller]
fn expect_no_connection(pair: &mut EndpointPair) {
    let end = Instant::now() + Duration::from_millis(500);
    while Instant::now() < end {
        assert!(!pair.exchange_pings());
    }
}

#[test]
fn either_node_can_turn_them_off() {
    for setting in ["direct_connections=0", "max_direct_connections=0", "job_rate_limit=1GiB"] {
        let mut cluster = Cluster::start(1, &[TCP]);
        cluster.add_node(&[], &[TCP, setting]);
        expect_no_connection(&mut EndpointPair::open(&cluster, "job"));
        assert!(
            cluster.nodes.iter().all(|node| node.get_status()["direct_opened"] == 0),
            "{setting}"
        );
    }
}

#[test]
fn idle_connection_is_evicted_for_a_busy_pair() {
    let cluster = Cluster::start(2, &[TCP, "direct_connections=1"]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let mut third = cluster.open_endpoint(1, "job");
    pair.sender.send(pair.to, 1, &[7u64]).unwrap();
    wait_until("the busy pair has the connection", || {
        (0..8).all(|_| exchange_pings(&mut pair.sender, &mut third))
    });
    let node = &cluster.nodes[0];
    assert_eq!((get_connection_count(node), get_closed_count(node, "limit")), (1, 1));
    expect_number(&mut pair.receiver, pair.from, 7);
}

/// Every endpoint of `senders` sends 20 messages to every endpoint of `receivers`.
fn run_all_to_all(senders: &mut [Endpoint], receivers: &mut [Endpoint]) {
    const MESSAGE_COUNT: u64 = 20;
    for sender in senders {
        for receiver in receivers.iter() {
            let to = sender.connect(&receiver.address()).unwrap();
            (0..MESSAGE_COUNT).for_each(|number| sender.send(to, 1, &[number]).unwrap());
        }
        sender.progress();
        for receiver in receivers.iter_mut() {
            let from = receiver.connect(&sender.address()).unwrap();
            (0..MESSAGE_COUNT).for_each(|number| expect_number(receiver, from, number));
        }
    }
}

#[test]
fn sockets_stay_within_both_limits_in_an_all_to_all_of_256_endpoints() {
    const LANE_COUNT: usize = 2;
    raise_descriptor_limit();
    for (per_endpoint, per_node, limit) in [(1, 1024, 128), (16, 40, 40)] {
        let (network, mut cluster) = (Network::pair(), Cluster::start(0, &[]));
        let limits = [
            format!("direct_connections={per_endpoint}"),
            format!("max_direct_connections={per_node}"),
        ];
        for (host, listen) in
            network.hosts.iter().zip(["peer_listen=10.7.0.1:0", "peer_listen=10.7.0.2:0"])
        {
            cluster.add_node(&host.get_command_prefix(), &[TCP, listen, &limits[0], &limits[1]]);
        }
        let [mut left, mut right] = [0, 1]
            .map(|node| (0..128).map(|_| cluster.open_endpoint(node, "job")).collect::<Vec<_>>());
        run_all_to_all(&mut left, &mut right);
        run_all_to_all(&mut right, &mut left);
        for (node, host) in cluster.nodes.iter().zip(&network.hosts) {
            assert!((1..=limit).contains(&get_connection_count(node)));
            // The gRPC connections of a request close soon after it.
            wait_until("only lanes and direct connections are open", || {
                host.list_connections().len() <= LANE_COUNT + limit as usize
            });
        }
    }
}

#[test]
fn connections_take_only_a_share_of_the_descriptors() {
    let mut cluster = Cluster::start(1, &[TCP]);
    cluster.add_node(&["prlimit", "--nofile=128"], &[TCP]);
    let mut hub = cluster.open_endpoint(1, "job");
    let mut spokes: Vec<_> = (0..16).map(|_| cluster.open_endpoint(0, "job")).collect();
    let end = Instant::now() + Duration::from_secs(1);
    wait_until("there are connections", || {
        spokes.iter_mut().for_each(|spoke| _ = exchange_pings(&mut hub, spoke));
        Instant::now() > end && get_connection_count(&cluster.nodes[1]) > 0
    });
    // A fifth of the 64 that are not reserved for the service.
    assert!(get_connection_count(&cluster.nodes[1]) <= 12);
    cluster.open_endpoint(1, "job");
}

fn reload_settings(node: &mut Node, config_file: &Path, settings: &str) {
    std::fs::write(config_file, settings).unwrap();
    node.process.send_signal(Signal::HUP);
}

#[test]
fn reloaded_settings_revoke_connections_while_no_client_makes_a_call() {
    let mut cluster = Cluster::start(1, &[TCP]);
    let config_file = cluster.directory().join("trunkline.toml");
    std::fs::write(&config_file, "").unwrap();
    // The harness names /dev/null as the configuration file.
    let script =
        format!(r#"program=$1 && shift 4 && exec "$program" serve --config {config_file:?} "$@""#);
    cluster.add_node(&["sh", "-c", &script, "sh"], &[TCP]);
    let mut pair = EndpointPair::open(&cluster, "job");
    for (settings, reason) in
        [("job_rate_limit = '1MiB'", "rate_limit"), ("direct_connections = 0", "limit")]
    {
        reload_settings(&mut cluster.nodes[1], &config_file, "");
        pair.wait_for_direct();
        pair.sender.send(pair.to, 1, &[7u64]).unwrap();
        reload_settings(&mut cluster.nodes[1], &config_file, settings);
        wait_until("both ends are reset", || {
            cluster.nodes.iter().all(|node| get_connection_count(node) == 0)
        });
        assert_eq!(get_closed_count(&cluster.nodes[1], reason), 1);
        expect_number(&mut pair.receiver, pair.from, 7);
        expect_no_connection(&mut pair);
    }
}

#[test]
fn second_job_on_the_trunk_revokes_connections_until_it_is_idle() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut first = EndpointPair::open_direct(&cluster, "first");
    let mut second = EndpointPair::open(&cluster, "second");
    wait_until("the connection is revoked", || {
        first.exchange_pings();
        second.exchange_pings();
        cluster.nodes.iter().any(|node| get_closed_count(node, "shared_trunk") > 0)
    });
    wait_until("both jobs use the trunk", || !first.exchange_pings() & !second.exchange_pings());
    first.wait_for_direct();
}
