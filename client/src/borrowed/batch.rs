//! How a collective's future reaches its endpoint, and keeps buffers in flight across an `await`.
//!
//! The future holds no reference to the endpoint, so it can be kept inside that. Whoever polls it
//! provides the endpoint for the length of the poll. No such future is ever returned to a caller, who
//! could leak it, and each is polled to its end.

use std::cell::Cell;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use smallvec::SmallVec;
use trunkline_proto::shm::Bytes;

use crate::driver::Driver;
use crate::memory::{RecvBuffer, SendBuffer};
use crate::protocol::{OperationId, Started};
use crate::{Error, Peer, RecvTag, Result, SendTag, Status, clock};

/// How long a send that is cancelled waits for its receiver's reply.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(100);

thread_local! {
    /// Empty while it is in use.
    static CURRENT_DRIVER: Cell<Option<NonNull<Driver>>> = const { Cell::new(None) };
}

/// Restores the previous driver, however a call ends.
struct RestoreGuard(Option<NonNull<Driver>>);

impl Drop for RestoreGuard {
    #[inline]
    fn drop(&mut self) {
        CURRENT_DRIVER.set(self.0);
    }
}

/// Aborts an endpoint if an operator panics, as the other ranks would wait for ever.
struct PanicGuard<'a>(&'a mut Driver);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        self.0.abort(Error::Invalid("this rank panicked in a collective".into()));
    }
}

/// Polls `future`, which reaches `driver` through [`with_driver`].
#[inline]
pub(crate) fn poll_with<F: Future + ?Sized>(
    driver: &mut Driver,
    future: Pin<&mut F>,
) -> Poll<F::Output> {
    let guard = PanicGuard(driver);
    let restore_guard = RestoreGuard(CURRENT_DRIVER.replace(Some(NonNull::from(&mut *guard.0))));
    let poll = future.poll(&mut Context::from_waker(Waker::noop()));
    drop(restore_guard);
    std::mem::forget(guard);
    poll
}

/// Runs `action` on the endpoint whose future is being polled.
#[inline]
pub(crate) fn with_driver<T>(action: impl FnOnce(&mut Driver) -> T) -> T {
    let restore_guard = RestoreGuard(CURRENT_DRIVER.take());
    let mut driver = restore_guard.0.expect("a collective is polled by its endpoint");
    // SAFETY: `poll_with` holds the exclusive borrow, and nothing else can take it meanwhile.
    action(unsafe { driver.as_mut() })
}

/// Calls `read` with `bytes` of a local peer, which that peer does not modify until this rank's next
/// message.
pub(crate) fn read_peer_bytes(peer: Peer, bytes: &Bytes, read: impl FnOnce(&[u8])) -> Result<()> {
    // SAFETY: its owner is the only writer, and a job's endpoints follow the protocol.
    read(unsafe { bytes.as_slice() });
    with_driver(|driver| driver.check_peer_attached(peer))
}

/// Returns the offset in this endpoint's area at which peers can now read the bytes of `data`.
pub(crate) fn export_slice(data: &[u8]) -> Option<u64> {
    // SAFETY: it is used only during the borrow.
    let data = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
    with_driver(|driver| driver.export_buffer(data))
}

/// Like [`export_slice`], after the arena has had the chance to take the pages.
pub(crate) fn share_slice(data: &[u8]) -> Option<u64> {
    // SAFETY: it is used only during the borrow.
    let buffer = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
    with_driver(|driver| driver.get_arena().map(|arena| arena.share_source(buffer)));
    export_slice(data)
}

/// Like [`share_slice`], for a buffer that is about to be overwritten completely.
pub(crate) fn share_output(output: &mut [u8]) -> Option<u64> {
    // SAFETY: it is used only during the exclusive borrow.
    let buffer = unsafe { RecvBuffer::new(output.as_mut_ptr(), output.len()) };
    with_driver(|driver| driver.get_arena().map(|arena| arena.share_destination(buffer)));
    export_slice(output)
}

/// The result of each operation of a batch, in the order in which they were started.
pub(crate) type BatchResults = SmallVec<[Result<Status>; 2]>;

/// Sends and receives that are waited for together.
#[derive(Default)]
pub(crate) struct Batch<'a> {
    results: BatchResults,
    /// With their indexes in `results`.
    pending: SmallVec<[(usize, OperationId); 2]>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(crate) fn send(&mut self, to: Peer, tag: SendTag, data: &'a [u8]) {
        // SAFETY: the batch keeps the borrow until the operation, which only reads, is complete.
        let data = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
        self.track_operation(with_driver(|driver| driver.start_send(to, tag, data)));
    }

    #[inline]
    pub(crate) fn recv(&mut self, from: Peer, tag: RecvTag, buffer: &'a mut [u8]) {
        // SAFETY: the batch keeps the exclusive borrow until the operation is complete.
        let buffer = unsafe { RecvBuffer::new(buffer.as_mut_ptr(), buffer.len()) };
        self.track_operation(with_driver(|driver| driver.start_recv(from.into(), tag, buffer)));
    }

    #[inline]
    fn track_operation(&mut self, start_result: Result<Started>) {
        self.results.push(start_result.map(|start_result| match start_result {
            Started::Done(status) => status,
            Started::Pending(id) => {
                self.pending.push((self.results.len(), id));
                Status::default()
            }
        }));
    }

    /// Waits for all of them. If a death ends the job meanwhile, it cancels the rest and fails.
    pub(crate) async fn wait_for_results(mut self) -> Result<BatchResults> {
        let mut failure = None;
        poll_fn(|_| {
            with_driver(|driver| {
                if self.collect_results(driver) {
                    return Poll::Ready(());
                }
                match (&failure, driver.check_job()) {
                    (_, Ok(())) => return Poll::Pending,
                    (None, Err(death)) => {
                        failure = Some(Box::new((death, clock::now())));
                        self.cancel(driver);
                    }
                    // A receiver that has failed already may make no more calls.
                    (Some(failure), _) if clock::elapsed_since(failure.1) >= CANCEL_TIMEOUT => {
                        self.pending.retain(|&mut (_, id)| !driver.detach_send(id));
                    }
                    _ => {}
                }
                if self.collect_results(driver) { Poll::Ready(()) } else { Poll::Pending }
            })
        })
        .await;
        failure.map_or_else(|| Ok(std::mem::take(&mut self.results)), |failure| Err(failure.0))
    }

    /// Waits for all of them, and returns the first error.
    pub(crate) async fn finish(self) -> Result<()> {
        self.wait_for_results().await?.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Returns whether all are complete.
    #[inline]
    fn collect_results(&mut self, driver: &mut Driver) -> bool {
        while let Some(&(index, id)) = self.pending.last()
            && let Some(result) = driver.take_result(id)
        {
            self.results[index] = result;
            self.pending.pop();
        }
        self.pending.is_empty()
    }

    fn cancel(&self, driver: &mut Driver) {
        self.pending.iter().for_each(|&(_, id)| driver.cancel(id));
    }
}

impl Drop for Batch<'_> {
    /// Operations are left only in a panic, or in a forked child, where none ever runs.
    #[inline]
    fn drop(&mut self) {
        if !self.pending.is_empty() && CURRENT_DRIVER.get().is_some() {
            with_driver(|driver| {
                self.cancel(driver);
                driver.wait_until(None, |driver| self.collect_results(driver));
            });
        }
    }
}
