//! The atomics that shared structures are made of: loom's when they are being checked.

#[cfg(not(loom))]
pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(loom)]
pub(super) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

/// `production_value`, or under loom a size that is small enough to explore.
pub(super) const fn sized(production_value: usize, model_value: usize) -> usize {
    if cfg!(loom) { model_value } else { production_value }
}
