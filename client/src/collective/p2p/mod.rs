//! Algorithms that use point-to-point messages.

pub(super) mod halving;
pub(super) mod linear;
pub(super) mod pairwise;
pub(super) mod pipeline;
