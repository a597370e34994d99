//! Loom models of the rings, queues, node barrier and wake-ups. `make test` runs them with `--cfg
//! loom`.
//!
//! Sleeping is modelled by its precondition: a model fails if a thread can decide to sleep while
//! work is pending for it and no other thread wakes it.

use std::num::NonZeroU64;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use super::barrier::BarrierPayload;
use super::*;
use crate::ids::{EndpointNumber, FlowId, SequenceNumber, Slot};
use crate::message::Header;

fn push_record(writer: &mut RingWriter, ring: &Ring, source: u32, tag: u64) -> bool {
    writer.push(ring, EndpointNumber(source), Header { tag, ..Header::default() }, &[])
}

fn pop_record(reader: &mut RingReader, ring: &Ring) -> Option<(u32, u64)> {
    reader.pop(ring, |record| (record.source.0, record.header.tag))
}

fn wait_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

#[test]
fn ring_preserves_records_and_order_across_wraparound() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let (mut writer, mut reader) =
            (RingWriter::new(&ring, RING_CELLS), RingReader::new(&ring, RING_CELLS));
        let shared = ring.clone();
        let sender = thread::spawn(move || {
            (1..=4).for_each(|tag| {
                wait_until(|| push_record(&mut writer, &shared, 7, tag).then_some(()))
            });
        });
        for tag in 1..=4 {
            assert_eq!(wait_until(|| pop_record(&mut reader, &ring)), (7, tag));
            let _ = reader.release_space(&ring);
        }
        sender.join().unwrap();
    });
}

#[test]
fn concurrent_inbox_producers_lose_no_records() {
    loom::model(|| {
        let inbox = Arc::new((Ring::default(), ProducerLock::default()));
        let mut reader = RingReader::new(&inbox.0, RING_CELLS);
        let senders = [1, 2].map(|id| {
            let inbox = inbox.clone();
            thread::spawn(move || {
                let ((ring, producer_lock), owner_id) = (&*inbox, NonZeroU64::new(id).unwrap());
                producer_lock
                    .with_writer(
                        ring,
                        owner_id,
                        |_| false,
                        |writer| push_record(writer, ring, id as u32, id),
                    )
                    .is_ok()
            })
        });
        let mut received_records = Vec::from_iter(pop_record(&mut reader, &inbox.0));
        let written_records = (1..)
            .zip(senders)
            .filter_map(|(id, sender)| sender.join().unwrap().then_some((id, id.into())));
        let written_records: Vec<_> = written_records.collect();
        received_records.extend(std::iter::from_fn(|| pop_record(&mut reader, &inbox.0)));
        received_records.sort_unstable();
        assert!(!written_records.is_empty());
        assert_eq!(received_records, written_records);
    });
}

/// Races a send followed by `wake_sleeper` against a receiver that prepares to sleep. Returns
/// whether the receiver saw the message before sleeping, whether its wake flag is still armed at
/// the end, and whether it sees the message after sleeping.
fn race_with_sleep(wake_sleeper: fn(&WakeFlag)) -> (bool, bool, bool) {
    let shared = Arc::new((Ring::default(), WakeFlag::default()));
    let (ring, wake_flag) = &*shared;
    let (mut writer, reader) =
        (RingWriter::new(ring, RING_CELLS), RingReader::new(ring, RING_CELLS));
    let sender = thread::spawn({
        let shared = shared.clone();
        move || {
            assert!(push_record(&mut writer, &shared.0, 0, 0));
            wake_sleeper(&shared.1);
        }
    });
    wake_flag.arm();
    let is_seen = reader.is_ready(ring);
    sender.join().unwrap();
    (is_seen, wake_flag.is_armed(), reader.is_ready(ring))
}

#[test]
fn sleeping_receiver_sees_message_or_is_woken() {
    loom::model(|| {
        let (is_seen, is_asleep, _) = race_with_sleep(WakeFlag::wake);
        assert!(is_seen || !is_asleep);
    });
}

/// Shows that the previous model can fail, and why a fast ring's reader limits its first sleep.
#[test]
fn unfenced_wakeup_can_be_lost_until_next_poll() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static WAS_MISSED: AtomicBool = AtomicBool::new(false);
    loom::model(|| {
        let (is_seen, is_asleep, is_seen_after_sleep) = race_with_sleep(WakeFlag::wake_unfenced);
        WAS_MISSED.fetch_or(!is_seen && is_asleep, Relaxed);
        assert!(is_seen_after_sleep);
    });
    assert!(WAS_MISSED.load(Relaxed));
}

