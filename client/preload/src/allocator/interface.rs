//! The functions through which the process's endpoints use the arena. The provider is a separate
//! library, so they are exported as one C symbol.

use std::ffi::c_int;
use std::os::fd::IntoRawFd;

use trunkline::raw::ArenaInterface;

use super::MIN_BUFFER_BYTES;
use super::allocations::is_tracking;
use super::arena::{has_blocks, lock_arena};
use super::policy::BufferRole;
use crate::report::print_line;

#[unsafe(no_mangle)]
static TRUNKLINE_ARENA_2: ArenaInterface = ArenaInterface {
    open_descriptor,
    share_source,
    share_destination,
    export_buffer,
    import_buffer,
    get_retired_extent,
    detach_buffer,
    release_lease,
};

/// # Safety
/// Nothing may write the `len` bytes at `address` during the call.
pub unsafe fn share_buffer(address: usize, len: usize, role: BufferRole) {
    if len >= MIN_BUFFER_BYTES
        && is_tracking()
        && let Some(end) = address.checked_add(len)
    {
        // SAFETY: guaranteed by the caller.
        unsafe { lock_arena().share_buffer(&(address..end), role) }
    }
}

extern "C" fn open_descriptor() -> c_int {
    let descriptor = is_tracking().then(|| lock_arena().duplicate_descriptor().ok());
    descriptor.flatten().map_or(-1, IntoRawFd::into_raw_fd)
}

unsafe extern "C" fn share_source(address: usize, len: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe { share_buffer(address, len, BufferRole::Source) }
}

unsafe extern "C" fn share_destination(address: usize, len: usize) -> bool {
    // SAFETY: guaranteed by the caller.
    unsafe { share_buffer(address, len, BufferRole::Destination) };
    has_blocks() && lock_arena().is_converted(&(address..address + len))
}

unsafe extern "C" fn export_buffer(address: usize, len: usize) -> u64 {
    // SAFETY: guaranteed by the caller.
    let offset =
        has_blocks().then(|| unsafe { lock_arena().export_buffer(&(address..address + len)) });
    offset.flatten().unwrap_or(0)
}

unsafe extern "C" fn import_buffer(address: usize, len: usize) -> bool {
    // SAFETY: guaranteed by the caller.
    unsafe { lock_arena().import_buffer(&(address..address + len)) }.is_some()
}

extern "C" fn detach_buffer(address: usize, len: usize) -> u64 {
    let result = lock_arena().detach_buffer(&(address..address + len));
    let lease_id = result.unwrap_or_else(|error| {
        // Otherwise a transfer could overwrite the program's data, or deliver other bytes.
        print_line(format_args!(
            "cannot detach the {len} bytes at {address:#x} from an unfinished transfer: {error}; \
             set TRUNKLINE_ALLOCATOR=0"
        ));
        std::process::abort()
    });
    lease_id.unwrap_or(0)
}

extern "C" fn release_lease(id: u64) {
    lock_arena().release_lease(id);
}

extern "C" fn get_retired_extent(cursor: &mut u64, bounds: &mut [u64; 2]) -> bool {
    let extent = lock_arena().get_retired_extent(cursor);
    extent.map(|extent| *bounds = [extent.start, extent.end]).is_some()
}
