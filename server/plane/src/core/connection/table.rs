//! The connections of one engine, and the lists of those that are scheduled to send or dropped.

use std::ops::{Index, IndexMut};
use std::time::Instant;

use rustc_hash::FxHashSet;
use slab::Slab;
use trunkline_proto::Malformed;
use trunkline_proto::ids::NodeId;
use trunkline_proto::shm::OperationStatus;
use trunkline_proto::wire::{ChunkId, EndpointRef, FrameHeader, Record};

use super::credits::ActiveSenders;
use super::send_queue::SendItem;
use super::state::{Connection, ConnectionActivity};
use crate::core::bulk::{ChunkWrite, PullRequest, SendStatus};
use crate::core::common::command::NewConnection;
use crate::core::common::context::Context;
use crate::core::common::event::DroppedConnection;
use crate::core::common::keys::{JobKey, TrunkKey};
use crate::core::job::JobTable;
use crate::core::port::PortTable;
use crate::transport::set::TransportSet;
use crate::transport::{ConnectionId, MAX_LANES, MIN_FRAME_BYTES, MIN_LARGEST_FRAME_BYTES};

pub(crate) struct ConnectionTable {
    connections: Slab<Connection>,
    /// The connections that may have something to send.
    scheduled: Vec<ConnectionId>,
    /// The dropped connections whose transports have not reported them as closed.
    dropped: Vec<(ConnectionId, NodeId)>,
    /// Those of `dropped` for which `Transport::close` has not been called.
    pending_closes: Vec<ConnectionId>,
    /// The connections that have deferred requests.
    deferring: FxHashSet<ConnectionId>,
    /// The chunks that arrived in the last poll.
    received_chunks: Vec<(ConnectionId, ChunkId)>,
    /// The bulk lanes that lost chunks in the last poll.
    closed_bulk_lanes: Vec<(ConnectionId, u32)>,
    active_senders: ActiveSenders,
}

/// Creation and removal.
impl ConnectionTable {
    pub fn new(now: Instant) -> Self {
        Self {
            connections: Slab::new(),
            scheduled: Vec::new(),
            dropped: Vec::new(),
            pending_closes: Vec::new(),
            deferring: FxHashSet::default(),
            received_chunks: Vec::new(),
            closed_bulk_lanes: Vec::new(),
            active_senders: ActiveSenders::new(now),
        }
    }

    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().map(|(_, connection)| connection)
    }

    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.connections.get(id.0)
    }

    pub fn memory_bytes(&self) -> usize {
        let heap_bytes: usize = self.iter().map(Connection::memory_bytes).sum();
        self.connections.capacity() * size_of::<Connection>() + heap_bytes
    }

    /// Hands the lanes of `parameters` to their transport, and schedules the new connection.
    pub fn add_connection(
        &mut self,
        trunk: TrunkKey,
        parameters: NewConnection,
        activity: ConnectionActivity,
        bulk_timeout_factor: u32,
        transports: &mut TransportSet,
        context: &Context,
    ) -> Result<ConnectionId, String> {
        let NewConnection { ref frame_bytes, transport: kind, .. } = parameters;
        if !are_frame_sizes_valid(frame_bytes) {
            return Err(format!("the peer's frame sizes, {frame_bytes:?}, cannot be used"));
        }
        let transport = transports.get_mut(kind);
        let transport =
            transport.ok_or_else(|| format!("this engine has no {kind:?} transport"))?;
        let id = ConnectionId(self.connections.vacant_key());
        let connection =
            Connection::new(id, trunk, &parameters, activity, bulk_timeout_factor, context);
        transport.add_connection(id, parameters.lanes)?;
        self.connections.insert(connection);
        self.schedule_send(id);
        Ok(id)
    }

    /// Stops all traffic on the connection. It stays in the table until its transport has closed
    /// it.
    pub fn drop_connection(&mut self, id: ConnectionId) -> DroppedConnection {
        self.dropped.push((id, self[id].node()));
        self.pending_closes.push(id);
        self[id].mark_dropped()
    }

    /// Whether a transport may still access memory for a dropped connection.
    pub fn has_dropped_connections(&self) -> bool {
        !self.dropped.is_empty()
    }

    #[inline]
    pub fn close_dropped_connections(&mut self, transports: &mut TransportSet) {
        while let Some(id) = self.pending_closes.pop() {
            let transport = transports.get_mut(self[id].transport());
            transport.expect("a connection has a transport").close(id);
        }
    }

    /// Frees a connection that its transport has closed, and ends its memory accesses.
    pub fn remove_connection(&mut self, id: ConnectionId, ports: &mut PortTable) {
        self.dropped.retain(|&(dropped_id, _)| dropped_id != id);
        self.scheduled.retain(|&scheduled_id| scheduled_id != id);
        let Connection { bulk_source, bulk_target, .. } = self.connections.remove(id.0);
        for (port, access) in bulk_target.iter_accesses().chain(bulk_source.iter_accesses()) {
            ports.end_access(port, access);
        }
    }

    /// Makes a lane fail in the connection to `node`, or with `None` in every connection.
    pub fn inject_failure(&self, node: Option<NodeId>, transports: &mut TransportSet) {
        for connection in self.iter().filter(|connection| !connection.is_dropped()) {
            if node.is_none_or(|node| node == connection.node())
                && let Some(transport) = transports.get_mut(connection.transport())
            {
                transport.inject_failure(connection.id());
            }
        }
    }
}

