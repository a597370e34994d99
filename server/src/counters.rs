//! Sums of traffic counters, keyed by the labels that status and metrics show.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use trunkline_proto::grpc::{JobStatus, Traffic};
use trunkline_proto::shm::{Member, Protocol};

use crate::core::{self, JobReport};
use crate::transport::{Route, TransportKind};

type TrafficTable = BTreeMap<String, Traffic>;

const LOCAL_ACCESS: &str = "local_access";
const TRANSPORTS: [TransportKind; 3] =
    [TransportKind::Loopback, TransportKind::Tcp, TransportKind::Rdma];

pub(crate) fn get_transport_name(transport: TransportKind) -> &'static str {
    match transport {
        TransportKind::Loopback => "loopback",
        TransportKind::Tcp => "tcp",
        TransportKind::Rdma => "rdma",
    }
}

fn get_route_name(route: Route) -> &'static str {
    match route {
        Route::Loopback => "loopback",
        Route::Tcp => "tcp",
        Route::ReceiveQueue => "receive_queue",
        Route::EagerRdma => "eager_rdma",
    }
}

fn get_protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Inbox => "inbox",
        Protocol::FastRing => "fast_ring",
        Protocol::Trunk => "trunk",
        Protocol::LocalStaged => "local_staged",
        Protocol::LocalZeroCopy => "local_zero_copy",
        Protocol::RemoteStaged => "remote_staged",
        Protocol::RemoteZeroCopy => "remote_zero_copy",
        Protocol::Direct => "direct",
    }
}

/// Endpoints write some of the counts, so the sums saturate.
fn add_traffic(table: &mut TrafficTable, name: &str, traffic: Traffic) {
    if traffic.count > 0 {
        let sum = table.entry(name.into()).or_default();
        sum.count = sum.count.saturating_add(traffic.count);
        sum.bytes = sum.bytes.saturating_add(traffic.bytes);
    }
}

fn add_by_route(table: &mut TrafficTable, counts: &[core::Traffic; Route::ALL.len()]) {
    for route in Route::ALL {
        add_traffic(table, get_route_name(route), counts[route as usize].into());
    }
}

pub(crate) fn group_by_route(counts: &[core::Traffic; Route::ALL.len()]) -> TrafficTable {
    let mut table = TrafficTable::new();
    add_by_route(&mut table, counts);
    table
}

pub(crate) fn add_member_counts(status: &mut JobStatus, member: &Member) {
    for (protocol, counter) in Protocol::ALL.into_iter().zip(&member.sent) {
        let (count, bytes) = counter.read();
        add_traffic(
            &mut status.sent_by_protocol,
            get_protocol_name(protocol),
            Traffic { count, bytes },
        );
    }
    let (count, bytes) = member.local_accesses.read();
    add_traffic(&mut status.sent_by_protocol, LOCAL_ACCESS, Traffic { count, bytes });
}

pub(crate) fn get_unexpected_bytes(member: &Member) -> u64 {
    member.unexpected_bytes.load(Relaxed)
}

pub(crate) fn add_engine_counts(status: &mut JobStatus, report: &JobReport) {
    let counts = &report.counts;
    add_by_route(&mut status.sent_by_route, &counts.sent);
    for (table, counts) in [
        (&mut status.received, &counts.received),
        (&mut status.bulk_sent, &counts.bulk_sent),
        (&mut status.bulk_received, &counts.bulk_received),
    ] {
        for transport in TRANSPORTS {
            add_traffic(table, get_transport_name(transport), counts[transport as usize].into());
        }
    }
    status.resends += counts.resends;
    status.refusals += counts.rnr_nak_count;
    status.atomics += counts.atomics;
}

/// Adds the monotonic counters of `job` to `sum`.
pub(crate) fn add_job_counts(sum: &mut JobStatus, job: &JobStatus) {
    for (table, job_table) in [
        (&mut sum.sent_by_protocol, &job.sent_by_protocol),
        (&mut sum.sent_by_route, &job.sent_by_route),
        (&mut sum.received, &job.received),
        (&mut sum.bulk_sent, &job.bulk_sent),
        (&mut sum.bulk_received, &job.bulk_received),
    ] {
        job_table.iter().for_each(|(name, traffic)| add_traffic(table, name, *traffic));
    }
    sum.direct_sent_bytes += job.direct_sent_bytes;
    sum.direct_received_bytes += job.direct_received_bytes;
    sum.resends += job.resends;
    sum.refusals += job.refusals;
    sum.atomics += job.atomics;
}

/// Sets the sums that include every path by which `job` moves data.
pub(crate) fn set_byte_totals(job: &mut JobStatus) {
    fn sum_bytes<'a>(traffic: impl Iterator<Item = Option<&'a Traffic>>) -> u64 {
        traffic.flatten().fold(0, |sum, traffic| sum.saturating_add(traffic.bytes))
    }
    let loopback = get_transport_name(TransportKind::Loopback);
    let sum_remote_bytes = |tables: [&TrafficTable; 2]| {
        let entries = tables.into_iter().flatten();
        sum_bytes(entries.map(|(path, traffic)| (path != loopback).then_some(traffic)))
    };
    job.network_sent_bytes =
        sum_remote_bytes([&job.sent_by_route, &job.bulk_sent]) + job.direct_sent_bytes;
    job.network_received_bytes =
        sum_remote_bytes([&job.received, &job.bulk_received]) + job.direct_received_bytes;
    let local_protocols =
        [Protocol::Inbox, Protocol::FastRing, Protocol::LocalStaged, Protocol::LocalZeroCopy];
    let local_names = local_protocols.map(get_protocol_name).into_iter().chain([LOCAL_ACCESS]);
    let shared_memory = local_names.map(|name| job.sent_by_protocol.get(name));
    let between_jobs = [&job.sent_by_route, &job.bulk_sent].map(|table| table.get(loopback));
    job.local_bytes = sum_bytes(shared_memory.chain(between_jobs));
}
