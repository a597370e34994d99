//! Measures the effect on a job of another job's flood, a service restart and a rank failure,
//! between two services on loopback. The argument selects the case.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{Scope, sleep};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use trunkline::{Endpoint, Peer, RecvTag, Result, Source};
use trunkline_tests::{Cluster, Traffic, wait_until};

const WARM_UP_DURATION: Duration = Duration::from_millis(300);
const MEASUREMENT_DURATION: Duration = Duration::from_secs(3);
const SAMPLE_COUNT: usize = 11;
/// The messages that a flood has in flight from each sender.
const BATCH_SIZE: usize = 64;
const EAGER_BYTES: usize = 8 << 10;
const BULK_BYTES: usize = 1 << 20;
/// The pairs of ranks in the flood that a ping-pong runs beside.
const FLOOD_PAIR_COUNT: usize = 4;
/// The tag of the final messages.
const FINAL_TAG: u64 = 1;

fn main() {
    let case = std::env::args().nth(1).unwrap_or_default();
    let microseconds = |time: Duration| (time.as_secs_f64() * 1e6, "us");
    let milliseconds = |time: Duration| (time.as_secs_f64() * 1e3, "ms");
    let (figure, unit) = match case.as_str() {
        "flood-fair" => microseconds(measure_latency_under_flood(true, EAGER_BYTES)),
        "flood-fifo" => microseconds(measure_latency_under_flood(false, EAGER_BYTES)),
        "flood-bulk" => microseconds(measure_latency_under_flood(true, BULK_BYTES)),
        "restart-busy" => milliseconds(measure_restart_pause(true)),
        "restart-idle" => milliseconds(measure_restart_pause(false)),
        "weights-small" => (measure_bandwidth_ratio(EAGER_BYTES), "x"),
        "weights-bulk" => (measure_bandwidth_ratio(BULK_BYTES), "x"),
        "death" => milliseconds(measure_failure_notification()),
        _ => {
            eprintln!(
                "usage: resilience flood-fair|flood-fifo|flood-bulk|restart-busy|restart-idle|\
                 weights-small|weights-bulk|death"
            );
            std::process::exit(2);
        }
    };
    println!("{case}: {figure:.3} {unit}");
}

fn start_cluster(setting: &str) -> Cluster {
    Cluster::start(2, &["transport=tcp", setting])
}

fn compute_percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort_unstable();
    times[times.len() * percent / 100]
}

/// The 99th percentile, one way.
fn measure_latency_under_flood(is_fair_scheduling: bool, bytes: usize) -> Duration {
    let (cluster, flood) =
        (start_cluster(&format!("fair_turns={is_fair_scheduling}")), Flood::default());
    std::thread::scope(|threads| {
        (0..FLOOD_PAIR_COUNT).for_each(|_| flood.add_pair(threads, &cluster, "flood", bytes));
        let mut pinger = Pinger::start(threads, &cluster);
        pinger.measure_round_trip(0);
        sleep(WARM_UP_DURATION);
        let (start_time, mut times) = (Instant::now(), Vec::new());
        while start_time.elapsed() < MEASUREMENT_DURATION {
            times.push(pinger.measure_round_trip(0) / 2);
        }
        pinger.measure_round_trip(FINAL_TAG);
        flood.should_stop.store(true, Relaxed);
        compute_percentile(times, 99)
    })
}

/// The median time from restarting a killed service to the next round trip. An endpoint that has
/// been idle polls its service less often.
fn measure_restart_pause(is_busy: bool) -> Duration {
    let mut cluster = start_cluster("log_level=warn");
    std::thread::scope(|threads| {
        let mut pinger = Pinger::start(threads, &cluster);
        let pauses = (0..SAMPLE_COUNT).map(|_| {
            for _ in 0..100 {
                pinger.measure_round_trip(0);
            }
            if !is_busy {
                sleep(Duration::from_millis(rand::random_range(1000..1500)));
            }
            cluster.nodes[1].stop(Signal::KILL);
            let start_time = Instant::now();
            cluster.nodes[1].restart();
            pinger.measure_round_trip(0);
            start_time.elapsed()
        });
        let median = compute_percentile(pauses.collect(), 50);
        pinger.measure_round_trip(FINAL_TAG);
        median
    })
}

