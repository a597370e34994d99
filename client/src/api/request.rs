//! Non-blocking operations that own their buffers.

use std::time::{Duration, Instant};

use crate::driver::{CANCEL_GRACE_PERIOD, Driver, DroppedHandle, OwnerId};
use crate::memory::{InFlightBuffer, RecvBuffer, SendBuffer};
use crate::protocol::{OperationId, Started};
use crate::{Endpoint, Error, Peer, Readable, RecvTag, Result, SendTag, Source, Status, Writable};

/// An operation in progress, which holds its buffer until [`Endpoint::wait`] returns that.
///
/// If it is dropped, a send continues and a receive that has not matched is cancelled; the buffer
/// is freed once nothing uses it. Passing it to another endpoint panics.
///
/// ```
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let receive = job.irecv(0, 7, vec![0u32; 100_000]);
/// let send = job.isend(0, 7, vec![42u32; 100_000]);
/// let (status, values) = job.wait(receive);
/// assert_eq!(status?.count::<u32>(), 100_000);
/// assert_eq!(values[99_999], 42);
/// job.wait(send).0?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a request holds its operation's result and buffer"]
pub struct Request<B: Readable> {
    owner: OwnerId,
    started: Result<Started>,
    /// `None` once the request has been waited for.
    in_flight: Option<InFlightBuffer<B>>,
}

impl<B: Readable> Request<B> {
    /// Passes `buffer` to the one operation that `start` begins, which reads it.
    #[inline]
    pub(crate) fn start_with_send_buffer(
        driver: &mut Driver,
        buffer: B,
        start: impl FnOnce(&mut Driver, SendBuffer) -> Result<Started>,
    ) -> Self {
        let (in_flight, data) = InFlightBuffer::new(buffer);
        Self::new(in_flight, start(driver, data), driver.owner_id())
    }

    /// Like [`start_with_send_buffer`](Self::start_with_send_buffer), for an operation that writes `buffer`.
    #[inline]
    pub(crate) fn start_with_recv_buffer(
        driver: &mut Driver,
        buffer: B,
        start: impl FnOnce(&mut Driver, RecvBuffer) -> Result<Started>,
    ) -> Self
    where
        B: Writable,
    {
        let (in_flight, buffer) = InFlightBuffer::new_mut(buffer);
        Self::new(in_flight, start(driver, buffer), driver.owner_id())
    }

    /// `started` is the last operation that uses the buffer.
    #[inline]
    pub(crate) fn new(
        in_flight: InFlightBuffer<B>,
        started: Result<Started>,
        owner: OwnerId,
    ) -> Self {
        Self { owner, started, in_flight: Some(in_flight) }
    }

    /// Its operation, unless that completed at once.
    #[inline]
    pub(crate) fn get_pending_id(&self, driver: &Driver) -> Option<OperationId> {
        driver.owner_id().assert_owns(self.owner);
        match self.started {
            Ok(Started::Pending(id)) => Some(id),
            _ => None,
        }
    }

    #[inline]
    fn is_complete(&self, driver: &Driver) -> bool {
        self.get_pending_id(driver).is_none_or(|id| driver.is_complete(id)) || driver.is_forked()
    }

    /// Waits for it, unless it is complete.
    #[inline]
    pub(crate) fn finish(mut self, driver: &mut Driver) -> (Result<Status>, B) {
        driver.owner_id().assert_owns(self.owner);
        let result = self.started.clone().and_then(|started| driver.wait_for_result(started));
        (result, self.in_flight.take().expect("a request is waited for once").into_inner())
    }
}

impl<B: Readable> Request<B> {
    /// Returns the buffer of a request that [`Driver::force_cancel`] has detached from it.
    pub(crate) fn into_detached_buffer(mut self) -> B {
        self.in_flight.take().expect("a request is waited for once").into_inner()
    }
}

impl<B: Readable> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        let buffer = self.in_flight.take().map(InFlightBuffer::into_inner);
        if let (Some(buffer), Ok(Started::Pending(id))) = (buffer, &self.started) {
            self.owner.defer_drop(DroppedHandle::Request(*id, Box::new(buffer)));
        }
    }
}

