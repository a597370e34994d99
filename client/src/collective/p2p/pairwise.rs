//! Pairwise exchange, for alltoall and for allgather of large blocks.

use crate::Result;
use crate::borrowed::Batch;
use crate::collective::topology::layout::GroupLayout;
use crate::collective::topology::subgroup::MAX_BATCH_PEERS;

/// Sends `inputs[i]` to member `i`, and receives `outputs[i]` from it.
///
/// Peers are visited by increasing rank distance, which avoids incast.
pub(crate) async fn exchange_pairwise(
    group: &GroupLayout,
    inputs: Vec<&[u8]>,
    mut outputs: Vec<&mut [u8]>,
) -> Result<()> {
    let (rank, size, tag) = (group.rank, group.size(), group.get_data_tag());
    outputs[rank].copy_from_slice(inputs[rank]);
    for first in (1..size).step_by(MAX_BATCH_PEERS) {
        let (mut batch, distances) = (Batch::default(), first..size.min(first + MAX_BATCH_PEERS));
        for from in distances.clone().map(|distance| (rank + size - distance) % size) {
            if !outputs[from].is_empty() {
                batch.recv(
                    group.get_peer(from),
                    tag.to_recv_tag(),
                    std::mem::take(&mut outputs[from]),
                );
            }
        }
        for to in
            distances.map(|distance| (rank + distance) % size).filter(|&to| !inputs[to].is_empty())
        {
            batch.send(group.get_peer(to), tag.to_send_tag(), inputs[to]);
        }
        batch.finish().await?;
    }
    Ok(())
}
