//! The receiving side of flows: each batch is copied to an inbox, or rejected with an RNR NAK until
//! the inbox has space.
//!
//! A full inbox never blocks the trunk, because the sender keeps every batch that is dropped here.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::SecondaryMap;
use trunkline_proto::Malformed;
use trunkline_proto::address::{ADDRESS_BYTES, Address};
use trunkline_proto::address_prefix::AddressPrefix;
use trunkline_proto::ids::{EndpointId, EndpointNumber, SequenceNumber};
use trunkline_proto::message::Header;
use trunkline_proto::shm::Ending;
use trunkline_proto::wire::{Record, Token};
use zerocopy::IntoBytes;

use super::tables::Tables;
use crate::core::common::event::CoreEvent;
use crate::core::common::keys::{PortKey, TrunkKey};
use crate::core::common::timers::Timer;
use crate::core::connection::MAX_BATCH_MESSAGE_BYTES;
use crate::core::port::PortLookup;
use crate::transport::ConnectionId;

/// The time that resumed flows get to use the free space, before further flows are resumed.
const RESUME_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct InboundKey {
    pub trunk: TrunkKey,
    /// The sending engine's token for the flow.
    pub token: Token,
}

struct InboundFlow {
    sender_prefix: AddressPrefix,
    sender_number: EndpointNumber,
    /// `None` until the receiver's port is known.
    port: Option<PortKey>,
    /// The message of the last RNR NAK. Batches are dropped until it is retransmitted.
    first_rejected: Option<SequenceNumber>,
    /// The message after the last delivered one.
    first_undelivered: Option<SequenceNumber>,
}

impl InboundFlow {
    #[inline]
    fn get_sender(&self) -> Address {
        self.sender_prefix.to_address(self.sender_number)
    }
}

/// The flows that lead to one port.
#[derive(Default)]
struct PortFlows {
    /// Each must be notified of the port's end.
    keys: FxHashSet<InboundKey>,
    /// Those that wait for inbox space, with the bytes that each needs.
    paused: VecDeque<(InboundKey, usize)>,
    has_resume_timer: bool,
}

#[derive(Default)]
pub(crate) struct InboundFlowTable {
    /// A trunk keeps its flows while it is disconnected, so that the end of a port is still reported.
    by_trunk: SecondaryMap<TrunkKey, FxHashMap<Token, InboundFlow>>,
    /// An entry exists only while its port has flows.
    by_port: SecondaryMap<PortKey, PortFlows>,
}

impl InboundFlowTable {
    pub fn len(&self) -> usize {
        self.by_trunk.values().map(FxHashMap::len).sum()
    }

    pub fn has_flows(&self, trunk: TrunkKey) -> bool {
        self.by_trunk.get(trunk).is_some_and(|flows| !flows.is_empty())
    }

    pub fn memory_bytes(&self) -> usize {
        let capacity: usize = self.by_trunk.values().map(FxHashMap::capacity).sum();
        capacity * size_of::<(InboundKey, InboundFlow)>()
    }

    #[inline]
    fn get_mut(&mut self, key: InboundKey) -> Option<&mut InboundFlow> {
        self.by_trunk.get_mut(key.trunk)?.get_mut(&key.token)
    }

    /// Handles `Record::Open`. The flow rejects batches until `bind_flow`.
    pub fn open_flow(
        &mut self,
        key: InboundKey,
        sender: Address,
        tables: &Tables,
    ) -> Result<(), Malformed> {
        if Address::from_bytes(sender.as_bytes())?.id().node != tables.trunks[key.trunk].node() {
            return Err(Malformed::new("the node of a flow's sender", sender.id().node.0));
        }
        let flows = self.by_trunk.entry(key.trunk).expect("the trunk exists").or_default();
        if flows.contains_key(&key.token) {
            return Err(Malformed::new("the token of a flow that is opened twice", key.token.0));
        }
        let (sender_prefix, sender_number) = AddressPrefix::split_address(&sender);
        let flow = InboundFlow {
            sender_prefix,
            sender_number,
            port: None,
            first_rejected: None,
            first_undelivered: None,
        };
        flows.insert(key.token, flow);
        Ok(())
    }

