//! Operations that borrow a slice for one blocking call.

use zerocopy::IntoBytes;

use crate::driver::Driver;
use crate::memory::{Element, RecvBuffer, SendBuffer};
use crate::protocol::Started;
use crate::{Peer, Result, SendTag, Status};

/// Sends `data`, and waits until that is complete.
#[inline(always)]
pub(crate) fn send_slice<T: Element>(
    driver: &mut Driver,
    to: Peer,
    tag: SendTag,
    data: &[T],
) -> Result<()> {
    // SAFETY: the borrow lasts until the operation is complete.
    let data = unsafe { SendBuffer::new(data.as_ptr().cast(), size_of_val(data)) };
    if driver.try_send_eager(to, tag, data).is_some() {
        return Ok(());
    }
    let id = driver.start_pending_send(to, tag.polled(), data)?;
    driver.wait_for_result(Started::Pending(id)).map(drop)
}

/// Passes `buffer` to the one operation that `start` begins, and waits until that is complete.
#[inline]
pub(crate) fn receive_slice<T: Element>(
    driver: &mut Driver,
    buffer: &mut [T],
    start: impl FnOnce(&mut Driver, RecvBuffer) -> Result<Started>,
) -> Result<Status> {
    let bytes = buffer.as_mut_bytes();
    // SAFETY: the exclusive borrow lasts until the operation is complete, and any bits are a `T`.
    let start_result = start(driver, unsafe { RecvBuffer::new(bytes.as_mut_ptr(), bytes.len()) })?;
    driver.wait_for_result(start_result)
}
