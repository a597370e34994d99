//! The ports of one engine, and the lists of those to poll, to wake and to check for drain.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slotmap::SlotMap;
use trunkline_proto::Malformed;
use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, OperationId};
use trunkline_proto::limits::AREA_BYTES;
use trunkline_proto::shm::{Ending, Event, OperationStatus};
use trunkline_proto::wire::EndpointRef;

use super::absent::{AbsentEndpoints, PortLookup};
use super::fence::{Fence, MemoryAccess};
use super::polling::PollSet;
use super::state::{CheckState, Port};
use crate::core::common::command::NewPort;
use crate::core::common::context::Context;
use crate::core::common::event::{CoreEvent, EngineEvent};
use crate::core::common::keys::{JobKey, PortKey};
use crate::core::common::timers::Timer;
use crate::core::job::JobTable;
use crate::transport::ConnectionId;
use crate::transport::set::TransportSet;

pub(crate) struct PortTable {
    ports: SlotMap<PortKey, Port>,
    absent_endpoints: AbsentEndpoints,
    /// Whether a lookup that had no result earlier may have one now.
    is_lookup_retry_due: bool,
    poll_set: PollSet,
    /// The ports that have new events or messages.
    pending_wakeups: Vec<PortKey>,
    has_notified_endpoint: bool,
    /// The ports whose fences or drain may have progressed.
    drain_checks: VecDeque<PortKey>,
    access_count: usize,
    engine_start: Instant,
}

impl PortTable {
    pub fn new(now: Instant) -> Self {
        Self {
            ports: SlotMap::default(),
            absent_endpoints: AbsentEndpoints::default(),
            is_lookup_retry_due: false,
            poll_set: PollSet::default(),
            pending_wakeups: Vec::new(),
            has_notified_endpoint: false,
            drain_checks: VecDeque::new(),
            access_count: 0,
            engine_start: now,
        }
    }

