//! Totals and descriptions derived from a service's status, for `status`, `top` and `check`.

use trunkline_proto::grpc::{
    JobStatus, LinkHealth, RdmaPortStatus, StatusReply, Traffic, TrunkStatus,
};

use crate::format::{format_percentage, format_seconds};

pub fn describe_port(port: &RdmaPortStatus) -> String {
    let (speed, mtu) = (f64::from(port.megabits_per_second) / 1000.0, port.mtu_bytes);
    format!("{}, GID {}, MTU {mtu}, {speed} Gb/s", port.description, port.gid_index)
}

pub fn describe_node_state(status: &StatusReply) -> &'static str {
    match (status.healthy, status.draining) {
        (false, _) => "UNHEALTHY",
        (true, true) => "draining",
        (true, false) => "up",
    }
}

pub fn get_trunk_name(trunk: &TrunkStatus) -> String {
    let mut names = [&trunk.host, &trunk.address].into_iter();
    names.find(|name| !name.is_empty()).unwrap_or(&trunk.node).clone()
}

/// The user's name, or else the user id.
pub fn get_user_name(job: &JobStatus) -> String {
    if job.user.is_empty() { job.uid.to_string() } else { job.user.clone() }
}

/// Why a trunk is not up, or what is wrong with it. Empty if nothing is.
pub fn describe_trunk_problem(trunk: &TrunkStatus) -> String {
    if trunk.state == "up" { get_problem(&trunk.health) } else { &trunk.reason }.into()
}

pub fn get_problem(health: &Option<LinkHealth>) -> &str {
    health.as_ref().map_or("", |health| &health.problem)
}

/// The cells for the columns `RTT` and `RETRANSMITTED`.
pub fn format_health(health: &Option<LinkHealth>) -> [String; 2] {
    let health = health.as_ref();
    [
        format_seconds(health.and_then(|health| health.round_trip_seconds)),
        format_percentage(health.and_then(|health| health.retransmission_ratio)),
    ]
}

/// Saturates, because endpoints write some of these counters and are not trusted.
pub fn sum_traffic<'a>(traffic: impl IntoIterator<Item = &'a Traffic>) -> Traffic {
    traffic.into_iter().fold(Traffic::default(), |sum, traffic| Traffic {
        count: sum.count.saturating_add(traffic.count),
        bytes: sum.bytes.saturating_add(traffic.bytes),
    })
}

/// The bytes that a trunk and the direct connections to its node have sent and received.
pub fn get_trunk_bytes(trunk: &TrunkStatus) -> [u64; 2] {
    let sent_traffic = sum_traffic(trunk.frames_sent.values().chain(&trunk.bulk_sent));
    [
        sent_traffic.bytes + trunk.direct_sent_bytes,
        sum_traffic(trunk.frames_received.iter().chain(&trunk.bulk_received)).bytes
            + trunk.direct_received_bytes,
    ]
}

/// The job's error, missing ranks and blocked flows, separated by semicolons.
pub fn describe_job_problems(job: &JobStatus) -> String {
    let missing_ranks =
        Some(&job.missing_ranks).filter(|ranks| !ranks.is_empty() && job.phase != "failed");
    let blocked_flows =
        job.held_back.iter().map(|(cause, flows)| format!("{flows} flows wait for the {cause}"));
    let problem = Some(job.problem.clone()).filter(|problem| !problem.is_empty());
    let problems =
        problem.into_iter().chain(missing_ranks.map(|ranks| format!("missing ranks: {ranks}")));
    problems.chain(blocked_flows).collect::<Vec<_>>().join("; ")
}
