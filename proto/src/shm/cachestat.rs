//! Counting the pages that a range of a memfd has, without allocating any.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The same on every architecture, since Linux 6.5.
const SYS_CACHESTAT: libc::c_long = 451;

/// The pages under `len` bytes at `offset`, whether they are in memory or in swap.
///
/// `mincore` and `SEEK_HOLE` are unsuitable: both take a page that is allocated but not yet written
/// for a hole, and the second waits for a lock that the file's other users can hold.
pub(super) fn count_pages(file: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<u64> {
    let (range, mut counts) = ([offset, len], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`.
    let result = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
    };
    let [cached_pages, _dirty_pages, _writeback_pages, evicted_pages, _recently_evicted_pages] =
        counts;
    if result == 0 { Ok(cached_pages + evicted_pages) } else { Err(io::Error::last_os_error()) }
}
