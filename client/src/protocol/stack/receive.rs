//! Dispatches incoming messages, and hands unexpected ones to later receives.

use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};
use trunkline_proto::message::Header;

use super::{ProtocolStack, ReconnectRequest};
use crate::memory::RecvBuffer;
use crate::protocol::ids::{ClaimId, OperationId};
use crate::protocol::matching::{MatchPosition, MessageOrigin, UnexpectedMessage};
use crate::protocol::pattern::Pattern;
use crate::protocol::requests::{RequestState, Started};
use crate::protocol::shared_copy::{CopyRole, claim_copy};
use crate::protocol::vectored::{VectoredId, VectoredKey, VectoredRole};
use crate::protocol::wire::{
    self, ARRAY_ATOMIC, Control, DEFERRED, DEFERRED_PAYLOAD, EAGER, FRAGMENT, FinStatus, RTS,
    VECTORED,
};
use crate::protocol::{array_atomic, eager, rma};
use crate::transport::{MessageSink, PeerIndex, Router, StreamId, Transport};
use crate::{Channel, Peer, Result, Status};

/// The unexpected bytes that one poll takes from a ring while no request is pending. A caller that
/// probes can then receive them while they are in the cache.
const UNEXPECTED_BATCH_BYTES: usize = 16 << 10;

impl MessageSink for ProtocolStack<Router> {
    /// The completed requests and the unexpected bytes.
    type Checkpoint = (u32, usize);

    #[inline(always)]
    fn router_mut(&mut self) -> &mut Router {
        &mut self.context.transport
    }

    #[inline(always)]
    fn handle_message(&mut self, peer: PeerIndex, header: &Header, payload: &[u8]) {
        self.dispatch_message(peer, header, payload);
    }

    #[inline(always)]
    fn get_checkpoint(&self) -> Self::Checkpoint {
        (self.context.requests.completed_count(), self.flow_control.unexpected_bytes())
    }

    #[inline(always)]
    fn is_satisfied(&self, (completed_count, unexpected_bytes): Self::Checkpoint) -> bool {
        self.context.requests.pending_count() == 0
            && (self.context.requests.completed_count() != completed_count
                || self.flow_control.unexpected_bytes()
                    >= unexpected_bytes + UNEXPECTED_BATCH_BYTES)
    }
}

impl<T: Transport> ProtocolStack<T> {
    /// Handles one message from `peer`.
    #[inline(always)]
    pub(in crate::protocol) fn dispatch_message(
        &mut self,
        peer: PeerIndex,
        header: &Header,
        payload: &[u8],
    ) {
        let envelope = wire::get_envelope(self.context.transport.get_peer(peer), header);
        if header.kind != EAGER || envelope.channel == Channel::GET_REPLY {
            return self.dispatch_protocol_message(peer, header, payload);
        }
        match self.matcher.match_receive(envelope) {
            Some(request) => {
                let status = wire::get_status(envelope.source, header, payload);
                eager::complete_receive(&mut self.context.requests, request, status, payload);
            }
            None => self.store_unexpected_message(peer, header, payload),
        }
    }

    /// Handles anything but a caller's eager message.
    #[inline(never)]
    fn dispatch_protocol_message(&mut self, peer: PeerIndex, header: &Header, payload: &[u8]) {
        if self.context.transport.check_peer(peer).is_err() {
            return;
        }
        if header.kind == DEFERRED_PAYLOAD {
            return self.handle_deferred_payload(peer, header.tag, payload);
        }
        if header.kind == FRAGMENT {
            return self.handle_fragment(peer, header.tag, payload);
        }
        if header.kind == ARRAY_ATOMIC {
            let Self { context, windows, .. } = self;
            array_atomic::serve_array_atomic(context, windows, peer, header, payload);
            return;
        }
        if header.kind == VECTORED {
            let Self { context, windows, vectored, .. } = self;
            vectored.serve_access(context, windows, peer, header, payload);
            return;
        }
        if !matches!(header.kind, EAGER | RTS) {
            Control::decode(header, payload)
                .and_then(|control| self.dispatch_control(peer, control));
            return;
        }
        let envelope = wire::get_envelope(self.context.transport.get_peer(peer), header);
        let request = match envelope.channel {
            Channel::PUT => {
                rma::serve_put(&mut self.context, &mut self.windows, peer, header, payload)
            }
            Channel::GET_REPLY => self.context.requests.find_awaiting_reply(header.tag, peer),
            _ => self.matcher.match_receive(envelope),
        };
        match request {
            Some(request) if header.kind == EAGER => {
                let status = wire::get_status(envelope.source, header, payload);
                eager::complete_receive(&mut self.context.requests, request, status, payload);
            }
            Some(request) => self.accept_rts(request, peer, header, payload),
            None if envelope.channel == Channel::PUT => {}
            None => self.store_unexpected_message(peer, header, payload),
        }
    }

