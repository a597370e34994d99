//! The root's state machine for one ranked job. It does no I/O, and takes the time as a parameter.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use trunkline_proto::address::Address;
use trunkline_proto::grpc::{BootstrapStatus, NodeReport, Placement, RankFailure};
use trunkline_proto::ids::{JobInstance, NodeId};
use trunkline_proto::limits::{MAX_NODES, MAX_RANKS};

use crate::rank_set::{RankSet, count_ranks, decode_ranks, format_ranks, get_first_rank};

/// The hosts that a message lists before it is truncated.
const MAX_FORMATTED_HOSTS: usize = 16;

/// A node's latest report, with its address and ranks decoded.
pub(super) struct ValidatedReport {
    pub node_report: NodeReport,
    pub address: Address,
    ranks: RankSet,
    receive_time: Instant,
}

impl ValidatedReport {
    pub(super) fn from_node_report(node_report: NodeReport, now: Instant) -> Option<Self> {
        let node_ranks =
            node_report.node_ranks.as_ref().filter(|_| node_report.size <= MAX_RANKS)?;
        let address = Address::from_bytes(&node_ranks.address).ok()?;
        let ranks = decode_ranks(&node_ranks.ranks, node_report.size)?;
        Some(Self { node_report, address, ranks, receive_time: now })
    }

    fn get_deadline(&self) -> Instant {
        self.receive_time
            + Duration::from_millis(self.node_report.link_timeout_ms.min(u32::MAX.into()))
    }
}

/// The fields of the status whose changes are pushed to every node immediately.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct StatusSummary {
    is_decided: bool,
    has_failed_rank: bool,
    has_one_node_left: bool,
}

impl StatusSummary {
    pub(super) const STARTED: Self =
        Self { is_decided: true, has_failed_rank: false, has_one_node_left: false };
}

pub(super) struct RootState {
    root: NodeId,
    size: u32,
    reports: BTreeMap<JobInstance, ValidatedReport>,
    instances_by_node: BTreeMap<NodeId, JobInstance>,
    joined_ranks: RankSet,
    joined_count: u32,
    ended_count: usize,
    failure: Option<String>,
    first_failure: Option<RankFailure>,
}

