//! The limits of shared memory.

#![allow(clippy::missing_spin_loop, reason = "a pause would add to the limit")]

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use anyhow::ensure;
use trunkline_tests::method::{FILL_BYTE, Figure, get_window_size};

use crate::cores::measure_thread_pair;
use crate::pages::map_huge_pages;

const PIPELINE_SLOTS: usize = 8;
/// The fastest of these chunk sizes gives the limit.
const PIPELINE_CHUNK_BYTES: [usize; 2] = [32 << 10, 256 << 10];

/// Two cache lines, as processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// Half a ping-pong of one word, in a cache line that both cores write.
pub fn measure_cache_line(bytes: usize) -> anyhow::Result<Figure> {
    ensure!(bytes <= size_of::<u64>(), "the message is one word, not {bytes} bytes");
    let line = CachePadded(AtomicU64::new(0));
    let build_step = |mut expected: u64| {
        let word = &line.0;
        move || {
            while word.load(Acquire) != expected {}
            word.store(expected + 1, Release);
            expected += 2;
        }
    };
    let (mut first, mut second) = (CachePadded(build_step(0)), CachePadded(build_step(1)));
    #[expect(clippy::needless_borrows_for_generic_args, reason = "each must stay in its own line")]
    Ok(Figure::from_seconds(measure_thread_pair(&mut first.0, &mut second.0)? / 2.0))
}

/// Each core copies half of every message, straight to its target, in huge pages.
pub fn measure_copy(bytes: usize) -> anyhow::Result<Figure> {
    let len = get_window_size(bytes) * bytes;
    let (source, mut target) = (map_huge_pages(len)?, map_huge_pages(len)?);
    let (mut first_halves, mut second_halves) = (Vec::new(), Vec::new());
    for (from, to) in source[..len].chunks(bytes).zip(target.chunks_mut(bytes)) {
        let (from, to) = (from.split_at(bytes / 2), to.split_at_mut(bytes / 2));
        first_halves.push((from.0, to.0));
        second_halves.push((from.1, to.1));
    }
    let copy_all = |halves: &mut [(&[u8], &mut [u8])]| {
        black_box(halves).iter_mut().for_each(|(from, to)| to.copy_from_slice(from));
    };
    Ok(Figure::from_window_time(
        1,
        bytes,
        measure_thread_pair(|| copy_all(&mut first_halves), || copy_all(&mut second_halves))?,
    ))
}

/// One core copies from the heap into a ring of chunks, while the other copies out of it.
pub fn measure_pipeline(bytes: usize) -> anyhow::Result<Figure> {
    let len = get_window_size(bytes) * bytes;
    let (source, mut target) = (vec![FILL_BYTE; len], vec![!FILL_BYTE; len]);
    let mut min_seconds = f64::INFINITY;
    for chunk_bytes in PIPELINE_CHUNK_BYTES {
        // The counters give each slot to one core at a time, so these locks are never contended.
        let slots =
            [(); PIPELINE_SLOTS].map(|()| CachePadded(Mutex::new(vec![FILL_BYTE; chunk_bytes])));
        let slot = |count: usize| {
            slots[count % PIPELINE_SLOTS].0.lock().expect("the lock is not poisoned")
        };
        let [write_position, read_position]: &[CachePadded<AtomicUsize>; 2] = &Default::default();
        let write_all = || {
            for chunk in source.chunks(bytes).flat_map(|message| message.chunks(chunk_bytes)) {
                let count = write_position.0.load(Acquire);
                while count - read_position.0.load(Acquire) == PIPELINE_SLOTS {}
                slot(count)[..chunk.len()].copy_from_slice(chunk);
                write_position.0.store(count + 1, Release);
            }
        };
        let read_all = || {
            for chunk in
                target.chunks_mut(bytes).flat_map(|message| message.chunks_mut(chunk_bytes))
            {
                let count = read_position.0.load(Acquire);
                while write_position.0.load(Acquire) == count {}
                chunk.copy_from_slice(&slot(count)[..chunk.len()]);
                read_position.0.store(count + 1, Release);
            }
        };
        min_seconds = min_seconds.min(measure_thread_pair(write_all, read_all)?);
    }
    ensure!(source == target, "the pipeline lost bytes");
    Ok(Figure::from_window_time(1, bytes, min_seconds))
}
