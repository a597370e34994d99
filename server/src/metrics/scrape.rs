//! One scrape: from the service's status to Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use metrics::{Gauge, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use trunkline_proto::grpc::{JobStatus, RailStatus, RdmaStatus, StatusReply, Traffic, TrunkStatus};

use super::catalog::*;
use crate::core::{Histogram, Snapshot};
use crate::counters::group_by_route;

/// The trunks that get series of their own. Without a limit, a cluster of n nodes would have n x n.
const MAX_LABELLED_TRUNKS: usize = 32;
const METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

struct Scrape(PrometheusRecorder);

/// The values that one scrape reports.
pub(super) struct Sample {
    pub status: StatusReply,
    pub snapshots: Vec<Snapshot>,
    pub finished_job_totals: JobStatus,
    pub dropped_connection_count: u64,
    pub refused_connection_count: u64,
    /// By method and status code.
    pub request_counts: BTreeMap<(String, String), u64>,
}

pub(super) fn render_metrics(sample: &Sample, has_job_labels: bool) -> String {
    let Sample { status, snapshots, .. } = sample;
    let scrape = Scrape(PrometheusBuilder::new().build_recorder());
    scrape.add_service(sample);
    if has_job_labels {
        for job in &status.jobs {
            scrape.add_job_info(job);
            scrape.add_job(&job.name, &job.uid.to_string(), job);
        }
    } else {
        status.jobs.iter().for_each(|job| scrape.add_job("", "", job));
        scrape.add_job("", "", &sample.finished_job_totals);
    }
    scrape.add_trunks(&status.trunks);
    status.rails.iter().for_each(|rail| scrape.add_rail(rail));
    snapshots.iter().for_each(|snapshot| scrape.add_engine(snapshot));
    status.rdma.iter().for_each(|rdma| scrape.add_rdma(rdma));
    let mut text = scrape.0.handle().render();
    let collect_histograms =
        |select: fn(&Snapshot) -> &Histogram| snapshots.iter().map(select).collect::<Vec<_>>();
    text += &render_histogram(
        &ROUND_TRIP_SECONDS,
        &collect_histograms(|snapshot| &snapshot.totals.round_trip),
    );
    text += &render_histogram(
        &QUEUE_DELAY_SECONDS,
        &collect_histograms(|snapshot| &snapshot.queue_delay),
    );
    text
}

fn get_route_transport(route: &str) -> &str {
    if matches!(route, "receive_queue" | "eager_rdma") { "rdma" } else { route }
}

/// A label whose value is empty is left out.
fn build_key(metric: &Metric, values: &[&str]) -> Key {
    assert_eq!(metric.labels.len(), values.len(), "{}", metric.name());
    let labels = metric.labels.iter().zip(values).filter(|(_, value)| !value.is_empty());
    // The exporter takes a backslash before a quote or another for an escape already made.
    let labels = labels.map(|(name, value)| Label::new(*name, value.replace('\\', "\\\\")));
    Key::from_parts(metric.name(), labels.collect::<Vec<_>>())
}

impl Scrape {
    /// Adds to a series.
    fn add(&self, metric: &Metric, values: &[&str], increment: u64) {
        if metric.kind == Kind::Counter {
            self.0.describe_counter(metric.name().into(), None, metric.help.into());
            self.0.register_counter(&build_key(metric, values), &METADATA).increment(increment);
        } else {
            self.register_gauge(metric, values).increment(increment as f64);
        }
    }

    fn register_gauge(&self, metric: &Metric, values: &[&str]) -> Gauge {
        self.0.describe_gauge(metric.name().into(), None, metric.help.into());
        self.0.register_gauge(&build_key(metric, values), &METADATA)
    }

    fn add_each<const N: usize>(&self, values: &[&str], amounts: [(Metric, u64); N]) {
        amounts.iter().for_each(|(metric, increment)| self.add(metric, values, *increment));
    }

    fn add_table(&self, metric: &Metric, first: &[&str], table: &BTreeMap<String, u64>) {
        table
            .iter()
            .for_each(|(last, increment)| self.add(metric, &[first, &[last]].concat(), *increment));
    }

