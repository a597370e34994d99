//! Messages that are gathered from several slices, or scattered into them.

use zerocopy::IntoBytes;

use crate::{Element, Endpoint, Error, Peer, RecvTag, Result, SendTag, Source, Status};

/// The slices of one message.
pub(super) const MAX_SLICES: usize = 1 << 16;

fn check_slice_count(count: usize) -> Result<()> {
    if count > MAX_SLICES {
        return Err(Error::Invalid(format!(
            "a message has at most {MAX_SLICES} slices, not {count}"
        )));
    }
    Ok(())
}

impl Endpoint {
    /// Sends `slices` as one message, which costs one more copy than [`send`](Self::send).
    ///
    /// ```
    /// # let service = trunkline_server::Service::private()?;
    /// # let mut job = trunkline::Job::alone(service.socket())?;
    /// job.send_vectored(0, 7, &[&[1, 2, 3][..], &[], &[4]])?;
    /// let (mut head, mut tail) = ([0; 1], [0; 4]);
    /// let status = job.recv_vectored(0, 7, &mut [&mut head[..], &mut tail])?;
    /// assert_eq!((status.count::<i32>(), head, tail), (4, [1], [2, 3, 4, 0]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_vectored<T: Element>(
        &mut self,
        to: impl Into<Peer>,
        tag: impl Into<SendTag>,
        slices: &[&[T]],
    ) -> Result<()> {
        check_slice_count(slices.len())?;
        self.send(to, tag, &slices.concat())
    }

    /// Receives one message into `slices`, filling each in turn.
    pub fn recv_vectored<T: Element>(
        &mut self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
        slices: &mut [&mut [T]],
    ) -> Result<Status> {
        check_slice_count(slices.len())?;
        let mut message = vec![0u8; slices.iter().map(|slice| size_of_val(*slice)).sum()];
        let result = self.recv(from, tag, &mut message);
        if let Ok(status) | Err(Error::Truncated { status, .. }) = result {
            let mut remaining_bytes = &message[..status.len.min(message.len())];
            for slice in slices.iter_mut().map(|slice| slice.as_mut_bytes()) {
                let part;
                (part, remaining_bytes) =
                    remaining_bytes.split_at(slice.len().min(remaining_bytes.len()));
                slice[..part.len()].copy_from_slice(part);
            }
        }
        result
    }
}