impl RootState {
    pub(super) fn new(root: NodeId, size: u32) -> Self {
        Self {
            root,
            size,
            reports: BTreeMap::new(),
            instances_by_node: BTreeMap::new(),
            joined_ranks: RankSet::new(),
            joined_count: 0,
            ended_count: 0,
            failure: None,
            first_failure: None,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.failure.is_none() && self.joined_count == self.size
    }

    /// Whether ranks can still join.
    pub(super) fn is_open(&self) -> bool {
        self.failure.is_none() && !self.is_running()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.ended_count == self.reports.len()
    }

    pub(super) fn get_summary(&self) -> StatusSummary {
        StatusSummary {
            is_decided: !self.is_open(),
            has_failed_rank: self.first_failure.is_some(),
            has_one_node_left: self.is_running() && self.ended_count + 1 >= self.reports.len(),
        }
    }

    pub(super) fn iter_reports(&self) -> impl Iterator<Item = &ValidatedReport> {
        self.reports.values()
    }

    pub(super) fn get_report(&self, instance: JobInstance) -> Option<&ValidatedReport> {
        self.reports.get(&instance)
    }

    /// The job's instance on `node`.
    pub(super) fn get_instance_on(&self, node: NodeId) -> Option<JobInstance> {
        self.instances_by_node.get(&node).copied()
    }

    /// Removes a node from a job that is still open.
    pub(super) fn remove_report(&mut self, instance: JobInstance) {
        if let Some(previous_report) = self.reports.remove(&instance) {
            previous_report.ranks.iter().for_each(|range| self.joined_ranks.remove(range.clone()));
            self.joined_count -= count_ranks(&previous_report.ranks);
            self.instances_by_node.remove(&previous_report.address.id().node);
        }
    }

    pub(super) fn apply_report(&mut self, report: ValidatedReport) {
        let id = report.address.id();
        if self.is_open() {
            self.remove_report(id.job);
            self.failure = self.join_node(&report).err();
            self.instances_by_node.insert(id.node, id.job);
            self.first_failure = report.node_report.first_failure.clone();
            self.ended_count += usize::from(report.node_report.has_ended);
            self.reports.insert(id.job, report);
        } else if let Some(stored_report) = self.reports.get_mut(&id.job) {
            stored_report.receive_time = report.receive_time;
            stored_report.node_report.is_placed = report.node_report.is_placed;
            self.record_node_end(
                id.job,
                report.node_report.first_failure,
                report.node_report.has_ended,
            );
        }
    }

    /// Restores a node of a job that was running under a previous service.
    pub(super) fn restore_report(&mut self, report: ValidatedReport) {
        let id = report.address.id();
        self.add_ranks(&report.ranks);
        self.instances_by_node.insert(id.node, id.job);
        self.first_failure = self.first_failure.take().or(report.node_report.first_failure.clone());
        self.ended_count += usize::from(report.node_report.has_ended);
        self.reports.insert(id.job, report);
    }

    fn add_ranks(&mut self, ranks: &RankSet) {
        self.joined_ranks.extend(ranks.iter().cloned());
        self.joined_count += count_ranks(ranks);
    }

    /// The error is why the job cannot start.
    fn join_node(&mut self, report: &ValidatedReport) -> Result<(), String> {
        let ValidatedReport { node_report, ranks, .. } = report;
        let host = &node_report.host;
        if node_report.size != self.size {
            let (reported_size, expected_size) = (node_report.size, self.size);
            return Err(format!(
                "its size is {reported_size} on {host}, but {expected_size} on other nodes"
            ));
        }
        if let Some(duplicate_range) = ranks.intersection(&self.joined_ranks).next() {
            return Err(format!(
                "rank {} joined on {host} and on another node; give each job a name of its own in \
                 TRUNKLINE_JOB",
                duplicate_range.start
            ));
        }
        if self.reports.len() == MAX_NODES as usize {
            return Err(format!("a job has at most {MAX_NODES} nodes"));
        }
        self.add_ranks(ranks);
        match &node_report.first_failure {
            Some(RankFailure { rank, .. }) => {
                Err(format!("rank {rank} on {host} ended before the job started"))
            }
            None if node_report.has_ended => {
                Err(format!("its ranks on {host} ended before it started"))
            }
            None if node_report.is_overdue && self.joined_count < self.size => Err(format!(
                "join_timeout passed with {} of {} ranks joined; missing ranks: {}; {}",
                self.joined_count,
                self.size,
                self.format_missing_ranks(),
                format_hosts(self.iter_reports().chain([report]))
            )),
            None => Ok(()),
        }
    }

    fn record_node_end(
        &mut self,
        instance: JobInstance,
        failure: Option<RankFailure>,
        has_ended: bool,
    ) {
        let Some(ValidatedReport { node_report, .. }) = self.reports.get_mut(&instance) else {
            return;
        };
        node_report.first_failure = node_report.first_failure.take().or(failure.clone());
        self.first_failure = self.first_failure.take().or(failure);
        if has_ended && !std::mem::replace(&mut node_report.has_ended, true) {
            self.ended_count += 1;
        }
    }

    fn iterate_monitored_reports(&self) -> impl Iterator<Item = &ValidatedReport> {
        self.iter_reports()
            .filter(|report| !report.node_report.has_ended && report.address.id().node != self.root)
    }

    /// The earliest time at which a node times out, unless it reports first.
    pub(super) fn get_next_deadline(&self) -> Option<Instant> {
        self.iterate_monitored_reports().map(ValidatedReport::get_deadline).min()
    }

    /// Marks the nodes whose `link_timeout` has expired as lost, and returns their instances.
    pub(super) fn expire_silent_nodes(&mut self, now: Instant) -> Vec<JobInstance> {
        let expired_reports =
            self.iterate_monitored_reports().filter(|report| report.get_deadline() <= now);
        let lost_instances: Vec<_> =
            expired_reports.map(|report| report.address.id().job).collect();
        for instance in &lost_instances {
            let ValidatedReport { node_report, ranks, .. } = &self.reports[instance];
            if self.is_open() {
                self.failure =
                    Some(format!("{} was lost before the job started", node_report.host));
            }
            let timeout =
                humantime::format_duration(Duration::from_millis(node_report.link_timeout_ms));
            let loss_reason = Some(format!(
                "its node {} has not reported to the job's root for {timeout} (link_timeout)",
                node_report.host
            ));
            let loss = get_first_rank(ranks).map(|rank| RankFailure { rank, loss_reason });
            self.record_node_end(*instance, loss, true);
        }
        lost_instances
    }

    fn format_missing_ranks(&self) -> String {
        format_ranks(self.joined_ranks.gaps(&(0..self.size)))
    }

    pub(super) fn format_reported_nodes(&self) -> String {
        format_hosts(self.iter_reports())
    }

    pub(super) fn build_placement(&self) -> Placement {
        let mut reports: Vec<_> = self.iter_reports().collect();
        reports.sort_by_key(|report| get_first_rank(&report.ranks));
        Placement {
            nodes: reports
                .iter()
                .filter_map(|report| report.node_report.node_ranks.clone())
                .collect(),
        }
    }

    /// The status for the node that runs `instance`.
    pub(super) fn get_status(&self, instance: JobInstance) -> BootstrapStatus {
        let (node_report, is_running) =
            (self.get_report(instance).map(|report| &report.node_report), self.is_running());
        let others_ended_count = self.ended_count
            - usize::from(node_report.is_some_and(|node_report| node_report.has_ended));
        let root_report =
            self.get_instance_on(self.root).and_then(|instance| self.get_report(instance));
        let has_loss = self.first_failure.as_ref().is_some_and(|end| end.loss_reason.is_some());
        BootstrapStatus {
            joined_count: self.joined_count,
            missing_ranks: self.format_missing_ranks(),
            failure: self.failure.clone(),
            node_count: if is_running { self.reports.len() as u32 } else { 0 },
            placement: node_report
                .filter(|node_report| is_running && !node_report.is_placed)
                .map(|_| self.build_placement()),
            first_failure: self.first_failure.clone(),
            others_ended: is_running && !has_loss && others_ended_count + 1 == self.reports.len(),
            root_rank: root_report
                .filter(|report| !report.node_report.has_ended)
                .and_then(|report| get_first_rank(&report.ranks)),
        }
    }
}

/// Only a rank says which node it is on, so the nodes of missing ranks cannot be named.
fn format_hosts<'a>(reports: impl Iterator<Item = &'a ValidatedReport>) -> String {
    let mut hosts: Vec<_> = reports.map(|report| report.node_report.host.as_str()).collect();
    hosts.sort_unstable();
    let (listed_hosts, omitted_hosts) = hosts.split_at(hosts.len().min(MAX_FORMATTED_HOSTS));
    let text = format!("nodes that have reported: {}", listed_hosts.join(", "));
    if omitted_hosts.is_empty() { text } else { format!("{text} and {} more", omitted_hosts.len()) }
}

#[cfg(test)]
#[path = "root_state_tests.rs"]
mod tests;
