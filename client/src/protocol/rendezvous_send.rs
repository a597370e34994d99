//! The sender's side of the rendezvous protocol, from RTS to FIN.

use std::sync::Arc;

use slab::Slab;
use trunkline_proto::message::Header;
use trunkline_proto::shm::{Ending, OperationStatus, Protocol, RemoteTarget};
use zerocopy::IntoBytes;

use super::bulk::{BulkTransfers, TransferId};
use super::context::ProtocolContext;
use super::deferred::{DeferredKey, DeferredSends};
use super::ids::{OperationId, QueuePosition, SendId};
use super::push::{MAX_FRAGMENTS, can_push, push_payload};
use super::requests::{RequestState, RequestTable};
use super::send_queue::{OutgoingMessage, SendQueues};
use super::wire::{
    self, BY_REFERENCE, COMPLETED_SEND_ID, Control, ControlWords, DEFERRED, DEFERRED_PAYLOAD,
    FinStatus, HEAP_ADDRESS, INLINE, RTS, Rts,
};
use crate::memory::{ArenaLease, ArenaRegion, SendBuffer};
use crate::transport::{OutgoingPayload, Payload, PeerIndex, StreamId, Transport};
use crate::{AccessError, Channel, Error, Result, SendTag, Status};

/// With this many sends in flight their round trips overlap, so offering data with the RTS gains
/// nothing.
const OVERLAPPING_SEND_COUNT: usize = 8;
/// The shortest payload that is written by reference at a stream scale of 1. For a shorter one the
/// confirmation can cost more than the copy.
const MIN_REFERENCE_BYTES: usize = 2 << 20;
/// The deferred payloads that one progress step sends to a peer.
const DEFERRED_BATCH_SIZE: usize = 64;

/// How the payload is moved, as far as this side knows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PayloadPath {
    Inline,
    ZeroCopy,
    Staged,
    /// On a direct connection.
    Streamed,
}

struct RendezvousSend {
    request: OperationId,
    peer: PeerIndex,
    data: SendBuffer,
    path: PayloadPath,
    transfer: Option<TransferId>,
    has_cts: bool,
    is_in_region: bool,
    /// Whether a stream may refer to the pages of `data`. It is cleared when `data` is replaced.
    is_by_reference: bool,
    /// Whether the RTS has an offset in the arena that shares its pages with `data`.
    is_in_arena: bool,
    /// Keeps the payload at that offset once `data` is detached from it.
    arena_lease: Option<ArenaLease>,
    /// Its RTS or its deferred payload, which may still be in the send queue.
    queue_position: Option<QueuePosition>,
    /// Set while it is deferred, and its payload has been neither requested nor sent.
    deferred_key: Option<DeferredKey>,
}

impl RendezvousSend {
    fn new(request: OperationId, peer: PeerIndex, data: SendBuffer, path: PayloadPath) -> Self {
        let (transfer, has_cts, is_in_region, queue_position, deferred_key) = Default::default();
        Self {
            request,
            peer,
            data,
            path,
            transfer,
            has_cts,
            is_in_region,
            is_by_reference: false,
            is_in_arena: false,
            arena_lease: None,
            queue_position,
            deferred_key,
        }
    }

    /// Makes what the receiver reads from the arena independent of `data`.
    fn detach_from_arena(&mut self, arena: Option<&ArenaRegion>) {
        if std::mem::take(&mut self.is_in_arena) {
            self.arena_lease = arena.and_then(|arena| arena.detach_buffer(self.data));
        }
    }
}

/// An RTS that offers none of `data` before the CTS.
fn describe_send(id: SendId, data: SendBuffer) -> Rts {
    Rts { send_id: id.0 as u64, len: data.len() as u64, ..Rts::default() }
}

fn build_rts(header: Header, rts: Rts) -> OutgoingMessage {
    let words: ControlWords = zerocopy::transmute!(rts);
    let message = OutgoingMessage::new(Header { kind: RTS, ..header }, SendBuffer::EMPTY);
    OutgoingMessage { words, word_count: words.len(), ..message }
}

