//! Restores the order of a connection's frames. An out-of-order frame is copied, so that its
//! receive buffer is free immediately.

use rustc_hash::FxHashMap;
use trunkline_proto::Malformed;
use trunkline_proto::ids::INITIAL_SEQUENCE;

/// More than the largest window lets a peer send.
const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// The overhead of an entry.
const ENTRY_BYTES: usize = 64;

pub(crate) struct ReorderBuffer {
    next_number: u32,
    frames: FxHashMap<u32, Box<[u8]>>,
    buffered_bytes: usize,
}

impl ReorderBuffer {
    pub fn new() -> Self {
        Self { next_number: INITIAL_SEQUENCE, frames: FxHashMap::default(), buffered_bytes: 0 }
    }

    /// The number of the first unprocessed frame.
    #[inline]
    pub fn next_number(&self) -> u32 {
        self.next_number
    }

    pub fn memory_bytes(&self) -> usize {
        self.buffered_bytes
    }

    /// Marks the next frame as processed.
    #[inline]
    pub fn advance(&mut self) {
        self.next_number = self.next_number.wrapping_add(1);
    }

    pub fn insert(&mut self, number: u32, frame: &[u8]) -> Result<(), Malformed> {
        if (number.wrapping_sub(self.next_number) as i32) < 0 || self.frames.contains_key(&number) {
            return Err(Malformed::new("the number of a duplicate frame", number));
        }
        self.buffered_bytes += frame.len() + ENTRY_BYTES;
        if self.buffered_bytes > MAX_BUFFERED_BYTES {
            return Err(Malformed::new("the size of the out-of-order frames", self.buffered_bytes));
        }
        self.frames.insert(number, frame.into());
        Ok(())
    }

    /// Removes the next frame, if it is buffered.
    #[inline]
    pub fn pop_next(&mut self) -> Option<Box<[u8]>> {
        if self.frames.is_empty() {
            return None;
        }
        let frame = self.frames.remove(&self.next_number)?;
        self.buffered_bytes -= frame.len() + ENTRY_BYTES;
        Some(frame)
    }
}
