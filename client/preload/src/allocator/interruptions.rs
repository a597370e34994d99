//! Keeps signal handlers and cancellation from interrupting a thread that holds the arena's lock.
//!
//! A handler that calls `fork` or `munmap` would wait for its own thread. And the arena reads files
//! within functions that are not cancellation points, such as `realloc`.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use libc::sigset_t;

const PTHREAD_CANCEL_DISABLE: c_int = 1;
/// The kernel ends the process if a thread raises one of these while it is blocked.
const SYNCHRONOUS_SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous_state: *mut c_int) -> c_int;
}

/// Defers this thread's asynchronous signals and its cancellation until it is dropped.
pub struct InterruptionGuard {
    previous_mask: sigset_t,
    previous_cancel_state: c_int,
}

impl InterruptionGuard {
    pub fn new() -> Self {
        let (mut mask, mut previous_mask) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        let mut previous_cancel_state = 0;
        // SAFETY: all pointers are to locals, and zeros are a valid `sigset_t`.
        unsafe {
            libc::sigfillset(mask.as_mut_ptr());
            for signal in SYNCHRONOUS_SIGNALS {
                libc::sigdelset(mask.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, mask.as_ptr(), previous_mask.as_mut_ptr());
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &raw mut previous_cancel_state);
            Self { previous_mask: previous_mask.assume_init(), previous_cancel_state }
        }
    }
}

impl Drop for InterruptionGuard {
    fn drop(&mut self) {
        // SAFETY: both values are this thread's earlier ones, and glibc accepts the null pointers.
        unsafe {
            pthread_setcancelstate(self.previous_cancel_state, null_mut());
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.previous_mask, null_mut());
        }
    }
}
