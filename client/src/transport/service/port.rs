//! This endpoint's side of the command and event queues to one engine.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use trunkline_proto::backoff::{Backoff, Handoff, HandoffConditions};
use trunkline_proto::ids::{FlowId, Slot};
use trunkline_proto::shm::{
    Command, CpuRequest, Event, JobHeader, Port, QueueReader, QueueWriter, ReplayLog, Shared,
    SharedCpu,
};

use crate::clock;

pub(super) struct EnginePort {
    shared: Shared<Port>,
    job_header: Shared<JobHeader>,
    slot: Slot,
    engine: usize,
    commands: QueueWriter,
    events: QueueReader,
    /// Commands that wait for space in the queue, or for a service.
    backlog: VecDeque<Command>,
    /// The doorbells of all engines. `None` while no service reads the port.
    doorbells: Option<Arc<[OwnedFd]>>,
    /// The engine's last sleep for which its doorbell was written.
    last_sleep: u32,
    /// Whether commands were written since the last empty poll or handoff.
    has_new_commands: bool,
    /// Whether the engine may not have read those commands.
    has_unread_commands: bool,
}

impl EnginePort {
    pub(super) fn new(
        shared: Shared<Port>,
        job_header: Shared<JobHeader>,
        slot: Slot,
        engine: usize,
        doorbells: Option<Arc<[OwnedFd]>>,
    ) -> Self {
        let (commands, events, backlog) = Default::default();
        Self {
            shared,
            job_header,
            slot,
            engine,
            commands,
            events,
            backlog,
            doorbells,
            last_sleep: 0,
            has_new_commands: false,
            has_unread_commands: false,
        }
    }

    pub(super) fn shared(&self) -> &Port {
        &self.shared
    }

    #[inline]
    pub(super) fn needs_poll(&mut self) -> bool {
        self.events.is_ready(&self.shared.events) || !self.backlog.is_empty()
    }

    #[inline(always)]
    pub(super) fn can_submit_sends(&mut self, count: usize) -> bool {
        self.doorbells.is_some()
            && self.backlog.is_empty()
            && self.commands.has_space(&self.shared.commands, count * Command::SEND_WORDS)
    }

    /// Writes a command for which [`can_submit_sends`](Self::can_submit_sends) has found space.
    #[inline(always)]
    pub(super) fn submit_send(&mut self, command: &Command) {
        self.commands.push(&self.shared.commands, command);
        self.notify_unless_polled();
    }

    /// Writes `commands` now or later, in order.
    pub(super) fn submit(&mut self, commands: impl IntoIterator<Item = Command>) {
        self.backlog.extend(commands);
        self.flush_backlog();
    }

    /// Writes the commands that now fit. Returns whether any did.
    pub(super) fn flush_backlog(&mut self) -> bool {
        let initial_len = self.backlog.len();
        while let Some(command) = self.backlog.front()
            && self.doorbells.is_some()
            && self.commands.push(&self.shared.commands, command)
        {
            self.backlog.pop_front();
        }
        let has_written = self.backlog.len() < initial_len;
        if has_written {
            self.notify_unless_polled();
        }
        has_written
    }

    #[inline]
    fn notify_unless_polled(&mut self) {
        (self.has_new_commands, self.has_unread_commands) = (true, true);
        if !self.shared.poll_flag.is_set() {
            self.notify_engine();
        }
    }

    /// Makes the engine poll this port.
    #[inline(never)]
    pub(super) fn notify_engine(&mut self) {
        if self.job_header.ready_bitmaps[self.engine].mark(self.slot, &mut self.last_sleep)
            && let Some(doorbell) = self.doorbells.as_ref().and_then(|all| all.get(self.engine))
        {
            // It fails only if the counter is full, and then the engine is awake already.
            let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
            // An engine that has preempted this thread and sleeps again has read the commands.
            let bitmap = &self.job_header.ready_bitmaps[self.engine];
            self.has_unread_commands &= !bitmap.has_slept_again(self.last_sleep);
        }
    }

