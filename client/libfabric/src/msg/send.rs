//! Starts tagged and untagged sends.

use trunkline::raw::{Receipt, SendBuffer};
use trunkline::{Peer, SendTag, Status};

use crate::abi::*;
use crate::bounce::LocalBuffer;
use crate::channel::get_channel;
use crate::endpoint::{CompletionAction, CompletionInfo, EndpointRef, TransmitFlags};
use crate::error::{ErrorCode, Result, require};
use crate::info::MAX_INJECT_BYTES;

/// With either, a send completes when the message is in its receiver's memory.
const DELIVERY_FLAGS: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

pub struct SendRequest {
    /// `FI_MSG` or `FI_TAGGED`.
    pub kind: u64,
    pub local: LocalBuffer<SendBuffer>,
    pub dest_addr: u64,
    pub tag: u64,
    pub remote_data: u64,
    pub context: usize,
    pub flags: TransmitFlags,
}

#[inline(always)]
pub fn post_send(endpoint: &mut EndpointRef<'_>, request: SendRequest) -> Result<()> {
    let SendRequest { kind, local, dest_addr, tag, remote_data, context, flags } = request;
    let (flags, reports_success) =
        endpoint.bindings().resolve_transmit_flags(flags, local.buffer.len())?;
    let peer = endpoint.resolve_peer(dest_addr)?;
    let info = CompletionInfo::new(context, kind | FI_SEND, reports_success);
    let mut tag = SendTag::new(tag).channel(get_channel(kind));
    if flags & FI_REMOTE_CQ_DATA != 0 {
        tag = tag.immediate(remote_data);
    }
    require(flags & FI_MATCH_COMPLETE == 0 || flags & FI_INJECT == 0, FI_EBADFLAGS)?;
    let must_defer = endpoint.must_defer(peer, flags)?;
    if must_defer && flags & FI_INJECT != 0 {
        return endpoint.request_retry();
    } else if must_defer {
        defer_send(endpoint, peer, tag, local, info, flags);
    } else if flags & FI_INJECT == 0 {
        start_send(endpoint, peer, tag, local, info, flags);
    } else {
        let receipt = request_receipt(endpoint, peer, flags);
        try_send(endpoint, peer, tag, local.buffer)?;
        let action = receipt.map_or(CompletionAction::None, |receipt| {
            CompletionAction::AwaitDelivery(peer, receipt, None)
        });
        endpoint.complete_operation(info, action, Ok(Status::default()));
    }
    Ok(())
}

/// Returns a receipt for the next eager message, if its completion must wait for one.
#[inline(always)]
fn request_receipt(endpoint: &mut EndpointRef<'_>, peer: Peer, flags: u64) -> Option<Receipt> {
    if flags & DELIVERY_FLAGS == 0 { None } else { endpoint.driver().request_receipt(peer) }
}

/// Ignores `FI_FENCE`.
#[inline(always)]
fn start_send(
    endpoint: &mut EndpointRef<'_>,
    peer: Peer,
    mut tag: SendTag,
    LocalBuffer { buffer, bounce }: LocalBuffer<SendBuffer>,
    info: CompletionInfo,
    flags: u64,
) {
    let mut receipt = None;
    // Otherwise a pushed message would complete as soon as it is copied.
    if flags & FI_MATCH_COMPLETE != 0
        || flags & DELIVERY_FLAGS != 0 && buffer.len() > endpoint.driver().eager_limit()
    {
        tag = tag.synchronous();
    } else {
        receipt = request_receipt(endpoint, peer, flags);
    }
    let action = match receipt {
        Some(receipt) => CompletionAction::AwaitDelivery(peer, receipt, bounce),
        None => bounce.into(),
    };
    let started = endpoint.driver().start_send(peer, tag, buffer);
    endpoint.track_transmit(peer, started, info, action);
}

#[cold]
fn defer_send(
    endpoint: &mut EndpointRef<'_>,
    peer: Peer,
    tag: SendTag,
    local: LocalBuffer<SendBuffer>,
    info: CompletionInfo,
    flags: u64,
) {
    let start =
        move |endpoint: &mut EndpointRef<'_>| start_send(endpoint, peer, tag, local, info, flags);
    endpoint.defer_transmit(peer, flags, Box::new(start));
}

/// For `fi_inject` and its variants, which have no flags and write no CQ entry.
#[inline(always)]
pub fn inject_message(
    endpoint: &mut EndpointRef<'_>,
    dest_addr: u64,
    tag: SendTag,
    buffer: SendBuffer,
) -> Result<()> {
    require(buffer.len() <= MAX_INJECT_BYTES, FI_EMSGSIZE)?;
    let peer = endpoint.resolve_peer(dest_addr)?;
    if endpoint.must_defer(peer, 0)? {
        return endpoint.request_retry();
    }
    try_send(endpoint, peer, tag, buffer)?;
    endpoint.increment_counters(FI_SEND, false);
    Ok(())
}

/// Fails with `FI_EAGAIN` if the send queue is full. A buffered copy would be sent only by this
/// process's next call, which the application has no reason to make.
#[inline(always)]
fn try_send(
    endpoint: &mut EndpointRef<'_>,
    peer: Peer,
    tag: SendTag,
    buffer: SendBuffer,
) -> Result<()> {
    match endpoint.driver().try_inject(peer, tag, buffer) {
        Ok(true) => {
            endpoint.client().mark_progress();
            Ok(())
        }
        Ok(false) => {
            endpoint.drain_completions();
            Err(ErrorCode(FI_EAGAIN))
        }
        Err(error) => Err(endpoint.client().report_error(&error)),
    }
}
