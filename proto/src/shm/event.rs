//! An engine's events for an endpoint.

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::entry::EntryHeader;
use super::queue::{Entry, MAX_ENTRY_WORDS};
use crate::Malformed;
use crate::ids::{FlowId, OperationId, SequenceNumber};

/// Why an endpoint can no longer be reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Ending {
    /// It closed, or its node does not know it.
    Left = 1,
    /// It ended without closing.
    Died,
    /// Its node cannot be reached.
    Lost,
}

impl Ending {
    /// The reason that comes with [`Lost`](Self::Lost) for an endpoint of another user.
    pub const OTHER_USER_REASON: &str = "it belongs to another user";
    /// The same for a peer that the endpoint itself has disconnected.
    pub const DISCONNECT_REASON: &str = "this endpoint has disconnected it";
}

/// How an operation ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum OperationStatus {
    /// It succeeded.
    Success,
    /// The other endpoint has ended. The flow's `FlowClosed` says why, before or after this.
    PeerUnavailable,
    /// The window has been revoked, or never was.
    NoWindow,
    /// The range extends outside the window or the regions.
    OutOfRange,
    /// The window may only be read.
    ReadOnly,
    /// An atomic's word is not aligned to its size.
    Misaligned,
    /// A service died while it applied an atomic, which may or may not have happened.
    Unknown,
    /// A service could not map or register the memory; its log says why.
    NoMemory,
    /// The engines cannot serve a packed transfer now. Each range needs a transfer of its own.
    NotPacked,
}

/// The factors by which a connection's bandwidth-delay product enlarges the in-flight limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WindowScale {
    /// For messages.
    pub messages: u8,
    /// For bulk data.
    pub bulk: u8,
}

impl WindowScale {
    /// The scale with which every connection and flow starts.
    pub const INITIAL: Self = Self { messages: 1, bulk: 1 };
    /// The largest factor.
    pub const MAX_FACTOR: u8 = 16;
}

/// An entry of a port's event queue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Event {
    /// Every message of the flow before `next` is in its receiver's memory.
    Acked { flow: FlowId, next: SequenceNumber },
    /// The flow has ended, and all that its remote endpoint sent is in the inbox already. The
    /// engine reads none of the flow's messages after this, and ignores further ones. `reason` may
    /// be empty, and is truncated if it is very long.
    FlowClosed { flow: FlowId, ending: Ending, reason: String },
    /// An operation has ended. `value` is an atomic's result.
    Completed { operation: OperationId, status: OperationStatus, value: u64 },
    /// The scale of the flow's connection has changed.
    WindowScaled { flow: FlowId, scale: WindowScale },
}

const ACKED: u8 = 1;
const FLOW_CLOSED: u8 = 2;
const COMPLETED: u8 = 3;
const WINDOW_SCALED: u8 = 9;

impl Entry for Event {
    #[inline]
    fn encode<T>(&self, write: impl FnOnce(&[u64]) -> T) -> T {
        match self {
            Self::Acked { flow, next } => {
                write(&[EntryHeader::pack(ACKED, 0, flow.0), next.0.into()])
            }
            Self::Completed { operation, status, value } => {
                write(&[EntryHeader::pack(COMPLETED, *status as u16, operation.0), *value])
            }
            Self::WindowScaled { flow, scale } => {
                let factors = u16::from_le_bytes([scale.messages, scale.bulk]);
                write(&[EntryHeader::pack(WINDOW_SCALED, factors, flow.0)])
            }
            Self::FlowClosed { flow, ending, reason } => {
                let mut words = [0; MAX_ENTRY_WORDS];
                words[0] = EntryHeader::pack(FLOW_CLOSED, *ending as u16, flow.0);
                let text = words[1..].as_mut_bytes();
                let len = reason.len().min(text.len());
                text[..len].copy_from_slice(&reason.as_bytes()[..len]);
                write(&words[..1 + len.div_ceil(8)])
            }
        }
    }

    #[inline]
    fn decode(words: &[u64]) -> Result<Self, Malformed> {
        let EntryHeader { kind, argument, id } = EntryHeader::unpack(words[0]);
        let unknown = || Malformed::new("the kind of an event", words[0] as u32);
        Ok(match (kind, &words[1..]) {
            (ACKED, &[next]) => Self::Acked { flow: FlowId(id), next: SequenceNumber(next as u32) },
            (COMPLETED, &[value]) => Self::Completed {
                operation: OperationId(id),
                status: OperationStatus::try_read_from_bytes(&[argument as u8])
                    .map_err(|_| unknown())?,
                value,
            },
            (WINDOW_SCALED, []) => {
                let [messages, bulk] =
                    argument.to_le_bytes().map(|factor| factor.clamp(1, WindowScale::MAX_FACTOR));
                Self::WindowScaled { flow: FlowId(id), scale: WindowScale { messages, bulk } }
            }
            (FLOW_CLOSED, text) => Self::FlowClosed {
                flow: FlowId(id),
                ending: Ending::try_read_from_bytes(&[argument as u8]).map_err(|_| unknown())?,
                reason: String::from_utf8_lossy(text.as_bytes()).trim_end_matches('\0').into(),
            },
            _ => return Err(unknown()),
        })
    }
}
