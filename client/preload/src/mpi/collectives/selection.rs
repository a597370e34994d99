//! Which calls Trunkline runs, and how many it has run.
//!
//! The choice depends only on values that are the same on all ranks of a call.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::allocator::MIN_BUFFER_BYTES;

/// Up to this many ranks of a node exchange messages, as the MPI libraries' own algorithms do.
const MAX_DIRECT_RANKS: usize = 4;
/// The most data that travels with the first exchange of a collective.
const MAX_INLINE_BYTES: usize = 4096;
/// The MPI libraries copy a larger block once, and a scratch buffer takes two copies.
const MAX_COPIED_BLOCK_BYTES: usize = 16 << 10;
/// An alltoall of smaller blocks among at most `MAX_FEW_RANKS` is fastest as one message for each pair.
const MIN_COPIED_BLOCK_BYTES: usize = 1024;
const MAX_FEW_RANKS: usize = 16;
/// With less data for each rank, mapping saves less than its two barriers cost among few ranks.
const MIN_MAPPED_BYTES: usize = 128 << 10;
/// Below this, an MPI library gains more from not synchronizing the ranks of a broadcast or reduce.
const MIN_ROOTED_BYTES: usize = 512 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CollectiveKind {
    Barrier,
    Allreduce,
    Allgather,
    Alltoall,
    Bcast,
    Reduce,
}

/// Indexed by [`CollectiveKind`].
const KIND_NAMES: [&str; 6] = ["barrier", "allreduce", "allgather", "alltoall", "bcast", "reduce"];

/// The properties of a call on which its speed depends.
#[derive(Debug, Clone, Copy)]
pub struct CallShape {
    pub kind: CollectiveKind,
    /// The bytes of the data, or of one rank's block.
    pub block_bytes: usize,
    pub rank_count: usize,
    pub node_count: usize,
    /// Whether it has all ranks. Its barriers are then in shared memory.
    pub is_world: bool,
    /// Whether any node of the launch has more ranks than CPUs.
    pub is_oversubscribed: bool,
}

impl CallShape {
    /// Whether Trunkline is faster than the MPI libraries, wherever the buffers are.
    #[inline(always)]
    pub fn is_faster(&self) -> bool {
        use CollectiveKind::*;
        let Self { kind, block_bytes, rank_count, node_count, is_world, is_oversubscribed } = *self;
        let total_bytes = block_bytes.saturating_mul(rank_count);
        // With one rank on each node, both would send the same messages.
        if node_count == rank_count {
            return false;
        }
        if node_count > 1 {
            return match kind {
                Barrier | Allreduce => true,
                Allgather => total_bytes <= MAX_INLINE_BYTES,
                Alltoall => {
                    is_world && rank_count >= 2 * node_count && block_bytes <= MAX_INLINE_BYTES
                }
                Bcast | Reduce => block_bytes >= MIN_ROOTED_BYTES,
            };
        }
        let has_many_ranks = rank_count > MAX_DIRECT_RANKS;
        let is_copied = has_many_ranks && is_world && block_bytes <= MAX_COPIED_BLOCK_BYTES;
        match kind {
            Barrier => has_many_ranks,
            Allreduce if block_bytes <= MAX_INLINE_BYTES => has_many_ranks,
            Allreduce => {
                block_bytes >= MIN_MAPPED_BYTES || is_world && (has_many_ranks || is_oversubscribed)
            }
            Allgather => is_copied || has_many_ranks && total_bytes <= MAX_INLINE_BYTES,
            Alltoall => {
                is_copied && (rank_count > MAX_FEW_RANKS || block_bytes >= MIN_COPIED_BLOCK_BYTES)
            }
            Bcast => block_bytes >= MIN_ROOTED_BYTES,
            Reduce => false,
        }
    }

    /// Whether an allgather or alltoall is faster if each rank can read the others' send buffers.
    #[inline(always)]
    pub fn is_faster_if_mapped(&self) -> bool {
        let total_bytes = self.block_bytes.saturating_mul(self.rank_count);
        let send_bytes =
            if self.kind == CollectiveKind::Alltoall { total_bytes } else { self.block_bytes };
        matches!(self.kind, CollectiveKind::Allgather | CollectiveKind::Alltoall)
            && self.node_count == 1
            && self.block_bytes > MAX_INLINE_BYTES
            && send_bytes >= MIN_BUFFER_BYTES
            && total_bytes >= MIN_MAPPED_BYTES
    }
}

/// For each kind, the calls of this rank, and those among them that Trunkline has run.
pub struct CallCounters([[AtomicU64; 2]; KIND_NAMES.len()]);

impl CallCounters {
    pub const fn new() -> Self {
        Self([const { [const { AtomicU64::new(0) }; 2] }; KIND_NAMES.len()])
    }

    /// Concurrent calls may lose increments.
    #[inline]
    pub fn record_call(&self, kind: CollectiveKind, is_taken_over: bool) {
        for (counter, increment) in self.0[kind as usize].iter().zip([true, is_taken_over]) {
            counter.store(counter.load(Relaxed) + u64::from(increment), Relaxed);
        }
    }
}

impl fmt::Display for CallCounters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, [total, taken_over])) in KIND_NAMES.iter().zip(&self.0).enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            write!(f, "{separator}{name} {} of {}", taken_over.load(Relaxed), total.load(Relaxed))?;
        }
        Ok(())
    }
}
