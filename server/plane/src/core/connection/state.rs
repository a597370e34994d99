//! The state of one connection, its receive side and its liveness. The send side is in `send`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use trunkline_proto::Malformed;
use trunkline_proto::ids::NodeId;
use trunkline_proto::limits::MAX_BATCH_BYTES;
use trunkline_proto::wire::{EndpointRef, FrameHeader, Record};

use super::ack::AckState;
use super::congestion::CongestionControl;
use super::credits::{ActiveSenders, CreditGrant};
use super::reorder::ReorderBuffer;
use super::send_queue::SendQueue;
use super::send_window::{SendWindow, SentBatch};
use crate::core::bulk::{BulkSource, BulkTarget};
use crate::core::common::command::NewConnection;
use crate::core::common::context::Context;
use crate::core::common::event::DroppedConnection;
use crate::core::common::keys::TrunkKey;
use crate::core::common::report::{ConnectionReport, TrunkCounts};
use crate::core::common::timers::Timer;
use crate::transport::{ConnectionId, TransportKind};

/// The maximum size of a sent frame, whatever the peer accepts.
const MAX_FRAME_BYTES: usize = 64 << 10;
const MIN_CHUNK_BYTES: u64 = 4096;
/// The limit on queued records. Only a peer that sends requests and reads nothing reaches it.
const MAX_QUEUED_RECORDS: usize = 1 << 21;
/// The limit on requests that wait for their ports.
const MAX_DEFERRED_REQUESTS: usize = 1 << 18;
/// The limit on unanswered probes. Counting probes instead of time means that a stall of this
/// engine is never attributed to the peer.
const MAX_PROBES: u32 = 4;
/// How long either side waits for the other to complete the close handshake.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ConnectionState {
    Open,
    /// In the close handshake, at most until this time. Only control records are sent.
    Closing(Instant),
    /// Detached from its trunk, but the transport may still access memory.
    Dropped,
}

/// The timestamps and counters that a trunk lends to its connection, so that the message path
/// updates them without a lookup of the trunk.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionActivity {
    /// When the peer last showed that it is alive.
    pub received_at: Instant,
    /// When data of a job was last sent or received.
    pub used_at: Instant,
    pub counts: TrunkCounts,
}

/// The result of a keepalive tick.
pub(crate) enum Liveness {
    Alive,
    /// A probe is due, so the connection must be scheduled.
    Probing,
    /// The connection must be replaced, for this reason.
    Stalled(String),
    /// The node has been silent for `link_timeout`.
    NodeTimedOut,
}

/// The `pub(super)` fields are shared with the send side and with `ConnectionTable`.
pub(crate) struct Connection {
    pub(super) id: ConnectionId,
    trunk: TrunkKey,
    node: NodeId,
    transport: TransportKind,
    /// The factor for messages in the peer's latest frame.
    peer_window_scale: u8,
    epoch: u64,
    incarnation: u64,
    pub(super) state: ConnectionState,
    pub(super) activity: ConnectionActivity,

    pub(super) send_queue: SendQueue,
    pub(super) send_window: SendWindow,
    pub(super) congestion: CongestionControl,
    pub(super) scheduling: SchedulingState,

    pub(super) ack: AckState,
    pub(super) credit_grant: CreditGrant,
    pub(super) reorder: ReorderBuffer,
    /// The fragments received so far of an oversized batch.
    fragments: Vec<u8>,
    /// Requests whose ports are not known yet.
    deferred_requests: VecDeque<(EndpointRef, Record)>,

    pub(super) max_chunk_bytes: u64,
    pub(super) bulk_source: BulkSource,
    pub(super) bulk_target: BulkTarget,
    health: HealthState,
}

/// Whether and why a connection waits before it sends.
#[derive(Default)]
pub(super) struct SchedulingState {
    /// Whether it is in the table's list of scheduled connections.
    pub is_scheduled: bool,
    /// Whether it is in that list only because the transport is blocked.
    pub is_blocked: bool,
    pub is_waiting_for_ack: bool,
    pub unthrottle_at: Option<Instant>,
}

#[derive(Default)]
struct HealthState {
    /// The keepalive ticks since the last frame or chunk.
    silent_ticks: u32,
    has_received_frame: bool,
    has_received_ack: bool,
    /// The factor on the timeout of bulk writes.
    bulk_timeout_factor: u32,
}

