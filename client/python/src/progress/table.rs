//! The operations in progress on an endpoint, with the objects that own their buffers and their
//! timers.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::{Py, PyAny};
use slab::Slab;
use trunkline::raw::{CANCEL_GRACE_PERIOD, Driver, Started, WindowId};
use trunkline::{Departure, Error, Group, RecvTag, Result, Running, Source, Status};

use super::notifier::Notifier;

/// The objects that keep an operation's buffers valid.
pub(crate) type Owners = [Option<Py<PyAny>>; 2];

/// The result of a successful operation.
pub(crate) enum Outcome {
    Nothing,
    Status(Status),
    Message(Status, Vec<u8>),
    Departure(Departure),
    Group(Group),
}

type Condition = Box<dyn FnMut(&mut Driver) -> Option<Result<Outcome>> + Send>;

/// What an operation that has just been started waits for.
pub(crate) enum Task {
    /// A send, a receive or a one-sided access.
    Transfer(Started),
    Revocation(Started, WindowId),
    Collective(Running<Outcome>),
    /// A function that returns the result once there is one.
    Condition(Condition),
    /// The end of all collectives, and then of all sends.
    Close {
        has_started: bool,
    },
}

/// An operation, as its request sees it.
pub(crate) struct Operation {
    /// Its key in the table, until it has a result.
    key: usize,
    result: OnceLock<Result<Outcome>>,
}

impl Operation {
    pub(crate) fn get_result(&self) -> Option<&Result<Outcome>> {
        self.result.get()
    }
}

struct Entry {
    operation: Arc<Operation>,
    task: Task,
    owners: Owners,
    /// Its timeout, or after a cancellation the end of the grace period.
    timer: Option<Instant>,
    /// Why it has been cancelled.
    cancellation: Option<Error>,
    listeners: Vec<(Arc<Notifier>, u64)>,
    is_background: bool,
}

#[derive(Default)]
pub(super) struct OperationTable {
    entries: Slab<Entry>,
    /// In the order in which they end.
    collective_keys: VecDeque<usize>,
    /// The tasks that no completion announces, in the order in which they were started.
    polled_keys: Vec<usize>,
    timers: BTreeSet<(Instant, usize)>,
    /// The operations that must progress while no caller waits.
    background_count: usize,
    /// Whether an operation has ended since `take_completion_flag`.
    has_completions: bool,
    /// Whether a collective has timed out, which only an abort of the endpoint can end.
    is_abort_due: bool,
}

impl OperationTable {
    pub(super) fn insert(
        &mut self,
        driver: &mut Driver,
        task: Task,
        owners: Owners,
        deadline: Option<Instant>,
    ) -> Arc<Operation> {
        let key = self.entries.vacant_key();
        let operation = Arc::new(Operation { key, result: OnceLock::new() });
        match task {
            Task::Transfer(Started::Done(status)) | Task::Revocation(Started::Done(status), _) => {
                operation.result.get_or_init(|| Ok(Outcome::Status(status)));
                return operation;
            }
            Task::Transfer(Started::Pending(id)) | Task::Revocation(Started::Pending(id), _) => {
                driver.report_completion(id, [key as u64, 0, 0, 0]);
            }
            Task::Collective(_) => self.collective_keys.push_back(key),
            Task::Condition(_) | Task::Close { .. } => self.polled_keys.push(key),
        }
        self.entries.insert(Entry {
            operation: operation.clone(),
            task,
            owners,
            timer: None,
            cancellation: None,
            listeners: Vec::new(),
            is_background: false,
        });
        self.set_timer(key, deadline);
        operation
    }

    pub(super) fn has_background_operations(&self) -> bool {
        self.background_count > 0
    }

