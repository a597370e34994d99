//! Intra-node algorithms, which copy through each rank's scratch buffer in the job's segment.
//!
//! Data is processed in cache-sized chunks with double buffering: in each step a rank writes one
//! half of its scratch buffer and reads the other half of its peers'. A barrier ends the step.

use std::ops::Range;

use super::buffers::{HALF_BYTES, ScratchBuffers};
use crate::Result;
use crate::collective::operator::{ByteOperator, ResultScope};
use crate::collective::topology::subgroup::Subgroup;

/// Every rank maps every peer's scratch buffer, so larger subgroups use messages.
pub(super) const MAX_RANKS: usize = 64;
/// The chunk size, unless a rank's slice would be smaller than `MIN_FULL_SLICE_BYTES`.
pub(super) const CHUNK_BYTES: usize = 256 << 10;
/// Data of this length is not in the cache anyway, so it is reduced with half as many barriers.
const MIN_LONG_DATA_BYTES: usize = 4 << 20;
const MIN_FULL_SLICE_BYTES: usize = HALF_BYTES / MAX_RANKS;
/// Short chunks use fewer ranks: accessing a peer's buffer costs more than reducing this much.
const MIN_SLICE_BYTES: usize = 2048;

/// Whether `locals` can use scratch buffers for elements of `element_bytes`.
pub(crate) fn is_supported(locals: Subgroup<'_>, element_bytes: usize) -> bool {
    locals.count <= MAX_RANKS && element_bytes <= MIN_SLICE_BYTES
}

/// Partitions data into chunks, and each chunk into one slice per rank.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    len: usize,
    count: usize,
    slice_bytes: usize,
}

impl Partition {
    pub(super) fn new(len: usize, count: usize, element_bytes: usize) -> Self {
        let chunk_bytes = if len >= MIN_LONG_DATA_BYTES { HALF_BYTES } else { CHUNK_BYTES };
        let max_elements = (chunk_bytes / count).max(MIN_FULL_SLICE_BYTES) / element_bytes;
        let elements_per_rank = len.div_ceil(count).max(MIN_SLICE_BYTES).div_ceil(element_bytes);
        Self { len, count, slice_bytes: elements_per_rank.min(max_elements) * element_bytes }
    }

    fn chunk_count(&self) -> usize {
        self.len.div_ceil(self.slice_bytes * self.count)
    }

    /// Returns a slice's range in the data and its offset in the chunk, or `None` if it is past the end.
    pub(super) fn get_slice(&self, chunk: usize, index: usize) -> Option<(Range<usize>, usize)> {
        let start = (chunk * self.count + index) * self.slice_bytes;
        let offset = index * self.slice_bytes;
        (start < self.len).then(|| (start..self.len.min(start + self.slice_bytes), offset))
    }
}

/// Reduces `input`, or `output` if that is `None`, into `output`. Requires at least two ranks.
///
/// A three-stage pipeline: each rank writes its peers' slices of a chunk to its scratch buffer,
/// then reduces its own slice from their buffers and publishes it, then copies their results.
pub(crate) async fn reduce(
    locals: Subgroup<'_>,
    input: Option<&[u8]>,
    output: &mut [u8],
    operator: &dyn ByteOperator,
    scope: ResultScope,
) -> Result<()> {
    let Subgroup { index, count, .. } = locals;
    let partition = Partition::new(output.len(), count, operator.element_bytes());
    let scratch = ScratchBuffers::open(locals, partition.chunk_count()).await?;
    let peer_slices = |chunk| {
        (locals.iter_other_indices())
            .filter_map(move |other| Some((other, partition.get_slice(chunk, other)?)))
    };
    for step in 0..partition.chunk_count() + 2 {
        if step > 0 {
            scratch.wait_at_barrier().await?;
        }
        for (_, (range, offset)) in peer_slices(step) {
            scratch.write(step, offset, &input.unwrap_or(output)[range]);
        }
        if let Some(chunk) = step.checked_sub(1)
            && let Some((range, offset)) = partition.get_slice(chunk, index)
        {
            let (mut left, target) = (input.map(|input| &input[range.clone()]), &mut output[range]);
            for other in locals.iter_other_indices() {
                scratch.read(other, (chunk, offset, target.len()), |right| {
                    operator.combine(target, left.take(), right);
                })?;
            }
            scratch.write(chunk, offset, target);
        }
        if let Some(chunk) = step.checked_sub(2).filter(|_| scope == ResultScope::All || index == 0)
        {
            for (other, (range, offset)) in peer_slices(chunk) {
                let target = &mut output[range];
                scratch.read(other, (chunk, offset, target.len()), |result| {
                    target.copy_from_slice(result)
                })?;
            }
        }
    }
    scratch.close().await
}

/// Copies the `data` of the member with the index `root` to the others.
pub(crate) async fn broadcast(locals: Subgroup<'_>, root: usize, data: &mut [u8]) -> Result<()> {
    let scratch = ScratchBuffers::open(locals, data.len().div_ceil(CHUNK_BYTES)).await?;
    for (chunk, part) in data.chunks_mut(CHUNK_BYTES).enumerate() {
        if locals.index == root {
            scratch.write(chunk, 0, part);
        }
        scratch.wait_at_barrier().await?;
        if locals.index != root {
            scratch.read(root, (chunk, 0, part.len()), |bytes| part.copy_from_slice(bytes))?;
        }
    }
    scratch.close().await
}

/// Alltoall among `locals`, in which each buffer has `block_bytes` for each rank of the group.
pub(crate) async fn run_local_alltoall(
    locals: Subgroup<'_>,
    block_bytes: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let slice_bytes = block_bytes.min(HALF_BYTES / locals.count);
    let scratch = ScratchBuffers::open(locals, block_bytes.div_ceil(slice_bytes)).await?;
    for (chunk, start) in (0..block_bytes).step_by(slice_bytes).enumerate() {
        let len = slice_bytes.min(block_bytes - start);
        let get_range = |index| {
            let first = locals.get_member(index) * block_bytes + start;
            first..first + len
        };
        for other in locals.iter_other_indices() {
            scratch.write(chunk, other * len, &input[get_range(other)]);
        }
        output[get_range(locals.index)].copy_from_slice(&input[get_range(locals.index)]);
        scratch.wait_at_barrier().await?;
        for other in locals.iter_other_indices() {
            scratch.read(other, (chunk, locals.index * len, len), |slice| {
                output[get_range(other)].copy_from_slice(slice)
            })?;
        }
    }
    scratch.close().await
}
