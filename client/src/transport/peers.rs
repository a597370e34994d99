//! The peer table: the identity and the fate of each peer that this endpoint has communicated
//! with, and nothing for the others.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use slab::Slab;
use trunkline_proto::address::Address;
use trunkline_proto::address_prefix::AddressPrefix;
use trunkline_proto::ids::{EndpointId, EndpointNumber, Slot};
use trunkline_proto::limits::MAX_FLOWS;
use trunkline_proto::shm::{Ending, JobKind, Phase, RankLocation, Segment};

use super::peer_map::PeerIndex;
use crate::{Departure, Error, Peer, Result};

struct PeerEntry {
    peer: Peer,
    prefix: AddressPrefix,
    number: EndpointNumber,
}

impl PeerEntry {
    #[inline]
    fn get_address(&self) -> Address {
        self.prefix.to_address(self.number)
    }
}

/// The result of a look-up.
pub(super) enum PeerLookup {
    Known(PeerIndex),
    /// It is not in the table yet. It has a `slot` if it shares this endpoint's segment.
    New {
        address: Address,
        slot: Option<Slot>,
    },
}

pub(crate) struct PeerTable {
    segment: Arc<Segment>,
    local_address: Address,
    is_ranked: bool,
    entries: Slab<PeerEntry>,
    departures: FxHashMap<PeerIndex, Arc<Departure>>,
    /// This and `by_id` hold no keys, which are in `entries`.
    by_peer: HashTable<PeerIndex>,
    /// An open job's endpoints on this node.
    by_number: FxHashMap<EndpointNumber, PeerIndex>,
    /// An open job's other peers.
    by_id: HashTable<PeerIndex>,
    /// Forgotten peers whose indexes are not free yet.
    forgotten: Vec<PeerIndex>,
    /// Failed peers whose address has been reconnected, and now leads to another entry or to none.
    superseded: FxHashSet<PeerIndex>,
    /// The next [`Peer`] of an open job.
    next_peer: u32,
    /// The peer that was last sent to.
    cached_peer: Option<(Peer, PeerIndex)>,
}

impl PeerTable {
    pub(super) fn new(segment: Arc<Segment>, local_address: Address) -> Self {
        Self {
            is_ranked: segment.job_kind() != JobKind::Open,
            segment,
            local_address,
            entries: Slab::new(),
            departures: FxHashMap::default(),
            by_peer: HashTable::new(),
            by_number: FxHashMap::default(),
            by_id: HashTable::new(),
            forgotten: Vec::new(),
            superseded: FxHashSet::default(),
            next_peer: 0,
            cached_peer: None,
        }
    }

    #[inline]
    pub(crate) fn is_ranked(&self) -> bool {
        self.is_ranked
    }

