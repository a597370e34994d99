//! The in-flight limits follow the bandwidth-delay product of a connection.

use std::time::Duration;

use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{Command, RemoteTarget, Ring, WindowScale};

use super::cluster::{CHUNK_BYTES, TestCluster};
use super::fake_transport::NetworkProfile;
use super::raw_client::REGION_BYTES;
use crate::transport::ReceiveBuffers;

const LATENCY: Duration = Duration::from_millis(1);
const WARM_UP_ROUND_TRIPS: u32 = 30;

fn create_profile(latency: Duration) -> NetworkProfile {
    // One frame in each poll, so that the client keeps up with its inbox.
    let (frame_bytes, buffers) = (vec![65536], ReceiveBuffers::Unlimited);
    let profile = NetworkProfile::without_delays();
    NetworkProfile { latency, frame_bytes, buffers, bytes_per_poll: 1, ..profile }
}

/// Calls `run_step` until the windows have settled, and returns by how much its result then grows
/// in each round trip.
fn measure_per_round_trip(
    cluster: &mut TestCluster,
    mut run_step: impl FnMut(&mut TestCluster) -> u64,
) -> u64 {
    let [start_count, end_count] = [WARM_UP_ROUND_TRIPS, 4].map(|round_trip_count| {
        let (end, mut count) = (cluster.now + 2 * LATENCY * round_trip_count, 0);
        while cluster.now < end {
            count = run_step(cluster);
        }
        count
    });
    (end_count - start_count) / 4
}

#[test]
fn message_throughput_exceeds_initial_window_on_delayed_link() {
    const MESSAGE_BYTES: usize = 2000;
    let (mut cluster, flow) = TestCluster::with_pair(create_profile(LATENCY), 0);
    let bytes = measure_per_round_trip(&mut cluster, |cluster| {
        while cluster.clients[0].count_unacked_messages() < 1500 {
            cluster.clients[0].send_message(flow, MESSAGE_BYTES);
        }
        cluster.run_step();
        u64::from(cluster.count_received_messages(0, 1)) * MESSAGE_BYTES as u64
    });
    let window_bytes = cluster.nodes[0].core.settings().window_bytes as u64;
    assert!(bytes > 8 * window_bytes, "{bytes} bytes in a round trip");
    let expected = WindowScale { messages: WindowScale::MAX_FACTOR, bulk: 1 };
    assert_eq!(cluster.clients[0].get_flow(flow).window_scale, Some(expected));
}

#[test]
fn bursts_beyond_the_initial_inbox_are_not_rejected_on_delayed_link() {
    const MESSAGE_BYTES: usize = 16_000;
    const BURST_LENGTH: usize = 48;
    let profile = NetworkProfile { bytes_per_poll: usize::MAX, ..create_profile(LATENCY) };
    let (mut cluster, flow) = TestCluster::with_pair(profile, 0);
    let bytes = measure_per_round_trip(&mut cluster, |cluster| {
        while cluster.clients[0].count_unacked_messages() < BURST_LENGTH {
            cluster.clients[0].send_message(flow, MESSAGE_BYTES);
        }
        cluster.run_step();
        u64::from(cluster.count_received_messages(0, 1)) * MESSAGE_BYTES as u64
    });
    assert!(bytes > 3 * Ring::DATA_BYTES as u64, "{bytes} bytes in a round trip");
}

#[test]
fn bulk_window_grows_when_only_staging_is_the_limit() {
    let mut cluster = TestCluster::with_settings(2, create_profile(LATENCY), 0, |settings| {
        (settings.chunks_in_flight, settings.staging_bytes) = (32, 2 * CHUNK_BYTES as u64);
    });
    let (_, reader, flow) = cluster.add_pair();
    let source = RemoteTarget { window: RemoteTarget::AREA, offset: REGIONS_START };
    for _ in 0..10 {
        let pull =
            cluster.clients[reader].start_transfer(Command::Pull, flow, 0, source, CHUNK_BYTES);
        cluster.run_until(|cluster| cluster.clients[reader].completions.contains_key(&pull));
    }
    let scale = cluster.clients[reader].get_flow(flow).window_scale;
    assert!(scale.is_some_and(|scale| scale.bulk > 1), "{scale:?}");
}

#[test]
fn bulk_window_grows_only_on_delayed_link() {
    for latency in [LATENCY, Duration::ZERO] {
        let (mut cluster, flow) = TestCluster::with_pair(create_profile(latency), 0);
        let (mut started_count, source) =
            (0, RemoteTarget { window: RemoteTarget::AREA, offset: REGIONS_START });
        let bytes = measure_per_round_trip(&mut cluster, |cluster| {
            let reader = &mut cluster.clients[1];
            if started_count < reader.completions.len() + 4 {
                reader.start_transfer(Command::Pull, flow, 0, source, REGION_BYTES);
                started_count += 1;
            }
            cluster.run_step();
            cluster.get_trunk_totals(1).bulk_received.bytes
        });
        let chunks_in_flight = cluster.nodes[0].core.settings().chunks_in_flight;
        let window_bytes = CHUNK_BYTES as u64 * u64::from(chunks_in_flight);
        assert!(bytes > 8 * window_bytes, "{bytes} bytes in {:?}", 2 * LATENCY);
        let scale = cluster.clients[1].get_flow(flow).window_scale.map_or(1, |scale| scale.bulk);
        assert_eq!(scale == WindowScale::MAX_FACTOR, latency == LATENCY, "the scale is {scale}");
    }
}
