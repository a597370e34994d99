//! The messages that two endpoints exchange. Each pair's messages arrive once and in order.
//!
//! ```text
//! small            EAGER ->
//! synchronous      RTS with the payload ->   <- Fin
//! from a region    RTS with its offset ->    (the receiver reads it)   <- Fin
//! from the heap    RTS ->   <- Cts   Chunk ->   <- ChunkAck   ...   Chunk ->   <- Fin
//! pushed           RTS FRAGMENT ... ->       (to another node; <- Fin only if synchronous)
//! to another node  RTS with a chunk ->   <- Cts, ChunkAck   Chunk ->   ...   <- Fin
//! into a region    RTS ->   <- CopyRequest   (both copy, on one node)   CopyDone -> or <- Fin
//! heap to region   RTS ->   <- CopyOffer   (the sender copies, on one node)   CopyDone ->
//! stalled sender   RTS with its address ->   <- Cts   (the receiver reads the heap)   <- Fin
//! on a socket      RTS ->   <- StreamCts   payload ->   <- Fin   (or RTS and payload ->   <- Fin)
//! by reference     the same, but <- PayloadAck   CopyDone ->   (or, if it was changed, Chunk -> ...)
//! deferred         RTS ->   <- Resume   DEFERRED_PAYLOAD ->   <- Fin   (or as from the heap)
//! ```

use trunkline_proto::message::Header;
use trunkline_proto::shm::OperationStatus;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::pattern::Envelope;
use crate::{Channel, Peer, SendTag, Status};

/// A whole message.
pub(super) const EAGER: u8 = 1;
/// A message's envelope and an [`Rts`].
pub(super) const RTS: u8 = 2;
// Kind 3 is the shared-memory transport's own.
/// The payload of the deferred message whose send id is in the tag.
pub(super) const DEFERRED_PAYLOAD: u8 = 4;
/// The next pushed bytes of the message whose send id is in the tag. The fragments of a message
/// directly follow its RTS.
pub(super) const FRAGMENT: u8 = 5;
/// The request of an array atomic: see `array_atomic`.
pub(super) const ARRAY_ATOMIC: u8 = 6;
/// The request of a vectored access: its id and its table of ranges. The tag is the window's key,
/// and the immediate is the stream of a get.
pub(super) const VECTORED: u8 = 7;

/// The send id of a message that is pushed, and whose sender expects no FIN.
pub(super) const COMPLETED_SEND_ID: u64 = u64::MAX;

const HAS_IMMEDIATE: u8 = 1;
/// The payload follows the RTS.
pub(super) const INLINE: u8 = 2;
/// The message would have been eager, had its sender not been paused.
pub(super) const DEFERRED: u8 = 4;
/// If the payload comes on a socket, the receiver needs the sender's confirmation that the buffer
/// was unchanged until then: see [`Control::PayloadAck`].
pub(super) const BY_REFERENCE: u8 = 8;
const CHANNEL_SHIFT: u32 = 4;

#[inline]
pub(super) fn build_header(kind: u8, tag: SendTag) -> Header {
    Header {
        kind,
        flags: tag.channel.0 << CHANNEL_SHIFT
            | if tag.immediate.is_some() { HAS_IMMEDIATE } else { 0 },
        tag: tag.tag,
        immediate: tag.immediate.unwrap_or(0),
        ..Header::default()
    }
}

#[inline]
pub(super) fn get_envelope(source: Peer, header: &Header) -> Envelope {
    Envelope { source, channel: Channel(header.flags >> CHANNEL_SHIFT), tag: header.tag }
}

/// Whether a pause holds back a message's payload. Collectives and one-sided access bound their
/// own.
#[inline]
pub(super) fn is_pausable(header: &Header) -> bool {
    header.flags >> CHANNEL_SHIFT < Channel::COLLECTIVE.0
}

/// The status that a receive reports for an eager message or an RTS.
#[inline]
pub(super) fn get_status(source: Peer, header: &Header, payload: &[u8]) -> Status {
    let len = if header.kind == EAGER { payload.len() } else { Rts::parse(payload).0.len as usize };
    let immediate = (header.flags & HAS_IMMEDIATE != 0).then_some(header.immediate);
    Status { source, tag: header.tag, len, immediate }
}

/// Marks an `area_offset` as an address in the sender's heap.
pub(super) const HEAP_ADDRESS: u64 = 1 << 63;

/// Request to send: describes a message whose payload is moved separately.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Rts {
    pub(super) send_id: u64,
    pub(super) len: u64,
    /// The offset of the payload's start in the sender's area, or zero. On one node it may instead
    /// be the payload's virtual address, with [`HEAP_ADDRESS`] set.
    pub(super) area_offset: u64,
    /// The length of the payload if that follows in fragments, or zero.
    pub(super) pushed_len: u32,
    /// The length of the chunk at `area_offset`, or zero if the whole payload is there.
    pub(super) chunk_len: u32,
}

impl Rts {
    /// The RTS, and its inline payload.
    pub(super) fn parse(payload: &[u8]) -> (Self, &[u8]) {
        Self::read_from_prefix(payload).unwrap_or_default()
    }
}

/// How a receiver ends a rendezvous.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FinStatus {
    /// It has the requested bytes; `is_staged` if they passed through its staging.
    Received {
        is_staged: bool,
    },
    /// It dropped the message at the sender's request.
    Cancelled,
    /// It is closing.
    Declined,
    Failed(OperationStatus),
}

