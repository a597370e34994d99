//! Returns the heap's free pages to the kernel after a burst of calls.
//!
//! A connection's buffers are freed when it closes, but long-lived allocations lie between them,
//! and glibc by itself returns only the top of its heap.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
/// The calls in one period that make a burst.
const MIN_BURST_CALLS: u32 = 8;

#[derive(Default)]
pub(crate) struct HeapTrimmer {
    call_count: AtomicU32,
    call_start_notify: Notify,
}

impl HeapTrimmer {
    /// Counts a call that this service makes or serves.
    pub(crate) fn record_call(&self) {
        self.call_count.fetch_add(1, Relaxed);
        self.call_start_notify.notify_one();
    }

    /// Trims the heap each time the call rate has fallen to a quarter of a burst's peak.
    pub(crate) async fn trim_after_bursts(&self) {
        loop {
            self.call_start_notify.notified().await;
            let mut peak_call_count = 0;
            loop {
                tokio::time::sleep(SAMPLE_PERIOD).await;
                let call_count = self.call_count.swap(0, Relaxed);
                peak_call_count = peak_call_count.max(call_count);
                if call_count <= peak_call_count / 4 {
                    break;
                }
            }
            if peak_call_count >= MIN_BURST_CALLS {
                trim_heap();
            }
        }
    }
}

fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
