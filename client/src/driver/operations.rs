//! Starts operations, after resolving their peers, and collects their results.

use std::time::Duration;

use trunkline_proto::address::Address;
use trunkline_proto::atomic::Atomic;
use trunkline_proto::limits::MAX_EAGER_BYTES;

use super::Driver;
use crate::memory::{ArrayAtomic, RecvBuffer, SendBuffer, WindowBuffer};
use crate::protocol::{
    ClaimId, Completion, CompletionTarget, Envelope, Handle, LocalBuffer, MessageOrigin,
    OperationId, Pattern, Started, UserData, WindowAccess, WindowId, receive_in_place,
};
use crate::transport::{PeerIndex, Receipt, Transport};
use crate::{AccessError, Error, Peer, RecvTag, Result, SendTag, Source, Status};

/// How long a cancelled operation may take to end before [`Driver::force_cancel`] is called.
pub const CANCEL_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// One range of a put or a get.
#[derive(Debug, Clone, Copy)]
pub struct AccessRange<B> {
    /// Its offset in the window, in bytes.
    pub offset: u64,
    /// The caller's memory for it.
    pub buffer: B,
}

/// Peers.
impl Driver {
    /// The peer at `address`. It costs no traffic until something is sent to it or awaited from it.
    /// A ranked job's ranks reach only each other.
    pub fn connect(&mut self, address: &Address) -> Result<Peer> {
        self.check_usable()?;
        let router = self.stack.transport_mut();
        router.resolve_address(address).map(|index| router.get_peer(index))
    }

    /// The address of a peer.
    pub fn get_peer_address(&mut self, peer: Peer) -> Result<Address> {
        let router = self.stack.transport_mut();
        router.resolve_peer(peer).map(|index| router.peers().get_address(index))
    }

    /// The index of `peer`, unless this endpoint has failed or has no such peer.
    #[inline(always)]
    fn find_destination(&mut self, peer: Peer) -> Option<PeerIndex> {
        if self.is_forked() || self.stack.failure().is_some() {
            return None;
        }
        self.stack.transport_mut().resolve_destination(peer)
    }
}

/// Sends.
impl Driver {
    /// Starts to send `data`. A small message is usually complete at once.
    #[inline(always)]
    pub fn start_send(&mut self, to: Peer, tag: SendTag, data: SendBuffer) -> Result<Started> {
        match self.try_send_eager(to, tag, data) {
            Some(status) => Ok(Started::Done(status)),
            None => self.start_pending_send(to, tag, data).map(Started::Pending),
        }
    }

    /// The first half of [`start_send`](Self::start_send), for callers that keep its result in
    /// registers too. Reading back a structure that was just stored waits for all earlier stores,
    /// and so for the last message's cache line.
    #[inline(always)]
    pub fn try_send_eager(&mut self, to: Peer, tag: SendTag, data: SendBuffer) -> Option<Status> {
        let index = self.find_destination(to)?;
        self.stack.try_send(index, tag, data).then(|| Status::for_send(to, tag, data.len()))
    }

    /// The second half, for a message that the first has not sent.
    #[inline(never)]
    pub fn start_pending_send(
        &mut self,
        to: Peer,
        tag: SendTag,
        data: SendBuffer,
    ) -> Result<OperationId> {
        self.check_usable()?;
        let index = self.stack.transport_mut().resolve_peer(to)?;
        self.stack.start_pending_send(index, tag, data)
    }

    /// Sends `data` now, whatever the node's eager limit, or else makes progress and returns false.
    /// It must be at most [`MAX_EAGER_BYTES`] long, and is never synchronous.
    #[inline(always)]
    pub fn try_inject(&mut self, to: Peer, tag: SendTag, data: SendBuffer) -> Result<bool> {
        assert!(data.len() <= MAX_EAGER_BYTES);
        if self.find_destination(to).is_some_and(|index| self.stack.try_inject(index, tag, data)) {
            return Ok(true);
        }
        self.poll_for_send_space(to).map(|()| false)
    }

    #[inline(never)]
    fn poll_for_send_space(&mut self, to: Peer) -> Result<()> {
        self.check_usable()?;
        let index = self.stack.transport_mut().resolve_peer(to)?;
        self.stack.detector_mut().record_poll(Some(index));
        // Two endpoints that inject to each other would deadlock at `unexpected_limit` otherwise.
        self.run_as_waiter(Self::poll);
        self.stack.transport().check_peer(index)
    }

    /// A receipt for the next message to `peer`, or `None` if a complete send to it has arrived.
    pub fn request_receipt(&mut self, peer: Peer) -> Option<Receipt> {
        let index = self.stack.transport_mut().resolve_peer(peer).ok()?;
        let queued_count = self.stack.send_queues().count_messages(index);
        self.stack.transport_mut().service_mut().request_receipt(index, peer, queued_count)
    }

