//! The eager RDMA protocol, without I/O: small frames are written into a ring and polled there.
//!
//! ```text
//! reader                      writer
//!     --- Assign(ring) -->        writes frames into its slots
//!     --- Revoke -->              before the reader sleeps, or to assign the ring elsewhere
//!     <-- Release ---             after its last write; this wakes the reader
//! ```
//!
//! Every frame and message in the other direction carries the count of consumed slots. An adapter
//! may write bytes in any order, so a slot is valid only once its checksum matches. The checksum is
//! seeded with the assignment's epoch and the frame's count, which rejects all older contents.

use std::sync::atomic::Ordering::Acquire;

use trunkline_proto::Malformed;
use trunkline_proto::ids::INITIAL_SEQUENCE;
use trunkline_proto::shm::Bytes;
use twox_hash::XxHash3_64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::messages::KIND_BITS;
use super::sizing::SLOT_BYTES;
use super::sys::RemoteAddress;

const HEADER_BYTES: usize = size_of::<SlotHeader>();
const CHECKSUM_BYTES: usize = size_of::<u64>();
/// The longest frame that a slot holds.
pub const MAX_FRAME_BYTES: usize = SLOT_BYTES - HEADER_BYTES;

/// The descriptor of a ring, which the reader sends to the writer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RingAssignment {
    pub epoch: u64,
    pub address: u64,
    pub key: u32,
    pub slots: u32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SlotHeader {
    /// Covers the rest of the header and the frame.
    checksum: u64,
    consumed_count: u32,
    /// The low bits of the frame's count, so that most polls need no checksum.
    count: u16,
    len: u16,
}

fn compute_checksum(epoch: u64, count: u32, slot: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(epoch ^ u64::from(count), &slot[CHECKSUM_BYTES..])
}

/// The writing side of a connection. Its counts continue across assignments.
pub struct EagerWriter {
    /// The assigned ring and the index of its next slot.
    assignment: Option<(RingAssignment, u32)>,
    written_count: u32,
    consumed_count: u32,
}

impl Default for EagerWriter {
    fn default() -> Self {
        Self { assignment: None, written_count: INITIAL_SEQUENCE, consumed_count: INITIAL_SEQUENCE }
    }
}

impl EagerWriter {
    pub fn attach_ring(&mut self, assignment: &[u8]) -> Result<(), Malformed> {
        match RingAssignment::read_from_bytes(assignment) {
            Ok(assignment) if assignment.slots > 0 && self.assignment.is_none() => {
                (self.assignment, self.consumed_count) =
                    (Some((assignment, 0)), self.written_count);
                Ok(())
            }
            _ => Err(Malformed::new(
                "the length of an invalid or duplicate ring assignment",
                assignment.len(),
            )),
        }
    }

    pub fn detach_ring(&mut self) -> Result<(), Malformed> {
        self.assignment.take().map(drop).ok_or(Malformed::new("the number of rings to revoke", 0))
    }

    /// Applies the low bits of the reader's `consumed_count`. A stale count, reordered between
    /// lanes, is ignored.
    #[inline]
    pub fn apply_credit(&mut self, consumed_count: u32) {
        let consumed_delta =
            consumed_count.wrapping_sub(self.consumed_count) & (u32::MAX >> KIND_BITS);
        if consumed_delta <= self.written_count.wrapping_sub(self.consumed_count) {
            self.consumed_count = self.consumed_count.wrapping_add(consumed_delta);
        }
    }

