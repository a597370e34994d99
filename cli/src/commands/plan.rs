//! `trunkline plan`: one node's memory for a cluster's shape. docs/memory.md has the formulas.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use serde::Serialize;
use trunkline_proto::limits::{MAX_NODES, MAX_RANKS, MAX_SLOTS, SEND_POOL_BYTES};
use trunkline_proto::shm::{FastRing, Port, Ring};
use trunkline_server::Config;
use trunkline_server::config::Transport;
use trunkline_server::transport::verbs::{Class, PinnedEstimate, Sizing};

use crate::format::{format_size, format_table};
use crate::process::print;
use crate::settings::SettingOverrides;

const KIB: u64 = 1 << 10;
/// The message size of `bench footprint`.
const MESSAGE_BYTES: u64 = 4 * KIB;
/// Measured on a release build: an idle service's heap and stacks.
const SERVICE_BYTES: u64 = 1520 * KIB;
/// Measured: a trunk's state in the engine and the control plane.
const TRUNK_BYTES: u64 = 12 * KIB;
/// Measured: the service's state for an endpoint, and the first pages of its tables and rings.
const ENDPOINT_BYTES: u64 = 24 * KIB;
/// An idle pair's state for both directions. Measured: 75 bytes in the client and 240 in the engine.
/// The rest is for the provider's tables, and for hash tables that have just doubled.
const PAIR_BYTES: u64 = 384;
/// A direct connection's read and batch buffers, replay log and state. Its socket buffers are the kernel's.
const DIRECT_CONNECTION_BYTES: u64 = 256 * KIB;
/// An estimate of a queue pair's work queues and context. It depends on the adapter.
const QUEUE_PAIR_BYTES: u64 = 16 * KIB;

#[derive(clap::Args)]
pub struct PlanArguments {
    /// The number of nodes in the job
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_NODES.into()))]
    nodes: u64,
    /// The number of ranks on each node
    #[arg(long, value_name = "R", value_parser = clap::value_parser!(u64).range(1..=MAX_SLOTS.into()))]
    ranks_per_node: u64,
    #[command(flatten)]
    adapters: AdapterOptions,
    /// The settings [default: /etc/trunkline/trunkline.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    overrides: SettingOverrides,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct AdapterOptions {
    /// The number of RDMA adapters that each trunk uses
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u64).range(1..=16))]
    rails: u64,
    /// The adapters have no shared receive queues
    #[arg(long)]
    no_srq: bool,
}

#[derive(Serialize)]
struct Component {
    name: &'static str,
    /// Once every rank has exchanged a message with every other.
    expected_bytes: u64,
    /// With every pool and ring in full use.
    max_bytes: u64,
}

#[derive(Serialize)]
struct Plan {
    nodes: u64,
    ranks_per_node: u64,
    memory_budget_bytes: u64,
    components: Vec<Component>,
    expected_bytes: u64,
    max_bytes: u64,
    /// The part of `expected_bytes` that is pinned.
    pinned_bytes: u64,
    queue_pairs: u64,
    /// The most that the node has, if its trunks are on TCP.
    direct_connections: u64,
    /// The cost of the same receive queues if each rank had its own. `None` on TCP.
    per_process: Option<PerProcess>,
}

#[derive(Serialize)]
struct PerProcess {
    queue_pairs: u64,
    bytes: u64,
}

fn build_component(name: &'static str, expected_bytes: u64, max_bytes: u64) -> Component {
    Component { name, expected_bytes, max_bytes }
}

/// The bytes of one process's own receive buffers for `peer_count` peers.
fn compute_receive_bytes(classes: &[Class], peer_count: u64) -> u64 {
    classes.iter().map(|class| class.bytes() * if class.is_shared { 1 } else { peer_count }).sum()
}

/// The components that are pinned, if the trunks are spread evenly over `engines`.
fn build_rdma_components(
    sizing: &Sizing,
    engines: u64,
    trunk_count: u64,
    bulk_lanes: u64,
    adapters: &AdapterOptions,
) -> [Component; 5] {
    let estimates = (0..engines).map(|engine| {
        let trunk_count = (trunk_count + engine) / engines;
        sizing.estimate_pinned_bytes(trunk_count, adapters.rails, bulk_lanes, !adapters.no_srq)
    });
    let sum_bytes = |select: fn(PinnedEstimate) -> u64| estimates.clone().map(select).sum::<u64>();
    let [queues, receive, send, rings] = [
        sum_bytes(|estimate| estimate.queue_bytes),
        sum_bytes(|estimate| estimate.receive_bytes),
        sum_bytes(|estimate| estimate.send_bytes),
        sum_bytes(|estimate| estimate.ring_bytes),
    ];
    // The pools of all adapters have one limit, and the cache gets what they leave.
    let mut free_bytes =
        (engines * sizing.pool_bytes).saturating_sub(queues + receive + send + rings);
    let [max_receive, max_send] = [(receive, sizing.receive_bytes), (send, sizing.send_bytes())]
        .map(|(bytes, cap)| {
            let growth = (engines * adapters.rails * cap).saturating_sub(bytes).min(free_bytes);
            free_bytes -= growth;
            bytes + growth
        });
    let max_cache =
        engines * sizing.get_cache_limit((queues + max_receive + max_send + rings) / engines);
    [
        build_component("queue pairs", queues, queues),
        build_component("receive buffers", receive, max_receive),
        build_component("send buffers", send, max_send),
        build_component("eager RDMA rings", rings, rings),
        build_component("registration cache", 0, max_cache),
    ]
}

