//! The part of the transport interface that streams large payloads between two callers' buffers.

use trunkline_proto::message::Header;

use super::interface::Payload;
use super::peer_map::PeerIndex;
use crate::memory::{BufferList, RecvBuffer, SendBuffer};

/// Identifies a direct connection at both of its ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamId(pub(crate) u64);

/// The payload of a rendezvous send or of a vectored access.
#[derive(Debug)]
pub(crate) struct OutgoingPayload {
    pub(crate) send_id: u32,
    pub(crate) data: BufferList<SendBuffer>,
    /// Whether the kernel may keep references to its pages. The receiver then gets any later change
    /// to them, also after the payload has been cancelled or replaced.
    pub(crate) is_by_reference: bool,
}

/// The destination of a rendezvous receive or of a vectored access.
#[derive(Debug)]
pub(crate) struct IncomingPayload {
    pub(crate) receive_id: u32,
    pub(crate) buffers: BufferList<RecvBuffer>,
}

/// How an expected payload will arrive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PayloadArrival {
    /// It follows the message that is being handled.
    Attached,
    /// The sender must be asked to write it to this stream.
    OnRequest(StreamId),
}

impl PayloadArrival {
    pub(crate) fn get_stream(self) -> Option<StreamId> {
        match self {
            Self::Attached => None,
            Self::OnRequest(stream) => Some(stream),
        }
    }
}

/// The end of an expected payload. Its buffer is not accessed again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PayloadCompletion {
    pub(crate) peer: PeerIndex,
    pub(crate) receive_id: u32,
    /// If false, the stream has failed, and the payload must be requested in another way.
    pub(crate) has_arrived: bool,
}

/// Unlike messages, payloads are not replayed: the receiver learns of a stream's failure, and the
/// sender still has its buffer. The default methods are those of a transport without streams.
#[allow(unused_variables, reason = "the default methods name their parameters")]
pub(crate) trait PayloadStreams {
    fn has_stream(&self, peer: PeerIndex) -> bool {
        false
    }

    /// The stream's round-trip time, as a multiple of that within a rack. It is at least 1.
    fn get_stream_scale(&self, peer: PeerIndex) -> usize {
        1
    }

    /// Lets the next `count` messages wait for the one after them, which follows at once.
    fn cork_messages(&mut self, peer: PeerIndex, count: usize) {}

    /// While it `is_allowed`, a message may wait for a later one or for the next poll. If there is
    /// neither, the kernel sends it within 200 ms.
    fn set_delay_allowed(&mut self, peer: PeerIndex, is_allowed: bool) {}

    /// Sends a message with `attached` right behind it, if that is likely to save a round trip.
    /// The receiver drops the payload unless it [expects](Self::expect_payload) it while it handles
    /// the message, which is certain if `is_expected`. Returns whether the message was sent.
    fn try_send_attached(
        &mut self,
        peer: PeerIndex,
        message: (Header, Payload<'_>),
        attached: OutgoingPayload,
        is_expected: bool,
    ) -> bool {
        false
    }

    /// Directs the payload of the peer's send `send_id` to `incoming`, unless there is no stream.
    /// One [`PayloadCompletion`] follows.
    fn expect_payload(
        &mut self,
        peer: PeerIndex,
        send_id: u32,
        incoming: IncomingPayload,
    ) -> Option<PayloadArrival> {
        None
    }

    /// Writes a requested payload for the peer's receive `receive_id`, unless `stream` has failed.
    fn send_payload(
        &mut self,
        peer: PeerIndex,
        stream: StreamId,
        receive_id: u32,
        outgoing: OutgoingPayload,
    ) {
    }

    /// Stops reading the buffer of send `send_id`. If it is being written, its stream fails.
    fn cancel_outgoing(&mut self, peer: PeerIndex, send_id: u32) {}

    /// Stops writing the buffer of receive `receive_id`, which then has no completion.
    fn cancel_incoming(&mut self, peer: PeerIndex, receive_id: u32) {}

    /// Drops the payload of receive `receive_id`, whose id is never reused, and keeps the stream.
    fn discard_incoming(&mut self, peer: PeerIndex, receive_id: u32) {}

    /// Continues a payload, if it is being sent, from a copy of its buffer.
    fn replace_outgoing(&mut self, peer: PeerIndex, send_id: u32, copy: SendBuffer) {}

    /// Continues a payload, if it is expected, into another buffer of the same length.
    fn replace_incoming(&mut self, peer: PeerIndex, receive_id: u32, scratch: RecvBuffer) {}

    fn next_payload_completion(&mut self) -> Option<PayloadCompletion> {
        None
    }
}
