//! Memory in huge pages.

#![allow(unsafe_code)]

use std::fs::File;

use anyhow::{Context, ensure};
use memmap2::{Advice, MmapMut};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use trunkline_tests::method::FILL_BYTE;

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Since Linux 6.1. `libc` has it for some C libraries only.
const MADV_COLLAPSE: i32 = 25;

/// At least `len` filled bytes.
pub fn map_huge_pages(len: usize) -> anyhow::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(len.next_multiple_of(HUGE_PAGE_BYTES))?;
    memory.advise(Advice::HugePage).context("this kernel has no transparent huge pages")?;
    memory.fill(FILL_BYTE);
    Ok(memory)
}

/// A file in memory of at least `len` filled bytes.
pub fn create_huge_page_file(len: usize) -> anyhow::Result<File> {
    let len = len.next_multiple_of(HUGE_PAGE_BYTES);
    let file = File::from(memfd_create("limit", MemfdFlags::CLOEXEC)?);
    file.set_len(len as u64)?;
    // Only an aligned mapping collapses, so it replaces part of a larger one.
    let mut reservation = MmapMut::map_anon(len + HUGE_PAGE_BYTES)?;
    let padding = reservation.as_ptr().align_offset(HUGE_PAGE_BYTES);
    let start = reservation[padding..].as_mut_ptr();
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: The range lies within `reservation`, which nothing else uses, and is unmapped with
    // it.
    let status = unsafe {
        mmap(start.cast(), len, access, flags, &file, 0)?;
        start.write_bytes(FILL_BYTE, len);
        libc::madvise(start.cast(), len, MADV_COLLAPSE)
    };
    ensure!(status == 0, "cannot get huge pages: {}", std::io::Error::last_os_error());
    Ok(file)
}
