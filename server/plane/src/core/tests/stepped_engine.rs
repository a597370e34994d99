//! An engine's loop, run one iteration at a time under virtual time.
//!
//! A core that sleeps is not run until something would wake it, so a lost wake-up stalls a test.

use std::collections::VecDeque;
use std::time::Instant;

use trunkline_proto::ids::JobInstance;

use super::fake_transport::FakeTransport;
use crate::core::{Core, EngineCommand, EngineEvent, Settings};
use crate::transport::{Transport, TransportKind};

pub(super) struct SteppedEngine {
    pub(super) core: Core,
    /// The events that the core has emitted.
    pub(super) events: Vec<EngineEvent>,
    commands: VecDeque<EngineCommand>,
    signalled_doorbells: Vec<JobInstance>,
    /// The idle steps after which it tries to sleep.
    spin_step_count: u32,
    idle_step_count: u32,
    is_asleep: bool,
}

impl SteppedEngine {
    pub(super) fn new(
        index: usize,
        settings: Settings,
        transport: FakeTransport,
        spin_step_count: u32,
        now: Instant,
    ) -> Self {
        Self {
            core: Core::new(index, settings, [Box::new(transport) as Box<dyn Transport>], now),
            events: Vec::new(),
            commands: VecDeque::new(),
            signalled_doorbells: Vec::new(),
            spin_step_count,
            idle_step_count: 0,
            is_asleep: false,
        }
    }

    pub(super) fn send_command(&mut self, command: EngineCommand) {
        self.commands.push_back(command);
    }

    pub(super) fn signal_doorbell(&mut self, job: JobInstance) {
        self.signalled_doorbells.push(job);
    }

    /// Whether it is awake, or something would wake it at `now`.
    pub(super) fn is_runnable(&mut self, now: Instant) -> bool {
        !self.is_asleep
            || !self.commands.is_empty()
            || !self.signalled_doorbells.is_empty()
            || self.core.get_next_deadline().is_some_and(|deadline| deadline <= now)
            || !self.core.get_transport_mut(TransportKind::Rdma).unwrap().prepare_sleep()
    }

    /// Returns whether it ran.
    pub(super) fn run_step(&mut self, now: Instant) -> bool {
        if !self.is_runnable(now) {
            return false;
        }
        self.signalled_doorbells.drain(..).for_each(|job| self.core.handle_doorbell(job));
        self.core.poll(now);
        self.commands.drain(..).for_each(|command| self.core.handle_command(now, command));
        self.idle_step_count = if self.core.run_round(now) { 0 } else { self.idle_step_count + 1 };
        self.events.extend(std::iter::from_fn(|| self.core.pop_event()));
        self.is_asleep = self.idle_step_count >= self.spin_step_count && self.core.prepare_sleep();
        true
    }
}
