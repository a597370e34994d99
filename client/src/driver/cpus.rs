//! The CPUs that a job's endpoints on this node share.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity};
use trunkline_proto::shm::JobHeader;

/// Adds the CPUs on which this thread may run to those of its job.
pub(super) fn publish_affinity(header: &JobHeader) {
    let affinity = sched_getaffinity(None).unwrap_or_default();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu)) {
        header.cpus[cpu / 64 % header.cpus.len()].fetch_or(1 << (cpu % 64), Relaxed);
    }
}

/// The CPUs that the job can keep busy: at least one.
pub(super) fn count_usable_cpus(header: &JobHeader) -> u32 {
    let cpu_count: u32 = header.cpus.iter().map(|word| word.load(Relaxed).count_ones()).sum();
    cpu_count.min(get_cpu_quota().unwrap_or(cpu_count)).max(1)
}

/// The CPUs that this process's cgroup may keep busy, if it has a quota.
fn get_cpu_quota() -> Option<u32> {
    static QUOTA: OnceLock<Option<u32>> = OnceLock::new();
    *QUOTA.get_or_init(|| {
        let parallelism = std::thread::available_parallelism().ok()?.get() as u32;
        (parallelism < sched_getaffinity(None).ok()?.count()).then_some(parallelism)
    })
}
