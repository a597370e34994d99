//! Makes the large heap buffers that MPI transfers reachable for the service and for local ranks.
//!
//! All memory comes from glibc's `malloc`, and stays private and anonymous, so a program computes as
//! fast as without the library. [`hooks`] records the large allocations. When MPI transfers a buffer
//! in one of them, the [`arena`] *converts* the buffer's pages: it copies them into a memfd, and maps
//! that at the same addresses.
//!
//! A page is converted only while a transfer owns all of its bytes, so no concurrent write can be
//! lost. The partial pages at the ends of a buffer are copied for each transfer instead.
#![allow(unsafe_code)]

mod allocations;
mod arena;
mod directory;
mod fork;
mod hooks;
mod interface;
mod interruptions;
mod maps;
mod next;
mod pages;
mod peers;
mod policy;
mod spare;
mod stats;

use self::policy::BufferRole;
use crate::switches::Switch;

/// Smaller allocations are not recorded, and smaller buffers are not converted.
pub const MIN_BUFFER_BYTES: usize = 64 << 10;

/// Tells the allocator that MPI is about to send `len` bytes at `address`.
///
/// # Safety
/// Nothing may write those bytes during the call.
pub unsafe fn share_send_buffer(address: usize, len: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe { interface::share_buffer(address, len, BufferRole::Source) }
}

/// With `TRUNKLINE_STATS=1`, prints the allocator's counters.
pub fn print_stats(rank: i32) {
    let text = match Switch::Allocator.is_enabled() {
        false => "off (TRUNKLINE_ALLOCATOR=0)".to_owned(),
        true if !allocations::is_tracking() => "off (the program has its own allocator)".to_owned(),
        true => stats::format_counters(arena::lock_arena().get_stop_reason()),
    };
    crate::report::print_stats(rank, "allocator", text);
}
