//! The `fi_control` commands that describe the wait object of a CQ, a counter or an EQ.

use std::ffi::c_int;

use crate::abi::*;
use crate::error::Result;
use crate::wait_signal::WaitSignal;

pub(super) struct WaitObject {
    kind: c_int,
    /// That of the object's [`WaitSignal`].
    descriptor: Option<c_int>,
}

impl WaitObject {
    pub(super) fn open(kind: c_int) -> Result<(Self, Option<WaitSignal>)> {
        let signal = WaitSignal::open(kind)?;
        Ok((Self { kind, descriptor: signal.as_ref().map(WaitSignal::descriptor) }, signal))
    }

    /// # Safety
    /// The API contract, by which the argument of both commands is an `int`.
    pub(super) unsafe fn run_command(&self, command: c_int, argument: Pointer) -> c_int {
        let value = match (command, self.descriptor) {
            (FI_GETWAITOBJ, _) => self.kind,
            (FI_GETWAIT, Some(descriptor)) => descriptor,
            (FI_GETWAIT, None) => return -FI_ENODATA,
            _ => return -FI_ENOSYS,
        };
        // SAFETY: guaranteed by the caller.
        unsafe { *argument.cast() = value };
        0
    }
}
