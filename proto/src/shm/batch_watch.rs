//! Lets an engine deliver a batch of messages that an endpoint has logged and not written.
//!
//! In a flood, an endpoint collects messages for a direct connection until its next poll. Their
//! sends are complete, so it may never poll. Its engine therefore checks this record periodically
//! while there are batches, and adopts the replay logs if one batch is open at two checks.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use zerocopy::FromBytes;

/// The state of one port's batches.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct BatchWatch {
    /// Incremented when a batch opens and when it is written, so it is odd while one is open.
    change_count: AtomicU32,
    /// Not zero while the engine checks, or has been asked to.
    is_watched: AtomicU32,
}

/// What the engine must do after a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchCheck {
    /// Check again later.
    Repeat,
    /// Stop checking.
    Stop,
    /// Adopt the logs, and stop checking.
    AdoptLogs,
}

impl BatchWatch {
    /// For the endpoint: records that a message, which it has just appended to a log, is unwritten.
    /// Returns whether the engine must be sent `Command::WatchBatches`.
    #[inline]
    pub fn record_unwritten_message(&self) -> bool {
        let change_count = self.change_count.load(Relaxed);
        if change_count.is_multiple_of(2) {
            self.change_count.store(change_count + 1, SeqCst);
        }
        // Pairs with the fence in `check_batches`: either that sees the message, or this the zero.
        self.is_watched.load(SeqCst) == 0 && self.is_watched.swap(1, SeqCst) == 0
    }

    /// For the endpoint: records that no logged message is unwritten.
    #[inline]
    pub fn close_batch(&self) {
        let change_count = self.change_count.load(Relaxed);
        self.change_count.store(change_count.wrapping_add(change_count % 2), Relaxed);
    }

    /// For the endpoint: records that its next engine has not been asked to check.
    pub fn clear_request(&self) {
        self.is_watched.store(0, Relaxed);
    }

    /// For the engine: the value to compare with at the first check.
    pub fn read_change_count(&self) -> u32 {
        self.change_count.load(Relaxed)
    }

    /// For the engine: checks for changes since `last_change_count`, which it updates.
    pub fn check_batches(&self, last_change_count: &mut u32) -> BatchCheck {
        self.is_watched.store(0, SeqCst);
        fence(SeqCst);
        let change_count = self.change_count.load(SeqCst);
        if std::mem::replace(last_change_count, change_count) != change_count {
            self.is_watched.store(1, SeqCst);
            return BatchCheck::Repeat;
        }
        if change_count.is_multiple_of(2) { BatchCheck::Stop } else { BatchCheck::AdoptLogs }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_a_batch_that_stays_open_is_adopted() {
        let watch = BatchWatch::new_zeroed();
        assert!(watch.record_unwritten_message() && !watch.record_unwritten_message());
        let mut last_change_count = watch.read_change_count();
        watch.close_batch();
        assert!(!watch.record_unwritten_message());
        assert_eq!(watch.check_batches(&mut last_change_count), BatchCheck::Repeat);
        assert_eq!(watch.check_batches(&mut last_change_count), BatchCheck::AdoptLogs);

        assert!(watch.record_unwritten_message(), "a later message of the batch is not watched");
        watch.close_batch();
        assert_eq!(watch.check_batches(&mut last_change_count), BatchCheck::Repeat);
        assert_eq!(watch.check_batches(&mut last_change_count), BatchCheck::Stop);
    }
}
