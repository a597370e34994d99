//! The limits that a program can query.

use trunkline_proto::limits::{MAX_NAME_BYTES, MAX_RANKS, MAX_SLOTS, MAX_WINDOWS, MEMORY_BYTES};

use crate::Endpoint;

/// An endpoint's limits. They are the same at any number of ranks and on every transport.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest message, put or get.
    pub message_bytes: u64,
    /// The longest message whose send does not wait for its receive: the node's `eager_limit`.
    pub eager_bytes: usize,
    /// The width of a tag, and of its ignore mask.
    pub tag_bits: u32,
    /// The width of immediate data.
    pub immediate_bits: u32,
    /// The slices that one message is gathered from or scattered to.
    pub message_slices: usize,
    /// The ranges of one put or get.
    pub access_ranges: usize,
    /// Whether messages between two endpoints match in the order sent. They always do.
    pub is_ordered: bool,
    /// The ranks of a job.
    pub ranks: usize,
    /// The endpoints of one job on one node.
    pub endpoints_per_node: usize,
    /// The windows that an endpoint exposes at a time.
    pub windows: usize,
    /// The length of a job's or a published name.
    pub name_bytes: usize,
}

impl Endpoint {
    /// This endpoint's limits.
    pub fn limits(&self) -> Limits {
        Limits {
            message_bytes: MEMORY_BYTES / 2,
            eager_bytes: self.driver.eager_limit(),
            tag_bits: u64::BITS,
            immediate_bits: u64::BITS,
            message_slices: super::vectored::MAX_SLICES,
            access_ranges: u32::MAX as usize,
            is_ordered: true,
            ranks: MAX_RANKS as usize,
            endpoints_per_node: MAX_SLOTS as usize,
            windows: MAX_WINDOWS,
            name_bytes: MAX_NAME_BYTES,
        }
    }
}
