//! Joins one large job through many real services: `scale RANKS RANKS_PER_NODE`.
//!
//! A host file with a line per rank places them. One machine has too few process ids for a process
//! per rank, so each node gets one process, which holds all of that node's endpoints.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use trunkline::launcher::Placement;
use trunkline::{Collective, Group, Job, Joining, Sum};
use trunkline_proto::socket::find_socket;
use trunkline_tests::{Process, build_cli_command, raise_descriptor_limit, run_command};

const JOB_TIMEOUT: Duration = Duration::from_secs(600);
/// One thread cannot sleep on many endpoints, so it polls them at this interval when none
/// progresses.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

fn main() -> anyhow::Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [option, placement] if option == "--node" => run_node(&std::fs::read_to_string(placement)?),
        [ranks, per_node] => launch_job(ranks.parse()?, per_node.parse()?),
        _ => bail!("usage: scale RANKS RANKS_PER_NODE"),
    }
}

fn launch_job(ranks: usize, ranks_per_node: usize) -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let (hosts, placement) = (directory.path().join("hosts"), directory.path().join("placement"));
    let lines: String = (0..ranks).map(|rank| format!("node{}\n", rank / ranks_per_node)).collect();
    std::fs::write(&hosts, lines)?;

    let (start, nodes) = (Instant::now(), ranks.div_ceil(ranks_per_node));
    let rank_table = run_command(build_cli_command(&["run", "--dry-run", "--hostfile"]).arg(hosts))
        .expect_success();
    std::fs::write(&placement, rank_table)?;
    let mut job = build_cli_command(&["run", "--transport", "tcp", "--nodes", &nodes.to_string()]);
    job.arg(std::env::current_exe()?).arg("--node").arg(placement);
    print!("{}", Process::start(&mut job).wait_with_timeout(JOB_TIMEOUT).expect_success());
    println!(
        "{ranks} endpoints, held by {nodes} processes, through {nodes} services: \
         {:.1} s from start to exit",
        start.elapsed().as_secs_f64()
    );
    Ok(())
}

/// Runs the ranks that `rank_table`, the output of `--dry-run`, assigns to this process's node.
fn run_node(rank_table: &str) -> anyhow::Result<()> {
    raise_descriptor_limit();
    let (start, node_placement) = (Instant::now(), Placement::from_env()?);
    let log_step = |step: &str| {
        if node_placement.rank == 0 {
            println!("{:6.2} s  {step}", start.elapsed().as_secs_f64());
        }
    };
    let (size, host) = (rank_table.lines().count() as u32, format!(" node{}", node_placement.rank));
    let ranks = rank_table.lines().filter_map(|line| line.strip_suffix(&host)).map(str::parse);
    let ranks: Vec<u32> = ranks.collect::<Result<_, _>>()?;

    let mut jobs = join_ranks(&ranks, &Placement { size, ..node_placement.clone() })?;
    log_step("joined");
    run_collective(&mut jobs, |_, world| Collective::barrier(world))?;
    log_step("passed a barrier");
    let contribution = |rank: u64| vec![1, rank, rank * rank];
    let sums = run_collective(&mut jobs, |rank, world| {
        Collective::allreduce(world, contribution(rank), Sum)
    })?;
    let expected = (0..3).map(|index| (0..size.into()).map(|rank| contribution(rank)[index]).sum());
    let expected: Vec<u64> = expected.collect();
    ensure!(sums.iter().all(|sum| *sum == expected), "the allreduce did not give {expected:?}");
    log_step("checked an allreduce on every endpoint");

    let pair = Placement {
        job: format!("{}-pair", node_placement.job),
        size: 2,
        root: String::new(),
        ..node_placement
    };
    let limits =
        join_ranks(&[0, 1], &pair)?.first().context("the two-rank job has no endpoint")?.limits();
    ensure!(jobs.iter().all(|job| job.limits() == limits), "the limits differ from {limits:?}");
    log_step("found the same limits as at 2 ranks");
    Ok(jobs.into_iter().try_for_each(Job::close)?)
}

fn join_ranks(ranks: &[u32], placement: &Placement) -> trunkline::Result<Vec<Job>> {
    let attach_rank =
        |&rank| Job::start_joining(find_socket(), &Placement { rank, ..placement.clone() });
    let attached_ranks: Vec<_> = ranks.iter().map(attach_rank).collect::<Result<_, _>>()?;
    attached_ranks.into_iter().map(Joining::wait).collect()
}

/// Runs one collective on all of `jobs` together.
fn run_collective<T: Send + 'static>(
    jobs: &mut [Job],
    build_collective: impl Fn(u64, &Group) -> Collective<T>,
) -> trunkline::Result<Vec<T>> {
    let start = |job: &mut Job| {
        let collective = build_collective(job.rank() as u64, &job.world());
        job.start(collective)
    };
    let running_collective: Vec<_> = jobs.iter_mut().map(start).collect();
    loop {
        let (mut has_progressed, mut is_done) = (false, true);
        for (job, running_collective) in jobs.iter_mut().zip(&running_collective) {
            has_progressed |= job.progress();
            is_done &= job.is_finished(running_collective);
        }
        if is_done {
            return jobs
                .iter_mut()
                .zip(running_collective)
                .map(|(job, running_collective)| job.finish(running_collective))
                .collect();
        }
        if !has_progressed {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
