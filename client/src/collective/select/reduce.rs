//! Algorithm selection for allreduce, reduce and reduce-scatter: on each node, then between
//! leaders.

use super::broadcast::broadcast_on_node;
use super::data_phase::run_data_phase;
use crate::Result;
use crate::collective::agreement::signature::{CallSignature, CollectiveKind};
use crate::collective::agreement::{Communicator, MAX_INLINE_BYTES};
use crate::collective::operator::{ByteOperator, ResultScope};
use crate::collective::p2p::halving;
use crate::collective::p2p::linear::scatter_blocks;
use crate::collective::shm::{mapped, relayed, scratch};

pub(crate) fn check_output(output: &[u8], expected_len: usize) -> Result<(), String> {
    let len = output.len();
    if len == expected_len {
        Ok(())
    } else {
        Err(format!("its output has {len} bytes, not {expected_len}"))
    }
}

/// Without `input`, it works in place.
pub(crate) async fn allreduce(
    group: &Communicator,
    input: Option<&[u8]>,
    output: &mut [u8],
    operator: &dyn ByteOperator,
) -> Result<()> {
    let len = input.unwrap_or(output).len();
    let (call, validation) = (
        CallSignature::new(CollectiveKind::Allreduce, len).with_operator(operator),
        check_output(output, len),
    );
    if len <= MAX_INLINE_BYTES && validation.is_ok() {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        return group.agree_and_reduce(call, validation, output, operator).await;
    }
    group.check_call(call, validation).await?;
    run_data_phase(reduce_hierarchical(group, input, output, operator, ResultScope::All)).await
}

pub(crate) async fn reduce(
    group: &Communicator,
    root: usize,
    input: &[u8],
    output: &mut [u8],
    operator: &dyn ByteOperator,
) -> Result<()> {
    let call = CallSignature::new(CollectiveKind::Reduce, input.len())
        .with_operator(operator)
        .with_root(root);
    let is_root = group.rank == root;
    let validation =
        if is_root { check_output(output, input.len()) } else { group.check_root(root) };
    if input.len() <= MAX_INLINE_BYTES {
        let mut reduced_data = input.to_vec();
        group.agree_and_reduce(call, validation, &mut reduced_data, operator).await?;
        if is_root {
            output.copy_from_slice(&reduced_data);
        }
        return Ok(());
    }
    group.agree_on_call(call, validation).await?;
    run_data_phase(async {
        let mut temporary_buffer = vec![0; if is_root { 0 } else { input.len() }];
        let result = if is_root { output } else { &mut temporary_buffer[..] };
        reduce_hierarchical(group, Some(input), result, operator, ResultScope::First).await?;
        match (group.rank == 0, is_root) {
            (true, false) => group.get_data_tag().send([(group.get_peer(root), &*result)]).await,
            (false, true) => group.get_data_tag().recv([(group.get_peer(0), result)]).await,
            _ => Ok(()),
        }
    })
    .await
}

pub(crate) async fn reduce_scatter(
    group: &Communicator,
    input: &[u8],
    output: &mut [u8],
    operator: &dyn ByteOperator,
) -> Result<()> {
    let block_bytes = output.len();
    let call =
        CallSignature::new(CollectiveKind::ReduceScatter, block_bytes).with_operator(operator);
    let validation = group.check_blocks("input", input.len(), block_bytes);
    if input.len() <= MAX_INLINE_BYTES {
        let mut reduced_data = input.to_vec();
        group.agree_and_reduce(call, validation, &mut reduced_data, operator).await?;
        output.copy_from_slice(&reduced_data[group.rank * block_bytes..][..block_bytes]);
        return Ok(());
    }
    group.agree_on_call(call, validation).await?;
    run_data_phase(async {
        if relayed::is_suitable(group, block_bytes)
            && relayed::supports_elements(group, operator.element_bytes())
        {
            return relayed::reduce_scatter(group, input, output, operator).await;
        }
        let mut reduced_data = vec![0; input.len()];
        reduce_hierarchical(group, Some(input), &mut reduced_data, operator, ResultScope::First)
            .await?;
        scatter_blocks(group, 0, &reduced_data, output).await
    })
    .await
}

/// Reduces data of any length. On ranks outside `scope`, `output` is used as scratch memory.
async fn reduce_hierarchical(
    group: &Communicator,
    input: Option<&[u8]>,
    output: &mut [u8],
    operator: &dyn ByteOperator,
    scope: ResultScope,
) -> Result<()> {
    let (locals, is_one_node) = (group.get_local_subgroup(), group.node_count() == 1);
    let local_scope = if is_one_node { scope } else { ResultScope::First };
    if locals.count > 1 && scratch::is_supported(locals, operator.element_bytes()) {
        let is_done = mapped::is_suitable(locals, output.len())
            && mapped::reduce(locals, input, output, operator, local_scope).await?;
        if !is_done {
            scratch::reduce(locals, input, output, operator, local_scope).await?;
        }
    } else {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        halving::reduce(locals, output, operator, local_scope).await?;
    }
    if let Some(leaders) = group.get_leader_subgroup() {
        halving::reduce(leaders, output, operator, scope).await?;
    }
    if scope == local_scope { Ok(()) } else { broadcast_on_node(locals, 0, output).await }
}
