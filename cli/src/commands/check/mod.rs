//! `trunkline check`: checks nodes and the links between them, and suggests a fix for each problem.
//!
//! It reads each node's status and runs link tests in [`rounds`], through the nodes' [`services`], or
//! through an agent that the [`coordinator`] starts on each. [`findings`] evaluates the [`results`].

mod baseline;
mod coordinator;
mod findings;
mod rdma;
mod results;
mod rounds;
mod services;
#[cfg(test)]
mod tests;

use std::process::ExitCode;
use std::time::Duration;

use self::baseline::Baseline;
use self::coordinator::Coordinator;
use self::findings::{Finding, Severity};
use self::results::{LinkResult, NodeResult};
use self::services::ServiceCheck;
use crate::agent::rail_check::RailOptions;
use crate::cluster::hosts::list_host_names;
use crate::format::{
    abbreviate_list, escape_control_characters, format_limit, format_size, format_table,
};
use crate::launcher::host_options::HostOptions;
use crate::launcher::hostfile::HostFile;
use crate::process::{print, raise_descriptor_limit};
use crate::service_client;

#[derive(clap::Args)]
pub struct CheckArguments {
    #[command(flatten)]
    hosts: HostOptions,
    /// Test the link between every two nodes, instead of three links of each node
    #[arg(long)]
    all_pairs: bool,
    /// Instead, run the conformance cases over every RDMA rail, and print a report
    #[arg(long, conflicts_with = "all_pairs")]
    rdma: bool,
    #[command(flatten)]
    rail_options: RailOptions,
    /// Check only this node, and that most of these have its cluster key
    #[arg(long, value_name = "LIST", conflicts_with_all = ["placement", "rdma"])]
    peers: Option<String>,
    /// Exit with 1 for warnings too
    #[arg(long)]
    strict: bool,
    /// How long a service or a link may take to answer
    #[arg(long, value_name = "TIME", default_value = "20s")]
    #[arg(value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    socket: service_client::SocketOption,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(arguments: CheckArguments) -> anyhow::Result<ExitCode> {
    raise_descriptor_limit();
    if arguments.rdma {
        return rdma::check_rails(&arguments.hosts, &arguments.rail_options, arguments.strict)
            .await;
    }
    let peers =
        arguments.peers.as_ref().map(|list| HostFile::parse(list, "--peers")).transpose()?;
    let (nodes, links) = collect_results(&arguments).await?;
    let mut findings = findings::collect_findings(&nodes, &links);
    if let (Some(peers), [NodeResult { name, info: Ok(_) }]) = (peers, &nodes[..]) {
        let (socket, peers) = (arguments.socket.resolve_path(), list_host_names(&peers));
        let keys = services::compare_keys(&socket, &peers, arguments.timeout).await?;
        findings.extend(findings::evaluate_peer_keys(name, &keys));
        findings.sort_by_key(|finding| finding.severity);
    }
    let mut sections = vec![format_node_table(&nodes)];
    sections.extend((!links.is_empty()).then(|| format_link_table(&links)));
    sections.extend(findings.iter().map(format_finding));
    let error_count = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
    let warning_count = findings.len() - error_count;
    sections.push(format!(
        "Nodes: {}. Links: {}. Errors: {error_count}. Warnings: {warning_count}.\n",
        nodes.len(),
        links.len()
    ));
    print(&sections.join("\n"))?;
    Ok(u8::from(error_count > 0 || arguments.strict && warning_count > 0).into())
}

/// Uses the services unless an option asks for a login, or this node's service cannot be used.
async fn collect_results(
    arguments: &CheckArguments,
) -> anyhow::Result<(Vec<NodeResult>, Vec<LinkResult>)> {
    let CheckArguments { hosts, socket, timeout, all_pairs, .. } = arguments;
    if let Some(file) = hosts.read()?.filter(|_| hosts.rsh.is_none() && hosts.remote_path.is_none())
    {
        match ServiceCheck::connect(socket.resolve_path(), *timeout).await {
            Ok(check) => {
                if !check.may_measure() {
                    eprintln!(
                        "Only root measures links through the services; `--rsh ssh` logs in to do so."
                    );
                }
                return check.check_nodes(&list_host_names(&file), *all_pairs).await;
            }
            Err(error) => eprintln!("Logging in to the nodes, because {error:#}"),
        }
    }
    let mut coordinator = Coordinator::start(hosts, *timeout)?;
    let nodes = coordinator.inspect_nodes(socket.get_explicit_path()).await;
    let links = coordinator.test_links(&nodes, *all_pairs).await;
    coordinator.finish().await;
    Ok((nodes, links))
}

fn format_finding(Finding { severity, locations, message, fix }: &Finding) -> String {
    let severity = if *severity == Severity::Error { "error" } else { "warning" };
    let line = escape_control_characters(&format!(
        "{severity}: {}: {message}",
        abbreviate_list(locations)
    ));
    format!("{line}\n  fix: {fix}\n")
}

fn format_node_table(nodes: &[NodeResult]) -> String {
    let rows = nodes.iter().map(|NodeResult { name, info }| match info {
        Err(_) => [name, "-", "-", "-", "-", "NO ANSWER"].map(String::from),
        Ok(info) => [
            name.clone(),
            info.version.clone(),
            info.peer_address.clone().unwrap_or("no key".into()),
            format_limit(info.locked_limit_bytes, format_size),
            format_limit(info.descriptor_limit, |count| count.to_string()),
            if info.ports.is_empty() { "none".into() } else { info.ports.join("; ") },
        ],
    });
    format_table(["NODE", "VERSION", "PEER PORT", "LOCKED MEMORY", "DESCRIPTORS", "RDMA"], rows)
}

fn format_link_table(links: &[LinkResult]) -> String {
    let baseline = Baseline::from_links(links);
    let rows = links.iter().map(|link| {
        let [from, to] = link.node_names.clone();
        let state = match (link.probe_errors.iter().flatten().count(), &link.result) {
            (2, _) | (_, Some(Err(_))) => "BROKEN",
            (1, _) => "ONE WAY",
            (_, Some(Ok(measurement))) if baseline.is_slow(measurement) => "SLOW",
            _ => "ok",
        };
        let Some(Ok(measurement)) = &link.result else {
            return [&from, &to, "-", "-", "-", state].map(String::from);
        };
        [
            from,
            to,
            measurement.transport.clone(),
            format!("{:.1} us", measurement.latency_seconds * 1e6),
            format!("{}/s", format_size(measurement.bytes_per_second as u64)),
            state.into(),
        ]
    });
    format_table(["FROM", "TO", "TRANSPORT", "LATENCY", "BANDWIDTH", "STATE"], rows)
}
