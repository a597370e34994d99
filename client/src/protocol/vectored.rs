//! Moves many ranges of a window on the heap as one payload on a stream, which the kernel gathers
//! and scatters. A message for each range would cost a packet and several system calls.
//!
//! ```text
//! get   VECTORED (ranges) ->   <- payload                      SinkDone ->   (<- SourceDone)
//! put   VECTORED (ranges) ->   <- VectoredCts   payload ->     <- SinkDone
//! ```
//!
//! The *source* is the end that has the data, and the *sink* is the other. The source confirms a
//! get that it has written by reference. A put is always copied, as the window could otherwise
//! receive what its buffer holds after a cancellation.
//!
//! Either end can abort at once, and then sends its `Done` with a failure. The initiator repeats
//! such an access range by range, which also finds any error. Ids are not reused, so late messages
//! and payloads are dropped.

use rustc_hash::FxHashMap;
use trunkline_proto::message::Header;
use trunkline_proto::shm::{OperationStatus, PackedRange, Protocol};
use zerocopy::{FromBytes, IntoBytes};

use super::bulk::LocalBuffer;
use super::context::ProtocolContext;
use super::ids::OperationId;
use super::packed::RangeList;
use super::requests::{AccessKind, RequestState, Started};
use super::send_queue::OutgoingMessage;
use super::windows::WindowTable;
use super::wire::{BY_REFERENCE, Control, VECTORED};
use crate::memory::{BufferList, RecvBuffer, SendBuffer};
use crate::transport::{
    IncomingPayload, OutgoingPayload, PayloadCompletion, PeerIndex, StreamId, Transport,
};
use crate::{Error, Status};

/// A batch with fewer ranges and fewer bytes is faster as messages, which share packets with those
/// of other batches, and take one round trip for a put.
const MIN_RANGES: usize = 16;
const MIN_BYTES: usize = 128 << 10;
/// The ranges of one access. A system call takes at most 1,024 buffers.
const MAX_RANGES: usize = 512;
/// The shortest payload that is written by reference at a stream scale of 1,
const MIN_REFERENCE_BYTES: usize = 256 << 10;
/// and the shortest mean length of its ranges.
const MIN_REFERENCE_RANGE_BYTES: usize = 4 << 10;

/// The id of an access, which its initiator chooses. It is also the payload's send and receive id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct VectoredId(u32);

impl VectoredId {
    /// Tells it from the id of a rendezvous.
    const MARKER_BIT: u32 = 1 << 31;
    /// Tells the ids of the two ends' accesses apart, as their payloads in one direction are those
    /// of one end's puts and of the other's gets.
    const PUT_BIT: u32 = 1 << 30;

    pub(super) fn decode(wire_id: u64) -> Option<Self> {
        u32::try_from(wire_id).ok().filter(|id| id & Self::MARKER_BIT != 0).map(Self)
    }

