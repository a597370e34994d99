//! Reads the rings that the endpoints of this node write: the inbox, spare inboxes and fast rings.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use trunkline_proto::ids::{EndpointNumber, Slot};
use trunkline_proto::limits::MAX_FAST_RINGS;
use trunkline_proto::shm::{Area, Member, RING_CELLS, Record, Ring, RingReader, Segment, Shared};

use super::sink::{MessageSink, PollBudget, drain_ring};
use crate::Peer;
use crate::session::Session;
use crate::transport::interface::Transport;
use crate::transport::peer_map::PeerIndex;
use crate::transport::shm::SWITCH;

/// A fast ring is idle once it has been empty at this many consecutive eviction checks, which are
/// some milliseconds apart.
const IDLE_CHECK_COUNT: u32 = 8;

struct FastRingReader {
    ring_index: usize,
    ring: Shared<Ring>,
    reader: RingReader,
    peer_index: PeerIndex,
    peer: Peer,
    sender_slot: Slot,
    /// Set if the sender has failed but is alive. It may write until it notices, so the ring is
    /// not freed before it ends or reconnects.
    disconnected_sender: Option<EndpointNumber>,
    idle_check_count: u32,
    /// Counts the calls of `pop_fast_ring_if`, and wraps.
    direct_pop_count: u8,
}

impl FastRingReader {
    #[inline]
    fn is_ready(&self) -> bool {
        self.reader.is_ready(&self.ring)
    }

    #[inline]
    fn drain(&mut self, sink: &mut impl MessageSink, segment: &Segment, budget: PollBudget) {
        let peer = self.peer_index;
        self.idle_check_count = 0;
        if drain_ring(sink, &self.ring, &mut self.reader, budget, |sink, record| {
            sink.handle_message(peer, &record.header, record.payload);
        }) {
            segment.member(self.sender_slot).wake_flag.wake();
        }
    }
}

/// The fast rings in use, and the handling of the inbox records that open and close them.
struct FastRingSet {
    segment: Arc<Segment>,
    number: EndpointNumber,
    member: Shared<Member>,
    area: Shared<Area>,
    readers: Vec<FastRingReader>,
}

impl FastRingSet {
    #[inline(always)]
    fn handle_inbox_record(&mut self, sink: &mut impl MessageSink, record: &Record<'_>) {
        if record.header.target == self.number
            && let Ok(peer) = sink.router_mut().resolve_number(record.source)
        {
            self.close_ring(sink, peer);
            match record.header.kind {
                SWITCH => self.open_ring(sink, peer, record),
                _ => sink.handle_message(peer, &record.header, record.payload),
            }
        }
    }

    #[cold]
    fn open_ring(
        &mut self,
        sink: &mut impl MessageSink,
        peer_index: PeerIndex,
        switch_record: &Record<'_>,
    ) {
        let router = sink.router_mut();
        let Some(sender_slot) = router.shm().get_slot(peer_index) else { return };
        let ring_index = switch_record.header.tag as usize % MAX_FAST_RINGS;
        let ring = self.area.project(|area| &area.fast_rings[ring_index].ring);
        self.readers.push(FastRingReader {
            ring_index,
            reader: RingReader::new(&ring, switch_record.header.immediate as u32),
            ring,
            peer_index,
            peer: router.get_peer(peer_index),
            sender_slot,
            disconnected_sender: None,
            idle_check_count: 0,
            direct_pop_count: 0,
        });
    }

    /// Drains the peer's fast ring, if it has one, and frees it.
    #[inline]
    fn close_ring(&mut self, sink: &mut impl MessageSink, peer: PeerIndex) {
        if let Some(position) =
            self.readers.iter().position(|fast_ring| fast_ring.peer_index == peer)
        {
            let mut fast_ring = self.readers.swap_remove(position);
            fast_ring.drain(sink, &self.segment, PollBudget::Unlimited);
            fast_ring.reader.publish(&fast_ring.ring);
            self.member.fast_rings_taken.fetch_and(!(1 << fast_ring.ring_index), Release);
        }
    }
}

pub(crate) struct ShmReceiver {
    inbox: Shared<Ring>,
    inbox_reader: RingReader,
    /// The spare inboxes that senders have switched to.
    spare_inboxes: Vec<(Shared<Ring>, RingReader)>,
    fast_rings: FastRingSet,
}

impl ShmReceiver {
    pub(super) fn new(session: &Session, inbox: Shared<Ring>, area: Shared<Area>) -> Self {
        let fast_rings = FastRingSet {
            segment: session.segment().clone(),
            number: session.address().id().number,
            member: session.member().clone(),
            area,
            readers: Vec::new(),
        };
        let inbox_reader = RingReader::new(&inbox, RING_CELLS);
        Self { inbox, inbox_reader, spare_inboxes: Vec::new(), fast_rings }
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, sink: &mut impl MessageSink, budget: PollBudget) -> bool {
        let mut has_records = false;
        if self.inbox_reader.is_ready(&self.inbox) {
            self.drain_inbox(sink, budget);
            has_records = true;
        }
        if !self.spare_inboxes.is_empty() {
            has_records |= self.drain_spare_inboxes(sink, self.spare_inboxes.len());
        }
        for fast_ring in &mut self.fast_rings.readers {
            if fast_ring.is_ready() {
                fast_ring.drain(sink, &self.fast_rings.segment, budget);
                has_records = true;
            }
        }
        has_records
    }

