//! Malformed commands and frames affect only the client or the connection that sent them.

use std::time::Duration;

use proptest::prelude::*;
use trunkline_proto::ids::{FlowId, SequenceNumber, WindowKey};
use trunkline_proto::limits::{MAX_OPERATIONS, MAX_SUBMITTED};
use trunkline_proto::shm::{Command, Ending, RemoteTarget};

use super::cluster::TestCluster;
use super::fake_transport::NetworkProfile;
use crate::core::EngineEvent;

fn find_malformed_reason(cluster: &TestCluster) -> Option<&str> {
    cluster.nodes[0].events.iter().find_map(|event| match event {
        EngineEvent::ClientMalformed { reason, .. } => Some(reason.as_str()),
        _ => None,
    })
}

/// Checks that a new pair of endpoints can exchange a message.
fn assert_other_jobs_work(cluster: &mut TestCluster) {
    let (from, to, flow) = cluster.add_pair();
    cluster.clients[from].send_message(flow, 100);
    cluster.run_for(Duration::from_secs(8));
    assert_eq!(cluster.count_received_messages(from, to), 1);
}

#[test]
fn client_exceeding_a_limit_is_ended() {
    let send = Command::Send { flow: FlowId(1), offset: 0, len: 24, urgent: false };
    type Violation<'a> = &'a dyn Fn(&mut TestCluster);
    let cases: [(_, Violation); 3] = [
        ("unacknowledged messages", &|cluster| {
            // They exceed an inbox, so the report of the end would wait behind them on flow 0.
            let receiver = cluster.attach_client(1);
            cluster.clients[receiver].is_receiving = false;
            cluster.open_flow(0, receiver);
            (0..=MAX_SUBMITTED).for_each(|_| cluster.clients[0].submit_command(send))
        }),
        ("operations in progress", &|cluster| {
            for _ in 0..=MAX_OPERATIONS {
                cluster.clients[0].start_transfer(
                    Command::Pull,
                    FlowId(0),
                    0,
                    RemoteTarget { window: WindowKey(1), offset: 0 },
                    1,
                );
            }
        }),
        ("opened twice", &|cluster| {
            let to = cluster.clients[1].address;
            cluster.clients[0].submit_command(Command::Open {
                flow: FlowId(0),
                to,
                next: SequenceNumber::FIRST,
            });
        }),
    ];
    for (expected, violate_limit) in cases {
        let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
        (cluster.can_connect, cluster.clients[1].is_receiving) = (false, false);
        violate_limit(&mut cluster);
        cluster.run_until(|cluster| find_malformed_reason(cluster).is_some());
        assert!(find_malformed_reason(&cluster).unwrap().contains(expected));
        cluster.can_connect = true;
        cluster.run_until(|cluster| {
            matches!(cluster.clients[1].get_flow(flow).close_status, Some((Ending::Died, _)))
        });
        assert_other_jobs_work(&mut cluster);
    }
}

/// Mostly small values, which pass more validation than random ones.
fn generate_byte() -> impl Strategy<Value = u8> {
    prop_oneof![3 => 0..17u8, 1 => any::<u8>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, max_shrink_time: 2000, ..ProptestConfig::default() })]

    #[test]
    fn corrupted_port_does_not_affect_other_jobs(
        corruptions in prop::collection::vec((prop_oneof![0..1200usize, 0..50_000usize], generate_byte()), 1..200),
    ) {
        let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
        cluster.clients[1].is_receiving = false;
        cluster.run_step();
        for client in &mut cluster.clients {
            (0..20).for_each(|_| client.send_message(flow, 10));
        }
        // Removed so that neither validates what it receives.
        let corrupt_client = cluster.clients.swap_remove(0);
        cluster.clients.clear();
        let port = corrupt_client.job.segment.areas().map(corrupt_client.port.area, 0, 1 << 16).unwrap();
        for batch in corruptions.chunks(8) {
            batch.iter().for_each(|&(offset, byte)| port.write(offset, &[byte]));
            corrupt_client.notify_engine();
            cluster.run_step();
        }
        assert_other_jobs_work(&mut cluster);
        prop_assert_eq!(cluster.get_trunk_totals(0).failure_count, 0);
    }

    #[test]
    fn corrupted_frames_fail_only_their_connection(
        seed in 0..1000u64,
        changes in prop::collection::vec((0..2usize, 0..160usize, generate_byte()), 1..30),
    ) {
        let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), seed);
        cluster.run_until(|cluster| !cluster.links.is_empty());
        let mut clients = std::mem::take(&mut cluster.clients);
        for (side, offset, byte) in changes {
            clients[side].send_message(flow, 10);
            clients[side].start_transfer(Command::Push, flow, 0, RemoteTarget { window: WindowKey(1), offset: 0 }, 1);

            cluster.run_step();
            if let Some(frame) = cluster.lock_link().directions[1 - side].lanes[0].back_mut() {
                let offset = offset % frame.len();
                frame[offset] = byte;
            }
        }
        assert_other_jobs_work(&mut cluster);
    }
}
