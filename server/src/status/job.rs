//! The status of one job on this node, and its summary in the log.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use trunkline_proto::grpc::{AwaitedEndpoint, EndpointStatus, JobStatus};
use trunkline_proto::ids::EndpointNumber;
use trunkline_proto::limits::MIN_REPORTED_WAIT;
use trunkline_proto::shm::{Member, Wait, get_job_tag};

use super::job_group::JobGroup;
use super::user_names::UserNames;
use crate::bootstrap::BootstrapCoordinator;
use crate::core::{BlockedCounts, Snapshot};
use crate::counters::{
    add_engine_counts, add_job_counts, add_member_counts, get_unexpected_bytes, set_byte_totals,
};
use crate::direct::DirectCounts;
use crate::job::{Endpoint, EndpointState, Job};
use crate::rank_set::{count_ranks, format_ranks};

/// Combines a job's state with one set of engine snapshots.
pub(super) struct JobStatusBuilder<'a> {
    pub host: &'a str,
    pub engine_count: usize,
    pub coordinator: &'a BootstrapCoordinator,
    pub user_names: &'a UserNames,
    pub snapshots: &'a [Snapshot],
    pub direct: DirectCounts,
}

impl JobStatusBuilder<'_> {
    pub(super) fn build_status(&self, group: &JobGroup, with_endpoints: bool) -> JobStatus {
        let parts = group.parts().iter().map(|job| self.build_part(job, with_endpoints));
        let mut status = parts.reduce(merge_parts).expect("a group is not empty");
        set_byte_totals(&mut status);
        status
    }

    fn build_part(&self, job: &Job, with_endpoints: bool) -> JobStatus {
        let root_status = self.coordinator.get_status(job.instance());
        let reported_nodes = self.coordinator.format_reported_nodes(job.instance());
        let (state, launch) = (job.lock_state(), &job.spec().launch);
        let (ranks, endpoints) = (state.ranks(), state.endpoints());
        let bootstrap_status = root_status.as_ref().unwrap_or(ranks.status());
        let phase = match ranks.status().failure {
            Some(_) => "failed",
            None if endpoints.live_count() == 0 => "ending",
            None if job.key().is_ranked && !ranks.is_placed() => "gathering",
            None => "running",
        };
        let (kind, size, joined, local_ranks) = match &job.spec().ranked {
            Some(ranked) => (
                if job.key().is_for_collectives() { "mpi" } else { "ranked" },
                ranked.size,
                bootstrap_status.joined_count.max(ranks.local_rank_count() as u32),
                ranks.get_local_ranks(),
            ),
            None if launch.rank.is_some() => {
                ("mpi", launch.size, launch.size, endpoints.launch_ranks().clone())
            }
            None => ("open", 0, 0, Default::default()),
        };
        let mut status = JobStatus {
            name: job.key().get_display_name().into(),
            uid: job.key().uid,
            user: self.user_names.get_name(job.key().uid),
            kind: kind.into(),
            slurm_job: launch.slurm_job,
            slurm_nodes: launch.slurm_nodes.clone(),
            instance: job.instance().to_string(),
            host: self.host.into(),
            phase: phase.into(),
            size,
            joined,
            missing_ranks: bootstrap_status.missing_ranks.clone(),
            rank_count: count_ranks(&local_ranks),
            ranks: format_ranks(local_ranks.into_iter()),
            problem: ranks.describe_problem().or(reported_nodes).unwrap_or_default(),
            node_count: bootstrap_status.node_count.max(launch.node_count),
            endpoint_count: endpoints.member_count() as u32,
            weight: job.get_share().weight.get(),
            age_seconds: job.start_time().elapsed().as_secs(),
            direct_connections: self.direct.by_job.get(&job.instance()).copied().unwrap_or(0),
            ..state.totals().clone()
        };
        // Once an engine has removed the job, its counters are in the totals instead.
        let is_in_totals =
            state.closing_engine_count().is_some_and(|count| count < self.engine_count);
        let reports = self.snapshots.iter().flat_map(|snapshot| &snapshot.jobs);
        for report in reports.filter(|report| report.job == job.instance() && !is_in_totals) {
            add_engine_counts(&mut status, report);
            add_blocked_counts(&mut status, &report.blocked);
            status.in_flight += report.submitted + report.operations;
        }
        for (number, endpoint) in endpoints.iter() {
            let segment = state.segment().filter(|_| endpoint.state().is_member());
            let member = segment.map(|segment| segment.member(endpoint.slot()));
            if let Some(member) = member {
                add_member_counts(&mut status, member);
                status.unexpected_bytes =
                    status.unexpected_bytes.saturating_add(get_unexpected_bytes(member));
            }
            if with_endpoints {
                status.endpoints.push(build_endpoint_status(job, number, endpoint, member));
            }
        }
        status
    }

    /// Logs one line for a job that has finished.
    pub(super) fn log_summary(&self, job: &Job) {
        let mut status = self.build_part(job, false);
        set_byte_totals(&mut status);
        let sent = status.sent_by_protocol.iter().chain(&status.sent_by_route);
        let sent =
            sent.map(|(label, traffic)| format!("{label} {} ({} B)", traffic.count, traffic.bytes));
        let get_nonempty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        tracing::info!(
            job = status.name,
            uid = status.uid,
            user = get_nonempty(&status.user),
            slurm_job = (status.slurm_job != 0).then_some(status.slurm_job),
            slurm_nodes = get_nonempty(&status.slurm_nodes),
            ranks = status.size,
            nodes = (status.node_count != 0).then_some(status.node_count),
            host = status.host,
            local_ranks = get_nonempty(&status.ranks),
            seconds = job.start_time().elapsed().as_millis() as f64 / 1000.0,
            network_sent_bytes = status.network_sent_bytes,
            network_received_bytes = status.network_received_bytes,
            local_bytes = status.local_bytes,
            sent = sent.collect::<Vec<_>>().join(", "),
            resends = status.resends,
            problem = job.lock_state().ranks().describe_problem(),
            "a job has ended",
        );
    }
}

