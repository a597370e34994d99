//! The in-flight limits of a connection: they grow with its bandwidth-delay product, and shrink
//! with its queueing delay while several jobs use it.
//!
//! The scheduler orders jobs only until a frame is sent. Data in flight waits in the FIFO queues of
//! sockets, adapters and switches, and a full window can take a millisecond to drain. So the window
//! of a shared connection shrinks while its RTT stays well above the minimum, and grows otherwise.

use std::time::{Duration, Instant};

use trunkline_proto::shm::WindowScale;

use super::window_scaler::WindowScaler;
use crate::core::common::keys::JobKey;

/// The tolerated queueing delay, in addition to half the minimum RTT.
const TARGET_DELAY: Duration = Duration::from_micros(60);
/// The same for the chunk size. It is higher because small chunks cost CPU time.
const BULK_TARGET_DELAY: Duration = Duration::from_millis(1);
const MAX_CHUNK_SHIFT: u32 = 6;
/// Consecutive slow RTT samples that indicate a standing queue rather than a descheduled engine.
const SAMPLE_THRESHOLD: u32 = 4;
const MIN_WINDOW_BYTES: usize = 16 << 10;
const STEP_BYTES: usize = 4 << 10;
/// How long a connection counts as shared after consecutive sends of different jobs.
const SHARING_TIMEOUT: Duration = Duration::from_secs(1);
/// Counted for each delivered message in addition to its bytes, because an endpoint also limits the
/// number of its unacknowledged messages.
const MESSAGE_COST_BYTES: u64 = 256;

pub(crate) struct CongestionControl {
    is_enabled: bool,
    /// The frame window at a scale of 1.
    base_bytes: usize,
    message_scaler: WindowScaler,
    bulk_scaler: WindowScaler,
    window_bytes: usize,
    min_rtt: Option<Duration>,
    slow_sample_count: u32,
    /// The number of times that the chunk size is halved.
    chunk_shift: u32,
    /// Consecutive samples above [`BULK_TARGET_DELAY`], or if negative, well below it.
    bulk_sample_count: i32,
    /// The last two jobs that sent, latest first, and when they did.
    last_senders: [Option<(JobKey, Instant)>; 2],
    shared_until: Option<Instant>,
}

impl CongestionControl {
    /// `base_bytes` and `bulk_base_bytes` are the windows of frames and of bulk data at a scale of 1.
    pub fn new(base_bytes: usize, bulk_base_bytes: u64, is_enabled: bool) -> Self {
        Self {
            is_enabled,
            base_bytes,
            message_scaler: WindowScaler::new(base_bytes as u64 / 2),
            // One peer gets three quarters of an endpoint's staging, and each chunk occupies that
            // for more than two round trips.
            bulk_scaler: WindowScaler::new(bulk_base_bytes / 6),
            window_bytes: base_bytes,
            min_rtt: None,
            slow_sample_count: 0,
            chunk_shift: 0,
            bulk_sample_count: 0,
            last_senders: [None; 2],
            shared_until: None,
        }
    }

    /// The bytes of frames that may be in flight.
    pub fn window_bytes(&self) -> usize {
        self.window_bytes
    }

    #[inline]
    pub fn get_scale(&self) -> WindowScale {
        WindowScale { messages: self.message_scaler.factor(), bulk: self.bulk_scaler.factor() }
    }

    #[inline]
    fn get_max_window_bytes(&self) -> usize {
        self.base_bytes * usize::from(self.message_scaler.factor())
    }

    #[inline]
    pub fn record_delivered_messages(&mut self, count: u32, bytes: u32, now: Instant) {
        let cost = u64::from(bytes) + u64::from(count) * MESSAGE_COST_BYTES;
        self.message_scaler.record_delivery(cost, self.get_min_rtt(), now);
        if self.shared_until.is_none() {
            self.window_bytes = self.get_max_window_bytes();
        }
    }

    /// Records bulk data of either direction.
    pub fn record_delivered_chunk(&mut self, bytes: u64, now: Instant) {
        self.bulk_scaler.record_delivery(bytes, self.get_min_rtt(), now);
    }

    /// Widens the bulk window, so that the default has two chunks for each of `count` lanes.
    pub fn set_bulk_lane_count(&mut self, count: usize) {
        let factor = count.div_ceil(2).next_power_of_two().min(WindowScale::MAX_FACTOR.into());
        self.bulk_scaler.set_min_factor(factor as u8);
    }

    /// The current size of a bulk chunk.
    pub fn get_chunk_bytes(&self, max_bytes: u64) -> u64 {
        (max_bytes >> self.chunk_shift).max(max_bytes.min(MIN_WINDOW_BYTES as u64))
    }

    /// The lowest RTT sample, or zero before the first.
    pub fn get_min_rtt(&self) -> Duration {
        self.min_rtt.unwrap_or_default()
    }

