//! Tests of pinned memory, by the service's metrics and by the kernel's accounting.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use trunkline_tests::wait_until;

use crate::guest::Guest;
use crate::guest_node::{GuestNode, wait_for_rounds};
use crate::kernel;
use crate::test_list::{TwoGuestTests, list_tests};

pub const TESTS: TwoGuestTests = list_tests![
    reused_region_registers_once_and_new_heap_buffers_never,
    pinned_memory_stays_within_budget_under_tenfold_load,
    pinned_memory_stays_within_8_mib_memlock_limit,
];

const MIB: u64 = 1 << 20;
const CHUNK_BYTES: u64 = 512 << 10;

/// The kernel's ids of the memory regions of `CHUNK_BYTES`, which are the registration cache's
/// entries.
fn list_chunk_registrations(local: &GuestNode<'_>) -> Vec<u64> {
    let is_chunk = |region: &&serde_json::Value| region["mrlen"] == CHUNK_BYTES;
    let regions = kernel::list_resources("mr");
    let numbers: Vec<_> =
        regions.iter().filter(is_chunk).map(|r| r["mrn"].as_u64().unwrap()).collect();
    assert_eq!(
        numbers.len() as u64 * CHUNK_BYTES,
        local.get_rdma_metric("pinned_bytes", &[("use", "cache")])
    );
    numbers
}

fn reused_region_registers_once_and_new_heap_buffers_never(guest: &Guest) {
    // With only small frames, no pool has a block of a chunk's size.
    let local = GuestNode::start(guest, &["receive_queues=S,4000,32"]);
    for workload in ["region 1048576", "fresh 100000"] {
        let mut job =
            local.start_traffic_and_wait(workload.split_once(' ').unwrap().0, 1, workload);
        wait_for_rounds(&mut job, 2);
        let counts = || {
            ["cache_misses_total", "cache_hits_total"].map(|name| local.get_rdma_metric(name, &[]))
        };
        let (registered_chunks, [misses, hits]) = (list_chunk_registrations(&local), counts());
        wait_for_rounds(&mut job, 5);
        assert_eq!(
            (list_chunk_registrations(&local), counts()[0]),
            (registered_chunks.clone(), misses),
            "{workload}"
        );
        assert!(counts()[1] >= hits + 5 && !registered_chunks.is_empty());
        local.finish_jobs([job]);
        wait_until("the cache is empty", || {
            local.get_rdma_metric("pinned_bytes", &[("use", "cache")]) == 0
        });
        assert!(list_chunk_registrations(&local).is_empty());
    }
}

/// Runs two jobs whose regions total `load_bytes`, and asserts that `VmPin` never exceeds `max_bytes`.
fn assert_pinned_bytes_bounded(local: &GuestNode<'_>, max_bytes: u64, load_bytes: u64) {
    let (is_finished, service_pid) = (AtomicBool::new(false), local.node.process.id());
    let peak = std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let samples = std::iter::repeat_with(|| kernel::read_pinned_bytes(service_pid));
            let samples = samples.inspect(|_| std::thread::sleep(Duration::from_millis(10)));
            samples.take_while(|_| !is_finished.load(Relaxed)).take(20_000).max()
        });
        let workload = format!("region {}", load_bytes / 4);
        let jobs = ["one", "two"].map(|job| local.start_traffic(job, 1, &workload));
        local.finish_jobs(jobs);
        is_finished.store(true, Relaxed);
        sampler.join().unwrap().unwrap()
    });
    assert!(peak <= max_bytes && peak > max_bytes / 2, "{peak} bytes were pinned");
    assert!(local.get_rdma_metric("cache_evictions_total", &[]) > 0);
    wait_until("the cache is empty", || {
        local.get_rdma_metric("pinned_bytes", &[("use", "cache")]) == 0
    });
    assert!(local.read_pinned_bytes() <= local.get_rdma_metric("pinned_bytes", &[]));
    assert_eq!(local.get_trunk_status()["breaks"], 0);
}

fn pinned_memory_stays_within_budget_under_tenfold_load(guest: &Guest) {
    assert_pinned_bytes_bounded(
        &GuestNode::start(guest, &["memory_budget=4MiB"]),
        4 * MIB,
        40 * MIB,
    );
}

fn pinned_memory_stays_within_8_mib_memlock_limit(guest: &Guest) {
    assert_pinned_bytes_bounded(
        &GuestNode::start_with_prefix(
            guest,
            &kernel::build_memlock_prefix("--memlock=8388608"),
            &[],
        ),
        8 * MIB,
        16 * MIB,
    );
}
