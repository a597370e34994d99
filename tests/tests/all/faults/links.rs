//! Lane failures and network interfaces that go down.

use std::time::Duration;

use trunkline_tests::{Cluster, Network, Traffic, wait_until};

use super::{TCP, sleep_random_delay, start_three_jobs, wait_for_job_count};

#[test]
fn repeated_lane_failures_lose_no_message() {
    let cluster = Cluster::start(2, &[TCP, "log_level=error"]);
    let mut jobs = start_three_jobs(&cluster);
    for count in 0..100 {
        let node = &cluster.nodes[count % 2];
        wait_until("there is a lane to break", || node.break_lane() == 1);
        if count % 4 == 0 {
            jobs[count % 3].wait_for_progress(node);
        }
        sleep_random_delay();
    }
    jobs.into_iter().for_each(Traffic::finish);
    assert!(cluster.nodes[0].get_metric("trunkline_link_breaks_total", &[]) >= 25.0);
    wait_for_job_count(&cluster, 0);
}

pub(crate) fn start_cluster_on_veth(link_timeout: &str) -> (Network, Cluster) {
    let (network, mut cluster) = (Network::pair(), Cluster::start(0, &[]));
    for (host, listen) in network.hosts.iter().zip(["10.7.0.1:0", "10.7.0.2:0"]) {
        cluster.add_node(
            &host.get_command_prefix(),
            &[TCP, link_timeout, &format!("peer_listen={listen}")],
        );
    }
    (network, cluster)
}

#[test]
fn jobs_survive_link_outage_within_link_timeout() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=60s");
    let mut job = Traffic::start(&cluster, "surviving", &[1, 1]);
    let wait_briefly = || std::thread::sleep(Duration::from_millis(100));
    let wait_for_disconnect = || {
        wait_until("the trunk is reconnecting", || {
            cluster.nodes.iter().all(|node| node.get_status()["trunks"][0]["state"] == "connecting")
        });
    };
    for wait in [&wait_briefly as &dyn Fn(), &wait_for_disconnect] {
        network.hosts[0].run_shell("ip link set eth0 down");
        wait();
        network.hosts[0].run_shell("ip link set eth0 up");
        job.wait_for_progress(&cluster.nodes[1]);
    }
    job.finish();
}

#[test]
fn link_timeout_reports_unreachable_ranks_and_later_jobs_run() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=4s");
    let job = Traffic::start(&cluster, "partitioned", &[1, 1]);
    network.hosts[0].run_shell("ip link set eth0 down");
    for (rank, process) in job.ranks.0.into_iter().enumerate() {
        let error = process.wait().expect_failure();
        assert!(error.contains(&format!("rank {} cannot be reached", 1 - rank)), "{error}");
    }
    network.hosts[0].run_shell("ip link set eth0 up");
    Traffic::start(&cluster, "later", &[1, 1]).finish();
}
