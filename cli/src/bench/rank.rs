//! What all workloads share on one rank: buffer allocation, peer selection and synchronized timing.

use std::ops::{Deref, DerefMut};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::ensure;
use trunkline::{Buffer, Element, Job, Max, Result, Status};

use super::method::{FILL_BYTE, Figure, get_window_size, measure_seconds_per_step};
use crate::process::print;

pub const FILL_DOUBLE: f64 = f64::from_ne_bytes([FILL_BYTE; 8]);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum BufferKind {
    /// In ordinary memory, as an MPI program's are
    Heap,
    /// In memory from `alloc`, which needs no staging
    Region,
}

impl BufferKind {
    pub fn allocate<T: Element>(
        self,
        len: usize,
        value: T,
        allocate_buffer: impl FnOnce(usize) -> Result<Buffer<T>>,
    ) -> Result<WorkloadBuffer<T>> {
        Ok(match self {
            Self::Heap => WorkloadBuffer::Heap(vec![value; len]),
            Self::Region => WorkloadBuffer::Region(fill_buffer(allocate_buffer(len)?, value)),
        })
    }
}

pub fn fill_buffer<T: Element>(mut buffer: Buffer<T>, value: T) -> Buffer<T> {
    buffer.fill(value);
    buffer
}

pub enum WorkloadBuffer<T: Element> {
    Heap(Vec<T>),
    Region(Buffer<T>),
}

impl<T: Element> Deref for WorkloadBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Heap(buffer) => buffer,
            Self::Region(buffer) => buffer,
        }
    }
}

impl<T: Element> DerefMut for WorkloadBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(buffer) => buffer,
            Self::Region(buffer) => buffer,
        }
    }
}

pub struct Benchmark {
    pub job: Job,
    pub buffers: BufferKind,
}

impl Benchmark {
    pub fn allocate_bytes(&mut self, len: usize) -> Result<WorkloadBuffer<u8>> {
        self.buffers.allocate(len, FILL_BYTE, |len| self.job.alloc(len))
    }

    pub fn allocate_doubles(&mut self, len: usize) -> Result<WorkloadBuffer<f64>> {
        self.buffers.allocate(len, FILL_DOUBLE, |len| self.job.alloc(len))
    }

    /// The seconds per step of the slowest rank.
    pub fn measure_seconds(
        &mut self,
        mut step: impl FnMut(&mut Job) -> Result<()>,
    ) -> anyhow::Result<f64> {
        measure_seconds_per_step(|steps| {
            self.job.barrier()?;
            let start = Instant::now();
            (0..steps).try_for_each(|_| step(&mut self.job))?;
            let mut seconds = [start.elapsed().as_secs_f64()];
            self.job.allreduce(&mut seconds, Max)?;
            Ok(seconds[0])
        })
    }

    pub fn measure_time(
        &mut self,
        step: impl FnMut(&mut Job) -> Result<()>,
    ) -> anyhow::Result<Figure> {
        self.measure_seconds(step).map(Figure::from_seconds)
    }

    /// The figure of a workload in which half of the ranks each move a window in `seconds`.
    pub fn compute_rate(&self, bytes: usize, seconds: f64) -> Figure {
        Figure::from_window_time(self.job.size() / 2, bytes, seconds)
    }
}

/// Whether `rank` is in the first half, and the rank in the other half that it works with.
pub fn find_peer(rank: usize, size: usize) -> anyhow::Result<(bool, usize)> {
    ensure!(size.is_multiple_of(2), "this workload needs an even number of ranks, not {size}");
    Ok((rank < size / 2, (rank + size / 2) % size))
}

pub fn ensure_two_ranks(size: usize) -> anyhow::Result<()> {
    ensure!(
        size >= 2,
        "this workload needs two ranks, not {size}; try `trunkline run -n 2 --` before it"
    );
    Ok(())
}

/// One window of slices of `bytes` each. `bytes` may be zero.
pub fn split_window(
    mut remaining_bytes: &mut [u8],
    bytes: usize,
) -> impl Iterator<Item = &mut [u8]> {
    (0..get_window_size(bytes)).map_while(move |_| remaining_bytes.split_off_mut(..bytes))
}

pub fn print_result(rank: usize, line: &str) -> anyhow::Result<ExitCode> {
    if rank == 0 { print(&format!("{line}\n")) } else { Ok(ExitCode::SUCCESS) }
}

/// The buffer of a completed operation, or its error.
pub fn into_buffer<B>((status, buffer): (Result<Status>, B)) -> Result<B> {
    status.map(|_| buffer)
}
