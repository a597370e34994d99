//! Messages arrive once and in order under reordering, lane failures and back pressure.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use trunkline_proto::limits::MAX_PAYLOAD_BYTES;

use super::cluster::TestCluster;
use super::fake_transport::NetworkProfile;
use crate::core::EngineCommand;
use crate::transport::{ReceiveBuffers, Route};

/// Sends `count` messages of mixed sizes each way, and calls `inject_fault` between steps.
fn exchange_messages(
    seed: u64,
    count: u32,
    mut inject_fault: impl FnMut(&mut TestCluster, &mut SmallRng),
) -> TestCluster {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::with_reordering(), seed);
    let mut random = SmallRng::seed_from_u64(seed);
    cluster.run_until(|cluster| {
        for client in &mut cluster.clients {
            if client.get_flow(flow).sent_count < count && client.count_unacked_messages() < 64 {
                let limit = [1, 100, 2000, MAX_PAYLOAD_BYTES + 1][random.random_range(0..4)];
                client.send_message(flow, random.random_range(0..limit));
            }
        }
        inject_fault(cluster, &mut random);
        cluster.clients.iter().all(|client| client.get_flow(flow).acked_count == count)
    });
    cluster.clients.iter_mut().for_each(|client| client.is_receiving = true);
    cluster.run_step();
    assert_eq!(
        (cluster.count_received_messages(0, 1), cluster.count_received_messages(1, 0)),
        (count, count),
        "seed {seed}"
    );
    cluster
}

#[test]
fn sleep_keeps_only_the_poll_flags_of_the_exempt_job() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    let (other, ..) = cluster.add_pair();
    cluster.run_for(Duration::from_millis(10));
    [0, other].into_iter().for_each(|client| cluster.clients[client].send_message(flow, 8));
    (0..10).for_each(|_| cluster.run_step());
    let get_flags = |cluster: &TestCluster| {
        [0, other].map(|client| cluster.clients[client].port.memory.ports[0].poll_flag.is_set())
    };
    assert_eq!(get_flags(&cluster), [true, true]);
    let job = cluster.clients[0].job.job;
    assert!(cluster.nodes[0].core.prepare_sleep_except(Some(job)));
    assert_eq!(get_flags(&cluster), [true, false]);
}

#[test]
fn reordered_and_fragmented_messages_arrive_in_order() {
    for seed in 0..10 {
        let cluster = exchange_messages(seed, 300, |_, _| {});
        assert!(cluster.get_trunk_totals(1).out_of_order_frames > 0);

        assert_eq!(cluster.clients[1].duplicate_count, 0);
    }
}

#[test]
fn lane_failures_and_rnr_naks_lose_no_message() {
    let (mut resend_count, mut rnr_nak_count, mut duplicate_count) = (0, 0, 0);
    for seed in 0..30 {
        let cluster = exchange_messages(seed, 300, |cluster, random| {
            if random.random_ratio(1, 100) {
                cluster.send_command(
                    random.random_range(0..2),
                    EngineCommand::BreakLane { node: None },
                );
            }
            if random.random_ratio(1, 60) {
                cluster.clients[random.random_range(0..2)].is_receiving ^= true;
            }
        });
        resend_count += cluster.get_job_report(0).counts.resends;
        rnr_nak_count += cluster.get_job_report(1).counts.rnr_nak_count;
        duplicate_count += cluster.clients[1].duplicate_count;
    }
    assert!(resend_count > 0 && rnr_nak_count > 0 && duplicate_count > 0);
}

#[test]
fn ping_pong_uses_one_frame_per_direction() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    let run_round_trip = |cluster: &mut TestCluster| {
        for (from, to) in [(0, 1), (1, 0)] {
            cluster.clients[from].send_message(flow, 8);
            cluster.run_until(|cluster| {
                cluster.count_received_messages(from, to)
                    == cluster.clients[from].get_flow(flow).sent_count
            });
        }
        cluster
            .lock_link()
            .directions
            .each_ref()
            .map(|direction| direction.frame_counts.iter().sum::<u64>())
    };
    run_round_trip(&mut cluster);
    let initial_frame_counts = run_round_trip(&mut cluster);
    let final_frame_counts = (0..100).map(|_| run_round_trip(&mut cluster)).last().unwrap();
    assert_eq!(final_frame_counts, initial_frame_counts.map(|frames| frames + 100));
}

