//! The end of a peer, at each step of each protocol.

use trunkline_proto::atomic::AtomicKind;
use trunkline_proto::shm::Ending;

use super::cluster::MemoryKind::Heap;
use super::cluster::{
    Cluster, LARGE_BYTES, Locality, Operation, generate_bytes, get_index, list_variants, read_bytes,
};
use super::rma::{build_atomic, build_get, build_put};
use crate::memory::{RecvBuffer, WindowBuffer};
use crate::protocol::Pattern;
use crate::transport::Transport;
use crate::{Error, RecvTag, SendTag, Source};

/// More than the staging pool, and enough for a shared copy.
const TRANSFER_BYTES: usize = 80_000;

/// Runs the first `step_count` steps in which anything happens. Returns false if there are fewer.
fn run_steps(cluster: &mut Cluster, step_count: usize) -> bool {
    let mut rank_roles = [(0, false), (1, false), (0, true), (1, true)].into_iter().cycle();
    (0..step_count).all(|_| {
        rank_roles.by_ref().take(4).any(|(rank, is_engine)| {
            if is_engine { cluster.execute_work(rank) } else { cluster.run_step(rank) }
        })
    })
}

/// Ends the peer of `survivor` after each number of steps. `start` returns the survivor's
/// operation, and the buffer that must hold the payload if that succeeds.
fn fail_at_each_step(
    locality: Locality,
    survivor: usize,
    start: impl Fn(&mut Cluster, &[u8]) -> (Operation, Option<RecvBuffer>),
) {
    let (peer, bytes) = (1 - survivor, generate_bytes(TRANSFER_BYTES, 0));
    for step_count in 0.. {
        let mut has_more_steps = false;
        // An access may notice the end before the departure is reported.
        for is_reported_late in [false, true] {
            println!("survivor {survivor}, {step_count} steps, late report: {is_reported_late}");
            let mut cluster = Cluster::new(2, locality);
            let (operation, target) = start(&mut cluster, &bytes);
            has_more_steps = run_steps(&mut cluster, step_count);
            cluster.state(peer).has_ended = true;
            if is_reported_late {
                cluster.run_ranks(&[survivor]);
            }
            cluster.fail_peer(survivor, peer, Ending::Died);
            while cluster.run_step(survivor) {}
            let has_work = !cluster.state(survivor).pending_work.is_empty();
            assert!(!(has_work && cluster.is_complete(&operation)), "a buffer is in flight");
            cluster.run_ranks(&[survivor]);
            match cluster.take_result(operation) {
                Ok(_) => assert!(target.is_none_or(|target| read_bytes(target) == bytes)),
                Err(Error::Gone(departure)) if has_more_steps => {
                    assert_eq!((departure.peer, departure.ending), (peer.into(), Ending::Died));
                }
                Err(error) => panic!("unexpected error: {error}"),
            }
            cluster.assert_quiescent(survivor);
        }
        if !has_more_steps {
            return;
        }
    }
}

#[test]
fn rendezvous_ends_with_its_payload_or_the_departure() {
    for (locality, source_kind, target_kind) in list_variants() {
        for survivor in 0..2 {
            fail_at_each_step(locality, survivor, |cluster, bytes| {
                let data = cluster.create_buffer(0, source_kind, bytes);
                let buffer = cluster.create_buffer(1, target_kind, &vec![0; bytes.len()]);
                let operations =
                    [cluster.start_send(0, 1, 0, data), cluster.start_receive(1, 0, 0, buffer)];
                (operations[survivor].clone(), Some(buffer))
            });
        }
    }
}

#[test]
fn access_ends_with_its_payload_or_the_departure() {
    for (locality, local_kind, window_kind) in list_variants() {
        for is_put in [false, true] {
            fail_at_each_step(locality, 0, |cluster, bytes| {
                let zeros = &vec![0; bytes.len()][..];
                let (local, remote) = if is_put { (bytes, zeros) } else { (zeros, bytes) };
                let buffer = cluster.create_buffer(0, local_kind, local);
                let memory = cluster.create_buffer(1, window_kind, remote);
                let (_, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(memory));
                let build_range = if is_put { build_put } else { build_get };
                let ranges = [(0, 8), (8, 8), (16, bytes.len() - 16)]
                    .map(|(offset, len)| build_range(offset, buffer.slice(offset, len)));
                let access = cluster.start_access(0, &handle, &ranges, Some(5.into()));
                (access, Some(if is_put { memory } else { buffer }))
            });
        }
    }
}

