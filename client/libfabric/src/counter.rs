//! A completion counter (`fid_cntr`).

use crate::abi::{FI_EAGAIN, FI_EINVAL};
use crate::error::{ErrorCode, Result, require};
use crate::wait_signal::WaitSignal;

pub struct Counter {
    success_count: u64,
    error_count: u64,
    wait_signal: Option<WaitSignal>,
}

impl Counter {
    pub fn new(wait_signal: Option<WaitSignal>) -> Self {
        Self { success_count: 0, error_count: 0, wait_signal }
    }

    /// The count of failed operations if `is_error`, and otherwise of successful ones.
    #[inline]
    pub fn get_count(&self, is_error: bool) -> u64 {
        if is_error { self.error_count } else { self.success_count }
    }

    #[inline]
    pub fn set_count(&mut self, is_error: bool, value: u64) {
        *if is_error { &mut self.error_count } else { &mut self.success_count } = value;
        if let Some(signal) = &mut self.wait_signal {
            signal.set();
        }
    }

    #[inline]
    pub fn add_count(&mut self, is_error: bool, increment: u64) {
        self.set_count(is_error, self.get_count(is_error).wrapping_add(increment));
    }

    pub fn has_wait_signal(&self) -> bool {
        self.wait_signal.is_some()
    }

    /// For `fi_trywait`. Fails with `FI_EAGAIN` if a count has changed since the previous call.
    pub fn prepare_wait(&mut self) -> Result<()> {
        require(!self.wait_signal.as_mut().ok_or(ErrorCode(FI_EINVAL))?.clear(), FI_EAGAIN)
    }
}
