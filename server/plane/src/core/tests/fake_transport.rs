//! An in-memory transport with the behaviours that verbs permits: lanes are reordered against each
//! other, receive buffers run out, registration is delayed, bulk lanes are replaced, and closing
//! takes several polls.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use trunkline_proto::address::Contact;
use trunkline_proto::ids::NodeId;

use crate::core::{EngineCommand, NewConnection};
use crate::transport::{
    Chunk, ChunkId, ConnectionId, EventSink, Grant, Lane, MAX_LANES, PinError, ReceiveBuffers,
    Route, SocketCounts, Transport, TransportKind,
};

/// How often a link's bulk lane is replaced at most, in each direction.
const MAX_LOST_LANES: u32 = 16;

/// The parameters of the fake network.
#[derive(Clone)]
pub(super) struct NetworkProfile {
    /// The maximum frame size of each lane.
    pub(super) frame_bytes: Vec<usize>,
    pub(super) buffers: ReceiveBuffers,
    /// The probability that a lane is skipped in a poll, and that calls fail until the next poll.
    pub(super) delay_probability: f64,
    /// The bytes after which a lane delivers no further frame in one poll.
    pub(super) bytes_per_poll: usize,
    /// The time that each frame and chunk takes to reach the peer.
    pub(super) latency: Duration,
    /// Whether links behave as zero-copy TCP sockets: a chunk's source is read only when the chunk
    /// is delivered, and what was sent before a link broke is still delivered.
    pub(super) has_socket_buffers: bool,
}

impl NetworkProfile {
    /// Two lanes that never delay anything.
    pub(super) fn without_delays() -> Self {
        Self {
            frame_bytes: vec![4096, 65536],
            buffers: ReceiveBuffers::Shared(64),
            delay_probability: 0.0,
            bytes_per_poll: usize::MAX,
            latency: Duration::ZERO,
            has_socket_buffers: false,
        }
    }

    /// Three lanes with small frames, few receive buffers and random delays.
    pub(super) fn with_reordering() -> Self {
        Self {
            frame_bytes: vec![64, 1024, 12288],
            buffers: ReceiveBuffers::Shared(8),
            delay_probability: 0.3,
            bytes_per_poll: usize::MAX,
            latency: Duration::ZERO,
            has_socket_buffers: false,
        }
    }

    /// The command that gives an engine `side` of `link`, which leads to node `peer`.
    pub(super) fn build_connection(
        &self,
        (link, side): LinkEnd,
        peer: usize,
        epoch: u64,
        chunk_bytes: u64,
    ) -> EngineCommand {
        EngineCommand::AddConnection(NewConnection {
            node: NodeId(peer as u64),
            contact: Contact::default(),
            incarnation: 1,
            epoch,
            transport: TransportKind::Rdma,
            lanes: Box::new((link, side)),
            frame_bytes: self.frame_bytes.clone(),
            chunk_bytes,
        })
    }
}

enum ChunkData {
    Copied(Vec<u8>),
    Referenced(Vec<Chunk>),
}

impl ChunkData {
    fn into_bytes(self) -> Vec<u8> {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Referenced(source) => {
                let mut bytes = Vec::new();
                source.iter().for_each(|chunk| chunk.bytes.append_to(&mut bytes));
                bytes
            }
        }
    }
}

/// What is in flight to one side of a link.
#[derive(Default)]
pub(super) struct LinkDirection {
    pub(super) lanes: [VecDeque<Vec<u8>>; MAX_LANES],
    chunks: VecDeque<(ChunkId, ChunkData)>,
    /// The number of frames that have been sent on each lane.
    pub(super) frame_counts: [u64; MAX_LANES],
    /// A lane that delivers no frames, as when its receive queue is empty.
    pub(super) stalled_lane: Option<usize>,
    pub(super) is_bulk_stalled: bool,
    /// The id of the one bulk lane that is open.
    bulk_lane: u32,
}

impl LinkDirection {
    pub(super) fn has_chunks(&self) -> bool {
        !self.chunks.is_empty()
    }

    fn has_deliverable_data(&self) -> bool {
        let is_ready = |lane| self.stalled_lane != Some(lane) && !self.lanes[lane].is_empty();
        !self.is_bulk_stalled && !self.chunks.is_empty() || (0..MAX_LANES).any(is_ready)
    }
}

/// The lanes of one connection.
#[derive(Default)]
pub(super) struct FakeLink {
    /// By receiving side.
    pub(super) directions: [LinkDirection; 2],
    /// Whether both sides get an error.
    pub(super) is_broken: bool,
    /// Whether it delivers nothing, and reports no error either.
    pub(super) is_blackholed: bool,
    /// The calls of `read_socket_counts` on either side.
    pub(super) socket_read_count: usize,
}

/// A link, and the index of one of its sides.
pub(super) type LinkEnd = (Arc<Mutex<FakeLink>>, usize);

