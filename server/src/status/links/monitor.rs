//! [`LinkMonitor`] samples the counters of trunks and rails, and decides which have a problem.
//!
//! TCP counts retransmissions for each socket, and so for each trunk. An RDMA adapter counts them
//! only for each port. They are attributed to the trunks whose round trips reach the retransmission
//! timeout, or to the port's only trunk.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use trunkline_proto::grpc::{LinkHealth, RailStatus, RdmaStatus, StatusReply, TrunkStatus};
use trunkline_proto::ids::NodeId;

use super::history::{LinkCounts, LinkHistory};
use super::port_counters::{parse_interface_errors, summarize_port_counters};
use crate::connection::ConnectionManager;
use crate::core::LinkReport;
use crate::counters::get_transport_name;
use crate::direct::{DirectBroker, DirectTraffic};
use crate::engine_pool::EnginePool;
use crate::node::NodeContext;
use crate::transport::{SegmentCounts, TransportKind};

/// A sample costs an engine system calls, which users' requests must not multiply.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// TCP provokes some loss to find a path's capacity.
const TCP_LOSS_THRESHOLD: f64 = 0.01;
/// RDMA expects a lossless network, and one retransmission resends a whole window of packets.
const RDMA_LOSS_THRESHOLD: f64 = 0.001;
/// The recent counts at which a rail or a trunk has a problem.
const PORT_ERROR_THRESHOLD: u64 = 10;
const FAILURE_THRESHOLD: u64 = 3;
const TIMEOUT_THRESHOLD: u64 = 3;
/// A trunk that is up answers a keepalive every second or two.
const SILENCE_THRESHOLD: Duration = Duration::from_secs(3);
/// The unit of the setting `timeout`, which is an exponent of two.
const ACK_TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);

struct TrunkState {
    history: LinkHistory,
    /// The engine's counters at the last sample.
    engine_counts: LinkCounts,
    /// The epoch of the last connection whose sockets were read, and their counts then.
    socket_counts: (u64, SegmentCounts),
    transport: Option<TransportKind>,
    rails: Vec<String>,
    silence: Duration,
    direct_bytes: [u64; 2],
    problem: String,
}

struct RailState {
    history: LinkHistory,
    /// The kernel's counters at the last sample.
    kernel_counts: LinkCounts,
    transport: TransportKind,
    problem: String,
}

#[derive(Default)]
struct LinkTable {
    trunks: HashMap<NodeId, TrunkState>,
    rails: BTreeMap<String, RailState>,
    interface_names: HashMap<IpAddr, String>,
    /// Sent and received on all direct connections so far.
    direct_bytes: [u64; 2],
    last_sample: Option<Instant>,
}

pub(in crate::status) struct LinkMonitor {
    node: Arc<NodeContext>,
    engines: Arc<EnginePool>,
    connections: Arc<ConnectionManager>,
    broker: Arc<DirectBroker>,
    table: Mutex<LinkTable>,
}

impl LinkMonitor {
    pub(in crate::status) fn new(
        node: Arc<NodeContext>,
        engines: Arc<EnginePool>,
        connections: Arc<ConnectionManager>,
        broker: Arc<DirectBroker>,
    ) -> Self {
        Self { node, engines, connections, broker, table: Mutex::default() }
    }