    pub(super) fn take_completion_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_completions)
    }

    pub(super) fn is_abort_due(&self) -> bool {
        self.is_abort_due
    }

    pub(super) fn clear_abort_flag(&mut self) {
        self.is_abort_due = false;
    }

    /// `timeout`, or less if a timer expires earlier.
    pub(super) fn limit_sleep(&self, timeout: Duration) -> Duration {
        let get_remaining =
            |&(expiry, _): &(Instant, _)| expiry.saturating_duration_since(Instant::now());
        self.timers.first().map_or(timeout, |timer| timeout.min(get_remaining(timer)))
    }

    /// Marks `operation` as one for the progress thread, and adds a `listener` for its end.
    pub(super) fn move_to_background(
        &mut self,
        operation: &Operation,
        listener: Option<(Arc<Notifier>, u64)>,
    ) {
        if operation.get_result().is_some() {
            return listener.into_iter().for_each(|(notifier, token)| notifier.push_token(token));
        }
        let entry = &mut self.entries[operation.key];
        entry.listeners.extend(listener);
        self.background_count += usize::from(!std::mem::replace(&mut entry.is_background, true));
    }

    /// Starts to cancel `operation`. Returns false if it is a collective, which cannot be.
    pub(super) fn cancel(&mut self, driver: &mut Driver, operation: &Operation) -> bool {
        if operation.get_result().is_some() {
            return true;
        }
        let entry = &self.entries[operation.key];
        let is_collective = matches!(entry.task, Task::Collective(_));
        if !is_collective && entry.cancellation.is_none() {
            self.advance_cancellation(driver, operation.key, Error::Cancelled);
        }
        !is_collective
    }

    /// Ends the operations that are complete, and handles expired timers.
    pub(super) fn dispatch(&mut self, driver: &mut Driver) {
        if !self.polled_keys.is_empty() {
            self.collect_results(driver);
            for key in self.polled_keys.clone() {
                self.poll_entry(driver, key);
            }
        }
        if driver.is_alone() {
            for (_, entry) in &self.entries {
                if let Task::Transfer(Started::Pending(id)) = entry.task {
                    driver.fail_unmatchable_receive(id);
                }
            }
        }
        self.collect_results(driver);
        while let Some(&(expiry, key)) = self.timers.first()
            && expiry <= Instant::now()
        {
            self.advance_cancellation(driver, key, Error::TimedOut);
            self.collect_results(driver);
        }
    }

    fn collect_results(&mut self, driver: &mut Driver) {
        while let Some(completion) = driver.next_completion() {
            let payload = driver.take_unsized_buffer(completion.id);
            let build_outcome = |status| match payload {
                Some(payload) => Outcome::Message(status, payload),
                None => Outcome::Status(status),
            };
            self.finish(completion.user_data[0] as usize, completion.result.map(build_outcome));
        }
        while let Some(&key) = self.collective_keys.front()
            && let Task::Collective(running) = &self.entries[key].task
            && let Some(result) = running.try_take_result()
        {
            self.collective_keys.pop_front();
            self.finish(key, result);
        }
    }

    fn poll_entry(&mut self, driver: &mut Driver, key: usize) {
        let entry = &mut self.entries[key];
        let result = match entry.task {
            Task::Condition(ref mut condition) => condition(driver),
            Task::Close { ref mut has_started } => {
                if self.collective_keys.is_empty() && !std::mem::replace(has_started, true) {
                    driver.start_close();
                }
                driver.is_closed().then_some(Ok(Outcome::Nothing))
            }
            _ => unreachable!("no other task is polled"),
        };
        if let Some(result) = result {
            self.finish(key, result);
        }
    }

    /// Takes the first step to cancel an operation, or the second if its grace period has ended.
    fn advance_cancellation(&mut self, driver: &mut Driver, key: usize, cause: Error) {
        self.set_timer(key, None);
        let entry = &mut self.entries[key];
        let is_first_step = entry.cancellation.is_none();
        entry.cancellation.get_or_insert(cause);
        match entry.task {
            Task::Transfer(Started::Pending(id)) if is_first_step => {
                driver.start_cancel(id);
                self.set_timer(key, Some(Instant::now() + CANCEL_GRACE_PERIOD));
            }
            Task::Transfer(Started::Pending(id)) => {
                if driver.force_cancel(id) {
                    self.finish(key, Err(Error::Cancelled));
                }
            }
            Task::Revocation(_, window) => driver.detach_revoked_window(window),
            Task::Collective(_) => self.is_abort_due = true,
            _ => self.finish(key, Err(Error::Cancelled)),
        }
    }

    fn set_timer(&mut self, key: usize, expiry: Option<Instant>) {
        if let Some(previous) = std::mem::replace(&mut self.entries[key].timer, expiry) {
            self.timers.remove(&(previous, key));
        }
        self.timers.extend(expiry.map(|expiry| (expiry, key)));
    }

    fn finish(&mut self, key: usize, result: Result<Outcome>) {
        self.set_timer(key, None);
        let entry = self.entries.remove(key);
        if matches!(entry.task, Task::Condition(_) | Task::Close { .. }) {
            self.polled_keys.retain(|&other| other != key);
        }
        let result = match (result, entry.cancellation) {
            (Err(Error::Cancelled | Error::Aborted(_)), Some(cause)) => Err(cause),
            (result, _) => result,
        };
        // Whoever sees the result may resize the buffers at once.
        drop(entry.owners);
        entry.operation.result.get_or_init(|| result);
        entry.listeners.into_iter().for_each(|(notifier, token)| notifier.push_token(token));
        self.background_count -= usize::from(entry.is_background);
        self.has_completions = true;
    }

    /// Fails all operations, after the endpoint has been dropped.
    pub(super) fn fail_all(&mut self, error: &Error) {
        self.collective_keys.clear();
        for key in self.entries.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.finish(key, Err(error.clone()));
        }
    }
}

impl Task {
    pub(crate) fn from_condition(
        condition: impl FnMut(&mut Driver) -> Option<Result<Outcome>> + Send + 'static,
    ) -> Self {
        Self::Condition(Box::new(condition))
    }

    /// Waits for a matching message, and describes it.
    pub(crate) fn for_probe(from: Source, tag: RecvTag) -> Self {
        Self::from_condition(move |driver| match driver.peek(from, tag).transpose() {
            None if from == Source::Any && driver.is_alone() => Some(Err(Error::Alone)),
            result => Some(result?.map(Outcome::Status)),
        })
    }
}
