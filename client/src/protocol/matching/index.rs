//! First-in first-out queues by key, for one wildcard mask.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::protocol::pattern::{Envelope, WildcardMask};

/// Never empty. Most keys have one item, which then costs no allocation.
struct KeyQueue<T> {
    first: (u64, T),
    later_entries: BTreeMap<u64, T>,
}

/// Its items have sequence numbers, in ascending order.
pub(super) struct HashIndex<T> {
    pub(super) mask: WildcardMask,
    queues: FxHashMap<Envelope, KeyQueue<T>>,
}

impl<T: Copy> HashIndex<T> {
    pub(super) fn new(mask: WildcardMask) -> Self {
        Self { mask, queues: FxHashMap::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub(super) fn push(&mut self, envelope: Envelope, sequence: u64, item: T) {
        self.queues
            .entry(self.mask.apply(envelope))
            .and_modify(|queue| queue.later_entries.extend([(sequence, item)]))
            .or_insert(KeyQueue { first: (sequence, item), later_entries: BTreeMap::new() });
    }

    /// The lowest sequence number under the envelope's key.
    pub(super) fn get_first_sequence(&self, envelope: Envelope) -> Option<u64> {
        self.queues.get(&self.mask.apply(envelope)).map(|queue| queue.first.0)
    }

    pub(super) fn remove(&mut self, envelope: Envelope, sequence: u64) -> Option<T> {
        let Entry::Occupied(mut entry) = self.queues.entry(self.mask.apply(envelope)) else {
            return None;
        };
        let queue = entry.get_mut();
        if queue.first.0 != sequence {
            return queue.later_entries.remove(&sequence);
        }
        Some(match queue.later_entries.pop_first() {
            Some(next) => std::mem::replace(&mut queue.first, next).1,
            None => entry.remove().first.1,
        })
    }
}
