//! The simulated system: its nodes, network and jobs, and the virtual clock that drives them.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use trunkline::Address;
use trunkline::simulation::{get_time, set_virtual_time};
use trunkline_proto::shm::JobKind;

use super::super::fake_transport::NetworkProfile;
use super::direct::{DirectEndpoint, DirectModel};
use super::network::SimulatedNetwork;
use super::node::SimulatedNode;
use super::oracle::JobOracle;
use super::process::SimulatedProcess;
use super::script::Workload;
use super::trace::trace;

const STEP_DURATION: Duration = Duration::from_micros(20);

/// The index of a job, and of a member in it.
pub(super) type ProcessId = (usize, usize);

pub(super) struct SimulatedJob {
    pub(super) processes: Vec<SimulatedProcess>,
    pub(super) oracle: JobOracle,
    /// Whether it has a process on a node into which faults are injected.
    pub(super) is_exposed_to_faults: bool,
    direct_endpoints: Vec<DirectEndpoint>,
    /// By rank. Empty for an open job.
    rank_addresses: Vec<Address>,
    /// The nodes to which the placement has not been sent yet.
    unplaced_nodes: Vec<usize>,
    /// A rank of an earlier job.
    foreign_rank: Option<Address>,
}

impl SimulatedJob {
    pub(super) fn has_finished(&self) -> bool {
        self.processes.iter().all(SimulatedProcess::has_exited)
    }
}

pub(super) struct SimulatedSystem {
    random: SmallRng,
    origin: Instant,
    now: Instant,
    jobs: Vec<SimulatedJob>,
    nodes: Vec<SimulatedNode>,
    network: SimulatedNetwork,
    direct: DirectModel,
}

impl SimulatedSystem {
    /// Switches this thread to virtual time, and starts a service on each node.
    pub(super) fn new(nodes: Vec<SimulatedNode>, profile: NetworkProfile, seed: u64) -> Self {
        set_virtual_time(Some(Duration::ZERO));
        let (now, network) = (get_time(), SimulatedNetwork::new(profile));
        let mut random = SmallRng::seed_from_u64(seed);
        let direct = DirectModel::new(SmallRng::seed_from_u64(random.random()));
        let mut system =
            Self { random, origin: now, now, jobs: Vec::new(), nodes, network, direct };
        (0..system.nodes.len()).for_each(|node| system.start_service(node));
        system
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.now - self.origin
    }

    pub(super) fn jobs(&self) -> &[SimulatedJob] {
        &self.jobs
    }

    pub(super) fn nodes(&self) -> &[SimulatedNode] {
        &self.nodes
    }

    pub(super) fn node_mut(&mut self, node: usize) -> &mut SimulatedNode {
        &mut self.nodes[node]
    }

    pub(super) fn network(&self) -> &SimulatedNetwork {
        &self.network
    }

    pub(super) fn network_mut(&mut self) -> &mut SimulatedNetwork {
        &mut self.network
    }

    pub(super) fn direct(&self) -> &DirectModel {
        &self.direct
    }

    pub(super) fn direct_mut(&mut self) -> &mut DirectModel {
        &mut self.direct
    }

    pub(super) fn process_mut(&mut self, (job, member): ProcessId) -> &mut SimulatedProcess {
        &mut self.jobs[job].processes[member]
    }

    pub(super) fn list_processes(&self, node: usize) -> Vec<ProcessId> {
        let jobs = self.jobs.iter().enumerate();
        jobs.flat_map(|(job_index, job)| {
            let members = (0..job.processes.len()).map(move |member| (job_index, member));
            members.filter(move |&(_, member)| job.processes[member].node_index() == node)
        })
        .collect()
    }

    pub(super) fn kill_process(&mut self, (job, member): ProcessId) {
        let job = &mut self.jobs[job];
        job.processes[member].kill(&mut job.oracle);
    }

    pub(super) fn start_service(&mut self, node: usize) {
        self.nodes[node].start_service(self.network.profile(), &mut self.random, self.now);
    }

    /// Most peers get an error. The others must detect that their connection is dead.
    pub(super) fn kill_service(&mut self, node: usize) {
        self.nodes[node].kill_service();
        self.direct.handle_service_exit(node);
        for peer in 0..self.nodes.len() {
            if let Some(mut link) = self.network.lock_link(node, peer) {
                link.is_broken |= self.random.random_bool(0.8);
            }
        }
    }

