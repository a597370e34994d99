//! The frames of a direct connection: a header, at most one packed message, and then a payload.

use trunkline_proto::ids::SequenceNumber;
use trunkline_proto::limits::MAX_PAYLOAD_BYTES;
use trunkline_proto::message::packed_len;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const FRAME_HEADER_BYTES: usize = size_of::<FrameHeader>();
pub(super) const MAX_MESSAGE_BYTES: usize = packed_len(MAX_PAYLOAD_BYTES);

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct FrameHeader {
    /// A cumulative ACK: all messages before this one in the other direction have been handled.
    pub(super) acknowledged: SequenceNumber,
    /// The sequence number of the message.
    pub(super) sequence: SequenceNumber,
    /// The length of the packed message, or zero if there is none.
    pub(super) message_len: u16,
    /// Not zero if the ACK should be sent at once.
    pub(super) is_urgent: u16,
    /// The payload's send id if it is attached to a message, and otherwise its receive id.
    pub(super) payload_id: u32,
    pub(super) payload_len: u64,
}

impl FrameHeader {
    /// The header of a frame with nothing but an ACK.
    #[inline]
    pub(super) fn new(acknowledged: SequenceNumber) -> Self {
        let (message_len, is_urgent, payload_id, payload_len) = Default::default();
        let sequence = SequenceNumber(0);
        Self { acknowledged, sequence, message_len, is_urgent, payload_id, payload_len }
    }
}
