//! An engine's loop: it drives the core, and spins, yields or sleeps when that has no work.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slab::Slab;
use trunkline_proto::backoff::{
    Backoff, BackoffStep, BatchDelay, Handoff, MAX_HANDOFF_DURATION, WaitMode,
};
use trunkline_proto::ids::JobInstance;
use trunkline_proto::shm::{CpuRequest, SharedCpu};

use super::migration::CpuMigration;
use super::priority::EnginePriority;
use crate::core::{Core, EngineCommand, EngineEvent, NewJob};

/// A round makes a system call, so few of them fill the time between two yields.
const POLLS_PER_YIELD: u32 = 16;
/// How often an engine that is awake checks the doorbells of idle jobs.
const DOORBELL_CHECK_INTERVAL: Duration = Duration::from_micros(20);
/// The longest sleep while a doorbell is missing from the epoll set.
const UNWATCHED_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long after an endpoint's last `CpuRequest` the engine assumes that they share the CPU.
const CPU_SHARING_TIMEOUT: Duration = Duration::from_millis(10);
/// The sleep of an engine that has preempted an endpoint to send. Its job's further messages do not
/// end it, so that a burst is packed into frames. An empty poll of the endpoint does.
const BURST_SLEEP: Duration = Duration::from_micros(50);
const MAX_EPOLL_EVENTS: usize = 64;
/// The data of an epoll event, if it is not the index of a doorbell.
const REQUEST_EVENT: u64 = u64::MAX;
const TRANSPORT_EVENT: u64 = u64::MAX - 1;

/// What an engine's handle sends to its thread.
pub(super) enum EngineRequest {
    AddJob(NewJob, Arc<OwnedFd>),
    Command(EngineCommand),
    Stop,
}

/// The outcome of one iteration of the loop.
struct Round {
    start: Instant,
    has_transport_events: bool,
    has_read_messages: bool,
    has_worked: bool,
    has_notified: bool,
}

/// The job of an endpoint that runs on the engine's CPU.
struct CpuSharer {
    job: JobInstance,
    thread_count: u32,
    expires_at: Instant,
    /// The end of the endpoint's current handoff.
    handoff_deadline: Option<Instant>,
}

pub(super) struct Runner {
    core: Core,
    requests: mpsc::Receiver<EngineRequest>,
    has_requests: bool,
    on_event: Box<dyn FnMut(EngineEvent) + Send>,
    epoll: OwnedFd,
    doorbells: Slab<(JobInstance, Arc<OwnedFd>)>,
    /// Jobs whose doorbells could not be added to `epoll`. Their ready bitmaps are polled instead.
    unwatched_jobs: Vec<JobInstance>,
    backoff: Backoff,
    cpu_sharer: Option<CpuSharer>,
    migration: CpuMigration,
    priority: EnginePriority,
    /// Whether messages were read while their endpoint was running, since the last sleep or
    /// handoff.
    expects_burst: bool,
    /// Whether it has done no work since its last sleep, and so does not spin before the next.
    is_idle: bool,
}

impl Runner {
    pub(super) fn new(
        core: Core,
        requests: mpsc::Receiver<EngineRequest>,
        request_doorbell: impl AsFd,
        on_event: Box<dyn FnMut(EngineEvent) + Send>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let data = EventData::new_u64(REQUEST_EVENT);
        epoll::add(&epoll, request_doorbell, data, EventFlags::IN | EventFlags::ET)?;
        for descriptor in core.iter_descriptors() {
            epoll::add(&epoll, descriptor, EventData::new_u64(TRANSPORT_EVENT), EventFlags::IN)?;
        }
        let mut backoff = Backoff::new(WaitMode::Auto);
        backoff.set_polls_per_yield(POLLS_PER_YIELD);
        Ok(Self {
            core,
            requests,
            has_requests: false,
            on_event,
            epoll,
            doorbells: Slab::new(),
            unwatched_jobs: Vec::new(),
            backoff,
            cpu_sharer: None,
            migration: CpuMigration::default(),
            priority: EnginePriority::new(),
            expects_burst: false,
            is_idle: false,
        })
    }

