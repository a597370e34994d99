//! Decodes what transports report, and routes each record to the component that owns its state.

use trunkline_proto::Malformed;
use trunkline_proto::ids::EndpointId;
use trunkline_proto::shm::{Ending, OperationStatus, RemoteTarget};
use trunkline_proto::wire::{ChunkId, EndpointRef, FrameHeader, Record};

use super::atomics::{self, AtomicId};
use super::inbound::{InboundFlowTable, InboundKey};
use super::operation::OperationTable;
use super::outbound::OutboundFlowTable;
use super::packed::MemoryTables;
use super::tables::Tables;
use crate::core::bulk::{ChunkWrite, PullOrigin, PullRequest};
use crate::core::common::keys::PortKey;
use crate::core::connection::SendItem;
use crate::core::port::PortLookup;
use crate::transport::{ConnectionId, EventSink, Lane};

/// The `EventSink` of the core. It has no state, and borrows no transport.
pub(crate) struct FrameReceiver<'a> {
    outbound: &'a mut OutboundFlowTable,
    inbound: &'a mut InboundFlowTable,
    operations: &'a mut OperationTable,
    tables: &'a mut Tables,
}

impl EventSink for FrameReceiver<'_> {
    fn on_frame(&mut self, id: ConnectionId, lane: Option<Lane>, frame: &[u8]) {
        self.handle_input(id, |receiver| receiver.receive_frame(id, lane, frame));
    }

    fn on_chunk_received(&mut self, id: ConnectionId, chunk_id: ChunkId) {
        self.handle_input(id, |receiver| {
            let Tables { context, jobs, ports, connections, .. } = receiver.tables;
            connections.handle_chunk_received(id, chunk_id, ports, jobs, context.now())
        });
    }

    fn on_write_completed(&mut self, id: ConnectionId, chunk_id: ChunkId) {
        let Tables { ports, connections, .. } = self.tables;
        if !connections[id].is_dropped() {
            connections.handle_write_completion(id, chunk_id, ports);
        }
    }

    fn on_chunks_lost(&mut self, id: ConnectionId, bulk_lane: u32, chunk_ids: &[ChunkId]) {
        let connections = &mut self.tables.connections;
        if !connections[id].is_dropped() {
            connections.handle_lost_chunks(id, bulk_lane, chunk_ids);
        }
    }

    fn on_bulk_lane_count(&mut self, id: ConnectionId, count: usize) {
        self.tables.connections[id].set_bulk_lane_count(count);
    }

    fn on_error(&mut self, id: ConnectionId, reason: String) {
        let Tables { context, connections, trunks, .. } = self.tables;
        trunks.fail_connection(id, reason, connections, context);
    }

    fn on_closed(&mut self, id: ConnectionId) {
        let Tables { ports, connections, trunks, .. } = self.tables;
        let node = connections[id].node();
        connections.remove_connection(id, ports);
        // The next connection to the node has withheld its grants until now.
        if let Some(successor) = trunks.find_connection(node) {
            connections.schedule_send(successor);
        }
    }
}

impl<'a> FrameReceiver<'a> {
    #[inline]
    pub fn new(
        outbound: &'a mut OutboundFlowTable,
        inbound: &'a mut InboundFlowTable,
        operations: &'a mut OperationTable,
        tables: &'a mut Tables,
    ) -> Self {
        Self { outbound, inbound, operations, tables }
    }

    /// Runs `handler`, unless connection `id` was dropped earlier in the same poll. Malformed input
    /// fails the connection.
    #[inline]
    fn handle_input(
        &mut self,
        id: ConnectionId,
        handler: impl FnOnce(&mut Self) -> Result<(), Malformed>,
    ) {
        if !self.tables.connections[id].is_dropped()
            && let Err(error) = handler(self)
        {
            self.on_error(id, format!("the peer broke the format: {error}"));
        }
    }

    #[inline]
    fn receive_frame(
        &mut self,
        id: ConnectionId,
        lane: Option<Lane>,
        frame: &[u8],
    ) -> Result<(), Malformed> {
        let (header, records) = FrameHeader::split(frame)?;
        let now = self.tables.context.now();
        if !self.tables.connections.admit_frame(id, &header, frame, lane.is_some(), now)? {
            return Ok(());
        }
        self.process_frame(id, &header, records)?;
        while let Some(frame) = self.tables.connections[id].pop_reordered_frame() {
            let (header, records) = FrameHeader::split(&frame)?;
            self.process_frame(id, &header, records)?;
        }
        Ok(())
    }

