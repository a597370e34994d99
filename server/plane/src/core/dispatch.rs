//! Routes engine commands, endpoint commands, timers and `CoreEvent`s to the components.

use std::time::Instant;

use trunkline_proto::Malformed;
use trunkline_proto::ids::{EndpointId, EndpointNumber, FlowId, JobInstance, OperationId};
use trunkline_proto::shm::{Command, Ending};

use super::Core;
use super::common::command::{EngineCommand, NewConnection};
use super::common::event::CoreEvent;
use super::common::keys::PortKey;
use super::common::timers::Timer;
use super::port::Fence;
use super::protocol::{OperationKind, Tables, replay};

/// The commands read from a port in one round. It covers a full queue, so that one round is enough
/// for an endpoint that has ended.
const MAX_COMMANDS_PER_ROUND: usize = 1024;

impl Core {
    /// Executes a command of the control plane.
    pub fn handle_command(&mut self, now: Instant, command: EngineCommand) {
        let Tables { context, jobs, ports, connections, trunks } = &mut self.tables;
        context.set_time(now);
        match command {
            EngineCommand::AddJob(job) => jobs.add_job(job, context),
            EngineCommand::SetShare { job, share } => {
                if jobs.find_job(job).is_some_and(|key| jobs[key].set_share(share, now)) {
                    connections.schedule_all_connections();
                }
            }
            EngineCommand::RemoveJob(job) => self.remove_job(job),
            EngineCommand::AddPort(port) => ports.add_port(port, jobs, context),
            EngineCommand::EndPort { job, number, ending } => self.end_port(job, number, ending),
            EngineCommand::SetResumePending { job, is_pending } => {
                ports.set_resume_pending(job, is_pending)
            }
            EngineCommand::RequestTrunk { node, contact } => {
                trunks.request_trunk(node, contact, context)
            }
            EngineCommand::AddConnection(parameters) => self.add_connection(parameters),
            EngineCommand::FailTrunk { node, reason } => {
                trunks.fail_trunk(node, reason, connections, context)
            }
            EngineCommand::ReportConnectError { node, reason } => {
                trunks.record_connect_error(node, reason)
            }
            EngineCommand::BreakLane { node } => {
                connections.inject_failure(node, &mut self.transports)
            }
            EngineCommand::ReplayDirect { job, number, peer } => {
                let port = jobs.find_job(job).and_then(|job| jobs[job].find_port(number));
                if let Some(port) = port.filter(|&port| !ports[port].has_ended()) {
                    self.read_commands_and_logs(port, Some(peer));
                }
            }
            EngineCommand::ReportSenders(callback) => callback(self.list_trunk_senders()),
            EngineCommand::ReportLinks { after, callback } => callback(self.list_links(after)),
            EngineCommand::Report(callback) => callback(self.take_snapshot()),
        }
        self.broadcast_events();
    }

    pub(super) fn handle_timer(&mut self, timer: Timer) {
        // A timer may act on a trunk or operation that a queued event names.
        self.broadcast_events();
        let Tables { context, jobs, ports, connections, trunks } = &mut self.tables;
        match timer {
            Timer::DelayedAck(id) => connections.handle_ack_timer(id, context),
            Timer::Unthrottle(id) => connections.handle_unthrottle_timer(id, context.now()),
            Timer::CloseTimeout(id) => trunks.handle_close_timer(id, connections, context),
            Timer::RecheckPort(port) => ports.handle_recheck_timer(port, jobs, context),
            Timer::ResumeFlows(port) => self.inbound.handle_resume_timer(port, &mut self.tables),
            Timer::CheckBatches(port) => {
                if ports.get(port).is_some() && ports[port].check_batches(port, context) {
                    self.read_commands_and_logs(port, None);
                }
            }
            Timer::LeaseExpiry(port) => ports.handle_lease_timer(port),
            Timer::AccessTimeout(port) => {
                for id in ports.list_accessing_connections(port) {
                    let reason = "a transfer of an endpoint that has ended has not finished";
                    trunks.fail_connection(id, reason.into(), connections, context);
                }
            }
            Timer::KeepaliveTick => {
                trunks.handle_tick_timer(
                    |trunk| self.inbound.has_flows(trunk),
                    connections,
                    context,
                );
            }
        }
        self.broadcast_events();
    }

