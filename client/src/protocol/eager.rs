//! The eager protocol: a small message is sent whole, without waiting for its receive.

use trunkline_proto::message::Header;
use trunkline_proto::shm::Protocol;

use super::context::ProtocolContext;
use super::ids::OperationId;
use super::pattern::Pattern;
use super::requests::{RequestState, RequestTable};
use super::send_queue::OutgoingMessage;
use super::wire::{self, EAGER};
use crate::memory::{RecvBuffer, SendBuffer};
use crate::transport::{Payload, PeerIndex, Transport};
use crate::{Error, Peer, Result, SendTag, Status};

/// Writes a message to the transport. Returns false if it would have to wait or to fail.
#[inline(always)]
pub(super) fn try_send<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    tag: SendTag,
    data: SendBuffer,
    ignores_pause: bool,
) -> bool {
    if context.queues.has_messages(peer) || !ignores_pause && context.transport.is_paused_by(peer) {
        return false;
    }
    // This header is passed to no call, so that it stays in registers: see `Header::to_words`.
    let payload = Payload { prefix: &[], data };
    if context.transport.try_send_fast(peer, wire::build_header(EAGER, tag), payload) {
        context.transport.record_sent_message(Protocol::FastRing, data.len());
        return true;
    }
    let [first_word, tag, immediate] = wire::build_header(EAGER, tag).to_words();
    try_send_out_of_line(context, peer, first_word, tag, immediate, data)
}

#[inline(never)]
fn try_send_out_of_line<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    first_word: u64,
    tag: u64,
    immediate: u64,
    data: SendBuffer,
) -> bool {
    let header = zerocopy::transmute!([first_word, tag, immediate]);
    context.try_write(peer, header, Payload { prefix: &[], data })
}

/// Queues a message. Its request completes when the message has been written.
pub(super) fn enqueue_send<T>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    tag: SendTag,
    data: SendBuffer,
    status: Status,
) -> OperationId {
    let request = context.requests.insert_in_progress(status);
    let message = OutgoingMessage::new(wire::build_header(EAGER, tag), data);
    let position = context.queues.push(peer, OutgoingMessage { request: Some(request), ..message });
    context.requests.set_state(request, RequestState::Queued(peer, position));
    request
}

/// Completes the receive that an eager message has matched.
#[inline(always)]
pub(super) fn complete_receive(
    requests: &mut RequestTable,
    request: OperationId,
    status: Status,
    payload: &[u8],
) {
    let buffer = requests.get_buffer(request);
    if payload.len() > buffer.len() {
        return complete_short_receive(requests, request, status, payload);
    }
    buffer.bytes().write(0, payload);
    requests.complete_with_status(request, status);
}

/// Completes a receive whose buffer is too short, or is still to be allocated.
#[cold]
fn complete_short_receive(
    requests: &mut RequestTable,
    request: OperationId,
    status: Status,
    payload: &[u8],
) {
    let buffer = requests.fit_buffer(request, payload.len());
    *requests.get_status_mut(request) = status;
    requests.complete_part(request, copy_payload(buffer, status, payload));
}

/// Receives a message from `source` without a request, if it is eager, matches and fits.
#[inline(always)]
pub(crate) fn receive_in_place(
    pattern: Pattern,
    buffer: RecvBuffer,
    source: Peer,
    header: &Header,
    payload: &[u8],
) -> Option<Status> {
    let is_receivable = header.kind == EAGER
        && pattern.matches(wire::get_envelope(source, header))
        && payload.len() <= buffer.len();
    is_receivable.then(|| {
        buffer.bytes().write(0, payload);
        wire::get_status(source, header, payload)
    })
}

/// Copies as much of `payload` as fits. Fails if the message is truncated.
#[inline]
pub(super) fn copy_payload(buffer: RecvBuffer, status: Status, payload: &[u8]) -> Result<()> {
    buffer.bytes().write(0, &payload[..payload.len().min(buffer.len())]);
    check_capacity(status, buffer.len())
}

#[inline]
pub(super) fn check_capacity(status: Status, capacity: usize) -> Result<()> {
    if status.len <= capacity { Ok(()) } else { Err(Error::Truncated { status, capacity }) }
}
