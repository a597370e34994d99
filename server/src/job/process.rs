//! The process behind an endpoint. Its exit ends the endpoint even if a child keeps the socket.

use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};
use tokio::net::unix::pipe::Receiver;

use crate::limits::Charge;

const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Identifies one process for as long as the node is up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ProcessId {
    /// Zero if the process is in a PID namespace that the service cannot see into.
    pub pid: u32,
    /// Zero if it could not be read.
    pub start_ticks: u64,
}

impl ProcessId {
    /// The process that has `pid` now.
    pub(super) fn from_pid(pid: u32) -> Self {
        const START_TIME_FIELD: usize = 19;
        let start = read_stat_field(pid, START_TIME_FIELD).and_then(|ticks| ticks.parse().ok());
        Self { pid, start_ticks: start.unwrap_or(0) }
    }

    /// Whether another process certainly has its `pid` now. A failure to read `/proc` proves nothing.
    fn is_replaced(self) -> bool {
        let current_ticks = Self::from_pid(self.pid).start_ticks;
        self.start_ticks != 0 && current_ticks != 0 && current_ticks != self.start_ticks
    }

    /// Whether a signal or a debugger has stopped it.
    pub(crate) fn is_stopped(self) -> bool {
        read_stat_field(self.pid, 0).is_some_and(|state| state.eq_ignore_ascii_case("t"))
    }
}

/// A field of `/proc/PID/stat`, counted from the one after the command's name.
fn read_stat_field(pid: u32, index: usize) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?);
    fields.split_whitespace().nth(index).map(String::from)
}

/// Detects the exit of one process.
pub(super) struct ExitMonitor {
    source: ExitSource,
    /// Kept here, as the pidfd and the memfd outlive an endpoint until its area is reclaimed.
    _descriptors: Charge,
}

enum ExitSource {
    /// Tokio's one safe wrapper for any descriptor is a pipe's, and it is never read.
    Pidfd(Receiver),
    /// The kernel has no pidfds, or no descriptor was free.
    Polled(ProcessId, Pid),
    AlreadyExited,
    /// The process is in a PID namespace that the service cannot see into.
    Invisible,
}

impl ExitMonitor {
    pub(super) fn new(process: ProcessId, descriptors: Charge) -> Self {
        let source = match i32::try_from(process.pid).ok().and_then(Pid::from_raw) {
            None => ExitSource::Invisible,
            Some(pid) => match pidfd_open(pid, PidfdFlags::empty()) {
                Err(Errno::SRCH) => ExitSource::AlreadyExited,
                _ if process.is_replaced() => ExitSource::AlreadyExited,
                opened => opened
                    .map_err(io::Error::from)
                    .and_then(Receiver::from_owned_fd_unchecked)
                    .map_or(ExitSource::Polled(process, pid), ExitSource::Pidfd),
            },
        };
        Self { source, _descriptors: descriptors }
    }

    pub(super) fn is_invisible(&self) -> bool {
        matches!(self.source, ExitSource::Invisible)
    }

    pub(super) async fn wait_for_exit(&self) {
        match &self.source {
            ExitSource::Pidfd(pidfd) => drop(pidfd.readable().await),
            ExitSource::Polled(process, pid) => {
                while test_kill_process(*pid) != Err(Errno::SRCH) && !process.is_replaced() {
                    tokio::time::sleep(POLL_PERIOD).await;
                }
            }
            ExitSource::AlreadyExited => {}
            ExitSource::Invisible => std::future::pending().await,
        }
    }
}
