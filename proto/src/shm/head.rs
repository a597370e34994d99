//! The head index, through which the reader of a ring or a queue releases space to its writer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicU32, AtomicU64, fence};

/// The reader's position. Two cache lines, as processors fetch them in pairs.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Head {
    position: AtomicU64,
    is_space_requested: AtomicU32,
}

impl Head {
    /// For the writer: everything before this may be overwritten.
    #[inline]
    pub(super) fn load(&self) -> u64 {
        self.position.load(Acquire)
    }

    /// For the writer: requests a wake-up at the next release. Retry the write after this.
    pub(super) fn request_space(&self) {
        self.is_space_requested.store(1, Release);
        // Pairs with the fence in `publish`.
        fence(SeqCst);
    }

    /// For the reader. Returns whether a writer has requested space, and must now be woken.
    pub(super) fn publish(&self, position: u64) -> bool {
        // Pairs with the load in `load`.
        self.position.store(position, Release);
        fence(SeqCst);
        self.is_space_requested.load(Relaxed) != 0 && self.is_space_requested.swap(0, Acquire) != 0
    }
}
