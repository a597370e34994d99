//! The text of one node's status.

use trunkline_proto::grpc::{JobStatus, RailStatus, RdmaStatus, StatusReply, TrunkStatus};

use crate::cluster::jobs::ClusterJob;
use crate::format::{format_duration, format_size, format_table};
use crate::status_summary::{
    describe_job_problems, describe_port, format_health, get_problem, get_trunk_bytes,
    get_trunk_name,
};

pub(super) fn format_node(status: &StatusReply) -> Vec<String> {
    let StatusReply { host, version, node, job_count, endpoint_count, .. } = status;
    let draining = if status.draining { ", draining" } else { "" };
    let mut header = format!(
        "{host} (node {node}): trunkline {version}, up {}{draining}\n\
         Jobs: {job_count}, with {endpoint_count} endpoints\n\
         Memory: {} of a budget of {}\n",
        format_duration(status.uptime_seconds),
        format_size(status.memory_bytes.values().sum()),
        format_size(status.memory_budget_bytes),
    );
    if !status.journal_problem.is_empty() {
        header += &format!("Unhealthy: {}\n", status.journal_problem);
    }
    if !status.peer_addresses.is_empty() {
        header += &format!("Peer port: {}\n", status.peer_addresses.join(", "));
    }
    if let [active_key, other_keys @ ..] = &status.key_fingerprints[..] {
        header += &format!("Cluster key: {active_key}");
        header.extend(other_keys.iter().map(|key| format!("; also accepted: {key}")));
        header += "\n";
    }
    if status.direct_opened > 0 {
        let StatusReply { direct_connections, direct_opened, direct_closed, .. } = status;
        header +=
            &format!("Direct connections: {direct_connections} open, of {direct_opened} in all");
        header.extend(direct_closed.iter().map(|(reason, count)| format!("; {reason}: {count}")));
        header += "\n";
    }
    if !status.no_rdma_reason.is_empty() {
        header += &format!("No RDMA: {}\n", status.no_rdma_reason);
    }
    let mut sections = vec![header];
    sections.extend(status.rdma.iter().flat_map(format_rdma));
    sections.extend((!status.jobs.is_empty()).then(|| format_jobs(&status.jobs)));
    sections.extend((!status.trunks.is_empty()).then(|| format_trunks(&status.trunks)));
    sections.extend((!status.rails.is_empty()).then(|| format_rails(&status.rails)));
    sections
}

fn format_rdma(rdma: &RdmaStatus) -> [String; 3] {
    let used = rdma.ports.iter().map(|port| {
        let state = if port.standby { "standby" } else { "in use" };
        [port.name.clone(), state.into(), describe_port(port)]
    });
    let skipped =
        rdma.skipped.iter().map(|(name, reason)| [name.clone(), "skipped".into(), reason.clone()]);
    let queues = rdma.receive_queues.iter().map(|queue| {
        [
            if queue.shared { "SRQ" } else { "per trunk" }.into(),
            format_size(queue.buffer_bytes.into()),
            format!("{} of {}", queue.buffers, queue.max_buffers),
            queue.frames.to_string(),
            queue.low_water_events.to_string(),
        ]
    });
    let RdmaStatus { queue_pairs, cache_hits, cache_misses, cache_evictions, .. } = rdma;
    [
        format_table(["PORT", "STATE", "DETAIL"], used.chain(skipped)),
        format_table(["RECEIVE QUEUE", "BUFFER", "BUFFERS", "FRAMES", "RAN LOW"], queues),
        format!(
            "Queue pairs: {queue_pairs}. Pinned: {}. Registration cache: {cache_hits} hits, \
             {cache_misses} misses, {cache_evictions} evictions\n",
            format_size(rdma.pinned_bytes.values().sum())
        ),
    ]
}

fn format_jobs(jobs: &[JobStatus]) -> String {
    let rows = jobs.iter().map(|job| {
        let [name, user, slurm_job, ranks] = ClusterJob { parts: vec![job] }.format_identity();
        [
            name,
            user,
            slurm_job,
            job.phase.clone(),
            ranks,
            job.ranks.clone(),
            format_duration(job.age_seconds),
            format_size(job.network_sent_bytes),
            format_size(job.network_received_bytes),
            format_size(job.local_bytes),
            describe_job_problems(job),
        ]
    });
    let headings =
        ["JOB", "USER", "SLURM", "PHASE", "RANKS", "HERE", "AGE", "OUT", "IN", "LOCAL", "NOTE"];
    format_table(headings, rows)
}

fn format_trunks(trunks: &[TrunkStatus]) -> String {
    let rows = trunks.iter().map(|trunk| {
        let [round_trip, retransmitted] = format_health(&trunk.health);
        let [sent, received] = get_trunk_bytes(trunk).map(format_size);
        let details = [get_problem(&trunk.health), &trunk.reason].into_iter();
        [
            get_trunk_name(trunk),
            trunk.address.clone(),
            trunk.state.clone(),
            trunk.transport.clone(),
            trunk.jobs.to_string(),
            trunk.direct_connections.to_string(),
            sent,
            received,
            round_trip,
            retransmitted,
            Vec::from_iter(details.filter(|detail| !detail.is_empty())).join("; "),
        ]
    });
    format_table(
        [
            "TRUNK TO",
            "ADDRESS",
            "STATE",
            "TRANSPORT",
            "JOBS",
            "DIRECT",
            "SENT",
            "RECEIVED",
            "RTT",
            "RETRANSMITTED",
            "DETAIL",
        ],
        rows,
    )
}

fn format_rails(rails: &[RailStatus]) -> String {
    let rows = rails.iter().map(|RailStatus { name, transport, health }| {
        let [round_trip, retransmitted] = format_health(health);
        let errors = health.as_ref().map_or(0, |health| health.errors).to_string();
        [
            name.clone(),
            transport.clone(),
            round_trip,
            retransmitted,
            errors,
            get_problem(health).into(),
        ]
    });
    format_table(["RAIL", "TRANSPORT", "RTT", "RETRANSMITTED", "PORT ERRORS", "PROBLEM"], rows)
}