    /// Returns the core, so that another thread can drop it: that makes control verbs.
    pub(super) fn run(mut self) -> Core {
        let mut batch_delay = BatchDelay::default();
        let mut next_doorbell_check = Instant::now();
        let (mut has_endpoint_run, mut has_skipped_poll) = (false, false);
        loop {
            let mut now = Instant::now();
            // The messages of an endpoint that has just run are sent before the network is polled,
            // but never in two consecutive rounds.
            let mut has_read_messages = has_endpoint_run && self.core.collect_messages();
            has_skipped_poll = has_read_messages && !has_skipped_poll;
            let has_transport_events = !has_skipped_poll && self.core.poll(now);
            if !self.handle_requests(now) {
                return self.core;
            }
            if self.core.has_bulk_in_flight() {
                now = Instant::now();
            } else if self.cpu_sharer.is_some() {
                has_read_messages |= self.core.collect_messages();
            } else {
                batch_delay.collect_messages(|| self.core.collect_messages());
            }
            let has_worked = self.core.run_round(now);
            batch_delay.finish_round();
            self.forward_events();
            let has_notified = self.core.take_notified_flag();
            // Keepalives and commands do not count, so an idle engine sleeps again at once.
            if has_worked {
                self.backoff.reset();
                self.is_idle = false;
            }
            // A notified endpoint is not kept waiting for this system call, unless it is overdue.
            let check_delay = if has_notified { DOORBELL_CHECK_INTERVAL } else { Duration::ZERO };
            if now >= next_doorbell_check + check_delay {
                next_doorbell_check = now + DOORBELL_CHECK_INTERVAL;
                self.wait_for_events(Some(Duration::ZERO));
            }
            let round = Round {
                start: now,
                has_transport_events,
                has_read_messages,
                has_worked,
                has_notified,
            };
            has_endpoint_run = self.wait_after_round(&round);
        }
    }

    /// Spins, yields or sleeps as needed. Returns whether it has yielded to an endpoint.
    fn wait_after_round(&mut self, round: &Round) -> bool {
        let handoff = self.read_cpu_requests(round.start);
        let is_busy = round.has_worked || round.has_transport_events;
        let Some(sharer) = &mut self.cpu_sharer else {
            self.priority.match_threads(1);
            // Bulk data needs the copies of its endpoints as much as those of the engine.
            let is_endpoint_next = round.has_notified || self.core.has_bulk_in_flight();
            if round.has_worked && is_endpoint_next && self.backoff.is_contended() {
                self.backoff.wait_step();
            } else if !is_busy && (self.is_idle || self.backoff.wait_step() == BackoffStep::Sleep) {
                self.is_idle = true;
                self.sleep();
            }
            return false;
        };
        self.priority.match_threads(sharer.thread_count);
        self.expects_burst = handoff.is_none() && (self.expects_burst || round.has_read_messages);
        let keeps_cpu = match handoff {
            _ if round.has_notified => false,
            Some(handoff) => {
                let deadline = round.start + MAX_HANDOFF_DURATION;
                (is_busy || handoff == Handoff::UntilNotified)
                    && round.start < *sharer.handoff_deadline.get_or_insert(deadline)
            }
            None => is_busy,
        };
        if keeps_cpu {
            return false;
        }
        sharer.handoff_deadline = None;
        let Some(shared_cpu) = self.core.get_shared_cpu(sharer.job) else {
            self.cpu_sharer = None;
            return false;
        };
        shared_cpu.clear_request();
        if sharer.thread_count == 1 && self.migration.try_migrate(round.start) {
            self.cpu_sharer = None;
            return false;
        }
        let step = match shared_cpu.get_request() {
            // An endpoint that was blocked has preempted this thread, and waits again.
            Some(CpuRequest { handoff: Some(_), .. }) => BackoffStep::Yielded,
            _ => {
                let has_endpoint_polled = || shared_cpu.get_request().is_some();
                self.backoff.yield_to_endpoint(sharer.thread_count, has_endpoint_polled)
            }
        };
        if step == BackoffStep::Sleep {
            self.sleep();
        }
        step == BackoffStep::Yielded
    }

