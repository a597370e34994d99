//! What is printed for each seed, and for all of them together.

use std::collections::HashSet;
use std::fmt::Write;
use std::time::Duration;

use crate::history::{Event, Operation, Record};
use crate::plan::Plan;
use crate::runner::Outcome;

pub fn format_result(seed: u64, violations: &[String], elapsed: Duration) -> String {
    if violations.is_empty() {
        return format!("seed {seed} passed in {elapsed:.1?}\n");
    }
    let mut text = String::new();
    for violation in violations {
        writeln!(text, "seed {seed} FAILED: {violation}").unwrap();
    }
    text + &format!("Run it alone with `make soak-faults FAULT_SEEDS={seed}`.\n")
}

/// The plan, then the steps and the workers' events in the order of their times, then the logs.
pub fn format_details(plan: &Plan, outcome: &Outcome) -> String {
    let (mut timeline, mut logs) = (outcome.timeline.clone(), String::new());
    for (job, job_outcome) in outcome.jobs.iter().enumerate() {
        for (rank, process) in job_outcome.processes.iter().enumerate() {
            let describe = |record: &Record| {
                (record.time, format!("  job {job} rank {rank}: {:?}", record.event))
            };
            timeline.extend(
                filter_key_events(&process.history).chain(process.history.last()).map(describe),
            );
            if !process.output.is_empty() {
                write!(logs, "--- output of job {job}, process {rank}\n{}", process.output)
                    .unwrap();
            }
        }
    }
    for (index, node) in outcome.nodes.iter().enumerate() {
        write!(logs, "--- log of node {index}\n{}", node.log).unwrap();
    }
    timeline.sort();
    timeline.dedup();
    let mut text = format!("--- plan of seed {}\n{plan}--- timeline\n", plan.seed);
    for (time, line) in timeline {
        writeln!(text, "{:7.3} {line}", time.saturating_sub(outcome.start_time).as_secs_f64())
            .unwrap();
    }
    text + &logs
}

/// The phases of a worker's lifetime, and its first error of each cause.
fn filter_key_events(history: &[Record]) -> impl Iterator<Item = &Record> {
    let mut causes = HashSet::new();
    history.iter().filter(move |record| match &record.event {
        Event::Started(operation) => matches!(operation, Operation::Join | Operation::Close),
        Event::Succeeded(operation) => {
            matches!(operation, Operation::Attach | Operation::Join | Operation::Close)
        }
        Event::Failed(operation, failure) => {
            causes.insert(failure.cause) || *operation == Operation::Close
        }
        Event::Departure(_) | Event::EndpointFailed(_) | Event::ForeignByte { .. } => true,
        Event::Unused(_) | Event::Counter { .. } => false,
    })
}

#[derive(Default)]
pub struct Totals {
    passed_count: usize,
    failed_seeds: Vec<u64>,
    /// The seeds in which load made any timeout possible.
    overrun_count: usize,
    job_count: usize,
    /// The jobs in which no rank was killed and no operation failed.
    clean_job_count: usize,
    /// The parts of jobs, one for each node, that have sent on a direct connection.
    direct_job_count: usize,
    success_count: usize,
    error_count: usize,
}

impl Totals {
    pub fn add_failure(&mut self, seed: u64) {
        self.failed_seeds.push(seed);
        self.failed_seeds.sort_unstable();
    }

    pub fn add_outcome(&mut self, seed: u64, outcome: &Outcome, has_passed: bool) {
        match has_passed {
            true => self.passed_count += 1,
            false => self.add_failure(seed),
        }
        self.overrun_count += usize::from(outcome.has_overrun());
        let logs = outcome.nodes.iter().map(|node| &node.log);
        self.direct_job_count +=
            logs.map(|log| log.matches("sent=\"direct ").count()).sum::<usize>();
        for job in &outcome.jobs {
            let earlier_errors = self.error_count;
            for record in job.processes.iter().flat_map(|process| &process.history) {
                self.success_count += usize::from(matches!(record.event, Event::Succeeded(_)));
                self.error_count += usize::from(matches!(record.event, Event::Failed(..)));
            }
            let has_exited = job
                .processes
                .iter()
                .all(|process| process.status.is_some_and(|status| status.success()));
            self.job_count += 1;
            self.clean_job_count += usize::from(has_exited && self.error_count == earlier_errors);
        }
    }

    pub fn has_passed(&self) -> bool {
        self.passed_count > 0 && self.failed_seeds.is_empty()
    }

    pub fn summarize(&self, elapsed: Duration) -> String {
        let Self {
            passed_count,
            failed_seeds,
            overrun_count,
            job_count,
            clean_job_count,
            direct_job_count,
            success_count,
            error_count,
        } = self;
        format!(
            "{passed_count} seeds passed and {} failed {failed_seeds:?} in {elapsed:.0?}; \
             {clean_job_count} of {job_count} jobs had no error; \
             {direct_job_count} parts of jobs used direct connections; \
             {success_count} operations succeeded and {error_count} returned an error; \
             {overrun_count} schedules overran",
            failed_seeds.len()
        )
    }
}
