//! A memfd that a program creates by itself, and may register with an endpoint later.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use trunkline_proto::ids::MemoryId;
use trunkline_proto::limits::MEMORY_BYTES;
use trunkline_proto::shm::{Bytes, MemoryFile, Shared, round_up_file_len};

use super::Element;
use super::buffer::Buffer;
use super::regions::{ALIGNMENT, RegionAllocator};
use crate::{Error, Result};

/// A slice in a memfd of its own. It needs no endpoint, so a program can fill it before it
/// attaches. [`Endpoint::register`](crate::Endpoint::register) turns it into a region without a copy.
///
/// ```
/// use trunkline::SharedMemory;
///
/// let mut weights = SharedMemory::<f32>::new(1 << 20)?;
/// weights.fill(0.5);
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let weights = job.register(weights)?;
/// let window = job.expose(weights)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SharedMemory<T> {
    file: Arc<MemoryFile>,
    bytes: Shared<Bytes>,
    len: usize,
    /// Whether nothing else has the file, so that its pages can be freed with the buffer.
    is_exclusive: bool,
    elements: PhantomData<T>,
}

impl<T: Element> SharedMemory<T> {
    /// Creates `len` zeroed elements.
    pub fn new(len: usize) -> Result<Self> {
        let file =
            MemoryFile::create("trunkline-memory", 0).map_err(Error::system("create a memfd"))?;
        Self::map_file(file, len, true)
    }

    /// Maps the first `len` elements of `memfd`, which must have `F_SEAL_SHRINK`. The file is
    /// extended to hold them, and to a multiple of 2 MiB. Its contents outlive the endpoint.
    ///
    /// # Safety
    /// Nothing else may write those elements while this value or its [`Buffer`] is borrowed, or read
    /// them while it is borrowed mutably.
    pub unsafe fn from_memfd(memfd: OwnedFd, len: usize) -> Result<Self> {
        let file = MemoryFile::from_descriptor(memfd).map_err(Error::system("use the memfd"))?;
        Self::map_file(file, len, false)
    }

    fn map_file(file: MemoryFile, len: usize, is_exclusive: bool) -> Result<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let size = len.checked_mul(size_of::<T>()).filter(|&size| size as u64 <= MEMORY_BYTES);
        let size = size.ok_or_else(|| {
            Error::Invalid(format!(
                "{len} elements exceed a shared memory's limit of {MEMORY_BYTES} bytes"
            ))
        })?;
        let bytes = file
            .grow(round_up_file_len(size.max(1) as u64))
            .and_then(|()| file.map(0, size.max(1), None))
            .map_err(Error::system("map a memfd"))?;
        Ok(Self { file: Arc::new(file), bytes, len, is_exclusive, elements: PhantomData })
    }

    /// `register_memory` adds the file to the area of the endpoint that owns `regions`.
    pub(crate) fn into_buffer(
        self,
        regions: Arc<RegionAllocator>,
        register_memory: impl FnOnce(&Arc<MemoryFile>) -> Result<MemoryId>,
    ) -> Result<Buffer<T>> {
        let offsets = regions.add_registered_region(&self.bytes, self.is_exclusive, || {
            // Pages that an engine touched first would be charged to the service.
            self.file
                .allocate(0, self.bytes.len() as u64)
                .map_err(Error::system("allocate a region"))?;
            register_memory(&self.file)
        })?;
        Ok(Buffer::from_parts(regions, self.bytes, offsets, self.len))
    }
}

impl<T: Element> Deref for SharedMemory<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is mapped and aligned, any bits are a `T`, and the constructors
        // guarantee that nothing else writes it.
        unsafe { std::slice::from_raw_parts(self.bytes.as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedMemory<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the value is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.bytes.as_ptr().cast(), self.len) }
    }
}
