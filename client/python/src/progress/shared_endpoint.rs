//! Decides which thread polls the endpoint.
//!
//! A thread that waits for an operation polls by itself, so a blocking call involves no other thread.
//! Further waiting threads sleep until that *poller* completes an operation or leaves. The progress
//! thread polls while there is no poller.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use trunkline::raw::{Driver, ProcessMark, ProgressStep, ProgressThread, Sleeper};
use trunkline::{Endpoint, Error, Result};

use super::notifier::Notifier;
use super::table::{Operation, OperationTable, Outcome, Owners, Task};

struct EndpointState {
    /// `None` once it has closed.
    endpoint: Option<Endpoint>,
    table: OperationTable,
    /// Whether new operations are refused.
    is_closing: bool,
    /// Changes when a poller comes or leaves, which tells the progress thread that it is not needed.
    poller_epoch: u32,
}

fn build_closed_error() -> Error {
    Error::Aborted("it has been closed".into())
}

fn get_driver(endpoint: &mut Endpoint) -> &mut Driver {
    // SAFETY: the table uses an operation's id only until it has collected the result.
    unsafe { endpoint.raw() }
}

impl EndpointState {
    /// Ends the operations that are complete, without polling.
    fn dispatch(&mut self) {
        let Some(endpoint) = &mut self.endpoint else { return };
        self.table.dispatch(get_driver(endpoint));
        if self.table.is_abort_due() {
            endpoint.abort("a collective timed out");
            self.table.clear_abort_flag();
            self.table.dispatch(get_driver(endpoint));
        }
    }
}

struct SharedState {
    state: Mutex<EndpointState>,
    /// Notified when an operation has ended or the poller has left.
    state_changed: Condvar,
    /// The threads that are blocked in `lock`.
    contender_count: AtomicU32,
    /// Changed only under the lock.
    has_poller: AtomicBool,
    sleeper: Sleeper,
}

type StateGuard<'a> = MutexGuard<'a, EndpointState>;

impl SharedState {
    fn lock(&self) -> StateGuard<'_> {
        self.state.try_lock().unwrap_or_else(|| {
            self.contender_count.fetch_add(1, Relaxed);
            let state = self.state.lock();
            self.contender_count.fetch_sub(1, Relaxed);
            state
        })
    }

    /// Polls until `is_done`, or until another thread needs the lock. Otherwise it returns the
    /// timeout for a sleep.
    fn poll(&self, state: &mut StateGuard<'_>, is_done: impl Fn() -> bool) -> Option<Duration> {
        let EndpointState { endpoint, table, .. } = &mut **state;
        let mut has_woken_waiters = false;
        let should_stop = |driver: &mut Driver| {
            table.dispatch(driver);
            has_woken_waiters = table.take_completion_flag() && self.state_changed.notify_all() > 0;
            let should_stop = is_done()
                || has_woken_waiters
                || table.is_abort_due()
                || self.contender_count.load(Relaxed) > 0;
            if should_stop {
                // The end of a wait disarms the wake flag, on which another thread may be sleeping.
                self.sleeper.wake();
            }
            should_stop
        };
        // SAFETY: as in `get_driver`.
        let timeout = unsafe { endpoint.as_mut()?.poll_raw_until(should_stop) };
        if table.is_abort_due() {
            state.dispatch();
            self.state_changed.notify_all();
        }
        if timeout.is_none() && (has_woken_waiters || self.contender_count.load(Relaxed) > 0) {
            MutexGuard::unlocked_fair(state, std::thread::yield_now);
        }
        timeout.map(|timeout| state.table.limit_sleep(timeout))
    }

    fn run_progress_step(&self, last_poller_epoch: &mut u32) -> ProgressStep {
        let mut state = match self.state.try_lock() {
            Some(state) => state,
            None if self.has_poller.load(Relaxed) => return ProgressStep::Standby,
            None => self.lock(),
        };
        let epoch = state.poller_epoch;
        let has_new_poller = std::mem::replace(last_poller_epoch, epoch) != epoch;
        if state.endpoint.is_none() {
            ProgressStep::Exit
        } else if self.has_poller.load(Relaxed) && !has_new_poller {
            self.state_changed.wait(&mut state);
            ProgressStep::Polled(None)
        } else if self.has_poller.load(Relaxed)
            || has_new_poller && !state.table.has_background_operations()
        {
            ProgressStep::Standby
        } else {
            ProgressStep::Polled(self.poll(&mut state, || false))
        }
    }
}

