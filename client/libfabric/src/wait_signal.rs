//! The descriptor of an object that was opened with `FI_WAIT_FD`.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::abi::*;
use crate::error::{ErrorCode, Result};

/// An eventfd that is readable from the object's first event until the next `fi_trywait`.
pub struct WaitSignal {
    descriptor: OwnedFd,
    is_set: bool,
}

impl WaitSignal {
    /// Returns `None` for a `wait_obj` that the application cannot wait on itself.
    pub fn open(wait_obj: c_int) -> Result<Option<Self>> {
        match wait_obj {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => Ok(None),
            FI_WAIT_FD => eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map(|descriptor| Some(Self { descriptor, is_set: false }))
                .map_err(|errno| ErrorCode(errno.raw_os_error())),
            _ => Err(ErrorCode(FI_ENOSYS)),
        }
    }

    pub fn descriptor(&self) -> c_int {
        self.descriptor.as_raw_fd()
    }

    #[cold]
    pub fn set(&mut self) {
        if !std::mem::replace(&mut self.is_set, true) {
            // It fails only if the counter is full, and the counter is at most 1.
            let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
        }
    }

    /// Returns whether it was set.
    pub fn clear(&mut self) -> bool {
        let was_set = std::mem::take(&mut self.is_set);
        if was_set {
            // It fails only if the application has read the descriptor itself.
            let _ = rustix::io::read(&self.descriptor, &mut [0; size_of::<u64>()]);
        }
        was_set
    }
}
