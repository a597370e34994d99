//! The members of a group, and their placement on nodes.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use trunkline_proto::ids::Slot;
use trunkline_proto::shm::{RankLocation, Segment};

use super::dedicated::DedicatedScratch;
use super::relays::Relays;
use super::subgroup::{CollectiveTag, Subgroup};
use crate::Peer;
use crate::driver::Driver;
use crate::driver::OwnerId;

/// A list of ranks. The lists of the world group need no allocation.
pub(crate) enum RankList {
    /// The ranks `0..len`.
    Range(usize),
    /// The lowest rank of each node, read from the segment in ascending order.
    Leaders(Arc<Segment>),
    Listed(Vec<u32>),
}

impl RankList {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Range(len) => *len,
            Self::Leaders(segment) => segment.header().node_count() as usize,
            Self::Listed(ranks) => ranks.len(),
        }
    }

    pub(crate) fn get(&self, index: usize) -> usize {
        match self {
            Self::Range(_) => index,
            // `u32::MAX` is not a valid rank, so any send to it fails.
            Self::Leaders(segment) => {
                segment.node(index as u32).map_or(u32::MAX, |node| node.id().number.0) as usize
            }
            Self::Listed(ranks) => ranks[index] as usize,
        }
    }

    /// Returns the index of `rank`. The list must be sorted.
    pub(crate) fn find(&self, rank: usize) -> Option<usize> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle_index = low.midpoint(high);
            if self.get(middle_index) < rank { low = middle_index + 1 } else { high = middle_index }
        }
        (low < self.len() && self.get(low) == rank).then_some(low)
    }
}

pub(crate) struct GroupLayout {
    pub(crate) owner: OwnerId,
    pub(crate) segment: Arc<Segment>,
    /// The context id, which separates this group's messages from those of other groups.
    context: u64,
    split_count: AtomicU64,
    pub(crate) rank: usize,
    /// Each member's rank in the job.
    members: RankList,
    /// The members on this node in ascending order. The first is the node's leader.
    locals: RankList,
    /// The node leaders in ascending order.
    leaders: RankList,
    /// Computed on first use, as its size is proportional to the group's.
    relays: OnceLock<Relays>,
    /// Set on first use: to `None` if the regions could not be allocated.
    dedicated_scratch: OnceLock<Option<DedicatedScratch>>,
    /// Whether the caller guarantees that all ranks make the same calls, with valid arguments.
    pub(crate) is_trusted: bool,
    /// Whether it has all of the job's ranks on this node.
    pub(crate) has_whole_node: bool,
}

impl GroupLayout {
    pub(crate) fn for_world(driver: &Driver) -> Self {
        let segment = driver.segment().clone();
        let size = segment.job_kind().rank_count() as usize;
        let rank_lists =
            [RankList::Range(size), list_local_ranks(&segment), RankList::Leaders(segment.clone())];
        Self::new(driver, 0, driver.rank().index(), rank_lists)
    }

    /// Creates the layout of a group split from this one. `members` holds ranks of the job.
    pub(crate) fn create_child(&self, driver: &Driver, rank: usize, members: Vec<u32>) -> Self {
        // The groups of one split share no member, so they can share a context.
        let context = hash_u64(hash_u64(self.context) ^ self.split_count.fetch_add(1, Relaxed));
        Self::for_members(driver, context, rank, members)
    }

    /// `members` holds ranks of the job, of which this endpoint's is at index `rank`.
    pub(crate) fn for_members(
        driver: &Driver,
        context: u64,
        rank: usize,
        members: Vec<u32>,
    ) -> Self {
        let members = RankList::Listed(members);
        let mut nodes = group_by_node(driver.segment(), &members);
        let mut leaders: Vec<_> = nodes.values().map(|members| members[0]).collect();
        leaders.sort_unstable();
        let locals = nodes.remove(&None).expect("a rank is on its own node");
        let rank_lists = [members, RankList::Listed(locals), RankList::Listed(leaders)];
        Self::new(driver, context, rank, rank_lists)
    }

