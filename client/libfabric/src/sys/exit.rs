//! Runs code when the process exits.

/// Registers `handler` with `atexit`. Returns whether that succeeded.
pub fn register_exit_handler(handler: extern "C" fn()) -> bool {
    // SAFETY: the library is never unloaded, so the function stays valid.
    unsafe { libc::atexit(handler) == 0 }
}
