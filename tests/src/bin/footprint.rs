//! Measures one node's memory with a trunk to every other: `footprint NODES tcp|rdma`.
//!
//! Each node is a real service with four ranks. The first node is the job's root, and its ranks are
//! processes that exchange 4 KiB with every other rank. This process holds all the others.

use std::io::Read;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use trunkline::{Job, Joining};
use trunkline_tests::procfs::{get_shared_bytes, read_memory_bytes};
use trunkline_tests::{
    Cluster, Process, Ranks, build_cli_command, raise_descriptor_limit, run_command,
};

const RANKS_PER_NODE: usize = 4;
const MESSAGE_BYTES: usize = 4096;
const JOB_NAME: &str = "footprint";
/// Long enough for the service to free the memory that connecting the trunks allocated.
const SETTLE_DELAY: Duration = Duration::from_secs(4);

fn main() -> anyhow::Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [option] if option == "--rank" => run_measured_rank(),
        [nodes, transport] if ["tcp", "rdma"].contains(&transport.as_str()) => {
            let nodes = nodes.parse().ok().filter(|nodes| *nodes >= 2);
            measure_footprint(nodes.context("NODES is an integer from 2")?, transport)
        }
        _ => bail!("usage: footprint NODES tcp|rdma"),
    }
}

fn measure_footprint(nodes: usize, transport: &str) -> anyhow::Result<()> {
    raise_descriptor_limit();
    let (setting, size) = (format!("transport={transport}"), nodes * RANKS_PER_NODE);
    let (cluster, program) =
        (Cluster::start(nodes, &[&setting, "log_level=warn"]), std::env::current_exe()?);
    let start = |rank| {
        Process::start(
            cluster.build_rank_command(0, JOB_NAME, (rank, size), &program).arg("--rank"),
        )
    };
    let mut ranks = Ranks((0..RANKS_PER_NODE).map(start).collect());
    let remote_jobs = echo_from_other_nodes(&cluster, size)?;
    for rank in &mut ranks.0 {
        rank.wait_for_output("exchanged", 1);
    }
    let trunks =
        cluster.nodes[0].get_metric("trunkline_trunks", &[("transport", transport)]) as usize;
    ensure!(trunks == nodes - 1, "{trunks} of {} trunks are open over {transport}", nodes - 1);
    std::thread::sleep(SETTLE_DELAY);

    println!("Measured on the first of {nodes} nodes, with {trunks} trunks over {transport}\n");
    let pids: Vec<_> = ranks.0.iter().map(|rank| rank.id()).collect();
    print_memory(cluster.nodes[0].process.id(), &pids)?;
    let mut plan = build_cli_command(&["plan", "--config", "/dev/null", "--set", &setting]);
    plan.args([format!("--nodes={nodes}"), format!("--ranks-per-node={RANKS_PER_NODE}")]);
    print!("\nPlanned: {}", run_command(&mut plan).expect_success());
    ranks.expect_success();
    Ok(remote_jobs.into_iter().try_for_each(Job::close)?)
}

/// Joins as every rank of the other nodes, and echoes each message from the first node.
fn echo_from_other_nodes(cluster: &Cluster, size: usize) -> anyhow::Result<Vec<Job>> {
    let attach_rank = |rank: usize| {
        let placement = cluster.build_placement(JOB_NAME, rank as u32, size as u32);
        Job::start_joining(&cluster.nodes[rank / RANKS_PER_NODE].socket, &placement)
    };
    let attached_ranks: Vec<_> =
        (RANKS_PER_NODE..size).map(attach_rank).collect::<Result<_, _>>()?;
    let mut jobs: Vec<_> =
        attached_ranks.into_iter().map(Joining::wait).collect::<Result<_, _>>()?;
    let mut message = [0u8; MESSAGE_BYTES];
    for job in &mut jobs {
        for peer in 0..RANKS_PER_NODE {
            job.recv(peer, 0, &mut message)?;
            job.send(peer, 0, &message)?;
        }
        job.flush()?;
    }
    Ok(jobs)
}

fn run_measured_rank() -> anyhow::Result<()> {
    let mut job = Job::join()?;
    let (rank, mut reply) = (job.rank(), [0u8; MESSAGE_BYTES]);
    for peer in (0..job.size()).filter(|peer| *peer != rank) {
        let message = [(rank ^ peer) as u8; MESSAGE_BYTES];
        job.send(peer, 0, &message)?;
        job.recv(peer, 0, &mut reply)?;
        ensure!(reply == message, "rank {peer} replied with a different payload");
    }
    println!("exchanged");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(job.close()?)
}

fn print_memory(service_pid: u32, ranks: &[u32]) -> anyhow::Result<()> {
    let read_ranks_field =
        |field| ranks.iter().map(|pid| read_memory_bytes(*pid, "smaps_rollup", field)).sum::<u64>();
    let read_service_field = |field| read_memory_bytes(service_pid, "smaps_rollup", field);
    let mapped_size = read_service_field("Pss_Shmem:") + read_ranks_field("Pss_Shmem:");
    // PSS divides the service's code among all the services here. A real node has only one.
    let shared_code_bytes = read_memory_bytes(service_pid, "status", "RssFile:")
        .saturating_sub(read_service_field("Pss_File:"));
    let rows = [
        ("service, PSS", read_service_field("Pss:")),
        ("ranks, PSS", read_ranks_field("Pss:")),
        ("unmapped shared memory", get_shared_bytes(service_pid).saturating_sub(mapped_size)),
        ("socket buffers", read_socket_bytes(service_pid)?),
    ];
    let total = rows.iter().map(|(_, bytes)| bytes).sum();
    let summary = [
        ("total", total),
        ("total, were the service's code not shared", total + shared_code_bytes),
        ("of which the service's heap and stacks", read_service_field("Pss_Anon:")),
    ];
    for (name, bytes) in rows.into_iter().chain(summary) {
        println!("{name:42} {:6.2} MiB", bytes as f64 / f64::from(1 << 20));
    }
    Ok(())
}

/// What the service's TCP sockets have queued in both directions, or have reserved.
fn read_socket_bytes(service_pid: u32) -> anyhow::Result<u64> {
    let options = ["--tcp", "--all", "--numeric", "--memory", "--processes", "--oneline"];
    let (sockets, owner) = (
        run_command(Command::new("ss").args(options)).expect_success(),
        format!("pid={service_pid},"),
    );
    ensure!(sockets.contains(&owner), "ss shows none of the service's sockets");
    let service_sockets = sockets.lines().filter(|line| line.contains(&owner));
    let fields = service_sockets
        .filter_map(|line| line.split_once("skmem:("))
        .flat_map(|(_, list)| list.split(','));
    Ok(fields.filter_map(|field| field.strip_prefix(['r', 'w', 'f'])?.parse::<u64>().ok()).sum())
}
