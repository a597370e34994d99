//! The workloads in which all ranks take part. A size is that of one rank's block.

use trunkline::{Collective, Job, Sum};

use super::method::Figure;
use super::rank::Benchmark;

const ROOT: usize = 0;

pub fn measure_barrier(bench: &mut Benchmark, _: usize) -> anyhow::Result<Figure> {
    bench.measure_time(|job| job.barrier())
}

pub fn measure_broadcast(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let mut data = bench.allocate_bytes(bytes)?;
    bench.measure_time(|job| job.broadcast(ROOT, &mut data))
}

pub fn measure_reduce(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let (input, mut output) = (
        bench.allocate_doubles(count_doubles(bytes))?,
        bench.allocate_doubles(count_doubles(bytes))?,
    );
    bench.measure_time(|job| job.reduce(ROOT, &input, &mut output, Sum))
}

pub fn measure_allreduce(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let (input, mut output) = (
        bench.allocate_doubles(count_doubles(bytes))?,
        bench.allocate_doubles(count_doubles(bytes))?,
    );
    bench.measure_time(|job| job.allreduce_into(&input, &mut output, Sum))
}

pub fn measure_allreduce_nonblocking(
    bench: &mut Benchmark,
    bytes: usize,
) -> anyhow::Result<Figure> {
    let (world, mut values) =
        (bench.job.world(), Some(bench.allocate_doubles(count_doubles(bytes))?));
    bench.measure_time(|job| {
        let buffer = values.take().expect("the previous step returned the buffers");
        let request = job.start(Collective::allreduce(&world, buffer, Sum));
        values = Some(job.finish(request)?);
        Ok(())
    })
}

pub fn measure_reduce_scatter(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let input = bench.allocate_doubles(get_total_len(&bench.job, count_doubles(bytes)))?;
    let mut output = bench.allocate_doubles(count_doubles(bytes))?;
    bench.measure_time(|job| job.reduce_scatter(&input, &mut output, Sum))
}

pub fn measure_gather(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let (input, mut output) =
        (bench.allocate_bytes(bytes)?, bench.allocate_bytes(get_root_len(&bench.job, bytes))?);
    bench.measure_time(|job| job.gather(ROOT, &input, &mut output))
}

pub fn measure_scatter(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let (input, mut output) =
        (bench.allocate_bytes(get_root_len(&bench.job, bytes))?, bench.allocate_bytes(bytes)?);
    bench.measure_time(|job| job.scatter(ROOT, &input, &mut output))
}

pub fn measure_allgather(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let (input, mut output) =
        (bench.allocate_bytes(bytes)?, bench.allocate_bytes(get_total_len(&bench.job, bytes))?);
    bench.measure_time(|job| job.allgather(&input, &mut output))
}

pub fn measure_alltoall(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let len = get_total_len(&bench.job, bytes);
    let (input, mut output) = (bench.allocate_bytes(len)?, bench.allocate_bytes(len)?);
    bench.measure_time(|job| job.alltoall(&input, &mut output))
}

pub fn measure_alltoallv(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    let (len, counts) = (get_total_len(&bench.job, bytes), vec![bytes; bench.job.size()]);
    let (input, mut output) = (bench.allocate_bytes(len)?, bench.allocate_bytes(len)?);
    bench.measure_time(|job| job.alltoallv(&input, &counts, &mut output, &counts))
}

pub fn count_doubles(bytes: usize) -> usize {
    bytes / size_of::<f64>()
}

fn get_total_len(job: &Job, len: usize) -> usize {
    len.saturating_mul(job.size())
}

fn get_root_len(job: &Job, len: usize) -> usize {
    if job.rank() == ROOT { get_total_len(job, len) } else { 0 }
}
