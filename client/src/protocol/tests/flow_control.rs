//! `unexpected_limit`: pause and resume, deferred payloads, and deadlock probes.

use std::time::Duration;

use super::cluster::{
    Cluster, EAGER_BYTES, LOCALITIES, Locality, MemoryKind, Operation, UNEXPECTED_LIMIT,
    generate_bytes, get_index,
};
use crate::transport::Transport;
use crate::{Error, clock};

const FLOOD_COUNT: usize = 24;
const TICK_INTERVAL: Duration = Duration::from_millis(10);

/// Sends more than the limit from rank 0 to rank 1. Each message's tag is its index.
fn flood_receiver(cluster: &mut Cluster) -> Vec<Operation> {
    let send_message = |index| {
        let send = cluster.send_bytes(0, 1, index as u64, &generate_bytes(EAGER_BYTES, index));
        cluster.run_until_idle();
        send
    };
    (0..FLOOD_COUNT).map(send_message).collect()
}

fn count_complete(cluster: &Cluster, sends: &[Operation]) -> usize {
    sends.iter().filter(|send| cluster.is_complete(send)).count()
}

#[track_caller]
fn receive_message(cluster: &mut Cluster, index: usize) {
    assert!(cluster.receive_bytes(1, 0, index as u64) == generate_bytes(EAGER_BYTES, index));
}

fn is_paused(cluster: &mut Cluster, rank: usize) -> bool {
    cluster.stack(rank).transport().is_paused_by(get_index(1))
}

/// Posts a receive that no message matches.
fn block_on_peer(cluster: &mut Cluster, rank: usize, source: usize) {
    let buffer = cluster.create_buffer(rank, MemoryKind::Heap, &[]);
    cluster.start_receive(rank, source, u64::MAX, buffer);
}

/// Advances virtual time by `duration`, with the periodic check of rank 1.
fn run_ticks(cluster: &mut Cluster, duration: Duration, is_waiting: bool) {
    for _ in 0..duration.as_millis() / TICK_INTERVAL.as_millis() {
        clock::sleep(TICK_INTERVAL);
        cluster.stack(1).check_paused_senders(is_waiting);
        cluster.run_until_idle();
    }
}

#[test]
fn payloads_beyond_the_limit_stay_with_their_sender() {
    for locality in LOCALITIES {
        let mut cluster = Cluster::new(3, locality);
        let sends = flood_receiver(&mut cluster);
        assert!(is_paused(&mut cluster, 0));
        assert!(count_complete(&cluster, &sends) * EAGER_BYTES <= UNEXPECTED_LIMIT);
        // A deferred message still matches.
        receive_message(&mut cluster, FLOOD_COUNT - 1);
        assert!(cluster.is_complete(&sends[FLOOD_COUNT - 1]) && is_paused(&mut cluster, 0));
    }
}

#[test]
fn resumed_sender_sends_deferred_payloads_without_a_match() {
    for locality in LOCALITIES {
        let mut cluster = Cluster::new(3, locality);
        let sends = flood_receiver(&mut cluster);
        (0..12).for_each(|index| receive_message(&mut cluster, index));
        assert_eq!(count_complete(&cluster, &sends), FLOOD_COUNT);
        (12..FLOOD_COUNT).for_each(|index| receive_message(&mut cluster, index));
        assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
        assert_eq!(cluster.state(0).sent.len(), FLOOD_COUNT);
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn deferred_payload_may_cross_the_cts() {
    for locality in LOCALITIES {
        let mut cluster = Cluster::new(3, locality);
        flood_receiver(&mut cluster);
        let buffer = cluster.create_buffer(1, MemoryKind::Heap, &[0; EAGER_BYTES]);
        for index in 0..12 {
            cluster.start_receive(1, 0, index, buffer);
        }
        cluster.run_ranks(&[0]);
        (12..FLOOD_COUNT).rev().for_each(|index| receive_message(&mut cluster, index));
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn sender_below_its_reserve_is_not_paused() {
    let mut cluster = Cluster::new(3, Locality::SameNode);
    flood_receiver(&mut cluster);
    cluster.send_bytes(2, 1, 0, &[1]);
    cluster.run_until_idle();
    assert!(!is_paused(&mut cluster, 2));
}

#[test]
fn deferred_send_can_be_cancelled() {
    let mut cluster = Cluster::new(3, Locality::OtherNode);
    let last = flood_receiver(&mut cluster).pop().unwrap();
    cluster.cancel(&last);
    assert!(matches!(cluster.wait(last), Err(Error::Cancelled)));
    (0..FLOOD_COUNT - 1).for_each(|index| receive_message(&mut cluster, index));
    assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
}

#[test]
fn paused_sender_omits_an_inline_payload() {
    let (mut cluster, bytes) = (Cluster::new(3, Locality::SameNode), [1; 2 * EAGER_BYTES]);
    flood_receiver(&mut cluster);
    let initial_bytes = cluster.stack(1).flow_control().unexpected_bytes();
    cluster.send_bytes(0, 1, 99, &bytes);
    cluster.run_until_idle();
    assert!(cluster.stack(1).flow_control().unexpected_bytes() < initial_bytes + EAGER_BYTES);
    assert_eq!(cluster.receive_bytes(1, 0, 99), bytes);
}

#[test]
fn probe_finds_a_cycle_through_a_third_rank() {
    for locality in LOCALITIES {
        let mut cluster = Cluster::new(3, locality);
        let sends = flood_receiver(&mut cluster);
        block_on_peer(&mut cluster, 1, 2);
        block_on_peer(&mut cluster, 2, 0);
        run_ticks(&mut cluster, Duration::from_millis(900), true);
        assert_eq!(count_complete(&cluster, &sends), FLOOD_COUNT);
    }
}

#[test]
fn limit_rises_slowly_without_a_cycle() {
    let mut cluster = Cluster::new(3, Locality::SameNode);
    let sends = flood_receiver(&mut cluster);
    let initial_count = count_complete(&cluster, &sends);
    run_ticks(&mut cluster, Duration::from_secs(20), false);
    block_on_peer(&mut cluster, 1, 2);
    run_ticks(&mut cluster, Duration::from_millis(900), true);
    assert_eq!(count_complete(&cluster, &sends), initial_count);
    run_ticks(&mut cluster, Duration::from_secs(20), true);
    assert_eq!(count_complete(&cluster, &sends), FLOOD_COUNT);
}

#[test]
fn unread_probes_are_bounded() {
    let mut cluster = Cluster::new(3, Locality::SameNode);
    flood_receiver(&mut cluster);
    block_on_peer(&mut cluster, 1, 2);
    for _ in 0..100 {
        clock::sleep(Duration::from_millis(250));
        cluster.stack(1).check_paused_senders(true);
        cluster.run_ranks(&[1]);
    }
    assert!((1..=8).contains(&cluster.state(2).inbox.len()));
}
