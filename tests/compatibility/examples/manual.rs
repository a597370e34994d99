//! The Rust fragments of `docs/client.md` and `docs/collectives.md` at commit ee79cde. They are
//! compiled and never run. Each function body is one fragment, verbatim, followed by `Ok(())`.
#![allow(unused, clippy::all)]

use std::time::Duration;

use trunkline::{Collective, Handle, Job, RecvTag, Result, SendTag, Source, Sum};

const TAG: u64 = 0;

fn compute(interior: &mut [f64]) {}

fn main() {}

fn send_and_receive(job: &mut Job, mut values: Vec<f64>) -> Result<()> {
job.send(1, 7, &values)?;
let status = job.recv(Source::Any, 7, &mut values)?;

job.send(1, SendTag::new(7).immediate(42).synchronous(), &values)?;
job.recv(0, RecvTag::new(0x100).ignoring(0xff), &mut values)?;

let message = job.claim(Source::Any, RecvTag::ANY)?;      // or probe, try_probe, try_claim
let mut values = vec![0.0; message.status().count::<f64>()];
job.recv_claimed(message, &mut values)?;
Ok(())
}

fn use_scope(job: &mut Job, [left, right]: [usize; 2], [ghost, edge, interior]: [&mut [f64]; 3]) -> Result<()> {
job.scope(|scope| {
    scope.recv(left, 0, ghost)?;
    scope.send(right, 0, edge)?;
    compute(interior);
    Ok(())
})?;
Ok(())
}

fn cancel_request(job: &mut Job) -> Result<()> {
let request = job.irecv(Source::Any, 7, vec![0u8; 4096]);
if !job.wait_timeout(&request, Duration::from_secs(1)) {    // or test, wait_any
    job.cancel(&request);
}
let (status, buffer) = job.wait(request);
Ok(())
}

fn access_window(job: &mut Job, buffer: Vec<u8>, handle: Handle, mut values: Vec<f64>, [first, second]: [&[u8]; 2]) -> Result<()> {
let window = job.expose_mut(buffer)?;          // or expose, for reading only
job.send(1, 0, &[window.handle()])?;           // a handle is plain data

// On rank 1; offsets are in bytes:
job.put(&handle, 0, &values)?;
job.get(&handle, 0, &mut values)?;
let before = job.fetch_add(&handle, 64, 1u64)?; // or swap, compare_swap; 32 or 64 bits
job.scope(|scope| scope.put(&handle, [(0, first), (4096, second)], Some(SendTag::new(9))).map(drop))?;

let buffer = job.revoke(window)?;
Ok(())
}

fn reduce_within_group() -> Result<()> {
use trunkline::{Job, Max, Sum};

let mut job = Job::join()?;
let mut field = vec![1.0f64; 1 << 20];
job.allreduce(&mut field, Sum)?;

let rank = job.rank();
let row = job.split(rank / 8, rank)?;           // groups of eight
job.within(&row).allreduce(&mut field, Max)?;
Ok(())
}

fn start_collective(job: &mut Job) -> Result<()> {
let world = job.world();
let running = job.start(Collective::allreduce(&world, vec![1u64], Sum));
while !job.is_finished(&running) { /* compute */ }
let total = job.finish(running)?;
Ok(())
}

async fn use_asynchronous_job(data: Vec<u8>, buffer: Vec<u8>, handle: Handle) -> Result<()> {
let job = trunkline::asynchronous::Job::join().await?;
let (sent, data) = job.send(1, TAG, data).await;            // buffers are owned, and come back
let (status, buffer) = job.recv(Source::Any, TAG, buffer).await;
let (read, buffer) = job.get_batch(&handle, &[0..4096, 65536..69632], buffer, None).await;
let sums = job.allreduce(vec![1.0, 2.0], Sum).await?;
let group = job.run(Collective::split(job.world(), 0, 0)).await?;
job.close().await?;
Ok(())
}
