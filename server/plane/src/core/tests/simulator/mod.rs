//! The seeded simulator: the production client and the production core on several nodes, under a
//! random workload and random faults. The control plane and the network are models.
//!
//! It runs on one thread under virtual time, so a seed determines the whole run. A run injects
//! faults into some of the nodes. The jobs on the other nodes must finish while those faults
//! persist. After the repair all jobs must finish, and the cores must free all that they hold.
//!
//! `SEEDS=FIRST..END` selects the seeds, and `SIMULATOR_TRACE=1` prints every fault and result.
//!
//! | File | Owns |
//! |---|---|
//! | `script` | The workload. A new operation is an `Action` there, which `program` starts |
//! | `program`, `process` | The calls of the client library, and when they are made |
//! | `oracle` | The expected data, and which errors a fault justifies |
//! | `node`, `local_job`, `session` | The service's settings, and the model of its control plane |
//! | `network`, `faults` | The links, and what is injected |
//! | `direct` | The sockets of direct connections, and when they are offered and reset |
//! | `system` | All of the above, and the clock |

mod direct;
mod faults;
mod local_job;
mod network;
mod node;
mod oracle;
mod process;
mod program;
mod script;
mod session;
mod system;
mod trace;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use trunkline_proto::limits::READ_LEASE;
use trunkline_proto::shm::Protocol;

use self::faults::{Fault, choose_delay};
use self::node::{LONG_TIMEOUT, SHORT_TIMEOUT, SimulatedNode};
use self::system::{SimulatedJob, SimulatedSystem};
use super::fake_transport::NetworkProfile;
use crate::core::ResourceCounts;
use crate::transport::ReceiveBuffers;

const DEFAULT_SEEDS: Range<u64> = 0..2000;
const ROUND_COUNT: u32 = 100;
const STATE_SEARCH_STEP_COUNT: u32 = 60;
const MAX_MEMBER_COUNT: usize = 4;
/// No delay starts after this time. With `HEALTHY_JOB_TIMEOUT` it stays below `LONG_TIMEOUT`.
const MAX_INJECTION_TIME: Duration = Duration::from_secs(2);
const HEALTHY_JOB_TIMEOUT: Duration = Duration::from_secs(1);

/// How often a run reached each code path of interest.
type Coverage = BTreeMap<String, u64>;

struct Scenario {
    system: SimulatedSystem,
    random: SmallRng,
    /// Faults are injected into the nodes with lower indexes.
    faulty_node_count: usize,
}