    fn add_service(&self, sample: &Sample) {
        let status = &sample.status;
        self.add(&BUILD_INFO, &[&status.version, &status.format_version.to_string()], 1);
        let connecting = status.trunks.iter().filter(|trunk| trunk.state == "connecting");
        let amounts = [
            (UPTIME_SECONDS, status.uptime_seconds),
            (HEALTHY, status.healthy.into()),
            (DRAINING, status.draining.into()),
            (JOBS, status.job_count.into()),
            (ENDPOINTS, status.endpoint_count.into()),
            (MEMORY_BUDGET_BYTES, status.memory_budget_bytes),
            (PEER_CONNECTIONS_DROPPED_TOTAL, sample.dropped_connection_count),
            (PEER_CONNECTIONS_REFUSED_TOTAL, sample.refused_connection_count),
            (DIRECT_CONNECTIONS, status.direct_connections.into()),
            (DIRECT_OPENED_TOTAL, status.direct_opened),
            (TRUNKS_CONNECTING, connecting.count() as u64),
        ];
        self.add_each(&[], amounts);
        self.add_table(&DIRECT_CLOSED_TOTAL, &[], &status.direct_closed);
        self.add_table(&MEMORY_BYTES, &[], &status.memory_bytes);
        for transport in ["loopback", "tcp", "rdma"] {
            let up = status.trunks.iter().filter(|trunk| trunk.transport == transport);
            self.add(&TRUNKS, &[transport], up.count() as u64);
        }
        for ((method, code), count) in &sample.request_counts {
            self.add(&GRPC_REQUESTS_TOTAL, &[method, code], *count);
        }
    }

    fn add_trunks(&self, trunks: &[TrunkStatus]) {
        let mut trunks: Vec<_> =
            trunks.iter().filter_map(|trunk| Some((trunk, trunk.health.as_ref()?))).collect();
        let degraded_trunks = trunks.iter().filter(|(_, health)| !health.problem.is_empty());
        self.add(&TRUNKS_DEGRADED, &[], degraded_trunks.count() as u64);
        // The sort is stable, so the choice among healthy trunks does not change between scrapes.
        trunks.sort_by_key(|(trunk, health)| {
            (health.problem.is_empty(), trunk.state != "connecting")
        });
        for (trunk, health) in trunks.into_iter().take(MAX_LABELLED_TRUNKS) {
            // The address of a node that has never answered is a user's, and must not make a series.
            let peer = if trunk.host.is_empty() { "unknown" } else { &trunk.host };
            let (labels, is_connecting) = ([peer, &trunk.transport], trunk.state == "connecting");
            let amounts =
                [(TRUNK_CONNECTING, is_connecting.into()), (TRUNK_BREAKS_TOTAL, trunk.breaks)];
            self.add_each(&[peer], amounts);
            self.add(&TRUNK_DEGRADED, &labels, (!health.problem.is_empty()).into());
            if let Some(seconds) = health.round_trip_seconds {
                self.register_gauge(&TRUNK_ROUND_TRIP_SECONDS, &labels).set(seconds);
            }
            if trunk.transport == "rdma" {
                self.add(&TRUNK_TIMEOUTS_TOTAL, &labels, health.timeouts);
            } else if trunk.transport == "tcp" {
                self.add(&TRUNK_PACKETS_TOTAL, &labels, health.packets);
                self.add(&TRUNK_RETRANSMISSIONS_TOTAL, &labels, health.retransmissions);
            }
        }
    }

    fn add_rail(&self, rail: &RailStatus) {
        let Some(health) = &rail.health else { return };
        let labels = [rail.name.as_str(), &rail.transport];
        let amounts = [
            (RAIL_DEGRADED, (!health.problem.is_empty()).into()),
            (RAIL_PACKETS_TOTAL, health.packets),
            (RAIL_RETRANSMISSIONS_TOTAL, health.retransmissions),
            (RAIL_ERRORS_TOTAL, health.errors),
        ];
        self.add_each(&labels, amounts);
        if let Some(seconds) = health.round_trip_seconds {
            self.register_gauge(&RAIL_ROUND_TRIP_SECONDS, &labels).set(seconds);
        }
    }

