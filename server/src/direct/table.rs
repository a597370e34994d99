//! [`DirectTable`] owns the direct connections of this node, and applies their limits.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};

use super::socket::DirectSocket;
use crate::limits::Charge;
use crate::transport::SegmentCounts;
use crate::transport::tcp::SocketSample;

/// How long a connection must have been idle before another may take its place.
const EVICTION_DELAY: Duration = Duration::from_secs(1);
/// How long an idle connection stays open.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pair {
    pub local: EndpointId,
    pub remote: EndpointId,
}

impl Pair {
    /// All pairs of the endpoint `local`.
    fn get_range(local: EndpointId) -> RangeInclusive<Self> {
        let build_bound = |word: u64| {
            let number = EndpointNumber(word as u32);
            Self {
                local,
                remote: EndpointId { node: NodeId(word), job: JobInstance(word), number },
            }
        };
        build_bound(0)..=build_bound(u64::MAX)
    }
}

/// The settings `direct_connections` and `max_direct_connections`.
#[derive(Debug, Clone, Copy)]
pub(super) struct DirectLimits {
    pub per_endpoint: usize,
    pub per_node: usize,
}

/// Why the service has closed a connection. It labels a metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum CloseReason {
    /// An endpoint has ended or closed it, or the other node has reset it, or it has failed.
    Ended,
    Idle,
    Limit,
    RateLimit,
    SharedTrunk,
    /// Its trunk has failed, or has moved to RDMA.
    Trunk,
}

/// Which node has dialled a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Local,
    Remote,
}

/// What one or more connections have carried between two samples.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct DirectTraffic {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub segments: SegmentCounts,
    /// The samples in which a connection had sent, and the sum of their round-trip times.
    pub round_trips: (u64, Duration),
}

impl DirectTraffic {
    pub(super) fn add_traffic(&mut self, other: Self) {
        self.sent_bytes += other.sent_bytes;
        self.received_bytes += other.received_bytes;
        self.segments = self.segments.wrapping_add(other.segments);
        self.round_trips.0 += other.round_trips.0;
        self.round_trips.1 += other.round_trips.1;
    }
}

/// A connection, or the reservation for one that is being established.
pub(super) struct DirectEntry {
    /// Tells it from other attempts for its pair.
    attempt: u64,
    origin: Origin,
    socket: Option<Arc<DirectSocket>>,
    last_sample: SocketSample,
    last_activity: Instant,
    last_send: Option<Instant>,
    _charge: Charge,
}

impl DirectEntry {
    pub(super) fn socket(&self) -> Option<&Arc<DirectSocket>> {
        self.socket.as_ref()
    }

    /// Returns the traffic since the last sample.
    pub(super) fn record_sample(&mut self, sample: SocketSample, now: Instant) -> DirectTraffic {
        let previous = std::mem::replace(&mut self.last_sample, sample);
        let sent_bytes = sample.sent_bytes.saturating_sub(previous.sent_bytes);
        let received_bytes = sample.received_bytes.saturating_sub(previous.received_bytes);
        if sent_bytes > 0 || received_bytes > 0 {
            self.last_activity = now;
        }
        self.last_send = (sent_bytes > 0).then_some(now).or(self.last_send);
        // The kernel clears some of the counters of a socket that its endpoint disconnects.
        let has_segments = sample.is_established && sample.sent_bytes >= previous.sent_bytes;
        let segments = has_segments.then(|| sample.segments.wrapping_sub(previous.segments));
        let round_trips = (has_segments && sent_bytes > 0).then_some((1, sample.round_trip_time));
        DirectTraffic {
            sent_bytes,
            received_bytes,
            segments: segments.unwrap_or_default(),
            round_trips: round_trips.unwrap_or_default(),
        }
    }

    fn is_idle_for(&self, duration: Duration, now: Instant) -> bool {
        self.socket.is_some() && now.saturating_duration_since(self.last_activity) >= duration
    }
}

