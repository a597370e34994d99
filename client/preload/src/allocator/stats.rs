//! The allocator's counters, for `TRUNKLINE_STATS=1`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub struct EventCounter {
    event_count: AtomicUsize,
    byte_count: AtomicUsize,
}

impl EventCounter {
    const fn new() -> Self {
        Self { event_count: AtomicUsize::new(0), byte_count: AtomicUsize::new(0) }
    }

    pub fn record_event(&self, len: usize) {
        self.event_count.fetch_add(1, Relaxed);
        self.byte_count.fetch_add(len, Relaxed);
    }
}

pub static CONVERTED: EventCounter = EventCounter::new();
/// Freed allocations that `malloc` returned again with their converted pages.
pub static RECYCLED: EventCounter = EventCounter::new();
/// Transfers for which an endpoint used the arena.
pub static EXPORTED: EventCounter = EventCounter::new();
/// Calls of `process_vm_readv` that copied from a peer's arena.
pub static MAPPED_READS: EventCounter = EventCounter::new();

/// `stop_reason` is the reason why no more pages are converted.
pub fn format_counters(stop_reason: Option<&str>) -> String {
    let counters = [
        ("converted", &CONVERTED),
        ("recycled", &RECYCLED),
        ("region_transfers", &EXPORTED),
        ("mapped_reads", &MAPPED_READS),
    ];
    let texts = counters.map(|(name, EventCounter { event_count, byte_count })| {
        format!("{name} {} ({} B)", event_count.load(Relaxed), byte_count.load(Relaxed))
    });
    texts.join(", ") + &stop_reason.map(|text| format!("; stopped: {text}")).unwrap_or_default()
}