impl Connection {
    pub(super) fn new(
        id: ConnectionId,
        trunk: TrunkKey,
        parameters: &NewConnection,
        activity: ConnectionActivity,
        bulk_timeout_factor: u32,
        context: &Context,
    ) -> Self {
        let settings = context.settings();
        let frame_bytes = parameters.frame_bytes.iter().map(|&bytes| bytes.min(MAX_FRAME_BYTES));
        let max_chunk_bytes = parameters.chunk_bytes.max(MIN_CHUNK_BYTES).min(settings.chunk_bytes);
        let bulk_window_bytes =
            settings.staging_bytes.min(max_chunk_bytes * u64::from(settings.chunks_in_flight));
        Self {
            id,
            trunk,
            node: parameters.node,
            transport: parameters.transport,
            peer_window_scale: 1,
            epoch: parameters.epoch,
            incarnation: parameters.incarnation,
            state: ConnectionState::Open,
            activity,
            send_queue: SendQueue::new(settings.fair_turns),
            send_window: SendWindow::new(frame_bytes.collect(), context.now()),
            congestion: CongestionControl::new(
                settings.window_bytes,
                bulk_window_bytes,
                settings.fair_turns,
            ),
            scheduling: SchedulingState::default(),
            ack: AckState::new(),
            credit_grant: CreditGrant::default(),
            reorder: ReorderBuffer::new(),
            fragments: Vec::new(),
            deferred_requests: VecDeque::new(),
            max_chunk_bytes,
            bulk_source: BulkSource::new(settings.fair_turns),
            bulk_target: BulkTarget::default(),
            health: HealthState { bulk_timeout_factor, ..HealthState::default() },
        }
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    #[inline]
    pub fn trunk(&self) -> TrunkKey {
        self.trunk
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    #[inline]
    pub fn transport(&self) -> TransportKind {
        self.transport
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn activity(&self) -> &ConnectionActivity {
        &self.activity
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == ConnectionState::Open
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.state, ConnectionState::Closing(_))
    }

    #[inline]
    pub fn is_dropped(&self) -> bool {
        self.state == ConnectionState::Dropped
    }

    /// Whether nothing is queued or in flight, so that closing it would interrupt nothing.
    pub fn is_idle(&self) -> bool {
        self.send_window.bytes_in_flight() == 0
            && !self.send_queue.has_data()
            && self.deferred_requests.is_empty()
            && self.bulk_target.is_empty()
            && self.bulk_source.is_empty()
    }

    pub fn build_report(&self) -> ConnectionReport {
        ConnectionReport {
            transport: self.transport,
            epoch: self.epoch,
            incarnation: self.incarnation,
            unacknowledged_bytes: self.send_window.bytes_in_flight() as u64,
        }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.send_window.memory_bytes()
            + self.send_queue.memory_bytes()
            + self.reorder.memory_bytes()
            + self.bulk_target.memory_bytes()
            + self.bulk_source.memory_bytes()
            + self.fragments.capacity()
            + self.deferred_requests.capacity() * size_of::<(EndpointRef, Record)>()
    }

    #[inline]
    pub fn peer_window_scale(&self) -> u8 {
        self.peer_window_scale
    }

    /// Returns whether `frame` is the next in order. If not, it is copied to the reorder buffer.
    #[inline]
    pub(super) fn admit_frame(
        &mut self,
        header: &FrameHeader,
        frame: &[u8],
        uses_receive_buffer: bool,
        senders: &mut ActiveSenders,
        now: Instant,
    ) -> Result<bool, Malformed> {
        if header.epoch != self.epoch as u32 {
            return Err(Malformed::new("the epoch of a frame", header.epoch));
        }
        self.activity.counts.frames_received.add(1, frame.len());
        if uses_receive_buffer && header.flags & FrameHeader::ACK_REQUESTED != 0 {
            senders.record_sender(&mut self.credit_grant, now);
        }
        self.peer_window_scale = header.window_scale as u8;
        let is_next = header.number == self.reorder.next_number();
        if !is_next {
            self.activity.counts.out_of_order_frames += 1;
            self.reorder.insert(header.number, frame)?;
        }
        Ok(is_next)
    }

    /// Applies the header of the frame whose records have just been handled. Returns whether the
    /// connection must be scheduled.
    #[inline]
    pub(super) fn apply_header(
        &mut self,
        header: &FrameHeader,
        context: &mut Context,
    ) -> Result<bool, Malformed> {
        let (now, record_count) = (context.now(), self.send_queue.record_count());
        if record_count > MAX_QUEUED_RECORDS {
            return Err(Malformed::new("the number of records that it has not read", record_count));
        }
        self.reorder.advance();
        self.record_liveness(now);
        if let Some(rtt) = self.send_window.apply_ack(header.acknowledged, header.credits, now)? {
            self.health.has_received_ack = true;
            self.congestion.record_rtt(rtt, now);
            self.activity.counts.round_trip.record_sample(rtt);
        }
        if header.flags & FrameHeader::ACK_REQUESTED != 0 {
            self.activity.used_at = now;
            context.mark_progress();
            self.schedule_ack(context);
        }
        if header.flags & FrameHeader::URGENT != 0 {
            self.ack.request_frame();
        }
        Ok(std::mem::take(&mut self.scheduling.is_waiting_for_ack) || self.ack.is_frame_due())
    }

    #[inline]
    pub(super) fn schedule_ack(&mut self, context: &mut Context) {
        self.ack.schedule_ack(self.id, self.congestion.get_min_rtt(), context);
    }

    #[inline]
    pub(super) fn record_liveness(&mut self, now: Instant) {
        (self.activity.received_at, self.health.silent_ticks) = (now, 0);
    }

    /// Returns true on the first call only, which follows the first valid frame.
    #[inline]
    pub fn confirm_peer(&mut self) -> bool {
        !std::mem::replace(&mut self.health.has_received_frame, true)
    }

    #[inline]
    pub fn pop_acknowledged_batch(&mut self) -> Option<SentBatch> {
        self.send_window.pop_acknowledged_batch()
    }

    #[inline]
    pub fn pop_reordered_frame(&mut self) -> Option<Box<[u8]>> {
        self.reorder.pop_next()
    }

    /// Appends `fragment`. Returns the reassembled bytes if it `is_last`.
    pub fn add_fragment(
        &mut self,
        fragment: &[u8],
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Malformed> {
        self.fragments.extend_from_slice(fragment);
        if self.fragments.len() > MAX_BATCH_BYTES {
            return Err(Malformed::new("the length of a fragmented batch", self.fragments.len()));
        }
        Ok(is_last.then(|| std::mem::take(&mut self.fragments)))
    }

    /// Queues a request until its port is known. Returns false if the queue is full.
    pub(super) fn defer_request(&mut self, endpoint: EndpointRef, record: Record) -> bool {
        let has_space = self.deferred_requests.len() < MAX_DEFERRED_REQUESTS;
        if has_space {
            self.deferred_requests.push_back((endpoint, record));
        }
        has_space
    }

    pub fn deferred_request_count(&self) -> usize {
        self.deferred_requests.len()
    }

    pub fn pop_deferred_request(&mut self) -> Option<(EndpointRef, Record)> {
        self.deferred_requests.pop_front()
    }

    /// Counts a keepalive tick, and checks the timeouts of frames and of bulk writes.
    pub fn check_liveness(&mut self, context: &Context) -> Liveness {
        let settings = context.settings();
        let (probe_count, silence) =
            (self.health.silent_ticks, context.now() - self.activity.received_at);
        self.health.silent_ticks += 1;
        let interval = settings.get_tick_interval();
        // With a short tick interval, the probe count alone would fail a peer that is only slow.
        let timeout = (settings.keepalive * MAX_PROBES).min(settings.link_timeout / 2);
        let bulk_stall = interval * self.bulk_source.count_tick();
        if probe_count > 1 && silence > settings.link_timeout {
            Liveness::NodeTimedOut
        } else if probe_count >= MAX_PROBES && interval * probe_count >= timeout {
            let silence =
                humantime::format_duration(Duration::from_millis(silence.as_millis() as u64));
            Liveness::Stalled(format!("nothing has arrived for {silence}"))
        } else if bulk_stall >= timeout * self.health.bulk_timeout_factor {
            let stall = humantime::format_duration(bulk_stall);
            Liveness::Stalled(format!("no bulk data has reached the peer for {stall}"))
        } else if probe_count > 0 {
            self.ack.request_probe();
            Liveness::Probing
        } else {
            Liveness::Alive
        }
    }

    /// After `check_liveness`: whether a responsive peer has requested no write for so long that it
    /// would have repeated any that stalled on an earlier connection.
    pub fn is_bulk_source_idle(&self) -> bool {
        self.bulk_source.idle_ticks() >= MAX_PROBES && self.health.silent_ticks <= 2
    }

    pub fn begin_close(&mut self, context: &mut Context) {
        let deadline = context.now() + CLOSE_TIMEOUT;
        self.state = ConnectionState::Closing(deadline);
        context.set_timer(deadline, Timer::CloseTimeout(self.id));
    }

    pub fn cancel_close(&mut self, now: Instant) {
        (self.state, self.activity.used_at) = (ConnectionState::Open, now);
    }

    pub fn has_close_timed_out(&self, now: Instant) -> bool {
        matches!(self.state, ConnectionState::Closing(deadline) if deadline <= now)
    }

    /// Enters the dropped state, and describes what was in flight.
    pub(super) fn mark_dropped(&mut self) -> DroppedConnection {
        self.state = ConnectionState::Dropped;
        self.deferred_requests = VecDeque::new();
        DroppedConnection {
            trunk: self.trunk,
            is_graceful: false,
            has_stalled_frames: self.send_window.bytes_in_flight() > 0
                && !self.health.has_received_ack,
            abandoned_writes: self.bulk_source.list_posted_pairs(),
            expired_writes: Vec::new(),
            pull_progress: self.bulk_target.abort_pulls(),
        }
    }
}
