//! The system calls that the core makes on a job's shared memory: `cachestat`, `mmap` and futex.

use std::io;
use std::sync::Arc;

use trunkline_proto::ids::{AreaId, Slot};
use trunkline_proto::shm::{Bytes, MappingCache, Segment, Shared};

/// One engine's access to the memory of one job. A simulator can substitute its own.
pub trait JobMemory: Send {
    /// Whether any page of the `len` bytes at `offset` in `area` is unallocated.
    fn has_holes(&self, area: AreaId, offset: u64, len: u64) -> io::Result<bool>;

    /// Maps the `len` bytes at `offset` in `area`, which lie within one span.
    fn map_range(&mut self, area: AreaId, offset: u64, len: u64) -> io::Result<Shared<Bytes>>;

    /// The number of cached span mappings.
    fn span_count(&self) -> usize;

    /// Drops the cached mappings of `area`.
    fn unmap_area(&mut self, area: AreaId);

    /// Drops every cached mapping.
    fn unmap_all_areas(&mut self);

    /// Wakes the endpoint in `slot`. It is called only after its wake flag was seen armed.
    fn wake_endpoint(&self, slot: Slot);
}

/// Creates the [`JobMemory`] of each job that is added to a core.
pub type JobMemoryFactory = Box<dyn FnMut(Arc<Segment>) -> Box<dyn JobMemory> + Send>;

/// The [`JobMemory`] that makes real system calls.
pub struct SegmentMemory {
    segment: Arc<Segment>,
    mappings: MappingCache,
}

impl SegmentMemory {
    /// Starts with nothing mapped.
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { mappings: MappingCache::new(segment.clone()), segment }
    }
}

impl JobMemory for SegmentMemory {
    fn has_holes(&self, area: AreaId, offset: u64, len: u64) -> io::Result<bool> {
        self.segment.areas().has_holes(area, offset, len)
    }

    fn map_range(&mut self, area: AreaId, offset: u64, len: u64) -> io::Result<Shared<Bytes>> {
        self.mappings.get(area, offset, len)
    }

    fn span_count(&self) -> usize {
        self.mappings.span_count()
    }

    fn unmap_area(&mut self, area: AreaId) {
        self.mappings.remove_area(area);
    }

    fn unmap_all_areas(&mut self) {
        self.mappings.clear();
    }

    fn wake_endpoint(&self, slot: Slot) {
        self.segment.member(slot).wake_flag.wake_unfenced();
    }
}
