//! Collectives and the async interface, with ranks that are threads of the test, on real services.

mod asynchronous;
mod examples;
mod failures;
mod results;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use trunkline::launcher::Placement;
use trunkline::{Job, Joining};
use trunkline_tests::{Cluster, WAIT_TIMEOUT};

/// The node of each rank, when node `n` has a block of `counts[n]`.
fn expand_placement(counts: &[usize]) -> Vec<usize> {
    counts.iter().enumerate().flat_map(|(node, &count)| vec![node; count]).collect()
}

/// The ranks of a new job, each on the node that `nodes` gives for it.
fn join_job(cluster: &Cluster, nodes: &[usize]) -> Vec<Job> {
    static NEXT_JOB_ID: AtomicUsize = AtomicUsize::new(0);
    let job = format!("job-{}", NEXT_JOB_ID.fetch_add(1, Relaxed));
    let root = cluster.nodes[nodes[0]].peer_address.unwrap().to_string();
    let attach_rank = |(rank, &node): (usize, &usize)| {
        let (rank, size) = (rank as u32, nodes.len() as u32);
        let placement =
            Placement { job: job.clone(), rank, size, root: root.clone(), preconnect: false };
        Job::start_joining(&cluster.nodes[node].socket, &placement).unwrap()
    };
    // In reverse, so that slots are not in the order of the ranks.
    let pending_joins: Vec<Joining> = nodes.iter().enumerate().rev().map(attach_rank).collect();
    pending_joins.into_iter().rev().map(|rank| rank.wait().unwrap()).collect()
}

/// Runs `body` on a thread for each rank, and returns the results by rank.
#[track_caller]
fn run_on_each_rank<T: Send + 'static>(
    jobs: Vec<Job>,
    body: impl Fn(Job) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let body = Arc::new(body);
    let start = |job| {
        let ((sender, receiver), body) = (mpsc::channel(), body.clone());
        std::thread::spawn(move || sender.send(body(job)));
        receiver
    };
    let receivers: Vec<_> = jobs.into_iter().map(start).collect();
    let results = receivers.iter().map(|receiver| receiver.recv_timeout(WAIT_TIMEOUT));
    results.collect::<Result<_, _>>().expect("a rank panicked or timed out")
}

/// Drops `rank` during a panic, which its peers see as a crash.
fn crash_rank<T>(rank: T) {
    let panic_with_rank = std::panic::AssertUnwindSafe(move || {
        let _rank = rank;
        std::panic::resume_unwind(Box::new(()))
    });
    std::panic::catch_unwind::<_, ()>(panic_with_rank).unwrap_err();
}
