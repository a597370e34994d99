//! A worker's buffers: their sizes, their contents, and their use after an operation has ended.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

use rand::RngExt;
use trunkline::Buffer;
use trunkline_tests::pattern;

use crate::history::Operation;
use crate::plan::Random;

/// Overwrites a buffer that the library has returned, so that a late read of it shows at the reader.
const POISON: u8 = 0xdb;
/// The buffers of successful operations that are kept before the oldest is freed for reuse.
const QUARANTINE_LEN: usize = 8;

pub enum Memory {
    Heap(Vec<u8>),
    Region(Buffer<u8>),
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Region(bytes) => bytes,
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Region(bytes) => bytes,
        }
    }
}

/// A length for each protocol: within a cache line, eager, inline, one chunk and several.
pub fn choose_length(random: &mut Random) -> usize {
    let range = match random.random_range(0..40) {
        0..8 => 0..64,
        8..16 => 64..2 << 10,
        16..21 => 2 << 10..16 << 10,
        21..26 => 16 << 10..32 << 10,
        26..39 => 32 << 10..96 << 10,
        _ => 96 << 10..640 << 10,
    };
    random.random_range(range)
}

/// Panics unless `actual_bytes`, which `operation` returned, is `expected`.
pub fn verify_bytes(actual_bytes: &[u8], expected: &[u8], operation: Operation) {
    assert_eq!(actual_bytes.len(), expected.len(), "wrong length from {operation:?}");
    if actual_bytes != expected {
        let offset =
            actual_bytes.iter().zip(expected).take_while(|(left, right)| left == right).count();
        let range = offset..actual_bytes.len().min(offset + 8);
        panic!(
            "wrong bytes from {operation:?} at offset {offset} of {}: {:02x?}, expected {:02x?} \
             (released buffers hold {POISON:02x})",
            actual_bytes.len(),
            &actual_bytes[range.clone()],
            &expected[range],
        );
    }
}

pub fn verify_pattern(actual_bytes: &[u8], len: usize, seed: u64, operation: Operation) {
    verify_bytes(actual_bytes, &pattern::generate(len, seed), operation);
}

/// Buffers that the library has returned. Nothing may write to them any more.
#[derive(Default)]
pub struct Quarantine {
    recent_buffers: VecDeque<(Memory, Operation)>,
    /// A late write is likeliest after an error, so these stay until the worker exits.
    retained_buffers: Vec<(Memory, Operation)>,
    failure_count: usize,
}

impl Quarantine {
    pub fn add(&mut self, mut memory: Memory, operation: Operation, has_succeeded: bool) {
        memory.fill(POISON);
        // Every other buffer of a failed operation is freed like the rest, as that can be unsafe too.
        if !has_succeeded && self.retained_buffers.len() <= self.failure_count / 2 {
            self.retained_buffers.push((memory, operation));
        } else {
            self.recent_buffers.push_back((memory, operation));
        }
        self.failure_count += usize::from(!has_succeeded);
        if self.recent_buffers.len() > QUARANTINE_LEN {
            self.recent_buffers.pop_front().iter().for_each(verify_poison);
        }
    }

    pub fn verify_all(&self) {
        self.recent_buffers.iter().chain(&self.retained_buffers).for_each(verify_poison);
    }
}

fn verify_poison((memory, operation): &(Memory, Operation)) {
    let is_intact = memory.chunks(4096).all(|page| page == &[POISON; 4096][..page.len()]);
    assert!(is_intact, "the buffer of {operation:?} was written after it had been returned");
}
