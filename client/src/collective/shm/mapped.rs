//! Intra-node algorithms that read straight from the other ranks' buffers, which saves a copy.
//!
//! They need buffers in regions, or in the arena of `trunkline exec`. Each returns false on all
//! ranks of the node, and has then moved no data, if a buffer of one of them is elsewhere.

use rustix::process::{Resource, getrlimit};

use super::buffers::LocalBarrier;
use super::scratch::{MAX_RANKS, Partition};
use crate::borrowed::{export_slice, read_peer_bytes, share_output, share_slice, with_driver};
use crate::collective::operator::{ByteOperator, ResultScope};
use crate::collective::topology::subgroup::Subgroup;
use crate::{Error, Peer, Result};

/// The arena of `trunkline exec` takes no smaller buffer.
const MIN_BUFFER_BYTES: usize = 64 << 10;

/// Whether to try these algorithms on buffers of `len` bytes. A failed attempt costs a barrier, so
/// only trusted groups make one: those of MPI programs, whose large buffers are usually in the arena.
pub(crate) fn is_suitable(locals: Subgroup<'_>, len: usize) -> bool {
    locals.group.is_trusted && (2..=MAX_RANKS).contains(&locals.count) && len >= MIN_BUFFER_BYTES
}

/// A rank with a limit on its address space declines, as the mappings would take what the program needs.
async fn offer_buffers<const N: usize>(
    barrier: &LocalBarrier<'_>,
    offsets: [Option<u64>; N],
) -> Result<Option<Vec<[u64; N]>>> {
    let is_unlimited = getrlimit(Resource::As).current.is_none();
    barrier.exchange_offsets(offsets.map(|offset| offset.filter(|_| is_unlimited))).await
}

/// Fills `target` from `offset` in the area of `peer`.
fn copy_from_peer(peer: Peer, mut offset: u64, mut target: &mut [u8]) -> Result<()> {
    while !target.is_empty() {
        let mapping = with_driver(|driver| driver.map_peer_range(peer, offset, target.len()))?;
        let part = target.split_off_mut(..mapping.len()).expect("at most the requested length");
        read_peer_bytes(peer, &mapping, |bytes| part.copy_from_slice(bytes))?;
        offset += part.len() as u64;
    }
    Ok(())
}

/// Calls `read` with `len` bytes at `offset` in the area of `peer`.
fn read_from_peer(peer: Peer, offset: u64, len: usize, read: impl FnOnce(&[u8])) -> Result<()> {
    let mapping = with_driver(|driver| driver.map_peer_range(peer, offset, len))?;
    if mapping.len() == len {
        return read_peer_bytes(peer, &mapping, read);
    }
    // The end of the mapping may be within an element.
    let mut copy = vec![0; len];
    copy_from_peer(peer, offset, &mut copy).map(|()| read(&copy))
}

/// Like [`scratch::reduce`](super::scratch::reduce), and with the same bits in the result: each rank
/// reduces the same slices in the same order.
pub(crate) async fn reduce(
    locals: Subgroup<'_>,
    input: Option<&[u8]>,
    output: &mut [u8],
    operator: &dyn ByteOperator,
    scope: ResultScope,
) -> Result<bool> {
    let input_offset = share_slice(input.unwrap_or(output));
    let output_offset = if input.is_some() { share_output(output) } else { input_offset };
    let barrier = LocalBarrier::new(locals);
    let Some(offsets) = offer_buffers(&barrier, [input_offset, output_offset]).await? else {
        return Ok(false);
    };
    let partition = Partition::new(output.len(), locals.count, operator.element_bytes());
    let list_slices =
        |index| (0..).map_while(move |chunk| Some(partition.get_slice(chunk, index)?.0));
    for range in list_slices(locals.index) {
        let start = range.start as u64;
        let (mut left, target) = (input.map(|input| &input[range.clone()]), &mut output[range]);
        for other in locals.iter_other_indices() {
            read_from_peer(
                locals.get_peer(other),
                offsets[other][0] + start,
                target.len(),
                |right| operator.combine(target, left.take(), right),
            )?;
        }
    }
    // The arena holds only a copy of the partial pages at the ends.
    if export_slice(output) != output_offset {
        return Err(Error::Invalid("a collective's output has left shared memory".into()));
    }
    barrier.wait().await?;
    if scope == ResultScope::All || locals.index == 0 {
        for other in locals.iter_other_indices() {
            for range in list_slices(other) {
                let offset = offsets[other][1] + range.start as u64;
                copy_from_peer(locals.get_peer(other), offset, &mut output[range])?;
            }
        }
    }
    barrier.wait().await.map(|()| true)
}

/// Copies the `data` of the member with the index `root` to the others.
pub(crate) async fn broadcast(locals: Subgroup<'_>, root: usize, data: &mut [u8]) -> Result<bool> {
    let barrier = LocalBarrier::new(locals);
    let offset = if locals.index == root { share_slice(data) } else { Some(u64::MAX) };
    let Some(offsets) = offer_buffers(&barrier, [offset]).await? else { return Ok(false) };
    if locals.index != root {
        copy_from_peer(locals.get_peer(root), offsets[root][0], data)?;
    }
    barrier.wait().await.map(|()| true)
}

/// Fills the block of `output` of each other member on this node from the offset `start` in that
/// member's `input`, and this rank's block likewise. Without `input`, a member's own block is the input.
pub(crate) async fn exchange_blocks(
    locals: Subgroup<'_>,
    (input, start): (Option<&[u8]>, usize),
    output: &mut [u8],
) -> Result<bool> {
    let block_bytes = output.len() / locals.group.size();
    let get_range = |index| locals.get_member(index) * block_bytes..;
    let source = input.unwrap_or(&output[get_range(locals.index)][..block_bytes]);
    let (barrier, offset) = (LocalBarrier::new(locals), share_slice(source));
    let Some(offsets) = offer_buffers(&barrier, [offset]).await? else { return Ok(false) };
    if let Some(input) = input {
        output[get_range(locals.index)][..block_bytes]
            .copy_from_slice(&input[start..][..block_bytes]);
    }
    for other in locals.iter_other_indices() {
        let target = &mut output[get_range(other)][..block_bytes];
        copy_from_peer(locals.get_peer(other), offsets[other][0] + start as u64, target)?;
    }
    barrier.wait().await.map(|()| true)
}

/// Completes an allgather in which each member's `output` has the blocks of its relayed sources.
pub(super) async fn exchange_relayed_blocks(
    locals: Subgroup<'_>,
    output: &mut [u8],
) -> Result<bool> {
    let (barrier, block_bytes) = (LocalBarrier::new(locals), output.len() / locals.group.size());
    let Some(offsets) = offer_buffers(&barrier, [share_slice(output)]).await? else {
        return Ok(false);
    };
    for other in locals.iter_other_indices() {
        for &source in locals.group.get_relays().get_sources(other) {
            let start = source as usize * block_bytes;
            let target = &mut output[start..][..block_bytes];
            copy_from_peer(locals.get_peer(other), offsets[other][0] + start as u64, target)?;
        }
    }
    barrier.wait().await.map(|()| true)
}
