//! The single-producer, single-consumer ring of records: inboxes and fast rings.
//!
//! A record is one cache line, a *cell*, whose stamp says that it is complete, so a small message
//! moves one line between cores. A payload that does not fit the cell goes in a ring of bytes
//! beside the cells. That one has padding at its end, so no payload is ever split.
//!
//! An inbox that has been emptied *rewinds*: its next payload goes to the start of the bytes again.
//! So it touches only as many pages as its traffic has needed at one time.
//!
//! A [`GrowableRing`] has more bytes than it uses at first: its writer wraps around at a limit, which
//! it can raise.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::head::Head;
use super::sync::{AtomicU64, sized};
use super::{ByteArray, Bytes, prefetch};
use crate::ids::{EndpointNumber, INITIAL_SEQUENCE};
use crate::message::Header;

/// The most records that a ring holds.
pub const RING_CELLS: u32 = sized(256, 2) as u32;
const DATA_BYTES: u32 = sized(128 << 10, 128) as u32;
/// The factor by which a [`GrowableRing`] can grow.
const MAX_RING_SCALE: u32 = 8;
/// At most half the data, so that a reader always frees enough for a blocked writer.
const MAX_RECORD_BYTES: usize = DATA_BYTES as usize / 2;
const INLINE_BYTES: usize = 32;
const LINE_BYTES: u32 = 64;
/// The offset from which an inbox checks whether it can rewind, which costs a cache miss.
const REWIND_BYTES: u32 = DATA_BYTES / 16;
/// Set in every stamp, so that zeroed memory is never a record.
const STAMPED: u32 = 1 << 31;

#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[derive(Default)]
#[repr(C, align(64))]
struct Cell {
    /// The cell's position, and above it the record's source.
    stamp: AtomicU64,
    header: [AtomicU64; 3],
    /// The payload; or if that is longer, a byte that says whether the ring rewinds for it.
    inline: ByteArray<INLINE_BYTES>,
}

/// The shared part of a ring of the usual size.
pub type Ring = SizedRing<{ DATA_BYTES as usize + MAX_RECORD_BYTES }>;
/// The shared part of a ring that can [grow](RingWriter::raise_scale).
pub type GrowableRing = SizedRing<{ (MAX_RING_SCALE * DATA_BYTES) as usize + MAX_RECORD_BYTES }>;

/// The shared part of a ring. `BYTES` includes the padding.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct SizedRing<const BYTES: usize> {
    head: Head,
    cells: [Cell; RING_CELLS as usize],
    data: ByteArray<BYTES>,
}

impl Ring {
    /// The bytes that payloads may take at a time.
    pub const DATA_BYTES: usize = DATA_BYTES as usize;
    /// The bytes that an inbox goes through before it rewinds.
    pub const REWIND_BYTES: usize = REWIND_BYTES as usize;
    /// The bytes at its start that any traffic comes to touch.
    pub const BUSY_BYTES: usize = size_of::<Self>() - MAX_RECORD_BYTES;
}

impl<const BYTES: usize> SizedRing<BYTES> {
    /// The offset at which positions wrap around: a power of two.
    const WRAP_BYTES: u32 = (BYTES - MAX_RECORD_BYTES) as u32;

    /// Requests a wake-up when the reader next releases space. Retry the write after this.
    pub fn request_space(&self) {
        self.head.request_space();
    }

    #[inline]
    fn get_cell(&self, position: Position, cells: u32) -> &Cell {
        &self.cells[(position.cell & (cells - 1) & (RING_CELLS - 1)) as usize]
    }

    #[inline]
    fn get_payload<'a>(&'a self, cell: &'a Cell, position: Position, len: usize) -> &'a Bytes {
        if len <= INLINE_BYTES {
            cell.inline.slice(0, len)
        } else {
            self.data.slice(position.offset(Self::WRAP_BYTES) as usize, len)
        }
    }

