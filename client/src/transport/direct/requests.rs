//! Decides for which peers the endpoint asks its service for a direct connection.

use std::time::Duration;

use crate::clock;
use crate::transport::peer_map::{PeerIndex, PeerMap};

/// A peer is busy once it has been sent this many messages
const BUSY_MESSAGE_COUNT: u32 = 16;
/// within this time.
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
/// A period has at most one request for each peer. It doubles while requests are refused, as they
/// always are on RDMA.
const MIN_PERIOD: Duration = Duration::from_millis(100);
const MAX_PERIOD: Duration = Duration::from_secs(8);

#[derive(Default)]
struct PeerActivity {
    message_count: u32,
    /// When the count was last reset, on the coarse clock; zero if it never was.
    start_time: Duration,
}

pub(super) struct RequestPolicy {
    /// The requests of one period.
    limit: usize,
    activity: PeerMap<PeerActivity>,
    period: Duration,
    period_end: Duration,
    /// The peers of this period's requests,
    requested: Vec<PeerIndex>,
    /// of which this many have been passed to the service.
    sent_count: usize,
}

impl RequestPolicy {
    pub(super) fn new(limit: usize) -> Self {
        let (activity, period_end, requested, sent_count) = Default::default();
        Self { limit, activity, period: MIN_PERIOD, period_end, requested, sent_count }
    }

    /// Counts a message to a peer that has no direct connection.
    #[inline(always)]
    pub(super) fn record_message(&mut self, peer: PeerIndex) {
        let activity = self.activity.get_or_default(peer);
        activity.message_count += 1;
        if activity.message_count == BUSY_MESSAGE_COUNT {
            self.check_activity(peer);
        }
    }

    #[inline(never)]
    fn check_activity(&mut self, peer: PeerIndex) {
        let (activity, now) = (self.activity.get_or_default(peer), clock::coarse_now());
        let previous =
            std::mem::replace(activity, PeerActivity { message_count: 0, start_time: now });
        if !previous.start_time.is_zero() && now - previous.start_time > BUSY_INTERVAL {
            return;
        }
        if now >= self.period_end && !self.has_unsent_requests() {
            (self.period_end, self.sent_count) = (now + self.period, 0);
            self.period = MAX_PERIOD.min(2 * self.period);
            self.requested.clear();
        }
        if self.requested.len() < self.limit && !self.requested.contains(&peer) {
            self.requested.push(peer);
        }
    }

    /// Records that the service has granted a connection, so that it may grant more.
    pub(super) fn record_grant(&mut self) {
        self.period = MIN_PERIOD;
        self.period_end = self.period_end.min(clock::coarse_now() + MIN_PERIOD);
    }

    #[inline]
    pub(super) fn has_unsent_requests(&self) -> bool {
        self.sent_count < self.requested.len()
    }

    pub(super) fn pop_request(&mut self) -> Option<PeerIndex> {
        self.requested.get(self.sent_count).copied().inspect(|_| self.sent_count += 1)
    }
}