pub(super) struct RemovedConnection {
    pub pair: Pair,
    pub entry: DirectEntry,
    pub reason: CloseReason,
}

/// What status and metrics show.
#[derive(Debug, Default)]
pub(crate) struct DirectCounts {
    pub by_job: HashMap<JobInstance, u32>,
    pub by_node: HashMap<NodeId, u32>,
    pub opened_count: u64,
    /// By reason.
    pub closed_counts: BTreeMap<String, u64>,
}

#[derive(Default)]
pub(super) struct DirectTable {
    entries: BTreeMap<Pair, DirectEntry>,
    /// Connections that have been removed, and must be reset.
    removed: Vec<RemovedConnection>,
    attempt_count: u64,
    opened_count: u64,
    closed_counts: BTreeMap<CloseReason, u64>,
}

impl DirectTable {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Reserves a connection for `pair`, evicting idle ones if a limit requires that. Returns the
    /// number of the attempt, or why there can be none.
    pub(super) fn reserve_connection(
        &mut self,
        pair: Pair,
        origin: Origin,
        limits: DirectLimits,
        charge: Charge,
        now: Instant,
    ) -> Result<u64, String> {
        if let Some(entry) = self.entries.get(&pair) {
            // If both nodes dial at once, the lower endpoint's attempt wins.
            let is_crossing = entry.socket.is_none() && entry.origin == Origin::Local;
            if !(is_crossing && origin == Origin::Remote && pair.remote < pair.local) {
                return Err("the pair has a direct connection already".into());
            }
            self.entries.remove(&pair);
        }
        let DirectLimits { per_endpoint, per_node } = limits;
        let own_entries = self.entries.range(Pair::get_range(pair.local));
        if own_entries.clone().count() >= per_endpoint {
            let victim = find_victim(own_entries, now)
                .ok_or_else(|| format!("direct_connections is {per_endpoint}, and none is idle"))?;
            self.remove_connection(victim, CloseReason::Limit);
        }
        if self.entries.len() >= per_node {
            let victim = find_victim(self.entries.iter(), now)
                .ok_or_else(|| format!("max_direct_connections is {per_node}, and none is idle"))?;
            self.remove_connection(victim, CloseReason::Limit);
        }
        self.attempt_count += 1;
        let entry = DirectEntry {
            attempt: self.attempt_count,
            origin,
            socket: None,
            last_sample: SocketSample::default(),
            last_activity: now,
            last_send: None,
            _charge: charge,
        };
        self.entries.insert(pair, entry);
        Ok(self.attempt_count)
    }

    fn get_attempt_mut(&mut self, pair: Pair, attempt: u64) -> Option<&mut DirectEntry> {
        self.entries.get_mut(&pair).filter(|entry| entry.attempt == attempt)
    }

    /// Completes a reservation. Returns false if that has been removed meanwhile.
    pub(super) fn install_socket(
        &mut self,
        pair: Pair,
        attempt: u64,
        (socket, sample): (Arc<DirectSocket>, SocketSample),
        now: Instant,
    ) -> bool {
        let Some(entry) = self.get_attempt_mut(pair, attempt) else { return false };
        (entry.socket, entry.last_sample, entry.last_activity) = (Some(socket), sample, now);
        self.opened_count += 1;
        true
    }

    /// Removes the reservation or connection of `attempt`, if it still exists.
    pub(super) fn remove_attempt(&mut self, pair: Pair, attempt: u64) {
        if self.get_attempt_mut(pair, attempt).is_some() {
            self.remove_connection(pair, CloseReason::Ended);
        }
    }

    fn remove_connection(&mut self, pair: Pair, reason: CloseReason) {
        if let Some(entry) = self.entries.remove(&pair).filter(|entry| entry.socket.is_some()) {
            *self.closed_counts.entry(reason).or_default() += 1;
            self.removed.push(RemovedConnection { pair, entry, reason });
        }
    }

    pub(super) fn remove_endpoint(&mut self, local: EndpointId) {
        let pairs: Vec<_> =
            self.entries.range(Pair::get_range(local)).map(|(&pair, _)| pair).collect();
        pairs.into_iter().for_each(|pair| self.remove_connection(pair, CloseReason::Ended));
    }

