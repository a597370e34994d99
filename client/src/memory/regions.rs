//! The allocator of an endpoint's regions.
//!
//! A region is a mapped range of the endpoint's area that holds one large buffer or many small
//! ones. Its pages are freed only as a whole, and its offsets are used again only once the
//! engines have deregistered it, so a registration can never go stale.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use trunkline_proto::ids::{AreaId, MemoryId};
use trunkline_proto::limits::{MEMORY_BYTES, REGIONS_START};
use trunkline_proto::shm::{Bytes, HUGE_PAGE_BYTES, Segment, Shared};

use super::ranges::FreeRanges;
use super::user_buffer::SendBuffer;
use crate::session::{PendingRelease, RegionQuota};
use crate::sys::ProcessMark;
use crate::{Error, Result};

/// What buffers are aligned to: a pair of cache lines.
pub(super) const ALIGNMENT: usize = 128;
const REGION_ALIGNMENT: u64 = HUGE_PAGE_BYTES as u64;
/// Empty regions are kept up to this size in all, with their pages and their registrations.
const MAX_SPARE_BYTES: u64 = 32 << 20;

struct Region {
    bytes: Shared<Bytes>,
    /// Everything after this many bytes has never been allocated, and is still zero.
    used_bytes: u64,
    /// Whether its pages are freed with it. A memfd that the program has passed in keeps them.
    is_exclusive: bool,
}

#[derive(Default)]
struct AllocatorState {
    /// By offset in the area. A gap follows each, so that their free ranges never join.
    regions: BTreeMap<u64, Region>,
    /// Each region's offset, by its address.
    offsets: BTreeMap<usize, u64>,
    unmapped_ranges: FreeRanges,
    free_ranges: FreeRanges,
    mapped_bytes: u64,
    /// The regions that hold no buffer, oldest first.
    spare_ranges: Vec<Range<u64>>,
    /// Offsets whose pages are gone, which engines may still have registered.
    retired_ranges: Vec<Range<u64>>,
    is_frozen: bool,
    pending_release: Option<PendingRelease>,
}

/// Shared by an endpoint and its buffers, which may outlive it.
pub(crate) struct RegionAllocator {
    segment: Arc<Segment>,
    area: AreaId,
    quota: RegionQuota,
    process: ProcessMark,
    state: Mutex<AllocatorState>,
}

impl RegionAllocator {
    /// The first `reserved_bytes` of the area's regions are left to staging.
    pub(crate) fn new(
        segment: Arc<Segment>,
        area: AreaId,
        reserved_bytes: u64,
        quota: RegionQuota,
        process: ProcessMark,
    ) -> Self {
        let mut state = AllocatorState::default();
        state.unmapped_ranges.insert_range(
            REGIONS_START + reserved_bytes.next_multiple_of(REGION_ALIGNMENT)..MEMORY_BYTES,
        );
        Self { segment, area, quota, process, state: Mutex::new(state) }
    }

    fn lock(&self) -> MutexGuard<'_, AllocatorState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The offset in the area of a buffer that lies in a region.
    pub(crate) fn find_offset(&self, buffer: SendBuffer) -> Option<u64> {
        let (state, address) = (self.lock(), buffer.address());
        let (start, offset) = state.offsets.range(..=address).next_back()?;
        state.regions[offset].bytes.get(address - start, buffer.len())?;
        Some(offset + (address - start) as u64)
    }

    /// Gives zeroed memory and its offsets. `len` is a multiple of [`ALIGNMENT`], and not zero.
    pub(super) fn allocate(&self, len: u64) -> Result<(Shared<Bytes>, Range<u64>)> {
        let mut state = self.lock();
        let start = match state.free_ranges.take_range(len) {
            Some(start) => start,
            None => self.add_region(&mut state, len)?,
        };
        state.spare_ranges.retain(|spare_ranges| !spare_ranges.contains(&start));
        let (&offset, region) = state.regions.range_mut(..=start).next_back().expect("its region");
        let (region_offset, used_bytes) = (start - offset, region.used_bytes);
        region.used_bytes = used_bytes.max(region_offset + len);
        let bytes = region.bytes.project(|bytes| bytes.slice(region_offset as usize, len as usize));
        drop(state);
        // SAFETY: the range is mapped, and nobody else has been given it.
        unsafe {
            bytes
                .as_ptr()
                .write_bytes(0, used_bytes.saturating_sub(region_offset).min(len) as usize)
        };
        // Pages that an engine touched first would be charged to the service.
        if let Err(error) = self.segment.areas().allocate(self.area, start, len) {
            self.free(start..start + len);
            return Err(Error::system("allocate a region")(error));
        }
        Ok((bytes, start..start + len))
    }

    fn add_region(&self, state: &mut AllocatorState, requested_bytes: u64) -> Result<u64> {
        let mut add_result = self.try_add_region(state, requested_bytes);
        if add_result.is_err() && !state.spare_ranges.is_empty() {
            self.retire_spare_regions(state);
            add_result = self.try_add_region(state, requested_bytes);
        }
        add_result.inspect_err(|_| self.lower_claim(state))
    }

    fn lower_claim(&self, state: &mut AllocatorState) {
        self.quota.release(state.mapped_bytes, &mut state.pending_release);
    }

    /// The most that the regions may take, and what sets that.
    fn get_limit(&self) -> (u64, &'static str) {
        let system = rustix::system::sysinfo();
        let memory = (system.totalram + system.totalswap) * u64::from(system.mem_unit);
        if memory < self.quota.endpoint_bytes {
            (memory, "this node's memory")
        } else {
            (self.quota.endpoint_bytes, "region_limit")
        }
    }

