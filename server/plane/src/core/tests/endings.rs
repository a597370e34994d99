//! Endpoints that have ended, are unknown, or have not resumed yet.

use std::time::Duration;

use trunkline_proto::shm::{Command, Ending};

use super::cluster::{TestCluster, UID};
use super::fake_transport::NetworkProfile;
use crate::core::{EngineCommand, EngineEvent};

#[test]
fn sender_death_is_reported_after_its_messages() {
    for seed in 0..10 {
        let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::with_reordering(), seed);
        cluster.clients[1].is_receiving = false;
        (0..500).for_each(|_| cluster.clients[0].send_message(flow, 1000));
        cluster.end_port(0, Ending::Died);
        cluster.run_for(Duration::from_secs(5));
        assert!(
            !cluster.has_drained(0) && cluster.clients[1].get_flow(flow).close_status.is_none()
        );

        cluster.clients[1].is_receiving = true;
        cluster.run_until(|cluster| cluster.clients[1].get_flow(flow).close_status.is_some());
        assert_eq!(cluster.count_received_messages(0, 1), 500);
        assert_eq!(
            cluster.clients[1].get_flow(flow).close_status,
            Some((Ending::Died, String::new()))
        );
        cluster.run_until(|cluster| cluster.has_drained(0));

        let late_flow = cluster.open_flow(1, 0);
        cluster.run_until(|cluster| {
            matches!(cluster.clients[1].get_flow(late_flow).close_status, Some((Ending::Died, _)))
        });
    }
}

#[test]
fn ended_ports_with_full_inboxes_both_drain() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::with_reordering(), 0);
    for client in &mut cluster.clients {
        client.is_receiving = false;
        (0..500).for_each(|_| client.send_message(flow, 1000));
    }
    cluster.run_for(Duration::from_millis(50));
    (0..2).for_each(|client| cluster.end_port(client, Ending::Left));
    cluster.run_until(|cluster| cluster.has_drained(0) && cluster.has_drained(1));
}

#[test]
fn message_delivered_before_close_is_acked() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    cluster.run_for(Duration::from_millis(5));
    cluster.clients[0].send_message(flow, 8);
    cluster.run_until(|cluster| cluster.count_received_messages(0, 1) == 1);
    cluster.end_port(1, Ending::Left);
    cluster.run_step();
    cluster.clients[0].send_message(flow, 8);
    cluster.run_until(|cluster| cluster.clients[0].get_flow(flow).close_status.is_some());
    assert_eq!(cluster.clients[0].get_flow(flow).acked_count, 1);
}

#[test]
fn flow_to_unknown_or_foreign_endpoint_closes_without_ack() {
    for seed in 0..10 {
        let mut cluster = TestCluster::new(2, NetworkProfile::with_reordering(), seed);
        let (sender, unknown_client, foreign_client) = (
            cluster.attach_client(0),
            cluster.create_client(1, UID),
            cluster.create_client(1, UID + 1),
        );
        cluster.add_port(foreign_client);
        for (target, expected_ending) in
            [(unknown_client, Ending::Left), (foreign_client, Ending::Lost)]
        {
            let flow = cluster.open_flow(sender, target);
            cluster.clients[sender].send_message(flow, 8);
            cluster
                .run_until(|cluster| cluster.clients[sender].get_flow(flow).close_status.is_some());
            let (ending, reason) =
                cluster.clients[sender].get_flow(flow).close_status.clone().unwrap();
            assert_eq!(ending, expected_ending);
            assert_eq!(reason == Ending::OTHER_USER_REASON, target == foreign_client, "{reason}");
            assert_eq!(
                (
                    cluster.clients[sender].get_flow(flow).acked_count,
                    cluster.count_received_messages(sender, target)
                ),
                (0, 0)
            );
        }
    }
}

