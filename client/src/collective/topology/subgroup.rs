//! Subgroups for the stages of a hierarchical collective, and the tags of their messages.

use super::layout::{GroupLayout, RankList};
use crate::borrowed::Batch;
use crate::{Channel, Peer, RecvTag, Result, SendTag};

/// The maximum number of peers with operations in flight at one time.
pub(crate) const MAX_BATCH_PEERS: usize = 64;

/// A tag on the collective channel. Messages between two ranks match in send order.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CollectiveTag(pub(crate) u64);

impl CollectiveTag {
    pub(crate) fn to_send_tag(self) -> SendTag {
        SendTag::new(self.0).channel(Channel::COLLECTIVE)
    }

    pub(crate) fn to_recv_tag(self) -> RecvTag {
        RecvTag::new(self.0).channel(Channel::COLLECTIVE)
    }

    /// Sends each slice to its peer.
    pub(crate) async fn send<'a>(
        self,
        messages: impl IntoIterator<Item = (Peer, &'a [u8])>,
    ) -> Result<()> {
        run_in_batches(messages, |batch, (to, data)| batch.send(to, self.to_send_tag(), data)).await
    }

    /// Fills each slice from its peer.
    pub(crate) async fn recv<'a>(
        self,
        messages: impl IntoIterator<Item = (Peer, &'a mut [u8])>,
    ) -> Result<()> {
        run_in_batches(messages, |batch, (from, buffer)| {
            batch.recv(from, self.to_recv_tag(), buffer)
        })
        .await
    }

    /// Sends `data` to `peer` and concurrently receives into `buffer` from it.
    pub(crate) async fn send_recv(self, peer: Peer, data: &[u8], buffer: &mut [u8]) -> Result<()> {
        let mut batch = Batch::default();
        batch.recv(peer, self.to_recv_tag(), buffer);
        batch.send(peer, self.to_send_tag(), data);
        batch.finish().await
    }
}

async fn run_in_batches<'a, M>(
    messages: impl IntoIterator<Item = M>,
    start: impl Fn(&mut Batch<'a>, M),
) -> Result<()> {
    let mut messages = messages.into_iter().peekable();
    while messages.peek().is_some() {
        let mut batch = Batch::default();
        messages.by_ref().take(MAX_BATCH_PEERS).for_each(|message| start(&mut batch, message));
        batch.finish().await?;
    }
    Ok(())
}

/// The members of a group on this node, or its leaders. They are numbered from zero.
#[derive(Clone, Copy)]
pub(crate) struct Subgroup<'a> {
    pub(crate) group: &'a GroupLayout,
    ranks: &'a RankList,
    /// This rank's index in the subgroup.
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl<'a> Subgroup<'a> {
    /// Returns `None` if this rank is not in `ranks`.
    pub(crate) fn new(group: &'a GroupLayout, ranks: &'a RankList) -> Option<Self> {
        Some(Self { group, ranks, index: ranks.find(group.rank)?, count: ranks.len() })
    }

    /// Returns the group rank at subgroup `index`.
    pub(crate) fn get_member(&self, index: usize) -> usize {
        self.ranks.get(index)
    }

    /// Returns the subgroup index of group rank `member`.
    pub(crate) fn find(&self, member: usize) -> Option<usize> {
        self.ranks.find(member)
    }

    pub(crate) fn get_peer(&self, index: usize) -> Peer {
        self.group.get_peer(self.get_member(index))
    }

    /// The other members' indices. Each rank starts after its own, so that they spread their accesses.
    pub(crate) fn iter_other_indices(&self) -> impl Iterator<Item = usize> + use<> {
        (self.index + 1..self.count).chain(0..self.index)
    }

    pub(crate) fn tag(&self) -> CollectiveTag {
        self.group.get_data_tag()
    }
}
