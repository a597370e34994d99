//! Linear gather and scatter. Small blocks are aggregated per node by the node leader.

use crate::Result;
use crate::collective::topology::layout::GroupLayout;

/// Blocks of at least this size are sent directly instead of through the node's leader.
pub(crate) const LARGE_BLOCK_BYTES: usize = 16 << 10;

/// Whether a member's block passes through its node's leader, as the member and the root see it.
fn is_relayed(group: &GroupLayout, root: usize, member: usize, block_bytes: usize) -> bool {
    block_bytes < LARGE_BLOCK_BYTES && group.get_node(member) != group.get_node(root)
}

/// Returns each remote node's members with a buffer for their blocks, if blocks are relayed.
fn allocate_node_buffers(group: &GroupLayout, block_bytes: usize) -> Vec<(Vec<u32>, Vec<u8>)> {
    let nodes =
        if block_bytes < LARGE_BLOCK_BYTES { group.list_remote_nodes() } else { Vec::new() };
    let buffers: Vec<_> =
        nodes.iter().map(|members| vec![0; members.len() * block_bytes]).collect();
    nodes.into_iter().zip(buffers).collect()
}

/// Gathers every member's `input`, which must not be empty, into the root's `output`.
pub(crate) async fn gather_blocks(
    group: &GroupLayout,
    root: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (tag, block_bytes, locals) =
        (group.get_data_tag(), input.len(), group.get_local_subgroup());
    if group.rank != root {
        if !is_relayed(group, root, group.rank, block_bytes) {
            return tag.send([(group.get_peer(root), input)]).await;
        } else if locals.index > 0 {
            return tag.send([(locals.get_peer(0), input)]).await;
        }
        let mut node_buffer = input.repeat(locals.count);
        let peers = (0..locals.count).map(|index| locals.get_peer(index));
        tag.recv(peers.zip(node_buffer.chunks_mut(block_bytes)).skip(1).collect::<Vec<_>>())
            .await?;
        return tag.send([(group.get_peer(root), &node_buffer[..])]).await;
    }
    output[root * block_bytes..][..block_bytes].copy_from_slice(input);
    let mut node_buffers = allocate_node_buffers(group, block_bytes);
    let direct_blocks = (output.chunks_mut(block_bytes).enumerate())
        .filter(|&(member, _)| member != root && !is_relayed(group, root, member, block_bytes));
    let relayed_blocks = node_buffers
        .iter_mut()
        .map(|(members, node_buffer)| (members[0] as usize, &mut node_buffer[..]));
    let sources = direct_blocks
        .chain(relayed_blocks)
        .map(|(member, buffer)| (group.get_peer(member), buffer));
    tag.recv(sources.collect::<Vec<_>>()).await?;
    for (members, node_buffer) in node_buffers {
        for (member, data) in members.into_iter().zip(node_buffer.chunks(block_bytes)) {
            output[member as usize * block_bytes..][..block_bytes].copy_from_slice(data);
        }
    }
    Ok(())
}

/// Scatters the root's `input` into every member's `output`, which must not be empty.
pub(crate) async fn scatter_blocks(
    group: &GroupLayout,
    root: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (tag, block_bytes, locals) =
        (group.get_data_tag(), output.len(), group.get_local_subgroup());
    if group.rank != root {
        if !is_relayed(group, root, group.rank, block_bytes) {
            return tag.recv([(group.get_peer(root), output)]).await;
        } else if locals.index > 0 {
            return tag.recv([(locals.get_peer(0), output)]).await;
        }
        let mut node_buffer = vec![0; locals.count * block_bytes];
        tag.recv([(group.get_peer(root), &mut node_buffer[..])]).await?;
        output.copy_from_slice(&node_buffer[..block_bytes]);
        let peers = (0..locals.count).map(|index| locals.get_peer(index));
        return tag
            .send(peers.zip(node_buffer.chunks(block_bytes)).skip(1).collect::<Vec<_>>())
            .await;
    }
    output.copy_from_slice(&input[root * block_bytes..][..block_bytes]);
    let mut node_buffers = allocate_node_buffers(group, block_bytes);
    for (members, node_buffer) in &mut node_buffers {
        for (&member, destination) in members.iter().zip(node_buffer.chunks_mut(block_bytes)) {
            destination.copy_from_slice(&input[member as usize * block_bytes..][..block_bytes]);
        }
    }
    let direct_blocks = (input.chunks(block_bytes).enumerate())
        .filter(|&(member, _)| member != root && !is_relayed(group, root, member, block_bytes));
    let relayed_blocks =
        node_buffers.iter().map(|(members, node_buffer)| (members[0] as usize, &node_buffer[..]));
    let targets =
        relayed_blocks.chain(direct_blocks).map(|(member, data)| (group.get_peer(member), data));
    tag.send(targets.collect::<Vec<_>>()).await
}
