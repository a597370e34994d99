//! Composes the protocols' components, and routes the events between them.
//!
//! This file has progress, failure and shutdown; `operations` starts and cancels operations; and
//! `receive` dispatches incoming messages.

mod operations;
mod receive;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use trunkline_proto::ids::{EndpointId, WindowKey};
use trunkline_proto::shm::Ending;

use super::bulk::{BulkTransfers, TransferCompletion, TransferId, TransferOwner};
use super::context::{ProtocolContext, ProtocolSettings};
use super::deadlock::DeadlockDetector;
use super::flow_control::FlowControl;
use super::ids::{OperationId, WindowId};
use super::matching::Matcher;
use super::packed::{PackedAccesses, RangeList};
use super::rendezvous_recv::{PayloadMovers, RendezvousReceiver};
use super::rendezvous_send::RendezvousSender;
use super::requests::{CompletionAction, CompletionTarget, RequestState, RequestTable};
use super::rma;
use super::send::SendPath;
use super::send_queue::SendQueues;
use super::shared_copy::{CopyProgress, CopyRole, SharedCopies};
use super::vectored::{VectoredAccesses, VectoredId};
use super::windows::WindowTable;
use super::wire::{Control, FinStatus};
use crate::memory::{ArenaRegion, InFlightBuffer, RegionAllocator, SendBuffer, StagingPool};
use crate::transport::{PeerIndex, Transport, WorkCompletion, WorkRequest};
use crate::{Departure, Error, Peer, Source};

/// A peer's request to drop all state of the endpoint `initiator`, and to accept it again.
pub(crate) struct ReconnectRequest {
    pub(crate) initiator: EndpointId,
    pub(crate) attempt: u64,
    pub(crate) reply_to: Peer,
}

pub(crate) struct ProtocolStack<T> {
    context: ProtocolContext<T>,
    matcher: Matcher,
    flow_control: FlowControl,
    detector: DeadlockDetector,
    sender: RendezvousSender,
    receiver: RendezvousReceiver,
    movers: PayloadMovers,
    packed: PackedAccesses,
    vectored: VectoredAccesses,
    windows: WindowTable,
    /// The requests that the driver has not taken.
    reconnect_requests: Vec<ReconnectRequest>,
    /// Whether unexpected messages are declined.
    is_closing: bool,
}

impl<T: Transport> ProtocolStack<T> {
    pub(crate) fn new(
        transport: T,
        settings: ProtocolSettings,
        regions: Arc<RegionAllocator>,
        staging: [StagingPool; 2],
    ) -> Self {
        let (requests, queues, arena, failure) = Default::default();
        Self {
            context: ProtocolContext {
                transport,
                requests,
                queues,
                regions,
                arena,
                settings,
                failure,
            },
            matcher: Matcher::default(),
            flow_control: FlowControl::new(settings.unexpected_limit),
            detector: DeadlockDetector::default(),
            sender: RendezvousSender::default(),
            receiver: RendezvousReceiver::default(),
            movers: PayloadMovers {
                transfers: BulkTransfers::new(staging),
                copies: SharedCopies::default(),
            },
            packed: PackedAccesses::default(),
            vectored: VectoredAccesses::default(),
            windows: WindowTable::default(),
            reconnect_requests: Vec::new(),
            is_closing: false,
        }
    }

    #[inline(always)]
    pub(crate) fn transport(&self) -> &T {
        &self.context.transport
    }

    #[inline(always)]
    pub(crate) fn transport_mut(&mut self) -> &mut T {
        &mut self.context.transport
    }

    #[inline(always)]
    pub(crate) fn requests(&self) -> &RequestTable {
        &self.context.requests
    }

    #[inline(always)]
    pub(crate) fn requests_mut(&mut self) -> &mut RequestTable {
        &mut self.context.requests
    }

    #[inline(always)]
    pub(crate) fn send_queues(&self) -> &SendQueues {
        &self.context.queues
    }

