//! Read-only reports of the core's state. Whatever can be derived from that state is computed here,
//! so that the message path need not maintain it.

use std::time::Duration;

use rustc_hash::FxHashSet;
use slotmap::SecondaryMap;
use trunkline_proto::address::Contact;
use trunkline_proto::ids::NodeId;

use super::Core;
use super::common::keys::TrunkKey;
use super::common::report::{
    LinkReport, Memory, ResourceCounts, Snapshot, TrunkReport, TrunkSender,
};
use super::connection::Connection;
use super::protocol::Tables;
use crate::transport::Transport;

/// The counters of a trunk's sockets cost system calls, so they are not read after this idle time.
const MAX_SAMPLED_IDLE_TIME: Duration = Duration::from_secs(30);
/// The trunks in one report. It bounds the system calls by which one command delays messages.
const MAX_LINKS_PER_REPORT: usize = 128;

impl Core {
    /// Copies the counters.
    pub fn take_snapshot(&self) -> Snapshot {
        let Tables { jobs, ports, connections, trunks, .. } = &self.tables;
        let mut reports: SecondaryMap<_, _> =
            jobs.iter().map(|(key, job)| (key, job.build_report())).collect();
        for port in ports.iter() {
            reports[port.job()].submitted += port.submitted().len() as u64;
            reports[port.job()].operations += port.operation_count() as u64;
        }
        for flow in self.outbound.iter() {
            flow.count_blocked_flows(&mut reports[flow.job()].blocked, &self.tables);
        }
        Snapshot {
            jobs: reports.into_iter().map(|(_, report)| report).collect(),
            trunks: trunks.iter().map(|(key, _)| self.build_trunk_report(key)).collect(),
            totals: trunks.sum_counts(connections),
            memory: self.measure_memory(),
            queue_delay: *self.transmitter.queue_delay_histogram(),
        }
    }

    /// Unlike a snapshot, this takes no time for each flow.
    pub(super) fn list_links(&self, after: Option<NodeId>) -> Vec<LinkReport> {
        let Tables { context, connections, trunks, .. } = &self.tables;
        let is_listed = |node| node != context.settings().node && Some(node) > after;
        let mut listed_trunks: Vec<_> =
            trunks.iter().map(|(_, trunk)| trunk).filter(|trunk| is_listed(trunk.node())).collect();
        if listed_trunks.len() > MAX_LINKS_PER_REPORT {
            listed_trunks.select_nth_unstable_by_key(MAX_LINKS_PER_REPORT, |trunk| trunk.node());
            listed_trunks.truncate(MAX_LINKS_PER_REPORT);
        }
        listed_trunks.sort_unstable_by_key(|trunk| trunk.node());
        let reports = listed_trunks.into_iter().map(|trunk| {
            let activity = trunk.get_activity(connections);
            let is_in_use = context.now() - activity.used_at < MAX_SAMPLED_IDLE_TIME;
            let sockets = trunk.connection().filter(|_| is_in_use).and_then(|id| {
                let kind = connections[id].transport();
                self.transports
                    .iter()
                    .find(|transport| transport.kind() == kind)?
                    .read_socket_counts(id)
            });
            LinkReport {
                node: trunk.node(),
                connection: trunk.connection().map(|id| connections[id].build_report()),
                counts: activity.counts,
                silence: context.now() - activity.received_at,
                sockets,
            }
        });
        reports.collect()
    }

    pub(super) fn list_trunk_senders(&self) -> Vec<TrunkSender> {
        let Tables { jobs, connections, .. } = &self.tables;
        let senders = connections.iter().flat_map(|connection| {
            connection.iter_last_senders().filter_map(|(key, sent_at)| {
                Some(TrunkSender {
                    node: connection.node(),
                    job: jobs.get(key)?.instance(),
                    sent_at,
                })
            })
        });
        senders.collect()
    }

    /// Counts the entries of every table.
    pub fn count_resources(&self) -> ResourceCounts {
        let Tables { context, jobs, ports, connections, trunks } = &self.tables;
        let is_remote = |node: NodeId| node != context.settings().node;
        let count_connections = |predicate: &dyn Fn(&Connection) -> bool| {
            connections.iter().filter(|connection| predicate(connection)).count()
        };
        ResourceCounts {
            jobs: jobs.len(),
            ports: ports.len(),
            outbound_flows: self.outbound.len(),
            inbound_flows: self.inbound.len(),
            operations: self.operations.len(),
            memory_accesses: ports.access_count(),
            mapped_spans: jobs.count_mapped_spans(),
            remote_trunks: trunks.iter().filter(|(_, trunk)| is_remote(trunk.node())).count(),
            remote_connections: count_connections(&|connection| is_remote(connection.node())),
            active_connections: count_connections(&|connection| !connection.is_idle()),
            closing_connections: count_connections(&Connection::is_closing),
        }
    }

    /// The peers of the trunks whose connections were closed as idle. After a restart, the control
    /// plane sends `RequestTrunk` for each.
    pub fn list_dormant_trunks(&self) -> Vec<(NodeId, Contact)> {
        let idle_trunks =
            self.tables.trunks.iter().filter(|(_, trunk)| trunk.is_gracefully_closed());
        idle_trunks.map(|(_, trunk)| (trunk.node(), trunk.contact())).collect()
    }

    fn build_trunk_report(&self, key: TrunkKey) -> TrunkReport {
        let Tables { context, connections, trunks, .. } = &self.tables;
        let trunk = &trunks[key];
        let (flows, activity) = (trunk.list_flows(), trunk.get_activity(connections));
        let jobs: FxHashSet<_> =
            flows.iter().filter_map(|&key| Some(self.outbound.get(key)?.job())).collect();
        TrunkReport {
            node: trunk.node(),
            connection: trunk.connection().map(|id| connections[id].build_report()),
            is_requested: trunk.is_connecting(),
            counts: activity.counts,
            flows: flows.len() as u64,
            jobs: jobs.len() as u64,
            idle: context.now() - activity.used_at,
        }
    }

    fn measure_memory(&self) -> Memory {
        let Tables { jobs, ports, connections, trunks, .. } = &self.tables;
        let flow_bytes = self.outbound.memory_bytes() + self.inbound.memory_bytes();
        Memory {
            ports: (jobs.memory_bytes() + ports.memory_bytes()) as u64,
            flows: (flow_bytes + self.operations.memory_bytes()) as u64,
            trunks: (trunks.memory_bytes() + connections.memory_bytes()) as u64,
            buffers: self.transports.iter().map(Transport::memory_bytes).sum(),
        }
    }
}