    /// Binds a flow to its receiver's port, or reports to the sender that there is none.
    pub fn bind_flow(&mut self, key: InboundKey, lookup: PortLookup, tables: &mut Tables) {
        let Some(flow) = self.get_mut(key).filter(|flow| flow.port.is_none()) else { return };
        let port = match lookup {
            PortLookup::Found(port) => port,
            PortLookup::Ended(ending) => return self.end_flow(key, ending, tables),
            PortLookup::OtherUser => return self.report_flow_end(key, Ending::Lost, true, tables),
        };
        let job = tables.ports[port].job();
        let is_below_limits = tables.jobs.is_below_flow_limits(
            job,
            |usage| usage.inbound_flows.max(usage.rejected_peers),
            tables.context.settings(),
        );
        if !is_below_limits || tables.ports[port].rejected_peers().contains(flow.get_sender().id())
        {
            return self.end_flow(key, Ending::Lost, tables);
        }
        tables.jobs[job].usage_mut().inbound_flows += 1;
        flow.port = Some(port);
        let is_paused = flow.first_rejected.is_some();
        let port_flows = self.by_port.entry(port).expect("the port exists").or_default();
        port_flows.keys.insert(key);
        if is_paused {
            port_flows.paused.push_back((key, 0));
            self.resume_flows(port, tables);
        }
        tables.ports.schedule_drain_check(port);
    }

    /// Removes a flow, and reports the receiver's `ending` to the sender.
    fn end_flow(&mut self, key: InboundKey, ending: Ending, tables: &mut Tables) {
        self.report_flow_end(key, ending, false, tables);
    }

    fn report_flow_end(
        &mut self,
        key: InboundKey,
        ending: Ending,
        is_other_user: bool,
        tables: &mut Tables,
    ) {
        let Some(flow) = self.remove_flow(key, tables) else { return };
        let mark = flow
            .port
            .and_then(|port| tables.ports[port].find_delivery_mark(flow.get_sender().id()));
        let first_undelivered = mark
            .into_iter()
            .chain(flow.first_undelivered)
            .max_by(|a, b| a.distance_from(*b).cmp(&0));
        let next = first_undelivered.unwrap_or(SequenceNumber::FIRST);
        let has_delivered = first_undelivered.is_some();
        let is_direct = first_undelivered != flow.first_undelivered;
        let record = Record::PeerUnavailable {
            flow: key.token,
            ending,
            next,
            has_delivered,
            is_direct,
            is_other_user,
        };
        send_to_sender(key, record, tables);
        // The sender reopens the flow on the next connection, and gets the report then. It
        // reconnects by itself only after a failure.
        let trunk = &tables.trunks[key.trunk];
        if trunk
            .connection()
            .map_or(trunk.is_gracefully_closed(), |id| tables.connections[id].is_closing())
        {
            tables.trunks.request_connection(key.trunk, &mut tables.context);
        }
    }

    /// Handles `Record::Close`.
    pub fn close_flow(&mut self, key: InboundKey, tables: &mut Tables) {
        self.remove_flow(key, tables);
    }

    fn remove_flow(&mut self, key: InboundKey, tables: &mut Tables) -> Option<InboundFlow> {
        let flow = self.by_trunk.get_mut(key.trunk)?.remove(&key.token)?;
        self.unbind_flow(key, &flow, tables);
        Some(flow)
    }

