//! Identifiers, one type for each kind.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::limits::{MAX_SLOTS, MEMORY_BYTES};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($int:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(transparent)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

identifier!(
    /// A node. It stays the same when the node's service restarts.
    NodeId(u64), "{:016x}"
);
identifier!(
    /// The random number of one instance of a job on one node.
    JobInstance(u64), "{:016x}"
);
identifier!(
    /// An endpoint within its job: its rank, or in an open job its slot and generation.
    EndpointNumber(u32), "{}"
);
identifier!(
    /// An endpoint's index in its job's segment. Open jobs reuse slots.
    Slot(u32), "{}"
);
identifier!(
    /// One endpoint's memory within its job on one node.
    AreaId(u32), "{}"
);
identifier!(
    /// One of the memfds of an area.
    MemoryId(u32), "{}"
);
identifier!(
    /// One endpoint's id for the traffic that it sends to one endpoint of another node.
    FlowId(u32), "{}"
);
identifier!(
    /// One endpoint's id for an operation that it has submitted to an engine.
    OperationId(u32), "{}"
);
identifier!(
    /// The secret key of a window. Its low bits index the owner's window table.
    WindowKey(u64), "{:016x}"
);

impl NodeId {
    /// Which of a service's `engine_count` engines owns the trunk to this node.
    pub fn engine(self, engine_count: usize) -> usize {
        (self.0 % engine_count as u64) as usize
    }
}

impl MemoryId {
    /// The memory that covers `offset` of an area.
    pub fn from_offset(offset: u64) -> Self {
        Self((offset / MEMORY_BYTES) as u32)
    }

    /// The offset in the area of its first byte.
    pub fn get_start_offset(self) -> u64 {
        u64::from(self.0) * MEMORY_BYTES
    }
}

impl JobInstance {
    const RANKED: u64 = 1 << 63;

    /// An instance that is made of `random`, and tells the kind of its job.
    pub fn new(random: u64, is_ranked: bool) -> Self {
        Self(if is_ranked { random | Self::RANKED } else { random & !Self::RANKED })
    }

    /// Whether its job is ranked.
    pub fn is_ranked(self) -> bool {
        self.0 & Self::RANKED != 0
    }
}

impl EndpointNumber {
    /// The number of an open job's endpoint. `generation` is its [`AreaId`].
    pub fn open(slot: Slot, generation: AreaId) -> Self {
        Self(generation.0 * MAX_SLOTS + slot.0)
    }

    /// The slot of an open job's endpoint.
    pub fn open_slot(self) -> Slot {
        Slot(self.0 % MAX_SLOTS)
    }
}

/// One endpoint, among all in a cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId {
    /// Where it runs.
    pub node: NodeId,
    /// Its job there.
    pub job: JobInstance,
    /// Its number in that job.
    pub number: EndpointNumber,
}

/// Where every wrapping counter starts: just below the wrap, so that every run crosses it.
pub const INITIAL_SEQUENCE: u32 = u32::MAX - 2;

/// The sequence number of a message between one pair of endpoints. It wraps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct SequenceNumber(pub u32);

impl SequenceNumber {
    /// The number of a pair's first message.
    pub const FIRST: Self = Self(INITIAL_SEQUENCE);

    /// The number `count` messages later.
    #[must_use]
    pub fn wrapping_add(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count))
    }

    /// How many messages later than `other` this is; negative if it is earlier.
    pub fn distance_from(self, other: Self) -> i32 {
        self.0.wrapping_sub(other.0) as i32
    }
}

/// Starts the names of PyTorch's jobs.
pub const TORCH_JOB_PREFIX: &str = "torch-";

/// Whether the name of a ranked job is unique only among the jobs that have the same root.
pub fn is_name_scoped_by_root(job_name: &str) -> bool {
    job_name.starts_with(TORCH_JOB_PREFIX)
}
