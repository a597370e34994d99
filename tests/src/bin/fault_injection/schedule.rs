//! When jobs start and finish, and the faults that are injected meanwhile.
//!
//! Faults come in bursts. A burst concerns one rank and its node, and starts during that rank's
//! join, traffic or close. Each further fault of it starts while the one before is in effect.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rustix::process::Signal;

use crate::plan::{JobKind, JobPlan, Random, Settings, choose_millis};

pub struct Step {
    /// From the start of the schedule. A slow step delays all later ones.
    pub time: Duration,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    StartRank {
        job: usize,
        rank: usize,
    },
    /// Until this, the rank makes no call after its attach.
    ContinueJoin {
        job: usize,
        rank: usize,
    },
    /// Gives the ranks that have continued time to join, so that load does not move the faults of
    /// the job's traffic into its join.
    AwaitJoins {
        job: usize,
    },
    /// Tells the job's ranks to complete their traffic and close.
    FinishJob {
        job: usize,
    },
    SignalRank {
        job: usize,
        rank: usize,
        signal: Signal,
    },
    /// With `STOP` or `CONT`.
    SignalService {
        node: usize,
        signal: Signal,
    },
    /// With `TERM` or `KILL`.
    TerminateService {
        node: usize,
        signal: Signal,
    },
    StartService {
        node: usize,
        settings: Settings,
    },
    /// Drops the packets between `node` and `peers`.
    Partition {
        filter: usize,
        node: usize,
        peers: Vec<usize>,
        direction: Direction,
    },
    /// Drops the packets of one TCP connection, if there is any. `choice` selects which.
    StallConnection {
        filter: usize,
        node: usize,
        peer: usize,
        choice: usize,
        direction: Direction,
    },
    RemoveFilter {
        filter: usize,
    },
}

impl Action {
    /// Whether it injects a fault or ends one.
    pub fn is_fault(&self) -> bool {
        !matches!(
            self,
            Self::StartRank { .. }
                | Self::ContinueJoin { .. }
                | Self::AwaitJoins { .. }
                | Self::FinishJob { .. }
        )
    }
}

/// As seen from the faulty node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    Outbound,
    Both,
}

#[derive(Clone, Copy)]
enum Fault {
    KillRank,
    StopRank,
    StopService,
    RestartService,
    Partition,
    StallConnection,
}

const FAULT_WEIGHTS: [(Fault, u32); 6] = [
    (Fault::KillRank, 1),
    (Fault::StopRank, 3),
    (Fault::StopService, 2),
    (Fault::RestartService, 6),
    (Fault::Partition, 5),
    (Fault::StallConnection, 2),
];

/// Widens a join, which takes only milliseconds, as a phase for faults.
const JOIN_MARGIN: Duration = Duration::from_millis(60);
/// About how long a job takes to complete its traffic and close.
const CLOSE_DURATION: Duration = Duration::from_millis(150);

struct Lifetime {
    /// When the job's last rank starts.
    start: Duration,
    /// By rank, when it can return from its join.
    joins: Vec<Duration>,
    /// When the job is told to finish.
    finish: Duration,
}

struct Generator<'a> {
    random: &'a mut Random,
    nodes: &'a [Settings],
    jobs: &'a [JobPlan],
    steps: Vec<Step>,
}

/// The steps in the order of their times. Faults concern the first `faulty_count` nodes.
pub fn generate(
    random: &mut Random,
    nodes: &[Settings],
    faulty_count: usize,
    jobs: &[JobPlan],
) -> Vec<Step> {
    let mut generator = Generator { random, nodes, jobs, steps: Vec::new() };
    let lifetimes: Vec<_> = (0..jobs.len()).map(|job| generator.add_job(job)).collect();
    let mut targets = Vec::new();
    for (job, plan) in jobs.iter().enumerate() {
        let ranks = (0..plan.nodes.len()).filter(|&rank| plan.nodes[rank] < faulty_count);
        targets.extend(ranks.map(|rank| (job, rank)));
    }
    for _ in 0..generator.random.random_range(2..=4) {
        let &(job, rank) = targets.choose(generator.random).expect("a job is on a faulty node");
        generator.add_fault_burst(job, rank, &lifetimes[job]);
    }
    generator.steps.sort_by_key(|step| step.time);
    generator.steps
}

