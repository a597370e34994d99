//! Keeps untagged receives in order around multi-receive buffers.
//!
//! A multi-receive buffer is a series of receives in the driver, each into the buffer's unused
//! part. A later receive that could match the same messages is blocked until the buffer's release.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use trunkline::raw::RecvBuffer;
use trunkline::{Peer, RecvTag, Source};

use super::completion::{CompletionInfo, Sequence};
use crate::bounce::BounceBuffer;

/// An untagged receive whose source is resolved.
#[derive(Clone, Copy)]
pub struct UntaggedRecv {
    pub source: Source,
    pub tag: RecvTag,
    pub buffer: RecvBuffer,
    pub info: CompletionInfo,
    pub is_multi_recv: bool,
}

const DEFAULT_MIN_MULTI_RECV_BYTES: usize = 64;
const MAX_SEQUENCE: Sequence = Sequence(u64::MAX);

pub struct UntaggedQueue {
    /// Multi-receive buffers until they are released, and other receives until they start.
    receives: BTreeMap<Sequence, UntaggedRecv>,
    /// The bounce buffers of `receives`.
    bounces: BTreeMap<Sequence, Box<BounceBuffer>>,
    /// The keys of `receives` by source, where `None` is any source.
    by_source: BTreeSet<(Option<Peer>, Sequence)>,
    /// The receives that are blocked by an earlier one, by context.
    blocked_receives: BTreeSet<(usize, Sequence)>,
    /// The receives that are to be started in the driver.
    ready_receives: VecDeque<Sequence>,
    next_sequence: Sequence,
    /// `FI_OPT_MIN_MULTI_RECV`: a multi-receive buffer with fewer free bytes is released.
    min_multi_recv_bytes: usize,
}

impl Default for UntaggedQueue {
    fn default() -> Self {
        Self {
            receives: BTreeMap::new(),
            bounces: BTreeMap::new(),
            by_source: BTreeSet::new(),
            blocked_receives: BTreeSet::new(),
            ready_receives: VecDeque::new(),
            next_sequence: Sequence::default(),
            min_multi_recv_bytes: DEFAULT_MIN_MULTI_RECV_BYTES,
        }
    }
}

fn get_peer(source: Source) -> Option<Peer> {
    match source {
        Source::Any => None,
        Source::Peer(peer) => Some(peer),
    }
}

impl UntaggedQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.receives.is_empty()
    }

    #[inline]
    pub fn has_ready_receives(&self) -> bool {
        !self.ready_receives.is_empty()
    }

    pub fn push(&mut self, receive: UntaggedRecv, bounce: Option<Box<BounceBuffer>>) {
        let sequence = self.next_sequence;
        self.bounces.extend(bounce.map(|bounce| (sequence, bounce)));
        self.next_sequence.0 += 1;
        self.receives.insert(sequence, receive);
        self.by_source.insert((get_peer(receive.source), sequence));
        self.blocked_receives.insert((receive.info.context, sequence));
        self.try_unblock(sequence);
    }

    /// The next receive to start. A multi-receive buffer stays until it is released.
    pub fn pop_ready_receive(
        &mut self,
    ) -> Option<(Sequence, UntaggedRecv, Option<Box<BounceBuffer>>)> {
        let sequence = self.ready_receives.pop_front()?;
        let receive = self.receives[&sequence];
        if !receive.is_multi_recv {
            self.remove(sequence);
        }
        Some((sequence, receive, self.bounces.remove(&sequence)))
    }

    /// Requeues the part of a multi-receive buffer after `received_bytes`, which is `None` after an
    /// error. Returns false if it released the buffer instead.
    pub fn advance_multi_recv(
        &mut self,
        sequence: Sequence,
        received_bytes: Option<usize>,
    ) -> bool {
        let receive =
            self.receives.get_mut(&sequence).expect("a buffer is queued until its release");
        let buffer = receive.buffer;
        let remainder = received_bytes.and_then(|offset| buffer.get(offset, buffer.len() - offset));
        let Some(remainder) =
            remainder.filter(|remainder| remainder.len() >= self.min_multi_recv_bytes.max(1))
        else {
            self.remove(sequence);
            return false;
        };
        receive.buffer = remainder;
        self.ready_receives.push_back(sequence);
        true
    }

    pub fn min_multi_recv_bytes(&self) -> usize {
        self.min_multi_recv_bytes
    }

    pub fn set_min_multi_recv_bytes(&mut self, bytes: usize) {
        self.min_multi_recv_bytes = bytes;
    }

    pub fn remove_blocked_receive(&mut self, context: usize) -> Option<UntaggedRecv> {
        let entry = *self
            .blocked_receives
            .range((context, Sequence(0))..=(context, MAX_SEQUENCE))
            .next()?;
        self.blocked_receives.remove(&entry);
        self.bounces.remove(&entry.1);
        Some(self.remove(entry.1))
    }

    /// Removes a receive, and unblocks the receives that only it was blocking.
    fn remove(&mut self, sequence: Sequence) -> UntaggedRecv {
        let receive = self.receives.remove(&sequence).expect("a receive is removed only once");
        let peer = get_peer(receive.source);
        let was_first = self.find_first_sequence(peer) == Some(sequence);
        self.by_source.remove(&(peer, sequence));
        let mut candidates: Vec<_> = self.receives.keys().next().copied().into_iter().collect();
        match (peer, self.find_first_sequence(peer)) {
            (Some(_), next) => candidates.extend(next),
            (None, next) if was_first => {
                let successors = self.receives.range(sequence..next.unwrap_or(MAX_SEQUENCE));
                candidates.extend(successors.map(|(&successor, _)| successor));
            }
            (None, _) => {}
        }
        candidates.into_iter().for_each(|candidate| self.try_unblock(candidate));
        receive
    }

    fn find_first_sequence(&self, peer: Option<Peer>) -> Option<Sequence> {
        self.by_source.range((peer, Sequence(0))..=(peer, MAX_SEQUENCE)).next().map(|entry| entry.1)
    }

    fn try_unblock(&mut self, sequence: Sequence) {
        let UntaggedRecv { source, info, .. } = self.receives[&sequence];
        let is_first = match source {
            Source::Any => self.receives.keys().next() == Some(&sequence),
            Source::Peer(peer) => {
                self.find_first_sequence(Some(peer)) == Some(sequence)
                    && self.find_first_sequence(None).is_none_or(|first| first > sequence)
            }
        };
        if is_first && self.blocked_receives.remove(&(info.context, sequence)) {
            self.ready_receives.push_back(sequence);
        }
    }
}
