//! Ranks that are killed or stopped.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use trunkline_tests::{Cluster, Traffic};

use super::{TCP, sleep_random_delay, wait_for_job_count};

#[test]
fn killed_rank_is_reported_and_job_name_is_reusable() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut other_job = Traffic::start(&cluster, "other", &[1, 1]);
    for ranks_per_node in [[1, 1], [2, 0], [0, 2]] {
        for killed_rank in [0, 1, 1, 0] {
            let mut ranks = Traffic::start(&cluster, "reused", &ranks_per_node).ranks.0;
            sleep_random_delay();
            ranks[killed_rank].send_signal(Signal::KILL);
            let error = ranks.remove(1 - killed_rank).wait().expect_failure();
            assert!(error.contains(&format!("rank {killed_rank} has died")), "{error}");
        }
        other_job.wait_for_progress(&cluster.nodes[0]);
    }
    Traffic::start(&cluster, "reused", &[1, 1]).finish();
    other_job.finish();
    wait_for_job_count(&cluster, 0);
}

#[test]
fn stopped_rank_survives_timeouts_and_restart() {
    let mut cluster = Cluster::start(2, &[TCP, "link_timeout=5s", "restart_timeout=5s"]);
    let mut other_job = Traffic::start(&cluster, "other", &[1, 1]);
    let mut stopped_job = Traffic::start(&cluster, "stopped", &[1, 2]);
    stopped_job.ranks.0[2].send_signal(Signal::STOP);
    cluster.nodes[1].restart();
    other_job.wait_for_progress(&cluster.nodes[1]);
    let stopped_at = Instant::now();
    other_job.finish();
    std::thread::sleep(Duration::from_secs(7).saturating_sub(stopped_at.elapsed()));
    stopped_job.ranks.0[2].send_signal(Signal::CONT);
    stopped_job.wait_for_progress(&cluster.nodes[0]);
    stopped_job.finish();
}