#[test]
fn traffic_pauses_while_resume_is_pending() {
    let mut cluster = TestCluster::new(2, NetworkProfile::with_reordering(), 0);
    let (sender, resuming_client, exiting_client) =
        (cluster.attach_client(0), cluster.create_client(1, UID), cluster.create_client(1, UID));
    let flows = [resuming_client, exiting_client].map(|target| {
        cluster.send_command(
            1,
            EngineCommand::SetResumePending {
                job: cluster.clients[target].job.job,
                is_pending: true,
            },
        );
        let flow = cluster.open_flow(sender, target);
        (0..10).for_each(|_| cluster.clients[sender].send_message(flow, 8));
        flow
    });
    cluster.run_for(Duration::from_secs(300));
    assert_eq!(cluster.get_job_report(sender).blocked.by_receiver, 2);
    cluster.add_port(resuming_client);
    cluster.end_port(exiting_client, Ending::Died);
    cluster.run_until(|cluster| {
        let [first_flow, second_flow] = flows.map(|flow| cluster.clients[sender].get_flow(flow));
        first_flow.acked_count == 10 && matches!(second_flow.close_status, Some((Ending::Died, _)))
    });
    assert_eq!(cluster.count_received_messages(sender, resuming_client), 10);
}

#[test]
fn job_removal_discards_messages_and_frees_flows() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::with_reordering(), 0);
    cluster.clients[1].is_receiving = false;
    (0..500).for_each(|_| cluster.clients[0].send_message(flow, 1000));
    cluster.run_for(Duration::from_millis(50));
    cluster.send_command(0, EngineCommand::RemoveJob(cluster.clients[0].job.job));
    cluster.run_until(|cluster| cluster.clients[1].get_flow(flow).close_status.is_some());
    cluster.run_for(Duration::from_millis(50));
    assert!(cluster.has_drained(0));
    assert!(matches!(cluster.nodes[0].events.last(), Some(EngineEvent::JobRemoved(_))));
    for core in cluster.nodes.iter().map(|node| &node.core) {
        let counts = core.count_resources();
        assert_eq!((counts.outbound_flows, counts.inbound_flows), (0, 0));
    }
}

#[test]
fn flow_limit_per_job_closes_excess_flows() {
    let mut cluster =
        TestCluster::with_settings(2, NetworkProfile::without_delays(), 0, |settings| {
            settings.max_flows_per_job = 1
        });
    let (first_sender, second_sender, target) =
        (cluster.attach_client(0), cluster.attach_client(0), cluster.attach_client(1));
    cluster.open_flow(first_sender, target);
    cluster.run_for(Duration::from_millis(5));
    for sender in [first_sender, second_sender] {
        let flow = cluster.open_flow(sender, target);
        cluster.run_until(|cluster| cluster.clients[sender].get_flow(flow).close_status.is_some());
        assert!(
            matches!(&cluster.clients[sender].get_flow(flow).close_status, Some((Ending::Lost, reason)) if reason.contains("limit"))
        );
    }
}

#[test]
fn flow_limit_per_user_covers_only_that_users_jobs() {
    let mut cluster =
        TestCluster::with_settings(2, NetworkProfile::without_delays(), 0, |settings| {
            settings.max_flows_per_user = 1;
        });
    let (first_sender, second_sender, target) =
        (cluster.attach_client(0), cluster.attach_client(0), cluster.attach_client(1));
    let [other_sender, other_target] = [0, 1].map(|node| cluster.create_client(node, 4242));
    cluster.add_port(other_sender);
    cluster.add_port(other_target);
    cluster.open_flow(first_sender, target);
    cluster.run_for(Duration::from_millis(5));
    let (rejected_flow, accepted_flow) =
        (cluster.open_flow(second_sender, target), cluster.open_flow(other_sender, other_target));
    cluster.run_until(|cluster| {
        cluster.clients[second_sender].get_flow(rejected_flow).close_status.is_some()
    });
    let close_status = &cluster.clients[second_sender].get_flow(rejected_flow).close_status;
    assert!(
        matches!(close_status, Some((Ending::Lost, reason)) if reason.contains("user")),
        "{close_status:?}"
    );
    assert_eq!(cluster.clients[other_sender].get_flow(accepted_flow).close_status, None);
}

