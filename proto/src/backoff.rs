//! The wait policy of clients and engines.
//!
//! A thread with no work spins while no other thread needs its CPU, yields while other waiting
//! threads do, and sleeps when the wait is long or a computing process holds the CPU. The duration
//! of `sched_yield` distinguishes the three cases, so nothing needs to be configured.
//!
//! An endpoint and an engine on one CPU do not have to infer each other's state. They pass the CPU
//! explicitly through a [`SharedCpu`](crate::shm::SharedCpu), as [`Backoff::select_handoff`] and
//! [`Backoff::yield_to_endpoint`] decide. [`BatchDelay`] serves an engine on a CPU of its own.
//!
//! ```
//! # use trunkline_proto::backoff::{Backoff, BackoffStep, WaitMode};
//! # let has_work = || false;
//! let mut backoff = Backoff::new(WaitMode::Auto);
//! while !has_work() {
//!     if backoff.wait_step() == BackoffStep::Sleep {
//!         break; // Block in the kernel.
//!     }
//! }
//! backoff.reset();
//! ```

use std::str::FromStr;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Polls between two yields on an uncontended CPU: a few microseconds.
const POLLS_PER_YIELD: u32 = 256;
/// The first polls of a wait omit the processor's pause hint, which would delay an immediate reply.
const UNPAUSED_POLLS: u32 = 96;
/// The duration of a wait after which the thread sleeps.
const SLEEP_THRESHOLD: Duration = Duration::from_micros(250);
/// The yields of a wait before it sleeps, however long they take.
const MIN_YIELDS: u32 = 12;
/// A yield that takes longer has included a context switch, unless [`YieldCost`] knows better.
const CONTEXT_SWITCH_THRESHOLD: Duration = Duration::from_nanos(1000);
/// A yield that takes longer has given another thread a whole time slice.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// Added to a [`YieldPenalty`] by a failed yield. Any other yield subtracts one.
const PENALTY_PER_FAILED_YIELD: u32 = 16;
/// The penalty at which yields are disabled.
const MAX_YIELD_PENALTY: u32 = 40;
const YIELD_DISABLED_DURATION: Duration = Duration::from_millis(100);

/// The longest time for which an engine keeps a CPU that an endpoint has handed to it.
pub const MAX_HANDOFF_DURATION: Duration = Duration::from_micros(40);
/// The handoffs that follow an endpoint's last traffic. The engine sleeps after them.
const MAX_IDLE_HANDOFFS: u32 = 16;
/// The sleep of an endpoint after the last of those handoffs, if its yields do not reach the engine.
const FINAL_HANDOFF_SLEEP: Duration = Duration::from_micros(10);
/// A caller that takes longer between two empty polls is computing, not waiting.
const MAX_POLL_INTERVAL: Duration = Duration::from_micros(10);
/// An engine that has yielded serves nobody until the endpoint yields back. If that takes longer
/// than this, it sleeps instead, because a sleeping thread preempts a running one when it is woken.
const MAX_ENDPOINT_RUN_TIME: Duration = Duration::from_micros(100);
/// Shorter than [`YIELD_DISABLED_DURATION`], as programs alternate computation and communication.
const HANDOFF_YIELD_DISABLED_DURATION: Duration = Duration::from_millis(20);

/// A burst has ended if no message is submitted for the time to send a frame, divided by this.
const BURST_GAP_DIVISOR: u32 = 8;

/// The values of `TRUNKLINE_WAIT`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum WaitMode {
    /// Adapts to the load.
    #[default]
    Auto,
    /// Never releases the CPU.
    Spin,
    /// Yields between polls, and never sleeps.
    Yield,
    /// Sleeps immediately.
    Block,
}

impl FromStr for WaitMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "spin" => Ok(Self::Spin),
            "yield" => Ok(Self::Yield),
            "block" => Ok(Self::Block),
            _ => Err("it must be auto, spin, yield or block"),
        }
    }
}