    fn new(driver: &Driver, context: u64, rank: usize, rank_lists: [RankList; 3]) -> Self {
        let [members, locals, leaders] = rank_lists;
        Self {
            owner: driver.owner_id(),
            segment: driver.segment().clone(),
            context,
            split_count: AtomicU64::new(0),
            rank,
            has_whole_node: locals.len() == list_local_ranks(driver.segment()).len(),
            members,
            locals,
            leaders,
            relays: OnceLock::new(),
            dedicated_scratch: OnceLock::new(),
            is_trusted: false,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn node_count(&self) -> usize {
        self.leaders.len()
    }

    pub(crate) fn get_peer(&self, member: usize) -> Peer {
        self.members.get(member).into()
    }

    pub(crate) fn local_count(&self) -> usize {
        self.locals.len()
    }

    /// The slot of a rank of this node.
    pub(crate) fn get_slot(&self, peer: Peer) -> Slot {
        match self.segment.get_location(peer.0) {
            Some(RankLocation::Local(slot)) => slot,
            _ => unreachable!("rank {peer} is on this node"),
        }
    }

    pub(crate) fn get_agreement_tag(&self) -> CollectiveTag {
        CollectiveTag(self.context << 1)
    }

    pub(crate) fn get_data_tag(&self) -> CollectiveTag {
        CollectiveTag(self.context << 1 | 1)
    }

    /// The members on this node.
    pub(crate) fn get_local_subgroup(&self) -> Subgroup<'_> {
        Subgroup::new(self, &self.locals).expect("a rank is on its own node")
    }

    /// Returns the subgroup of node leaders, or `None` if this rank is not a leader.
    pub(crate) fn get_leader_subgroup(&self) -> Option<Subgroup<'_>> {
        Subgroup::new(self, &self.leaders)
    }

    /// Returns the segment's index of `member`'s node, or `None` for the local node.
    pub(crate) fn get_node(&self, member: usize) -> Option<u32> {
        get_remote_node(&self.segment, self.get_peer(member))
    }

    /// Returns the members of each remote node in ascending order.
    pub(crate) fn list_remote_nodes(&self) -> Vec<Vec<u32>> {
        let mut nodes = group_by_node(&self.segment, &self.members);
        nodes.remove(&None);
        nodes.into_values().collect()
    }

    pub(crate) fn into_trusted(self) -> Self {
        Self { is_trusted: true, ..self }
    }

    /// Only the trusted group of all ranks has one, as only that must outlive its last collective.
    pub(crate) fn get_dedicated_scratch(&self) -> Option<&OnceLock<Option<DedicatedScratch>>> {
        (self.is_trusted && matches!(self.members, RankList::Range(_)))
            .then_some(&self.dedicated_scratch)
    }

    pub(crate) fn get_relays(&self) -> &Relays {
        self.relays.get_or_init(|| {
            let locals = self.get_local_subgroup();
            let members = (0..locals.count).map(|index| locals.get_member(index) as u32);
            Relays::new(members.collect(), locals.index, self.list_remote_nodes())
        })
    }

    /// Fails if `root` is not a rank of the group.
    pub(crate) fn check_root(&self, root: usize) -> Result<(), String> {
        let size = self.size();
        if root < size { Ok(()) } else { Err(format!("root {root} is not one of {size} ranks")) }
    }

    /// Fails unless `len` is `block_bytes` times the group size.
    pub(crate) fn check_blocks(
        &self,
        buffer_name: &str,
        len: usize,
        block_bytes: usize,
    ) -> Result<(), String> {
        let size = self.size();
        if size.checked_mul(block_bytes) == Some(len) {
            return Ok(());
        }
        Err(format!(
            "its {buffer_name} has {len} bytes, but must have {block_bytes} for each of {size} ranks"
        ))
    }
}

/// The job's ranks on this node.
fn list_local_ranks(segment: &Segment) -> RankList {
    if segment.header().node_count() == 1 {
        return RankList::Range(segment.job_kind().rank_count() as usize);
    }
    let mut ranks: Vec<_> = segment.local_ranks().map(|(_, rank)| rank).collect();
    ranks.sort_unstable();
    RankList::Listed(ranks)
}

fn get_remote_node(segment: &Segment, peer: Peer) -> Option<u32> {
    match segment.get_location(peer.0)? {
        RankLocation::Local(_) => None,
        RankLocation::Remote(node) => Some(node),
    }
}

fn group_by_node(segment: &Segment, members: &RankList) -> BTreeMap<Option<u32>, Vec<u32>> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for member in 0..members.len() {
        nodes
            .entry(get_remote_node(segment, members.get(member).into()))
            .or_default()
            .push(member as u32);
    }
    nodes
}

/// The SplitMix64 hash function.
pub(crate) fn hash_u64(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