    /// Processes the next frame in order.
    #[inline]
    fn process_frame(
        &mut self,
        id: ConnectionId,
        header: &FrameHeader,
        mut records: &[u8],
    ) -> Result<(), Malformed> {
        // An RNR NAK must be handled before the ACK, which would count its batch as delivered.
        while !records.is_empty() {
            self.dispatch_record(id, &mut records)?;
            if self.tables.connections[id].is_dropped() {
                return Ok(());
            }
        }
        let Tables { context, jobs, connections, trunks, .. } = self.tables;
        connections.apply_header(id, header, context)?;
        let connection = &mut connections[id];
        if connection.confirm_peer() {
            trunks.release_creator(connection.trunk(), jobs);
        }
        while let Some(batch) = self.tables.connections[id].pop_acknowledged_batch() {
            self.outbound.acknowledge_batch(id, batch, self.tables);
        }
        Ok(())
    }

    /// Decodes and handles the first record of `bytes`, and advances past it.
    #[inline]
    fn dispatch_record(&mut self, id: ConnectionId, bytes: &mut &[u8]) -> Result<(), Malformed> {
        let tables = &mut *self.tables;
        let Tables { context, jobs, ports, connections, trunks } = tables;
        let trunk = connections[id].trunk();
        let record = Record::decode(bytes)?;
        match record {
            Record::Batch { flow, first, count, len } => {
                self.inbound.deliver_batch(
                    id,
                    flow,
                    first,
                    count,
                    split_payload(bytes, len)?,
                    tables,
                )?;
            }
            Record::Fragment { len, is_last } => {
                if let Some(batch) =
                    connections[id].add_fragment(split_payload(bytes, len)?, is_last)?
                {
                    self.deliver_reassembled_batch(id, &batch)?;
                }
            }
            Record::Open { flow, to, from } => {
                self.inbound.open_flow(InboundKey { trunk, token: flow }, from, tables)?;
                self.route_request(id, to, record);
            }
            Record::Close { flow } => {
                self.inbound.close_flow(InboundKey { trunk, token: flow }, tables)
            }
            Record::RnrNak { flow, first, is_final } => {
                self.outbound.handle_rnr_nak(trunk, flow, first, is_final, tables)?;
            }
            Record::Resume { flow } => self.outbound.handle_resume(trunk, flow, tables),
            Record::PeerUnavailable { flow, is_other_user: true, .. } => {
                self.outbound.handle_other_user(trunk, flow, tables);
            }
            Record::PeerUnavailable { flow, ending, next, has_delivered, is_direct, .. } => {
                let first_undelivered = has_delivered.then_some((next, is_direct));
                self.outbound.handle_peer_unavailable(
                    trunk,
                    flow,
                    ending,
                    first_undelivered,
                    tables,
                )?;
            }
            Record::Pull { len, .. }
                if len == 0 || u64::from(len) > context.settings().chunk_bytes =>
            {
                return Err(Malformed::new("the length of a pull", len));
            }
            Record::Pull { from: endpoint, .. }
            | Record::Push { to: endpoint, .. }
            | Record::Atomic { to: endpoint, .. } => self.route_request(id, endpoint, record),
            Record::Scatter { operation, to, len, .. }
            | Record::Gather { operation, to, len, .. } => {
                let payload = split_payload(bytes, len)?;
                if let Err(outcome) = self.serve_packed(id, to, record, payload)? {
                    let failure = Record::Completion { operation, outcome, value: 0 };
                    self.tables.connections.send_record(id, failure);
                }
            }
            Record::GatherData { operation, position, len } => {
                let data = split_payload(bytes, len)?;
                self.operations.handle_gather_data(id, (operation, position), data, tables);
            }
            Record::PullNak { chunk_id, outcome } => {
                connections.handle_pull_nak(id, chunk_id, outcome)?
            }
            Record::ChunkAck { chunk_id, is_late } => {
                trunks[trunk].stalls_mut().clear_writes();
                connections.handle_chunk_ack(id, chunk_id, is_late, ports, jobs)?;
            }
            Record::BulkLaneClosed { bulk_lane } => {
                connections.handle_closed_bulk_lane(id, bulk_lane, ports)?
            }
            Record::ChunkConfirm { chunk_id, is_valid } => {
                connections.handle_chunk_confirmation(id, chunk_id, is_valid, ports, context)?;
            }
            Record::Completion { operation, outcome, value } => {
                self.operations.handle_completion(id, operation, outcome, value, tables);
            }
            Record::AtomicAck { to, origin, serial } => {
                if let Some(PortLookup::Found(port)) = ports.find_port(to, jobs) {
                    atomics::release_result(&ports[port], AtomicId { origin, serial });
                }
            }
            Record::CloseRequest {} => trunks.handle_close_request(id, connections, context),
            Record::CloseReply { agrees } => {
                trunks.handle_close_reply(id, agrees, connections, context)
            }
        }
        Ok(())
    }