/// Dropping it aborts the endpoint, unless that has been closed.
pub(crate) struct SharedEndpoint {
    /// A forked child never touches or drops it, as other threads may have held its locks.
    shared: ManuallyDrop<Arc<SharedState>>,
    /// `None` only during the drop.
    thread: Option<ProgressThread>,
    process: ProcessMark,
}

impl SharedEndpoint {
    pub(crate) fn new(mut endpoint: Endpoint) -> std::io::Result<Self> {
        let sleeper = get_driver(&mut endpoint).create_sleeper();
        let state = EndpointState {
            endpoint: Some(endpoint),
            table: OperationTable::default(),
            is_closing: false,
            poller_epoch: 0,
        };
        let shared = Arc::new(SharedState {
            state: Mutex::new(state),
            state_changed: Condvar::new(),
            contender_count: AtomicU32::new(0),
            has_poller: AtomicBool::new(false),
            sleeper: sleeper.clone(),
        });
        let (process, thread_shared, mut last_poller_epoch) =
            (ProcessMark::new()?, shared.clone(), 0);
        let run_step = move || thread_shared.run_progress_step(&mut last_poller_epoch);
        let thread = Some(ProgressThread::spawn(sleeper, run_step)?);
        Ok(Self { shared: ManuallyDrop::new(shared), thread, process })
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// Calls `action` under the lock, and then lets the other threads see what it has changed.
    fn update<T>(&self, action: impl FnOnce(&mut EndpointState) -> Result<T>) -> Result<T> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        let mut state = self.shared.lock();
        let result = action(&mut state);
        state.dispatch();
        if state.table.take_completion_flag() {
            self.shared.state_changed.notify_all();
        }
        drop(state);
        self.shared.sleeper.wake();
        result
    }

    fn update_open<T>(
        &self,
        action: impl FnOnce(&mut Endpoint, &mut OperationTable) -> Result<T>,
    ) -> Result<T> {
        self.update(|EndpointState { endpoint, table, is_closing, .. }| {
            action(
                endpoint.as_mut().filter(|_| !*is_closing).ok_or_else(build_closed_error)?,
                table,
            )
        })
    }

    /// Makes a call that starts no operation.
    pub(crate) fn with_endpoint<T>(
        &self,
        action: impl FnOnce(&mut Endpoint) -> Result<T>,
    ) -> Result<T> {
        self.update_open(|endpoint, _| action(endpoint))
    }

    pub(crate) fn with_driver<T>(
        &self,
        action: impl FnOnce(&mut Driver) -> Result<T>,
    ) -> Result<T> {
        self.with_endpoint(|endpoint| action(get_driver(endpoint)))
    }

    /// Starts an operation, which holds `owners` until it ends, and is cancelled at `deadline`.
    pub(crate) fn start(
        &self,
        owners: Owners,
        deadline: Option<Instant>,
        start: impl FnOnce(&mut Driver) -> Result<Task>,
    ) -> Result<Arc<Operation>> {
        self.update_open(|endpoint, table| {
            let driver = get_driver(endpoint);
            start(driver).map(|task| table.insert(driver, task, owners, deadline))
        })
    }

    /// Like [`start`](Self::start), but at `deadline` the endpoint is aborted.
    pub(crate) fn start_collective(
        &self,
        owners: Owners,
        deadline: Option<Instant>,
        collective: trunkline::Collective<Outcome>,
    ) -> Result<Arc<Operation>> {
        self.update_open(|endpoint, table| {
            let task = Task::Collective(endpoint.start_collective(collective));
            Ok(table.insert(get_driver(endpoint), task, owners, deadline))
        })
    }

