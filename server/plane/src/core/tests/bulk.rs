//! Pulls, pushes, atomics and the fences around them.

use std::time::Duration;

use trunkline_proto::atomic::{Atomic, AtomicKind, Width};
use trunkline_proto::ids::{FlowId, OperationId, WindowKey};
use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{Command, Ending, Extent, OperationStatus, RemoteTarget};

use super::cluster::{CHUNK_BYTES, TestCluster};
use super::fake_transport::NetworkProfile;
use super::raw_client::{REGION_BYTES, RawClient, generate_pattern};
use crate::core::EngineCommand;

pub(super) const WRITABLE: WindowKey = WindowKey(1);
pub(super) const READABLE: WindowKey = WindowKey(2);

fn build_target(window: WindowKey, offset: usize) -> RemoteTarget {
    RemoteTarget { window, offset: offset as u64 }
}

/// Fills an endpoint's region, and exposes it.
fn expose_region(cluster: &TestCluster, client: usize) {
    let client = &cluster.clients[client];
    client.region.write(0, &generate_pattern(1, REGION_BYTES));
    for (key, writable) in [(WRITABLE, true), (READABLE, false)] {
        let extent = Extent { start: REGIONS_START, len: REGION_BYTES as u64, writable };
        client.port.memory.tables.windows.insert(key, extent);
    }
}

pub(super) fn create_exposed_pair(seed: u64) -> (TestCluster, FlowId) {
    let (cluster, flow) = TestCluster::with_pair(NetworkProfile::with_reordering(), seed);
    expose_region(&cluster, 1);
    (cluster, flow)
}

/// Waits for an operation of endpoint 0, and injects a lane failure every `period` steps meanwhile.
pub(super) fn wait_with_lane_failures(
    cluster: &mut TestCluster,
    operation: OperationId,
    period: u64,
) -> (OperationStatus, u64) {
    let mut step_count = 0;
    cluster.run_until(|cluster| {
        step_count += 1;
        // A push restarts on each connection, so the number of failures is bounded.
        if step_count % period == 0 && step_count / period < 8 {
            cluster.send_command(
                (step_count / period % 2) as usize,
                EngineCommand::BreakLane { node: None },
            );
        }
        cluster.clients[0].completions.contains_key(&operation)
    });
    cluster.clients[0].completions[&operation]
}

pub(super) fn wait_for_status(
    cluster: &mut TestCluster,
    operation: OperationId,
) -> OperationStatus {
    wait_with_lane_failures(cluster, operation, u64::MAX).0
}

pub(super) fn start_increment(
    client: &mut RawClient,
    flow: FlowId,
    remote: RemoteTarget,
    serial: u32,
) -> OperationId {
    let atomic =
        Atomic { kind: AtomicKind::FetchAdd, width: Width::Eight, operand: 1, expected: 0 };
    client.start_operation(|operation| Command::Atomic {
        operation,
        flow,
        remote,
        atomic,
        serial,
        repeated: false,
    })
}

#[test]
fn transfers_at_chunk_boundaries_survive_lane_failures() {
    for (seed, len) in (0..).zip([1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 << 20]) {
        for period in [u64::MAX, 7, 41] {
            let (mut cluster, flow) = create_exposed_pair(seed);
            let pull = cluster.clients[0].start_transfer(
                Command::Pull,
                flow,
                5,
                build_target(READABLE, 1000),
                len,
            );
            assert_eq!(
                wait_with_lane_failures(&mut cluster, pull, period).0,
                OperationStatus::Success
            );
            let mut expected = generate_pattern(1, REGION_BYTES);
            assert!(
                cluster.clients[0].read_region(4, len + 2)
                    == [&[0], &expected[1000..][..len], &[0]].concat()
            );

            let push = cluster.clients[0].start_transfer(
                Command::Push,
                flow,
                5,
                build_target(WRITABLE, 77),
                len,
            );
            assert_eq!(
                wait_with_lane_failures(&mut cluster, push, period).0,
                OperationStatus::Success
            );
            expected.copy_within(1000..1000 + len, 77);
            assert!(cluster.clients[1].read_region(0, REGION_BYTES) == expected);
            cluster.run_for(Duration::from_millis(10));
            assert!(
                cluster.nodes.iter().all(|node| node.core.count_resources().memory_accesses == 0)
            );
        }
    }
}