/// Adds the job that runs an MPI job's collectives to that job.
fn merge_parts(mut job: JobStatus, mut collectives: JobStatus) -> JobStatus {
    add_job_counts(&mut job, &collectives);
    job.node_count = job.node_count.max(collectives.node_count);
    job.endpoint_count += collectives.endpoint_count;
    job.direct_connections += collectives.direct_connections;
    job.in_flight += collectives.in_flight;
    job.unexpected_bytes = job.unexpected_bytes.saturating_add(collectives.unexpected_bytes);
    job.endpoints.append(&mut collectives.endpoints);
    for (cause, flow_count) in collectives.held_back {
        *job.held_back.entry(cause).or_default() += flow_count;
    }
    if job.problem.is_empty() {
        job.problem = collectives.problem;
    }
    // The launcher's variables may not have given the rank, which the MPI library has.
    if job.size == 0 && collectives.size > 0 {
        (job.kind, job.size, job.joined) = (collectives.kind, collectives.size, collectives.size);
        (job.ranks, job.rank_count) = (collectives.ranks, collectives.rank_count);
    }
    job
}

fn add_blocked_counts(status: &mut JobStatus, blocked: &BlockedCounts) {
    let BlockedCounts { by_connection, by_receiver, by_window, by_rate_cap, by_trunk } = *blocked;
    let causes = ["link", "receiver", "window", "rate_limit", "trunk"].into_iter();
    let flow_counts = [by_connection, by_receiver, by_window, by_rate_cap, by_trunk];
    for (cause, flow_count) in causes.zip(flow_counts).filter(|(_, count)| *count > 0) {
        *status.held_back.entry(cause.into()).or_default() += flow_count;
    }
}

fn build_endpoint_status(
    job: &Job,
    number: EndpointNumber,
    endpoint: &Endpoint,
    member: Option<&Member>,
) -> EndpointStatus {
    let state = match endpoint.state() {
        EndpointState::Draining(_) => "ended",
        _ if endpoint.process().is_stopped() => "stopped",
        EndpointState::Reserved => "attaching",
        EndpointState::ResumePending => "awaited",
        EndpointState::Attached => "attached",
    };
    let is_ranked = job.key().is_ranked;
    let status = EndpointStatus {
        number: number.0,
        rank: if is_ranked { Some(number.0) } else { endpoint.launch_rank() },
        is_ranked,
        job_tag: get_job_tag(job.instance()),
        pid: endpoint.process().pid,
        state: state.into(),
        unexpected_bytes: member.map_or(0, get_unexpected_bytes),
        ..EndpointStatus::default()
    };
    let Some(member) = member else { return status };
    let now = Duration::try_from(clock_gettime(ClockId::MonotonicCoarse)).unwrap_or_default();
    let (idle_time, wait_time) = member.wait.read_durations(now);
    let (idle_ms, wait_ms) = (idle_time.as_millis() as u32, wait_time.as_millis() as u32);
    if idle_time >= MIN_REPORTED_WAIT || wait_time < MIN_REPORTED_WAIT {
        return EndpointStatus { idle_ms, wait_ms, ..status };
    }
    let wait = member.wait.read_wait();
    let awaited = wait.endpoints.iter().map(|endpoint| AwaitedEndpoint {
        job_tag: endpoint.job_tag,
        number: endpoint.number.0,
        is_receiver: endpoint.is_receiver,
    });
    EndpointStatus {
        idle_ms,
        wait_ms,
        waiting_for: describe_wait(&wait, is_ranked),
        awaited: awaited.collect(),
        awaits_others: wait.has_wildcard || wait.has_unlisted,
        is_blocked: wait.is_blocked,
        ..status
    }
}

/// The number of an open job's endpoint means nothing on another node, so it is left out.
fn describe_wait(wait: &Wait, is_ranked: bool) -> String {
    let peer_kind = if is_ranked { "rank" } else { "endpoint" };
    let Some(endpoint) = wait.endpoints.first() else {
        return match wait.has_wildcard {
            true => format!("a message from any {peer_kind}"),
            false => "several things".into(),
        };
    };
    let peer =
        if is_ranked { format!("rank {}", endpoint.number) } else { "another endpoint".into() };
    if endpoint.is_receiver {
        format!("{peer} to receive")
    } else {
        format!("a message from {peer}")
    }
}
