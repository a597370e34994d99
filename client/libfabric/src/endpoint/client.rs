//! An endpoint's attachment to its job, and the state that polling and sleeping threads share.

use std::time::Duration;

use trunkline::raw::{Driver, Sleeper};
use trunkline::{Address, Error, launcher};

use crate::error::{ErrorCode, Result, print_diagnostic};
use crate::sys::{get_blocking_call, get_driver};

/// Counting the node's ranks is too slow for every poll.
const POLLS_PER_RANK_COUNT_REFRESH: u32 = 128;

pub struct Client {
    endpoint: trunkline::Endpoint,
    /// Whether an operation has started or advanced since the last [`take_progress`](Self::take_progress).
    has_progress: bool,
    has_sleepers: bool,
    has_printed_error: bool,
    ranks_per_cpu: u32,
    polls_until_refresh: u32,
}

impl Client {
    /// Attaches to the job of this process's launch.
    pub fn open() -> Result<Self> {
        let mut endpoint = trunkline::Endpoint::open(&launcher::get_job_label())
            .inspect_err(|error| print_diagnostic(error))
            .map_err(|error| ErrorCode::from(&error))?;
        get_driver(&mut endpoint).set_blocking_call_source(get_blocking_call);
        Ok(Self {
            endpoint,
            has_progress: true,
            has_sleepers: false,
            has_printed_error: false,
            ranks_per_cpu: 0,
            polls_until_refresh: 0,
        })
    }

    #[inline]
    pub fn driver(&mut self) -> &mut Driver {
        get_driver(&mut self.endpoint)
    }

    pub fn address(&self) -> Address {
        self.endpoint.address()
    }

    /// Resets the idle policy, and wakes the threads that sleep on this endpoint.
    #[inline]
    pub fn mark_progress(&mut self) {
        self.has_progress = true;
        self.wake_sleepers();
    }

    #[inline]
    pub fn has_progress(&self) -> bool {
        self.has_progress
    }

    #[inline]
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progress)
    }

    /// Returns the handle to sleep on and the longest sleep, or `None` if the driver has work.
    pub fn prepare_sleep(&mut self) -> Option<(Sleeper, Duration)> {
        let timeout = self.driver().prepare_sleep()?;
        self.has_sleepers = true;
        Some((self.driver().create_sleeper(), timeout))
    }

    #[inline]
    pub fn wake_sleepers(&mut self) {
        if self.has_sleepers {
            self.has_sleepers = false;
            self.driver().wake_sleepers();
        }
    }

    /// The job's ranks on this node per CPU, rounded up. The value is cached between polls.
    #[inline]
    pub fn get_ranks_per_cpu(&mut self, count_process_endpoints: impl FnOnce() -> u32) -> u32 {
        if self.polls_until_refresh == 0 {
            self.ranks_per_cpu = self.driver().count_threads_per_cpu(count_process_endpoints());
            self.polls_until_refresh = POLLS_PER_RANK_COUNT_REFRESH;
        }
        self.polls_until_refresh -= 1;
        self.ranks_per_cpu
    }

    /// Returns the code of `error`. Prints the first error that the application did not cause.
    #[cold]
    pub fn report_error(&mut self, error: &Error) -> ErrorCode {
        let is_application_error =
            matches!(error, Error::Truncated { .. } | Error::Cancelled | Error::Access(_));
        if !is_application_error && !std::mem::replace(&mut self.has_printed_error, true) {
            print_diagnostic(error);
        }
        error.into()
    }
}