    fn add_job_info(&self, job: &JobStatus) {
        let slurm_job = if job.slurm_job == 0 { String::new() } else { job.slurm_job.to_string() };
        let (name, uid) = (job.name.as_str(), &job.uid.to_string());
        self.register_gauge(&JOB_INFO, &[name, uid, &job.user, &slurm_job, &job.kind]).set(1.0);
        self.register_gauge(&JOB_SIZE, &[name, uid]).set(job.size);
    }

    fn add_job(&self, name: &str, uid: &str, job: &JobStatus) {
        let amounts = [
            (JOB_RANKS, job.rank_count.into()),
            (JOB_ENDPOINTS, job.endpoint_count.into()),
            (JOB_MISSING_RANKS, job.size.saturating_sub(job.joined).into()),
            (JOB_UNEXPECTED_BYTES, job.unexpected_bytes),
            (JOB_DIRECT_CONNECTIONS, job.direct_connections.into()),
            (JOB_DIRECT_SENT_BYTES_TOTAL, job.direct_sent_bytes),
            (JOB_DIRECT_RECEIVED_BYTES_TOTAL, job.direct_received_bytes),
            (JOB_RESENDS_TOTAL, job.resends),
            (JOB_REFUSALS_TOTAL, job.refusals),
            (JOB_ATOMICS_TOTAL, job.atomics),
        ];
        self.add_each(&[name, uid], amounts);
        for (direction, bytes) in [
            ("sent", job.network_sent_bytes),
            ("received", job.network_received_bytes),
            ("local", job.local_bytes),
        ] {
            self.add(&JOB_TRAFFIC_BYTES_TOTAL, &[name, uid, direction], bytes);
        }
        self.add_table(&JOB_HELD_BACK_FLOWS, &[name, uid], &job.held_back);
        for (route, &Traffic { count, bytes }) in &job.sent_by_route {
            let amounts = [(JOB_SENT_MESSAGES_TOTAL, count), (JOB_SENT_BYTES_TOTAL, bytes)];
            self.add_each(&[name, uid, get_route_transport(route), route], amounts);
        }
        for (table, counts, bytes) in [
            (&job.sent_by_protocol, Some(JOB_MESSAGES_TOTAL), JOB_BYTES_TOTAL),
            (&job.received, Some(JOB_RECEIVED_MESSAGES_TOTAL), JOB_RECEIVED_BYTES_TOTAL),
            (&job.bulk_sent, None, JOB_BULK_SENT_BYTES_TOTAL),
            (&job.bulk_received, None, JOB_BULK_RECEIVED_BYTES_TOTAL),
        ] {
            for (label, traffic) in table {
                counts
                    .iter()
                    .for_each(|counts| self.add(counts, &[name, uid, label], traffic.count));
                self.add(&bytes, &[name, uid, label], traffic.bytes);
            }
        }
    }

    fn add_engine(&self, Snapshot { totals, .. }: &Snapshot) {
        let amounts = [
            (LINKS_TOTAL, totals.connection_count),
            (LINK_BREAKS_TOTAL, totals.failure_count),
            (FRAMES_RECEIVED_TOTAL, totals.frames_received.count),
            (FRAME_RECEIVED_BYTES_TOTAL, totals.frames_received.bytes),
            (BARE_FRAMES_TOTAL, totals.pure_ack_frames),
            (EARLY_FRAMES_TOTAL, totals.out_of_order_frames),
            (CREDIT_STALLS_TOTAL, totals.credit_stalls),
        ];
        self.add_each(&[], amounts);
        for (route, Traffic { count, bytes }) in group_by_route(&totals.frames_sent) {
            let amounts = [(FRAMES_SENT_TOTAL, count), (FRAME_SENT_BYTES_TOTAL, bytes)];
            self.add_each(&[get_route_transport(&route), &route], amounts);
        }
    }