/// What a waiting thread does next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackoffStep {
    /// Poll again; almost no time has passed.
    Spun,
    /// Poll again; enough time has passed to check clocks and descriptors too.
    Yielded,
    /// Block in the kernel.
    Sleep,
}

/// When an engine returns a CPU that an endpoint has handed to it. It also returns the CPU as soon
/// as it has notified an endpoint, and after [`MAX_HANDOFF_DURATION`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handoff {
    /// When it has no more work.
    UntilIdle,
    /// No earlier: it polls the network on the endpoint's behalf.
    UntilNotified,
}

/// The state of an endpoint that runs on the CPU of an engine, after an empty poll.
#[derive(Debug, Clone, Copy)]
pub struct HandoffConditions {
    /// Whether it has written commands since its last handoff.
    pub has_commands: bool,
    /// Whether the engine is runnable, and so waits for the CPU.
    pub is_engine_awake: bool,
    /// Whether its job has no other thread on this node, so that all work comes from an engine.
    pub is_only_thread: bool,
}

/// Disables yields for a time after several of them have failed.
#[derive(Debug, Default, Clone)]
struct YieldPenalty {
    penalty: u32,
    disabled_until: Option<Instant>,
}

impl YieldPenalty {
    fn is_disabled(&self, now: Instant) -> bool {
        self.disabled_until.is_some_and(|until| now < until)
    }

    fn record_yield(&mut self, has_failed: bool, disabled_until: Instant) {
        if !has_failed {
            self.penalty = self.penalty.saturating_sub(1);
            return;
        }
        self.penalty = (self.penalty + PENALTY_PER_FAILED_YIELD).min(MAX_YIELD_PENALTY);
        if self.penalty == MAX_YIELD_PENALTY {
            self.disabled_until = Some(disabled_until);
        }
    }
}

/// The duration of a yield without a context switch. In some virtual machines it is near
/// [`CONTEXT_SWITCH_THRESHOLD`], and every thread would seem to share its CPU.
#[derive(Debug, Default, Clone)]
struct YieldCost {
    /// The shortest sample that the thread's CPU time has shown to have no switch.
    min_duration: Option<Duration>,
    yields_until_sample: u8,
}

impl YieldCost {
    fn get_switch_threshold(&self) -> Duration {
        CONTEXT_SWITCH_THRESHOLD.max(self.min_duration.unwrap_or_default() * 2)
    }

    /// Returns true for one call in 256, as a sample takes two system calls.
    fn take_sample(&mut self) -> bool {
        self.yields_until_sample = self.yields_until_sample.wrapping_sub(1);
        self.yields_until_sample == u8::MAX
    }

    fn record_sample(&mut self, duration: Duration, cpu_time: Duration) {
        if cpu_time >= duration {
            self.min_duration = Some(self.min_duration.map_or(duration, |min| min.min(duration)));
        }
    }
}

fn read_thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// One thread's current wait, and what its earlier yields have measured.
#[derive(Debug, Clone)]
pub struct Backoff {
    mode: WaitMode,
    polls_per_yield: u32,
    is_oversubscribed: bool,
    job_run_time: Duration,
    /// One bit for each of the last yields, set if another thread ran.
    switch_history: u8,
    yield_cost: YieldCost,
    yield_penalty: YieldPenalty,
    poll_count: u32,
    yield_count: u32,
    wait_start: Option<Instant>,
    /// The penalty of the yields between an endpoint and an engine.
    handoff_penalty: YieldPenalty,
    /// For an endpoint: the handoffs that it may still make without further traffic.
    remaining_handoffs: u32,
    /// For an endpoint: the end of its last empty poll or handoff.
    last_empty_poll: Option<Instant>,
}

