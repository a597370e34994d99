//! Freed allocations that keep their converted pages, for a program that allocates in every round.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The most that glibc itself keeps of a freed allocation.
const MAX_SPARE_BYTES: usize = 32 << 20;

/// The length of the longest spare allocation, so that `malloc` seldom needs the arena's lock.
static LONGEST_SPARE_BYTES: AtomicUsize = AtomicUsize::new(0);

pub fn may_have_spare(size: usize) -> bool {
    size <= LONGEST_SPARE_BYTES.load(Relaxed)
}

/// The allocations' addresses, oldest first.
pub struct SpareList(VecDeque<Range<usize>>);

impl SpareList {
    pub const fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Adds `allocation`, and returns those that no longer fit, which may be itself.
    pub fn insert_allocation(&mut self, allocation: Range<usize>) -> Vec<Range<usize>> {
        if allocation.len() > MAX_SPARE_BYTES {
            return vec![allocation];
        }
        self.0.push_back(allocation);
        let mut evicted = Vec::new();
        while self.0.iter().map(Range::len).sum::<usize>() > MAX_SPARE_BYTES {
            evicted.extend(self.0.pop_front());
        }
        self.publish_longest();
        evicted
    }

    /// Removes the most recently freed allocation that holds `size` bytes, and at most twice that.
    pub fn take_allocation(&mut self, size: usize, alignment: usize) -> Option<Range<usize>> {
        let index = self.0.iter().rposition(|spare| {
            spare.len() >= size && spare.len() / 2 <= size && spare.start % alignment == 0
        })?;
        let allocation = self.0.remove(index);
        self.publish_longest();
        allocation
    }

    pub fn take_all(&mut self) -> Vec<Range<usize>> {
        let allocations = self.0.drain(..).collect();
        self.publish_longest();
        allocations
    }

    fn publish_longest(&self) {
        LONGEST_SPARE_BYTES.store(self.0.iter().map(Range::len).max().unwrap_or(0), Relaxed);
    }
}
