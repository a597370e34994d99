//! Renders two status samples as text that fits the terminal's height.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Instant;

use trunkline_proto::grpc::{JobStatus, RdmaStatus, StatusReply, TrunkStatus};

use crate::cluster::hosts::{NodeStatus, iterate_replies, summarize_answers};
use crate::cluster::jobs::ClusterJob;
use crate::cluster::links::LinkProblems;
use crate::format::{format_duration, format_lines, format_size, format_table};
use crate::status_summary::{
    describe_node_state, describe_trunk_problem, format_health, get_problem, get_trunk_bytes,
    get_trunk_name, sum_traffic,
};

/// The links with a problem that the view of a cluster lists.
const MAX_LISTED_LINKS: usize = 5;
const BAR_CELLS: u64 = 20;
/// A blank line, the headings, and the footer that counts omitted rows.
const TABLE_OVERHEAD_LINES: usize = 3;

pub enum SampledNodes {
    Local(Box<StatusReply>),
    Cluster(Vec<NodeStatus>),
}

impl SampledNodes {
    fn list_replies(&self) -> Vec<&StatusReply> {
        match self {
            Self::Local(status) => vec![status],
            Self::Cluster(nodes) => iterate_replies(nodes).collect(),
        }
    }
}

pub struct StatusSample {
    pub nodes: SampledNodes,
    pub timestamp: Instant,
}

/// The time between two samples, for converting counters to rates.
#[derive(Clone, Copy)]
struct Interval {
    seconds: f64,
}

pub(super) fn render_view(
    previous: &StatusSample,
    current: &StatusSample,
    height: usize,
) -> String {
    let interval = Interval { seconds: (current.timestamp - previous.timestamp).as_secs_f64() };
    let (previous, replies) = (previous.nodes.list_replies(), current.nodes.list_replies());
    let (header, last_table_len) = match &current.nodes {
        SampledNodes::Local(status) => {
            (format_header(previous[0], status, interval), status.trunks.len())
        }
        SampledNodes::Cluster(nodes) => (format_cluster_header(nodes), nodes.len()),
    };
    let jobs = ClusterJob::group_parts(replies.iter().flat_map(|status| &status.jobs));
    let max_rows = height.saturating_sub(header.lines().count() + 2 * TABLE_OVERHEAD_LINES);
    let job_rows = jobs.len().min((max_rows / 2).max(max_rows.saturating_sub(last_table_len)));
    let last_table = match &current.nodes {
        SampledNodes::Local(status) => {
            format_trunks(&previous[0].trunks, &status.trunks, interval, max_rows - job_rows)
        }
        SampledNodes::Cluster(nodes) => {
            format_nodes(&previous, nodes, interval, max_rows - job_rows)
        }
    };
    [header, format_jobs(&previous, &jobs, interval, job_rows), last_table].join("\n")
}

impl Interval {
    /// The rate per second. It is zero if the counter decreased, which means that the service
    /// restarted.
    fn compute_rate<T>(
        self,
        previous: Option<&T>,
        current: &T,
        counter: impl Fn(&T) -> u64,
    ) -> u64 {
        (counter(current).saturating_sub(previous.map_or(0, &counter)) as f64 / self.seconds) as u64
    }
}

fn format_header(previous: &StatusReply, current: &StatusReply, interval: Interval) -> String {
    let StatusReply { host, version, job_count, endpoint_count, .. } = current;
    let draining = if current.draining { ", draining" } else { "" };
    let (uptime, trunks) = (format_duration(current.uptime_seconds), current.trunks.len());
    let mut lines = vec![
        format!(
            "{host}: trunkline {version}, up {uptime}{draining}. \
             Jobs: {job_count}. Endpoints: {endpoint_count}. Trunks: {trunks}."
        ),
        format_gauge(
            "Memory",
            current.memory_bytes.values().sum(),
            current.memory_budget_bytes,
            format_size,
        ),
    ];
    if let Some(rdma) = &current.rdma {
        let engines = current.settings.get("engines").and_then(|count| count.parse().ok());
        lines.extend(format_rdma_gauges(
            previous.rdma.as_ref(),
            rdma,
            engines.unwrap_or(1),
            interval,
        ));
    }
    if !current.no_rdma_reason.is_empty() {
        lines.push(format!("No RDMA: {}", current.no_rdma_reason));
    }
    lines.extend(current.rails.iter().map(|rail| {
        let [round_trip, retransmitted] = format_health(&rail.health);
        let errors = rail.health.as_ref().map_or(0, |health| health.errors).to_string();
        let problem = get_problem(&rail.health).into();
        let fields = [
            ("RTT", round_trip),
            ("retransmitted", retransmitted),
            ("port errors", errors),
            ("DEGRADED:", problem),
        ];
        let fields = fields.iter().filter(|(_, value)| !value.is_empty());
        let fields = fields.map(|(name, value)| format!("{name} {value}"));
        format!("Rail {}: {}", rail.name, Vec::from_iter(fields).join(", "))
    }));
    format_lines("", lines)
}

