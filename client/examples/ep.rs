//! The "embarrassingly parallel" kernel of the NAS Parallel Benchmarks.
//!
//! ```text
//! trunkline run -n 64 -- target/release/examples/ep S
//! ```
//!
//! It turns pairs of uniform random numbers into Gaussian deviates by the polar method, sums them,
//! and counts them in ten square rings. Each rank jumps to its own part of one random sequence, so
//! the result does not depend on the number of ranks.

use std::process::ExitCode;
use std::time::Instant;

use trunkline::{Job, Sum};

const MULTIPLIER: u64 = 5u64.pow(13);
const SEED: u64 = 271_828_183;
const MODULUS: u64 = 1 << 46;
const TOLERANCE: f64 = 1e-8;

/// A class's name, the logarithm of its number of pairs, and the sums that NASA published.
const CLASSES: [(&str, u32, [f64; 2]); 3] = [
    ("S", 24, [-3.247_834_652_034_74e3, -6.958_407_078_382_297e3]),
    ("W", 25, [-2.863_319_731_645_753e3, -6.320_053_679_109_499e3]),
    ("A", 28, [-4.295_875_165_629_892e3, -1.580_732_573_678_431e4]),
];

/// The benchmark's linear congruential generator.
struct Random(u64);

impl Random {
    /// Starts after `count` numbers, by repeated squaring.
    fn skip_ahead(count: u64) -> Self {
        let (mut state, mut power) = (SEED, MULTIPLIER);
        for bit in 0..u64::BITS {
            if count >> bit & 1 == 1 {
                state = state.wrapping_mul(power) % MODULUS;
            }
            power = power.wrapping_mul(power) % MODULUS;
        }
        Self(state)
    }

    /// The next number, between -1 and 1.
    fn next(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(MULTIPLIER) % MODULUS;
        2.0 * (self.0 as f64 / MODULUS as f64) - 1.0
    }
}

/// The sums and the counts for a range of pairs.
fn count_pairs(pairs: std::ops::Range<u64>) -> ([f64; 2], [u64; 10]) {
    let (mut random, mut sums, mut rings) =
        (Random::skip_ahead(2 * pairs.start), [0.0; 2], [0; 10]);
    for _ in pairs {
        let (x, y) = (random.next(), random.next());
        let squared_radius = x * x + y * y;
        if squared_radius <= 1.0 {
            let scale = (-2.0 * squared_radius.ln() / squared_radius).sqrt();
            let (x, y) = (x * scale, y * scale);
            sums = [sums[0] + x, sums[1] + y];
            rings[x.abs().max(y.abs()) as usize] += 1;
        }
    }
    (sums, rings)
}

fn run(class: &str, pairs: u64, reference_sums: [f64; 2]) -> trunkline::Result<bool> {
    let mut job = Job::join()?;
    let (rank, size, start) = (job.rank() as u64, job.size() as u64, Instant::now());
    let (mut sums, mut rings) = count_pairs(pairs * rank / size..pairs * (rank + 1) / size);
    job.allreduce(&mut sums, Sum)?;
    job.allreduce(&mut rings, Sum)?;
    let is_right = (0..2).all(|axis| (sums[axis] / reference_sums[axis] - 1.0).abs() <= TOLERANCE);
    if rank == 0 {
        println!("EP class {class}: {size} ranks, {:.3} s", start.elapsed().as_secs_f64());
        println!("sums: {:.15e} {:.15e}", sums[0], sums[1]);
        println!("Gaussian pairs: {} in rings {rings:?}", rings.iter().sum::<u64>());
        println!("verification: {}", if is_right { "successful" } else { "FAILED" });
    }
    job.close().map(|()| is_right)
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let Some((class, log_pairs, reference_sums)) =
        CLASSES.into_iter().find(|entry| arguments == [entry.0])
    else {
        eprintln!("usage: ep S|W|A");
        return ExitCode::from(2);
    };
    match run(class, 1 << log_pairs, reference_sums) {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) => eprintln!("ep: {error}"),
    }
    ExitCode::FAILURE
}
