//! Hints that move a cache line between cores before it is needed.
//!
//! A line that another core has touched takes 50 to 300 ns to fetch. A stream of small messages
//! would wait that long for each; with hints the fetches overlap.
#![allow(unsafe_code)]

macro_rules! emit_prefetch {
    ($address:expr, $x86:literal, $arm:literal) => {{
        let _address = $address;
        // SAFETY: a prefetch accesses nothing and cannot fault, whatever the address.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86, in(reg) _address, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($arm, in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }};
}

/// The line at `address` will soon be read.
#[inline(always)]
pub fn for_reading<T>(address: *const T) {
    emit_prefetch!(address, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// The line at `address` will soon be written.
#[inline(always)]
pub fn for_writing<T>(address: *const T) {
    emit_prefetch!(address, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}