#[test]
fn pull_between_local_jobs_uses_loopback() {
    let mut cluster = TestCluster::new(1, NetworkProfile::without_delays(), 0);
    let (puller, source) = (cluster.attach_client(0), cluster.attach_client(0));
    expose_region(&cluster, source);
    let flow = cluster.open_flow(puller, source);
    let pull = cluster.clients[puller].start_transfer(
        Command::Pull,
        flow,
        9,
        build_target(READABLE, 0),
        1 << 20,
    );
    assert_eq!(wait_for_status(&mut cluster, pull), OperationStatus::Success);
    assert!(cluster.clients[puller].read_region(9, 1 << 20) == generate_pattern(1, 1 << 20));
}

#[test]
fn invalid_access_fails_without_side_effects() {
    let (mut cluster, flow) = create_exposed_pair(0);
    let overflowing = RemoteTarget { window: READABLE, offset: u64::MAX - 5 };
    for (kind, target, expected) in [
        (Command::Pull as fn(_) -> _, build_target(WindowKey(3), 0), OperationStatus::NoWindow),
        (Command::Pull, build_target(READABLE, REGION_BYTES - 1), OperationStatus::OutOfRange),
        (Command::Pull, build_target(RemoteTarget::AREA, 0), OperationStatus::OutOfRange),
        (Command::Pull, overflowing, OperationStatus::OutOfRange),
        (Command::Push, build_target(READABLE, 0), OperationStatus::ReadOnly),
        (
            Command::Push,
            build_target(RemoteTarget::AREA, REGIONS_START as usize),
            OperationStatus::ReadOnly,
        ),
        (
            Command::Push,
            build_target(WRITABLE, REGION_BYTES - (1 << 19)),
            OperationStatus::OutOfRange,
        ),
    ] {
        let operation = cluster.clients[0].start_transfer(kind, flow, 0, target, 1 << 20);
        assert_eq!(wait_for_status(&mut cluster, operation), expected, "{target:?}");
    }
    for (target, expected) in [
        (build_target(WRITABLE, 4), OperationStatus::Misaligned),
        (build_target(READABLE, 0), OperationStatus::ReadOnly),
    ] {
        let operation = start_increment(&mut cluster.clients[0], flow, target, 0);
        assert_eq!(wait_for_status(&mut cluster, operation), expected);
    }
    assert!(cluster.clients[1].read_region(0, REGION_BYTES) == generate_pattern(1, REGION_BYTES));
    assert_eq!(cluster.get_trunk_totals(0).failure_count, 0);
}

#[test]
fn atomics_apply_once_across_lane_failures() {
    let (mut cluster, flow) = create_exposed_pair(0);
    cluster.clients[1].region.write(0, &[0; 8]);
    for count in 0..300 {
        let operation = start_increment(
            &mut cluster.clients[0],
            flow,
            build_target(WRITABLE, 0),
            (count as u32).wrapping_sub(9),
        );
        assert_eq!(
            wait_with_lane_failures(&mut cluster, operation, 1 + count % 9),
            (OperationStatus::Success, count)
        );
    }
    assert!(cluster.get_trunk_totals(0).failure_count > 100);
}

#[test]
fn revocation_waits_for_inbound_writes() {
    let (mut cluster, flow) = create_exposed_pair(0);
    let push = cluster.clients[0].start_transfer(
        Command::Push,
        flow,
        0,
        build_target(WRITABLE, 0),
        REGION_BYTES,
    );
    cluster.run_until(|cluster| cluster.nodes[1].core.count_resources().memory_accesses > 1);
    cluster.clients[1].port.memory.tables.windows.remove(WRITABLE);
    let revoke = cluster.clients[1]
        .start_operation(|operation| Command::Revoke { operation, window: WRITABLE });
    cluster.run_until(|cluster| cluster.clients[1].completions.contains_key(&revoke));
    let contents = cluster.clients[1].read_region(0, REGION_BYTES);
    assert_eq!(wait_for_status(&mut cluster, push), OperationStatus::NoWindow);
    assert!(cluster.clients[1].read_region(0, REGION_BYTES) == contents);
}