    fn accept_rts(
        &mut self,
        request: OperationId,
        peer: PeerIndex,
        header: &Header,
        payload: &[u8],
    ) {
        self.receiver.accept_rts(
            &mut self.context,
            &mut self.movers,
            request,
            peer,
            header,
            payload,
        );
    }

    /// Returns `None` if `control` refers to an operation that has ended.
    fn dispatch_control(&mut self, peer: PeerIndex, control: Control) -> Option<()> {
        let Self { context, sender, receiver, movers, .. } = self;
        match control {
            Control::Cts { send_id, receive_id, len } => {
                let send = sender.find_send(peer, send_id)?;
                sender.handle_cts(context, &mut movers.transfers, send, receive_id, len);
            }
            Control::StreamCts { send_id, receive_id, len, stream } => {
                let send = sender.find_send(peer, send_id)?;
                sender.handle_stream_cts(context, send, (StreamId(stream), receive_id), len);
            }
            Control::PayloadAck { send_id, receive_id, len } => {
                let send = sender.find_send(peer, send_id)?;
                sender.handle_payload_ack(context, &mut movers.transfers, send, receive_id, len);
            }
            Control::Chunk { receive_id, offset, area_offset, len } => {
                let receive = receiver.find_receive(peer, receive_id)?;
                receiver.fetch_chunk(context, movers, receive, offset, area_offset, len);
            }
            Control::ChunkAck { send_id, area_offset } => {
                let send = sender.find_send(peer, send_id)?;
                sender.handle_chunk_ack(&mut movers.transfers, send, area_offset);
            }
            Control::Fin { send_id, status } => {
                let send = sender.find_send(peer, send_id)?;
                sender.handle_fin(context, &mut movers.transfers, send, FinStatus::decode(status));
            }
            Control::CopyRequest { send_id, receive_id, area_offset, len, counters } => {
                let send = sender.find_send(peer, send_id)?;
                let data = sender.get_data(send).get(0, len as usize)?;
                if counters == 0 {
                    let transfers = &mut movers.transfers;
                    sender.copy_to_receiver(
                        context,
                        transfers,
                        send,
                        receive_id,
                        area_offset,
                        data.len(),
                    );
                } else {
                    let role = CopyRole::Sender { send, receive_id, data };
                    movers.copies.join_copy(
                        &mut context.transport,
                        peer,
                        role,
                        counters,
                        area_offset,
                    );
                }
            }
            Control::CopyOffer { send_id, receive_id, area_offset, len, counters } => {
                let send = sender.find_send(peer, send_id)?;
                let len = sender.get_data(send).get(0, len as usize)?.len();
                if claim_copy(counters, |index| context.transport.map_copy_counters(peer, index)) {
                    let transfers = &mut movers.transfers;
                    sender.copy_to_receiver(context, transfers, send, receive_id, area_offset, len);
                }
            }
            Control::CopyDone { receive_id, status } => {
                let receive = receiver.find_receive(peer, receive_id)?;
                receiver.record_sender_progress(peer);
                receiver.handle_copy_done(
                    context,
                    &mut movers.copies,
                    receive,
                    wire::decode_status(status),
                );
            }
            Control::Cancel { send_id } => {
                let message = self.matcher.take_unclaimed_rts(peer, send_id)?;
                self.drop_message(message, FinStatus::Cancelled);
            }
            Control::Get { request_id, key, offset, len } => {
                let (mut path, windows) = self.split_send_path();
                rma::serve_get(&mut path, windows, peer, request_id, key, offset, len);
            }
            Control::VectoredCts { id, stream } => {
                self.vectored.handle_cts(context, peer, VectoredId::decode(id)?, StreamId(stream));
            }
            Control::SinkDone { id, is_success } | Control::SourceDone { id, is_success } => {
                let role = match control {
                    Control::SinkDone { .. } => VectoredRole::Source,
                    _ => VectoredRole::Sink,
                };
                let key = VectoredKey { peer, id: VectoredId::decode(id)?, role };
                let failed_list = self.vectored.handle_done(context, key, is_success != 0);
                self.repeat_ranges(failed_list);
            }
            Control::Atomic { kind, key, offset, operand, expected, request_id } => {
                let atomic_words = [kind, operand, expected];
                rma::serve_atomic(
                    context,
                    &self.windows,
                    peer,
                    request_id,
                    key,
                    offset,
                    atomic_words,
                );
            }
            Control::Reply { request_id, status, value } => {
                let request = context.requests.find_awaiting_reply(request_id, peer)?;
                let status = wire::decode_status(status);
                array_atomic::store_inline_result(context, request, status, value);
                rma::complete_with_value(context, request, peer, status, value);
            }
            Control::Evict {} => {
                if context.transport.release_fast_ring(peer) {
                    context.send_control(peer, Control::Nop {});
                }
            }
            Control::Nop {} => {}
            Control::Pause {} => context.transport.record_pause_message(peer, true),
            Control::Resume {} => {
                context.transport.record_pause_message(peer, false);
                sender.handle_resume(peer);
            }
            Control::Probe { token, hop_count } => {
                if self.detector.handle_probe(context, peer, token, hop_count) {
                    self.flow_control.break_deadlock(context, peer);
                }
            }
            Control::ProbeAck {} => self.detector.handle_probe_ack(peer),
            Control::Reconnect { node, job, number, attempt } => {
                let (node, job) = (NodeId(node), JobInstance(job));
                let initiator = EndpointId { node, job, number: EndpointNumber(number as u32) };
                let reply_to = context.transport.get_peer(peer);
                self.reconnect_requests.push(ReconnectRequest { initiator, attempt, reply_to });
            }
        }
        Some(())
    }

