//! Keeps the MPI library's operations moving while a rank waits in one of Trunkline's collectives.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::time::{Duration, Instant};

use trunkline::raw::{ForeignProgress, Sleeper};

use super::calls::{CallKind, get_doorbell_if_passive, ring_doorbell, run_without_ringing};
use super::doorbell::{FutexWait, wait_on_futexes};
use super::provider::{
    QUIET_PERIOD, SHARED_CPU_QUIET_PERIOD, SleepRequest, sleep_in_provider, take_provider_progress,
};
use crate::mpi::library::Library;

/// A short sleep lasts this long for each rank that shares the CPU, as in the provider.
const SLEEP_PER_RANK: Duration = Duration::from_micros(16);
/// The doorbell can be missed only when it is first armed, so sleeps can grow fast.
const SLEEP_GROWTH: u32 = 32;
/// A passive rank polls the MPI library after one yield in this many.
const YIELDS_PER_POLL: u32 = 16;
/// A rank that never has to wait polls the MPI library in one collective of this many.
const COLLECTIVES_PER_POLL: u32 = 256;

struct WaitState {
    is_in_collective: Cell<bool>,
    collective_count: Cell<u32>,
    yield_count: Cell<u32>,
    /// When this collective first wanted to sleep.
    start: Cell<Option<Instant>>,
    /// When the doorbell last ended a sleep, or the provider last had work.
    last_activity: Cell<Option<Instant>>,
}

thread_local! {
    static STATE: WaitState = const {
        WaitState {
            is_in_collective: Cell::new(false),
            collective_count: Cell::new(0),
            yield_count: Cell::new(0),
            start: Cell::new(None),
            last_activity: Cell::new(None),
        }
    };
}

/// Returns the new value.
#[inline]
fn increment_counter(counter: &Cell<u32>) -> u32 {
    counter.set(counter.get().wrapping_add(1));
    counter.get()
}

fn is_in_collective() -> bool {
    STATE.with(|state| state.is_in_collective.get())
}

/// The wait policy of the collectives' endpoint.
pub struct CollectiveWait;

impl CollectiveWait {
    /// Runs `collective`. Outside of this call, the endpoint's waits do not call the MPI library.
    #[inline]
    pub fn run<T>(collective: impl FnOnce() -> T) -> T {
        let collective_count = STATE.with(|state| {
            state.is_in_collective.set(true);
            state.yield_count.set(0);
            state.start.set(None);
            increment_counter(&state.collective_count)
        });
        if collective_count.is_multiple_of(COLLECTIVES_PER_POLL) {
            poll_library();
        }
        let result = collective();
        STATE.with(|state| state.is_in_collective.set(false));
        result
    }
}

fn poll_library() {
    let Some(library) = Library::get() else { return };
    take_provider_progress();
    run_without_ringing(CallKind::Nonblocking, || library.make_progress());
    if take_provider_progress() {
        record_activity();
    }
    if get_doorbell_if_passive().is_none() {
        ring_doorbell();
    }
}

fn record_activity() {
    STATE.with(|state| state.last_activity.set(Some(Instant::now())));
}

/// Returns the time since this collective's first call of this function, and since the last activity.
fn measure_wait() -> (Duration, Duration) {
    let now = Instant::now();
    STATE.with(|state| {
        let start = state.start.get().unwrap_or(now);
        state.start.set(Some(start));
        (now - start, state.last_activity.get().map_or(Duration::MAX, |activity| now - activity))
    })
}

impl ForeignProgress for CollectiveWait {
    fn poll(&self) {
        let is_due = STATE.with(|state| {
            increment_counter(&state.yield_count).is_multiple_of(YIELDS_PER_POLL)
                || state.start.get().is_some()
        });
        if (is_due || get_doorbell_if_passive().is_none()) && is_in_collective() {
            poll_library();
        }
    }

    fn may_sleep(&self, is_cpu_contended: bool) -> bool {
        if is_cpu_contended || !is_in_collective() {
            return true;
        }
        let (wait_time, quiet_time) = measure_wait();
        wait_time.min(quiet_time) >= QUIET_PERIOD && get_doorbell_if_passive().is_some()
    }

    fn sleep(&self, sleeper: &Sleeper, timeout: Duration, threads_per_cpu: u32) {
        if !is_in_collective() {
            return sleeper.sleep(timeout);
        }
        let (wait_time, quiet_time) = measure_wait();
        let doorbell = get_doorbell_if_passive().filter(|_| quiet_time >= SHARED_CPU_QUIET_PERIOD);
        let Some(doorbell) = doorbell else {
            poll_library();
            return sleeper.sleep(timeout.min(SLEEP_PER_RANK * threads_per_cpu));
        };
        let futex = sleeper.get_futex_address();
        // SAFETY: it is an atomic integer that `sleeper` keeps mapped.
        let value = unsafe { futex.read_volatile() };
        if !sleeper.is_armed() {
            return;
        }
        let armed_value = doorbell.arm();
        let futexes = [FutexWait::new(futex, value), doorbell.get_futex_wait(armed_value)];
        if wait_time < SHARED_CPU_QUIET_PERIOD / 2 {
            // Most sleeps end within this time, and preparing the provider's costs as much as one.
            let _ = wait_on_futexes(&futexes, timeout.min(SHARED_CPU_QUIET_PERIOD / 2));
        } else {
            let timeout = timeout.min(wait_time.min(quiet_time) * SLEEP_GROWTH);
            sleep_in_provider(SleepRequest { futexes, timeout }, poll_library);
        }
        if doorbell.has_rung(armed_value) {
            record_activity();
        }
    }
}
