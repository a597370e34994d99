//! Runs a blocking step for all of a handshake's paths at once.

use std::sync::mpsc;
use std::time::{Duration, Instant};

/// After the first success, the others get this long, and `DELAY_FACTOR` times what that took.
const STRAGGLER_DELAY: Duration = Duration::from_millis(500);
const DELAY_FACTOR: u32 = 4;
const STACK_BYTES: usize = 256 << 10;

/// Runs each of `tasks` on a thread, and returns their results in order. Unless it
/// `waits_for_all`, a task that takes much longer than the first success has no result.
pub fn run_tasks<E: Send + 'static>(
    mut tasks: Vec<impl FnOnce() -> Result<(), E> + Send + 'static>,
    waits_for_all: bool,
) -> Vec<Option<Result<(), E>>> {
    if tasks.len() == 1 {
        return vec![tasks.pop().map(|task| task())];
    }
    let (start, (sender, receiver)) = (Instant::now(), mpsc::channel());
    let mut results: Vec<_> = tasks.iter().map(|_| None).collect();
    for (index, task) in tasks.into_iter().enumerate() {
        let sender = sender.clone();
        let builder = std::thread::Builder::new().name("rdma-probe".into()).stack_size(STACK_BYTES);
        // A task that gets no thread has no result either.
        let _ = builder.spawn(move || drop(sender.send((index, task()))));
    }
    drop(sender);
    let mut deadline: Option<Instant> = None;
    while let Some((index, result)) = match deadline {
        Some(time) => receiver.recv_timeout(time.saturating_duration_since(Instant::now())).ok(),
        None => receiver.recv().ok(),
    } {
        if result.is_ok() && !waits_for_all {
            deadline
                .get_or_insert(Instant::now() + STRAGGLER_DELAY + DELAY_FACTOR * start.elapsed());
        }
        results[index] = Some(result);
    }
    results
}

#[test]
fn blocked_task_does_not_delay_the_others() {
    let (_sender, receiver) = mpsc::channel::<()>();
    let tasks = [(Some(receiver), Ok(())), (None, Err("failed")), (None, Ok(()))].map(
        |(receiver, result)| move || receiver.map_or(result, |it| it.recv().or(Err("closed"))),
    );
    assert_eq!(run_tasks(tasks.into(), false), [None, Some(Err("failed")), Some(Ok(()))]);
}
