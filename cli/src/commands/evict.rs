//! `trunkline evict`: ends one job's endpoints on all of its nodes. It sends its processes no signal.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{EvictRequest, JobStatus, NodeCallResult};

use crate::cluster::hosts::{HostList, NodeStatus, fetch_summaries};
use crate::cluster::jobs::{ClusterJob, find_job_parts};
use crate::format::{abbreviate_list, format_lines};
use crate::process::print;
use crate::service_client;
use crate::status_summary::get_user_name;

const MIN_EVICTION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct EvictArguments {
    /// The job's name, or a Slurm job id for all of its steps
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: String,
    /// The name or id of the job's user, if several users have such a job
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    #[command(flatten)]
    hosts: HostList,
    #[command(flatten)]
    socket: service_client::SocketOption,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(
    EvictArguments { job, user, hosts, socket }: EvictArguments,
) -> anyhow::Result<ExitCode> {
    let socket = socket.resolve_path();
    let mut status = find_job_parts(&socket, &job, hosts.read_hosts()?, hosts.timeout).await?;
    if let Some(user) = &user {
        status.jobs.retain(|part| part.user == *user || user.parse() == Ok(part.uid));
        ensure!(!status.jobs.is_empty(), "user {user:?} has no job {job:?}");
    }
    let jobs = ClusterJob::group_parts(&status.jobs);
    let first_parts = jobs.iter().map(ClusterJob::get_first_part);
    let users: BTreeSet<_> = first_parts.map(|part| (part.uid, get_user_name(part))).collect();
    let users = Vec::from_iter(users.into_iter().map(|(_, name)| name));
    ensure!(
        users.len() == 1,
        "{} each have a job {job:?}; choose one with --user",
        abbreviate_list(&users)
    );

    let (mut lines, mut errors) = (Vec::new(), Vec::new());
    for job in jobs {
        let JobStatus { name, uid, .. } = job.get_first_part();
        let request = Request::Evict(EvictRequest { job: name.clone(), uid: *uid });
        let timeout = hosts.timeout.max(MIN_EVICTION_TIMEOUT);
        let results = call_part_nodes(&socket, &job.parts, &status.node, request, timeout).await?;
        let (mut evicted_hosts, mut endpoint_count) = (Vec::new(), 0);
        for (part, result) in job.parts.iter().zip(results) {
            match result {
                Ok(result) => {
                    endpoint_count += result.evicted_endpoints;
                    evicted_hosts.push(&part.host);
                }
                Err(error) => {
                    errors.push(format!("cannot evict {name} from {}: {error}", part.host))
                }
            }
        }
        if !evicted_hosts.is_empty() {
            lines.push(format!(
                "Evicted {name} of {} from {}.",
                users[0],
                abbreviate_list(&evicted_hosts)
            ));
            let expected_count = job.sum_parts(|part| part.endpoint_count.into());
            if endpoint_count == 0 && expected_count > 0 {
                errors.push(format!("none of the {expected_count} endpoints of {name} was found"));
            }
        }
    }
    print(&format_lines("", lines))?;
    let exit_code = if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    eprint!("{}", format_lines("trunkline: ", errors));
    Ok(exit_code)
}

/// The addresses of the node of `part`, best first. Never empty.
fn list_addresses(part: &JobStatus, local_node: &str) -> Vec<String> {
    match &part.contact {
        Some(contact) if contact.node == local_node => vec![String::new()],
        Some(contact) if !contact.addresses.is_empty() => contact.addresses.clone(),
        _ => vec![part.host.clone()],
    }
}

/// Fails unless the node that has answered is that of `part`. Several nodes can have one address,
/// such as that of a container bridge.
fn check_node_id(part: &JobStatus, node: NodeStatus) -> Result<(), String> {
    let status = node.status?;
    match &part.contact {
        Some(contact) if contact.node != status.node => {
            Err(format!("{} reached {}, which is another node", node.host, status.host))
        }
        _ => Ok(()),
    }
}

/// Calls the node of each of `parts` at one of its addresses after another, until it answers. A
/// node's error lists those of all its addresses.
async fn call_part_nodes(
    socket: &Path,
    parts: &[&JobStatus],
    local_node: &str,
    request: Request,
    timeout: Duration,
) -> anyhow::Result<Vec<Result<NodeCallResult, String>>> {
    let addresses = Vec::from_iter(parts.iter().map(|part| list_addresses(part, local_node)));
    let (mut results, mut errors) = (vec![None; parts.len()], vec![Vec::new(); parts.len()]);
    for attempt in 0..addresses.iter().map(Vec::len).max().unwrap_or(0) {
        let (indexes, hosts): (Vec<usize>, Vec<String>) = (0..parts.len())
            .filter(|&index| results[index].is_none())
            .filter_map(|index| Some((index, addresses[index].get(attempt)?.clone())))
            .unzip();
        let nodes = fetch_summaries(socket, &hosts, &parts[0].name, timeout).await?;
        let (mut verified_indexes, mut verified_hosts) = (Vec::new(), Vec::new());
        for ((index, host), node) in indexes.into_iter().zip(hosts).zip(nodes) {
            match check_node_id(parts[index], node) {
                Ok(()) => {
                    verified_indexes.push(index);
                    verified_hosts.push(host);
                }
                Err(error) => errors[index].push(error),
            }
        }
        let replies =
            service_client::call_nodes(socket, &verified_hosts, Some(request.clone()), timeout);
        for (index, reply) in verified_indexes.into_iter().zip(replies.await?) {
            match reply {
                Ok(result) => results[index] = Some(result),
                Err(error) => errors[index].push(error),
            }
        }
    }
    Ok(results
        .into_iter()
        .zip(errors)
        .map(|(result, errors)| result.ok_or_else(|| errors.join("; ")))
        .collect())
}
