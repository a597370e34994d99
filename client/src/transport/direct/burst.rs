//! Tells a flood of small messages from other traffic.
//!
//! A write to a socket costs microseconds. The messages of a flood are therefore collected into
//! batches, which are written by the endpoint's next poll.

use std::time::{Duration, Instant};

use trunkline_proto::ids::SequenceNumber;

use crate::clock;

/// The longest message that gains from packing.
pub(super) const MAX_BATCHED_MESSAGE_BYTES: usize = 4 << 10;
/// The messages of one burst that make it a flood.
const FLOOD_LENGTH: u32 = 8;
/// A longer time between two sends ends a burst.
const MAX_SEND_INTERVAL: Duration = Duration::from_micros(2);
/// The messages of a flood between two clock reads.
const RATE_SAMPLE_LENGTH: u32 = 64;
/// Consecutive slow samples that end a flood. One can be due to a full window or a preemption.
const MAX_SLOW_SAMPLES: u32 = 3;

pub(super) struct BurstDetector {
    /// The messages of the current burst. A message from the peer ends a burst too.
    length: u32,
    /// Whether the current burst is a flood, or follows one and so is expected to be.
    is_flood: bool,
    /// The peer's next message, as of the last send.
    expected: SequenceNumber,
    /// The end of the last write, or in a flood the start of the rate sample.
    last_clock_read: Instant,
    slow_sample_count: u32,
}

impl BurstDetector {
    pub(super) fn new() -> Self {
        Self {
            length: 0,
            is_flood: false,
            expected: SequenceNumber::FIRST,
            last_clock_read: clock::now(),
            slow_sample_count: 0,
        }
    }

    /// Records a message of `len` bytes, sent while the peer's next message is `expected`.
    #[inline(always)]
    pub(super) fn record_message(&mut self, len: usize, expected: SequenceNumber) {
        if len > MAX_BATCHED_MESSAGE_BYTES {
            (self.length, self.is_flood) = (0, false);
            return;
        }
        if std::mem::replace(&mut self.expected, expected) != expected {
            self.is_flood = self.length >= FLOOD_LENGTH;
            (self.length, self.slow_sample_count) = (0, 0);
        } else if !self.is_flood || self.length % RATE_SAMPLE_LENGTH == RATE_SAMPLE_LENGTH - 1 {
            self.check_rate();
        }
        self.length = self.length.wrapping_add(1);
    }

    /// Whether the last message was part of a flood.
    #[inline]
    pub(super) fn is_flood(&self) -> bool {
        self.is_flood
    }

    #[inline(never)]
    fn check_rate(&mut self) {
        let now = clock::now();
        let elapsed = now - std::mem::replace(&mut self.last_clock_read, now);
        let is_slow = if self.is_flood {
            let is_slow = elapsed > MAX_SEND_INTERVAL * RATE_SAMPLE_LENGTH;
            self.slow_sample_count = if is_slow { self.slow_sample_count + 1 } else { 0 };
            self.slow_sample_count == MAX_SLOW_SAMPLES
        } else {
            elapsed > MAX_SEND_INTERVAL
        };
        if is_slow {
            (self.length, self.slow_sample_count) = (0, 0);
        }
        self.is_flood = !is_slow && (self.is_flood || self.length + 1 >= FLOOD_LENGTH);
    }

    /// Records the end of a write, whose own duration is not a pause of the sender.
    #[inline]
    pub(super) fn record_write(&mut self) {
        self.last_clock_read = clock::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `count` messages of 8 bytes at `interval`, and returns how many were part of a flood.
    fn count_flood_messages(
        detector: &mut BurstDetector,
        count: usize,
        interval: Duration,
        expected: u32,
    ) -> usize {
        let is_flood = |_: &usize| {
            clock::sleep(interval);
            detector.record_message(8, SequenceNumber(expected));
            detector.is_flood()
        };
        (0..count).filter(is_flood).count()
    }

    #[test]
    fn flood_is_predicted_until_a_short_burst() {
        clock::set_virtual_time(Some(Duration::ZERO));
        let mut detector = BurstDetector::new();
        let flood_counts: Vec<_> = (0..)
            .zip([1, 64, 64, 1, 1])
            .map(|(reply, count)| count_flood_messages(&mut detector, count, Duration::ZERO, reply))
            .collect();
        assert_eq!(flood_counts, [0, 57, 64, 1, 0]);
    }

    #[test]
    fn slow_stream_ends_a_flood_and_starts_none() {
        clock::set_virtual_time(Some(Duration::ZERO));
        let (mut detector, interval) = (BurstDetector::new(), 5 * MAX_SEND_INTERVAL);
        assert_eq!(count_flood_messages(&mut detector, 1000, interval, 0), 0);
        assert!(count_flood_messages(&mut detector, 1000, Duration::ZERO, 0) > 990);
        assert!(count_flood_messages(&mut detector, 1000, interval, 0) < 256);
    }
}
