//! One-sided access. The pair's receiver owns the window, and its sender is the origin.

use std::time::{Duration, Instant};

use trunkline::{AccessError, Error, Handle, Job, Result, SendTag, Sum, Window, Writable};

use crate::pair::{MEMORY_KINDS, Pair};
use crate::pattern;

/// Only a failing case waits this long.
const ACCESS_TIMEOUT: Duration = Duration::from_secs(90);

const WINDOW_BYTES: usize = 1_400_000;

/// Exposes `buffer`, and returns the window with the peer's handle.
fn exchange_handles<B: Writable>(
    pair: &mut Pair<'_>,
    buffer: B,
    is_writable: bool,
) -> Result<(Window<B>, Handle)> {
    let window = if is_writable { pair.expose_mut(buffer) } else { pair.expose(buffer) }?;
    let (peer, mut handle) = (pair.peer, [window.handle()]);
    // A handle can be longer than `eager_limit`, and then two blocking sends would deadlock.
    let send_request = pair.isend(peer, 0, handle.to_vec());
    pair.recv(peer, 0, &mut handle)?;
    pair.wait(send_request).0?;
    Ok((window, handle[0]))
}

/// Runs a case on a window on the heap, and on one in a region.
macro_rules! run_on_heap_and_region {
    ($pair:ident, $case:ident) => {{
        let region = $pair.alloc::<u64>(WINDOW_BYTES / 8)?;
        $case($pair, vec![0u64; WINDOW_BYTES / 8]).and_then(|()| $case($pair, region))
    }};
}

pub fn check_puts_and_gets(pair: &mut Pair<'_>) -> Result<()> {
    run_on_heap_and_region!(pair, check_puts_and_gets_on)
}

fn check_puts_and_gets_on(pair: &mut Pair<'_>, buffer: impl Writable) -> Result<()> {
    let (window, peer_handle) = exchange_handles(pair, buffer, true)?;
    let (peer, ranges) =
        (pair.peer, [(3, 1), (100, 0), (200, 5000), (9001, 70_000), (100_000, 1_300_000)]);
    for (seed, memory) in (0..).step_by(ranges.len()).zip(MEMORY_KINDS) {
        let mut buffers = ranges
            .iter()
            .map(|&(_, len)| pair.allocate_buffer(memory, len))
            .collect::<Result<Vec<_>>>()?;
        if pair.is_sender {
            (seed..).zip(&mut buffers).for_each(|(seed, buffer)| pattern::fill(buffer, seed));
            let segments =
                ranges.iter().zip(&buffers).map(|(range, buffer)| (range.0, &buffer[..]));
            pair.scope(|scope| {
                scope.put(&peer_handle, segments, Some(SendTag::new(7).immediate(seed))).map(drop)
            })?;
            buffers.iter_mut().for_each(|buffer| buffer.fill(0));
            let segments =
                ranges.iter().zip(&mut buffers).map(|(range, buffer)| (range.0, &mut buffer[..]));
            pair.scope(|scope| scope.get(&peer_handle, segments, None).map(drop))?;
        } else {
            assert_eq!(pair.recv::<u8>(peer, 7, &mut [])?.immediate, Some(seed));
            ranges
                .iter()
                .zip(&mut buffers)
                .try_for_each(|(range, buffer)| window.read(range.0, buffer))?;
        }
        (seed..).zip(&buffers).for_each(|(seed, buffer)| pattern::assert_matches(buffer, seed));
        pair.synchronize_ranks()?;
    }
    pair.revoke(window).map(drop)
}

pub fn check_atomics(pair: &mut Pair<'_>) -> Result<()> {
    run_on_heap_and_region!(pair, check_atomics_on)
}

fn check_atomics_on(pair: &mut Pair<'_>, buffer: impl Writable) -> Result<()> {
    let (window, peer_handle) = exchange_handles(pair, buffer, true)?;
    assert_eq!(pair.swap(&peer_handle, 0, u64::MAX - 1)?, 0);
    assert_eq!(pair.fetch_add(&peer_handle, 0, 3u64)?, u64::MAX - 1);
    assert_eq!(pair.compare_swap(&peer_handle, 0, 2u64, 50)?, 1);
    assert_eq!(pair.compare_swap(&peer_handle, 0, 1u64, 60)?, 1);
    assert_eq!(pair.fetch_add(&peer_handle, 8, -1i32)?, 0);
    assert_eq!(pair.fetch_add(&peer_handle, 8, 2u32)?, u32::MAX);
    assert_eq!(pair.compare_swap(&peer_handle, 8, 1u32, 5)?, 1);
    assert_eq!(pair.swap(&peer_handle, 8, 6u32)?, 5);
    pair.synchronize_ranks()?;
    let mut words = [0u64; 2];
    window.read(0, &mut words)?;
    assert_eq!(words, [60, 6]);
    pair.revoke(window).map(drop)
}

