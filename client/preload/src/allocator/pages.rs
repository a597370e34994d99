//! Replaces the pages behind a range of the program's addresses.
//!
//! `rustix` makes its system calls itself, so none of them reaches the library's hooks.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use rustix::io::retry_on_intr;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use trunkline_proto::shm::{HUGE_PAGE_BYTES, MemoryFile};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn to_pointer(addresses: &Range<usize>) -> *mut c_void {
    addresses.start as *mut c_void
}

/// The whole pages within `addresses`.
pub fn shrink_to_pages(addresses: &Range<usize>) -> Range<usize> {
    let page_bytes = rustix::param::page_size();
    let start = addresses.start.next_multiple_of(page_bytes);
    start..start.max(addresses.end - addresses.end % page_bytes)
}

/// The pages that contain a byte of `addresses`.
pub fn expand_to_pages(addresses: &Range<usize>) -> Range<usize> {
    let page_bytes = rustix::param::page_size();
    addresses.start - addresses.start % page_bytes..addresses.end.next_multiple_of(page_bytes)
}

/// The addresses that are in both ranges.
pub fn intersect_ranges(first: &Range<usize>, second: &Range<usize>) -> Range<usize> {
    first.start.max(second.start)..first.end.min(second.end)
}

/// Splits `addresses` at the boundaries of huge pages.
pub fn split_into_chunks(addresses: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    (addresses.start - addresses.start % HUGE_PAGE_BYTES..addresses.end)
        .step_by(HUGE_PAGE_BYTES)
        .map(move |start| intersect_ranges(&(start..start + HUGE_PAGE_BYTES), &addresses))
}

/// # Safety
/// `addresses` must be readable, and nothing may write there during the call.
pub unsafe fn is_zero(addresses: &Range<usize>) -> bool {
    // SAFETY: guaranteed by the caller.
    let bytes =
        unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) };
    bytes.iter().all(|&byte| byte == 0)
}

/// Copies the bytes at `addresses` to `offset` in `file`.
///
/// # Safety
/// `addresses` must be readable.
pub unsafe fn copy_to_file(
    addresses: &Range<usize>,
    file: &MemoryFile,
    offset: u64,
) -> io::Result<()> {
    // SAFETY: guaranteed by the caller. Only the kernel reads the slice.
    let bytes =
        unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) };
    check_len(retry_on_intr(|| rustix::io::pwrite(file, bytes, offset))?, addresses)
}

/// Copies from `offset` in `file` to `addresses`.
///
/// # Safety
/// The caller must own the bytes at `addresses`.
pub unsafe fn copy_from_file(
    addresses: &Range<usize>,
    file: &MemoryFile,
    offset: u64,
) -> io::Result<()> {
    // SAFETY: guaranteed by the caller.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(addresses.start as *mut u8, addresses.len()) };
    check_len(retry_on_intr(|| rustix::io::pread(file, &mut *bytes, offset))?, addresses)
}

fn check_len(copied_bytes: usize, addresses: &Range<usize>) -> io::Result<()> {
    if copied_bytes == addresses.len() { Ok(()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
}

/// Moves the pages at `addresses`, which lie within one huge page, to `offset` in `file`. A
/// concurrent reader sees the same bytes throughout.
///
/// # Safety
/// They must be private pages of an allocation, and nothing may write them during the call.
pub unsafe fn move_to_file(
    addresses: &Range<usize>,
    file: &MemoryFile,
    offset: u64,
) -> io::Result<()> {
    let (pointer, len) = (to_pointer(addresses), addresses.len());
    if len == HUGE_PAGE_BYTES
        && let Ok(alias) = file.map(offset, len, None)
    {
        alias.prefer_huge_pages();
    }
    let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
    // SAFETY: the new pages have the contents of those that they replace.
    unsafe {
        copy_to_file(addresses, file, offset)?;
        mm::mmap(pointer, len, READ_WRITE, flags, file, offset)?;
        // A child of a raw `clone`, which runs no fork handler, must not write the parent's memory.
        let _ = mm::madvise(pointer, len, Advice::LinuxDontFork);
    }
    Ok(())
}

/// Replaces converted pages with a copy-on-write mapping of the same pages, and has the kernel copy
/// them. Unlike with a [`PrivateCopy`], no concurrent write is lost.
///
/// # Safety
/// `addresses` must be a shared mapping of `offset` in `file`, with `protection`.
pub unsafe fn detach_from_file(
    addresses: &Range<usize>,
    protection: MprotectFlags,
    file: &MemoryFile,
    offset: u64,
) -> io::Result<()> {
    let (pointer, len) = (to_pointer(addresses), addresses.len());
    // `POPULATE` takes a write fault on each page of a private, writable mapping.
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::POPULATE;
    // SAFETY: the new pages have the contents of those that they replace.
    unsafe {
        mm::mmap(pointer, len, READ_WRITE, flags, file, offset)?;
        Ok(mm::mprotect(pointer, len, protection)?)
    }
}

/// Replaces converted pages with untouched private ones.
///
/// # Safety
/// Their contents must no longer be needed.
pub unsafe fn discard_pages(addresses: &Range<usize>) -> io::Result<()> {
    let (pointer, len) = (to_pointer(addresses), addresses.len());
    // SAFETY: guaranteed by the caller.
    unsafe {
        // Unlike `fallocate`, this frees the memfd's pages even if its descriptor has been closed.
        let _ = mm::madvise(pointer, len, Advice::LinuxRemove);
        mm::mmap_anonymous(pointer, len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED)?;
    }
    Ok(())
}

/// A private copy of converted pages, which can take their place.
pub struct PrivateCopy {
    pointer: *mut c_void,
    addresses: Range<usize>,
}

impl PrivateCopy {
    /// # Safety
    /// `addresses` must be converted pages that are mapped with `protection`.
    pub unsafe fn new(addresses: Range<usize>, protection: MprotectFlags) -> io::Result<Self> {
        let (original, len) = (to_pointer(&addresses), addresses.len());
        // SAFETY: the copy is a fresh mapping, and the original is readable while it is copied.
        unsafe {
            let pointer = mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE)?;
            let copy = Self { pointer, addresses };
            let _ = mm::madvise(pointer, len, Advice::LinuxPopulateWrite);
            mm::mprotect(original, len, protection | MprotectFlags::READ)?;
            pointer.copy_from_nonoverlapping(original, len);
            mm::mprotect(original, len, protection)?;
            mm::mprotect(pointer, len, protection)?;
            Ok(copy)
        }
    }

    /// Maps the copy at the addresses of the original.
    ///
    /// # Safety
    /// The original must not have been written since the copy was made.
    pub unsafe fn replace_original(self) -> io::Result<()> {
        let (target, len) = (to_pointer(&self.addresses), self.addresses.len());
        // SAFETY: guaranteed by the caller.
        unsafe { mm::mremap_fixed(self.pointer, len, len, MremapFlags::MAYMOVE, target) }?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for PrivateCopy {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        let _ = unsafe { mm::munmap(self.pointer, self.addresses.len()) };
    }
}