fn format_cluster_header(nodes: &[NodeStatus]) -> String {
    let mut links = LinkProblems::from_replies(iterate_replies(nodes)).list_descriptions();
    if links.len() > MAX_LISTED_LINKS {
        let omitted_count = links.split_off(MAX_LISTED_LINKS).len();
        links.push(format!("{omitted_count} more links or rails have a problem"));
    }
    format_lines("", [summarize_answers(nodes)]) + &format_lines("warning: ", links)
}

/// The status reports usage summed over all engines, but limits per engine.
fn format_rdma_gauges(
    previous: Option<&RdmaStatus>,
    current: &RdmaStatus,
    engines: u64,
    interval: Interval,
) -> Vec<String> {
    let adapters: HashSet<_> =
        current.ports.iter().map(|port| port.name.split(':').next()).collect();
    let queues_per_class = engines * adapters.len().max(1) as u64;
    let cached = current.pinned_bytes.get("cache").copied().unwrap_or(0);
    let cache = format!(
        "{}; {} hits/s, {} misses/s, {} evictions/s",
        format_gauge("Cache", cached, engines * current.cache_limit_bytes, format_size),
        interval.compute_rate(previous, current, |rdma| rdma.cache_hits),
        interval.compute_rate(previous, current, |rdma| rdma.cache_misses),
        interval.compute_rate(previous, current, |rdma| rdma.cache_evictions),
    );
    let queues = current.receive_queues.iter().enumerate().map(|(class, queue)| {
        let previous_queue = previous.and_then(|previous| previous.receive_queues.get(class));
        let (buffers, class) = (queue.buffers, format_size(queue.buffer_bytes.into()));
        let maximum = queues_per_class * u64::from(queue.max_buffers);
        let usage = match queue.shared {
            true => {
                format_gauge(&format!("SRQ {class}"), buffers, maximum, |count| count.to_string())
            }
            false => format!("Per-trunk queues of {class}: {buffers}"),
        };
        format!(
            "{usage} buffers; {} frames/s, ran low {} times",
            interval.compute_rate(previous_queue, queue, |queue| queue.frames),
            queue.low_water_events,
        )
    });
    [cache].into_iter().chain(queues).collect()
}

fn format_gauge(name: &str, used: u64, maximum: u64, format_value: fn(u64) -> String) -> String {
    let cells = used.saturating_mul(BAR_CELLS).div_ceil(maximum.max(1)).min(BAR_CELLS);
    let (bar, width) = ("#".repeat(cells as usize), BAR_CELLS as usize);
    format!("{name:13}[{bar:.<width$}] {} of {}", format_value(used), format_value(maximum))
}