impl FinStatus {
    pub(super) fn from_status(status: OperationStatus, is_staged: bool) -> Self {
        if status == OperationStatus::Success {
            Self::Received { is_staged }
        } else {
            Self::Failed(status)
        }
    }

    pub(super) fn encode(self) -> u64 {
        match self {
            Self::Received { is_staged } => is_staged.into(),
            Self::Cancelled => 2,
            Self::Declined => 3,
            Self::Failed(status) => 4 + status as u64,
        }
    }

    pub(super) fn decode(word: u64) -> Self {
        match word {
            0 | 1 => Self::Received { is_staged: word == 1 },
            2 => Self::Cancelled,
            3 => Self::Declined,
            _ => Self::Failed(decode_status(word - 4)),
        }
    }
}

pub(super) fn decode_status(word: u64) -> OperationStatus {
    OperationStatus::try_read_from_bytes(&[word as u8]).unwrap_or(OperationStatus::Unknown)
}

/// The words of a control message that do not fit its header. They fit a ring's cell.
pub(super) type ControlWords = [u64; 4];

macro_rules! define_controls {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident),* },)*) => {
        /// A control message. `send_id` and `receive_id` are each side's id of a rendezvous.
        #[derive(Debug, Clone, Copy)]
        pub(super) enum Control {
            $($(#[$doc])* $name { $($field: u64),* },)*
        }

        impl Control {
            pub(super) fn encode(self) -> (Header, ControlWords) {
                let (kind, fields): (u8, &[u64]) = match self {
                    $(Self::$name { $($field),* } => ($kind, &[$($field),*]),)*
                };
                let mut all_fields = [0; 6];
                all_fields[..fields.len()].copy_from_slice(fields);
                let [tag, immediate, words @ ..] = all_fields;
                (Header { kind, tag, immediate, ..Header::default() }, words)
            }

            pub(super) fn decode(header: &Header, payload: &[u8]) -> Option<Self> {
                let words = ControlWords::read_from_bytes(payload).ok()?;
                let mut fields = [header.tag, header.immediate].into_iter().chain(words);
                match header.kind {
                    $($kind => Some(Self::$name { $($field: fields.next()?),* }),)*
                    _ => None,
                }
            }
        }
    };
}

impl Control {
    pub(super) fn fin(send_id: u64, status: FinStatus) -> Self {
        Self::Fin { send_id, status: status.encode() }
    }

    /// Whether `header` is that of the last control message of a rendezvous, for which the peer
    /// waits.
    pub(super) fn is_final(header: &Header) -> bool {
        let control = Self::decode(header, ControlWords::default().as_bytes());
        matches!(
            control,
            Some(
                Self::Fin { .. }
                    | Self::CopyDone { .. }
                    | Self::SinkDone { .. }
                    | Self::SourceDone { .. }
            )
        )
    }
}

define_controls! {
    /// Clear to send: stage those of the first `len` bytes that the RTS has not offered.
    16 Cts { send_id, receive_id, len },
    /// `len` bytes, from `offset` in the message, are at `area_offset` in the sender's area.
    17 Chunk { receive_id, offset, area_offset, len },
    /// The chunk at `area_offset` has been read.
    18 ChunkAck { send_id, area_offset },
    /// The rendezvous has ended with a [`FinStatus`].
    19 Fin { send_id, status },
    /// Copy `len` bytes to `area_offset` in the receiver's area. `counters` is zero, or identifies
    /// the counters of a copy that both sides perform.
    20 CopyRequest { send_id, receive_id, area_offset, len, counters },
    /// The copy is complete, or has failed.
    21 CopyDone { receive_id, status },
    /// Drop the message unless it has matched.
    22 Cancel { send_id },
    /// Send bytes of a window on the heap.
    23 Get { request_id, key, offset, len },
    /// Apply an atomic in a window on the heap.
    24 Atomic { kind, key, offset, operand, expected, request_id },
    /// How a `Get` failed, or an atomic ended.
    25 Reply { request_id, status, value },
    /// Release the fast ring, as another sender has requested one.
    26 Evict {},
    /// No operation. In an inbox, it ends the use of a fast ring.
    27 Nop {},
    /// The receiver is over its `unexpected_limit`: defer payloads.
    28 Pause {},
    /// The receiver accepts payloads again.
    29 Resume {},
    /// A deadlock probe: forward it to each awaited peer.
    30 Probe { token, hop_count },
    /// A `Probe` has been read.
    31 ProbeAck {},
    /// Asks to start again with the endpoint that has this id. Another endpoint sends it on that
    /// one's behalf. `attempt` rises with each of its requests.
    64 Reconnect { node, job, number, attempt },
    /// Like `CopyRequest`, for whichever side first claims the whole copy in `counters`. A receiver
    /// that does sends a `Cts`.
    32 CopyOffer { send_id, receive_id, area_offset, len, counters },
    /// Write the first `len` bytes to direct connection `stream`. If that fails, a `Cts` follows.
    40 StreamCts { send_id, receive_id, len, stream },
    /// A payload that was written by reference has arrived. Answer with `CopyDone` if its buffer is
    /// still held, and otherwise as to a `Cts`.
    41 PayloadAck { send_id, receive_id, len },
    /// Write the payload of a vectored put to direct connection `stream`.
    42 VectoredCts { id, stream },
    /// The sink of a vectored access has its payload, or has aborted.
    43 SinkDone { id, is_success },
    /// The source of a vectored access confirms its payload, or has aborted.
    44 SourceDone { id, is_success },
}
