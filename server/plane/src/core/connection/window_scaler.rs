//! Scales a window to the measured product of a connection's delivery rate and minimum RTT.
//!
//! A window that limits the rate yields a product near its own size, so it doubles until something
//! else is the limit. The minimum RTT excludes queueing, so a slow link does not enlarge it.

use std::time::{Duration, Instant};

use trunkline_proto::shm::WindowScale;

/// The delivery rate is averaged over this many RTTs, and at least `MIN_INTERVAL`.
const RTTS_PER_INTERVAL: u32 = 4;
const MIN_INTERVAL: Duration = Duration::from_millis(1);
/// The window is halved if the product is below the threshold for growth, divided by this.
const HYSTERESIS: u128 = 4;

pub(super) struct WindowScaler {
    /// The product at which a factor of 1 is doubled.
    threshold_bytes: u64,
    factor: u8,
    min_factor: u8,
    interval_start: Option<Instant>,
    delivered_bytes: u64,
}

impl WindowScaler {
    pub fn new(threshold_bytes: u64) -> Self {
        Self { threshold_bytes, factor: 1, min_factor: 1, interval_start: None, delivered_bytes: 0 }
    }

    #[inline]
    pub fn factor(&self) -> u8 {
        self.factor
    }

    pub fn set_min_factor(&mut self, min_factor: u8) {
        (self.min_factor, self.factor) = (min_factor, self.factor.max(min_factor));
    }

    #[inline]
    pub fn record_delivery(&mut self, bytes: u64, min_rtt: Duration, now: Instant) {
        self.delivered_bytes += bytes;
        let start = *self.interval_start.get_or_insert(now);
        if now >= start + MIN_INTERVAL && now - start >= min_rtt * RTTS_PER_INTERVAL {
            self.interval_start = Some(now);
            self.update_factor(now - start, min_rtt);
        }
    }

    fn update_factor(&mut self, interval: Duration, min_rtt: Duration) {
        let delivered_bytes = u128::from(std::mem::take(&mut self.delivered_bytes));
        let product = delivered_bytes * min_rtt.as_nanos() / interval.as_nanos();
        let threshold = u128::from(self.threshold_bytes) * u128::from(self.factor);
        if product >= threshold {
            self.factor = WindowScale::MAX_FACTOR.min(self.factor * 2);
        } else if product < threshold / HYSTERESIS {
            self.factor = self.factor.div_ceil(2).max(self.min_factor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW_BYTES: u64 = 128 << 10;

    #[test]
    fn factor_follows_bandwidth_delay_product() {
        let (mut scaler, mut now) = (WindowScaler::new(WINDOW_BYTES / 2), Instant::now());
        for (bytes_per_microsecond, rtt_microseconds, expected) in
            [(1000, 10, 1), (10, 2000, 1), (125, 2000, 4), (10_000, 2000, 16), (1, 2000, 1)]
        {
            let rtt = Duration::from_micros(rtt_microseconds);
            for _ in 0..1000 {
                let window_bytes = WINDOW_BYTES * u64::from(scaler.factor());
                now += rtt;
                let bytes = window_bytes.min(bytes_per_microsecond * rtt_microseconds);
                scaler.record_delivery(bytes, rtt, now);
            }
            assert_eq!(scaler.factor(), expected, "{bytes_per_microsecond} MB/s, {rtt:?}");
        }
    }
}