/// Sending.
impl ConnectionTable {
    #[inline]
    pub fn schedule_send(&mut self, id: ConnectionId) {
        let scheduling = &mut self.connections[id.0].scheduling;
        scheduling.is_blocked = false;
        if !std::mem::replace(&mut scheduling.is_scheduled, true) {
            self.scheduled.push(id);
        }
    }

    pub fn schedule_all_connections(&mut self) {
        let ids: Vec<_> = self.iter().map(Connection::id).collect();
        ids.into_iter().for_each(|id| self.schedule_send(id));
    }

    pub fn has_ready_work(&self) -> bool {
        self.scheduled.iter().any(|&id| !self[id].scheduling.is_blocked)
    }

    /// Sends a record that needs no credit, before the ACK of any frame that is not yet processed.
    pub fn send_control_record(&mut self, id: ConnectionId, record: Record) {
        let connection = &mut self[id];
        connection.send_queue.push_control_record(connection.reorder.next_number(), record);
        self.schedule_send(id);
    }

    pub fn send_record(&mut self, id: ConnectionId, record: Record) {
        self[id].send_queue.push_record(record);
        self.schedule_send(id);
    }

    /// Sends `record` with the next frame, at the latest with the delayed ACK.
    pub fn send_record_delayed(&mut self, id: ConnectionId, record: Record, context: &mut Context) {
        self[id].send_queue.push_record(record);
        self[id].schedule_ack(context);
    }

    #[inline]
    pub fn queue_item(&mut self, id: ConnectionId, job: JobKey, item: SendItem, now: Instant) {
        self[id].send_queue.push_item(job, item, now);
        self.schedule_send(id);
    }

    /// Calls `transmit` for each scheduled connection that is not dropped, with the number of
    /// active senders and whether an earlier connection to the same node is not closed yet. Blocked
    /// connections stay scheduled.
    #[inline]
    pub fn run_scheduled_connections(
        &mut self,
        mut transmit: impl FnMut(&mut Connection, u32, bool) -> SendStatus,
    ) {
        if self.scheduled.is_empty() {
            return;
        }
        let sender_count = self.active_senders.get_count();
        self.scheduled.retain(|id| {
            let connection = &mut self.connections[id.0];
            let has_predecessor = self.dropped.iter().any(|&(_, node)| node == connection.node());
            let is_blocked = !connection.is_dropped()
                && transmit(connection, sender_count, has_predecessor) == SendStatus::Blocked;
            connection.scheduling.is_scheduled = is_blocked;
            connection.scheduling.is_blocked = is_blocked;
            is_blocked
        });
        if self.scheduled.len() > 1 {
            // Round robin, because blocked connections compete for the same buffers.
            self.scheduled.rotate_left(1);
        }
    }

