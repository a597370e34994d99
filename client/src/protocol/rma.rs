//! One-sided access: put, get and atomics, as their initiator and as their target.
//!
//! A window in a region is accessed through the transport, with no call by its owner. One on the
//! heap is served by its owner: a put is a message on [`Channel::PUT`], and a get is a control
//! message that is answered on [`Channel::GET_REPLY`]. Several ranges on a stream are `vectored`.

use std::collections::VecDeque;

use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::WindowKey;
use trunkline_proto::message::Header;
use trunkline_proto::shm::{OperationStatus, RemoteTarget};
use zerocopy::{IntoBytes, TryFromBytes};

use super::bulk::{BulkTransfers, LocalBuffer, TransferOwner};
use super::context::ProtocolContext;
use super::ids::OperationId;
use super::packed::{MAX_PACKED_BYTES, PackedAccesses, RangeList};
use super::requests::{AccessKind, CompletionTarget, RequestState, Started};
use super::send::SendPath;
use super::vectored::{VectoredAccesses, get_max_range_count};
use super::windows::{Handle, WindowTable};
use super::wire::{Control, FinStatus, Rts};
use crate::transport::{PeerIndex, Transport, WorkRequest};
use crate::{AccessError, Channel, Error, Result, SendTag, Status};

/// Starts a put or a get of `ranges`, each with its offset in the window. `notification` is sent
/// once all have succeeded.
pub(super) fn start_access<T: Transport>(
    path: &mut SendPath<'_, T>,
    (packed, vectored): (&mut PackedAccesses, &mut VectoredAccesses),
    peer: PeerIndex,
    handle: &Handle,
    ranges: impl Iterator<Item = (u64, LocalBuffer)> + Clone,
    notification: Option<SendTag>,
) -> Result<OperationId> {
    // All are checked first, so that a batch with an invalid range changes nothing.
    let (mut range_count, mut len) = (0, 0);
    for (offset, buffer) in ranges.clone() {
        handle.check_range(offset, buffer.len(), matches!(buffer, LocalBuffer::Source(_)))?;
        range_count += 1;
        len += buffer.len();
    }
    let status = Status { source: path.context.transport.get_peer(peer), len, ..Status::default() };
    let requests = &mut path.context.requests;
    let request = requests.insert_in_progress(status);
    let batch = notification.map_or(request, |tag| {
        let batch = requests.insert_in_progress(status);
        requests.set_target(batch, CompletionTarget::ParentAfterMessage(Box::new((request, tag))));
        batch
    });
    let can_pack = handle.is_in_region() && !path.context.transport.can_map(peer);
    if handle.is_in_region() && !can_pack {
        path.context.transport.record_local_access(len);
    }
    let window = handle.get_target(0).window;
    let add_list = |context: &mut ProtocolContext<T>, ranges| {
        context.requests.add_part(batch);
        RangeList { peer, window, request: batch, ranges }
    };
    // The owner of a keyed window may count each range, even an empty one.
    let mut ranges = ranges.filter(|(_, buffer)| buffer.len() > 0 || handle.is_keyed());
    if handle.is_in_region() {
        let mut small_ranges = VecDeque::new();
        for (offset, buffer) in ranges {
            if can_pack
                && buffer.len() <= MAX_PACKED_BYTES
                && path.transfers.inbound_pool_mut().prepare_for_engines().is_ok()
            {
                small_ranges.push_back((offset, buffer));
            } else {
                let remote = RemoteTarget { window, offset };
                start_region_range(path.context, path.transfers, (peer, batch), buffer, remote);
            }
        }
        if !small_ranges.is_empty() {
            packed.push(add_list(path.context, small_ranges));
            packed.post_fragments(path.context, path.transfers.inbound_pool_mut());
        }
    } else if !handle.is_keyed()
        && let Some(max_count) = get_max_range_count(path.context, peer, (range_count, len))
    {
        while let part = ranges.by_ref().take(max_count).collect::<VecDeque<_>>()
            && !part.is_empty()
        {
            let list = add_list(path.context, part);
            if let Some(list) = vectored.start_access(path.context, list) {
                start_heap_ranges(path, list);
            }
        }
    } else {
        for (offset, buffer) in ranges {
            start_heap_range(path, (peer, batch), buffer, RemoteTarget { window, offset });
        }
    }
    // The initial part has kept the batch incomplete until all ranges were started.
    path.context.requests.complete_part(batch, Ok(()));
    Ok(request)
}

