//! Lane credits: the number of receive buffers that a node grants to each peer.
//!
//! Shared buffers are divided among the peers that have sent recently. A grant expires on both
//! sides when its peer stops sending, so credits never have to be returned.

use std::time::{Duration, Instant};

use crate::transport::{ConnectionId, Lane, MAX_LANES, ReceiveBuffers, Transport};

/// How long a grant stays valid after its last use.
pub(crate) const CREDIT_LIFETIME: Duration = Duration::from_millis(100);
/// The credits that every peer has without a grant.
pub(crate) const BASE_CREDITS: u8 = 1;
/// The credits of a lane with its own flow control. They never expire.
pub(crate) const UNLIMITED_CREDITS: u8 = u8::MAX;
/// How long a grant is cached before the transport is asked for its buffers again.
const GRANT_REFRESH_INTERVAL: Duration = Duration::from_millis(1);

/// Counts the connections that have used a shared buffer, in this period of `CREDIT_LIFETIME` and
/// in the previous one.
pub(crate) struct ActiveSenders {
    period: u64,
    period_ends_at: Instant,
    current_count: u32,
    previous_count: u32,
}

impl ActiveSenders {
    pub fn new(now: Instant) -> Self {
        Self {
            period: 1,
            period_ends_at: now + CREDIT_LIFETIME,
            current_count: 0,
            previous_count: 0,
        }
    }

    /// Counts the connection of `grant`, at most once per period.
    #[inline]
    pub fn record_sender(&mut self, grant: &mut CreditGrant, now: Instant) {
        if grant.credits[0] == UNLIMITED_CREDITS {
            return;
        }
        if now >= self.period_ends_at {
            let is_adjacent = now < self.period_ends_at + CREDIT_LIFETIME;
            self.previous_count = if is_adjacent { self.current_count } else { 0 };
            self.current_count = 0;
            (self.period, self.period_ends_at) = (self.period + 1, now + CREDIT_LIFETIME);
        }
        let last_period = std::mem::replace(&mut grant.last_used_period, self.period);
        self.current_count += u32::from(last_period != self.period);
    }

    #[inline]
    pub fn get_count(&self) -> u32 {
        self.current_count.max(self.previous_count).max(1)
    }
}

/// The credits that the peer of one connection is granted.
#[derive(Default)]
pub(crate) struct CreditGrant {
    credits: [u8; MAX_LANES],
    /// The expiry of `credits`, and the sender count for which they were computed.
    cache_key: Option<(Instant, u32)>,
    last_used_period: u64,
}

impl CreditGrant {
    /// Returns the credits for each of `lane_count` lanes, recomputed if they are stale.
    #[inline]
    pub fn refresh_credits(
        &mut self,
        id: ConnectionId,
        lane_count: usize,
        sender_count: u32,
        transport: &dyn Transport,
        now: Instant,
    ) -> [u8; MAX_LANES] {
        if self.cache_key.is_none_or(|(expiry, count)| now >= expiry || count != sender_count) {
            self.cache_key = Some((now + GRANT_REFRESH_INTERVAL, sender_count));
            for lane in (0..lane_count).map(Lane) {
                let buffers = transport.get_receive_buffers(id, lane);
                self.credits[lane.0] = compute_credit_grant(buffers, lane, sender_count);
            }
        }
        self.credits
    }
}

/// The credits that one peer gets on `lane` while `sender_count` connections share `buffers`.
pub fn compute_credit_grant(buffers: ReceiveBuffers, lane: Lane, sender_count: u32) -> u8 {
    let (buffer_count, divisor) = match buffers {
        ReceiveBuffers::Unlimited => return UNLIMITED_CREDITS,
        ReceiveBuffers::Own(count) => (count, 1),
        ReceiveBuffers::Shared(count) => (count, sender_count),
    };
    // Frames that consume no credit all arrive on the first lane.
    let reserved_count = if lane == Lane(0) { buffer_count / 4 } else { 0 };
    let credits = (buffer_count - reserved_count) / divisor;
    credits.clamp(BASE_CREDITS.into(), u32::from(UNLIMITED_CREDITS) - 1) as u8
}
