//! Allgather, reduce-scatter and alltoall through [relays](crate::collective::topology::relays): one
//! message for each other node, and an exchange through the scratch buffers.

use std::ops::Range;

use super::buffers::{HALF_BYTES, ScratchBuffers};
use super::mapped;
use super::scratch::{CHUNK_BYTES, MAX_RANKS};
use crate::Result;
use crate::borrowed::Batch;
use crate::collective::operator::ByteOperator;
use crate::collective::topology::layout::GroupLayout;

/// Every rank has a message in flight for each node at once.
const MAX_NODES: usize = 64;
/// With smaller blocks and more ranks, one message for each node is cheaper than one for each rank.
const MIN_BLOCK_BYTES: usize = 1024;
const MAX_SMALL_BLOCK_RANKS: usize = 128;
/// The partial results that a rank receives in one pass of a reduce-scatter, which bounds its memory.
const SEGMENT_BYTES: usize = 2 << 20;

/// Whether `group` can use relays. The result is the same on all ranks.
pub(crate) fn is_supported(group: &GroupLayout) -> bool {
    group.node_count() <= MAX_NODES && group.get_relays().get_max_node_size() <= MAX_RANKS
}

/// Whether `group` can use relays, and they pay for one block of `block_bytes` for each rank.
pub(crate) fn is_suitable(group: &GroupLayout, block_bytes: usize) -> bool {
    (group.size() <= MAX_SMALL_BLOCK_RANKS || block_bytes >= MIN_BLOCK_BYTES) && is_supported(group)
}

/// The largest block with which every rank's sources of [`alltoall`] fit in its scratch buffer.
pub(crate) fn get_max_alltoall_block_bytes(group: &GroupLayout) -> usize {
    HALF_BYTES / (group.node_count() * 2 * group.get_relays().get_max_node_size())
}

/// Fills each block of `output` with its member's `input`, which must not be empty.
pub(crate) async fn allgather(group: &GroupLayout, input: &[u8], output: &mut [u8]) -> Result<()> {
    let (locals, relays, block_bytes) =
        (group.get_local_subgroup(), group.get_relays(), input.len());
    let (tag, own_sources) = (group.get_data_tag(), relays.get_sources(locals.index));
    output[group.rank * block_bytes..][..block_bytes].copy_from_slice(input);
    if group.node_count() > 1 {
        let mut blocks: Vec<_> = output.chunks_mut(block_bytes).collect();
        let mut batch = Batch::default();
        for source in own_sources[1..].iter().map(|&source| source as usize) {
            batch.recv(
                group.get_peer(source),
                tag.to_recv_tag(),
                std::mem::take(&mut blocks[source]),
            );
        }
        for (relay, _) in relays.iter_targets() {
            batch.send(group.get_peer(relay), tag.to_send_tag(), input);
        }
        batch.finish().await?;
    }
    let may_map = group.node_count() > 1 && mapped::is_suitable(locals, block_bytes);
    if locals.count == 1 || may_map && mapped::exchange_relayed_blocks(locals, output).await? {
        return Ok(());
    }
    // The first member has the most sources.
    let slice_bytes = block_bytes.min(CHUNK_BYTES / relays.get_sources(0).len());
    let scratch = ScratchBuffers::open(locals, block_bytes.div_ceil(slice_bytes)).await?;
    for (chunk, start) in (0..block_bytes).step_by(slice_bytes).enumerate() {
        let len = slice_bytes.min(block_bytes - start);
        let get_range = |source: u32| source as usize * block_bytes + start..;
        for (position, &source) in own_sources.iter().enumerate() {
            scratch.write(chunk, position * len, &output[get_range(source)][..len]);
        }
        scratch.wait_at_barrier().await?;
        for other in locals.iter_other_indices() {
            let sources = relays.get_sources(other);
            scratch.read(other, (chunk, 0, sources.len() * len), |slices| {
                for (&source, slice) in sources.iter().zip(slices.chunks(len)) {
                    output[get_range(source)][..len].copy_from_slice(slice);
                }
            })?;
        }
    }
    scratch.close().await
}

/// Whether [`reduce_scatter`] can have elements of `element_bytes`.
pub(crate) fn supports_elements(group: &GroupLayout, element_bytes: usize) -> bool {
    element_bytes * group.size() <= CHUNK_BYTES
}

/// Reduces this rank's block of every member's `input` into `output`, which must not be empty.
///
/// It is [`allgather`] in reverse: a member's relay on each node reduces that node's part of the
/// member's block, and sends it.
pub(crate) async fn reduce_scatter(
    group: &GroupLayout,
    input: &[u8],
    output: &mut [u8],
    operator: &dyn ByteOperator,
) -> Result<()> {
    let (locals, relays, tag) =
        (group.get_local_subgroup(), group.get_relays(), group.get_data_tag());
    let (block_bytes, remote_count) = (output.len(), group.node_count() - 1);
    let remote_sources = &relays.get_sources(locals.index)[1..];
    let segment_bytes = match remote_count {
        0 => block_bytes,
        _ => block_bytes
            .min((SEGMENT_BYTES / remote_count).next_multiple_of(operator.element_bytes())),
    };
    let partial_count = if locals.count > 1 { remote_sources.len() } else { 0 };
    let mut memory = vec![0; (partial_count + remote_count) * segment_bytes];
    let (sent_memory, received_memory) = memory.split_at_mut(partial_count * segment_bytes);
    for (index, result) in output.chunks_mut(segment_bytes).enumerate() {
        let len = result.len();
        let get_input =
            |member: u32| &input[member as usize * block_bytes + index * segment_bytes..][..len];
        // Without it, `result` holds this node's part.
        let mut own_input = Some(get_input(group.rank as u32));
        let mut partials: Vec<_> = sent_memory.chunks_mut(len).take(partial_count).collect();
        if locals.count > 1 {
            let mut targets = vec![&mut *result];
            targets.extend(partials.iter_mut().map(|partial| &mut **partial));
            reduce_sources_on_node(group, get_input, &mut targets, operator).await?;
            own_input = None;
        }
        let (received, mut batch) = (&mut received_memory[..remote_count * len], Batch::default());
        for ((relay, _), partial) in relays.iter_targets().zip(received.chunks_mut(len)) {
            batch.recv(group.get_peer(relay), tag.to_recv_tag(), partial);
        }
        for (position, &source) in remote_sources.iter().enumerate() {
            let partial = partials.get(position).map_or(get_input(source), |partial| partial);
            batch.send(group.get_peer(source as usize), tag.to_send_tag(), partial);
        }
        batch.finish().await?;
        received
            .chunks(len)
            .for_each(|partial| operator.combine(result, own_input.take(), partial));
        if let Some(own_input) = own_input {
            result.copy_from_slice(own_input);
        }
    }
    Ok(())
}