    #[inline(never)]
    fn drain_inbox(&mut self, sink: &mut impl MessageSink, budget: PollBudget) {
        let Self { inbox, inbox_reader, fast_rings, .. } = self;
        let is_writer_waiting = drain_ring(sink, inbox, inbox_reader, budget, |sink, record| {
            fast_rings.handle_inbox_record(sink, &record);
        });
        if is_writer_waiting | inbox_reader.allow_rewind(inbox) {
            self.wake_blocked_senders();
        }
    }

    fn wake_blocked_senders(&self) {
        let members = self.fast_rings.segment.members();
        self.fast_rings.member.blocked.take(|slot| {
            members.get(slot.0 as usize).into_iter().for_each(|sender| sender.wake_flag.wake())
        });
    }

    /// Starts to read the spare inboxes that senders have switched to.
    pub(crate) fn open_spare_inboxes(&mut self) {
        let FastRingSet { member, area, .. } = &self.fast_rings;
        let count =
            area.tables.spare_inboxes.len().min(member.spare_inbox_count.load(Acquire) as usize);
        for index in self.spare_inboxes.len()..count {
            let ring = area.project(|area| &area.tables.spare_inboxes[index].ring);
            let reader = RingReader::new(&ring, RING_CELLS);
            self.spare_inboxes.push((ring, reader));
        }
    }

    /// Reads one lap of the first `count` spare inboxes. Returns whether they had any record.
    #[cold]
    fn drain_spare_inboxes(&mut self, sink: &mut impl MessageSink, count: usize) -> bool {
        let mut has_records = false;
        for index in 0..count {
            for _ in 0..RING_CELLS {
                let (ring, reader) = &self.spare_inboxes[index];
                if !reader.is_ready(ring) {
                    break;
                }
                // Its sender's earlier records are in the inboxes before this one.
                fence(Acquire);
                self.drain_inbox(sink, PollBudget::Unlimited);
                self.drain_spare_inboxes(sink, index);
                let (ring, reader) = &mut self.spare_inboxes[index];
                reader.pop(ring, |record| self.fast_rings.handle_inbox_record(sink, &record));
                if reader.publish(ring) {
                    self.wake_blocked_senders();
                }
                has_records = true;
            }
        }
        has_records
    }

    pub(crate) fn has_fast_rings(&self) -> bool {
        !self.fast_rings.readers.is_empty()
    }

    #[inline(always)]
    pub(crate) fn is_any_fast_ring_ready(&self) -> bool {
        self.fast_rings.readers.iter().any(FastRingReader::is_ready)
    }

    /// Pops the next record of the peer's fast ring, if `read` accepts it. Every 256th call pops
    /// nothing, so that a stream cannot starve the endpoint's other work.
    #[inline(always)]
    pub(crate) fn pop_fast_ring_if<T>(
        &mut self,
        peer: Peer,
        read: impl FnOnce(Record<'_>) -> Option<T>,
    ) -> Option<T> {
        let fast_ring =
            self.fast_rings.readers.iter_mut().find(|fast_ring| fast_ring.peer == peer)?;
        fast_ring.direct_pop_count = fast_ring.direct_pop_count.wrapping_add(1);
        if fast_ring.direct_pop_count == 0 {
            return None;
        }
        let value = fast_ring.reader.pop_if(&fast_ring.ring, read)?;
        fast_ring.idle_check_count = 0;
        if fast_ring.reader.release_space(&fast_ring.ring) {
            self.fast_rings.segment.member(fast_ring.sender_slot).wake_flag.wake();
        }
        Some(value)
    }

    /// Drains the fast ring of a failed peer, and frees it if that peer has ended.
    pub(crate) fn fail_peer(&mut self, sink: &mut impl MessageSink, peer: PeerIndex) {
        let FastRingSet { segment, readers, .. } = &mut self.fast_rings;
        if let Some(fast_ring) = readers.iter_mut().find(|fast_ring| fast_ring.peer_index == peer) {
            fast_ring.drain(sink, segment, PollBudget::Unlimited);
            fast_ring.disconnected_sender =
                Some(sink.router_mut().peers().get_address(peer).id().number);
            self.close_abandoned_rings(sink);
        }
    }

    /// Frees the fast rings of failed peers that have ended.
    pub(crate) fn close_abandoned_rings(&mut self, sink: &mut impl MessageSink) {
        let FastRingSet { segment, readers, .. } = &self.fast_rings;
        let is_abandoned = |fast_ring: &&FastRingReader| {
            let occupant = segment.member(fast_ring.sender_slot).get_active_endpoint();
            fast_ring.disconnected_sender.is_some_and(|sender| occupant != Some(sender))
        };
        let peers = readers.iter().filter(is_abandoned).map(|fast_ring| fast_ring.peer_index);
        for peer in peers.collect::<Vec<_>>() {
            self.close_ring(sink, peer);
        }
    }

    /// Drains and frees the fast ring of a peer that writes no more.
    pub(crate) fn close_ring(&mut self, sink: &mut impl MessageSink, peer: PeerIndex) {
        self.fast_rings.close_ring(sink, peer);
    }

    /// The senders to evict from their idle fast rings, if another sender has requested one.
    pub(crate) fn select_evictions(&mut self) -> Vec<PeerIndex> {
        let FastRingSet { member, readers, .. } = &mut self.fast_rings;
        let mut idle_peers = Vec::new();
        if member.fast_ring_requested.load(Relaxed) == 0 {
            return idle_peers;
        }
        for fast_ring in readers {
            fast_ring.idle_check_count = fast_ring.idle_check_count.saturating_add(1);
            // Equality, so that a sender that makes no calls is asked only once.
            if fast_ring.idle_check_count == IDLE_CHECK_COUNT {
                member.fast_ring_requested.store(0, Relaxed);
                idle_peers.push(fast_ring.peer_index);
            }
        }
        idle_peers
    }
}
