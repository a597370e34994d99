//! The frames that two services exchange on a trunk. `docs/protocol.md` says what they mean.

mod record;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use self::record::{EndpointRef, Record, Token};
use crate::Malformed;

const _: () = assert!(cfg!(target_endian = "little"), "frames hold little-endian integers");

/// The most classes of frame sizes that a connection has.
pub const MAX_LANES: usize = 8;
/// The least that a connection's smallest class holds.
pub const MIN_FRAME_BYTES: usize = 64;
/// The least that a connection's largest class holds.
pub const MIN_LARGEST_FRAME_BYTES: usize = 1024;

/// Identifies one bulk write on its connection. The side that grants picks it.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(transparent)]
pub struct ChunkId(pub u32);

/// Where a bulk write goes. Only transports read it, and it never leaves the services.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Grant {
    /// The address of the first byte, as the granting adapter knows it.
    pub address: u64,
    /// The remote key.
    pub key: u32,
    /// The id of the connection's bulk lane to write on.
    pub bulk_lane: u32,
}

/// The length of a [`FrameHeader`].
pub const FRAME_HEADER_BYTES: usize = size_of::<FrameHeader>();

/// What starts every frame. [`Record`]s follow it, unaligned.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FrameHeader {
    /// Its sequence number among the frames of its connection, on whichever lane. It wraps.
    pub number: u32,
    /// Every frame before this one, in the other direction, has been processed.
    pub acknowledged: u32,
    /// The low half of the connection's epoch.
    pub epoch: u32,
    /// [`Self::ACK_REQUESTED`] and [`Self::URGENT`].
    pub flags: u16,
    /// The sender's factor for the in-flight limits of messages, which the receiver's inboxes follow.
    pub window_scale: u16,
    /// For each lane, how many unacknowledged frames the other side may have on it.
    pub credits: [u8; MAX_LANES],
}

impl FrameHeader {
    /// The frame counts against the in-flight limit, so it must be acknowledged soon.
    pub const ACK_REQUESTED: u16 = 1;
    /// The frame is to be acknowledged at once.
    pub const URGENT: u16 = 2;

    /// Splits a frame into its header and its records.
    #[inline]
    pub fn split(frame: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        Self::read_from_prefix(frame).map_err(|_| Malformed::new("a frame's length", frame.len()))
    }
}
