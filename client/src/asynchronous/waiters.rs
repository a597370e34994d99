//! The tasks that wait on an endpoint, indexed by wait condition so that an event checks only the
//! affected tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use slab::Slab;

use super::state::WaitCondition;
use crate::protocol::{Envelope, Pattern, PostedReceives};

struct Waiter {
    condition: WaitCondition,
    /// `None` after the task has been woken.
    waker: Option<Waker>,
    /// Its sequence number in `by_pattern`, while it is there.
    sequence: Option<u64>,
}

#[derive(Default)]
pub(super) struct Waiters {
    table: Slab<Waiter>,
    /// Those that have a waker.
    parked_keys: BTreeSet<usize>,
    /// Those that wait for a message, and have not been woken for one.
    by_pattern: PostedReceives<usize>,
    /// The message for which each task was woken. No other task has been woken for it.
    assigned_messages: BTreeMap<usize, Envelope>,
    /// Those that wait for neither a message nor an operation.
    unindexed_keys: BTreeSet<usize>,
}

impl Waiters {
    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn has_parked_tasks(&self) -> bool {
        !self.parked_keys.is_empty()
    }

    pub(super) fn insert(&mut self, condition: WaitCondition) -> usize {
        let key = self.table.insert(Waiter { condition, waker: None, sequence: None });
        if !matches!(condition, WaitCondition::Completion(_) | WaitCondition::Message(..)) {
            self.unindexed_keys.insert(key);
        }
        key
    }

    /// Removes waiter `key`. Returns its assigned message, which the caller must reassign.
    pub(super) fn remove(&mut self, key: usize) -> Option<Envelope> {
        self.take_waker(key);
        let Waiter { condition, sequence, .. } = self.table.remove(key);
        if let (WaitCondition::Message(from, tag), Some(sequence)) = (condition, sequence) {
            self.by_pattern.remove_receive(Pattern::new(from, tag), sequence);
        }
        self.unindexed_keys.remove(&key);
        self.assigned_messages.remove(&key)
    }

    /// Stores the waker of a task whose condition is not satisfied.
    pub(super) fn park(&mut self, key: usize, waker: &Waker) {
        let waiter = &mut self.table[key];
        waiter.waker = Some(waker.clone());
        self.assigned_messages.remove(&key);
        self.parked_keys.insert(key);
        if let (WaitCondition::Message(from, tag), None) = (waiter.condition, waiter.sequence) {
            waiter.sequence = Some(self.by_pattern.get_next_sequence());
            self.by_pattern.push(Pattern::new(from, tag), key);
        }
    }

    pub(super) fn take_waker(&mut self, key: usize) -> Option<Waker> {
        let waker = self.table.get_mut(key)?.waker.take()?;
        self.parked_keys.remove(&key);
        Some(waker)
    }

    pub(super) fn take_any_waker(&mut self) -> Option<Waker> {
        self.take_waker(*self.parked_keys.first()?)
    }

    /// Chooses a task for a message. Returns its waker, unless there is none or it has been woken
    /// already.
    pub(super) fn assign_message(&mut self, envelope: Envelope) -> Option<Waker> {
        let key = self.by_pattern.take_match(envelope)?;
        self.table[key].sequence = None;
        self.assigned_messages.insert(key, envelope);
        self.take_waker(key)
    }

    /// Returns the messages whose tasks have been woken, and have not been polled since.
    pub(super) fn take_assigned_messages(&mut self) -> impl Iterator<Item = Envelope> + use<> {
        std::mem::take(&mut self.assigned_messages).into_values()
    }

    /// Returns the parked tasks and their conditions: all, or only those in `unindexed_keys`.
    pub(super) fn list_parked_tasks(&self, includes_indexed: bool) -> Vec<(usize, WaitCondition)> {
        let keys = if includes_indexed { &self.parked_keys } else { &self.unindexed_keys };
        let parked_keys = keys.iter().filter(|&&key| self.table[key].waker.is_some());
        parked_keys.map(|&key| (key, self.table[key].condition)).collect()
    }
}