    pub fn len(&self) -> usize {
        self.ports.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Port> {
        self.ports.values()
    }

    pub fn get(&self, key: PortKey) -> Option<&Port> {
        self.ports.get(key)
    }

    pub fn memory_bytes(&self) -> usize {
        let submitted_bytes: usize = self.iter().map(|port| port.submitted().memory_bytes()).sum();
        self.ports.capacity() * size_of::<Port>() + submitted_bytes
    }

    pub fn add_port(&mut self, new_port: NewPort, jobs: &mut JobTable, context: &Context) {
        let NewPort { job: instance, number, slot, .. } = new_port;
        let Some(job) = jobs.find_job(instance) else { return };
        if jobs[job].is_removed() || jobs[job].find_port(number).is_some() {
            return;
        }
        let key = self.ports.insert(Port::new(new_port, job, self.engine_start, context));
        jobs[job].add_port(number, slot, key);
        self.absent_endpoints.clear_ending(instance, number);
        self.is_lookup_retry_due = true;
        // The endpoint may have marked the ready bitmap before `AddPort` arrived.
        self.start_polling(key, jobs, context);
    }

    /// Records that the control plane has ended the port, which is removed once it has drained.
    pub fn release_port(&mut self, key: PortKey, jobs: &mut JobTable, context: &mut Context) {
        let port = &mut self.ports[key];
        port.is_released = true;
        // A responsive peer holds a grant for as long as its endpoint has not resumed.
        if port.fences.has_accesses() {
            let deadline = context.now() + context.settings().get_access_timeout();
            context.set_timer(deadline, Timer::AccessTimeout(key));
        }
        jobs[port.job()].release_slot(port.slot(), key);
        // Pulls may be waiting for the port to declare its rejected peers.
        self.is_lookup_retry_due = true;
        self.schedule_drain_check(key);
    }

    /// Ends a port whose endpoint wrote a malformed command. No other port is affected.
    pub fn fail_port(&mut self, key: PortKey, error: &Malformed, context: &mut Context) {
        let port = &mut self.ports[key];
        port.mark_ended(Ending::Died);
        let EndpointId { job, number, .. } = port.address().id();
        let reason = error.to_string();
        context.push_engine_event(EngineEvent::ClientMalformed { job, number, reason });
        self.schedule_drain_check(key);
    }

    pub fn handle_event(&mut self, event: &CoreEvent, jobs: &mut JobTable, context: &mut Context) {
        match event {
            CoreEvent::ConnectionDropped(dropped) => {
                for &(port, _) in &dropped.abandoned_writes {
                    self.ports[port].fences.extend_lease(context.now());
                }
                // The port may have no flow to the reader of one of its windows.
                for &(port, reader) in &dropped.expired_writes {
                    self.reject_peer(port, reader, jobs, context);
                }
            }
            CoreEvent::ConnectionOpened(_)
            | CoreEvent::TrunkFailed { .. }
            | CoreEvent::TrunkRemoved(_)
            | CoreEvent::PeerRejected { .. }
            | CoreEvent::JobRemoved(_)
            | CoreEvent::PullCompleted { .. } => {}
        }
    }

    /// Makes the port refuse the messages and reads of `peer`.
    pub fn reject_peer(
        &mut self,
        key: PortKey,
        peer: EndpointId,
        jobs: &mut JobTable,
        context: &mut Context,
    ) {
        let port = &mut self.ports[key];
        if jobs.is_below_flow_limits(port.job(), |usage| usage.rejected_peers, context.settings()) {
            let is_new = port.rejected_peers.insert(peer);
            jobs[port.job()].usage_mut().rejected_peers += usize::from(is_new);
        } else {
            port.rejected_peers.mark_overflowed();
        }
        if port.fences.has_accesses() {
            port.fences.extend_lease(context.now());
        }
        context.push_core_event(CoreEvent::PeerRejected { port: key, peer });
    }

    /// Executes `Command::AcceptPeer`.
    pub fn accept_peer(&mut self, key: PortKey, peer: EndpointId, jobs: &mut JobTable) {
        let port = &mut self.ports[key];
        jobs[port.job()].usage_mut().rejected_peers -=
            usize::from(port.rejected_peers.remove(peer));
    }

    /// Handles one of the `Command::RejectPeer` that a resumed endpoint has announced.
    pub fn declare_rejected_peer(
        &mut self,
        key: PortKey,
        peer: EndpointId,
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> Result<(), Malformed> {
        self.ports[key].rejected_peers.count_declaration()?;
        self.reject_peer(key, peer, jobs, context);
        self.is_lookup_retry_due = true;
        Ok(())
    }
}

/// Lookup of the endpoints that peers name.
impl PortTable {
    /// Finds the port of `endpoint`.
    pub fn find_port(&self, endpoint: EndpointRef, jobs: &JobTable) -> Option<PortLookup> {
        let job = &jobs[jobs.find_job(endpoint.job)?];
        if job.uid() != endpoint.uid {
            return Some(PortLookup::OtherUser);
        }
        job.find_port(endpoint.number).map(PortLookup::Found)
    }

    /// Like `find_port`, after all queued engine commands have been executed. An endpoint without a
    /// port has then ended, unless it may still resume.
    pub fn find_port_or_ending(
        &self,
        endpoint: EndpointRef,
        jobs: &JobTable,
        context: &Context,
    ) -> Option<PortLookup> {
        let default = context.settings().unknown_endpoint_ending;
        self.find_port(endpoint, jobs)
            .or_else(|| self.absent_endpoints.get_ending(endpoint, default).map(PortLookup::Ended))
    }

    pub fn set_resume_pending(&mut self, job: JobInstance, is_pending: bool) {
        self.is_lookup_retry_due |= self.absent_endpoints.set_resume_pending(job, is_pending);
    }

    /// Records the ending of an endpoint that has no port.
    pub fn record_ending(&mut self, job: JobInstance, number: EndpointNumber, ending: Ending) {
        self.absent_endpoints.record_ending(job, number, ending);
        self.is_lookup_retry_due = true;
    }

    pub fn schedule_lookup_retry(&mut self) {
        self.is_lookup_retry_due = true;
    }

    /// Returns whether deferred lookups must be retried, and clears that flag.
    #[inline]
    pub fn take_lookup_retry(&mut self) -> bool {
        std::mem::take(&mut self.is_lookup_retry_due)
    }
}

/// Polling of commands, and notification of endpoints.
impl PortTable {
    #[inline]
    pub fn start_polling(&mut self, key: PortKey, jobs: &mut JobTable, context: &Context) {
        self.poll_set.insert(key, &mut self.ports[key], jobs, context);
    }

    /// Returns the next polled port that has commands. `cursor` is 0 at the start of a round.
    #[inline]
    pub fn find_next_ready(
        &mut self,
        cursor: &mut usize,
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> Option<PortKey> {
        self.poll_set.find_next_ready(cursor, &mut self.ports, jobs, context)
    }

    pub fn handle_recheck_timer(
        &mut self,
        key: PortKey,
        jobs: &mut JobTable,
        context: &mut Context,
    ) {
        if let Some(port) = self.ports.get_mut(key) {
            self.poll_set.handle_recheck_timer(key, port, jobs, context);
        }
    }

    /// Whether a lookup retry or a drain check can progress without an external event.
    pub fn has_ready_work(&self) -> bool {
        let mut queued_ports = self.drain_checks.iter().filter_map(|&key| self.ports.get(key));
        self.is_lookup_retry_due || queued_ports.any(|port| port.check_state == CheckState::Ready)
    }

    /// Stops polling every port that has no commands, except those of `polled_job`. Returns whether
    /// no other port is polled any more.
    pub fn prepare_sleep(&mut self, polled_job: Option<JobKey>, context: &mut Context) -> bool {
        self.poll_set.prepare_sleep(&mut self.ports, polled_job, context)
    }

    #[inline]
    pub fn release_command_space(&mut self, key: PortKey, context: &mut Context) {
        if self.ports[key].release_command_space() {
            self.schedule_wakeup(key, context);
        }
    }

    /// Sends `event` to the endpoint. Returns whether it is in shared memory already.
    #[inline]
    pub fn send_event(
        &mut self,
        key: PortKey,
        event: Event,
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> bool {
        let port = &mut self.ports[key];
        if port.has_ended() {
            return false;
        }
        let is_written = port.push_event(event);
        if is_written {
            self.schedule_wakeup(key, context);
        } else {
            self.flush_event_backlog(key, jobs, context);
        }
        is_written
    }

    /// Sends the completion event of `operation`. Returns whether it is in shared memory already.
    pub fn complete_operation(
        &mut self,
        key: PortKey,
        operation: OperationId,
        (status, value): (OperationStatus, u64),
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> bool {
        self.ports[key].operation_count -= 1;
        self.schedule_drain_check(key);
        self.send_event(key, Event::Completed { operation, status, value }, jobs, context)
    }

    pub fn flush_event_backlog(
        &mut self,
        key: PortKey,
        jobs: &mut JobTable,
        context: &mut Context,
    ) {
        if self.ports[key].flush_event_backlog() {
            self.schedule_wakeup(key, context);
            self.start_polling(key, jobs, context);
        }
    }

    /// Has the endpoint woken by the next `wake_endpoints`.
    #[inline]
    pub fn schedule_wakeup(&mut self, key: PortKey, context: &mut Context) {
        context.mark_progress();
        if !std::mem::replace(&mut self.ports[key].is_wake_pending, true) {
            self.pending_wakeups.push(key);
        }
    }

    #[inline]
    pub fn has_pending_wakeups(&self) -> bool {
        !self.pending_wakeups.is_empty()
    }

    #[inline]
    pub fn wake_endpoints(&mut self, jobs: &JobTable) {
        while let Some(key) = self.pending_wakeups.pop() {
            if let Some(port) = self.ports.get_mut(key) {
                (port.is_wake_pending, self.has_notified_endpoint) = (false, true);
                jobs[port.job()].wake_endpoint(port.slot());
            }
        }
    }

    /// Returns whether an endpoint got an event or a message since the last call.
    #[inline]
    pub fn take_notified_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_notified_endpoint)
    }
}

/// Memory accesses, fences and the drain of ended ports.
impl PortTable {
    #[inline]
    pub fn access_count(&self) -> usize {
        self.access_count
    }

    pub fn begin_access(&mut self, key: PortKey, access: MemoryAccess, context: &mut Context) {
        self.ports[key].fences.add_access(access);
        self.access_count += 1;
        context.mark_progress();
    }

    pub fn end_access(&mut self, key: PortKey, access: MemoryAccess) {
        self.ports[key].fences.remove_access(access);
        self.access_count -= 1;
        self.schedule_drain_check(key);
    }

    /// The connection of each access to the port's memory, if the port still exists.
    pub fn list_accessing_connections(&self, key: PortKey) -> Vec<ConnectionId> {
        self.ports.get(key).map(|port| port.fences.list_connections()).unwrap_or_default()
    }

    pub fn add_fence(&mut self, key: PortKey, fence: Fence) {
        self.ports[key].fences.push_fence(fence);
        self.schedule_drain_check(key);
    }

    pub fn handle_lease_timer(&mut self, key: PortKey) {
        if let Some(port) = self.ports.get_mut(key) {
            port.fences.clear_lease_timer();
            self.schedule_drain_check(key);
        }
    }

    /// Queues a drain check if the port has ended or has fences.
    #[inline]
    pub fn schedule_drain_check(&mut self, key: PortKey) {
        let port = &mut self.ports[key];
        if (port.has_ended() || port.fences.fence_count() > 0)
            && std::mem::replace(&mut port.check_state, CheckState::Ready) == CheckState::NotQueued
        {
            self.drain_checks.push_back(key);
        }
    }

    #[inline]
    pub fn drain_check_count(&self) -> usize {
        self.drain_checks.len()
    }

    /// Dequeues a port, for which the caller must call `finish_drain_check`.
    pub fn pop_drain_check(&mut self) -> Option<PortKey> {
        self.drain_checks.pop_front()
    }

    /// Sends the event of each fence that waits for nothing any more. Returns whether a transport
    /// blocks a fence.
    pub fn complete_fences(
        &mut self,
        key: PortKey,
        is_dropped: impl Fn(ConnectionId) -> bool,
        transports: &mut TransportSet,
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> bool {
        let mut is_blocked = false;
        for _ in 0..self.ports[key].fences.fence_count() {
            let port = &mut self.ports[key];
            let Some(fence) = port.fences.pop_fence() else { break };
            let must_wait = if port.fences.has_conflict(&fence, &is_dropped) {
                true
            } else if let Fence::Release(_, range) = &fence {
                let is_done = transports.deregister(port.address().id().job, port.area(), range);
                is_blocked |= !is_done;
                !is_done
            } else {
                fence.needs_lease_expiry()
                    && !port.has_ended()
                    && port.fences.arm_lease_timer(key, context)
            };
            match fence {
                _ if must_wait => port.fences.push_fence(fence),
                Fence::Release(id, _) | Fence::Revoke(id, _) => {
                    self.complete_operation(key, id, (OperationStatus::Success, 0), jobs, context);
                }
                Fence::Completion(id, status) => {
                    self.complete_operation(key, id, (status, 0), jobs, context);
                }
                Fence::PeerLost(flow, reason) => {
                    let event = Event::FlowClosed { flow, ending: Ending::Lost, reason };
                    self.send_event(key, event, jobs, context);
                }
            }
        }
        is_blocked
    }

    /// Removes the port if it has drained, or queues it again if a transport blocks it or, with
    /// `has_blocked_fence`, one of its fences.
    pub fn finish_drain_check(
        &mut self,
        key: PortKey,
        has_blocked_fence: bool,
        transports: &mut TransportSet,
        jobs: &mut JobTable,
        context: &mut Context,
    ) {
        let port = &mut self.ports[key];
        let is_idle = port.is_released && !port.fences.has_accesses();
        if is_idle && !std::mem::replace(&mut port.have_accesses_ended, true) {
            let EndpointId { job, number, .. } = port.address().id();
            context.push_engine_event(EngineEvent::AccessesEnded { job, number });
        }
        let is_unused = is_idle && !port.has_flows() && port.operation_count == 0;
        if is_unused
            && transports.deregister(port.address().id().job, port.area(), &(0..AREA_BYTES))
        {
            self.remove_port(key, jobs, context);
        } else if is_unused || has_blocked_fence {
            port.check_state = CheckState::Blocked;
            self.drain_checks.push_back(key);
        } else {
            port.check_state = CheckState::NotQueued;
        }
    }

    fn remove_port(&mut self, key: PortKey, jobs: &mut JobTable, context: &mut Context) {
        let port = self.ports.remove(key).expect("a port drains once");
        let EndpointId { job: instance, number, .. } = port.address().id();
        let job = &mut jobs[port.job()];
        job.remove_port(number, port.area());
        job.usage_mut().rejected_peers -= port.rejected_peers.len();
        self.record_ending(instance, number, port.ending().unwrap_or(Ending::Left));
        context.push_engine_event(EngineEvent::PortDrained { job: instance, number });
        jobs.free_job_if_drained(port.job(), context);
    }
}

impl Index<PortKey> for PortTable {
    type Output = Port;

    #[inline]
    fn index(&self, key: PortKey) -> &Port {
        &self.ports[key]
    }
}

impl IndexMut<PortKey> for PortTable {
    #[inline]
    fn index_mut(&mut self, key: PortKey) -> &mut Port {
        &mut self.ports[key]
    }
}