#[test]
fn release_waits_for_overlapping_chunks() {
    let (mut cluster, flow) = create_exposed_pair(0);
    cluster.clients[0].start_transfer(
        Command::Pull,
        flow,
        0,
        build_target(READABLE, 0),
        CHUNK_BYTES,
    );
    cluster.run_until(|cluster| cluster.nodes[0].core.count_resources().memory_accesses > 0);
    cluster.lock_link().is_blackholed = true;
    let [overlapping, adjacent] = [0, CHUNK_BYTES as u64].map(|start| {
        cluster.clients[0].start_operation(|operation| Command::Release {
            operation,
            offset: REGIONS_START + start,
            len: 4096,
        })
    });
    cluster.run_for(Duration::from_millis(10));
    assert_eq!(
        [overlapping, adjacent]
            .map(|release| cluster.clients[0].completions.contains_key(&release)),
        [false, true]
    );
    cluster.lock_link().is_blackholed = false;
    assert_eq!(wait_for_status(&mut cluster, overlapping), OperationStatus::Success);
}

#[test]
fn port_drains_after_in_flight_accesses_end() {
    for (kind, killed) in
        [Command::Pull, Command::Push].into_iter().flat_map(|kind| [(kind, 0), (kind, 1)])
    {
        let (mut cluster, flow) = create_exposed_pair(0);
        let operation = cluster.clients[0].start_transfer(
            kind,
            flow,
            0,
            build_target(WRITABLE, 0),
            REGION_BYTES,
        );
        cluster
            .run_until(|cluster| cluster.nodes[killed].core.count_resources().memory_accesses > 1);
        cluster.end_port(killed, Ending::Died);
        cluster.run_until(|cluster| cluster.has_drained(killed));
        assert_eq!(cluster.nodes[killed].core.count_resources().memory_accesses, 0);
        if killed == 1 {
            assert_eq!(wait_for_status(&mut cluster, operation), OperationStatus::PeerUnavailable);
        }
        cluster.run_for(Duration::from_millis(10));
        assert!(cluster.nodes.iter().all(|node| node.core.count_resources().memory_accesses == 0
            && node.core.count_resources().operations == 0));
    }
}

#[test]
fn operations_fail_after_link_timeout() {
    let (mut cluster, flow) = create_exposed_pair(0);
    let pull = cluster.clients[0].start_transfer(
        Command::Pull,
        flow,
        0,
        build_target(READABLE, 0),
        REGION_BYTES,
    );
    cluster.run_until(|cluster| cluster.nodes[0].core.count_resources().memory_accesses > 1);
    (cluster.can_connect, cluster.lock_link().is_blackholed) = (false, true);
    cluster.run_for(Duration::from_secs(125));
    let late = start_increment(&mut cluster.clients[0], flow, build_target(WRITABLE, 0), 0);
    assert_eq!(
        [pull, late].map(|operation| wait_for_status(&mut cluster, operation)),
        [OperationStatus::PeerUnavailable; 2]
    );
}

#[test]
fn distant_connection_failures_are_not_a_stall() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    expose_region(&cluster, 1);
    let pull =
        cluster.clients[0].start_transfer(Command::Pull, flow, 0, build_target(READABLE, 0), 4096);
    assert_eq!(wait_for_status(&mut cluster, pull), OperationStatus::Success);
    assert_eq!(
        cluster.nodes[1].core.count_resources().memory_accesses,
        1,
        "the chunk ACK has not reached the source yet"
    );
    cluster.lock_link().is_broken = true;
    cluster.run_for(Duration::from_secs(130));
    let pull =
        cluster.clients[0].start_transfer(Command::Pull, flow, 0, build_target(READABLE, 0), 4096);
    cluster.run_until(|cluster| cluster.nodes[1].core.count_resources().memory_accesses > 0);
    cluster.lock_link().is_broken = true;
    assert_eq!(wait_for_status(&mut cluster, pull), OperationStatus::Success);
}

#[test]
fn rejected_reader_is_notified_on_open_connection() {
    let mut cluster =
        TestCluster::with_settings(2, NetworkProfile::without_delays(), 0, |settings| {
            settings.max_flows_per_job = 1
        });
    let [reader, source, other] = [0, 1, 0].map(|node| cluster.attach_client(node));
    let flow = cluster.open_flow(reader, source);
    cluster.open_flow(source, other);
    cluster.run_for(Duration::from_millis(10));
    // This flow is over the limit, so its remote endpoint counts as lost.
    cluster.open_flow(source, reader);
    cluster.run_until(|cluster| {
        matches!(cluster.clients[reader].get_flow(flow).close_status, Some((Ending::Lost, _)))
    });
}
