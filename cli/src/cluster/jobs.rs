//! A job on all of its nodes. Its *parts*, one for each node, have the same user and name.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use trunkline::launcher::node_list;
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{JobStatus, StatusReply, StatusRequest};
use trunkline_proto::limits::MAX_NODE_CALL_TIMEOUT;

use super::hosts::{NodeStatus, fetch_summaries, summarize_answers};
use crate::format::abbreviate_list;
use crate::service_client;
use crate::status_summary::{describe_job_problems, get_user_name};

/// The phase of a part whose node did not answer.
pub const UNREACHABLE: &str = "unreachable";

/// Never empty.
pub struct ClusterJob<'a> {
    pub parts: Vec<&'a JobStatus>,
}

impl<'a> ClusterJob<'a> {
    /// The jobs are in the order of their first parts.
    pub fn group_parts(parts: impl IntoIterator<Item = &'a JobStatus>) -> Vec<Self> {
        let (mut jobs, mut indexes) = (Vec::new(), BTreeMap::new());
        for part in parts {
            let key = (part.uid, &part.name, part.kind == "ranked");
            let index = *indexes.entry(key).or_insert_with(|| {
                jobs.push(Self { parts: Vec::new() });
                jobs.len() - 1
            });
            jobs[index].parts.push(part);
        }
        jobs
    }

    pub fn get_first_part(&self) -> &'a JobStatus {
        self.parts[0]
    }

    pub fn sum_parts(&self, get_value: impl Fn(&JobStatus) -> u64) -> u64 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(get_value(part)))
    }

    /// Whether an MPI job has ranks that are in none of its parts.
    fn has_missing_parts(&self) -> bool {
        let first = self.get_first_part();
        first.kind == "mpi" && self.sum_parts(|part| part.rank_count.into()) < first.size.into()
    }

    /// The cells for the columns `JOB`, `USER`, `SLURM` and `RANKS`.
    pub fn format_identity(&self) -> [String; 4] {
        let first = self.get_first_part();
        let slurm_job =
            if first.slurm_job == 0 { String::new() } else { first.slurm_job.to_string() };
        let ranks = match first.size {
            0 => format!("{} endpoints", self.sum_parts(|part| part.endpoint_count.into())),
            size => format!("{} of {size}", self.sum_parts(|part| part.rank_count.into())),
        };
        [first.name.clone(), get_user_name(first), slurm_job, ranks]
    }

    pub fn format_hosts(&self) -> String {
        abbreviate_list(&Vec::from_iter(self.parts.iter().map(|part| &part.host)))
    }

    /// The problems of the first part that has any.
    pub fn describe_problems(&self) -> String {
        let mut problems = self.parts.iter().map(|part| (&part.host, describe_job_problems(part)));
        match problems.find(|(_, problem)| !problem.is_empty()) {
            Some((host, problem)) if self.parts.len() > 1 => format!("{host}: {problem}"),
            problem => problem.map(|(_, problem)| problem).unwrap_or_default(),
        }
    }
}

/// This node's status, with every part of the jobs that have the name or Slurm job id `job`. The
/// search starts at `hosts`, or else at this node. Fails if there is no such job.
pub async fn find_job_parts(
    socket: &Path,
    job: &str,
    hosts: Option<Vec<String>>,
    timeout: Duration,
) -> anyhow::Result<StatusReply> {
    let request = StatusRequest { job: job.into(), all_nodes: hosts.is_none(), is_summary: false };
    let mut status = service_client::fetch_status(socket, request.clone()).await?;
    let mut nodes = Vec::new();
    if let Some(hosts) = hosts {
        nodes = fetch_summaries(socket, &hosts, job, timeout).await?;
        status.jobs.clear();
        add_parts(&mut status.jobs, list_parts(&nodes));
        let answers = summarize_answers(&nodes);
        ensure!(!status.jobs.is_empty(), "you have no job {job:?} on those nodes. {answers}");
        let is_complete = |job: &ClusterJob<'_>| {
            job.sum_parts(|part| part.rank_count.into()) >= job.get_first_part().size.into()
        };
        let has_job =
            |node: &&NodeStatus| node.status.as_ref().is_ok_and(|status| !status.jobs.is_empty());
        if !ClusterJob::group_parts(&status.jobs).iter().all(is_complete)
            && let Some(node) = nodes.iter().find(has_job)
        {
            let request = Request::Status(StatusRequest { all_nodes: true, ..request });
            let result =
                service_client::call_node(socket, &node.host, request, MAX_NODE_CALL_TIMEOUT);
            add_parts(&mut status.jobs, result.await?.status.unwrap_or_default().jobs);
        }
    }
    let host = &status.host;
    ensure!(!status.jobs.is_empty(), "you have no job {job:?} on {host}; --hosts asks other nodes");
    // A node whose ranks have exchanged no message has no trunk that would lead to it.
    let slurm_hosts = list_incomplete_jobs(&status.jobs)
        .iter()
        .find_map(|first_part| node_list::expand(&first_part.slurm_nodes).ok());
    if let Some(hosts) = slurm_hosts {
        nodes.extend(fetch_summaries(socket, &hosts, job, timeout).await?);
        add_parts(&mut status.jobs, list_parts(&nodes));
    }
    add_unreachable_parts(&mut status.jobs, &nodes);
    Ok(status)
}

fn list_parts(nodes: &[NodeStatus]) -> Vec<JobStatus> {
    nodes.iter().flat_map(|node| &node.status).flat_map(|status| status.jobs.clone()).collect()
}

/// The first part of each MPI job that lacks some.
fn list_incomplete_jobs(parts: &[JobStatus]) -> Vec<JobStatus> {
    let jobs = ClusterJob::group_parts(parts).into_iter().filter(ClusterJob::has_missing_parts);
    jobs.map(|job| job.get_first_part().clone()).collect()
}

/// Adds those of `new_parts` that are new, or that replace a node's failure to answer.
fn add_parts(parts: &mut Vec<JobStatus>, new_parts: Vec<JobStatus>) {
    let get_key = |part: &JobStatus| {
        (part.contact.as_ref().map(|contact| contact.node.clone()), part.uid, part.name.clone())
    };
    let mut indexes: BTreeMap<_, _> = parts.iter().map(get_key).zip(0..).collect();
    for part in new_parts {
        match *indexes.entry(get_key(&part)).or_insert(parts.len()) {
            index if index == parts.len() => parts.push(part),
            index if parts[index].phase == UNREACHABLE => parts[index] = part,
            _ => {}
        }
    }
}

/// A node that was asked by name and did not answer may have the ranks that an MPI job lacks.
fn add_unreachable_parts(parts: &mut Vec<JobStatus>, nodes: &[NodeStatus]) {
    let errors = nodes.iter().filter_map(|node| Some((&node.host, node.status.as_ref().err()?)));
    let errors: BTreeMap<_, _> = errors.collect();
    for JobStatus { name, uid, user, kind, size, .. } in list_incomplete_jobs(parts) {
        let part = JobStatus {
            name,
            uid,
            user,
            kind,
            size,
            phase: UNREACHABLE.into(),
            ..Default::default()
        };
        parts.extend(errors.iter().map(|(&host, &error)| JobStatus {
            host: host.clone(),
            problem: error.clone(),
            ..part.clone()
        }));
    }
}