    fn unbind_flow(&mut self, key: InboundKey, flow: &InboundFlow, tables: &mut Tables) {
        let Some(port) = flow.port else { return };
        let port_flows = &mut self.by_port[port];
        port_flows.keys.remove(&key);
        if port_flows.keys.is_empty() {
            self.by_port.remove(port);
        } else if flow.first_rejected.is_some() {
            port_flows.paused.retain(|&(paused_key, _)| paused_key != key);
        }
        tables.jobs[tables.ports[port].job()].usage_mut().inbound_flows -= 1;
    }

    /// Ends each flow to `port` whose sender satisfies `predicate`.
    fn end_flows_from(
        &mut self,
        port: PortKey,
        predicate: impl Fn(EndpointId) -> bool,
        ending: Ending,
        tables: &mut Tables,
    ) {
        let Some(port_flows) = self.by_port.get(port) else { return };
        let is_selected =
            |key: &InboundKey| predicate(self.by_trunk[key.trunk][&key.token].get_sender().id());
        for key in port_flows.keys.iter().copied().filter(is_selected).collect::<Vec<_>>() {
            self.end_flow(key, ending, tables);
        }
    }

    pub fn handle_event(&mut self, event: &CoreEvent, tables: &mut Tables) {
        match *event {
            // On a new connection, the senders open their flows again.
            CoreEvent::ConnectionOpened(trunk) | CoreEvent::TrunkRemoved(trunk) => {
                for (token, flow) in self.by_trunk.remove(trunk).into_iter().flatten() {
                    self.unbind_flow(InboundKey { trunk, token }, &flow, tables);
                }
            }
            // A reader whose pull is refused waits for this report. Without a connection, it gets
            // the report when it reopens its flow.
            CoreEvent::PeerRejected { port, peer } => {
                let is_everyone = tables.ports[port].rejected_peers().has_overflowed();
                if is_everyone || tables.trunks.find_connection(peer.node).is_some() {
                    self.end_flows_from(
                        port,
                        |sender| is_everyone || sender == peer,
                        Ending::Lost,
                        tables,
                    );
                }
            }
            CoreEvent::ConnectionDropped(_)
            | CoreEvent::TrunkFailed { .. }
            | CoreEvent::JobRemoved(_)
            | CoreEvent::PullCompleted { .. } => {}
        }
    }

    /// Delivers `count` messages, numbered from `first`, that arrived on connection `id`.
    #[inline]
    pub fn deliver_batch(
        &mut self,
        id: ConnectionId,
        token: Token,
        first: SequenceNumber,
        count: u16,
        messages: &[u8],
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        if messages.len() > MAX_BATCH_MESSAGE_BYTES {
            return Err(Malformed::new("the length of a batch", messages.len()));
        }
        let Tables { context, jobs, ports, connections, .. } = tables;
        let connection = &connections[id];
        let key = InboundKey { trunk: connection.trunk(), token };
        // If the flow is unknown, a `PeerUnavailable` precedes this frame's ACK.
        let Some(flow) = self.get_mut(key) else { return Ok(()) };
        if flow.first_rejected.is_some_and(|rejected| rejected != first) {
            return Ok(());
        }
        if let Some(port_key) = flow.port {
            let port = &mut ports[port_key];
            if port.rejected_peers().has_any()
                && port.rejected_peers().contains(flow.get_sender().id())
            {
                self.end_flow(key, Ending::Lost, tables);
                return Ok(());
            }
            let end = first.wrapping_add(count.into());
            let mark = port.find_delivery_mark(flow.get_sender().id());
            if mark.is_some_and(|mark| mark.distance_from(end) >= 0) {
                // The endpoint has read the whole batch from a direct connection.
                (flow.first_rejected, flow.first_undelivered) = (None, Some(end));
                return Ok(());
            }
            let header = Header::for_batch(first, count.into());
            if port.push_batch(&flow.get_sender(), header, messages, connection.peer_window_scale())
            {
                (flow.first_rejected, flow.first_undelivered) = (None, Some(end));
                let counts = jobs[port.job()].counts_mut();
                counts.received[connection.transport() as usize].add(count.into(), messages.len());
                ports.schedule_wakeup(port_key, context);
                // The endpoint is likely to reply.
                ports.start_polling(port_key, jobs, context);
                return Ok(());
            }
        }
        let was_resumed = flow.first_rejected.replace(first).is_some();
        let port = flow.port;
        let is_final = port.is_some_and(|port| ports[port].has_ended());
        connections.send_control_record(id, Record::RnrNak { flow: token, first, is_final });
        if let Some(port) = port.filter(|_| !is_final) {
            self.pause_flow(port, key, ADDRESS_BYTES + messages.len(), was_resumed, tables);
        }
        Ok(())
    }

