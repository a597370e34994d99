//! Starts RMA reads and writes. One is complete when it has taken effect in the target's memory.

use trunkline::raw::{AccessRange, Driver, RecvBuffer, SendBuffer, Started};
use trunkline::{Handle, SendTag};

use crate::abi::*;
use crate::bounce::{BounceBuffer, LocalBuffer};
use crate::channel::REMOTE_CQ_DATA;
use crate::endpoint::{CompletionInfo, EndpointRef, TransmitFlags};
use crate::error::Result;

/// An inject without a CQ entry is refused while this many such writes and atomics are outstanding.
const MAX_UNREPORTED_WRITES: usize = 1024;

/// A location in a peer's MR.
#[derive(Clone, Copy)]
pub struct RmaTarget {
    pub fi_addr: u64,
    /// A virtual address under `FI_MR_VIRT_ADDR`.
    pub offset: u64,
    pub key: u64,
}

pub struct RmaRequest<B> {
    pub local: LocalBuffer<B>,
    pub target: RmaTarget,
    pub remote_data: u64,
    pub context: usize,
    pub flags: TransmitFlags,
}

/// The local buffer of an RMA operation. Its type selects the direction.
pub trait RmaBuffer: Sized {
    fn post(endpoint: &mut EndpointRef<'_>, request: RmaRequest<Self>) -> Result<()>;
}

impl RmaBuffer for SendBuffer {
    fn post(endpoint: &mut EndpointRef<'_>, request: RmaRequest<Self>) -> Result<()> {
        let RmaRequest { local, target, remote_data, context, flags } = request;
        let (flags, reports_success) =
            endpoint.bindings().resolve_transmit_flags(flags, local.buffer.len())?;
        let LocalBuffer { buffer, bounce } =
            if flags & FI_INJECT != 0 { local.into_owned() } else { local };
        let notification = (flags & FI_REMOTE_CQ_DATA != 0).then(|| {
            SendTag::new(buffer.len() as u64).immediate(remote_data).channel(REMOTE_CQ_DATA)
        });
        let info = CompletionInfo::new(context, FI_RMA | FI_WRITE, reports_success);
        post_access(endpoint, target, flags, info, bounce, move |driver, handle| {
            driver.start_put(handle, &[AccessRange { offset: target.offset, buffer }], notification)
        })
    }
}

impl RmaBuffer for RecvBuffer {
    fn post(endpoint: &mut EndpointRef<'_>, request: RmaRequest<Self>) -> Result<()> {
        let RmaRequest { local: LocalBuffer { buffer, bounce }, target, context, flags, .. } =
            request;
        let (flags, reports_success) = endpoint.bindings().resolve_transmit_flags(flags, 0)?;
        let info = CompletionInfo::new(context, FI_RMA | FI_READ, reports_success);
        post_access(endpoint, target, flags, info, bounce, move |driver, handle| {
            driver.start_get(handle, &[AccessRange { offset: target.offset, buffer }], None)
        })
    }
}

/// Calls `start` with the handle of the target's MR, now or when a fence permits it.
#[inline]
pub fn post_access(
    endpoint: &mut EndpointRef<'_>,
    target: RmaTarget,
    flags: u64,
    info: CompletionInfo,
    bounce: Option<Box<BounceBuffer>>,
    start: impl FnOnce(&mut Driver, &Handle) -> trunkline::Result<Started> + Send + 'static,
) -> Result<()> {
    let peer = endpoint.resolve_peer(target.fi_addr)?;
    let must_defer = endpoint.must_defer(peer, flags)?;
    if flags & FI_INJECT != 0
        && !info.reports_success
        && (must_defer || endpoint.unreported_write_count() >= MAX_UNREPORTED_WRITES)
    {
        return endpoint.request_retry();
    }
    let handle = endpoint.driver().get_keyed_handle(peer, target.key);
    let handle = handle.map_err(|error| endpoint.client().report_error(&error))?;
    let start_and_track = move |endpoint: &mut EndpointRef<'_>| {
        let started = start(endpoint.driver(), &handle);
        endpoint.track_transmit(peer, started, info, bounce.into());
    };
    if must_defer {
        endpoint.defer_transmit(peer, flags, Box::new(start_and_track));
    } else {
        start_and_track(endpoint);
    }
    Ok(())
}
