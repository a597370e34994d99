//! The workloads that measure memory, idle CPU use and attach time.

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::time::{ClockId, clock_gettime};
use trunkline::{Endpoint, Job, Sum};

use super::rank::{Benchmark, print_result};

const IDLE_DURATION: Duration = Duration::from_secs(2);

pub fn measure_footprint(job: &mut Job, command: Option<&str>) -> anyhow::Result<ExitCode> {
    let (rank, size) = (job.rank(), job.size());
    let (send_buffer, mut receive_buffer) = ([0u8; 4096], [0u8; 4096]);
    let start = Instant::now();
    for distance in 1..size {
        job.scope(|scope| {
            scope.recv((rank + size - distance) % size, 0, &mut receive_buffer)?;
            scope.send((rank + distance) % size, 0, &send_buffer).map(drop)
        })?;
    }
    job.barrier()?;
    let seconds = start.elapsed().as_secs_f64();
    let pss = sum_over_ranks(job, read_mebibytes("/proc/self/smaps_rollup", "Pss:")?)?;
    let pinned_mebibytes = sum_over_ranks(job, read_mebibytes("/proc/self/status", "VmPin:")?)?;
    let line = format!(
        "footprint {size} ranks: all pairs {seconds:.3} s, PSS {pss:.1} MiB, pinned {pinned_mebibytes:.1} MiB"
    );
    print_result(rank, &line)?;
    if let Some(command) = command.filter(|_| rank == 0) {
        let status = Command::new("sh").args(["-c", command]).status()?;
        ensure!(status.success(), "{command:?} ended with {status}");
    }
    job.barrier()?;
    Ok(ExitCode::SUCCESS)
}

pub fn measure_idle(job: &mut Job) -> anyhow::Result<String> {
    let read_cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    job.barrier()?;
    let start = read_cpu_time()?;
    if job.rank() == 0 {
        std::thread::sleep(IDLE_DURATION);
    }
    job.barrier()?;
    let cpu_fraction =
        sum_over_ranks(job, (read_cpu_time()? - start).div_duration_f64(IDLE_DURATION))?;
    Ok(format!("idle {} ranks: {:.1}% of a core", job.size(), cpu_fraction * 100.0))
}

pub fn measure_attach(bench: &mut Benchmark) -> anyhow::Result<String> {
    let name = format!("bench-{}", bench.job.address().id().job);
    // Keeps the job open, so that each measured attach joins an existing job.
    let _first_endpoint = Endpoint::open(&name)?;
    let time = bench.measure_time(|_| Endpoint::open(&name).map(drop))?;
    Ok(format!("attach, {} ranks: {time}", bench.job.size()))
}

fn sum_over_ranks(job: &mut Job, value: f64) -> trunkline::Result<f64> {
    let mut sum = [value];
    job.allreduce(&mut sum, Sum).map(|()| sum[0])
}

fn read_mebibytes(path: &str, field: &str) -> anyhow::Result<f64> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let kibibytes =
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kibibytes.with_context(|| format!("{path} has no {field}"))?.parse::<f64>()? / 1024.0)
}