    pub fn handle_unthrottle_timer(&mut self, id: ConnectionId, now: Instant) {
        if let Some(connection) = self.connections.get_mut(id.0) {
            connection.scheduling.unthrottle_at.take_if(|deadline| *deadline <= now);
            self.schedule_send(id);
        }
    }

    pub fn handle_ack_timer(&mut self, id: ConnectionId, context: &mut Context) {
        if let Some(connection) = self.connections.get_mut(id.0)
            && connection.ack.handle_timer(id, connection.congestion.get_min_rtt(), context)
        {
            self.schedule_send(id);
        }
    }
}

/// Receiving.
impl ConnectionTable {
    /// Returns whether `frame` is the next in order. If not, it is copied to the reorder buffer.
    #[inline]
    pub fn admit_frame(
        &mut self,
        id: ConnectionId,
        header: &FrameHeader,
        frame: &[u8],
        uses_receive_buffer: bool,
        now: Instant,
    ) -> Result<bool, Malformed> {
        let senders = &mut self.active_senders;
        self.connections[id.0].admit_frame(header, frame, uses_receive_buffer, senders, now)
    }

    /// Applies the ACK, credits and flags of the frame whose records have just been handled.
    #[inline]
    pub fn apply_header(
        &mut self,
        id: ConnectionId,
        header: &FrameHeader,
        context: &mut Context,
    ) -> Result<(), Malformed> {
        if self.connections[id.0].apply_header(header, context)? {
            self.schedule_send(id);
        }
        Ok(())
    }

    /// Queues a request until its port is known. Returns false if the connection's queue is full.
    pub fn defer_request(
        &mut self,
        id: ConnectionId,
        endpoint: EndpointRef,
        record: Record,
    ) -> bool {
        self.deferring.insert(id);
        self[id].defer_request(endpoint, record)
    }

    /// Returns the connections that have deferred requests, and clears that list.
    pub fn drain_deferring(&mut self) -> Vec<ConnectionId> {
        self.deferring.drain().filter(|id| self.connections.contains(id.0)).collect()
    }
}

/// Bulk transfers.
impl ConnectionTable {
    pub fn queue_write(&mut self, id: ConnectionId, job: JobKey, write: ChunkWrite) {
        match self[id].bulk_source.queue_write(job, write) {
            Ok(()) => self.schedule_send(id),
            Err(outcome) => {
                self.send_record(id, Record::PullNak { chunk_id: write.chunk_id, outcome })
            }
        }
    }

    pub fn handle_write_completion(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        ports: &mut PortTable,
    ) {
        if self[id].bulk_source.handle_local_completion(chunk_id, ports) {
            self.schedule_send(id);
        }
    }

    pub fn handle_chunk_ack(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        is_late: bool,
        ports: &mut PortTable,
        jobs: &JobTable,
    ) -> Result<(), Malformed> {
        if is_late {
            let is_valid = self[id].bulk_source.is_source_valid(chunk_id, ports, jobs);
            self.send_record(id, Record::ChunkConfirm { chunk_id, is_valid });
        }
        if self[id].bulk_source.handle_chunk_ack(chunk_id, ports)? {
            self.schedule_send(id);
        }
        Ok(())
    }

    pub fn is_pull_queue_full(&self, id: ConnectionId) -> bool {
        self[id].bulk_target.is_full()
    }

    pub fn queue_pull(&mut self, id: ConnectionId, job: JobKey, request: PullRequest) {
        self[id].bulk_target.add_pull(job, request);
        self.schedule_send(id);
    }

    pub fn handle_chunk_received(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        ports: &PortTable,
        jobs: &mut JobTable,
        now: Instant,
    ) -> Result<(), Malformed> {
        let connection = &mut self[id];
        let (port, len) = connection.bulk_target.mark_received(chunk_id)?;
        connection.activity.counts.bulk_received.add(1, len);
        connection.congestion.record_delivered_chunk(len as u64, now);
        let job_counts = jobs[ports[port].job()].counts_mut();
        job_counts.bulk_received[connection.transport() as usize].add(1, len);
        // Frames can be delayed behind bulk data, which equally shows that the peer is alive.
        connection.record_liveness(now);
        self.received_chunks.push((id, chunk_id));
        Ok(())
    }