impl Backoff {
    /// A backoff for polls that only read memory.
    pub fn new(mode: WaitMode) -> Self {
        Self {
            mode,
            polls_per_yield: POLLS_PER_YIELD,
            is_oversubscribed: false,
            job_run_time: Duration::ZERO,
            switch_history: 0,
            yield_cost: YieldCost::default(),
            yield_penalty: YieldPenalty::default(),
            poll_count: 0,
            yield_count: 0,
            wait_start: None,
            handoff_penalty: YieldPenalty::default(),
            remaining_handoffs: 0,
            last_empty_poll: None,
        }
    }

    /// Sets the polls between two yields on an uncontended CPU, for polls that cost more.
    pub fn set_polls_per_yield(&mut self, polls: u32) {
        self.polls_per_yield = polls;
    }

    /// Sets whether there are more waiting threads than CPUs. Yields do not show that when a CPU
    /// quota is the limit, or when the other threads are in other scheduling groups.
    pub fn set_oversubscribed(&mut self, is_oversubscribed: bool) {
        self.is_oversubscribed = is_oversubscribed;
    }

    /// Sets how long the other threads of its job may hold the CPU between two of its polls. A
    /// yield may take that much longer than a time slice without a penalty.
    pub fn set_job_run_time(&mut self, job_run_time: Duration) {
        self.job_run_time = job_run_time;
    }

    /// Whether other threads need this CPU.
    pub fn is_contended(&self) -> bool {
        self.is_oversubscribed || self.switch_history != 0
    }

    /// Ends the current wait, because work has arrived.
    #[inline]
    pub fn reset(&mut self) {
        (self.poll_count, self.yield_count, self.wait_start) = (0, 0, None);
    }

    /// Whether its mode allows [`BackoffStep::Sleep`].
    pub fn may_sleep(&self) -> bool {
        matches!(self.mode, WaitMode::Auto | WaitMode::Block)
    }

    /// Whether its mode makes every step a sleep.
    pub fn always_sleeps(&self) -> bool {
        self.mode == WaitMode::Block
    }

    /// Spins once, unless [`wait_step`](Self::wait_step) would do more. Returns whether it did.
    #[inline]
    pub fn try_spin(&mut self) -> bool {
        let spins = match self.mode {
            WaitMode::Auto => !self.is_contended(),
            mode => mode == WaitMode::Spin,
        };
        if !spins || self.poll_count >= self.polls_per_yield {
            return false;
        }
        self.poll_count += 1;
        if self.poll_count > UNPAUSED_POLLS {
            std::hint::spin_loop();
        }
        true
    }

    /// Yields, for a caller that got [`BackoffStep::Sleep`] and must not sleep.
    pub fn yield_now(&mut self) {
        self.yield_from(Instant::now());
    }

    /// Called after each empty poll.
    #[inline]
    pub fn wait_step(&mut self) -> BackoffStep {
        if self.try_spin() {
            return BackoffStep::Spun;
        }
        self.poll_count = 0;
        match self.mode {
            WaitMode::Auto => return self.yield_or_sleep(),
            WaitMode::Block => return BackoffStep::Sleep,
            WaitMode::Yield => std::thread::yield_now(),
            WaitMode::Spin => {}
        }
        BackoffStep::Yielded
    }

    fn yield_or_sleep(&mut self) -> BackoffStep {
        let now = Instant::now();
        if self.is_wait_long(now) || self.yield_penalty.is_disabled(now) {
            return BackoffStep::Sleep;
        }
        self.yield_from(now);
        BackoffStep::Yielded
    }

    fn is_wait_long(&mut self, now: Instant) -> bool {
        let duration = now - *self.wait_start.get_or_insert(now);
        self.yield_count >= MIN_YIELDS && (self.is_oversubscribed || duration > SLEEP_THRESHOLD)
    }

    fn yield_from(&mut self, now: Instant) {
        if self.switch_history != 0 && self.yield_cost.take_sample() {
            let (start_cpu_time, start) = (read_thread_cpu_time(), Instant::now());
            std::thread::yield_now();
            let duration = start.elapsed();
            self.yield_cost.record_sample(duration, read_thread_cpu_time() - start_cpu_time);
            return self.record_yield(now, duration);
        }
        std::thread::yield_now();
        self.record_yield(now, now.elapsed());
    }

