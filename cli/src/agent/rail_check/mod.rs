//! One node's part of `trunkline check --rdma`. It runs as a rank of a job on TCP, one for each node.
//!
//! The nodes form pairs. A pair starts services on all adapter ports to find its rails, and then
//! services on each rail alone to test it. Rank 0 prints the [`report`].

mod pair;
mod report;
mod results;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use trunkline::Job;
use trunkline_server::ClusterKey;

use self::pair::{PairTest, ServiceFactory};
use self::results::NodeResults;
use crate::process::{build_runtime, print};
use crate::settings::SettingOverrides;

pub const SUBCOMMAND: &str = "check-rails";
/// The settings that describe the site's fabric, which the tested services take from the node's own.
const FABRIC_SETTINGS: [&str; 13] = [
    "interfaces",
    "exclude_interfaces",
    "devices",
    "exclude_devices",
    "rdma_interfaces",
    "bulk_lanes",
    "gid_index",
    "mtu",
    "partition_key",
    "service_level",
    "traffic_class",
    "timeout",
    "retry_count",
];

/// The options of `check --rdma` that every node gets.
#[derive(clap::Args)]
pub struct RailOptions {
    /// With --rdma: run only this conformance case; may be repeated
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
    /// With --rdma: use fewer and smaller messages, for slow links
    #[arg(long)]
    light: bool,
    /// With --rdma: how long one test on one rail may take
    #[arg(long, value_name = "TIME", default_value = "5m")]
    #[arg(value_parser = humantime::parse_duration)]
    rail_timeout: Duration,
    /// With --rdma: each node's settings [default: /etc/trunkline/trunkline.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl RailOptions {
    /// The command line that gives another process the same options.
    pub fn list_arguments(&self) -> Vec<std::ffi::OsString> {
        let timeout = format!("--rail-timeout={}", humantime::format_duration(self.rail_timeout));
        let cases = self.cases.iter().map(|name| format!("--case={name}"));
        let arguments = cases.chain([timeout]).chain(self.light.then(|| "--light".into()));
        let config = self.config.iter().flat_map(|path| ["--config".into(), path.into()]);
        arguments.map(Into::into).chain(config).collect()
    }
}

#[derive(clap::Args)]
pub struct RailCheckArguments {
    #[command(flatten)]
    options: RailOptions,
    #[arg(long)]
    strict: bool,
}

pub fn run_command(arguments: RailCheckArguments) -> anyhow::Result<ExitCode> {
    let RailCheckArguments { options, strict } = arguments;
    let config = SettingOverrides::default().load_config(options.config.as_deref())?;
    let settings =
        config.list_values().into_iter().filter(|(key, _)| FABRIC_SETTINGS.contains(&key.as_str()));
    let settings: Vec<_> = settings.map(|(key, value)| format!("{key}={value}")).collect();
    let mut job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    let mut key = ClusterKey::generate().to_text().into_bytes();
    job.broadcast(0, &mut key)?;
    let services =
        ServiceFactory { runtime: build_runtime()?, key: String::from_utf8(key)?, settings };

    let mut results = NodeResults::new(services.settings.clone());
    for peer in list_peers(rank, size) {
        PairTest { job: &mut job, peer, services: &services, options: &options }
            .run(&mut results)?;
    }
    let mut nodes = vec![results];
    if rank > 0 {
        send_value(&mut job, 0, &nodes[0])?;
        job.close()?;
        return Ok(ExitCode::SUCCESS);
    }
    for peer in 1..size {
        nodes.push(receive_value(&mut job, peer)?);
    }
    job.close()?;
    let report = report::build_report(&nodes);
    print(&report.text)?;
    Ok(u8::from(report.failure_count > 0 || strict && report.slow_count > 0).into())
}

/// The ranks that `rank` is paired with, in order. A last rank without a neighbor follows rank 1.
fn list_peers(rank: usize, size: usize) -> Vec<usize> {
    let extra_peer = (size % 2 == 1 && (rank == 0 || rank == size - 1)).then(|| size - 1 - rank);
    Some(rank ^ 1).filter(|&peer| peer < size).into_iter().chain(extra_peer).collect()
}

fn send_value(job: &mut Job, peer: usize, value: &impl Serialize) -> anyhow::Result<()> {
    Ok(job.send(peer, 0, &serde_json::to_vec(value)?)?)
}

fn receive_value<T: DeserializeOwned>(job: &mut Job, peer: usize) -> anyhow::Result<T> {
    let mut bytes = vec![0u8; job.probe(peer, 0)?.len];
    job.recv(peer, 0, &mut bytes)?;
    serde_json::from_slice(&bytes).with_context(|| format!("rank {peer} runs another release"))
}

#[test]
fn every_rank_has_a_peer_that_lists_it() {
    for (rank, size) in (2..8).flat_map(|size| (0..size).map(move |rank| (rank, size))) {
        let peers = list_peers(rank, size);
        assert!(!peers.is_empty() && peers.iter().all(|&it| list_peers(it, size).contains(&rank)));
    }
}
