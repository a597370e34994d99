//! Owns the posted receives, and the unexpected and claimed messages.

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;
use trunkline_proto::ids::EndpointId;
use trunkline_proto::message::Header;

use super::posted::PostedReceives;
use super::unexpected::{MatchPosition, UnexpectedQueue};
use crate::Error;
use crate::protocol::ids::{ClaimId, OperationId};
use crate::protocol::pattern::{Envelope, Pattern};
use crate::protocol::wire::{COMPLETED_SEND_ID, EAGER, RTS, Rts};
use crate::transport::PeerIndex;

/// An eager message or an RTS that no receive has taken yet.
pub(in crate::protocol) struct UnexpectedMessage {
    /// Its number among all messages that were ever unexpected.
    pub(in crate::protocol) order: u64,
    pub(in crate::protocol) peer: PeerIndex,
    pub(in crate::protocol) header: Header,
    pub(in crate::protocol) payload: SmallVec<[u8; 32]>,
    /// Set if it was claimed, and its sender has been forgotten since.
    pub(in crate::protocol) error: Option<Box<Error>>,
}

impl UnexpectedMessage {
    /// What it counts towards `unexpected_limit`.
    #[inline]
    pub(in crate::protocol) fn get_charged_bytes(&self) -> usize {
        // It must not fall when an RTS becomes an eager message.
        let payload_len = match self.header.kind {
            RTS => Rts::parse(&self.payload).1.len(),
            _ => self.payload.len(),
        };
        size_of::<Self>() + size_of::<Envelope>() + payload_len.max(size_of::<Rts>())
    }

    /// Its sender and send id, if that sender waits for a FIN.
    #[inline]
    pub(in crate::protocol) fn get_rts_key(&self) -> Option<(PeerIndex, u64)> {
        (self.header.kind == RTS && self.error.is_none())
            .then(|| (self.peer, Rts::parse(&self.payload).0.send_id))
    }
}

/// What is needed to return a received message to its position among the unexpected ones.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MessageOrigin {
    pub(crate) envelope: Envelope,
    /// Shows whether `peer` has been forgotten, and perhaps reused.
    pub(in crate::protocol) sender: Option<EndpointId>,
    pub(in crate::protocol) order: u64,
    pub(in crate::protocol) peer: PeerIndex,
    pub(in crate::protocol) header: Header,
}

#[derive(Clone, Copy)]
enum RtsLocation {
    /// In the unexpected queue, with this order.
    Unexpected(u64),
    Claimed(ClaimId),
}

#[derive(Default)]
pub(crate) struct Matcher {
    posted: PostedReceives<OperationId>,
    unexpected: UnexpectedQueue<UnexpectedMessage>,
    claimed_messages: Slab<UnexpectedMessage>,
    /// Each unmatched RTS, by its sender and send id.
    rts_locations: FxHashMap<(PeerIndex, u64), RtsLocation>,
    last_order: u64,
}

