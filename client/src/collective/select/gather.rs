//! Algorithm selection for gather, scatter and allgather.

use super::broadcast::broadcast_hierarchical;
use super::data_phase::run_data_phase;
use crate::Result;
use crate::collective::agreement::signature::{CallSignature, CollectiveKind};
use crate::collective::agreement::{Communicator, MAX_INLINE_BYTES};
use crate::collective::operator::MERGE_OPERATOR;
use crate::collective::p2p::linear::{LARGE_BLOCK_BYTES, gather_blocks, scatter_blocks};
use crate::collective::p2p::pairwise::exchange_pairwise;
use crate::collective::shm::relayed;

pub(crate) async fn gather(
    group: &Communicator,
    root: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (block_bytes, is_root) = (input.len(), group.rank == root);
    let (call, len) = (
        CallSignature::new(CollectiveKind::Gather, block_bytes).with_root(root),
        block_bytes * group.size(),
    );
    let validation = match is_root {
        true => group.check_blocks("output", output.len(), block_bytes),
        false => group.check_root(root),
    };
    if len <= MAX_INLINE_BYTES && validation.is_ok() {
        let merged_data = group.agree_and_merge(call, len, group.rank * block_bytes, input).await?;
        if is_root {
            output.copy_from_slice(&merged_data);
        }
        return Ok(());
    }
    group.agree_on_call(call, validation).await?;
    run_data_phase(gather_blocks(group, root, input, output)).await
}

pub(crate) async fn scatter(
    group: &Communicator,
    root: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (block_bytes, is_root) = (output.len(), group.rank == root);
    let (call, len) = (
        CallSignature::new(CollectiveKind::Scatter, block_bytes).with_root(root),
        block_bytes * group.size(),
    );
    let validation = match is_root {
        true => group.check_blocks("input", input.len(), block_bytes),
        false => group.check_root(root),
    };
    if len <= MAX_INLINE_BYTES && validation.is_ok() {
        let merged_data =
            group.agree_and_merge(call, len, 0, if is_root { input } else { &[] }).await?;
        output.copy_from_slice(&merged_data[group.rank * block_bytes..][..block_bytes]);
        return Ok(());
    }
    group.agree_on_call(call, validation).await?;
    run_data_phase(scatter_blocks(group, root, input, output)).await
}

/// `kind` is reported in the call signature, because `split` also uses this function.
pub(crate) async fn allgather(
    group: &Communicator,
    kind: CollectiveKind,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (block_bytes, len) = (input.len(), output.len());
    let (call, validation) =
        (CallSignature::new(kind, block_bytes), group.check_blocks("output", len, block_bytes));
    if len <= MAX_INLINE_BYTES && validation.is_ok() {
        output.fill(0);
        output[group.rank * block_bytes..][..block_bytes].copy_from_slice(input);
        return group.agree_and_reduce(call, validation, output, &MERGE_OPERATOR).await;
    }
    group.check_call(call, validation).await?;
    // Direct exchange is used only if no block would cross the network twice to one node.
    let is_flat = group.node_count() == 1 || group.node_count() == group.size();
    run_data_phase(async {
        // Messages between regions are copied only once.
        let prefers_messages = is_flat && block_bytes >= LARGE_BLOCK_BYTES;
        if (group.is_trusted || !prefers_messages) && relayed::is_suitable(group, block_bytes) {
            return relayed::allgather(group, input, output).await;
        }
        if prefers_messages {
            let blocks = output.chunks_mut(block_bytes).collect();
            return exchange_pairwise(group, vec![input; group.size()], blocks).await;
        }
        gather_blocks(group, 0, input, output).await?;
        broadcast_hierarchical(group, 0, output).await
    })
    .await
}
