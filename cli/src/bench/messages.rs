//! The workloads of two-sided messages.

use memmap2::MmapMut;
use trunkline::{Job, Result, Writable};

use super::method::{FILL_BYTE, Figure, get_window_size};
use super::rank::{
    Benchmark, BufferKind, ensure_two_ranks, fill_buffer, find_peer, into_buffer, split_window,
};

pub fn measure_latency(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    ensure_two_ranks(bench.job.size())?;
    let (send_buffer, mut receive_buffer) =
        (bench.allocate_bytes(bytes)?, bench.allocate_bytes(bytes)?);
    let (send_buffer, receive_buffer) = (&send_buffer[..], &mut receive_buffer[..]);
    Ok(Figure::from_seconds(
        bench.measure_seconds(|job| run_ping_pong(job, Some(send_buffer), receive_buffer))? / 2.0,
    ))
}

pub fn measure_latency_nonblocking(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    ensure_two_ranks(bench.job.size())?;
    let mut region = || bench.job.alloc(bytes).map(|buffer| fill_buffer(buffer, FILL_BYTE));
    let seconds = match bench.buffers {
        BufferKind::Heap => {
            measure_request_ping_pong(bench, [vec![FILL_BYTE; bytes], vec![FILL_BYTE; bytes]])
        }
        BufferKind::Region => {
            let buffers = [region()?, region()?];
            measure_request_ping_pong(bench, buffers)
        }
    }?;
    Ok(Figure::from_seconds(seconds / 2.0))
}

pub fn measure_fresh(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    ensure_two_ranks(bench.job.size())?;
    let buffers = bench.buffers;
    let seconds = bench.measure_seconds(|job| {
        let round = |job: &mut Job, buffer: &mut [u8]| {
            buffer.fill(1);
            run_ping_pong(job, None, buffer)
        };
        match buffers {
            BufferKind::Region => job.alloc(bytes).and_then(|mut buffer| round(job, &mut buffer)),
            BufferKind::Heap => match MmapMut::map_anon(bytes) {
                Ok(mut buffer) => round(job, &mut buffer),
                Err(error) => {
                    Err(trunkline::Error::Invalid(format!("cannot map {bytes} bytes: {error}")))
                }
            },
        }
    })?;
    Ok(Figure::from_seconds(seconds / 2.0))
}

pub fn measure_stream(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    measure_windows(bench, bytes, |job, (is_sender, peer), buffer| {
        job.scope(|scope| {
            split_window(buffer, bytes).try_for_each(|slice| {
                if is_sender { scope.send(peer, 0, slice) } else { scope.recv(peer, 0, slice) }
                    .map(drop)
            })
        })
    })
}

pub fn measure_stream_blocking(bench: &mut Benchmark, bytes: usize) -> anyhow::Result<Figure> {
    measure_windows(bench, bytes, |job, (is_sender, peer), buffer| {
        split_window(buffer, bytes).try_for_each(|slice| {
            if is_sender { job.send(peer, 0, slice) } else { job.recv(peer, 0, slice).map(drop) }
        })
    })
}

/// The receiver acknowledges each window that `transfer` moves.
fn measure_windows(
    bench: &mut Benchmark,
    bytes: usize,
    transfer: impl Fn(&mut Job, (bool, usize), &mut [u8]) -> Result<()>,
) -> anyhow::Result<Figure> {
    let (is_sender, peer) = find_peer(bench.job.rank(), bench.job.size())?;
    let mut buffer = bench.allocate_bytes(get_window_size(bytes) * bytes)?;
    let buffer = &mut buffer[..];
    let seconds = bench.measure_seconds(|job| {
        transfer(job, (is_sender, peer), buffer)?;
        if is_sender {
            job.recv::<u8>(peer, 1, &mut []).map(drop)
        } else {
            job.send::<u8>(peer, 1, &[])
        }
    })?;
    Ok(bench.compute_rate(bytes, seconds))
}

/// Rank 0 sends `send_buffer`, or else `receive_buffer`; rank 1 echoes the message.
#[inline]
fn run_ping_pong(
    job: &mut Job,
    send_buffer: Option<&[u8]>,
    receive_buffer: &mut [u8],
) -> Result<()> {
    match job.rank() {
        0 => {
            job.send(1, 0, send_buffer.unwrap_or(receive_buffer))?;
            job.recv(1, 0, receive_buffer).map(drop)
        }
        1 => {
            job.recv(0, 0, receive_buffer)?;
            job.send(0, 0, receive_buffer)
        }
        _ => Ok(()),
    }
}

/// The seconds per ping-pong, by requests that own `buffers`.
fn measure_request_ping_pong<B: Writable>(
    bench: &mut Benchmark,
    buffers: [B; 2],
) -> anyhow::Result<f64> {
    let mut buffers = Some(buffers);
    bench.measure_seconds(|job| {
        let [send_buffer, receive_buffer] =
            buffers.take().expect("the previous step returned the buffers");
        let finish_request = |job: &mut Job, request| into_buffer(job.wait(request));
        buffers = Some(match job.rank() {
            0 => {
                let (receive, send) =
                    (job.irecv(1, 0, receive_buffer), job.isend(1, 0, send_buffer));
                [finish_request(job, send)?, finish_request(job, receive)?]
            }
            1 => {
                let receive = job.irecv(0, 0, receive_buffer);
                let receive_buffer = finish_request(job, receive)?;
                let send = job.isend(0, 0, receive_buffer);
                [send_buffer, finish_request(job, send)?]
            }
            _ => [send_buffer, receive_buffer],
        });
        Ok(())
    })
}
