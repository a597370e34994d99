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

const UPWARD_TAG: u64 = 0;
const DOWNWARD_TAG: u64 = 1;
/// The temperature along the top of the plate. Its other edges stay at zero.
const TOP_TEMPERATURE: f64 = 100.0;

/// Sets each inner cell of `next` to the mean of its neighbours, and gives the greatest change.
fn relax_row(next: &mut [f64], row_above: &[f64], row: &[f64], row_below: &[f64]) -> f64 {
    (1..row.len() - 1).fold(0.0, |change, column| {
        next[column] =
            (row_above[column] + row_below[column] + row[column - 1] + row[column + 1]) / 4.0;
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
    let (mut grid, mut next) = (job.alloc(rows * width)?, job.alloc(rows * width)?);
    let (mut row_above, mut row_below) =
        (vec![if rank == 0 { TOP_TEMPERATURE } else { 0.0 }; width], vec![0.0; width]);
    let mut change = [0.0f64];
    if rank == 0 {
        println!("halo: {all_rows} rows on {size} ranks");
    }

    for _ in 0..steps {
        let row = |index: usize| &grid[index * width..][..width];
        change[0] = job.scope(|scope| {
            if rank > 0 {
                scope.recv(rank - 1, DOWNWARD_TAG, &mut row_above)?;
                scope.send(rank - 1, UPWARD_TAG, row(0))?;
            }
            if rank + 1 < size {
                scope.recv(rank + 1, UPWARD_TAG, &mut row_below)?;
                scope.send(rank + 1, DOWNWARD_TAG, row(rows - 1))?;
            }
            let inner_rows = next.chunks_mut(width).enumerate().take(rows - 1).skip(1);
            let changes = inner_rows.map(|(row_index, next)| {
                relax_row(next, row(row_index - 1), row(row_index), row(row_index + 1))
            });
            Ok(changes.fold(0.0, f64::max))
        })?;
        for row_index in [0, rows - 1] {
            let row_above = if row_index == 0 { &row_above } else { row(row_index - 1) };
            let row_below = if row_index == rows - 1 { &row_below } else { row(row_index + 1) };
            change[0] = change[0].max(relax_row(
                &mut next[row_index * width..],
                row_above,
                row(row_index),
                row_below,
            ));
        }
        std::mem::swap(&mut grid, &mut next);
        job.allreduce(&mut change, Max)?;
    }

    let mut total_heat = [0.0];
    job.reduce(0, &[grid.iter().sum::<f64>()], &mut total_heat, Sum)?;
    if rank == 0 {
        let mean = total_heat[0] / (all_rows * all_rows) as f64;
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
