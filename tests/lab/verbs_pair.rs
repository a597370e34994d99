//! A pair of verbs transports in this process, which the test polls in place of an engine.

use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use trunkline_proto::grpc::RdmaLanes;
use trunkline_proto::ids::{AreaId, JobInstance};
use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{AreaTable, JobKind, Segment};
use trunkline_server::transport::verbs::{Adapters, Handshake, Lanes, Settings, Verbs};
use trunkline_server::transport::{
    Chunk, ChunkId, ConnectionId, EventSink, Lane, Route, Transport,
};
use trunkline_tests::WAIT_TIMEOUT;

/// The events that a transport has reported.
#[derive(Default)]
pub struct RecordedEvents {
    pub frames: Vec<(ConnectionId, Option<Lane>, Vec<u8>)>,
    pub received_chunks: Vec<ChunkId>,
    pub written_chunks: Vec<ChunkId>,
    pub errors: Vec<String>,
    pub closed_count: usize,
}

impl EventSink for RecordedEvents {
    fn on_frame(&mut self, connection: ConnectionId, lane: Option<Lane>, frame: &[u8]) {
        self.frames.push((connection, lane, frame.to_vec()));
    }

    fn on_chunk_received(&mut self, _: ConnectionId, chunk_id: ChunkId) {
        self.received_chunks.push(chunk_id);
    }

    fn on_write_completed(&mut self, _: ConnectionId, chunk_id: ChunkId) {
        self.written_chunks.push(chunk_id);
    }

    fn on_chunks_lost(&mut self, _: ConnectionId, _: u32, chunk_ids: &[ChunkId]) {
        self.errors.push(format!("chunks {chunk_ids:?} were lost"));
    }

    fn on_bulk_lane_count(&mut self, _: ConnectionId, _: usize) {}

    fn on_error(&mut self, _: ConnectionId, reason: String) {
        self.errors.push(reason);
    }

    fn on_closed(&mut self, _: ConnectionId) {
        self.closed_count += 1;
    }
}

pub struct VerbsEndpoint {
    pub adapters: Arc<Adapters>,
    pub verbs: Verbs,
    pub events: RecordedEvents,
    segment: Arc<Segment>,
}

impl VerbsEndpoint {
    pub fn new(settings: &Settings, budget_bytes: u64) -> Self {
        let (adapters, mut verbs) = Adapters::open(settings, budget_bytes, 1).unwrap();
        let segment = Arc::new(Segment::create(JobKind::Ranked(1)).unwrap());
        segment
            .areas()
            .add_file(AreaId(0), AreaTable::create_file(1 << 32).unwrap().into())
            .unwrap();
        Self { adapters, verbs: verbs.remove(0), events: RecordedEvents::default(), segment }
    }

    pub fn with_queues(text: &str) -> Self {
        Self::new(
            &Settings { receive_queues: text.parse().unwrap(), ..Settings::default() },
            64 << 20,
        )
    }

    pub fn add_connection(&mut self, connection: ConnectionId, lanes: Lanes) {
        self.verbs.add_connection(connection, Box::new(lanes)).unwrap();
    }

    pub fn poll(&mut self) -> bool {
        self.verbs.poll(Instant::now(), &mut self.events)
    }

    pub fn try_send(
        &mut self,
        connection: ConnectionId,
        lane: usize,
        frame: &[u8],
    ) -> Option<Route> {
        self.verbs.reserve(connection, frame.len())?[..frame.len()].copy_from_slice(frame);
        Some(self.verbs.send(connection, Lane(lane), frame.len()))
    }

    /// `len` bytes of one job's regions.
    pub fn map_chunk(&self, offset: u64, len: usize) -> Chunk {
        let (area, offset, page_offset) =
            (AreaId(0), REGIONS_START + offset, offset as usize % 4096);
        let pages =
            self.segment.areas().map(area, offset - page_offset as u64, page_offset + len).unwrap();
        let bytes = pages.project(|pages| pages.slice(page_offset, len));
        Chunk { job: JobInstance(1), uid: 0, area, offset, bytes, segment: self.segment.clone() }
    }