    pub(crate) fn local_address(&self) -> Address {
        self.local_address
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn list_indexes(&self) -> Vec<PeerIndex> {
        self.entries.iter().map(|(index, _)| PeerIndex(index as u32)).collect()
    }

    #[inline]
    pub(super) fn contains(&self, index: PeerIndex) -> bool {
        self.entries.contains(index.0 as usize)
    }

    #[inline]
    pub(super) fn get_peer(&self, index: PeerIndex) -> Peer {
        self.entries[index.0 as usize].peer
    }

    #[inline]
    pub(crate) fn get_address(&self, index: PeerIndex) -> Address {
        self.entries[index.0 as usize].get_address()
    }

    #[inline]
    pub(super) fn get_departure(&self, index: PeerIndex) -> Option<&Arc<Departure>> {
        self.departures.get(&index)
    }

    #[inline(always)]
    pub(super) fn find_cached_index(&self, peer: Peer) -> Option<PeerIndex> {
        self.cached_peer.and_then(|(cached_peer, index)| (cached_peer == peer).then_some(index))
    }

    pub(super) fn set_cached_index(&mut self, peer: Peer, index: PeerIndex) {
        self.cached_peer = Some((peer, index));
    }

    #[inline]
    pub(super) fn find(&self, peer: Peer) -> Option<PeerIndex> {
        self.find_cached_index(peer).or_else(|| {
            self.by_peer
                .find(FxBuildHasher.hash_one(peer), |&index| self.get_peer(index) == peer)
                .copied()
        })
    }

    /// Finds a rank, or an open job's endpoint on this node.
    #[inline]
    pub(super) fn find_by_number(&self, number: EndpointNumber) -> Option<PeerIndex> {
        if self.is_ranked {
            self.find(Peer(number.0))
        } else {
            self.by_number.get(&number).copied()
        }
    }

    /// Like [`find_by_number`](Self::find_by_number), but also locates a new peer.
    pub(super) fn look_up_number(&self, number: EndpointNumber) -> Result<PeerLookup> {
        if let Some(index) = self.find_by_number(number) {
            return Ok(PeerLookup::Known(index));
        }
        let location = if self.is_ranked {
            self.segment.get_location(number.0).ok_or(Error::NoSuchPeer(Peer(number.0)))?
        } else {
            RankLocation::Local(number.open_slot())
        };
        let (node_address, slot) = match location {
            RankLocation::Local(slot) => (self.local_address, Some(slot)),
            RankLocation::Remote(node) => {
                let address = self.segment.node(node);
                (address.map_err(|error| Error::Incompatible(error.to_string()))?, None)
            }
        };
        Ok(PeerLookup::New { address: node_address.with_number(number), slot })
    }

    pub(super) fn look_up_address(&self, address: &Address) -> Result<PeerLookup> {
        let id = address.id();
        if self.is_ranked {
            return self.look_up_rank(address);
        }
        if self.is_in_own_segment(id) {
            return self.look_up_number(id.number);
        }
        match self
            .by_id
            .find(FxBuildHasher.hash_one(id), |&index| self.get_address(index).id() == id)
        {
            Some(&index) => Ok(PeerLookup::Known(index)),
            None if id.job.is_ranked() => Err(Error::Invalid(format!(
                "{address} is a rank of a ranked job, which only that job's ranks can reach"
            ))),
            None => Ok(PeerLookup::New { address: *address, slot: None }),
        }
    }

    /// Checks the whole id, because another job's endpoint can have the number of a rank.
    fn look_up_rank(&self, address: &Address) -> Result<PeerLookup> {
        let id = address.id();
        let lookup = match self.find_by_number(id.number) {
            Some(index) => PeerLookup::Known(index),
            // Another node may start, and send, before the placement has reached this one.
            None if id.job.is_ranked() && self.segment.header().phase() != Phase::Running => {
                PeerLookup::New { address: *address, slot: None }
            }
            None => self.look_up_number(id.number)?,
        };
        let rank_id = match &lookup {
            PeerLookup::Known(index) => self.get_address(*index).id(),
            PeerLookup::New { address, .. } => address.id(),
        };
        if rank_id != id {
            return Err(Error::Invalid(format!("{address} is not a rank of this job")));
        }
        Ok(lookup)
    }

    fn is_in_own_segment(&self, id: EndpointId) -> bool {
        let own_id = self.local_address.id();
        (id.node, id.job) == (own_id.node, own_id.job)
    }

    /// The index that the next [`insert`](Self::insert) assigns. Fails if the table is full.
    pub(super) fn get_vacant_index(&self) -> Result<PeerIndex> {
        let index = self.entries.vacant_key() as u32;
        if index >= MAX_FLOWS {
            return Err(Error::Invalid(format!(
                "an endpoint can have {MAX_FLOWS} peers; forget those that are gone"
            )));
        }
        Ok(PeerIndex(index))
    }

    pub(super) fn insert(&mut self, address: Address) {
        let (id, index) = (address.id(), PeerIndex(self.entries.vacant_key() as u32));
        let peer = if self.is_ranked { Peer(id.number.0) } else { self.allocate_peer() };
        let (prefix, number) = AddressPrefix::split_address(&address);
        self.entries.insert(PeerEntry { peer, prefix, number });
        let hash_peer =
            |index: &PeerIndex| FxBuildHasher.hash_one(self.entries[index.0 as usize].peer);
        self.by_peer.insert_unique(hash_peer(&index), index, hash_peer);
        if self.is_ranked {
            return;
        }
        if self.is_in_own_segment(id) {
            self.by_number.insert(id.number, index);
        } else {
            let hash_id = |index: &PeerIndex| {
                FxBuildHasher.hash_one(self.entries[index.0 as usize].get_address().id())
            };
            self.by_id.insert_unique(hash_id(&index), index, hash_id);
        }
    }

    /// A number that no peer of an open job has had since the counter last wrapped.
    fn allocate_peer(&mut self) -> Peer {
        loop {
            let peer = Peer(self.next_peer);
            self.next_peer = (self.next_peer + 1) % u32::MAX;
            if self.find(peer).is_none() {
                return peer;
            }
        }
    }

    pub(super) fn build_departure(
        &self,
        index: PeerIndex,
        ending: Ending,
        reason: String,
    ) -> Departure {
        let (peer, address) = (self.get_peer(index), self.get_address(index));
        let name = if self.is_ranked {
            format!("rank {peer}")
        } else {
            format!("peer {peer} ({address})")
        };
        Departure::new(peer, ending, name, reason)
    }

    pub(super) fn fail_peer(&mut self, index: PeerIndex, departure: &Arc<Departure>) {
        self.departures.insert(index, departure.clone());
    }

    /// The peers behind an engine that were declared unreachable. They may be alive, and send.
    pub(crate) fn list_lost_peers(&self) -> Vec<Address> {
        let lost_peers = self.departures.keys().filter(|&&index| self.is_lost(index));
        let addresses = lost_peers.map(|&index| self.get_address(index));
        addresses.filter(|address| !self.is_in_own_segment(address.id())).collect()
    }

    fn is_lost(&self, index: PeerIndex) -> bool {
        self.get_departure(index).is_some_and(|departure| departure.ending == Ending::Lost)
            && !self.is_superseded(index)
    }

    /// The slot of an open job's endpoint that shares this one's segment, and has not ended.
    pub(super) fn find_live_slot(&self, id: EndpointId) -> Option<Slot> {
        let slot = id.number.open_slot();
        let member = self.segment.members().get(slot.0 as usize)?;
        (self.is_in_own_segment(id) && member.get_active_endpoint() == Some(id.number))
            .then_some(slot)
    }

    pub(crate) fn is_superseded(&self, index: PeerIndex) -> bool {
        self.superseded.contains(&index)
    }

    /// The peer at `address`, if it is in the table.
    pub(crate) fn find_by_address(&self, address: &Address) -> Option<PeerIndex> {
        match self.look_up_address(address) {
            Ok(PeerLookup::Known(index)) => Some(index),
            Ok(PeerLookup::New { .. }) | Err(_) => None,
        }
    }

    /// Makes the address of an open job's failed peer lead to a new entry from now on.
    pub(super) fn supersede_peer(&mut self, index: PeerIndex) {
        self.remove_address(index);
        self.superseded.insert(index);
    }

    fn remove_address(&mut self, index: PeerIndex) {
        let id = self.get_address(index).id();
        if !remove_index(&mut self.by_id, FxBuildHasher.hash_one(id), index) {
            self.by_number.remove(&id.number);
        }
    }

    /// Invalidates the [`Peer`] of an open job's failed peer.
    pub(super) fn forget_peer(&mut self, index: PeerIndex) {
        // An unreachable peer may be alive, and would drop a new flow's messages as duplicates.
        let (peer, id) = (self.get_peer(index), self.get_address(index).id());
        if self.is_lost(index) && (!self.is_in_own_segment(id) || self.find_live_slot(id).is_some())
        {
            return;
        }
        remove_index(&mut self.by_peer, FxBuildHasher.hash_one(peer), index);
        self.cached_peer = None;
        if !self.is_superseded(index) {
            self.remove_address(index);
        }
        self.forgotten.push(index);
    }

    /// Frees the index of each forgotten peer, unless it `is_referenced`.
    pub(super) fn free_forgotten(&mut self, is_referenced: impl Fn(PeerIndex) -> bool) {
        for index in self.forgotten.extract_if(.., |index| !is_referenced(*index)) {
            self.entries.remove(index.0 as usize);
            self.departures.remove(&index);
            self.superseded.remove(&index);
        }
    }
}

/// Returns whether `index` was in `table`.
fn remove_index(table: &mut HashTable<PeerIndex>, hash: u64, index: PeerIndex) -> bool {
    table.find_entry(hash, |&other| other == index).map(|entry| entry.remove()).is_ok()
}
