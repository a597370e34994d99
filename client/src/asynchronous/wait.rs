//! The wait loop: one task polls for all until its backoff expires, and the progress thread then
//! takes over.

use std::future::poll_fn;
use std::task::{Context, Poll};

use trunkline_proto::backoff::BackoffStep;

use super::limit::{OperationEnd, WaitLimit};
use super::shared_endpoint::SharedEndpoint;
use super::state::{EndpointState, WaitCondition};
use crate::driver::Driver;
use crate::{Readable, Request, Result, Status};

/// The number of productive polls after which a task yields to the executor.
const MAX_POLLS_BEFORE_YIELD: u32 = 16;

/// A task's entry in the waiter table. `key` is `None` until the task first has to wait.
struct WaitRegistration<'a> {
    shared_endpoint: &'a SharedEndpoint,
    condition: WaitCondition,
    key: Option<usize>,
}

impl SharedEndpoint {
    /// Waits until `condition` is satisfied, and calls `on_ready` without releasing the lock.
    pub(super) async fn wait_for<T>(
        &self,
        condition: WaitCondition,
        on_ready: impl FnOnce(&mut EndpointState) -> T,
    ) -> T {
        // Declared in this order so that the waiter is removed before a request in `on_ready`
        // drops.
        let mut on_ready = Some(on_ready);
        let mut registration = WaitRegistration { shared_endpoint: self, condition, key: None };
        poll_fn(|context| {
            registration.poll(context, |state| on_ready.take().expect("a wait ends once")(state))
        })
        .await
    }

    /// Starts an operation, and waits for it.
    #[inline]
    pub(super) async fn run_operation<B: Readable>(
        &self,
        limit: &WaitLimit,
        start: impl FnOnce(&mut Driver) -> Request<B>,
    ) -> (Result<Status>, B) {
        let (request, id) = {
            let mut state = self.lock();
            let request = start(state.driver());
            if state.driver().is_alone() {
                state.dispatch_events();
            }
            match request.get_pending_id(state.driver()) {
                Some(id) => (request, id),
                None => return request.finish(state.driver()),
            }
        };
        if limit.is_unlimited() {
            let condition = WaitCondition::Completion(id);
            return self.wait_for(condition, |state| request.finish(state.driver())).await;
        }
        match Box::pin(self.wait_or_cancel(limit, id)).await {
            OperationEnd::Detached(cause) => (Err(cause), request.into_detached_buffer()),
            OperationEnd::Complete(cause) => {
                let (result, buffer) = request.finish(self.lock().driver());
                (result.map_err(|error| error.replace_cancellation(&cause)), buffer)
            }
        }
    }
}

impl WaitRegistration<'_> {
    fn poll<T>(
        &mut self,
        context: &Context<'_>,
        on_ready: impl FnOnce(&mut EndpointState) -> T,
    ) -> Poll<T> {
        let (mut state, mut busy_poll_count) = (self.shared_endpoint.lock(), 0);
        if let Some(key) = self.key {
            state.waiters.take_waker(key);
        }
        loop {
            if state.is_satisfied(self.condition) {
                let output = on_ready(&mut state);
                self.deregister(&mut state);
                return Poll::Ready(output);
            }
            // The latest wait is the likeliest to end soon, so its task takes over the polling.
            let key = *self.key.get_or_insert_with(|| {
                let key = state.waiters.insert(self.condition);
                if let WaitCondition::Completion(id) = self.condition {
                    state.driver().request_notification(id, key);
                }
                state.poller = Some(key);
                state.driver().backoff_mut().reset();
                key
            });
            if *state.poller.get_or_insert(key) != key {
                state.waiters.park(key, context.waker());
                return Poll::Pending;
            }
            state.poll_count = state.poll_count.wrapping_add(1);
            if state.run_poll(Driver::poll) {
                state.driver().backoff_mut().reset();
                state.dispatch_events();
                busy_poll_count += 1;
                let should_yield =
                    busy_poll_count > MAX_POLLS_BEFORE_YIELD || !state.pending_wakers.is_empty();
                if !should_yield || state.is_satisfied(self.condition) {
                    continue;
                }
            } else {
                // Other threads may use the endpoint during the pause.
                let mut backoff = state.driver().backoff_mut().clone();
                drop(state);
                let backoff_step = backoff.wait_step();
                state = self.shared_endpoint.lock();
                *state.driver().backoff_mut() = backoff;
                if backoff_step == BackoffStep::Spun || state.is_satisfied(self.condition) {
                    continue;
                }
                if backoff_step == BackoffStep::Sleep {
                    state.waiters.park(key, context.waker());
                    state.poller.take_if(|poller| *poller == key);
                    drop(state);
                    self.shared_endpoint.wake_progress_thread();
                    return Poll::Pending;
                }
            }
            // Also register the waker, in case the executor is slow to poll this task again.
            state.waiters.park(key, context.waker());
            drop(state);
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
    }

    /// If this task was polling for the others, one of them takes over.
    fn deregister(&mut self, state: &mut EndpointState) {
        let Some(key) = self.key.take() else { return };
        if let Some(envelope) = state.waiters.remove(key) {
            state.reassign_message(envelope);
        }
        if state.poller.take_if(|poller| *poller == key).is_some() {
            let next = state.waiters.take_any_waker();
            state.pending_wakers.extend(next);
        }
    }
}

impl Drop for WaitRegistration<'_> {
    fn drop(&mut self) {
        if self.key.is_some() && !self.shared_endpoint.is_inherited() {
            self.deregister(&mut self.shared_endpoint.lock());
            // The abandoned operation may continue, and needs the progress thread.
            self.shared_endpoint.wake_progress_thread();
        }
    }
}
