//! Send buffers of one size.

use super::cache::is_within_fair_share;
use super::sizing::SEND_BUFFER_BYTES;
use super::sys::{RegisteredBuffer, ScatterGatherEntry};

/// A send buffer that a request holds.
#[derive(Debug, Clone, Copy)]
pub struct SendBuffer {
    /// The index of its size.
    pub size: u8,
    block: u16,
    offset: u32,
}

pub struct SendPool {
    size: u8,
    blocks: Vec<RegisteredBuffer>,
    /// A stack, because the most recently used buffer is most likely to be in the CPU cache.
    free_buffers: Vec<SendBuffer>,
    count: u32,
    max_count: u32,
}

impl SendPool {
    pub fn new(size: u8, max_count: u32) -> Self {
        Self { size, blocks: Vec::new(), free_buffers: Vec::new(), count: 0, max_count }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.free_buffers.is_empty()
    }

    /// Whether a connection that holds `held_count` buffers may take one that is free or could be
    /// added.
    #[inline]
    pub fn may_take_buffer(&self, held_count: usize) -> bool {
        let addable_count = (self.max_count - self.count) as usize;
        is_within_fair_share(held_count, self.free_buffers.len() + addable_count)
    }

    pub fn add_block(&mut self, buffer: RegisteredBuffer) {
        let (size, block) = (self.size, self.blocks.len() as u16);
        let offsets = (0..buffer.len() as u32).step_by(SEND_BUFFER_BYTES[usize::from(size)] as _);
        self.count += offsets.len() as u32;
        self.free_buffers.extend(offsets.rev().map(|offset| SendBuffer { size, block, offset }));
        self.blocks.push(buffer);
    }

    /// Returns the buffer that `take_buffer` would take.
    #[inline]
    pub fn peek_buffer(&mut self) -> Option<&mut [u8]> {
        let SendBuffer { size, block, offset } = *self.free_buffers.last()?;
        let block = self.blocks[usize::from(block)].as_mut_slice();
        Some(&mut block[offset as usize..][..SEND_BUFFER_BYTES[usize::from(size)] as usize])
    }

    /// Takes the next buffer for a work request that sends its first `len` bytes.
    pub fn take_buffer(&mut self, len: usize) -> (SendBuffer, ScatterGatherEntry<'_>) {
        let buffer = self.free_buffers.pop().expect("a buffer was reserved");
        (buffer, self.blocks[usize::from(buffer.block)].to_sge(buffer.offset as usize, len))
    }

    pub fn release_buffer(&mut self, buffer: SendBuffer) {
        self.free_buffers.push(buffer);
    }
}