impl Matcher {
    #[inline(always)]
    pub(crate) fn has_posted_receives(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Posts the request that `create_request` makes from the receive's sequence number.
    #[inline(always)]
    pub(in crate::protocol) fn post_receive(
        &mut self,
        pattern: Pattern,
        create_request: impl FnOnce(u64) -> OperationId,
    ) -> OperationId {
        let request = create_request(self.posted.get_next_sequence());
        self.posted.push(pattern, request);
        request
    }

    /// Removes the earliest posted receive that matches.
    #[inline(always)]
    pub(in crate::protocol) fn match_receive(&mut self, envelope: Envelope) -> Option<OperationId> {
        self.posted.take_match(envelope)
    }

    pub(in crate::protocol) fn remove_receive(&mut self, pattern: Pattern, sequence: u64) {
        self.posted.remove_receive(pattern, sequence);
    }

    pub(in crate::protocol) fn discard_receives(&mut self) {
        self.posted = PostedReceives::default();
    }

    /// Copies a message out of its ring, and assigns its order.
    #[inline]
    pub(in crate::protocol) fn copy_message(
        &mut self,
        peer: PeerIndex,
        header: &Header,
        payload: &[u8],
    ) -> UnexpectedMessage {
        self.last_order += 1;
        let (order, payload) = (self.last_order, SmallVec::from_slice(payload));
        UnexpectedMessage { order, peer, header: *header, payload, error: None }
    }

    #[inline]
    pub(in crate::protocol) fn push_message(
        &mut self,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        if let Some(key) = message.get_rts_key() {
            self.rts_locations.insert(key, RtsLocation::Unexpected(message.order));
        }
        self.unexpected.push(message.order, envelope, message);
    }

    /// Inserts an eager message before all that have a higher order.
    pub(in crate::protocol) fn reinsert_message(
        &mut self,
        message: UnexpectedMessage,
        get_envelope: impl Fn(&UnexpectedMessage) -> Envelope,
    ) {
        let later_messages =
            self.unexpected.extract_matching_messages(|other| other.order > message.order);
        for message in std::iter::once(message).chain(later_messages) {
            self.unexpected.push(message.order, get_envelope(&message), message);
        }
    }

    /// Finds the earliest unexpected message that matches.
    #[inline(always)]
    pub(in crate::protocol) fn find_message(&mut self, pattern: Pattern) -> Option<MatchPosition> {
        self.unexpected.find(pattern)
    }

    pub(in crate::protocol) fn get_message(&self, position: MatchPosition) -> &UnexpectedMessage {
        self.unexpected.get(position)
    }

    #[inline]
    pub(in crate::protocol) fn take_message(
        &mut self,
        position: MatchPosition,
    ) -> UnexpectedMessage {
        let message = self.unexpected.take(position);
        self.remove_rts_location(&message);
        message
    }

    #[inline]
    fn remove_rts_location(&mut self, message: &UnexpectedMessage) {
        if let Some(key) = message.get_rts_key() {
            self.rts_locations.remove(&key);
        }
    }

    /// The envelopes of the unexpected messages after the one with `order`, which is advanced.
    pub(crate) fn list_envelopes_after(&self, order: &mut u64) -> impl Iterator<Item = Envelope> {
        self.unexpected.list_after(std::mem::replace(order, self.last_order))
    }

    pub(in crate::protocol) fn claim_message(&mut self, pattern: Pattern) -> Option<ClaimId> {
        let position = self.unexpected.find(pattern)?;
        let (message, claim) =
            (self.unexpected.take(position), ClaimId(self.claimed_messages.vacant_key()));
        if let Some(key) = message.get_rts_key() {
            self.rts_locations.insert(key, RtsLocation::Claimed(claim));
        }
        self.claimed_messages.insert(message);
        Some(claim)
    }

    #[inline]
    pub(in crate::protocol) fn get_claimed_message(&self, claim: ClaimId) -> &UnexpectedMessage {
        &self.claimed_messages[claim.0]
    }

    #[inline]
    pub(in crate::protocol) fn take_claimed_message(
        &mut self,
        claim: ClaimId,
    ) -> UnexpectedMessage {
        let message = self.claimed_messages.remove(claim.0);
        self.remove_rts_location(&message);
        message
    }

    /// Removes an RTS that has been neither matched nor claimed.
    pub(in crate::protocol) fn take_unclaimed_rts(
        &mut self,
        peer: PeerIndex,
        send_id: u64,
    ) -> Option<UnexpectedMessage> {
        let &RtsLocation::Unexpected(order) = self.rts_locations.get(&(peer, send_id))? else {
            return None;
        };
        Some(self.take_message(self.unexpected.find_by_order(order)?))
    }

    /// Converts a deferred RTS into an eager message, and returns the bytes that it has grown by.
    /// Returns `None` if it has matched.
    pub(in crate::protocol) fn attach_payload(
        &mut self,
        peer: PeerIndex,
        send_id: u64,
        payload: &[u8],
    ) -> Option<usize> {
        let location = self.rts_locations.remove(&(peer, send_id))?;
        let message = self.get_rts_mut(location);
        let initial_bytes = message.get_charged_bytes();
        (message.header.kind, message.payload) = (EAGER, SmallVec::from_slice(payload));
        Some(message.get_charged_bytes() - initial_bytes)
    }

    /// Appends a fragment to an unmatched RTS, which becomes an eager message if that completes it
    /// and its sender expects no FIN. Returns the bytes that it has grown by, or `None` if the RTS
    /// has matched.
    pub(in crate::protocol) fn append_fragment(
        &mut self,
        peer: PeerIndex,
        send_id: u64,
        fragment: &[u8],
    ) -> Option<usize> {
        let message = self.get_rts_mut(*self.rts_locations.get(&(peer, send_id))?);
        let initial_bytes = message.get_charged_bytes();
        let (Rts { pushed_len, .. }, received) = Rts::parse(&message.payload);
        let missing_bytes = (pushed_len as usize).saturating_sub(received.len());
        message.payload.reserve_exact(missing_bytes);
        message.payload.extend_from_slice(fragment);
        let is_eager = send_id == COMPLETED_SEND_ID && fragment.len() >= missing_bytes;
        if is_eager {
            message.header.kind = EAGER;
            message.payload.drain(..size_of::<Rts>());
        }
        let added_bytes = message.get_charged_bytes() - initial_bytes;
        if is_eager {
            self.rts_locations.remove(&(peer, send_id));
        }
        Some(added_bytes)
    }

    fn get_rts_mut(&mut self, location: RtsLocation) -> &mut UnexpectedMessage {
        match location {
            RtsLocation::Unexpected(order) => {
                let position = self.unexpected.find_by_order(order);
                self.unexpected.get_mut(position.expect("an unmatched RTS is in the queue"))
            }
            RtsLocation::Claimed(claim) => &mut self.claimed_messages[claim.0],
        }
    }

    /// Removes all unexpected and claimed messages.
    pub(in crate::protocol) fn take_all_messages(&mut self) -> Vec<UnexpectedMessage> {
        self.rts_locations.clear();
        let mut messages = self.unexpected.extract_matching_messages(|_| true);
        messages.extend(self.claimed_messages.drain());
        messages
    }

    /// Removes the peer's unexpected messages. Its claimed ones will fail with `error`.
    pub(in crate::protocol) fn forget_peer(
        &mut self,
        peer: PeerIndex,
        error: &Error,
    ) -> Vec<UnexpectedMessage> {
        self.rts_locations.retain(|&(sender, _), _| sender != peer);
        for (_, message) in
            self.claimed_messages.iter_mut().filter(|(_, message)| message.peer == peer)
        {
            message.error.get_or_insert_with(|| Box::new(error.clone()));
        }
        self.unexpected.extract_matching_messages(|message| message.peer == peer)
    }
}
