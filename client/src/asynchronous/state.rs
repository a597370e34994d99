//! The state shared by an endpoint's tasks and its progress thread, and event dispatch.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use super::limit::Timers;
use super::receive::ReceiveRecovery;
use super::waiters::Waiters;
use crate::driver::{Driver, Epoch};
use crate::protocol::{Envelope, OperationId};
use crate::{Peer, RecvTag, Source};

/// What a task waits for.
#[derive(Debug, Clone, Copy)]
pub(super) enum WaitCondition {
    Completion(OperationId),
    Message(Source, RecvTag),
    Flushed,
    Departure,
    Disconnected(Peer),
    /// The number of completed collectives has reached this value.
    Collectives(u64),
}

pub(super) struct EndpointState {
    pub(super) endpoint: crate::Endpoint,
    pub(super) waiters: Waiters,
    pub(super) timers: Timers,
    /// The sequence number of the last unexpected message that was offered to the waiters.
    last_unexpected_sequence: u64,
    /// The endpoint's epoch when all waiters were last checked.
    epoch: Option<Epoch>,
    /// The one waiter that polls for all, if any does.
    pub(super) poller: Option<usize>,
    /// Incremented when a task polls, which tells the progress thread that it is not needed.
    pub(super) poll_count: u32,
    pub(super) recoveries: Vec<ReceiveRecovery>,
    pub(super) collectives_started: u64,
    /// Woken after the lock is released, because an executor may poll or drop a task immediately.
    pub(super) pending_wakers: Vec<Waker>,
}

pub(super) struct SharedState(Mutex<EndpointState>);

/// The state, locked.
pub(super) struct StateGuard<'a>(Option<MutexGuard<'a, EndpointState>>);

impl SharedState {
    pub(super) fn new(endpoint: crate::Endpoint) -> Self {
        Self(Mutex::new(EndpointState {
            collectives_started: endpoint.collectives.len() as u64,
            endpoint,
            waiters: Waiters::default(),
            timers: Timers::default(),
            last_unexpected_sequence: 0,
            epoch: None,
            poller: None,
            poll_count: 0,
            recoveries: Vec::new(),
            pending_wakers: Vec::new(),
        }))
    }

    #[inline]
    pub(super) fn lock(&self) -> StateGuard<'_> {
        // The panics that a caller can cause come before anything is changed.
        StateGuard(Some(self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// For a forked child, where the thread that holds the lock does not exist.
    #[cold]
    pub(super) fn lock_inherited(&self) -> StateGuard<'_> {
        StateGuard(Some(self.0.try_lock().unwrap_or_else(|_| panic!("{}", crate::Error::Forked))))
    }

    pub(super) fn into_endpoint(self) -> crate::Endpoint {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner).endpoint
    }
}

impl Deref for StateGuard<'_> {
    type Target = EndpointState;

    #[inline]
    fn deref(&self) -> &EndpointState {
        self.0.as_ref().expect("it is locked until it is dropped")
    }
}

impl DerefMut for StateGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut EndpointState {
        self.0.as_mut().expect("it is locked until it is dropped")
    }
}

impl Drop for StateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.pending_wakers.is_empty() {
            let wakers = std::mem::take(&mut self.pending_wakers);
            self.0 = None;
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl EndpointState {
    #[inline]
    pub(super) fn driver(&mut self) -> &mut Driver {
        &mut self.endpoint.driver
    }

    /// Calls `poll` on the driver, without a receive budget if any task is waiting.
    #[inline]
    pub(super) fn run_poll<T>(&mut self, poll: impl FnOnce(&mut Driver) -> T) -> T {
        if self.waiters.is_empty() {
            poll(self.driver())
        } else {
            self.driver().run_as_waiter(poll)
        }
    }

    /// Processes the driver's events, and wakes the tasks whose conditions are satisfied.
    pub(super) fn dispatch_events(&mut self) {
        let crate::Endpoint { driver, collectives, .. } = &mut self.endpoint;
        // The last remaining rank must receive its messages to itself before it gets
        // `Error::Alone`.
        while driver.is_alone() && driver.poll() {}
        // An operator that panics fails its collective, and not whoever happens to be polling.
        while catch_unwind(AssertUnwindSafe(|| collectives.advance(driver))).is_err() {}
        let has_recovered = self.complete_recoveries();
        let driver = &mut *self.endpoint.driver;
        while let Some(key) = driver.pop_notification() {
            self.pending_wakers.extend(self.waiters.take_waker(key));
        }
        for envelope in driver.list_unexpected_after(&mut self.last_unexpected_sequence) {
            self.pending_wakers.extend(self.waiters.assign_message(envelope));
        }
        let epoch = Some(driver.get_epoch());
        let affects_all = std::mem::replace(&mut self.epoch, epoch) != epoch || has_recovered;
        for (key, condition) in self.waiters.list_parked_tasks(affects_all) {
            if self.is_satisfied(condition) {
                self.pending_wakers.extend(self.waiters.take_waker(key));
            }
        }
    }

    /// Assigns a message to the next waiter if the task that was woken for it did not receive it.
    pub(super) fn reassign_message(&mut self, envelope: Envelope) {
        let tag = RecvTag::new(envelope.tag).channel(envelope.channel);
        if self.driver().find_unexpected_message(envelope.source.into(), tag).is_some() {
            self.pending_wakers.extend(self.waiters.assign_message(envelope));
        }
    }

    pub(super) fn is_satisfied(&mut self, condition: WaitCondition) -> bool {
        let driver = &mut self.endpoint.driver;
        driver.is_forked()
            || match condition {
                WaitCondition::Completion(id) => driver.is_complete(id),
                WaitCondition::Message(from, tag) => self.peek_message(from, tag).is_some(),
                WaitCondition::Flushed => driver.poll_flush() || driver.check_usable().is_err(),
                WaitCondition::Departure => {
                    driver.has_departures() || driver.check_usable().is_err()
                }
                WaitCondition::Disconnected(peer) => driver.is_disconnected(peer),
                WaitCondition::Collectives(count) => {
                    self.collectives_started - self.endpoint.collectives.len() as u64 >= count
                }
            }
    }
}
