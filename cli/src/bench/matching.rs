//! The workloads that match many one-word messages in reverse order. A message's tag is its index,
//! and `sync_tag` synchronizes ranks 0 and 1.

use trunkline::{Job, Result};

use super::method::Figure;
use super::rank::{Benchmark, ensure_two_ranks};

pub fn measure_posted(bench: &mut Benchmark, count: usize) -> anyhow::Result<Figure> {
    let sync_tag = count as u64;
    let send = |job: &mut Job, words: &mut [[u64; 1]]| {
        job.recv::<u8>(1, sync_tag, &mut [])?;
        words.iter().enumerate().rev().try_for_each(|(tag, word)| job.send(1, tag as u64, word))
    };
    measure_per_message(bench, count, send, |job, words| {
        job.scope(|scope| {
            words
                .iter_mut()
                .zip(0..sync_tag)
                .try_for_each(|(word, tag)| scope.recv(0, tag, word).map(drop))?;
            scope.send::<u8>(0, sync_tag, &[]).map(drop)
        })
    })
}

pub fn measure_unexpected(bench: &mut Benchmark, count: usize) -> anyhow::Result<Figure> {
    let sync_tag = count as u64;
    let send = |job: &mut Job, words: &mut [[u64; 1]]| {
        job.scope(|scope| {
            words
                .iter()
                .zip(0..sync_tag)
                .try_for_each(|(word, tag)| scope.send(1, tag, word).map(drop))?;
            scope.send::<u8>(1, sync_tag, &[]).map(drop)
        })?;
        job.recv::<u8>(1, sync_tag, &mut []).map(drop)
    };
    measure_per_message(bench, count, send, |job, words| {
        job.recv::<u8>(0, sync_tag, &mut [])?;
        for (tag, word) in words.iter_mut().enumerate().rev() {
            job.recv(0, tag as u64, word)?;
        }
        job.send::<u8>(0, sync_tag, &[])
    })
}

fn measure_per_message(
    bench: &mut Benchmark,
    count: usize,
    send: impl Fn(&mut Job, &mut [[u64; 1]]) -> Result<()>,
    receive: impl Fn(&mut Job, &mut [[u64; 1]]) -> Result<()>,
) -> anyhow::Result<Figure> {
    ensure_two_ranks(bench.job.size())?;
    let mut words = vec![[1]; count];
    let seconds = bench.measure_seconds(|job| match job.rank() {
        0 => send(job, &mut words),
        1 => receive(job, &mut words),
        _ => Ok(()),
    })?;
    Ok(Figure::from_seconds(seconds / count as f64))
}
