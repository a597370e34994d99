//! Senders that exceed their receiver's `unexpected_limit`, and very many pending operations.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::{scope, sleep};
use std::time::Duration;

use trunkline::{Error, Job, Request, SendTag, Source};
use trunkline_tests::{Cluster, WAIT_TIMEOUT, pattern, wait_until};

use super::TCP;
use crate::peers::start_joining;

const MESSAGE_BYTES: usize = 8000;
const FLOOD_TAG: u64 = 1;
const SIGNAL_TAG: u64 = 2;
/// 40 times the limit, which takes ten minutes unless a deadlock is detected.
const MESSAGE_COUNT: u64 = 5000;
/// The limit, what the rings and a flow hold, and the limit's growth in several seconds.
const MAX_ACCEPTED_COUNT: u64 = (3 << 20) / MESSAGE_BYTES as u64;

/// Runs `test` on three ranks of one node, and then with rank 1 on another.
fn run_on_shm_and_tcp(test: impl Fn([Job; 3]) + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    // On a detached thread, so that a deadlock fails the test.
    std::thread::spawn(move || {
        for nodes in [[0, 0, 0], [0, 1, 0]] {
            let cluster = Cluster::start(2, &[TCP, "unexpected_limit=1MiB"]);
            let ranks = [0, 1, 2].map(|rank| start_joining(&cluster, nodes[rank], rank as u32, 3));
            test(ranks.map(|rank| rank.wait().unwrap()));
        }
        sender.send(()).unwrap();
    });
    receiver.recv_timeout(WAIT_TIMEOUT).expect("the ranks finish");
}

fn send_flood(sender: &mut Job, message_count: u64, sent_count: &AtomicU64) {
    for seed in 0..message_count {
        sender.send(0, FLOOD_TAG, &pattern::generate(MESSAGE_BYTES, seed)).unwrap();
        sent_count.fetch_add(1, Relaxed);
    }
}

fn receive_flood(receiver: &mut Job, message_count: u64) {
    let mut buffer = [0u8; MESSAGE_BYTES];
    for seed in 0..message_count {
        assert_eq!(receiver.recv(1, FLOOD_TAG, &mut buffer).unwrap().len, MESSAGE_BYTES);
        pattern::assert_matches(&buffer, seed);
    }
}

#[test]
fn blocking_sender_is_throttled_while_receiver_waits_elsewhere() {
    for source in [Source::from(2), Source::Any] {
        run_on_shm_and_tcp(move |[mut receiver, mut flooder, mut other]| {
            let sent_count = AtomicU64::new(0);
            let accepted_count = scope(|scope| {
                scope.spawn(|| send_flood(&mut flooder, MESSAGE_COUNT, &sent_count));
                scope.spawn(|| {
                    receiver.recv::<u8>(source, SIGNAL_TAG, &mut []).unwrap();
                    receive_flood(&mut receiver, MESSAGE_COUNT);
                });
                wait_until("the limit is near", || sent_count.load(Relaxed) > 100);
                sleep(Duration::from_millis(500));
                let accepted_count = sent_count.load(Relaxed);
                other.send::<u8>(0, SIGNAL_TAG, &[]).unwrap();
                accepted_count
            });
            assert!(accepted_count < MAX_ACCEPTED_COUNT, "{accepted_count} were accepted");
        });
    }
}

#[test]
fn nonblocking_payloads_stay_at_sender_and_later_messages_match() {
    run_on_shm_and_tcp(|[mut receiver, mut flooder, _other]| {
        let start = |seed| flooder.isend(0, FLOOD_TAG, pattern::generate(MESSAGE_BYTES, seed));
        let sends: Vec<_> = (0..MESSAGE_COUNT).map(start).collect();
        let signal = flooder.isend(0, SIGNAL_TAG, Vec::<u8>::new());
        scope(|scope| {
            scope.spawn(|| receiver.recv::<u8>(1, SIGNAL_TAG, &mut []).unwrap());
            flooder.wait(signal).0.unwrap();
        });
        let accepted_count = sends.iter().filter(|send| flooder.test(send)).count() as u64;
        scope(|scope| {
            scope.spawn(|| receive_flood(&mut receiver, MESSAGE_COUNT));
            for send in sends {
                flooder.wait(send).0.unwrap();
            }
        });
        assert!(accepted_count < MAX_ACCEPTED_COUNT, "{accepted_count} were accepted");
    });
}

#[test]
fn flood_with_transitive_dependency_completes() {
    run_on_shm_and_tcp(|[mut receiver, mut flooder, mut relay]| {
        scope(|scope| {
            scope.spawn(|| {
                send_flood(&mut flooder, MESSAGE_COUNT, &AtomicU64::new(0));
                flooder.send::<u8>(2, SIGNAL_TAG, &[]).unwrap();
            });
            scope.spawn(|| {
                relay.probe(1, SIGNAL_TAG).unwrap();
                relay.send::<u8>(0, SIGNAL_TAG, &[]).unwrap();
            });
            receiver.recv::<u8>(2, SIGNAL_TAG, &mut []).unwrap();
            receive_flood(&mut receiver, MESSAGE_COUNT);
        });
    });
}

