//! Messages between two endpoints, and the batches in which engines carry them.
//!
//! Only clients read a message. To an engine it is `packed_len` opaque bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Malformed;
use crate::ids::{EndpointNumber, SequenceNumber};

/// The length of a [`Header`].
pub const HEADER_BYTES: usize = size_of::<Header>();

/// The header of every message.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Header {
    /// Which step of which protocol this is.
    pub kind: u8,
    /// What else the receiver must know; its meaning depends on `kind`.
    pub flags: u8,
    /// The length of the payload.
    pub len: u16,
    /// The receiver, so that one which reuses an inbox can drop what was meant for the last.
    pub target: EndpointNumber,
    /// What the message matches on.
    pub tag: u64,
    /// Data that travels beside the payload.
    pub immediate: u64,
}

impl Header {
    /// Its bytes as words. They are put together in registers: reading back fields that were just
    /// stored would wait for all earlier stores, and so for the last message's cache line.
    #[inline(always)]
    pub fn to_words(self) -> [u64; 3] {
        const { assert!(cfg!(target_endian = "little")) };
        let first_word =
            u64::from(self.kind) | u64::from(self.flags) << 8 | u64::from(self.len) << 16;
        [first_word | u64::from(self.target.0) << 32, self.tag, self.immediate]
    }

    /// The header of a record in a network inbox. Its payload is the sender's
    /// [`Address`](crate::address::Address), and then `count` packed messages that are numbered
    /// from `first_sequence`.
    pub fn for_batch(first_sequence: SequenceNumber, count: u32) -> Self {
        Self { tag: first_sequence.0.into(), immediate: count.into(), ..Self::default() }
    }

    /// The first number and the count that [`for_batch`](Self::for_batch) was given.
    pub fn get_batch_range(&self) -> (SequenceNumber, u32) {
        (SequenceNumber(self.tag as u32), self.immediate as u32)
    }
}

/// The bytes that a message takes in a send pool or a batch: header, payload and padding.
pub const fn packed_len(payload_len: usize) -> usize {
    HEADER_BYTES + payload_len.next_multiple_of(8)
}

/// Takes the first message off `batch`.
#[inline]
pub fn unpack<'a>(batch: &mut &'a [u8]) -> Result<(Header, &'a [u8]), Malformed> {
    let make_truncation_error = || Malformed::new("the remaining length of a batch", batch.len());
    let (header, _) = Header::read_from_prefix(batch).map_err(|_| make_truncation_error())?;
    let len = usize::from(header.len);
    let (message, remaining_bytes) =
        batch.split_at_checked(packed_len(len)).ok_or_else(make_truncation_error)?;
    *batch = remaining_bytes;
    Ok((header, &message[HEADER_BYTES..][..len]))
}

/// Removes duplicates: gives those of a batch's messages that come next, and moves `expected` past
/// them. The others are duplicates, or follow a gap and will be sent again.
#[inline]
pub fn filter_duplicates<'a>(
    expected: &mut SequenceNumber,
    header: &Header,
    mut batch: &'a [u8],
) -> Option<impl Iterator<Item = (Header, &'a [u8])> + use<'a>> {
    let (first_sequence, count) = header.get_batch_range();
    let duplicate_count = u32::try_from(expected.distance_from(first_sequence))
        .ok()
        .filter(|&duplicate_count| duplicate_count < count)?;
    *expected = first_sequence.wrapping_add(count);
    for _ in 0..duplicate_count {
        unpack(&mut batch).ok()?;
    }
    Some((duplicate_count..count).map_while(move |_| unpack(&mut batch).ok()))
}
