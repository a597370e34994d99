//! The unchecked parts of the client's `raw` interface.

use trunkline::raw::{Driver, RecvBuffer};

/// The driver of one of the provider's endpoints.
#[inline]
pub fn get_driver(endpoint: &mut trunkline::Endpoint) -> &mut Driver {
    // SAFETY: the provider creates no requests, scopes or windows of the safe interface, so no id
    // can refer to one, and it never moves the driver.
    unsafe { endpoint.raw() }
}

/// Heap memory that only an operation accesses.
pub struct OwnedBuffer(#[expect(dead_code, reason = "it is kept only to be dropped")] Vec<u8>);

impl OwnedBuffer {
    /// Returns the owner and its memory. The operation that uses that must keep the owner.
    pub fn new(mut bytes: Vec<u8>) -> (Self, RecvBuffer) {
        // SAFETY: the operation keeps the allocation, which nothing else borrows, until it is complete.
        let buffer = unsafe { RecvBuffer::new(bytes.as_mut_ptr(), bytes.len()) };
        (Self(bytes), buffer)
    }
}
