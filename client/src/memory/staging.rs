//! The memory through which large messages on the heap are copied.
//!
//! There is an outbound and an inbound pool, so that neither direction can starve the other. Each
//! is mapped on first use and allocated from its lowest offset, so that few pages are touched or
//! pinned. For a peer whose link has a large bandwidth-delay product, a pool is extended by
//! regions.

use std::sync::Arc;

use trunkline_proto::ids::AreaId;
use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{Bytes, HUGE_PAGE_BYTES, Segment, Shared};

use super::buffer::Buffer;
use super::regions::RegionAllocator;

/// One for each bit of a mask.
const UNIT_COUNT: usize = u64::BITS as usize;
/// What one peer may hold, so that a slow peer leaves space for others.
const MAX_UNITS_PER_PEER: usize = UNIT_COUNT * 3 / 4;
/// What messages that have not matched may hold together, as they may stay for ever.
const MAX_UNMATCHED_UNITS: usize = UNIT_COUNT / 2;
const PAGE_BYTES: usize = 4096;
/// The calls of `shrink_extensions` after which an unused extension is freed.
const MAX_IDLE_TICKS: u32 = 10;

/// A range of a pool that is in use.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StagingAllocation {
    /// Its offset in the area.
    pub(crate) area_offset: u64,
    pub(crate) len: usize,
    units: u64,
    /// The index of the extension that holds it, if one does.
    extension: Option<u8>,
}

/// A further pool of the same size.
struct StagingExtension {
    pool: StagingPool,
    /// Keeps the pool's memory allocated.
    _buffer: Buffer<u8>,
    /// The calls of `shrink_extensions` since its last allocation.
    idle_tick_count: u32,
}

pub(crate) struct StagingPool {
    segment: Arc<Segment>,
    area: AreaId,
    start: u64,
    unit_bytes: usize,
    mapping: Option<Shared<Bytes>>,
    is_prepared: bool,
    allocated_units: u64,
    unmatched_units: u64,
    unit_owners: [u32; UNIT_COUNT],
    extensions: Vec<StagingExtension>,
    /// The calls of `shrink_extensions` before an extension is tried again after a failure.
    retry_tick_count: u32,
}

impl StagingPool {
    /// The outbound and the inbound pool, of at least `pool_bytes` each.
    pub(crate) fn create_pair(
        segment: &Arc<Segment>,
        area: AreaId,
        pool_bytes: usize,
    ) -> [Self; 2] {
        let pool_bytes = pool_bytes.max(1).next_multiple_of(PAGE_BYTES);
        [0, pool_bytes]
            .map(|offset| Self::new(segment, area, REGIONS_START + offset as u64, pool_bytes))
    }

