//! Sets of ranks: their run-length encoding and their text form.

use std::ops::Range;

use rangemap::RangeSet;
use trunkline_proto::grpc::NodeRanks;

/// The ranges that a message lists before it is truncated.
const MAX_FORMATTED_RANGES: usize = 32;

pub(crate) type RankSet = RangeSet<u32>;

pub(crate) fn count_ranks(ranks: &RankSet) -> u32 {
    ranks.iter().map(|range| range.end - range.start).sum()
}

pub(crate) fn get_first_rank(ranks: &RankSet) -> Option<u32> {
    ranks.first().map(|range| range.start)
}

/// Encodes `ranks` for `NodeRanks::ranks`.
pub(crate) fn encode_ranks(ranks: &RankSet) -> Vec<u32> {
    let mut previous_bound = 0;
    let bounds = ranks.iter().flat_map(|range| [range.start, range.end]);
    bounds.map(|bound| bound - std::mem::replace(&mut previous_bound, bound)).collect()
}

/// Decodes what [`encode_ranks`] wrote, if it is one or more ranks below `size`.
pub(crate) fn decode_ranks(lengths: &[u32], size: u32) -> Option<RankSet> {
    let (mut ranks, mut end) = (RankSet::new(), 0u32);
    for pair in lengths.chunks(2) {
        let &[gap, length @ 1..=u32::MAX] = pair else { return None };
        let start = end.checked_add(gap)?;
        end = start.checked_add(length).filter(|end| *end <= size)?;
        ranks.insert(start..end);
    }
    (end > 0).then_some(ranks)
}

/// Such as "3, 7-9".
pub(crate) fn format_ranks(mut ranges: impl Iterator<Item = Range<u32>>) -> String {
    let format_range = |range: Range<u32>| match range.len() {
        1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    };
    let text =
        ranges.by_ref().take(MAX_FORMATTED_RANGES).map(format_range).collect::<Vec<_>>().join(", ");
    match ranges.map(|range| range.len()).sum::<usize>() {
        0 => text,
        omitted_count => format!("{text} and {omitted_count} more"),
    }
}

/// Formats ranks in any order as ranges, such as "3, 7-9".
pub fn format_rank_list(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranges = ranks.into_iter().filter_map(|rank| Some(rank..rank.checked_add(1)?));
    format_ranks(RankSet::from_iter(ranges).into_iter())
}

pub(crate) fn format_node_ranks(node_ranks: &NodeRanks, size: u32) -> String {
    format_ranks(decode_ranks(&node_ranks.ranks, size).into_iter().flatten())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn encoding_round_trips(ranks in vec(0..200u32, 1..100)) {
            let ranks: RankSet = ranks.iter().map(|rank| *rank..rank + 1).collect();
            prop_assert_eq!(decode_ranks(&encode_ranks(&ranks), 200), Some(ranks));
        }

        #[test]
        fn decoded_ranks_are_below_job_size(
            lengths in vec(prop_oneof![0..9u32, Just(u32::MAX)], 0..9),
        ) {
            prop_assert!(decode_ranks(&lengths, 20).iter().flat_map(RankSet::iter).all(|range| range.end <= 20));
        }
    }

    #[test]
    fn long_list_is_truncated_with_a_count() {
        assert_eq!(format_ranks([3..4, 7..10].into_iter()), "3, 7-9");
        assert!(
            format_ranks((0..40).map(|index| 2 * index..2 * index + 1))
                .ends_with("60, 62 and 8 more")
        );
    }
}
