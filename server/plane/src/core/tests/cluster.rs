//! The fixture of the core's unit tests: one engine on each of several nodes, raw clients, virtual
//! time, and a control plane that only connects trunks.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use trunkline_proto::address::Contact;
use trunkline_proto::ids::{FlowId, JobInstance, NodeId};
use trunkline_proto::shm::{Ending, JobKind, Segment};

use super::fake_transport::{FakeLink, FakeTransport, NetworkProfile};
use super::raw_client::{REGION_BYTES, RawClient};
use super::stepped_engine::SteppedEngine;
use crate::core::{EngineCommand, EngineEvent, JobReport, NewJob, Settings, Share, TrunkCounts};

const STEP_DURATION: Duration = Duration::from_micros(5);
const SPIN_STEP_COUNT: u32 = 20;
const MAX_STEP_COUNT: u32 = 400_000;
/// Shorter than the keepalive interval, so that no keepalive hides a lost wake-up.
const RUN_TIMEOUT: Duration = Duration::from_millis(900);
pub(super) const CHUNK_BYTES: usize = 64 << 10;
pub(super) const UID: u32 = 1000;

pub(super) struct TestCluster {
    pub(super) now: Instant,
    pub(super) nodes: Vec<SteppedEngine>,
    pub(super) clients: Vec<RawClient>,
    /// The latest link between each pair of nodes. The lower index is first, and has side 0.
    pub(super) links: BTreeMap<(usize, usize), Arc<Mutex<FakeLink>>>,
    /// Whether requested connections are established.
    pub(super) can_connect: bool,
    profile: NetworkProfile,
    requested_links: BTreeSet<(usize, usize)>,
    /// The node and the job of each doorbell that a client has written to.
    signalled_doorbells: Rc<RefCell<Vec<(usize, JobInstance)>>>,
    last_epoch: u64,
    job_count: u64,
}

impl TestCluster {
    pub(super) fn new(node_count: usize, profile: NetworkProfile, seed: u64) -> Self {
        Self::with_settings(node_count, profile, seed, |_| {})
    }

    pub(super) fn with_settings(
        node_count: usize,
        profile: NetworkProfile,
        seed: u64,
        adjust_settings: impl Fn(&mut Settings),
    ) -> Self {
        let now = Instant::now();
        let create_engine = |index| {
            let mut settings = Settings::new(NodeId(index), Contact::default());
            settings.chunk_bytes = CHUNK_BYTES as u64;
            adjust_settings(&mut settings);
            let transport = FakeTransport::new(profile.clone(), seed << 8 | index);
            SteppedEngine::new(0, settings, transport, SPIN_STEP_COUNT, now)
        };
        Self {
            now,
            nodes: (0..node_count as u64).map(create_engine).collect(),
            clients: Vec::new(),
            links: BTreeMap::new(),
            can_connect: true,
            profile,
            requested_links: BTreeSet::new(),
            signalled_doorbells: Rc::default(),
            last_epoch: 0,
            job_count: 0,
        }
    }

    /// Two nodes, client 0 on node 0 and client 1 on node 1, and the id of each one's flow.
    pub(super) fn with_pair(profile: NetworkProfile, seed: u64) -> (Self, FlowId) {
        let mut cluster = Self::new(2, profile, seed);
        let (_, _, flow) = cluster.add_pair();
        (cluster, flow)
    }

    /// Adds a client on node 0 and one on node 1, each with the returned flow to the other.
    pub(super) fn add_pair(&mut self) -> (usize, usize, FlowId) {
        let (first_client, second_client) = (self.attach_client(0), self.attach_client(1));
        self.open_flow(first_client, second_client);
        (first_client, second_client, self.open_flow(second_client, first_client))
    }

    pub(super) fn send_command(&mut self, node: usize, command: EngineCommand) {
        self.nodes[node].send_command(command);
    }

    /// Creates a client in a new job, without adding either to the engine.
    pub(super) fn create_client(&mut self, node: usize, uid: u32) -> usize {
        self.job_count += 1;
        let segment = Arc::new(Segment::create(JobKind::Ranked(2)).unwrap());
        let (instance, doorbells) = (JobInstance(self.job_count), self.signalled_doorbells.clone());
        let job = NewJob { job: instance, segment, uid, share: Share::default() };
        let signal_doorbell = Box::new(move || doorbells.borrow_mut().push((node, instance)));
        self.clients.push(RawClient::new(NodeId(node as u64), &job, signal_doorbell));
        self.clients.len() - 1
    }

    /// Adds the job and the port of `client` to its engine.
    pub(super) fn add_port(&mut self, client: usize) {
        let node = self.get_node_index(client);
        self.send_command(node, EngineCommand::AddJob(self.clients[client].job.clone()));
        self.send_command(node, EngineCommand::AddPort(self.clients[client].port.clone()));
    }

