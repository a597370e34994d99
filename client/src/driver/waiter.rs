//! How one endpoint waits: its backoff, its wake flag, the length of its sleeps, and the timer of
//! its periodic work.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use trunkline_proto::backoff::{Backoff, BackoffStep, WaitMode};
use trunkline_proto::ids::Slot;
use trunkline_proto::shm::{JobHeader, Member, Shared, WakeFlag};

use super::cpus::{count_usable_cpus, publish_affinity};
use super::foreign::ForeignProgress;
use super::wait_descriptor::WaitDescriptor;
use crate::session::Session;
use crate::transport::ServiceTransport;
use crate::{Error, Result, clock};

/// How often a busy endpoint checks its service and does its other periodic work.
const TICK_INTERVAL: Duration = Duration::from_millis(10);
/// The sleep of an endpoint that may miss a wake-up: see `WakeFlag::wake_unfenced`.
const SHORT_SLEEP: Duration = Duration::from_millis(2);
/// Nothing wakes an endpoint when its service dies. One that uses the service checks after this
/// time, and then doubles it, so that a restart is noticed soon and an idle endpoint costs nothing.
const FIRST_SLEEP: Duration = Duration::from_millis(16);
/// One sleeper of each job on a node, the liveness monitor, checks this often and wakes the others.
const MONITOR_SLEEP: Duration = Duration::from_millis(64);
pub(super) const MAX_SLEEP: Duration = Duration::from_millis(500);
/// The CPU time in which a rank polls and yields again, when hundreds of ranks share the caches.
const IDLE_RUN_TIME: Duration = Duration::from_micros(8);
/// The expected CPU time of one step of a collective's data phase.
const DATA_STEP_RUN_TIME: Duration = Duration::from_micros(150);

/// Reads `TRUNKLINE_WAIT`.
pub(crate) fn read_wait_mode() -> Result<WaitMode> {
    let Some(text) = std::env::var_os("TRUNKLINE_WAIT").filter(|text| !text.is_empty()) else {
        return Ok(WaitMode::Auto);
    };
    text.to_string_lossy()
        .parse()
        .map_err(|allowed| Error::Invalid(format!("TRUNKLINE_WAIT is {text:?}: {allowed}")))
}

/// Sleeps on an endpoint's behalf, or wakes it, without borrowing it.
#[derive(Clone)]
pub struct Sleeper(Arc<WakeState>);

struct WakeState {
    member: Shared<Member>,
    /// Set when the endpoint fails, as its member may then be given to another endpoint.
    is_member_released: AtomicBool,
    /// Replaces the member's flag from then on.
    private_flag: WakeFlag,
}

impl Sleeper {
    fn member(&self) -> Option<&Member> {
        (!self.0.is_member_released.load(SeqCst)).then(|| &*self.0.member)
    }

    fn wake_flag(&self) -> &WakeFlag {
        self.member().map_or(&self.0.private_flag, |member| &member.wake_flag)
    }

    /// Sleeps until there may be work, for at most the `timeout` that
    /// [`Driver::prepare_sleep`](crate::raw::Driver::prepare_sleep) returned.
    pub fn sleep(&self, timeout: Duration) {
        self.wake_flag().sleep(timeout);
    }

    /// The address of the futex on which [`sleep`](Self::sleep) waits, for a caller that waits on
    /// several. Read the futex's value, and then wait only if [`is_armed`](Self::is_armed).
    pub fn get_futex_address(&self) -> *const u32 {
        std::ptr::from_ref(self.wake_flag()).cast()
    }

    /// Whether a sleep has been prepared and not ended.
    pub fn is_armed(&self) -> bool {
        self.wake_flag().is_armed()
    }

    /// Ends a sleep that has been prepared or begun.
    pub fn wake(&self) {
        self.wake_flag().wake();
    }
}

/// What can make an endpoint miss a wake-up, and so limits its sleep.
pub(super) struct SleepConditions {
    /// It waits for an inbox's lock or for the end of an access, which wake nobody.
    pub(super) must_poll: bool,
    pub(super) has_fast_rings: bool,
    pub(super) uses_service: bool,
    /// The earliest time at which it has work of its own.
    pub(super) next_timer: Option<Instant>,
}

