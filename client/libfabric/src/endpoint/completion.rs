//! What an operation records when it starts, for use when it completes.

use trunkline::raw::{Receipt, RecvBuffer};
use trunkline::{Peer, Status};

use super::bindings::INBOUND_FLAGS;
use crate::abi::FI_REMOTE_CQ_DATA;
use crate::bounce::BounceBuffer;
use crate::cq::CqEntry;

/// The fields of an operation's CQ entry that are known when it starts.
#[derive(Debug, Default, Clone, Copy)]
pub struct CompletionInfo {
    pub context: usize,
    /// The entry's flags. They also select the CQ and the counters.
    pub flags: u64,
    /// The start of the receive buffer.
    pub buffer_address: usize,
    /// Whether success writes a CQ entry. An error always does.
    pub reports_success: bool,
    /// Whether the operation is a receive from one specified peer.
    pub is_directed: bool,
}

impl CompletionInfo {
    #[inline]
    pub fn new(context: usize, flags: u64, reports_success: bool) -> Self {
        Self { context, flags, reports_success, ..Self::default() }
    }

    #[inline]
    pub fn with_buffer(self, buffer: RecvBuffer) -> Self {
        let buffer_address = if buffer.is_empty() { 0 } else { buffer.bytes().as_ptr() as usize };
        Self { buffer_address, ..self }
    }

    #[inline]
    pub fn build_entry(&self, status: &Status) -> CqEntry {
        let remote_data = status.immediate.filter(|_| self.flags & INBOUND_FLAGS != 0);
        CqEntry {
            op_context: self.context,
            flags: self.flags | if remote_data.is_some() { FI_REMOTE_CQ_DATA } else { 0 },
            len: status.len,
            buf: self.buffer_address,
            data: remote_data.unwrap_or(0),
            tag: status.tag,
        }
    }
}

/// An untagged receive's position in the order of posting.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub(super) u64);

/// What the provider must do once the driver has completed an operation.
pub enum CompletionAction {
    None,
    /// Delay the CQ entry until the message is in its receiver's memory.
    AwaitDelivery(Peer, Receipt, Option<Box<BounceBuffer>>),
    /// Scatter what the operation has received, if anything, and free the buffer.
    ReleaseBounce(Box<BounceBuffer>),
    /// Post the unused part of a multi-receive buffer.
    RepostMultiRecv(Sequence),
    /// Report a peer's write with remote CQ data, and post a receive for the next one.
    ReportRemoteWrite,
    /// Apply a peer's backlog notice, and post a receive for the next one.
    HandleBacklogNotice,
    /// Ignore the result.
    Discard,
    /// Allow an MR to close.
    FinishRevocation,
}

impl From<Option<Box<BounceBuffer>>> for CompletionAction {
    #[inline(always)]
    fn from(bounce: Option<Box<BounceBuffer>>) -> Self {
        bounce.map_or(Self::None, Self::ReleaseBounce)
    }
}
