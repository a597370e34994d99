//! Pins threads to cores, and times two that work together.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::ensure;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use trunkline_tests::method::measure_seconds_per_step;

/// The cores in this process's affinity mask at start-up.
pub static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let allowed_cores = sched_getaffinity(None).expect("a thread can read its own affinity");
    (0..CpuSet::MAX_CPU).filter(|core| allowed_cores.is_set(*core)).collect()
});

/// Pins this thread, and the threads and processes that it spawns, as `trunkline run --bind` pins
/// `rank`.
pub fn pin_to_core(rank: usize) {
    let mut set = CpuSet::new();
    set.set(CORES[rank % CORES.len()]);
    sched_setaffinity(None, &set).expect("the core is allowed");
}

/// The seconds in which `first` and `second`, each on its own core, take one step.
pub fn measure_thread_pair(
    mut first: impl FnMut(),
    mut second: impl FnMut() + Send,
) -> anyhow::Result<f64> {
    ensure!(CORES.len() >= 2, "this limit needs two cores, not {}", CORES.len());
    measure_seconds_per_step(|step_count| {
        let is_ready = AtomicBool::new(false);
        // The new thread starts on the second core, and this one leaves it.
        pin_to_core(1);
        std::thread::scope(|threads| {
            let second_thread = threads.spawn(|| {
                is_ready.store(true, Relaxed);
                (0..step_count).for_each(|_| second());
                Instant::now()
            });
            pin_to_core(0);
            while !is_ready.load(Relaxed) {
                std::hint::spin_loop();
            }
            let start = Instant::now();
            (0..step_count).for_each(|_| first());
            let end = Instant::now().max(second_thread.join().expect("the second thread panicked"));
            Ok((end - start).as_secs_f64())
        })
    })
}