    /// Serves a `Scatter` or a `Gather` for `endpoint`. It is never deferred, as it has a payload.
    fn serve_packed(
        &mut self,
        id: ConnectionId,
        endpoint: EndpointRef,
        record: Record,
        payload: &[u8],
    ) -> Result<Result<(), OperationStatus>, Malformed> {
        let Tables { context, jobs, ports, connections, .. } = self.tables;
        let port = match ports.find_port(endpoint, jobs) {
            Some(PortLookup::Found(port)) => port,
            Some(PortLookup::Ended(_) | PortLookup::OtherUser) => {
                return Ok(Err(OperationStatus::PeerUnavailable));
            }
            None => return Ok(Err(OperationStatus::NotPacked)),
        };
        let (job, target) = (ports[port].job(), self.operations.packed_target_mut());
        Ok(match record {
            Record::Scatter { operation, window, .. } => {
                let tables = &mut MemoryTables { ports, jobs, context };
                target.apply_scatter((port, window), payload, tables)?.map(|len| {
                    let transport = connections[id].transport();
                    jobs[job].counts_mut().bulk_received[transport as usize].add(1, len);
                    let (outcome, value) = (OperationStatus::Success, len as u64);
                    connections.send_record(id, Record::Completion { operation, outcome, value });
                })
            }
            Record::Gather { operation, window, position, .. } => target
                .queue_gather(
                    connections[id].trunk(),
                    (port, window),
                    (operation, position),
                    payload,
                )?
                .map(|key| connections.queue_item(id, job, SendItem::Gather(key), context.now()))
                .ok_or(OperationStatus::NotPacked),
            _ => unreachable!("no other record has ranges"),
        })
    }

    fn deliver_reassembled_batch(
        &mut self,
        id: ConnectionId,
        batch: &[u8],
    ) -> Result<(), Malformed> {
        let mut messages = batch;
        match Record::decode(&mut messages)? {
            Record::Batch { flow, first, count, len } if usize::from(len) == messages.len() => {
                self.inbound.deliver_batch(id, flow, first, count, messages, self.tables)
            }
            _ => Err(Malformed::new("the length of fragments that are not a batch", batch.len())),
        }
    }

    /// Serves a request that names `endpoint`, or defers it while that may still get a port.
    fn route_request(&mut self, id: ConnectionId, endpoint: EndpointRef, record: Record) {
        let lookup = self.tables.ports.find_port(endpoint, &self.tables.jobs);
        if self.serve_or_defer(id, endpoint, lookup, record) {
            self.tables.ports.schedule_lookup_retry();
        }
    }

    /// Serves the deferred requests whose endpoints now have a port, or never will.
    pub fn retry_deferred_requests(&mut self) {
        for id in self.tables.connections.drain_deferring() {
            for _ in 0..self.tables.connections[id].deferred_request_count() {
                let Tables { context, jobs, ports, connections, .. } = self.tables;
                let Some((endpoint, record)) = connections[id].pop_deferred_request() else {
                    break;
                };
                let lookup = ports.find_port_or_ending(endpoint, jobs, context);
                self.serve_or_defer(id, endpoint, lookup, record);
            }
        }
    }

