//! An endpoint's commands to an engine. Decoding checks every range that does not depend on state.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::entry::{EntryHeader, join_halves, split_halves};
use super::queue::Entry;
use crate::Malformed;
use crate::address::Address;
use crate::atomic::Atomic;
use crate::ids::{FlowId, OperationId, SequenceNumber, WindowKey};
use crate::limits::{
    MAX_DIRECT_CONNECTIONS, MAX_FLOWS, MAX_PACKED_BUFFER_BYTES, MAX_PACKED_RANGES,
    MAX_PAYLOAD_BYTES, SEND_POOL_BYTES, is_in_regions,
};
use crate::message::{HEADER_BYTES, packed_len};

/// An address in the memory of a flow's remote endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RemoteTarget {
    /// A window, or [`RemoteTarget::AREA`].
    pub window: WindowKey,
    /// The offset in it.
    pub offset: u64,
}

impl RemoteTarget {
    /// In place of a window: the offset is one in the remote endpoint's area, which that endpoint
    /// named in a message. It can only be read.
    pub const AREA: WindowKey = WindowKey(0);
}

/// Bytes to move between this endpoint's regions and another endpoint's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer {
    /// Names it in [`Event::Completed`](super::Event::Completed).
    pub operation: OperationId,
    /// The flow to the other endpoint.
    pub flow: FlowId,
    /// The offset in this endpoint's area.
    pub local: u64,
    /// The address at the other endpoint.
    pub remote: RemoteTarget,
    /// The length in bytes; never zero.
    pub len: u64,
}

/// One range of a [`PackedTransfer`].
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PackedRange {
    /// Its offset in the window.
    pub offset: u64,
    /// Its length in bytes; never zero.
    pub len: u64,
}

/// Small ranges of a window of another endpoint, whose data the engines copy through frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PackedTransfer {
    /// Names it in [`Event::Completed`](super::Event::Completed).
    pub operation: OperationId,
    /// The flow to the other endpoint.
    pub flow: FlowId,
    /// The offset in this endpoint's area of a table of [`PackedRange`], which their data follows.
    pub local: u64,
    /// The window.
    pub window: WindowKey,
    /// The entries of the table; never zero.
    pub range_count: u32,
    /// The sum of their lengths.
    pub len: u32,
    /// Whether the data goes to the window.
    pub is_write: bool,
}

impl PackedTransfer {
    /// The offset of the data from `local`.
    pub fn get_data_offset(&self) -> usize {
        self.range_count as usize * size_of::<PackedRange>()
    }

    /// The length of the table and the data.
    pub fn get_buffer_len(&self) -> u64 {
        self.get_data_offset() as u64 + u64::from(self.len)
    }
}

/// An entry of a port's command queue.
///
/// Each command with an [`OperationId`] is answered by exactly one `Completed`, and only once nothing
/// can access its memory any more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Command {
    /// Starts a flow to `to`, whose next message is `next`, and requests an event when `to` ends.
    /// An id is used again only after its flow's `FlowClosed`.
    Open { flow: FlowId, to: Address, next: SequenceNumber },
    /// Names a peer that an earlier service reported as lost, so that its messages are rejected.
    /// A returning endpoint gives each engine as many of these as it announced.
    RejectPeer { peer: Address },
    /// Reports the flow's receiver as lost now. Operations on it fail once their trunk has no
    /// connection, instead of waiting for `link_timeout`.
    Disconnect { flow: FlowId },
    /// Stops rejecting a lost peer, after both endpoints have dropped all state of each other.
    AcceptPeer { peer: Address },
    /// Submits a flow's next message: `len` packed bytes at `offset` in the send pool, which stay
    /// there until they are acknowledged. `urgent` asks for that without delay.
    Send { flow: FlowId, offset: u32, len: u16, urgent: bool },
    /// Submits the messages of [replay log](super::ReplayLog) `log`, which end before `end`. The
    /// flow's earlier messages that were never submitted have been delivered on a direct connection.
    Resync { flow: FlowId, log: u16, end: SequenceNumber },
    /// Asks for periodic checks of the port's [`BatchWatch`](super::BatchWatch).
    WatchBatches,
    /// Copies from the other endpoint.
    Pull(Transfer),
    /// Copies into a window of the other endpoint.
    Push(Transfer),
    /// Copies small ranges from or into a window of the other endpoint.
    Packed(PackedTransfer),
    /// Applies `atomic` in a window of the other endpoint, exactly once. A flow has one at a time,
    /// with rising `serial`; `repeated` says that an earlier service was given it too.
    Atomic {
        operation: OperationId,
        flow: FlowId,
        remote: RemoteTarget,
        atomic: Atomic,
        serial: u32,
        repeated: bool,
    },
    /// Drops every registration that overlaps a range whose pages are being freed.
    Release { operation: OperationId, offset: u64, len: u64 },
    /// Completes when no access is in flight through `window`, which has left its table.
    Revoke { operation: OperationId, window: WindowKey },
}