fn measure_bandwidth_ratio(bytes: usize) -> f64 {
    let (cluster, floods) =
        (start_cluster("job_weights={heavy=3}"), [(); 2].map(|()| Flood::default()));
    std::thread::scope(|threads| {
        for (flood, job) in floods.iter().zip(["light", "heavy"]) {
            // One pair alone would leave the trunk to the other job between its batches.
            (0..2).for_each(|_| flood.add_pair(threads, &cluster, job, bytes));
        }
        wait_until("both jobs have received messages", || {
            floods.iter().all(|flood| flood.received.load(Relaxed) > 0)
        });
        sleep(WARM_UP_DURATION);
        floods.iter().for_each(|flood| flood.received.store(0, Relaxed));
        sleep(MEASUREMENT_DURATION);
        let [light_flood_count, heavy_flood_count] =
            floods.each_ref().map(|flood| flood.received.load(Relaxed));
        floods.iter().for_each(|flood| flood.should_stop.store(true, Relaxed));
        heavy_flood_count as f64 / light_flood_count as f64
    })
}

/// The longest time from a rank's SIGKILL to the exit, with an error, of its peer on another node.
fn measure_failure_notification() -> Duration {
    let cluster = start_cluster("log_level=warn");
    let times = (0..SAMPLE_COUNT).map(|_| {
        let mut ranks = Traffic::start(&cluster, "killed", &[1, 1]).ranks.0;
        let start_time = Instant::now();
        ranks[1].send_signal(Signal::KILL);
        assert!(ranks.remove(0).wait().expect_failure().contains("rank 1 has died"));
        start_time.elapsed()
    });
    times.max().expect("SAMPLE_COUNT is not zero")
}

/// An endpoint on node 0, whose messages a thread on node 1 echoes.
struct Pinger(Endpoint, Peer);

impl Pinger {
    fn start<'scope>(threads: &'scope Scope<'scope, '_>, cluster: &Cluster) -> Self {
        let [mut client, mut server] = [0, 1].map(|node| cluster.open_endpoint(node, "ping"));
        let peer = client.connect(&server.address()).expect("connect failed");
        threads.spawn(move || {
            loop {
                let status =
                    server.recv(Source::Any, RecvTag::ANY, &mut [0u64]).expect("the ping failed");
                server.send(status.source, 0, &[0u64]).expect("the pong failed");
                if status.tag == FINAL_TAG {
                    break;
                }
            }
        });
        Self(client, peer)
    }

    fn measure_round_trip(&mut self, tag: u64) -> Duration {
        let start_time = Instant::now();
        self.0.send(self.1, tag, &[0u64]).expect("the ping failed");
        self.0.recv(self.1, 0, &mut [0u64]).expect("the pong failed");
        start_time.elapsed()
    }
}

/// A job that sends from regions on node 0 to regions on node 1, as fast as it may.
#[derive(Default)]
struct Flood {
    should_stop: AtomicBool,
    received: AtomicU64,
}

impl Flood {
    fn add_pair<'scope>(
        &'scope self,
        threads: &'scope Scope<'scope, '_>,
        cluster: &Cluster,
        job: &str,
        bytes: usize,
    ) {
        let [mut sender, receiver] = [0, 1].map(|node| cluster.open_endpoint(node, job));
        let peer = sender.connect(&receiver.address()).expect("connect failed");
        threads.spawn(move || self.run_sender(sender, peer, bytes).expect("the flood failed"));
        threads.spawn(move || self.run_receiver(receiver, bytes).expect("the flood failed"));
    }

    fn run_sender(&self, mut sender: Endpoint, peer: Peer, bytes: usize) -> Result<()> {
        let (buffer, mut tag) = (sender.alloc::<u8>(bytes)?, 0);
        while tag != FINAL_TAG {
            tag = if self.should_stop.load(Relaxed) { FINAL_TAG } else { 0 };
            sender.scope(|scope| {
                (0..BATCH_SIZE).try_for_each(|_| scope.send(peer, tag, &buffer[..]).map(drop))
            })?;
        }
        sender.close()
    }

    fn run_receiver(&self, mut receiver: Endpoint, bytes: usize) -> Result<()> {
        let (mut buffer, mut tag) = (receiver.alloc::<u8>(BATCH_SIZE * bytes)?, 0);
        while tag != FINAL_TAG {
            receiver.scope(|scope| {
                let parts = buffer.chunks_mut(bytes);
                let receives = parts.map(|part| scope.recv(Source::Any, RecvTag::ANY, part));
                for receive in receives.collect::<Result<Vec<_>>>()? {
                    tag = scope.wait(receive)?.tag;
                    self.received.fetch_add(1, Relaxed);
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
