//! The receiver's side of `unexpected_limit`: which senders are paused, and when they resume.
//!
//! A paused sender still sends an RTS for each message, so matching continues, but the payloads
//! stay with it: see `deferred`. A program that relies on buffering would then deadlock, so the
//! limit is raised for one that is stalled: at once if `deadlock` finds a cycle, otherwise slowly.

use std::time::{Duration, Instant};

use super::context::ProtocolContext;
use super::wire::Control;
use crate::clock;
use crate::transport::{PeerIndex, PeerMap, Transport};

/// How long a paused sender's messages stay unreceived before the first deadlock probe. The
/// interval then doubles.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(10);
const MAX_PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// The limit rises by a sixteenth this often, while a wait has no cycle that a probe can follow.
const RAISE_INTERVAL: Duration = Duration::from_secs(1);

/// Packed, as there may be one for each rank of the job.
#[derive(Default)]
#[repr(Rust, packed(2))]
struct SenderAccount {
    unexpected_bytes: usize,
    is_paused: bool,
    /// Whether one of its unexpected messages has been received since the last stall check.
    has_drained: bool,
}

pub(crate) struct FlowControl {
    configured_limit: usize,
    /// What the limit has been raised by.
    excess_bytes: usize,
    unexpected_bytes: usize,
    accounts: PeerMap<SenderAccount>,
    paused_senders: Vec<PeerIndex>,
    next_check: Instant,
    probe_interval: Duration,
    next_raise: Instant,
}

impl FlowControl {
    pub(super) fn new(configured_limit: usize) -> Self {
        let now = clock::now();
        Self {
            configured_limit,
            excess_bytes: 0,
            unexpected_bytes: 0,
            accounts: PeerMap::default(),
            paused_senders: Vec::new(),
            next_check: now,
            probe_interval: MIN_PROBE_INTERVAL,
            next_raise: now,
        }
    }

    #[inline]
    pub(super) fn unexpected_bytes(&self) -> usize {
        self.unexpected_bytes
    }

    #[inline]
    pub(crate) fn is_below_limit(&self) -> bool {
        self.unexpected_bytes < self.configured_limit
    }

    pub(super) fn paused_senders(&self) -> &[PeerIndex] {
        &self.paused_senders
    }

    pub(super) fn has_messages_from(&self, peer: PeerIndex) -> bool {
        self.accounts.get(peer).is_some_and(|account| account.unexpected_bytes > 0)
    }

    fn is_paused(&self, peer: PeerIndex) -> bool {
        self.accounts.get(peer).is_some_and(|account| account.is_paused)
    }

    /// When [`check_for_stall`](Self::check_for_stall) is next due.
    pub(crate) fn get_stall_check_deadline(&self) -> Option<Instant> {
        (!self.paused_senders.is_empty()).then_some(self.next_check)
    }

    fn get_raised_limit(&self) -> usize {
        self.configured_limit + self.excess_bytes
    }

    /// A sender that holds less is never paused, so a flood does not slow the others down.
    fn get_sender_reserve(&self, transport: &impl Transport) -> usize {
        self.configured_limit / (2 * transport.peer_count())
    }