enum Packet {
    Frame(Lane, Vec<u8>),
    Chunk(ChunkId, ChunkData),
}

fn deliver_packet((link, side): &LinkEnd, packet: Packet) {
    let outgoing = &mut link.lock().unwrap().directions[1 - side];
    match packet {
        Packet::Frame(lane, frame) => {
            outgoing.lanes[lane.0].push_back(frame);
            outgoing.frame_counts[lane.0] += 1;
        }
        Packet::Chunk(chunk_id, bytes) => outgoing.chunks.push_back((chunk_id, bytes)),
    }
}

struct FakeConnection {
    end: LinkEnd,
    granted_chunks: BTreeMap<ChunkId, Chunk>,
    completed_writes: Vec<ChunkId>,
    polls_until_closed: Option<u32>,
}

pub(super) struct FakeTransport {
    profile: NetworkProfile,
    random: SmallRng,
    connections: BTreeMap<ConnectionId, FakeConnection>,
    send_buffer: Vec<u8>,
    /// Whether a call has failed with `Retry` since the last poll.
    has_pending_retry: bool,
    /// Whether every call fails with `Retry` until the next poll.
    is_full: bool,
    last_poll: Option<Instant>,
    /// Packets that wait for the profile's latency, each with its time of arrival.
    delayed_packets: VecDeque<(Instant, LinkEnd, Packet)>,
}

impl FakeTransport {
    pub(super) fn new(profile: NetworkProfile, seed: u64) -> Self {
        Self {
            profile,
            random: SmallRng::seed_from_u64(seed),
            connections: BTreeMap::new(),
            send_buffer: Vec::new(),
            has_pending_retry: false,
            is_full: false,
            last_poll: None,
            delayed_packets: VecDeque::new(),
        }
    }

    fn send_packet(&mut self, id: ConnectionId, packet: Packet) {
        let (end, latency) = (&self.connections[&id].end, self.profile.latency);
        match self.last_poll.filter(|_| !latency.is_zero()) {
            Some(now) => self.delayed_packets.push_back((now + latency, end.clone(), packet)),
            None => deliver_packet(end, packet),
        }
    }

    fn inject_retry(&mut self) -> Result<(), PinError> {
        let must_retry =
            self.is_full || self.random.random_bool(self.profile.delay_probability / 10.0);
        self.has_pending_retry |= must_retry;
        if must_retry { Err(PinError::Retry) } else { Ok(()) }
    }

    fn get_open_connection(&mut self, id: ConnectionId) -> &mut FakeConnection {
        let connection = self.connections.get_mut(&id);
        connection
            .filter(|connection| connection.polls_until_closed.is_none())
            .unwrap_or_else(|| panic!("{id:?} is not open"))
    }
}

impl Transport for FakeTransport {
    fn kind(&self) -> TransportKind {
        TransportKind::Rdma
    }

    fn add_connection(
        &mut self,
        id: ConnectionId,
        lanes: Box<dyn Any + Send>,
    ) -> Result<(), String> {
        let connection = FakeConnection {
            end: *lanes.downcast().unwrap(),
            granted_chunks: BTreeMap::new(),
            completed_writes: Vec::new(),
            polls_until_closed: None,
        };
        assert!(self.connections.insert(id, connection).is_none());
        Ok(())
    }

    fn close(&mut self, id: ConnectionId) {
        self.inject_failure(id);
        self.get_open_connection(id).polls_until_closed = Some(self.random.random_range(1..=8));
    }

    fn inject_failure(&mut self, id: ConnectionId) {
        self.get_open_connection(id).end.0.lock().unwrap().is_broken = true;
    }

    fn read_socket_counts(&self, id: ConnectionId) -> Option<SocketCounts> {
        self.connections[&id].end.0.lock().unwrap().socket_read_count += 1;
        None
    }