/// Starts each range of `list`, in place of one part of its request.
pub(super) fn start_heap_ranges<T: Transport>(path: &mut SendPath<'_, T>, list: RangeList) {
    let RangeList { peer, window, request, ranges } = list;
    for (offset, buffer) in ranges {
        start_heap_range(path, (peer, request), buffer, RemoteTarget { window, offset });
    }
    path.context.requests.complete_part(request, Ok(()));
}

/// Starts one range of a window on the heap, as a further part of `parent`.
fn start_heap_range<T: Transport>(
    path: &mut SendPath<'_, T>,
    (peer, parent): (PeerIndex, OperationId),
    buffer: LocalBuffer,
    RemoteTarget { window: WindowKey(key), offset }: RemoteTarget,
) {
    path.context.requests.add_part(parent);
    let started = match buffer {
        LocalBuffer::Source(data) => {
            let tag = SendTag::new(key).immediate(offset).channel(Channel::PUT);
            path.start_send(peer, tag.synchronous(), data)
        }
        LocalBuffer::Destination(buffer) => {
            let state = RequestState::AwaitingReply(peer);
            let id = path.context.requests.insert(state, Status::default(), buffer);
            let (request_id, len) = (id.0.into(), buffer.len() as u64);
            path.context.send_control(peer, Control::Get { request_id, key, offset, len });
            Ok(Started::Pending(id))
        }
    };
    path.context.requests.link_part(parent, started);
}

/// Completes a fragment of packed ranges, or repeats it as one transfer for each range.
pub(super) fn complete_packed_access<T: Transport>(
    context: &mut ProtocolContext<T>,
    transfers: &mut BulkTransfers,
    RangeList { peer, window, request, ranges }: RangeList,
    status: OperationStatus,
) {
    if status != OperationStatus::NotPacked {
        return complete_access(context, request, peer, status);
    }
    if let Err(error) = context.transport.check_peer(peer) {
        return context.requests.complete_part(request, Err(error));
    }
    for (offset, buffer) in ranges {
        let remote = RemoteTarget { window, offset };
        start_region_range(context, transfers, (peer, request), buffer, remote);
    }
    context.requests.complete_part(request, Ok(()));
}

/// Starts one range of a window in a region, as a further part of `parent`.
fn start_region_range<T: Transport>(
    context: &mut ProtocolContext<T>,
    transfers: &mut BulkTransfers,
    (peer, parent): (PeerIndex, OperationId),
    buffer: LocalBuffer,
    remote: RemoteTarget,
) {
    context.requests.add_part(parent);
    let request = context.requests.insert_in_progress(Status::default());
    let owner = TransferOwner::Access(request);
    if let Some(completion) = transfers.start_transfer(context, peer, owner, buffer, remote) {
        complete_access(context, request, peer, completion.status);
    }
    let started = context.requests.take_if_complete(request);
    context.requests.link_part(parent, started);
}

pub(super) fn start_atomic<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    handle: &Handle,
    offset: u64,
    atomic: Atomic,
) -> Result<Started> {
    let (remote, len) = (handle.get_target(offset), atomic.width as usize);
    handle.check_range(offset, len, true)?;
    let status = Status { source: context.transport.get_peer(peer), len, ..Status::default() };
    let request = context.requests.insert_in_progress(status);
    if !handle.is_in_region() {
        let [kind, operand, expected]: [u64; 3] = zerocopy::transmute!(atomic);
        let (key, request_id) = (remote.window.0, request.0.into());
        context.requests.set_state(request, RequestState::AwaitingReply(peer));
        context.send_control(
            peer,
            Control::Atomic { kind, key, offset, operand, expected, request_id },
        );
    } else if context.transport.can_map(peer) {
        let (status, value) =
            split_result(context.transport.apply_mapped_atomic(peer, remote, atomic));
        complete_with_value(context, request, peer, status, value);
    } else {
        context.transport.post_work(WorkRequest::Atomic {
            id: request.0 as usize,
            peer,
            remote,
            atomic,
        });
    }
    context.requests.take_if_complete(request)
}

