//! The workloads of the async interface, as one task on a single-threaded runtime.

use std::collections::VecDeque;
use std::time::Instant;

use tokio::runtime::Runtime;
use trunkline::asynchronous::Job;
use trunkline::{Max, Result, Sum, Writable};

use super::collectives::count_doubles;
use super::method::{FILL_BYTE, Figure, get_window_size, measure_seconds_per_step};
use super::rank::{
    Benchmark, BufferKind, FILL_DOUBLE, ensure_two_ranks, fill_buffer, find_peer, into_buffer,
};
use crate::process::build_runtime;

pub struct AsyncBenchmark {
    job: Job,
    buffers: BufferKind,
    runtime: Runtime,
}

impl AsyncBenchmark {
    pub fn new(Benchmark { job, buffers }: Benchmark) -> anyhow::Result<Self> {
        Ok(Self { job: job.into_async()?, buffers, runtime: build_runtime()? })
    }

    pub fn measure_latency(&self, bytes: usize) -> anyhow::Result<Figure> {
        ensure_two_ranks(self.job.size())?;
        let seconds = match self.buffers {
            BufferKind::Heap => self.measure_ping_pong(|| Ok(vec![FILL_BYTE; bytes])),
            BufferKind::Region => {
                self.measure_ping_pong(|| Ok(fill_buffer(self.job.alloc(bytes)?, FILL_BYTE)))
            }
        }?;
        Ok(Figure::from_seconds(seconds / 2.0))
    }

    pub fn measure_stream(&self, bytes: usize) -> anyhow::Result<Figure> {
        let count = get_window_size(bytes);
        let seconds = match self.buffers {
            BufferKind::Heap => self.measure_windows(count, || Ok(vec![FILL_BYTE; bytes])),
            BufferKind::Region => {
                self.measure_windows(count, || Ok(fill_buffer(self.job.alloc(bytes)?, FILL_BYTE)))
            }
        }?;
        Ok(Figure::from_window_time(self.job.size() / 2, bytes, seconds))
    }

    pub fn measure_allreduce(&self, bytes: usize) -> anyhow::Result<Figure> {
        let values =
            self.buffers.allocate(count_doubles(bytes), FILL_DOUBLE, |len| self.job.alloc(len))?;
        self.measure_seconds(values, async |values| self.job.allreduce(values, Sum).await)
            .map(Figure::from_seconds)
    }

    fn measure_ping_pong<B: Writable>(
        &self,
        buffer: impl Fn() -> Result<B>,
    ) -> anyhow::Result<f64> {
        let job = &self.job;
        self.measure_seconds(
            (buffer()?, buffer()?),
            async |(send_buffer, receive_buffer)| match job.rank() {
                0 => Ok((
                    into_buffer(job.send(1, 0, send_buffer).await)?,
                    into_buffer(job.recv(1, 0, receive_buffer).await)?,
                )),
                1 => {
                    let receive_buffer = into_buffer(job.recv(0, 0, receive_buffer).await)?;
                    Ok((send_buffer, into_buffer(job.send(0, 0, receive_buffer).await)?))
                }
                _ => Ok((send_buffer, receive_buffer)),
            },
        )
    }

    /// Streams through `count` buffers, awaiting each message.
    fn measure_windows<B: Writable>(
        &self,
        count: usize,
        buffer: impl Fn() -> Result<B>,
    ) -> anyhow::Result<f64> {
        let (job, (is_sender, peer)) = (&self.job, find_peer(self.job.rank(), self.job.size())?);
        let buffers = (0..count).map(|_| buffer()).collect::<Result<VecDeque<_>>>()?;
        self.measure_seconds(buffers, async |mut buffers| {
            for _ in 0..count {
                let next = buffers.pop_front().expect("each buffer is requeued");
                let completion = if is_sender {
                    job.send(peer, 0, next).await
                } else {
                    job.recv(peer, 0, next).await
                };
                buffers.push_back(into_buffer(completion)?);
            }
            let empty_buffer = Vec::<u8>::new();
            into_buffer(if is_sender {
                job.recv(peer, 1, empty_buffer).await
            } else {
                job.send(peer, 1, empty_buffer).await
            })?;
            Ok(buffers)
        })
    }

    /// As [`Benchmark::measure_seconds`]. Each step hands its buffers to the next.
    fn measure_seconds<S>(
        &self,
        buffers: S,
        step: impl AsyncFn(S) -> Result<S>,
    ) -> anyhow::Result<f64> {
        let mut saved_buffers = Some(buffers);
        measure_seconds_per_step(|steps| {
            self.runtime.block_on(async {
                let mut buffers =
                    saved_buffers.take().expect("the previous batch returned the buffers");
                self.job.barrier().await?;
                let start = Instant::now();
                for _ in 0..steps {
                    buffers = step(buffers).await?;
                }
                saved_buffers = Some(buffers);
                Ok(self.job.allreduce(vec![start.elapsed().as_secs_f64()], Max).await?[0])
            })
        })
    }
}
