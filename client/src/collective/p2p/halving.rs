//! Rabenseifner's reduction for large data: recursive halving, then recursive doubling.
//!
//! Each element is reduced by exactly one rank, so all ranks get bitwise identical results.

use crate::Result;
use crate::collective::operator::{ByteOperator, ResultScope};
use crate::collective::topology::subgroup::Subgroup;

/// The bytes reduced per pass, which bounds the scratch memory.
const SEGMENT_BYTES: usize = 4 << 20;

/// Reduces `data` in place. On ranks outside `scope`, its contents are unspecified afterwards.
pub(crate) async fn reduce(
    subgroup: Subgroup<'_>,
    data: &mut [u8],
    operator: &dyn ByteOperator,
    scope: ResultScope,
) -> Result<()> {
    let Subgroup { index, count, .. } = subgroup;
    let segment_bytes = SEGMENT_BYTES.next_multiple_of(operator.element_bytes());
    // Ranks at index `power_of_two` or above send their data to a partner below it.
    let power_of_two = 1 << count.ilog2();
    let (tag, partner) = (
        subgroup.tag(),
        (index ^ power_of_two < count).then(|| subgroup.get_peer(index ^ power_of_two)),
    );
    let mut scratch = Vec::new();
    for segment in data.chunks_mut(segment_bytes) {
        let result_partner = partner.filter(|_| scope == ResultScope::All);
        if index >= power_of_two {
            tag.send(partner.map(|partner| (partner, &*segment))).await?;
            tag.recv(result_partner.map(|partner| (partner, segment))).await?;
            continue;
        }
        if let Some(partner) = partner {
            let received = reserve_scratch(&mut scratch, segment.len());
            tag.recv([(partner, &mut *received)]).await?;
            operator.combine(segment, None, received);
        }
        reduce_power_of_two(subgroup, power_of_two, segment, &mut scratch, operator, scope).await?;
        tag.send(result_partner.map(|partner| (partner, &*segment))).await?;
    }
    Ok(())
}

fn reserve_scratch(scratch: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if scratch.len() < len {
        *scratch = vec![0; len];
    }
    &mut scratch[..len]
}

/// Reduces among the first `power_of_two` ranks of `subgroup`.
async fn reduce_power_of_two(
    subgroup: Subgroup<'_>,
    power_of_two: usize,
    data: &mut [u8],
    scratch: &mut Vec<u8>,
    operator: &dyn ByteOperator,
    scope: ResultScope,
) -> Result<()> {
    let (tag, element_bytes) = (subgroup.tag(), operator.element_bytes());
    let distances = (0..power_of_two.ilog2()).map(|level| 1 << level);
    let mut ranges = Vec::new();
    let mut range = 0..data.len();
    for distance in distances.clone() {
        let is_upper = subgroup.index & distance != 0;
        let (own_half, peer_half) = split_halves(&mut data[range.clone()], element_bytes, is_upper);
        let received = reserve_scratch(scratch, own_half.len());
        tag.send_recv(subgroup.get_peer(subgroup.index ^ distance), peer_half, received).await?;
        operator.combine(own_half, None, received);
        let start = range.start + if is_upper { peer_half.len() } else { 0 };
        ranges.push(std::mem::replace(&mut range, start..start + own_half.len()));
    }
    for (distance, range) in distances.zip(ranges).rev() {
        let (peer, is_upper) =
            (subgroup.get_peer(subgroup.index ^ distance), subgroup.index & distance != 0);
        let (own_half, peer_half) = split_halves(&mut data[range], element_bytes, is_upper);
        match scope {
            ResultScope::All => tag.send_recv(peer, own_half, peer_half).await?,
            ResultScope::First if is_upper => return tag.send([(peer, &*own_half)]).await,
            ResultScope::First => tag.recv([(peer, peer_half)]).await?,
        }
    }
    Ok(())
}

/// Returns this rank's half and its partner's half, split at an element boundary.
fn split_halves(data: &mut [u8], element_bytes: usize, is_upper: bool) -> (&mut [u8], &mut [u8]) {
    let (lower_half, upper_half) =
        data.split_at_mut(data.len() / element_bytes / 2 * element_bytes);
    if is_upper { (upper_half, lower_half) } else { (lower_half, upper_half) }
}
