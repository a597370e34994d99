//! Schedules link tests in rounds of disjoint node pairs.

/// Enough to distinguish a faulty node from a faulty peer.
const SAMPLED_ROUNDS: usize = 3;

/// A round-robin schedule of `node_count` nodes: every round if `all_pairs`, or else
/// `SAMPLED_ROUNDS` evenly spaced ones. No node occurs twice in a round, and no pair in two rounds.
pub fn schedule_rounds(
    node_count: usize,
    all_pairs: bool,
) -> impl Iterator<Item = Vec<[usize; 2]>> {
    // The circle method: index `ring_size` is fixed and the others rotate. If `node_count` is odd,
    // that index is not a node, and its pair is dropped.
    let ring_size = node_count.next_multiple_of(2).saturating_sub(1);
    let round_count = if all_pairs { ring_size } else { ring_size.min(SAMPLED_ROUNDS) };
    (0..round_count).map(move |index| {
        let rotation = index * ring_size / round_count;
        let get_pair_at_distance = |distance| {
            [(rotation + distance) % ring_size, (rotation + ring_size - distance) % ring_size]
        };
        let pairs = (1..=ring_size / 2).map(get_pair_at_distance).chain([[rotation, ring_size]]);
        pairs.map(|[a, b]| [a.min(b), a.max(b)]).filter(|[_, last]| *last < node_count).collect()
    })
}
