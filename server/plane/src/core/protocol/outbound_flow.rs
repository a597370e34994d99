//! The sending side of one flow: the ordered messages from one endpoint to one other, which stay in
//! the sender's send pool until they are acknowledged.

use trunkline_proto::Malformed;
use trunkline_proto::ids::{EndpointId, FlowId, SequenceNumber};
use trunkline_proto::shm::{Event, WindowScale};
use trunkline_proto::wire::{EndpointRef, FRAME_HEADER_BYTES, Record};

use super::tables::Tables;
use crate::core::common::keys::{FlowKey, JobKey, PortKey, TrunkKey, encode_token};
use crate::core::common::report::BlockedCounts;
use crate::core::common::settings::Settings;
use crate::core::connection::{Connection, FrameBuilder, OversizedBatch, SendItem, SentBatch};
use crate::core::job::JobTable;
use crate::core::port::{MessageList, Port, PortTable};
use crate::core::trunk::TrunkTable;
use crate::transport::ConnectionId;

/// The state of a flow at the peer's engine, as far as it is known here.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FlowState {
    /// `Record::Open` has not been sent on the current connection.
    Unopened,
    Open,
    /// An RNR NAK has arrived, and `Record::Resume` will follow.
    Paused,
    /// The receiver has ended, and `Record::PeerUnavailable` will follow.
    ReceiverEnded,
}

/// The messages of a flow that were packed into the current frame.
pub(crate) struct PackedBatch {
    pub port: PortKey,
    pub job: JobKey,
    pub message_count: u32,
    pub bytes: usize,
    /// Whether the peer should acknowledge the frame without delay.
    pub is_urgent: bool,
}

pub(crate) struct OutboundFlow {
    port: PortKey,
    job: JobKey,
    trunk: TrunkKey,
    receiver: EndpointRef,
    id: FlowId,
    messages: MessageList,
    first_unacknowledged: SequenceNumber,
    first_unsent: SequenceNumber,
    unacknowledged_bytes: u32,
    /// The part of `unacknowledged_bytes` that has been sent.
    bytes_in_flight: u32,
    /// Incremented by each rewind. The ACK of a batch of an earlier attempt is ignored.
    attempt: u32,
    state: FlowState,
    /// That of its connection, as last reported to the endpoint.
    window_scale: WindowScale,
    /// Whether it is in its connection's scheduler.
    is_queued: bool,
    /// Whether the endpoint has requested the next ACK without delay.
    is_urgent: bool,
    /// Whether some of its messages have gone by a direct connection.
    has_adopted_log: bool,
}

impl OutboundFlow {
    /// `next` is the sequence number of its first message.
    pub(super) fn new(
        (port, id): (PortKey, FlowId),
        job: JobKey,
        trunk: TrunkKey,
        receiver: EndpointRef,
        next: SequenceNumber,
    ) -> Self {
        Self {
            port,
            job,
            trunk,
            receiver,
            id,
            messages: MessageList::EMPTY,
            first_unacknowledged: next,
            first_unsent: next,
            unacknowledged_bytes: 0,
            bytes_in_flight: 0,
            attempt: 0,
            state: FlowState::Unopened,
            window_scale: WindowScale::INITIAL,
            is_queued: false,
            is_urgent: false,
            has_adopted_log: false,
        }
    }

    pub(super) fn port(&self) -> PortKey {
        self.port
    }

    pub(super) fn id(&self) -> FlowId {
        self.id
    }

    pub(super) fn messages(&self) -> MessageList {
        self.messages
    }

    /// Whether it has nothing left that can be delivered.
    pub(super) fn is_drained(&self) -> bool {
        self.messages.is_empty() || self.state == FlowState::ReceiverEnded
    }

    pub(super) fn get_first_in_flight(&self) -> Option<SequenceNumber> {
        (self.bytes_in_flight > 0).then_some(self.first_unacknowledged)
    }

    pub fn job(&self) -> JobKey {
        self.job
    }

    pub fn trunk(&self) -> TrunkKey {
        self.trunk
    }

