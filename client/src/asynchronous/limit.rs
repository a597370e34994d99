//! Timeouts and cancellation, which end a wait and give an operation's buffer back.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::shared_endpoint::SharedEndpoint;
use super::state::{EndpointState, WaitCondition};
use crate::driver::CANCEL_GRACE_PERIOD;
use crate::protocol::OperationId;
use crate::{Error, Result};

/// What ends a wait before its condition is satisfied.
#[derive(Clone, Default)]
pub(super) struct WaitLimit {
    pub(super) timeout: Option<Duration>,
    pub(super) deadline: Option<Instant>,
    pub(super) cancellation: Option<CancellationToken>,
}

impl WaitLimit {
    #[inline]
    pub(super) fn is_unlimited(&self) -> bool {
        self.timeout.is_none() && self.deadline.is_none() && self.cancellation.is_none()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancellation.as_ref().is_some_and(CancellationToken::is_cancelled)
    }

    /// The deadline of a call that starts now.
    pub(super) fn get_deadline(&self) -> Option<Instant> {
        let timeout_end = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        timeout_end.into_iter().chain(self.deadline).min()
    }

    /// The same limit for all waits of one call that starts now.
    pub(super) fn start(&self) -> Self {
        Self {
            timeout: None,
            deadline: self.get_deadline(),
            cancellation: self.cancellation.clone(),
        }
    }

    pub(super) fn from_timeout(timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..Self::default() }
    }
}

/// The tasks that the progress thread wakes at their deadlines.
#[derive(Default)]
pub(super) struct Timers {
    wakers: BTreeMap<(Instant, u64), Waker>,
    next_id: u64,
}

impl Timers {
    /// Moves the wakers of expired timers to `wakers`, and returns the time until the next expiry.
    pub(super) fn expire(&mut self, wakers: &mut Vec<Waker>) -> Option<Duration> {
        loop {
            let first = self.wakers.first_entry()?;
            match first.key().0.checked_duration_since(Instant::now()) {
                Some(remaining) => return Some(remaining),
                None => wakers.push(first.remove()),
            }
        }
    }
}

/// A task's entry in [`Timers`].
struct Timer<'a> {
    shared_endpoint: &'a SharedEndpoint,
    deadline: Instant,
    id: Option<u64>,
}

impl Timer<'_> {
    /// Returns whether it has expired. If not, it wakes `waker` when it does.
    fn poll_expiry(&mut self, waker: &Waker) -> bool {
        if Instant::now() >= self.deadline {
            return true;
        }
        let mut state = self.shared_endpoint.lock();
        let (timers, is_new) = (&mut state.timers, self.id.is_none());
        let id = *self.id.get_or_insert_with(|| {
            timers.next_id += 1;
            timers.next_id
        });
        timers.wakers.insert((self.deadline, id), waker.clone());
        // The progress thread's current sleep may last longer.
        if is_new && timers.wakers.keys().next() == Some(&(self.deadline, id)) {
            self.shared_endpoint.interrupt_progress_sleep();
        }
        false
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id.filter(|_| !self.shared_endpoint.is_inherited()) {
            // The binding delays dropping the waker until the lock is free.
            let _waker = self.shared_endpoint.lock().timers.wakers.remove(&(self.deadline, id));
        }
    }
}

/// How [`SharedEndpoint::wait_or_cancel`] has ended.
pub(super) enum OperationEnd {
    /// The operation is complete. If it was cancelled, this is the cause.
    Complete(Error),
    /// It continues without its buffer, and its id is invalid.
    Detached(Error),
}

impl SharedEndpoint {
    /// Awaits `future`, or drops it at `limit` and fails.
    pub(super) async fn run_limited<T>(
        &self,
        limit: &WaitLimit,
        future: impl Future<Output = T>,
    ) -> Result<T> {
        let mut future = pin!(future);
        let mut cancellation = pin!(limit.cancellation.as_ref().map(CancellationToken::cancelled));
        let mut timer = limit.get_deadline().map(|deadline| Timer {
            shared_endpoint: self,
            deadline,
            id: None,
        });
        poll_fn(|context| {
            if let Poll::Ready(output) = future.as_mut().poll(context) {
                return Poll::Ready(Ok(output));
            }
            if cancellation
                .as_mut()
                .as_pin_mut()
                .is_some_and(|token| token.poll(context).is_ready())
            {
                return Poll::Ready(Err(Error::Cancelled));
            }
            let is_expired = timer.as_mut().is_some_and(|timer| timer.poll_expiry(context.waker()));
            if is_expired { Poll::Ready(Err(Error::TimedOut)) } else { Poll::Pending }
        })
        .await
    }

    /// [`wait_for`](Self::wait_for) within `limit`.
    #[inline]
    pub(super) async fn wait_within<T>(
        &self,
        limit: &WaitLimit,
        condition: WaitCondition,
        on_ready: impl FnOnce(&mut EndpointState) -> Result<T>,
    ) -> Result<T> {
        if limit.is_unlimited() {
            return self.wait_for(condition, on_ready).await;
        }
        Box::pin(self.run_limited(limit, self.wait_for(condition, on_ready))).await?
    }

    /// Waits until operation `id` no longer uses its buffer, and cancels it at `limit`. The caller
    /// must not await anything before it has handled [`OperationEnd::Detached`].
    pub(super) async fn wait_or_cancel(&self, limit: &WaitLimit, id: OperationId) -> OperationEnd {
        let wait = || self.wait_for(WaitCondition::Completion(id), |_| ());
        let Err(cause) = self.run_limited(limit, wait()).await else {
            return OperationEnd::Complete(Error::Cancelled);
        };
        self.lock().driver().start_cancel(id);
        if self.run_limited(&WaitLimit::from_timeout(CANCEL_GRACE_PERIOD), wait()).await.is_err() {
            if self.lock().driver().force_cancel(id) {
                return OperationEnd::Detached(cause);
            }
            wait().await;
        }
        OperationEnd::Complete(cause)
    }
}