    fn is_put(self) -> bool {
        self.0 & Self::PUT_BIT != 0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum VectoredRole {
    Source,
    Sink,
}

/// This endpoint's end of an access.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct VectoredKey {
    pub(super) peer: PeerIndex,
    pub(super) id: VectoredId,
    pub(super) role: VectoredRole,
}

impl VectoredKey {
    fn build_done(self, is_success: bool) -> Control {
        let (id, is_success) = (self.id.0.into(), is_success.into());
        match self.role {
            VectoredRole::Source => Control::SourceDone { id, is_success },
            VectoredRole::Sink => Control::SinkDone { id, is_success },
        }
    }
}

struct VectoredAccess {
    request: OperationId,
    len: usize,
    is_by_reference: bool,
    /// Present at the initiator.
    list: Option<RangeList>,
}

#[derive(Default)]
pub(super) struct VectoredAccesses {
    accesses: FxHashMap<VectoredKey, VectoredAccess>,
    /// Wraps.
    started_count: u32,
}

/// The ranges that one access to `peer` can have, or `None` if a batch of `range_count` ranges and
/// `len` bytes should not be vectored.
pub(super) fn get_max_range_count<T: Transport>(
    context: &ProtocolContext<T>,
    peer: PeerIndex,
    (range_count, len): (usize, usize),
) -> Option<usize> {
    let is_large = range_count >= MIN_RANGES || range_count > 1 && len >= MIN_BYTES;
    let max_count = MAX_RANGES.min(context.settings.inline_bytes / size_of::<PackedRange>());
    (is_large && max_count > 1 && context.transport.has_stream(peer)).then_some(max_count)
}

impl VectoredAccesses {
    /// Starts to move `list`, as the part of its request that the caller has added. Returns `list` if
    /// its peer's stream has failed.
    pub(super) fn start_access<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        list: RangeList,
    ) -> Option<RangeList> {
        let RangeList { peer, window, request: parent, ref ranges } = list;
        if !context.transport.has_stream(peer) {
            return Some(list);
        }
        let is_put = matches!(ranges[0].1, LocalBuffer::Source(_));
        self.started_count = (self.started_count + 1) % VectoredId::PUT_BIT;
        let put_bit = if is_put { VectoredId::PUT_BIT } else { 0 };
        let id = VectoredId(VectoredId::MARKER_BIT | put_bit | self.started_count);
        let len: usize = ranges.iter().map(|(_, buffer)| buffer.len()).sum();
        let is_by_reference = !is_put
            && len / ranges.len() >= MIN_REFERENCE_RANGE_BYTES
            && len >= MIN_REFERENCE_BYTES * context.transport.get_stream_scale(peer);
        let mut header = Header { kind: VECTORED, tag: window.0, ..Header::default() };
        if is_by_reference {
            header.flags = BY_REFERENCE;
        }
        if !is_put {
            let buffers = ranges.iter().filter_map(|(_, buffer)| buffer.as_writable()).collect();
            header.immediate = expect_payload(context, peer, id, buffers).map_or(0, |id| id.0);
        }
        let describe_range = |&(offset, buffer): &(u64, LocalBuffer)| PackedRange {
            offset,
            len: buffer.len() as u64,
        };
        let table: Vec<_> = ranges.iter().map(describe_range).collect();
        let mut message = OutgoingMessage::new(header, SendBuffer::EMPTY);
        (message.words[0], message.word_count) = (id.0.into(), 1);
        context.send_owned_data(peer, message, table.as_bytes().to_vec());

        let role = if is_put { VectoredRole::Source } else { VectoredRole::Sink };
        let key = VectoredKey { peer, id, role };
        let request = insert_request(context, key);
        context.requests.link_part(parent, Ok(Started::Pending(request)));
        let list = Some(RangeList { request, ..list });
        self.accesses.insert(key, VectoredAccess { request, len, is_by_reference, list });
        None
    }

