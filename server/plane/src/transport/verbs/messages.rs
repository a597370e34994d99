//! The kinds of sends on a frame lane: frames, and the transport's own control messages.

use smallvec::SmallVec;
use trunkline_proto::Malformed;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Immediate data holds the [`SendKind`] in this many low bits, and the count of consumed eager
/// RDMA slots above them.
pub const KIND_BITS: u32 = 4;

/// The message type of a send on a frame lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendKind {
    Frame,
    /// A [`RingAssignment`](super::eager::RingAssignment).
    Assign,
    Revoke,
    Release,
    /// Carries only the consumed count.
    Credit,
    /// The bulk lane with this `u32` id is closed.
    LaneClosed,
    /// A [`LaneSpeed`].
    LaneSpeed,
    /// Asks for an `Echo` on the frame lane with this `u32` index.
    EchoRequest,
    Echo,
}

impl SendKind {
    pub fn encode_immediate(self, consumed_count: u32) -> u32 {
        consumed_count << KIND_BITS | self as u32
    }

    /// Decodes immediate data into the kind and the low bits of the consumed count.
    #[inline]
    pub fn parse(immediate: u32) -> Result<(Self, u32), Malformed> {
        use SendKind::*;
        const KINDS: [SendKind; 9] =
            [Frame, Assign, Revoke, Release, Credit, LaneClosed, LaneSpeed, EchoRequest, Echo];
        let code = immediate % (1 << KIND_BITS);
        let kind = KINDS.get(code as usize).ok_or(Malformed::new("the kind of a send", code))?;
        Ok((*kind, immediate >> KIND_BITS))
    }
}

/// The speed that the sender has measured for its writes on a bulk lane.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct LaneSpeed {
    pub bytes_per_second: u64,
    pub lane_id: u32,
}

#[derive(Clone)]
pub struct ControlMessage {
    pub kind: SendKind,
    /// The index of the frame lane that carries it.
    pub lane: usize,
    pub body: SmallVec<[u8; 24]>,
}

impl ControlMessage {
    /// A message for the first lane.
    pub fn new(kind: SendKind, body: &(impl IntoBytes + Immutable)) -> Self {
        Self { kind, lane: 0, body: body.as_bytes().into() }
    }

    pub fn decode_body<T: FromBytes>(&self) -> Result<T, Malformed> {
        T::read_from_bytes(&self.body)
            .map_err(|_| Malformed::new("the length of a control message", self.body.len()))
    }
}