const OPEN: u8 = 1;
const SEND: u8 = 2;
const PULL: u8 = 3;
const PUSH: u8 = 4;
const ATOMIC: u8 = 5;
const RELEASE: u8 = 6;
const REVOKE: u8 = 7;
const REJECT_PEER: u8 = 8;
const PACKED: u8 = 12;
const RESYNC: u8 = 9;
const WATCH_BATCHES: u8 = 10;
const DISCONNECT: u8 = 11;
const ACCEPT_PEER: u8 = 13;

impl Command {
    /// The words that a [`Command::Send`] takes in a queue.
    pub const SEND_WORDS: usize = 2;
}

impl Entry for Command {
    #[inline(always)]
    fn encode<T>(&self, write: impl FnOnce(&[u64]) -> T) -> T {
        let transfer = |kind, Transfer { operation, flow, local, remote, len }| {
            let header = EntryHeader::pack(kind, 0, operation.0);
            [header, flow.0.into(), local, remote.window.0, remote.offset, len]
        };
        match *self {
            Self::Send { flow, offset, len, urgent } => {
                write(&[EntryHeader::pack(SEND, len, flow.0), join_halves(offset, urgent.into())])
            }
            Self::Open { flow, to, next } => {
                let mut words =
                    [EntryHeader::pack(OPEN, 0, flow.0), next.0.into(), 0, 0, 0, 0, 0, 0, 0, 0];
                words[2..].as_mut_bytes().copy_from_slice(to.as_bytes());
                write(&words)
            }
            Self::RejectPeer { peer } => write(&encode_peer_command(REJECT_PEER, peer)),
            Self::AcceptPeer { peer } => write(&encode_peer_command(ACCEPT_PEER, peer)),
            Self::Disconnect { flow } => write(&[EntryHeader::pack(DISCONNECT, 0, flow.0)]),
            Self::Resync { flow, log, end } => {
                write(&[EntryHeader::pack(RESYNC, log, flow.0), end.0.into()])
            }
            Self::WatchBatches => write(&[EntryHeader::pack(WATCH_BATCHES, 0, 0)]),
            Self::Pull(pull) => write(&transfer(PULL, pull)),
            Self::Push(push) => write(&transfer(PUSH, push)),
            Self::Packed(packed) => write(&[
                EntryHeader::pack(PACKED, packed.is_write.into(), packed.operation.0),
                packed.flow.0.into(),
                packed.local,
                packed.window.0,
                join_halves(packed.range_count, packed.len),
            ]),
            Self::Atomic { operation, flow, remote, atomic, serial, repeated } => {
                let header = EntryHeader::pack(ATOMIC, repeated.into(), operation.0);
                let mut words =
                    [header, join_halves(flow.0, serial), remote.window.0, remote.offset, 0, 0, 0];
                words[4..].as_mut_bytes().copy_from_slice(atomic.as_bytes());
                write(&words)
            }
            Self::Release { operation, offset, len } => {
                write(&[EntryHeader::pack(RELEASE, 0, operation.0), offset, len])
            }
            Self::Revoke { operation, window } => {
                write(&[EntryHeader::pack(REVOKE, 0, operation.0), window.0])
            }
        }
    }

    #[inline]
    fn decode(words: &[u64]) -> Result<Self, Malformed> {
        let EntryHeader { kind, argument, id } = EntryHeader::unpack(words[0]);
        let operation = OperationId(id);
        let target = |window, offset| RemoteTarget { window: WindowKey(window), offset };
        Ok(match (kind, &words[1..]) {
            (SEND, &[location]) => {
                let (offset, urgent) = split_halves(location);
                check_pool_range(offset, argument.into())?;
                Self::Send {
                    flow: decode_flow(id.into())?,
                    offset,
                    len: argument,
                    urgent: urgent != 0,
                }
            }
            (RESYNC, &[end]) if usize::from(argument) < MAX_DIRECT_CONNECTIONS => Self::Resync {
                flow: decode_flow(id.into())?,
                log: argument,
                end: SequenceNumber(end as u32),
            },
            (WATCH_BATCHES, []) => Self::WatchBatches,
            (OPEN, &[next, ref to @ ..]) => Self::Open {
                flow: decode_flow(id.into())?,
                to: Address::from_bytes(to.as_bytes())?,
                next: SequenceNumber(next as u32),
            },
            (REJECT_PEER, peer) => Self::RejectPeer { peer: Address::from_bytes(peer.as_bytes())? },
            (ACCEPT_PEER, peer) => Self::AcceptPeer { peer: Address::from_bytes(peer.as_bytes())? },
            (DISCONNECT, []) => Self::Disconnect { flow: decode_flow(id.into())? },
            (PULL | PUSH, &[id, local, window, offset, len]) => {
                check_range(local, len)?;
                let transfer = Transfer {
                    operation,
                    flow: decode_flow(id)?,
                    local,
                    remote: target(window, offset),
                    len,
                };
                if kind == PULL { Self::Pull(transfer) } else { Self::Push(transfer) }
            }
            (PACKED, &[id, local, window, sizes]) => {
                let (range_count, len) = split_halves(sizes);
                if !(1..=MAX_PACKED_RANGES).contains(&(range_count as usize)) {
                    return Err(Malformed::new("the number of packed ranges", range_count));
                }
                let (flow, window, is_write) = (decode_flow(id)?, WindowKey(window), argument != 0);
                let packed =
                    PackedTransfer { operation, flow, local, window, range_count, len, is_write };
                if packed.get_buffer_len() > MAX_PACKED_BUFFER_BYTES as u64 {
                    return Err(Malformed::new("the length of a packed transfer", len));
                }
                check_range(local, packed.get_buffer_len())?;
                Self::Packed(packed)
            }
            (ATOMIC, &[ids, window, offset, first, ..]) => {
                let (id, serial) = split_halves(ids);
                let atomic = Atomic::try_read_from_bytes(words[4..].as_bytes())
                    .map_err(|_| Malformed::new("the kind and width of an atomic", first))?;
                let (flow, remote) = (decode_flow(id.into())?, target(window, offset));
                Self::Atomic { operation, flow, remote, atomic, serial, repeated: argument != 0 }
            }
            (RELEASE, &[offset, len]) => {
                check_range(offset, len)?;
                Self::Release { operation, offset, len }
            }
            (REVOKE, &[window]) => Self::Revoke { operation, window: WindowKey(window) },
            _ => return Err(Malformed::new("the kind and length of a command", words[0] as u16)),
        })
    }
}