    /// Starts a job with one member on each of `member_nodes`, whose services must be running.
    pub(super) fn add_job(
        &mut self,
        member_nodes: &[usize],
        is_ranked: bool,
        is_exposed_to_faults: bool,
    ) {
        let (job_index, member_count) = (self.jobs.len(), member_nodes.len());
        trace!("job {job_index}: nodes {member_nodes:?}, is_ranked {is_ranked}");
        let kind = if is_ranked { JobKind::Ranked(member_count as u32) } else { JobKind::Open };
        let workload = Workload::generate(member_count, is_ranked, &mut self.random);
        let (mut oracle, mut processes) =
            (JobOracle::new(job_index, workload.message_lengths), Vec::new());
        let mut direct_endpoints = Vec::new();
        for (member, (&node_index, script)) in member_nodes.iter().zip(workload.scripts).enumerate()
        {
            let node = &mut self.nodes[node_index];
            let attached = node.attach_process(job_index, kind, member, &mut self.random);
            oracle.add_member(attached.endpoint.address(), node.has_short_timeouts());
            direct_endpoints.push(DirectEndpoint {
                address: attached.endpoint.address(),
                session: attached.session.clone(),
                member: attached.member.clone(),
            });
            let random = SmallRng::seed_from_u64(self.random.random());
            processes.push(SimulatedProcess::new(attached, node_index, member, script, random));
        }
        let foreign_rank = self.jobs.iter().find_map(|job| job.rank_addresses.last().copied());
        let rank_addresses = if is_ranked { oracle.list_addresses() } else { Vec::new() };
        let is_delayed = |_: &usize| is_ranked && self.random.random_bool(0.3);
        let unplaced_nodes = (0..self.nodes.len()).filter(is_delayed).collect();
        self.jobs.push(SimulatedJob {
            processes,
            oracle,
            is_exposed_to_faults,
            direct_endpoints,
            rank_addresses,
            unplaced_nodes,
            foreign_rank,
        });
    }

    /// Lets the placement of every ranked job reach `node`.
    pub(super) fn release_placements(&mut self, node: usize) {
        self.jobs.iter_mut().for_each(|job| job.unplaced_nodes.retain(|&other| other != node));
    }

    /// Does what the bootstrap nodes do. Returns whether any job's state changed.
    fn publish_rank_states(&self) -> bool {
        let mut has_changed = false;
        let jobs = self.jobs.iter().enumerate();
        for (job_index, job) in jobs.filter(|(_, job)| !job.rank_addresses.is_empty()) {
            let running_nodes = self.nodes.iter().enumerate().filter(|(_, node)| node.is_running());
            let local_jobs =
                running_nodes.filter_map(|(index, node)| Some((index, node.get_job(job_index)?)));
            let failure = local_jobs.clone().find_map(|(_, local_job)| local_job.first_failure());
            for (_, local_job) in local_jobs.filter(|(node, _)| !job.unplaced_nodes.contains(node))
            {
                has_changed |= local_job.publish_placement(&job.rank_addresses);
                has_changed |= failure.is_some_and(|failure| local_job.publish_failure(failure));
            }
        }
        has_changed
    }

    /// Runs every process and service once. Returns whether any had work.
    pub(super) fn run_step(&mut self) -> bool {
        self.now += STEP_DURATION;
        set_virtual_time(Some(self.elapsed()));
        let mut has_run = self.publish_rank_states();
        for (job_index, job) in self.jobs.iter_mut().enumerate() {
            let is_active = job.processes.iter().any(SimulatedProcess::has_actions);
            self.direct.connect_pairs(&job.direct_endpoints, is_active, &self.nodes, &self.network);
            for process in &mut job.processes {
                if process.run_step(&mut job.oracle, job.foreign_rank, job.is_exposed_to_faults) {
                    // A sleep inside the library has advanced the clock for that process only.
                    set_virtual_time(Some(self.now - self.origin));
                    self.nodes[process.node_index()].poll_doorbells(job_index);
                    has_run = true;
                }
            }
        }
        self.nodes.iter_mut().for_each(|node| has_run |= node.run_step(self.now));
        has_run |= self.direct.run_step(&mut self.nodes, &self.network, self.now);
        self.network.check_credits();
        has_run | self.network.connect_requested_trunks(&mut self.nodes)
    }

    /// Runs until `is_done` or for `timeout`, and returns whether it is done. It skips the
    /// intervals in which everything sleeps.
    pub(super) fn run_until(&mut self, timeout: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + timeout;
        while !is_done(self) {
            if self.now >= end {
                return false;
            }
            if !self.run_step() {
                let processes = self.jobs.iter().flat_map(|job| &job.processes);
                let deadlines = processes
                    .filter_map(|process| process.get_next_deadline(self.now))
                    .chain(self.nodes.iter().filter_map(SimulatedNode::get_next_deadline))
                    .chain(self.direct.get_next_deadline());
                self.now = self.now.max(deadlines.fold(end, Instant::min));
            }
        }
        true
    }

    /// The state of each process of the jobs that have not finished.
    pub(super) fn describe_unfinished_jobs(&self) -> String {
        let jobs = self.jobs.iter().enumerate().filter(|(_, job)| !job.has_finished());
        jobs.flat_map(|(index, job)| {
            let states = job.processes.iter().map(|process| process.describe_state(&job.oracle));
            states.map(move |state| format!("\n  job {index}: {state}"))
        })
        .collect()
    }
}

impl Drop for SimulatedSystem {
    fn drop(&mut self) {
        set_virtual_time(None);
    }
}
