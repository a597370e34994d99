//! A node that accepts connections and never responds affects only the jobs that need it.

use std::net::TcpListener;

use rustix::process::Signal;
use trunkline::launcher::Placement;
use trunkline::{Ending, Error, Job, Source};
use trunkline_tests::{Cluster, wait_until};

use super::start_joining;

/// With one pool of 16 connection attempts that stall for 10 s each, these would delay others by 50 s.
const WAITING_JOB_COUNT: usize = 80;

#[test]
fn unresponsive_roots_do_not_block_other_jobs() {
    for root_count in [1, WAITING_JOB_COUNT] {
        // Only the healthy job has a rank on node 0, and so its shorter timeout.
        let mut cluster = Cluster::start(1, &["join_timeout=40s"]);
        cluster.add_node(&[], &[]);
        // To a caller, a listener that never accepts is the same as a stopped service.
        let roots: Vec<_> =
            (0..root_count).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let start_waiting_job = |index: usize| {
            let root = roots[index % root_count].local_addr().unwrap().to_string();
            let placement =
                Placement { root, ..cluster.build_placement(&format!("array{index}"), 1, 2) };
            Job::start_joining(&cluster.nodes[1].socket, &placement).unwrap()
        };
        let mut waiting_jobs: Vec<_> = (0..WAITING_JOB_COUNT).map(start_waiting_job).collect();
        let ranks = [0, 1].map(|node| start_joining(&cluster, node, node as u32, 2));
        assert_eq!(ranks.map(|rank| rank.wait().unwrap().rank()), [0, 1]);
        // It did not have to wait for them to fail.
        assert!(!waiting_jobs[0].is_ready().unwrap());
    }
}

#[test]
fn live_rank_behind_a_stopped_service_is_reported_as_unreachable() {
    for (stopped_node, observer) in [(1, 0), (0, 1)] {
        let mut cluster = Cluster::start(2, &["link_timeout=3s"]);
        let mut ranks = Vec::from([0, 1].map(|node| start_joining(&cluster, node, node as u32, 2)));
        wait_until("both have joined", || ranks.iter_mut().all(|rank| rank.is_ready().unwrap()));
        let mut job = ranks.swap_remove(observer).wait().unwrap();
        cluster.nodes[stopped_node].process.send_signal(Signal::STOP);
        let error = job.recv(Source::Any, 0, &mut [0u8]).unwrap_err();
        assert!(
            matches!(&error, Error::Gone(departure) if departure.ending == Ending::Lost),
            "{error}"
        );
        let expected = format!("rank {stopped_node} cannot be reached: ");
        assert!(error.to_string().contains(&expected), "{error}");
        let problem = cluster.nodes[observer].get_status()["jobs"][0]["problem"].to_string();
        assert!(problem.contains(&expected) && problem.contains("root"), "{problem}");
        cluster.nodes[stopped_node].process.send_signal(Signal::CONT);
    }
}