fn format_jobs(
    previous: &[&StatusReply],
    jobs: &[ClusterJob<'_>],
    interval: Interval,
    max_rows: usize,
) -> String {
    let previous_parts = previous.iter().flat_map(|status| &status.jobs);
    let previous: HashMap<_, _> = previous_parts.map(|part| (&part.instance, part)).collect();
    let rows = jobs.iter().map(|job| {
        let rate = |counter: fn(&JobStatus) -> u64| {
            job.sum_parts(|part| match previous.get(&part.instance).copied() {
                // Its node did not answer the last time, so its counts are not of this interval.
                None if part.age_seconds as f64 > interval.seconds => 0,
                previous => interval.compute_rate(previous, part, counter),
            })
        };
        let byte_rates = [
            rate(|part| part.network_sent_bytes),
            rate(|part| part.network_received_bytes),
            rate(|part| part.local_bytes),
        ];
        let [name, user, slurm_job, ranks] = job.format_identity();
        let [sent, received, local] = byte_rates.map(format_size);
        let row = [
            name,
            user,
            slurm_job,
            ranks,
            (job.parts.len() as u32).max(job.get_first_part().node_count).to_string(),
            rate(|part| sum_traffic(part.sent_by_protocol.values()).count).to_string(),
            sent,
            received,
            local,
            job.sum_parts(|part| part.direct_connections.into()).to_string(),
            job.describe_problems(),
        ];
        (byte_rates.into_iter().fold(0, u64::saturating_add), row)
    });
    let headings = [
        "JOB",
        "USER",
        "SLURM",
        "RANKS",
        "NODES",
        "MSG/S",
        "OUT/S",
        "IN/S",
        "LOCAL/S",
        "DIRECT",
        "HELD BACK",
    ];
    format_top_rows(headings, rows.collect(), max_rows)
}

fn format_nodes(
    previous: &[&StatusReply],
    nodes: &[NodeStatus],
    interval: Interval,
    max_rows: usize,
) -> String {
    let previous: HashMap<_, _> = previous.iter().map(|status| (&status.node, *status)).collect();
    let rows = nodes.iter().map(|NodeStatus { host, status }| {
        let status = match status {
            Ok(status) => status,
            Err(error) => {
                return (0, [host, "NO ANSWER", "", "", "", "", "", error].map(String::from));
            }
        };
        let previous = Some(*previous.get(&status.node).unwrap_or(&status));
        let sent = interval.compute_rate(previous, status, |status| status.network_sent_bytes);
        let received =
            interval.compute_rate(previous, status, |status| status.network_received_bytes);
        let rails = status.rails.iter().map(|rail| &rail.health);
        let busiest_rail = rails.max_by_key(|health| health.as_ref().map(|health| health.packets));
        let [round_trip, retransmitted] = format_health(busiest_rail.unwrap_or(&None));
        let trunk_problems = status
            .trunks
            .iter()
            .map(|trunk| (get_trunk_name(trunk), describe_trunk_problem(trunk)));
        let rail_problems =
            status.rails.iter().map(|rail| (rail.name.clone(), get_problem(&rail.health).into()));
        let problem = trunk_problems.chain(rail_problems).find(|(_, problem)| !problem.is_empty());
        let row = [
            host.clone(),
            describe_node_state(status).into(),
            status.job_count.to_string(),
            format_size(sent),
            format_size(received),
            round_trip,
            retransmitted,
            problem.map(|(name, problem)| format!("{name}: {problem}")).unwrap_or_default(),
        ];
        (sent + received, row)
    });
    let headings = ["NODE", "STATE", "JOBS", "OUT/S", "IN/S", "RTT", "RETRANSMITTED", "PROBLEM"];
    format_top_rows(headings, rows.collect(), max_rows)
}

fn format_trunks(
    previous: &[TrunkStatus],
    current: &[TrunkStatus],
    interval: Interval,
    max_rows: usize,
) -> String {
    let previous: HashMap<_, _> = previous.iter().map(|trunk| (&trunk.node, trunk)).collect();
    let rows = current.iter().map(|trunk| {
        let rate = |counter: fn(&TrunkStatus) -> u64| {
            interval.compute_rate(previous.get(&trunk.node).copied(), trunk, counter)
        };
        let sent = rate(|trunk| get_trunk_bytes(trunk)[0]);
        let received = rate(|trunk| get_trunk_bytes(trunk)[1]);
        let [round_trip, retransmitted] = format_health(&trunk.health);
        let row = [
            get_trunk_name(trunk),
            if trunk.state == "up" { &trunk.transport } else { &trunk.state }.clone(),
            trunk.jobs.to_string(),
            format_size(sent),
            format_size(received),
            round_trip,
            retransmitted,
            rate(|trunk| trunk.credit_stalls).to_string(),
            trunk.breaks.to_string(),
            describe_trunk_problem(trunk),
        ];
        (sent + received, row)
    });
    let headings = [
        "TRUNK TO",
        "LINK",
        "JOBS",
        "OUT/S",
        "IN/S",
        "RTT",
        "RETRANSMITTED",
        "STALLS/S",
        "BREAKS",
        "PROBLEM",
    ];
    format_top_rows(headings, rows.collect(), max_rows)
}

/// A table of at most `max_rows` rows: first those whose last cell reports a problem, then by
/// descending rate.
fn format_top_rows<const N: usize>(
    headings: [&str; N],
    mut rows: Vec<(u64, [String; N])>,
    max_rows: usize,
) -> String {
    rows.sort_by_key(|(rate, row)| (row[N - 1].is_empty(), Reverse(*rate), row[0].clone()));
    let footer = match rows.len().saturating_sub(max_rows) {
        0 => String::new(),
        omitted_count => format!("and {omitted_count} more\n"),
    };
    format_table(headings, rows.into_iter().take(max_rows).map(|(_, row)| row)) + &footer
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use trunkline_proto::grpc::Traffic;

    use super::*;

    fn build_sample(seconds: u64, start: Instant) -> StatusSample {
        let job = |index: u64| {
            let sent = Traffic { count: index * seconds, bytes: 1024 * index * seconds };
            JobStatus {
                name: format!("job{index}"),
                instance: index.to_string(),
                network_received_bytes: sent.bytes,
                sent_by_protocol: [("trunk".into(), sent)].into(),
                held_back: (index == 1).then(|| ("receiver".into(), 2)).into_iter().collect(),
                ..JobStatus::default()
            }
        };
        let status = StatusReply { jobs: (0..50).map(job).collect(), ..StatusReply::default() };
        StatusSample {
            nodes: SampledNodes::Local(Box::new(status)),
            timestamp: start + Duration::from_secs(seconds),
        }
    }

    #[test]
    fn truncated_view_lists_blocked_jobs_first_then_by_rate() {
        let start = Instant::now();
        let text = render_view(&build_sample(10, start), &build_sample(12, start), 12);
        let rows = text.lines().filter(|line| line.starts_with("job"));
        let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
        assert!(rows[0][0] == "job1" && rows[0].contains(&"receiver"), "{text}");
        assert_eq!(
            [rows[1][0], rows[1][5], rows[1][8], rows[1][9]],
            ["job49", "49", "49.0", "KiB"]
        );
        assert!(text.contains("and 46 more") && text.lines().count() <= 12, "{text}");
        assert!(
            render_view(&build_sample(1, start), &build_sample(1, start), 0)
                .contains("and 50 more")
        );
    }
}
