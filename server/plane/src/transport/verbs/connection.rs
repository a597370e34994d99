//! The state of one RDMA connection, and the decoding of what it receives.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use trunkline_proto::Malformed;

use super::cache::PinHandle;
use super::eager::{self, EagerReader, EagerWriter, PromotionPolicy};
use super::lane::RdmaLane;
use super::messages::{ControlMessage, SendKind};
use super::path::Path;
use super::rail_scheduler::{RailScheduler, SpeedMeter};
use super::rails::{BulkLaneId, BulkLaneState};
use super::sys::{Completion, RegisteredBuffer};
use crate::transport::{ChunkId, ConnectionId, EventSink, Lane};

/// The limit on frames buffered during the handshake. A correct peer sends only a few.
const MAX_HANDSHAKE_FRAMES: usize = 1024;

/// Identifies a connection from the start of its handshake. Serials are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionSerial(pub u64);

/// The lifecycle of a connection, in order.
pub enum RdmaState {
    /// The handshake is in progress. Holds the frames that the peer has already sent.
    Connecting(Vec<(Lane, Box<[u8]>)>),
    /// The core has added it, but the buffered frames are not yet delivered.
    Added(ConnectionId, Vec<(Lane, Box<[u8]>)>),
    Open(ConnectionId),
    /// Its failure has been reported to the core.
    Failed,
    /// Its lanes are being closed. The id is `None` if the core never added it.
    Closing(Option<ConnectionId>),
}

/// The work that remains for a receive once its buffer is free.
pub enum ReceiveEvent {
    None,
    /// A frame was delivered. It is small if it would have fitted in an eager RDMA slot.
    Frame {
        is_small: bool,
    },
    Control(ControlMessage),
}

/// A local ring that the peer may write to.
pub struct AssignedRing {
    pub buffer: RegisteredBuffer,
    pub is_revoked: bool,
    /// The ring table's small-frame count when the ring last delivered a frame.
    pub last_used_at: u64,
}

/// A connection's eager RDMA state, for both directions.
pub struct EagerState {
    pub writer: EagerWriter,
    pub reader: EagerReader,
    pub peer_accepts_ring: bool,
    pub promotion: PromotionPolicy,
    pub ring: Option<AssignedRing>,
}

pub struct BulkLane {
    pub lane: RdmaLane,
    pub state: Arc<BulkLaneState>,
    pub meter: SpeedMeter,
}

/// A chunk that the peer may write.
pub struct GrantedChunk {
    pub pin: PinHandle,
    pub lane_id: BulkLaneId,
    pub len: usize,
}

pub struct RdmaConnection {
    pub serial: ConnectionSerial,
    pub state: RdmaState,
    /// Empty at the start of the handshake, and once it is closing.
    pub frame_lanes: Vec<RdmaLane>,
    pub frame_path: Option<Box<Path>>,
    /// The id of the adapter that carries its frames.
    pub frame_device: usize,
    pub bulk_lanes: Vec<BulkLane>,
    /// Has those of the bulk lanes that are active.
    pub scheduler: RailScheduler,
    /// The number of active bulk lanes that the core knows.
    pub reported_lane_count: usize,
    /// Its groups of lanes that are being closed.
    pub closing_group_count: usize,
    /// The reason for the connection's failure, if it has failed.
    pub failure: Option<String>,
    /// The number of send buffers of each size that its work requests hold.
    pub send_buffers: [usize; 2],
    pub grants: FxHashMap<ChunkId, GrantedChunk>,
    /// Writes that the core has made on closed lanes. They complete at the next poll.
    pub skipped_writes: Vec<ChunkId>,
    /// Control messages that wait for a send buffer, a send queue entry or the handshake's end.
    pub control_queue: VecDeque<ControlMessage>,
    pub eager: EagerState,
}

impl RdmaConnection {
    pub fn new(serial: ConnectionSerial, eager_rdma_threshold: u32) -> Self {
        Self {
            serial,
            state: RdmaState::Connecting(Vec::new()),
            frame_lanes: Vec::new(),
            frame_path: None,
            frame_device: 0,
            bulk_lanes: Vec::new(),
            scheduler: RailScheduler::default(),
            reported_lane_count: 1,
            closing_group_count: 0,
            failure: None,
            send_buffers: [0; 2],
            grants: FxHashMap::default(),
            skipped_writes: Vec::new(),
            control_queue: VecDeque::new(),
            eager: EagerState {
                writer: EagerWriter::default(),
                reader: EagerReader::default(),
                peer_accepts_ring: false,
                promotion: PromotionPolicy::new(eager_rdma_threshold),
                ring: None,
            },
        }
    }

    #[inline]
    pub fn is_healthy(&self) -> bool {
        self.failure.is_none()
    }

    /// Its id, while events may be reported for it.
    #[inline]
    pub fn get_open_id(&self) -> Option<ConnectionId> {
        match self.state {
            RdmaState::Open(id) if self.is_healthy() => Some(id),
            _ => None,
        }
    }

    pub fn find_bulk_lane(&mut self, id: BulkLaneId) -> Option<&mut BulkLane> {
        self.bulk_lanes.iter_mut().find(|lane| lane.state.id == id)
    }

    /// Handles a send that has arrived in `buffer` on frame lane `lane`. A frame is delivered to
    /// `sink`, and anything else is copied into the returned event.
    #[inline]
    pub fn handle_send(
        &mut self,
        lane: usize,
        completion: &Completion,
        buffer: Option<&[u8]>,
        sink: &mut dyn EventSink,
    ) -> Result<ReceiveEvent, Malformed> {
        if !self.is_healthy() {
            return Ok(ReceiveEvent::None);
        }
        let len = completion.len();
        let body = buffer.and_then(|buffer| buffer.get(..len)).zip(completion.get_immediate());
        let (body, immediate) =
            body.ok_or(Malformed::new("the length of a send without a buffer or a kind", len))?;
        let (kind, consumed_count) = SendKind::parse(immediate)?;
        self.eager.writer.apply_credit(consumed_count);
        match (&mut self.state, kind) {
            (RdmaState::Open(id), SendKind::Frame) => {
                sink.on_frame(*id, Some(Lane(lane)), body);
                Ok(ReceiveEvent::Frame { is_small: len <= eager::MAX_FRAME_BYTES })
            }
            (RdmaState::Connecting(frames) | RdmaState::Added(_, frames), SendKind::Frame)
                if frames.len() < MAX_HANDSHAKE_FRAMES =>
            {
                frames.push((Lane(lane), body.into()));
                Ok(ReceiveEvent::Frame { is_small: false })
            }
            (_, SendKind::Frame) => Err(Malformed::new("the length of an early frame", len)),
            _ => Ok(ReceiveEvent::Control(ControlMessage { kind, lane, body: body.into() })),
        }
    }
}
