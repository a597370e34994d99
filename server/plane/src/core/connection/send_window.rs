//! A connection's unacknowledged frames, and the lane credits that limit further ones.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use trunkline_proto::Malformed;
use trunkline_proto::ids::{INITIAL_SEQUENCE, SequenceNumber};

use super::credits::{BASE_CREDITS, CREDIT_LIFETIME, UNLIMITED_CREDITS};
use crate::core::common::keys::FlowKey;
use crate::transport::{Lane, MAX_LANES};

/// A batch that counts as delivered when its frame is acknowledged, unless an RNR NAK comes first.
#[derive(Clone, Copy)]
pub(crate) struct SentBatch {
    pub flow: FlowKey,
    pub attempt: u32,
    /// The sequence number after its last message.
    pub next: SequenceNumber,
}

struct SentFrame {
    number: u32,
    len: u32,
    /// The lane whose credit it holds.
    lane: Option<u8>,
}

pub(crate) struct SendWindow {
    /// The peer's maximum frame size on each lane.
    frame_bytes: Box<[usize]>,
    next_number: u32,
    acknowledged: u32,
    frames: VecDeque<SentFrame>,
    /// Each batch with the number of its frame.
    batches: VecDeque<(u32, SentBatch)>,
    bytes_in_flight: usize,
    credits: [u8; MAX_LANES],
    used_credits: [u8; MAX_LANES],
    sent_at: Instant,
    /// A frame whose round trip is being timed.
    rtt_sample: Option<(u32, Instant)>,
}

impl SendWindow {
    pub fn new(frame_bytes: Box<[usize]>, now: Instant) -> Self {
        Self {
            frame_bytes,
            next_number: INITIAL_SEQUENCE,
            acknowledged: INITIAL_SEQUENCE,
            frames: VecDeque::new(),
            batches: VecDeque::new(),
            bytes_in_flight: 0,
            credits: [BASE_CREDITS; MAX_LANES],
            used_credits: [0; MAX_LANES],
            sent_at: now,
            rtt_sample: None,
        }
    }

    pub fn lane_count(&self) -> usize {
        self.frame_bytes.len()
    }

    pub fn get_smallest_frame_bytes(&self) -> usize {
        self.frame_bytes[0]
    }

    pub fn get_largest_frame_bytes(&self) -> usize {
        self.frame_bytes[self.lane_count() - 1]
    }

    pub fn bytes_in_flight(&self) -> usize {
        self.bytes_in_flight
    }

    pub fn memory_bytes(&self) -> usize {
        self.frames.capacity() * size_of::<SentFrame>()
            + self.batches.capacity() * size_of::<(u32, SentBatch)>()
    }

    /// The largest frame size for which a lane has a credit.
    #[inline]
    pub fn get_frame_capacity(&mut self, now: Instant) -> Option<usize> {
        if self.frames.is_empty()
            && self.credits[0] != UNLIMITED_CREDITS
            && now > self.sent_at + CREDIT_LIFETIME
        {
            self.credits = [BASE_CREDITS; MAX_LANES];
        }
        (0..self.lane_count())
            .rfind(|&lane| self.has_credit(lane))
            .map(|lane| self.frame_bytes[lane])
    }

    /// The smallest lane with a credit that fits `len`, which is at most the frame capacity.
    #[inline]
    pub fn select_lane(&self, len: usize) -> Lane {
        let is_usable_lane = |&lane: &usize| len <= self.frame_bytes[lane] && self.has_credit(lane);
        Lane(
            (0..self.lane_count())
                .find(is_usable_lane)
                .expect("a frame is built within the capacity"),
        )
    }

    fn has_credit(&self, lane: usize) -> bool {
        self.used_credits[lane] < self.credits[lane]
    }

    /// Whether one more frame uses up half of a lane's credits.
    pub fn is_low_on_credits(&self, lane: Lane) -> bool {
        self.used_credits[lane.0] >= self.credits[lane.0] / 2
    }

    /// Records that the frame being built carries `batch`.
    #[inline]
    pub fn add_batch(&mut self, batch: SentBatch) {
        self.batches.push_back((self.next_number, batch));
    }

    /// Allocates the number of the frame being built.
    pub fn allocate_frame_number(&mut self) -> u32 {
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        number
    }

    /// Records a sent frame, which consumes a credit of `lane` if that is given.
    #[inline]
    pub fn add_frame(&mut self, number: u32, len: usize, lane: Option<Lane>, now: Instant) {
        if let Some(lane) = lane {
            self.used_credits[lane.0] += 1;
        }
        self.frames.push_back(SentFrame {
            number,
            len: len as u32,
            lane: lane.map(|lane| lane.0 as u8),
        });
        self.bytes_in_flight += len;
        self.sent_at = now;
        self.rtt_sample.get_or_insert((number, now));
    }

    /// Applies a header's cumulative ACK and credits. Returns an RTT sample, if one completed.
    #[inline]
    pub fn apply_ack(
        &mut self,
        next: u32,
        credits: [u8; MAX_LANES],
        now: Instant,
    ) -> Result<Option<Duration>, Malformed> {
        if next.wrapping_sub(self.acknowledged) > self.next_number.wrapping_sub(self.acknowledged) {
            return Err(Malformed::new("the number of an acknowledged frame", next));
        }
        self.acknowledged = next;
        self.credits = credits.map(|credits| credits.max(BASE_CREDITS));
        while let Some(frame) = self.frames.front().filter(|frame| is_before(frame.number, next)) {
            self.bytes_in_flight -= frame.len as usize;
            if let Some(lane) = frame.lane {
                self.used_credits[usize::from(lane)] -= 1;
            }
            self.frames.pop_front();
        }
        Ok(self
            .rtt_sample
            .take_if(|(number, _)| is_before(*number, next))
            .map(|(_, sent_at)| now - sent_at))
    }

    /// The next batch whose frame has been acknowledged.
    #[inline]
    pub fn pop_acknowledged_batch(&mut self) -> Option<SentBatch> {
        self.batches.front().filter(|(number, _)| is_before(*number, self.acknowledged))?;
        self.batches.pop_front().map(|(_, batch)| batch)
    }
}

fn is_before(number: u32, other_number: u32) -> bool {
    (number.wrapping_sub(other_number) as i32) < 0
}