fn split_result(result: Result<u64, OperationStatus>) -> (OperationStatus, u64) {
    result.map_or_else(|status| (status, 0), |value| (OperationStatus::Success, value))
}

/// Completes an access that reports the previous `value` of its word.
pub(super) fn complete_with_value<T: Transport>(
    context: &mut ProtocolContext<T>,
    request: OperationId,
    peer: PeerIndex,
    status: OperationStatus,
    value: u64,
) {
    context.requests.get_status_mut(request).immediate = Some(value);
    complete_access(context, request, peer, status);
}

pub(super) fn complete_access<T: Transport>(
    context: &mut ProtocolContext<T>,
    request: OperationId,
    peer: PeerIndex,
    status: OperationStatus,
) {
    if status != OperationStatus::PeerUnavailable {
        let result = AccessError::check_status(status).map_err(Error::from);
        return context.requests.complete_part(request, result);
    }
    match context.failure.clone().map_or_else(|| context.transport.check_peer(peer), Err) {
        // The peer's failure follows, and completes the request.
        Ok(()) => context.requests.set_state(request, RequestState::AwaitingReply(peer)),
        error => context.requests.complete_part(request, error),
    }
}

/// Returns the request that receives a put's RTS into its window, or else refuses the put.
pub(super) fn serve_put<T: Transport>(
    context: &mut ProtocolContext<T>,
    windows: &mut WindowTable,
    peer: PeerIndex,
    header: &Header,
    payload: &[u8],
) -> Option<OperationId> {
    let Rts { send_id, len, .. } = Rts::parse(payload).0;
    match windows.locate_writable_range(header.tag, header.immediate, len) {
        Ok((window, buffer)) => {
            let request =
                context.requests.insert(RequestState::InProgress, Status::default(), buffer);
            windows.add_reference(&mut context.requests, window, request, AccessKind::PUT);
            Some(request)
        }
        Err(status) => {
            let status = FinStatus::from_status(get_refusal_status(status, len), false);
            context.send_control(peer, Control::fin(send_id, status));
            None
        }
    }
}

pub(super) fn serve_get<T: Transport>(
    path: &mut SendPath<'_, T>,
    windows: &mut WindowTable,
    peer: PeerIndex,
    request_id: u64,
    key: u64,
    offset: u64,
    len: u64,
) {
    let result = windows.locate_readable_range(key, offset, len).and_then(|(window, data)| {
        let tag = SendTag::new(request_id).channel(Channel::GET_REPLY);
        // The owner of a keyed window is an MPI program, which may rarely make a call.
        let tag = if windows.is_keyed(window) { tag } else { tag.polled() };
        match path.start_send(peer, tag, data).map_err(|_| OperationStatus::NoMemory)? {
            Started::Pending(request) => {
                windows.add_reference(&mut path.context.requests, window, request, AccessKind::GET);
            }
            Started::Done(_) => windows.record_access(window, AccessKind::GET),
        }
        Ok(())
    });
    if let Err(status) = result {
        let status = get_refusal_status(status, len) as u64;
        path.context.send_control(peer, Control::Reply { request_id, status, value: 0 });
    }
}

/// An access of zero bytes needs no window, as on RDMA adapters.
fn get_refusal_status(failure: OperationStatus, len: u64) -> OperationStatus {
    if len == 0 { OperationStatus::Success } else { failure }
}

pub(super) fn serve_atomic<T: Transport>(
    context: &mut ProtocolContext<T>,
    windows: &WindowTable,
    peer: PeerIndex,
    request_id: u64,
    key: u64,
    offset: u64,
    atomic_words: [u64; 3],
) {
    let Ok(atomic) = Atomic::try_read_from_bytes(atomic_words.as_bytes()) else { return };
    let word_range = windows.locate_writable_range(key, offset, atomic.width as u64);
    let (status, value) = split_result(word_range.and_then(|(_, word)| {
        word.bytes().apply_atomic(atomic).ok_or(OperationStatus::Misaligned)
    }));
    context.send_control(peer, Control::Reply { request_id, status: status as u64, value });
}
