//! The counters of one engine's verbs transport, which other threads read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::transport::MAX_LANES;

/// A counter with a single writer, which therefore needs no atomic read-modify-write.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, delta: u64) {
        self.set(self.get() + delta);
    }

    pub fn subtract(&self, delta: u64) {
        self.set(self.get() - delta);
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub struct ClassCounters {
    pub buffers: Counter,
    pub frames: Counter,
    pub low_water_events: Counter,
}

/// [`Status`](super::Status) describes each.
#[derive(Default)]
pub struct VerbsCounters {
    pub queue_pairs: Counter,
    pub classes: [ClassCounters; MAX_LANES],
    pub eager_frames_sent: Counter,
    pub eager_frames_received: Counter,
    pub assigned_rings: Counter,
    pub ring_assignments: Counter,
    pub reclaimed_buffers: Counter,
    /// Written by the registrar, so it reflects what the kernel has pinned.
    pub cache_bytes: Counter,
    pub cache_hits: Counter,
    pub cache_misses: Counter,
    pub cache_evictions: Counter,
    pub bulk_bytes_written: Counter,
}
