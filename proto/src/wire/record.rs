//! The records in a frame. Each is a byte for its kind, and then its fields without padding.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{ChunkId, Grant};
use crate::Malformed;
use crate::address::Address;
use crate::atomic::Atomic;
use crate::ids::{EndpointNumber, JobInstance, SequenceNumber, WindowKey};
use crate::shm::{Ending, OperationStatus};

/// An engine's id for one of its flows or operations, which the remote engine only echoes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Token(pub u64);

/// An endpoint of the node that reads the record, and the user who addresses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EndpointRef {
    /// Its job.
    pub job: JobInstance,
    /// Its number.
    pub number: EndpointNumber,
    /// Must be the job's user, or the endpoint is treated as unknown.
    pub uid: u32,
}

macro_rules! records {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        /// One step of the protocol between two engines.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[allow(missing_docs, reason = "the variants describe their fields")]
        pub enum Record {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Record {
            /// The bytes that it takes, without the payload that follows some records.
            #[inline]
            pub const fn encoded_len(&self) -> usize {
                match self {
                    $(Self::$name { .. } => 1 $(+ size_of::<$type>())*,)*
                }
            }

            /// Writes it to the start of `output`, which must be long enough.
            #[inline]
            pub fn encode(&self, mut output: &mut [u8]) {
                match self {
                    $(Self::$name { $($field),* } => {
                        write_field::<u8>(&mut output, &$kind);
                        $(write_field(&mut output, $field);)*
                    })*
                }
            }

            /// Takes the first record off `bytes`.
            #[inline]
            pub fn decode(bytes: &mut &[u8]) -> Result<Self, Malformed> {
                match read_field::<u8>(bytes, 0)? {
                    $($kind => Ok(Self::$name { $($field: read_field(bytes, $kind)?),* }),)*
                    kind => Err(Malformed::new("the kind of a record", kind)),
                }
            }
        }
    };
}

