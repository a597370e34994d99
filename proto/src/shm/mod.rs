//! A job's shared memory on one node.
//!
//! It consists of sparse memfds that are sealed against shrinking, and grow as they are used.
//!
//! ```text
//! Segment, one per job    JobHeader | rank locations | Member per slot | NodeBarrier | inboxes
//! Area, one per endpoint  memory 0: Area (ports, send pool, tables, fast rings) | scratch buffer
//!                                   | staging | regions
//!                         memories 1 and up: memfds that the program has registered
//! ```
//!
//! Zeroed memory is the starting state of everything here. The endpoints of a job trust each
//! other. An engine trusts none of it: what it calls copies a value out once, checks the copy, and
//! never waits.

#[cfg(not(loom))]
mod area;
#[cfg(not(loom))]
mod area_table;
mod barrier;
#[cfg(not(loom))]
mod batch_watch;
mod bytes;
#[cfg(not(loom))]
mod cachestat;
mod command;
#[cfg(not(loom))]
mod delivery_mark;
mod entry;
mod event;
mod head;
#[cfg(not(loom))]
mod job;
#[cfg(not(loom))]
mod mapping;
#[cfg(not(loom))]
mod mapping_cache;
#[cfg(not(loom))]
mod member;
#[cfg(not(loom))]
mod memory_file;
#[cfg(all(test, loom))]
mod models;
#[cfg(not(loom))]
mod owner;
pub mod prefetch;
mod producer_lock;
mod queue;
mod ready;
#[cfg(not(loom))]
mod replay_log;
mod ring;
#[cfg(not(loom))]
mod segment;
#[cfg(not(loom))]
mod shared_cpu;
mod sync;
#[cfg(not(loom))]
mod wait_record;
mod wake_flag;
#[cfg(not(loom))]
mod window;

#[cfg(not(loom))]
pub use self::{
    area::{
        Area, FastRing, PeerTables, Port, SHARED_COPIES, SPARE_INBOXES, SharedCopy, SpareInbox,
    },
    area_table::{AreaTable, round_up_file_len},
    batch_watch::{BatchCheck, BatchWatch},
    delivery_mark::DeliveryMarks,
    job::{JobHeader, Phase, RankLocation},
    mapping::{HUGE_PAGE_BYTES, MappingCharge, Shared},
    mapping_cache::{MappingCache, SPAN_BYTES},
    member::{Counter, Liveness, Member, Protocol},
    memory_file::MemoryFile,
    owner::{HeapToken, OwnerProcess},
    replay_log::{LogState, REPLAY_LOG_CAPACITY, ReplayLog},
    segment::{JobKind, Segment},
    shared_cpu::{CpuRequest, SharedCpu},
    wait_record::{AwaitedEndpoint, MAX_AWAITED_ENDPOINTS, Wait, WaitRecord, get_job_tag},
    window::{Extent, WindowTable},
};
pub use self::{
    barrier::{
        BarrierSlot, BarrierSlotHeader, ContributionHeader, MAX_CONTRIBUTION_BYTES, NodeBarrier,
    },
    bytes::{ByteArray, Bytes},
    command::{Command, PackedRange, PackedTransfer, RemoteTarget, Transfer},
    event::{Ending, Event, OperationStatus, WindowScale},
    producer_lock::{ProducerLock, PushError},
    queue::{Entry, Queue, QueueReader, QueueWriter},
    ready::{PollFlag, ReadyBitmap, SlotSet},
    ring::{GrowableRing, RING_CELLS, Record, Ring, RingReader, RingWriter, SizedRing},
    wake_flag::WakeFlag,
};