    #[inline(never)]
    fn store_unexpected_message(&mut self, peer: PeerIndex, header: &Header, payload: &[u8]) {
        let message = self.matcher.copy_message(peer, header, payload);
        self.flow_control.charge_sender(&mut self.context, peer, message.get_charged_bytes());
        if self.is_closing {
            return self.drop_message(message, FinStatus::Declined);
        }
        if header.kind == RTS && header.flags & DEFERRED != 0 {
            self.flow_control.handle_deferred_rts(&mut self.context, peer);
        }
        let envelope = wire::get_envelope(self.context.transport.get_peer(peer), header);
        self.matcher.push_message(envelope, message);
    }

    /// A fragment is dropped if its message has been refused, or its receive has ended.
    fn handle_fragment(&mut self, peer: PeerIndex, send_id: u64, fragment: &[u8]) {
        let Self { context, receiver, movers, .. } = self;
        match self.matcher.append_fragment(peer, send_id, fragment) {
            Some(added_bytes) => self.flow_control.charge_sender(context, peer, added_bytes),
            None => receiver.handle_fragment(context, &mut movers.copies, peer, send_id, fragment),
        }
    }

    /// A deferred message that has matched meanwhile gets its payload as a large one does.
    fn handle_deferred_payload(&mut self, peer: PeerIndex, send_id: u64, payload: &[u8]) {
        if let Some(added_bytes) = self.matcher.attach_payload(peer, send_id, payload) {
            self.flow_control.charge_sender(&mut self.context, peer, added_bytes);
            let fin = Control::fin(send_id, FinStatus::Received { is_staged: false });
            self.context.send_control(peer, fin);
        }
    }

    /// Finds the unexpected message that a receive with `pattern` would take.
    #[inline(always)]
    pub(crate) fn find_unexpected_message(&mut self, pattern: Pattern) -> Option<MatchPosition> {
        self.matcher.find_message(pattern)
    }

    #[inline]
    pub(crate) fn get_unexpected_status(&self, position: MatchPosition) -> Status {
        let UnexpectedMessage { peer, header, payload, .. } = self.matcher.get_message(position);
        wire::get_status(self.context.transport.get_peer(*peer), header, payload)
    }