    fn add_rdma(&self, rdma: &RdmaStatus) {
        let amounts = [
            (RDMA_PORTS, rdma.ports.len() as u64),
            (RDMA_QUEUE_PAIRS, rdma.queue_pairs),
            (RDMA_RECEIVER_NOT_READY_TOTAL, rdma.receiver_not_ready),
            (RDMA_RECLAIMED_BUFFERS_TOTAL, rdma.reclaimed_buffers),
            (RDMA_EAGER_RINGS, rdma.eager_rings),
            (RDMA_EAGER_RING_LOANS_TOTAL, rdma.eager_ring_loans),
            (RDMA_EAGER_FRAMES_SENT_TOTAL, rdma.eager_frames_sent),
            (RDMA_EAGER_FRAMES_RECEIVED_TOTAL, rdma.eager_frames_received),
            (RDMA_CACHE_LIMIT_BYTES, rdma.cache_limit_bytes),
            (RDMA_CACHE_HITS_TOTAL, rdma.cache_hits),
            (RDMA_CACHE_MISSES_TOTAL, rdma.cache_misses),
            (RDMA_CACHE_EVICTIONS_TOTAL, rdma.cache_evictions),
            (RDMA_BULK_WRITTEN_BYTES_TOTAL, rdma.bulk_bytes_written),
        ];
        self.add_each(&[], amounts);
        self.add_table(&RDMA_PINNED_BYTES, &[], &rdma.pinned_bytes);
        for queue in &rdma.receive_queues {
            let class = format!("{},{}", if queue.shared { 'S' } else { 'P' }, queue.buffer_bytes);
            let amounts = [
                (RDMA_RECEIVE_BUFFERS, queue.buffers),
                (RDMA_RECEIVE_BUFFERS_LIMIT, queue.max_buffers.into()),
                (RDMA_RECEIVE_FRAMES_TOTAL, queue.frames),
                (RDMA_LOW_WATER_EVENTS_TOTAL, queue.low_water_events),
            ];
            self.add_each(&[&class], amounts);
        }
        for port in &rdma.ports {
            self.add_table(&RDMA_PORT_EVENTS_TOTAL, &[&port.name], &port.counters);
        }
    }
}

/// The `metrics` crate takes samples one by one, but engines keep only their buckets.
fn render_histogram(metric: &Metric, engines: &[&Histogram]) -> String {
    let name = metric.name();
    let mut text = format!("# HELP {name} {}\n# TYPE {name} {}\n", metric.help, metric.kind);
    let mut count = 0;
    for bucket in 0..=Histogram::BOUNDED_BUCKETS {
        count += engines.iter().map(|engine| engine.buckets[bucket]).sum::<u64>();
        let bound = match bucket {
            Histogram::BOUNDED_BUCKETS => "+Inf".into(),
            _ => Histogram::bound(bucket).as_secs_f64().to_string(),
        };
        let _ = writeln!(text, "{name}_bucket{{le=\"{bound}\"}} {count}");
    }
    let sum: f64 = engines.iter().map(|engine| engine.sum.as_secs_f64()).sum();
    text + &format!("{name}_sum {sum}\n{name}_count {count}\n")
}

#[cfg(test)]
mod tests {
    use trunkline_proto::grpc::LinkHealth;

    use super::*;

    #[test]
    fn trunk_series_are_bounded_and_include_degraded_trunks() {
        let build_trunk = |index| {
            let problem = if index == 499 { "packet loss" } else { "" }.into();
            let health = Some(LinkHealth { problem, ..LinkHealth::default() });
            TrunkStatus { host: format!("n{index}"), health, ..TrunkStatus::default() }
        };
        let scrape = Scrape(PrometheusBuilder::new().build_recorder());
        scrape.add_trunks(&Vec::from_iter((0..500).map(build_trunk)));
        let text = scrape.0.handle().render();
        assert_eq!(text.matches("trunkline_trunk_degraded{").count(), MAX_LABELLED_TRUNKS);
        assert!(text.contains("trunkline_trunk_degraded{peer=\"n499\"} 1"), "{text}");
    }
}