pub(super) struct Waiter {
    backoff: Backoff,
    sleeper: Sleeper,
    job_header: Shared<JobHeader>,
    slot: Slot,
    /// Whether a caller is blocked or probing right now.
    is_caller_waiting: bool,
    /// How long each rank that shares the CPU may run between two polls of this one.
    peer_run_time: Duration,
    /// On the coarse clock.
    next_tick: Duration,
    /// The sleeps since the wake flag was armed.
    sleep_count: u32,
    descriptor: Option<WaitDescriptor>,
    foreign_progress: Option<&'static dyn ForeignProgress>,
    /// The endpoints that the waiting thread polls in turn.
    endpoints_per_thread: u32,
    /// The job's threads on this node for each CPU, as of the last tick.
    threads_per_cpu: u32,
}

impl Waiter {
    pub(super) fn new(session: &Session, mode: WaitMode) -> Self {
        publish_affinity(session.job_header());
        Self {
            backoff: Backoff::new(mode),
            sleeper: Sleeper(Arc::new(WakeState {
                member: session.member().clone(),
                is_member_released: AtomicBool::new(false),
                private_flag: WakeFlag::default(),
            })),
            job_header: session.job_header().clone(),
            slot: session.slot(),
            is_caller_waiting: false,
            peer_run_time: IDLE_RUN_TIME,
            next_tick: Duration::ZERO,
            sleep_count: 0,
            descriptor: None,
            foreign_progress: None,
            endpoints_per_thread: 1,
            threads_per_cpu: 1,
        }
    }

    #[inline]
    pub(super) fn backoff_mut(&mut self) -> &mut Backoff {
        &mut self.backoff
    }

    #[inline]
    pub(super) fn is_caller_waiting(&self) -> bool {
        self.is_caller_waiting
    }

    /// Returns the previous value.
    #[inline]
    pub(super) fn replace_caller_waiting(&mut self, is_waiting: bool) -> bool {
        std::mem::replace(&mut self.is_caller_waiting, is_waiting)
    }

    /// Returns whether the periodic work is due, and if so restarts its timer.
    #[inline]
    pub(super) fn take_tick(&mut self) -> bool {
        let now = clock::coarse_now();
        let is_due = now >= self.next_tick;
        if is_due {
            self.next_tick = now + TICK_INTERVAL;
        }
        is_due
    }

    /// During a data phase the job's own ranks cause slow yields, and no other process.
    pub(super) fn set_data_phase(&mut self, is_data_phase: bool) {
        self.peer_run_time = if is_data_phase { DATA_STEP_RUN_TIME } else { IDLE_RUN_TIME };
        self.update_oversubscription();
    }

    pub(super) fn update_oversubscription(&mut self) {
        self.backoff.set_oversubscribed(self.count_threads_per_cpu(1) > 1);
        self.threads_per_cpu = self.count_threads_per_cpu(self.endpoints_per_thread);
        let ranks_per_cpu = self.job_header.member_count() / count_usable_cpus(&self.job_header);
        self.backoff.set_job_run_time(self.peer_run_time * ranks_per_cpu.saturating_sub(1));
    }

    pub(super) fn count_threads_per_cpu(&self, endpoints_per_thread: u32) -> u32 {
        let endpoints_per_round = count_usable_cpus(&self.job_header) * endpoints_per_thread.max(1);
        self.job_header.member_count().div_ceil(endpoints_per_round).max(1)
    }

    #[inline]
    pub(super) fn yield_to_engines(
        &mut self,
        service: &mut ServiceTransport,
        endpoints_per_thread: u32,
        has_sockets: bool,
    ) -> bool {
        self.endpoints_per_thread = endpoints_per_thread;
        // An engine does not poll direct connections on the endpoint's behalf.
        let is_only_thread = self.job_header.member_count() <= endpoints_per_thread && !has_sockets;
        service.yield_to_engines(&mut self.backoff, self.threads_per_cpu, is_only_thread)
    }

