//! The idle policy: when a thread whose polls find nothing yields or sleeps.
//!
//! The provider cannot know whether the caller is waiting: `MPI_Wait`, `MPI_Test` and calls that
//! complete locally all poll alike. So the cost of a wrong guess is bounded instead:
//!
//! - A thread pauses only while its polls are consecutive, with no computation between them.
//! - It sleeps only if its job has more ranks than CPUs on this node. Otherwise it only yields.
//! - It leaves that to Open MPI, if that yields by itself.
//! - After a pause it stays awake for a fixed part of its fair share of the time that it gave up.
//! - A sleep is short, as a message through the MPI library's own shared memory cannot end it.
//!
//! Under `trunkline exec` the preloaded library knows the call. It forbids sleeps in nonblocking
//! calls, and requests long ones when it can have them ended.

use std::cell::RefCell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use trunkline::raw::{Backoff, BackoffStep, Driver};

use crate::sys::{AllowedPause, select_pause};
use crate::workarounds::open_mpi::{get_calls_per_poll, is_caller_yielding};

/// The length of a sleep, for each rank that shares the CPU.
const SLEEP_PER_RANK: Duration = Duration::from_micros(16);
/// A thread that never stops polling keeps about one part in this many of its share of the CPU.
const AWAKE_DIVISOR: u32 = 4;
/// A further divisor after a pause that ended with an event, which was probably awaited.
const EVENT_DIVISOR: u32 = 8;
/// A longer pause, as of a stopped process, counts as this long.
const MAX_PAUSE: Duration = Duration::from_millis(20);
/// Consecutive polls of other endpoints, after which one of those becomes the primary endpoint.
const MAX_SECONDARY_POLLS: u32 = 16;
/// Consecutive polls before the first pause. One call of the program may make a few.
const MIN_CONSECUTIVE_POLLS: u32 = 2;
/// Polls between two yields of a thread that has a CPU and whose endpoint has long been idle. Its
/// traffic then passes through the MPI library's own shared memory, which each yield would delay.
const IDLE_POLLS_PER_YIELD: u32 = 512;
/// Up to two ranks for each CPU, even an ineffective yield is a cheap way to stay awake.
const MAX_RANKS_FOR_INEFFECTIVE_YIELDS: u32 = 2;

/// A thread that takes longer between polls is computing. It is the time of a hundred clock reads,
/// some 2.5 us, so that it suits slow and emulated machines too.
static MAX_POLL_INTERVAL: LazyLock<Duration> = LazyLock::new(|| {
    let sample = |_| {
        let start = Instant::now();
        (0..100).fold(start, |_, _| Instant::now()) - start
    };
    (0..3).map(sample).min().unwrap_or_default()
});

/// MPICH's launcher gives each rank a session. If Linux schedules by session, no yield reaches another.
static ARE_YIELDS_INEFFECTIVE: LazyLock<bool> = LazyLock::new(|| {
    let autogroup_setting = std::fs::read("/proc/sys/kernel/sched_autogroup_enabled");
    // Not `getsid`, which has no id for a leader outside this PID namespace.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let session_id =
        status.lines().find_map(|line| line.strip_prefix("NSsid:")?.split('\t').next_back());
    autogroup_setting.is_ok_and(|flag| flag.starts_with(b"1"))
        && session_id == Some(&std::process::id().to_string())
});

thread_local! {
    static IDLE_POLICY: RefCell<IdlePolicy> = RefCell::new(IdlePolicy::new());
}

/// The outcome of one poll.
pub struct PollSummary {
    /// Identifies the endpoint within the process.
    pub endpoint_address: usize,
    /// Whether an operation has started or advanced since the previous poll.
    pub has_progress: bool,
    /// The job's ranks on this node for each of its CPUs, rounded up.
    pub ranks_per_cpu: u32,
}

pub enum IdleSleep {
    Short(Duration),
    /// See [`AllowedPause::LongSleep`].
    Long,
}

/// One thread's polling history.
struct IdlePolicy {
    backoff: Backoff,
    /// The endpoint that was used last. A library may poll several in turn, and waits for that one.
    primary_endpoint: usize,
    secondary_poll_count: u32,
    /// The last clock read, and the polls since.
    last_clock_read: Instant,
    poll_count: u32,
    consecutive_poll_count: u32,
    /// The length of the pause that preceded this poll, and whether it was a sleep that timed out.
    last_pause: Option<(Duration, bool)>,
    awake_until: Option<Instant>,
    /// Whether it would sleep, if it did not have a CPU to itself.
    is_long_idle: bool,
}