#[test]
fn atomic_ends_with_its_value_or_the_departure() {
    for (locality, _, window_kind) in list_variants().filter(|variant| variant.1 == Heap) {
        fail_at_each_step(locality, 0, |cluster, _| {
            let memory = cluster.create_buffer(1, window_kind, &[0; 8]);
            let (_, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(memory));
            (cluster.start_atomic(0, &handle, 0, build_atomic(AtomicKind::Swap, 1, 0)), None)
        });
    }
}

#[test]
fn revocation_completes_after_the_initiator_has_died() {
    for (locality, local_kind, _) in list_variants().filter(|variant| variant.2 == Heap) {
        for build_range in [build_put, build_get] {
            fail_at_each_step(locality, 1, |cluster, bytes| {
                let buffer = cluster.create_buffer(0, local_kind, bytes);
                let memory = cluster.create_buffer(1, Heap, bytes);
                let (window, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(memory));
                cluster.start_access(0, &handle, &[build_range(0, buffer)], None);
                cluster.deliver_message(1);
                (cluster.start_revoke(1, window), None)
            });
        }
    }
}

#[test]
fn departure_fails_only_the_operations_that_depend_on_the_peer() {
    let mut cluster = Cluster::new(3, Locality::OtherNode);
    (1..3).for_each(|rank| cluster.state(rank).inbox_capacity = Some(0));
    let [dependent_receive, independent_receive] = [1, 2].map(|peer| {
        [cluster.send_bytes(0, peer, 0, &[1]), cluster.start_receive(0, peer, 0, RecvBuffer::EMPTY)]
    });
    let wildcard = cluster.start_receive(0, Source::Any, 0, RecvBuffer::EMPTY);
    cluster.fail_peer(0, 1, Ending::Died);
    for operation in dependent_receive.into_iter().chain([cluster.send_bytes(0, 1, 0, &[1])]) {
        assert!(matches!(cluster.take_result(operation), Err(Error::Gone(_))));
    }
    assert!(
        !independent_receive
            .iter()
            .chain([&wildcard])
            .any(|operation| cluster.is_complete(operation))
    );
}

#[test]
fn unexpected_message_outlives_its_sender_only_with_its_payload() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    cluster.send_bytes(0, 1, 0, &vec![1; LARGE_BYTES]);
    cluster.send_bytes(0, 1, 0, b"eager");
    cluster.send_bytes(0, 1, SendTag::new(0).synchronous(), b"inline");
    cluster.fail_peer(1, 0, Ending::Died);
    let buffer = cluster.create_buffer(1, Heap, &[0; 8]);
    let receive = cluster.start_receive(1, 0, 0, buffer);
    let result = cluster.take_result(receive);
    assert!(matches!(result, Err(Error::Gone(departure)) if departure.has_lost_message()));
    assert_eq!(cluster.receive_bytes(1, 0, 0), b"eager");
    assert_eq!(cluster.receive_bytes(1, 0, 0), b"inline");
}

#[test]
fn receive_keeps_its_result_if_its_fin_cannot_be_sent() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    cluster.state(0).inbox_capacity = Some(0);
    cluster.send_bytes(0, 1, SendTag::new(0).synchronous(), &[1]);
    let buffer = cluster.create_buffer(1, Heap, &[0]);
    let receive = cluster.start_receive(1, 0, 0, buffer);
    cluster.fail_peer(1, 0, Ending::Died);
    assert_eq!(cluster.take_result(receive).unwrap().len, 1);
}

#[test]
fn unacknowledged_messages_are_lost_unless_the_peer_closed() {
    for (ending, expected) in [(Ending::Died, true), (Ending::Lost, true), (Ending::Left, false)] {
        let mut cluster = Cluster::new(2, Locality::OtherNode);
        cluster.send_bytes(0, 1, 0, &[1]);
        assert_eq!(cluster.fail_peer(0, 1, ending), expected);
    }
}

#[test]
fn forgotten_peer_leaves_no_message() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    for byte in [1, 2] {
        cluster.send_bytes(0, 1, 0, &[byte]);
    }
    cluster.fail_peer(1, 0, Ending::Left);
    let (stack, pattern) = (cluster.stack(1), Pattern::new(Source::Any, RecvTag::ANY));
    let claim = stack.claim_message(pattern).unwrap();
    let error = stack.transport().check_peer(get_index(0)).unwrap_err();
    stack.forget_peer(get_index(0), &error);
    assert!(stack.find_unexpected_message(pattern).is_none());
    assert!(matches!(stack.receive_claimed_message(claim, RecvBuffer::EMPTY), Err(Error::Gone(_))));
    assert_eq!(stack.flow_control().unexpected_bytes(), 0);
}