    /// Acknowledges the chunks of the last poll. The time in `context` must be from after that
    /// poll.
    #[inline]
    pub fn acknowledge_chunks(&mut self, ports: &mut PortTable, context: &mut Context) {
        for index in 0..self.received_chunks.len() {
            let (id, chunk_id) = self.received_chunks[index];
            self.acknowledge_chunk(id, chunk_id, ports, context);
        }
        self.received_chunks.clear();
        // This follows the ACKs of the chunks that the lane has delivered.
        while let Some((id, bulk_lane)) = self.closed_bulk_lanes.pop() {
            if self.get(id).is_some_and(|connection| !connection.is_dropped()) {
                self.send_record(id, Record::BulkLaneClosed { bulk_lane });
            }
        }
    }

    /// Has `chunk_ids` granted again, and their source told that `bulk_lane` has closed.
    pub fn handle_lost_chunks(&mut self, id: ConnectionId, bulk_lane: u32, chunk_ids: &[ChunkId]) {
        chunk_ids.iter().for_each(|&chunk_id| self[id].bulk_target.mark_lost(chunk_id));
        self.closed_bulk_lanes.push((id, bulk_lane));
    }

    pub fn handle_closed_bulk_lane(
        &mut self,
        id: ConnectionId,
        bulk_lane: u32,
        ports: &mut PortTable,
    ) -> Result<(), Malformed> {
        self.schedule_send(id);
        self[id].bulk_source.abandon_lane(bulk_lane, ports)
    }

    fn acknowledge_chunk(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        ports: &mut PortTable,
        context: &mut Context,
    ) {
        // A connection that was dropped meanwhile has aborted its pulls.
        let connection =
            self.connections.get_mut(id.0).filter(|connection| !connection.is_dropped());
        let Some(connection) = connection else { return };
        let Some(is_late) = connection.bulk_target.accept_chunk(chunk_id, ports, context) else {
            return;
        };
        let ack = Record::ChunkAck { chunk_id, is_late };
        if is_late {
            self.send_record(id, ack);
        } else {
            // The source's window waits for this ACK only if further chunks are requested.
            self.send_record_delayed(id, ack, context);
            self.continue_pulls(id, context);
        }
    }

    pub fn handle_chunk_confirmation(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        is_valid: bool,
        ports: &mut PortTable,
        context: &mut Context,
    ) -> Result<(), Malformed> {
        self[id].bulk_target.handle_confirmation(chunk_id, is_valid, ports, context)?;
        self.continue_pulls(id, context);
        Ok(())
    }

    pub fn handle_pull_nak(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        status: OperationStatus,
    ) -> Result<(), Malformed> {
        self[id].bulk_target.handle_nak(chunk_id, status)?;
        self.schedule_send(id);
        Ok(())
    }

    /// After a chunk has finished, schedules the connection if it has a completion or grants to
    /// send.
    fn continue_pulls(&mut self, id: ConnectionId, context: &mut Context) {
        if self[id].apply_bulk_events(context) || !self[id].bulk_target.is_empty() {
            self.schedule_send(id);
        }
    }
}

impl Index<ConnectionId> for ConnectionTable {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.connections[id.0]
    }
}

impl IndexMut<ConnectionId> for ConnectionTable {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.connections[id.0]
    }
}

fn are_frame_sizes_valid(frame_bytes: &[usize]) -> bool {
    frame_bytes.len() <= MAX_LANES
        && frame_bytes.is_sorted()
        && frame_bytes.first().is_some_and(|&bytes| bytes >= MIN_FRAME_BYTES)
        && frame_bytes.last().is_some_and(|&bytes| bytes >= MIN_LARGEST_FRAME_BYTES)
}
