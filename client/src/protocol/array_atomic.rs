//! Array atomics, which a window's owner applies, as their initiator and as their target.
//!
//! The request is one message, so it is applied exactly once and in the order of sending. The
//! answer is a `Reply`, or a message on [`Channel::GET_REPLY`] if the result does not fit in that.

use trunkline_proto::limits::MAX_EAGER_BYTES;
use trunkline_proto::message::Header;
use trunkline_proto::shm::OperationStatus;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::context::ProtocolContext;
use super::ids::OperationId;
use super::requests::{AccessKind, RequestState, Started};
use super::send_queue::OutgoingMessage;
use super::windows::{Handle, WindowTable};
use super::wire::{self, ARRAY_ATOMIC, Control, EAGER};
use crate::memory::{ArrayAtomic, AtomicOperator, RecvBuffer, SendBuffer};
use crate::transport::{PeerIndex, Transport};
use crate::{Channel, Error, Result, SendTag, Status};

const _: () = assert!(2 * ArrayAtomic::MAX_BYTES <= MAX_EAGER_BYTES);

/// Precedes the inputs in the payload. The header has the window's key and the offset.
#[derive(TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AtomicRequest {
    request_id: u32,
    atomic: ArrayAtomic,
    /// Nonzero if the answer carries the previous values.
    is_fetch: u64,
}

/// `result` is empty, or receives the previous values.
pub(super) fn start_array_atomic<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    (handle, offset): (&Handle, u64),
    atomic: ArrayAtomic,
    inputs: &[u8],
    result: RecvBuffer,
) -> Result<Started> {
    let len = atomic.array_bytes();
    let has_valid_result = result.is_empty() || result.len() == len;
    if !atomic.is_valid() || inputs.len() != atomic.input_bytes() || !has_valid_result {
        let (input_len, result_len) = (inputs.len(), result.len());
        return Err(Error::Invalid(format!(
            "{atomic:?} with {input_len} input bytes and {result_len} result bytes is not supported"
        )));
    }
    handle.check_range(offset, len, atomic.operator != AtomicOperator::Read)?;
    let status = Status { source: context.transport.get_peer(peer), len, ..Status::default() };
    let id = context.requests.insert(RequestState::AwaitingReply(peer), status, result);
    let request = AtomicRequest { request_id: id.0, atomic, is_fetch: (!result.is_empty()).into() };
    let key = handle.get_target(offset).window.0;
    let header = Header { kind: ARRAY_ATOMIC, tag: key, immediate: offset, ..Header::default() };
    let mut message = OutgoingMessage::new(header, SendBuffer::EMPTY);
    let (prefix, inline_inputs) =
        message.words.as_mut_bytes().split_at_mut(size_of::<AtomicRequest>());
    prefix.copy_from_slice(request.as_bytes());
    if let Some(inline_inputs) = inline_inputs.get_mut(..inputs.len()) {
        inline_inputs.copy_from_slice(inputs);
        context.send_message(peer, OutgoingMessage { word_count: message.words.len(), ..message });
    } else {
        let word_count = size_of::<AtomicRequest>() / size_of::<u64>();
        context.send_owned_data(peer, OutgoingMessage { word_count, ..message }, inputs.to_vec());
    }
    Ok(Started::Pending(id))
}

/// Stores the result that a successful `Reply` carries, if `request` has a buffer for one.
pub(super) fn store_inline_result<T>(
    context: &ProtocolContext<T>,
    request: OperationId,
    status: OperationStatus,
    value: u64,
) {
    let buffer = context.requests.get_buffer(request);
    if status == OperationStatus::Success
        && let Some(result) = value.as_bytes().get(..buffer.len())
    {
        buffer.bytes().write(0, result);
    }
}

/// Returns `None` if the message is malformed.
pub(super) fn serve_array_atomic<T: Transport>(
    context: &mut ProtocolContext<T>,
    windows: &mut WindowTable,
    peer: PeerIndex,
    header: &Header,
    payload: &[u8],
) -> Option<()> {
    let (AtomicRequest { request_id, atomic, is_fetch }, inputs) =
        AtomicRequest::try_read_from_prefix(payload).ok()?;
    let inputs = inputs.get(..atomic.input_bytes()).filter(|_| atomic.is_valid())?;
    let (request_id, len) = (request_id.into(), atomic.array_bytes());
    let kind =
        AccessKind { is_read: is_fetch != 0, is_write: atomic.operator != AtomicOperator::Read };
    let (mut status, mut value) = (OperationStatus::Success, 0u64);
    match windows.locate_buffer(header.tag, header.immediate, len as u64, kind.is_write) {
        Ok((window, target)) => {
            windows.record_access(window, kind);
            let result_len = if kind.is_read { len } else { 0 };
            let Some(result) = value.as_mut_bytes().get_mut(..result_len) else {
                let mut result = vec![0; result_len];
                atomic.apply(target, inputs, &mut result);
                let tag = SendTag::new(request_id).channel(Channel::GET_REPLY);
                let reply = OutgoingMessage::new(wire::build_header(EAGER, tag), SendBuffer::EMPTY);
                context.send_owned_data(peer, reply, result);
                return Some(());
            };
            atomic.apply(target, inputs, result);
        }
        Err(failure) => status = failure,
    }
    context.send_control(peer, Control::Reply { request_id, status: status as u64, value });
    Some(())
}
