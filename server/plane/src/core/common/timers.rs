//! The core's timer queue.
//!
//! A timer is never cancelled: its handler checks that it still applies.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::keys::PortKey;
use crate::transport::ConnectionId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// No outgoing frame has carried a pending ACK.
    DelayedAck(ConnectionId),
    /// A job's rate cap allows it to send again.
    Unthrottle(ConnectionId),
    /// The peer has not completed the close handshake.
    CloseTimeout(ConnectionId),
    /// A command may have raced with the clearing of the port's poll flag.
    RecheckPort(PortKey),
    /// The resumed flows may have left inbox space for more.
    ResumeFlows(PortKey),
    /// The port's endpoint may have left a batch of messages unwritten.
    CheckBatches(PortKey),
    /// The port's read lease may have expired.
    LeaseExpiry(PortKey),
    /// The port has ended, and transfers may still access its memory.
    AccessTimeout(PortKey),
    /// The periodic check of all trunks.
    KeepaliveTick,
}

#[derive(Default)]
pub(crate) struct TimerQueue(BinaryHeap<Reverse<(Instant, Timer)>>);

impl TimerQueue {
    pub fn insert(&mut self, deadline: Instant, timer: Timer) {
        self.0.push(Reverse((deadline, timer)));
    }

    #[inline]
    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.0.peek().map(|Reverse((deadline, _))| *deadline)
    }

    #[inline]
    pub fn pop_expired_timer(&mut self, now: Instant) -> Option<Timer> {
        self.get_next_deadline().filter(|&deadline| deadline <= now)?;
        self.0.pop().map(|Reverse((_, timer))| timer)
    }
}
