//! Keepalive, `link_timeout`, and the closing and reopening of idle connections.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use trunkline_proto::ids::NodeId;
use trunkline_proto::shm::Ending;

use super::cluster::{CHUNK_BYTES, TestCluster};
use super::fake_transport::{FakeLink, NetworkProfile};
use crate::core::{EngineCommand, EngineEvent};

fn list_connected_peers(cluster: &TestCluster, node: usize) -> Vec<u64> {
    let trunks = cluster.nodes[node].core.take_snapshot().trunks;
    trunks.iter().filter(|trunk| trunk.connection.is_some()).map(|trunk| trunk.node.0).collect()
}

#[test]
fn keepalive_replaces_only_blackholed_connection() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::with_reordering(), 0);
    cluster.run_for(Duration::from_secs(300));
    assert_eq!(cluster.get_trunk_totals(0).connection_count, 1);
    cluster.lock_link().is_blackholed = true;
    cluster.clients[0].send_message(flow, 8);
    cluster.run_for(Duration::from_secs(7));
    assert_eq!(cluster.count_received_messages(0, 1), 1);
    let mut events = cluster.nodes.iter().flat_map(|node| &node.events);
    assert!(events.any(|event| matches!(event, EngineEvent::ConnectionFailed { reason, .. } if reason.contains("nothing has arrived"))));
}

#[test]
fn link_timeout_closes_flows_with_last_error() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    for (outage_seconds, is_lost) in [(100, false), (123, true)] {
        cluster.run_for(Duration::from_secs(1));
        (cluster.can_connect, cluster.lock_link().is_broken) = (false, true);
        cluster.clients[0].send_message(flow, 8);
        cluster.run_for(Duration::from_secs(1));
        cluster.send_command(
            0,
            EngineCommand::ReportConnectError { node: NodeId(1), reason: "no route".into() },
        );
        cluster.run_for(Duration::from_secs(outage_seconds));
        assert!(
            cluster
                .clients
                .iter()
                .all(|client| client.get_flow(flow).close_status.is_some() == is_lost)
        );
        cluster.can_connect = true;
    }
    assert_eq!(cluster.count_received_messages(0, 1), 1);
    let reason = "its node has not answered for 2m (link_timeout): no route".to_owned();
    assert_eq!(cluster.clients[0].get_flow(flow).close_status, Some((Ending::Lost, reason)));
    let counts = cluster.nodes[0].core.count_resources();
    assert_eq!((counts.remote_trunks, counts.remote_connections), (0, 0));
}

#[test]
fn peer_lost_in_outage_is_rejected_afterwards() {
    let mut cluster = TestCluster::new(2, NetworkProfile::without_delays(), 0);
    let (timed_out_client, lost_client, other_client) =
        (cluster.attach_client(0), cluster.attach_client(1), cluster.attach_client(1));
    cluster.can_connect = false;
    let flow = cluster.open_flow(timed_out_client, lost_client);
    cluster.run_for(Duration::from_secs(125));
    assert!(matches!(
        cluster.clients[timed_out_client].get_flow(flow).close_status,
        Some((Ending::Lost, _))
    ));

    cluster.can_connect = true;
    for sender in [lost_client, other_client] {
        assert_eq!(cluster.open_flow(sender, timed_out_client), flow);
        cluster.clients[sender].send_message(flow, 8);
    }
    cluster.run_for(Duration::from_secs(1));
    let rejected_flow = cluster.clients[lost_client].get_flow(flow);
    assert!(
        matches!(&rejected_flow.close_status, Some((Ending::Lost, reason)) if reason.contains("outage"))
    );
    assert_eq!(
        (rejected_flow.acked_count, cluster.count_received_messages(lost_client, timed_out_client)),
        (0, 0)
    );
    assert_eq!(cluster.count_received_messages(other_client, timed_out_client), 1);
}

#[test]
fn idle_connection_closes_and_reopens_on_demand() {
    let mut cluster =
        TestCluster::with_settings(2, NetworkProfile::with_reordering(), 0, |settings| {
            settings.idle_timeout = Duration::from_secs(5);
        });
    let (from, to) = (cluster.attach_client(0), cluster.attach_client(1));
    let flow = cluster.open_flow(from, to);
    for count in 1..=2 {
        cluster.clients[from].send_message(flow, 8);
        cluster.run_until(|cluster| cluster.count_received_messages(from, to) == count);
        cluster.run_for(Duration::from_secs(10));
        assert_eq!(
            (list_connected_peers(&cluster, 0), list_connected_peers(&cluster, 1)),
            (vec![], vec![])
        );
    }
    cluster.end_port(to, Ending::Died);
    cluster.run_until(|cluster| {
        matches!(cluster.clients[from].get_flow(flow).close_status, Some((Ending::Died, _)))
    });
    cluster.run_for(Duration::from_secs(10));
    for node in 0..2 {
        assert_eq!(
            (
                cluster.get_trunk_totals(node).connection_count,
                cluster.get_trunk_totals(node).failure_count
            ),
            (3, 0)
        );
        assert!(cluster.nodes[node].core.take_snapshot().trunks.is_empty());
    }
}

