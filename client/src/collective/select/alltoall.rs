//! Algorithm selection for alltoall and alltoallv. Small blocks of an alltoall pass through relays;
//! all other blocks for remote ranks are sent directly.

use zerocopy::IntoBytes;

use super::data_phase::run_data_phase;
use super::reduce::check_output;
use crate::collective::agreement::Communicator;
use crate::collective::agreement::signature::{CallSignature, CollectiveKind};
use crate::collective::operator::{BitXor, TypedOperator};
use crate::collective::p2p::pairwise::exchange_pairwise;
use crate::collective::shm::{mapped, relayed, scratch};
use crate::collective::topology::layout::hash_u64;
use crate::collective::topology::subgroup::Subgroup;
use crate::{Error, Result};

const MAX_MATRIX_BYTES: usize = 1024;
/// With fewer local ranks, one message per peer is cheaper than two node barriers.
const MIN_SCRATCH_RANKS: usize = 8;
/// Larger blocks are sent as messages, which are copied only once between regions.
const MAX_SCRATCH_BLOCK_BYTES: usize = 128 << 10;
/// For smaller blocks a second copy costs less than a page of each peer's buffer.
const MIN_MAPPED_BLOCK_BYTES: usize = 4096;
/// For larger blocks the copies of a relay cost more than the messages that it saves.
const MAX_RELAYED_BLOCK_BYTES: usize = 4096;

pub(crate) async fn alltoall(group: &Communicator, input: &[u8], output: &mut [u8]) -> Result<()> {
    let block_bytes = input.len() / group.size();
    let validation = group
        .check_blocks("input", input.len(), block_bytes)
        .and(check_output(output, input.len()));
    let (call, size) = (CallSignature::new(CollectiveKind::Alltoall, block_bytes), group.size());
    let matrix_bytes = size.saturating_mul(input.len());
    // Most of the matrix is of no use to a rank, so only tiny blocks travel with the agreement.
    if matrix_bytes <= MAX_MATRIX_BYTES && validation.is_ok() {
        let matrix =
            group.agree_and_merge(call, matrix_bytes, group.rank * input.len(), input).await?;
        for source in 0..size {
            let block = &matrix[(source * size + group.rank) * block_bytes..][..block_bytes];
            output[source * block_bytes..][..block_bytes].copy_from_slice(block);
        }
        return Ok(());
    }
    group.check_call(call, validation).await?;
    run_data_phase(async {
        if is_relayed(group, block_bytes) {
            return relayed::alltoall(group, block_bytes, input, output).await;
        }
        let locals = group.get_local_subgroup();
        let is_node_done = run_local_alltoall(locals, block_bytes, input, output).await?;
        if is_node_done && group.node_count() == 1 {
            return Ok(());
        }
        let mut inputs: Vec<_> = input.chunks(block_bytes).collect();
        let mut outputs: Vec<_> = output.chunks_mut(block_bytes).collect();
        for member in
            (0..locals.count).filter(|_| is_node_done).map(|index| locals.get_member(index))
        {
            (inputs[member], outputs[member]) = (&[], &mut []);
        }
        exchange_pairwise(group, inputs, outputs).await
    })
    .await
}

/// Exchanges the blocks of `locals`, unless it returns false because messages are faster.
async fn run_local_alltoall(
    locals: Subgroup<'_>,
    block_bytes: usize,
    input: &[u8],
    output: &mut [u8],
) -> Result<bool> {
    let source = (Some(input), locals.group.rank * block_bytes);
    if block_bytes >= MIN_MAPPED_BLOCK_BYTES
        && mapped::is_suitable(locals, input.len())
        && mapped::exchange_blocks(locals, source, output).await?
    {
        return Ok(true);
    }
    let has_one_barrier = locals.group.get_dedicated_scratch().is_some();
    let uses_scratch = locals.count >= if has_one_barrier { 2 } else { MIN_SCRATCH_RANKS }
        && block_bytes <= MAX_SCRATCH_BLOCK_BYTES
        && scratch::is_supported(locals, 1);
    if uses_scratch {
        scratch::run_local_alltoall(locals, block_bytes, input, output).await?;
    }
    Ok(uses_scratch)
}

/// See [`Within::try_mapped_exchange`](crate::Within::try_mapped_exchange).
pub(crate) async fn try_mapped_exchange(
    group: &Communicator,
    input: Option<&[u8]>,
    output: &mut [u8],
    is_alltoall: bool,
) -> Result<bool> {
    let (locals, block_bytes) = (group.get_local_subgroup(), output.len() / group.size());
    let (len, start) =
        if is_alltoall { (output.len(), group.rank * block_bytes) } else { (block_bytes, 0) };
    let mut is_done = false;
    if group.node_count() == 1 && mapped::is_suitable(locals, len) {
        run_data_phase(async {
            is_done = mapped::exchange_blocks(locals, (input, start), output).await?;
            Ok(())
        })
        .await?;
    }
    Ok(is_done)
}

fn is_relayed(group: &Communicator, block_bytes: usize) -> bool {
    (2..=group.size() / 2).contains(&group.node_count())
        && block_bytes <= MAX_RELAYED_BLOCK_BYTES
        && relayed::is_supported(group)
        && block_bytes <= relayed::get_max_alltoall_block_bytes(group)
}

/// The counts are of elements of `element_bytes`.
pub(crate) async fn alltoallv(
    group: &Communicator,
    (mut input, input_counts): (&[u8], &[usize]),
    (mut output, output_counts): (&mut [u8], &[usize]),
    element_bytes: usize,
) -> Result<()> {
    let validation = check_counts(group, "input", input.len(), input_counts, element_bytes)
        .and(check_counts(group, "output", output.len(), output_counts, element_bytes));
    let to_bytes = |count: &usize| count.wrapping_mul(element_bytes);
    // Sender and receiver both hash each block's length, so the XOR is 0 if all counts match.
    let hash = |from: usize, to: usize, count| {
        hash_u64(hash_u64((from << 32 | to) as u64) ^ to_bytes(count) as u64)
    };
    let send_hashes =
        input_counts.iter().enumerate().map(|(to, count)| hash(group.rank, to, count));
    let received =
        output_counts.iter().enumerate().map(|(from, count)| hash(from, group.rank, count));
    let mut checksum = send_hashes.chain(received).fold(0, |checksum, hash| checksum ^ hash);
    let (call, operator) =
        (CallSignature::new(CollectiveKind::Alltoallv, 0), TypedOperator::<u64, _>::new(BitXor));
    group.agree_and_reduce(call, validation, checksum.as_mut_bytes(), &operator).await?;
    if checksum != 0 {
        let message =
            "in alltoallv, a rank expects another count from a peer than that peer sends it";
        return Err(Error::Mismatch(message.into()));
    }
    let inputs =
        input_counts.iter().filter_map(|count| input.split_off(..to_bytes(count))).collect();
    let outputs = output_counts.iter().filter_map(|count| output.split_off_mut(..to_bytes(count)));
    let outputs = outputs.collect();
    run_data_phase(exchange_pairwise(group, inputs, outputs)).await
}

fn check_counts(
    group: &Communicator,
    buffer_name: &str,
    len: usize,
    counts: &[usize],
    element_bytes: usize,
) -> Result<(), String> {
    if counts.len() != group.size() {
        return Err(format!(
            "it has {} {buffer_name} counts for {} ranks",
            counts.len(),
            group.size()
        ));
    }
    let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
    if total.saturating_mul(element_bytes) <= len {
        return Ok(());
    }
    Err(format!(
        "its {buffer_name} counts add up to {total}, but the buffer has {} elements",
        len / element_bytes
    ))
}