    /// Delivers each queued `CoreEvent` to every subscriber. It must follow each step that can
    /// queue one, before a connection is attached, a command is read or a port is removed.
    #[inline]
    pub(super) fn broadcast_events(&mut self) {
        if self.tables.context.has_core_events() {
            self.broadcast_queued_events();
        }
    }

    fn broadcast_queued_events(&mut self) {
        let tables = &mut self.tables;
        while let Some(event) = tables.context.pop_core_event() {
            tables.ports.handle_event(&event, &mut tables.jobs, &mut tables.context);
            self.outbound.handle_event(&event, tables);
            self.inbound.handle_event(&event, tables);
            self.operations.handle_event(&event, tables);
        }
        tables.trunks.finish_transitions(&mut tables.jobs, &mut tables.context);
    }

    pub(super) fn add_connection(&mut self, parameters: NewConnection) {
        let Tables { context, connections, trunks, .. } = &mut self.tables;
        let trunk =
            trunks.prepare_attach(parameters.node, parameters.contact, connections, context);
        self.broadcast_events();
        let Tables { context, connections, trunks, .. } = &mut self.tables;
        trunks.attach_connection(trunk, parameters, connections, &mut self.transports, context);
        self.broadcast_events();
        let Tables { context, connections, trunks, .. } = &mut self.tables;
        trunks.enforce_connection_limit(connections, context);
    }

    fn remove_job(&mut self, instance: JobInstance) {
        self.tables.ports.set_resume_pending(instance, false);
        let Some(key) = self.tables.jobs.find_job(instance) else { return };
        for number in self.tables.jobs[key].mark_removed() {
            self.end_port(instance, number, Ending::Left);
        }
        self.tables.context.push_core_event(CoreEvent::JobRemoved(key));
        self.tables.jobs.free_job_if_drained(key, &mut self.tables.context);
    }

    fn end_port(&mut self, instance: JobInstance, number: EndpointNumber, ending: Ending) {
        let Tables { jobs, ports, .. } = &mut self.tables;
        let Some(port) = jobs.find_job(instance).and_then(|job| jobs[job].find_port(number)) else {
            return ports.record_ending(instance, number, ending);
        };
        if !ports[port].has_ended() {
            ports[port].mark_ended(ending);
            self.read_commands_and_logs(port, None);
        }
        let Tables { context, jobs, ports, .. } = &mut self.tables;
        ports.release_port(port, jobs, context);
    }

    /// Executes the queued commands of `port`, and adopts its replay log for `receiver`, or all.
    fn read_commands_and_logs(&mut self, port: PortKey, receiver: Option<EndpointId>) {
        replay::freeze_logs(port, receiver, &self.outbound, &mut self.tables);
        self.read_commands(port);
        if let Err(error) = replay::adopt_frozen_logs(port, &mut self.outbound, &mut self.tables) {
            self.tables.ports.fail_port(port, &error, &mut self.tables.context);
        }
    }

    /// Completes the fences of the next queued port, and continues its drain if it has ended.
    pub(super) fn check_next_drain(&mut self) {
        let Self { transports, tables, outbound, inbound, .. } = self;
        let Tables { context, jobs, ports, connections, .. } = tables;
        let Some(port) = ports.pop_drain_check() else { return };
        let is_dropped = |id| connections[id].is_dropped();
        let is_blocked = ports.complete_fences(port, is_dropped, transports, jobs, context);
        if let Some(ending) = ports[port].ending() {
            let pending_receivers = outbound.drain_port(port, tables);
            inbound.drain_port(port, ending, &pending_receivers, tables);
        }
        let Tables { context, jobs, ports, .. } = tables;
        ports.finish_drain_check(port, is_blocked, transports, jobs, context);
    }

    /// Reads the ready bitmaps and the polled ports. Returns whether a message was submitted.
    pub(super) fn poll_ports(&mut self) -> bool {
        self.tables.jobs.scan_ready_bitmaps(&self.tables.context);
        while let Some(port) = self.tables.jobs.pop_ready_port() {
            let Tables { context, jobs, ports, .. } = &mut self.tables;
            ports.start_polling(port, jobs, context);
            // The endpoint also marks its slot when it frees space in its event queue or inbox.
            ports.flush_event_backlog(port, jobs, context);
            self.inbound.resume_flows(port, &mut self.tables);
        }
        let (mut cursor, mut has_messages) = (0, false);
        while let Tables { context, jobs, ports, .. } = &mut self.tables
            && let Some(port) = ports.find_next_ready(&mut cursor, jobs, context)
        {
            has_messages |= self.read_commands(port);
        }
        self.broadcast_events();
        has_messages
    }

