//! A receiver's reads of the heap of a stalled sender on its node.

use super::cluster::Locality::SameNode;
use super::cluster::MemoryKind::{Heap, Region};
use super::cluster::{Cluster, LARGE_BYTES, MemoryKind, Operation, generate_bytes, read_bytes};
use crate::clock;
use crate::memory::RecvBuffer;
use crate::protocol::heap_reads::STALL_TIMEOUT;

struct Message {
    bytes: Vec<u8>,
    data: RecvBuffer,
    buffer: RecvBuffer,
    send: Operation,
    receive: Operation,
}

fn start_message(cluster: &mut Cluster, kind: MemoryKind, len: usize, seed: usize) -> Message {
    let bytes = generate_bytes(len, seed);
    let data = cluster.create_buffer(0, Heap, &bytes);
    cluster.state(0).readable_buffers.push(data.into());
    let buffer = cluster.create_buffer(1, kind, &vec![0; len]);
    let (send, receive) =
        (cluster.start_send(0, 1, 0, data), cluster.start_receive(1, 0, 0, buffer));
    Message { bytes, data, buffer, send, receive }
}

/// Runs the receiver alone, before and after the stall timeout.
fn stall_sender(cluster: &mut Cluster) {
    cluster.run_ranks(&[1]);
    clock::sleep(STALL_TIMEOUT);
    cluster.run_ranks(&[1]);
}

#[test]
fn payloads_arrive_while_their_sender_makes_no_call() {
    for kind in [Heap, Region] {
        let mut cluster = Cluster::new(2, SameNode);
        // They exceed the copy counters.
        let messages =
            Vec::from_iter((0..70).map(|seed| start_message(&mut cluster, kind, 5000, seed)));
        cluster.run_ranks(&[1]);
        assert!(!cluster.is_complete(&messages[0].receive));
        stall_sender(&mut cluster);
        for message in &messages {
            cluster.take_result(message.receive.clone()).unwrap();
            assert!(read_bytes(message.buffer) == message.bytes);
            message.buffer.bytes().write(0, &[0; 5000]);
        }
        // The sender must not write to a buffer that has been returned.
        for message in messages {
            cluster.wait(message.send).unwrap();
            assert!(read_bytes(message.buffer) == [0; 5000]);
        }
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn stale_chunk_does_not_reach_the_next_receive() {
    let mut cluster = Cluster::new(2, SameNode);
    let first = start_message(&mut cluster, Heap, LARGE_BYTES, 0);
    let second = start_message(&mut cluster, Heap, LARGE_BYTES, 1);
    cluster.cancel(&second.receive);
    stall_sender(&mut cluster);
    cluster.take_result(first.receive).unwrap();
    cluster.start_receive(1, 0, 0, second.buffer);
    // The sender handles the first CTS, and stages a chunk before it reads the FIN.
    cluster.run_step(0);
    cluster.wait(second.send).unwrap();
    assert!(read_bytes(second.buffer) == second.bytes);
}

#[test]
fn reads_and_chunks_together_complete_a_payload() {
    for kind in [Heap, Region] {
        for round_count in 0..4 {
            let mut cluster = Cluster::new(2, SameNode);
            let message = start_message(&mut cluster, kind, (1 << 20) + LARGE_BYTES, 0);
            cluster.run_step(1);
            for _ in 0..round_count {
                cluster.run_step(0);
                cluster.run_ranks(&[1]);
            }
            cluster.stack(1).expire_stall_timeouts();
            cluster.run_step(1);
            cluster.run_ranks(&[0]);
            cluster.wait(message.receive).unwrap();
            assert!(read_bytes(message.buffer) == message.bytes);
            (0..2).for_each(|rank| cluster.assert_quiescent(rank));
        }
    }
}

#[test]
fn refused_read_falls_back_to_staging() {
    for kind in [Heap, Region] {
        let mut cluster = Cluster::new(2, SameNode);
        let message = start_message(&mut cluster, kind, LARGE_BYTES, 0);
        cluster.state(0).readable_buffers.clear();
        stall_sender(&mut cluster);
        assert!(!cluster.is_complete(&message.receive) && cluster.stack(1).is_idle());
        cluster.wait(message.receive).unwrap();
        assert!(read_bytes(message.buffer) == message.bytes);
    }
}

#[test]
fn buffer_of_a_detached_or_discarded_send_is_not_read() {
    for is_discarded in [false, true] {
        let mut cluster = Cluster::new(2, SameNode);
        let message = start_message(&mut cluster, Heap, LARGE_BYTES, 0);
        if is_discarded {
            cluster.stack(0).discard_operations();
        } else {
            assert!(cluster.detach_send(&message.send));
        }
        message.data.bytes().write(0, &vec![0; LARGE_BYTES]);
        stall_sender(&mut cluster);
        cluster.run_until_idle();
        assert_eq!(cluster.is_complete(&message.receive), !is_discarded);
        assert!(is_discarded || read_bytes(message.buffer) == message.bytes);
    }
}