#[test]
fn node_loss_is_detected_on_dormant_trunk() {
    let mut cluster =
        TestCluster::with_settings(2, NetworkProfile::without_delays(), 0, |settings| {
            settings.idle_timeout = Duration::from_secs(5);
        });
    let (from, _, flow) = cluster.add_pair();
    cluster.run_for(Duration::from_secs(10));
    cluster.can_connect = false;
    cluster.run_for(Duration::from_secs(120));
    assert!(matches!(cluster.clients[from].get_flow(flow).close_status, Some((Ending::Lost, _))));
}

#[test]
fn max_trunks_closes_least_recently_used_connections() {
    let mut cluster =
        TestCluster::with_settings(5, NetworkProfile::with_reordering(), 0, |settings| {
            settings.max_trunks = 2
        });
    let sender = cluster.attach_client(0);
    let receivers = [1, 2, 3, 4].map(|node| cluster.attach_client(node));
    let flows = receivers.map(|receiver| cluster.open_flow(sender, receiver));
    for count in 1..=3 {
        for (receiver, flow) in receivers.into_iter().zip(flows) {
            cluster.clients[sender].send_message(flow, 8);
            cluster.run_until(|cluster| cluster.count_received_messages(sender, receiver) == count);
            cluster.run_for(Duration::from_secs(2));
        }
        assert_eq!(list_connected_peers(&cluster, 0), [3, 4]);
    }
    assert_eq!(cluster.get_trunk_totals(0).failure_count, 0);
}

#[test]
fn send_racing_with_close_handshake_is_delivered() {
    for (delay, sender) in (0..24).flat_map(|delay| [(delay, 0), (delay, 1)]) {
        let mut cluster =
            TestCluster::with_settings(2, NetworkProfile::with_reordering(), delay, |settings| {
                settings.idle_timeout = Duration::from_millis(10);
            });
        let (.., flow) = cluster.add_pair();
        cluster
            .run_until(|cluster| cluster.nodes[0].core.count_resources().closing_connections > 0);
        (0..delay).for_each(|_| cluster.run_step());
        cluster.clients[sender].send_message(flow, 8);
        cluster.run_until(|cluster| cluster.count_received_messages(sender, 1 - sender) == 1);
    }
}

#[test]
fn repeated_trunk_request_connects_once() {
    let mut cluster = TestCluster::new(2, NetworkProfile::without_delays(), 0);
    for _ in 0..2 {
        cluster.send_command(
            0,
            EngineCommand::RequestTrunk { node: NodeId(1), contact: Default::default() },
        );
        cluster.run_for(Duration::from_secs(10));
    }
    assert_eq!(
        (list_connected_peers(&cluster, 0), cluster.get_trunk_totals(0).connection_count),
        (vec![1], 1)
    );
}

#[test]
fn each_link_report_reads_a_bounded_number_of_connections() {
    let profile = NetworkProfile::without_delays();
    let mut cluster = TestCluster::new(1, profile.clone(), 0);
    let links: Vec<Arc<Mutex<FakeLink>>> = (0..300).map(|_| Arc::default()).collect();
    for (index, link) in links.iter().enumerate().rev() {
        let end = (link.clone(), 0);
        cluster.send_command(0, profile.build_connection(end, index + 1, 1, CHUNK_BYTES as u64));
    }
    let (mut nodes, mut total_read_counts) = (Vec::new(), Vec::<usize>::new());
    for _ in 0..4 {
        let (sender, receiver) = mpsc::channel();
        let callback = Box::new(move |reports| sender.send(reports).unwrap());
        cluster
            .send_command(0, EngineCommand::ReportLinks { after: nodes.last().copied(), callback });
        cluster.run_step();
        nodes.extend(receiver.try_recv().unwrap().into_iter().map(|report| report.node));
        let read_counts = links.iter().map(|link| link.lock().unwrap().socket_read_count);
        total_read_counts.push(read_counts.sum());
    }
    assert_eq!(total_read_counts, [128, 256, 300, 300]);
    assert_eq!(nodes, Vec::from_iter((1..=300).map(NodeId)));
}