    /// Executes the queued commands of `port`. Returns whether a message was submitted.
    fn read_commands(&mut self, port: PortKey) -> bool {
        self.tables.context.mark_progress();
        let mut has_messages = false;
        if let Err(error) = self.execute_commands(port, &mut has_messages) {
            self.tables.ports.fail_port(port, &error, &mut self.tables.context);
        }
        self.tables.ports.release_command_space(port, &mut self.tables.context);
        has_messages
    }

    #[inline]
    fn execute_commands(
        &mut self,
        port: PortKey,
        has_messages: &mut bool,
    ) -> Result<(), Malformed> {
        for _ in 0..MAX_COMMANDS_PER_ROUND {
            let tables = &mut self.tables;
            let Some(command) = tables.ports[port].pop_command()? else { break };
            match command {
                Command::Send { flow, offset, len, urgent } => {
                    *has_messages |=
                        self.outbound.submit_message(port, flow, (offset, len), urgent, tables)?;
                }
                Command::Open { flow, to, next } => {
                    self.outbound.open_flow(port, flow, to, next, tables)?
                }
                Command::Resync { flow, log, end } => {
                    replay::resync_flow(port, (flow, end), log.into(), &mut self.outbound, tables)?
                }
                Command::WatchBatches => {
                    tables.ports[port].watch_batches(port, &mut tables.context)
                }
                Command::RejectPeer { peer } => {
                    let Tables { context, jobs, ports, .. } = tables;
                    ports.declare_rejected_peer(port, peer.id(), jobs, context)?;
                    self.broadcast_events();
                    self.inbound.resume_flows(port, &mut self.tables);
                }
                Command::AcceptPeer { peer } => {
                    tables.ports.accept_peer(port, peer.id(), &mut tables.jobs)
                }
                Command::Disconnect { flow } => {
                    if let Some(key) = tables.ports[port].find_flow(flow) {
                        let flow = self.outbound.get(key).expect("the port's flow");
                        self.operations.abandon_operations(flow, tables);
                        self.outbound.disconnect_flow(key, tables);
                        self.broadcast_events();
                    }
                }
                Command::Pull(pull) => {
                    self.start_operation(
                        port,
                        pull.operation,
                        pull.flow,
                        OperationKind::Pull(pull),
                    )?;
                }
                Command::Push(push) => {
                    self.start_operation(
                        port,
                        push.operation,
                        push.flow,
                        OperationKind::Push(push),
                    )?;
                }
                Command::Packed(packed) => {
                    self.start_operation(port, packed.operation, packed.flow, packed.into())?;
                }
                Command::Atomic { operation, flow, remote: target, atomic, serial, repeated } => {
                    let kind =
                        OperationKind::Atomic { target, atomic, serial, is_repeated: repeated };
                    self.start_operation(port, operation, flow, kind)?;
                }
                Command::Release { operation, offset, len } => {
                    tables.ports[port].begin_operation()?;
                    tables.ports.add_fence(port, Fence::Release(operation, offset..offset + len));
                }
                Command::Revoke { operation, window } => {
                    tables.ports[port].begin_operation()?;
                    tables.ports.add_fence(port, Fence::Revoke(operation, window));
                }
            }
        }
        Ok(())
    }

    fn start_operation(
        &mut self,
        port: PortKey,
        id: OperationId,
        flow: FlowId,
        kind: OperationKind,
    ) -> Result<(), Malformed> {
        self.tables.ports[port].begin_operation()?;
        let key = self.tables.ports[port].find_flow(flow);
        key.inspect(|&key| self.outbound.refresh_window_scale(key, &mut self.tables));
        let flow = key.and_then(|key| self.outbound.get(key));
        self.operations.start_operation(port, id, flow, kind, &mut self.tables);
        Ok(())
    }
}
