//! [`WaitReporter`] publishes for `trunkline status` whether an endpoint waits, and for which peers.
//!
//! It runs in the periodic work, and finds progress by comparing counters that exist anyway.

use std::time::Duration;

use trunkline_proto::shm::{Member, Wait};

use super::node_barrier::NodeBarrier;
use super::waiter::MAX_SLEEP;
use crate::protocol::{AwaitedPeer, ProtocolStack};
use crate::transport::{Router, Transport};
use crate::{Source, clock};

/// How often the requests of an endpoint that makes no progress are listed again.
const SCAN_INTERVAL: Duration = Duration::from_millis(200);
/// After a longer time between two ticks, the program has computed and a new wait has begun.
const MAX_TICK_INTERVAL: Duration = MAX_SLEEP.saturating_mul(4);

/// Returns a number that identifies the blocking call which the calling thread is in, in a library
/// that polls the endpoint. Returns `None` if there is no such call, or if that is unknown.
pub type GetBlockingCall = fn() -> Option<u64>;

/// Changes whenever the program makes progress.
#[derive(Default, PartialEq, Eq)]
struct ProgressCounts {
    completed_count: u32,
    sent_count: u64,
    barrier_round: u32,
    blocking_call: Option<u64>,
}

pub(super) struct WaitReporter {
    counts: ProgressCounts,
    has_transferred: bool,
    /// These three are on the coarse clock.
    last_tick: Duration,
    last_progress: Duration,
    next_scan: Duration,
    is_background: bool,
    get_blocking_call: GetBlockingCall,
}

impl WaitReporter {
    pub(super) fn new(member: &Member) -> Self {
        let now = clock::coarse_now();
        member.wait.set_times(now, now);
        Self {
            counts: ProgressCounts::default(),
            has_transferred: false,
            last_tick: now,
            last_progress: now,
            next_scan: now,
            is_background: false,
            get_blocking_call: || None,
        }
    }

    pub(super) fn set_background(&mut self, is_background: bool) {
        self.is_background = is_background;
    }

    pub(super) fn set_blocking_call_source(&mut self, get_blocking_call: GetBlockingCall) {
        self.get_blocking_call = get_blocking_call;
    }

    /// Records progress of a transfer, which may complete no request for a long time.
    pub(super) fn record_transfer(&mut self) {
        self.has_transferred = true;
    }

    pub(super) fn publish_wait(
        &mut self,
        member: &Member,
        stack: &ProtocolStack<Router>,
        barrier: &NodeBarrier,
        is_caller_waiting: bool,
    ) {
        if self.is_background {
            return;
        }
        let (now, blocking_call) = (clock::coarse_now(), (self.get_blocking_call)());
        let counts = ProgressCounts {
            completed_count: stack.requests().completed_count(),
            sent_count: member.sent.iter().fold(0, |sum, sent| sent.read().0.wrapping_add(sum)),
            barrier_round: barrier.round(),
            blocking_call,
        };
        let tick_interval = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        let has_transferred = std::mem::take(&mut self.has_transferred);
        if counts != self.counts || has_transferred || tick_interval > MAX_TICK_INTERVAL {
            (self.counts, self.last_progress, self.next_scan) = (counts, now, now);
        } else if now >= self.next_scan {
            self.next_scan = now + SCAN_INTERVAL;
            let is_blocked = is_caller_waiting || blocking_call.is_some();
            member.wait.set_wait(&Wait { is_blocked, ..list_awaited_peers(stack, barrier) });
        }
        member.wait.set_times(now, self.last_progress);
    }
}

fn list_awaited_peers(stack: &ProtocolStack<Router>, barrier: &NodeBarrier) -> Wait {
    let (router, mut wait, mut request_count) = (stack.transport(), Wait::default(), 0);
    let get_id = |index| router.peers().get_address(index).id();
    for peer in stack.requests().iterate_awaited_peers() {
        request_count += 1;
        match peer {
            AwaitedPeer::Sender(Source::Any) => wait.has_wildcard = true,
            AwaitedPeer::Sender(Source::Peer(peer)) => match router.find_index(peer) {
                Some(index) => wait.add_endpoint(get_id(index), false),
                None => wait.has_unlisted = true,
            },
            AwaitedPeer::Receiver(index) => wait.add_endpoint(get_id(index), true),
        }
    }
    if let Some(rank) = barrier.find_straggler() {
        wait.add_endpoint(router.peers().local_address().with_number(rank).id(), false);
    }
    // A probe has no request, and neither has a send that waits for space.
    wait.has_unlisted |= request_count < stack.requests().pending_count()
        || stack.detector().has_polled_peers()
        || wait.endpoints.is_empty() && !wait.has_wildcard;
    wait
}