records! {
    /// Starts a flow on this connection, and requests `PeerUnavailable` when `to` ends.
    1 Open { flow: Token, to: EndpointRef, from: Address }
    /// `count` messages of a flow, numbered from `first`, follow in `len` bytes.
    2 Batch { flow: Token, first: SequenceNumber, count: u16, len: u16 }
    /// The next `len` bytes follow of a `Batch` record that is longer than any frame.
    3 Fragment { len: u16, is_last: bool }
    /// The flow's owner has ended, and has no more to send.
    4 Close { flow: Token }
    /// The batch that began with `first` was dropped, and so are all after it. With `is_final` its
    /// receiver has ended, and `PeerUnavailable` follows instead of `Resume`.
    5 RnrNak { flow: Token, first: SequenceNumber, is_final: bool }
    /// There is space for the batch that got an `RnrNak`.
    6 Resume { flow: Token }
    /// The flow's receiver has ended. `Lost` says that its job takes no more flows. If it
    /// `has_delivered` any batch on this connection, the messages before `next` arrived in time. With
    /// `is_direct`, `next` is the receiver's own report of a direct connection, and may be any number.
    /// With `is_other_user`, the receiver's job belongs to another user than the sender's.
    7 PeerUnavailable {
        flow: Token, ending: Ending, next: SequenceNumber, has_delivered: bool, is_direct: bool,
        is_other_user: bool
    }
    /// Asks for `len` bytes of `from`'s memory to be written to `grant`, which is `reader`'s.
    /// `window_scale` is the factor on the reader's grants, which the source applies to its writes.
    8 Pull {
        chunk_id: ChunkId, grant: Grant, from: EndpointRef, reader: EndpointRef,
        window: WindowKey, offset: u64, len: u32, window_scale: u8
    }
    /// Nothing will be written for a `Pull`.
    9 PullNak { chunk_id: ChunkId, outcome: OperationStatus }
    /// What was written for a `Pull` has arrived. If it `is_late`, a `ChunkConfirm` must answer.
    10 ChunkAck { chunk_id: ChunkId, is_late: bool }
    /// Asks the reader to pull `len` bytes at `source` in `from`'s area into a window of `to`.
    11 Push {
        operation: Token, to: EndpointRef, window: WindowKey, offset: u64,
        from: EndpointRef, source: u64, len: u64
    }
    /// Asks for an atomic. `origin` stands for the endpoint that asks, and `is_repeated` says that
    /// it may have been applied already.
    12 Atomic {
        operation: Token, to: EndpointRef, window: WindowKey, offset: u64,
        atomic: Atomic, origin: u64, serial: u32, is_repeated: bool
    }
    /// Answers a `Push` or an `Atomic`.
    13 Completion { operation: Token, outcome: OperationStatus, value: u64 }
    /// An atomic's result is with the endpoint that asked, and will not be asked for again.
    14 AtomicAck { to: EndpointRef, origin: u64, serial: u32 }
    /// Proposes to close the connection.
    15 CloseRequest {}
    /// Answers `CloseRequest`.
    16 CloseReply { agrees: bool }
    /// Says whether the source of a chunk that completed late was unchanged until then.
    17 ChunkConfirm { chunk_id: ChunkId, is_valid: bool }
    /// Each `Pull` on this bulk lane that has no `ChunkAck` is void, and is repeated on another.
    18 BulkLaneClosed { bulk_lane: u32 }
    /// Writes ranges of a window of `to`. They follow in `len` bytes, each as a 64-bit offset, a
    /// 16-bit length and its data. A `Completion` answers, with the data's length as its value.
    24 Scatter { operation: Token, to: EndpointRef, window: WindowKey, len: u16 }
    /// Requests ranges of a window of `to`. They follow as in a `Scatter`, without data.
    25 Gather { operation: Token, to: EndpointRef, window: WindowKey, position: u32, len: u16 }
    /// `len` bytes follow of what a `Gather` requested. `position` counts on from that record's.
    26 GatherData { operation: Token, position: u32, len: u16 }
}

impl Record {
    /// The length of an `Open`, which no record but an `Atomic` comes near.
    pub const OPEN_BYTES: usize = 1 + size_of::<(Token, EndpointRef, Address)>();
    /// The length of a `Batch`, without its messages.
    pub const BATCH_BYTES: usize =
        Self::Batch { flow: Token(0), first: SequenceNumber(0), count: 0, len: 0 }.encoded_len();
    /// The length of a `Fragment`, without its bytes.
    pub const FRAGMENT_BYTES: usize = Self::Fragment { len: 0, is_last: false }.encoded_len();
}

#[inline]
fn write_field<Field: IntoBytes + Immutable>(output: &mut &mut [u8], field: &Field) {
    let target = output.split_off_mut(..size_of::<Field>()).expect("the output holds a record");
    target.copy_from_slice(field.as_bytes());
}

#[inline]
fn read_field<Field: TryFromBytes>(bytes: &mut &[u8], kind: u8) -> Result<Field, Malformed> {
    let (field, rest) = Field::try_read_from_prefix(bytes)
        .map_err(|_| Malformed::new("the kind of a record that is truncated or invalid", kind))?;
    *bytes = rest;
    Ok(field)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn whatever_decodes_encodes_to_the_same_bytes(
            kind in 0..28u8,
            fields in prop::collection::vec(prop_oneof![4 => 0..2u8, 1 => any::<u8>()], 0..100),
        ) {
            let bytes = [&[kind][..], &fields].concat();
            let mut rest = &bytes[..];
            if let Ok(record) = Record::decode(&mut rest) {
                let mut again = vec![0; record.encoded_len()];
                record.encode(&mut again);
                prop_assert!(again.len() <= Record::OPEN_BYTES);
                prop_assert_eq!([&again[..], rest].concat(), bytes);
            }
        }
    }
}