    fn record_yield(&mut self, now: Instant, duration: Duration) {
        self.yield_count = self.yield_count.saturating_add(1);
        self.switch_history =
            self.switch_history << 1 | u8::from(duration > self.yield_cost.get_switch_threshold());
        let has_lost_time_slice = duration >= TIME_SLICE + self.job_run_time;
        self.yield_penalty.record_yield(has_lost_time_slice, now + YIELD_DISABLED_DURATION);
    }

    /// For an endpoint: records that it has sent or received through an engine.
    #[inline]
    pub fn record_engine_traffic(&mut self) {
        self.remaining_handoffs = MAX_IDLE_HANDOFFS;
    }

    /// For an endpoint on the CPU of an engine: decides whether to hand the CPU to the engine.
    pub fn select_handoff(
        &mut self,
        conditions: HandoffConditions,
        now: Instant,
    ) -> Option<Handoff> {
        let HandoffConditions { has_commands, is_engine_awake, is_only_thread } = conditions;
        if self.mode != WaitMode::Auto || !has_commands && self.remaining_handoffs == 0 {
            return None;
        }
        let is_waiting =
            self.last_empty_poll.replace(now).is_some_and(|last| now - last < MAX_POLL_INTERVAL);
        let handoff = if is_waiting && is_only_thread && !self.yield_penalty.is_disabled(now) {
            Handoff::UntilNotified
        } else if has_commands || is_waiting && is_engine_awake {
            Handoff::UntilIdle
        } else {
            return None;
        };
        self.remaining_handoffs = self.remaining_handoffs.saturating_sub(1);
        Some(handoff)
    }

    /// For an endpoint: lets the engine run while the handoff `is_pending`. A yield is cheapest, but
    /// may not reach a thread of another cgroup or session; it then calls `block`.
    pub fn yield_to_engine(&mut self, is_pending: impl Fn() -> bool, block: impl FnOnce()) {
        let now = Instant::now();
        let may_yield =
            !self.yield_penalty.is_disabled(now) && !self.handoff_penalty.is_disabled(now);
        if may_yield && is_pending() {
            self.yield_from(now);
            self.handoff_penalty.record_yield(is_pending(), now + HANDOFF_YIELD_DISABLED_DURATION);
        }
        block();
        // This thread may have preempted the engine when it was woken. Until the engine has gone to
        // sleep, a packet would not make it preempt this thread in turn.
        if self.remaining_handoffs == 0 && !may_yield {
            std::thread::sleep(FINAL_HANDOFF_SLEEP);
        }
        self.last_empty_poll = Some(Instant::now());
    }

    /// For an engine: lets `thread_count` threads of a job run on its CPU. `has_endpoint_polled`
    /// tells whether one of them has had an empty poll since. Returns [`BackoffStep::Sleep`] if
    /// yields do not reach them, if they compute for long, or if the wait is long.
    pub fn yield_to_endpoint(
        &mut self,
        thread_count: u32,
        has_endpoint_polled: impl FnOnce() -> bool,
    ) -> BackoffStep {
        let now = Instant::now();
        if self.is_wait_long(now) || self.handoff_penalty.is_disabled(now) {
            return BackoffStep::Sleep;
        }
        std::thread::yield_now();
        self.record_handoff_yield(now, now.elapsed(), thread_count, has_endpoint_polled())
    }

    fn record_handoff_yield(
        &mut self,
        now: Instant,
        duration: Duration,
        thread_count: u32,
        has_endpoint_polled: bool,
    ) -> BackoffStep {
        self.yield_count = self.yield_count.saturating_add(1);
        let is_slow = duration > TIME_SLICE.min(MAX_ENDPOINT_RUN_TIME * thread_count);
        self.handoff_penalty
            .record_yield(is_slow || !has_endpoint_polled, now + HANDOFF_YIELD_DISABLED_DURATION);
        if has_endpoint_polled { BackoffStep::Yielded } else { BackoffStep::Sleep }
    }
}

