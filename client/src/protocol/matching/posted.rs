//! Receives that wait for a message.

use std::collections::VecDeque;

use super::index::HashIndex;
use crate::protocol::pattern::{Envelope, Pattern};

pub(crate) struct PostedReceives<T> {
    /// Receives that a message has skipped. All are older than `recent_receives`.
    indexes: Vec<HashIndex<T>>,
    /// The sequence number of the next receive.
    next_sequence: u64,
    recent_receives: VecDeque<(Pattern, T)>,
}

impl<T> Default for PostedReceives<T> {
    fn default() -> Self {
        Self { indexes: Vec::new(), next_sequence: 0, recent_receives: VecDeque::new() }
    }
}

impl<T: Copy> PostedReceives<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.recent_receives.is_empty() && self.indexes.is_empty()
    }

    /// The sequence number that the next receive gets, by which it can be removed.
    #[inline(always)]
    pub(crate) fn get_next_sequence(&self) -> u64 {
        self.next_sequence
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: T) {
        self.next_sequence += 1;
        self.recent_receives.push_back((pattern, receive));
    }

    /// Takes the earliest receive that matches.
    #[inline]
    pub(crate) fn take_match(&mut self, envelope: Envelope) -> Option<T> {
        if !self.indexes.is_empty()
            && let Some(receive) = self.take_indexed_receive(envelope)
        {
            return Some(receive);
        }
        loop {
            let (pattern, receive) = self.recent_receives.pop_front()?;
            if pattern.matches(envelope) {
                return Some(receive);
            }
            self.add_to_index(pattern, receive);
        }
    }

    /// Removes a receive that was pushed with `pattern` and has not been taken.
    pub(crate) fn remove_receive(&mut self, pattern: Pattern, sequence: u64) {
        while let Some((pattern, receive)) = self.recent_receives.pop_front() {
            self.add_to_index(pattern, receive);
        }
        let position = self.indexes.iter().position(|index| index.mask == pattern.mask);
        let removed_receive = position
            .and_then(|position| self.remove_indexed_receive(position, pattern.key, sequence));
        assert!(removed_receive.is_some(), "a posted receive is in the queue");
    }

    #[inline(never)]
    fn take_indexed_receive(&mut self, envelope: Envelope) -> Option<T> {
        let indexes = self.indexes.iter().enumerate();
        let (sequence, position) = indexes
            .filter_map(|(position, index)| Some((index.get_first_sequence(envelope)?, position)))
            .min()?;
        self.remove_indexed_receive(position, envelope, sequence)
    }

    fn remove_indexed_receive(
        &mut self,
        position: usize,
        key: Envelope,
        sequence: u64,
    ) -> Option<T> {
        let receive = self.indexes[position].remove(key, sequence)?;
        if self.indexes[position].is_empty() {
            self.indexes.swap_remove(position);
        }
        Some(receive)
    }

    /// Indexes the receive that has just been taken from the front of `recent_receives`.
    #[inline(never)]
    fn add_to_index(&mut self, pattern: Pattern, receive: T) {
        let position = self.indexes.iter().position(|index| index.mask == pattern.mask);
        let position = position.unwrap_or_else(|| {
            self.indexes.push(HashIndex::new(pattern.mask));
            self.indexes.len() - 1
        });
        let sequence = self.next_sequence - self.recent_receives.len() as u64 - 1;
        self.indexes[position].push(pattern.key, sequence, receive);
    }
}