    pub fn receiver(&self) -> EndpointRef {
        self.receiver
    }

    #[inline]
    pub fn get_unsent_bytes(&self) -> usize {
        (self.unacknowledged_bytes - self.bytes_in_flight) as usize
    }

    #[inline]
    fn can_send(&self, settings: &Settings) -> bool {
        self.state == FlowState::Unopened
            || self.state == FlowState::Open
                && self.messages.has_unsent_messages()
                && (self.bytes_in_flight as usize) < self.get_window_bytes(settings)
    }

    #[inline]
    fn get_window_bytes(&self, settings: &Settings) -> usize {
        settings.get_flow_window_bytes() * usize::from(self.window_scale.messages)
    }

    /// Adopts the scale of connection `id`, and reports a change to the endpoint.
    #[inline]
    pub(super) fn update_window_scale(&mut self, id: ConnectionId, tables: &mut Tables) {
        let Tables { context, jobs, ports, connections, .. } = tables;
        let scale = connections[id].get_window_scale();
        if std::mem::replace(&mut self.window_scale, scale) != scale {
            let event = Event::WindowScaled { flow: self.id, scale };
            ports.send_event(self.port, event, jobs, context);
        }
    }

    pub fn get_receiver_id(&self, trunks: &TrunkTable) -> EndpointId {
        let EndpointRef { job, number, .. } = self.receiver;
        EndpointId { node: trunks[self.trunk].node(), job, number }
    }

    #[inline]
    pub fn is_unopened(&self) -> bool {
        self.state == FlowState::Unopened
    }

    /// Packs `Record::Open`. Returns whether it fitted.
    pub fn pack_open(
        &mut self,
        key: FlowKey,
        frame: &mut FrameBuilder<'_>,
        ports: &PortTable,
    ) -> bool {
        let from = ports[self.port].address();
        let is_packed =
            frame.add_record(&Record::Open { flow: encode_token(key), to: self.receiver, from });
        if is_packed {
            self.state = FlowState::Open;
        }
        is_packed
    }

    /// Packs about `target_bytes` of unsent messages, if the flow may send any.
    #[inline]
    pub fn pack_messages(
        &mut self,
        key: FlowKey,
        frame: &mut FrameBuilder<'_>,
        target_bytes: usize,
        connection: &mut Connection,
        ports: &PortTable,
        settings: &Settings,
    ) -> Result<Option<PackedBatch>, FrameFull> {
        let port = &ports[self.port];
        let first = port.submitted().get_first_unsent_message(&self.messages);
        let Some(first) = first.filter(|_| self.can_send(settings)) else { return Ok(None) };
        let window_bytes = self.get_window_bytes(settings);
        let required_bytes = Record::BATCH_BYTES + usize::from(first.len);
        let (message_count, bytes) = if required_bytes <= frame.free_bytes() {
            let target_bytes = target_bytes.min(window_bytes - self.bytes_in_flight as usize);
            let packed = self.write_batch(key, frame, port, target_bytes);
            connection.record_batch(self.describe_sent_batch(key));
            packed
        } else if FRAME_HEADER_BYTES + required_bytes > connection.get_largest_frame_bytes()
            && frame.free_bytes() > Record::FRAGMENT_BYTES
        {
            self.queue_oversized_batch(key, required_bytes, connection, port)
        } else {
            return Err(FrameFull);
        };
        let is_urgent = self.bytes_in_flight as usize >= window_bytes / 2
            || !self.messages.has_unsent_messages()
                && (std::mem::take(&mut self.is_urgent) || port.has_ended());
        Ok(Some(PackedBatch { port: self.port, job: self.job, message_count, bytes, is_urgent }))
    }