impl Generator<'_> {
    fn add_step(&mut self, time: Duration, action: Action) {
        self.steps.push(Step { time, action });
    }

    fn add_job(&mut self, job: usize) -> Lifetime {
        let (plan, mut start) = (&self.jobs[job], Duration::ZERO);
        let mut joins = vec![start; plan.nodes.len()];
        // An MPI job is launched before the first step, so that its ranks' ids are known.
        if !matches!(plan.kind, JobKind::Mpi(_)) {
            let first_start = choose_millis(self.random, 0..600);
            start = first_start + choose_millis(self.random, 1..250);
            let last_rank = self.random.random_range(0..plan.nodes.len());
            for (rank, join) in joins.iter_mut().enumerate() {
                let mut time = if rank == last_rank { start } else { first_start };
                self.add_step(time, Action::StartRank { job, rank });
                if self.random.random_bool(0.4) {
                    time = start + choose_millis(self.random, 400..1000);
                }
                self.add_step(time, Action::ContinueJoin { job, rank });
                *join = time.max(start);
            }
            self.add_step(start + JOIN_MARGIN, Action::AwaitJoins { job });
        }
        let finish = start + choose_millis(self.random, 1500..2500);
        self.add_step(finish, Action::FinishJob { job });
        Lifetime { start, joins, finish }
    }

    fn add_fault_burst(&mut self, job: usize, rank: usize, lifetime: &Lifetime) {
        let (join, finish) = (lifetime.joins[rank], lifetime.finish);
        let phase = match self.random.random_range(0..10) {
            0..4 => lifetime.start.saturating_sub(JOIN_MARGIN)..join + JOIN_MARGIN,
            4..8 => join + JOIN_MARGIN..finish,
            _ => finish..finish + CLOSE_DURATION,
        };
        let mut start = self.random.random_range(phase);
        for _ in 0..self.random.random_range(1..=3) {
            let duration = match self.random.random_bool(0.4) {
                true => choose_millis(self.random, 10..250),
                false => choose_millis(self.random, 700..1400),
            };
            self.add_fault(job, rank, start, start + duration);
            start += self.random.random_range(Duration::ZERO..duration);
        }
    }

    fn add_fault(&mut self, job: usize, rank: usize, start: Duration, end: Duration) {
        let (random, job_nodes) = (&mut *self.random, &self.jobs[job].nodes);
        let (node, filter) = (job_nodes[rank], self.steps.len());
        let peers: Vec<_> = job_nodes.iter().copied().filter(|&peer| peer != node).collect();
        let peer = *peers.choose(random).expect("a job spans two nodes");
        let directions = [Direction::Inbound, Direction::Outbound, Direction::Both];
        let direction = *directions.choose(random).expect("there are directions");
        let fault = FAULT_WEIGHTS.choose_weighted(random, |(_, weight)| *weight);
        let signal_rank = |signal| Action::SignalRank { job, rank, signal };
        let signal_service = |signal| Action::SignalService { node, signal };
        let (injection, recovery) = match fault.expect("the weights are positive").0 {
            Fault::KillRank => (signal_rank(Signal::KILL), None),
            Fault::StopRank => (signal_rank(Signal::STOP), Some(signal_rank(Signal::CONT))),
            Fault::StopService => {
                (signal_service(Signal::STOP), Some(signal_service(Signal::CONT)))
            }
            Fault::RestartService => {
                let signal = if random.random() { Signal::TERM } else { Signal::KILL };
                let settings = self.nodes[node].generate_successor(random);
                let start_service = Action::StartService { node, settings };
                (Action::TerminateService { node, signal }, Some(start_service))
            }
            Fault::Partition => {
                let other_nodes = (0..self.nodes.len()).filter(|&other| other != node);
                let peers =
                    if random.random_bool(0.3) { other_nodes.collect() } else { vec![peer] };
                let partition = Action::Partition { filter, node, peers, direction };
                (partition, Some(Action::RemoveFilter { filter }))
            }
            Fault::StallConnection => {
                let choice = random.random_range(0..12);
                let stall = Action::StallConnection { filter, node, peer, choice, direction };
                // New connections work, so this fault need never end.
                (stall, random.random_bool(0.3).then_some(Action::RemoveFilter { filter }))
            }
        };
        self.add_step(start, injection);
        self.steps.extend(recovery.map(|action| Step { time: end, action }));
    }
}