    /// Reads the counters, unless that has just been done, and logs each problem that is new or over.
    pub(in crate::status) async fn take_sample(&self, rdma: Option<&RdmaStatus>) {
        {
            let last_sample = &mut self.table.lock().last_sample;
            if last_sample.is_some_and(|time| time.elapsed() < MIN_SAMPLE_INTERVAL) {
                return;
            }
            *last_sample = Some(Instant::now());
        }
        let reports = self.engines.collect_links().await;
        let (table, now) = (&mut *self.table.lock(), Instant::now());
        let mut direct_traffic = self.broker.take_traffic();
        direct_traffic
            .values()
            .for_each(|traffic| add_direct_bytes(&mut table.direct_bytes, traffic));
        let ack_timeout = ACK_TIMEOUT_UNIT * (1 << self.node.config().timeout);
        let ports = rdma.iter().flat_map(|rdma| &rdma.ports);
        let (mut previous_trunks, mut rail_increments) =
            (std::mem::take(&mut table.trunks), HashMap::new());
        for report in &reports {
            let mut trunk =
                previous_trunks.remove(&report.node).unwrap_or_else(|| TrunkState::new(now));
            let direct = direct_traffic.remove(&report.node).unwrap_or_default();
            let increments = trunk.add_report(report, &direct, ack_timeout, now);
            if let Some(sockets) = report.sockets {
                trunk.rails = Vec::from_iter(table.find_interface(sockets.local_address));
            } else if trunk.transport == Some(TransportKind::Rdma) {
                let lanes = self.describe_trunk(report.node).bulk_lanes;
                let used_ports = ports
                    .clone()
                    .filter(|port| lanes.iter().any(|lane| lane.local_port == port.name));
                trunk.rails = used_ports.map(|port| port.name.clone()).collect();
            }
            for rail in &trunk.rails {
                let sum: &mut LinkCounts = rail_increments.entry(rail.clone()).or_default();
                *sum = sum.combine(LinkCounts { errors: 0, ..increments }, u64::saturating_add);
            }
            table.trunks.insert(report.node, trunk);
        }
        let mut rails: Vec<_> = ports
            .map(|port| {
                (port.name.clone(), TransportKind::Rdma, summarize_port_counters(&port.counters))
            })
            .collect();
        rails.extend(table.read_interface_counts());
        table.update_rails(rails, &rail_increments, now);
        for (link, problem) in table.update_problems(now) {
            self.log_change(link, &problem);
        }
    }

    fn describe_trunk(&self, node: NodeId) -> TrunkStatus {
        let mut status = TrunkStatus::default();
        self.connections.fill_trunk_status(node, &mut status);
        status
    }

    fn log_change(&self, link: LinkId, problem: &str) {
        if !self.node.may_log_for_peers() {
            return;
        }
        let link = match link {
            LinkId::Trunk(node) => format!("the link to {}", self.describe_trunk(node).host),
            LinkId::Rail(name) => format!("the rail {name}"),
        };
        match problem {
            "" => tracing::info!("{link} is no longer degraded"),
            _ => tracing::warn!("{link} is degraded: {problem}"),
        }
    }

    /// Adds the last sample's figures to the `status` of the trunk to `node`.
    pub(in crate::status) fn fill_trunk_status(&self, node: NodeId, status: &mut TrunkStatus) {
        let table = self.table.lock();
        let Some(trunk) = table.trunks.get(&node) else { return };
        status.health = Some(LinkHealth {
            problem: trunk.problem.clone(),
            is_silent: trunk.is_silent(),
            ..trunk.history.build_health(Instant::now())
        });
        status.rails.clone_from(&trunk.rails);
        [status.direct_sent_bytes, status.direct_received_bytes] = trunk.direct_bytes;
    }

    /// Adds the rails, and the bytes of direct connections.
    pub(in crate::status) fn fill_node_status(&self, status: &mut StatusReply) {
        let (table, now) = (self.table.lock(), Instant::now());
        status.rails.extend(table.rails.iter().map(|(name, rail)| RailStatus {
            name: name.clone(),
            transport: get_transport_name(rail.transport).into(),
            health: Some(LinkHealth {
                problem: rail.problem.clone(),
                ..rail.history.build_health(now)
            }),
        }));
        status.network_sent_bytes += table.direct_bytes[0];
        status.network_received_bytes += table.direct_bytes[1];
    }
}

fn add_direct_bytes(sums: &mut [u64; 2], traffic: &DirectTraffic) {
    *sums = [sums[0] + traffic.sent_bytes, sums[1] + traffic.received_bytes];
}

/// The increase of a counter that starts from zero when its trunk is created again.
fn compute_increase(current: u64, previous: u64) -> u64 {
    current.checked_sub(previous).unwrap_or(current)
}

enum LinkId {
    Trunk(NodeId),
    Rail(String),
}

impl TrunkState {
    fn new(now: Instant) -> Self {
        Self {
            history: LinkHistory::new(LinkCounts::default(), now),
            engine_counts: LinkCounts::default(),
            socket_counts: Default::default(),
            transport: None,
            rails: Vec::new(),
            silence: Duration::ZERO,
            direct_bytes: [0; 2],
            problem: String::new(),
        }
    }

