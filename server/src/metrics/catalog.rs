//! Every metric, declared once with its labels and help.

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
}

pub(super) struct Metric {
    pub kind: Kind,
    /// In capitals, and without the prefix.
    identifier: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

impl Metric {
    pub(super) fn name(&self) -> String {
        format!("trunkline_{}", self.identifier.to_lowercase())
    }
}

macro_rules! catalog {
    ($($kind:ident $name:ident [$($label:ident),*] $help:literal;)+) => {
        $(pub(super) const $name: Metric = Metric {
            kind: Kind::$kind,
            identifier: stringify!($name),
            labels: &[$(stringify!($label)),*],
            help: $help,
        };)+
        #[cfg(test)]
        const ALL: &[Metric] = &[$($name),+];
    };
}

catalog! {
    Gauge BUILD_INFO [version, format_version] "Always 1.";
    Gauge UPTIME_SECONDS [] "The time since the service started.";
    Gauge HEALTHY [] "1 if every engine runs, the journal is up to date and, on a node with adapters, an adapter port is usable.";
    Gauge DRAINING [] "1 while new jobs are refused.";
    Gauge JOBS [] "Jobs on this node.";
    Gauge ENDPOINTS [] "Endpoints on this node.";
    Gauge MEMORY_BUDGET_BYTES [] "The effective memory_budget.";
    Gauge MEMORY_BYTES [use] "The memory that counts against the budget.";
    Counter GRPC_REQUESTS_TOTAL [method, code] "Calls to the Node and Peer services.";
    Counter PEER_CONNECTIONS_DROPPED_TOTAL []
        "TCP connections to the peer port that presented neither the cluster key nor a lane's token. This includes attempts that a peer abandoned for another address.";
    Counter PEER_CONNECTIONS_REFUSED_TOTAL [] "Dropped TCP connections whose other end has a different cluster key.";

    Gauge JOB_INFO [job_name, uid, user, slurm_job, kind] "Always 1. Like the next, it exists only with job labels.";
    Gauge JOB_SIZE [job_name, uid] "The ranks of a ranked or an MPI job, on all nodes.";
    Gauge JOB_RANKS [job_name, uid] "Those of them that are on this node.";
    Counter JOB_TRAFFIC_BYTES_TOTAL [job_name, uid, direction]
        "All bytes that the job has moved: messages and one-sided access, on every path.";
    Gauge JOB_ENDPOINTS [job_name, uid] "The job's endpoints on this node.";
    Gauge JOB_MISSING_RANKS [job_name, uid] "Ranks that the job still waits for.";
    Gauge JOB_UNEXPECTED_BYTES [job_name, uid] "Bytes of messages that no receive has matched yet.";
    Gauge JOB_HELD_BACK_FLOWS [job_name, uid, cause]
        "Flows with messages that wait to be sent, by cause.";
    Counter JOB_MESSAGES_TOTAL [job_name, uid, protocol] "Messages that the job's endpoints sent.";
    Counter JOB_BYTES_TOTAL [job_name, uid, protocol] "Bytes of the messages that the job's endpoints sent.";
    Counter JOB_SENT_MESSAGES_TOTAL [job_name, uid, transport, route] "Messages sent on trunks.";
    Counter JOB_SENT_BYTES_TOTAL [job_name, uid, transport, route] "Bytes of messages sent on trunks, with headers.";
    Counter JOB_RECEIVED_MESSAGES_TOTAL [job_name, uid, transport] "Messages received on trunks.";
    Counter JOB_RECEIVED_BYTES_TOTAL [job_name, uid, transport] "Bytes of messages received on trunks, with headers.";
    Counter JOB_BULK_SENT_BYTES_TOTAL [job_name, uid, transport] "Bytes sent on bulk lanes.";
    Counter JOB_BULK_RECEIVED_BYTES_TOTAL [job_name, uid, transport] "Bytes received on bulk lanes.";
    Gauge JOB_DIRECT_CONNECTIONS [job_name, uid] "The direct connections of its endpoints.";
    Counter JOB_DIRECT_SENT_BYTES_TOTAL [job_name, uid] "Bytes sent on direct connections, with headers.";
    Counter JOB_DIRECT_RECEIVED_BYTES_TOTAL [job_name, uid] "Bytes received on them.";
    Counter JOB_RESENDS_TOTAL [job_name, uid] "Messages retransmitted, after an RNR NAK or on a new connection.";
    Counter JOB_REFUSALS_TOTAL [job_name, uid] "RNR NAKs sent because an inbox of the job was full.";
    Counter JOB_ATOMICS_TOTAL [job_name, uid] "Atomic operations that the service applied to the job's memory.";

    Gauge TRUNKS [transport] "Trunks that are up.";
    Gauge TRUNKS_CONNECTING [] "Trunks that wait for a connection.";
    Counter LINKS_TOTAL [] "Trunk connections established.";
    Counter LINK_BREAKS_TOTAL [] "Trunk connections that failed.";
    Gauge DIRECT_CONNECTIONS [] "Direct connections that are open.";
    Counter DIRECT_OPENED_TOTAL [] "Direct connections that were passed to an endpoint.";
    Counter DIRECT_CLOSED_TOTAL [reason] "Those of them that have ended or were revoked.";
    Counter FRAMES_SENT_TOTAL [transport, route] "Frames sent.";
    Counter FRAME_SENT_BYTES_TOTAL [transport, route] "Bytes of frames sent.";
    Counter FRAMES_RECEIVED_TOTAL [] "Frames received.";
    Counter FRAME_RECEIVED_BYTES_TOTAL [] "Bytes of frames received.";
    Counter BARE_FRAMES_TOTAL [] "Frames without data: pure ACKs, RNR NAKs and keepalives.";
    Counter EARLY_FRAMES_TOTAL [] "Frames that arrived out of order and were copied to the reorder buffer.";
    Counter CREDIT_STALLS_TOTAL [] "Times that a trunk had to wait for lane credits.";
    Histogram ROUND_TRIP_SECONDS [] "The time from sending a frame to its ACK, sampled.";
    Histogram QUEUE_DELAY_SECONDS [] "The time that a flow waits for the trunk's scheduler, sampled.";

    Gauge TRUNKS_DEGRADED [] "Trunks that have a problem, including those beyond the limit on the label `peer`.";
    Gauge TRUNK_DEGRADED [peer, transport] "1 while the trunk loses packets, keeps failing or receives nothing.";
    Gauge TRUNK_CONNECTING [peer] "1 while the trunk waits for a connection.";
    Gauge TRUNK_ROUND_TRIP_SECONDS [peer, transport] "The recent mean round trip of its frames and of direct connections to the peer.";
    Counter TRUNK_PACKETS_TOTAL [peer, transport] "TCP segments sent to the peer, on the trunk and on direct connections.";
    Counter TRUNK_RETRANSMISSIONS_TOTAL [peer, transport] "Those of them that were retransmissions.";
    Counter TRUNK_TIMEOUTS_TOTAL [peer, transport] "Round trips on RDMA that took as long as the retransmission timeout.";
    Counter TRUNK_BREAKS_TOTAL [peer] "Connections of the trunk that failed.";
    Gauge RAIL_DEGRADED [rail, transport] "1 while the rail has port errors or, on RDMA, loses packets.";
    Gauge RAIL_ROUND_TRIP_SECONDS [rail, transport] "The recent mean round trip of the rail's trunks.";
    Counter RAIL_PACKETS_TOTAL [rail, transport] "Packets sent: by the rail's trunks on TCP, and by all users of the port on RDMA.";
    Counter RAIL_RETRANSMISSIONS_TOTAL [rail, transport] "Retransmissions, counted likewise.";
    Counter RAIL_ERRORS_TOTAL [rail, transport] "The errors of the adapter port or the network interface.";

    Gauge RDMA_PORTS [] "Adapter ports that are usable.";
    Gauge RDMA_QUEUE_PAIRS [] "Queue pairs, including those being connected or drained.";
    Gauge RDMA_PINNED_BYTES [use] "Pinned memory. That of the adapters' queues is an estimate.";
    Gauge RDMA_RECEIVE_BUFFERS [class] "Buffers currently allocated to a class of receive queues.";
    Gauge RDMA_RECEIVE_BUFFERS_LIMIT [class] "The maximum number of buffers of each queue of a class.";
    Counter RDMA_RECEIVE_FRAMES_TOTAL [class] "Frames received in a class's buffers.";
    Counter RDMA_LOW_WATER_EVENTS_TOTAL [class] "Times that more than half of an SRQ's buffers were in use.";
    Counter RDMA_RECLAIMED_BUFFERS_TOTAL [] "SRQ buffers taken back after an adapter had lost them.";
    Counter RDMA_RECEIVER_NOT_READY_TOTAL [] "Packets that found no receive buffer.";
    Gauge RDMA_EAGER_RINGS [] "Eager RDMA rings that trunks have now.";
    Counter RDMA_EAGER_RING_LOANS_TOTAL [] "Times that a trunk was given a ring.";
    Counter RDMA_EAGER_FRAMES_SENT_TOTAL [] "Frames written to other nodes' rings.";
    Counter RDMA_EAGER_FRAMES_RECEIVED_TOTAL [] "Frames taken from this node's rings.";
    Gauge RDMA_CACHE_LIMIT_BYTES [] "The size limit of each engine's registration cache.";
    Counter RDMA_CACHE_HITS_TOTAL [] "Uses of a chunk that was registered already.";
    Counter RDMA_CACHE_MISSES_TOTAL [] "Registrations of a chunk.";
    Counter RDMA_CACHE_EVICTIONS_TOTAL [] "Registrations evicted from the cache.";
    Counter RDMA_BULK_WRITTEN_BYTES_TOTAL [] "Bytes written on RDMA bulk lanes.";
    Counter RDMA_PORT_EVENTS_TOTAL [port, counter] "The kernel's counters of an adapter port, for all its users.";
}

#[cfg(test)]
mod tests {
    #[test]
    fn manual_lists_every_metric() {
        let rows = super::ALL.iter().map(|metric| {
            let (name, labels) = (metric.name(), metric.labels.join(", "));
            format!("| `{name}` | {} | {labels} | {} |\n", metric.kind, metric.help)
        });
        let table = "| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n".to_owned();
        crate::manual::check_generated_section("metrics.md", &(table + &rows.collect::<String>()));
    }
}