    /// Hands the first unsent message, whose batch takes `batch_bytes`, over for fragmentation.
    #[cold]
    fn queue_oversized_batch(
        &mut self,
        key: FlowKey,
        batch_bytes: usize,
        connection: &mut Connection,
        port: &Port,
    ) -> (u32, usize) {
        let mut buffer = vec![0; batch_bytes];
        let packed = self.write_batch(key, &mut FrameBuilder::without_header(&mut buffer), port, 0);
        let oversized = OversizedBatch::new(buffer, self.describe_sent_batch(key));
        connection.send_queue_mut().set_oversized_batch(oversized);
        packed
    }

    #[inline]
    fn write_batch(
        &mut self,
        key: FlowKey,
        frame: &mut FrameBuilder<'_>,
        port: &Port,
        target_bytes: usize,
    ) -> (u32, usize) {
        let (count, bytes) = frame.add_batch(
            encode_token(key),
            self.first_unsent,
            &mut self.messages,
            port,
            target_bytes,
        );
        self.first_unsent = self.first_unsent.wrapping_add(count);
        self.bytes_in_flight += bytes as u32;
        (count, bytes)
    }

    fn describe_sent_batch(&self, key: FlowKey) -> SentBatch {
        SentBatch { flow: key, attempt: self.attempt, next: self.first_unsent }
    }

    /// After packing: returns whether the flow can send more, and so stays in the scheduler.
    #[inline]
    pub fn update_queued_state(&mut self, settings: &Settings) -> bool {
        self.is_queued = self.can_send(settings);
        self.is_queued
    }

    /// Adds the flow to its connection's scheduler if it can send, or requests a connection.
    #[inline]
    pub(super) fn schedule_send(&mut self, key: FlowKey, tables: &mut Tables) {
        let Tables { context, connections, trunks, .. } = tables;
        if self.is_queued || !self.can_send(context.settings()) {
            return;
        }
        let Some(id) = trunks[self.trunk].connection() else {
            return trunks.request_connection(self.trunk, context);
        };
        self.is_queued = true;
        connections.queue_item(id, self.job, SendItem::Flow(key), context.now());
    }

    /// Appends the `len` bytes at `offset` in the send pool.
    #[inline]
    pub(super) fn submit_message(
        &mut self,
        key: FlowKey,
        (offset, len): (u32, u16),
        is_urgent: bool,
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        tables.ports[self.port].submit_message(&mut self.messages, offset, len)?;
        self.unacknowledged_bytes += u32::from(len);
        self.is_urgent |= is_urgent;
        self.schedule_send(key, tables);
        Ok(())
    }

    /// Continues at message `next`, as a direct connection has delivered the earlier ones. While
    /// the flow has unacknowledged messages the endpoint skips none, and `next` follows them.
    pub(super) fn skip_delivered_messages(&mut self, next: SequenceNumber) {
        self.has_adopted_log = true;
        if self.messages.is_empty() {
            (self.first_unacknowledged, self.first_unsent) = (next, next);
            self.attempt = self.attempt.wrapping_add(1);
        }
    }

    /// Handles the ACK of `batch` on connection `id`.
    #[inline]
    pub(super) fn acknowledge_batch(
        &mut self,
        id: ConnectionId,
        batch: SentBatch,
        tables: &mut Tables,
    ) {
        if self.attempt != batch.attempt {
            return;
        }
        let count = batch.next.distance_from(self.first_unacknowledged) as u32;
        let previous_bytes = self.bytes_in_flight;
        self.update_window_scale(id, tables);
        self.acknowledge_messages(batch.flow, batch.next, tables);
        let (bytes, now) = (previous_bytes - self.bytes_in_flight, tables.context.now());
        tables.connections[id].record_delivered_messages(count, bytes, now);
    }

    /// Handles the rejection of message `first` and all later ones.
    pub(super) fn handle_rnr_nak(
        &mut self,
        key: FlowKey,
        first: SequenceNumber,
        is_final: bool,
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        self.acknowledge_verified_messages(key, first, tables)?;
        tables.trunks[self.trunk].stalls_mut().clear_flow(key);
        let state = if is_final { FlowState::ReceiverEnded } else { FlowState::Paused };
        self.rewind_messages(state, &mut tables.jobs);
        if is_final {
            tables.ports.schedule_drain_check(self.port);
        }
        Ok(())
    }