    fn new(segment: &Arc<Segment>, area: AreaId, start: u64, pool_bytes: usize) -> Self {
        Self {
            segment: segment.clone(),
            area,
            start,
            unit_bytes: pool_bytes / UNIT_COUNT,
            mapping: None,
            is_prepared: false,
            allocated_units: 0,
            unmatched_units: 0,
            unit_owners: [0; UNIT_COUNT],
            extensions: Vec::new(),
            retry_tick_count: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.unit_bytes * UNIT_COUNT
    }

    /// Whether it has no space at a window `scale`.
    pub(crate) fn is_full(&self, scale: usize) -> bool {
        let is_full = |index| {
            self.extensions.get(index).is_some_and(|it: &StagingExtension| it.pool.is_full(1))
        };
        self.allocated_units == u64::MAX && (0..scale - 1).all(is_full)
    }

    /// Maps it, before the first allocation.
    pub(crate) fn map(&mut self) -> std::io::Result<()> {
        if self.mapping.is_none() {
            self.mapping =
                Some(self.segment.areas().grow_and_map(self.area, self.start, self.len())?);
        }
        Ok(())
    }

    /// Gives it its pages, huge ones if possible, before an engine is shown any. They are then
    /// charged to this process, and sockets and adapters handle them faster.
    pub(crate) fn prepare_for_engines(&mut self) -> std::io::Result<()> {
        if !self.is_prepared {
            let start = self.start - self.start % HUGE_PAGE_BYTES as u64;
            let len =
                (self.start + self.len() as u64).next_multiple_of(HUGE_PAGE_BYTES as u64) - start;
            self.segment.areas().grow_and_map(self.area, start, len as usize)?.prefer_huge_pages();
            self.segment.areas().allocate(self.area, self.start, self.len() as u64)?;
            self.is_prepared = true;
        }
        self.map()
    }

    /// Allocates space for the start of `requested_bytes` bytes of a message that has matched, in
    /// this pool or in one of its first `scale - 1` extensions, which are taken from `regions`.
    pub(crate) fn allocate_scaled(
        &mut self,
        peer: u32,
        requested_bytes: usize,
        scale: usize,
        regions: &Arc<RegionAllocator>,
    ) -> Option<StagingAllocation> {
        let mut allocation = self.allocate(peer, requested_bytes);
        for index in 0..scale - 1 {
            if allocation.is_some() || index == self.extensions.len() && !self.extend_pool(regions)
            {
                break;
            }
            let extension = &mut self.extensions[index];
            allocation = extension.pool.allocate(peer, requested_bytes).map(|allocation| {
                extension.idle_tick_count = 0;
                StagingAllocation { extension: Some(index as u8), ..allocation }
            });
        }
        allocation
    }

    /// Adds an extension, unless a limit on regions forbids it. Returns whether it did.
    #[cold]
    fn extend_pool(&mut self, regions: &Arc<RegionAllocator>) -> bool {
        if self.retry_tick_count > 0 {
            return false;
        }
        let Ok((bytes, offsets)) = regions.allocate(self.len() as u64) else {
            self.retry_tick_count = MAX_IDLE_TICKS;
            return false;
        };
        let mut pool = Self::new(&self.segment, self.area, offsets.start, self.len());
        pool.mapping = Some(bytes.clone());
        let buffer = Buffer::from_parts(regions.clone(), bytes, offsets, self.len());
        self.extensions.push(StagingExtension { pool, _buffer: buffer, idle_tick_count: 0 });
        true
    }

    /// Frees the last extensions if they have long been unused. Call it periodically.
    pub(crate) fn shrink_extensions(&mut self) {
        self.retry_tick_count = self.retry_tick_count.saturating_sub(1);
        for extension in &mut self.extensions {
            extension.idle_tick_count = extension.idle_tick_count.saturating_add(1);
        }
        let is_unused = |extension: &mut StagingExtension| {
            extension.pool.allocated_units == 0 && extension.idle_tick_count > MAX_IDLE_TICKS
        };
        while self.extensions.pop_if(is_unused).is_some() {}
    }

    fn allocate(&mut self, peer: u32, requested_bytes: usize) -> Option<StagingAllocation> {
        let is_held = |unit: &usize| {
            (self.allocated_units & !self.unmatched_units) >> unit & 1 == 1
                && self.unit_owners[*unit] == peer
        };
        let held_count = (0..UNIT_COUNT).filter(is_held).count();
        let mut count = requested_bytes.div_ceil(self.unit_bytes).min(MAX_UNITS_PER_PEER);
        // A peer that holds units can wait until those are freed. One that holds none takes any
        // size.
        while held_count == 0 && count > 1 && self.find_free_units(count).is_none() {
            count /= 2;
        }
        let units =
            self.find_free_units(count).filter(|_| held_count + count <= MAX_UNITS_PER_PEER)?;
        self.unit_owners[units.trailing_zeros() as usize..][..count].fill(peer);
        Some(self.mark_allocated(units, requested_bytes.min(count * self.unit_bytes)))
    }

    /// Allocates space for all of a message that has not matched yet.
    pub(crate) fn allocate_for_unmatched_send(&mut self, len: usize) -> Option<StagingAllocation> {
        let count = len.div_ceil(self.unit_bytes);
        if self.unmatched_units.count_ones() as usize + count > MAX_UNMATCHED_UNITS {
            return None;
        }
        let units = self.find_free_units(count)?;
        self.unmatched_units |= units;
        Some(self.mark_allocated(units, len))
    }

    pub(crate) fn free(&mut self, allocation: StagingAllocation) {
        if let Some(index) = allocation.extension {
            let pool = &mut self.extensions[usize::from(index)].pool;
            return pool.free(StagingAllocation { extension: None, ..allocation });
        }
        self.allocated_units &= !allocation.units;
        self.unmatched_units &= !allocation.units;
    }

    pub(crate) fn get_bytes(&self, allocation: StagingAllocation) -> &Bytes {
        let pool =
            allocation.extension.map_or(self, |index| &self.extensions[usize::from(index)].pool);
        let mapping = pool.mapping.as_ref().expect("pool is mapped before it is allocated from");
        mapping.slice((allocation.area_offset - pool.start) as usize, allocation.len)
    }

    /// The lowest `count` free units in a row.
    fn find_free_units(&self, count: usize) -> Option<u64> {
        let starts = (1..count)
            .fold(!self.allocated_units, |starts, shift| starts & !self.allocated_units >> shift);
        (starts != 0).then(|| ((1 << count) - 1) << starts.trailing_zeros())
    }

    fn mark_allocated(&mut self, units: u64, len: usize) -> StagingAllocation {
        self.allocated_units |= units;
        StagingAllocation {
            area_offset: self.start + (units.trailing_zeros() as usize * self.unit_bytes) as u64,
            len,
            units,
            extension: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use trunkline_proto::shm::JobKind;

    use super::*;

    #[test]
    fn unmatched_messages_and_one_peer_cannot_exhaust_pool() {
        let segment = Arc::new(Segment::create(JobKind::Ranked(1)).unwrap());
        let [mut pool, _] = StagingPool::create_pair(&segment, AreaId(0), 64 << 10);
        let unmatched_units: Vec<_> =
            std::iter::from_fn(|| pool.allocate_for_unmatched_send(1024)).collect();
        assert_eq!(unmatched_units.len(), 32);
        let matched = pool.allocate(1, 1 << 20).unwrap();
        assert_eq!(matched.len, 24 << 10);
        unmatched_units.into_iter().chain([matched]).for_each(|allocation| pool.free(allocation));

        assert_eq!(std::iter::from_fn(|| pool.allocate(1, 16 << 10)).count(), 3);
        assert_eq!(pool.allocate(2, 32 << 10).unwrap().len, 16 << 10);
        assert!(pool.is_full(1));
    }
}
