//! Algorithm selection for broadcast: on the root's node, between leaders, then on other nodes.

use super::data_phase::run_data_phase;
use crate::Result;
use crate::collective::agreement::signature::{CallSignature, CollectiveKind};
use crate::collective::agreement::{Communicator, MAX_INLINE_BYTES};
use crate::collective::p2p::pipeline::broadcast_pipelined;
use crate::collective::shm::{mapped, scratch};
use crate::collective::topology::subgroup::Subgroup;

pub(crate) async fn broadcast(group: &Communicator, root: usize, data: &mut [u8]) -> Result<()> {
    let call = CallSignature::new(CollectiveKind::Broadcast, data.len()).with_root(root);
    let validation = group.check_root(root);
    if data.len() <= MAX_INLINE_BYTES && validation.is_ok() {
        let input = if group.rank == root { &*data } else { &[] };
        let merged_data = group.agree_and_merge(call, data.len(), 0, input).await?;
        data.copy_from_slice(&merged_data);
        return Ok(());
    }
    group.agree_on_call(call, validation).await?;
    run_data_phase(broadcast_hierarchical(group, root, data)).await
}

/// Copies the root's `data` to all.
pub(crate) async fn broadcast_hierarchical(
    group: &Communicator,
    root: usize,
    data: &mut [u8],
) -> Result<()> {
    let locals = group.get_local_subgroup();
    let local_root = locals.find(root);
    if let Some(root) = local_root {
        broadcast_on_node(locals, root, data).await?;
    }
    if let Some(leaders) = group.get_leader_subgroup() {
        let node = group.get_node(root);
        let root_leader =
            (0..leaders.count).find(|&index| group.get_node(leaders.get_member(index)) == node);
        broadcast_pipelined(leaders, root_leader.expect("the root's node has a leader"), data)
            .await?;
    }
    if local_root.is_some() { Ok(()) } else { broadcast_on_node(locals, 0, data).await }
}

pub(crate) async fn broadcast_on_node(
    locals: Subgroup<'_>,
    root: usize,
    data: &mut [u8],
) -> Result<()> {
    if mapped::is_suitable(locals, data.len()) && mapped::broadcast(locals, root, data).await? {
        Ok(())
    } else if locals.count > 1 && scratch::is_supported(locals, 1) {
        scratch::broadcast(locals, root, data).await
    } else {
        broadcast_pipelined(locals, root, data).await
    }
}