    #[inline]
    pub fn record_sender(&mut self, job: JobKey, now: Instant) {
        let previous = self.last_senders[0].replace((job, now));
        if previous.is_none_or(|(previous_job, _)| previous_job == job) {
            return;
        }
        self.last_senders[1] = previous;
        if self.is_enabled && self.shared_until.replace(now + SHARING_TIMEOUT).is_none() {
            // A connection that has always been full has not measured its minimum RTT yet.
            self.window_bytes = self.base_bytes.min(MIN_WINDOW_BYTES);
        }
    }

    pub fn iter_last_senders(&self) -> impl Iterator<Item = (JobKey, Instant)> {
        self.last_senders.into_iter().flatten()
    }

    pub fn record_rtt(&mut self, rtt: Duration, now: Instant) {
        let min_rtt = *self.min_rtt.insert(self.min_rtt.map_or(rtt, |previous| previous.min(rtt)));
        if self.shared_until.take_if(|until| now >= *until).is_some() {
            (self.window_bytes, self.chunk_shift) = (self.get_max_window_bytes(), 0);
        }
        if self.shared_until.is_some() {
            let queueing_delay = rtt.saturating_sub(min_rtt + min_rtt / 2);
            self.adjust_window(queueing_delay);
            self.adjust_chunk_size(queueing_delay);
        }
    }

    fn adjust_chunk_size(&mut self, queueing_delay: Duration) {
        self.bulk_sample_count = match queueing_delay {
            _ if queueing_delay > BULK_TARGET_DELAY => self.bulk_sample_count.max(0) + 1,
            _ if queueing_delay < BULK_TARGET_DELAY / 3 => self.bulk_sample_count.min(0) - 1,
            _ => 0,
        };
        if self.bulk_sample_count.unsigned_abs() == SAMPLE_THRESHOLD {
            let step = std::mem::take(&mut self.bulk_sample_count).signum();
            self.chunk_shift = self.chunk_shift.saturating_add_signed(step).min(MAX_CHUNK_SHIFT);
        }
    }

    fn adjust_window(&mut self, queueing_delay: Duration) {
        let is_slow = queueing_delay > TARGET_DELAY;
        self.slow_sample_count = if is_slow { self.slow_sample_count.saturating_add(1) } else { 0 };
        let bytes = match self.slow_sample_count {
            0 => self.window_bytes + STEP_BYTES,
            1..SAMPLE_THRESHOLD => self.window_bytes,
            _ => (self.window_bytes / 4 * 3).max(MIN_WINDOW_BYTES),
        };
        self.window_bytes = bytes.min(self.get_max_window_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_BYTES: usize = 128 << 10;

    /// The window after a flood has kept it full, on a connection that moves
    /// `bytes_per_microsecond`.
    fn converge_window(
        control: &mut CongestionControl,
        bytes_per_microsecond: usize,
        now: Instant,
    ) -> usize {
        control.record_rtt(Duration::from_micros(10), now);
        for _ in 0..100 {
            let queueing_delay = (control.window_bytes() / bytes_per_microsecond) as u64;
            control.record_rtt(Duration::from_micros(10 + queueing_delay), now);
        }
        control.window_bytes()
    }

    #[test]
    fn window_shrinks_only_on_slow_shared_connection() {
        let (mut control, now) = (CongestionControl::new(MAX_BYTES, 4 << 20, true), Instant::now());
        let mut jobs = slotmap::SlotMap::<JobKey, ()>::default();
        control.record_sender(jobs.insert(()), now);
        assert_eq!(converge_window(&mut control, 125, now), MAX_BYTES);
        control.record_sender(jobs.insert(()), now);
        assert_eq!(converge_window(&mut control, 125, now), MIN_WINDOW_BYTES);
        assert_eq!(converge_window(&mut control, 12_500, now), MAX_BYTES);
        assert_eq!(converge_window(&mut control, 125, now + SHARING_TIMEOUT), MAX_BYTES);
    }

    #[test]
    fn chunks_shrink_until_queueing_delay_is_low() {
        for (bytes_per_microsecond, expected) in [(125, 16 << 10), (12_500, 1 << 20)] {
            let (mut control, now) =
                (CongestionControl::new(MAX_BYTES, 4 << 20, true), Instant::now());
            let mut jobs = slotmap::SlotMap::<JobKey, ()>::default();
            (0..2).for_each(|_| control.record_sender(jobs.insert(()), now));
            control.record_rtt(Duration::from_micros(10), now);
            for _ in 0..100 {
                let queueing_delay = 4 * control.get_chunk_bytes(1 << 20) / bytes_per_microsecond;
                control.record_rtt(Duration::from_micros(10 + queueing_delay), now);
            }
            assert_eq!(control.get_chunk_bytes(1 << 20), expected);
        }
    }
}
