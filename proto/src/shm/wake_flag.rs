//! The futex on which an endpoint sleeps.
//!
//! The sleeper arms its flag, polls for work once more, and sleeps. Whoever gives it work calls
//! `wake` afterwards. A fence on each side makes one of them see the other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

#[cfg(not(loom))]
use rustix::thread::futex;

use super::sync::{AtomicU32, fence};

const DISARMED: u32 = 0;
const ARMED: u32 = 1;
/// Disarmed by a wake-up.
const WOKEN: u32 = 2;

/// Wakes one endpoint. That costs one load unless the endpoint sleeps.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[derive(Default)]
#[repr(transparent)]
pub struct WakeFlag(AtomicU32);

impl WakeFlag {
    /// Requests a wake-up. Poll for work after this.
    pub fn arm(&self) {
        self.0.store(ARMED, Relaxed);
        // Pairs with the fence in `wake`.
        fence(SeqCst);
    }

    /// Cancels the request.
    pub fn disarm(&self) {
        self.0.store(DISARMED, Relaxed);
    }

    /// Whether a wake-up has been requested and has not happened.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.0.load(Relaxed) == ARMED
    }

    /// Sleeps while the flag is armed, for at most `timeout`. May return early.
    #[cfg(not(loom))]
    pub fn sleep(&self, timeout: std::time::Duration) {
        let _ =
            futex::wait(&self.0, futex::Flags::empty(), ARMED, timeout.try_into().ok().as_ref());
    }

    /// Blocks until the next wake-up, whether or not the flag is armed now. Only one thread may
    /// call this.
    #[cfg(not(loom))]
    pub fn wait_for_wake(&self) {
        loop {
            let state = self.0.load(SeqCst);
            if state == WOKEN || futex::wait(&self.0, futex::Flags::empty(), state, None).is_ok() {
                let _ = self.0.compare_exchange(WOKEN, DISARMED, SeqCst, SeqCst);
                return;
            }
        }
    }

    /// Wakes the owner, which then sees what was written before this call.
    #[inline]
    pub fn wake(&self) {
        // Pairs with the fence in `arm`.
        fence(SeqCst);
        self.wake_unfenced();
    }

    /// Wakes without waiting for earlier writes to leave the core, which would halve a stream's
    /// rate. It misses a sleeper that arms in those nanoseconds, so one that can be woken this way
    /// keeps its first sleep short and then polls again.
    #[inline]
    pub fn wake_unfenced(&self) {
        compiler_fence(SeqCst);
        if self.is_armed() {
            self.wake_sleepers();
        }
    }

    #[cold]
    fn wake_sleepers(&self) {
        if self.0.swap(WOKEN, SeqCst) == ARMED {
            #[cfg(not(loom))]
            let _ = futex::wake(&self.0, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}
