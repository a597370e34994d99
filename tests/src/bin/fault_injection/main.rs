//! Seeded fault injection with real processes.
//!
//! A seed determines a [`plan`] of services and jobs, and a [`schedule`] of faults. The [`runner`]
//! executes both in network namespaces. Each [`worker`] verifies the bytes that it gets, and records
//! a [`history`] of its operations, in which the [`oracle`] then requires a cause for every error.
//! The processes' timing is not reproducible, so a seed that failed may need several runs to fail
//! again.

mod address_files;
mod history;
mod mpi_job;
mod oracle;
mod plan;
mod report;
mod runner;
mod schedule;
mod worker;

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use clap::Parser;

use crate::mpi_job::MpiPrograms;
use crate::plan::Plan;
use crate::report::Totals;

/// Seeds spend most of their time waiting, for a timeout or for a fault to end.
const SEEDS_PER_CPU: usize = 4;

#[derive(Parser)]
enum Command {
    /// Runs each seed, and fails if any of them does.
    Run {
        /// FIRST..END, or one seed.
        #[arg(value_parser = parse_seeds, required = true)]
        seeds: Vec<Range<u64>>,
        /// The number of seeds that run at a time [default: 4 per CPU].
        #[arg(long)]
        parallel: Option<usize>,
        /// Prints the plan and the logs of seeds that pass too.
        #[arg(long)]
        verbose: bool,
    },
    /// Prints the settings, jobs and schedule of a seed.
    Plan { seed: u64 },
    /// One process of a ranked or open job.
    #[command(hide = true)]
    Worker { seed: u64, job: usize, rank: usize, directory: PathBuf },
}

fn parse_seeds(text: &str) -> Result<Range<u64>, std::num::ParseIntError> {
    match text.split_once("..") {
        Some((first, end)) => Ok(first.parse()?..end.parse()?),
        None => text.parse().map(|seed| seed..seed + 1),
    }
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run { seeds, parallel, verbose } => {
            let cpu_count = std::thread::available_parallelism().map_or(1, usize::from);
            run_seeds(seeds, parallel.unwrap_or(SEEDS_PER_CPU * cpu_count), verbose)
        }
        Command::Plan { seed } => {
            print!("{}", Plan::generate(seed));
            ExitCode::SUCCESS
        }
        Command::Worker { seed, job, rank, directory } => {
            worker::run_worker(&Plan::generate(seed).jobs[job], rank, &directory);
            ExitCode::SUCCESS
        }
    }
}

fn run_seeds(seeds: Vec<Range<u64>>, thread_count: usize, is_verbose: bool) -> ExitCode {
    let (start, programs) = (Instant::now(), MpiPrograms::new());
    let (seeds, totals) = (Mutex::new(seeds.into_iter().flatten()), Mutex::new(Totals::default()));
    let take_seed = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..thread_count {
            scope.spawn(|| {
                while let Some(seed) = take_seed() {
                    run_seed(seed, &programs, &totals, is_verbose);
                }
            });
        }
    });
    let totals = totals.into_inner().unwrap();
    println!("{}", totals.summarize(start.elapsed()));
    if totals.has_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_seed(seed: u64, programs: &MpiPrograms, totals: &Mutex<Totals>, is_verbose: bool) {
    let (start, plan) = (Instant::now(), Plan::generate(seed));
    let run = std::panic::AssertUnwindSafe(|| runner::run_plan(&plan, programs));
    let Ok(outcome) = std::panic::catch_unwind(run) else {
        println!("seed {seed} FAILED: the harness panicked; see standard error\n{plan}");
        return totals.lock().unwrap().add_failure(seed);
    };
    let violations = oracle::find_violations(&plan, &outcome);
    let mut text = report::format_result(seed, &violations, start.elapsed());
    if is_verbose || !violations.is_empty() {
        text += &report::format_details(&plan, &outcome);
    }
    print!("{text}");
    totals.lock().unwrap().add_outcome(seed, &outcome, violations.is_empty());
}