impl Plan {
    fn new(
        config: &Config,
        nodes: u64,
        ranks: u64,
        adapters: &AdapterOptions,
    ) -> anyhow::Result<Self> {
        let (trunk_count, engines) = (nodes - 1, config.engines as u64);
        let service = SERVICE_BYTES + trunk_count * TRUNK_BYTES;
        let mut components = vec![build_component("service", service, service)];
        let (mut queue_pairs, mut pinned_bytes, mut per_process) = (0, 0, None);
        if config.transport != Transport::Tcp && trunk_count > 0 {
            let sizing = config.compute_rdma_sizing()?;
            let classes = config.receive_queues.classes();
            let (engines, bulk_lanes) =
                (engines.min(trunk_count), config.bulk_lanes.unwrap_or(1).into());
            queue_pairs = trunk_count * (classes.len() as u64 + adapters.rails * bulk_lanes);
            let pinned = build_rdma_components(&sizing, engines, trunk_count, bulk_lanes, adapters);
            pinned_bytes = pinned.iter().map(|component| component.expected_bytes).sum();
            components.extend(pinned);
            let queue_pairs = ranks * trunk_count * ranks * classes.len() as u64;
            let buffers = ranks * compute_receive_bytes(classes, trunk_count * ranks);
            per_process =
                Some(PerProcess { queue_pairs, bytes: queue_pairs * QUEUE_PAIR_BYTES + buffers });
        }
        let inbox = ((ranks - 1) * MESSAGE_BYTES).min(Ring::REWIND_BYTES as u64 + MESSAGE_BYTES);
        let fast_rings =
            u64::from(config.fast_ring_peers).min(ranks - 1) * size_of::<FastRing>() as u64;
        let (mut expected, mut maximum) = (inbox, size_of::<Ring>() as u64 + fast_rings);
        if trunk_count > 0 {
            expected += engines * Port::BUSY_BYTES as u64 + 4 * MESSAGE_BYTES;
            maximum += engines * size_of::<Port>() as u64 + SEND_POOL_BYTES as u64;
        }
        let rings = [expected, maximum].map(|bytes| ranks * (ENDPOINT_BYTES + bytes));
        let peer_bytes = ranks * nodes * ranks * PAIR_BYTES;
        components.extend([
            build_component("ranks' rings", rings[0], rings[1]),
            build_component("ranks' peers", peer_bytes, peer_bytes),
            build_component("ranks' staging", 0, ranks * config.staging_bytes()),
        ]);
        let per_rank = (config.direct_connections as u64).min(trunk_count * ranks);
        let direct_connections =
            match config.transport == Transport::Rdma || config.job_rate_limit.is_some() {
                true => 0,
                false => (ranks * per_rank).min(config.max_direct_connections as u64),
            };
        if direct_connections > 0 {
            let max_bytes = direct_connections * DIRECT_CONNECTION_BYTES;
            components.push(build_component("direct connections", 0, max_bytes));
        }
        Ok(Self {
            nodes,
            ranks_per_node: ranks,
            memory_budget_bytes: config.budget_bytes(),
            expected_bytes: components.iter().map(|component| component.expected_bytes).sum(),
            max_bytes: components.iter().map(|component| component.max_bytes).sum(),
            components,
            pinned_bytes,
            queue_pairs,
            direct_connections,
            per_process,
        })
    }

    fn to_text(&self) -> String {
        let total = build_component("total", self.expected_bytes, self.max_bytes);
        let rows = self.components.iter().chain([&total]);
        let rows = rows.map(|row| {
            [row.name.into(), format_size(row.expected_bytes), format_size(row.max_bytes)]
        });
        let mut text = format!(
            "One of {} nodes with {} ranks each, under a memory_budget of {}\n\n{}",
            self.nodes,
            self.ranks_per_node,
            format_size(self.memory_budget_bytes),
            format_table(["COMPONENT", "EXPECTED", "AT MOST"], rows),
        );
        if let Some(PerProcess { queue_pairs, bytes }) = self.per_process {
            text += &format!(
                "\nQueue pairs: {}. With queue pairs per process: {queue_pairs}, and {}.\n",
                self.queue_pairs,
                format_size(bytes)
            );
        }
        if self.direct_connections > 0 {
            text += &format!(
                "\nDirect connections: at most {}, on TCP only.\n",
                self.direct_connections
            );
        }
        text
    }
}

pub fn run_command(arguments: PlanArguments) -> anyhow::Result<ExitCode> {
    let PlanArguments { nodes, ranks_per_node, adapters, config, overrides, json } = arguments;
    let ranks = nodes * ranks_per_node;
    ensure!(ranks <= MAX_RANKS.into(), "a job has at most {MAX_RANKS} ranks, not {ranks}");
    let plan =
        Plan::new(&overrides.load_config(config.as_deref())?, nodes, ranks_per_node, &adapters)?;
    print(&if json { serde_json::to_string_pretty(&plan)? + "\n" } else { plan.to_text() })
}
