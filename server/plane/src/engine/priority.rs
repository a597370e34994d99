//! Raises an engine's priority while it shares its CPU with many ranks.
//!
//! Within one cgroup the scheduler gives every runnable thread an equal share, and ranks that wait
//! by yielding stay runnable. An engine among 32 of them would do the work of all with 3% of the
//! CPU. So it takes the weight of all of them together, as a cgroup of its own would give it.

use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::gettid;

/// Up to this many ranks, an equal share is enough, and yields need equal weights.
const MAX_EQUAL_THREADS: u32 = 2;
/// The factor on a thread's weight for each step of its nice value.
const WEIGHT_PER_NICE_STEP: f32 = 1.25;

pub(super) struct EnginePriority {
    thread_count: u32,
    /// The nice value to return to, once it has been changed.
    initial_nice: Option<i32>,
}

impl EnginePriority {
    pub(super) fn new() -> Self {
        Self { thread_count: 1, initial_nice: None }
    }

    /// Sets the calling thread's priority for `thread_count` ranks on its CPU.
    #[inline]
    pub(super) fn match_threads(&mut self, thread_count: u32) {
        if thread_count != self.thread_count {
            self.thread_count = thread_count;
            self.update_nice_value();
        }
    }

    #[cold]
    fn update_nice_value(&mut self) {
        let thread = Some(gettid());
        let initial_nice =
            *self.initial_nice.get_or_insert_with(|| getpriority_process(thread).unwrap_or(0));
        // It needs CAP_SYS_NICE or RLIMIT_NICE, without which the engine is only slower.
        let _ = setpriority_process(thread, initial_nice - count_nice_steps(self.thread_count));
    }
}

fn count_nice_steps(thread_count: u32) -> i32 {
    match thread_count {
        ..=MAX_EQUAL_THREADS => 0,
        _ => (thread_count as f32).log(WEIGHT_PER_NICE_STEP) as i32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priority_rises_if_permitted_and_is_restored() {
        let read_nice = || getpriority_process(Some(gettid())).unwrap();
        let (initial_nice, mut priority) = (read_nice(), EnginePriority::new());
        let is_permitted = setpriority_process(Some(gettid()), initial_nice - 6).is_ok();
        setpriority_process(Some(gettid()), initial_nice).unwrap();
        priority.match_threads(4);
        assert_eq!(
            read_nice(),
            if is_permitted { (initial_nice - 6).max(-20) } else { initial_nice }
        );
        priority.match_threads(1);
        assert_eq!(read_nice(), initial_nice);
    }

    #[test]
    fn weight_matches_many_threads_and_is_unchanged_for_few() {
        assert_eq!([1, 2, 4, 32, 255].map(count_nice_steps), [0, 0, 6, 15, 24]);
    }
}