    /// Removes each connection to a node for which `find_reason` has a reason.
    pub(super) fn remove_by_node(
        &mut self,
        mut find_reason: impl FnMut(NodeId) -> Option<CloseReason>,
    ) {
        let removals =
            self.entries.keys().filter_map(|&pair| Some((pair, find_reason(pair.remote.node)?)));
        for (pair, reason) in removals.collect::<Vec<_>>() {
            self.remove_connection(pair, reason);
        }
    }

    /// Removes the connections that are idle, or beyond `limits` after those have been lowered.
    pub(super) fn remove_excess(&mut self, limits: DirectLimits, now: Instant) {
        let (mut removals, mut kept_count) = (Vec::new(), 0);
        let mut endpoint_counts = HashMap::<EndpointId, usize>::new();
        for (&pair, entry) in &self.entries {
            let endpoint_count = endpoint_counts.entry(pair.local).or_default();
            if entry.is_idle_for(IDLE_TIMEOUT, now) {
                removals.push((pair, CloseReason::Idle));
            } else if *endpoint_count >= limits.per_endpoint || kept_count >= limits.per_node {
                removals.push((pair, CloseReason::Limit));
            } else {
                (*endpoint_count, kept_count) = (*endpoint_count + 1, kept_count + 1);
            }
        }
        removals.into_iter().for_each(|(pair, reason)| self.remove_connection(pair, reason));
    }

    pub(super) fn take_removed(&mut self) -> Vec<RemovedConnection> {
        std::mem::take(&mut self.removed)
    }

    /// Each established connection, with the number of its attempt.
    pub(super) fn list_sockets(&self) -> Vec<(Pair, u64, Arc<DirectSocket>)> {
        let entries = self.entries.iter();
        entries
            .filter_map(|(&pair, entry)| Some((pair, entry.attempt, entry.socket.clone()?)))
            .collect()
    }

    /// Like [`DirectEntry::record_sample`], and removes a connection that has ended.
    pub(super) fn record_sample(
        &mut self,
        pair: Pair,
        attempt: u64,
        sample: SocketSample,
        now: Instant,
    ) -> DirectTraffic {
        let traffic =
            self.get_attempt_mut(pair, attempt).map(|entry| entry.record_sample(sample, now));
        if !sample.is_established {
            self.remove_attempt(pair, attempt);
        }
        traffic.unwrap_or_default()
    }

    /// For each connection that has sent: the other node, the job, and when it last sent.
    pub(super) fn iter_senders(&self) -> impl Iterator<Item = (NodeId, JobInstance, Instant)> {
        let entries = self.entries.iter();
        entries
            .filter_map(|(pair, entry)| Some((pair.remote.node, pair.local.job, entry.last_send?)))
    }

    pub(super) fn get_counts(&self) -> DirectCounts {
        let closed_counts = self.closed_counts.iter();
        let mut counts = DirectCounts {
            opened_count: self.opened_count,
            closed_counts: closed_counts
                .map(|(reason, &count)| (<&str>::from(reason).into(), count))
                .collect(),
            ..DirectCounts::default()
        };
        for (pair, _) in self.entries.iter().filter(|(_, entry)| entry.socket.is_some()) {
            *counts.by_job.entry(pair.local.job).or_default() += 1;
            *counts.by_node.entry(pair.remote.node).or_default() += 1;
        }
        counts
    }
}

/// The least recently used of `entries`, if it has been idle for [`EVICTION_DELAY`].
fn find_victim<'a>(
    entries: impl Iterator<Item = (&'a Pair, &'a DirectEntry)>,
    now: Instant,
) -> Option<Pair> {
    let idle_entries = entries.filter(|(_, entry)| entry.is_idle_for(EVICTION_DELAY, now));
    idle_entries.min_by_key(|(_, entry)| entry.last_activity).map(|(&pair, _)| pair)
}
