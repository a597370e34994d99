//! Faults under running jobs, and misbehaving jobs beside correct ones.

mod ended_endpoints;
mod floods;
mod isolation;
mod links;
mod misbehaving_clients;
mod ranks;
mod restarts;
mod resume;
mod stale_data;
mod stalls;

use std::time::Duration;

use rand::RngExt;
use trunkline_tests::{Cluster, Traffic, wait_until};

pub(crate) use self::links::start_cluster_on_veth;

const TCP: &str = "transport=tcp";

fn start_three_jobs(cluster: &Cluster) -> [Traffic; 3] {
    [("pair", [1, 1]), ("left", [2, 1]), ("right", [1, 2])]
        .map(|(name, ranks_per_node)| Traffic::start(cluster, name, &ranks_per_node))
}

/// Randomizes where the next fault falls in a round, or in the recovery from the previous one.
fn sleep_random_delay() {
    std::thread::sleep(Duration::from_micros(rand::rng().random_range(0..30_000)));
}

#[track_caller]
fn wait_for_job_count(cluster: &Cluster, count: u32) {
    for node in &cluster.nodes {
        wait_until("the finished jobs are removed", || node.get_status()["job_count"] == count);
    }
}
