//! The options that name the nodes to ask, and the status of each.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{StatusReply, StatusRequest};

use crate::launcher::hostfile::HostFile;
use crate::service_client;

#[derive(clap::Args)]
pub struct HostList {
    /// Ask these nodes through their services, such as 'node[01-16],login'
    #[arg(long, value_name = "LIST", conflicts_with = "hostfile")]
    hosts: Option<String>,
    /// Ask the nodes in this file, one per line
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// How long each of those nodes may take to answer
    #[arg(long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

impl HostList {
    /// The hosts that were named, if any were.
    pub fn read_hosts(&self) -> anyhow::Result<Option<Vec<String>>> {
        let file = match (&self.hostfile, &self.hosts) {
            (Some(path), _) => HostFile::read(path)?,
            (_, Some(list)) => HostFile::parse(list, "--hosts")?,
            (None, None) => return Ok(None),
        };
        Ok(Some(list_host_names(&file)))
    }
}

/// Each host that has a slot, once.
pub fn list_host_names(file: &HostFile) -> Vec<String> {
    let indexes: BTreeSet<_> = file.entries.iter().map(|entry| entry.host).collect();
    indexes.into_iter().map(|index| file.hosts[index].name.clone()).collect()
}

/// The answer of one node.
pub struct NodeStatus {
    /// As the user named it.
    pub host: String,
    pub status: Result<StatusReply, String>,
}

/// The summary of each of `hosts`: with all jobs, or with those that match a nonempty `job`.
pub async fn fetch_summaries(
    socket: &Path,
    hosts: &[String],
    job: &str,
    timeout: Duration,
) -> anyhow::Result<Vec<NodeStatus>> {
    let request = StatusRequest { job: job.into(), all_nodes: false, is_summary: true };
    let results =
        service_client::call_nodes(socket, hosts, Some(Request::Status(request)), timeout);
    let nodes = hosts.iter().zip(results.await?).map(|(host, result)| NodeStatus {
        host: host.clone(),
        status: result.map(|result| result.status.unwrap_or_default()),
    });
    Ok(nodes.collect())
}

/// The nodes that have answered. One that was named in two ways is returned once.
pub fn iterate_replies(nodes: &[NodeStatus]) -> impl Iterator<Item = &StatusReply> {
    let mut node_ids = BTreeSet::new();
    let replies = nodes.iter().filter_map(|node| node.status.as_ref().ok());
    replies.filter(move |status| node_ids.insert(&status.node))
}

/// A line with the number of nodes, and the names of those that have not answered.
pub fn summarize_answers(nodes: &[NodeStatus]) -> String {
    let silent_nodes = nodes.iter().filter(|node| node.status.is_err());
    let silent_hosts: Vec<_> = silent_nodes.map(|node| node.host.as_str()).collect();
    match silent_hosts.len() {
        0 => format!("Nodes: {}. All answered.", nodes.len()),
        count => {
            format!("Nodes: {}. No answer from {count}: {}.", nodes.len(), silent_hosts.join(", "))
        }
    }
}
