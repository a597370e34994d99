//! An endpoint: its components, and its state between `fi_endpoint` and `fi_close`.
//!
//! [`Endpoint`] has the methods that need no other object. [`EndpointRef`] adds those that write
//! to the endpoint's CQs and counters or read its AV.

mod bindings;
mod client;
mod completion;
mod endpoint_ref;
mod fences;
mod operations;
mod peers;
mod receipts;
mod recv_queue;
mod resources;

use rustc_hash::FxHashMap;
use trunkline::raw::{ClaimId, Driver, ProgressThread};
use trunkline::{Error, Peer, Status};

pub use self::bindings::{Bindings, TransmitFlags};
pub use self::client::Client;
pub use self::completion::{CompletionAction, CompletionInfo};
pub use self::endpoint_ref::EndpointRef;
use self::fences::FenceTable;
use self::operations::OperationTracker;
use self::peers::PeerTable;
use self::receipts::ReceiptTable;
pub use self::recv_queue::{UntaggedQueue, UntaggedRecv};
pub use self::resources::Resources;
use crate::abi::*;
use crate::error::{ErrorCode, Result, require};
use crate::info::Attributes;
use crate::mr::WindowTable;
use crate::name_service::{NameListener, ServiceName};
use crate::workarounds::mpich::{self, PeekFilter};
use crate::workarounds::open_mpi::{self, BacklogControl};