    /// Encodes the first `len` bytes of `buffer` in place as a slot, and returns the slot's remote
    /// address and length. Returns `None` if no slot is free or the frame is too long.
    /// `consumed_count` is the local reader's count.
    #[inline]
    pub fn encode_slot(
        &mut self,
        buffer: &mut [u8],
        len: usize,
        consumed_count: u32,
    ) -> Option<(RemoteAddress, usize)> {
        let (assignment, slot) = self.assignment.as_mut()?;
        if len > MAX_FRAME_BYTES
            || self.written_count.wrapping_sub(self.consumed_count) >= assignment.slots
        {
            return None;
        }
        let contents = &mut buffer[..HEADER_BYTES + len];
        contents.copy_within(..len, HEADER_BYTES);
        let header = SlotHeader {
            checksum: 0,
            consumed_count,
            count: self.written_count as u16,
            len: len as u16,
        };
        contents[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let checksum = compute_checksum(assignment.epoch, self.written_count, contents);
        contents[..CHECKSUM_BYTES].copy_from_slice(checksum.as_bytes());
        let address = RemoteAddress { address: assignment.address, key: assignment.key };
        let address = address.add_offset(*slot as usize * SLOT_BYTES);
        *slot = (*slot + 1) % assignment.slots;
        self.written_count = self.written_count.wrapping_add(1);
        Some((address, contents.len()))
    }
}

/// The reading side of a connection.
pub struct EagerReader {
    epoch: u64,
    slots: u32,
    slot: u32,
    consumed_count: u32,
    reported_count: u32,
}

impl Default for EagerReader {
    fn default() -> Self {
        Self {
            epoch: 0,
            slots: 0,
            slot: 0,
            consumed_count: INITIAL_SEQUENCE,
            reported_count: INITIAL_SEQUENCE,
        }
    }
}

impl EagerReader {
    pub fn attach_ring(&mut self, assignment: &RingAssignment) {
        *self = Self {
            epoch: assignment.epoch,
            slots: assignment.slots,
            slot: 0,
            reported_count: self.consumed_count,
            ..*self
        };
    }

    /// Returns the consumed count to piggyback on an outgoing send, and marks it as reported.
    #[inline]
    pub fn report_consumed_slots(&mut self) -> u32 {
        self.reported_count = self.consumed_count;
        self.consumed_count
    }

    /// Whether half of the slots are consumed but unreported, which requires an explicit credit.
    pub fn needs_credit_update(&self) -> bool {
        self.consumed_count.wrapping_sub(self.reported_count) >= self.slots.div_ceil(2)
    }

    /// Copies out the next frame if it has arrived whole, with the count that it carries.
    #[inline]
    pub fn read_frame<'a>(
        &mut self,
        ring: &Bytes,
        copy: &'a mut [u8; SLOT_BYTES],
    ) -> Option<(&'a [u8], u32)> {
        let slot = ring.slice(self.slot as usize * SLOT_BYTES, SLOT_BYTES);
        let word = slot.slice(CHECKSUM_BYTES, 8).get_first_u64()?.load(Acquire);
        let SlotHeader { count, len, .. } = zerocopy::transmute!([0, word]);
        if count != self.consumed_count as u16 {
            return None;
        }
        let contents = copy.get_mut(..HEADER_BYTES + usize::from(len))?;
        slot.read(0, contents);
        let (header, frame) = SlotHeader::read_from_prefix(contents).ok()?;
        if header.checksum != compute_checksum(self.epoch, self.consumed_count, contents) {
            return None;
        }
        self.slot = (self.slot + 1) % self.slots;
        self.consumed_count = self.consumed_count.wrapping_add(1);
        Some((frame, header.consumed_count))
    }
}

/// Decides when a connection is assigned a ring.
///
/// An assignment costs three messages. If it carries fewer than `threshold` frames, for example
/// because the reader sleeps between frames, the threshold for the next one doubles.
pub struct PromotionPolicy {
    threshold: u32,
    backoff_exponent: u32,
    frame_count: u32,
}

impl PromotionPolicy {
    const MAX_BACKOFF_EXPONENT: u32 = 8;

    pub fn new(threshold: u32) -> Self {
        Self { threshold, backoff_exponent: 0, frame_count: 0 }
    }

    /// Counts a small frame, by ring or not.
    #[inline]
    pub fn record_frame(&mut self) {
        self.frame_count = self.frame_count.saturating_add(1);
    }

    /// Returns whether a connection without a ring has reached the threshold, and if so resets the
    /// count.
    pub fn take_promotion(&mut self) -> bool {
        let is_due =
            u64::from(self.frame_count) >= u64::from(self.threshold) << self.backoff_exponent;
        self.frame_count *= u32::from(!is_due);
        is_due
    }

