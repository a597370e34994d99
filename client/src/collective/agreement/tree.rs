//! Agreement by messages: a reduction up a tree, then a broadcast down it.
//!
//! The tree depends only on rank placement, so ranks that made different calls still exchange
//! messages. An error replaces the data from the rank where it occurs. All ranks therefore get the
//! same data or all get an error, and no message is left unmatched.

use smallvec::smallvec;

use super::contribution::{Contribution, ContributionBuffer, SIGNATURE_BYTES};
use super::error_codec::MAX_ERROR_BYTES;
use crate::borrowed::Batch;
use crate::collective::operator::ByteOperator;
use crate::collective::topology::layout::GroupLayout;
use crate::collective::topology::subgroup::{CollectiveTag, Subgroup};
use crate::{Error, Peer, Result, Status};

/// The intra-node tree is flat: on oversubscribed cores each level costs a scheduling round.
const LOCAL_RADIX: usize = 64;
const LEADER_RADIX: usize = 8;
/// Up to this many roots exchange contributions directly, which saves one tree level.
pub(crate) const MAX_ROOTS: usize = 4;

/// One rank's neighbours.
#[derive(Default)]
pub(crate) struct Tree {
    children: Vec<Peer>,
    /// The parent, or the other roots if this rank is a root.
    upstream: Vec<Peer>,
    /// This rank's index among the roots.
    root_index: Option<usize>,
}

impl Tree {
    /// Builds a tree in which each node's members descend from the node leader.
    pub(crate) fn for_group(group: &GroupLayout) -> Self {
        let mut tree = Self::default();
        tree.add_levels(group.get_local_subgroup(), LOCAL_RADIX, 1);
        if let Some(leaders) = group.get_leader_subgroup() {
            tree.add_levels(leaders, LEADER_RADIX, MAX_ROOTS);
        }
        tree
    }

    pub(crate) fn for_leaders(leaders: Subgroup<'_>) -> Self {
        let mut tree = Self::default();
        tree.add_levels(leaders, LEADER_RADIX, MAX_ROOTS);
        tree
    }

    pub(crate) fn for_node(locals: Subgroup<'_>) -> Self {
        let mut tree = Self::default();
        tree.add_levels(locals, LOCAL_RADIX, MAX_ROOTS);
        tree
    }

    /// Adds levels over `subgroup` until this rank has a parent or at most `max_roots` ranks
    /// remain.
    fn add_levels(&mut self, subgroup: Subgroup<'_>, radix: usize, max_roots: usize) {
        let (Subgroup { index, count, .. }, mut stride) = (subgroup, 1);
        while count.div_ceil(stride) > max_roots {
            let first = index - index % (stride * radix);
            if first != index {
                (self.upstream, self.root_index) = (vec![subgroup.get_peer(first)], None);
                return;
            }
            let children = (index..count).step_by(stride).take(radix).skip(1);
            self.children.extend(children.map(|child| subgroup.get_peer(child)));
            stride *= radix;
        }
        let other_indices = (0..count).step_by(stride).filter(|&other| other != index);
        self.upstream = other_indices.map(|other| subgroup.get_peer(other)).collect();
        self.root_index = Some(index / stride);
    }

    /// Stores the reduced data in `contribution` and `data`, or records an error in `contribution`.
    pub(crate) async fn reduce(
        &self,
        tag: CollectiveTag,
        contribution: &mut Contribution,
        data: &mut [u8],
        operator: &dyn ByteOperator,
    ) -> Result<()> {
        let slot_bytes = (SIGNATURE_BYTES + data.len()).max(MAX_ERROR_BYTES);
        let mut slots: ContributionBuffer =
            smallvec![0; slot_bytes * self.children.len().max(self.upstream.len())];

        if !self.children.is_empty() {
            let mut batch = Batch::default();
            post_receives(&mut batch, tag, &self.children, &mut slots, slot_bytes);
            let completions = batch.wait_for_results().await?;
            for ((&child, completion), bytes) in
                self.children.iter().zip(completions).zip(slots.chunks(slot_bytes))
            {
                if let Some(received) = decode_completion(contribution, child, completion, bytes) {
                    operator.combine(contribution.data_mut(), None, received);
                }
            }
        }

        let mut batch = Batch::default();
        post_sends(contribution, &mut batch, tag, &self.upstream);
        post_receives(&mut batch, tag, &self.upstream, &mut slots, slot_bytes);
        // A send fails only if the receive from the same rank does.
        let completions = batch.wait_for_results().await?.into_iter().skip(self.upstream.len());
        for ((&peer, completion), bytes) in
            self.upstream.iter().zip(completions).zip(slots.chunks(slot_bytes))
        {
            decode_completion(contribution, peer, completion, bytes);
        }
        if contribution.is_ok() {
            let len = data.len();
            let mut parts = slots.chunks(slot_bytes).map(|bytes| &bytes[SIGNATURE_BYTES..][..len]);
            let is_own = |index| Some(index) == self.root_index;
            // All roots combine in the same order, so their results are bitwise identical.
            for index in 0..self.upstream.len() + usize::from(self.root_index.is_some()) {
                let part =
                    if is_own(index) { contribution.data() } else { parts.next().unwrap_or(&[]) };
                match index {
                    0 => data.copy_from_slice(part),
                    _ => operator.combine(data, None, part),
                }
            }
            contribution.data_mut().copy_from_slice(data);
        }

        if !self.children.is_empty() {
            let mut batch = Batch::default();
            post_sends(contribution, &mut batch, tag, self.children.iter().rev());
            batch.wait_for_results().await?;
        }
        Ok(())
    }
}

fn post_receives<'a>(
    batch: &mut Batch<'a>,
    tag: CollectiveTag,
    peers: &[Peer],
    slots: &'a mut [u8],
    slot_bytes: usize,
) {
    for (&peer, buffer) in peers.iter().zip(slots.chunks_mut(slot_bytes)) {
        batch.recv(peer, tag.to_recv_tag(), buffer);
    }
}

fn decode_completion<'a>(
    contribution: &mut Contribution,
    from: Peer,
    completion: Result<Status>,
    bytes: &'a [u8],
) -> Option<&'a [u8]> {
    match completion {
        Ok(status) => {
            contribution.decode_received_contribution(from, status.immediate, &bytes[..status.len])
        }
        // A longer message comes from a different call, which its signature identifies.
        Err(Error::Truncated { .. }) => {
            contribution.decode_received_contribution(from, None, bytes)
        }
        Err(error) => {
            contribution.record_result(Err(error));
            None
        }
    }
}

fn post_sends<'a, 'p>(
    contribution: &'a Contribution,
    batch: &mut Batch<'a>,
    tag: CollectiveTag,
    peers: impl IntoIterator<Item = &'p Peer>,
) {
    let (error_code, bytes) = contribution.get_encoded_bytes();
    let tag = error_code.map_or(tag.to_send_tag(), |code| tag.to_send_tag().immediate(code));
    peers.into_iter().for_each(|&peer| batch.send(peer, tag, bytes));
}
