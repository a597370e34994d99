//! Pipelined broadcast over a binary tree.

use crate::Result;
use crate::borrowed::Batch;
use crate::collective::topology::subgroup::Subgroup;

/// The pipeline segment size: a rank forwards one segment while it receives the next.
const SEGMENT_BYTES: usize = 1 << 20;

/// Broadcasts `data` from subgroup index `root` over a pipelined binary tree.
pub(crate) async fn broadcast_pipelined(
    subgroup: Subgroup<'_>,
    root: usize,
    data: &mut [u8],
) -> Result<()> {
    let (tag, count) = (subgroup.tag(), subgroup.count);
    let tree_index = (subgroup.index + count - root) % count;
    let get_tree_peer = |tree_index| subgroup.get_peer((tree_index + root) % count);
    let (mut segments, mut received) = (data.chunks_mut(SEGMENT_BYTES), None);
    loop {
        let mut next = segments.next();
        let mut batch = Batch::default();
        if let Some(buffer) = next.as_deref_mut().filter(|_| tree_index > 0) {
            batch.recv(get_tree_peer((tree_index - 1) / 2), tag.to_recv_tag(), buffer);
        }
        if let Some(segment) = received {
            for child in (2 * tree_index + 1..count).take(2) {
                batch.send(get_tree_peer(child), tag.to_send_tag(), segment);
            }
        }
        batch.finish().await?;
        let Some(segment) = next else { return Ok(()) };
        received = Some(&*segment);
    }
}