    /// The source, header and start of the record that follows `position`, once it is complete.
    #[inline(always)]
    fn read_cell(
        &self,
        position: Position,
        cells: u32,
    ) -> Option<(EndpointNumber, Header, Position)> {
        let cell = self.get_cell(position, cells);
        // Pairs with the store in `RingWriter::push_with`.
        let stamp = cell.stamp.load(Acquire);
        (stamp as u32 == position.cell | STAMPED).then(|| {
            let words = cell.header.each_ref().map(|word| word.load(Relaxed));
            let (header, mut rewind_flag): (Header, _) = (zerocopy::transmute!(words), [0]);
            if usize::from(header.len) > INLINE_BYTES {
                cell.inline.read(0, &mut rewind_flag);
            }
            let start =
                if rewind_flag == [0] { position } else { position.skip_to_wrap(Self::WRAP_BYTES) };
            (EndpointNumber((stamp >> 32) as u32), header, start)
        })
    }
}

/// Counts of cells and of data lines. Both wrap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Position {
    cell: u32,
    line: u32,
}

impl Position {
    #[inline]
    fn unpack(word: u64) -> Self {
        let [cell, line] =
            [word, word >> 32].map(|half_word| (half_word as u32).wrapping_add(INITIAL_SEQUENCE));
        Self { cell, line }
    }

    #[inline]
    fn pack(self) -> u64 {
        let [cell, line] = [self.cell, self.line].map(|count| count.wrapping_sub(INITIAL_SEQUENCE));
        u64::from(line) << 32 | u64::from(cell)
    }

    #[inline]
    fn advance(self, len: usize) -> Self {
        let lines = if len <= INLINE_BYTES { 0 } else { (len as u32).div_ceil(LINE_BYTES) };
        Self { cell: self.cell.wrapping_add(1), line: self.line.wrapping_add(lines) }
    }

    /// Where its line lies among the bytes.
    #[inline]
    fn offset(self, wrap_bytes: u32) -> u32 {
        self.line.wrapping_mul(LINE_BYTES) % wrap_bytes
    }

    /// The position at which the payload bytes next wrap around.
    #[inline]
    fn skip_to_wrap(self, wrap_bytes: u32) -> Self {
        let lines = (wrap_bytes - self.offset(wrap_bytes)) / LINE_BYTES;
        Self { line: self.line.wrapping_add(lines), ..self }
    }

    /// Whether at most `cells` cells and `bytes` of data lie between `earlier_position` and this.
    #[inline]
    fn is_within(self, earlier_position: Self, cells: u32, bytes: u32) -> bool {
        self.cell.wrapping_sub(earlier_position.cell) <= cells
            && self.line.wrapping_sub(earlier_position.line) <= bytes / LINE_BYTES
    }
}

/// The writer's private state. Whatever the shared part holds, it writes only within the ring.
#[derive(Debug, Clone, Copy)]
pub struct RingWriter {
    tail: Position,
    /// The head as last seen, or where the ring last rewound to if that is later.
    head: Position,
    cells: u32,
    is_inbox: bool,
    /// The multiple of [`DATA_BYTES`] from which no payload starts.
    scale: u8,
}

impl RingWriter {
    /// Writes to an empty ring, using `cells` of its cells: a power of two, as the reader does.
    pub fn new<const BYTES: usize>(ring: &SizedRing<BYTES>, cells: u32) -> Self {
        let head = Position::unpack(ring.head.load());
        Self { tail: head, head, cells, is_inbox: false, scale: 1 }
    }

    /// Takes over where an inbox's last writer stopped.
    #[inline]
    pub(super) fn resume(tail: u64, head: u64) -> Self {
        let (tail, head) = (Position::unpack(tail), Position::unpack(head));
        Self { tail, head, cells: RING_CELLS, is_inbox: true, scale: 1 }
    }

    /// What [`resume`](Self::resume) needs.
    #[inline]
    pub(super) fn suspend(&self) -> (u64, u64) {
        (self.tail.pack(), self.head.pack())
    }

