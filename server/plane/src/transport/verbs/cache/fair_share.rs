//! The admission rule for pools that connections or jobs share.

/// Whether a consumer that holds `held_count` items of a pool may take one of `free_count` free ones.
/// The last item goes only to a consumer that holds none, so no consumer can starve the others.
#[inline]
pub fn is_within_fair_share(held_count: usize, free_count: usize) -> bool {
    held_count < free_count
}