    pub(super) fn handle_resume(&mut self, key: FlowKey, tables: &mut Tables) {
        if self.state == FlowState::Paused {
            self.state = FlowState::Open;
            self.schedule_send(key, tables);
        }
    }

    /// Acknowledges the messages before `next`, which reached a receiver that has ended.
    pub(super) fn acknowledge_last_messages(
        &mut self,
        key: FlowKey,
        (next, is_direct): (SequenceNumber, bool),
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        if !is_direct && !self.has_adopted_log {
            return self.acknowledge_verified_messages(key, next, tables);
        }
        // This engine has not seen all of the flow's messages, so the endpoint checks `next`.
        let event = Event::Acked { flow: self.id, next };
        tables.ports.send_event(self.port, event, &mut tables.jobs, &mut tables.context);
        Ok(())
    }

    /// Prepares it for the connection that follows a dropped one.
    pub(super) fn reset_connection(&mut self, jobs: &mut JobTable) {
        self.rewind_messages(FlowState::Unopened, jobs);
        self.is_queued = false;
    }

    /// Frees the messages before `next`, which must all be in flight, and notifies the endpoint.
    #[inline]
    fn acknowledge_messages(&mut self, key: FlowKey, next: SequenceNumber, tables: &mut Tables) {
        let count = next.distance_from(self.first_unacknowledged);
        if count == 0 {
            return;
        }
        let Tables { context, jobs, ports, .. } = tables;
        let port = &mut ports[self.port];
        let submitted = port.submitted_mut();
        let bytes: u32 = (0..count).map(|_| u32::from(submitted.pop(&mut self.messages))).sum();
        self.first_unacknowledged = next;
        self.unacknowledged_bytes -= bytes;
        self.bytes_in_flight -= bytes;
        if port.has_ended() && self.messages.is_empty() {
            ports.schedule_drain_check(self.port);
        }
        ports.send_event(self.port, Event::Acked { flow: self.id, next }, jobs, context);
        self.schedule_send(key, tables);
    }

    /// Like `acknowledge_messages`, for a value of `next` that the peer supplied.
    fn acknowledge_verified_messages(
        &mut self,
        key: FlowKey,
        next: SequenceNumber,
        tables: &mut Tables,
    ) -> Result<(), Malformed> {
        let in_flight_count = self.first_unsent.distance_from(self.first_unacknowledged);
        if !(0..=in_flight_count).contains(&next.distance_from(self.first_unacknowledged)) {
            return Err(Malformed::new("the number of a message that is not in flight", next.0));
        }
        self.acknowledge_messages(key, next, tables);
        Ok(())
    }

    /// Marks every message in flight as unsent, and enters `state`.
    fn rewind_messages(&mut self, state: FlowState, jobs: &mut JobTable) {
        let in_flight_count = self.first_unsent.distance_from(self.first_unacknowledged);
        jobs[self.job].counts_mut().resends += in_flight_count as u64;
        self.messages.rewind();
        self.first_unsent = self.first_unacknowledged;
        self.bytes_in_flight = 0;
        self.attempt = self.attempt.wrapping_add(1);
        self.state = state;
    }

    /// If the flow has unsent messages, increments the count of what blocks them.
    pub fn count_blocked_flows(&self, counts: &mut BlockedCounts, tables: &Tables) {
        let count = if !self.messages.has_unsent_messages() {
            return;
        } else if tables.trunks[self.trunk].connection().is_none() {
            &mut counts.by_connection
        } else if matches!(self.state, FlowState::Paused | FlowState::ReceiverEnded) {
            &mut counts.by_receiver
        } else if !self.can_send(tables.context.settings()) {
            &mut counts.by_window
        } else if tables.jobs[self.job].get_throttle_deadline(tables.context.now()).is_some() {
            &mut counts.by_rate_cap
        } else {
            &mut counts.by_trunk
        };
        *count += 1;
    }
}

/// The next record does not fit the frame being built.
pub(crate) struct FrameFull;