#[test]
fn flood_before_barrier_completes() {
    run_on_shm_and_tcp(|[mut receiver, mut flooder, mut other]| {
        scope(|scope| {
            scope.spawn(|| {
                send_flood(&mut flooder, MESSAGE_COUNT, &AtomicU64::new(0));
                flooder.barrier().unwrap();
            });
            scope.spawn(|| other.barrier().unwrap());
            receiver.barrier().unwrap();
            receive_flood(&mut receiver, MESSAGE_COUNT);
        });
    });
}

#[test]
fn flood_with_external_dependency_completes() {
    const OVER_LIMIT_COUNT: u64 = 140;
    run_on_shm_and_tcp(|[mut receiver, mut flooder, mut relay]| {
        scope(|scope| {
            scope.spawn(|| {
                send_flood(&mut flooder, OVER_LIMIT_COUNT, &AtomicU64::new(0));
                relay.send::<u8>(0, SIGNAL_TAG, &[]).unwrap();
            });
            receiver.recv::<u8>(2, SIGNAL_TAG, &mut []).unwrap();
            receive_flood(&mut receiver, OVER_LIMIT_COUNT);
        });
    });
}

/// Cancels `requests` from the middle outwards, so that none is at an end of its queue.
fn cancel_all_requests(job: &mut Job, requests: &[Request<Vec<u8>>]) {
    let (first_half, second_half) = requests.split_at(requests.len() / 2);
    for (early_request, late_request) in first_half.iter().rev().zip(second_half) {
        job.cancel(early_request);
        job.cancel(late_request);
    }
}

fn count_cancelled(job: &mut Job, requests: Vec<Request<Vec<u8>>>) -> usize {
    let results = requests.into_iter().map(|request| job.wait(request).0);
    results.filter(|result| matches!(result, Err(Error::Cancelled))).count()
}

/// If cancellation were linear in the pending operations, this count would take hours.
#[test]
fn cancelling_scales_to_many_operations() {
    const OPERATION_COUNT: usize = 400_000;
    run_on_shm_and_tcp(|[mut receiver, mut sender, _other]| {
        let receives: Vec<_> = (0..OPERATION_COUNT).map(|_| receiver.irecv(1, 7, vec![])).collect();
        cancel_all_requests(&mut receiver, &receives);
        assert_eq!(count_cancelled(&mut receiver, receives), OPERATION_COUNT);

        // These sends wait for queue space, as the receiver makes no call.
        let sends: Vec<_> = (0..OPERATION_COUNT).map(|_| sender.isend(0, 8, vec![])).collect();
        cancel_all_requests(&mut sender, &sends);
        assert!(count_cancelled(&mut sender, sends) > OPERATION_COUNT - 2000);

        // These sends wait for a match, among the receiver's unexpected messages.
        let tag = SendTag::new(9).synchronous();
        let sends: Vec<_> = (0..OPERATION_COUNT).map(|_| sender.isend(0, tag, vec![])).collect();
        scope(|scope| {
            scope.spawn(|| receiver.recv::<u8>(1, SIGNAL_TAG, &mut []).unwrap());
            sender.flush().unwrap();
            cancel_all_requests(&mut sender, &sends);
            assert_eq!(count_cancelled(&mut sender, sends), OPERATION_COUNT);
            sender.send::<u8>(0, SIGNAL_TAG, &[]).unwrap();
        });
    });
}

#[test]
fn sender_reusing_a_paused_slot_is_resumed() {
    let cluster = Cluster::start(1, &["unexpected_limit=64KiB"]);
    let [mut receiver, mut flooder] = [(); 2].map(|()| cluster.open_endpoint(0, "job"));
    let (address, signal) =
        (receiver.address(), receiver.irecv(Source::Any, SIGNAL_TAG, vec![0u8]));
    let peer = flooder.connect(&address).unwrap();
    (0..9).for_each(|_| flooder.send(peer, FLOOD_TAG, &[0u8; MESSAGE_BYTES]).unwrap());
    while receiver.progress() {}
    let slot = flooder.address().id().number.open_slot();
    flooder.close().unwrap();
    let mut successor = cluster.open_endpoint(0, "job");
    wait_until("the slot is reused", || {
        successor = cluster.open_endpoint(0, "job");
        successor.address().id().number.open_slot() == slot
    });
    let peer = successor.connect(&address).unwrap();
    let send = successor.isend(peer, FLOOD_TAG, vec![1u8]);
    successor.progress();
    wait_until("the small send has completed", || {
        receiver.progress();
        successor.test(&send)
    });
    successor.send(peer, SIGNAL_TAG, &[2u8]).unwrap();
    assert_eq!(receiver.wait(signal).1, [2]);
}
