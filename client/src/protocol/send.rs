//! Selects the protocol of a send: eager or rendezvous.

use super::bulk::BulkTransfers;
use super::context::ProtocolContext;
use super::eager;
use super::ids::OperationId;
use super::rendezvous_send::RendezvousSender;
use super::requests::Started;
use crate::memory::SendBuffer;
use crate::transport::{PeerIndex, Transport};
use crate::{Result, SendTag, Status};

/// The components that a send uses.
pub(super) struct SendPath<'a, T> {
    pub(super) context: &'a mut ProtocolContext<T>,
    pub(super) transfers: &'a mut BulkTransfers,
    pub(super) rendezvous: &'a mut RendezvousSender,
}

impl<T: Transport> SendPath<'_, T> {
    pub(super) fn start_send(
        &mut self,
        peer: PeerIndex,
        tag: SendTag,
        data: SendBuffer,
    ) -> Result<Started> {
        if self.try_send(peer, tag, data) {
            let status = Status::for_send(self.context.transport.get_peer(peer), tag, data.len());
            return Ok(Started::Done(status));
        }
        self.start_pending_send(peer, tag, data).map(Started::Pending)
    }

    /// Returns whether the message was eager and has been written.
    #[inline(always)]
    pub(super) fn try_send(&mut self, peer: PeerIndex, tag: SendTag, data: SendBuffer) -> bool {
        self.is_eager(tag, data) && eager::try_send(self.context, peer, tag, data, false)
    }

    /// Starts a send that [`try_send`](Self::try_send) has not completed.
    pub(super) fn start_pending_send(
        &mut self,
        peer: PeerIndex,
        tag: SendTag,
        data: SendBuffer,
    ) -> Result<OperationId> {
        self.context.transport.check_peer(peer)?;
        let status = Status::for_send(self.context.transport.get_peer(peer), tag, data.len());
        if self.is_eager(tag, data) {
            return Ok(eager::enqueue_send(self.context, peer, tag, data, status));
        }
        self.rendezvous.start_send(self.context, self.transfers, peer, tag, data, status)
    }

    #[inline(always)]
    fn is_eager(&self, tag: SendTag, data: SendBuffer) -> bool {
        data.len() <= self.context.settings.eager_bytes && !tag.synchronous
    }
}
