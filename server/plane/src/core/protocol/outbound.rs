//! The table of an engine's outbound flows, from their opening to their end.

use rustc_hash::FxHashSet;
use slotmap::SlotMap;
use trunkline_proto::Malformed;
use trunkline_proto::address::Address;
use trunkline_proto::ids::{EndpointId, FlowId, SequenceNumber};
use trunkline_proto::shm::{Ending, Event};
use trunkline_proto::wire::{EndpointRef, Record, Token};

use super::outbound_flow::OutboundFlow;
use super::tables::Tables;
use crate::core::common::event::{CoreEvent, DroppedConnection};
use crate::core::common::keys::{FlowKey, PortKey, TrunkKey, decode_token, encode_token};
use crate::core::common::settings::Settings;
use crate::core::connection::SentBatch;
use crate::core::port::Fence;
use crate::transport::ConnectionId;

#[derive(Default)]
pub(crate) struct OutboundFlowTable {
    flows: SlotMap<FlowKey, OutboundFlow>,
}

impl OutboundFlowTable {
    pub fn len(&self) -> usize {
        self.flows.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &OutboundFlow> {
        self.flows.values()
    }

    #[inline]
    pub fn get(&self, key: FlowKey) -> Option<&OutboundFlow> {
        self.flows.get(key)
    }

    #[inline]
    pub fn get_mut(&mut self, key: FlowKey) -> Option<&mut OutboundFlow> {
        self.flows.get_mut(key)
    }

    pub fn memory_bytes(&self) -> usize {
        self.flows.capacity() * size_of::<OutboundFlow>()
    }

    /// Executes `Command::Open`. Over a limit, the receiver is reported as lost.
    pub fn open_flow(
        &mut self,
        port: PortKey,
        id: FlowId,
        address: Address,
        next: SequenceNumber,
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        let Tables { context, jobs, ports, trunks, .. } = tables;
        let (receiver, job, settings) = (address.id(), ports[port].job(), context.settings());
        if ports[port].find_flow(id).is_some() {
            return Err(Malformed::new("the id of a flow that is opened twice", id.0));
        }
        let engine = receiver.node.engine(settings.engines);
        if engine != context.engine_index() {
            return Err(Malformed::new("the engine of a flow that was given to another", engine));
        }
        let trunk = if jobs.is_below_flow_limits(job, |usage| usage.outbound_flows, settings) {
            trunks.get_or_create_for_job(receiver.node, address.contact(), job, jobs, context)
        } else {
            let Settings { max_flows_per_job, max_flows_per_user, .. } = settings;
            Err(format!(
                "this node's limit is {max_flows_per_job} flows for a job and \
                 {max_flows_per_user} for a user"
            ))
        };
        let trunk = match trunk {
            Ok(trunk) => trunk,
            Err(reason) => {
                report_lost_peer(port, id, receiver, reason, tables);
                return Ok(());
            }
        };
        let receiver =
            EndpointRef { job: receiver.job, number: receiver.number, uid: jobs[job].uid() };
        let key = self.flows.insert(OutboundFlow::new((port, id), job, trunk, receiver, next));
        jobs[job].usage_mut().outbound_flows += 1;
        ports[port].add_flow(id, key);
        trunks[trunk].add_flow(key);
        self.flows[key].schedule_send(key, tables);
        Ok(())
    }

    /// Executes `Command::Send`, for the `len` bytes at `offset` in the send pool. Returns false if
    /// the flow has ended, which the endpoint may not have read yet.
    #[inline]
    pub fn submit_message(
        &mut self,
        port: PortKey,
        id: FlowId,
        (offset, len): (u32, u16),
        is_urgent: bool,
        tables: &mut Tables,
    ) -> Result<bool, Malformed> {
        let Some(key) = tables.ports[port].find_flow(id) else { return Ok(false) };
        self.flows[key].submit_message(key, (offset, len), is_urgent, tables).map(|()| true)
    }

    pub fn skip_delivered_messages(&mut self, key: FlowKey, next: SequenceNumber) {
        self.flows[key].skip_delivered_messages(next);
    }

    #[inline]
    pub fn acknowledge_batch(&mut self, id: ConnectionId, batch: SentBatch, tables: &mut Tables) {
        if let Some(flow) = self.flows.get_mut(batch.flow) {
            flow.acknowledge_batch(id, batch, tables);
        }
    }

    /// Reports a new window scale to the endpoint of a flow that may carry no messages.
    pub fn refresh_window_scale(&mut self, key: FlowKey, tables: &mut Tables) {
        let flow = &mut self.flows[key];
        if let Some(id) = tables.trunks[flow.trunk()].connection() {
            flow.update_window_scale(id, tables);
            flow.schedule_send(key, tables);
        }
    }

    /// Finds the flow that a peer names, unless it has ended or is not open on that peer's `trunk`.
    fn find_flow(&mut self, trunk: TrunkKey, token: Token) -> Option<(FlowKey, &mut OutboundFlow)> {
        let key = decode_token(token);
        let flow = self.flows.get_mut(key)?;
        (flow.trunk() == trunk && !flow.is_unopened()).then_some((key, flow))
    }

    pub fn handle_rnr_nak(
        &mut self,
        trunk: TrunkKey,
        token: Token,
        first: SequenceNumber,
        is_final: bool,
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        let Some((key, flow)) = self.find_flow(trunk, token) else { return Ok(()) };
        flow.handle_rnr_nak(key, first, is_final, tables)
    }

    pub fn handle_resume(&mut self, trunk: TrunkKey, token: Token, tables: &mut Tables) {
        if let Some((key, flow)) = self.find_flow(trunk, token) {
            flow.handle_resume(key, tables);
        }
    }

    /// Ends a flow whose messages before `first_undelivered` reached the receiver. Its flag is the
    /// record's `is_direct`.
    pub fn handle_peer_unavailable(
        &mut self,
        trunk: TrunkKey,
        token: Token,
        ending: Ending,
        first_undelivered: Option<(SequenceNumber, bool)>,
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        let Some((key, flow)) = self.find_flow(trunk, token) else { return Ok(()) };
        if let Some(first_undelivered) = first_undelivered {
            flow.acknowledge_last_messages(key, first_undelivered, tables)?;
        }
        if ending == Ending::Lost {
            let reason = "it has disconnected this endpoint, gave it up in an outage, lost its own \
                          service in a restart, or is at its limit of flows";
            self.fail_flow(key, reason, tables);
        } else {
            let flow = self.remove_flow(key, tables);
            let (port, id) = (flow.port(), flow.id());
            let event = Event::FlowClosed { flow: id, ending, reason: String::new() };
            tables.ports.send_event(port, event, &mut tables.jobs, &mut tables.context);
            tables.ports.schedule_drain_check(port);
        }
        Ok(())
    }

    /// Ends a flow whose receiver belongs to another user.
    pub fn handle_other_user(&mut self, trunk: TrunkKey, token: Token, tables: &mut Tables) {
        if let Some((key, _)) = self.find_flow(trunk, token) {
            self.fail_flow(key, Ending::OTHER_USER_REASON, tables);
        }
    }

    /// Executes `Command::Disconnect`.
    pub fn disconnect_flow(&mut self, key: FlowKey, tables: &mut Tables) {
        let flow = &self.flows[key];
        let (port, id, receiver) = (flow.port(), flow.id(), flow.get_receiver_id(&tables.trunks));
        self.close_flow(key, tables);
        report_lost_peer(port, id, receiver, Ending::DISCONNECT_REASON.into(), tables);
    }

    pub fn handle_event(&mut self, event: &CoreEvent, tables: &mut Tables) {
        match event {
            CoreEvent::ConnectionOpened(trunk) => {
                for key in tables.trunks[*trunk].list_flows() {
                    self.flows[key].schedule_send(key, tables);
                }
            }
            CoreEvent::ConnectionDropped(dropped) => {
                self.fail_stalled_flows(dropped, tables);
                self.rewind_flows(dropped, tables);
            }
            CoreEvent::TrunkFailed { trunk, reason } => {
                for key in tables.trunks[*trunk].list_flows() {
                    self.fail_flow(key, reason, tables);
                }
            }
            // The flows of a removed job are closed by the drain of their ports.
            CoreEvent::JobRemoved(_)
            | CoreEvent::TrunkRemoved(_)
            | CoreEvent::PeerRejected { .. }
            | CoreEvent::PullCompleted { .. } => {}
        }
    }

    /// Fails the flows whose data has been in flight at every drop for longer than `link_timeout`.
    fn fail_stalled_flows(&mut self, dropped: &DroppedConnection, tables: &mut Tables) {
        let Tables { context, trunks, .. } = tables;
        let (trunk, now, timeout) = (dropped.trunk, context.now(), context.settings().link_timeout);
        let mut stalled_flows = trunks[trunk].list_flows();
        stalled_flows.retain(|&key| {
            let flow = &self.flows[key];
            dropped.expired_writes.contains(&(flow.port(), flow.get_receiver_id(trunks)))
                || flow.get_first_in_flight().is_some_and(|first| {
                    trunks[trunk].stalls_mut().record_flow(key, first, now) > timeout
                })
        });
        let reason = format!(
            "connections to its node come up, but have not carried its data for {} (link_timeout); \
             check the MTU and firewalls on the path",
            humantime::format_duration(timeout)
        );
        // If no flow accounts for the stall, even the engines' own records do not get through.
        let is_trunk_stalled = dropped.has_stalled_frames && stalled_flows.is_empty();
        if trunks[trunk].stalls_mut().record_frames(is_trunk_stalled, now, timeout) {
            context.push_core_event(CoreEvent::TrunkFailed { trunk, reason: reason.clone() });
        }
        stalled_flows.into_iter().for_each(|key| self.fail_flow(key, &reason, tables));
    }

    /// Prepares the flows of a dropped connection for the next one.
    fn rewind_flows(&mut self, dropped: &DroppedConnection, tables: &mut Tables) {
        let mut has_messages = false;
        for key in tables.trunks[dropped.trunk].list_flows() {
            let flow = &mut self.flows[key];
            flow.reset_connection(&mut tables.jobs);
            has_messages |= !flow.messages().is_empty();
        }
        if dropped.is_graceful && has_messages {
            tables.trunks.request_connection(dropped.trunk, &mut tables.context);
        }
    }

    /// Closes each flow of the ended `port` that has nothing left to deliver. Returns the receivers
    /// of the other flows.
    pub fn drain_port(&mut self, port: PortKey, tables: &mut Tables) -> FxHashSet<EndpointId> {
        let is_job_removed = tables.jobs[tables.ports[port].job()].is_removed();
        let mut pending_receivers = FxHashSet::default();
        for key in tables.ports[port].list_flows() {
            let flow = &self.flows[key];
            if is_job_removed || flow.is_drained() {
                self.close_flow(key, tables);
            } else {
                pending_receivers.insert(flow.get_receiver_id(&tables.trunks));
            }
        }
        pending_receivers
    }

    /// Ends a flow at its sender, and reports that to the receiving engine.
    fn close_flow(&mut self, key: FlowKey, tables: &mut Tables) {
        let flow = self.remove_flow(key, tables);
        if let Some(id) = tables.trunks[flow.trunk()].connection()
            && !flow.is_unopened()
        {
            tables.connections.send_record(id, Record::Close { flow: encode_token(key) });
        }
    }

    /// Ends a flow whose receiver is lost.
    fn fail_flow(&mut self, key: FlowKey, reason: &str, tables: &mut Tables) {
        let flow = self.remove_flow(key, tables);
        let receiver = flow.get_receiver_id(&tables.trunks);
        report_lost_peer(flow.port(), flow.id(), receiver, reason.into(), tables);
    }

    fn remove_flow(&mut self, key: FlowKey, tables: &mut Tables) -> OutboundFlow {
        let flow = self.flows.remove(key).expect("a flow ends once");
        tables.ports[flow.port()].remove_flow(flow.id(), flow.messages());
        tables.jobs[flow.job()].usage_mut().outbound_flows -= 1;
        tables.trunks[flow.trunk()].remove_flow(key);
        flow
    }
}

/// A lost `peer` may be alive, so it is rejected before the endpoint may reuse its memory.
fn report_lost_peer(
    port: PortKey,
    flow: FlowId,
    peer: EndpointId,
    reason: String,
    tables: &mut Tables,
) {
    tables.ports.reject_peer(port, peer, &mut tables.jobs, &mut tables.context);
    tables.ports.add_fence(port, Fence::PeerLost(flow, reason));
}
