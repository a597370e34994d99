//! Combines a job's endpoints into ranks, and resolves each awaited endpoint to its rank.
//!
//! An MPI rank has several endpoints. In an open job that has no ranks, each endpoint stands for one.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use trunkline_proto::grpc::{EndpointStatus, JobStatus};
use trunkline_proto::limits::MIN_REPORTED_WAIT;

use crate::cluster::jobs::ClusterJob;

/// A rank counts as idle after this time without a call. A waiting rank that is merely descheduled
/// polls again before that.
const MIN_IDLE_TIME: Duration = Duration::from_secs(3);

pub(super) struct Rank<'a> {
    /// `None` for an endpoint without a rank.
    pub rank: Option<u32>,
    /// Its first endpoint.
    pub endpoint: &'a EndpointStatus,
    pub host: &'a str,
    pub unexpected_bytes: u64,
    pub activity: Activity,
}

pub(super) enum Activity {
    Waiting(RankWait),
    /// It has recently made progress.
    Running,
    /// It has not waited or polled for this long.
    Idle(Duration),
    /// By a signal or a debugger.
    Stopped,
    /// The service has restarted, and it has made no call since.
    Awaited,
    Attaching,
    Ended,
}

pub(super) struct RankWait {
    pub duration: Duration,
    /// Each with whether it must receive, and not send.
    pub peers: Vec<(AwaitedRank, bool)>,
    /// It may also wait for a rank that `peers` does not list.
    pub awaits_others: bool,
    pub is_blocked: bool,
    /// The service's own words, for a wait with no `peers`.
    pub description: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum AwaitedRank {
    /// An index into the list of ranks.
    Found(usize),
    /// It is on no node that has answered. Its rank may be known.
    Missing(Option<u32>),
}

impl Rank<'_> {
    pub(super) fn get_wait(&self) -> Option<&RankWait> {
        match &self.activity {
            Activity::Waiting(wait) => Some(wait),
            _ => None,
        }
    }

    pub(super) fn format_name(&self) -> String {
        match self.rank {
            Some(rank) => format!("rank {rank}"),
            None => format!("endpoint {} on {}", self.endpoint.number, self.host),
        }
    }
}

impl RankWait {
    /// The indexes of the listed peers that were found.
    pub(super) fn iterate_found_peers(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().filter_map(|(peer, _)| match peer {
            AwaitedRank::Found(index) => Some(*index),
            AwaitedRank::Missing(_) => None,
        })
    }
}

/// The endpoints of one rank, and the part that they are in.
type EndpointGroup<'a> = (Option<u32>, &'a JobStatus, Vec<&'a EndpointStatus>);

/// The ranks of `job`, in order.
pub(super) fn resolve_ranks<'a>(job: &ClusterJob<'a>) -> Vec<Rank<'a>> {
    let groups = group_endpoints(job);
    let (mut by_endpoint, mut by_rank) = (HashMap::new(), HashMap::new());
    for (index, (rank, _, endpoints)) in groups.iter().enumerate() {
        by_rank.extend(rank.map(|rank| (rank, index)));
        by_endpoint
            .extend(endpoints.iter().map(|endpoint| ((endpoint.job_tag, endpoint.number), index)));
    }
    let list_peers = |endpoint: &EndpointStatus| {
        let peers = endpoint.awaited.iter().map(|awaited| {
            let (index, rank) = match endpoint.is_ranked {
                true => (by_rank.get(&awaited.number), Some(awaited.number)),
                false => (by_endpoint.get(&(awaited.job_tag, awaited.number)), None),
            };
            (
                index.map_or(AwaitedRank::Missing(rank), |index| AwaitedRank::Found(*index)),
                awaited.is_receiver,
            )
        });
        Vec::from_iter(peers)
    };
    let ranks = groups.iter().map(|(rank, part, endpoints)| Rank {
        rank: *rank,
        endpoint: endpoints[0],
        host: &part.host,
        unexpected_bytes: endpoints
            .iter()
            .fold(0, |sum, endpoint| endpoint.unexpected_bytes.saturating_add(sum)),
        activity: find_activity(endpoints, list_peers),
    });
    ranks.collect()
}

fn group_endpoints<'a>(job: &ClusterJob<'a>) -> Vec<EndpointGroup<'a>> {
    let mut groups = BTreeMap::new();
    for (part_index, &part) in job.parts.iter().enumerate() {
        let visible_endpoints = part.endpoints.iter().filter(|endpoint| endpoint.pid != 0);
        let ranks_by_pid: HashMap<_, _> =
            visible_endpoints.filter_map(|endpoint| Some((endpoint.pid, endpoint.rank?))).collect();
        for endpoint in &part.endpoints {
            let rank = endpoint.rank.or(ranks_by_pid.get(&endpoint.pid).copied());
            // Two launches with one name have two processes of each rank.
            let id = if rank.is_some() { endpoint.pid } else { endpoint.number };
            let group = groups.entry((rank, part_index, id)).or_insert((rank, part, Vec::new()));
            group.2.push(endpoint);
        }
    }
    groups.into_values().collect()
}

fn find_activity(
    endpoints: &[&EndpointStatus],
    list_peers: impl Fn(&EndpointStatus) -> Vec<(AwaitedRank, bool)>,
) -> Activity {
    let has_state = |state: &str| endpoints.iter().any(|endpoint| endpoint.state == state);
    let to_duration = |milliseconds: u32| Duration::from_millis(milliseconds.into());
    let mut attached: Vec<_> =
        endpoints.iter().filter(|endpoint| endpoint.state == "attached").collect();
    let idle_time = attached.iter().map(|endpoint| to_duration(endpoint.idle_ms)).min();
    match idle_time {
        _ if has_state("stopped") => return Activity::Stopped,
        None if has_state("awaited") => return Activity::Awaited,
        None if has_state("attaching") => return Activity::Attaching,
        None => return Activity::Ended,
        Some(time) if time >= MIN_IDLE_TIME => return Activity::Idle(time),
        Some(_) => {}
    }
    attached.retain(|endpoint| to_duration(endpoint.idle_ms) < MIN_REPORTED_WAIT);
    let duration = attached.iter().map(|endpoint| to_duration(endpoint.wait_ms)).min();
    let Some(duration) = duration.filter(|duration| *duration >= MIN_REPORTED_WAIT) else {
        return Activity::Running;
    };
    // A rank that is in one of Trunkline's collectives also polls the MPI library, in vain.
    if attached.iter().any(|endpoint| endpoint.is_ranked) {
        attached.retain(|endpoint| endpoint.is_ranked);
    }
    Activity::Waiting(RankWait {
        duration,
        peers: attached.iter().flat_map(|endpoint| list_peers(endpoint)).collect(),
        // An MPI library does not show the provider its waits within a node.
        awaits_others: attached.iter().any(|endpoint| {
            endpoint.awaits_others || !endpoint.is_ranked && endpoint.rank.is_some()
        }),
        is_blocked: attached.iter().any(|endpoint| endpoint.is_blocked),
        description: attached[0].waiting_for.clone(),
    })
}
