//! Payloads that follow their RTS to another node as fragments.

use trunkline_proto::shm::Ending;

use super::cluster::Locality::OtherNode;
use super::cluster::MemoryKind::Heap;
use super::cluster::{
    Cluster, EAGER_BYTES, LARGE_BYTES, UNEXPECTED_LIMIT, generate_bytes, read_bytes,
};
use crate::{Error, SendTag};

/// The longest payload that is pushed whole, in three fragments.
const PUSHED_BYTES: usize = 6 * EAGER_BYTES;

#[test]
fn pushed_send_completes_and_arrives_without_a_reply() {
    let (mut cluster, bytes) = (Cluster::new(2, OtherNode), generate_bytes(PUSHED_BYTES, 0));
    let data = cluster.create_buffer(0, Heap, &bytes);
    let send = cluster.start_send(0, 1, 0, data);
    cluster.take_result(send).unwrap();
    cluster.assert_quiescent(0);
    data.bytes().write(0, &[0; PUSHED_BYTES]);
    cluster.fail_peer(1, 0, Ending::Died);
    assert!(cluster.receive_bytes(1, 0, 0) == bytes);
    assert!(cluster.state(0).inbox.is_empty());
}

#[test]
fn first_chunk_of_large_message_arrives_without_a_cts() {
    let (mut cluster, bytes) = (Cluster::new(2, OtherNode), generate_bytes(LARGE_BYTES, 0));
    let buffer = cluster.create_buffer(1, Heap, &vec![0; LARGE_BYTES]);
    cluster.start_receive(1, 0, 0, buffer);
    cluster.send_bytes(0, 1, 0, &bytes);
    cluster.run_ranks(&[1]);
    assert!(read_bytes(buffer)[..2 * PUSHED_BYTES] == bytes[..2 * PUSHED_BYTES]);
}

#[test]
fn receive_may_match_or_truncate_between_any_two_fragments() {
    for tag in [SendTag::new(0), SendTag::new(0).synchronous()] {
        let mut cluster = Cluster::new(2, OtherNode);
        for len in [PUSHED_BYTES - 1, LARGE_BYTES] {
            for capacity in [0, 1, 3 * EAGER_BYTES, 5 * EAGER_BYTES, len] {
                for delivered_count in 0..=4 {
                    let mut bytes = generate_bytes(len, delivered_count);
                    let buffer = cluster.create_buffer(1, Heap, &vec![0; len]);
                    let send = cluster.send_bytes(0, 1, tag, &bytes);
                    (0..delivered_count).for_each(|_| _ = cluster.deliver_message(1));
                    let receive = cluster.start_receive(1, 0, 0, buffer.slice(0, capacity));
                    let result = cluster.wait(receive);
                    assert_eq!(matches!(result, Err(Error::Truncated { .. })), capacity < len);
                    cluster.take_result(send).unwrap();
                    bytes[capacity..].fill(0);
                    assert!(read_bytes(buffer) == bytes, "{len}, {capacity}, {delivered_count}");
                    assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
                }
            }
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn sender_that_dies_between_fragments_fails_the_receive() {
    for is_expected in [false, true] {
        let mut cluster = Cluster::new(2, OtherNode);
        let buffer = cluster.create_buffer(1, Heap, &[0; PUSHED_BYTES]);
        let receive = is_expected.then(|| cluster.start_receive(1, 0, 0, buffer));
        cluster.send_bytes(0, 1, 0, &[1; PUSHED_BYTES]);
        cluster.state(1).inbox.pop_back();
        cluster.fail_peer(1, 0, Ending::Died);
        let receive = receive.unwrap_or_else(|| cluster.start_receive(1, 0, 0, buffer));
        assert!(matches!(cluster.wait(receive), Err(Error::Gone(_))));
    }
}

#[test]
fn unexpected_limit_bounds_pushed_payloads() {
    let mut cluster = Cluster::new(2, OtherNode);
    let send_message = |index| {
        let send = cluster.send_bytes(0, 1, 0, &generate_bytes(PUSHED_BYTES, index));
        cluster.run_until_idle();
        cluster.is_complete(&send)
    };
    let pushed_count = (0..20).map(send_message).filter(|&is_complete| is_complete).count();
    assert_eq!(pushed_count, UNEXPECTED_LIMIT.div_ceil(PUSHED_BYTES));
    for index in 0..20 {
        assert!(cluster.receive_bytes(1, 0, 0) == generate_bytes(PUSHED_BYTES, index));
    }
    assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
}