#[test]
fn blocked_sender_finds_space_or_is_woken() {
    loom::model(|| {
        let shared = Arc::new((Ring::default(), SlotSet::default()));
        let (ring, blocked_senders) = &*shared;
        let (mut writer, mut reader) =
            (RingWriter::new(ring, RING_CELLS), RingReader::new(ring, RING_CELLS));
        while push_record(&mut writer, ring, 0, 0) {}
        let receiver = thread::spawn({
            let shared = shared.clone();
            move || {
                let (ring, blocked_senders) = &*shared;
                let mut woken_slot = None;
                assert!(pop_record(&mut reader, ring).is_some());
                if reader.release_space(ring) {
                    blocked_senders.take(|slot| woken_slot = Some(slot));
                }
                woken_slot
            }
        });
        blocked_senders.insert(Slot(5));
        ring.request_space();
        let has_space = push_record(&mut writer, ring, 0, 1);
        let woken_slot = receiver.join().unwrap();
        assert!(has_space || woken_slot == Some(Slot(5)));
    });
}

fn make_ack_event(number: u32) -> Event {
    Event::Acked { flow: FlowId(number), next: SequenceNumber(number) }
}

#[test]
fn queue_preserves_entries_and_order_across_wraparound() {
    loom::model(|| {
        let queue = Arc::new(Queue::<Event>::default());
        let shared = queue.clone();
        let engine = thread::spawn(move || {
            let mut writer = QueueWriter::default();
            (1..=3).for_each(|number| {
                wait_until(|| writer.push(&shared, &make_ack_event(number)).then_some(()))
            });
        });
        let mut reader = QueueReader::default();
        for number in 1..=3 {
            assert_eq!(wait_until(|| reader.pop(&queue).unwrap()), make_ack_event(number));
            let _ = reader.release_space(&queue);
        }
        engine.join().unwrap();
    });
}

#[test]
fn sleeping_engine_sees_ready_bit_or_is_notified() {
    loom::model(|| {
        let shared = Arc::new((ReadyBitmap::default(), Queue::<Event>::default()));
        let client = thread::spawn({
            let shared = shared.clone();
            move || {
                QueueWriter::default().push(&shared.1, &make_ack_event(1))
                    && shared.0.mark(Slot(3), &mut 0)
            }
        });
        let (bitmap, queue) = &*shared;
        let mut is_handled = false;
        let mut handle_slot = |slot| {
            assert_eq!(
                (slot, QueueReader::default().pop(queue)),
                (Slot(3), Ok(Some(make_ack_event(1))))
            );
            is_handled = true;
        };
        bitmap.ready.take(&mut handle_slot);
        let is_asleep = bitmap.prepare_sleep();
        if !is_asleep {
            bitmap.ready.take(&mut handle_slot);
        }
        let is_notified = client.join().unwrap();
        assert!(is_handled || is_notified);
    });
}

/// A node's barrier state. Its methods call the production code in the order that the client does.
struct BarrierModel {
    barrier: NodeBarrier,
    ranks: Vec<RankState>,
    result_accesses: UnsafeCell<()>,
}

#[derive(Default)]
struct RankState {
    header: BarrierSlotHeader,
    payload: BarrierPayload,
    /// Loom does not track payload bytes, so each access to the slot also accesses this cell. Loom
    /// then reports any write that is not ordered with a read, in the same round or the next.
    slot_accesses: UnsafeCell<()>,
    wake_flag: WakeFlag,
}

/// Returns contents that encode `value` in every field. Odd rounds use the inline payload.
fn make_contents(round: u32, value: u64) -> (ContributionHeader, Vec<u8>) {
    let len = if round % 2 == 1 { 8 } else { MAX_CONTRIBUTION_BYTES };
    (ContributionHeader { group: value, error_code: Some(value) }, vec![value as u8; len])
}

fn write_slot(slot: BarrierSlot<'_>, accesses: &UnsafeCell<()>, round: u32, value: u64) {
    let (header, bytes) = make_contents(round, value);
    accesses.with_mut(|_| ());
    slot.write(round, header, &bytes);
}

fn assert_slot_holds(slot: BarrierSlot<'_>, accesses: &UnsafeCell<()>, round: u32, value: u64) {
    let ((header, payload), mut bytes) = (slot.read(), Vec::new());
    payload.append_to(&mut bytes);
    accesses.with(|_| ());
    assert_eq!((header, bytes), make_contents(round, value), "stale slot in round {round}");
}

impl BarrierModel {
    fn new(rank_count: usize) -> Arc<Self> {
        Arc::new(Self {
            barrier: NodeBarrier::default(),
            ranks: (0..rank_count).map(|_| RankState::default()).collect(),
            result_accesses: UnsafeCell::default(),
        })
    }

