//! The library's lines on standard error.

use std::fmt::Display;
use std::io::Write;

use crate::switches::Switch;

/// Prints `message` with one `write`, so that the lines of different ranks do not interleave.
pub fn print_line(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("trunkline: {message}\n").as_bytes());
}

/// With `TRUNKLINE_STATS=1`, prints the `counters` of one `part` of the library, such as
/// `collectives`. `rank` is the process's rank in `MPI_COMM_WORLD`.
pub fn print_stats(rank: i32, part: &str, counters: impl Display) {
    if Switch::Stats.is_enabled() {
        print_line(format_args!("rank {rank} {part}: {counters}"));
    }
}