fn encode_peer_command(kind: u8, peer: Address) -> [u64; 1 + size_of::<Address>() / 8] {
    let mut words = [EntryHeader::pack(kind, 0, 0); 1 + size_of::<Address>() / 8];
    words[1..].as_mut_bytes().copy_from_slice(peer.as_bytes());
    words
}

#[inline]
fn decode_flow(id: u64) -> Result<FlowId, Malformed> {
    if id < MAX_FLOWS.into() {
        Ok(FlowId(id as u32))
    } else {
        Err(Malformed::new("a flow's id", id))
    }
}

/// Checks that `len` bytes at `offset` in the send pool can be a packed message.
#[inline]
pub(super) fn check_pool_range(offset: u32, len: usize) -> Result<(), Malformed> {
    if !(HEADER_BYTES..=packed_len(MAX_PAYLOAD_BYTES)).contains(&len) || !len.is_multiple_of(8) {
        return Err(Malformed::new("the length of a message", len));
    }
    if offset as usize + len > SEND_POOL_BYTES {
        return Err(Malformed::new("the send pool offset of a message", offset));
    }
    Ok(())
}

fn check_range(offset: u64, len: u64) -> Result<(), Malformed> {
    if len == 0 || !is_in_regions(offset, len) {
        return Err(Malformed::new("the end of a range of regions", offset.saturating_add(len)));
    }
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::limits::{AREA_BYTES, REGIONS_START};

    /// Mostly words on either side of some limit.
    fn generate_word() -> impl Strategy<Value = u64> {
        let limits = vec![0, REGIONS_START, AREA_BYTES, SEND_POOL_BYTES as u64, MAX_FLOWS.into()];
        let near = (prop::sample::select(limits), -40..40i64);
        prop_oneof![8 => near.prop_map(|(limit, by)| limit.wrapping_add_signed(by)), 1 => any::<u64>()]
    }

    #[test]
    fn packed_transfer_above_the_limit_is_malformed() {
        let max_len = (MAX_PACKED_BUFFER_BYTES - size_of::<PackedRange>()) as u32;
        for (len, is_valid) in [(max_len, true), (max_len + 1, false), (u32::MAX, false)] {
            let words = [EntryHeader::pack(PACKED, 0, 0), 0, REGIONS_START, 1, join_halves(1, len)];
            assert_eq!(Command::decode(&words).is_ok(), is_valid, "{len}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn decoded_commands_are_in_range_and_round_trip(
            (kind, argument, id) in (0..14u8, prop_oneof![0..64u16, any::<u16>()], generate_word()),
            rest in prop::collection::vec(generate_word(), 0..11),
        ) {
            let words = [&[EntryHeader::pack(kind, argument, id as u32)], &rest[..]].concat();
            let Ok(command) = Command::decode(&words) else { return Ok(()) };
            prop_assert_eq!(command.encode(Command::decode).ok(), Some(command));
            let (range, start, len) = match command {
                Command::Send { offset, len, .. } => (0..=SEND_POOL_BYTES as u64, offset.into(), len.into()),
                Command::Pull(Transfer { local: offset, len, .. })
                | Command::Push(Transfer { local: offset, len, .. })
                | Command::Release { offset, len, .. } => (REGIONS_START..=AREA_BYTES, offset, len),
                _ => return Ok(()),
            };
            prop_assert!(len > 0 && range.contains(&start) && range.contains(&(start + len)));
        }
    }
}
