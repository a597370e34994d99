//! Writes messages to a peer of this node: into its inbox or, once the pair is busy, a fast ring.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::{Duration, Instant};

use trunkline_proto::ids::{EndpointNumber, Slot};
use trunkline_proto::message::Header;
use trunkline_proto::shm::{
    Liveness, ProducerLock, PushError, Ring, RingWriter, SPARE_INBOXES, Segment, Shared,
};

use super::peer::ShmPeer;
use crate::clock;
use crate::transport::interface::Payload;

/// The kind of an inbox record after which the sender's records are in a fast ring, until its next
/// inbox record. The tag is the ring's index, and the immediate data its cell count.
pub(in crate::transport) const SWITCH: u8 = 3;

/// Messages until a sender that was denied a fast ring asks again.
const FAST_RING_RETRY_MESSAGES: i64 = 256;
/// Attempts to lock an inbox before the message is queued.
const MAX_LOCK_ATTEMPTS: u32 = 64;
/// How long an inbox stays locked before its holder is assumed to be stopped.
const LOCK_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy)]
pub(crate) struct FastRingSettings {
    /// The inbox messages after which a sender asks for a fast ring.
    pub(crate) threshold: u32,
    pub(crate) cell_count: u32,
    /// One bit for each fast ring that may be used.
    pub(crate) mask: u32,
}

/// This endpoint as a sender.
pub(super) struct SenderIdentity {
    pub(super) slot: Slot,
    pub(super) number: EndpointNumber,
    pub(super) fast_rings: FastRingSettings,
}

/// The write side of the rings to one peer.
pub(super) struct RingSender {
    inbox: Shared<Ring>,
    fast_ring: Option<(Shared<Ring>, RingWriter)>,
    /// Messages through the inbox, less a penalty for each request for a fast ring.
    inbox_message_count: i64,
    /// Since when every write has found the inbox locked by another sender.
    contended_since: Option<Instant>,
    /// The spare inbox in use, counted from one, or zero for the peer's main inbox.
    inbox_index: u8,
}

impl RingSender {
    pub(super) fn new(inbox: Shared<Ring>) -> Self {
        Self {
            inbox,
            fast_ring: None,
            inbox_message_count: 0,
            contended_since: None,
            inbox_index: 0,
        }
    }

    #[inline]
    pub(super) fn has_fast_ring(&self) -> bool {
        self.fast_ring.is_some()
    }

    pub(super) fn is_contended(&self) -> bool {
        self.contended_since.is_some()
    }

    /// Returns false if there is no fast ring, it is full, or the peer has ended.
    #[inline(always)]
    pub(super) fn write_fast_ring(
        &mut self,
        peer: &ShmPeer,
        source: EndpointNumber,
        header: Header,
        payload: Payload<'_>,
    ) -> bool {
        let Some((ring, writer)) = &mut self.fast_ring else { return false };
        let header = Header { target: peer.number(), ..header };
        let is_written = peer.is_alive()
            && writer
                .push_with(ring, source, header, payload.len(), |target| payload.write_to(target));
        if is_written {
            peer.member().wake_flag.wake_unfenced();
            writer.prefetch_next_cell(ring);
        }
        is_written
    }

    #[inline(never)]
    pub(super) fn write_inbox(
        &mut self,
        peer: &mut ShmPeer,
        segment: &Segment,
        identity: &SenderIdentity,
        header: Header,
        payload: Payload<'_>,
    ) -> bool {
        let header = Header { target: peer.number(), ..header };
        let is_written = self.write_under_lock(peer, segment, identity, |ring, writer| {
            writer.push_with(ring, identity.number, header, payload.len(), |target| {
                payload.write_to(target)
            })
        });
        self.inbox_message_count += i64::from(is_written);
        if is_written && self.inbox_message_count >= identity.fast_rings.threshold.into() {
            self.inbox_message_count -= FAST_RING_RETRY_MESSAGES;
            self.acquire_fast_ring(peer, segment, identity);
        }
        is_written
    }

