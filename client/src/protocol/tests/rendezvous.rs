//! Each variant of the rendezvous protocol, with truncation and cancellation.

use trunkline_proto::shm::{OperationStatus, Protocol};

use super::cluster::Locality::{OtherNode, SameNode};
use super::cluster::MemoryKind::{Heap, Region};
use super::cluster::{
    CHUNK_BYTES, Cluster, EAGER_BYTES, LARGE_BYTES, LOCALITIES, generate_bytes, list_variants,
    read_bytes,
};
use crate::protocol::Pattern;
use crate::{AccessError, Error, RecvTag, SendTag, Source};

/// Eager, inline, staged before the match, and chunked.
const LENGTHS: [usize; 4] = [EAGER_BYTES, 2 * EAGER_BYTES, CHUNK_BYTES, LARGE_BYTES];

#[test]
fn payload_arrives_whether_or_not_it_was_expected() {
    for (locality, source_kind, target_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        for (len, is_expected) in LENGTHS.into_iter().flat_map(|len| [(len, true), (len, false)]) {
            let bytes = generate_bytes(len, len);
            let data = cluster.create_buffer(0, source_kind, &bytes);
            let buffer = cluster.create_buffer(1, target_kind, &vec![0; len + 1]);
            let send = cluster.start_send(0, 1, SendTag::new(3).immediate(4), data);
            if !is_expected {
                cluster.run_until_idle();
                let max_copied_bytes = if locality == OtherNode { 2 } else { 1 } * EAGER_BYTES;
                assert_eq!(cluster.is_complete(&send), len <= max_copied_bytes);
            }
            let receive = cluster.start_receive(1, 0, 3, buffer);
            let status = cluster.wait(receive).unwrap();
            assert_eq!((status.len, status.tag, status.immediate), (len, 3, Some(4)));
            assert_eq!(cluster.take_result(send).unwrap().len, len);
            assert!(read_bytes(buffer) == [bytes, vec![0]].concat(), "length {len}");
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn send_is_counted_once_under_its_protocol() {
    for (locality, source_kind, target_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        let data = cluster.create_buffer(0, source_kind, &vec![1; LARGE_BYTES]);
        let buffer = cluster.create_buffer(1, target_kind, &vec![0; LARGE_BYTES]);
        cluster.start_send(0, 1, 0, data);
        cluster.start_receive(1, 0, 0, buffer);
        cluster.run_until_idle();
        let expected = match (locality, source_kind, target_kind) {
            (SameNode, Heap, Heap) => Protocol::LocalStaged,
            (SameNode, ..) => Protocol::LocalZeroCopy,
            (OtherNode, Region, Region) => Protocol::RemoteZeroCopy,
            (OtherNode, ..) => Protocol::RemoteStaged,
        };
        assert_eq!(cluster.state(0).sent, [(expected, LARGE_BYTES)]);
    }
}

#[test]
fn truncated_receive_holds_the_prefix_and_its_send_succeeds() {
    for (locality, source_kind, target_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        for (len, capacity) in LENGTHS.into_iter().flat_map(|len| [(len, 0), (len, len / 2)]) {
            let mut bytes = generate_bytes(len, len);
            let data = cluster.create_buffer(0, source_kind, &bytes);
            let buffer = cluster.create_buffer(1, target_kind, &vec![0; len]);
            let receive = cluster.start_receive(1, 0, 0, buffer.slice(0, capacity));
            let send = cluster.start_send(0, 1, 0, data);
            cluster.wait(send).unwrap();
            let Err(Error::Truncated { status, capacity: reported }) = cluster.take_result(receive)
            else {
                panic!("{len} bytes were not truncated to {capacity}");
            };
            assert_eq!((status.len, reported), (len, capacity));
            bytes[capacity..].fill(0);
            assert!(read_bytes(buffer) == bytes, "length {len}, capacity {capacity}");
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn synchronous_send_completes_only_after_the_match() {
    for len in [0, 8] {
        let (mut cluster, bytes) = (Cluster::new(2, OtherNode), generate_bytes(len, 0));
        let send = cluster.send_bytes(0, 1, SendTag::new(0).synchronous(), &bytes);
        cluster.run_until_idle();
        assert!(!cluster.is_complete(&send));
        assert_eq!(cluster.receive_bytes(1, 0, 0), bytes);
        cluster.take_result(send).unwrap();
    }
}

#[test]
fn payload_in_a_region_arrives_while_its_sender_makes_no_call() {
    for (locality, _, target_kind) in list_variants().filter(|variant| variant.1 == Region) {
        let (mut cluster, bytes) = (Cluster::new(2, locality), generate_bytes(LARGE_BYTES, 0));
        let data = cluster.create_buffer(0, Region, &bytes);
        let buffer = cluster.create_buffer(1, target_kind, &vec![0; LARGE_BYTES]);
        let send = cluster.start_send(0, 1, 0, data);
        let receive = cluster.start_receive(1, 0, 0, buffer);
        cluster.run_ranks(&[1]);
        cluster.take_result(receive).unwrap();
        assert!(read_bytes(buffer) == bytes);
        cluster.wait(send).unwrap();
    }
}

#[test]
fn sender_completes_a_shared_copy_while_its_receiver_makes_no_call() {
    let (mut cluster, bytes) = (Cluster::new(2, SameNode), generate_bytes(LARGE_BYTES, 0));
    let data = cluster.create_buffer(0, Region, &bytes);
    let buffer = cluster.create_buffer(1, Region, &vec![0; LARGE_BYTES]);
    let send = cluster.start_send(0, 1, 0, data);
    let receive = cluster.start_receive(1, 0, 0, buffer);
    cluster.run_step(1);
    cluster.run_ranks(&[0]);
    cluster.take_result(send).unwrap();
    assert!(read_bytes(buffer) == bytes);
    cluster.wait(receive).unwrap();
}

#[test]
fn concurrent_transfers_exceed_staging_and_copy_counters() {
    for (locality, source_kind, target_kind) in list_variants() {
        let mut cluster = Cluster::new(3, locality);
        let get_bytes = |index| generate_bytes(70_000, index);
        let start_transfer = |index| {
            let data = cluster.create_buffer(index % 2, source_kind, &get_bytes(index));
            let buffer = cluster.create_buffer(2, target_kind, &[0; 70_000]);
            cluster.start_send(index % 2, 2, 0, data);
            cluster.start_receive(2, index % 2, 0, buffer);
            buffer
        };
        let buffers: Vec<_> = (0..70).map(start_transfer).collect();
        while cluster.deliver_message(2) {}
        cluster.run_until_idle();
        assert!(buffers.into_iter().map(read_bytes).eq((0..70).map(get_bytes)));
        (0..3).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn staging_grows_with_the_window_scale() {
    let [initial_count, scaled_count] = [1, 3].map(|scale| {
        let (mut cluster, bytes) = (Cluster::new(2, OtherNode), generate_bytes(LARGE_BYTES, 0));
        (0..2).for_each(|rank| cluster.state(rank).bulk_window_scale = Some(scale));
        let buffer = cluster.create_buffer(1, Heap, &vec![0; LARGE_BYTES]);
        cluster.start_receive(1, 0, 0, buffer);
        cluster.send_bytes(0, 1, 0, &bytes);
        while cluster.run_step(0) | cluster.run_step(1) {}
        let in_flight_count = cluster.state(1).pending_work.len();
        cluster.run_until_idle();
        assert!(read_bytes(buffer) == bytes);
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
        in_flight_count
    });
    assert_eq!(scaled_count, 3 * initial_count);
}

#[test]
fn receive_is_incomplete_while_its_fin_is_queued() {
    let mut cluster = Cluster::new(2, SameNode);
    cluster.state(0).inbox_capacity = Some(0);
    let send = cluster.send_bytes(0, 1, SendTag::new(0).synchronous(), &[1]);
    let buffer = cluster.create_buffer(1, Heap, &[0]);
    let receive = cluster.start_receive(1, 0, 0, buffer);
    cluster.run_until_idle();
    assert!(!cluster.is_complete(&receive));
    cluster.state(0).inbox_capacity = None;
    cluster.wait(receive).unwrap();
    cluster.take_result(send).unwrap();
}

#[test]
fn send_with_a_queued_rts_is_cancelled_at_once() {
    for len in [2 * EAGER_BYTES, CHUNK_BYTES, LARGE_BYTES] {
        let mut cluster = Cluster::new(2, OtherNode);
        cluster.state(1).inbox_capacity = Some(0);
        let send = cluster.send_bytes(0, 1, 0, &vec![1; len]);
        cluster.cancel(&send);
        assert!(matches!(cluster.take_result(send), Err(Error::Cancelled)));
        cluster.state(1).inbox_capacity = None;
        cluster.run_ranks(&[0]);
        assert!(cluster.state(1).inbox.is_empty());
        cluster.assert_quiescent(0);
    }
}

#[test]
fn cancellation_succeeds_only_before_the_match() {
    for (locality, source_kind, target_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        for len in [2 * EAGER_BYTES, CHUNK_BYTES, LARGE_BYTES] {
            let [cancelled_payload, bytes] = [0, 1].map(|seed| generate_bytes(len, seed));
            let data = cluster.create_buffer(0, source_kind, &cancelled_payload);
            let unmatched = cluster.start_send(0, 1, SendTag::new(0).synchronous(), data);
            cluster.cancel(&unmatched);
            assert!(matches!(cluster.wait(unmatched), Err(Error::Cancelled)));

            let data = cluster.create_buffer(0, source_kind, &bytes);
            let buffer = cluster.create_buffer(1, target_kind, &vec![0; len]);
            let receive = cluster.start_receive(1, 0, 0, buffer);
            let matched = cluster.start_send(0, 1, 0, data);
            cluster.deliver_message(1);
            cluster.cancel(&matched);
            cluster.cancel(&receive);
            cluster.wait(matched).unwrap();
            cluster.take_result(receive).unwrap();
            assert!(read_bytes(buffer) == bytes, "length {len}");
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn claimed_message_cannot_be_cancelled_and_succeeds_when_discarded() {
    let mut cluster = Cluster::new(2, SameNode);
    let send = cluster.send_bytes(0, 1, 0, &vec![1; LARGE_BYTES]);
    cluster.run_until_idle();
    let claim = cluster.stack(1).claim_message(Pattern::new(Source::Any, RecvTag::ANY)).unwrap();
    cluster.cancel(&send);
    cluster.run_until_idle();
    assert!(!cluster.is_complete(&send));
    cluster.stack(1).discard_claimed_message(claim);
    cluster.wait(send).unwrap();
}

#[test]
fn detached_send_does_not_read_its_buffer() {
    for locality in LOCALITIES {
        for len in [2 * EAGER_BYTES, CHUNK_BYTES, LARGE_BYTES] {
            for inbox_capacity in [None, Some(0)] {
                let (mut cluster, bytes) = (Cluster::new(2, locality), generate_bytes(len, 0));
                cluster.state(1).inbox_capacity = inbox_capacity;
                let data = cluster.create_buffer(0, Heap, &bytes);
                let send = cluster.start_send(0, 1, 0, data);
                let is_pushed =
                    locality == OtherNode && len == 2 * EAGER_BYTES && inbox_capacity.is_none();
                assert!(if is_pushed {
                    cluster.is_complete(&send)
                } else {
                    cluster.detach_send(&send)
                });
                data.bytes().write(0, &vec![0; len]);
                cluster.state(1).inbox_capacity = None;
                assert!(cluster.receive_bytes(1, 0, 0) == bytes, "{locality:?}, length {len}");
                cluster.assert_quiescent(0);
            }
        }
    }
}

#[test]
fn failed_access_fails_both_sides() {
    for (locality, source_kind, target_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        (0..2)
            .for_each(|rank| cluster.state(rank).access_failure = Some(OperationStatus::NoMemory));
        let data = cluster.create_buffer(0, source_kind, &vec![1; LARGE_BYTES]);
        let buffer = cluster.create_buffer(1, target_kind, &vec![0; LARGE_BYTES]);
        for operation in [cluster.start_send(0, 1, 0, data), cluster.start_receive(1, 0, 0, buffer)]
        {
            assert!(matches!(cluster.wait(operation), Err(Error::Access(AccessError::NoMemory))));
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}
