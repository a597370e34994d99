//! The queue of entries between an endpoint and an engine: commands one way, events the other.
//!
//! An entry is a few words. The low byte of its first word is their number. Neither side trusts
//! the other: the reader copies an entry out before it decodes it.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::head::Head;
use super::sync::{AtomicU32, AtomicU64, sized};
use crate::Malformed;
use crate::ids::INITIAL_SEQUENCE;

const QUEUE_WORDS: u32 = sized(2048, 4) as u32;
/// The longest entry.
pub(super) const MAX_ENTRY_WORDS: usize = 64;

/// What a [`Queue`] carries.
pub trait Entry: Sized {
    /// Passes its words to `write`, leaving the low byte of the first clear.
    fn encode<T>(&self, write: impl FnOnce(&[u64]) -> T) -> T;
    /// Reads at least one word, and checks every value that has limits.
    fn decode(words: &[u64]) -> Result<Self, Malformed>;
}

#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[derive(Default)]
#[repr(C, align(128))]
struct Tail(AtomicU32);

/// The shared part of a queue.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C)]
pub struct Queue<E> {
    head: Head,
    tail: Tail,
    words: [AtomicU64; QUEUE_WORDS as usize],
    entry: PhantomData<fn(E) -> E>,
}

#[cfg(loom)]
impl<E> Default for Queue<E> {
    fn default() -> Self {
        let (head, tail, words, entry) = Default::default();
        Self { head, tail, words, entry }
    }
}

impl<E> Queue<E> {
    /// Requests a wake-up when the reader next releases space. Retry the write after this.
    pub fn request_space(&self) {
        self.head.request_space();
    }

    /// Empties it for a new reader and a new writer, while it has neither.
    pub fn clear(&self) {
        self.tail.0.store(0, Relaxed);
        self.head.publish(0);
    }

    #[inline]
    fn get_word(&self, position: u32, index: usize) -> &AtomicU64 {
        &self.words[(position.wrapping_add(index as u32) % QUEUE_WORDS) as usize]
    }
}

/// Positions are stored so that zeroed memory means [`INITIAL_SEQUENCE`].
fn encode_position(position: u32) -> u32 {
    position.wrapping_sub(INITIAL_SEQUENCE)
}

/// The writer's private state.
#[derive(Debug)]
pub struct QueueWriter {
    tail: u32,
    /// The head as last seen.
    head: u32,
}

impl Default for QueueWriter {
    fn default() -> Self {
        Self { tail: INITIAL_SEQUENCE, head: INITIAL_SEQUENCE }
    }
}

impl QueueWriter {
    /// Whether `words` more words fit now.
    #[inline]
    pub fn has_space<E>(&mut self, queue: &Queue<E>, words: usize) -> bool {
        let has_space = |head: u32| self.tail.wrapping_sub(head) <= QUEUE_WORDS - words as u32;
        if !has_space(self.head) {
            self.head = (queue.head.load() as u32).wrapping_add(INITIAL_SEQUENCE);
        }
        has_space(self.head)
    }

    /// Writes an entry, unless the queue is full.
    #[inline(always)]
    pub fn push<E: Entry>(&mut self, queue: &Queue<E>, entry: &E) -> bool {
        entry.encode(|words| {
            if !self.has_space(queue, words.len()) {
                return false;
            }
            for (index, word) in words.iter().enumerate() {
                let count = if index == 0 { words.len() as u64 } else { 0 };
                queue.get_word(self.tail, index).store(word | count, Relaxed);
            }
            self.tail = self.tail.wrapping_add(words.len() as u32);
            // Pairs with the load in `QueueReader::is_ready`.
            queue.tail.0.store(encode_position(self.tail), Release);
            true
        })
    }
}

/// The reader's private state.
#[derive(Debug)]
pub struct QueueReader {
    next: u32,
    published_head: u32,
    /// The tail as last seen.
    tail: u32,
    copy: [u64; MAX_ENTRY_WORDS],
}

impl Default for QueueReader {
    fn default() -> Self {
        Self {
            next: INITIAL_SEQUENCE,
            published_head: INITIAL_SEQUENCE,
            tail: INITIAL_SEQUENCE,
            copy: [0; MAX_ENTRY_WORDS],
        }
    }
}

impl QueueReader {
    /// Whether an entry is waiting.
    #[inline]
    pub fn is_ready<E>(&mut self, queue: &Queue<E>) -> bool {
        if self.tail == self.next {
            // Pairs with the store in `QueueWriter::push`.
            self.tail = queue.tail.0.load(Acquire).wrapping_add(INITIAL_SEQUENCE);
        }
        self.tail != self.next
    }

    /// Takes the next entry. Call [`release_space`](Self::release_space) after a batch.
    #[inline]
    pub fn pop<E: Entry>(&mut self, queue: &Queue<E>) -> Result<Option<E>, Malformed> {
        if !self.is_ready(queue) {
            return Ok(None);
        }
        let pending_words = self.tail.wrapping_sub(self.next);
        if pending_words > QUEUE_WORDS {
            return Err(Malformed::new("the number of words in a queue", pending_words));
        }
        self.copy[0] = queue.get_word(self.next, 0).load(Relaxed);
        let count = usize::from(self.copy[0] as u8);
        if count == 0 || count > MAX_ENTRY_WORDS.min(pending_words as usize) {
            return Err(Malformed::new("the number of words in a queue entry", count));
        }
        for index in 1..count {
            self.copy[index] = queue.get_word(self.next, index).load(Relaxed);
        }
        self.next = self.next.wrapping_add(count as u32);
        E::decode(&self.copy[..count]).map(Some)
    }

    /// Releases what was read, once that is a quarter of the queue. Returns whether the writer
    /// requested space, and must now be woken.
    #[inline]
    #[must_use]
    pub fn release_space<E>(&mut self, queue: &Queue<E>) -> bool {
        if self.next.wrapping_sub(self.published_head) < QUEUE_WORDS / 4 {
            return false;
        }
        self.published_head = self.next;
        queue.head.publish(encode_position(self.next).into())
    }
}