    /// Counts an unexpected message, and pauses its sender if that exceeds the limit.
    #[inline]
    pub(super) fn charge_sender<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
        bytes: usize,
    ) {
        self.unexpected_bytes += bytes;
        context.transport.record_unexpected_bytes(self.unexpected_bytes);
        self.accounts.get_or_default(peer).unexpected_bytes += bytes;
        if self.unexpected_bytes >= self.get_raised_limit() {
            self.pause_sender(context, peer);
        }
    }

    /// Counts a message as received. `peer` is `None` if its sender has been forgotten.
    #[inline]
    pub(super) fn credit_sender<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: Option<PeerIndex>,
        bytes: usize,
    ) {
        self.unexpected_bytes -= bytes;
        context.transport.record_unexpected_bytes(self.unexpected_bytes);
        self.excess_bytes = self.excess_bytes.saturating_sub(bytes);
        if let Some(account) = peer.and_then(|peer| self.accounts.get_mut(peer)) {
            account.unexpected_bytes -= bytes;
            account.has_drained = true;
        }
        if !self.paused_senders.is_empty() {
            self.resume_drained_senders(context, peer);
        }
    }

    #[cold]
    fn pause_sender<T: Transport>(&mut self, context: &mut ProtocolContext<T>, peer: PeerIndex) {
        let reserve = self.get_sender_reserve(&context.transport);
        let account = self.accounts.get_or_default(peer);
        if account.unexpected_bytes < reserve || context.transport.check_peer(peer).is_err() {
            return;
        }
        // A sender whose sends succeed reads no messages, so a flag is preferred.
        let has_flag = context.transport.set_pause_flag(peer, true);
        if std::mem::replace(&mut account.is_paused, true) {
            return;
        }
        if !has_flag {
            context.send_control(peer, Control::Pause {});
        }
        if self.paused_senders.is_empty() {
            let now = clock::now();
            (self.next_raise, self.next_check) = (now + RAISE_INTERVAL, now + MIN_PROBE_INTERVAL);
            self.probe_interval = MIN_PROBE_INTERVAL;
        }
        self.paused_senders.push(peer);
    }

    #[cold]
    fn resume_drained_senders<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: Option<PeerIndex>,
    ) {
        let reserve = self.get_sender_reserve(&context.transport);
        if self.unexpected_bytes <= self.configured_limit / 2 {
            self.resume_all_senders(context);
        } else if let Some(peer) = peer
            && self
                .accounts
                .get(peer)
                .is_some_and(|account| account.is_paused && account.unexpected_bytes <= reserve / 2)
        {
            self.resume_sender(context, peer);
        }
    }

    fn resume_all_senders<T: Transport>(&mut self, context: &mut ProtocolContext<T>) {
        while let Some(&peer) = self.paused_senders.last() {
            self.resume_sender(context, peer);
        }
    }

    fn resume_sender<T: Transport>(&mut self, context: &mut ProtocolContext<T>, peer: PeerIndex) {
        self.clear_pause(context, peer);
        context.send_control(peer, Control::Resume {});
    }

    /// Stops counting a sender as paused, without a message to it.
    fn clear_pause<T: Transport>(&mut self, context: &mut ProtocolContext<T>, peer: PeerIndex) {
        let Some(index) = self.paused_senders.iter().rposition(|&paused| paused == peer) else {
            return;
        };
        self.paused_senders.swap_remove(index);
        self.accounts.get_or_default(peer).is_paused = false;
        let successor = context.transport.find_flag_successor(peer);
        context.transport.set_pause_flag(peer, false);
        // A later endpoint in the same slot has read the flag as its own.
        match successor {
            Some(successor) if self.is_paused(successor) => {
                context.transport.set_pause_flag(successor, true);
            }
            Some(successor) => context.send_control(successor, Control::Resume {}),
            None => {}
        }
    }

    /// Call this before the transport drops the peer. Its messages stay charged.
    pub(super) fn fail_peer<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
    ) {
        self.clear_pause(context, peer);
    }

    pub(super) fn forget_peer(&mut self, peer: PeerIndex) {
        self.accounts.remove(peer);
    }

    /// Answers a deferred message. Its sender may have read the flag of an earlier endpoint in its
    /// slot, and would then never be resumed.
    pub(super) fn handle_deferred_rts<T: Transport>(
        &self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
    ) {
        if !self.is_paused(peer) && context.transport.can_map(peer) {
            context.send_control(peer, Control::Resume {});
        }
    }

    /// Checks whether this endpoint `is_waiting` while a paused sender's messages stay unreceived.
    /// Returns whether a deadlock probe should be sent.
    pub(super) fn check_for_stall<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        is_waiting: bool,
    ) -> bool {
        let Some(due) = self.get_stall_check_deadline() else { return false };
        let (now, mut has_undrained_sender) = (clock::now(), false);
        if now < due {
            return false;
        }
        for &peer in &self.paused_senders {
            let account = self.accounts.get_or_default(peer);
            has_undrained_sender |= !std::mem::replace(&mut account.has_drained, false);
        }
        self.next_check = now + self.probe_interval;
        if !(has_undrained_sender && is_waiting) {
            (self.probe_interval, self.next_raise) = (MIN_PROBE_INTERVAL, now + RAISE_INTERVAL);
            return false;
        }
        self.probe_interval = MAX_PROBE_INTERVAL.min(self.probe_interval * 2);
        if now >= self.next_raise {
            self.next_raise = now + RAISE_INTERVAL;
            self.excess_bytes += self.configured_limit.div_ceil(16);
            if self.unexpected_bytes < self.get_raised_limit() {
                self.resume_all_senders(context);
                return false;
            }
        }
        true
    }

    /// Raises the limit by a quarter for a sender that this endpoint is deadlocked with.
    pub(super) fn break_deadlock<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
    ) {
        if self.accounts.get(peer).is_some_and(|account| account.is_paused && !account.has_drained)
        {
            let held_bytes = self.unexpected_bytes.max(self.configured_limit);
            self.excess_bytes = held_bytes + held_bytes.div_ceil(4) - self.configured_limit;
            self.resume_sender(context, peer);
        }
    }
}