    fn rank_count(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Writes the contribution of `rank` and arrives. Returns whether it is the last to arrive.
    fn arrive(&self, rank: usize, round: u32) -> bool {
        let RankState { header, payload, slot_accesses, .. } = &self.ranks[rank];
        let value = u64::from(round) * 10 + rank as u64;
        write_slot(BarrierSlot(header, payload), slot_accesses, round, value);
        self.barrier.arrive(round, self.rank_count())
    }

    fn is_complete(&self, round: u32) -> bool {
        self.barrier.is_complete(round, self.rank_count())
    }

    /// Checks every contribution, publishes the result, and wakes the ranks if any requested it.
    fn combine_and_publish(&self, round: u32) {
        for (rank, RankState { header, payload, slot_accesses, .. }) in (0..).zip(&self.ranks) {
            let expected = u64::from(round) * 10 + rank;
            assert_slot_holds(BarrierSlot(header, payload), slot_accesses, round, expected);
        }
        write_slot(self.barrier.result(), &self.result_accesses, round, round.into());
        if self.barrier.take_sleepers() {
            self.ranks.iter().for_each(|rank| rank.wake_flag.wake_unfenced());
        }
    }

    fn has_result(&self, round: u32) -> bool {
        self.barrier.result().round() == round
    }

    fn wait_for_result(&self, round: u32) {
        wait_until(|| self.has_result(round).then_some(()));
        assert_slot_holds(self.barrier.result(), &self.result_accesses, round, round.into());
    }

    /// Runs a round of a single-node group, in which the last rank to arrive is the combiner.
    fn run_round(&self, rank: usize, round: u32) {
        if self.arrive(rank, round) {
            self.combine_and_publish(round);
        } else {
            self.wait_for_result(round);
        }
    }

    /// Runs the leader's round of a multi-node group, in which it is always the combiner.
    fn run_leader_round(&self, round: u32) {
        self.arrive(0, round);
        wait_until(|| self.is_complete(round).then_some(()));
        self.combine_and_publish(round);
    }

    /// Returns whether `rank` would now sleep until the result of `round` is published.
    fn prepare_sleep(&self, rank: usize, round: u32) -> bool {
        self.ranks[rank].wake_flag.arm();
        self.barrier.request_wakeup();
        !self.has_result(round)
    }
}

fn spawn_rank<T: 'static>(
    model: &Arc<BarrierModel>,
    run: impl FnOnce(&BarrierModel) -> T + 'static,
) -> thread::JoinHandle<T> {
    let model = model.clone();
    thread::spawn(move || run(&model))
}

#[test]
fn barrier_has_one_last_arrival_that_sees_all_contributions() {
    loom::model(|| {
        let model = BarrierModel::new(3);
        let run = |model: &BarrierModel, rank| {
            model.arrive(rank, 1).then(|| model.combine_and_publish(1)).is_some()
        };
        let peers = [1, 2].map(|rank| spawn_rank(&model, move |model| run(model, rank)));
        let is_last = run(&model, 0);
        let results = peers.map(|peer| peer.join().unwrap());
        assert_eq!(results.into_iter().chain([is_last]).filter(|&is_last| is_last).count(), 1);
        assert!(model.has_result(1));
    });
}

#[test]
fn barrier_slots_are_reused_without_races_when_last_arrival_combines() {
    loom::model(|| {
        let model = BarrierModel::new(2);
        let peer = spawn_rank(&model, |model| (1..=2).for_each(|round| model.run_round(1, round)));
        (1..=2).for_each(|round| model.run_round(0, round));
        peer.join().unwrap();
    });
}

#[test]
fn barrier_slots_are_reused_without_races_when_leader_combines() {
    loom::model(|| {
        let model = BarrierModel::new(2);
        let peer = spawn_rank(&model, |model| {
            for round in 1..=2 {
                model.arrive(1, round);
                model.wait_for_result(round);
            }
        });
        (1..=2).for_each(|round| model.run_leader_round(round));
        peer.join().unwrap();
    });
}

/// With two rounds, the first round's combiner can consume the second round's wake-up request.
#[test]
fn barrier_sleeper_sees_result_or_is_woken() {
    for round_count in 1..=2 {
        loom::model(move || {
            let model = BarrierModel::new(2);
            let sleeper = spawn_rank(&model, move |model| {
                for round in 1..round_count {
                    model.arrive(1, round);
                    model.wait_for_result(round);
                }
                model.arrive(1, round_count);
                model.prepare_sleep(1, round_count)
            });
            (1..=round_count).for_each(|round| model.run_leader_round(round));
            let is_asleep = sleeper.join().unwrap();
            assert!(!is_asleep || !model.ranks[1].wake_flag.is_armed(), "lost wake-up");
        });
    }
}

#[test]
fn barrier_leader_sees_last_arrival_or_is_woken() {
    loom::model(|| {
        let model = BarrierModel::new(2);
        let peer = spawn_rank(&model, |model| {
            if model.arrive(1, 1) {
                model.ranks[0].wake_flag.wake();
            }
        });
        let wake_flag = &model.ranks[0].wake_flag;
        model.arrive(0, 1);
        wake_flag.arm();
        let is_asleep = !model.is_complete(1);
        peer.join().unwrap();
        assert!(!is_asleep || !wake_flag.is_armed(), "lost wake-up");
    });
}