/// For each of this rank's sources, reduces the `get_input` of that source on all members of this
/// node into its entry of `targets`.
async fn reduce_sources_on_node<'a>(
    group: &GroupLayout,
    get_input: impl Fn(u32) -> &'a [u8],
    targets: &mut [&mut [u8]],
    operator: &dyn ByteOperator,
) -> Result<()> {
    let (locals, relays, len) = (group.get_local_subgroup(), group.get_relays(), targets[0].len());
    let slice_bytes =
        HALF_BYTES / group.size() / operator.element_bytes() * operator.element_bytes();
    // A chunk has one slice for each member of the group, ordered by their relays.
    let mut slice_ranges: Vec<Range<usize>> = Vec::with_capacity(locals.count);
    for index in 0..locals.count {
        let start = slice_ranges.last().map_or(0, |range| range.end);
        slice_ranges.push(start..start + relays.get_sources(index).len());
    }
    let scratch = ScratchBuffers::open(locals, len.div_ceil(slice_bytes)).await?;
    for (chunk, start) in (0..len).step_by(slice_bytes).enumerate() {
        let range = start..len.min(start + slice_bytes);
        for other in locals.iter_other_indices() {
            for (position, &source) in slice_ranges[other].clone().zip(relays.get_sources(other)) {
                scratch.write(chunk, position * range.len(), &get_input(source)[range.clone()]);
            }
        }
        scratch.wait_at_barrier().await?;
        let own_slices = &slice_ranges[locals.index];
        let extent = (chunk, own_slices.start * range.len(), own_slices.len() * range.len());
        for (read_count, other) in locals.iter_other_indices().enumerate() {
            scratch.read(other, extent, |slices| {
                let sources = relays.get_sources(locals.index).iter().zip(&mut *targets);
                for ((&source, target), slice) in sources.zip(slices.chunks(range.len())) {
                    let left = (read_count == 0).then(|| &get_input(source)[range.clone()]);
                    operator.combine(&mut target[range.clone()], left, slice);
                }
            })?;
        }
    }
    scratch.close().await
}

/// Alltoall with `block_bytes` of 1 to [`get_max_alltoall_block_bytes`].
///
/// A *row* holds one member's blocks for all members of a node.
pub(crate) async fn alltoall(
    group: &GroupLayout,
    block_bytes: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (locals, relays, tag) =
        (group.get_local_subgroup(), group.get_relays(), group.get_data_tag());
    let (own_sources, row_bytes) = (relays.get_sources(locals.index), locals.count * block_bytes);
    let get_block = |member: usize| &input[member * block_bytes..][..block_bytes];
    let mut sent_rows = Vec::with_capacity(input.len() - row_bytes);
    for &member in relays.iter_targets().flat_map(|(_, members)| members) {
        sent_rows.extend_from_slice(get_block(member as usize));
    }
    let mut received_rows = vec![0; (own_sources.len() - 1) * row_bytes];
    let mut batch = Batch::default();
    for (&source, row) in own_sources[1..].iter().zip(received_rows.chunks_mut(row_bytes)) {
        batch.recv(group.get_peer(source as usize), tag.to_recv_tag(), row);
    }
    let mut unsent_rows = &sent_rows[..];
    for (relay, members) in relays.iter_targets() {
        let row =
            unsent_rows.split_off(..members.len() * block_bytes).expect("a row for each node");
        batch.send(group.get_peer(relay), tag.to_send_tag(), row);
    }
    batch.finish().await?;

    // Transposed, so that each reader's blocks are contiguous.
    let scratch = ScratchBuffers::open(locals, 1).await?;
    for reader in 0..locals.count {
        let relayed_blocks =
            received_rows.chunks(row_bytes).map(|row| &row[reader * block_bytes..][..block_bytes]);
        let blocks = std::iter::once(get_block(locals.get_member(reader))).chain(relayed_blocks);
        for (position, block) in blocks.enumerate() {
            scratch.write(0, (reader * own_sources.len() + position) * block_bytes, block);
        }
    }
    scratch.wait_at_barrier().await?;
    for writer in (locals.index..locals.count).chain(0..locals.index) {
        let sources = relays.get_sources(writer);
        let len = sources.len() * block_bytes;
        scratch.read(writer, (0, locals.index * len, len), |blocks| {
            for (&source, block) in sources.iter().zip(blocks.chunks(block_bytes)) {
                output[source as usize * block_bytes..][..block_bytes].copy_from_slice(block);
            }
        })?;
    }
    scratch.close().await
}
