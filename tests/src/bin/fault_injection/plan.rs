//! The services and jobs that a seed determines.

use std::fmt;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use trunkline_tests::mpi::Mpi;

use crate::schedule::{self, Action, Step};

/// A generator whose output is the same on every platform and in every release of `rand`.
pub type Random = Xoshiro256PlusPlus;

/// Several times the longest sequence of faults, so it must never expire, even under load.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(20);
const SHORT_JOIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Plan {
    pub seed: u64,
    /// The settings of each node's first service.
    pub nodes: Vec<Settings>,
    /// Whether the trunks exist before the first job, as earlier jobs would have left them.
    pub has_trunks: bool,
    pub jobs: Vec<JobPlan>,
    pub steps: Vec<Step>,
}

#[derive(Clone)]
pub struct Settings {
    pub link_timeout: Duration,
    pub restart_timeout: Duration,
    /// As `KEY=VALUE`. None of these may change the result of any operation.
    tuning: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    Ranked,
    Open,
    Mpi(Mpi),
}

#[derive(Debug)]
pub struct JobPlan {
    pub kind: JobKind,
    /// The node of each rank. The endpoints of an open job are numbered like ranks.
    pub nodes: Vec<usize>,
    pub root_node: usize,
    /// One-sided access and flushes block, so jobs without them reach other states.
    pub has_access: bool,
    pub has_flushes: bool,
    pub has_collectives: bool,
    /// Seeds its workers' choices and payloads.
    pub key: u64,
}

pub fn choose_millis(random: &mut Random, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(random.random_range(range))
}

impl Plan {
    pub fn generate(seed: u64) -> Self {
        let random = &mut Random::seed_from_u64(seed);
        let node_count = random.random_range(3..=4);
        // Faults and short timeouts are confined to the first nodes, so that they coincide often
        // and two nodes stay healthy.
        let faulty_count = random.random_range(1..=node_count - 2);
        let nodes: Vec<_> =
            (0..node_count).map(|node| Settings::generate(random, node < faulty_count)).collect();
        let mut jobs = vec![JobPlan::generate(random, vec![node_count - 2, node_count - 1], false)];
        for index in 0..random.random_range(2..=3) {
            let faulty_node = random.random_range(0..faulty_count);
            let other_node = (faulty_node + random.random_range(1..node_count)) % node_count;
            let mut placement = vec![faulty_node, other_node];
            let is_mpi = index == 2 && random.random_bool(0.3);
            for _ in 0..random.random_range(0..=2) {
                let any_node = random.random_range(0..node_count);
                placement.push(if is_mpi { placement[any_node % 2] } else { any_node });
            }
            jobs.push(JobPlan::generate(random, placement, is_mpi));
        }
        let steps = schedule::generate(random, &nodes, faulty_count, &jobs);
        Self { seed, nodes, has_trunks: random.random_bool(0.7), jobs, steps }
    }

    /// The settings of every service that runs on `node`.
    pub fn list_settings(&self, node: usize) -> impl Iterator<Item = &Settings> {
        let later = self.steps.iter().filter_map(move |step| match &step.action {
            Action::StartService { node: started, settings } if *started == node => Some(settings),
            _ => None,
        });
        std::iter::once(&self.nodes[node]).chain(later)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, settings) in self.nodes.iter().enumerate() {
            writeln!(f, "node {index}: {settings:?}")?;
        }
        writeln!(f, "trunks exist at the start: {}", self.has_trunks)?;
        for (index, job) in self.jobs.iter().enumerate() {
            writeln!(f, "job {index}: {job:?}")?;
        }
        self.steps.iter().try_for_each(|step| writeln!(f, "at {:?}: {:?}", step.time, step.action))
    }
}

impl Settings {
    fn generate(random: &mut Random, is_faulty: bool) -> Self {
        let mut choose_timeout = |probability| match is_faulty && random.random_bool(probability) {
            true => choose_millis(random, 300..600),
            false => LONG_TIMEOUT,
        };
        let (link_timeout, restart_timeout) = (choose_timeout(0.5), choose_timeout(0.4));
        let choices: [(&str, &[&str]); 9] = [
            ("engines", &["1", "1", "2", "3"]),
            ("chunk_size", &["16KiB", "64KiB", "128KiB", "auto"]),
            ("chunks_in_flight", &["1", "2", "4"]),
            ("eager_limit", &["0B", "1KiB", "auto", "auto", "32KiB"]),
            ("fast_ring_threshold", &["1", "16"]),
            ("unexpected_limit", &["64KiB", "16MiB"]),
            ("trunk_idle_timeout", &["100ms", "1h", "1h", "1h"]),
            ("direct_connections", &["0", "1", "16", "16", "16", "16"]),
            // With it, jobs that share a trunk lose their direct connections.
            ("fair_turns", &["true", "false", "false"]),
        ];
        let choose = |(key, values): (&str, &[&str])| {
            format!("{key}={}", values.choose(random).expect("each setting has values"))
        };
        Self { link_timeout, restart_timeout, tuning: choices.map(choose).into() }
    }

    /// The settings for a restart on a node that started with `self`.
    pub fn generate_successor(&self, random: &mut Random) -> Self {
        let changed = Self::generate(random, true);
        match random.random_range(0..5) {
            0 => self.clone(),
            1 => changed,
            _ => Self { tuning: changed.tuning, ..self.clone() },
        }
    }

    /// Whether a fault, or load alone, may exceed its `link_timeout` and `join_timeout`.
    pub fn has_short_link_timeout(&self) -> bool {
        self.link_timeout < LONG_TIMEOUT
    }

    /// Each as `KEY=VALUE`.
    pub fn to_assignments(&self) -> Vec<String> {
        let join_timeout =
            if self.has_short_link_timeout() { SHORT_JOIN_TIMEOUT } else { LONG_TIMEOUT };
        let timeouts = [
            ("link_timeout", self.link_timeout),
            ("restart_timeout", self.restart_timeout),
            ("join_timeout", join_timeout),
        ];
        let timeouts = timeouts.map(|(key, timeout)| format!("{key}={}ms", timeout.as_millis()));
        [&timeouts[..], &self.tuning].concat()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_assignments().join(" "))
    }
}

impl JobPlan {
    fn generate(random: &mut Random, mut nodes: Vec<usize>, is_mpi: bool) -> Self {
        nodes.shuffle(random);
        let kinds: &[JobKind] = match is_mpi {
            true => &[Mpi::Mpich, Mpi::OpenMpi4, Mpi::OpenMpi5].map(JobKind::Mpi),
            false => &[JobKind::Ranked, JobKind::Ranked, JobKind::Open],
        };
        let kind = *kinds.choose(random).expect("there are kinds");
        if is_mpi {
            // The launcher gives each host a block of ranks.
            nodes.sort_unstable();
        }
        Self {
            kind,

            root_node: *nodes.choose(random).expect("a job has ranks"),
            nodes,
            has_access: random.random_bool(0.6),
            has_flushes: random.random_bool(0.5),
            has_collectives: kind == JobKind::Ranked && random.random_bool(0.7),
            key: random.random(),
        }
    }

    /// A generator that is the same in all of the job's workers for the same `indices`.
    pub fn derive_random(&self, indices: &[u64]) -> Random {
        let mix = |key, index: &u64| Random::seed_from_u64(key).random::<u64>() ^ index;
        Random::seed_from_u64(indices.iter().fold(self.key, mix))
    }
}