    /// Whether a message whose send is complete has arrived. Fails if it may never.
    pub fn has_arrived(&self, receipt: Receipt) -> Result<bool> {
        self.stack.transport().has_arrived(receipt)
    }

    /// Frees the buffer of a send from the heap that has not matched, by continuing from a copy.
    /// Returns whether it did; `id` is then invalid.
    pub(crate) fn detach_send(&mut self, id: OperationId) -> bool {
        self.stack.detach_send(id)
    }
}

/// Receives.
impl Driver {
    /// Starts to receive into `buffer`.
    #[inline(always)]
    pub fn start_recv(
        &mut self,
        from: Source,
        tag: RecvTag,
        buffer: RecvBuffer,
    ) -> Result<Started> {
        self.check_usable()?;
        self.release_dropped_handles();
        let pattern = Pattern::new(from, tag);
        if let Some(position) = self.stack.find_unexpected_message(pattern) {
            return self.stack.receive_unexpected_message(position, buffer);
        }
        // The next message of a fast ring needs no request, unless an earlier receive might match.
        if let Source::Peer(peer) = from
            && !self.stack.matcher().has_posted_receives()
            && let Some(status) = self.receive_queues.shm_mut().pop_fast_ring_if(peer, |record| {
                receive_in_place(pattern, buffer, peer, &record.header, record.payload)
            })
        {
            return Ok(Started::Done(status));
        }
        self.monitor_source(from)?;
        Ok(Started::Pending(self.stack.post_receive(pattern, buffer)))
    }

    /// Starts to receive a message of any length, in order with all other receives. Once its result
    /// has been collected, [`take_unsized_buffer`](Self::take_unsized_buffer) must be the next call.
    pub fn start_unsized_recv(&mut self, from: Source, tag: RecvTag) -> Result<OperationId> {
        self.check_usable()?;
        let pattern = Pattern::new(from, tag);
        if let Some(position) = self.stack.find_unexpected_message(pattern) {
            return Ok(self.stack.receive_unexpected_unsized(position));
        }
        self.monitor_source(from)?;
        let id = self.stack.post_receive(pattern, RecvBuffer::EMPTY);
        self.stack.requests_mut().mark_unsized(id);
        Ok(id)
    }

    /// The payload of the operation that had `id`, if that was an unsized receive.
    pub fn take_unsized_buffer(&mut self, id: OperationId) -> Option<Vec<u8>> {
        self.stack.requests_mut().take_unsized_buffer(id)
    }

    /// Matches posted receives with the messages that wait in fast rings. The next receive may then
    /// take its own message straight from there.
    #[inline(always)]
    pub(crate) fn match_posted_receives(&mut self) {
        if self.stack.matcher().has_posted_receives()
            && !self.is_forked()
            && self.receive_queues.shm().is_any_fast_ring_ready()
        {
            self.run_step_out_of_line();
        }
    }

    /// Ensures that the end of `source` is detected. Fails if it has been already.
    #[inline]
    fn monitor_source(&mut self, source: Source) -> Result<()> {
        let Source::Peer(peer) = source else {
            self.departures.record_wildcard_receive();
            return Ok(());
        };
        let router = self.stack.transport_mut();
        let index = router.resolve_peer(peer)?;
        router.service_mut().open_flow(index);
        router.check_peer(index)
    }

    /// Makes progress, and describes the message that a receive would take now, if there is one.
    pub fn probe(&mut self, from: Source, tag: RecvTag) -> Result<Option<Status>> {
        self.check_usable()?;
        if let Ok(Some(status)) = self.peek(from, tag) {
            return Ok(Some(status));
        }
        self.run_as_waiter(Self::poll);
        self.peek(from, tag)
    }

    /// Like [`probe`](Self::probe), without making progress.
    pub fn peek(&mut self, from: Source, tag: RecvTag) -> Result<Option<Status>> {
        if let Some(status) = self.find_unexpected_message(from, tag) {
            return Ok(Some(status));
        }
        self.check_usable()?;
        let index = match from {
            Source::Any => self.departures.check_wildcard_probe().map(|()| None),
            Source::Peer(peer) => self.stack.transport_mut().resolve_peer(peer).map(Some),
        };
        self.stack.detector_mut().record_poll(index?);
        self.monitor_source(from).map(|()| None)
    }

    #[inline]
    pub(crate) fn find_unexpected_message(&mut self, from: Source, tag: RecvTag) -> Option<Status> {
        let position = self.stack.find_unexpected_message(Pattern::new(from, tag))?;
        Some(self.stack.get_unexpected_status(position))
    }

    /// The envelopes of the unexpected messages after the one with `order`, which is advanced.
    pub(crate) fn list_unexpected_after(&self, order: &mut u64) -> impl Iterator<Item = Envelope> {
        self.stack.matcher().list_envelopes_after(order)
    }

