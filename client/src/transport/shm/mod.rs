//! The transport to the endpoints of this node: `send` writes to their rings, `access` reads
//! and writes their shared memory, `heap` reads their private memory, and `disconnect` ends a pair
//! whose processes both live.
//!
//! All mapping of areas and inboxes is in this directory.

mod access;
mod disconnect;
mod heap;
mod peer;
mod send;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::time::Duration;

use trunkline_proto::ids::{EndpointNumber, Slot};
use trunkline_proto::message::Header;
use trunkline_proto::shm::{
    Area, Ending, Liveness, MappingCache, Member, Protocol, Ring, Segment, Shared,
};

use self::peer::ShmPeer;
pub(crate) use self::send::FastRingSettings;
pub(super) use self::send::SWITCH;
use self::send::{RingSender, SenderIdentity};
use super::interface::Payload;
use super::peer_map::{PeerIndex, SparsePeerMap};
use crate::session::Session;

pub(crate) struct ShmTransport {
    segment: Arc<Segment>,
    identity: SenderIdentity,
    own_member: Shared<Member>,
    own_area: Shared<Area>,
    own_inbox: Shared<Ring>,
    peers: SparsePeerMap<(ShmPeer, RingSender)>,
    mappings: MappingCache,
    /// Set when a peer was seen to have ended, which the job's change count may not show again.
    is_liveness_check_due: bool,
    /// Whether a disconnected peer was copying into this endpoint's memory at the last check.
    has_delayed_disconnect: bool,
    /// Whether this endpoint has failed, and has waited for all accesses to its memory.
    is_quiesced: bool,
    allows_heap_reads: bool,
    restart_timeout: Duration,
}

impl ShmTransport {
    pub(super) fn new(session: &Session, fast_rings: FastRingSettings) -> io::Result<Self> {
        let (segment, slot) = (session.segment().clone(), session.slot());
        disconnect::clear_slot(&segment, slot);
        Ok(Self {
            identity: SenderIdentity { slot, number: session.address().id().number, fast_rings },
            own_member: session.member().clone(),
            own_area: segment.areas().map_area(session.area())?,
            own_inbox: segment.map_inbox(slot)?,
            peers: SparsePeerMap::default(),
            mappings: MappingCache::new(segment.clone()),
            is_liveness_check_due: true,
            has_delayed_disconnect: false,
            is_quiesced: false,
            allows_heap_reads: heap::offer_heap(session.member()),
            restart_timeout: Duration::from_millis(session.settings().restart_timeout_ms),
            segment,
        })
    }

    #[inline]
    pub(super) fn own_member(&self) -> &Member {
        &self.own_member
    }

    pub(super) fn own_area(&self) -> &Shared<Area> {
        &self.own_area
    }

    pub(super) fn own_inbox(&self) -> &Shared<Ring> {
        &self.own_inbox
    }

    /// Maps the peer's inbox. Its area is mapped on first use, as most pairs never need it.
    pub(super) fn add_peer(
        &mut self,
        index: PeerIndex,
        slot: Slot,
        number: EndpointNumber,
    ) -> io::Result<()> {
        let sender = RingSender::new(self.segment.map_inbox(slot)?);
        let peer = ShmPeer::new(&self.segment, slot, number);
        // Its end may have been counted before there was an entry to apply it to.
        self.is_liveness_check_due |= !peer.is_connected_to(self.identity.slot);
        self.peers.insert(index, (peer, sender));
        Ok(())
    }

    pub(super) fn fail_peer(&mut self, index: PeerIndex) {
        if let Some((peer, _)) = self.peers.remove(index) {
            self.mappings.remove_area(peer.area_id());
        }
    }

    #[inline(always)]
    pub(crate) fn has_peer(&self, index: PeerIndex) -> bool {
        self.peers.get(index).is_some()
    }

    pub(super) fn get_slot(&self, index: PeerIndex) -> Option<Slot> {
        self.peers.get(index).map(|(peer, _)| peer.slot())
    }

    /// The endpoint that last occupied the peer's slot.
    pub(super) fn get_slot_occupant(&self, index: PeerIndex) -> Option<EndpointNumber> {
        self.peers.get(index).map(|(peer, _)| peer.member().get_last_endpoint())
    }

    /// Whether the peer is still attached. If so, all that was read from its memory is valid.
    #[inline]
    pub(crate) fn confirm_alive(&mut self, index: PeerIndex) -> bool {
        fence(Acquire);
        let own_slot = self.identity.slot;
        let is_alive =
            self.peers.get(index).is_some_and(|(peer, _)| peer.is_connected_to(own_slot));
        self.is_liveness_check_due |= !is_alive;
        is_alive
    }

    #[inline]
    pub(crate) fn is_liveness_check_due(&self) -> bool {
        self.is_liveness_check_due
    }

