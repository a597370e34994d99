//! An endpoint that tasks share with a progress thread, which serves it while no task polls it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::state::{EndpointState, SharedState, StateGuard};
use crate::driver::{ProgressStep, ProgressThread};
use crate::sys::{LibraryThread, ProcessMark};
use crate::{Error, Result};

/// Dropping it stops the thread, and then closes the endpoint.
pub(super) struct SharedEndpoint {
    /// `None` after `stop`.
    running: Option<(Arc<SharedState>, ProgressThread)>,
    process: ProcessMark,
}

impl SharedEndpoint {
    pub(super) fn new(endpoint: crate::Endpoint) -> Result<Self> {
        endpoint.driver.check_usable()?;
        let process = ProcessMark::new().map_err(Error::system("prepare for fork"))?;
        let sleeper = endpoint.driver.create_sleeper();
        let state = Arc::new(SharedState::new(endpoint));
        let (thread_state, mut last_poll_count) = (state.clone(), 0);
        let thread = ProgressThread::spawn(sleeper, move || {
            run_progress_step(&thread_state, &mut last_poll_count)
        });
        Ok(Self {
            running: Some((state, thread.map_err(Error::system("start a thread"))?)),
            process,
        })
    }

    fn get_running_parts(&self) -> &(Arc<SharedState>, ProgressThread) {
        self.running.as_ref().expect("the progress thread runs until the endpoint closes")
    }

    #[inline]
    pub(super) fn lock(&self) -> StateGuard<'_> {
        let shared_state = &self.get_running_parts().0;
        if self.is_inherited() { shared_state.lock_inherited() } else { shared_state.lock() }
    }

    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// Makes the progress thread poll the endpoint immediately.
    pub(super) fn wake_progress_thread(&self) {
        self.get_running_parts().1.wake();
    }

    /// Ends the progress thread's sleep on the wake flag, but not its shorter standby.
    pub(super) fn interrupt_progress_sleep(&self) {
        self.get_running_parts().1.interrupt_sleep();
    }

    /// Stops the progress thread and returns the endpoint. Returns `None` on the progress thread
    /// itself, which then drops the endpoint, and in a forked child, where that thread's reference
    /// is never released.
    pub(super) fn stop(&mut self) -> Option<crate::Endpoint> {
        let (state, thread) = self.running.take()?;
        thread.stop();
        Arc::into_inner(state).map(SharedState::into_endpoint)
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run_progress_step(shared_state: &SharedState, last_poll_count: &mut u32) -> ProgressStep {
    let mut state = shared_state.lock();
    // A future that is kept but not polled must not delay a message for other tasks.
    state.waiters.take_assigned_messages().for_each(|envelope| state.reassign_message(envelope));
    let EndpointState { timers, pending_wakers, .. } = &mut *state;
    let next_expiry = timers.expire(pending_wakers).unwrap_or(Duration::MAX);
    let has_polled = std::mem::replace(last_poll_count, state.poll_count) != state.poll_count;
    let is_needed = state.poller.is_none() && state.waiters.has_parked_tasks();
    if has_polled && !is_needed {
        return ProgressStep::Standby;
    }
    // Dispatch first, so that `prepare_sleep` sees any operations that dispatching starts.
    state.dispatch_events();
    let timeout = state.run_poll(|driver| driver.prepare_sleep());
    if timeout.is_none() {
        state.dispatch_events();
    }
    ProgressStep::Polled(timeout.map(|timeout| timeout.min(next_expiry)))
}

/// Runs a call that blocks on a thread of its own.
pub(super) async fn run_blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    LibraryThread::spawn(move || drop(sender.send(call())))
        .map_err(Error::system("start a thread"))?;
    receiver.await.expect("a blocking call does not panic")
}