    /// Removes the message that a probe has just described from matching.
    pub fn claim_message(&mut self, from: Source, tag: RecvTag) -> Option<ClaimId> {
        self.stack.claim_message(Pattern::new(from, tag))
    }

    /// Starts to receive a claimed message.
    pub fn start_recv_claimed(&mut self, claim: ClaimId, buffer: RecvBuffer) -> Result<Started> {
        self.check_usable()?;
        self.stack.receive_claimed_message(claim, buffer)
    }

    /// Drops a claimed message. Its send succeeds.
    pub fn discard_claimed_message(&mut self, claim: ClaimId) {
        self.stack.discard_claimed_message(claim);
    }

    #[inline]
    pub(crate) fn get_message_origin(&self, claim: ClaimId) -> MessageOrigin {
        self.stack.get_message_origin(claim)
    }

    /// Makes a received message unexpected again, before all that arrived after it.
    pub(crate) fn restore_message(&mut self, origin: MessageOrigin, payload: Vec<u8>) {
        self.stack.restore_message(origin, payload);
    }
}

/// One-sided access.
impl Driver {
    /// Lets the holders of the handle access `buffer`, which is in use until its
    /// [revocation](Self::start_revoke) is complete.
    pub fn expose_buffer(&mut self, buffer: WindowBuffer) -> Result<(WindowId, Handle)> {
        self.check_usable()?;
        self.stack.expose_buffer(buffer, self.session.address(), self.session.job_hash())
    }

    /// Like [`expose_buffer`](Self::expose_buffer), under a `key` that no other window has. Peers
    /// reach it [by that key](Self::get_keyed_handle), and this endpoint serves them. There may be
    /// any number of these. Its first byte has the offset `base_offset`.
    pub fn expose_with_key(
        &mut self,
        key: u64,
        base_offset: u64,
        buffer: WindowBuffer,
    ) -> WindowId {
        self.stack.windows_mut().expose_with_key(key, base_offset, buffer)
    }

    /// Makes a key only a hint: any [keyed](Self::expose_with_key) window that permits the whole
    /// access serves it. This is for windows whose offsets are virtual addresses.
    pub fn enable_key_fallback(&mut self) {
        self.stack.windows_mut().enable_key_fallback();
    }

    /// Records the accesses that this endpoint serves, until
    /// [`next_window_access`](Self::next_window_access) returns them.
    pub fn enable_access_log(&mut self) {
        self.stack.windows_mut().enable_access_log();
    }

    /// The earliest recorded access. This call makes no progress.
    #[inline]
    pub fn next_window_access(&mut self) -> Option<WindowAccess> {
        self.stack.windows_mut().pop_access()
    }

    /// The handle of a peer's [keyed](Self::expose_with_key) window. Only the peer checks accesses.
    pub fn get_keyed_handle(&mut self, peer: Peer, key: u64) -> Result<Handle> {
        Ok(Handle::for_key(self.get_peer_address(peer)?, self.session.job_hash(), key))
    }

    /// Refuses further accesses to a window. It completes when those in progress have ended.
    pub fn start_revoke(&mut self, window: WindowId) -> Result<Started> {
        if self.is_forked() {
            return Err(Error::Forked);
        }
        Ok(Started::Pending(self.stack.start_revoke(window)))
    }

    /// Stops the accesses that are still in progress in revoked windows on the heap from using their
    /// memory, so that it may be freed before a slow peer lets the revocations complete. A get
    /// continues from a copy. A put continues into a scratch buffer, and then fails. A batch
    /// on a direct connection fails.
    pub fn detach_revoked_windows(&mut self) {
        self.stack.detach_revoked_windows(|_| true);
    }

    /// Like [`detach_revoked_windows`](Self::detach_revoked_windows), for `window` only.
    pub fn detach_revoked_window(&mut self, window: WindowId) {
        self.stack.detach_revoked_windows(|other| other == window);
    }

    /// Starts to write ranges of a window. It completes when they are there. `notification`, if
    /// given, is then sent to the owner as an empty message.
    pub fn start_put(
        &mut self,
        handle: &Handle,
        ranges: &[AccessRange<SendBuffer>],
        notification: Option<SendTag>,
    ) -> Result<Started> {
        let owner = self.resolve_window_owner(handle)?;
        let ranges = ranges.iter().map(|range| (range.offset, LocalBuffer::Source(range.buffer)));
        self.stack.start_access(owner, handle, ranges, notification)
    }

    /// Starts to read ranges of a window; otherwise like [`start_put`](Self::start_put).
    pub fn start_get(
        &mut self,
        handle: &Handle,
        ranges: &[AccessRange<RecvBuffer>],
        notification: Option<SendTag>,
    ) -> Result<Started> {
        let owner = self.resolve_window_owner(handle)?;
        let ranges =
            ranges.iter().map(|range| (range.offset, LocalBuffer::Destination(range.buffer)));
        self.stack.start_access(owner, handle, ranges, notification)
    }