#[test]
fn full_event_queue_loses_no_event() {
    let mut cluster = TestCluster::new(2, NetworkProfile::without_delays(), 0);
    let (sender, unknown_client) = (cluster.attach_client(0), cluster.create_client(1, UID));
    for _ in 0..5000 {
        cluster.open_flow(sender, unknown_client);
    }
    cluster.can_connect = false;
    cluster.run_until(|cluster| cluster.nodes[0].core.count_resources().outbound_flows == 5000);
    let node = cluster.clients[unknown_client].address.id().node;
    cluster
        .send_command(0, EngineCommand::FailTrunk { node, reason: "cluster key mismatch".into() });
    let lost_ending = Some((Ending::Lost, "cluster key mismatch".into()));
    cluster.run_until(|cluster| {
        cluster.clients[sender].flows.iter().all(|flow| flow.close_status == lost_ending)
    });
}

#[test]
fn resumed_port_receives_only_after_declaring_lost_peers() {
    let mut cluster = TestCluster::new(2, NetworkProfile::with_reordering(), 0);
    let (lost_client, other_client, resuming_client) =
        (cluster.attach_client(0), cluster.attach_client(0), cluster.create_client(1, UID));
    cluster.clients[resuming_client].port.lost_peers = 1;
    cluster.add_port(resuming_client);
    let [rejected_flow, _] = [lost_client, other_client].map(|sender| {
        let flow = cluster.open_flow(sender, resuming_client);
        cluster.clients[sender].send_message(flow, 8);
        flow
    });
    cluster.run_for(Duration::from_secs(1));
    assert_eq!(
        [lost_client, other_client]
            .map(|sender| cluster.count_received_messages(sender, resuming_client)),
        [0, 0]
    );

    let peer = cluster.clients[lost_client].address;
    cluster.clients[resuming_client].submit_command(Command::RejectPeer { peer });
    cluster.run_until(|cluster| {
        cluster.count_received_messages(other_client, resuming_client) == 1
            && cluster.clients[lost_client].get_flow(rejected_flow).close_status.is_some()
    });
    let flow = cluster.clients[lost_client].get_flow(rejected_flow);
    assert!(matches!(flow.close_status, Some((Ending::Lost, _))));
    assert_eq!(
        (flow.acked_count, cluster.count_received_messages(lost_client, resuming_client)),
        (0, 0)
    );
}

#[test]
fn frame_with_stale_epoch_is_rejected() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    cluster.run_for(Duration::from_millis(5));
    cluster.lock_link().directions[1].stalled_lane = Some(0);
    cluster.clients[0].send_message(flow, 8);
    cluster.run_until(|cluster| !cluster.lock_link().directions[1].lanes[0].is_empty());
    let stale_frame = cluster.lock_link().directions[1].lanes[0].pop_back().unwrap();
    cluster.restart_node(1);
    cluster.lock_link().is_broken = true;
    cluster.clients[1].reset_port();
    cluster.add_port(1);
    cluster.run_until(|cluster| cluster.clients[0].get_flow(flow).acked_count == 1);
    cluster.run_for(Duration::from_millis(5));

    cluster.lock_link().directions[1].lanes[0].push_back(stale_frame);
    let is_rejection = |event: &EngineEvent| matches!(event, EngineEvent::ConnectionFailed { reason, .. } if reason.contains("the epoch of a frame"));
    cluster.run_until(|cluster| cluster.nodes[1].events.iter().any(is_rejection));
    cluster.clients[0].send_message(flow, 8);
    cluster.run_until(|cluster| cluster.count_received_messages(0, 1) == 2);
    assert_eq!(cluster.clients[1].duplicate_count, 0);
}