    /// Runs `write` while holding the inbox's producer lock.
    fn write_under_lock(
        &mut self,
        peer: &mut ShmPeer,
        segment: &Segment,
        identity: &SenderIdentity,
        mut write: impl FnMut(&Ring, &mut RingWriter) -> bool,
    ) -> bool {
        if self.inbox_index > 0 || self.contended_since.is_some() {
            self.select_inbox(peer, segment);
        }
        let (lock, ring) = self.get_inbox(peer);
        let own_id = NonZeroU64::MIN
            .saturating_add(u64::from(identity.slot.0) << 32 | u64::from(identity.number.0));
        let is_dead = |holder: u64| {
            let (slot, number) = ((holder - 1) >> 32, EndpointNumber((holder - 1) as u32));
            let member = segment.members().get(slot as usize);
            member.is_none_or(|member| member.liveness(number) != Liveness::Alive)
        };
        let mut result = Err(PushError::Busy);
        for _ in 0..MAX_LOCK_ATTEMPTS {
            result = lock.with_writer(ring, own_id, is_dead, |writer| write(ring, writer));
            if result != Err(PushError::Busy) {
                break;
            }
            std::hint::spin_loop();
        }
        if result.is_ok() {
            peer.member().wake_flag.wake();
        }
        self.contended_since = (result == Err(PushError::Busy))
            .then(|| self.contended_since.unwrap_or_else(clock::now));
        result.is_ok()
    }

    #[inline]
    fn get_inbox<'a>(&'a self, peer: &'a ShmPeer) -> (&'a ProducerLock, &'a Ring) {
        match (self.inbox_index.checked_sub(1), peer.mapped_tables()) {
            (Some(index), Some(tables)) => {
                let spare_inbox = &tables.spare_inboxes[usize::from(index)];
                (&spare_inbox.producer_lock, &spare_inbox.ring)
            }
            _ => (&peer.member().producer_lock, &self.inbox),
        }
    }

    /// Switches to the next inbox if this one stays locked, and back once the first is free.
    ///
    /// That preserves order: the peer reads a spare inbox only when those before it are empty, and
    /// this side leaves one only when it has been read.
    #[cold]
    fn select_inbox(&mut self, peer: &mut ShmPeer, segment: &Segment) {
        let (lock, ring) = self.get_inbox(peer);
        if self.inbox_index > 0 && !peer.member().producer_lock.is_locked() && lock.is_drained(ring)
        {
            (self.inbox_index, self.contended_since) = (0, None);
        } else if self
            .contended_since
            .is_some_and(|start_time| clock::elapsed_since(start_time) > LOCK_TIMEOUT)
            && lock.is_locked()
            && usize::from(self.inbox_index) < SPARE_INBOXES
            && peer.map_tables(segment).is_ok()
        {
            (self.inbox_index, self.contended_since) = (self.inbox_index + 1, None);
            peer.member().spare_inbox_count.fetch_max(self.inbox_index.into(), AcqRel);
            segment.header().record_change();
        }
    }

    /// Takes one of the peer's fast rings, if one is free.
    #[cold]
    fn acquire_fast_ring(
        &mut self,
        peer: &mut ShmPeer,
        segment: &Segment,
        identity: &SenderIdentity,
    ) {
        let FastRingSettings { mask, cell_count, .. } = identity.fast_rings;
        let find_free = |taken: u32| (!taken & mask != 0).then(|| (!taken).trailing_zeros());
        let claim = |taken| find_free(taken).map(|index| taken | 1 << index);
        // Pairs with the receiver's release of the ring, after which its head is exact.
        let previous = peer.member().fast_rings_taken.fetch_update(AcqRel, Acquire, claim);
        let Some(index) = previous.ok().and_then(find_free) else {
            peer.member().fast_ring_requested.store(1, Relaxed);
            return;
        };
        let fast_ring = segment.areas().map_fast_ring(peer.area_id(), index as usize);
        let ring = fast_ring.map(|fast_ring| fast_ring.project(|fast_ring| &fast_ring.ring));
        let switch_header = Header {
            kind: SWITCH,
            target: peer.number(),
            tag: index.into(),
            immediate: cell_count.into(),
            ..Header::default()
        };
        let write_switch = |inbox: &Ring, writer: &mut RingWriter| {
            writer.push(inbox, identity.number, switch_header, &[])
        };
        match ring {
            Ok(ring) if self.write_under_lock(peer, segment, identity, write_switch) => {
                let writer = RingWriter::new(&ring, cell_count);
                self.fast_ring = Some((ring, writer));
            }
            _ => drop(peer.member().fast_rings_taken.fetch_and(!(1 << index), AcqRel)),
        }
    }

    /// Returns to the inbox. Returns whether there was a fast ring.
    pub(super) fn release_fast_ring(&mut self) -> bool {
        self.fast_ring.take().is_some()
    }

    pub(super) fn request_space(&self, peer: &ShmPeer, own_slot: Slot) {
        if let Some((ring, _)) = &self.fast_ring {
            return ring.request_space();
        }
        peer.member().blocked.insert(own_slot);
        self.get_inbox(peer).1.request_space();
    }
}
