//! How an endpoint notifies an engine of work in its port.
//!
//! An engine polls a busy port directly and says so in the port's [`PollFlag`]; the endpoint then
//! does nothing. Otherwise the endpoint marks its slot on the job's [`ReadyBitmap`], and writes to
//! the job's doorbell if the engine sleeps.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::sync::{AtomicU32, AtomicU64, fence, sized};
use crate::ids::Slot;
use crate::limits::MAX_SLOTS;

const WORDS: usize = sized(MAX_SLOTS as usize / 64, 1);

/// A set of slots. Either anyone adds to it and one reader takes them all, or one writer keeps it.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
pub struct SlotSet {
    /// One bit for each word that may have a bit set.
    summary: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl SlotSet {
    /// Adds a slot. The reader who takes it sees what was written before.
    pub fn insert(&self, slot: Slot) {
        let index = slot.0 as usize / 64 % WORDS;
        // Both pair with the swaps in `take`.
        self.words[index].fetch_or(1 << (slot.0 % 64), Release);
        self.summary.fetch_or(1 << index, Release);
    }

    /// Removes a slot.
    pub fn remove(&self, slot: Slot) {
        self.words[slot.0 as usize / 64 % WORDS].fetch_and(!(1 << (slot.0 % 64)), Release);
    }

    /// Whether it holds a slot.
    #[inline]
    pub fn contains(&self, slot: Slot) -> bool {
        self.words[slot.0 as usize / 64 % WORDS].load(Relaxed) >> (slot.0 % 64) & 1 == 1
    }

    /// Whether there is nothing to take.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.summary.load(Relaxed) == 0
    }

    /// Empties it into `visit`. The slots are below [`MAX_SLOTS`], and may be vacant.
    #[inline]
    pub fn take(&self, mut visit: impl FnMut(Slot)) {
        if self.is_empty() {
            return;
        }
        for index in iterate_set_bits(self.summary.swap(0, Acquire)) {
            for bit in iterate_set_bits(self.words[index as usize % WORDS].swap(0, Acquire)) {
                visit(Slot(index * 64 + bit));
            }
        }
    }
}

fn iterate_set_bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

/// What one job shares with one engine.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct ReadyBitmap {
    /// The ports to poll: they have commands, or space that the engine requested.
    pub ready: SlotSet,
    /// Counts the starts and ends of the engine's sleeps, so it is odd during one.
    sleep_number: AtomicU32,
}

impl ReadyBitmap {
    /// For an endpoint: marks its port. Returns whether it must write to the doorbell, which it
    /// does once for each sleep; `last_sleep` is its record of that, and starts as zero.
    ///
    /// No endpoint writes the doorbell for another, as one that has not noticed a restart has a
    /// stale doorbell.
    #[must_use]
    pub fn mark(&self, slot: Slot, last_sleep: &mut u32) -> bool {
        self.ready.insert(slot);
        // Pairs with the fence in `prepare_sleep`.
        fence(SeqCst);
        let sleep_number = self.sleep_number.load(Relaxed);
        sleep_number % 2 == 1 && std::mem::replace(last_sleep, sleep_number) != sleep_number
    }

    /// Whether the engine has announced a sleep. It is only a hint.
    #[inline]
    pub fn is_engine_asleep(&self) -> bool {
        self.sleep_number.load(Relaxed) % 2 == 1
    }

    /// Whether the engine is in a later sleep than `last_sleep`. It is only a hint.
    pub fn has_slept_again(&self, last_sleep: u32) -> bool {
        let sleep_number = self.sleep_number.load(Relaxed);
        sleep_number % 2 == 1 && sleep_number != last_sleep
    }

    /// For the engine: announces a sleep. Returns whether it may, as far as this job goes.
    #[must_use]
    pub fn prepare_sleep(&self) -> bool {
        self.sleep_number.store(self.sleep_number.load(Relaxed).wrapping_add(1) | 1, Relaxed);
        fence(SeqCst);
        self.ready.is_empty()
    }

    /// For the engine: withdraws the announcement.
    pub fn finish_sleep(&self) {
        self.sleep_number.store(self.sleep_number.load(Relaxed).wrapping_add(1) & !1, Relaxed);
    }
}

/// Whether the engine polls a port.
///
/// The endpoint reads it without a fence, which would cost more than the rest of a send. So for
/// some nanoseconds after the engine has stopped polling, a command can still arrive unannounced,
/// and the engine polls the port once more a millisecond later.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[derive(Default)]
#[repr(C, align(128))]
pub struct PollFlag(AtomicU32);

impl PollFlag {
    /// For the engine.
    pub fn set(&self, is_polled: bool) {
        self.0.store(is_polled.into(), SeqCst);
    }

    /// For the endpoint, after it has written a command.
    #[inline]
    pub fn is_set(&self) -> bool {
        compiler_fence(SeqCst);
        self.0.load(Relaxed) != 0
    }
}
