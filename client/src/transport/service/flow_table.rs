//! The flows of an endpoint. In a large job most are idle, and those are stored in a compact form.

use trunkline_proto::ids::SequenceNumber;

use super::flow::{Flow, IdleFlow};
use crate::transport::peer_map::{PeerIndex, PeerMap};

/// With at most this many flows, none is ever compacted.
const MIN_EXPANDED_LIMIT: usize = 64;

enum FlowEntry {
    Expanded(Box<Flow>),
    Compact(IdleFlow),
}

const _: () = assert!(size_of::<Option<FlowEntry>>() <= 32);

#[derive(Default)]
pub(super) struct FlowTable {
    entries: PeerMap<FlowEntry>,
    /// Each peer whose flow is expanded, and some whose flows have been removed.
    expanded_peers: Vec<PeerIndex>,
    /// The flows that the last compaction left expanded.
    busy_count: usize,
}

impl FlowTable {
    pub(super) fn insert(&mut self, peer: PeerIndex, flow: Flow) {
        if self.expanded_peers.len() >= MIN_EXPANDED_LIMIT.max(2 * self.busy_count) {
            self.compact_idle_flows();
        }
        self.expanded_peers.push(peer);
        self.entries.insert(peer, FlowEntry::Expanded(Box::new(flow)));
    }

    /// Returns the flow if it was expanded. A compact one holds no message.
    pub(super) fn remove(&mut self, peer: PeerIndex) -> Option<Box<Flow>> {
        match self.entries.remove(peer)? {
            FlowEntry::Expanded(flow) => Some(flow),
            FlowEntry::Compact(_) => None,
        }
    }

    /// `None` also for a compact flow, which is not paused and has nothing unacknowledged.
    #[inline(always)]
    pub(super) fn get_expanded(&self, peer: PeerIndex) -> Option<&Flow> {
        match self.entries.get(peer)? {
            FlowEntry::Expanded(flow) => Some(flow),
            FlowEntry::Compact(_) => None,
        }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut Flow> {
        if matches!(self.entries.get(peer)?, FlowEntry::Compact(_)) {
            self.expand_flow(peer);
        }
        match self.entries.get_mut(peer)? {
            FlowEntry::Expanded(flow) => Some(flow),
            FlowEntry::Compact(_) => None,
        }
    }

    /// The sequence number of the peer's next message.
    #[inline(always)]
    pub(super) fn get_expected(&self, peer: PeerIndex) -> SequenceNumber {
        match self.entries.get(peer) {
            Some(FlowEntry::Expanded(flow)) => flow.expected(),
            Some(FlowEntry::Compact(idle)) => idle.expected(),
            None => SequenceNumber::FIRST,
        }
    }

    /// The peers whose flows an engine knows.
    pub(super) fn list_open_peers(&self) -> Vec<PeerIndex> {
        let is_open = |entry: &FlowEntry| match entry {
            FlowEntry::Expanded(flow) => flow.engine().is_some(),
            FlowEntry::Compact(flow) => flow.is_open(),
        };
        self.entries.iter().filter(|(_, entry)| is_open(entry)).map(|(peer, _)| peer).collect()
    }

    #[cold]
    fn expand_flow(&mut self, peer: PeerIndex) {
        if let Some(FlowEntry::Compact(idle)) = self.entries.remove(peer) {
            self.insert(peer, Flow::from_idle(&idle));
        }
    }

    fn compact_idle_flows(&mut self) {
        self.expanded_peers.retain(|&peer| {
            let Some(entry) = self.entries.get_mut(peer) else { return false };
            let FlowEntry::Expanded(flow) = entry else { return false };
            flow.to_idle().map(|idle| *entry = FlowEntry::Compact(idle)).is_none()
        });
        self.busy_count = self.expanded_peers.len();
    }
}
