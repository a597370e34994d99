//! The lock that lets several endpoints of a node write into one inbox.
//!
//! The ring's one writer lives in shared memory, behind a lock that names its holder. Nobody waits
//! on the lock, and one whose holder has died is taken over, so a death cannot block the inbox.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::AtomicU64;
use super::{RING_CELLS, Ring, RingWriter};

/// Why nothing was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PushError {
    /// The ring is full.
    Full,
    /// Another sender is writing.
    Busy,
}

/// The shared writer of an inbox.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[derive(Default)]
#[repr(C, align(128))]
pub struct ProducerLock {
    lock_owner: AtomicU64,
    tail: AtomicU64,
    head: AtomicU64,
}

impl ProducerLock {
    /// Whether a sender holds the lock.
    pub fn is_locked(&self) -> bool {
        self.lock_owner.load(Relaxed) != 0
    }

    /// Whether the reader of `ring` has passed every record whose sender has unlocked.
    pub fn is_drained(&self, ring: &Ring) -> bool {
        let mut writer = RingWriter::resume(self.tail.load(Relaxed), self.head.load(Relaxed));
        writer.get_free_space(ring).0 == RING_CELLS
    }

    /// Passes the writer of `ring` to `write`, which returns whether its record fitted.
    /// `caller_id` identifies the caller to the `is_dead` of other senders.
    #[inline]
    pub fn with_writer(
        &self,
        ring: &Ring,
        caller_id: NonZeroU64,
        is_dead: impl FnOnce(u64) -> bool,
        write: impl FnOnce(&mut RingWriter) -> bool,
    ) -> Result<(), PushError> {
        // Pairs with the store that unlocks, below.
        let lock = |from| self.lock_owner.compare_exchange(from, caller_id.get(), Acquire, Relaxed);
        let is_taken_over = match lock(0) {
            Ok(_) => false,
            Err(lock_owner) if is_dead(lock_owner) && lock(lock_owner).is_ok() => true,
            Err(_) => return Err(PushError::Busy),
        };
        let mut writer = RingWriter::resume(self.tail.load(Relaxed), self.head.load(Relaxed));
        if is_taken_over {
            writer.skip_completed_records(ring);
            // This sender may die too, and the next steps over one record only.
            self.tail.store(writer.suspend().0, Relaxed);
        }
        let write_result = write(&mut writer);
        let (tail, head) = writer.suspend();
        // Both after the record's stamp, so that a death in between leaves no gap.
        self.head.store(head, Release);
        self.tail.store(tail, Release);
        self.lock_owner.store(0, Release);
        if write_result { Ok(()) } else { Err(PushError::Full) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    use zerocopy::FromZeros;

    use super::*;
    use crate::ids::EndpointNumber;
    use crate::message::Header;
    use crate::shm::RingReader;

    #[test]
    fn lock_of_dead_sender_is_taken_over() {
        for is_write_complete in [false, true] {
            let (ring, lock) = (Box::new(Ring::new_zeroed()), ProducerLock::default());
            let [dead_sender, live_sender] = [1, 2].map(|name| NonZeroU64::new(name).unwrap());
            let push_byte = |writer: &mut RingWriter, byte| {
                writer.push(&ring, EndpointNumber(0), Header::default(), &[byte; 100])
            };
            let simulate_owner_death = |writer: &mut RingWriter| {
                assert!(!is_write_complete || push_byte(writer, 1));
                resume_unwind(Box::new(()))
            };
            catch_unwind(AssertUnwindSafe(|| {
                lock.with_writer(&ring, dead_sender, |_| false, simulate_owner_death)
            }))
            .unwrap_err();

            let acquire_and_write = |is_dead| {
                lock.with_writer(&ring, live_sender, |_| is_dead, |writer| push_byte(writer, 2))
            };
            assert_eq!(acquire_and_write(false), Err(PushError::Busy));
            assert_eq!(acquire_and_write(true), Ok(()));
            let mut reader = RingReader::new(&ring, RING_CELLS);
            let read_bytes: Vec<_> =
                std::iter::from_fn(|| reader.pop(&ring, |record| record.payload[99])).collect();
            assert_eq!(read_bytes, if is_write_complete { vec![1, 2] } else { vec![2] });
        }
    }
}