    fn poll(&mut self, now: Instant, sink: &mut dyn EventSink) -> bool {
        self.last_poll = Some(now);
        let due_count = self.delayed_packets.partition_point(|(arrival, ..)| *arrival <= now);
        for (_, end, packet) in self.delayed_packets.drain(..due_count) {
            deliver_packet(&end, packet);
        }
        let has_events = !self.prepare_sleep();
        let NetworkProfile { delay_probability, bytes_per_poll, has_socket_buffers, .. } =
            self.profile;
        self.has_pending_retry = false;
        self.is_full = self.random.random_bool(delay_probability);
        self.connections.retain(|&id, connection| {
            let (mut link, side) = (connection.end.0.lock().unwrap(), connection.end.1);
            if let Some(poll_count) = &mut connection.polls_until_closed {
                // The peer's writes still reach memory until the connection has closed.
                for (chunk_id, data) in link.directions[side].chunks.drain(..) {
                    connection.granted_chunks[&chunk_id].bytes.write(0, &data.into_bytes());
                }
                *poll_count -= 1;
                if *poll_count == 0 {
                    sink.on_closed(id);
                }
                return *poll_count > 0;
            }
            if link.is_blackholed {
                return true;
            }
            if link.is_broken
                && !(has_socket_buffers && link.directions[side].has_deliverable_data())
            {
                sink.on_error(id, "the link is broken".into());
                return true;
            }
            let incoming = &mut link.directions[side];
            for (lane, frames) in incoming.lanes.iter_mut().enumerate() {
                let mut delivered_bytes = 0;
                while delivered_bytes < bytes_per_poll
                    && incoming.stalled_lane != Some(lane)
                    && !frames.is_empty()
                    && !self.random.random_bool(delay_probability)
                {
                    let frame = frames.pop_front().unwrap();
                    delivered_bytes += frame.len();
                    sink.on_frame(id, Some(Lane(lane)), &frame);
                }
            }
            if !connection.granted_chunks.is_empty()
                && incoming.bulk_lane < MAX_LOST_LANES
                && self.profile.latency.is_zero()
                && self.random.random_bool(delay_probability / 10.0)
            {
                // Writes that were in flight reach memory only in part.
                for (chunk_id, _) in incoming.chunks.drain(..) {
                    connection.granted_chunks[&chunk_id].bytes.write(0, &[0xee]);
                }
                let chunk_ids =
                    Vec::from_iter(std::mem::take(&mut connection.granted_chunks).into_keys());
                sink.on_chunks_lost(id, incoming.bulk_lane, &chunk_ids);
                incoming.bulk_lane += 1;
            }
            if !self.random.random_bool(delay_probability)
                && !incoming.is_bulk_stalled
                && let Some((chunk_id, data)) = incoming.chunks.pop_front()
            {
                let (chunk, bytes) =
                    (connection.granted_chunks.remove(&chunk_id), data.into_bytes());
                let target = chunk.expect("only granted memory is written").bytes;
                assert_eq!(target.len(), bytes.len());
                target.write(0, &bytes);
                sink.on_chunk_received(id, chunk_id);
            }
            if !self.random.random_bool(delay_probability) {
                for chunk_id in connection.completed_writes.drain(..) {
                    sink.on_write_completed(id, chunk_id);
                }
            }
            true
        });
        has_events
    }

    fn get_receive_buffers(&self, _id: ConnectionId, _lane: Lane) -> ReceiveBuffers {
        self.profile.buffers
    }

    fn reserve(&mut self, id: ConnectionId, len: usize) -> Option<&mut [u8]> {
        self.get_open_connection(id);
        self.inject_retry().ok()?;
        self.send_buffer.resize(len, 0);
        Some(&mut self.send_buffer)
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, len: usize) -> Route {
        assert!(len <= self.profile.frame_bytes[lane.0]);
        if !self.connections[&id].end.0.lock().unwrap().is_broken {
            self.send_packet(id, Packet::Frame(lane, self.send_buffer[..len].to_vec()));
        }
        Route::ReceiveQueue
    }

    fn grant(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        target: &Chunk,
    ) -> Result<Grant, PinError> {
        self.inject_retry()?;
        let FakeConnection { granted_chunks, end: (link, side), .. } = self.get_open_connection(id);
        assert!(granted_chunks.insert(chunk_id, target.clone()).is_none());
        Ok(Grant {
            bulk_lane: link.lock().unwrap().directions[*side].bulk_lane,
            ..Grant::default()
        })
    }

    fn revoke_grant(&mut self, id: ConnectionId, chunk_id: ChunkId) {
        let FakeConnection { granted_chunks, end: (link, side), .. } = self.get_open_connection(id);
        let has_lost_chunks = link.lock().unwrap().directions[*side].bulk_lane > 0;
        let is_granted = granted_chunks.remove(&chunk_id).is_some();
        assert!(is_granted || has_lost_chunks, "only a granted chunk is revoked");
    }

    fn write(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        grant: Grant,
        source: &[Chunk],
    ) -> Result<(), PinError> {
        self.inject_retry()?;
        let mut data = ChunkData::Referenced(source.to_vec());
        if !self.profile.has_socket_buffers {
            data = ChunkData::Copied(data.into_bytes());
        }
        let FakeConnection { completed_writes, end: (link, side), .. } =
            self.get_open_connection(id);
        completed_writes.push(chunk_id);
        if link.lock().unwrap().directions[1 - *side].bulk_lane == grant.bulk_lane {
            self.send_packet(id, Packet::Chunk(chunk_id, data));
        }
        Ok(())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn prepare_sleep(&mut self) -> bool {
        !self.has_pending_retry
            && self.delayed_packets.is_empty()
            && self.connections.values().all(|connection| {
                let link = connection.end.0.lock().unwrap();
                let has_events = link.is_broken
                    || link.directions[connection.end.1].has_deliverable_data()
                    || !connection.completed_writes.is_empty();
                connection.polls_until_closed.is_none() && (link.is_blackholed || !has_events)
            })
    }
}