    pub fn get_pinned_bytes(&self, purpose: &str) -> u64 {
        let pinned_by_purpose = self.adapters.status().pinned_bytes;
        pinned_by_purpose
            .iter()
            .filter(|(name, _)| name.contains(purpose))
            .map(|(_, bytes)| bytes)
            .sum()
    }
}

/// Runs a handshake up to its probes. Returns both sides, and the initiator's routes.
pub fn exchange_routes(endpoints: &[VerbsEndpoint; 2]) -> ([Handshake; 2], RdmaLanes) {
    let [mut initiator, mut listener] =
        endpoints.each_ref().map(|it| it.adapters.begin_handshake(0));
    let routes =
        listener.answer_offer(&endpoints[0].adapters.create_offer(false).unwrap()).unwrap();
    let routes = initiator.accept_answer(&routes).unwrap();
    ([initiator, listener], routes)
}

pub fn run_handshake(endpoints: &[VerbsEndpoint; 2]) -> [Lanes; 2] {
    let ([mut initiator, mut listener], routes) = exchange_routes(endpoints);
    let frame_lanes = initiator.apply_verdict(&listener.probe_routes(&routes).unwrap()).unwrap();
    listener.connect_frame_lanes(&frame_lanes).unwrap();
    [initiator, listener].map(Handshake::into_lanes)
}

pub fn connect(endpoints: &mut [VerbsEndpoint; 2], connection: ConnectionId) {
    let lanes = run_handshake(endpoints);
    endpoints
        .iter_mut()
        .zip(lanes)
        .for_each(|(endpoint, lanes)| endpoint.add_connection(connection, lanes));
}

/// Busy-polls both endpoints until `attempt` returns `Some`.
#[track_caller]
pub fn spin_until_some<T>(
    endpoints: &mut [VerbsEndpoint; 2],
    mut attempt: impl FnMut(&mut [VerbsEndpoint; 2]) -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt(endpoints) {
            return result;
        }
        assert!(
            start.elapsed() < WAIT_TIMEOUT,
            "timed out; errors: {:?}",
            endpoints[0].events.errors
        );
        if !(endpoints[0].poll() | endpoints[1].poll()) {
            std::thread::yield_now();
        }
    }
}

/// Like `spin_until_some`, but both endpoints sleep when idle, so that a lost wake-up fails the
/// test.
#[track_caller]
pub fn wait_until_some<T>(
    endpoints: &mut [VerbsEndpoint; 2],
    mut attempt: impl FnMut(&mut [VerbsEndpoint; 2]) -> Option<T>,
) -> T {
    loop {
        let is_busy = endpoints[0].poll() | endpoints[1].poll();
        if let Some(result) = attempt(endpoints) {
            return result;
        }
        if !is_busy && endpoints[0].verbs.prepare_sleep() & endpoints[1].verbs.prepare_sleep() {
            let descriptors =
                endpoints.each_ref().map(|endpoint| endpoint.verbs.descriptor().unwrap());
            let mut descriptors =
                descriptors.each_ref().map(|descriptor| PollFd::new(descriptor, PollFlags::IN));
            let timeout = Timespec::try_from(WAIT_TIMEOUT / 4).unwrap();
            assert!(
                poll(&mut descriptors, Some(&timeout)).unwrap() > 0,
                "nothing woke the transports"
            );
            endpoints.iter_mut().for_each(|endpoint| endpoint.verbs.finish_sleep());
        }
    }
}

#[track_caller]
pub fn poll_endpoints_until(
    endpoints: &mut [VerbsEndpoint; 2],
    condition: impl Fn(&[VerbsEndpoint; 2]) -> bool,
) {
    wait_until_some(endpoints, |endpoints| condition(endpoints).then_some(()));
}
