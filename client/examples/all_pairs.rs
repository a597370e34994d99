//! Every rank sends messages of many sizes to every other, and checks each byte that it receives.
//!
//! ```text
//! trunkline run -n 8 --nodes 2 -- all_pairs [ROUNDS] [--linger]
//! ```
//!
//! With `--linger` a rank stays in its job until its standard input ends, so that
//! `trunkline status` can show it.

use std::error::Error;
use std::io::{sink, stdin};

use trunkline::{Job, Source};

const LENGTHS: [usize; 6] = [0, 8, 1000, 4096, 65_537, 1 << 20];
const TOTAL_TAG: u64 = u64::MAX;

fn main() -> Result<(), Box<dyn Error>> {
    let (flags, numbers): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word == "--linger");
    let rounds = numbers.first().map_or(Ok(1), |rounds| rounds.parse::<usize>())?;
    let mut job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());

    let mut checked_bytes = 0;
    for (tag, len) in (0..).zip(LENGTHS.repeat(rounds)) {
        for distance in 1..size {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let send_request = job.isend(to, tag, generate_payload(rank, to, tag, len));
            let mut bytes = vec![0u8; len];
            let status = job.recv(from, tag, &mut bytes)?;
            job.wait(send_request).0?;
            if status.len != len || bytes != generate_payload(from, rank, tag, len) {
                return Err(
                    format!("message {tag} from rank {from} to rank {rank} is wrong").into()
                );
            }
            checked_bytes += len as u64;
        }
    }

    if rank == 0 {
        for _ in 1..size {
            let mut received = [0u64];
            job.recv(Source::Any, TOTAL_TAG, &mut received)?;
            checked_bytes += received[0];
        }
        println!("{size} ranks checked {checked_bytes} bytes");
    } else {
        job.send(0, TOTAL_TAG, &[checked_bytes])?;
    }
    if !flags.is_empty() {
        job.flush()?;
        std::io::copy(&mut stdin(), &mut sink())?;
    }
    Ok(job.close()?)
}

/// Bytes that depend on the message and on their position in it.
fn generate_payload(from: usize, to: usize, tag: u64, len: usize) -> Vec<u8> {
    let seed = (from as u64) << 48 ^ (to as u64) << 32 ^ tag << 21;
    let byte = |at: u64| ((seed ^ at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(byte).collect()
}
