//! The library's only access to the clock.
//!
//! A thread of the simulator substitutes virtual time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Whether any thread has used virtual time. It saves other processes the thread-local access.
static IS_SIMULATED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The origin of this thread's virtual time, and the virtual time since then.
    static VIRTUAL_TIME: std::cell::Cell<Option<(Instant, Duration)>> =
        const { std::cell::Cell::new(None) };
}

/// Makes this thread's endpoints read `elapsed` as the time. `None` restores the system's clock.
pub fn set_virtual_time(elapsed: Option<Duration>) {
    IS_SIMULATED.store(true, Relaxed);
    let origin = VIRTUAL_TIME.get().map_or_else(Instant::now, |(origin, _)| origin);
    VIRTUAL_TIME.set(elapsed.map(|elapsed| (origin, elapsed)));
}

#[inline]
fn get_virtual_time() -> Option<(Instant, Duration)> {
    if IS_SIMULATED.load(Relaxed) { VIRTUAL_TIME.get() } else { None }
}

/// Whether this thread uses virtual time.
pub(crate) fn is_virtual() -> bool {
    get_virtual_time().is_some()
}

/// The monotonic time.
#[inline]
pub(crate) fn now() -> Instant {
    if let Some((origin, elapsed)) = get_virtual_time() {
        return origin + elapsed;
    }
    Instant::now()
}

/// A cheaper monotonic time with a resolution of milliseconds. All processes of a node share its
/// origin.
#[inline]
pub(crate) fn coarse_now() -> Duration {
    if let Some((_, elapsed)) = get_virtual_time() {
        return elapsed;
    }
    Duration::try_from(clock_gettime(ClockId::MonotonicCoarse)).unwrap_or_default()
}

/// The time since `start`, or zero if `start` is in the future.
pub(crate) fn elapsed_since(start: Instant) -> Duration {
    now().saturating_duration_since(start)
}

/// Blocks this thread for `duration`. Under virtual time it advances the clock instead.
pub(crate) fn sleep(duration: Duration) {
    if let Some((_, elapsed)) = get_virtual_time() {
        return set_virtual_time(Some(elapsed + duration));
    }
    std::thread::sleep(duration);
}
