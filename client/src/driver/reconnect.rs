//! The attempts to reconnect to a peer that was lost.
//!
//! Two endpoints that have lost each other reject each other's messages and reads, as each may have
//! reused memory that it had offered to the other. To start again, the *initiator* sends a request
//! through a temporary endpoint, which is not rejected. The peer fails all that it has in progress
//! with the initiator, accepts it as a new peer, and replies. Only then does the initiator accept
//! the peer, so nothing from before the request is ever delivered.
//!
//! If both are initiators at once, the request of the one with the lower id is served first. Its
//! reply marks every request that the replying side has made so far as served, expired ones included.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rustc_hash::FxHashMap;
use trunkline_proto::address::Address;
use trunkline_proto::ids::EndpointId;

use super::Driver;
use crate::memory::RecvBuffer;
use crate::protocol::Started;
use crate::session::Session;
use crate::{Channel, Error, Peer, RecvTag, Result};

#[derive(Default)]
pub(super) struct ReconnectTable {
    attempt_count: u64,
    /// This endpoint's attempt for each peer. An entry ends with its `Reconnection`.
    outgoing: FxHashMap<EndpointId, Weak<Attempt>>,
    /// The latest served attempt of each initiator. A request up to that one changes nothing.
    served_attempts: FxHashMap<EndpointId, u64>,
}

impl ReconnectTable {
    fn find_attempt(&self, peer: EndpointId) -> Option<Arc<Attempt>> {
        self.outgoing.get(&peer)?.upgrade()
    }

    pub(super) fn has_attempt(&self, peer: EndpointId) -> bool {
        self.find_attempt(peer).is_some()
    }

    pub(super) fn start_attempt(
        &mut self,
        session: &Session,
        peer: Peer,
        address: Address,
    ) -> Reconnection {
        self.attempt_count += 1;
        let attempt = Arc::new(Attempt { is_peer_reset: false.into() });
        self.outgoing.retain(|_, attempt| attempt.strong_count() > 0);
        self.outgoing.insert(address.id(), Arc::downgrade(&attempt));
        let exchange = ReconnectExchange {
            socket: session.connection().socket().to_owned(),
            job_name: session.job_name().to_owned(),
            initiator: session.address().id(),
            address,
            attempt_number: self.attempt_count,
            attempt: Arc::downgrade(&attempt),
        };
        Reconnection { peer, attempt, exchange }
    }

    /// Marks the attempts of `initiator` as served, up to number `attempt`.
    pub(super) fn mark_served(&mut self, initiator: EndpointId, attempt: u64) {
        let latest_attempt = self.served_attempts.entry(initiator).or_default();
        *latest_attempt = attempt.max(*latest_attempt);
    }

    pub(super) fn is_served(&self, initiator: EndpointId, attempt: u64) -> bool {
        self.served_attempts.get(&initiator) >= Some(&attempt)
    }

    /// Records that `initiator` has been reset. Returns the number of this endpoint's latest attempt.
    pub(super) fn record_reset(&mut self, initiator: EndpointId, attempt: u64) -> u64 {
        self.mark_served(initiator, attempt);
        if let Some(own_attempt) = self.find_attempt(initiator) {
            own_attempt.is_peer_reset.store(true, Relaxed);
        }
        self.attempt_count
    }
}

struct Attempt {
    /// Whether the peer has been reset meanwhile, at its own request.
    is_peer_reset: AtomicBool,
}

/// One attempt to reconnect, from [`Driver::start_reconnect`]. Dropping it cancels the attempt.
pub struct Reconnection {
    peer: Peer,
    attempt: Arc<Attempt>,
    exchange: ReconnectExchange,
}

impl Reconnection {
    /// The peer that is to be replaced.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The part of the attempt that blocks. It may run on any thread.
    pub fn create_exchange(&self) -> ReconnectExchange {
        self.exchange.clone()
    }

    pub(super) fn address(&self) -> &Address {
        &self.exchange.address
    }

    pub(super) fn is_peer_reset(&self) -> bool {
        self.attempt.is_peer_reset.load(Relaxed)
    }
}

/// The request of a [`Reconnection`] and the wait for its reply.
#[derive(Clone)]
pub struct ReconnectExchange {
    socket: PathBuf,
    job_name: String,
    initiator: EndpointId,
    address: Address,
    attempt_number: u64,
    /// Weak, so that a thread that still runs a cancelled exchange does not block the next attempt.
    attempt: Weak<Attempt>,
}

/// The peer's reply, for [`Driver::finish_reconnect`].
pub struct ReconnectReply {
    /// The number of the peer's latest attempt that the exchange has made obsolete.
    pub(super) peer_attempt: u64,
}

impl ReconnectExchange {
    /// Sends the request and waits for the reply, until `deadline` or until the [`Reconnection`] is
    /// dropped. Call it once the peer [is disconnected](Driver::is_disconnected). It does not use
    /// the initiator's endpoint.
    pub fn run(self, deadline: Option<Instant>) -> Result<ReconnectReply> {
        let mut relay =
            Driver::new(Session::attach(&self.socket, &self.job_name, None, deadline)?)?;
        relay.start()?;
        let result = self.send_request(&mut relay, deadline);
        // The reply makes the request's ACK unnecessary, and without a reply that may never come.
        let _ = relay.close_before(Some(Instant::now()));
        result
    }

    fn send_request(
        &self,
        relay: &mut Driver,
        deadline: Option<Instant>,
    ) -> Result<ReconnectReply> {
        let is_cancelled = || self.attempt.strong_count() == 0;
        if is_cancelled() {
            return Err(Error::Cancelled);
        }
        let peer = relay.connect(&self.address)?;
        let index = relay.stack.transport_mut().resolve_peer(peer)?;
        relay.stack.send_reconnect_request(index, self.initiator, self.attempt_number);
        let tag = RecvTag::new(self.attempt_number).channel(Channel::RECONNECT);
        let reply = relay.start_recv(peer.into(), tag, RecvBuffer::EMPTY)?;
        if let Started::Pending(id) = reply {
            relay.wait_until(deadline, |relay| relay.is_complete(id) || is_cancelled());
            if !relay.is_complete(id) {
                return Err(if is_cancelled() { Error::Cancelled } else { Error::TimedOut });
            }
        }
        let status = relay.wait_for_result(reply)?;
        Ok(ReconnectReply { peer_attempt: status.immediate.unwrap_or(0) })
    }
}
