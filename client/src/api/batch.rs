//! Puts and gets of many ranges of one buffer.

use crate::driver::{AccessRange, Driver};
use crate::memory::{RecvBuffer, SendBuffer};
use crate::protocol::Started;
use crate::{Endpoint, Error, Handle, Readable, Request, Result, SendTag, Writable};

/// One range of a batch, in bytes.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct TransferRange {
    /// Its offset in the caller's buffer.
    pub local: usize,
    /// Its offset in the window.
    pub remote: usize,
    /// Its length.
    pub len: usize,
}

impl From<(usize, usize, usize)> for TransferRange {
    fn from((local, remote, len): (usize, usize, usize)) -> Self {
        Self { local, remote, len }
    }
}

fn resolve_ranges<B>(
    ranges: &[TransferRange],
    buffer_len: usize,
    get_part: impl Fn(usize, usize) -> Option<B>,
) -> Result<Vec<AccessRange<B>>> {
    let mut access_ranges = Vec::with_capacity(ranges.len());
    for (index, &TransferRange { local, remote, len }) in ranges.iter().enumerate() {
        let buffer = get_part(local, len).ok_or_else(|| {
            Error::Invalid(format!(
                "range {index}: local offset {local} + length {len} exceeds the buffer's size of \
                 {buffer_len} bytes"
            ))
        })?;
        access_ranges.push(AccessRange { offset: remote as u64, buffer });
    }
    Ok(access_ranges)
}

impl TransferRange {
    /// Starts a put of `ranges` of `data`.
    #[doc(hidden)]
    pub fn start_put(
        driver: &mut Driver,
        window: &Handle,
        ranges: &[Self],
        data: SendBuffer,
        notification: Option<SendTag>,
    ) -> Result<Started> {
        let ranges = resolve_ranges(ranges, data.len(), |offset, len| data.get(offset, len))?;
        driver.start_put(window, &ranges, notification)
    }

    /// Starts a get into `ranges` of `buffer`.
    #[doc(hidden)]
    pub fn start_get(
        driver: &mut Driver,
        window: &Handle,
        ranges: &[Self],
        buffer: RecvBuffer,
        notification: Option<SendTag>,
    ) -> Result<Started> {
        let ranges = resolve_ranges(ranges, buffer.len(), |offset, len| buffer.get(offset, len))?;
        driver.start_get(window, &ranges, notification)
    }
}

impl Endpoint {
    /// Starts to write `ranges` of `data` to a window. Once all are written, `notification` is sent
    /// to the window's owner as an empty message. If a range is invalid, nothing is written.
    pub fn iput<B: Readable>(
        &mut self,
        window: &Handle,
        ranges: &[TransferRange],
        data: B,
        notification: Option<SendTag>,
    ) -> Request<B> {
        Request::start_with_send_buffer(&mut self.driver, data, |driver, data| {
            TransferRange::start_put(driver, window, ranges, data, notification)
        })
    }

    /// Starts to fill `ranges` of `buffer` from a window; otherwise like [`iput`](Self::iput).
    ///
    /// ```
    /// # let service = trunkline_server::Service::private()?;
    /// # let mut job = trunkline::Job::alone(service.socket())?;
    /// let window = job.expose(&b"abcdef"[..])?;
    /// let ranges = [(0, 4, 2).into(), (3, 0, 1).into()]; // (local, remote, length)
    /// let request = job.iget(&window.handle(), &ranges, vec![b'.'; 4], None);
    /// assert_eq!(job.wait(request).1, b"ef.a");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn iget<B: Writable>(
        &mut self,
        window: &Handle,
        ranges: &[TransferRange],
        buffer: B,
        notification: Option<SendTag>,
    ) -> Request<B> {
        Request::start_with_recv_buffer(&mut self.driver, buffer, |driver, buffer| {
            TransferRange::start_get(driver, window, ranges, buffer, notification)
        })
    }
}
