//! The workloads of one-sided access. The targets wait in a barrier meanwhile.

use trunkline::{Handle, Job, Result, Writable};

use super::method::{Figure, get_window_size};
use super::rank::{Benchmark, WorkloadBuffer, find_peer, split_window};

pub fn measure_put(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let mut buffer = bench.allocate_bytes(get_window_size(bytes) * bytes)?;
    let seconds = measure_access(bench, buffer.len(), |job, window| {
        let ranges = split_window(&mut buffer, bytes)
            .enumerate()
            .map(|(index, slice)| (index * bytes, &*slice));
        job.scope(|scope| scope.put(window, ranges, None).map(drop))
    })?;
    Ok(bench.compute_rate(bytes, seconds))
}

pub fn measure_get(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let mut buffer = bench.allocate_bytes(get_window_size(bytes) * bytes)?;
    let seconds = measure_access(bench, buffer.len(), |job, window| {
        let ranges = split_window(&mut buffer, bytes)
            .enumerate()
            .map(|(index, slice)| (index * bytes, slice));
        job.scope(|scope| scope.get(window, ranges, None).map(drop))
    })?;
    Ok(bench.compute_rate(bytes, seconds))
}

pub fn measure_fetch_add(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    measure_access(bench, bytes, |job, window| job.fetch_add(window, 0, 1u64).map(drop))
        .map(Figure::from_seconds)
}

pub fn measure_compare_swap(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let mut expected = 0u64;
    let seconds = measure_access(bench, bytes, |job, window| {
        let previous_value = job.compare_swap(window, 0, expected, expected + 1)?;
        expected = previous_value + u64::from(previous_value == expected);
        Ok(())
    })?;
    Ok(Figure::from_seconds(seconds))
}

/// Times `step` in the first half of the ranks, on their peers' windows of `bytes`.
fn measure_access(
    bench: &mut Benchmark,
    bytes: usize,
    step: impl FnMut(&mut Job, &Handle) -> Result<()>,
) -> anyhow::Result<f64> {
    // Doubles, so that it is aligned for atomics.
    match bench.allocate_doubles(bytes.div_ceil(size_of::<f64>()))? {
        WorkloadBuffer::Heap(exposed) => measure_window_access(bench, exposed, step),
        WorkloadBuffer::Region(exposed) => measure_window_access(bench, exposed, step),
    }
}

fn measure_window_access(
    bench: &mut Benchmark,
    window_buffer: impl Writable,
    mut step: impl FnMut(&mut Job, &Handle) -> Result<()>,
) -> anyhow::Result<f64> {
    let (is_active, peer) = find_peer(bench.job.rank(), bench.job.size())?;
    let window = bench.job.expose_mut(window_buffer)?;
    let mut handle = [window.handle()];
    if is_active {
        bench.job.recv(peer, 0, &mut handle)?;
    } else {
        bench.job.send(peer, 0, &handle)?;
    }
    let seconds =
        bench.measure_seconds(|job| if is_active { step(job, &handle[0]) } else { Ok(()) })?;
    bench.job.revoke(window)?;
    Ok(seconds)
}
