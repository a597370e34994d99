//! One simulated node: its service's engines and settings, and its part of each job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use trunkline_proto::address::Contact;
use trunkline_proto::grpc::ClientSettings;
use trunkline_proto::ids::{JobInstance, NodeId};
use trunkline_proto::shm::JobKind;

use super::super::fake_transport::{FakeTransport, NetworkProfile};
use super::super::stepped_engine::SteppedEngine;
use super::local_job::{AttachedProcess, LocalJob};
use super::trace::trace;
use crate::core::{EngineCommand, EngineEvent, Settings};

pub(super) const CHUNK_BYTES: u64 = 4096;
pub(super) const KEEPALIVE: Duration = Duration::from_millis(40);
/// A `link_timeout` or `restart_timeout` that outages often exceed.
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_millis(320);
/// One that no outage exceeds.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct SimulatedNode {
    id: NodeId,
    /// Empty while no service runs.
    engines: Vec<SteppedEngine>,
    is_stopped: bool,
    has_short_timeouts: bool,
    /// By the job's index in the simulation.
    jobs: BTreeMap<usize, LocalJob>,
    /// The indexes of the nodes to which an engine has requested a connection.
    requested_peers: BTreeSet<usize>,
    /// The journal's record of the trunks that were closed as idle.
    dormant_trunks: Vec<(NodeId, Contact)>,
}

impl SimulatedNode {
    pub(super) fn new(index: usize, has_short_timeouts: bool) -> Self {
        Self {
            id: NodeId(index as u64),
            engines: Vec::new(),
            is_stopped: false,
            has_short_timeouts,
            jobs: BTreeMap::new(),
            requested_peers: BTreeSet::new(),
            dormant_trunks: Vec::new(),
        }
    }

    pub(super) fn engines(&self) -> &[SteppedEngine] {
        &self.engines
    }

    pub(super) fn has_short_timeouts(&self) -> bool {
        self.has_short_timeouts
    }

    pub(super) fn is_running(&self) -> bool {
        !self.engines.is_empty() && !self.is_stopped
    }

    pub(super) fn set_stopped(&mut self, is_stopped: bool) {
        self.is_stopped = is_stopped && !self.engines.is_empty();
    }

    pub(super) fn get_job(&self, job_index: usize) -> Option<&LocalJob> {
        self.jobs.get(&job_index)
    }

    pub(super) fn requested_peers(&self) -> &BTreeSet<usize> {
        &self.requested_peers
    }

    fn choose_timeout(&self, random: &mut SmallRng) -> Duration {
        if self.has_short_timeouts && random.random_bool(0.7) {
            SHORT_TIMEOUT
        } else {
            LONG_TIMEOUT
        }
    }

    /// Starts a service with random settings, unless one exists.
    pub(super) fn start_service(
        &mut self,
        profile: &NetworkProfile,
        random: &mut SmallRng,
        now: Instant,
    ) {
        if !self.engines.is_empty() {
            return;
        }
        let settings = Settings {
            engines: *[1, 1, 2, 2, 3].choose(random).unwrap(),
            chunk_bytes: CHUNK_BYTES,
            chunks_in_flight: random.random_range(1..=4),
            window_bytes: 1 << random.random_range(13..18),
            link_timeout: self.choose_timeout(random),
            keepalive: KEEPALIVE,
            idle_timeout: Duration::from_millis(*[20, 200, 200].choose(random).unwrap()),
            fair_turns: random.random_bool(0.9),
            ..Settings::new(self.id, Contact::default())
        };
        for index in 0..settings.engines {
            let transport = FakeTransport::new(profile.clone(), random.random());
            let spin_step_count = random.random_range(1..8);
            self.engines.push(SteppedEngine::new(
                index,
                settings.clone(),
                transport,
                spin_step_count,
                now,
            ));
        }
        self.jobs.values().for_each(|job| job.handle_service_start(&mut self.engines));
        for (node, contact) in std::mem::take(&mut self.dormant_trunks) {
            self.send_trunk_command(node.0 as usize, EngineCommand::RequestTrunk { node, contact });
        }
    }