    /// Starts to serve a peer's `VECTORED` message, or refuses it. Returns `None` if it is malformed.
    pub(super) fn serve_access<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        windows: &mut WindowTable,
        peer: PeerIndex,
        header: &Header,
        payload: &[u8],
    ) -> Option<()> {
        let (wire_id, table) = u64::read_from_prefix(payload).ok()?;
        let id = VectoredId::decode(wire_id)?;
        let (role, kind) = match id.is_put() {
            true => (VectoredRole::Sink, AccessKind::PUT),
            false => (VectoredRole::Source, AccessKind::GET),
        };
        let key = VectoredKey { peer, id, role };
        let entries = table.chunks_exact(size_of::<PackedRange>());
        if entries.len() > MAX_RANGES || self.accesses.contains_key(&key) {
            return None;
        }
        let locate_range = |entry| {
            let PackedRange { offset, len } =
                PackedRange::read_from_bytes(entry).expect("an entry");
            windows.locate_buffer(header.tag, offset, len, id.is_put())
        };
        let ranges: Result<Vec<_>, OperationStatus> = entries.map(locate_range).collect();
        let ranges = ranges.unwrap_or_default();
        // A key that is only a hint may select several windows.
        let window = ranges.first().map(|&(window, _)| window).filter(|&window| {
            context.transport.has_stream(peer) && ranges.iter().all(|range| range.0 == window)
        });
        let Some(window) = window else {
            context.send_control(peer, key.build_done(false));
            return Some(());
        };
        let buffers = ranges.iter().map(|(_, buffer)| buffer);
        let len = buffers.clone().map(|buffer| buffer.as_readable().len()).sum();
        let is_by_reference = !id.is_put() && header.flags & BY_REFERENCE != 0;
        if id.is_put() {
            let buffers = buffers.filter_map(|buffer| buffer.as_writable()).collect();
            let stream = expect_payload(context, peer, id, buffers).map_or(0, |stream| stream.0);
            context.send_control(peer, Control::VectoredCts { id: wire_id, stream });
        } else {
            let data = buffers.map(|buffer| buffer.as_readable()).collect();
            let outgoing = OutgoingPayload { send_id: id.0, data, is_by_reference };
            context.transport.send_payload(peer, StreamId(header.immediate), id.0, outgoing);
        }
        let request = insert_request(context, key);
        windows.add_reference(&mut context.requests, window, request, kind);
        self.accesses.insert(key, VectoredAccess { request, len, is_by_reference, list: None });
        Some(())
    }

    /// Writes the payload of a put.
    pub(super) fn handle_cts<T: Transport>(
        &self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
        id: VectoredId,
        stream: StreamId,
    ) {
        let access = self.accesses.get(&VectoredKey { peer, id, role: VectoredRole::Source });
        if let Some(VectoredAccess { list: Some(list), .. }) = access {
            let data = list.ranges.iter().map(|(_, buffer)| buffer.as_readable()).collect();
            let outgoing = OutgoingPayload { send_id: id.0, data, is_by_reference: false };
            context.transport.send_payload(peer, stream, id.0, outgoing);
        }
    }

    /// Handles the end of a payload at its sink. Returns the ranges that must be repeated.
    pub(super) fn handle_payload_completion<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        id: VectoredId,
        PayloadCompletion { peer, has_arrived, .. }: PayloadCompletion,
    ) -> Option<RangeList> {
        let key = VectoredKey { peer, id, role: VectoredRole::Sink };
        let needs_confirmation = has_arrived && self.accesses.get(&key)?.is_by_reference;
        let access = if needs_confirmation { None } else { Some(self.accesses.remove(&key)?) };
        // No operation of a window's owner waits for the end of a get, except a revocation.
        context.transport.set_delay_allowed(peer, !id.is_put() && !needs_confirmation);
        context.send_control(peer, key.build_done(has_arrived));
        context.transport.set_delay_allowed(peer, false);
        finish_access(context, peer, access?, has_arrived)
    }

    /// Handles the other end's `Done`. Returns the ranges that must be repeated.
    pub(super) fn handle_done<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        key: VectoredKey,
        is_success: bool,
    ) -> Option<RangeList> {
        let access = self.remove_access(context, key)?;
        if key.role == VectoredRole::Source && is_success {
            context.transport.record_sent_message(Protocol::Direct, access.len);
            if access.is_by_reference {
                context.send_control(key.peer, key.build_done(true));
            }
        }
        finish_access(context, key.peer, access, is_success)
    }

    /// Ends an access with `error`, with no help from the peer. Its buffers are not accessed again.
    pub(super) fn abort_access<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        key: VectoredKey,
        error: Error,
    ) {
        if let Some(access) = self.remove_access(context, key) {
            context.send_control(key.peer, key.build_done(false));
            context.requests.complete_part(access.request, Err(error));
        }
    }

    pub(super) fn fail_peer<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
        error: &Error,
    ) {
        for (_, access) in self.accesses.extract_if(|key, _| key.peer == peer) {
            context.requests.complete_part(access.request, Err(error.clone()));
        }
    }

    fn remove_access<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        key: VectoredKey,
    ) -> Option<VectoredAccess> {
        let access = self.accesses.remove(&key)?;
        match key.role {
            VectoredRole::Source => context.transport.cancel_outgoing(key.peer, key.id.0),
            VectoredRole::Sink => context.transport.discard_incoming(key.peer, key.id.0),
        }
        Some(access)
    }
}

fn insert_request<T>(context: &mut ProtocolContext<T>, key: VectoredKey) -> OperationId {
    context.requests.insert(RequestState::Vectored(key), Status::default(), RecvBuffer::EMPTY)
}

fn expect_payload<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    id: VectoredId,
    buffers: BufferList<RecvBuffer>,
) -> Option<StreamId> {
    let incoming = IncomingPayload { receive_id: id.0, buffers };
    context.transport.expect_payload(peer, id.0, incoming)?.get_stream()
}

/// Completes the access's request, unless it returns the ranges to repeat as parts of that.
fn finish_access<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    access: VectoredAccess,
    is_success: bool,
) -> Option<RangeList> {
    if !is_success && access.list.is_some() {
        context.requests.set_state(access.request, RequestState::InProgress);
        return access.list;
    }
    let result = if is_success { Ok(()) } else { Err(Error::Cancelled) };
    context.complete_after_final_message(peer, access.request, result);
    None
}
