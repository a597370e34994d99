//! The receiver's side of the rendezvous protocol, from the match of an RTS to FIN.

use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;
use trunkline_proto::message::Header;
use trunkline_proto::shm::{OperationStatus, RemoteTarget};

use super::bulk::{BulkTransfers, LocalBuffer, TransferCompletion, TransferOwner};
use super::context::ProtocolContext;
use super::eager::{check_capacity, copy_payload};
use super::heap_reads::HeapReadScheduler;
use super::ids::{OperationId, ReceiveId};
use super::requests::RequestState;
use super::shared_copy::{SharedCopies, claim_copy};
use super::wire::{self, BY_REFERENCE, Control, FinStatus, HEAP_ADDRESS, Rts};
use crate::memory::RecvBuffer;
use crate::transport::{IncomingPayload, PayloadArrival, PayloadCompletion, PeerIndex, Transport};
use crate::{AccessError, Channel, Ending, Error, Result};

/// What one progress step reads of a stalled sender's heap.
const HEAP_READ_BYTES: usize = 1 << 20;

struct RendezvousReceive {
    request: OperationId,
    peer: PeerIndex,
    send_id: u64,
    /// The part of the request's buffer that is to be filled.
    buffer: RecvBuffer,
    missing_bytes: usize,
    /// The part of `buffer` that later fragments fill.
    fragment_range: Range<usize>,
    /// The first failure of any chunk.
    status: OperationStatus,
    is_staged: bool,
    uses_arena: bool,
    /// Whether the message is the reply to a get.
    is_get: bool,
    /// Whether a payload on a stream is valid only once the sender has confirmed it.
    needs_confirmation: bool,
    /// The counters of its shared copy, or of its `CopyOffer`.
    counters_id: Option<u64>,
    /// The id that the sender has. See `RendezvousReceiver::generation`.
    wire_id: u64,
    /// The payload's address in the sender's heap, while this side may read it. It reads from the
    /// end of `buffer`, which then shrinks, and the sender's chunks start at the beginning.
    heap_address: Option<u64>,
}

fn decode_receive_id(wire_id: u64) -> ReceiveId {
    ReceiveId(wire_id as u32 as usize)
}

/// The components that move a payload.
pub(super) struct PayloadMovers {
    pub(super) transfers: BulkTransfers,
    pub(super) copies: SharedCopies,
}

#[derive(Default)]
pub(super) struct RendezvousReceiver {
    receives: Slab<RendezvousReceive>,
    /// The receives that wait for fragments, by their sender and send id.
    awaiting_fragments: FxHashMap<(PeerIndex, u64), ReceiveId>,
    heap_reads: HeapReadScheduler,
    /// The high half of the id of a receive that may read the heap. Its sender may still send
    /// chunks when it is complete, which must not reach the next receive with its index.
    generation: u32,
}

/// Requests a payload of which the RTS has offered nothing, on a direct connection if there is one.
fn request_payload<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    send_id: u64,
    receive_id: u64,
    buffer: RecvBuffer,
) {
    let len = buffer.len() as u64;
    let incoming = IncomingPayload { receive_id: receive_id as u32, buffers: buffer.into() };
    let cts = match context.transport.expect_payload(peer, send_id as u32, incoming) {
        Some(PayloadArrival::Attached) => return,
        Some(PayloadArrival::OnRequest(stream)) => {
            Control::StreamCts { send_id, receive_id, len, stream: stream.0 }
        }
        None => Control::Cts { send_id, receive_id, len },
    };
    context.send_control(peer, cts);
}