fn build_outgoing(id: SendId, data: SendBuffer, is_by_reference: bool) -> OutgoingPayload {
    OutgoingPayload { send_id: id.0 as u32, data: data.into(), is_by_reference }
}

/// Sends `rts` with its payload right behind it, which saves the CTS if a receive is waiting.
fn try_send_attached<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    rts: &OutgoingMessage,
    attached: OutgoingPayload,
    channel: Channel,
) -> bool {
    let is_expected = matches!(channel, Channel::PUT | Channel::GET_REPLY);
    let payload = Payload { prefix: rts.words[..rts.word_count].as_bytes(), data: rts.data };
    !context.queues.has_messages(peer)
        && (is_expected || !context.transport.is_paused_by(peer))
        && context.transport.try_send_attached(peer, (rts.header, payload), attached, is_expected)
}

/// Returns the offset of `data` in the area, if the arena has it. A stream needs no region.
fn export_to_arena<T: Transport>(
    context: &ProtocolContext<T>,
    peer: PeerIndex,
    tag: SendTag,
    data: SendBuffer,
) -> Option<u64> {
    let arena = context.select_arena(data.len()).filter(|_| !context.transport.has_stream(peer))?;
    if tag.channel != Channel::GET_REPLY {
        arena.share_source(data);
    }
    arena.export_buffer(data)
}

#[derive(Default)]
pub(super) struct RendezvousSender {
    sends: Slab<RendezvousSend>,
    deferred: DeferredSends,
}

