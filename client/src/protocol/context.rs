//! What every protocol uses: the transport, the request table, and ordered sending over both.

use std::sync::Arc;

use trunkline_proto::message::Header;
use zerocopy::IntoBytes;

use super::ids::{OperationId, QueuePosition};
use super::requests::{CompletionTarget, RequestTable};
use super::send_queue::{OutgoingMessage, SendQueues};
use super::wire::{
    COMPLETED_SEND_ID, Control, DEFERRED_PAYLOAD, EAGER, FinStatus, INLINE, RTS, is_pausable,
};
use crate::memory::{ArenaRegion, InFlightBuffer, RegionAllocator, SendBuffer};
use crate::transport::{Payload, PeerIndex, Transport};
use crate::{Error, Result, Status};

#[derive(Debug, Clone, Copy)]
pub(crate) struct ProtocolSettings {
    pub(crate) eager_bytes: usize,
    /// The longest payload that is sent with its RTS, and the length of a pushed fragment.
    pub(crate) inline_bytes: usize,
    pub(crate) chunk_bytes: usize,
    pub(crate) unexpected_limit: usize,
}

pub(super) struct ProtocolContext<T> {
    pub(super) transport: T,
    pub(super) requests: RequestTable,
    pub(super) queues: SendQueues,
    pub(super) regions: Arc<RegionAllocator>,
    pub(super) arena: Option<ArenaRegion>,
    pub(super) settings: ProtocolSettings,
    /// Why the endpoint as a whole has failed.
    pub(super) failure: Option<Error>,
}

/// Whether a message is eager, or an RTS with an inline payload.
#[inline]
fn has_inline_data(header: &Header) -> bool {
    header.kind == EAGER || header.kind == RTS && header.flags & INLINE != 0
}

impl<T: Transport> ProtocolContext<T> {
    /// The arena, if there is one and it suits a message of `len` bytes.
    pub(super) fn select_arena(&self, len: usize) -> Option<&ArenaRegion> {
        self.arena.as_ref().filter(|_| ArenaRegion::is_suitable(len))
    }

    /// Sends a control message now or later, unless the peer has failed.
    pub(super) fn send_control(&mut self, peer: PeerIndex, control: Control) {
        let (header, words) = control.encode();
        let message = OutgoingMessage::new(header, SendBuffer::EMPTY);
        self.send_message(peer, OutgoingMessage { words, word_count: words.len(), ..message });
    }

    /// Ends a rendezvous, unless its sender has completed it already.
    pub(super) fn send_fin(&mut self, peer: PeerIndex, send_id: u64, status: FinStatus) {
        if send_id != COMPLETED_SEND_ID {
            self.send_control(peer, Control::fin(send_id, status));
        }
    }

    /// Sends a message now or later, unless the peer has failed. Returns its position if queued.
    pub(super) fn send_message(
        &mut self,
        peer: PeerIndex,
        message: OutgoingMessage,
    ) -> Option<QueuePosition> {
        let is_written = !self.queues.has_messages(peer)
            && !self.must_defer(peer, &message.header)
            && self.try_write_message(peer, &message);
        (!is_written && self.transport.check_peer(peer).is_ok())
            .then(|| self.queues.push(peer, message))
    }

    /// Sends `message` with `bytes` as its data. A detached request keeps those while it is queued.
    pub(super) fn send_owned_data(
        &mut self,
        peer: PeerIndex,
        message: OutgoingMessage,
        bytes: Vec<u8>,
    ) {
        let (bytes, data) = InFlightBuffer::new(bytes);
        let request = self.requests.insert_in_progress(Status::default());
        self.requests.set_target(request, CompletionTarget::Detached(Box::new(bytes.into_inner())));
        let message = OutgoingMessage { data, request: Some(request), ..message };
        if self.send_message(peer, message).is_none() {
            self.requests.complete_part(request, Ok(()));
        }
    }

    /// Completes a part of `request` with `result`. If the last message of its rendezvous is still
    /// queued, the request also waits for that. Otherwise its caller could stop making calls, and
    /// leave the peer waiting.
    pub(super) fn complete_after_final_message(
        &mut self,
        peer: PeerIndex,
        request: OperationId,
        result: Result<()>,
    ) {
        if let Some(last) = self.queues.get_last_mut(peer)
            && last.request.is_none()
            && Control::is_final(&last.header)
        {
            last.request = Some(request);
            self.requests.add_part(request);
        }
        self.requests.complete_part(request, result);
    }

    /// Whether a message carries a payload that the peer does not accept now.
    #[inline]
    fn must_defer(&self, peer: PeerIndex, header: &Header) -> bool {
        has_inline_data(header) && is_pausable(header) && self.transport.is_paused_by(peer)
    }

    /// Writes the queued messages that now fit, and returns whether any did. `defer` converts one
    /// whose payload the peer does not accept.
    pub(super) fn flush_queues(
        &mut self,
        mut defer: impl FnMut(&mut RequestTable, PeerIndex, QueuePosition, &mut OutgoingMessage),
    ) -> bool {
        let (mut index, mut has_written) = (0, false);
        while let Some((peer, position, mut message)) = self.queues.get_blocked_front(index) {
            if self.must_defer(peer, &message.header) {
                defer(&mut self.requests, peer, position, &mut message);
                *self.queues.get_mut(peer, position).expect("the front message") = message;
            }
            if !self.try_write_message(peer, &message) {
                index += 1;
                continue;
            }
            self.queues.remove(peer, position);
            has_written = true;
            if let Some(request) = message.request {
                self.requests.complete_part(request, Ok(()));
            }
        }
        has_written
    }

    #[inline(never)]
    fn try_write_message(&mut self, peer: PeerIndex, message: &OutgoingMessage) -> bool {
        let prefix = message.words[..message.word_count].as_bytes();
        self.try_write(peer, message.header, Payload { prefix, data: message.data })
    }

    /// Bypasses the queue. Returns false if there is no space, or the peer has ended.
    #[inline(always)]
    pub(super) fn try_write(
        &mut self,
        peer: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> bool {
        let Some(protocol) = self.transport.try_send(peer, header, payload) else { return false };
        if has_inline_data(&header) || header.kind == DEFERRED_PAYLOAD {
            self.transport.record_sent_message(protocol, payload.data.len());
        }
        true
    }
}
