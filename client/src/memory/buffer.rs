//! A typed buffer in a region.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use trunkline_proto::shm::{Bytes, Shared};

use super::regions::ALIGNMENT;
use super::{Element, RegionAllocator};
use crate::{Error, Result};

/// A slice in memory that the service and the job's other endpoints can reach, so that large
/// messages from and to it, or any part of it, need no staging.
///
/// [`Endpoint::alloc`](crate::Endpoint::alloc) makes one. A forked child shares it with its parent.
pub struct Buffer<T> {
    bytes: Shared<Bytes>,
    len: usize,
    offsets: Range<u64>,
    regions: Arc<RegionAllocator>,
    elements: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(crate) fn new(regions: Arc<RegionAllocator>, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let size = len
            .checked_mul(size_of::<T>())
            .and_then(|size| size.max(1).checked_next_multiple_of(ALIGNMENT));
        let size = size.ok_or_else(|| {
            Error::Invalid(format!("cannot allocate {len} elements: no memory is that large"))
        })?;
        let (bytes, offsets) = regions.allocate(size as u64)?;
        Ok(Self::from_parts(regions, bytes, offsets, len))
    }

    /// `bytes` holds `len` aligned elements, and lies at `offsets` in a region of `regions`.
    pub(super) fn from_parts(
        regions: Arc<RegionAllocator>,
        bytes: Shared<Bytes>,
        offsets: Range<u64>,
        len: usize,
    ) -> Self {
        Self { bytes, len, offsets, regions, elements: PhantomData }
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the range is mapped, aligned and this buffer's alone, and any bits are a `T`.
        // Other processes write there only for an operation that has the buffer in flight.
        unsafe { std::slice::from_raw_parts(self.bytes.as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the buffer is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.bytes.as_ptr().cast(), self.len) }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.regions.free(self.offsets.clone());
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
