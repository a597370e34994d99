//! The environment variables that turn the library's parts on and off.
#![allow(unsafe_code)]

use std::ffi::CStr;

#[derive(Debug, Clone, Copy)]
pub enum Switch {
    Allocator,
    Collectives,
    Stats,
}

impl Switch {
    /// Reads the variable on each call. It does not allocate, so `malloc` may call it.
    pub fn is_enabled(self) -> bool {
        let (name, default) = match self {
            Self::Allocator => (c"TRUNKLINE_ALLOCATOR", true),
            Self::Collectives => (c"TRUNKLINE_COLLECTIVES", true),
            Self::Stats => (c"TRUNKLINE_STATS", false),
        };
        // SAFETY: `getenv` returns null or a C string, which is used before this call returns.
        let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|v| CStr::from_ptr(v)) };
        match value.map(CStr::to_bytes) {
            Some(b"0") => false,
            Some(b"1") => true,
            // `trunkline exec` has rejected any other value of the first two.
            _ => default,
        }
    }
}
