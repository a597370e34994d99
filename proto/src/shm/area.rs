//! The rings and tables at the start of an endpoint's area.

use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::batch_watch::BatchWatch;
use super::delivery_mark::DeliveryMarks;
use super::replay_log::{LogEntries, LogStates, ReplayLog};
use super::{
    ByteArray, Command, Counter, Event, GrowableRing, PollFlag, ProducerLock, Queue, Ring,
    WindowTable,
};
use crate::limits::{
    MAX_DIRECT_CONNECTIONS, MAX_ENGINES, MAX_FAST_RINGS, SCRATCH_START, SEND_POOL_BYTES,
};

/// Copies into one endpoint's regions that their senders can help with at a time.
pub const SHARED_COPIES: usize = 64;
/// Inboxes that senders switch to, in order, while a stopped sender holds the lock of the one before.
pub const SPARE_INBOXES: usize = 3;

/// What one endpoint shares with one engine.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct Port {
    /// Whether the engine polls `commands`.
    pub poll_flag: PollFlag,
    /// Messages that the engine has sent for the endpoint into a receive queue,
    pub by_receive_queue: Counter,
    /// by eager RDMA,
    pub by_eager_rdma: Counter,
    /// and over TCP. They are copies, for the endpoint's own report.
    pub by_tcp: Counter,
    log_states: LogStates,
    /// Whether its logs have messages that it has not written.
    pub batch_watch: BatchWatch,
    /// How far the endpoint has read its direct connections.
    pub delivery_marks: DeliveryMarks,
    /// From the endpoint.
    pub commands: Queue<Command>,
    /// From the engine, which wakes the member afterwards, as it does for `inbox`.
    pub events: Queue<Event>,
    /// Batches of messages from other nodes. It is empty whenever an engine is given the port.
    pub inbox: GrowableRing,
    /// The engine's record of the last atomic of each origin, which outlives the service.
    pub atomics: [AtomicU64; 8192],
    log_entries: [LogEntries; MAX_DIRECT_CONNECTIONS],
}

impl Port {
    /// The bytes at its start that an engine writes in ordinary use.
    pub const BUSY_BYTES: usize = std::mem::offset_of!(Self, inbox) + Ring::BUSY_BYTES;

    /// The replay log with `index`, which is below [`MAX_DIRECT_CONNECTIONS`].
    #[inline]
    pub fn get_replay_log(&self, index: usize) -> ReplayLog<'_> {
        ReplayLog::new(&self.log_states[index], &self.log_entries[index])
    }

    /// Each replay log, in the order of their indexes.
    pub fn iterate_replay_logs(&self) -> impl Iterator<Item = ReplayLog<'_>> {
        (0..MAX_DIRECT_CONNECTIONS).map(|index| self.get_replay_log(index))
    }
}

/// A ring that one busy sender of the same node uses exclusively.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct FastRing {
    /// The ring.
    pub ring: Ring,
}

/// One of the [`SPARE_INBOXES`].
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct SpareInbox {
    /// Its producer lock.
    pub producer_lock: ProducerLock,
    /// The ring.
    pub ring: Ring,
}

/// One large copy that its sender and its receiver carry out together, a chunk at a time.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct SharedCopy {
    /// The copy's id, and below it the index of the next chunk to claim.
    pub next: AtomicU64,
    /// The number of chunks that are complete.
    pub done: AtomicU32,
}

/// The part of an area that the owner's local peers access.
#[derive(FromBytes)]
#[repr(C)]
pub struct PeerTables {
    /// The owner's windows.
    pub windows: WindowTable,
    /// Copies into the owner's regions.
    pub copies: [SharedCopy; SHARED_COPIES],
    /// The owner's spare inboxes.
    pub spare_inboxes: [SpareInbox; SPARE_INBOXES],
}

/// The start of an area.
#[derive(FromBytes)]
#[repr(C)]
pub struct Area {
    /// One for each engine.
    pub ports: [Port; MAX_ENGINES],
    /// Messages to other nodes, from when they are submitted until they are acknowledged.
    pub send_pool: ByteArray<SEND_POOL_BYTES>,
    /// What its local peers map, beside a fast ring.
    pub tables: PeerTables,
    /// Fast rings that lead here.
    pub fast_rings: [FastRing; MAX_FAST_RINGS],
}

const _: () = assert!(size_of::<Area>() as u64 <= SCRATCH_START);
