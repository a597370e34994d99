//! Services that terminate while jobs run.

use rand::RngExt;
use rustix::process::Signal;
use trunkline_tests::{Cluster, Traffic};

use super::{TCP, sleep_random_delay, start_three_jobs, wait_for_job_count};
use crate::open_jobs::exchange_messages;

fn run_jobs_across_restarts(signal: Signal, restart_count: usize) {
    let mut cluster = Cluster::start(2, &[TCP, "log_level=warn"]);
    let mut jobs = start_three_jobs(&cluster);
    for count in 0..restart_count {
        let node = &mut cluster.nodes[rand::rng().random_range(0..2)];
        node.stop(signal);
        node.restart();
        // The other restarts happen while endpoints are still resuming.
        if count % 3 != 0 {
            jobs.iter_mut().for_each(|job| job.wait_for_progress(node));
        }
        sleep_random_delay();
    }
    jobs.into_iter().for_each(Traffic::finish);
    wait_for_job_count(&cluster, 0);
}

#[test]
fn jobs_deliver_exactly_once_across_service_kills() {
    run_jobs_across_restarts(Signal::KILL, 100);
}

#[test]
fn jobs_deliver_exactly_once_across_graceful_restarts() {
    run_jobs_across_restarts(Signal::TERM, 10);
}

#[test]
fn local_endpoints_communicate_during_service_outage() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let [mut first, mut second, mut remote] =
        [0, 0, 1].map(|node| cluster.open_endpoint(node, "job"));
    cluster.nodes[0].stop(Signal::KILL);
    for _ in 0..20 {
        exchange_messages(&mut first, &mut second);
        exchange_messages(&mut second, &mut first);
    }
    cluster.nodes[0].restart();
    exchange_messages(&mut first, &mut remote);
    exchange_messages(&mut remote, &mut second);
}

#[test]
fn restart_timeout_fails_ranks_and_names_the_setting() {
    let mut cluster = Cluster::start(2, &[TCP, "restart_timeout=500ms"]);
    let mut job = Traffic::start(&cluster, "job", &[1, 1]);
    cluster.nodes[1].stop(Signal::KILL);
    let error = job.ranks.0.remove(1).wait().expect_failure();
    assert!(error.contains("none returned within 500ms (restart_timeout)"), "{error}");

    cluster.nodes[1].restart();
    let error = job.ranks.0.remove(0).wait().expect_failure();
    assert!(error.contains("rank 1"), "{error}");
}
