//! The functions that the libfabric provider calls when the MPI library polls it.
//!
//! `client/libfabric/src/sys/preload.rs` declares them.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::calls::{CallKind, get_current_call, get_doorbell_if_passive, ring_doorbell};
use super::doorbell::{Doorbell, FutexWait, wait_on_futexes};
use crate::mpi::library::{Abi, Library};

/// How long a node must be quiet before a long sleep, if each rank has a CPU. A wake-up then adds
/// less than a hundredth to the wait.
pub const QUIET_PERIOD: Duration = Duration::from_millis(20);
/// The same, if ranks share CPUs.
pub const SHARED_CPU_QUIET_PERIOD: Duration = Duration::from_millis(2);
/// A long sleep lasts at most this many times as long as the node has been quiet.
const SLEEP_GROWTH: u32 = 4;
/// The passes of the progress engine in which Open MPI empties its shared-memory queues.
const DRAIN_PASSES: u32 = 256;
/// MPICH takes one message in each pass, and each rank of the node can have queued this many.
const MPICH_QUEUE_CELLS: u32 = 64;
/// The passes after a long sleep that has timed out, and between clock reads on a CPU of its own.
const PASSES_PER_CHECK: u32 = 32;

static LONG_SLEEP_COUNT: AtomicU64 = AtomicU64::new(0);

/// What the provider does after a poll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Pause {
    /// It follows its own policy, which includes short sleeps.
    Any = 0,
    /// It may only yield.
    NoSleep = 1,
    /// It prepares a sleep, and calls [`trunkline_preload_sleep`].
    LongSleep = 2,
}

/// The sleep that one of Trunkline's collectives wants the provider to join.
#[derive(Clone, Copy)]
pub struct SleepRequest {
    pub futexes: [FutexWait; 2],
    pub timeout: Duration,
}

/// For how long a passive thread has seen no activity.
#[derive(Clone, Copy)]
struct IdleState {
    call_number: u64,
    start: Option<Instant>,
    armed_value: Option<u32>,
    /// The passes until the next check.
    remaining_passes: u32,
}

impl IdleState {
    const fn new(call_number: u64) -> Self {
        Self { call_number, start: None, armed_value: None, remaining_passes: PASSES_PER_CHECK }
    }

    /// Returns whether the node has been quiet for `period`.
    fn check(&mut self, doorbell: &Doorbell, period: Duration) -> bool {
        if self.armed_value.is_some_and(|value| doorbell.has_rung(value)) {
            *self = Self::new(self.call_number);
        }
        let now = Instant::now();
        let duration = now - *self.start.get_or_insert(now);
        self.remaining_passes = PASSES_PER_CHECK;
        // Arming costs the next rank that rings a system call, so short waits omit it.
        if self.armed_value.is_none() && duration >= period / 2 {
            self.armed_value = Some(doorbell.arm());
            self.remaining_passes = DRAIN_PASSES;
            if Library::get().is_some_and(|library| library.abi() == Abi::Mpich) {
                self.remaining_passes += MPICH_QUEUE_CELLS * doorbell.get_rank_count();
            }
            return false;
        }
        duration >= period
    }
}

thread_local! {
    static IDLE_STATE: Cell<IdleState> = const { Cell::new(IdleState::new(0)) };
    static SLEEP_REQUEST: Cell<Option<SleepRequest>> = const { Cell::new(None) };
    static HAS_PROVIDER_PROGRESS: Cell<bool> = const { Cell::new(false) };
}

pub fn get_long_sleep_count() -> u64 {
    LONG_SLEEP_COUNT.load(Relaxed)
}

/// Returns whether the provider has had work on this thread since the last call of this.
pub fn take_provider_progress() -> bool {
    HAS_PROVIDER_PROGRESS.take()
}

/// Runs `poll_library`, in which the provider adds its futex to `request` and sleeps. If the MPI
/// library has not polled the provider, it sleeps without that futex.
pub fn sleep_in_provider(request: SleepRequest, poll_library: impl FnOnce()) {
    SLEEP_REQUEST.set(Some(request));
    poll_library();
    if let Some(request) = SLEEP_REQUEST.take() {
        sleep_long(&request.futexes, request.timeout);
    }
}

fn sleep_long(futexes: &[FutexWait], timeout: Duration) {
    LONG_SLEEP_COUNT.fetch_add(1, Relaxed);
    let _ = wait_on_futexes(futexes, timeout);
}

/// Called after each poll. `pass_count` is the number of passes of the MPI library's progress engine
/// for each poll, and `ranks_per_cpu` is rounded up.
#[unsafe(no_mangle)]
extern "C" fn trunkline_preload_select_pause(
    has_progress: bool,
    pass_count: u32,
    ranks_per_cpu: u32,
) -> Pause {
    let call = get_current_call();
    if has_progress {
        HAS_PROVIDER_PROGRESS.set(true);
        IDLE_STATE.set(IdleState::new(call.number));
        SLEEP_REQUEST.set(None);
        return Pause::NoSleep;
    }
    let doorbell = match (call.kind, get_doorbell_if_passive()) {
        (CallKind::Nonblocking, _) if SLEEP_REQUEST.get().is_some() => return Pause::LongSleep,
        (CallKind::Nonblocking, _) => return Pause::NoSleep,
        (CallKind::Receive, Some(doorbell)) => doorbell,
        _ => {
            ring_doorbell();
            return Pause::Any;
        }
    };
    let mut state = IDLE_STATE.get();
    if state.call_number != call.number {
        state = IdleState::new(call.number);
    }
    state.remaining_passes = state.remaining_passes.saturating_sub(pass_count);
    let period = if ranks_per_cpu > 1 { SHARED_CPU_QUIET_PERIOD } else { QUIET_PERIOD };
    let is_quiet = state.remaining_passes == 0 && state.check(doorbell, period);
    IDLE_STATE.set(state);
    if is_quiet { Pause::LongSleep } else { Pause::Any }
}

/// Sleeps while the provider's `futex` has `value`, for at most `timeout_nanoseconds`. It returns at
/// once if `futex` is null, which means that the provider has found work.
#[unsafe(no_mangle)]
extern "C" fn trunkline_preload_sleep(futex: *const u32, value: u32, timeout_nanoseconds: u64) {
    let (request, state) = (SLEEP_REQUEST.take(), IDLE_STATE.get());
    if futex.is_null() {
        return;
    }
    let (provider, max_timeout) =
        (FutexWait::new(futex, value), Duration::from_nanos(timeout_nanoseconds));
    if let Some(SleepRequest { futexes: [first, second], timeout }) = request {
        sleep_long(&[first, second, provider], timeout.min(max_timeout));
    } else if let (Some(doorbell), Some(start), Some(armed_value)) =
        (get_doorbell_if_passive(), state.start, state.armed_value)
    {
        let timeout = max_timeout.min(start.elapsed() * SLEEP_GROWTH);
        sleep_long(&[doorbell.get_futex_wait(armed_value), provider], timeout);
    }
}

/// The number of this thread's current MPI call, or 0 if it is in none that blocks.
#[unsafe(no_mangle)]
extern "C" fn trunkline_preload_get_blocking_call() -> u64 {
    let call = get_current_call();
    if matches!(call.kind, CallKind::Blocking | CallKind::Receive) { call.number } else { 0 }
}
