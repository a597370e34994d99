//! The inputs that every component reads (time, settings) and the queues to which it reports
//! (timers, events).

use std::collections::VecDeque;
use std::time::Instant;

use trunkline_proto::ids::NodeId;

use super::event::{CoreEvent, EngineEvent};
use super::settings::Settings;
use super::timers::{Timer, TimerQueue};

pub(crate) struct Context {
    engine_index: usize,
    settings: Settings,
    now: Instant,
    timers: TimerQueue,
    core_events: VecDeque<CoreEvent>,
    engine_events: VecDeque<EngineEvent>,
    has_progressed: bool,
}

impl Context {
    pub fn new(engine_index: usize, settings: Settings, now: Instant) -> Self {
        Self {
            engine_index,
            settings,
            now,
            timers: TimerQueue::default(),
            core_events: VecDeque::new(),
            engine_events: VecDeque::new(),
            has_progressed: false,
        }
    }

    #[inline]
    pub fn engine_index(&self) -> usize {
        self.engine_index
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.now
    }

    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub fn set_timer(&mut self, deadline: Instant, timer: Timer) {
        self.timers.insert(deadline, timer);
    }

    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.timers.get_next_deadline()
    }

    #[inline]
    pub fn pop_expired_timer(&mut self) -> Option<Timer> {
        self.timers.pop_expired_timer(self.now)
    }

    pub fn push_core_event(&mut self, event: CoreEvent) {
        self.core_events.push_back(event);
    }

    #[inline]
    pub fn has_core_events(&self) -> bool {
        !self.core_events.is_empty()
    }

    pub fn pop_core_event(&mut self) -> Option<CoreEvent> {
        self.core_events.pop_front()
    }

    pub fn push_engine_event(&mut self, event: EngineEvent) {
        self.engine_events.push_back(event);
    }

    #[inline]
    pub fn pop_engine_event(&mut self) -> Option<EngineEvent> {
        self.engine_events.pop_front()
    }

    /// Removes each `TrunkRequested` for `peer` that the control plane has not read yet.
    pub fn cancel_trunk_requests(&mut self, peer: NodeId) {
        self.engine_events.retain(
            |event| !matches!(event, EngineEvent::TrunkRequested { node, .. } if *node == peer),
        );
    }

    /// Records work for a job, which keeps the engine awake. Keepalives do not count.
    #[inline]
    pub fn mark_progress(&mut self) {
        self.has_progressed = true;
    }

    /// Returns whether `mark_progress` was called since the last call.
    #[inline]
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }
}