    pub(super) fn attach_client(&mut self, node: usize) -> usize {
        let client = self.create_client(node, UID);
        self.clients[client].allocate_pages(REGION_BYTES);
        self.add_port(client);
        client
    }

    /// Replaces a node's engine with a new one. Its links are not told.
    pub(super) fn restart_node(&mut self, node: usize) {
        let settings = self.nodes[node].core.settings().clone();
        let transport = FakeTransport::new(self.profile.clone(), 0);
        self.nodes[node] = SteppedEngine::new(0, settings, transport, SPIN_STEP_COUNT, self.now);
    }

    pub(super) fn get_node_index(&self, client: usize) -> usize {
        self.clients[client].address.id().node.0 as usize
    }

    pub(super) fn open_flow(&mut self, from: usize, to: usize) -> FlowId {
        let address = self.clients[to].address;
        self.clients[from].open_flow(address)
    }

    pub(super) fn end_port(&mut self, client: usize, ending: Ending) {
        let id = self.clients[client].address.id();
        let command = EngineCommand::EndPort { job: id.job, number: id.number, ending };
        self.send_command(self.get_node_index(client), command);
    }

    pub(super) fn has_drained(&self, client: usize) -> bool {
        let id = self.clients[client].address.id();
        let event = EngineEvent::PortDrained { job: id.job, number: id.number };
        self.nodes[self.get_node_index(client)].events.contains(&event)
    }

    pub(super) fn count_received_messages(&self, from: usize, to: usize) -> u32 {
        self.clients[to].count_received_from(self.clients[from].address)
    }

    pub(super) fn get_job_report(&self, client: usize) -> JobReport {
        let jobs = self.nodes[self.get_node_index(client)].core.take_snapshot().jobs;
        jobs.into_iter().find(|report| report.job == self.clients[client].job.job).unwrap()
    }

    pub(super) fn get_trunk_totals(&self, node: usize) -> TrunkCounts {
        self.nodes[node].core.take_snapshot().totals
    }

    /// The link between nodes 0 and 1.
    pub(super) fn lock_link(&self) -> MutexGuard<'_, FakeLink> {
        self.links[&(0, 1)].lock().unwrap()
    }

    fn connect_nodes(&mut self, low_node: usize, high_node: usize) {
        let link = Arc::<Mutex<FakeLink>>::default();
        self.last_epoch += 1;
        for (side_index, (node, peer)) in
            [(low_node, high_node), (high_node, low_node)].into_iter().enumerate()
        {
            let (end, epoch) = ((link.clone(), side_index), self.last_epoch);
            let command = self.profile.build_connection(end, peer, epoch, CHUNK_BYTES as u64);
            self.send_command(node, command);
        }
        self.links.insert((low_node, high_node), link);
    }

    pub(super) fn run_step(&mut self) {
        self.now += STEP_DURATION;
        self.clients.iter_mut().for_each(RawClient::poll_port);
        for (node, job) in self.signalled_doorbells.take() {
            self.nodes[node].signal_doorbell(job);
        }
        for (index, node) in self.nodes.iter_mut().enumerate() {
            let old_event_count = node.events.len();
            node.run_step(self.now);
            for event in &node.events[old_event_count..] {
                if let EngineEvent::TrunkRequested { node: NodeId(peer), .. } = *event {
                    let peer = peer as usize;
                    self.requested_links.insert((index.min(peer), index.max(peer)));
                }
            }
        }
        if self.can_connect {
            for (low_node, high_node) in std::mem::take(&mut self.requested_links) {
                if high_node < self.nodes.len() {
                    self.connect_nodes(low_node, high_node);
                }
            }
        }
    }

    /// Runs steps until `is_done`, and panics after `RUN_TIMEOUT`.
    #[track_caller]
    pub(super) fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = self.now;
        while !is_done(self) {
            assert!(self.now - start < RUN_TIMEOUT, "the condition is false after {RUN_TIMEOUT:?}");
            self.run_step();
        }
    }

    /// Runs for `duration`, and skips the intervals in which every engine sleeps.
    pub(super) fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        for _ in 0..MAX_STEP_COUNT {
            self.run_step();
            self.run_step();
            if self.nodes.iter_mut().all(|node| !node.is_runnable(self.now)) {
                let deadlines = self.nodes.iter().filter_map(|node| node.core.get_next_deadline());
                self.now = self.now.max(deadlines.fold(end, Instant::min));
            }
            if self.now >= end {
                return;
            }
        }
        panic!("{duration:?} took more than {MAX_STEP_COUNT} iterations: an engine never sleeps");
    }
}
