//! The peers that were reported to an endpoint as lost.
//!
//! Such a peer may be alive. The endpoint discards its messages and reuses the memory that it
//! offered to it, so the engine must neither acknowledge those messages nor serve those reads.

use rustc_hash::FxHashSet;
use trunkline_proto::Malformed;
use trunkline_proto::ids::EndpointId;

pub(crate) struct RejectedPeers {
    peers: FxHashSet<EndpointId>,
    /// Whether a peer could not be recorded because of the job's limit. All peers are then rejected.
    has_overflowed: bool,
    /// The `Command::RejectPeer` that a resumed endpoint has announced and not yet sent.
    undeclared_count: u32,
}

impl RejectedPeers {
    pub fn new(undeclared_count: u32) -> Self {
        Self { peers: FxHashSet::default(), has_overflowed: false, undeclared_count }
    }

    pub fn len(&self) -> usize {
        self.peers.len()
    }

    /// Whether any peer is rejected. It lets the message path skip decoding the sender's address.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_overflowed || !self.peers.is_empty()
    }

    pub fn contains(&self, peer: EndpointId) -> bool {
        self.has_overflowed || self.peers.contains(&peer)
    }

    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Whether the set is complete. Until then the port accepts no message and serves no pull.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.undeclared_count == 0
    }

    /// Returns whether `peer` is new.
    pub(super) fn insert(&mut self, peer: EndpointId) -> bool {
        self.peers.insert(peer)
    }

    /// Returns whether `peer` was in the set.
    pub(super) fn remove(&mut self, peer: EndpointId) -> bool {
        self.peers.remove(&peer)
    }

    pub(super) fn mark_overflowed(&mut self) {
        self.has_overflowed = true;
    }

    pub(super) fn count_declaration(&mut self) -> Result<(), Malformed> {
        let error = Malformed::new("the number of undeclared lost peers", 0);
        self.undeclared_count = self.undeclared_count.checked_sub(1).ok_or(error)?;
        Ok(())
    }
}