#[test]
fn jobs_share_one_frame_on_smallest_sufficient_lane() {
    let mut cluster = TestCluster::new(2, NetworkProfile::without_delays(), 0);
    let pairs = [(); 3].map(|()| cluster.add_pair());
    cluster.run_for(Duration::from_millis(5));
    for (messages, lane) in [(10, 0), (100, 1)] {
        let mut frames = cluster.lock_link().directions[1].frame_counts;
        for (from, _, flow) in pairs {
            (0..messages).for_each(|_| cluster.clients[from].send_message(flow, 8));
        }
        cluster.run_until(|cluster| {
            cluster.clients.iter().all(|client| client.count_unacked_messages() == 0)
        });
        frames[lane] += 1;
        assert_eq!(cluster.lock_link().directions[1].frame_counts, frames);
    }
    assert_eq!(cluster.get_job_report(0).counts.sent[Route::ReceiveQueue as usize].count, 110);
}

#[test]
fn full_inbox_pauses_only_its_senders() {
    let mut cluster = TestCluster::new(2, NetworkProfile::without_delays(), 0);
    let (stopped_client, (from, to, flow)) = (cluster.attach_client(1), cluster.add_pair());
    cluster.clients[stopped_client].is_receiving = false;
    let senders = [(); 20].map(|()| cluster.attach_client(0));
    for sender in senders {
        let flow = cluster.open_flow(sender, stopped_client);
        (0..100).for_each(|index| cluster.clients[sender].send_message(flow, index % 2 * 20_000));
    }
    cluster.run_for(Duration::from_secs(60));
    assert!(senders.iter().all(|&sender| cluster.get_job_report(sender).blocked.by_receiver == 1));
    assert!(cluster.get_job_report(stopped_client).counts.rnr_nak_count >= 20);

    (0..1000).for_each(|_| cluster.clients[from].send_message(flow, 1000));
    cluster.run_until(|cluster| cluster.count_received_messages(from, to) == 1000);

    cluster.clients[stopped_client].is_receiving = true;
    cluster.run_until(|cluster| {
        senders.iter().all(|&sender| cluster.count_received_messages(sender, stopped_client) == 100)
    });
    assert_eq!(cluster.clients[stopped_client].duplicate_count, 0);
}

#[test]
fn incast_respects_shared_buffer_credits() {
    const SENDERS: usize = 32;
    let profile = NetworkProfile {
        buffers: ReceiveBuffers::Shared(16),
        delay_probability: 0.5,
        ..NetworkProfile::without_delays()
    };
    let mut cluster = TestCluster::new(SENDERS + 1, profile, 0);
    let pairs: Vec<_> =
        (1..=SENDERS).map(|node| (cluster.attach_client(node), cluster.attach_client(0))).collect();
    let flow = pairs.iter().map(|&(from, to)| cluster.open_flow(from, to)).last().unwrap();
    let mut step_count = 0;
    cluster.run_until(|cluster| {
        step_count += 1;
        for &(from, _) in pairs.iter().filter(|_| step_count <= 200) {
            cluster.clients[from].send_message(flow, 5000);
        }
        for link in cluster.links.values().filter(|_| step_count > 100) {
            assert!(link.lock().unwrap().directions[0].lanes[1].len() <= 1);
        }
        pairs.iter().all(|&(from, to)| cluster.count_received_messages(from, to) == 200)
    });
    assert!(cluster.get_trunk_totals(1).credit_stalls > 0);
    assert_eq!(cluster.get_trunk_totals(0).failure_count, 0);
}

#[test]
fn loopback_needs_no_control_plane() {
    let mut cluster = TestCluster::new(1, NetworkProfile::without_delays(), 0);
    let (from, to) = (cluster.attach_client(0), cluster.attach_client(0));
    let flow = cluster.open_flow(from, to);
    (0..200).for_each(|index| cluster.clients[from].send_message(flow, index * 100));
    cluster.run_until(|cluster| {
        cluster.count_received_messages(from, to) == 200
            && cluster.clients[from].count_unacked_messages() == 0
    });
    cluster.run_for(Duration::from_secs(3600));
    assert_eq!(cluster.nodes[0].events, []);
    assert_eq!(cluster.nodes[0].core.get_next_deadline(), None);
}

#[test]
fn send_racing_with_engine_sleep_is_delivered() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    for delay in 0..300 {
        (0..delay).for_each(|_| cluster.run_step());
        cluster.clients[0].send_message(flow, 0);
        cluster.run_until(|cluster| cluster.count_received_messages(0, 1) == delay + 1);
    }
}
