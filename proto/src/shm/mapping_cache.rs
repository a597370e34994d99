//! Cached mappings of other endpoints' scratch buffers, staging and regions.

use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Bytes, HUGE_PAGE_BYTES, Segment, Shared};
use crate::ids::AreaId;
use crate::limits::REGIONS_START;

/// The size and the alignment of the range of an area that one mapping can cover.
pub const SPAN_BYTES: u64 = 64 << 20;
/// Bounds the mappings that one job can make a process hold.
const MAX_SPANS: usize = 1024;
/// Where the first span of an area starts: the huge page that holds the scratch buffer.
const FIRST_SPAN_START: u64 = REGIONS_START - HUGE_PAGE_BYTES as u64;

/// The mapped spans of one job's areas.
///
/// They are keyed by area and offset, which always name the same file, so none can go stale. A
/// span's mapping is doubled as accesses reach further, so address space follows what is used.
pub struct MappingCache {
    segment: Arc<Segment>,
    spans: FxHashMap<(AreaId, u64), Shared<Bytes>>,
}

impl MappingCache {
    /// Starts with nothing mapped.
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { segment, spans: FxHashMap::default() }
    }

    /// The bytes at `offset` in `area`: `len` of them, or as many as lie in the same span.
    /// The range lies in the scratch buffer, or [in the regions](crate::limits::is_in_regions).
    pub fn get(&mut self, area: AreaId, offset: u64, len: u64) -> io::Result<Shared<Bytes>> {
        let aligned_start = offset - offset % SPAN_BYTES;
        let (start, end) = (aligned_start.max(FIRST_SPAN_START), aligned_start + SPAN_BYTES);
        let (index, len) = ((offset - start) as usize, len.min(end - offset) as usize);
        let span = match self.spans.get(&(area, start)) {
            Some(span) if index + len <= span.len() => span,
            _ => self.map_span(area, start, (index + len) as u64, end - start)?,
        };
        Ok(span.project(|span| span.slice(index, len)))
    }

    #[cold]
    fn map_span(
        &mut self,
        area: AreaId,
        start: u64,
        min_len: u64,
        max_len: u64,
    ) -> io::Result<&Shared<Bytes>> {
        let (file, file_offset) = self.segment.areas().locate(area, start)?;
        let preferred_len = min_len.next_power_of_two().max(HUGE_PAGE_BYTES as u64).min(max_len);
        let available_len = file.get_len(file_offset + preferred_len)?.saturating_sub(file_offset);
        // If the file ends before `min_len`, the mapping fails.
        let len = preferred_len.min(available_len).max(min_len);
        self.spans.remove(&(area, start));
        if self.spans.len() == MAX_SPANS {
            self.spans.clear();
        }
        let span = self.segment.areas().map_file(&file, file_offset, len as usize)?;
        Ok(self.spans.entry((area, start)).or_insert(span.exclude_from_dumps()?))
    }

    /// How many spans it keeps mapped.
    pub fn span_count(&self) -> usize {
        self.spans.len()
    }

    /// Unmaps every span, each when the last reference into it is dropped.
    pub fn clear(&mut self) {
        self.spans.clear();
    }

    /// Unmaps an area whose endpoint has ended.
    pub fn remove_area(&mut self, area: AreaId) {
        self.spans.retain(|(span_area, _), _| *span_area != area);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::{AreaTable, JobKind};

    #[test]
    fn mapping_follows_file_growth_and_never_exceeds_file() {
        let (segment, area) = (Arc::new(Segment::create(JobKind::Ranked(1)).unwrap()), AreaId(0));
        segment.areas().add_file(area, Arc::new(AreaTable::create_file(1).unwrap())).unwrap();
        let mut cache = MappingCache::new(segment.clone());
        cache.get(area, REGIONS_START, 8).unwrap().write(0, b"first");

        let offset = SPAN_BYTES - 2;
        assert!(cache.get(area, offset, 4).is_err());
        segment.areas().grow_and_map(area, offset, 4).unwrap().write(0, b"abcd");
        let mut bytes = Vec::new();
        for (offset, len) in [(REGIONS_START, 5), (offset, 4), (SPAN_BYTES, 2)] {
            cache.get(area, offset, len).unwrap().append_to(&mut bytes);
        }
        assert_eq!(bytes, b"firstabcd");
        assert_eq!(cache.span_count(), 2);
    }
}
