//! The sender's side of `unexpected_limit`: the order of the payloads that stay here while their
//! receiver has paused this endpoint.
//!
//! An eager message is then *deferred*: it becomes a rendezvous. If the receiver resumes this
//! sender before the message matches, the payload follows without a CTS.

use std::collections::BTreeMap;

use super::ids::SendId;
use crate::transport::PeerIndex;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DeferredKey {
    peer: PeerIndex,
    sequence: u64,
}

#[derive(Default)]
pub(super) struct DeferredSends {
    sends: BTreeMap<DeferredKey, SendId>,
    next_sequence: u64,
    /// The peers that have resumed this endpoint, and may have deferred payloads.
    resumed_peers: Vec<PeerIndex>,
}

impl DeferredSends {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.resumed_peers.is_empty()
    }

    pub(super) fn insert(&mut self, peer: PeerIndex, send: SendId) -> DeferredKey {
        let key = DeferredKey { peer, sequence: self.next_sequence };
        self.next_sequence += 1;
        self.sends.insert(key, send);
        key
    }

    pub(super) fn remove(&mut self, key: DeferredKey) {
        self.sends.remove(&key);
    }

    pub(super) fn get_oldest_send(&self, peer: PeerIndex) -> Option<SendId> {
        let (key, &send) = self.sends.range(DeferredKey { peer, sequence: 0 }..).next()?;
        (key.peer == peer).then_some(send)
    }

    pub(super) fn add_resumed_peer(&mut self, peer: PeerIndex) {
        if !self.resumed_peers.contains(&peer) {
            self.resumed_peers.push(peer);
        }
    }

    pub(super) fn get_resumed_peer(&self, index: usize) -> Option<PeerIndex> {
        self.resumed_peers.get(index).copied()
    }

    pub(super) fn remove_resumed_peer(&mut self, peer: PeerIndex) {
        self.resumed_peers.retain(|&resumed_peer| resumed_peer != peer);
    }
}