    pub(super) fn kill_service(&mut self) {
        for engine in self.engines.drain(..) {
            self.dormant_trunks.extend(engine.core.list_dormant_trunks());
        }
        self.is_stopped = false;
        self.requested_peers.clear();
        self.jobs.values_mut().for_each(LocalJob::handle_service_exit);
    }

    /// Sends `command` to the engine that owns the trunk to node `peer`, if a service exists.
    pub(super) fn send_trunk_command(&mut self, peer: usize, command: EngineCommand) {
        if let engine_count @ 1.. = self.engines.len() {
            self.engines[NodeId(peer as u64).engine(engine_count)].send_command(command);
        }
    }

    pub(super) fn add_connection(&mut self, peer: usize, command: EngineCommand) {
        self.requested_peers.remove(&peer);
        self.send_trunk_command(peer, command);
    }

    /// Attaches member `rank` of a job, with random client settings.
    pub(super) fn attach_process(
        &mut self,
        job_index: usize,
        kind: JobKind,
        rank: usize,
        random: &mut SmallRng,
    ) -> AttachedProcess {
        let settings = ClientSettings {
            eager_limit: *[0, 256, 1024, 1024, 4096, 16384].choose(random).unwrap(),
            chunk_size: CHUNK_BYTES as u32,
            chunks_in_flight: random.random_range(1..=8),
            fast_ring_threshold: *[1, 4, 16].choose(random).unwrap(),
            fast_ring_slots: *[4, 256].choose(random).unwrap(),
            fast_ring_peers: random.random_range(0..=2),
            unexpected_limit: *[4 << 10, 4 << 10, 16 << 20].choose(random).unwrap(),
            region_limit: 1 << 30,
            restart_timeout_ms: self.choose_timeout(random).as_millis() as u64,
            direct_connections: *[0, 1, 16].choose(random).unwrap(),
            ..ClientSettings::default()
        };
        let instance = JobInstance::new(random.random(), kind != JobKind::Open);
        let job =
            self.jobs.entry(job_index).or_insert_with(|| LocalJob::new(self.id, instance, kind));
        job.attach_process(&format!("job-{job_index}"), rank, settings, &mut self.engines)
    }

    /// Call this after an endpoint of the job has run.
    pub(super) fn poll_doorbells(&mut self, job_index: usize) {
        self.jobs[&job_index].poll_doorbells(&mut self.engines);
    }

    /// Runs the control plane and each engine once. Returns whether any had work.
    pub(super) fn run_step(&mut self, now: Instant) -> bool {
        if !self.is_running() {
            return false;
        }
        let mut has_run = false;
        for job in self.jobs.values_mut() {
            has_run |= job.serve_sessions(&mut self.engines);
        }
        for index in 0..self.engines.len() {
            has_run |= self.engines[index].run_step(now);
            for event in std::mem::take(&mut self.engines[index].events) {
                self.handle_engine_event(event);
            }
        }
        has_run
    }

    fn handle_engine_event(&mut self, event: EngineEvent) {
        trace!("node {}: {event:?}", self.id.0);
        match &event {
            EngineEvent::TrunkRequested { node, .. } => {
                self.requested_peers.insert(node.0 as usize);
            }
            EngineEvent::TrunkDropped { node, .. } => {
                self.requested_peers.remove(&(node.0 as usize));
            }
            EngineEvent::PortDrained { job, number } => {
                let job = self.jobs.values_mut().find(|local| local.instance() == *job).unwrap();
                job.handle_port_drained(*number, &mut self.engines);
            }
            EngineEvent::ConnectionFailed { reason, .. } => {
                assert!(!reason.contains("format"), "a valid frame was rejected: {event:?}");
            }
            EngineEvent::ClientMalformed { .. } | EngineEvent::MemoryFailed { .. } => {
                panic!("a valid client was rejected: {event:?}");
            }
            EngineEvent::AccessesEnded { .. }
            | EngineEvent::ConnectionClosed { .. }
            | EngineEvent::JobRemoved(_) => {}
        }
    }

    pub(super) fn get_next_deadline(&self) -> Option<Instant> {
        let deadlines = self.engines.iter().filter_map(|engine| engine.core.get_next_deadline());
        deadlines.min().filter(|_| self.is_running())
    }
}
