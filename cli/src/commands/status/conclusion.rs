//! Follows a job's waits from rank to rank, to the node, link, rank or cycle that causes them.
//!
//! A wait may have peers that are not listed, so a cycle among the listed ones proves nothing by
//! itself. It is a deadlock only if no rank on it can be released by a rank that is not waiting.

use std::collections::{BTreeSet, HashMap};

use trunkline_server::format_rank_list;

use super::ranks::{Activity, AwaitedRank, Rank};
use crate::cluster::jobs::{ClusterJob, UNREACHABLE};
use crate::cluster::links::LinkProblems;
use crate::format::{abbreviate_list, format_duration};

/// A longer cycle is abbreviated.
const MAX_LISTED_CYCLE_RANKS: usize = 8;

type IndexSet = BTreeSet<usize>;

struct WaitGraph<'a> {
    job: &'a ClusterJob<'a>,
    ranks: &'a [Rank<'a>],
    waiting: IndexSet,
    /// For each rank, the ranks that list it as awaited.
    waiters: Vec<Vec<usize>>,
}

/// One sentence, without its full stop.
pub(super) fn find_conclusion(
    job: &ClusterJob<'_>,
    ranks: &[Rank<'_>],
    links: &LinkProblems,
) -> String {
    if let Some(conclusion) = describe_start_problem(job)
        .or_else(|| describe_unreachable_nodes(job))
        .or_else(|| links.summarize_down_links())
    {
        return conclusion;
    }
    let graph = WaitGraph::new(job, ranks);
    let hang = graph.describe_deadlock().or_else(|| graph.describe_stuck_ranks());
    match (hang, links.summarize_degraded_links()) {
        (Some(hang), Some(link)) => format!("{hang}; also, {link}"),
        (Some(conclusion), None) | (None, Some(conclusion)) => conclusion,
        (None, None) => graph.describe_remaining_waits(),
    }
}

fn describe_start_problem(job: &ClusterJob<'_>) -> Option<String> {
    let part = job.parts.iter().find(|part| ["failed", "gathering"].contains(&&part.phase[..]))?;
    Some(match (&part.phase[..], &part.missing_ranks[..]) {
        ("failed", _) => format!("the job has failed to start: {}", part.problem),
        (_, "") if part.problem.is_empty() => "the job is starting".into(),
        (_, "") => format!("the job has not started: {}", part.problem),
        (_, ranks) => format!("the job has not started, and waits for ranks {ranks} to join"),
    })
}

fn describe_unreachable_nodes(job: &ClusterJob<'_>) -> Option<String> {
    let parts = job.parts.iter().filter(|part| part.phase == UNREACHABLE);
    let hosts = parts.map(|part| match &part.ranks[..] {
        "" => part.host.clone(),
        ranks => format!("{} (ranks {ranks})", part.host),
    });
    let hosts = Some(Vec::from_iter(hosts)).filter(|hosts| !hosts.is_empty())?;
    Some(format!(
        "no answer from {}: its service, or the link to it, is down",
        abbreviate_list(&hosts)
    ))
}

impl<'a> WaitGraph<'a> {
    fn new(job: &'a ClusterJob<'a>, ranks: &'a [Rank<'a>]) -> Self {
        let (mut waiting, mut waiters) = (IndexSet::new(), vec![Vec::new(); ranks.len()]);
        for (index, rank) in ranks.iter().enumerate() {
            if let Some(wait) = rank.get_wait() {
                waiting.insert(index);
                wait.iterate_found_peers().for_each(|peer| waiters[peer].push(index));
            }
        }
        Self { job, ranks, waiting, waiters }
    }

    fn has_ranks(&self) -> bool {
        self.job.get_first_part().size > 0
    }

    fn has_transfers(&self) -> bool {
        self.job.sum_parts(|part| part.in_flight) > 0
    }

    fn select_ranks(&self, predicate: impl Fn(&Rank<'_>) -> bool) -> IndexSet {
        (0..self.ranks.len()).filter(|index| predicate(&self.ranks[*index])).collect()
    }

    /// `start`, and every rank that waits for one of those through listed peers.
    fn add_waiters(&self, mut start: IndexSet) -> IndexSet {
        let mut pending = Vec::from_iter(start.iter().copied());
        while let Some(index) = pending.pop() {
            pending.extend(self.waiters[index].iter().filter(|waiter| start.insert(**waiter)));
        }
        start
    }

    /// The waiting ranks that may wait for a peer which is not listed or was not found.
    fn select_open_waits(&self) -> IndexSet {
        self.select_ranks(|rank| {
            rank.get_wait().is_some_and(|wait| {
                wait.awaits_others || wait.iterate_found_peers().count() < wait.peers.len().max(1)
            })
        })
    }

    fn describe_deadlock(&self) -> Option<String> {
        let mut releasable = self.select_open_waits();
        releasable.extend(self.select_ranks(|rank| rank.get_wait().is_none()));
        let deadlocked = &self.waiting - &self.add_waiters(releasable);
        let cycle = self.find_cycle(&deadlocked).filter(|_| !self.has_transfers())?;
        // A rank that only polls may stop doing so by itself.
        let is_blocked =
            |index: &usize| self.ranks[*index].get_wait().is_some_and(|wait| wait.is_blocked);
        let verdict = if cycle.iter().all(is_blocked) { "deadlock" } else { "probable deadlock" };
        Some(format!("{verdict}: {}", self.format_cycle(&cycle)))
    }

    /// A cycle of listed waits within `candidates`.
    fn find_cycle(&self, candidates: &IndexSet) -> Option<Vec<usize>> {
        let list_peers = |index: usize| {
            let peers = self.ranks[index]
                .get_wait()
                .into_iter()
                .flat_map(|wait| wait.iterate_found_peers());
            peers.filter(|peer| candidates.contains(peer))
        };
        // Ranks that lead to no cycle are removed, so that a walk from any other must enter one.
        let mut peer_counts: HashMap<_, _> =
            candidates.iter().map(|&index| (index, list_peers(index).count())).collect();
        let mut dead_ends: Vec<_> =
            candidates.iter().filter(|index| peer_counts[index] == 0).collect();
        while let Some(&index) = dead_ends.pop() {
            for waiter in &self.waiters[index] {
                if let Some(count) = peer_counts.get_mut(waiter) {
                    *count -= 1;
                    dead_ends.extend((*count == 0).then_some(waiter));
                }
            }
        }
        let mut index = *candidates.iter().find(|index| peer_counts[index] > 0)?;
        let (mut path, mut positions) = (Vec::new(), HashMap::new());
        while *positions.entry(index).or_insert(path.len()) == path.len() {
            path.push(index);
            index = list_peers(index).find(|peer| peer_counts[peer] > 0)?;
        }
        Some(path.split_off(positions[&index]))
    }

    fn format_cycle(&self, cycle: &[usize]) -> String {
        let names =
            cycle.iter().take(MAX_LISTED_CYCLE_RANKS).map(|index| self.ranks[*index].format_name());
        let mut names = Vec::from_iter(names);
        let first = names.remove(0);
        names.push(match cycle.len().saturating_sub(MAX_LISTED_CYCLE_RANKS) {
            0 => first.clone(),
            omitted_count => format!("{first} through {omitted_count} more"),
        });
        format!("{first} waits for {}", names.join(", which waits for "))
    }

    /// The ranks that are not communicating, if others wait for them.
    fn describe_stuck_ranks(&self) -> Option<String> {
        let stopped = self.select_ranks(|rank| matches!(rank.activity, Activity::Stopped));
        let idle = self
            .select_ranks(|rank| matches!(rank.activity, Activity::Idle(_) | Activity::Awaited));
        let select_listed = |ranks: &IndexSet| {
            IndexSet::from_iter(
                ranks.iter().copied().filter(|index| !self.waiters[*index].is_empty()),
            )
        };
        // An endpoint of an open job that waits for any source may wait for one that has yet to join.
        let open_waits = if self.has_ranks() { self.select_open_waits() } else { IndexSet::new() };
        let mut candidates = vec![select_listed(&stopped), select_listed(&idle)];
        if !open_waits.is_empty() {
            candidates.extend([stopped, idle]);
        }
        let Some(stuck) = candidates.into_iter().find(|ranks| !ranks.is_empty()) else {
            return self.describe_missing_ranks(open_waits);
        };
        let waiters = &self.add_waiters(&stuck | &open_waits) - &stuck;
        Some(format!("{} for {}", self.format_waiters(&waiters), self.describe_ranks(&stuck)))
    }

    fn describe_missing_ranks(&self, open_waits: IndexSet) -> Option<String> {
        let found_ranks: BTreeSet<_> = self.ranks.iter().filter_map(|rank| rank.rank).collect();
        let waits = open_waits.iter().filter_map(|index| self.ranks[*index].get_wait());
        let listed_ranks = waits.flat_map(|wait| &wait.peers).filter_map(|(peer, _)| match peer {
            AwaitedRank::Missing(rank) => *rank,
            AwaitedRank::Found(_) => None,
        });
        let mut missing_ranks: BTreeSet<_> = listed_ranks.collect();
        // The peers of a ranked job are told when a rank ends, but those of an MPI job are not.
        let first_part = self.job.get_first_part();
        if missing_ranks.is_empty() && first_part.kind == "mpi" && !open_waits.is_empty() {
            missing_ranks.extend((0..first_part.size).filter(|rank| !found_ranks.contains(rank)));
        }
        let noun = if missing_ranks.len() == 1 { "rank" } else { "ranks" };
        (!missing_ranks.is_empty()).then(|| {
            format!(
                "{} for {noun} {}, on none of the nodes that were found: ended, not yet started, or \
                 on a node that no message has reached, which --hosts can add",
                self.format_waiters(&self.add_waiters(open_waits)),
                format_rank_list(missing_ranks),
            )
        })
    }

    /// The waits that no stuck rank and no certain deadlock explains.
    fn describe_remaining_waits(&self) -> String {
        if self.waiting.is_empty() {
            let noun = if self.has_ranks() { "rank" } else { "endpoint" };
            return format!("no {noun} has been waiting for as long as a second");
        }
        let waiters = self.format_waiters(&self.waiting);
        let running = self
            .select_ranks(|rank| matches!(rank.activity, Activity::Running | Activity::Attaching));
        if !running.is_empty() {
            return format!(
                "{waiters}, but the job makes progress in {}",
                self.format_ranks(&running)
            );
        } else if self.has_transfers() {
            return format!("{waiters}, and messages are still in flight between nodes");
        } else if !self.has_ranks() {
            return format!("{waiters} for an endpoint that is in another job or has yet to join");
        }
        let waits = self.ranks.iter().filter_map(Rank::get_wait);
        let duration =
            format_duration(waits.map(|wait| wait.duration.as_secs()).min().unwrap_or(0));
        let mut text =
            format!("probable deadlock: every rank has been waiting for at least {duration}");
        if let Some(cycle) = self.find_cycle(&self.waiting) {
            text += &format!("; {}", self.format_cycle(&cycle));
        }
        let is_polling = self.ranks.iter().filter_map(Rank::get_wait).any(|wait| !wait.is_blocked);
        let has_shared_node = self.job.parts.iter().any(|part| part.rank_count > 1);
        if self.job.get_first_part().kind == "mpi" && is_polling && has_shared_node {
            text += ". Ranks that exchange messages only within their node look the same";
        }
        text
    }

    /// Such as "ranks 0-2 wait".
    fn format_waiters(&self, indexes: &IndexSet) -> String {
        format!(
            "{} {}",
            self.format_ranks(indexes),
            if indexes.len() == 1 { "waits" } else { "wait" }
        )
    }

    fn format_ranks(&self, indexes: &IndexSet) -> String {
        let ranks = indexes.iter().map(|index| &self.ranks[*index]);
        match ranks.clone().map(|rank| rank.rank).collect::<Option<Vec<_>>>() {
            Some(ranks) if ranks.len() > 1 => format!("ranks {}", format_rank_list(ranks)),
            _ => abbreviate_list(&Vec::from_iter(ranks.map(Rank::format_name))),
        }
    }

    /// Names stuck ranks, and says where and why the one that has been so the longest is stuck.
    fn describe_ranks(&self, indexes: &IndexSet) -> String {
        let get_idle_time = |rank: &&Rank<'_>| match rank.activity {
            Activity::Idle(duration) => Some(duration),
            _ => None,
        };
        let ranks = indexes.iter().rev().map(|index| &self.ranks[*index]);
        let rank = ranks.max_by_key(get_idle_time).expect("there is a stuck rank");
        let library = if self.job.get_first_part().kind == "mpi" { "an MPI" } else { "a library" };
        let reason = match rank.activity {
            Activity::Stopped => "is stopped by a signal or a debugger".into(),
            Activity::Idle(duration) => {
                format!(
                    "has not waited in {library} call for {}",
                    format_duration(duration.as_secs())
                )
            }
            _ => "has made no call since its service restarted".into(),
        };
        let name = format!("{} ({}, pid {})", rank.format_name(), rank.host, rank.endpoint.pid);
        match indexes.len() {
            1 => format!("{name}, which {reason}"),
            _ => format!("{}, of which {name} {reason}", self.format_ranks(indexes)),
        }
    }
}
