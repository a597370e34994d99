//! Starts tagged and untagged receives, including those with `FI_PEEK` or `FI_CLAIM`.

use trunkline::raw::RecvBuffer;
use trunkline::{RecvTag, Source, Status};

use crate::abi::*;
use crate::bounce::LocalBuffer;
use crate::channel::get_channel;
use crate::cq::CqError;
use crate::endpoint::{CompletionInfo, EndpointRef, UntaggedRecv};
use crate::error::{ErrorCode, Result, is_orderly_close, require};
use crate::info::COMPLETION_LEVELS;

/// Some applications pass the flags of their sends to receives too.
const COMMON_FLAGS: u64 = FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | COMPLETION_LEVELS;

pub struct RecvRequest {
    /// `FI_MSG` or `FI_TAGGED`.
    pub kind: u64,
    pub local: LocalBuffer<RecvBuffer>,
    pub src_addr: u64,
    pub tag: RecvTag,
    pub context: usize,
    /// `None` selects the endpoint's default flags.
    pub flags: Option<u64>,
}

#[inline(always)]
pub fn post_recv(endpoint: &mut EndpointRef<'_>, request: RecvRequest) -> Result<()> {
    let RecvRequest { kind, local, src_addr, tag, context, flags } = request;
    require(endpoint.is_enabled(), FI_EOPBADSTATE)?;
    let kind_flags = if kind == FI_MSG { FI_MULTI_RECV } else { FI_PEEK | FI_CLAIM | FI_DISCARD };
    let (flags, reports_success) =
        endpoint.bindings().resolve_receive_flags(flags, kind_flags | COMMON_FLAGS)?;
    let info = CompletionInfo::new(context, kind | FI_RECV, reports_success)
        .with_buffer(local.get_first_destination());
    if flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM {
        return receive_claimed_message(endpoint, local, info, flags);
    }
    let is_directed = src_addr != FI_ADDR_UNSPEC && endpoint.has_capability(FI_DIRECTED_RECV);
    let source = if is_directed { endpoint.resolve_peer(src_addr)?.into() } else { Source::Any };
    let tag = tag.channel(get_channel(kind));
    if flags & (FI_PEEK | FI_DISCARD) != 0 {
        return peek_message(endpoint, source, tag, info, flags);
    }
    let info = CompletionInfo { is_directed, ..info };
    let (is_multi_recv, queue) = (flags & FI_MULTI_RECV != 0, endpoint.untagged_queue());
    let LocalBuffer { buffer, bounce } = local;
    if kind == FI_MSG && (is_multi_recv || !queue.is_empty()) {
        require(!is_multi_recv || bounce.is_none(), FI_EINVAL)?;
        queue.push(UntaggedRecv { source, tag, buffer, info, is_multi_recv }, bounce);
        endpoint.start_ready_receives();
    } else {
        let start_result = endpoint.driver().start_recv(source, tag, buffer);
        endpoint.track_operation(start_result, info, bounce.into());
    }
    Ok(())
}

fn peek_message(
    endpoint: &mut EndpointRef<'_>,
    source: Source,
    tag: RecvTag,
    info: CompletionInfo,
    flags: u64,
) -> Result<()> {
    require(flags & FI_PEEK != 0, FI_EBADFLAGS)?;
    let info = CompletionInfo { buffer_address: 0, reports_success: true, ..info };
    // The driver's unexpected message queue must not change between the probe and the claim.
    let (code, text) = match endpoint.driver().probe(source, tag) {
        Ok(Some(status)) if endpoint.peek_filter().should_hide(status.tag) => {
            // The caller is not waiting, so it must not yield or sleep.
            endpoint.client().mark_progress();
            (ErrorCode(FI_ENOMSG), String::new())
        }
        Ok(Some(status)) => {
            let driver = endpoint.driver();
            let removes_message = flags & (FI_CLAIM | FI_DISCARD) != 0;
            match removes_message.then(|| driver.claim_message(source, tag)).flatten() {
                Some(claim) if flags & FI_DISCARD != 0 => driver.discard_claimed_message(claim),
                Some(claim) => endpoint.store_claim(info.context, claim, status),
                None => {}
            }
            endpoint.client().mark_progress();
            endpoint.drain_completions();
            endpoint.write_cq_entry(info, &status);
            return Ok(());
        }
        Err(error) if !is_orderly_close(&error) => {
            (endpoint.client().report_error(&error), error.to_string())
        }
        _ => (ErrorCode(FI_ENOMSG), String::new()),
    };
    endpoint.drain_completions();
    // Not `mark_progress`: a blocking probe repeats this call, and must count as idle.
    endpoint.client().wake_sleepers();
    let entry = info.build_entry(&Status::default());
    endpoint.write_cq_error(CqError { entry, code, overflow_bytes: 0, text });
    Ok(())
}

fn receive_claimed_message(
    endpoint: &mut EndpointRef<'_>,
    LocalBuffer { buffer, bounce }: LocalBuffer<RecvBuffer>,
    info: CompletionInfo,
    flags: u64,
) -> Result<()> {
    let (claim, status) = endpoint.take_claim(info.context)?;
    if flags & FI_DISCARD != 0 {
        endpoint.driver().discard_claimed_message(claim);
        endpoint.client().mark_progress();
        endpoint.write_cq_entry(info, &status);
    } else {
        let start_result = endpoint.driver().start_recv_claimed(claim, buffer);
        endpoint.track_operation(start_result, info, bounce.into());
    }
    Ok(())
}