    /// Lets an engine on this CPU start to send while this thread copies the next chunk.
    pub(super) fn flush_commands(&mut self, service: &mut ServiceTransport) {
        if self.threads_per_cpu == 1 {
            service.flush_commands(&mut self.backoff);
        }
    }

    pub(super) fn create_sleeper(&self) -> Sleeper {
        self.sleeper.clone()
    }

    pub(super) fn get_descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        let descriptor = match &mut self.descriptor {
            Some(descriptor) => descriptor,
            missing => missing.insert(WaitDescriptor::new(self.sleeper.0.member.clone())?),
        };
        Ok((*descriptor).as_fd())
    }

    /// The caller must poll for work after this, before it sleeps.
    pub(super) fn arm_wake_flag(&mut self) {
        if let Some(descriptor) = &self.descriptor {
            descriptor.clear();
        }
        if !self.sleeper.wake_flag().is_armed() {
            self.sleep_count = 0;
            self.sleeper.wake_flag().arm();
        }
    }

    /// Returns the timeout of the next sleep.
    pub(super) fn start_sleep(&mut self, conditions: SleepConditions) -> Duration {
        let factor = 1 << self.sleep_count.min(16);
        self.sleep_count = self.sleep_count.saturating_add(1);
        let back_off = |first: Duration| MAX_SLEEP.min(first * factor);
        let timeout = if conditions.must_poll {
            back_off(SHORT_SLEEP / 32)
        } else if conditions.has_fast_rings && self.sleep_count == 1 {
            SHORT_SLEEP
        } else if !conditions.uses_service {
            MAX_SLEEP
        } else if back_off(FIRST_SLEEP) > MONITOR_SLEEP
            && self.job_header.claim_liveness_monitor(
                self.slot,
                clock::coarse_now(),
                2 * MONITOR_SLEEP,
            )
        {
            MONITOR_SLEEP
        } else {
            back_off(FIRST_SLEEP)
        };
        conditions.next_timer.map_or(timeout, |timer| {
            timeout.min(timer.saturating_duration_since(clock::now()).max(SHORT_SLEEP))
        })
    }

    pub(super) fn sleep(&self, timeout: Duration) {
        assert!(!clock::is_virtual(), "a blocking call would stop the simulator's only thread");
        match self.foreign_progress {
            Some(foreign) => foreign.sleep(&self.sleeper, timeout, self.threads_per_cpu),
            None => self.sleeper.wake_flag().sleep(timeout),
        }
    }

    pub(super) fn set_foreign_progress(&mut self, foreign: &'static dyn ForeignProgress) {
        self.foreign_progress = Some(foreign);
    }

    /// Lets the foreign library, if any, make progress, and replace a sleep by a yield.
    pub(super) fn poll_foreign(&mut self, backoff_step: BackoffStep) -> BackoffStep {
        let Some(foreign) = self.foreign_progress else { return backoff_step };
        if backoff_step == BackoffStep::Sleep {
            if self.backoff.always_sleeps() || foreign.may_sleep(self.backoff.is_contended()) {
                return backoff_step;
            }
            self.backoff.yield_now();
        }
        foreign.poll();
        BackoffStep::Yielded
    }

    #[inline]
    pub(super) fn has_slept(&self) -> bool {
        self.sleep_count > 0
    }

    pub(super) fn stop_sleeping(&mut self) {
        self.sleep_count = 0;
        self.sleeper.wake_flag().disarm();
    }

    /// Wakes all sleepers, and makes later sleeps use a flag that is not in shared memory.
    pub(super) fn release_wake_flag(&mut self) {
        self.descriptor.iter_mut().for_each(WaitDescriptor::stop_relay);
        self.wake_sleepers();
        self.sleeper.0.is_member_released.store(true, SeqCst);
    }

    pub(super) fn wake_sleepers(&mut self) {
        // One of them may have disarmed the flag while the others sleep.
        self.sleeper.wake_flag().arm();
        self.sleeper.wake_flag().wake();
        self.descriptor.iter().for_each(WaitDescriptor::signal);
        self.stop_sleeping();
    }
}
