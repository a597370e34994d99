//! Waits that release the GIL, and still let Python handle signals such as Ctrl-C.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use trunkline::raw::LibraryThread;

use crate::error::{build_invalid_error, convert_error};

const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The time at which `timeout` seconds from now have passed, unless that is never.
pub(crate) fn compute_deadline(py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Instant>> {
    match timeout {
        None => Ok(None),
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds)
            .ok()
            .and_then(|timeout| Instant::now().checked_add(timeout))),
        Some(seconds) => {
            Err(build_invalid_error(py, format!("timeout is {seconds}, but must be at least 0")))
        }
    }
}

/// Repeats `wait` until it returns a value, or `deadline` has passed. Each call gets the time at
/// which it must return.
pub(crate) fn wait_interruptibly<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    mut wait: impl FnMut(Instant) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    loop {
        let check_time = Instant::now() + SIGNAL_CHECK_INTERVAL;
        let end_time = deadline.map_or(check_time, |deadline| deadline.min(check_time));
        let output = py.detach(|| wait(end_time));
        if output.is_some() || Some(end_time) == deadline {
            return Ok(output);
        }
        py.check_signals()?;
    }
}

/// Runs the blocking `call` on a thread of its own, which continues if a signal handler raises.
pub(crate) fn run_interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> trunkline::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = channel();
    LibraryThread::spawn(move || drop(sender.send(call())))?;
    let output = wait_interruptibly(py, None, move |end_time| {
        match receiver.recv_timeout(end_time.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Timeout) => None,
            result => Some(result.expect("a blocking call does not panic")),
        }
    })?;
    output.expect("the wait has no deadline").map_err(|error| convert_error(py, error))
}
