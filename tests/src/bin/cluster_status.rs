//! Times `trunkline status --hosts` over many real services: `cluster_status NODES`.
//!
//! The services listen on addresses of loopback in a network namespace of their own. It is timed with
//! all of them running, and again with one in ten terminated or suspended.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::Signal;
use trunkline_tests::{Cluster, Host, raise_descriptor_limit, run_command};

const TARGET_DURATION: Duration = Duration::from_secs(2);
const RUN_COUNT: usize = 3;

fn main() -> anyhow::Result<()> {
    let node_count = std::env::args().nth(1).and_then(|text| text.parse().ok());
    let node_count: usize = node_count
        .filter(|count| (20..=4096).contains(count))
        .context("usage: cluster_status NODES, from 20 to 4096")?;
    raise_descriptor_limit();
    let (host, mut cluster) = (Host::create_isolated_network(), Cluster::start(0, &[]));
    let names = Vec::from_iter((0..node_count).map(|index| format!("node{index}")));
    let get_address = |index: usize| format!("127.1.{}.{}", index / 250, index % 250 + 1);
    let entries =
        names.iter().enumerate().map(|(index, name)| format!("{} {name}\n", get_address(index)));
    host.set_host_entries(&entries.collect::<String>());
    for index in 0..node_count {
        let listen = format!("peer_listen={}:7470", get_address(index));
        cluster.add_node(
            &host.get_command_prefix(),
            &[&listen, "transport=tcp", "metrics_listen=off"],
        );
    }
    let endpoints = Vec::from_iter((0..node_count).map(|node| cluster.open_endpoint(node, "job")));
    time_status(&cluster, &format!("Nodes: {node_count}. All answered."))?;

    let stopped_indexes = Vec::from_iter((1..=node_count / 10).map(|step| step * 10 - 1));
    for (position, &index) in stopped_indexes.iter().enumerate() {
        match position % 2 {
            0 => cluster.nodes[index].process.send_signal(Signal::STOP),
            _ => cluster.nodes[index].stop(Signal::TERM),
        }
    }
    let stopped_names = Vec::from_iter(stopped_indexes.iter().map(|index| names[*index].as_str()));
    let summary = format!("No answer from {}: {}.", stopped_names.len(), stopped_names.join(", "));
    let result = time_status(&cluster, &format!("Nodes: {node_count}. {summary}"));
    // An endpoint's close would wait for its service.
    std::mem::forget(endpoints);
    result
}

/// Fails unless each run ends with `expected_line` within [`TARGET_DURATION`].
fn time_status(cluster: &Cluster, expected_line: &str) -> anyhow::Result<()> {
    let hosts = format!("node[0-{}]", cluster.nodes.len() - 1);
    let mut durations = Vec::new();
    for _ in 0..RUN_COUNT {
        let (mut command, start) =
            (cluster.nodes[0].build_cli_command(&["status", "--hosts", &hosts]), Instant::now());
        let text = run_command(&mut command).expect_success();
        durations.push(start.elapsed());
        ensure!(
            text.lines().last() == Some(expected_line),
            "expected {expected_line:?} after:\n{text}"
        );
    }
    println!("{durations:.2?}: {expected_line}");
    ensure!(
        durations.iter().all(|duration| *duration <= TARGET_DURATION),
        "the target is {TARGET_DURATION:?}"
    );
    Ok(())
}