impl RendezvousReceiver {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.heap_reads.is_idle()
    }

    /// Starts to receive the message whose RTS has matched `request`.
    pub(super) fn accept_rts<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        movers: &mut PayloadMovers,
        request: OperationId,
        peer: PeerIndex,
        header: &Header,
        payload: &[u8],
    ) {
        let status = wire::get_status(context.transport.get_peer(peer), header, payload);
        *context.requests.get_status_mut(request) = status;
        context.requests.set_state(request, RequestState::InProgress);
        let buffer = context.requests.fit_buffer(request, status.len);
        let (Rts { send_id, area_offset, pushed_len, chunk_len, .. }, inline_data) =
            Rts::parse(payload);
        if inline_data.len() >= buffer.len().min(status.len) {
            context.send_fin(peer, send_id, FinStatus::Received { is_staged: false });
            let result = copy_payload(buffer, status, inline_data);
            return context.complete_after_final_message(peer, request, result);
        }
        if let Err(error) = context.transport.check_peer(peer) {
            return context.requests.complete_part(request, Err(error.mark_message_lost()));
        }
        let buffer = buffer.slice(0, buffer.len().min(status.len));
        let (can_map, region_offset) =
            (context.transport.can_map(peer), context.regions.find_offset(buffer.into()));
        // A put cannot use the arena: the revocation of its window must be able to redirect it.
        let channel = wire::get_envelope(status.source, header).channel;
        let uses_arena = !can_map
            && channel != Channel::PUT
            && area_offset != 0
            && region_offset.is_none()
            && context
                .select_arena(buffer.len())
                .is_some_and(|arena| arena.share_destination(buffer));
        let id = ReceiveId(self.receives.vacant_key());
        let (mut receive_id, len) = (id.0 as u64, buffer.len() as u64);
        let (area_offset, heap_address) = match area_offset & HEAP_ADDRESS {
            0 => (area_offset, None),
            _ => (0, context.transport.can_read_heap(peer).then_some(area_offset ^ HEAP_ADDRESS)),
        };
        if heap_address.is_some() {
            self.generation = self.generation.checked_add(1).unwrap_or(1);
            receive_id |= u64::from(self.generation) << 32;
            self.heap_reads.add_receive(peer, receive_id);
        }
        // A sender that can map the buffer copies into it: alone from its heap, and together with
        // this side from a region.
        let copy_target = region_offset.filter(|_| can_map);
        let counters_id = copy_target.and_then(|_| match heap_address {
            Some(_) => movers.copies.allocate_counters(&context.transport),
            None if area_offset == 0 => None,
            None => movers.copies.start_copy(&context.transport, peer, id, buffer, area_offset),
        });
        buffer.bytes().write(0, inline_data);
        let fragment_range = inline_data.len()..buffer.len().min(pushed_len as usize);
        if !fragment_range.is_empty() {
            self.awaiting_fragments.insert((peer, send_id), id);
        }
        // The bytes that need no CTS.
        let offered_len = match (area_offset, chunk_len) {
            (0, _) => fragment_range.end as u64,
            (_, 0) => len,
            _ => len.min(chunk_len.into()),
        };
        self.receives.insert(RendezvousReceive {
            request,
            peer,
            send_id,
            buffer,
            missing_bytes: buffer.len() - inline_data.len(),
            fragment_range,
            status: OperationStatus::Success,
            is_staged: !can_map && region_offset.is_none() && !uses_arena,
            uses_arena,
            is_get: channel == Channel::GET_REPLY,
            needs_confirmation: header.flags & BY_REFERENCE != 0,
            counters_id,
            wire_id: receive_id,
            heap_address,
        });
        match copy_target {
            Some(area_offset) if heap_address.is_some() => {
                let control =
                    counters_id.map_or(Control::Cts { send_id, receive_id, len }, |counters| {
                        Control::CopyOffer { send_id, receive_id, area_offset, len, counters }
                    });
                context.send_control(peer, control);
            }
            Some(target_offset) if area_offset == 0 || counters_id.is_some() => {
                let (area_offset, counters) = (target_offset, counters_id.unwrap_or(0));
                let copy = Control::CopyRequest { send_id, receive_id, area_offset, len, counters };
                context.send_control(peer, copy);
            }
            _ if offered_len == 0 => request_payload(context, peer, send_id, receive_id, buffer),
            _ => {
                if offered_len < len {
                    context.send_control(peer, Control::Cts { send_id, receive_id, len });
                }
                if area_offset != 0 {
                    self.fetch_chunk(context, movers, id, 0, area_offset, offered_len);
                }
            }
        }
    }

    /// Copies the next pushed bytes of the peer's message with `send_id`, if a receive awaits them.
    pub(super) fn handle_fragment<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        peer: PeerIndex,
        send_id: u64,
        fragment: &[u8],
    ) {
        let Some(&id) = self.awaiting_fragments.get(&(peer, send_id)) else { return };
        let receive = &mut self.receives[id.0];
        let len = fragment.len().min(receive.fragment_range.len());
        receive.buffer.bytes().write(receive.fragment_range.start, &fragment[..len]);
        receive.fragment_range.start += len;
        receive.missing_bytes = receive.missing_bytes.saturating_sub(len);
        if receive.fragment_range.is_empty() {
            self.awaiting_fragments.remove(&(peer, send_id));
        }
        // After `PeerUnavailable`, `fail_peer` ends the receive.
        if receive.missing_bytes == 0 && receive.status != OperationStatus::PeerUnavailable {
            let status = receive.status;
            self.send_fin(context, copies, id, status);
        }
    }

    /// Ends a rendezvous whose payload has arrived on a stream, or else requests all of it again.
    pub(super) fn handle_payload_completion<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        completion: PayloadCompletion,
    ) {
        let PayloadCompletion { peer, has_arrived, .. } = completion;
        let receive_id = completion.receive_id.into();
        let Some(id) = self.find_receive(peer, receive_id) else { return };
        let RendezvousReceive { send_id, buffer, status, is_get, needs_confirmation, .. } =
            self.receives[id.0];
        let len = buffer.len() as u64;
        if has_arrived && needs_confirmation {
            return context.send_control(peer, Control::PayloadAck { send_id, receive_id, len });
        }
        if has_arrived {
            // No operation of a window's owner waits for the FIN of a get, except a revocation.
            context.transport.set_delay_allowed(peer, is_get);
            self.send_fin(context, copies, id, status);
            return context.transport.set_delay_allowed(peer, false);
        }
        context.send_control(peer, Control::Cts { send_id, receive_id, len });
    }

    /// The receive with the id that `peer` sent, if it is one from `peer`.
    pub(super) fn find_receive(&self, peer: PeerIndex, receive_id: u64) -> Option<ReceiveId> {
        let id = decode_receive_id(receive_id);
        let receive = self.receives.get(id.0)?;
        (receive.peer == peer && receive.wire_id == receive_id).then_some(id)
    }

    pub(super) fn record_sender_progress(&mut self, peer: PeerIndex) {
        self.heap_reads.record_progress(peer);
    }

    pub(super) fn expire_stall_timeouts(&mut self) {
        self.heap_reads.expire_timeouts();
    }

    /// Reads a part of one payload from the heap of a stalled sender. Returns whether it tried to.
    pub(super) fn read_stalled_payload<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
    ) -> bool {
        if self.is_idle() {
            return false;
        }
        let is_readable = |receive_id| {
            let receive = self.receives.get(decode_receive_id(receive_id).0);
            receive.is_some_and(|receive| {
                receive.wire_id == receive_id && receive.heap_address.is_some()
            })
        };
        let Some(receive_id) = self.heap_reads.select_receive(is_readable) else { return false };
        let id = decode_receive_id(receive_id);
        let receive = &mut self.receives[id.0];
        let RendezvousReceive { peer, send_id, buffer, .. } = *receive;
        let Some(address) = receive.heap_address.take() else { return false };
        if let Some(counters_id) = receive.counters_id {
            let get_counters = |index| Some(context.transport.get_own_copy_counters(index));
            if !claim_copy(counters_id, get_counters) {
                return true;
            }
            copies.free_counters(counters_id);
            receive.counters_id = None;
            context
                .send_control(peer, Control::Cts { send_id, receive_id, len: buffer.len() as u64 });
        }
        let len = receive.missing_bytes.min(HEAP_READ_BYTES);
        let offset = buffer.len() - len;
        // After a failure, the sender's chunks overwrite whatever was read.
        if context.transport.can_read_heap(peer)
            && context.transport.read_heap(peer, address + offset as u64, buffer.slice(offset, len))
        {
            (receive.buffer, receive.heap_address) = (buffer.slice(0, offset), Some(address));
            receive.missing_bytes -= len;
            if receive.missing_bytes == 0 {
                let status = receive.status;
                self.send_fin(context, copies, id, status);
            }
        }
        true
    }

    /// Reads `len` bytes at `area_offset` in the sender's area to `offset` in the buffer.
    pub(super) fn fetch_chunk<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        movers: &mut PayloadMovers,
        id: ReceiveId,
        offset: u64,
        area_offset: u64,
        len: u64,
    ) {
        let RendezvousReceive { request, peer, buffer, uses_arena, .. } = self.receives[id.0];
        // The bytes beyond `buffer` have been read from the heap.
        let len = buffer.len().saturating_sub(offset as usize).min(len as usize);
        let Some(chunk) = buffer.get(offset as usize, len) else { return };
        self.heap_reads.record_progress(peer);
        // The request stays incomplete while an engine may write its buffer, even if the peer fails.
        context.requests.add_part(request);
        let owner = TransferOwner::Receive { receive: id, request, uses_arena };
        let source = RemoteTarget { window: RemoteTarget::AREA, offset: area_offset };
        let chunk = LocalBuffer::Destination(chunk);
        if let Some(completion) =
            movers.transfers.start_transfer(context, peer, owner, chunk, source)
        {
            self.handle_chunk_fetched(context, &mut movers.copies, id, request, &completion);
        }
    }

    pub(super) fn handle_chunk_fetched<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        id: ReceiveId,
        request: OperationId,
        chunk: &TransferCompletion,
    ) {
        // `fail_peer` may have removed the receive, and another may have its id.
        if let Some(receive) =
            self.receives.get_mut(id.0).filter(|receive| receive.request == request)
        {
            receive.missing_bytes = receive.missing_bytes.saturating_sub(chunk.len);
            if receive.status == OperationStatus::Success {
                receive.status = chunk.status;
            }
            match (receive.status, receive.missing_bytes) {
                // `fail_peer` follows, and ends the receive.
                (OperationStatus::PeerUnavailable, _) => {}
                (status, 0) => self.send_fin(context, copies, id, status),
                _ => {
                    let (send_id, area_offset) = (receive.send_id, chunk.remote_offset);
                    context.send_control(chunk.peer, Control::ChunkAck { send_id, area_offset });
                }
            }
        }
        context.requests.complete_part(request, Ok(()));
    }

    /// Ends a rendezvous whose last chunk this side has moved.
    pub(super) fn send_fin<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        id: ReceiveId,
        status: OperationStatus,
    ) {
        let RendezvousReceive { peer, send_id, is_staged, .. } = self.receives[id.0];
        context.send_fin(peer, send_id, FinStatus::from_status(status, is_staged));
        self.handle_copy_done(context, copies, id, status);
    }

    /// Ends a rendezvous whose sender needs no FIN.
    pub(super) fn handle_copy_done<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        id: ReceiveId,
        status: OperationStatus,
    ) {
        let result = AccessError::check_status(status).map_err(Error::from);
        self.complete_receive(context, copies, id, result);
    }

    pub(super) fn fail_peer<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        peer: PeerIndex,
        error: &Error,
    ) {
        let receives = self.receives.iter().filter(|(_, receive)| receive.peer == peer);
        let may_be_alive = matches!(error, Error::Gone(gone) if gone.ending == Ending::Lost);
        for id in receives.map(|(index, _)| ReceiveId(index)).collect::<Vec<_>>() {
            // A disconnected sender may still count a chunk, so its counters are never reused.
            self.receives[id.0].counters_id.take_if(|_| may_be_alive);
            self.complete_receive(context, copies, id, Err(error.clone().mark_message_lost()));
        }
    }

    fn complete_receive<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        copies: &mut SharedCopies,
        id: ReceiveId,
        result: Result<()>,
    ) {
        let RendezvousReceive { request, peer, send_id, fragment_range, counters_id, .. } =
            self.receives.remove(id.0);
        if !fragment_range.is_empty() {
            self.awaiting_fragments.remove(&(peer, send_id));
        }
        context.transport.cancel_incoming(peer, id.0 as u32);
        if let Some(counters_id) = counters_id {
            copies.free_counters(counters_id);
        }
        let capacity = context.requests.get_buffer(request).len();
        let status = *context.requests.get_status_mut(request);
        let result = result.and_then(|()| check_capacity(status, capacity));
        context.complete_after_final_message(peer, request, result);
    }

    /// Continues each receive into the buffer that `get_scratch` returns for its request, if any.
    /// Such a receive fails, as a put to a revoked window.
    pub(super) fn replace_buffers(
        &mut self,
        transport: &mut impl Transport,
        get_scratch: impl Fn(OperationId) -> Option<RecvBuffer>,
    ) {
        for (index, receive) in &mut self.receives {
            if let Some(scratch) = get_scratch(receive.request) {
                receive.buffer = scratch.slice(0, receive.buffer.len());
                transport.replace_incoming(receive.peer, index as u32, receive.buffer);
                if receive.status == OperationStatus::Success {
                    receive.status = OperationStatus::NoWindow;
                }
            }
        }
    }
}