    /// Steps over a record that a writer completed just before it died.
    pub(super) fn skip_completed_records<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) {
        if let Some((_, header, start)) = ring.read_cell(self.tail, self.cells) {
            self.tail = start.advance(header.len.into());
        }
    }

    /// The records and the payload bytes that fit now.
    pub fn get_free_space<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) -> (u32, usize) {
        self.reload_head(ring);
        let (start, wrap_bytes) =
            (self.get_payload_start::<BYTES>(), SizedRing::<BYTES>::WRAP_BYTES);
        let used_bytes = start.line.wrapping_sub(self.head.line).saturating_mul(LINE_BYTES);
        // Once the writer has wrapped around, the bytes that it skipped count as used.
        let has_wrapped = used_bytes > start.offset(wrap_bytes);
        let capacity = if has_wrapped { wrap_bytes } else { self.get_limit() };
        (
            self.cells.saturating_sub(self.tail.cell.wrapping_sub(self.head.cell)),
            capacity.saturating_sub(used_bytes) as usize,
        )
    }

    /// Lets a [`GrowableRing`] hold `scale` times the usual bytes, as far as it can. It never shrinks.
    #[inline]
    pub fn raise_scale(&mut self, _: &GrowableRing, scale: u8) {
        self.scale = self.scale.max(scale.min(MAX_RING_SCALE as u8));
    }

    #[inline(always)]
    fn get_limit(&self) -> u32 {
        u32::from(self.scale) * DATA_BYTES
    }

    /// Where the next payload that does not fit its cell starts, unless the ring rewinds.
    #[inline(always)]
    fn get_payload_start<const BYTES: usize>(&self) -> Position {
        let wrap_bytes = SizedRing::<BYTES>::WRAP_BYTES;
        let is_at_limit =
            wrap_bytes > DATA_BYTES && self.tail.offset(wrap_bytes) >= self.get_limit();
        if is_at_limit { self.tail.skip_to_wrap(wrap_bytes) } else { self.tail }
    }

    /// Prefetches for writing the cell a quarter of the ring ahead, which is in the reader's cache.
    /// That helps only in a ring that has one writer.
    #[inline(always)]
    pub fn prefetch_next_cell<const BYTES: usize>(&self, ring: &SizedRing<BYTES>) {
        let prefetch_position =
            Position { cell: self.tail.cell.wrapping_add(self.cells / 4), ..self.tail };
        prefetch::for_writing(ring.get_cell(prefetch_position, self.cells));
    }

    #[inline(always)]
    fn has_space<const BYTES: usize>(
        &mut self,
        ring: &SizedRing<BYTES>,
        next_tail: Position,
    ) -> bool {
        next_tail.is_within(self.head, self.cells, SizedRing::<BYTES>::WRAP_BYTES) || {
            self.reload_head(ring);
            next_tail.is_within(self.head, self.cells, SizedRing::<BYTES>::WRAP_BYTES)
        }
    }

    #[inline]
    fn reload_head<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) {
        let published_position = Position::unpack(ring.head.load());
        let is_skipped =
            self.is_inbox && (published_position.line.wrapping_sub(self.head.line) as i32) < 0;
        self.head = if is_skipped {
            Position { cell: published_position.cell, ..self.head }
        } else {
            published_position
        };
    }

    /// Rewinds an inbox that holds no long payload. The record that must follow then fits.
    fn rewind<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) -> bool {
        self.reload_head(ring);
        // With no bytes in use, and a cell free.
        let is_empty = self.tail.advance(0).is_within(self.head, self.cells, 0);
        if is_empty {
            self.tail = self.tail.skip_to_wrap(SizedRing::<BYTES>::WRAP_BYTES);
            self.head.line = self.tail.line;
        }
        is_empty
    }

    /// Writes a record, unless the ring is full. It sets the header's `len`.
    #[inline]
    pub fn push<const BYTES: usize>(
        &mut self,
        ring: &SizedRing<BYTES>,
        source: EndpointNumber,
        header: Header,
        payload: &[u8],
    ) -> bool {
        self.push_with(ring, source, header, payload.len(), |target| target.write(0, payload))
    }

    /// Like [`push`](Self::push), with a payload of `len` bytes that `fill_payload` writes.
    #[inline(always)]
    pub fn push_with<const BYTES: usize>(
        &mut self,
        ring: &SizedRing<BYTES>,
        source: EndpointNumber,
        header: Header,
        len: usize,
        fill_payload: impl FnOnce(&Bytes),
    ) -> bool {
        assert!(len <= MAX_RECORD_BYTES.min(u16::MAX.into()));
        let is_long = len > INLINE_BYTES;
        let is_rewinding = is_long
            && self.is_inbox
            && self.tail.offset(DATA_BYTES) >= REWIND_BYTES
            && self.rewind(ring);
        let start = if is_long { self.get_payload_start::<BYTES>() } else { self.tail };
        let next_tail = start.advance(len);
        if !self.has_space(ring, next_tail) {
            return false;
        }
        let cell = ring.get_cell(self.tail, self.cells);
        fill_payload(ring.get_payload(cell, start, len));
        if is_long {
            cell.inline.write(0, &[(is_rewinding || start != self.tail).into()]);
        }
        let words = Header { len: len as u16, ..header }.to_words();
        for (header_word, word) in cell.header.iter().zip(words) {
            header_word.store(word, Relaxed);
        }
        // Pairs with the load in `Ring::read_cell`.
        cell.stamp.store(u64::from(source.0) << 32 | u64::from(self.tail.cell | STAMPED), Release);
        self.tail = next_tail;
        true
    }
}

