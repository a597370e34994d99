//! The thread that makes progress on an endpoint while no caller does.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::waiter::Sleeper;
use crate::sys::LibraryThread;

/// How often the thread checks whether callers have stopped polling.
const STANDBY_INTERVAL: Duration = Duration::from_millis(3);

/// What a [`ProgressThread`] does before it calls its step function again.
#[derive(Debug, Clone, Copy)]
pub enum ProgressStep {
    /// Callers are polling, so it pauses without arming the wake flag. Otherwise each message would
    /// cost its sender a system call.
    Standby,
    /// It sleeps, if this is a timeout from [`prepare_sleep`](crate::raw::Driver::prepare_sleep).
    Polled(Option<Duration>),
    /// It exits.
    Exit,
}

/// A thread that serves one endpoint. It receives no signals.
pub struct ProgressThread {
    thread: LibraryThread,
    sleeper: Sleeper,
    is_stopped: Arc<AtomicBool>,
}

impl ProgressThread {
    /// Calls `run_step` repeatedly. That locks the endpoint of `sleeper`, and may poll it.
    pub fn spawn(
        sleeper: Sleeper,
        mut run_step: impl FnMut() -> ProgressStep + Send + 'static,
    ) -> io::Result<Self> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (thread_sleeper, is_thread_stopped) = (sleeper.clone(), is_stopped.clone());
        let thread = LibraryThread::spawn(move || {
            loop {
                match run_step() {
                    // After the step, which arms the wake flag, so that no stop is missed.
                    _ if is_thread_stopped.load(SeqCst) => return,
                    ProgressStep::Standby => std::thread::park_timeout(STANDBY_INTERVAL),
                    ProgressStep::Polled(Some(timeout)) => thread_sleeper.sleep(timeout),
                    ProgressStep::Polled(None) => {}
                    ProgressStep::Exit => return,
                }
            }
        })?;
        Ok(Self { thread, sleeper, is_stopped })
    }

    /// Makes the thread run its next step now.
    pub fn wake(&self) {
        self.thread.unpark();
        self.sleeper.wake();
    }

    /// Like [`wake`](Self::wake), but leaves a thread in standby alone.
    pub(crate) fn interrupt_sleep(&self) {
        self.sleeper.wake();
    }

    /// Ends the thread, and waits for it unless it is the caller. The caller must not hold the
    /// endpoint's lock.
    pub fn stop(self) {
        if !self.thread.is_inherited() {
            self.is_stopped.store(true, SeqCst);
            self.wake();
        }
        self.thread.join();
    }
}
