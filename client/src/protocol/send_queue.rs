//! Each peer's messages that wait for space in the transport, in order. Any can be removed in
//! constant time.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use trunkline_proto::message::Header;

use super::ids::{OperationId, QueuePosition};
use super::wire::ControlWords;
use crate::memory::SendBuffer;
use crate::transport::PeerIndex;

#[derive(Clone, Copy)]
pub(super) struct OutgoingMessage {
    pub(super) header: Header,
    /// The first `word_count` precede `data` in the payload.
    pub(super) words: ControlWords,
    pub(super) word_count: usize,
    pub(super) data: SendBuffer,
    /// The request of which a part completes when this is written.
    pub(super) request: Option<OperationId>,
}

impl OutgoingMessage {
    pub(super) fn new(header: Header, data: SendBuffer) -> Self {
        Self { header, words: ControlWords::default(), word_count: 0, data, request: None }
    }
}

#[derive(Default)]
struct PeerQueue {
    /// A removed message leaves `None`, except at the front.
    entries: VecDeque<Option<OutgoingMessage>>,
    front_position: u64,
    message_count: usize,
}

#[derive(Default)]
pub(crate) struct SendQueues {
    /// One for each of `blocked_peers`.
    queues: FxHashMap<PeerIndex, PeerQueue>,
    /// Above every position so far.
    next_position: u64,
    /// The buffer of the last queue that was removed, which the next one reuses.
    spare_entries: VecDeque<Option<OutgoingMessage>>,
    /// Each peer that has messages, and some whose queues have emptied since the last flush.
    blocked_peers: Vec<PeerIndex>,
}

impl SendQueues {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.blocked_peers.is_empty()
    }

    pub(crate) fn blocked_peers(&self) -> &[PeerIndex] {
        &self.blocked_peers
    }

    #[inline(always)]
    pub(super) fn has_messages(&self, peer: PeerIndex) -> bool {
        !self.is_empty() && self.count_messages(peer) > 0
    }

    #[inline]
    pub(crate) fn count_messages(&self, peer: PeerIndex) -> usize {
        self.queues.get(&peer).map_or(0, |queue| queue.message_count)
    }

    pub(super) fn push(&mut self, peer: PeerIndex, message: OutgoingMessage) -> QueuePosition {
        let queue = self.queues.entry(peer).or_insert_with(|| {
            self.blocked_peers.push(peer);
            let entries = std::mem::take(&mut self.spare_entries);
            PeerQueue { entries, front_position: self.next_position, message_count: 0 }
        });
        self.next_position += 1;
        queue.entries.push_back(Some(message));
        queue.message_count += 1;
        QueuePosition(queue.front_position + queue.entries.len() as u64 - 1)
    }

    /// The first message of the `index`th blocked peer. Peers without messages are unlisted.
    pub(super) fn get_blocked_front(
        &mut self,
        index: usize,
    ) -> Option<(PeerIndex, QueuePosition, OutgoingMessage)> {
        loop {
            let peer = *self.blocked_peers.get(index)?;
            let queue = &self.queues[&peer];
            if let Some(&Some(message)) = queue.entries.front() {
                return Some((peer, QueuePosition(queue.front_position), message));
            }
            self.spare_entries = self.queues.remove(&peer)?.entries;
            self.blocked_peers.swap_remove(index);
        }
    }

    pub(super) fn get_last_mut(&mut self, peer: PeerIndex) -> Option<&mut OutgoingMessage> {
        self.queues.get_mut(&peer)?.entries.back_mut()?.as_mut()
    }

    /// `None` if the message has left the queue.
    pub(super) fn get_mut(
        &mut self,
        peer: PeerIndex,
        position: QueuePosition,
    ) -> Option<&mut OutgoingMessage> {
        let queue = self.queues.get_mut(&peer)?;
        queue.entries.get_mut(position.0.checked_sub(queue.front_position)? as usize)?.as_mut()
    }

    /// `None` if the message has left the queue.
    pub(super) fn remove(
        &mut self,
        peer: PeerIndex,
        position: QueuePosition,
    ) -> Option<OutgoingMessage> {
        let queue = self.queues.get_mut(&peer)?;
        let index = position.0.checked_sub(queue.front_position)?;
        let message = queue.entries.get_mut(index as usize)?.take()?;
        queue.message_count -= 1;
        while queue.entries.front().is_some_and(Option::is_none) {
            queue.entries.pop_front();
            queue.front_position += 1;
        }
        Some(message)
    }

    /// Removes the peer's queue, and returns its messages.
    pub(super) fn fail_peer(
        &mut self,
        peer: PeerIndex,
    ) -> impl Iterator<Item = OutgoingMessage> + use<> {
        let queue = self.queues.remove(&peer);
        if queue.is_some() {
            self.blocked_peers.retain(|&blocked| blocked != peer);
        }
        queue.unwrap_or_default().entries.into_iter().flatten()
    }
}
