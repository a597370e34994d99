//! Eager sends, the send queue, and the order of matching.

use super::cluster::{
    Cluster, EAGER_BYTES, LARGE_BYTES, LOCALITIES, Locality, MemoryKind, generate_bytes, read_bytes,
};
use crate::protocol::Pattern;
use crate::{Channel, Error, Peer, RecvTag, SendTag, Source, Status};

#[test]
fn eager_send_completes_before_its_receive_is_posted() {
    let (mut cluster, bytes) =
        (Cluster::new(2, Locality::SameNode), generate_bytes(EAGER_BYTES, 0));
    let send = cluster.send_bytes(0, 1, SendTag::new(7).immediate(9), &bytes);
    cluster.take_result(send).unwrap();
    cluster.run_until_idle();
    let buffer = cluster.create_buffer(1, MemoryKind::Heap, &[0; EAGER_BYTES]);
    let receive = cluster.start_receive(1, Source::Any, RecvTag::ANY, buffer);
    let expected = Status { source: Peer(0), tag: 7, len: EAGER_BYTES, immediate: Some(9) };
    assert_eq!(cluster.take_result(receive).unwrap(), expected);
    assert_eq!(read_bytes(buffer), bytes);
    assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
}

#[test]
fn send_does_not_overtake_queued_messages() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    cluster.state(1).inbox_capacity = Some(0);
    let queued_send = cluster.send_bytes(0, 1, 0, b"first");
    cluster.run_until_idle();
    cluster.state(1).inbox_capacity = None;
    let second_send = cluster.send_bytes(0, 1, 0, b"second");
    assert!(!cluster.is_complete(&queued_send) && !cluster.is_complete(&second_send));
    assert_eq!(cluster.receive_bytes(1, 0, 0), b"first");
    assert_eq!(cluster.receive_bytes(1, 0, 0), b"second");
    cluster.assert_quiescent(0);
}

#[test]
fn full_receiver_does_not_block_sends_to_others() {
    let mut cluster = Cluster::new(3, Locality::SameNode);
    (1..3).for_each(|rank| cluster.state(rank).inbox_capacity = Some(0));
    let sends = [1, 2].map(|receiver| cluster.send_bytes(0, receiver, 0, b"data"));
    cluster.state(2).inbox_capacity = None;
    cluster.run_until_idle();
    assert_eq!(sends.map(|send| cluster.is_complete(&send)), [false, true]);
}

#[test]
fn messages_of_all_protocols_match_in_send_order() {
    for locality in LOCALITIES {
        let mut cluster = Cluster::new(2, locality);
        (0..2).for_each(|rank| cluster.state(rank).inbox_capacity = Some(1));
        let lengths = [LARGE_BYTES, 8, EAGER_BYTES + 1, 0, 5000, EAGER_BYTES];
        for len in lengths {
            cluster.send_bytes(0, 1, 0, &generate_bytes(len, len));
        }
        for len in lengths {
            assert!(cluster.receive_bytes(1, 0, 0) == generate_bytes(len, len), "length {len}");
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn message_matches_the_earliest_posted_receive() {
    let mut cluster = Cluster::new(3, Locality::SameNode);
    let patterns = [
        (Source::from(2), RecvTag::new(5)),
        (Source::from(0), RecvTag::new(5).channel(Channel::new(1))),
        (Source::Any, RecvTag::new(4).ignoring(1)),
        (Source::from(0), RecvTag::new(5)),
    ];
    let buffers = patterns.map(|(source, tag)| {
        let buffer = cluster.create_buffer(1, MemoryKind::Heap, &[0]);
        cluster.start_receive(1, source, tag, buffer);
        buffer
    });
    for byte in [1, 2] {
        cluster.send_bytes(0, 1, 5, &[byte]);
    }
    cluster.run_until_idle();
    assert_eq!(buffers.map(|buffer| read_bytes(buffer)[0]), [0, 0, 1, 2]);
}

#[test]
fn cancelled_queued_send_is_never_delivered() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    cluster.state(1).inbox_capacity = Some(0);
    let [_, cancelled_send, _] = [1, 2, 3].map(|byte| cluster.send_bytes(0, 1, 0, &[byte]));
    cluster.cancel(&cancelled_send);
    assert!(matches!(cluster.take_result(cancelled_send), Err(Error::Cancelled)));
    cluster.state(1).inbox_capacity = None;
    assert_eq!([(); 2].map(|()| cluster.receive_bytes(1, 0, 0)), [[1], [3]]);
}

#[test]
fn cancelled_receive_matches_no_message() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    let buffer = cluster.create_buffer(1, MemoryKind::Heap, &[0]);
    let receive = cluster.start_receive(1, 0, 0, buffer);
    cluster.send_bytes(0, 1, 0, &[1]);
    cluster.cancel(&receive);
    assert!(matches!(cluster.wait(receive), Err(Error::Cancelled)));
    assert_eq!((read_bytes(buffer), cluster.receive_bytes(1, 0, 0)), (vec![0], vec![1]));
}

#[test]
fn restored_message_precedes_later_messages() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    for byte in [1, 2] {
        cluster.send_bytes(0, 1, 0, &[byte]);
    }
    cluster.run_until_idle();
    let buffer = cluster.create_buffer(1, MemoryKind::Heap, &[0]);
    let stack = cluster.stack(1);
    let claim = stack.claim_message(Pattern::new(Source::Any, RecvTag::ANY)).unwrap();
    let origin = stack.get_message_origin(claim);
    let _ = stack.receive_claimed_message(claim, buffer).unwrap();
    stack.restore_message(origin, read_bytes(buffer));
    assert_eq!([(); 2].map(|()| cluster.receive_bytes(1, 0, 0)), [[1], [2]]);
}
