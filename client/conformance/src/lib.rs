//! The conformance suite: what every path between two ranks must do.
//!
//! It runs as a job of at least two ranks. Each case runs between
//! rank 0 as sender and rank 1, and between the last rank as sender and rank 0; so a job over two
//! nodes covers shared memory and the trunk at once. `--light` reduces the counts for emulated
//! machines. A case's name is its function's without `check_`. By default all run but
//! `OPT_IN_CASES`.

mod access;
mod flow_control;
mod fork;
mod matching;
mod memory;
mod pair;
pub mod pattern;
mod requests;
mod sizes;
mod termination;

use trunkline::{Job, Result};

pub use self::fork::fork;
use self::pair::Pair;

type Case = (&'static str, fn(&mut Pair<'_>) -> Result<()>);

macro_rules! cases {
    ($($module:ident :: $name:ident),* $(,)?) => {
        &[$((stringify!($name).split_at("check_".len()).1, $module::$name)),*]
    };
}

const CASES: &[Case] = cases![
    sizes::check_empty_messages,
    sizes::check_messages_to_self,
    sizes::check_sizes_around_thresholds,
    sizes::check_truncation,
    matching::check_order_across_sizes,
    matching::check_masks_and_sources,
    matching::check_probes_and_claims,
    requests::check_synchronous_sends,
    requests::check_cancellation,
    requests::check_timeouts_and_wait_any,
    requests::check_dropped_requests,
    requests::check_concurrent_large_messages,
    flow_control::check_flood_without_receives,
    flow_control::check_last_message_received_first,
    flow_control::check_bidirectional_flood,
    flow_control::check_send_races_with_sleep,
    memory::check_remapped_read_only_buffers,
    memory::check_reallocated_regions,
    memory::check_no_write_after_dropped_receive,
    memory::check_fork_during_transfers,
    access::check_puts_and_gets,
    access::check_atomics,
    access::check_passive_target_access,
    access::check_access_errors,
];

/// Cases that run only when named, as they need 9 GiB of memory.
const OPT_IN_CASES: &[Case] = cases![sizes::check_above_four_gibibytes];

/// Runs one rank with the arguments `[--light] [CASE...]`. A wrong result panics.
pub fn run_suite(arguments: impl Iterator<Item = String>) -> anyhow::Result<()> {
    let (flags, names): (Vec<_>, Vec<_>) =
        arguments.partition(|argument| argument.starts_with("--"));
    let is_light = flags.iter().any(|flag| flag == "--light");
    let mut job = Job::join()?;
    anyhow::ensure!(job.size() >= 2, "the suite needs 2 ranks, but has {}", job.size());
    if let [name] = &names[..]
        && let Some((_, run_case)) =
            termination::CASES.iter().find(|(case_name, _)| case_name == name)
    {
        return Ok(run_case(job)?);
    }
    let find_case = |name: &String| {
        CASES.iter().chain(OPT_IN_CASES).find(|(case_name, _)| case_name == name).copied()
    };
    let cases = names
        .iter()
        .map(|name| find_case(name).ok_or_else(|| anyhow::anyhow!("there is no case {name}")));
    let cases = if names.is_empty() { CASES.to_vec() } else { cases.collect::<Result<_, _>>()? };

    let last_rank = job.size() - 1;
    let mut pairs = vec![(0, 1), (last_rank, 0)];
    pairs.truncate(if names.is_empty() || last_rank > 1 { 2 } else { 1 });
    for (name, run_case) in &cases {
        let start = std::time::Instant::now();
        for &(sender, receiver) in &pairs {
            if let Some(mut pair) = Pair::new(&mut job, sender, receiver, is_light) {
                run_case(&mut pair).map_err(|error| {
                    anyhow::anyhow!("{name}, from {sender} to {receiver}: {error}")
                })?;
                pair.check_no_message_remains()?;
            }
            job.barrier()?;
        }
        if job.rank() == 0 {
            println!("ok {name} ({:.1?})", start.elapsed());
        }
    }
    access::check_concurrent_fetch_add(&mut job, is_light)?;
    if job.rank() == 0 {
        println!("{} cases conform", cases.len());
    }
    Ok(job.close()?)
}