/// After a poll that found nothing it spins or yields, or else returns the sleep to take.
#[inline]
pub fn pause_if_idle(summary: PollSummary) -> Option<IdleSleep> {
    IDLE_POLICY.with_borrow_mut(|policy| policy.pause_if_idle(summary))
}

/// Records the end of a sleep for which [`pause_if_idle`] returned `timeout`.
pub fn record_sleep(timeout: Duration) {
    IDLE_POLICY.with_borrow_mut(|policy| policy.record_pause(timeout));
}

impl IdlePolicy {
    fn new() -> Self {
        Self {
            backoff: Driver::create_backoff(),
            primary_endpoint: 0,
            secondary_poll_count: 0,
            last_clock_read: Instant::now(),
            poll_count: 0,
            consecutive_poll_count: 0,
            last_pause: None,
            awake_until: None,
            is_long_idle: false,
        }
    }

    #[inline]
    fn pause_if_idle(&mut self, summary: PollSummary) -> Option<IdleSleep> {
        let PollSummary { endpoint_address, has_progress, ranks_per_cpu } = summary;
        if !has_progress
            && endpoint_address != self.primary_endpoint
            && self.secondary_poll_count < MAX_SECONDARY_POLLS
        {
            self.secondary_poll_count += 1;
            return None;
        }
        (self.primary_endpoint, self.secondary_poll_count) = (endpoint_address, 0);
        let allowed_pause = select_pause(has_progress, get_calls_per_poll(), ranks_per_cpu);
        if allowed_pause == AllowedPause::LongSleep && self.backoff.may_sleep() {
            return Some(IdleSleep::Long);
        }
        if is_caller_yielding() && !self.backoff.always_sleeps() {
            return None;
        }
        if let Some((duration, has_timed_out)) = self.last_pause.take() {
            let event_divisor = if has_progress && !has_timed_out { EVENT_DIVISOR } else { 1 };
            // Even with a CPU per rank, a pause that took any time let another process run.
            let divisor = AWAKE_DIVISOR * ranks_per_cpu.max(2) * event_divisor;
            self.awake_until = Some(self.last_clock_read + duration / divisor);
        }
        if has_progress {
            self.backoff.reset();
            (self.poll_count, self.consecutive_poll_count, self.is_long_idle) = (0, 0, false);
            return None;
        }
        self.poll_count += 1;
        if self.is_long_idle && ranks_per_cpu == 1 && self.poll_count < IDLE_POLLS_PER_YIELD {
            return None;
        }
        self.backoff.set_oversubscribed(ranks_per_cpu > 1);
        if self.backoff.try_spin() || !self.may_pause() {
            return None;
        }
        self.yield_or_sleep(ranks_per_cpu, allowed_pause != AllowedPause::NoSleep)
            .map(IdleSleep::Short)
    }

    /// Reads the clock. Returns whether polls are consecutive and `awake_until` has passed.
    fn may_pause(&mut self) -> bool {
        let now = Instant::now();
        let is_consecutive = now - self.last_clock_read <= *MAX_POLL_INTERVAL * self.poll_count;
        (self.last_clock_read, self.poll_count) = (now, 0);
        self.consecutive_poll_count = if is_consecutive {
            MIN_CONSECUTIVE_POLLS.min(self.consecutive_poll_count + 1)
        } else {
            0
        };
        self.consecutive_poll_count == MIN_CONSECUTIVE_POLLS
            && self.awake_until.is_none_or(|deadline| now >= deadline)
    }

    fn yield_or_sleep(&mut self, ranks_per_cpu: u32, may_sleep: bool) -> Option<Duration> {
        let skips_yields = may_sleep
            && ranks_per_cpu > MAX_RANKS_FOR_INEFFECTIVE_YIELDS
            && self.backoff.may_sleep()
            && *ARE_YIELDS_INEFFECTIVE;
        match if skips_yields { BackoffStep::Sleep } else { self.backoff.wait_step() } {
            BackoffStep::Spun => return None,
            BackoffStep::Yielded => {}
            BackoffStep::Sleep
                if may_sleep && (ranks_per_cpu > 1 || self.backoff.always_sleeps()) =>
            {
                return Some(SLEEP_PER_RANK * ranks_per_cpu);
            }
            BackoffStep::Sleep => {
                self.is_long_idle = true;
                self.backoff.yield_now();
            }
        }
        self.record_pause(Duration::MAX);
        None
    }

    fn record_pause(&mut self, timeout: Duration) {
        let now = Instant::now();
        let duration = now - std::mem::replace(&mut self.last_clock_read, now);
        self.last_pause = Some((duration.min(MAX_PAUSE), duration >= timeout));
    }
}
