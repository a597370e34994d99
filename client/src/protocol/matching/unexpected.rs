//! Messages that wait for a receive.

use std::collections::VecDeque;

use super::index::HashIndex;
use crate::protocol::pattern::{Envelope, Pattern};

/// Wildcard masks that keep an index. A further one evicts the oldest, which costs only time.
const MAX_INDEXES: usize = 16;
/// The capacity that an empty queue retains.
const RETAINED_CAPACITY: usize = 1024;

/// Where a message is, until the queue next changes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MatchPosition(usize);

pub(crate) struct UnexpectedQueue<T> {
    /// In order of arrival, with a hole for each message taken out of order. The first is no hole.
    /// Each has the order that it was pushed with.
    messages: VecDeque<(u64, Option<(Envelope, T)>)>,
    /// The number of the first.
    first_number: u64,
    message_count: usize,
    /// For each mask: the numbers of the messages before the given one. Some may be taken.
    indexes: Vec<(HashIndex<()>, u64)>,
    /// Messages taken since holes and stale numbers were last compacted.
    removed_count: usize,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            first_number: 0,
            message_count: 0,
            indexes: Vec::new(),
            removed_count: 0,
        }
    }
}

impl<T> UnexpectedQueue<T> {
    /// `order` is above that of every message in the queue.
    #[inline]
    pub(crate) fn push(&mut self, order: u64, envelope: Envelope, message: T) {
        self.messages.push_back((order, Some((envelope, message))));
        self.message_count += 1;
    }

    /// Finds the earliest message that matches.
    #[inline]
    pub(crate) fn find(&mut self, pattern: Pattern) -> Option<MatchPosition> {
        let (first, _) = self.messages.front()?.1.as_ref()?;
        if pattern.matches(*first) { Some(MatchPosition(0)) } else { self.search_index(pattern) }
    }

    /// Finds the message that was pushed with `order`, unless it has been taken.
    pub(crate) fn find_by_order(&self, order: u64) -> Option<MatchPosition> {
        let index = self.messages.binary_search_by_key(&order, |(order, _)| *order).ok()?;
        self.messages[index].1.is_some().then_some(MatchPosition(index))
    }

    /// The envelopes of the messages that were pushed with a higher order than `order`.
    pub(crate) fn list_after(&self, order: u64) -> impl Iterator<Item = Envelope> {
        let newer_count = self
            .messages
            .iter()
            .rev()
            .take_while(|(message_order, _)| *message_order > order)
            .count();
        let newer_messages = self.messages.range(self.messages.len() - newer_count..);
        newer_messages.filter_map(|(_, entry)| Some(entry.as_ref()?.0))
    }

    pub(crate) fn get(&self, match_position: MatchPosition) -> &T {
        &self.messages[match_position.0].1.as_ref().expect("the position of a queued message").1
    }

    pub(crate) fn get_mut(&mut self, match_position: MatchPosition) -> &mut T {
        &mut self.messages[match_position.0].1.as_mut().expect("the position of a queued message").1
    }

    #[inline]
    pub(crate) fn take(&mut self, match_position: MatchPosition) -> T {
        let (_, message) =
            self.messages[match_position.0].1.take().expect("the position of a queued message");
        self.message_count -= 1;
        while self.messages.front().is_some_and(|(_, entry)| entry.is_none()) {
            self.messages.pop_front();
            self.first_number += 1;
        }
        if match_position.0 > 0 || !self.indexes.is_empty() {
            self.removed_count += 1;
            if self.removed_count > self.message_count + RETAINED_CAPACITY {
                self.compact_queue();
            }
        }
        if self.message_count == 0 && self.messages.capacity() > RETAINED_CAPACITY {
            self.messages.shrink_to(RETAINED_CAPACITY);
        }
        message
    }

    /// Takes every message that satisfies `predicate`.
    pub(crate) fn extract_matching_messages(&mut self, predicate: impl Fn(&T) -> bool) -> Vec<T> {
        let entries = self.messages.iter_mut();
        let removed_messages =
            entries.filter_map(|(_, offset)| offset.take_if(|(_, message)| predicate(message)));
        let removed_messages: Vec<_> = removed_messages.map(|(_, message)| message).collect();
        self.message_count -= removed_messages.len();
        self.compact_queue();
        removed_messages
    }

    #[cold]
    fn compact_queue(&mut self) {
        self.messages.retain(|(_, entry)| entry.is_some());
        self.indexes.clear();
        self.removed_count = 0;
    }

    #[inline(never)]
    fn search_index(&mut self, pattern: Pattern) -> Option<MatchPosition> {
        let position = self.indexes.iter().position(|(index, _)| index.mask == pattern.mask);
        let position = position.unwrap_or_else(|| {
            if self.indexes.len() == MAX_INDEXES {
                self.indexes.remove(0);
            }
            self.indexes.push((HashIndex::new(pattern.mask), 0));
            self.indexes.len() - 1
        });
        let (index, next_unindexed) = &mut self.indexes[position];
        while let Some(number) = index.get_first_sequence(pattern.key) {
            let offset = number.checked_sub(self.first_number).map(|offset| offset as usize);
            if let Some(offset) = offset.filter(|&offset| self.messages[offset].1.is_some()) {
                return Some(MatchPosition(offset));
            }
            index.remove(pattern.key, number);
        }
        *next_unindexed = self.first_number.max(*next_unindexed);
        loop {
            let offset = (*next_unindexed - self.first_number) as usize;
            if let Some((envelope, _)) = &self.messages.get(offset)?.1 {
                if pattern.matches(*envelope) {
                    return Some(MatchPosition(offset));
                }
                index.push(*envelope, *next_unindexed, ());
            }
            *next_unindexed += 1;
        }
    }
}
