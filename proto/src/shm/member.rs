//! What the service and the job's other endpoints can see of one endpoint.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::entry::{join_halves, split_halves};
use super::{Ending, OwnerProcess, ProducerLock, SlotSet, WaitRecord, WakeFlag};
use crate::ids::{AreaId, EndpointNumber};

const ALIVE: u32 = 1;
const LEFT: u32 = 2;
const DIED: u32 = 3;
const LOST: u32 = 4;

/// The state of an endpoint of this node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Liveness {
    /// It is attached.
    Alive,
    /// It is not, and all that it wrote is visible.
    Ended(Ending),
}

/// The ways in which a client sends a message. An engine counts further by [`Port`](super::Port).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// Eagerly, into the inbox of an endpoint of this node.
    Inbox,
    /// Eagerly, into a fast ring.
    FastRing,
    /// Eagerly, through an engine.
    Trunk,
    /// By rendezvous on this node, through staging.
    LocalStaged,
    /// By rendezvous on this node, with one copy.
    LocalZeroCopy,
    /// By rendezvous between nodes, through staging on at least one side.
    RemoteStaged,
    /// By rendezvous between nodes, from region to region.
    RemoteZeroCopy,
    /// Eagerly or by rendezvous, on a direct connection.
    Direct,
}

impl Protocol {
    /// Each of them, in the order of [`Member::sent`].
    pub const ALL: [Self; 8] = [
        Self::Inbox,
        Self::FastRing,
        Self::Trunk,
        Self::LocalStaged,
        Self::LocalZeroCopy,
        Self::RemoteStaged,
        Self::RemoteZeroCopy,
        Self::Direct,
    ];
}

/// Messages and their bytes. It has one writer, so counting takes no locked instruction.
#[derive(FromBytes)]
#[repr(C)]
pub struct Counter {
    messages: AtomicU64,
    bytes: AtomicU64,
}

impl Counter {
    /// Counts `messages` that hold `bytes` together.
    #[inline]
    pub fn add(&self, messages: u64, bytes: u64) {
        self.messages.store(self.messages.load(Relaxed).wrapping_add(messages), Relaxed);
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes), Relaxed);
    }

    /// The messages and the bytes so far.
    pub fn read(&self) -> (u64, u64) {
        (self.messages.load(Relaxed), self.bytes.load(Relaxed))
    }
}

/// One slot of a job. The first lines change only at attach, sleep and exit.
#[derive(FromBytes)]
#[repr(C)]
pub struct Member {
    liveness: AtomicU64,
    area: AtomicU32,
    /// Wakes the endpoint.
    pub wake_flag: WakeFlag,
    /// One bit for each of its fast rings that a sender has taken.
    pub fast_rings_taken: AtomicU32,
    /// Set by a sender that found none of them free.
    pub fast_ring_requested: AtomicU32,
    /// How many of its spare inboxes senders have switched to.
    pub spare_inbox_count: AtomicU32,
    /// Incremented by the service after it has passed the endpoint a direct connection.
    pub direct_offer_count: AtomicU32,
    /// The producer lock of its inbox.
    pub producer_lock: ProducerLock,
    /// The senders that wait for space in its inbox.
    pub blocked: SlotSet,
    /// The senders that must keep their payloads, as it is over its `unexpected_limit`.
    pub paused: SlotSet,
    /// The endpoints that it has disconnected. They must not trust or write its memory.
    pub disconnected: SlotSet,
    /// What it has sent, by [`Protocol`].
    pub sent: [Counter; Protocol::ALL.len()],
    /// The bytes of messages that it holds because no receive has matched them.
    pub unexpected_bytes: AtomicU64,
    /// The key of the memory of this node that it is reading or writing right now, or zero.
    pub accessed_key: AtomicU64,
    /// Its process.
    pub process: OwnerProcess,
    /// The [`Features`](crate::features::Features) that it has negotiated with the service.
    pub features: AtomicU64,
    /// What it waits for.
    pub wait: WaitRecord,
    /// Its puts and gets of regions on this node, which involve no message and no engine.
    pub local_accesses: Counter,
    /// Zero. Later features take their fields from here, so that the layout stays.
    reserved: [AtomicU64; 8],
}

impl Member {
    /// For the service: gives the slot to a new endpoint. The inbox keeps its contents.
    pub fn activate(&self, number: EndpointNumber, area: AreaId) {
        for counter in self.sent.iter().chain([&self.local_accesses]) {
            counter.messages.store(0, Relaxed);
            counter.bytes.store(0, Relaxed);
        }
        for word in [&self.unexpected_bytes, &self.accessed_key] {
            word.store(0, Relaxed);
        }
        self.fast_rings_taken.store(0, Relaxed);
        self.spare_inbox_count.store(0, Relaxed);
        self.paused.take(|_| {});
        self.disconnected.take(|_| {});
        self.process.clear();
        self.features.store(0, Relaxed);
        self.area.store(area.0, Relaxed);
        // Pairs with the load in `liveness`.
        self.liveness.store(join_halves(ALIVE, number.0), Release);
    }

    /// Records an end, unless one is recorded already, and returns the one that is recorded. An
    /// endpoint that closes records `Left`; the service records `Died` for an exit, and either
    /// side `Lost` when the endpoint is cut off from the service but may be alive.
    pub fn record_ending(&self, number: EndpointNumber, ending: Ending) -> Ending {
        let state = match ending {
            Ending::Left => LEFT,
            Ending::Died => DIED,
            Ending::Lost => LOST,
        };
        match self.liveness.compare_exchange(
            join_halves(ALIVE, number.0),
            join_halves(state, number.0),
            AcqRel,
            Acquire,
        ) {
            Ok(_) => ending,
            Err(found) if found == join_halves(LEFT, number.0) => Ending::Left,
            Err(found) if found == join_halves(LOST, number.0) => Ending::Lost,
            Err(_) => Ending::Died,
        }
    }

    /// The state of `number`, which had or has this slot.
    #[inline]
    pub fn liveness(&self, number: EndpointNumber) -> Liveness {
        match self.liveness.load(Acquire) {
            word if word == join_halves(ALIVE, number.0) => Liveness::Alive,
            word if word == join_halves(DIED, number.0) => Liveness::Ended(Ending::Died),
            word if word == join_halves(LOST, number.0) => Liveness::Ended(Ending::Lost),
            _ => Liveness::Ended(Ending::Left),
        }
    }

    /// Whether `number` has ended in this slot without closing.
    pub fn has_failed(&self, number: EndpointNumber) -> bool {
        matches!(self.liveness(number), Liveness::Ended(Ending::Died | Ending::Lost))
    }

    /// The endpoint that is attached here, if one is.
    pub fn get_active_endpoint(&self) -> Option<EndpointNumber> {
        let (state, number) = split_halves(self.liveness.load(Acquire));
        (state == ALIVE).then_some(EndpointNumber(number))
    }

    /// The slot's latest endpoint, whether or not it has ended.
    pub fn get_last_endpoint(&self) -> EndpointNumber {
        EndpointNumber(split_halves(self.liveness.load(Acquire)).1)
    }

    /// Whether the slot has had an endpoint, and the last one has or had `area`.
    pub(super) fn is_area_owner(&self, area: AreaId) -> bool {
        self.liveness.load(Acquire) != 0 && self.area() == area
    }

    /// The area of the slot's latest endpoint.
    pub fn area(&self) -> AreaId {
        AreaId(self.area.load(Relaxed))
    }
}
