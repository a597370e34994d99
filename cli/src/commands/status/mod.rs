//! `trunkline status`: prints the status of a node, of many nodes, or of one job on all its nodes.
//!
//! For a job, [`ranks`] resolves what each rank waits for, and [`conclusion`] follows those waits.

mod cluster;
mod conclusion;
mod job;
mod node;
mod ranks;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use serde_json::json;
use trunkline_proto::grpc::StatusRequest;

use self::job::JobReport;
use crate::cluster::hosts::{HostList, NodeStatus, fetch_summaries};
use crate::cluster::jobs::{ClusterJob, find_job_parts};
use crate::process::print;
use crate::service_client;

#[derive(clap::Args)]
pub struct StatusArguments {
    /// Show the job with this name or Slurm job id on all of its nodes, and what it waits for
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: Option<String>,
    #[command(flatten)]
    hosts: HostList,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    socket: service_client::SocketOption,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(arguments: StatusArguments) -> anyhow::Result<ExitCode> {
    let (socket, timeout) = (arguments.socket.resolve_path(), arguments.hosts.timeout);
    let sections = match (&arguments.job, arguments.hosts.read_hosts()?) {
        (Some(job), hosts) => {
            let status = find_job_parts(&socket, job, hosts, timeout).await?;
            let reports = ClusterJob::group_parts(&status.jobs).into_iter().map(JobReport::new);
            if arguments.json {
                let mut value = serde_json::to_value(&status)?;
                value["conclusions"] = reports.map(|report| report.to_json()).collect();
                return print_json(&value);
            }
            reports.flat_map(|report| report.format_sections()).collect()
        }
        (None, Some(hosts)) => {
            let nodes = fetch_summaries(&socket, &hosts, "", timeout).await?;
            if arguments.json {
                let nodes = nodes.iter().map(|NodeStatus { host, status }| {
                    json!({ "host": host, "status": status.as_ref().ok(), "error": status.as_ref().err() })
                });
                return print_json(&json!({ "nodes": Vec::from_iter(nodes) }));
            }
            cluster::format_cluster(&nodes)
        }
        (None, None) => {
            let status = service_client::fetch_status(&socket, StatusRequest::default()).await?;
            if arguments.json {
                return print_json(&status);
            }
            node::format_node(&status)
        }
    };
    print(&sections.join("\n"))
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<ExitCode> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}
