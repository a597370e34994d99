//! Scratch buffers that only one group uses.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use trunkline_proto::shm::{Bytes, Shared};

use crate::Buffer;

/// A region of each member on this node, with the size of a scratch buffer.
///
/// No other group writes them. So a collective need not wait until its last data has been read, if
/// the next one starts with the other half of the buffers.
pub(crate) struct DedicatedScratch {
    _own_region: Buffer<u8>,
    /// By index on this node.
    mappings: Vec<Shared<Bytes>>,
    /// The halves that have been written so far.
    half_count: AtomicUsize,
}

impl DedicatedScratch {
    pub(crate) fn new(own_region: Buffer<u8>, mappings: Vec<Shared<Bytes>>) -> Self {
        Self { _own_region: own_region, mappings, half_count: AtomicUsize::new(0) }
    }

    pub(crate) fn get_mapping(&self, local_index: usize) -> &Bytes {
        &self.mappings[local_index]
    }

    /// Returns the first of the next `count` halves, as 0 or 1.
    pub(crate) fn reserve_halves(&self, count: usize) -> usize {
        self.half_count.fetch_add(count, Relaxed) % 2
    }
}
