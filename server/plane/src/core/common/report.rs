//! An engine's counters. They are plain integers, copied out when the control plane asks.

use std::time::{Duration, Instant};

use trunkline_proto::ids::{JobInstance, NodeId};

use crate::transport::{Route, SocketCounts, TransportKind};

/// An item count and a byte count.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    /// Messages, frames or bulk writes.
    pub count: u64,
    /// Their bytes, with headers.
    pub bytes: u64,
}

impl From<Traffic> for trunkline_proto::grpc::Traffic {
    fn from(Traffic { count, bytes }: Traffic) -> Self {
        Self { count, bytes }
    }
}

impl Traffic {
    #[inline]
    pub(crate) fn add(&mut self, count: u32, bytes: usize) {
        self.count += u64::from(count);
        self.bytes += bytes as u64;
    }
}

/// Sampled durations.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Histogram {
    /// The sample count of each bucket, not cumulative. The last bucket has no upper bound.
    pub buckets: [u64; Self::BOUNDED_BUCKETS + 1],
    /// The sum of all samples.
    pub sum: Duration,
}

impl Histogram {
    /// The buckets that have an upper bound.
    pub const BOUNDED_BUCKETS: usize = 21;

    /// The exclusive upper bound of `bucket`: a microsecond, doubling to about a second.
    pub fn bound(bucket: usize) -> Duration {
        Duration::from_micros(1 << bucket)
    }

    /// The number of samples in the bucket of `duration` and in all higher ones.
    pub fn count_from(&self, duration: Duration) -> u64 {
        self.buckets[Self::find_bucket(duration)..].iter().sum()
    }

    #[inline]
    fn find_bucket(sample: Duration) -> usize {
        let bucket = sample.as_micros().checked_ilog2().map_or(0, |log| log as usize + 1);
        bucket.min(Self::BOUNDED_BUCKETS)
    }

    pub(crate) fn record_sample(&mut self, sample: Duration) {
        self.buckets[Self::find_bucket(sample)] += 1;
        self.sum += sample;
    }

    fn add_samples(&mut self, other: &Self) {
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, count)| *sum += count);
        self.sum += other.sum;
    }
}

/// The counters of one job on one engine.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct JobCounts {
    /// Messages sent, indexed by `Route as usize`. Retransmissions are included.
    pub sent: [Traffic; Route::ALL.len()],
    /// Messages put into its inboxes, indexed by `TransportKind as usize`.
    pub received: [Traffic; 3],
    /// Bulk writes from its memory, indexed by `TransportKind as usize`.
    pub bulk_sent: [Traffic; 3],
    /// Bulk writes into its memory, indexed by `TransportKind as usize`.
    pub bulk_received: [Traffic; 3],
    /// Atomics applied to its memory.
    pub atomics: u64,
    /// Batches rejected because an inbox was full.
    pub rnr_nak_count: u64,
    /// Messages retransmitted after an RNR NAK or on a new connection.
    pub resends: u64,
}

/// The number of a job's flows that have unsent messages, by cause.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct BlockedCounts {
    /// The trunk has no connection.
    pub by_connection: u64,
    /// The receiver's inbox is full, or the receiver has not resumed after a restart.
    pub by_receiver: u64,
    /// The flow's window is full.
    pub by_window: u64,
    /// The job has reached its rate cap.
    pub by_rate_cap: u64,
    /// The trunk is busy: it is out of credits or buffers, or another job is scheduled.
    pub by_trunk: u64,
}

/// One job on one engine.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct JobReport {
    /// The job.
    pub job: JobInstance,
    /// Its counters.
    pub counts: JobCounts,
    /// Its open flows.
    pub flows: u64,
    /// Its messages that are not yet acknowledged.
    pub submitted: u64,
    /// Its operations in progress.
    pub operations: u64,
    /// Its blocked flows.
    pub blocked: BlockedCounts,
}

/// The counters of a trunk, over all its connections.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct TrunkCounts {
    /// Frames sent, indexed by `Route as usize`.
    pub frames_sent: [Traffic; Route::ALL.len()],
    /// Frames received.
    pub frames_received: Traffic,
    /// Frames with only an ACK, control records or a keepalive probe.
    pub pure_ack_frames: u64,
    /// Frames that were copied to the reorder buffer.
    pub out_of_order_frames: u64,
    /// Bulk writes sent.
    pub bulk_sent: Traffic,
    /// Bulk writes received.
    pub bulk_received: Traffic,
    /// Times that it had to wait for lane credits.
    pub credit_stalls: u64,
    /// Connections opened.
    pub connection_count: u64,
    /// Connections that failed.
    pub failure_count: u64,
    /// From sending a frame to its acknowledgement.
    pub round_trip: Histogram,
}