    /// Returns whether the request was deferred.
    fn serve_or_defer(
        &mut self,
        id: ConnectionId,
        endpoint: EndpointRef,
        lookup: Option<PortLookup>,
        record: Record,
    ) -> bool {
        // A resumed endpoint must declare its rejected peers before anyone reads its memory.
        let is_ready = |lookup: &PortLookup| match (*lookup, record) {
            (PortLookup::Found(port), Record::Pull { .. }) => {
                let port = &self.tables.ports[port];
                port.rejected_peers().is_complete() || port.has_ended()
            }
            _ => true,
        };
        let lookup = match lookup.filter(is_ready) {
            Some(lookup) => lookup,
            None if self.tables.connections.defer_request(id, endpoint, record) => return true,
            None => PortLookup::Ended(Ending::Lost),
        };
        self.serve_request(id, lookup, record);
        false
    }

    fn serve_request(&mut self, id: ConnectionId, lookup: PortLookup, record: Record) {
        let Tables { context, jobs, ports, connections, .. } = self.tables;
        let port = lookup.port().ok_or(OperationStatus::PeerUnavailable);
        match record {
            Record::Open { flow: token, .. } => {
                let key = InboundKey { trunk: connections[id].trunk(), token };
                self.inbound.bind_flow(key, lookup, self.tables);
            }
            Record::Pull { chunk_id, grant, reader, window, offset, len, window_scale, .. } => {
                match port {
                    Ok(port) => {
                        let node = connections[id].node();
                        let reader = EndpointId { node, job: reader.job, number: reader.number };
                        let source = RemoteTarget { window, offset };
                        let write =
                            ChunkWrite { chunk_id, grant, port, reader, source, len, window_scale };
                        connections.queue_write(id, ports[port].job(), write);
                    }
                    Err(outcome) => {
                        connections.send_record(id, Record::PullNak { chunk_id, outcome })
                    }
                }
            }
            Record::Push { operation, window, offset, from: peer, source, len, .. } => {
                let destination = RemoteTarget { window, offset };
                let source = RemoteTarget { window: RemoteTarget::AREA, offset: source };
                let origin = PullOrigin::Remote(operation);
                let build_request =
                    |port: PortKey| PullRequest { origin, port, destination, peer, source, len };
                if let Err(outcome) =
                    port.and_then(|port| self.accept_push(id, build_request(port)))
                {
                    let completion = Record::Completion { operation, outcome, value: 0 };
                    self.tables.connections.send_record(id, completion);
                }
            }
            Record::Atomic {
                operation,
                window,
                offset,
                atomic,
                origin,
                serial,
                is_repeated,
                ..
            } => {
                let (target, atomic_id) =
                    (RemoteTarget { window, offset }, AtomicId { origin, serial });
                let result = port.and_then(|port| {
                    atomics::apply_atomic_once(
                        &ports[port],
                        target,
                        atomic,
                        atomic_id,
                        is_repeated,
                        jobs,
                        context,
                    )
                });
                let (outcome, value) = match result {
                    Ok(value) => (OperationStatus::Success, value),
                    Err(status) => (status, 0),
                };
                connections.send_record(id, Record::Completion { operation, outcome, value });
            }
            _ => unreachable!("no other record is a request"),
        }
    }

    /// Queues the pull that serves a push. The whole range is checked first, so that a refused push
    /// changes no memory.
    fn accept_push(
        &mut self,
        id: ConnectionId,
        request: PullRequest,
    ) -> Result<(), OperationStatus> {
        let Tables { ports, connections, .. } = self.tables;
        let port = &ports[request.port];
        port.resolve_target(request.destination, request.len, true)?;
        if connections.is_pull_queue_full(id) {
            return Err(OperationStatus::NoMemory);
        }
        connections.queue_pull(id, port.job(), request);
        Ok(())
    }
}

/// Splits the `len` bytes that follow a record off the front of `bytes`.
#[inline]
fn split_payload<'a>(bytes: &mut &'a [u8], len: u16) -> Result<&'a [u8], Malformed> {
    let build_error = || Malformed::new("the length of a batch that exceeds its frame", len);
    bytes.split_off(..usize::from(len)).ok_or_else(build_error)
}