/// A record that its reader has not yet consumed.
#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    /// The sender, if it is an endpoint of this node.
    pub source: EndpointNumber,
    /// Its header.
    pub header: Header,
    /// Its payload, still in the ring.
    pub payload: &'a [u8],
}

/// The reader's private state. Only clients read rings, and they trust the writers.
#[derive(Debug)]
pub struct RingReader {
    next: Position,
    published_position: Position,
    cells: u32,
}

impl RingReader {
    /// Reads from where the last reader published, using `cells` of the ring's cells.
    pub fn new<const BYTES: usize>(ring: &SizedRing<BYTES>, cells: u32) -> Self {
        let head = Position::unpack(ring.head.load());
        Self { next: head, published_position: head, cells }
    }

    /// Whether a record is waiting.
    #[inline]
    pub fn is_ready<const BYTES: usize>(&self, ring: &SizedRing<BYTES>) -> bool {
        ring.get_cell(self.next, self.cells).stamp.load(Relaxed) as u32 == self.next.cell | STAMPED
    }

    /// Passes the next record to `read_record`. Call [`release_space`](Self::release_space)
    /// afterwards.
    #[inline(always)]
    pub fn pop<T, const BYTES: usize>(
        &mut self,
        ring: &SizedRing<BYTES>,
        read_record: impl FnOnce(Record<'_>) -> T,
    ) -> Option<T> {
        self.pop_if(ring, |record| Some(read_record(record)))
    }

    /// Like [`pop`](Self::pop), but leaves a record for which `read_record` returns `None`.
    #[inline(always)]
    pub fn pop_if<T, const BYTES: usize>(
        &mut self,
        ring: &SizedRing<BYTES>,
        read_record: impl FnOnce(Record<'_>) -> Option<T>,
    ) -> Option<T> {
        let (source, header, start) = ring.read_cell(self.next, self.cells)?;
        let len = usize::from(header.len);
        let payload = ring.get_payload(ring.get_cell(start, self.cells), start, len);
        // SAFETY: the writer leaves a stamped record alone until the head passes it, and the head
        // cannot move while `self` is borrowed.
        let payload = unsafe { payload.as_slice() };
        let result = read_record(Record { source, header, payload })?;
        self.next = start.advance(len);
        Some(result)
    }

    /// Releases what was read, once that is a quarter of the ring: a writer that is blocked has
    /// filled more. Returns whether a writer requested space, and must now be woken.
    #[inline]
    #[must_use]
    pub fn release_space<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) -> bool {
        !self.next.is_within(self.published_position, self.cells / 4, DATA_BYTES / 4)
            && self.publish(ring)
    }

    /// For an inbox: releases all that was read if that lets it rewind. Returns like
    /// `release_space`.
    #[must_use]
    pub fn allow_rewind<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) -> bool {
        self.next.offset(DATA_BYTES) >= REWIND_BYTES
            && self.next.line != self.published_position.line
            && self.publish(ring)
    }