    #[inline(always)]
    pub(crate) fn matcher(&self) -> &Matcher {
        &self.matcher
    }

    #[inline(always)]
    pub(crate) fn flow_control(&self) -> &FlowControl {
        &self.flow_control
    }

    #[inline(always)]
    pub(crate) fn windows(&self) -> &WindowTable {
        &self.windows
    }

    pub(crate) fn windows_mut(&mut self) -> &mut WindowTable {
        &mut self.windows
    }

    #[inline(always)]
    pub(crate) fn detector_mut(&mut self) -> &mut DeadlockDetector {
        &mut self.detector
    }

    pub(crate) fn detector(&self) -> &DeadlockDetector {
        &self.detector
    }

    pub(crate) fn regions(&self) -> &Arc<RegionAllocator> {
        &self.context.regions
    }

    pub(crate) fn arena(&self) -> Option<&ArenaRegion> {
        self.context.arena.as_ref()
    }

    pub(crate) fn set_arena(&mut self, arena: Option<ArenaRegion>) {
        self.context.arena = arena;
    }

    pub(crate) fn settings(&self) -> ProtocolSettings {
        self.context.settings
    }

    /// Why the endpoint as a whole has failed.
    #[inline(always)]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.context.failure.as_ref()
    }

    pub(crate) fn set_failure(&mut self, failure: Error) {
        self.context.failure = Some(failure);
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// The send path, and the window table that is disjoint from it.
    #[inline(always)]
    fn split_send_path(&mut self) -> (SendPath<'_, T>, &mut WindowTable) {
        let Self { context, movers, sender, windows, .. } = self;
        (SendPath { context, transfers: &mut movers.transfers, rendezvous: sender }, windows)
    }

    /// Whether [`make_progress`](Self::make_progress) has nothing to do, and no probe is unsent.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.context.queues.is_empty()
            & !self.context.requests.has_actions()
            & self.movers.transfers.is_idle()
            & self.movers.copies.is_idle()
            & self.packed.is_idle()
            & self.sender.is_idle()
            & self.receiver.is_idle()
            & !self.windows.has_revocations()
            & !self.detector.has_unsent_probes()
            && !self.context.transport.has_ready_work()
    }

    /// Whether a transfer has fragments that are still to be staged.
    pub(crate) fn has_unstaged_data(&self) -> bool {
        !self.movers.transfers.is_idle()
    }

    /// Advances everything that waits for no message. Returns whether anything happened.
    pub(crate) fn make_progress(&mut self) -> bool {
        self.handle_work_completions()
            | self.context.flush_queues(|requests, peer, position, message| {
                self.sender.defer_payload(requests, peer, position, message);
            })
            | self.sender.send_deferred_payloads(&mut self.context)
            | self.movers.transfers.make_progress(&mut self.context)
            | self
                .packed
                .post_fragments(&mut self.context, self.movers.transfers.inbound_pool_mut())
            | self.copy_next_chunk()
            | self.receiver.read_stalled_payload(&mut self.context, &mut self.movers.copies)
            | self.run_completion_actions()
            | self.windows.complete_revocations(&mut self.context)
    }

    /// Has the next progress steps read all that senders on this node have not copied yet.
    pub(crate) fn expire_stall_timeouts(&mut self) {
        self.receiver.expire_stall_timeouts();
    }

    /// Returns whether there were any.
    pub(crate) fn handle_work_completions(&mut self) -> bool {
        let mut has_completions = false;
        while let Some(completion) = self.context.transport.next_payload_completion() {
            has_completions = true;
            let Self { context, receiver, movers, vectored, .. } = self;
            if let Some(id) = VectoredId::decode(completion.receive_id.into()) {
                let failed_list = vectored.handle_payload_completion(context, id, completion);
                self.repeat_ranges(failed_list);
            } else {
                receiver.handle_payload_completion(context, &mut movers.copies, completion);
            }
        }
        while let Some(WorkCompletion { request, status, value }) =
            self.context.transport.next_work_completion()
        {
            has_completions = true;
            match request {
                WorkRequest::Transfer { id, local_offset, .. } => {
                    let (transfers, id) = (&mut self.movers.transfers, TransferId(id));
                    let status = transfers.import_destination(&self.context, id, status);
                    if let Some(completion) = transfers.complete_fragment(id, local_offset, status)
                    {
                        self.handle_transfer_completion(&completion);
                    }
                }
                WorkRequest::Packed { id, .. } => {
                    let transfers = &mut self.movers.transfers;
                    let list =
                        self.packed.complete_fragment(transfers.inbound_pool_mut(), id, status);
                    rma::complete_packed_access(&mut self.context, transfers, list, status);
                }
                WorkRequest::Atomic { id, peer, .. } => {
                    rma::complete_with_value(
                        &mut self.context,
                        OperationId(id as u32),
                        peer,
                        status,
                        value,
                    );
                }
                WorkRequest::Revoke { id, .. } => self.windows.release_reference(WindowId(id)),
                WorkRequest::Deregister(range) => self.context.regions.reuse_range(range),
            }
        }
        has_completions
    }

    /// Repeats a vectored access that has failed, if there is one, range by range.
    fn repeat_ranges(&mut self, failed_list: Option<RangeList>) {
        if let Some(list) = failed_list {
            rma::start_heap_ranges(&mut self.split_send_path().0, list);
        }
    }

    fn handle_transfer_completion(&mut self, completion: &TransferCompletion) {
        let Self { context, receiver, movers, .. } = self;
        match completion.owner {
            TransferOwner::Receive { receive, request, .. } => {
                receiver.handle_chunk_fetched(
                    context,
                    &mut movers.copies,
                    receive,
                    request,
                    completion,
                );
            }
            TransferOwner::Access(request) => {
                rma::complete_access(context, request, completion.peer, completion.status);
            }
            TransferOwner::Send { .. } => unreachable!("a send removes its own transfer"),
        }
    }

    fn copy_next_chunk(&mut self) -> bool {
        let Self { context, sender, receiver, movers, .. } = self;
        match movers.copies.copy_next_chunk(&mut context.transport) {
            CopyProgress::Idle => return false,
            CopyProgress::CopiedChunk => {}
            CopyProgress::Complete { role: CopyRole::Receiver { receive, .. }, status } => {
                receiver.send_fin(context, &mut movers.copies, receive, status);
            }
            CopyProgress::Complete { role: CopyRole::Sender { send, receive_id, .. }, status } => {
                sender.finish_copy(context, &mut movers.transfers, send, receive_id, status);
            }
        }
        true
    }

    fn run_completion_actions(&mut self) -> bool {
        let has_actions = self.context.requests.has_actions();
        while let Some(action) = self.context.requests.pop_action() {
            match action {
                CompletionAction::ReleaseWindow(window, kind) => {
                    kind.inspect(|&kind| self.windows.record_access(window, kind));
                    self.windows.release_reference(window);
                }
                CompletionAction::SendNotification(request, tag) => {
                    let target = self.context.requests.get_status_mut(request).source;
                    let peer =
                        self.context.transport.find_index(target).ok_or(Error::NoSuchPeer(target));
                    let mut path = self.split_send_path().0;
                    let started =
                        peer.and_then(|peer| path.start_send(peer, tag, SendBuffer::EMPTY));
                    self.context.requests.link_part(request, started);
                }
            }
        }
        has_actions
    }

    pub(crate) fn shrink_staging(&mut self) {
        self.movers.transfers.shrink_staging();
    }

    /// Has the engines deregister the regions whose pages have been freed.
    pub(crate) fn deregister_retired_regions(&mut self) {
        for range in self.context.regions.take_retired_ranges() {
            self.context.transport.post_work(WorkRequest::Deregister(range));
        }
        while let Some(range) =
            self.context.arena.as_mut().and_then(ArenaRegion::take_retired_range)
        {
            self.context.transport.post_work(WorkRequest::Deregister(range));
        }
    }

    pub(crate) fn evict_from_fast_ring(&mut self, peer: PeerIndex) {
        self.context.send_control(peer, Control::Evict {});
    }

    pub(crate) fn send_reconnect_request(
        &mut self,
        peer: PeerIndex,
        initiator: EndpointId,
        attempt: u64,
    ) {
        let (node, job, number) = (initiator.node.0, initiator.job.0, initiator.number.0.into());
        self.context.send_control(peer, Control::Reconnect { node, job, number, attempt });
    }

    pub(crate) fn has_reconnect_requests(&self) -> bool {
        !self.reconnect_requests.is_empty()
    }

    pub(crate) fn reconnect_requests_mut(&mut self) -> &mut Vec<ReconnectRequest> {
        &mut self.reconnect_requests
    }

    /// Starts a deadlock probe if this endpoint `is_waiting` while its paused senders are stalled.
    pub(crate) fn check_paused_senders(&mut self, is_waiting: bool) {
        if self.flow_control.check_for_stall(&mut self.context, is_waiting) {
            self.detector.start_probe(&self.context.requests);
        }
    }

    /// Sends the unsent deadlock probes. `rank_count` is zero in an open job, and `straggler` is
    /// the rank that the node barrier waits for.
    pub(crate) fn send_probes(&mut self, rank_count: usize, straggler: Option<PeerIndex>) {
        // While any other rank can still send, a receive from any source may yet be matched.
        let paused = self.flow_control.paused_senders();
        let wildcard_senders =
            if rank_count > 0 && paused.len() + 1 >= rank_count { paused } else { &[] };
        self.detector.send_probes(&mut self.context, straggler, wildcard_senders);
    }

    /// Fails all that depends on the peer with `error`, each request as soon as no engine accesses
    /// its buffer. Returns whether messages to the peer may have been lost.
    pub(crate) fn fail_peer(
        &mut self,
        peer: PeerIndex,
        departure: &Arc<Departure>,
        error: &Error,
    ) -> bool {
        let Self { context, movers, .. } = self;
        self.flow_control.fail_peer(context, peer);
        self.detector.fail_peer(peer);
        let has_unacked_messages = context.transport.fail_peer(peer, departure);
        for message in context.queues.fail_peer(peer) {
            if let Some(request) = message.request {
                // A rendezvous keeps its result even if its last message cannot be sent.
                let result =
                    if Control::is_final(&message.header) { Ok(()) } else { Err(error.clone()) };
                context.requests.complete_part(request, result);
            }
        }
        for request in self.packed.fail_peer(peer) {
            context.requests.complete_part(request, Err(error.clone()));
        }
        self.vectored.fail_peer(context, peer, error);
        movers.copies.fail_peer(peer);
        let aborted_transfers = movers.transfers.fail_peer(peer);
        self.sender.fail_peer(context, &mut movers.transfers, peer, error);
        self.receiver.fail_peer(context, &mut movers.copies, peer, error);
        aborted_transfers.iter().for_each(|completion| self.handle_transfer_completion(completion));
        self.fail_receives_from(Source::Peer(departure.peer), error);
        self.context.requests.fail_peer(peer, error);
        // A peer that closed has declined them, or only its ACK is missing.
        has_unacked_messages && departure.ending != Ending::Left
    }

    /// Drops the messages of a failed peer, whose index may then be reused. A claimed message
    /// fails with `error` when it is received.
    pub(crate) fn forget_peer(&mut self, peer: PeerIndex, error: &Error) {
        if self.flow_control.has_messages_from(peer) {
            for message in self.matcher.forget_peer(peer, error) {
                self.drop_message(message, FinStatus::Declined);
            }
        }
        self.flow_control.forget_peer(peer);
        self.detector.fail_peer(peer);
    }

    /// Stops direct accesses to the windows in regions, and returns their keys.
    pub(crate) fn unpublish_windows(&mut self) -> Vec<WindowKey> {
        self.windows.unpublish_all_windows(&mut self.context.transport)
    }

    /// Whether another node may be reading this endpoint's memory.
    pub(crate) fn has_exposed_memory(&self) -> bool {
        !(self.sender.is_empty()
            && self.movers.transfers.is_empty()
            && self.packed.is_empty()
            && self.windows.is_empty())
    }

    /// Cancels receives, declines every message that has not been received, and revokes windows.
    pub(crate) fn start_close(&mut self) {
        self.is_closing = true;
        for request in
            self.context.requests.list_by_state(|state| matches!(state, RequestState::Posted(..)))
        {
            self.fail_receive(request, Error::Cancelled);
        }
        for message in self.matcher.take_all_messages() {
            self.drop_message(message, FinStatus::Declined);
        }
        self.windows.revoke_all(&mut self.context);
    }

    /// Starts to close by dropping every request and window with no result.
    pub(crate) fn discard_operations(&mut self) {
        self.is_closing = true;
        self.context.transport.withdraw_heap();
        self.movers.transfers.discard_all_transfers(self.context.arena.as_ref());
        self.sender.discard_sends(self.context.arena.as_ref());
        self.matcher.discard_receives();
        (self.receiver, self.movers.copies, self.vectored, self.windows) = Default::default();
        (self.context.queues, self.context.requests, self.packed) = Default::default();
    }

    /// Continues the accesses to revoked windows on the heap without their memory: a get from a
    /// copy, and a put into a scratch buffer. A vectored access is aborted.
    pub(crate) fn detach_revoked_windows(&mut self, is_selected: impl Fn(WindowId) -> bool) {
        let mut scratch_buffers = FxHashMap::default();
        for (request, window) in self.context.requests.list_window_users() {
            if !self.windows.is_revoked(window) || !is_selected(window) {
                continue;
            }
            self.windows.release_reference(window);
            if let RequestState::Vectored(key) = self.context.requests.get_state(request) {
                self.context.requests.set_target(request, CompletionTarget::Detached(Box::new(())));
                self.vectored.abort_access(&mut self.context, key, Error::Cancelled);
            } else if !self.continue_from_copy(request) {
                let requests = &mut self.context.requests;
                let (scratch, buffer) =
                    InFlightBuffer::new_mut(vec![0u8; requests.get_buffer(request).len()]);
                requests.set_buffer(request, buffer);
                requests.set_target(
                    request,
                    CompletionTarget::Detached(Box::new(scratch.into_inner())),
                );
                scratch_buffers.insert(request, buffer);
            }
        }
        let get_scratch = |request| scratch_buffers.get(&request).copied();
        self.receiver.replace_buffers(&mut self.context.transport, get_scratch);
        self.movers.transfers.replace_destinations(get_scratch);
    }

    /// Detaches a send from its caller, and from its buffer by a copy. Returns false if `request`
    /// is no send that still reads its buffer.
    fn continue_from_copy(&mut self, request: OperationId) -> bool {
        let ProtocolContext { transport, requests, queues, arena, .. } = &mut self.context;
        let copy = match requests.get_state(request) {
            RequestState::Queued(peer, position) => {
                let message = queues.get_mut(peer, position).expect("the request's queued message");
                let (copy, data) = InFlightBuffer::new(message.data.to_vec());
                message.data = data;
                copy
            }
            RequestState::Rendezvous(peer, send) => {
                // The RTS may have given the receiver the address of the buffer.
                if transport.can_map(peer) {
                    transport.withdraw_heap();
                }
                let (copy, data) = InFlightBuffer::new(self.sender.get_data(send).to_vec());
                let PayloadMovers { transfers, copies } = &mut self.movers;
                self.sender.replace_data(transport, queues, arena.as_ref(), transfers, send, data);
                copies.leave_copy(send);
                copy
            }
            _ => return false,
        };
        requests.set_target(request, CompletionTarget::Detached(Box::new(copy.into_inner())));
        true
    }
}
