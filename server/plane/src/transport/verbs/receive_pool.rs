//! The buffers of one SRQ: when to add some, and how to get back those that an adapter has lost.
//!
//! A queue pair that fails in the middle of a message may never complete its buffer. Buffers are
//! consumed in order, so one that a later buffer has overtaken is either lost or still being
//! filled. An *audit* tells which: once every frame lane has completed a later buffer, none of
//! them is filling it. The peers are asked for an echo on each lane to make that happen.

use rustc_hash::FxHashSet;

use super::layout::RECEIVE_BYTES_PER_LANE;
use super::sys::{Completion, ReceiveBufferSet};

/// The numbers are sequence numbers of buffers.
enum AuditState {
    Idle,
    /// A lane has closed when this was the last posted buffer.
    Waiting(u64),
    /// This buffer was posted after that, and has completed.
    Due(u64),
    /// The queue pairs with these numbers have not completed a buffer after this one.
    Running(u64, FxHashSet<u32>),
}

pub struct ReceivePool {
    pub buffers: ReceiveBufferSet,
    buffer_bytes: u32,
    lane_count: u32,
    /// The buffers that have completed since the completion queue was last empty.
    burst_count: u32,
    /// The lanes that have closed since a buffer last completed.
    closed_lane_count: u32,
    /// The last posted buffer when a lane last closed.
    last_closure: u64,
    audit: AuditState,
}

impl ReceivePool {
    pub fn new(buffer_bytes: u32) -> Self {
        Self {
            buffers: ReceiveBufferSet::new(buffer_bytes),
            buffer_bytes,
            lane_count: 0,
            burst_count: 0,
            closed_lane_count: 0,
            last_closure: 0,
            audit: AuditState::Idle,
        }
    }

    pub fn add_lane(&mut self) {
        self.lane_count += 1;
    }

    /// Records that the queue pair with `number` has stopped and been drained.
    pub fn remove_lane(&mut self, number: u32, is_frame_lane: bool) {
        self.lane_count -= 1;
        self.closed_lane_count += u32::from(is_frame_lane);
        self.last_closure = self.buffers.post_count();
        match &mut self.audit {
            AuditState::Idle => self.audit = AuditState::Waiting(self.last_closure),
            AuditState::Running(_, awaited_lanes) => _ = awaited_lanes.remove(&number),
            _ => {}
        }
    }

    /// The bytes of the buffer of `completion`, or `None` if an audit has reclaimed it.
    #[inline]
    pub fn take_buffer(&mut self, completion: &Completion) -> Option<&[u8]> {
        let (sequence, bytes) = self.buffers.take_buffer(completion)?;
        (self.burst_count, self.closed_lane_count) = (self.burst_count + 1, 0);
        match &mut self.audit {
            AuditState::Waiting(closure) if sequence > *closure => {
                self.audit = AuditState::Due(sequence);
            }
            AuditState::Running(threshold, awaited_lanes) if sequence > *threshold => {
                awaited_lanes.remove(&completion.queue_pair_number());
            }
            _ => {}
        }
        Some(bytes)
    }

    /// Whether more than half of the buffers have just been in use at once.
    #[inline]
    pub fn take_low_water_event(&mut self, has_backlog: bool) -> bool {
        let is_low = 2 * self.burst_count > self.buffers.count();
        if is_low || !has_backlog {
            self.burst_count = 0;
        }
        is_low
    }

    /// Whether it is too small for its lanes, or may have lost every buffer, which no audit shows.
    #[inline]
    pub fn needs_more_buffers(&self) -> bool {
        let count = self.buffers.count();
        let min_bytes = u64::from(self.lane_count) * RECEIVE_BYTES_PER_LANE;
        count > 0
            && (u64::from(count) * u64::from(self.buffer_bytes) < min_bytes
                || self.closed_lane_count >= count)
    }

    #[inline]
    pub fn is_audit_due(&self) -> bool {
        matches!(self.audit, AuditState::Due(_))
    }

    /// Starts an audit that is due. If a buffer has been overtaken, `request_echoes` is called, and
    /// returns the queue pair numbers of the frame lanes.
    pub fn start_audit(&mut self, request_echoes: impl FnOnce() -> FxHashSet<u32>) {
        if let AuditState::Due(threshold) = self.audit {
            let has_suspects = self.buffers.has_buffers_before(threshold);
            let awaited_lanes = if has_suspects { request_echoes() } else { FxHashSet::default() };
            self.audit = AuditState::Running(threshold, awaited_lanes);
        }
    }

    /// Ends an audit that waits for no lane. Returns the number of buffers that it has reclaimed.
    #[inline]
    pub fn finish_audit(&mut self) -> usize {
        match self.audit {
            AuditState::Running(threshold, ref awaited_lanes) if awaited_lanes.is_empty() => {
                self.audit = match self.last_closure {
                    closure if closure >= threshold => AuditState::Waiting(closure),
                    _ => AuditState::Idle,
                };
                self.buffers.reclaim_buffers_before(threshold)
            }
            _ => 0,
        }
    }
}
