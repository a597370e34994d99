//! The system calls that behave differently on converted pages, or can be made faster by them.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use libc::{MAP_FAILED, iovec, off_t, pid_t};

use super::{preserve_errno, set_errno};
use crate::allocator::allocations::is_tracking;
use crate::allocator::arena::{has_blocks, lock_arena, may_overlap_block};
use crate::allocator::{MIN_BUFFER_BYTES, next, peers};

const MADV_DONTNEED_LOCKED: c_int = 24;
const MADV_GUARD_INSTALL: c_int = 102;

/// The pages that a system call affects, unless it rejects its arguments or none of them is converted.
fn find_affected_pages(address: *mut c_void, len: usize) -> Option<Range<usize>> {
    let page_bytes = has_blocks().then(rustix::param::page_size)?;
    let end = address.addr().checked_add(len)?.checked_next_multiple_of(page_bytes)?;
    (address.addr().is_multiple_of(page_bytes) && len > 0)
        .then_some(address.addr()..end)
        .filter(may_overlap_block)
}

/// Makes the affected pages private again. Sets `errno` and returns false if that fails.
///
/// # Safety
/// Nothing may write them during the call.
unsafe fn restore_pages(address: *mut c_void, len: usize) -> bool {
    let Some(pages) = find_affected_pages(address, len) else { return true };
    // SAFETY: guaranteed by the caller.
    let is_restored = preserve_errno(|| unsafe { lock_arena().restore_pages(&pages) }.is_ok());
    if !is_restored {
        set_errno(libc::ENOMEM);
    }
    is_restored
}

/// Defines `mmap` under each of its names.
macro_rules! define_mmap {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            address: *mut c_void,
            len: usize,
            protection: c_int,
            flags: c_int,
            descriptor: c_int,
            offset: off_t,
        ) -> *mut c_void {
            // SAFETY: guaranteed by the caller, who replaces the pages.
            unsafe {
                if flags & libc::MAP_FIXED != 0 && !restore_pages(address, len) {
                    return MAP_FAILED;
                }
                next::mmap(address, len, protection, flags, descriptor, offset)
            }
        }
    )*};
}

define_mmap!(mmap, mmap64);

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(address: *mut c_void, len: usize) -> c_int {
    // SAFETY: guaranteed by the caller, who removes the pages.
    unsafe { if restore_pages(address, len) { next::munmap(address, len) } else { -1 } }
}

/// The C function is variadic. Linux's 64-bit calling conventions pass `new_address` in the same
/// register either way.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    address: *mut c_void,
    old_len: usize,
    new_len: usize,
    flags: c_int,
    new_address: *mut c_void,
) -> *mut c_void {
    // SAFETY: guaranteed by the caller, who moves or replaces the pages.
    unsafe {
        let is_fixed = flags & libc::MREMAP_FIXED != 0;
        if !restore_pages(address, old_len) || is_fixed && !restore_pages(new_address, new_len) {
            return MAP_FAILED;
        }
        next::mremap(address, old_len, new_len, flags, new_address)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(address: *mut c_void, len: usize, advice: c_int) -> c_int {
    // Shared pages would keep their contents, or reject the advice.
    let needs_private_pages = matches!(
        advice,
        libc::MADV_DONTNEED
            | libc::MADV_FREE
            | libc::MADV_REMOVE
            | libc::MADV_WIPEONFORK
            | MADV_DONTNEED_LOCKED
            | MADV_GUARD_INSTALL
    );
    // SAFETY: guaranteed by the caller, who gives up the contents of the pages.
    unsafe {
        if needs_private_pages && !restore_pages(address, len) {
            return -1;
        }
        next::madvise(address, len, advice)
    }
}

/// Open MPI and MPICH read a large message from a rank on the same node with this call.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_readv(
    pid: pid_t,
    local: *const iovec,
    local_count: usize,
    remote: *const iovec,
    remote_count: usize,
    flags: usize,
) -> isize {
    // SAFETY: the caller passes that many vectors, and the local ones are writable.
    unsafe {
        if (local_count, remote_count, flags) == (1, 1, 0)
            && is_tracking()
            && let (Some(destination), Some(source)) = (local.as_ref(), remote.as_ref())
            && let (start, len @ MIN_BUFFER_BYTES..) = (source.iov_base.addr(), source.iov_len)
            && let Some(end) = start.checked_add(len).filter(|_| destination.iov_len == len)
            && preserve_errno(|| {
                peers::read_peer_memory(pid, start..end, destination.iov_base.cast())
            })
            .is_some()
        {
            return len as isize;
        }
        next::process_vm_readv(pid, local, local_count, remote, remote_count, flags)
    }
}
