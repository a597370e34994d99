//! Decides when a receiver reads a payload from the heap of a sender on its node.
//!
//! A sender that makes calls copies faster than the kernel reads its memory, and on another core.
//! So a receiver reads only while its sender has made no progress for `STALL_TIMEOUT`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::clock;
use crate::transport::PeerIndex;

/// Several times as long as a sender takes to stage a chunk.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_micros(50);

#[derive(Default)]
struct SenderQueue {
    /// Their ids on the wire, in the order of their matches. Some may have completed.
    receives: VecDeque<u64>,
    /// When the sender counts as stalled. `None` if it has made progress since the last check.
    deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct HeapReadScheduler {
    senders: FxHashMap<PeerIndex, SenderQueue>,
}

impl HeapReadScheduler {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.senders.is_empty()
    }

    pub(super) fn add_receive(&mut self, peer: PeerIndex, receive_id: u64) {
        self.senders.entry(peer).or_default().receives.push_back(receive_id);
    }

    pub(super) fn record_progress(&mut self, peer: PeerIndex) {
        if let Some(queue) = self.senders.get_mut(&peer) {
            queue.deadline = None;
        }
    }

    /// Counts every sender as stalled.
    pub(super) fn expire_timeouts(&mut self) {
        if !self.is_idle() {
            let deadline = Some(clock::now());
            self.senders.values_mut().for_each(|queue| queue.deadline = deadline);
        }
    }

    /// The oldest receive from a stalled sender that still `is_readable`. Others are dropped.
    pub(super) fn select_receive(&mut self, is_readable: impl Fn(u64) -> bool) -> Option<u64> {
        let (now, mut selected) = (clock::now(), None);
        self.senders.retain(|_, SenderQueue { receives, deadline }| {
            while receives.front().is_some_and(|&receive| !is_readable(receive)) {
                receives.pop_front();
            }
            if *deadline.get_or_insert(now + STALL_TIMEOUT) <= now {
                selected = selected.or(receives.front().copied());
            }
            !receives.is_empty()
        });
        selected
    }
}
