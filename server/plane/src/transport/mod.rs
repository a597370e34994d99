//! The interface between the core and a transport. TCP, verbs and the simulator implement it.
//!
//! A *connection* is one set of a trunk's lanes: a lane for each class of frame sizes, and a bulk
//! lane (or several, on several adapters, which can come and go). Each engine has one
//! [`Transport`] of each kind, which owns that engine's connections and whatever they share. The
//! control plane establishes a connection on its own threads, and then
//! [adds](Transport::add_connection) it.
//!
//! A connection delivers each frame once and intact, in any order, or it fails. No call may block.
//! Calls on a connection that has failed do nothing, and report [`PinError::Retry`] or no buffer.

mod interfaces;
pub mod loopback;
mod segment_counts;
pub(crate) mod set;
pub mod tcp;
pub mod verbs;

use std::any::Any;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use trunkline_proto::ids::{AreaId, JobInstance};
use trunkline_proto::shm::{Bytes, Segment, Shared};
pub use trunkline_proto::wire::{
    ChunkId, Grant, MAX_LANES, MIN_FRAME_BYTES, MIN_LARGEST_FRAME_BYTES,
};

pub use self::interfaces::Interfaces;
pub use self::segment_counts::SegmentCounts;

/// Names a connection within its engine. The numbers are small, so they can index a table; one is
/// used again only after [`EventSink::on_closed`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(pub usize);

/// The index of a class of frame sizes on a connection, smallest first, and so of its lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lane(pub usize);

/// The transports that an engine can have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum TransportKind {
    /// Within the engine, between jobs of one node.
    Loopback,
    /// TCP.
    Tcp,
    /// Verbs.
    Rdma,
}

/// The path that one frame took.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// Within the engine.
    Loopback,
    /// On a TCP lane.
    Tcp,
    /// Into a receive queue.
    ReceiveQueue,
    /// Into an eager-RDMA ring, which takes no lane credit.
    EagerRdma,
}

impl Route {
    /// Each of them, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::Loopback, Self::Tcp, Self::ReceiveQueue, Self::EagerRdma];
}

/// The receive buffers behind one lane, from which the core grants credits to the peer.
///
/// It reserves some for frames that only acknowledge, and for the transport's own messages. It
/// grants every peer at least one, so with more peers than buffers the transport must retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReceiveBuffers {
    /// The lane is a stream, and has its own flow control.
    Unlimited,
    /// This many, for this connection alone.
    Own(u32),
    /// This many at present, for all connections.
    Shared(u32),
}

/// Memory of an endpoint that one bulk write reads or fills. It lies within one
/// *registration chunk*: a range of its area that is `chunk_bytes` long and aligned.
#[derive(Clone)]
pub struct Chunk {
    /// The endpoint's job. With `area` and the offset, it is the key of a registration.
    pub job: JobInstance,
    /// The job's user, whose cap it counts against.
    pub uid: u32,
    /// The endpoint's area.
    pub area: AreaId,
    /// Where the chunk starts in the area.
    pub offset: u64,
    /// The chunk, mapped; never empty. A clone keeps it mapped.
    pub bytes: Shared<Bytes>,
    /// The job's segment, for its descriptor and to map the registration chunk.
    pub segment: Arc<Segment>,
}

/// The kernel's counters of a connection's sockets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SocketCounts {
    /// The address of this end.
    pub local_address: IpAddr,
    /// The sum over its lanes.
    pub segments: SegmentCounts,
}

/// Why memory was not pinned.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PinError {
    /// It is being registered, or the cache or a queue is full. The core asks again after each
    /// poll, and sleeps meanwhile, so [`Transport::descriptor`] must signal the change.
    Retry,
    /// It never will be, for this reason. The one operation fails.
    Failed(String),
}

/// Receives the events of a [poll](Transport::poll). Nothing is reported of a connection after it
/// was [closed](Transport::close), except [`on_closed`](Self::on_closed).
pub trait EventSink {
    /// A frame has arrived: in a receive buffer of `lane`, or with `None` in an eager-RDMA ring.
    /// Its bytes must not change during the call, and are free afterwards.
    fn on_frame(&mut self, connection: ConnectionId, lane: Option<Lane>, frame: &[u8]);
    /// The notification that follows a bulk write has arrived: the granted chunk is filled, and
    /// unpinned. `chunk_id` comes from the peer, and the core validates it.
    fn on_chunk_received(&mut self, connection: ConnectionId, chunk_id: ChunkId);
    /// The transport has finished a [write](Transport::write), and unpinned its source.
    fn on_write_completed(&mut self, connection: ConnectionId, chunk_id: ChunkId);
    /// A bulk lane has closed while the connection continues. The grants of `chunk_ids`, which were
    /// on it, are unpinned and will not be filled. The peer's writes on it complete without effect.
    fn on_chunks_lost(&mut self, connection: ConnectionId, bulk_lane: u32, chunk_ids: &[ChunkId]);
    /// The connection now has `count` bulk lanes. It starts with one.
    fn on_bulk_lane_count(&mut self, connection: ConnectionId, count: usize);
    /// A lane has failed. The core answers with [`Transport::close`].
    fn on_error(&mut self, connection: ConnectionId, reason: String);
    /// A closed connection is gone: its grants and writes are unpinned, and can touch no memory.
    fn on_closed(&mut self, connection: ConnectionId);
}

