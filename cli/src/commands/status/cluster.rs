//! The text of many nodes' status: the nodes, their jobs, and the links that have a problem.

use trunkline_proto::grpc::StatusReply;

use crate::cluster::hosts::{NodeStatus, iterate_replies, summarize_answers};
use crate::cluster::jobs::ClusterJob;
use crate::cluster::links::LinkProblems;
use crate::format::{format_duration, format_lines, format_size, format_table};
use crate::status_summary::describe_node_state;

pub(super) fn format_cluster(nodes: &[NodeStatus]) -> Vec<String> {
    let jobs = ClusterJob::group_parts(iterate_replies(nodes).flat_map(|status| &status.jobs));
    let mut sections = vec![format_nodes(nodes)];
    sections.extend((!jobs.is_empty()).then(|| format_jobs(&jobs)));
    let links = LinkProblems::from_replies(iterate_replies(nodes)).list_descriptions();
    sections.extend((!links.is_empty()).then(|| format_lines("warning: ", links)));
    sections.push(format_lines("", [summarize_answers(nodes)]));
    sections
}

fn format_nodes(nodes: &[NodeStatus]) -> String {
    let rows = nodes.iter().map(|NodeStatus { host, status }| match status {
        Err(error) => [host, "NO ANSWER", "", "", "", "", "", "", error].map(String::from),
        Ok(status @ StatusReply { version, job_count, endpoint_count, trunk_count, .. }) => [
            host.clone(),
            describe_node_state(status).into(),
            version.clone(),
            format_duration(status.uptime_seconds),
            job_count.to_string(),
            endpoint_count.to_string(),
            trunk_count.to_string(),
            format_size(status.memory_bytes.values().sum()),
            match &status.journal_problem[..] {
                "" if !status.healthy => status.no_rdma_reason.clone(),
                problem => problem.into(),
            },
        ],
    });
    format_table(
        ["NODE", "STATE", "VERSION", "UP", "JOBS", "ENDPOINTS", "TRUNKS", "MEMORY", "NOTE"],
        rows,
    )
}

fn format_jobs(jobs: &[ClusterJob<'_>]) -> String {
    let rows = jobs.iter().map(|job| {
        let [name, user, slurm_job, ranks] = job.format_identity();
        [
            name,
            user,
            slurm_job,
            ranks,
            format_duration(job.parts.iter().map(|part| part.age_seconds).max().unwrap_or(0)),
            format_size(job.sum_parts(|part| part.network_sent_bytes)),
            format_size(job.sum_parts(|part| part.local_bytes)),
            job.format_hosts(),
            job.describe_problems(),
        ]
    });
    format_table(
        ["JOB", "USER", "SLURM", "RANKS", "AGE", "NETWORK", "LOCAL", "HOSTS", "NOTE"],
        rows,
    )
}