    pub fn end_assignment(&mut self) {
        let has_reached_threshold = std::mem::take(&mut self.frame_count) >= self.threshold;
        self.backoff_exponent = if has_reached_threshold {
            0
        } else {
            Self::MAX_BACKOFF_EXPONENT.min(self.backoff_exponent + 1)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::verbs::messages::SendKind;

    const SLOTS: u32 = 3;

    #[derive(Default)]
    struct RingFixture {
        writer: EagerWriter,
        reader: EagerReader,
        ring: Vec<u64>,
    }

    impl RingFixture {
        fn assign_ring(&mut self, epoch: u64) {
            let assignment = RingAssignment { epoch, address: 0, key: 0, slots: SLOTS };
            self.ring.resize(SLOTS as usize * SLOT_BYTES / 8, 0);
            self.reader.attach_ring(&assignment);
            self.writer.attach_ring(assignment.as_bytes()).unwrap();
        }

        fn encode_slot(&mut self, frame: &[u8]) -> Option<(usize, Vec<u8>)> {
            let mut buffer = [frame, &[0; HEADER_BYTES]].concat();
            let (address, len) = self.writer.encode_slot(&mut buffer, frame.len(), 7)?;
            Some((address.address as usize, buffer[..len].to_vec()))
        }

        fn write(&mut self, frame: &[u8]) -> bool {
            let encoded_slot = self.encode_slot(frame);
            let copy_to_ring = |(offset, bytes): (usize, Vec<u8>)| {
                self.ring.as_mut_bytes()[offset..][..bytes.len()].copy_from_slice(&bytes);
            };
            encoded_slot.map(copy_to_ring).is_some()
        }

        fn read_frame(&mut self) -> Option<Vec<u8>> {
            let ring = Bytes::from_mut(self.ring.as_mut_bytes());
            self.reader.read_frame(ring, &mut [0; SLOT_BYTES]).map(|(frame, _)| frame.to_vec())
        }
    }

    #[test]
    fn full_ring_blocks_until_credited_and_ignores_stale_credit() {
        let mut fixture = RingFixture::default();
        fixture.assign_ring(1);
        let stale_immediate =
            SendKind::Credit.encode_immediate(fixture.reader.report_consumed_slots());
        for round in 0..5 {
            assert!((0..SLOTS as u8).all(|slot| fixture.write(&[round, slot])));
            fixture.writer.apply_credit(SendKind::parse(stale_immediate).unwrap().1);
            assert!(!fixture.write(b"one too many"));
            (0..SLOTS as u8)
                .for_each(|slot| assert_eq!(fixture.read_frame().unwrap(), [round, slot]));
            assert!(fixture.read_frame().is_none() && fixture.reader.needs_credit_update());
            fixture.writer.apply_credit(
                SendKind::parse(
                    SendKind::Frame.encode_immediate(fixture.reader.report_consumed_slots()),
                )
                .unwrap()
                .1,
            );
        }
        assert!(!fixture.write(&[0; MAX_FRAME_BYTES + 1]) && fixture.write(&[0; MAX_FRAME_BYTES]));
    }

    #[test]
    fn partially_written_slot_is_not_read() {
        for last_index in 0..HEADER_BYTES + 40 {
            let mut fixture = RingFixture::default();
            fixture.assign_ring(1);
            let (_, bytes) = fixture.encode_slot(&[0xab; 40]).unwrap();
            fixture.ring.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
            fixture.ring.as_mut_bytes()[last_index] ^= 1;
            assert_eq!(fixture.read_frame(), None);
            fixture.ring.as_mut_bytes()[last_index] ^= 1;
            assert_eq!(fixture.read_frame().unwrap(), [0xab; 40]);
        }
    }

    #[test]
    fn slot_from_previous_assignment_is_not_read() {
        let mut previous_fixture = RingFixture::default();
        previous_fixture.assign_ring(1);
        assert!(previous_fixture.write(b"old"));
        let mut next_fixture =
            RingFixture { ring: previous_fixture.ring, ..RingFixture::default() };
        next_fixture.assign_ring(2);
        assert_eq!(next_fixture.read_frame(), None);
    }

    #[test]
    fn promotion_threshold_doubles_after_underused_assignment() {
        let mut promotion = PromotionPolicy::new(16);
        let count_frames_to_promotion = |promotion: &mut PromotionPolicy| {
            (1..).find(|_| {
                promotion.record_frame();
                promotion.take_promotion()
            })
        };
        assert_eq!(count_frames_to_promotion(&mut promotion), Some(16));
        promotion.end_assignment();
        assert_eq!(count_frames_to_promotion(&mut promotion), Some(32));
        (0..16).for_each(|_| promotion.record_frame());
        promotion.end_assignment();
        assert_eq!(count_frames_to_promotion(&mut promotion), Some(16));
    }
}