    #[inline(never)]
    pub(crate) fn receive_unexpected_message(
        &mut self,
        position: MatchPosition,
        buffer: RecvBuffer,
    ) -> Result<Started> {
        let message = self.matcher.take_message(position);
        self.receive_message(message, buffer)
    }

    /// Like [`receive_unexpected_message`](Self::receive_unexpected_message), into a buffer that
    /// the returned request owns.
    pub(crate) fn receive_unexpected_unsized(&mut self, position: MatchPosition) -> OperationId {
        let (status, requests) = (self.get_unexpected_status(position), &mut self.context.requests);
        let request = requests.insert_in_progress(status);
        requests.mark_unsized(request);
        let buffer = requests.fit_buffer(request, status.len);
        let started = self.receive_unexpected_message(position, buffer);
        self.context.requests.link_part(request, started);
        request
    }

    pub(crate) fn claim_message(&mut self, pattern: Pattern) -> Option<ClaimId> {
        self.matcher.claim_message(pattern)
    }

    pub(crate) fn receive_claimed_message(
        &mut self,
        claim: ClaimId,
        buffer: RecvBuffer,
    ) -> Result<Started> {
        let message = self.matcher.take_claimed_message(claim);
        self.receive_message(message, buffer)
    }

    /// Drops a claimed message. Its send succeeds.
    pub(crate) fn discard_claimed_message(&mut self, claim: ClaimId) {
        let message = self.matcher.take_claimed_message(claim);
        self.drop_message(message, FinStatus::Received { is_staged: false });
    }

    #[inline]
    fn receive_message(
        &mut self,
        message: UnexpectedMessage,
        buffer: RecvBuffer,
    ) -> Result<Started> {
        self.credit_message(&message);
        let UnexpectedMessage { peer, header, payload, error, .. } = message;
        if let Some(error) = error {
            return Err(*error);
        }
        let status = wire::get_status(self.context.transport.get_peer(peer), &header, &payload);
        if header.kind == EAGER && header.flags & DEFERRED == 0 {
            return eager::copy_payload(buffer, status, &payload).map(|()| Started::Done(status));
        }
        let request = self.context.requests.insert(RequestState::InProgress, status, buffer);
        if header.kind == EAGER {
            // The FIN for its deferred payload may still be queued.
            let result = eager::copy_payload(buffer, status, &payload);
            self.context.complete_after_final_message(peer, request, result);
        } else {
            self.accept_rts(request, peer, &header, &payload);
        }
        self.context.requests.take_if_complete(request)
    }

    pub(super) fn drop_message(&mut self, message: UnexpectedMessage, status: FinStatus) {
        self.credit_message(&message);
        if let Some((peer, send_id)) = message.get_rts_key() {
            self.context.send_fin(peer, send_id, status);
        }
    }

    #[inline]
    fn credit_message(&mut self, message: &UnexpectedMessage) {
        let sender = message.error.is_none().then_some(message.peer);
        self.flow_control.credit_sender(&mut self.context, sender, message.get_charged_bytes());
    }

    #[inline]
    pub(crate) fn get_message_origin(&self, claim: ClaimId) -> MessageOrigin {
        let &UnexpectedMessage { order, peer, header, .. } =
            self.matcher.get_claimed_message(claim);
        // The sender of a claimed message may have been forgotten.
        let sender = self.context.transport.get_endpoint_id(peer);
        let source = sender.map_or_else(Peer::default, |_| self.context.transport.get_peer(peer));
        MessageOrigin { envelope: wire::get_envelope(source, &header), sender, order, peer, header }
    }

    /// Makes a received message unexpected again, before all that arrived after it.
    #[cold]
    pub(crate) fn restore_message(&mut self, origin: MessageOrigin, payload: Vec<u8>) {
        let MessageOrigin { sender, order, peer, header, .. } = origin;
        if sender.is_none() || sender != self.context.transport.get_endpoint_id(peer) {
            return;
        }
        let header = Header { kind: EAGER, ..header };
        let message =
            UnexpectedMessage { order, peer, header, payload: payload.into(), error: None };
        self.flow_control.charge_sender(&mut self.context, peer, message.get_charged_bytes());
        self.matcher.reinsert_message(message, |message| {
            wire::get_envelope(self.context.transport.get_peer(message.peer), &message.header)
        });
    }
}
