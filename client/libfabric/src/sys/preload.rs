//! The library of `trunkline exec`, which knows whether the current MPI call blocks.
//!
//! `client/preload/src/mpi/wait/provider.rs` defines these functions.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::LazyLock;
use std::time::Duration;

use trunkline::raw::Sleeper;

type SelectPause = extern "C" fn(bool, u32, u32) -> u32;
type Sleep = extern "C" fn(*const u32, u32, u64);

static FUNCTIONS: LazyLock<Option<(SelectPause, Sleep)>> = LazyLock::new(|| {
    // SAFETY: a preloaded library stays loaded, and its functions have these signatures.
    unsafe {
        let select_pause =
            libc::dlsym(libc::RTLD_DEFAULT, c"trunkline_preload_select_pause".as_ptr());
        let sleep = libc::dlsym(libc::RTLD_DEFAULT, c"trunkline_preload_sleep".as_ptr());
        transmute::<*mut c_void, Option<SelectPause>>(select_pause)
            .zip(transmute::<*mut c_void, Option<Sleep>>(sleep))
    }
});

type GetBlockingCall = extern "C" fn() -> u64;

static GET_BLOCKING_CALL: LazyLock<Option<GetBlockingCall>> = LazyLock::new(|| {
    // SAFETY: a preloaded library stays loaded, and its function has this signature.
    unsafe {
        let name = c"trunkline_preload_get_blocking_call";
        transmute::<*mut c_void, Option<GetBlockingCall>>(libc::dlsym(
            libc::RTLD_DEFAULT,
            name.as_ptr(),
        ))
    }
});

/// The number of this thread's current MPI call, if that is known to block.
pub fn get_blocking_call() -> Option<u64> {
    GET_BLOCKING_CALL.map(|get_call| get_call()).filter(|number| *number != 0)
}

/// The pauses that the current MPI call allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AllowedPause {
    /// The call blocks, or is unknown.
    Any,
    NoSleep,
    /// It blocks, and the node's other ranks will end a [`sleep_long`] when they send.
    LongSleep,
}

/// Reports a poll, which stands for `pass_count` passes of the MPI library's progress engine.
#[inline]
pub fn select_pause(has_progress: bool, pass_count: u32, ranks_per_cpu: u32) -> AllowedPause {
    match FUNCTIONS.map(|(select_pause, _)| select_pause(has_progress, pass_count, ranks_per_cpu)) {
        Some(1) => AllowedPause::NoSleep,
        Some(2) => AllowedPause::LongSleep,
        _ => AllowedPause::Any,
    }
}

/// Takes the long sleep, or declines it if there is no prepared `sleeper`.
pub fn sleep_long(sleeper: Option<&Sleeper>, timeout: Duration) {
    let Some((_, sleep)) = *FUNCTIONS else { return };
    let futex = sleeper.map_or(std::ptr::null(), Sleeper::get_futex_address);
    // SAFETY: it is an atomic integer that `sleeper` keeps mapped.
    let value = sleeper.map_or(0, |_| unsafe { futex.read_volatile() });
    let futex = if sleeper.is_some_and(Sleeper::is_armed) { futex } else { std::ptr::null() };
    sleep(futex, value, timeout.as_nanos().try_into().unwrap_or(u64::MAX));
}