fn choose_network_profile(random: &mut SmallRng) -> NetworkProfile {
    let buffers = [
        ReceiveBuffers::Shared(1),
        ReceiveBuffers::Shared(8),
        ReceiveBuffers::Own(4),
        ReceiveBuffers::Unlimited,
    ];
    let profiles = [NetworkProfile::with_reordering(), NetworkProfile::without_delays()];
    NetworkProfile {
        buffers: *buffers.choose(random).unwrap(),
        delay_probability: random.random_range(0.0..0.5),
        bytes_per_poll: 1 << random.random_range(8..20),
        has_socket_buffers: random.random(),
        // Enough for the windows of some connections to be scaled.
        latency: Duration::from_micros(if random.random_bool(0.1) { 300 } else { 0 }),
        ..profiles.choose(random).unwrap().clone()
    }
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let node_count = random.random_range(2..=4);
        let faulty_node_count = random.random_range(1..=node_count);
        let create_node =
            |index| SimulatedNode::new(index, index < faulty_node_count && random.random_bool(0.3));
        let nodes = (0..node_count).map(create_node).collect();
        let system =
            SimulatedSystem::new(nodes, choose_network_profile(&mut random), random.random());
        Self { system, random, faulty_node_count }
    }

    /// Adds a job on nodes whose services are running, if there are any.
    fn add_job(&mut self) {
        let first_node = if self.random.random_bool(0.2) { self.faulty_node_count } else { 0 };
        let nodes = self.system.nodes();
        let candidates: Vec<_> =
            (first_node..nodes.len()).filter(|&node| nodes[node].is_running()).collect();
        let member_count = self.random.random_range(2..=MAX_MEMBER_COUNT);
        let member_nodes: Vec<_> = (0..member_count)
            .filter_map(|_| candidates.choose(&mut self.random).copied())
            .collect();
        if let Some(&lowest_node) = member_nodes.iter().min() {
            self.system.add_job(
                &member_nodes,
                self.random.random(),
                lowest_node < self.faulty_node_count,
            );
        }
    }

    /// Injects a fault, lets time pass or lets processes start actions, and runs a few steps.
    fn run_round(&mut self) {
        let node_count = self.system.nodes().len();
        match self.random.random_range(0..100) {
            0..18 => self.inject_fault(),
            18..20 => self.inject_restart_during_atomic(),
            20..22 => self.inject_outage_during_transfer(),
            22..30 => {
                let delay = choose_delay(&mut self.random);
                self.run_delay(delay);
            }
            30..36 => self.system.release_placements(self.random.random_range(0..node_count)),
            36 if self.system.jobs().len() < 3 => self.add_job(),
            _ => self.permit_actions(),
        }
        for _ in 0..self.random.random_range(0..6) {
            self.system.run_step();
        }
    }

    /// Lets a random process start a few actions.
    fn permit_actions(&mut self) {
        let node = self.random.random_range(0..self.system.nodes().len());
        if let Some(&id) = self.system.list_processes(node).choose(&mut self.random) {
            self.system.process_mut(id).permit_actions(self.random.random_range(1..=3));
        }
    }

    fn run_delay(&mut self, delay: Duration) {
        if self.system.elapsed() < MAX_INJECTION_TIME {
            self.system.run_until(delay, |_| false);
        }
    }

    /// A faulty node, and any other node.
    fn choose_node_pair(&mut self) -> (usize, usize) {
        let node_count = self.system.nodes().len();
        let node = self.random.random_range(0..self.faulty_node_count);
        (node, (node + self.random.random_range(1..node_count)) % node_count)
    }

    fn inject_fault(&mut self) {
        let (node, peer) = self.choose_node_pair();
        let lane_count = self.system.network().profile().frame_bytes.len();
        Fault::choose(peer, lane_count, &mut self.random).inject(node, &mut self.system);
    }

    /// Runs the workload for a few steps until `is_reached`, and returns whether it is. Faults at
    /// random times would seldom hit such a state.
    fn run_to_state(&mut self, is_reached: impl Fn(&SimulatedSystem) -> bool) -> bool {
        (0..STATE_SEARCH_STEP_COUNT).any(|_| {
            if !self.system.run_step() {
                self.permit_actions();
            }
            is_reached(&self.system)
        })
    }

    /// Stops a service with bulk data in flight to it, until a source with a short timeout has
    /// reused its memory.
    fn inject_outage_during_transfer(&mut self) {
        let (node, _) = self.choose_node_pair();
        if self.run_to_state(|system| system.network().has_chunks_for(node)) {
            Fault::StopService.inject(node, &mut self.system);
            self.run_delay(SHORT_TIMEOUT + 2 * READ_LEASE);
            Fault::Repair.inject(node, &mut self.system);
        }
    }

    /// Restarts a service that has applied an atomic whose origin does not have the result yet.
    fn inject_restart_during_atomic(&mut self) {
        let (node, _) = self.choose_node_pair();
        let processes = self.system.list_processes(node);
        if self.run_to_state(|system| {
            processes
                .iter()
                .any(|&(job, member)| system.jobs()[job].oracle.has_unreported_increment(member))
        }) {
            Fault::RestartService.inject(node, &mut self.system);
        }
    }

    /// Lets the selected jobs run the rest of their scripts, and checks that they finish.
    fn finish_jobs(&mut self, timeout: Duration, is_selected: fn(&SimulatedJob) -> bool) {
        for node in 0..self.system.nodes().len() {
            self.system.release_placements(node);
            for id in self.system.list_processes(node) {
                if is_selected(&self.system.jobs()[id.0]) {
                    self.system.process_mut(id).permit_actions(usize::MAX);
                }
            }
        }
        let have_finished = self.system.run_until(timeout, |system| {
            system.jobs().iter().filter(|job| is_selected(job)).all(SimulatedJob::has_finished)
        });
        let states = || self.system.describe_unfinished_jobs();
        assert!(have_finished, "a job has not finished after {timeout:?}:{}", states());
    }

    fn run(mut self) -> Coverage {
        while self.system.jobs().len() < 2 {
            self.add_job();
        }
        (0..ROUND_COUNT).for_each(|_| self.run_round());
        self.finish_jobs(HEALTHY_JOB_TIMEOUT, |job| !job.is_exposed_to_faults);
        (0..self.faulty_node_count).for_each(|node| Fault::Repair.inject(node, &mut self.system));
        // A service that is killed while it closes an idle trunk learns of it after half of this.
        self.finish_jobs(LONG_TIMEOUT, |_| true);
        let count_resources = |system: &SimulatedSystem| {
            let engines = system.nodes().iter().flat_map(SimulatedNode::engines);
            let counts = engines.map(|engine| engine.core.count_resources());
            counts.filter(|counts| *counts != ResourceCounts::default()).collect::<Vec<_>>()
        };
        self.system.run_until(2 * LONG_TIMEOUT, |system| count_resources(system).is_empty());
        assert_eq!(count_resources(&self.system), [], "an engine has leaked resources");
        self.system.jobs().iter().for_each(|job| job.oracle.check_final_state());
        self.measure_coverage()
    }

    fn measure_coverage(&self) -> Coverage {
        let mut coverage = Coverage::new();
        let mut add_count = |name: &str, count| *coverage.entry(name.into()).or_default() += count;
        add_count("virtual microseconds", self.system.elapsed().as_micros() as u64);
        add_count("direct resets that lose bytes", self.system.direct().lossy_reset_count());
        for process in self.system.jobs().iter().flat_map(|job| &job.processes) {
            for (protocol, counter) in Protocol::ALL.iter().zip(&process.shared_member().sent) {
                add_count(&format!("{protocol:?} messages"), counter.read().0);
            }
        }
        for engine in self.system.nodes().iter().flat_map(SimulatedNode::engines) {
            let totals = engine.core.take_snapshot().totals;
            add_count("credit stalls", totals.credit_stalls);
            add_count("out-of-order frames", totals.out_of_order_frames);
            add_count("connection failures", totals.failure_count);
        }
        coverage
    }
}

fn run_seed(seed: u64) -> Coverage {
    std::panic::catch_unwind(|| Scenario::new(seed).run()).unwrap_or_else(|_| {
        panic!(
            "seed {seed} failed; repeat it with `make soak-simulator SEEDS={seed}..{}`",
            seed + 1
        )
    })
}

#[test]
fn invariants_hold_for_every_seed() {
    let seeds = std::env::var("SEEDS").map_or(DEFAULT_SEEDS, |text| {
        let range = text
            .split_once("..")
            .and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
        range.unwrap_or_else(|| panic!("SEEDS is {text:?}; expected FIRST..END"))
    });
    for seed in seeds {
        run_seed(seed);
    }
}

#[test]
fn seeds_are_reproducible_and_cover_every_protocol() {
    let run_seeds = || (0..40).map(run_seed).collect::<Vec<_>>();
    let runs = run_seeds();
    assert_eq!(runs, run_seeds());
    for name in runs[0].keys() {
        assert!(runs.iter().any(|coverage| coverage[name] > 0), "no seed has any {name}");
    }
}
