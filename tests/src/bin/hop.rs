//! Measures the latency that the service adds to a small message, without a network.
//!
//! Between two open jobs on one node, a message passes through the engine. Within one job it does
//! not. The figure is the difference, one way.

use std::time::Instant;

use trunkline::{Endpoint, Source};
use trunkline_tests::Cluster;
use trunkline_tests::method::{Figure, measure_seconds_per_step};

fn main() -> anyhow::Result<()> {
    let cluster = Cluster::start(1, &["transport=tcp"]);
    let open_endpoint = |job| Endpoint::open_at(&cluster.nodes[0].socket, job);
    let direct_latency = measure_one_way_seconds(open_endpoint("near")?, open_endpoint("near")?)?;
    let relayed_latency = measure_one_way_seconds(open_endpoint("near")?, open_endpoint("far")?)?;
    let [direct_latency, relayed_latency, added_latency] =
        [direct_latency, relayed_latency, relayed_latency - direct_latency]
            .map(Figure::from_seconds);
    println!(
        "{relayed_latency} through the engine, {direct_latency} directly, added: {added_latency}"
    );
    Ok(())
}

/// One thread drives both endpoints, so that the engine has its own core on a two-core machine.
fn measure_one_way_seconds(mut first: Endpoint, mut second: Endpoint) -> anyhow::Result<f64> {
    let (second_peer, first_peer) =
        (first.connect(&second.address())?, second.connect(&first.address())?);
    let mut word = [0u64];
    let seconds = measure_seconds_per_step(|steps| {
        let start = Instant::now();
        for _ in 0..steps {
            first.send(second_peer, 0, &word)?;
            second.recv(Source::Any, 0, &mut word)?;
            second.send(first_peer, 0, &word)?;
            first.recv(Source::Any, 0, &mut word)?;
        }
        Ok(start.elapsed().as_secs_f64())
    })?;
    Ok(seconds / 2.0)
}
