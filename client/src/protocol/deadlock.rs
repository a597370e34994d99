//! Detects whether a receiver waits, through any chain of endpoints, for a sender it has paused.
//!
//! This is edge chasing: the receiver sends a token to each peer that it waits for, and an endpoint
//! that is stalled too forwards it. If the token returns from a paused sender, there is a cycle.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use rustc_hash::FxHashSet;

use super::context::ProtocolContext;
use super::requests::{AwaitedPeer, RequestTable};
use super::wire::Control;
use crate::Source;
use crate::transport::{PeerIndex, PeerMap, Transport};

/// Probes that a peer may have unread, so that they never fill the inbox of one that computes.
const MAX_UNREAD_PROBES: u8 = 8;
const TOKEN_HISTORY_LEN: usize = 64;
/// Bounds the life of a token that has left the history, on a cycle without its origin.
const MAX_HOPS: u64 = 256;

#[derive(Default)]
struct WaitEdge {
    /// Whether a probing or injecting call, which has no request, has waited for the peer.
    is_polled: bool,
    unread_probe_count: u8,
}

/// Changes whenever a request starts or completes.
type Activity = (u32, usize);

fn get_activity(requests: &RequestTable) -> Activity {
    (requests.completed_count(), requests.pending_count())
}

#[derive(Default)]
pub(crate) struct DeadlockDetector {
    edges: PeerMap<WaitEdge>,
    /// The token of this endpoint's latest probe, and its activity then.
    own_probe: Option<(u64, Activity)>,
    seen_tokens: VecDeque<u64>,
    /// Its activity at the last probe that it received.
    last_activity: Option<Activity>,
    /// Whether a probing call has waited for any source.
    is_wildcard_polled: bool,
    /// The token and hop count of each probe that has yet to be sent.
    unsent_probes: Vec<(u64, u64)>,
}

impl DeadlockDetector {
    /// Records that a call without a request has waited for `peer`, or for any source if `None`.
    #[inline]
    pub(crate) fn record_poll(&mut self, peer: Option<PeerIndex>) {
        match peer {
            Some(peer) => self.edges.get_or_default(peer).is_polled = true,
            None => self.is_wildcard_polled = true,
        }
    }

    /// Whether [`record_poll`](Self::record_poll) has been called since the last deadlock probe.
    pub(crate) fn has_polled_peers(&self) -> bool {
        self.is_wildcard_polled || self.edges.iter().any(|(_, edge)| edge.is_polled)
    }

    #[inline]
    pub(crate) fn has_unsent_probes(&self) -> bool {
        !self.unsent_probes.is_empty()
    }

    pub(super) fn start_probe(&mut self, requests: &RequestTable) {
        let token = RandomState::new().hash_one(std::process::id());
        self.own_probe = Some((token, get_activity(requests)));
        self.unsent_probes.push((token, 0));
    }

    /// Returns whether the probe proves a cycle through `peer`.
    pub(super) fn handle_probe<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
        token: u64,
        hop_count: u64,
    ) -> bool {
        context.send_control(peer, Control::ProbeAck {});
        let activity = get_activity(&context.requests);
        if let Some((own_token, own_activity)) = self.own_probe
            && own_token == token
        {
            return own_activity == activity;
        }
        let is_stalled = self.last_activity.replace(activity) == Some(activity);
        if is_stalled && hop_count < MAX_HOPS && !self.seen_tokens.contains(&token) {
            self.seen_tokens.truncate(TOKEN_HISTORY_LEN - 1);
            self.seen_tokens.push_front(token);
            self.unsent_probes.push((token, hop_count + 1));
        }
        false
    }

    pub(super) fn handle_probe_ack(&mut self, peer: PeerIndex) {
        let edge = self.edges.get_or_default(peer);
        edge.unread_probe_count = edge.unread_probe_count.saturating_sub(1);
    }

    /// Sends the unsent probes to each awaited peer and to `straggler`. A wait for any source is
    /// one for `wildcard_senders`.
    pub(super) fn send_probes<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        straggler: Option<PeerIndex>,
        wildcard_senders: &[PeerIndex],
    ) {
        let mut awaited_peers = FxHashSet::from_iter(straggler);
        let mut has_wildcard = std::mem::replace(&mut self.is_wildcard_polled, false);
        for peer in context.requests.iterate_awaited_peers() {
            match peer {
                AwaitedPeer::Sender(Source::Any) => has_wildcard = true,
                AwaitedPeer::Sender(Source::Peer(peer)) => {
                    awaited_peers.extend(context.transport.find_index(peer))
                }
                AwaitedPeer::Receiver(peer) => awaited_peers.extend([peer]),
            }
        }
        for (peer, edge) in self.edges.iter_mut() {
            awaited_peers.extend(std::mem::replace(&mut edge.is_polled, false).then_some(peer));
        }
        if has_wildcard {
            awaited_peers.extend(wildcard_senders);
        }
        for (token, hop_count) in self.unsent_probes.drain(..) {
            for &peer in &awaited_peers {
                let edge = self.edges.get_or_default(peer);
                if edge.unread_probe_count < MAX_UNREAD_PROBES {
                    edge.unread_probe_count += 1;
                    context.send_control(peer, Control::Probe { token, hop_count });
                }
            }
        }
    }

    pub(super) fn fail_peer(&mut self, peer: PeerIndex) {
        self.edges.remove(peer);
    }
}
