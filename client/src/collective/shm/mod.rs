//! Algorithms that use the node's shared memory.

mod buffers;
pub(super) mod mapped;
pub(super) mod relayed;
pub(super) mod scratch;