impl TrunkCounts {
    pub(crate) fn add_counts(&mut self, other: &Self) {
        let frames = self.frames_sent.iter_mut().zip(other.frames_sent);
        for (sum, part) in frames.chain([
            (&mut self.frames_received, other.frames_received),
            (&mut self.bulk_sent, other.bulk_sent),
            (&mut self.bulk_received, other.bulk_received),
        ]) {
            sum.count += part.count;
            sum.bytes += part.bytes;
        }
        self.pure_ack_frames += other.pure_ack_frames;
        self.out_of_order_frames += other.out_of_order_frames;
        self.credit_stalls += other.credit_stalls;
        self.connection_count += other.connection_count;
        self.failure_count += other.failure_count;
        self.round_trip.add_samples(&other.round_trip);
    }
}

/// A trunk's current connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnectionReport {
    /// Its transport.
    pub transport: TransportKind,
    /// Its epoch.
    pub epoch: u64,
    /// Identifies the peer's service process.
    pub incarnation: u64,
    /// Bytes of frames that are not yet acknowledged.
    pub unacknowledged_bytes: u64,
}

/// One trunk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TrunkReport {
    /// The peer.
    pub node: NodeId,
    /// Its connection, if it has one.
    pub connection: Option<ConnectionReport>,
    /// Whether it waits for a connection. A trunk that neither has nor requests one was closed as idle.
    pub is_requested: bool,
    /// Its counters.
    pub counts: TrunkCounts,
    /// Its outbound flows.
    pub flows: u64,
    /// The jobs of those flows.
    pub jobs: u64,
    /// The time since it last carried anything for a job.
    pub idle: Duration,
}

/// What the health of a trunk to another node is judged by.
#[derive(Debug, Clone)]
pub struct LinkReport {
    /// The peer.
    pub node: NodeId,
    /// Its connection, if it has one.
    pub connection: Option<ConnectionReport>,
    /// Its counters.
    pub counts: TrunkCounts,
    /// The time since anything arrived.
    pub silence: Duration,
    /// Those of a TCP connection, unless it has long been idle.
    pub sockets: Option<SocketCounts>,
}

/// An engine's heap memory in bytes, by use.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Memory {
    /// Jobs and ports, with their lists of submitted messages.
    pub ports: u64,
    /// Flows in both directions, and operations.
    pub flows: u64,
    /// Trunks, with their reorder buffers.
    pub trunks: u64,
    /// The buffers of transports.
    pub buffers: u64,
}

/// All of one engine's counters at one moment.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Snapshot {
    /// Its jobs.
    pub jobs: Vec<JobReport>,
    /// Its trunks.
    pub trunks: Vec<TrunkReport>,
    /// The counts of all its trunks together, including those that it has dropped.
    pub totals: TrunkCounts,
    /// Its memory.
    pub memory: Memory,
    /// From a flow having something to send until it is scheduled.
    pub queue_delay: Histogram,
}

/// The number of entries in each table of a core. A leak shows as a count that does not return to 0.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct ResourceCounts {
    /// Jobs, including removed ones whose ports have not drained.
    pub jobs: usize,
    /// Ports that have not drained.
    pub ports: usize,
    /// Outbound flows.
    pub outbound_flows: usize,
    /// Inbound flows.
    pub inbound_flows: usize,
    /// Pulls, pushes and atomics of local endpoints.
    pub operations: usize,
    /// Chunks of endpoint memory that a transport may be reading or writing.
    pub memory_accesses: usize,
    /// Mapped spans of endpoint memory.
    pub mapped_spans: usize,
    /// Trunks to other nodes.
    pub remote_trunks: usize,
    /// Connections to other nodes, until their transport has closed them.
    pub remote_connections: usize,
    /// Connections, including the loopback, with anything queued or in flight.
    pub active_connections: usize,
    /// Connections in the close handshake.
    pub closing_connections: usize,
}

/// A job that has sent on the trunk to a node.
#[derive(Debug, Clone, Copy)]
pub struct TrunkSender {
    /// The other node.
    pub node: NodeId,
    /// The job.
    pub job: JobInstance,
    /// When it last sent.
    pub sent_at: Instant,
}
