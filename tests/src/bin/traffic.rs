//! Verified, numbered traffic between all ranks, for tests that inject faults.
//!
//! `traffic STOP_FILE` prints `running` once a round has passed, runs until the file exists,
//! and prints `ROUNDS rounds checked`. Any loss, duplicate, reordering or wrong byte fails it. A round
//! has small and large messages, from the heap and from regions, a put, a get and an atomic.

use std::path::PathBuf;
use std::time::Instant;

use trunkline::{AccessError, Buffer, Error, Handle, Job, Max, RecvTag, Sum};
use trunkline_tests::pattern;

const SIZES: [usize; 12] = [0, 8, 8, 33, 8, 1000, 8, 5000, 8, 16_000, 70_000, 300_001];
const MAX_MESSAGE_BYTES: usize = SIZES[SIZES.len() - 1];
const PUT_BYTES: usize = 20_000;
const COUNTER_BYTES: usize = 8;
/// Bounds the run if the test that started it is killed.
const MAX_RUN_SECONDS: u64 = 600;

fn main() -> anyhow::Result<()> {
    let stop_file = PathBuf::from(std::env::args_os().nth(1).expect("usage: traffic STOP_FILE"));
    let mut job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    let window_buffer = job.alloc::<u8>(COUNTER_BYTES + size * PUT_BYTES)?;
    let window = job.expose_mut(window_buffer)?;
    let mut handles = vec![window.handle(); size];
    (0..size).try_for_each(|peer| job.send(peer, 0, &[window.handle()]))?;
    (0..size).try_for_each(|peer| job.recv(peer, 0, &mut handles[peer..=peer]).map(drop))?;

    let mut regions =
        [job.alloc(SIZES.len() * MAX_MESSAGE_BYTES)?, job.alloc(SIZES.len() * MAX_MESSAGE_BYTES)?];
    let mut heaps =
        [vec![0; SIZES.len() * MAX_MESSAGE_BYTES], vec![0; SIZES.len() * MAX_MESSAGE_BYTES]];
    let (start, mut round_count, mut counts) = (Instant::now(), 0, AtomicCounts::default());
    loop {
        for distance in 1..size {
            let (destination, source) = ((rank + distance) % size, (rank + size - distance) % size);
            let (send_buffer, recv_buffer) = select_buffers(round_count, &mut regions, &mut heaps);
            exchange_messages(
                &mut job,
                round_count,
                (destination, send_buffer),
                (source, recv_buffer),
            )?;
            access_window(&mut job, round_count, &handles[destination], &mut counts)?;
        }
        round_count += 1;
        let mut should_stop =
            [u8::from(stop_file.exists() || start.elapsed().as_secs() > MAX_RUN_SECONDS)];
        job.allreduce(&mut should_stop, Max)?;
        if (rank, round_count) == (0, 1) {
            println!("running");
        }
        if should_stop == [1] {
            break;
        }
    }

    let mut totals = [0, counts.success_count, counts.unknown_outcome_count];
    window.read(0, &mut totals[..1])?;
    job.allreduce(&mut totals, Sum)?;
    let [counter_value, success_count, unknown_outcome_count] = totals;
    assert!(
        (success_count..=success_count + unknown_outcome_count).contains(&counter_value),
        "the counter is {counter_value} after {success_count} atomics and {unknown_outcome_count} of unknown outcome"
    );
    if rank == 0 {
        println!("{round_count} rounds checked");
    }
    Ok(job.close()?)
}

#[derive(Default)]
struct AtomicCounts {
    success_count: u64,
    /// The atomics during which the target's service was killed.
    unknown_outcome_count: u64,
}

/// Cycles through the four combinations of heap and region for the send and receive buffers.
fn select_buffers<'a>(
    round: u64,
    regions: &'a mut [Buffer<u8>; 2],
    heaps: &'a mut [Vec<u8>; 2],
) -> (&'a mut [u8], &'a mut [u8]) {
    let ([send_region, recv_region], [send_heap, recv_heap]) = (regions, heaps);
    (
        if round & 1 == 0 { send_heap } else { send_region },
        if round & 2 == 0 { recv_heap } else { recv_region },
    )
}

fn exchange_messages(
    job: &mut Job,
    round: u64,
    (destination, send_buffer): (usize, &mut [u8]),
    (source, recv_buffer): (usize, &mut [u8]),
) -> trunkline::Result<()> {
    let rank = job.rank();
    let get_tag = |index: usize| round * SIZES.len() as u64 + index as u64;
    let get_seed = |sender: usize, index| get_tag(index) << 16 | sender as u64;
    let statuses = job.scope(|scope| {
        let tickets = recv_buffer
            .chunks_mut(MAX_MESSAGE_BYTES)
            .map(|buffer| scope.recv(source, RecvTag::ANY, buffer));
        let tickets = tickets.collect::<Result<Vec<_>, _>>()?;
        for (index, buffer) in send_buffer.chunks_mut(MAX_MESSAGE_BYTES).enumerate() {
            let data = &mut buffer[..SIZES[index]];
            pattern::fill(data, get_seed(rank, index));
            scope.send(destination, get_tag(index), data)?;
        }
        tickets.into_iter().map(|ticket| scope.wait(ticket)).collect::<Result<Vec<_>, _>>()
    })?;
    for (index, (status, buffer)) in
        statuses.iter().zip(recv_buffer.chunks(MAX_MESSAGE_BYTES)).enumerate()
    {
        assert_eq!((status.tag, status.len), (get_tag(index), SIZES[index]), "from rank {source}");
        pattern::assert_matches(&buffer[..status.len], get_seed(source, index));
    }
    Ok(())
}

fn access_window(
    job: &mut Job,
    round: u64,
    window: &Handle,
    counts: &mut AtomicCounts,
) -> trunkline::Result<()> {
    let offset = COUNTER_BYTES + job.rank() * PUT_BYTES;
    let mut bytes = pattern::generate(PUT_BYTES, round);
    job.put(window, offset, &bytes)?;
    bytes.fill(0);
    job.get(window, offset, &mut bytes)?;
    pattern::assert_matches(&bytes, round);
    match job.fetch_add(window, 0, 1u64) {
        Ok(_) => counts.success_count += 1,
        Err(Error::Access(AccessError::OutcomeUnknown)) => counts.unknown_outcome_count += 1,
        Err(error) => return Err(error),
    }
    Ok(())
}
