//! A job's send rate limit, shared by all engines of a node.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The longest idle time that a job can make up for with a burst.
const MAX_BURST: Duration = Duration::from_millis(10);

/// A virtual clock that advances with each byte sent. An engine sends again when real time reaches
/// the value after its own last send, so engines alternate, and a single one gets the whole rate.
#[derive(Debug)]
pub struct RateCap {
    bytes_per_second: NonZeroU64,
    start: Instant,
    /// The virtual clock, relative to `start`.
    virtual_nanos: AtomicU64,
}

impl RateCap {
    /// A cap with no bytes charged.
    pub fn new(bytes_per_second: NonZeroU64, now: Instant) -> Self {
        Self { bytes_per_second, start: now, virtual_nanos: AtomicU64::new(0) }
    }

    /// Advances the virtual clock by `bytes`, and returns the earliest time of the next send.
    pub(crate) fn charge_bytes(&self, bytes: usize, now: Instant) -> Instant {
        let earliest_nanos =
            now.duration_since(self.start).saturating_sub(MAX_BURST).as_nanos() as u64;
        let cost = bytes as u64 * 1_000_000_000 / self.bytes_per_second;
        self.virtual_nanos.fetch_max(earliest_nanos, Relaxed);
        self.start + Duration::from_nanos(self.virtual_nanos.fetch_add(cost, Relaxed) + cost)
    }
}