    /// Releases all that was read. Returns whether a writer must be woken.
    pub fn publish<const BYTES: usize>(&mut self, ring: &SizedRing<BYTES>) -> bool {
        self.published_position = self.next;
        ring.head.publish(self.next.pack())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use zerocopy::FromZeros;

    use super::*;

    /// It is too large for a thread's stack.
    fn allocate_growable_ring() -> Box<GrowableRing> {
        // SAFETY: all zeros are a valid ring, and the box frees the same layout.
        unsafe {
            let pointer = std::alloc::alloc_zeroed(std::alloc::Layout::new::<GrowableRing>());
            assert!(!pointer.is_null());
            Box::from_raw(pointer.cast())
        }
    }

    fn generate_len() -> impl Strategy<Value = usize> {
        prop_oneof![4 => 0..100usize, 1 => 0..=usize::from(u16::MAX)]
    }

    proptest! {
        #[test]
        fn ring_matches_fifo_model(
            cells in prop::sample::select(vec![4, 32, RING_CELLS]),
            is_inbox: bool,
            steps in prop::collection::vec(prop::option::weighted(0.55, generate_len()), 0..400),
        ) {
            let ring = Box::new(Ring::new_zeroed());
            let (mut writer, mut reader) = (RingWriter::new(&ring, cells), RingReader::new(&ring, cells));
            writer.is_inbox = is_inbox;
            let mut model = VecDeque::new();
            for (tag, step) in (0..).zip(steps) {
                if let Some(len) = step {
                    let payload = vec![tag as u8; len];
                    if writer.push(&ring, EndpointNumber(7), Header { tag, ..Header::default() }, &payload) {
                        model.push_back((7, tag, payload));
                    } else {
                        prop_assert!(!model.is_empty());
                    }
                } else {
                    let popped_record = reader.pop(&ring, |record| (record.source.0, record.header.tag, record.payload.to_vec()));
                    prop_assert_eq!(popped_record, model.pop_front());
                    prop_assert!(!(reader.release_space(&ring) || is_inbox && reader.allow_rewind(&ring)));
                }
            }
        }
    }

    proptest! {
        #[test]
        fn growable_ring_stays_within_its_scale_and_accepts_its_free_space(
            steps in prop::collection::vec((prop::option::weighted(0.6, generate_len()), 0..2000u32), 0..600),
        ) {
            let ring = allocate_growable_ring();
            let (mut writer, mut reader) = (RingWriter::new(&ring, RING_CELLS), RingReader::new(&ring, RING_CELLS));
            let mut model = VecDeque::new();
            for (tag, (step, scale)) in (0..).zip(steps) {
                if scale < 12 {
                    writer.raise_scale(&ring, scale as u8);
                }
                if let Some(len) = step {
                    let ((free_records, free_bytes), payload) = (writer.get_free_space(&ring), vec![tag as u8; len]);
                    prop_assert!(!model.is_empty() || len <= free_bytes);
                    if writer.push(&ring, EndpointNumber(7), Header::default(), &payload) {
                        model.push_back(payload);
                    } else {
                        prop_assert!(free_records == 0 || len > free_bytes);
                    }
                } else {
                    let record = reader.pop(&ring, |record| (record.payload.as_ptr().addr(), record.payload.to_vec()));
                    let (address, payload) = record.unzip();
                    prop_assert!(address.unwrap_or(0) < ring.data.as_ptr().addr() + writer.get_limit() as usize);
                    prop_assert_eq!(payload, model.pop_front());
                    prop_assert!(!reader.release_space(&ring));
                }
            }
        }
    }

    #[test]
    fn drained_inbox_rewinds_without_losing_capacity() {
        let ring = Box::new(Ring::new_zeroed());
        let (mut writer, mut reader) =
            (RingWriter::resume(0, 0), RingReader::new(&ring, RING_CELLS));
        let mut push_record =
            || writer.push(&ring, EndpointNumber(7), Header::default(), &[1; 4096]);
        for round in 0..100 {
            assert!(push_record());
            let start = reader.pop(&ring, |record| record.payload.as_ptr().addr()).unwrap();
            assert!(round < 3 || start - ring.data.as_ptr().addr() < REWIND_BYTES as usize);
            assert!(!(reader.release_space(&ring) || reader.allow_rewind(&ring)));
        }
        assert!((0..).take_while(|_| push_record()).count() >= Ring::DATA_BYTES / 4096 - 2);
    }
}
