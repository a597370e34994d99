//! Starts and cancels operations.

use trunkline_proto::address::Address;
use trunkline_proto::atomic::Atomic;

use super::ProtocolStack;
use crate::memory::{ArrayAtomic, RecvBuffer, SendBuffer, WindowBuffer};
use crate::protocol::bulk::LocalBuffer;
use crate::protocol::ids::{OperationId, WindowId};
use crate::protocol::pattern::Pattern;
use crate::protocol::requests::{CompletionTarget, RequestState, Started};
use crate::protocol::send::SendPath;
use crate::protocol::windows::Handle;
use crate::protocol::{array_atomic, eager, rma};
use crate::transport::{PeerIndex, Transport};
use crate::{Error, Result, SendTag, Source, Status};

/// The longest message that is injected to a receiver that has paused this endpoint. The caller
/// cannot leave a payload with this library, and an MPI library that retries would turn a
/// nonblocking send into a blocking one.
const MAX_UNPAUSED_BYTES: usize = 4096;

impl<T: Transport> ProtocolStack<T> {
    /// Returns whether the message was eager and has been written.
    #[inline(always)]
    pub(crate) fn try_send(&mut self, peer: PeerIndex, tag: SendTag, data: SendBuffer) -> bool {
        self.split_send_path().0.try_send(peer, tag, data)
    }

    /// Starts a send that [`try_send`](Self::try_send) has not completed.
    pub(crate) fn start_pending_send(
        &mut self,
        peer: PeerIndex,
        tag: SendTag,
        data: SendBuffer,
    ) -> Result<OperationId> {
        self.split_send_path().0.start_pending_send(peer, tag, data)
    }

    /// Writes an eager message whatever the eager limit. Returns false if there is no space.
    #[inline(always)]
    pub(crate) fn try_inject(&mut self, peer: PeerIndex, tag: SendTag, data: SendBuffer) -> bool {
        eager::try_send(&mut self.context, peer, tag, data, data.len() <= MAX_UNPAUSED_BYTES)
    }

    /// Posts a receive that matches no unexpected message.
    #[inline(always)]
    pub(crate) fn post_receive(&mut self, pattern: Pattern, buffer: RecvBuffer) -> OperationId {
        self.matcher.post_receive(pattern, |sequence| {
            self.context.requests.insert(
                RequestState::Posted(pattern, sequence),
                Status::default(),
                buffer,
            )
        })
    }

    /// Fails a receive, unless it has matched.
    pub(crate) fn fail_receive(&mut self, request: OperationId, error: Error) {
        if let RequestState::Posted(pattern, sequence) = self.context.requests.get_state(request) {
            self.matcher.remove_receive(pattern, sequence);
            self.context.requests.complete_part(request, Err(error));
        }
    }

    /// Fails the receives that were posted for exactly `source`.
    pub(crate) fn fail_receives_from(&mut self, source: Source, error: &Error) {
        if !self.matcher.has_posted_receives() {
            return;
        }
        let is_from_source =
            |state| matches!(state, RequestState::Posted(pattern, _) if pattern.source() == source);
        for request in self.context.requests.list_by_state(is_from_source) {
            self.fail_receive(request, error.clone());
        }
    }

    pub(crate) fn cancel_request(&mut self, request: OperationId) {
        let Self { context, sender, movers, vectored, .. } = self;
        match context.requests.get_state(request) {
            RequestState::Posted(..) => self.fail_receive(request, Error::Cancelled),
            RequestState::Queued(peer, position) => {
                context.queues.remove(peer, position);
                context.requests.complete_part(request, Err(Error::Cancelled));
            }
            RequestState::Rendezvous(_, send) => {
                sender.cancel_send(context, &mut movers.transfers, send)
            }
            RequestState::Vectored(key) => vectored.abort_access(context, key, Error::Cancelled),
            _ => {}
        }
    }

    /// Cancels the ranges of a put or a get that wait for the window's owner.
    pub(crate) fn cancel_parts(&mut self, access: OperationId) {
        for (part, parent) in self.context.requests.list_parts(access) {
            if self.detach_reply(part) {
                self.context.requests.complete_part(parent, Err(Error::Cancelled));
            } else {
                self.cancel_request(part);
            }
        }
    }

    /// Detaches `request`, or else as many of its parts as possible, from its buffer. Returns
    /// whether it detached `request` itself, which is then invalid.
    pub(crate) fn detach_request(&mut self, request: OperationId) -> bool {
        for (part, parent) in self.context.requests.list_parts(request) {
            if self.detach_send(part) {
                self.context.requests.complete_part(parent, Err(Error::Cancelled));
            }
        }
        self.detach_send(request) || self.detach_reply(request)
    }

    /// If `request` waits for a reply, has that dropped. Returns whether it did.
    fn detach_reply(&mut self, request: OperationId) -> bool {
        let requests = &mut self.context.requests;
        let is_waiting = matches!(requests.get_state(request), RequestState::AwaitingReply(_));
        if is_waiting {
            requests.set_buffer(request, RecvBuffer::EMPTY);
            requests.set_target(request, CompletionTarget::Detached(Box::new(())));
        }
        is_waiting
    }

    /// Frees the buffer of a send from the heap that has no CTS yet, by continuing from a copy.
    /// Returns whether it did; `request` is then invalid.
    #[cold]
    pub(crate) fn detach_send(&mut self, request: OperationId) -> bool {
        let RequestState::Rendezvous(_, send) = self.context.requests.get_state(request) else {
            return false;
        };
        !self.sender.has_cts(send)
            && !self.sender.is_in_region(send)
            && self.continue_from_copy(request)
    }

    /// Starts a put or a get of `ranges`, each with its offset in the window.
    pub(crate) fn start_access(
        &mut self,
        peer: PeerIndex,
        handle: &Handle,
        ranges: impl Iterator<Item = (u64, LocalBuffer)> + Clone,
        notification: Option<SendTag>,
    ) -> Result<Started> {
        let Self { context, movers, sender, packed, vectored, .. } = self;
        let path = &mut SendPath { context, transfers: &mut movers.transfers, rendezvous: sender };
        let request =
            rma::start_access(path, (packed, vectored), peer, handle, ranges, notification)?;
        self.run_completion_actions();
        self.context.requests.take_if_complete(request)
    }

    pub(crate) fn start_atomic(
        &mut self,
        peer: PeerIndex,
        handle: &Handle,
        offset: u64,
        atomic: Atomic,
    ) -> Result<Started> {
        rma::start_atomic(&mut self.context, peer, handle, offset, atomic)
    }

    pub(crate) fn start_array_atomic(
        &mut self,
        peer: PeerIndex,
        target: (&Handle, u64),
        atomic: ArrayAtomic,
        inputs: &[u8],
        result: RecvBuffer,
    ) -> Result<Started> {
        array_atomic::start_array_atomic(&mut self.context, peer, target, atomic, inputs, result)
    }

    pub(crate) fn expose_buffer(
        &mut self,
        buffer: WindowBuffer,
        owner: Address,
        job_hash: u64,
    ) -> Result<(WindowId, Handle)> {
        self.windows.expose_buffer(&mut self.context, buffer, owner, job_hash)
    }

    pub(crate) fn start_revoke(&mut self, window: WindowId) -> OperationId {
        self.windows.start_revoke(&mut self.context, window)
    }
}