    /// Publishes this thread's CPU and updates `cpu_sharer`. Returns the handoff that is in
    /// progress.
    fn read_cpu_requests(&mut self, now: Instant) -> Option<Handoff> {
        let (cpu, mut handoff, mut has_sharer) = (SharedCpu::get_current_cpu(), None, false);
        self.cpu_sharer.take_if(|sharer| now >= sharer.expires_at);
        for (job, shared_cpu) in self.core.iter_shared_cpus() {
            shared_cpu.set_engine_cpu(cpu);
            let Some(request) = shared_cpu.get_request() else { continue };
            let previous = self.cpu_sharer.take_if(|sharer| sharer.job == job);
            if request.cpu != cpu || std::mem::replace(&mut has_sharer, true) {
                shared_cpu.clear_request();
                continue;
            }
            handoff = request.handoff;
            self.cpu_sharer = Some(CpuSharer {
                job,
                thread_count: request.thread_count.into(),
                expires_at: now + CPU_SHARING_TIMEOUT,
                handoff_deadline: previous.and_then(|sharer| sharer.handoff_deadline),
            });
        }
        handoff
    }

    /// Returns false after `EngineRequest::Stop`.
    fn handle_requests(&mut self, now: Instant) -> bool {
        while let Ok(request) = self.requests.try_recv() {
            match request {
                EngineRequest::Stop => return false,
                EngineRequest::Command(command) => self.core.handle_command(now, command),
                EngineRequest::AddJob(job, doorbell) => {
                    self.watch_doorbell(job.job, doorbell);
                    self.core.handle_command(now, EngineCommand::AddJob(job));
                }
            }
        }
        true
    }

    /// A job could make a read of its doorbell block, so only the edges of its writes are used.
    fn watch_doorbell(&mut self, job: JobInstance, doorbell: Arc<OwnedFd>) {
        let data = EventData::new_u64(self.doorbells.vacant_key() as u64);
        if epoll::add(&self.epoll, &doorbell, data, EventFlags::IN | EventFlags::ET).is_ok() {
            self.doorbells.insert((job, doorbell));
        } else {
            self.unwatched_jobs.push(job);
        }
    }

    fn forward_events(&mut self) {
        while let Some(event) = self.core.pop_event() {
            if let EngineEvent::JobRemoved(report) = &event {
                self.unwatched_jobs.retain(|&job| job != report.job);
                self.doorbells.retain(|_, (job, doorbell)| {
                    // Endpoints may hold it open, so closing it would not remove it from the set.
                    *job != report.job || epoll::delete(&self.epoll, &**doorbell).is_err()
                });
            }
            (self.on_event)(event);
        }
    }

    fn sleep(&mut self) {
        let expects_burst = std::mem::take(&mut self.expects_burst);
        // A doorbell check may have consumed the edge of a request that is still unread.
        if std::mem::take(&mut self.has_requests) {
            return;
        }
        let polled_job = self.cpu_sharer.as_ref().filter(|_| expects_burst).map(|it| it.job);
        if !self.core.prepare_sleep_except(polled_job) {
            return;
        }
        if polled_job.is_some() {
            // `epoll::wait` rounds its timeout up to a millisecond. A signal only ends this early.
            let mut descriptors = [PollFd::new(&self.epoll, PollFlags::IN)];
            let _ = poll(&mut descriptors, Timespec::try_from(BURST_SLEEP).ok().as_ref());
            self.wait_for_events(Some(Duration::ZERO));
        } else {
            let timeouts = [
                self.core
                    .get_next_deadline()
                    .map(|at| at.saturating_duration_since(Instant::now())),
                (!self.unwatched_jobs.is_empty()).then_some(UNWATCHED_POLL_INTERVAL),
            ];
            self.wait_for_events(timeouts.into_iter().flatten().min());
        }
        self.core.finish_sleep();
    }

    fn wait_for_events(&mut self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut buffer = [MaybeUninit::uninit(); MAX_EPOLL_EVENTS];
        // It fails only when a signal interrupts it.
        let (events, _) =
            epoll::wait(&self.epoll, &mut buffer, timeout.as_ref()).unwrap_or_default();
        for event in events {
            match event.data.u64() {
                REQUEST_EVENT => self.has_requests = true,
                TRANSPORT_EVENT => self.core.finish_sleep(),
                index => self.core.handle_doorbell(self.doorbells[index as usize].0),
            }
        }
        self.unwatched_jobs.iter().for_each(|&job| self.core.handle_doorbell(job));
    }
}