    /// Checks the limits for a region of `len` bytes that holds `requested_bytes`.
    fn claim_bytes(
        &self,
        state: &mut AllocatorState,
        len: u64,
        requested_bytes: u64,
    ) -> Result<()> {
        let ((limit, name), mapped_bytes) = (self.get_limit(), state.mapped_bytes);
        if mapped_bytes + len > limit {
            return Err(Error::Invalid(format!(
                "cannot allocate {requested_bytes} bytes beside {mapped_bytes} bytes of regions: the limit is {limit} ({name})"
            )));
        }
        self.quota.claim(mapped_bytes + len, state.pending_release.take())
    }

    /// Makes `bytes` a region that holds one buffer. It is the start of the memory that `register_memory` adds.
    pub(super) fn add_registered_region(
        &self,
        bytes: &Shared<Bytes>,
        is_exclusive: bool,
        register_memory: impl FnOnce() -> Result<MemoryId>,
    ) -> Result<Range<u64>> {
        let (state, len) = (&mut *self.lock(), bytes.len() as u64);
        self.retire_spare_regions(state);
        let id = self.claim_bytes(state, len, len).and_then(|()| register_memory());
        let start = id.inspect_err(|_| self.lower_claim(state))?.get_start_offset();
        state.mapped_bytes += len;
        state.offsets.insert(bytes.as_ptr().addr(), start);
        state.regions.insert(start, Region { bytes: bytes.clone(), used_bytes: len, is_exclusive });
        Ok(start..start + len)
    }

    fn try_add_region(&self, state: &mut AllocatorState, requested_bytes: u64) -> Result<u64> {
        let len = requested_bytes.min(MEMORY_BYTES).next_multiple_of(REGION_ALIGNMENT);
        self.claim_bytes(state, len, requested_bytes)?;
        let start = state.unmapped_ranges.take_range(len + REGION_ALIGNMENT).ok_or_else(|| {
            Error::Invalid(format!(
                "cannot allocate {requested_bytes} bytes: no range of that size is free"
            ))
        })?;
        let bytes = self
            .segment
            .areas()
            .grow_and_map(self.area, start, len as usize)
            .map_err(Error::system("map a region"));
        let bytes = bytes.inspect_err(|_| {
            state.unmapped_ranges.insert_range(start..start + len + REGION_ALIGNMENT);
        })?;
        if requested_bytes >= REGION_ALIGNMENT / 2 {
            bytes.prefer_huge_pages();
        }
        state.mapped_bytes += len;
        state.offsets.insert(bytes.as_ptr().addr(), start);
        state.regions.insert(start, Region { bytes, used_bytes: 0, is_exclusive: true });
        state.free_ranges.insert_range(start + requested_bytes..start + len);
        Ok(start)
    }

    pub(super) fn free(&self, range: Range<u64>) {
        // The pages are the parent's, and the lock may have been held at the fork.
        if self.process.is_inherited() {
            return;
        }
        let mut state = self.lock();
        if range.start >= MEMORY_BYTES {
            self.retire_region(&mut state, range);
            return self.lower_claim(&mut state);
        }
        let free_range = state.free_ranges.insert_range(range);
        let region = state.regions.get(&free_range.start);
        if region
            .is_some_and(|region| region.bytes.len() as u64 == free_range.end - free_range.start)
        {
            state.spare_ranges.push(free_range);
            let mapped_bytes = state.mapped_bytes;
            while state
                .spare_ranges
                .iter()
                .map(|spare_ranges| spare_ranges.end - spare_ranges.start)
                .sum::<u64>()
                > MAX_SPARE_BYTES
            {
                self.retire_oldest_region(&mut state);
            }
            if state.mapped_bytes < mapped_bytes {
                self.lower_claim(&mut state);
            }
        }
    }

    fn retire_spare_regions(&self, state: &mut AllocatorState) {
        while !state.spare_ranges.is_empty() {
            self.retire_oldest_region(state);
        }
    }

    fn retire_oldest_region(&self, state: &mut AllocatorState) {
        let range = state.spare_ranges.remove(0);
        state.free_ranges.remove(range.clone());
        self.retire_region(state, range);
    }

    fn retire_region(&self, state: &mut AllocatorState, range: Range<u64>) {
        let region = state.regions.remove(&range.start).expect("a region without buffers");
        state.offsets.remove(&region.bytes.as_ptr().addr());
        state.mapped_bytes -= range.end - range.start;
        // Offsets whose pages stay are not used again, as they would not be zero.
        if !state.is_frozen
            && (!region.is_exclusive
                || self
                    .segment
                    .areas()
                    .discard(self.area, range.start, range.end - range.start)
                    .is_ok())
        {
            state.retired_ranges.push(range.start..range.end + REGION_ALIGNMENT);
        }
    }

    /// The offsets that engines must deregister. Pass each to [`reuse_range`](Self::reuse_range) then.
    pub(crate) fn take_retired_ranges(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.lock().retired_ranges)
    }

    pub(crate) fn reuse_range(&self, range: Range<u64>) {
        // A registered memory is never allocated from.
        if range.start < MEMORY_BYTES {
            self.lock().unmapped_ranges.insert_range(range);
        }
    }

    /// Keeps all pages as they are, because transfers that were abandoned may still read them.
    pub(crate) fn freeze(&self) {
        self.lock().is_frozen = true;
    }
}

impl Drop for RegionAllocator {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            self.retire_spare_regions(&mut self.lock());
        }
    }
}