/// Lets an endpoint on another CPU finish a burst of messages before the engine sends the first.
///
/// A polling engine finds the first message of a burst alone, and the rest then wait for that frame
/// to be sent. After that has happened, it keeps reading while messages keep arriving, for at most
/// the time to send a frame. A single message ends this mode.
#[derive(Default)]
pub struct BatchDelay {
    /// The duration of an undisturbed round that sends.
    frame_cost: Option<Duration>,
    /// When this round began to send, if it found messages.
    send_start: Option<Instant>,
    has_previous_round_sent: bool,
    expects_burst: bool,
}

impl BatchDelay {
    /// Calls `read`, which returns whether it found messages, once or for the length of a burst.
    #[inline]
    pub fn collect_messages(&mut self, mut read: impl FnMut() -> bool) {
        if !read() {
            return;
        }
        let (start, cost) = (Instant::now(), self.frame_cost.unwrap_or_default());
        let mut now = start;
        if self.has_previous_round_sent {
            self.expects_burst = true;
        } else if std::mem::take(&mut self.expects_burst) {
            while now < start + cost {
                let gap_end = now + cost / BURST_GAP_DIVISOR;
                while now < gap_end {
                    now = Instant::now();
                }
                if !read() {
                    break;
                }
                (self.expects_burst, now) = (true, Instant::now());
            }
        }
        self.send_start = Some(now);
    }

