//! Measures the memory of an idle pair of endpoints on different nodes: `pair_memory ENDPOINTS`.
//!
//! Each of two nodes has `ENDPOINTS` endpoints of an open job. Each exchanges a message with a
//! quarter of the other node's, and then with the rest. The growth in the second phase excludes all
//! fixed costs. It prints the bytes that one node needs for a pair, in its client and its service.

use anyhow::Context;
use trunkline::{Address, Endpoint, Source};
use trunkline_tests::{Cluster, procfs, raise_descriptor_limit};

/// Pairs endpoint `index` of each node with `index + distance` of the other, and the reverse.
fn exchange_messages(nodes: &mut [Vec<Endpoint>; 2], distance: usize) -> trunkline::Result<()> {
    let count = nodes[0].len();
    for (node, shift) in [(0, distance), (1, count - distance)] {
        let addresses: Vec<Address> = nodes[1 - node].iter().map(Endpoint::address).collect();
        for (index, endpoint) in nodes[node].iter_mut().enumerate() {
            let peer = endpoint.connect(&addresses[(index + shift) % count])?;
            endpoint.send(peer, 0, &[0u8])?;
        }
    }
    for endpoint in nodes.iter_mut().flatten() {
        endpoint.recv(Source::Any, 0, &mut [0u8])?;
    }
    nodes.iter_mut().flatten().try_for_each(Endpoint::flush)
}

fn main() -> anyhow::Result<()> {
    let count: usize = std::env::args().nth(1).context("usage: pair_memory ENDPOINTS")?.parse()?;
    raise_descriptor_limit();
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let mut nodes =
        [0, 1].map(|node| Vec::from_iter((0..count).map(|_| cluster.open_endpoint(node, "pairs"))));
    let pids = [std::process::id(), cluster.nodes[0].process.id()];
    let read_heap_bytes = || pids.map(|pid| procfs::read_memory_bytes(pid, "status", "RssAnon:"));
    (0..count / 4).try_for_each(|distance| exchange_messages(&mut nodes, distance))?;
    let initial_bytes = read_heap_bytes();
    (count / 4..count).try_for_each(|distance| exchange_messages(&mut nodes, distance))?;
    let (final_bytes, pair_count) = (read_heap_bytes(), (count * (count - count / 4)) as u64);
    let [client_bytes, service_bytes] =
        [0, 1].map(|index| final_bytes[index].saturating_sub(initial_bytes[index]) / pair_count);
    // This process holds the clients of both nodes.
    println!("{}", serde_json::json!({"client": client_bytes / 2, "service": service_bytes}));
    Ok(())
}
