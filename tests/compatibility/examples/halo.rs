//! Heat spreads over a square plate, whose rows are shared out among the ranks.
//!
//! ```text
//! trunkline run -n 4 -- target/release/examples/halo [ROWS [STEPS]]
//! ```
//!
//! In each step a rank swaps its edge rows with its neighbours, and updates its inner rows while
//! those travel. The result does not depend on the number of ranks.

use std::error::Error;
use std::process::ExitCode;

use trunkline::{Job, Max, Sum};

const UPWARD: u64 = 0;
const DOWNWARD: u64 = 1;
/// The temperature along the top of the plate. Its other edges stay at zero.
const HOT: f64 = 100.0;

/// Sets each inner cell of `next` to the mean of its neighbours, and gives the greatest change.
fn relax(next: &mut [f64], above: &[f64], row: &[f64], below: &[f64]) -> f64 {
    (1..row.len() - 1).fold(0.0, |change, column| {
        next[column] = (above[column] + below[column] + row[column - 1] + row[column + 1]) / 4.0;
        change.max((next[column] - row[column]).abs())
    })
}

fn run(all_rows: usize, steps: usize) -> Result<(), Box<dyn Error>> {
    let mut job = Job::join()?;
    let (rank, size, width) = (job.rank(), job.size(), all_rows + 2);
    if all_rows < size {
        return Err(format!("{size} ranks need at least as many rows, not {all_rows}").into());
    }
    let rows = all_rows * (rank + 1) / size - all_rows * rank / size;
    let (mut plate, mut next) = (job.alloc(rows * width)?, job.alloc(rows * width)?);
    let (mut above, mut below) = (vec![if rank == 0 { HOT } else { 0.0 }; width], vec![0.0; width]);
    let mut change = [0.0f64];
    if rank == 0 {
        println!("halo: {all_rows} rows on {size} ranks");
    }

    for _ in 0..steps {
        let row = |index: usize| &plate[index * width..][..width];
        change[0] = job.scope(|scope| {
            if rank > 0 {
                scope.recv(rank - 1, DOWNWARD, &mut above)?;
                scope.send(rank - 1, UPWARD, row(0))?;
            }
            if rank + 1 < size {
                scope.recv(rank + 1, UPWARD, &mut below)?;
                scope.send(rank + 1, DOWNWARD, row(rows - 1))?;
            }
            let inner = next.chunks_mut(width).enumerate().take(rows - 1).skip(1);
            let changes = inner.map(|(at, next)| relax(next, row(at - 1), row(at), row(at + 1)));
            Ok(changes.fold(0.0, f64::max))
        })?;
        for at in [0, rows - 1] {
            let above = if at == 0 { &above } else { row(at - 1) };
            let below = if at == rows - 1 { &below } else { row(at + 1) };
            change[0] = change[0].max(relax(&mut next[at * width..], above, row(at), below));
        }
        std::mem::swap(&mut plate, &mut next);
        job.allreduce(&mut change, Max)?;
    }

    let mut heat = [0.0];
    job.reduce(0, &[plate.iter().sum::<f64>()], &mut heat, Sum)?;
    if rank == 0 {
        let mean = heat[0] / (all_rows * all_rows) as f64;
        println!("after {steps} steps: mean temperature {mean:.9}, last change {:.9}", change[0]);
    }
    Ok(job.close()?)
}

fn main() -> ExitCode {
    let numbers: Option<Vec<u32>> =
        std::env::args_os().skip(1).map(|text| text.to_str()?.parse().ok()).collect();
    let (rows, steps) = match numbers.as_deref() {
        Some(&[]) => (512, 200),
        Some(&[rows]) => (rows, 200),
        Some(&[rows, steps]) => (rows, steps),
        _ => {
            eprintln!("usage: halo [ROWS [STEPS]]");
            return ExitCode::from(2);
        }
    };
    let outcome =
        run(rows as usize, steps as usize).inspect_err(|error| eprintln!("halo: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
