//! A scheduler that is first-in first-out for each peer, and round robin between peers.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::transport::PeerIndex;

pub(super) struct RoundRobin<T> {
    order: VecDeque<PeerIndex>,
    /// None is empty.
    queues: FxHashMap<PeerIndex, VecDeque<T>>,
}

impl<T> Default for RoundRobin<T> {
    fn default() -> Self {
        Self { order: VecDeque::new(), queues: FxHashMap::default() }
    }
}

impl<T: Copy + PartialEq> RoundRobin<T> {
    /// The peers that have items.
    #[inline]
    pub(super) fn peer_count(&self) -> usize {
        self.order.len()
    }

    pub(super) fn push(&mut self, peer: PeerIndex, item: T) {
        let queue = self.queues.entry(peer).or_default();
        if queue.is_empty() {
            self.order.push_back(peer);
        }
        queue.push_back(item);
    }

    /// The peer whose item [`select_next`](Self::select_next) would return.
    pub(super) fn get_next_peer(&self) -> Option<PeerIndex> {
        self.order.front().copied()
    }

    /// The first item of the next peer, which moves to the back.
    pub(super) fn select_next(&mut self) -> Option<T> {
        let peer = self.order.pop_front()?;
        self.order.push_back(peer);
        self.queues[&peer].front().copied()
    }

    /// Removes `item`, in constant time if [`select_next`](Self::select_next) has just returned it.
    pub(super) fn remove(&mut self, peer: PeerIndex, item: T) {
        let Some(queue) = self.queues.get_mut(&peer) else { return };
        if let Some(index) = queue.iter().position(|&queued| queued == item) {
            queue.remove(index);
        }
        if queue.is_empty() {
            self.remove_peer(peer);
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) -> VecDeque<T> {
        let Some(queue) = self.queues.remove(&peer) else { return VecDeque::new() };
        if let Some(index) = self.order.iter().rposition(|&waiting| waiting == peer) {
            self.order.remove(index);
        }
        queue
    }
}