    /// Starts an atomic at `offset` bytes into a window. Its result is in [`Status::immediate`].
    pub fn start_atomic(
        &mut self,
        handle: &Handle,
        offset: u64,
        atomic: Atomic,
    ) -> Result<Started> {
        let owner = self.resolve_window_owner(handle)?;
        self.stack.start_atomic(owner, handle, offset, atomic)
    }

    /// Starts an atomic on the array at `offset` bytes into a window, whose owner applies it.
    /// `inputs` holds the operator's input arrays. `result` is empty, or receives the previous values.
    pub fn start_array_atomic(
        &mut self,
        handle: &Handle,
        offset: u64,
        atomic: ArrayAtomic,
        inputs: &[u8],
        result: RecvBuffer,
    ) -> Result<Started> {
        let owner = self.resolve_window_owner(handle)?;
        self.stack.start_array_atomic(owner, (handle, offset), atomic, inputs, result)
    }

    fn resolve_window_owner(&mut self, handle: &Handle) -> Result<PeerIndex> {
        self.check_usable()?;
        let (owner, router) =
            (handle.validate_owner(self.session.job_hash()), self.stack.transport_mut());
        let index = owner
            .and_then(|owner| router.resolve_address(&owner).ok())
            .ok_or(AccessError::Foreign)?;
        router.check_peer(index).map(|()| index)
    }
}

/// Results.
impl Driver {
    /// Asks that an operation fail with [`Error::Cancelled`]. A receive that has not matched and a
    /// send that waits for space do so at once; a send that waits for a match does once its receiver
    /// has made progress. Any other operation completes as usual.
    pub fn cancel(&mut self, id: OperationId) {
        if !self.is_forked() {
            self.stack.cancel_request(id);
        }
    }

    /// Like [`cancel`](Self::cancel), and also cancels the ranges of a put or a get that wait for the
    /// window's owner. It takes time in proportion to all operations in flight.
    pub fn start_cancel(&mut self, id: OperationId) {
        self.cancel(id);
        if !self.is_forked() && !self.is_complete(id) {
            self.stack.cancel_parts(id);
        }
    }

    /// Ends an operation that [`start_cancel`](Self::start_cancel) has not ended, with no help from its
    /// peer. It must not be a revocation.
    ///
    /// If this returns true, the operation continues without its buffer, and `id` is invalid.
    /// Otherwise it is complete, or its peer has been [disconnected](Self::start_disconnect).
    pub fn force_cancel(&mut self, id: OperationId) -> bool {
        if self.is_forked() || self.is_complete(id) {
            return false;
        }
        let is_detached = self.stack.detach_request(id);
        if !is_detached && !self.is_complete(id) {
            // It fails only if the peer or this endpoint has failed already.
            let _ = self.start_disconnect(self.stack.requests().get_peer(id));
        }
        is_detached
    }

    /// Whether an operation has succeeded or failed.
    #[inline]
    pub fn is_complete(&self, id: OperationId) -> bool {
        self.stack.requests().is_complete(id)
    }

    /// A count that changes whenever an operation completes.
    #[inline]
    pub fn completed_count(&self) -> u32 {
        self.stack.requests().completed_count()
    }

    /// Takes the result of a complete operation. Its id may then be reused.
    #[inline(always)]
    pub fn take_result(&mut self, id: OperationId) -> Option<Result<Status>> {
        self.stack.requests_mut().take_result(id)
    }

    /// Directs an operation's result to [`next_completion`](Self::next_completion). Its id is valid
    /// until then.
    #[inline(always)]
    pub fn report_completion(&mut self, id: OperationId, user_data: UserData) {
        self.stack.requests_mut().report_completion(id, user_data);
    }

    /// The earliest entry of the completion queue. This call makes no progress.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.stack.requests_mut().pop_completion()
    }

    /// The operations that are yet to appear in [`next_completion`](Self::next_completion).
    pub fn iterate_reported_operations(&self) -> impl Iterator<Item = (OperationId, UserData)> {
        self.stack.requests().iterate_reported_operations()
    }

    /// The entries of the request table, which bound the cost of
    /// [`iterate_reported_operations`](Self::iterate_reported_operations).
    pub fn request_capacity(&self) -> usize {
        self.stack.requests().capacity()
    }

    /// Adds `key` to [`pop_notification`](Self::pop_notification) when an operation completes.
    pub(crate) fn request_notification(&mut self, id: OperationId, key: usize) {
        self.stack.requests_mut().set_target(id, CompletionTarget::Notification(key));
    }

    pub(crate) fn pop_notification(&mut self) -> Option<usize> {
        self.stack.requests_mut().pop_notification()
    }
}
