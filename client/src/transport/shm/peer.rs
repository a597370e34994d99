//! The shared memory of one peer of this node.

use std::io;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

use trunkline_proto::ids::{AreaId, EndpointNumber, Slot};
use trunkline_proto::shm::{Liveness, Member, PeerTables, Segment, Shared};

pub(super) struct ShmPeer {
    slot: Slot,
    number: EndpointNumber,
    area_id: AreaId,
    member: Shared<Member>,
    tables: Option<Shared<PeerTables>>,
    has_failed_heap_read: bool,
    /// Whether this endpoint has disconnected it.
    is_disconnected: bool,
}

/// The `accessed_key` of a sender while it copies into a receive buffer of the endpoint in `slot`.
/// No window has such a key.
pub(super) fn get_copy_key(slot: Slot) -> u64 {
    u64::from(slot.0) + 1
}

impl ShmPeer {
    pub(super) fn new(segment: &Segment, slot: Slot, number: EndpointNumber) -> Self {
        let member = segment.members().project(|members| &members[slot.0 as usize]);
        Self {
            slot,
            number,
            area_id: member.area(),
            member,
            tables: None,
            has_failed_heap_read: false,
            is_disconnected: false,
        }
    }

    pub(super) fn slot(&self) -> Slot {
        self.slot
    }

    #[inline(always)]
    pub(super) fn number(&self) -> EndpointNumber {
        self.number
    }

    pub(super) fn has_failed_heap_read(&self) -> bool {
        self.has_failed_heap_read
    }

    pub(super) fn record_failed_heap_read(&mut self) {
        self.has_failed_heap_read = true;
    }

    pub(super) fn area_id(&self) -> AreaId {
        self.area_id
    }

    #[inline(always)]
    pub(super) fn member(&self) -> &Member {
        &self.member
    }

    #[inline(always)]
    pub(super) fn get_liveness(&self) -> Liveness {
        self.member.liveness(self.number)
    }

    #[inline(always)]
    pub(super) fn is_alive(&self) -> bool {
        self.get_liveness() == Liveness::Alive
    }

    /// [`is_alive`](Self::is_alive), ordered after all earlier reads of the peer's memory.
    #[inline]
    pub(super) fn confirm_alive(&self) -> bool {
        fence(Acquire);
        self.is_alive()
    }

    pub(super) fn is_disconnected(&self) -> bool {
        self.is_disconnected
    }

    pub(super) fn mark_disconnected(&mut self) {
        self.is_disconnected = true;
    }

    /// Whether the peer has disconnected the endpoint in `slot`.
    #[inline]
    pub(super) fn has_disconnected(&self, slot: Slot) -> bool {
        self.member.disconnected.contains(slot)
    }

    #[inline]
    pub(super) fn is_connected_to(&self, slot: Slot) -> bool {
        self.is_alive() && !self.has_disconnected(slot)
    }

    /// Whether the peer is copying into a receive buffer of the endpoint in `slot`.
    pub(super) fn is_writing_to(&self, slot: Slot) -> bool {
        self.member.accessed_key.load(SeqCst) == get_copy_key(slot)
    }

    /// The peer's tables, if they have been mapped.
    #[inline]
    pub(super) fn mapped_tables(&self) -> Option<&PeerTables> {
        self.tables.as_deref()
    }

    pub(super) fn map_tables(&mut self, segment: &Segment) -> io::Result<&Shared<PeerTables>> {
        Ok(match &mut self.tables {
            Some(tables) => tables,
            unmapped => unmapped.insert(segment.areas().map_peer_tables(self.area_id)?),
        })
    }
}