impl Endpoint {
    /// Starts to send all of `data`. An error is reported when the request is waited for.
    #[inline]
    pub fn isend<B: Readable>(
        &mut self,
        to: impl Into<Peer>,
        tag: impl Into<SendTag>,
        data: B,
    ) -> Request<B> {
        Request::start_with_send_buffer(&mut self.driver, data, |driver, data| {
            driver.start_send(to.into(), tag.into(), data)
        })
    }

    /// Starts to receive into `buffer`, up to its length.
    #[inline]
    pub fn irecv<B: Writable>(
        &mut self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
        buffer: B,
    ) -> Request<B> {
        Request::start_with_recv_buffer(&mut self.driver, buffer, |driver, buffer| {
            driver.start_recv(from.into(), tag.into(), buffer)
        })
    }

    /// Waits for a request, and returns its result and its buffer.
    #[inline]
    pub fn wait<B: Readable>(&mut self, request: Request<B>) -> (Result<Status>, B) {
        request.finish(&mut self.driver)
    }

    /// Makes progress, and returns whether [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn test<B: Readable>(&mut self, request: &Request<B>) -> bool {
        request.is_complete(&self.driver) || self.driver.poll() && request.is_complete(&self.driver)
    }

    /// Like [`test`](Self::test), but waits at most `timeout`.
    pub fn wait_timeout<B: Readable>(&mut self, request: &Request<B>, timeout: Duration) -> bool {
        self.wait_any(std::slice::from_ref(request), Some(timeout)).is_some()
    }

    /// Like [`wait`](Self::wait), but cancels the request after `timeout`, so that it fails with
    /// [`TimedOut`](Error::TimedOut) and returns its buffer even if the peer is stuck.
    ///
    /// A transfer that has begun gets half a second more. If only its peer can release the buffer
    /// then, that peer is [disconnected](Self::disconnect), and the error says so.
    pub fn wait_or_cancel<B: Readable>(
        &mut self,
        request: Request<B>,
        timeout: Duration,
    ) -> (Result<Status>, B) {
        let driver = &mut *self.driver;
        let Some(id) = request.get_pending_id(driver) else { return request.finish(driver) };
        if driver.wait_for_completion(id, Instant::now().checked_add(timeout)) {
            return request.finish(driver);
        }
        driver.start_cancel(id);
        if !driver.wait_for_completion(id, Some(Instant::now() + CANCEL_GRACE_PERIOD))
            && driver.force_cancel(id)
        {
            return (Err(Error::TimedOut), request.into_detached_buffer());
        }
        let (result, buffer) = request.finish(driver);
        (result.map_err(|error| error.replace_cancellation(&Error::TimedOut)), buffer)
    }

    /// Waits until one of `requests` has completed, and returns the index of the first that has.
    /// Returns `None` after `timeout`, or if there are none.
    pub fn wait_any<B: Readable>(
        &mut self,
        requests: &[Request<B>],
        timeout: Option<Duration>,
    ) -> Option<usize> {
        let find_complete =
            |driver: &Driver| requests.iter().position(|request| request.is_complete(driver));
        let (mut complete_index, mut completed_count) =
            (find_complete(&self.driver), self.driver.completed_count());
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.driver.wait_until(deadline, |driver| {
            if complete_index.is_none() && deadline.is_none() && driver.is_alone() {
                let first = requests.first().and_then(|request| request.get_pending_id(driver));
                first.into_iter().for_each(|id| driver.fail_unmatchable_receive(id));
            }
            if std::mem::replace(&mut completed_count, driver.completed_count()) != completed_count
            {
                complete_index = find_complete(driver);
            }
            complete_index.is_some() || requests.is_empty()
        });
        complete_index
    }

    /// Asks that a request end with [`Cancelled`](Error::Cancelled). It does if it has not
    /// matched; a large send, only once its receiver makes progress. Otherwise it
    /// ends as usual. Wait for it to learn which.
    pub fn cancel<B: Readable>(&mut self, request: &Request<B>) {
        if let Some(id) = request.get_pending_id(&self.driver) {
            self.driver.cancel(id);
        }
    }
}