    /// Returns the increments since the last report.
    fn add_report(
        &mut self,
        report: &LinkReport,
        direct: &DirectTraffic,
        ack_timeout: Duration,
        now: Instant,
    ) -> LinkCounts {
        let round_trip = &report.counts.round_trip;
        let engine_counts = LinkCounts {
            errors: report.counts.failure_count,
            timeouts: round_trip.count_from(ack_timeout),
            round_trips: round_trip.count_from(Duration::ZERO),
            round_trip_microseconds: round_trip.sum.as_micros() as u64,
            ..LinkCounts::default()
        };
        let previous_counts = std::mem::replace(&mut self.engine_counts, engine_counts);
        let engine_increments = engine_counts.combine(previous_counts, compute_increase);
        let mut segments = direct.segments;
        if let Some((connection, sockets)) = report.connection.zip(report.sockets) {
            let (epoch, previous) =
                std::mem::replace(&mut self.socket_counts, (connection.epoch, sockets.segments));
            let previous = if epoch == connection.epoch { previous } else { Default::default() };
            segments = segments.wrapping_add(sockets.segments.wrapping_sub(previous));
        }
        self.transport = report.connection.map(|connection| connection.transport);
        self.silence = report.silence;
        add_direct_bytes(&mut self.direct_bytes, direct);
        let is_rdma = self.transport == Some(TransportKind::Rdma);
        let increments = LinkCounts {
            packets: segments.sent.into(),
            retransmissions: segments.retransmitted.into(),
            duplicates: segments.duplicates.into(),
            timeouts: if is_rdma { engine_increments.timeouts } else { 0 },
            round_trips: engine_increments.round_trips + direct.round_trips.0,
            round_trip_microseconds: engine_increments.round_trip_microseconds
                + direct.round_trips.1.as_micros() as u64,
            ..engine_increments
        };
        self.history.add_counts(increments, now);
        increments
    }

    fn is_silent(&self) -> bool {
        self.transport.is_some() && self.silence >= SILENCE_THRESHOLD
    }

    /// `port_losses` has each adapter port that loses packets, with the number of its trunks.
    fn find_problem(&self, port_losses: &HashMap<&str, (String, usize)>, now: Instant) -> String {
        let recent = self.history.get_recent_counts(now);
        let find_port_loss = || {
            self.rails.iter().find_map(|rail| {
                let (loss, trunk_count) = port_losses.get(rail.as_str())?;
                (*trunk_count == 1 || recent.timeouts >= TIMEOUT_THRESHOLD)
                    .then(|| format!("{loss} on {rail}"))
            })
        };
        if self.is_silent() {
            format!("nothing has arrived for {}s", self.silence.as_secs())
        } else if let Some(loss) = recent.describe_loss(TCP_LOSS_THRESHOLD).or_else(find_port_loss)
        {
            loss
        } else if recent.errors >= FAILURE_THRESHOLD {
            format!("{} failed connections within a minute", recent.errors)
        } else {
            String::new()
        }
    }
}

impl LinkTable {
    fn find_interface(&mut self, address: IpAddr) -> Option<String> {
        let name = self.interface_names.entry(address).or_insert_with(|| {
            let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
            // A loopback interface lists only one of its addresses.
            let interface = interfaces.into_iter().find(|interface| {
                interface.ip() == address || interface.is_loopback() && address.is_loopback()
            });
            interface.map(|interface| interface.name).unwrap_or_default()
        });
        Some(name.clone()).filter(|name| !name.is_empty())
    }

    /// The kernel's counters of each interface that a trunk has used.
    fn read_interface_counts(&self) -> Vec<(String, TransportKind, LinkCounts)> {
        let mut names: Vec<_> =
            self.interface_names.values().filter(|name| !name.is_empty()).collect();
        if names.is_empty() {
            return Vec::new();
        }
        names.sort_unstable();
        names.dedup();
        let text = std::fs::read_to_string("/proc/net/dev").unwrap_or_default();
        let read_counts =
            |name: &String| (name.clone(), TransportKind::Tcp, parse_interface_errors(&text, name));
        names.into_iter().map(read_counts).collect()
    }

