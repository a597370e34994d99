//! An event queue (EQ). It holds only the application's own events, as every control call is
//! complete when it returns.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::abi::{FI_EAGAIN, FI_EINVAL, FI_ETOOSMALL};
use crate::error::{ErrorCode, Result, require};
use crate::wait_signal::WaitSignal;

#[derive(Clone)]
pub struct Event {
    pub kind: u32,
    pub bytes: Vec<u8>,
}

struct QueueState {
    events: VecDeque<Event>,
    wait_signal: Option<WaitSignal>,
}

pub struct EventQueue {
    state: Mutex<QueueState>,
    has_events: Condvar,
}

impl EventQueue {
    pub fn new(wait_signal: Option<WaitSignal>) -> Self {
        let state = Mutex::new(QueueState { events: VecDeque::new(), wait_signal });
        Self { state, has_events: Condvar::new() }
    }

    fn lock_state(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write_event(&self, event: Event) {
        let mut state = self.lock_state();
        state.events.push_back(event);
        state.wait_signal.iter_mut().for_each(WaitSignal::set);
        self.has_events.notify_all();
    }

    /// Waits up to `timeout` for an event of at most `capacity` bytes. It stays queued if `is_peek`.
    pub fn read_event(&self, capacity: usize, is_peek: bool, timeout: Duration) -> Result<Event> {
        let (mut state, _) = self
            .has_events
            .wait_timeout_while(self.lock_state(), timeout, |state| state.events.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let event = state.events.front().ok_or(ErrorCode(FI_EAGAIN))?.clone();
        require(event.bytes.len() <= capacity, FI_ETOOSMALL)?;
        if !is_peek {
            state.events.pop_front();
        }
        Ok(event)
    }

    /// For `fi_trywait`. Fails with `FI_EAGAIN` unless the queue is empty.
    pub fn prepare_wait(&self) -> Result<()> {
        let mut state = self.lock_state();
        require(state.events.is_empty(), FI_EAGAIN)?;
        state.wait_signal.as_mut().ok_or(ErrorCode(FI_EINVAL))?.clear();
        Ok(())
    }
}
