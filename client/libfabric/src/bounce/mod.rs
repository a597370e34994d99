//! Bounce buffers: contiguous copies for operations with several buffers, or with `FI_INJECT`.

use trunkline::raw::{RecvBuffer, SendBuffer};

use crate::sys::OwnedBuffer;

/// Fills `output`, which has the total length of `parts`.
pub fn copy_parts(parts: &[SendBuffer], output: &mut [u8]) {
    let mut offset = 0;
    for part in parts {
        part.read(0, &mut output[offset..][..part.len()]);
        offset += part.len();
    }
}

/// Its operation must own it until the driver has completed that.
pub struct BounceBuffer {
    _allocation: OwnedBuffer,
    buffer: RecvBuffer,
    /// The application's buffers, if the operation receives.
    destinations: Vec<RecvBuffer>,
}

impl BounceBuffer {
    fn new(bytes: Vec<u8>, destinations: Vec<RecvBuffer>) -> Box<Self> {
        let (_allocation, buffer) = OwnedBuffer::new(bytes);
        Box::new(Self { _allocation, buffer, destinations })
    }

    /// Copies the first `len` bytes to the destinations.
    pub fn scatter(&self, len: usize) {
        let mut offset = 0;
        for destination in &self.destinations {
            let part_len = destination.len().min(len - offset);
            destination.bytes().slice(0, part_len).copy_from_at(self.buffer.bytes(), offset);
            offset += part_len;
        }
    }
}

/// The memory that the driver uses for an operation: the application's, or that of `bounce`.
pub struct LocalBuffer<B> {
    pub buffer: B,
    pub bounce: Option<Box<BounceBuffer>>,
}

impl<B> From<B> for LocalBuffer<B> {
    #[inline(always)]
    fn from(buffer: B) -> Self {
        Self { buffer, bounce: None }
    }
}

impl LocalBuffer<SendBuffer> {
    /// A copy of `parts`, in order.
    pub fn gather(parts: &[SendBuffer]) -> Self {
        let mut bytes = vec![0; parts.iter().map(SendBuffer::len).sum()];
        copy_parts(parts, &mut bytes);
        let bounce = BounceBuffer::new(bytes, Vec::new());
        Self { buffer: bounce.buffer.into(), bounce: Some(bounce) }
    }

    /// The same data, in memory that is not the application's.
    pub fn into_owned(self) -> Self {
        if self.bounce.is_some() { self } else { Self::gather(&[self.buffer]) }
    }
}

impl LocalBuffer<RecvBuffer> {
    /// The first of the application's buffers.
    #[inline(always)]
    pub fn get_first_destination(&self) -> RecvBuffer {
        let destination = self.bounce.as_ref().and_then(|bounce| bounce.destinations.first());
        destination.copied().unwrap_or(self.buffer)
    }

    /// A buffer whose bytes are [scattered](BounceBuffer::scatter) to `parts` on completion.
    pub fn prepare_scatter(parts: &[RecvBuffer]) -> Self {
        let bytes = vec![0; parts.iter().map(RecvBuffer::len).sum()];
        let bounce = BounceBuffer::new(bytes, parts.to_vec());
        Self { buffer: bounce.buffer, bounce: Some(bounce) }
    }
}