    /// Replaces the set of rails. `trunk_increments` has the sums over each rail's trunks.
    fn update_rails(
        &mut self,
        rails: Vec<(String, TransportKind, LinkCounts)>,
        trunk_increments: &HashMap<String, LinkCounts>,
        now: Instant,
    ) {
        let mut previous_rails = std::mem::take(&mut self.rails);
        for (name, transport, kernel_counts) in rails {
            let mut rail = previous_rails.remove(&name).unwrap_or_else(|| RailState {
                history: LinkHistory::new(kernel_counts, now),
                kernel_counts,
                transport,
                problem: String::new(),
            });
            let previous_counts = std::mem::replace(&mut rail.kernel_counts, kernel_counts);
            // An administrator may have reset them, or two readings may have crossed.
            let increments = kernel_counts.combine(previous_counts, u64::saturating_sub);
            let from_trunks = trunk_increments.get(&name).copied().unwrap_or_default();
            rail.history.add_counts(increments.combine(from_trunks, u64::saturating_add), now);
            self.rails.insert(name, rail);
        }
    }

    /// Returns the links that have gained or lost a problem, each with its current one.
    fn update_problems(&mut self, now: Instant) -> Vec<(LinkId, String)> {
        let (mut changes, mut port_losses) = (Vec::new(), HashMap::new());
        let mut set_problem = |link: LinkId, current: &mut String, problem: String| {
            if current.is_empty() != problem.is_empty() {
                changes.push((link, problem.clone()));
            }
            *current = problem;
        };
        for (name, rail) in &mut self.rails {
            let recent = rail.history.get_recent_counts(now);
            // The trunks of an interface report their own loss, which is more precise.
            let loss = recent
                .describe_loss(RDMA_LOSS_THRESHOLD)
                .filter(|_| rail.transport == TransportKind::Rdma);
            if let Some(loss) = &loss {
                let trunk_count = self.trunks.values().filter(|trunk| trunk.rails.contains(name));
                port_losses.insert(name.as_str(), (loss.clone(), trunk_count.count()));
            }
            let errors = (recent.errors >= PORT_ERROR_THRESHOLD)
                .then(|| format!("{} port errors within a minute", recent.errors));
            let problem = Vec::from_iter(loss.into_iter().chain(errors)).join("; ");
            set_problem(LinkId::Rail(name.clone()), &mut rail.problem, problem);
        }
        for (node, trunk) in &mut self.trunks {
            let problem = trunk.find_problem(&port_losses, now);
            set_problem(LinkId::Trunk(*node), &mut trunk.problem, problem);
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The problems of one adapter port and of its trunks, which have had `timeouts`.
    fn find_problems(port_counts: LinkCounts, timeouts: &[u64]) -> (String, Vec<bool>) {
        let (mut table, now) = (LinkTable::default(), Instant::now());
        for (node, &timeouts) in (0..).zip(timeouts) {
            let mut trunk = TrunkState { rails: vec!["mlx5_0:1".into()], ..TrunkState::new(now) };
            trunk.history.add_counts(LinkCounts { timeouts, ..LinkCounts::default() }, now);
            table.trunks.insert(NodeId(node), trunk);
        }
        // What the port counted before the first sample is not recent.
        let initial =
            LinkCounts { packets: 1, retransmissions: 500, errors: 500, ..Default::default() };
        for counts in [initial, initial.combine(port_counts, u64::saturating_add)] {
            let rails = vec![("mlx5_0:1".into(), TransportKind::Rdma, counts)];
            table.update_rails(rails, &HashMap::new(), now);
        }
        table.update_problems(now);
        let is_degraded = |node| !table.trunks[&NodeId(node as u64)].problem.is_empty();
        (table.rails["mlx5_0:1"].problem.clone(), (0..timeouts.len()).map(is_degraded).collect())
    }

    #[test]
    fn port_loss_is_attributed_to_trunks_with_timeouts_or_the_only_trunk() {
        let lossy = LinkCounts { packets: 1000, retransmissions: 20, ..Default::default() };
        let problem = "packet loss, 2.0% retransmitted".to_owned();
        assert_eq!(find_problems(lossy, &[0, 9, 1]), (problem.clone(), vec![false, true, false]));
        assert_eq!(find_problems(lossy, &[0]), (problem, vec![true]));
        assert_eq!(find_problems(LinkCounts::default(), &[9]), (String::new(), vec![false]));
    }

    #[test]
    fn port_errors_are_a_problem_of_the_rail() {
        let (problem, _) = find_problems(LinkCounts { errors: 12, ..Default::default() }, &[]);
        assert_eq!(problem, "12 port errors within a minute");
    }
}
