//! The free parts of a range of offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A best-fit allocator that coalesces adjacent free ranges.
#[derive(Debug, Default)]
pub(super) struct FreeRanges {
    ends: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
}

impl FreeRanges {
    pub(super) fn take_range(&mut self, len: u64) -> Option<u64> {
        let &(found_len, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start..start + found_len);
        self.index_range(start + len..start + found_len);
        Some(start)
    }

    /// Frees `range`, and returns the free range that it is now part of.
    pub(super) fn insert_range(&mut self, mut range: Range<u64>) -> Range<u64> {
        if let Some(&end) = self.ends.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        if let Some((&start, &end)) = self.ends.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        self.index_range(range.clone());
        range
    }

    /// Removes a whole free range.
    pub(super) fn remove(&mut self, range: Range<u64>) {
        self.ends.remove(&range.start);
        self.by_len.remove(&(range.end - range.start, range.start));
    }

    fn index_range(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_len.insert((range.end - range.start, range.start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocation_is_best_fit_and_free_ranges_coalesce() {
        let mut free_ranges = FreeRanges::default();
        free_ranges.insert_range(0..100);
        assert_eq!(
            [10, 20, 30, 50].map(|len| free_ranges.take_range(len)),
            [Some(0), Some(10), Some(30), None]
        );
        assert_eq!(free_ranges.insert_range(10..30), 10..30);
        assert_eq!(free_ranges.take_range(15), Some(10));
        assert_eq!(free_ranges.insert_range(30..60), 25..100);
        assert_eq!(free_ranges.insert_range(0..10), 0..10);
        assert_eq!(free_ranges.insert_range(10..25), 0..100);
    }
}
