//! [`AreaPool`] allocates the area ids of one job, and reclaims the memory of ended endpoints.
//!
//! The service closes an ended endpoint's memfds, so their pages are freed with the last mapping. A
//! peer that makes no calls keeps its mappings, so the pages that nobody can use are discarded first.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use trunkline_proto::ids::AreaId;
use trunkline_proto::limits::{MAX_AREAS, MEMORY_BYTES, REGIONS_START};
use trunkline_proto::shm::MemoryFile;

use super::process::ExitMonitor;
use crate::limits::{BlockingCalls, Charge};

/// How long after its session socket has closed a process that is dying takes to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What ended an endpoint, which tells whether its process may still use its area.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EndCause {
    /// It recorded its ending itself, and uses only its regions from then on.
    Endpoint,
    /// Its session socket closed, or its process exited, with no ending recorded.
    Disconnect,
    /// The service ended it, which it may notice only after further reads of its queues.
    Service,
}

/// The area of an endpoint that has ended.
pub(super) struct PendingReclaim {
    pub area: AreaId,
    pub exit_monitor: Arc<ExitMonitor>,
    pub cause: EndCause,
    /// For the descriptors of its registered memories.
    pub _memory_charges: Vec<Charge>,
}

impl PendingReclaim {
    /// The length of the part of memory 0, from its start, that the process cannot use any more.
    async fn find_unused_len(&self) -> Option<u64> {
        match self.cause {
            EndCause::Endpoint => Some(REGIONS_START),
            EndCause::Disconnect => self.has_process_exited().await.then_some(MEMORY_BYTES),
            EndCause::Service => None,
        }
    }

    async fn has_process_exited(&self) -> bool {
        // For a process in another PID namespace, a disconnect is the only evidence of an exit.
        self.exit_monitor.is_invisible()
            || tokio::time::timeout(EXIT_TIMEOUT, self.exit_monitor.wait_for_exit()).await.is_ok()
    }
}

pub(super) struct AreaPool {
    uid: u32,
    blocking_calls: Arc<BlockingCalls>,
    /// Held during a discard, so that a job occupies at most one blocking thread.
    discard_lock: tokio::sync::Mutex<()>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    used_areas: HashSet<AreaId>,
    next_area: AreaId,
}

impl AreaPool {
    pub(super) fn new(uid: u32, blocking_calls: Arc<BlockingCalls>) -> Self {
        Self { uid, blocking_calls, discard_lock: Default::default(), state: Mutex::default() }
    }

    pub(super) fn next_area(&self) -> AreaId {
        self.state.lock().next_area
    }

    pub(super) fn set_next_area(&self, area: AreaId) {
        self.state.lock().next_area = AreaId(area.0 % MAX_AREAS);
    }

    /// Allocates round-robin, so that an area, and thus an address, is reused as late as possible.
    pub(super) fn allocate_area(&self) -> Option<AreaId> {
        let state = &mut *self.state.lock();
        let mut areas = (0..MAX_AREAS).map(|step| AreaId((state.next_area.0 + step) % MAX_AREAS));
        let area = areas.find(|area| !state.used_areas.contains(area))?;
        state.used_areas.insert(area);
        state.next_area = AreaId((area.0 + 1) % MAX_AREAS);
        Some(area)
    }

    pub(super) fn mark_area_used(&self, area: AreaId) {
        self.state.lock().used_areas.insert(area);
    }

    pub(super) fn mark_area_free(&self, area: AreaId) {
        self.state.lock().used_areas.remove(&area);
    }

    /// Frees the area's id, and closes its `files`. Discarding pages takes a kernel lock that the job
    /// can hold for a long time, and freeing them is slow, so both run on a blocking thread.
    pub(super) fn start_reclaim(
        self: &Arc<Self>,
        reclaim: PendingReclaim,
        files: Vec<Arc<MemoryFile>>,
    ) {
        self.mark_area_free(reclaim.area);
        let pool = self.clone();
        tokio::spawn(async move {
            let len = reclaim.find_unused_len().await;
            let _guard = pool.discard_lock.lock().await;
            // Registered memfds may have other users, so only memory 0 is discarded.
            let discard =
                move || files.first().zip(len).map_or(Ok(()), |(file, len)| file.discard(0, len));
            let _ = pool.blocking_calls.run_on_segment(pool.uid, discard).await;
            // It holds the charges for the descriptors.
            drop(reclaim);
        });
    }
}