    /// Records that the round has sent its messages.
    #[inline]
    pub fn finish_round(&mut self) {
        self.has_previous_round_sent = self.send_start.is_some();
        if let Some(duration) = self.send_start.take().map(|start| start.elapsed()) {
            self.frame_cost =
                Some(self.frame_cost.map_or(duration, |cost| duration.min(cost + cost / 8)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE_ENDPOINT: HandoffConditions =
        HandoffConditions { has_commands: false, is_engine_awake: false, is_only_thread: true };

    fn get_future_time() -> Instant {
        Instant::now() + Duration::from_secs(3600)
    }

    #[test]
    fn long_wait_sleeps_unless_mode_forbids_it() {
        for (mode, sleeps) in [
            (WaitMode::Auto, true),
            (WaitMode::Block, true),
            (WaitMode::Spin, false),
            (WaitMode::Yield, false),
        ] {
            let mut backoff = Backoff::new(mode);
            let step_count = if sleeps { 10_000_000 } else { 100 };
            assert_eq!(
                (0..step_count).any(|_| backoff.wait_step() == BackoffStep::Sleep),
                sleeps,
                "{mode:?}"
            );
        }
    }

    #[test]
    fn spins_only_on_uncontended_cpu() {
        let mut backoff = Backoff::new(WaitMode::Auto);
        assert_eq!(backoff.wait_step(), BackoffStep::Spun);
        backoff.record_yield(Instant::now(), CONTEXT_SWITCH_THRESHOLD * 2);
        assert!(backoff.is_contended());
        (0..u8::BITS).for_each(|_| backoff.record_yield(Instant::now(), Duration::ZERO));
        assert_eq!(backoff.wait_step(), BackoffStep::Spun);
        backoff.set_oversubscribed(true);
        assert_ne!(backoff.wait_step(), BackoffStep::Spun);
    }

    #[test]
    fn slow_yield_without_a_switch_is_not_contention() {
        let (mut backoff, duration) =
            (Backoff::new(WaitMode::Auto), CONTEXT_SWITCH_THRESHOLD * 3 / 2);
        backoff.yield_cost.record_sample(duration * 4, duration * 2);
        backoff.yield_cost.record_sample(duration, duration);
        backoff.record_yield(Instant::now(), duration);
        assert!(!backoff.is_contended());
        backoff.record_yield(Instant::now(), duration * 4);
        assert!(backoff.is_contended());
    }

    #[test]
    fn job_run_time_adds_no_yield_penalty() {
        let mut backoff = Backoff::new(WaitMode::Auto);
        backoff.set_job_run_time(TIME_SLICE * 2);
        (0..3).for_each(|_| backoff.record_yield(Instant::now(), TIME_SLICE * 2));
        assert_eq!(backoff.yield_penalty.disabled_until, None);
    }

    #[test]
    fn three_lost_time_slices_disable_yields() {
        let mut backoff = Backoff::new(WaitMode::Auto);
        (0..3).for_each(|_| backoff.record_yield(get_future_time(), TIME_SLICE));
        assert_eq!(backoff.wait_step(), BackoffStep::Sleep);
    }

    #[test]
    fn handoffs_after_traffic_are_bounded() {
        let (mut backoff, now) = (Backoff::new(WaitMode::Auto), Instant::now());
        assert_eq!(backoff.select_handoff(IDLE_ENDPOINT, now), None);
        backoff.record_engine_traffic();
        let handoffs: Vec<_> =
            (0..100).filter_map(|_| backoff.select_handoff(IDLE_ENDPOINT, now)).collect();
        assert_eq!(handoffs, [Handoff::UntilNotified; MAX_IDLE_HANDOFFS as usize]);
    }

    #[test]
    fn engine_polls_only_for_single_waiting_thread() {
        let sender = HandoffConditions { has_commands: true, ..IDLE_ENDPOINT };
        for (conditions, poll_interval, expected) in [
            (sender, Duration::ZERO, Some(Handoff::UntilNotified)),
            (sender, MAX_POLL_INTERVAL, Some(Handoff::UntilIdle)),
            (IDLE_ENDPOINT, MAX_POLL_INTERVAL, None),
            (
                HandoffConditions { is_only_thread: false, ..sender },
                Duration::ZERO,
                Some(Handoff::UntilIdle),
            ),
        ] {
            let (mut backoff, now) = (Backoff::new(WaitMode::Auto), Instant::now());
            backoff.record_engine_traffic();
            backoff.select_handoff(conditions, now);
            assert_eq!(backoff.select_handoff(conditions, now + poll_interval), expected);
        }
    }

    #[test]
    fn engine_sleeps_if_yields_miss_endpoint_or_are_slow() {
        for (duration, has_endpoint_polled) in
            [(Duration::ZERO, false), (MAX_ENDPOINT_RUN_TIME * 2, true)]
        {
            let mut backoff = Backoff::new(WaitMode::Auto);
            for _ in 0..3 {
                backoff.record_handoff_yield(get_future_time(), duration, 1, has_endpoint_polled);
            }
            assert_eq!(backoff.yield_to_endpoint(1, || false), BackoffStep::Sleep);
            assert_eq!(backoff.yield_count, 3);
        }
    }

    /// The reads of a round in which the first `message_count` reads find messages.
    fn count_reads(delay: &mut BatchDelay, message_count: usize) -> usize {
        let mut read_count = 0;
        delay.frame_cost = Some(Duration::from_millis(1));
        delay.collect_messages(|| {
            read_count += 1;
            read_count <= message_count
        });
        delay.finish_round();
        read_count
    }

    #[test]
    fn batch_delay_follows_burst_and_is_bounded() {
        let mut delay = BatchDelay::default();
        let rounds = [1, 0, 1, 1, 0, 1, 0, 1, 1, 0].map(|count| count_reads(&mut delay, count));
        assert_eq!(rounds, [1, 1, 1, 1, 1, 2, 1, 1, 1, 1]);
        let max_reads = BURST_GAP_DIVISOR as usize + 1;
        assert!((2..=max_reads).contains(&count_reads(&mut delay, usize::MAX)));
    }
}
