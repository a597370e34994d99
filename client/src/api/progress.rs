//! Progress on another thread than the caller's.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use trunkline_proto::backoff::BackoffStep;

use crate::driver::{Driver, Sleeper};
use crate::{Endpoint, Error, Result};

/// Stops the thread of [`Endpoint::progress_during`], however the closure ends.
struct StopGuard<'a>(&'a AtomicBool, &'a Sleeper);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
        self.1.wake();
    }
}

impl Endpoint {
    /// Runs `compute`, while another thread serves windows on the heap and advances requests and
    /// collectives.
    ///
    /// ```
    /// # let service = trunkline_server::Service::private()?;
    /// # let mut job = trunkline::Job::alone(service.socket())?;
    /// let mut window = job.expose_mut(vec![0u64; 1024])?;
    /// job.progress_during(|| window.write(0, &[(1..=20).product::<u64>()]))??;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn progress_during<T>(&mut self, compute: impl FnOnce() -> T) -> Result<T> {
        self.driver.check_usable()?;
        let (is_stopped, sleeper) = (AtomicBool::new(false), self.driver.create_sleeper());
        let make_progress = || {
            while let Some(timeout) = self.poll_until(|_| is_stopped.load(SeqCst)) {
                // The wake flag is armed now, so a later stop ends the sleep.
                if !is_stopped.load(SeqCst) {
                    sleeper.sleep(timeout);
                }
            }
        };
        std::thread::scope(|scope| {
            let _guard = StopGuard(&is_stopped, &sleeper);
            let builder = std::thread::Builder::new().name("trunkline".into());
            builder.spawn_scoped(scope, make_progress).map_err(Error::system("start a thread"))?;
            Ok(compute())
        })
    }

    /// Makes progress until `is_done`, and returns `None`; or until the thread should sleep, and
    /// returns the timeout for [`Sleeper::sleep`]. A thread can thus release a lock while it sleeps.
    /// Reset the driver's backoff before a new wait.
    pub(crate) fn poll_until(
        &mut self,
        mut is_done: impl FnMut(&mut Driver) -> bool,
    ) -> Option<Duration> {
        let Self { driver, collectives, .. } = self;
        let mut advance = |driver: &mut Driver| {
            collectives.advance(driver);
            is_done(driver)
        };
        driver.run_as_waiter(|driver| {
            while !advance(driver) {
                let backoff_step = loop {
                    if driver.poll() {
                        driver.backoff_mut().reset();
                        break BackoffStep::Yielded;
                    }
                    if driver.yield_to_engines(1) {
                        break BackoffStep::Yielded;
                    }
                    match driver.backoff_mut().wait_step() {
                        BackoffStep::Spun => {}
                        backoff_step => break backoff_step,
                    }
                };
                if backoff_step == BackoffStep::Sleep {
                    match driver.prepare_sleep() {
                        Some(timeout) => return Some(timeout),
                        None => driver.backoff_mut().reset(),
                    }
                }
            }
            driver.finish_wait();
            None
        })
    }

    /// [`poll_until`](Self::poll_until) for libraries that manage buffers themselves.
    ///
    /// # Safety
    /// As for [`raw`](Self::raw).
    #[doc(hidden)]
    #[allow(unsafe_code, reason = "it is an entry to the foreign interface")]
    pub unsafe fn poll_raw_until(
        &mut self,
        is_done: impl FnMut(&mut Driver) -> bool,
    ) -> Option<Duration> {
        self.poll_until(is_done)
    }
}