    /// Has the progress thread advance `operation` now, and report its end to any `listener`.
    pub(crate) fn move_to_background(
        &self,
        operation: &Operation,
        listener: Option<(Arc<Notifier>, u64)>,
    ) -> Result<()> {
        self.update(|state| {
            state.table.move_to_background(operation, listener);
            Ok(())
        })?;
        if operation.get_result().is_none() {
            self.wake_progress_thread();
        }
        Ok(())
    }

    /// Starts to cancel `operation`, and returns whether that is possible.
    pub(crate) fn cancel(&self, operation: &Operation) -> Result<bool> {
        let is_cancellable = self.update(|EndpointState { endpoint, table, .. }| {
            Ok(endpoint
                .as_mut()
                .is_none_or(|endpoint| table.cancel(get_driver(endpoint), operation)))
        })?;
        self.move_to_background(operation, None).map(|()| is_cancellable)
    }

    fn wake_progress_thread(&self) {
        self.thread.iter().for_each(ProgressThread::wake);
    }

    /// Waits until `operation` has a result, or until `deadline`. Returns whether it has one.
    pub(crate) fn wait(&self, operation: &Operation, deadline: Instant) -> bool {
        let is_over = || operation.get_result().is_some() || Instant::now() >= deadline;
        if operation.get_result().is_some() {
            return true;
        }
        let (shared, mut state) = (&**self.shared, self.shared.lock());
        while shared.has_poller.load(Relaxed) {
            if is_over() {
                return operation.get_result().is_some();
            }
            shared.state_changed.wait_until(&mut state, deadline);
        }
        shared.has_poller.store(true, Relaxed);
        state.poller_epoch = state.poller_epoch.wrapping_add(1);
        // A sleeping progress thread moves to standby.
        shared.sleeper.wake();
        if let Some(endpoint) = &mut state.endpoint {
            get_driver(endpoint).backoff_mut().reset();
            if Instant::now() >= deadline {
                endpoint.progress();
            }
        }
        loop {
            if let Some(timeout) = shared.poll(&mut state, is_over) {
                let timeout = timeout.min(deadline.saturating_duration_since(Instant::now()));
                MutexGuard::unlocked(&mut state, || shared.sleeper.sleep(timeout));
            } else if is_over() {
                break;
            }
        }
        shared.has_poller.store(false, Relaxed);
        state.poller_epoch = state.poller_epoch.wrapping_add(1);
        shared.state_changed.notify_all();
        let needs_progress_thread = state.table.has_background_operations();
        drop(state);
        if needs_progress_thread {
            self.wake_progress_thread();
        }
        operation.get_result().is_some()
    }

    /// Refuses new operations. Returns one that ends when all collectives and sends have, or
    /// `None` if another call has started to close.
    pub(crate) fn start_close(&self) -> Option<Arc<Operation>> {
        let start = |state: &mut EndpointState| {
            let is_first_call = !std::mem::replace(&mut state.is_closing, true);
            let endpoint =
                state.endpoint.as_mut().filter(|_| is_first_call).ok_or_else(build_closed_error)?;
            Ok(state.table.insert(
                get_driver(endpoint),
                Task::Close { has_started: false },
                Owners::default(),
                None,
            ))
        };
        self.update(start).ok()
    }

    /// Drops the endpoint, after an abort with `abort_reason` if there is one. `timeout` limits the
    /// wait for messages that are still undelivered.
    pub(crate) fn finish_close(&self, abort_reason: Option<&str>, timeout: Duration) -> Result<()> {
        let result = self.update(|state| {
            state.is_closing = true;
            if let Some((endpoint, reason)) = state.endpoint.as_mut().zip(abort_reason) {
                endpoint.abort(reason);
            }
            state.dispatch();
            let result =
                state.endpoint.take().map_or(Ok(()), |endpoint| endpoint.close_timeout(timeout));
            state.table.fail_all(&build_closed_error());
            result
        });
        if !self.is_inherited() {
            self.wake_progress_thread();
        }
        result
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let _ = self.finish_close(Some("it was dropped"), Duration::ZERO);
            self.thread.take().into_iter().for_each(ProgressThread::stop);
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.shared) };
        }
    }
}