    fn pause_flow(
        &mut self,
        port: PortKey,
        key: InboundKey,
        required_bytes: usize,
        was_resumed: bool,
        tables: &mut Tables,
    ) {
        tables.jobs[tables.ports[port].job()].counts_mut().rnr_nak_count += 1;
        let paused = &mut self.by_port[port].paused;
        if was_resumed {
            // Other flows used the space for which it was resumed, so it stays at the front.
            paused.retain(|&(paused_key, _)| paused_key != key);
            paused.push_front((key, required_bytes));
        } else {
            paused.push_back((key, required_bytes));
        }
        self.resume_flows(port, tables);
    }

    /// Resumes as many paused flows as the inbox of `port` has space for, oldest first.
    pub fn resume_flows(&mut self, port: PortKey, tables: &mut Tables) {
        let Some(port_flows) = self.by_port.get_mut(port) else { return };
        if port_flows.paused.is_empty() || !tables.ports[port].rejected_peers().is_complete() {
            return;
        }
        let (mut free_records, mut free_bytes) = tables.ports[port].request_inbox_space();
        let initial_count = port_flows.paused.len();
        while let Some(&(key, required_bytes)) = port_flows.paused.front()
            && free_records > 0
            && required_bytes <= free_bytes
        {
            (free_records, free_bytes) = (free_records - 1, free_bytes - required_bytes);
            port_flows.paused.pop_front();
            send_to_sender(key, Record::Resume { flow: key.token }, tables);
        }
        // If the resumed flows send less than expected, the endpoint never reports free space.
        if (1..initial_count).contains(&port_flows.paused.len())
            && !std::mem::replace(&mut port_flows.has_resume_timer, true)
        {
            let deadline = tables.context.now() + RESUME_INTERVAL;
            tables.context.set_timer(deadline, Timer::ResumeFlows(port));
        }
    }

    pub fn handle_resume_timer(&mut self, port: PortKey, tables: &mut Tables) {
        if let Some(port_flows) = self.by_port.get_mut(port) {
            port_flows.has_resume_timer = false;
            self.resume_flows(port, tables);
        }
    }

    /// Reports the `ending` of `port` to each sender, except those in `pending_receivers`, which must
    /// first receive all of the port's messages.
    pub fn drain_port(
        &mut self,
        port: PortKey,
        ending: Ending,
        pending_receivers: &FxHashSet<EndpointId>,
        tables: &mut Tables,
    ) {
        self.end_flows_from(port, |sender| !pending_receivers.contains(&sender), ending, tables);
        // A resumed flow retransmits and gets a final RNR NAK. Without that, two ended ports could
        // each wait for the other to drain.
        if let Some(port_flows) = self.by_port.get_mut(port) {
            for (key, _) in port_flows.paused.drain(..) {
                send_to_sender(key, Record::Resume { flow: key.token }, tables);
            }
        }
    }
}

/// Sends the control record `record` to the sender of flow `key`, if its trunk is connected.
fn send_to_sender(key: InboundKey, record: Record, tables: &mut Tables) {
    if let Some(id) = tables.trunks.get(key.trunk).and_then(|trunk| trunk.connection()) {
        tables.connections.send_control_record(id, record);
    }
}