    #[inline]
    pub(crate) fn request_liveness_check(&mut self) {
        self.is_liveness_check_due = true;
    }

    /// The peers that have ended or are disconnected, each with the reason for an `Ending::Lost`.
    pub(super) fn find_ended_peers(&mut self) -> Vec<(PeerIndex, Ending, &'static str)> {
        (self.is_liveness_check_due, self.has_delayed_disconnect) = (false, false);
        let find_ending = |(index, (peer, _)): (PeerIndex, &(ShmPeer, RingSender))| {
            let (ending, reason) = match peer.get_liveness() {
                Liveness::Ended(Ending::Lost) => (Ending::Lost, "it has lost its service"),
                Liveness::Ended(ending) => (ending, ""),
                _ if peer.is_disconnected() && peer.is_writing_to(self.identity.slot) => {
                    self.has_delayed_disconnect = true;
                    return None;
                }
                _ if peer.is_disconnected() => (Ending::Lost, Ending::DISCONNECT_REASON),
                _ if peer.has_disconnected(self.identity.slot) => {
                    // Each side keeps its flag until it has reconnected.
                    disconnect::publish_disconnect(&self.segment, &self.own_member, peer);
                    (Ending::Lost, "it has disconnected this endpoint")
                }
                _ => return None,
            };
            Some((index, ending, reason))
        };
        let endings: Vec<_> = self.peers.iter().filter_map(find_ending).collect();
        // The process of an evicted peer may still be copying into a receive buffer.
        if !endings.is_empty() && !self.is_quiesced && self.segment.header().is_evicted() {
            self.wait_for_accesses_to(&[]);
        }
        endings
    }

    /// Disconnects the peer, which [`find_ended_peers`](Self::find_ended_peers) then reports.
    pub(super) fn disconnect_peer(&mut self, index: PeerIndex) {
        if let Some((peer, _)) = self.peers.get_mut(index) {
            peer.mark_disconnected();
            disconnect::publish_disconnect(&self.segment, &self.own_member, peer);
            self.is_liveness_check_due = true;
        }
    }

    /// Checks again on disconnected peers that were in the middle of a copy.
    pub(crate) fn recheck_disconnects(&mut self) {
        self.is_liveness_check_due |= self.has_delayed_disconnect;
    }

    #[inline(always)]
    pub(super) fn try_send_fast(
        &mut self,
        index: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> bool {
        let Some((peer, sender)) = self.peers.get_mut(index) else { return false };
        sender.write_fast_ring(peer, self.identity.number, header, payload)
    }

    #[inline(always)]
    pub(super) fn try_send(
        &mut self,
        index: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> Option<Protocol> {
        let (peer, sender) = self.peers.get_mut(index)?;
        if !peer.confirm_alive() {
            self.is_liveness_check_due = true;
            return None;
        }
        if sender.has_fast_ring() {
            let is_written = sender.write_fast_ring(peer, self.identity.number, header, payload);
            return is_written.then_some(Protocol::FastRing);
        }
        let is_written = sender.write_inbox(peer, &self.segment, &self.identity, header, payload);
        is_written.then_some(Protocol::Inbox)
    }

    pub(super) fn release_fast_ring(&mut self, index: PeerIndex) -> bool {
        self.peers.get_mut(index).is_some_and(|(_, sender)| sender.release_fast_ring())
    }

    /// Asks the peer to wake this endpoint when it has freed space in its ring.
    pub(crate) fn request_space(&self, index: PeerIndex) {
        if let Some((peer, sender)) = self.peers.get(index) {
            sender.request_space(peer, self.identity.slot);
        }
    }

    /// Whether another sender holds the lock of the peer's inbox. Unlocking wakes nobody.
    pub(crate) fn is_inbox_contended(&self, index: PeerIndex) -> bool {
        self.peers.get(index).is_some_and(|(_, sender)| sender.is_contended())
    }

    #[inline(always)]
    pub(super) fn read_pause_flag(&self, index: PeerIndex) -> Option<bool> {
        self.peers.get(index).map(|(peer, _)| peer.member().paused.contains(self.identity.slot))
    }

    pub(super) fn set_pause_flag(&self, index: PeerIndex, is_paused: bool) -> bool {
        let Some(slot) = self.get_slot(index) else { return false };
        if is_paused {
            self.own_member.paused.insert(slot);
        } else {
            self.own_member.paused.remove(slot);
        }
        true
    }

    #[inline]
    pub(super) fn record_unexpected_bytes(&self, bytes: usize) {
        if !self.is_quiesced {
            self.own_member.unexpected_bytes.store(bytes as u64, Relaxed);
        }
    }

    /// False once this endpoint has ended, after which its slot may belong to another.
    fn owns_slot(&self) -> bool {
        self.own_member.liveness(self.identity.number) == Liveness::Alive
    }
}
