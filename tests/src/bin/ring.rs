//! A rank that verifies its job membership: `ring TOKEN [BARRIER_DIRECTORY JOB_COUNT]`.
//!
//! It sends `TOKEN` to the next rank, expects the same from the previous one, and prints `RANK/SIZE
//! TOKEN JOB LABEL`. Given a directory, it first waits until `JOB_COUNT` jobs have joined, so that
//! they run concurrently.

use std::path::Path;

use anyhow::{Context, ensure};
use trunkline::Job;
use trunkline::launcher::{Placement, get_job_label};
use trunkline_tests::wait_until;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let token = arguments.first().context("the TOKEN argument is missing")?;
    let mut job = Job::join()?;
    if let [_, barrier_directory, job_count] = &arguments[..] {
        let (barrier_directory, job_count) =
            (Path::new(barrier_directory), job_count.parse::<usize>()?);
        std::fs::write(barrier_directory.join(token), "")?;
        wait_until("all jobs have joined", || {
            barrier_directory.read_dir().is_ok_and(|files| files.count() == job_count)
        });
    }

    let (rank, size) = (job.rank(), job.size());
    job.send((rank + 1) % size, 0, token.as_bytes())?;
    let mut received = [0u8; 256];
    let status = job.recv((rank + size - 1) % size, 0, &mut received)?;
    ensure!(&received[..status.len] == token.as_bytes(), "received a token other than {token:?}");
    println!("{rank}/{size} {token} {} {}", Placement::from_env()?.job, get_job_label());
    Ok(job.close()?)
}
