//! One-sided access, for tasks.

use std::ops::Range;
use std::pin::pin;

use smallvec::SmallVec;
use trunkline_proto::atomic::AtomicKind;

use super::Endpoint;
use super::limit::WaitLimit;
use crate::api::{build_atomic, get_previous_word};
use crate::driver::{AccessRange, Driver};
use crate::{
    Error, Handle, Readable, Request, Result, SendTag, TransferRange, Window, Word, Writable,
};

impl Endpoint {
    /// Lets the job read `buffer`. If that is on the heap, the progress thread serves it.
    pub fn expose<B: Readable>(&self, buffer: B) -> Result<Window<B>> {
        self.0.lock().endpoint.expose(buffer)
    }

    /// Lets the job read and write `buffer`.
    pub fn expose_mut<B: Writable>(&self, buffer: B) -> Result<Window<B>> {
        self.0.lock().endpoint.expose_mut(buffer)
    }

    /// Refuses further accesses, waits for those in progress, and returns the buffer. At a
    /// [timeout](Self::with_timeout), those to the heap continue without it.
    pub async fn revoke<B: Readable>(&self, window: Window<B>) -> Result<B> {
        let (unlimited, id) = (WaitLimit::default(), window.id());
        let mut revocation =
            pin!(self.0.run_operation(&unlimited, |driver| window.into_revocation(driver)));
        let (result, buffer) = match self.0.run_limited(&self.1, revocation.as_mut()).await {
            Ok(output) => output,
            Err(_) => {
                self.0.lock().driver().detach_revoked_window(id);
                revocation.await
            }
        };
        result.map(|_| buffer)
    }

    /// Writes all of `data` at `offset` bytes into a window, and returns it on remote completion.
    pub async fn put<B: Readable>(
        &self,
        window: &Handle,
        offset: usize,
        data: B,
    ) -> (Result<()>, B) {
        self.run_access(|driver| {
            Request::start_with_send_buffer(driver, data, |driver, buffer| {
                driver.start_put(window, &[AccessRange { offset: offset as u64, buffer }], None)
            })
        })
        .await
    }

    /// Fills `buffer` from `offset` bytes into a window.
    pub async fn get<B: Writable>(
        &self,
        window: &Handle,
        offset: usize,
        buffer: B,
    ) -> (Result<()>, B) {
        self.run_access(|driver| {
            Request::start_with_recv_buffer(driver, buffer, |driver, buffer| {
                driver.start_get(window, &[AccessRange { offset: offset as u64, buffer }], None)
            })
        })
        .await
    }

    /// Writes `ranges` of a window's bytes, whose contents are contiguous in `data`. Once
    /// all are written, `notification` is sent to the window's owner as an empty message.
    pub async fn put_batch<B: Readable>(
        &self,
        window: &Handle,
        ranges: &[Range<usize>],
        data: B,
        notification: Option<SendTag>,
    ) -> (Result<()>, B) {
        self.run_access(|driver| {
            Request::start_with_send_buffer(driver, data, |driver, data| {
                let ranges = split_buffer(ranges, data.len(), |offset, len| data.get(offset, len))?;
                driver.start_put(window, &ranges, notification)
            })
        })
        .await
    }

    /// Reads `ranges` of a window's bytes into `buffer`; otherwise like
    /// [`put_batch`](Self::put_batch).
    pub async fn get_batch<B: Writable>(
        &self,
        window: &Handle,
        ranges: &[Range<usize>],
        buffer: B,
        notification: Option<SendTag>,
    ) -> (Result<()>, B) {
        self.run_access(|driver| {
            Request::start_with_recv_buffer(driver, buffer, |driver, buffer| {
                let ranges =
                    split_buffer(ranges, buffer.len(), |offset, len| buffer.get(offset, len))?;
                driver.start_get(window, &ranges, notification)
            })
        })
        .await
    }

    /// Writes `ranges` of `data` to a window, as [`iput`](crate::Endpoint::iput) does.
    pub async fn put_ranges<B: Readable>(
        &self,
        window: &Handle,
        ranges: &[TransferRange],
        data: B,
        notification: Option<SendTag>,
    ) -> (Result<()>, B) {
        self.run_access(|driver| {
            Request::start_with_send_buffer(driver, data, |driver, data| {
                TransferRange::start_put(driver, window, ranges, data, notification)
            })
        })
        .await
    }

    /// Fills `ranges` of `buffer` from a window, as [`iget`](crate::Endpoint::iget) does.
    pub async fn get_ranges<B: Writable>(
        &self,
        window: &Handle,
        ranges: &[TransferRange],
        buffer: B,
        notification: Option<SendTag>,
    ) -> (Result<()>, B) {
        self.run_access(|driver| {
            Request::start_with_recv_buffer(driver, buffer, |driver, buffer| {
                TransferRange::start_get(driver, window, ranges, buffer, notification)
            })
        })
        .await
    }

    async fn run_access<B: Readable>(
        &self,
        start: impl FnOnce(&mut Driver) -> Request<B>,
    ) -> (Result<()>, B) {
        let (result, buffer) = self.0.run_operation(&self.1, start).await;
        (result.map(drop), buffer)
    }

    /// Adds to the word at `offset` bytes, wrapping, and returns its previous value.
    pub async fn fetch_add<W: Word>(
        &self,
        window: &Handle,
        offset: usize,
        operand: W,
    ) -> Result<W> {
        self.run_atomic(window, offset, AtomicKind::FetchAdd, [operand; 2]).await
    }

    /// Replaces the word at `offset` bytes, and returns its previous value.
    pub async fn swap<W: Word>(&self, window: &Handle, offset: usize, new: W) -> Result<W> {
        self.run_atomic(window, offset, AtomicKind::Swap, [new; 2]).await
    }

    /// Replaces the word at `offset` bytes if it is `expected`, and returns its previous value.
    pub async fn compare_swap<W: Word>(
        &self,
        window: &Handle,
        offset: usize,
        expected: W,
        new: W,
    ) -> Result<W> {
        self.run_atomic(window, offset, AtomicKind::CompareSwap, [new, expected]).await
    }

    async fn run_atomic<W: Word>(
        &self,
        window: &Handle,
        offset: usize,
        kind: AtomicKind,
        [operand, expected]: [W; 2],
    ) -> Result<W> {
        let atomic = build_atomic(kind, operand, expected);
        let start = |driver: &mut Driver, _| driver.start_atomic(window, offset as u64, atomic);
        self.0
            .run_operation(&self.1, |driver| {
                Request::start_with_send_buffer(driver, Vec::<u8>::new(), start)
            })
            .await
            .0
            .map(get_previous_word)
    }
}

/// Assigns consecutive parts of a buffer of `buffer_len` bytes to `ranges` of a window.
fn split_buffer<B>(
    ranges: &[Range<usize>],
    buffer_len: usize,
    get_part: impl Fn(usize, usize) -> Option<B>,
) -> Result<SmallVec<[AccessRange<B>; 4]>> {
    let mut buffer_offset = 0;
    let assign_part = |range: &Range<usize>| {
        let buffer =
            range.end.checked_sub(range.start).and_then(|len| get_part(buffer_offset, len));
        let buffer = buffer.ok_or_else(|| {
            let remaining_bytes = buffer_len - buffer_offset;
            Error::Invalid(format!(
                "the range {range:?} does not fit the buffer's last {remaining_bytes} bytes"
            ))
        })?;
        buffer_offset += range.len();
        Ok(AccessRange { offset: range.start as u64, buffer })
    };
    ranges.iter().map(assign_part).collect()
}