/// Starts a transmit operation that a fence has deferred.
pub type DeferredTransmit = Box<dyn FnOnce(&mut EndpointRef<'_>) + Send>;

pub struct Endpoint {
    client: Client,
    caps: u64,
    bindings: Bindings,
    is_enabled: bool,
    peers: PeerTable,
    operations: OperationTracker,
    /// Only with the capability `FI_FENCE`.
    fences: Option<Box<FenceTable<DeferredTransmit>>>,
    untagged_queue: UntaggedQueue,
    /// The messages that `FI_PEEK | FI_CLAIM` has reserved, by context.
    claims: FxHashMap<usize, (ClaimId, Status)>,
    peek_filter: PeekFilter,
    /// Only for the endpoint of Open MPI's `ofi` BTL.
    backlog_control: Option<BacklogControl>,
    receipts: ReceiptTable,
    windows: WindowTable,
    name_listener: Option<NameListener>,
    /// Whether the application requested `FI_PROGRESS_AUTO`, or may wait on a descriptor.
    has_auto_progress: bool,
    progress_thread: Option<ProgressThread>,
    /// Whether the application has polled since the progress thread last checked.
    was_polled: bool,
    /// Wraps around.
    poll_count: u8,
    /// Replaces `Error::Cancelled` while the provider itself cancels a receive.
    cancellation_error: Option<Error>,
}

impl Endpoint {
    pub fn open(attributes: &Attributes, name: ServiceName) -> Result<Self> {
        let mut client = Client::open()?;
        if open_mpi::needs_key_fallback(attributes.domain.mr_mode) {
            client.driver().enable_key_fallback();
        }
        if attributes.caps & FI_RMA_EVENT != 0 {
            client.driver().enable_access_log();
        }
        Ok(Self {
            name_listener: name.publish_address(client.address())?,
            client,
            caps: attributes.caps,
            bindings: Bindings::new(
                mpich::select_default_flags(attributes.transmit.op_flags),
                attributes.receive.op_flags,
            ),
            is_enabled: false,
            peers: PeerTable::default(),
            operations: OperationTracker::default(),
            fences: (attributes.caps & FI_FENCE != 0).then(|| Box::new(FenceTable::new())),
            untagged_queue: UntaggedQueue::default(),
            claims: FxHashMap::default(),
            peek_filter: PeekFilter::new(),
            backlog_control: None,
            receipts: ReceiptTable::default(),
            windows: WindowTable::default(),
            has_auto_progress: attributes.domain.data_progress == FI_PROGRESS_AUTO,
            progress_thread: None,
            was_polled: true,
            poll_count: 0,
            cancellation_error: None,
        })
    }

    #[inline]
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    #[inline]
    pub fn driver(&mut self) -> &mut Driver {
        self.client.driver()
    }

    #[inline]
    pub fn bindings(&mut self) -> &mut Bindings {
        &mut self.bindings
    }

    #[inline]
    pub fn untagged_queue(&mut self) -> &mut UntaggedQueue {
        &mut self.untagged_queue
    }

    #[inline]
    pub fn peek_filter(&mut self) -> &mut PeekFilter {
        &mut self.peek_filter
    }

    /// Whether the endpoint has any of `caps`.
    #[inline]
    pub fn has_capability(&self, caps: u64) -> bool {
        self.caps & caps != 0
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Returns false if the endpoint was already enabled.
    pub fn enable(&mut self) -> Result<bool> {
        self.bindings.get_av()?;
        self.bindings.check_cqs(self.caps)?;
        Ok(!std::mem::replace(&mut self.is_enabled, true))
    }

    /// Returns the progress thread, which the caller must stop after releasing the domain's lock.
    pub fn disable(&mut self) -> Option<ProgressThread> {
        (self.is_enabled, self.name_listener) = (false, None);
        self.client.wake_sleepers();
        self.progress_thread.take()
    }

    /// An RMA target needs progress even while the application computes.
    pub fn needs_progress_thread(&self) -> bool {
        self.is_enabled
            && (self.windows.has_exposed_memory() || self.has_auto_progress)
            && self.progress_thread.is_none()
    }

    pub fn enable_auto_progress(&mut self) {
        self.has_auto_progress = true;
    }

    /// Makes the progress thread poll at once, as the application is about to block.
    pub fn wake_progress_thread(&mut self) {
        self.was_polled = false;
        self.progress_thread.iter().for_each(ProgressThread::wake);
    }

    /// Whether a transmit operation with `flags` must be [deferred](Self::defer_transmit).
    #[inline(always)]
    pub fn must_defer(&self, peer: Peer, flags: u64) -> Result<bool> {
        match &self.fences {
            None => require(flags & FI_FENCE == 0, FI_EBADFLAGS).map(|()| false),
            Some(fences) => Ok(fences.must_defer(peer, flags & FI_FENCE != 0)),
        }
    }

    pub fn defer_transmit(&mut self, peer: Peer, flags: u64, start: DeferredTransmit) {
        let fences = self.fences.as_mut().expect("only a fence defers an operation");
        fences.defer_operation(peer, flags & FI_FENCE != 0, start);
    }

    pub fn set_progress_thread(&mut self, thread: ProgressThread) {
        self.progress_thread = Some(thread);
    }

    /// Whether the endpoint has been polled since the previous call.
    pub fn take_polled_flag(&mut self) -> bool {
        std::mem::take(&mut self.was_polled)
    }

    pub fn unreported_write_count(&self) -> usize {
        self.operations.unreported_write_count()
    }

    pub fn has_unreported_writes(&self) -> bool {
        self.unreported_write_count() != 0
            || self.fences.as_ref().is_some_and(|fences| fences.has_deferred_operations())
    }

    pub fn has_pending_revocations(&self) -> bool {
        self.windows.has_pending_revocations()
    }

    pub fn remove_address(&mut self, fi_addr: u64) {
        self.peers.remove(fi_addr);
    }

    /// Keeps a claimed message, and its sender's state, until [`take_claim`](Self::take_claim).
    pub fn store_claim(&mut self, context: usize, claim: ClaimId, status: Status) {
        self.peers.add_reference(status.source);
        self.claims.insert(context, (claim, status));
    }

    pub fn take_claim(&mut self, context: usize) -> Result<(ClaimId, Status)> {
        let (claim, status) = self.claims.remove(&context).ok_or(ErrorCode(FI_EINVAL))?;
        self.peers.remove_reference(status.source);
        Ok((claim, status))
    }

    /// Whether no peer can reach the endpoint, and it has never sent anything.
    #[inline]
    fn is_unused(&self) -> bool {
        !self.has_capability(FI_RECV)
            && !self.windows.has_exposed_memory()
            && self.peers.is_unused()
    }
}
