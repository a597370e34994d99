//! Mapped ranges of a memfd, and references that keep them mapped.
#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zerocopy::FromBytes;

use super::Bytes;

/// The size of a transparent huge page. Mappings keep their file offset's alignment to it.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Counts a mapping against a quota. It is dropped when the range has been unmapped.
pub type MappingCharge = Box<dyn Send + Sync>;

struct Mapping {
    start: *mut u8,
    len: usize,
    _charge: Option<MappingCharge>,
}

// SAFETY: it only owns an address range, which any thread may unmap.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives no access to the memory.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every reference into it held this mapping.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

/// Reserves `len` bytes of address space. A range that can hold a huge page gets the alignment that
/// `file_offset` has to one. Both values are multiples of the page size.
fn reserve_address_range(file_offset: u64, len: usize) -> io::Result<*mut u8> {
    let padding = if len < HUGE_PAGE_BYTES { 0 } else { HUGE_PAGE_BYTES };
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: a fresh mapping at an address that the kernel picks.
    let base = unsafe { mm::mmap_anonymous(null_mut(), len + padding, ProtFlags::empty(), flags) }?;
    let leading_len = (file_offset as usize).wrapping_sub(base.addr()) % padding.max(1);
    for (offset, len) in [(0, leading_len), (leading_len + len, padding - leading_len)] {
        if len > 0 {
            // SAFETY: it is a part of the range just reserved, to which nothing refers.
            let _ = unsafe { mm::munmap(base.wrapping_byte_add(offset), len) };
        }
    }
    Ok(base.wrapping_byte_add(leading_len).cast())
}

/// A reference into shared memory, which stays mapped until the last one is dropped.
pub struct Shared<T: ?Sized> {
    target: NonNull<T>,
    mapping: Arc<Mapping>,
}

// SAFETY: it gives only `&T`, like `Arc`.
unsafe impl<T: ?Sized + Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized + Sync> Sync for Shared<T> {}

impl Shared<Bytes> {
    /// Maps a range of a memfd that is sealed against shrinking, so that no access can fault.
    pub(super) fn map(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        charge: Option<MappingCharge>,
    ) -> io::Result<Self> {
        let page_bytes = rustix::param::page_size();
        let page_offset = offset as usize % page_bytes;
        let file_offset = offset - page_offset as u64;
        let mapped_len = (page_offset + len).next_multiple_of(page_bytes);
        let start = reserve_address_range(file_offset, mapped_len)?;
        let mapping = Arc::new(Mapping { start, len: mapped_len, _charge: charge });
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces the range just reserved, which `mapping` keeps.
        let bytes = unsafe {
            mm::mmap(start.cast(), mapped_len, access, flags, file, file_offset)?;
            Bytes::from_raw(start.add(page_offset), len)
        };
        Ok(Self { target: bytes.into(), mapping })
    }

    /// Keeps it out of core dumps, which would fill in every hole.
    pub(super) fn exclude_from_dumps(self) -> io::Result<Self> {
        // SAFETY: the range is mapped, and the advice changes no contents.
        unsafe { mm::madvise(self.mapping.start.cast(), self.mapping.len, Advice::LinuxDontDump) }?;
        Ok(self)
    }

    /// Backs whole huge pages of it with huge pages where the kernel can, which allocates them.
    pub fn prefer_huge_pages(&self) {
        const MADV_COLLAPSE: libc::c_int = 25;
        for offset in (0..self.len()).step_by(HUGE_PAGE_BYTES) {
            // The kernel collapses only a range that has a page already.
            // SAFETY: the byte is mapped. A volatile read cannot be optimised away.
            unsafe { self.as_ptr().add(offset).read_volatile() };
        }
        // SAFETY: the range is mapped, and the advice changes no contents. Small pages work too,
        // so a refusal is no error.
        unsafe { libc::madvise(self.as_ptr().cast(), self.len(), MADV_COLLAPSE) };
    }

    /// The structure at `offset`. `T` must hold only atomics and [`Bytes`].
    pub(super) fn cast<T: FromBytes + Sync>(&self, offset: usize) -> Shared<T> {
        self.cast_slice(offset, 1).project(|slice| &slice[0])
    }

    /// The `count` structures at `offset`. `T` must hold only atomics and [`Bytes`].
    pub(super) fn cast_slice<T: FromBytes + Sync>(
        &self,
        offset: usize,
        count: usize,
    ) -> Shared<[T]> {
        let first_element = self.slice(offset, count * size_of::<T>()).as_ptr().cast::<T>();
        assert!(first_element.is_aligned());
        self.project(|_| {
            // SAFETY: the range is mapped and aligned, any bits are a `T`, and all of a `T` may
            // change behind a shared reference.
            unsafe { std::slice::from_raw_parts(first_element, count) }
        })
    }
}

impl<T: ?Sized> Shared<T> {
    /// A reference to a part of it.
    pub fn project<Part: ?Sized>(&self, part: impl FnOnce(&T) -> &Part) -> Shared<Part> {
        Shared { target: part(self).into(), mapping: self.mapping.clone() }
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        self.project(|value| value)
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `target` came from a reference into `mapping`, which is still mapped.
        unsafe { self.target.as_ref() }
    }
}
