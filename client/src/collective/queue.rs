//! The collectives that an endpoint has started without waiting. They run one at a time, in order.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::owned::Collective;
use crate::borrowed::poll_with;
use crate::driver::Driver;
use crate::driver::OwnerId;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct CollectiveQueue(VecDeque<Pin<Box<dyn Future<Output = ()> + Send>>>);

/// A collective in progress. If this is dropped it goes on, as the other ranks depend on it.
///
/// ```
/// use trunkline::{Collective, Sum};
///
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let world = job.world();
/// let running = job.start(Collective::allreduce(&world, vec![2, 3], Sum));
/// while !job.is_finished(&running) {
///     // Compute, or drive other endpoints.
/// }
/// assert_eq!(job.finish(running)?, [2 * job.size(), 3 * job.size()]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "it holds the collective's result"]
pub struct Running<T> {
    owner: OwnerId,
    result: Arc<Mutex<Option<Result<T>>>>,
}

impl<T> Running<T> {
    fn lock_result(&self) -> MutexGuard<'_, Option<Result<T>>> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the result if the collective has ended. It makes no progress.
    #[doc(hidden)]
    pub fn try_take_result(&self) -> Option<Result<T>> {
        self.lock_result().take()
    }

    /// Panics unless it belongs to `driver`.
    pub(crate) fn has_result(&self, driver: &Driver) -> bool {
        driver.owner_id().assert_owns(self.owner);
        self.lock_result().is_some()
    }

    /// Returns the result of a completed collective.
    pub(crate) fn into_result(self, driver: &Driver) -> Result<T> {
        // It has no result in a forked child, or if its operator panicked.
        let result = self.lock_result().take();
        result.unwrap_or_else(|| driver.check_usable().and(Err(Error::Cancelled)))
    }
}

impl CollectiveQueue {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn push<T: Send + 'static>(
        &mut self,
        driver: &Driver,
        Collective { owner, future }: Collective<T>,
    ) -> Running<T> {
        driver.owner_id().assert_owns(owner);
        let running_collective = Running { owner, result: Arc::default() };
        let completion = Running { owner, result: running_collective.result.clone() };
        self.0.push_back(Box::pin(async move {
            let result = future.await;
            *completion.lock_result() = Some(result);
        }));
        running_collective
    }

    /// Polls the collectives in order until one is pending. Returns whether all have completed.
    #[inline]
    pub(crate) fn advance(&mut self, driver: &mut Driver) -> bool {
        // Removed while it is polled, so that a collective that panics is not polled again.
        while let Some(mut first) = self.0.pop_front() {
            if driver.is_forked() || poll_with(driver, first.as_mut()).is_pending() {
                self.0.push_front(first);
                return false;
            }
        }
        true
    }

    /// Called before the endpoint closes. With a collective in progress the rank aborts: waiting
    /// could block indefinitely, and a normal exit would leave the other ranks blocked.
    pub(crate) fn close(&mut self, driver: &mut Driver) -> Result<()> {
        if self.advance(driver) {
            return Ok(());
        }
        let error = Error::Invalid("the endpoint was closed in the middle of a collective".into());
        driver.abort(error.clone());
        driver.wait_until(None, |driver| self.advance(driver));
        Err(error)
    }
}
