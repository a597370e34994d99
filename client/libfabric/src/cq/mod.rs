//! A completion queue (CQ): successful entries and error entries, in the order of completion.

mod error_texts;

use std::collections::VecDeque;
use std::ffi::{CStr, c_int};

use self::error_texts::ErrorTexts;
use crate::abi::{FI_EAGAIN, FI_EAVAIL, FI_EINVAL, fi_cq_tagged_entry};
use crate::error::{ErrorCode, Result, require};
use crate::wait_signal::WaitSignal;

/// The entries of the other CQ formats are prefixes of this one.
pub type CqEntry = fi_cq_tagged_entry;

pub struct CqError {
    pub entry: CqEntry,
    pub code: ErrorCode,
    /// The bytes of a truncated message that did not fit in the buffer.
    pub overflow_bytes: usize,
    pub text: String,
}

/// Grows as needed, so it never overruns.
#[derive(Default)]
pub struct CompletionQueue {
    entries: VecDeque<CqEntry>,
    /// Each error, with the sequence number of the successful entry that follows it.
    errors: VecDeque<(u64, CqError)>,
    /// The sequence number of the first of `entries`.
    head_sequence: u64,
    is_signaled: bool,
    error_texts: ErrorTexts,
    wait_signal: Option<WaitSignal>,
}

impl CompletionQueue {
    pub fn new(wait_signal: Option<WaitSignal>) -> Self {
        Self { wait_signal, ..Self::default() }
    }

    pub fn has_wait_signal(&self) -> bool {
        self.wait_signal.is_some()
    }

    /// For `fi_trywait`. Fails with `FI_EAGAIN` if the CQ has an entry, or has been signaled.
    pub fn prepare_wait(&mut self) -> Result<()> {
        let signal = self.wait_signal.as_mut().ok_or(ErrorCode(FI_EINVAL))?;
        let is_signaled = std::mem::take(&mut self.is_signaled);
        require(self.entries.is_empty() && self.errors.is_empty() && !is_signaled, FI_EAGAIN)?;
        signal.clear();
        Ok(())
    }

    #[inline]
    fn set_wait_signal(&mut self) {
        if let Some(signal) = &mut self.wait_signal {
            signal.set();
        }
    }

    #[inline]
    pub fn push(&mut self, entry: CqEntry) {
        self.entries.push_back(entry);
        self.set_wait_signal();
    }

    pub fn push_error(&mut self, error: CqError) {
        self.errors.push_back((self.head_sequence + self.entries.len() as u64, error));
        self.set_wait_signal();
    }

    /// Passes up to `max_count` entries and their indices to `store`. Stops at the next error.
    #[inline]
    pub fn read_entries(
        &mut self,
        max_count: usize,
        mut store: impl FnMut(usize, &CqEntry),
    ) -> Result<usize> {
        let ready_count = match self.errors.front() {
            Some(&(next, _)) if next <= self.head_sequence => return Err(ErrorCode(FI_EAVAIL)),
            Some(&(next, _)) => (next - self.head_sequence) as usize,
            None if self.entries.is_empty() => return Err(ErrorCode(FI_EAGAIN)),
            None => self.entries.len(),
        };
        let count = max_count.min(ready_count);
        for index in 0..count {
            self.entries.pop_front().inspect(|entry| store(index, entry));
        }
        self.head_sequence += count as u64;
        Ok(count)
    }

    /// Removes the next error. Its text moves into the CQ, under the returned `prov_errno`.
    pub fn read_error(&mut self) -> Result<(CqError, c_int)> {
        let (_, mut error) = self.errors.pop_front().ok_or(ErrorCode(FI_EAGAIN))?;
        let prov_errno = self.error_texts.insert(std::mem::take(&mut error.text));
        Ok((error, prov_errno))
    }

    pub fn get_error_text(&self, prov_errno: c_int) -> &CStr {
        self.error_texts.get(prov_errno)
    }

    /// Makes one blocking read return without an entry, for `fi_cq_signal`.
    pub fn set_signal(&mut self) {
        self.is_signaled = true;
        self.set_wait_signal();
    }

    pub fn take_signal(&mut self) -> bool {
        std::mem::take(&mut self.is_signaled)
    }
}