/// One engine's connections of one kind.
pub trait Transport: Send {
    /// Which kind it is.
    fn kind(&self) -> TransportKind;

    /// Takes over connected lanes, of a type that is the transport's own. Frames that the peer has
    /// sent already must not be lost. After an error it knows nothing of `connection`.
    fn add_connection(
        &mut self,
        connection: ConnectionId,
        lanes: Box<dyn Any + Send>,
    ) -> Result<(), String>;

    /// Starts to close a connection, failed or not. A later poll reports [`EventSink::on_closed`].
    fn close(&mut self, connection: ConnectionId);

    /// Makes a lane fail as a real fault would, for an administrator or a test.
    fn inject_failure(&mut self, connection: ConnectionId);

    /// Reports a bounded batch of what has happened. Returns whether anything had.
    fn poll(&mut self, now: Instant, sink: &mut dyn EventSink) -> bool;

    /// The receive buffers of this side of a lane. It is called about once a millisecond while
    /// busy.
    fn get_receive_buffers(&self, connection: ConnectionId, lane: Lane) -> ReceiveBuffers;

    /// A send buffer of at least `len` bytes, in which the core builds one frame. `len` is at most
    /// the connection's largest class, and the frame may turn out shorter and go on any lane.
    /// Unless [`send`](Self::send) is the next call, the buffer stays free.
    ///
    /// `None` is ordinary: buffers or send queues are full. It is handled like [`PinError::Retry`].
    fn reserve(&mut self, connection: ConnectionId, len: usize) -> Option<&mut [u8]>;

    /// Sends the first `len` bytes of the buffer just reserved, which fit `lane`'s class; or
    /// writes them to an eager-RDMA ring instead. A failure is reported by a later poll.
    fn send(&mut self, connection: ConnectionId, lane: Lane, len: usize) -> Route;

    /// Pins `target` and lets the peer fill it once, on a bulk lane that the transport picks. It
    /// stays pinned until it has [arrived](EventSink::on_chunk_received), is revoked, or the
    /// connection is closed. Chunk ids count up on each connection. Grants must leave space in the
    /// cache for writes, which is what they wait for.
    fn grant(
        &mut self,
        connection: ConnectionId,
        chunk_id: ChunkId,
        target: &Chunk,
    ) -> Result<Grant, PinError>;

    /// Unpins a grant that the peer has refused.
    fn revoke_grant(&mut self, connection: ConnectionId, chunk_id: ChunkId);

    /// Pins `source`, which is one chunk or two that follow each other, and writes it to where the
    /// peer has granted, with `chunk_id` as the notification after it on the same lane. It does all
    /// of that or nothing. `grant` comes from the peer: a wrong one may fail the connection.
    fn write(
        &mut self,
        connection: ConnectionId,
        chunk_id: ChunkId,
        grant: Grant,
        source: &[Chunk],
    ) -> Result<(), PinError>;

    /// Hints that `chunk` will be written to `grant` next, or without one be granted, so that it
    /// can be registered meanwhile.
    fn prepare(&mut self, _connection: ConnectionId, _chunk: &Chunk, _grant: Option<Grant>) {}

    /// Drops every registration that overlaps a range of an area. Returns whether they are all
    /// gone; if not, it is handled like [`PinError::Retry`]. No chunk in the range itself is in
    /// use, but one elsewhere in the same registration chunk may be.
    fn deregister(&mut self, _job: JobInstance, _area: AreaId, _range: Range<u64>) -> bool {
        true
    }

    /// What the engine sleeps on: readable while a poll has something to do, from when
    /// [`prepare_sleep`](Self::prepare_sleep) has returned true. It must always be the same one; an
    /// epoll can join several.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Prepares for the engine's sleep. Returns whether it may sleep now; if not, it polls and
    /// calls this again. Work may arrive in between, so a call need not be followed by a sleep.
    fn prepare_sleep(&mut self) -> bool;

    /// The engine has slept, or has seen the descriptor readable while awake. A poll follows.
    fn finish_sleep(&mut self) {}

    /// Asks the kernel for the counters of a connection, if its lanes are sockets.
    fn read_socket_counts(&self, _connection: ConnectionId) -> Option<SocketCounts> {
        None
    }

    /// The bytes of its own buffers that are not accounted for elsewhere.
    fn memory_bytes(&self) -> u64 {
        0
    }
}