impl RendezvousSender {
    pub(super) fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.deferred.is_idle()
    }

    /// Sends the RTS. A send that is pushed is complete on return, unless it is synchronous.
    #[inline(never)]
    pub(super) fn start_send<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        peer: PeerIndex,
        tag: SendTag,
        data: SendBuffer,
        status: Status,
    ) -> Result<OperationId> {
        let settings = context.settings;
        let is_large = data.len() > settings.eager_bytes;
        let region_offset = is_large.then(|| context.regions.find_offset(data)).flatten();
        let is_in_region = region_offset.is_some();
        let region_offset = region_offset.or_else(|| export_to_arena(context, peer, tag, data));
        let is_local = context.transport.can_map(peer);
        // A little above the eager limit, a second trip costs more than the copies, unless the
        // receiver can read the payload in place.
        let is_inline =
            !is_large || is_local && region_offset.is_none() && data.len() <= settings.inline_bytes;
        let fragment_count = if region_offset.is_some() { 1 } else { MAX_FRAGMENTS };
        let has_stream = !is_inline && context.transport.has_stream(peer);
        // Beside a stream, pushing is worth its copies only if a caller waits for it to complete.
        let prefers_stream = has_stream
            && region_offset.is_none()
            && (tag.synchronous || tag.channel == Channel::GET_REPLY);
        let is_pushed = !is_inline
            && !is_local
            && !prefers_stream
            && data.len() <= fragment_count * settings.inline_bytes
            && self.sends.len() < OVERLAPPING_SEND_COUNT
            && can_push(context, peer, data.len());
        let (id, header) = (SendId(self.sends.vacant_key()), wire::build_header(RTS, tag));
        let mut rts = describe_send(id, data);
        let (path, transfer) = if is_inline {
            (PayloadPath::Inline, None)
        } else if is_pushed {
            rts.pushed_len = data.len() as u32;
            let protocol = if has_stream { Protocol::Direct } else { Protocol::Trunk };
            context.transport.record_sent_message(protocol, data.len());
            (PayloadPath::Inline, None)
        } else if let Some(offset) = region_offset {
            rts.area_offset = offset;
            (PayloadPath::ZeroCopy, None)
        } else if has_stream {
            (PayloadPath::Streamed, None)
        } else {
            let allows_partial = self.sends.len() < OVERLAPPING_SEND_COUNT;
            let staged = transfers
                .stage_unmatched_send(context, peer, data, allows_partial)
                .map_err(Error::system("map staging"))?;
            if is_local {
                rts.area_offset = data.address() as u64 | HEAP_ADDRESS;
            }
            staged.map_or((PayloadPath::ZeroCopy, None), |(transfer, chunk)| {
                (rts.area_offset, rts.chunk_len) = (chunk.area_offset, chunk.len as u32);
                (PayloadPath::Staged, Some(transfer))
            })
        };
        let is_by_reference = path == PayloadPath::Streamed
            && tag.is_polled
            && data.len() >= MIN_REFERENCE_BYTES * context.transport.get_stream_scale(peer);
        let request = context.requests.insert_in_progress(status);
        if is_pushed && !tag.synchronous {
            push_payload(context, peer, header, Rts { send_id: COMPLETED_SEND_ID, ..rts }, data);
            context.requests.complete_part(request, Ok(()));
            return Ok(request);
        }
        context.requests.set_state(request, RequestState::Rendezvous(peer, id));
        let queue_position = if is_pushed {
            push_payload(context, peer, header, rts, data);
            None
        } else {
            let mut message = build_rts(header, rts);
            if is_inline {
                (message.header.flags, message.data) = (header.flags | INLINE, data);
            }
            if is_by_reference {
                message.header.flags |= BY_REFERENCE;
            }
            let is_sent = path == PayloadPath::Streamed
                && try_send_attached(
                    context,
                    peer,
                    &message,
                    build_outgoing(id, data, is_by_reference),
                    tag.channel,
                );
            if is_sent { None } else { context.send_message(peer, message) }
        };
        let send = RendezvousSend::new(request, peer, data, path);
        let is_in_arena = !is_in_region && region_offset.is_some() && !is_pushed;
        self.sends.insert(RendezvousSend {
            transfer,
            is_in_region,
            is_by_reference,
            is_in_arena,
            queue_position,
            ..send
        });
        Ok(request)
    }

    /// The send with the id that `peer` sent, if it is one to `peer`.
    pub(super) fn find_send(&self, peer: PeerIndex, send_id: u64) -> Option<SendId> {
        let send = self.sends.get(send_id as usize)?;
        (send.peer == peer).then_some(SendId(send_id as usize))
    }

    pub(super) fn is_in_region(&self, id: SendId) -> bool {
        self.sends[id.0].is_in_region
    }

    pub(super) fn get_data(&self, id: SendId) -> SendBuffer {
        self.sends[id.0].data
    }

    /// Starts to stage those of the first `len` bytes that the RTS has not offered.
    pub(super) fn handle_cts<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
        receive_id: u64,
        len: u64,
    ) {
        self.retract_queued_message(&mut context.queues, id);
        let send = &mut self.sends[id.0];
        context.transport.cancel_outgoing(send.peer, id.0 as u32);
        (send.path, send.has_cts) = (PayloadPath::Staged, true);
        let data = send.data.slice(0, send.data.len().min(len as usize));
        if let Some(transfer) = send.transfer {
            return transfers.resume_send(transfer, receive_id, data);
        }
        match transfers.start_send(&context.transport, send.peer, receive_id, data) {
            Ok(transfer) => send.transfer = Some(transfer),
            Err(_) => {
                // The buffer is returned without a FIN.
                context.transport.withdraw_heap();
                self.finish_copy(context, transfers, id, receive_id, OperationStatus::NoMemory)
            }
        }
    }

    /// Starts to write the first `len` bytes to `stream`.
    pub(super) fn handle_stream_cts<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        id: SendId,
        (stream, receive_id): (StreamId, u64),
        len: u64,
    ) {
        self.retract_queued_message(&mut context.queues, id);
        let send = &mut self.sends[id.0];
        (send.path, send.has_cts) = (PayloadPath::Streamed, true);
        let data = send.data.slice(0, send.data.len().min(len as usize));
        let outgoing = build_outgoing(id, data, send.is_by_reference);
        context.transport.send_payload(send.peer, stream, receive_id as u32, outgoing);
    }

    /// Confirms a payload that was written by reference, or else sends its first `len` bytes again.
    pub(super) fn handle_payload_ack<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
        receive_id: u64,
        len: u64,
    ) {
        if self.sends[id.0].is_by_reference {
            self.finish_copy(context, transfers, id, receive_id, OperationStatus::Success);
        } else {
            self.handle_cts(context, transfers, id, receive_id, len);
        }
    }

    pub(super) fn handle_chunk_ack(
        &self,
        transfers: &mut BulkTransfers,
        id: SendId,
        area_offset: u64,
    ) {
        if let Some(transfer) = self.sends[id.0].transfer {
            transfers.complete_fragment(transfer, area_offset, OperationStatus::Success);
        }
    }

    /// Copies the first `len` bytes to `area_offset` in the receiver's area, and ends the send.
    pub(super) fn copy_to_receiver<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
        receive_id: u64,
        area_offset: u64,
        len: usize,
    ) {
        let RendezvousSend { peer, data, .. } = self.sends[id.0];
        let target = RemoteTarget { window: RemoteTarget::AREA, offset: area_offset };
        let status = context.transport.write_mapped_memory(peer, target, data.slice(0, len));
        self.finish_copy(context, transfers, id, receive_id, status);
    }

    /// Ends a rendezvous whose last step was this side's.
    pub(super) fn finish_copy<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
        receive_id: u64,
        status: OperationStatus,
    ) {
        // Otherwise `fail_peer` follows, and ends the send.
        if status != OperationStatus::PeerUnavailable {
            let done = Control::CopyDone { receive_id, status: status as u64 };
            context.send_control(self.sends[id.0].peer, done);
            self.handle_fin(context, transfers, id, FinStatus::from_status(status, false));
        }
    }

    pub(super) fn handle_fin<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
        status: FinStatus,
    ) {
        let RendezvousSend { peer, path, data, .. } = self.sends[id.0];
        let result = match status {
            // An inline or pushed payload was counted when it was written.
            FinStatus::Received { .. } if path == PayloadPath::Inline => Ok(()),
            FinStatus::Received { is_staged } => {
                let is_staged = is_staged || path == PayloadPath::Staged;
                let protocol = match (context.transport.can_map(peer), is_staged) {
                    _ if path == PayloadPath::Streamed => Protocol::Direct,
                    (true, false) => Protocol::LocalZeroCopy,
                    (true, true) => Protocol::LocalStaged,
                    (false, false) => Protocol::RemoteZeroCopy,
                    (false, true) => Protocol::RemoteStaged,
                };
                context.transport.record_sent_message(protocol, data.len());
                Ok(())
            }
            FinStatus::Cancelled => Err(Error::Cancelled),
            FinStatus::Declined => {
                let reason = "it closed without receiving the message".into();
                Err(Error::Gone(Arc::new(context.transport.build_departure(
                    peer,
                    Ending::Left,
                    reason,
                ))))
            }
            FinStatus::Failed(status) => AccessError::check_status(status).map_err(Error::from),
        };
        self.complete_send(context, transfers, id, result);
    }

    /// Cancels at once if the RTS is still queued. Otherwise the receiver's FIN decides.
    pub(super) fn cancel_send<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
    ) {
        match self.retract_queued_message(&mut context.queues, id) {
            Some(unsent) if unsent.header.kind == RTS => {
                self.complete_send(context, transfers, id, Err(Error::Cancelled));
            }
            _ => context
                .send_control(self.sends[id.0].peer, Control::Cancel { send_id: id.0 as u64 }),
        }
    }

    pub(super) fn fail_peer<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        peer: PeerIndex,
        error: &Error,
    ) {
        self.deferred.remove_resumed_peer(peer);
        let sends = self.sends.iter().filter(|(_, send)| send.peer == peer);
        for id in sends.map(|(index, _)| SendId(index)).collect::<Vec<_>>() {
            self.complete_send(context, transfers, id, Err(error.clone()));
        }
    }

    fn complete_send<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        transfers: &mut BulkTransfers,
        id: SendId,
        result: Result<()>,
    ) {
        self.retract_queued_message(&mut context.queues, id);
        let send = self.sends.remove(id.0);
        if send.path == PayloadPath::Streamed {
            context.transport.cancel_outgoing(send.peer, id.0 as u32);
        }
        if let Some(transfer) = send.transfer {
            transfers.remove_send(transfer);
        }
        context.complete_after_final_message(send.peer, send.request, result);
    }

    /// Prevents the RTS or deferred payload from being written. Returns it if it was queued.
    fn retract_queued_message(
        &mut self,
        queues: &mut SendQueues,
        id: SendId,
    ) -> Option<OutgoingMessage> {
        let send = &mut self.sends[id.0];
        if let Some(key) = send.deferred_key.take() {
            self.deferred.remove(key);
        }
        queues.remove(send.peer, send.queue_position.take()?)
    }

    /// Converts `message`, which is queued at `position`, into an RTS without a payload.
    #[cold]
    pub(super) fn defer_payload(
        &mut self,
        requests: &mut RequestTable,
        peer: PeerIndex,
        position: QueuePosition,
        message: &mut OutgoingMessage,
    ) {
        let Some(request) = message.request else {
            // It is an RTS already, so it waits for its receive in any case.
            self.sends[message.words[0] as usize].path = PayloadPath::ZeroCopy;
            (message.header.flags, message.data) =
                (message.header.flags & !INLINE, SendBuffer::EMPTY);
            return;
        };
        let id = SendId(self.sends.vacant_key());
        self.sends.insert(RendezvousSend {
            queue_position: Some(position),
            deferred_key: Some(self.deferred.insert(peer, id)),
            ..RendezvousSend::new(request, peer, message.data, PayloadPath::ZeroCopy)
        });
        requests.set_state(request, RequestState::Rendezvous(peer, id));
        let header = Header { flags: message.header.flags | DEFERRED, ..message.header };
        *message = build_rts(header, describe_send(id, message.data));
    }

    pub(super) fn handle_resume(&mut self, peer: PeerIndex) {
        self.deferred.add_resumed_peer(peer);
    }

    /// Sends the oldest deferred payloads to the peers that have resumed. Returns whether it did.
    pub(super) fn send_deferred_payloads<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
    ) -> bool {
        let (mut index, mut has_sent) = (0, false);
        while let Some(peer) = self.deferred.get_resumed_peer(index) {
            for _ in 0..DEFERRED_BATCH_SIZE {
                let Some(id) = self.deferred.get_oldest_send(peer) else { break };
                if context.queues.has_messages(peer) || context.transport.is_paused_by(peer) {
                    break;
                }
                self.retract_queued_message(&mut context.queues, id);
                let send = &mut self.sends[id.0];
                let header =
                    Header { kind: DEFERRED_PAYLOAD, tag: id.0 as u64, ..Header::default() };
                send.path = PayloadPath::Inline;
                send.queue_position =
                    context.send_message(peer, OutgoingMessage::new(header, send.data));
                has_sent = true;
            }
            if self.deferred.get_oldest_send(peer).is_some()
                && !context.transport.is_paused_by(peer)
            {
                index += 1;
            } else {
                self.deferred.remove_resumed_peer(peer);
            }
        }
        has_sent
    }

    pub(super) fn has_cts(&self, id: SendId) -> bool {
        self.sends[id.0].has_cts
    }

    /// Drops all sends. No FIN will tell when a receiver has stopped reading the arena, so their
    /// payloads stay there until the process ends.
    pub(super) fn discard_sends(&mut self, arena: Option<&ArenaRegion>) {
        for (_, mut send) in std::mem::take(self).sends {
            send.detach_from_arena(arena);
            std::mem::forget(send.arena_lease);
        }
    }

    /// Continues a send from `copy`, so that its buffer is not accessed again.
    pub(super) fn replace_data(
        &mut self,
        transport: &mut impl Transport,
        queues: &mut SendQueues,
        arena: Option<&ArenaRegion>,
        transfers: &mut BulkTransfers,
        id: SendId,
        copy: SendBuffer,
    ) {
        let send = &mut self.sends[id.0];
        send.detach_from_arena(arena);
        (send.data, send.is_by_reference) = (copy, false);
        transport.replace_outgoing(send.peer, id.0 as u32, copy);
        if let Some(message) =
            send.queue_position.and_then(|position| queues.get_mut(send.peer, position))
        {
            message.data = copy.slice(0, message.data.len());
        }
        if let Some(transfer) = send.transfer {
            transfers.replace_source(transfer, copy);
        }
    }
}
