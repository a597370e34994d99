//! A domain's lock, which data calls bypass while the application serializes them.
//!
//! Control calls are thread safe under every threading model, so one may overlap a data call that
//! has bypassed the mutex. Each sets its own flag and then reads the other's. The control call pays
//! for the fence that both need, with `membarrier`, so a data call has only plain loads and stores.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::abi::FI_EOTHER;
use crate::error::{ErrorCode, Result, require};

/// libfabric's two classes of calls, as fi_domain(3) lists them.
#[derive(Debug, Clone, Copy)]
pub enum CallClass {
    /// Opens, binds, configures or closes an object, or changes an AV or MR.
    Control,
    /// Starts or cancels a transfer, or reads a CQ or counter.
    Data,
}

pub struct DomainLock<T> {
    /// Holds whether data calls must take the mutex permanently.
    mutex: Mutex<bool>,
    /// Whether data calls must take the mutex now. It is written under the mutex.
    is_mutex_required: AtomicBool,
    /// Whether a data call is running without the mutex.
    is_bypassed: AtomicBool,
    /// Stays set after a panic, which may have left `value` inconsistent.
    is_entered: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value. The mutex orders its holders, the precondition of
// `new` orders the calls that bypass it, and `block_bypass` orders those two groups.
unsafe impl<T: Send> Sync for DomainLock<T> {}

/// Marks a data call that runs without the mutex.
struct BypassGuard<'a>(&'a AtomicBool);

impl Drop for BypassGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl<T> DomainLock<T> {
    /// # Safety
    /// If `are_data_calls_serialized`, no two threads may be in [`run_data_call`](Self::run_data_call) at once until
    /// [`disable_bypass`](Self::disable_bypass) has been called.
    pub unsafe fn new(value: T, are_data_calls_serialized: bool) -> Self {
        let is_bypass_disabled = !are_data_calls_serialized
            || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err();
        Self {
            mutex: Mutex::new(is_bypass_disabled),
            is_mutex_required: is_bypass_disabled.into(),
            is_bypassed: false.into(),
            is_entered: false.into(),
            value: UnsafeCell::new(value),
        }
    }

    /// Makes data calls take the mutex from now on.
    pub fn disable_bypass(&self) -> Result<()> {
        *self.block_bypass()? = true;
        Ok(())
    }

    /// Runs `body` for a data call. Fails with `FI_EOTHER` if an earlier call panicked.
    #[inline(always)]
    pub fn run_data_call<R>(&self, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let bypass = self.try_bypass();
        let _guard = if bypass.is_none() { Some(self.lock_mutex()) } else { None };
        // SAFETY: this thread holds the bypass or the mutex, and no call bypasses a held mutex.
        unsafe { self.run_exclusively(body) }
    }

    /// Like [`run_data_call`](Self::run_data_call), for a control call.
    pub fn run_control_call<R>(&self, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let is_bypass_disabled = self.block_bypass()?;
        // SAFETY: this thread holds the mutex, and no data call is bypassing it.
        let result = unsafe { self.run_exclusively(body) };
        self.is_mutex_required.store(*is_bypass_disabled, Release);
        result
    }

    #[inline(always)]
    pub fn run_call<R>(
        &self,
        class: CallClass,
        body: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        match class {
            CallClass::Control => self.run_control_call(body),
            CallClass::Data => self.run_data_call(body),
        }
    }

    #[inline(always)]
    fn try_bypass(&self) -> Option<BypassGuard<'_>> {
        if self.is_mutex_required.load(Relaxed) {
            return None;
        }
        self.is_bypassed.store(true, Relaxed);
        let guard = BypassGuard(&self.is_bypassed);
        // Pairs with the `membarrier` in `block_bypass`.
        compiler_fence(SeqCst);
        if self.is_mutex_required.load(Acquire) { None } else { Some(guard) }
    }

    /// Takes the mutex, makes data calls take it too, and waits for one that has bypassed it.
    fn block_bypass(&self) -> Result<MutexGuard<'_, bool>> {
        let is_bypass_disabled = self.lock_mutex();
        if !*is_bypass_disabled {
            self.is_mutex_required.store(true, Relaxed);
            membarrier(MembarrierCommand::PrivateExpedited).or(Err(ErrorCode(FI_EOTHER)))?;
            while self.is_bypassed.load(Acquire) {
                std::thread::yield_now();
            }
        }
        Ok(is_bypass_disabled)
    }

    #[inline]
    fn lock_mutex(&self) -> MutexGuard<'_, bool> {
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// No other thread may be in this function.
    #[inline(always)]
    unsafe fn run_exclusively<R>(&self, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        require(!self.is_entered.load(Relaxed), FI_EOTHER)?;
        self.is_entered.store(true, Relaxed);
        // SAFETY: no other thread is in here, and this one was not.
        let result = body(unsafe { &mut *self.value.get() });
        self.is_entered.store(false, Relaxed);
        result
    }
}
