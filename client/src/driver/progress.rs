//! The progress loop: one step of all that an endpoint does by itself, and waiting between steps.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use trunkline_proto::backoff::{Backoff, BackoffStep};

use super::Driver;
use super::dropped::DroppedHandle;
use super::foreign::ForeignProgress;
use super::wait_reporter::GetBlockingCall;
use super::waiter::{MAX_SLEEP, SleepConditions, Sleeper, read_wait_mode};
use crate::protocol::{CompletionTarget, OperationId, Started};
use crate::transport::PollBudget;
use crate::{Error, Result, Source, Status, clock};

/// The steps between two clock reads of an endpoint that never pauses.
const STEPS_PER_CLOCK_READ: u32 = 1024;

impl Driver {
    /// Advances every operation, without waiting. Returns whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> bool {
        if self.is_forked() {
            return false;
        }
        let completed_count = self.completed_count();
        self.run_tick_if_due();
        self.run_step() || self.completed_count() != completed_count
    }

    /// [`poll`](Self::poll) without the clock read.
    #[inline]
    fn run_step(&mut self) -> bool {
        self.release_dropped_handles();
        let mut has_progress = self.may_receive()
            && self.receive_queues.poll(&mut self.stack, PollBudget::UntilSatisfied);
        if self.engine_count() > 0 {
            has_progress |= self.stack.transport_mut().poll_remote();
            if self.session.has_direct_offers()
                || self.stack.transport().direct().has_unsent_requests()
            {
                self.exchange_direct_messages();
                has_progress = true;
            }
        }
        if !self.stack.is_idle() {
            has_progress |= self.advance_protocols();
        }
        if self.departures.is_check_due() || self.stack.transport().may_have_endings() {
            self.check_departures();
            has_progress = true;
        }
        has_progress | self.barrier.take_progress()
    }

    /// At `unexpected_limit` senders are paused. Their RTS messages then stay in the rings too,
    /// unless that could keep one of this endpoint's operations from completing.
    #[inline(always)]
    fn may_receive(&self) -> bool {
        let has_space = self.stack.flow_control().is_below_limit()
            || self.is_waiting()
            || !self.stack.windows().is_empty();
        // The inbox of a failed endpoint may belong to another one.
        has_space && self.stack.failure().is_none()
    }

    /// Asks the service for direct connections, and accepts those that it has passed.
    #[cold]
    fn exchange_direct_messages(&mut self) {
        let router = self.stack.transport_mut();
        while let Some(peer) = router.pop_direct_request() {
            self.session.connection_mut().request_direct(&peer);
        }
        for offer in self.session.take_direct_offers() {
            router.accept_direct_offer(offer, self.process);
        }
    }

    fn schedule_socket_read(&mut self) {
        if self.stack.transport().direct().has_connections() {
            self.receive_queues.schedule_socket_read(self.count_threads_per_cpu(1) > 1);
        }
    }

    #[inline(never)]
    pub(super) fn run_step_out_of_line(&mut self) {
        self.run_step();
    }

    #[inline(never)]
    fn advance_protocols(&mut self) -> bool {
        if self.stack.detector_mut().has_unsent_probes() {
            self.send_deadlock_probes();
        }
        let has_progress = self.stack.make_progress();
        if has_progress {
            self.wait_reporter.record_transfer();
            if self.stack.has_unstaged_data() {
                self.waiter.flush_commands(self.stack.transport_mut().service_mut());
            }
        }
        has_progress
    }

    #[cold]
    fn send_deadlock_probes(&mut self) {
        self.departures.advance_epoch();
        let straggler = self.barrier.find_straggler();
        let straggler =
            straggler.and_then(|rank| self.stack.transport_mut().resolve_number(rank).ok());
        let rank_count = if self.is_ranked() { self.segment().job_kind().rank_count() } else { 0 };
        self.stack.send_probes(rank_count as usize, straggler);
    }

    /// Whether an operation or a caller is waiting for a peer.
    #[inline]
    fn is_waiting(&self) -> bool {
        self.stack.requests().pending_count() > 0
            || self.waiter.is_caller_waiting()
            || self.barrier.is_waiting()
    }

    /// Runs `action` for a caller that waits for a message, and so must receive past
    /// `unexpected_limit`.
    #[inline]
    pub(crate) fn run_as_waiter<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let was_waiting = self.waiter.replace_caller_waiting(true);
        let result = action(self);
        self.waiter.replace_caller_waiting(was_waiting);
        result
    }

    #[inline]
    pub(super) fn release_dropped_handles(&mut self) {
        if self.dropped.may_have_handles() {
            self.detach_dropped_handles();
        }
    }

    /// Cancels a dropped receive, and lets a dropped send continue.
    #[cold]
    fn detach_dropped_handles(&mut self) {
        for handle in self.dropped.take_handles() {
            let (request, buffer) = match handle {
                DroppedHandle::Request(request, buffer) => {
                    self.stack.fail_receive(request, Error::Cancelled);
                    (request, buffer)
                }
                // Closing has revoked all windows and declined all claimed messages.
                DroppedHandle::Window(_, buffer) if self.stack.is_closing() => {
                    self.dropped.retain_buffer(buffer);
                    continue;
                }
                DroppedHandle::Claim(_) if self.stack.is_closing() => continue,
                DroppedHandle::Window(window, buffer) => (self.stack.start_revoke(window), buffer),
                DroppedHandle::Claim(claim) => {
                    self.stack.discard_claimed_message(claim);
                    continue;
                }
            };
            self.stack.requests_mut().set_target(request, CompletionTarget::Detached(buffer));
        }
    }

    #[inline]
    fn run_tick_if_due(&mut self) {
        if self.waiter.take_tick() {
            self.run_tick();
        }
    }

    /// The periodic work.
    #[cold]
    fn run_tick(&mut self) {
        self.check_service();
        if self.stack.failure().is_some() {
            return;
        }
        self.stack.shrink_staging();
        self.stack.deregister_retired_regions();
        self.stack.transport_mut().free_forgotten_peers();
        self.stack.transport_mut().shm_mut().recheck_disconnects();
        self.serve_reconnect_requests();
        for peer in self.receive_queues.shm_mut().select_evictions() {
            self.stack.evict_from_fast_ring(peer);
        }
        self.stack.transport_mut().run_direct_timers();
        self.schedule_socket_read();
        self.stack.check_paused_senders(self.is_waiting());
        self.waiter.update_oversubscription();
        self.departures.check_failure_deadline();
        let (member, is_caller_waiting) = (self.session.member(), self.waiter.is_caller_waiting());
        self.wait_reporter.publish_wait(member, &self.stack, &self.barrier, is_caller_waiting);
    }

    /// Waits for an operation that has just been started, and takes its result.
    #[inline(always)]
    pub fn wait_for_result(&mut self, started: Started) -> Result<Status> {
        match started {
            Started::Done(status) => Ok(status),
            Started::Pending(id) => {
                if !self.is_complete(id) {
                    self.wait_for_completion(id, None);
                }
                self.take_result(id).unwrap_or(Err(Error::Forked))
            }
        }
    }

    /// Waits until an operation is complete or `deadline` has passed, and returns whether it is.
    #[inline(never)]
    pub fn wait_for_completion(&mut self, id: OperationId, deadline: Option<Instant>) -> bool {
        self.wait_until(deadline, |driver| {
            if deadline.is_none() && driver.is_alone() {
                driver.fail_unmatchable_receive(id);
            }
            driver.is_complete(id)
        })
    }

    /// Fails `id` if it is a receive from any source, for which the last remaining rank waits.
    #[cold]
    pub fn fail_unmatchable_receive(&mut self, id: OperationId) {
        let is_wildcard =
            |driver: &Self| driver.stack.requests().get_posted_source(id) == Some(Source::Any);
        // It may have sent to itself.
        while is_wildcard(self) && self.run_step() {}
        if is_wildcard(self) {
            self.stack.fail_receive(id, self.departures.get_first_death().unwrap_or(Error::Alone));
        }
    }

    /// Makes progress until `is_done` or `deadline`, and returns whether it is done. In a forked
    /// child it returns false at once.
    #[inline]
    pub fn wait_until(
        &mut self,
        deadline: Option<Instant>,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        if self.is_forked() {
            return false;
        }
        if is_done(self) {
            return true;
        }
        self.backoff_mut().reset();
        let is_done = self.run_as_waiter(|driver| {
            let mut step_count = 0;
            loop {
                let backoff_step = if driver.run_step() {
                    if is_done(driver) {
                        return true;
                    }
                    driver.backoff_mut().reset();
                    step_count += 1;
                    // A deadline must also hold under a flood of other messages.
                    if deadline.is_none() && step_count < STEPS_PER_CLOCK_READ {
                        continue;
                    }
                    BackoffStep::Yielded
                } else if driver.yield_to_engines(1) {
                    BackoffStep::Yielded
                } else {
                    driver.backoff_mut().wait_step()
                };
                if backoff_step != BackoffStep::Spun {
                    step_count = 0;
                    let is_before_deadline = driver.finish_pause(backoff_step, deadline);
                    let is_done = is_done(driver);
                    if is_done || !is_before_deadline {
                        return is_done;
                    }
                }
            }
        });
        self.finish_wait();
        is_done
    }

    /// Withdraws the wake-up request and the wait reason of a wait that has slept.
    #[inline]
    pub(crate) fn finish_wait(&mut self) {
        if self.waiter.has_slept() {
            self.waiter.stop_sleeping();
        }
    }

    /// Sleeps, or does the periodic work after a yield. Returns false once `deadline` has passed.
    #[inline(never)]
    fn finish_pause(&mut self, backoff_step: BackoffStep, deadline: Option<Instant>) -> bool {
        let remaining = deadline.map(|deadline| deadline.saturating_duration_since(clock::now()));
        if self.waiter.poll_foreign(backoff_step) != BackoffStep::Sleep {
            self.run_tick_if_due();
        } else if let Some(timeout) = self.prepare_sleep() {
            self.waiter.sleep(remaining.map_or(timeout, |remaining| remaining.min(timeout)));
        } else {
            self.backoff_mut().reset();
        }
        remaining != Some(Duration::ZERO)
    }

    /// Call this after an empty poll, with the number of endpoints that the thread polls in turn.
    /// If an engine shares the thread's CPU and has the next step, it runs for some microseconds.
    /// Returns whether one has; the caller should then poll again without a pause.
    #[inline]
    pub fn yield_to_engines(&mut self, endpoints_per_thread: u32) -> bool {
        let router = self.stack.transport_mut();
        let (has_sockets, service) = (router.direct().has_connections(), router.service_mut());
        service.engine_count() > 0
            && !self.process.is_inherited()
            && self.waiter.yield_to_engines(service, endpoints_per_thread, has_sockets)
    }

    /// This endpoint's wait policy, for a caller that polls instead of waiting.
    #[inline]
    pub fn backoff_mut(&mut self) -> &mut Backoff {
        self.waiter.backoff_mut()
    }

    /// Makes this endpoint's blocking calls advance `foreign` too.
    pub fn set_foreign_progress(&mut self, foreign: &'static dyn ForeignProgress) {
        self.waiter.set_foreign_progress(foreign);
    }

    /// While this is set, polls are those of a progress thread, and status does not count them as
    /// calls of the program.
    pub fn set_background(&mut self, is_background: bool) {
        self.wait_reporter.set_background(is_background);
    }

    /// Lets status tell one long call of the library that polls this endpoint from many short ones.
    pub fn set_blocking_call_source(&mut self, get_blocking_call: GetBlockingCall) {
        self.wait_reporter.set_blocking_call_source(get_blocking_call);
    }

    /// The same policy for a thread that waits without an endpoint.
    pub fn create_backoff() -> Backoff {
        Backoff::new(read_wait_mode().unwrap_or_default())
    }

    /// The job's threads on this node for each of its CPUs, rounded up, if each thread has
    /// `endpoints_per_thread` endpoints.
    pub fn count_threads_per_cpu(&self, endpoints_per_thread: u32) -> u32 {
        self.waiter.count_threads_per_cpu(endpoints_per_thread)
    }

    /// A handle for sleeping while another thread uses the endpoint.
    pub fn create_sleeper(&self) -> Sleeper {
        self.waiter.create_sleeper()
    }

    /// A descriptor that becomes readable whenever a [`Sleeper`] would wake. The first call starts
    /// a thread.
    pub fn get_wait_descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.check_usable()?;
        self.waiter.get_descriptor().map_err(Error::system("create the wait descriptor"))
    }

    /// Asks peers and engines to wake this endpoint when there is work, and polls once more. Unless
    /// that found work, it returns how long a [`Sleeper`] may sleep before the next call of this.
    ///
    /// A thread that meanwhile starts an operation that does not complete at once must
    /// [wake](Sleeper::wake) the sleeper.
    pub fn prepare_sleep(&mut self) -> Option<Duration> {
        if self.is_forked() {
            return Some(MAX_SLEEP);
        }
        self.waiter.arm_wake_flag();
        let (router, blocked_peers) =
            (self.stack.transport(), self.stack.send_queues().blocked_peers());
        blocked_peers.iter().for_each(|&peer| router.shm().request_space(peer));
        router.service().request_space(!blocked_peers.is_empty());
        if !blocked_peers.is_empty() {
            // Their space may be held by messages to receivers that make no call.
            self.stack.transport_mut().service_mut().resync_all();
        }
        self.barrier.request_wakeup();
        self.stack.expire_stall_timeouts();
        self.schedule_socket_read();
        if self.poll() {
            self.waiter.stop_sleeping();
            return None;
        }
        let mut conditions = self.get_sleep_conditions();
        conditions.must_poll |=
            self.may_receive() && !self.stack.transport_mut().direct_mut().request_wakeup();
        Some(self.waiter.start_sleep(conditions))
    }

    /// Ends the prepared sleeps of all threads.
    pub fn wake_sleepers(&mut self) {
        self.waiter.wake_sleepers();
    }

    fn get_sleep_conditions(&self) -> SleepConditions {
        let (shm, blocked_peers) =
            (self.stack.transport().shm(), self.stack.send_queues().blocked_peers());
        let timers = [
            self.session.connection().get_next_attempt(),
            // A collective that fails just after this deadline reads the clock a few more times.
            self.departures.get_failure_deadline(MAX_SLEEP),
            self.stack.flow_control().get_stall_check_deadline(),
        ];
        SleepConditions {
            must_poll: self.stack.windows().has_revocations()
                || self.stack.has_reconnect_requests() && self.stack.failure().is_none()
                || blocked_peers.iter().any(|&peer| shm.is_inbox_contended(peer)),
            has_fast_rings: self.receive_queues.shm().has_fast_rings(),
            uses_service: self.engine_count() > 0 && self.stack.failure().is_none(),
            next_timer: timers
                .into_iter()
                .flatten()
                .min()
                .filter(|_| self.stack.failure().is_none()),
        }
    }
}
