//! The links between the simulated nodes, and their partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use trunkline_proto::wire::FrameHeader;

use super::super::fake_transport::{FakeLink, NetworkProfile};
use super::node::{CHUNK_BYTES, SimulatedNode};
use crate::core::compute_credit_grant;
use crate::transport::Lane;

/// The indexes of two nodes, the lower first.
type NodePair = (usize, usize);

fn order_pair(first: usize, second: usize) -> NodePair {
    (first.min(second), first.max(second))
}

pub(super) struct SimulatedNetwork {
    profile: NetworkProfile,
    /// The latest link of each pair.
    links: BTreeMap<NodePair, Arc<Mutex<FakeLink>>>,
    partitions: BTreeSet<NodePair>,
    last_epoch: u64,
}

impl SimulatedNetwork {
    pub(super) fn new(profile: NetworkProfile) -> Self {
        Self { profile, links: BTreeMap::new(), partitions: BTreeSet::new(), last_epoch: 0 }
    }

    pub(super) fn profile(&self) -> &NetworkProfile {
        &self.profile
    }

    pub(super) fn lock_link(&self, node: usize, peer: usize) -> Option<MutexGuard<'_, FakeLink>> {
        self.links.get(&order_pair(node, peer)).map(|link| link.lock().unwrap())
    }

    /// Whether a chunk of bulk data is in flight to `node`.
    pub(super) fn has_chunks_for(&self, node: usize) -> bool {
        self.links.iter().any(|(&(low, high), link)| {
            let side = [low, high].iter().position(|&end| end == node);
            side.is_some_and(|side| link.lock().unwrap().directions[side].has_chunks())
        })
    }

    pub(super) fn is_partitioned(&self, node: usize, peer: usize) -> bool {
        self.partitions.contains(&order_pair(node, peer))
    }

    /// A partition blackholes the pair's link, and prevents new ones.
    pub(super) fn set_partitioned(&mut self, node: usize, peer: usize, is_partitioned: bool) {
        if is_partitioned {
            self.partitions.insert(order_pair(node, peer));
        } else {
            self.partitions.remove(&order_pair(node, peer));
        }
        if let Some(mut link) = self.lock_link(node, peer) {
            link.is_blackholed = is_partitioned;
        }
    }

    /// Establishes each requested connection that is possible. Returns whether there was one.
    pub(super) fn connect_requested_trunks(&mut self, nodes: &mut [SimulatedNode]) -> bool {
        let mut pairs = BTreeSet::new();
        for (index, node) in nodes.iter().enumerate().filter(|(_, node)| node.is_running()) {
            let peers = node.requested_peers().iter().filter(|&&peer| nodes[peer].is_running());
            let requested = peers.map(|&peer| order_pair(index, peer));
            pairs.extend(requested.filter(|pair| !self.partitions.contains(pair)));
        }
        for &(low, high) in &pairs {
            let link = Arc::<Mutex<FakeLink>>::default();
            self.last_epoch += 1;
            for (side, (node, peer)) in [(low, high), (high, low)].into_iter().enumerate() {
                let end = (link.clone(), side);
                let command =
                    self.profile.build_connection(end, peer, self.last_epoch, CHUNK_BYTES);
                nodes[node].add_connection(peer, command);
            }
            self.links.insert((low, high), link);
        }
        !pairs.is_empty()
    }

    /// Checks that no lane has more frames in flight than its receiver ever grants credits for.
    pub(super) fn check_credits(&self) {
        let uses_credit = |frame: &&Vec<u8>| {
            FrameHeader::split(frame).unwrap().0.flags & FrameHeader::ACK_REQUESTED != 0
        };
        for link in self.links.values() {
            for direction in &link.lock().unwrap().directions {
                for (lane, frames) in direction.lanes.iter().enumerate() {
                    let count = frames.iter().filter(uses_credit).count();
                    let limit = || compute_credit_grant(self.profile.buffers, Lane(lane), 1);
                    assert!(
                        count == 0 || count <= limit().into(),
                        "lane {lane} has {count} frames in flight, but {} credits",
                        limit()
                    );
                }
            }
        }
    }
}
