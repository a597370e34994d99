//! `FI_FENCE`: defers a transmit operation until the earlier ones to its peer have completed.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use trunkline::Peer;
use trunkline::raw::OperationId;

struct PeerTransmits<T> {
    outstanding_count: usize,
    /// Each with whether it has `FI_FENCE`. The first one does.
    deferred: VecDeque<(bool, T)>,
}

/// `T` is a deferred operation.
pub struct FenceTable<T> {
    /// The peers that have an outstanding or a deferred operation.
    by_peer: FxHashMap<Peer, PeerTransmits<T>>,
    outstanding: BTreeMap<OperationId, Peer>,
}

impl<T> FenceTable<T> {
    pub fn new() -> Self {
        Self { by_peer: FxHashMap::default(), outstanding: BTreeMap::new() }
    }

    fn get_transmits(&mut self, peer: Peer) -> &mut PeerTransmits<T> {
        let create = || PeerTransmits { outstanding_count: 0, deferred: VecDeque::new() };
        self.by_peer.entry(peer).or_insert_with(create)
    }

    pub fn must_defer(&self, peer: Peer, is_fenced: bool) -> bool {
        self.by_peer.get(&peer).is_some_and(|transmits| is_fenced || !transmits.deferred.is_empty())
    }

    pub fn has_deferred_operations(&self) -> bool {
        self.by_peer.values().any(|transmits| !transmits.deferred.is_empty())
    }

    pub fn defer_operation(&mut self, peer: Peer, is_fenced: bool, operation: T) {
        self.get_transmits(peer).deferred.push_back((is_fenced, operation));
    }

    pub fn record_start(&mut self, peer: Peer, id: OperationId) {
        self.outstanding.insert(id, peer);
        self.get_transmits(peer).outstanding_count += 1;
    }

    /// Returns the peer if `id` is a transmit operation. The caller must then start all of its
    /// [ready operations](Self::pop_ready_operation).
    pub fn record_completion(&mut self, id: OperationId) -> Option<Peer> {
        let peer = self.outstanding.remove(&id)?;
        self.get_transmits(peer).outstanding_count -= 1;
        Some(peer)
    }

    pub fn pop_ready_operation(&mut self, peer: Peer) -> Option<T> {
        let Entry::Occupied(mut entry) = self.by_peer.entry(peer) else { return None };
        let PeerTransmits { outstanding_count, deferred } = entry.get_mut();
        let is_idle = *outstanding_count == 0;
        if deferred.front().is_some_and(|&(is_fenced, _)| is_idle || !is_fenced) {
            return deferred.pop_front().map(|(_, operation)| operation);
        }
        if is_idle {
            entry.remove();
        }
        None
    }
}
