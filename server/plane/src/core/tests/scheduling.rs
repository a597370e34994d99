//! Jobs share a trunk by their weights, and within their rate caps.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use trunkline_proto::ids::FlowId;
use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{Command, RemoteTarget};

use super::cluster::TestCluster;
use super::fake_transport::NetworkProfile;
use super::raw_client::REGION_BYTES;
use crate::core::{EngineCommand, RateCap, Share};
use crate::transport::TransportKind;

type Pair = (usize, usize, FlowId);

/// A slow link, and two jobs on it of which the second has `share`.
fn create_competing_jobs(share: Share) -> (TestCluster, [Pair; 2]) {
    create_competing_jobs_with(share, true)
}

fn create_competing_jobs_with(share: Share, fair_turns: bool) -> (TestCluster, [Pair; 2]) {
    let slow_network = NetworkProfile {
        bytes_per_poll: 1,
        delay_probability: 0.7,
        ..NetworkProfile::without_delays()
    };
    let mut cluster =
        TestCluster::with_settings(2, slow_network, 0, |settings| settings.fair_turns = fair_turns);
    let pairs = [(); 2].map(|()| cluster.add_pair());
    cluster.send_command(
        0,
        EngineCommand::SetShare { job: cluster.clients[pairs[1].0].job.job, share },
    );
    (cluster, pairs)
}

fn flood_trunk(cluster: &mut TestCluster, pairs: &[Pair], len: usize) {
    for &(from, _, flow) in pairs {
        while cluster.clients[from].count_unacked_messages() < 400_000 / len {
            cluster.clients[from].send_message(flow, len);
        }
    }
    cluster.run_step();
}

fn assert_ratio(low_weight_count: u64, high_weight_count: u64, expected: f64) {
    let ratio = high_weight_count as f64 / low_weight_count as f64;
    assert!((ratio / expected - 1.0).abs() < 0.1, "{high_weight_count} to {low_weight_count}");
}

const TRIPLE_SHARE: Share = Share { weight: NonZeroU32::new(3).unwrap(), rate_cap: None };

#[test]
fn message_bandwidth_follows_weights() {
    for len in [200, 8000] {
        let (mut cluster, pairs) = create_competing_jobs(TRIPLE_SHARE);
        (0..1000).for_each(|_| flood_trunk(&mut cluster, &pairs, len));
        let [low_weight_count, high_weight_count] =
            pairs.map(|(from, to, _)| cluster.count_received_messages(from, to).into());
        assert_ratio(low_weight_count, high_weight_count, 3.0);
    }
}

#[test]
fn fifo_scheduling_ignores_weights() {
    let (mut cluster, pairs) = create_competing_jobs_with(TRIPLE_SHARE, false);
    (0..1000).for_each(|_| flood_trunk(&mut cluster, &pairs, 200));
    let [low_weight_count, high_weight_count] =
        pairs.map(|(from, to, _)| cluster.count_received_messages(from, to).into());
    assert_ratio(low_weight_count, high_weight_count, 1.0);
}

#[test]
fn bulk_bandwidth_follows_weights() {
    let (mut cluster, pairs) = create_competing_jobs(TRIPLE_SHARE);
    for (_, pulling_client, flow) in pairs {
        for _ in 0..50 {
            let source = RemoteTarget { window: RemoteTarget::AREA, offset: REGIONS_START };
            cluster.clients[pulling_client].start_transfer(
                Command::Pull,
                flow,
                0,
                source,
                REGION_BYTES,
            );
        }
    }
    (0..5000).for_each(|_| cluster.run_step());
    let [low_weight_count, high_weight_count] = pairs.map(|(from, ..)| {
        cluster.get_job_report(from).counts.bulk_sent[TransportKind::Rdma as usize].bytes
    });
    assert_ratio(low_weight_count, high_weight_count, 3.0);
}

#[test]
fn queueing_behind_a_flood_is_bounded_by_send_window() {
    let (mut cluster, [(from, to, flow), flooding_pair]) = create_competing_jobs(Share::default());
    for count in 1..=20 {
        (0..30).for_each(|_| flood_trunk(&mut cluster, &[flooding_pair], 1000));
        cluster.clients[from].send_message(flow, 8);
        let initial_count = cluster.count_received_messages(flooding_pair.0, flooding_pair.1);
        while cluster.count_received_messages(from, to) < count {
            flood_trunk(&mut cluster, &[flooding_pair], 1000);
        }
        assert!(
            cluster.count_received_messages(flooding_pair.0, flooding_pair.1) - initial_count < 200
        );
    }
}

/// Limits the total rate of the jobs of `clients` to 1 MB/s.
fn set_rate_cap(cluster: &mut TestCluster, clients: &[usize]) {
    let cap = RateCap::new(NonZeroU64::new(1_000_000).unwrap(), cluster.now);
    let share = Share { rate_cap: Some(Arc::new(cap)), ..Share::default() };
    for &client in clients {
        let (job, share) = (cluster.clients[client].job.job, share.clone());
        cluster
            .send_command(cluster.get_node_index(client), EngineCommand::SetShare { job, share });
    }
}

#[test]
fn rate_cap_is_shared_between_engines() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    set_rate_cap(&mut cluster, &[0, 1]);
    for (client, count) in [(0, 3500), (1, 1100)] {
        (0..count).for_each(|_| cluster.clients[client].send_message(flow, 976));
    }
    cluster.run_for(Duration::from_secs(2));
    let received_counts =
        [cluster.count_received_messages(0, 1), cluster.count_received_messages(1, 0)];
    received_counts.into_iter().for_each(|count| assert_ratio(1000, count.into(), 1.0));
    cluster.run_for(Duration::from_secs(2));
    assert_ratio(
        4000,
        (cluster.count_received_messages(0, 1) + cluster.count_received_messages(1, 0)).into(),
        1.0,
    );
}

#[test]
fn rate_cap_timer_wakes_engine() {
    let (mut cluster, [_, (from, to, flow)]) = create_competing_jobs(Share::default());
    set_rate_cap(&mut cluster, &[from]);
    (0..3000).for_each(|_| cluster.clients[from].send_message(flow, 976));
    cluster.run_for(Duration::from_secs(2));
    assert_ratio(2000, cluster.count_received_messages(from, to).into(), 1.0);
    assert_eq!(cluster.get_job_report(from).blocked.by_rate_cap, 1);
}