    /// Lets the engine take the next step after an empty poll. `thread_count` is the job's threads
    /// for each CPU. Returns whether the engine has had this thread's CPU.
    #[inline]
    pub(super) fn yield_to_engine(
        &mut self,
        backoff: &mut Backoff,
        thread_count: u32,
        is_only_thread: bool,
    ) -> bool {
        if std::mem::take(&mut self.has_new_commands) {
            backoff.record_engine_traffic();
        }
        let has_commands = std::mem::take(&mut self.has_unread_commands);
        let is_engine_awake = !self.job_header.ready_bitmaps[self.engine].is_engine_asleep();
        if let Some(cpu) = self.find_shared_cpu() {
            let thread_count = thread_count.min(u8::MAX.into()) as u8;
            let request = CpuRequest { cpu, thread_count, handoff: None };
            self.job_header.shared_cpus[self.engine].post_request(request);
            let conditions = HandoffConditions { has_commands, is_engine_awake, is_only_thread };
            // Among several threads, the next step may be that of any other.
            if thread_count == 1
                && let Some(handoff) = backoff.select_handoff(conditions, clock::now())
            {
                self.hand_off_cpu(backoff, cpu, handoff);
                return true;
            }
        }
        // An engine that expects a burst sleeps with the poll flag set.
        if has_commands && !is_engine_awake {
            self.notify_engine();
        }
        false
    }

    /// Lets an engine on this thread's CPU execute the new commands now.
    pub(super) fn flush_commands(&mut self, backoff: &mut Backoff) {
        if self.has_unread_commands
            && backoff.may_sleep()
            && let Some(cpu) = self.find_shared_cpu()
        {
            self.has_unread_commands = false;
            backoff.record_engine_traffic();
            self.hand_off_cpu(backoff, cpu, Handoff::UntilIdle);
        }
    }

    /// This thread's CPU, if a running engine has last used it.
    #[inline]
    fn find_shared_cpu(&self) -> Option<u16> {
        let engine_cpu = self.job_header.shared_cpus[self.engine].get_engine_cpu();
        engine_cpu.filter(|&cpu| self.doorbells.is_some() && cpu == SharedCpu::get_current_cpu())
    }

    #[inline(never)]
    fn hand_off_cpu(&mut self, backoff: &mut Backoff, cpu: u16, handoff: Handoff) {
        let request = CpuRequest { cpu, thread_count: 1, handoff: Some(handoff) };
        self.job_header.shared_cpus[self.engine].post_request(request);
        self.notify_engine();
        let shared_cpu = &self.job_header.shared_cpus[self.engine];
        let is_pending = || shared_cpu.get_request().is_some_and(|it| it.handoff.is_some());
        backoff.yield_to_engine(is_pending, || shared_cpu.wait_for_handoff_end());
    }

    pub(super) fn pop_event(&mut self) -> Option<Event> {
        let event = self.events.pop(&self.shared.events).expect("a well-formed event");
        if self.events.release_space(&self.shared.events) {
            self.notify_engine();
        }
        event
    }

    /// Asks the engine for a wake-up when it frees space, if commands or `has_queued_messages`
    /// wait.
    pub(super) fn request_space(&self, has_queued_messages: bool) {
        if has_queued_messages || !self.backlog.is_empty() {
            self.shared.commands.request_space();
        }
    }

    /// Stops writing commands, as the service has ended.
    pub(super) fn suspend(&mut self) {
        self.doorbells = None;
    }

    pub(super) fn clear_backlog(&mut self) {
        self.backlog.clear();
    }

    /// Frees the replay logs of a flow that the engine has closed.
    pub(super) fn release_logs(&self, flow: FlowId) {
        let logs = self.shared.iterate_replay_logs();
        logs.filter(|log| log.read_state().is_some_and(|state| state.flow == flow))
            .for_each(ReplayLog::release);
    }

    /// Empties the shared queues for a new engine.
    pub(super) fn clear_queues(&self) {
        self.shared.commands.clear();
        self.shared.events.clear();
        self.shared.delivery_marks.clear_marks();
        self.shared.batch_watch.clear_request();
        self.shared.iterate_replay_logs().for_each(ReplayLog::release);
        self.shared.poll_flag.set(false);
    }
}