/// The target makes no library call, and only polls its memory.
pub fn check_passive_target_access(pair: &mut Pair<'_>) -> Result<()> {
    let mut region = pair.alloc::<u64>(3)?;
    region[0] = 41;
    let (window, peer_handle) = exchange_handles(pair, region, true)?;
    let mut words = [0u64; 3];
    if pair.is_sender {
        pair.get(&peer_handle, 0, &mut words[..1])?;
        pair.put(&peer_handle, 8, &[words[0] + 1])?;
        pair.fetch_add(&peer_handle, 16, 43u64)?;
    } else {
        let start = Instant::now();
        while words != [41, 42, 43] {
            assert!(start.elapsed() < ACCESS_TIMEOUT, "the window holds {words:?}");
            std::thread::sleep(Duration::from_millis(1));
            window.read(0, &mut words)?;
        }
    }
    pair.synchronize_ranks()
}

pub fn check_access_errors(pair: &mut Pair<'_>) -> Result<()> {
    run_on_heap_and_region!(pair, check_access_errors_on)
}

fn check_access_errors_on(pair: &mut Pair<'_>, buffer: impl Writable) -> Result<()> {
    #[track_caller]
    fn assert_access_error<T: std::fmt::Debug>(result: Result<T>, expected: AccessError) {
        assert!(matches!(result, Err(Error::Access(error)) if error == expected), "{result:?}");
    }
    let (window, peer_handle) = exchange_handles(pair, buffer, false)?;
    assert_access_error(pair.put(&peer_handle, 0, &[1u8]), AccessError::ReadOnly);
    assert_access_error(pair.swap(&peer_handle, 0, 1u64), AccessError::ReadOnly);
    pair.get(&peer_handle, WINDOW_BYTES - 1, &mut [0u8])?;
    pair.synchronize_ranks()?;
    let buffer = pair.revoke(window)?;

    let (window, new_handle) = exchange_handles(pair, buffer, true)?;
    assert_access_error(pair.get(&peer_handle, 0, &mut [0u8]), AccessError::Revoked);
    assert_access_error(pair.get(&peer_handle, 0, &mut vec![0u8; 600_000]), AccessError::Revoked);
    assert_access_error(pair.put(&new_handle, WINDOW_BYTES, &[1u8]), AccessError::OutOfRange);
    assert_access_error(pair.get(&new_handle, usize::MAX, &mut [0u8; 2]), AccessError::OutOfRange);
    assert_access_error(pair.fetch_add(&new_handle, 4, 1u64), AccessError::Misaligned);
    let mut foreign_job = Job::alone(
        std::env::var_os("TRUNKLINE_SOCKET").expect("the launcher sets TRUNKLINE_SOCKET"),
    )?;
    assert_access_error(foreign_job.put(&new_handle, 0, &[1u8]), AccessError::Foreign);
    pair.synchronize_ranks()?;
    let mut first = [1u64];
    window.read(0, &mut first)?;
    assert_eq!(first, [0]);
    pair.revoke(window)?;
    pair.synchronize_ranks()?;
    assert_access_error(pair.put(&new_handle, 0, &[1u8]), AccessError::Revoked);
    assert_access_error(pair.fetch_add(&new_handle, 0, 1u64), AccessError::Revoked);
    Ok(())
}

/// All ranks increment one word of rank 0 concurrently, each over its own transport.
pub fn check_concurrent_fetch_add(job: &mut Job, is_light: bool) -> Result<()> {
    let (count, size) = (if is_light { 200 } else { 3000 }, job.size() as u64);
    let region = job.alloc::<u64>(1)?;
    let window = job.expose_mut(region)?;
    let mut handle = [window.handle()];
    if job.rank() == 0 {
        (1..job.size()).try_for_each(|rank| job.send(rank, 0, &handle))?;
    } else {
        job.recv(0, 0, &mut handle)?;
    }
    let mut fetched_sum =
        [(0..count).map(|_| job.fetch_add(&handle[0], 0, 1u64)).sum::<Result<u64>>()?];
    job.allreduce(&mut fetched_sum, Sum)?;
    // Each value from zero up was seen exactly once.
    assert_eq!(fetched_sum, [(0..count * size).sum::<u64>()]);
    assert_eq!(job.revoke(window)?[0], if job.rank() == 0 { count * size } else { 0 });
    Ok(())
}
