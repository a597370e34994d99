//! The time during which an endpoint has no service, and its attempts to resume with a new one.
//!
//! An attempt runs on a thread of its own, so a slow or stopped service blocks no call.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::attachment::{Attachment, ResumeRequest};
use super::rpc::connect_without_blocking;
use crate::sys::LibraryThread;
use crate::{Error, Result};

/// The shortest time between two attempts to reach a new service. It grows with the outage.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// How long the call that starts an attempt waits for it. That is enough for a healthy service.
const INLINE_WAIT: Duration = Duration::from_millis(10);
/// The least that the time between two attempts may count towards `restart_timeout`.
const MIN_COUNTED_INTERVAL: Duration = Duration::from_millis(50);
/// How often an endpoint that has ended tries to report that, and for how long.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
const REPORT_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) enum OutageEvent {
    /// A new service listens, so the old one is gone. Call `start_resume` next.
    Connected,
    Resumed(Attachment),
}

pub(super) struct Outage {
    restart_timeout: Duration,
    /// How long the service has been seen to be unavailable.
    observed_duration: Duration,
    last_attempt: Instant,
    /// The connection to a new service, until a resume uses it.
    stream: Option<UnixStream>,
    attempt: Option<Receiver<Result<Attachment>>>,
    is_resume_new: bool,
}

impl Outage {
    pub(super) fn new(restart_timeout: Duration) -> Self {
        Self {
            restart_timeout,
            observed_duration: Duration::ZERO,
            last_attempt: Instant::now() - MIN_RETRY_INTERVAL,
            stream: None,
            attempt: None,
            is_resume_new: false,
        }
    }

    pub(super) fn get_next_attempt(&self) -> Instant {
        self.last_attempt + MIN_RETRY_INTERVAL.max(self.observed_duration / 16)
    }

    /// Fails once the service has refused the endpoint for good, or `restart_timeout` has passed.
    pub(super) fn poll(&mut self, socket: &Path) -> Result<Option<OutageEvent>> {
        let is_resume_new = std::mem::take(&mut self.is_resume_new);
        let wait = if is_resume_new { INLINE_WAIT } else { Duration::ZERO };
        let refusal = match self.attempt.as_ref().map(|attempt| attempt.recv_timeout(wait)) {
            None if Instant::now() < self.get_next_attempt() => return Ok(None),
            None => {
                self.count_attempt();
                self.stream = connect_without_blocking(socket).ok();
                if self.stream.is_some() {
                    return Ok(Some(OutageEvent::Connected));
                }
                None
            }
            Some(Ok(Ok(attachment))) => return Ok(Some(OutageEvent::Resumed(attachment))),
            Some(Err(RecvTimeoutError::Timeout)) => {
                self.count_attempt();
                return Ok(None);
            }
            Some(Ok(Err(error))) if is_final(&error) => {
                return Err(Error::ServiceLost(format!("its successor refused a resume: {error}")));
            }
            Some(Ok(Err(error))) => Some(error),
            Some(Err(RecvTimeoutError::Disconnected)) => None,
        };
        self.attempt = None;
        if self.observed_duration <= self.restart_timeout {
            return Ok(None);
        }
        let timeout = humantime::format_duration(self.restart_timeout);
        let cause = refusal.map_or_else(String::new, |refusal| format!(": {refusal}"));
        Err(Error::ServiceLost(format!(
            "it ended, and none returned within {timeout} (restart_timeout){cause}"
        )))
    }

    /// A service may have come and gone while the program computed, so a long interval between two
    /// attempts counts only in part.
    fn count_attempt(&mut self) {
        let interval = std::mem::replace(&mut self.last_attempt, Instant::now()).elapsed();
        self.observed_duration += interval.min(MIN_COUNTED_INTERVAL.max(self.restart_timeout / 4));
    }

    pub(super) fn start_resume(&mut self, request: ResumeRequest) {
        let Some(stream) = self.stream.take() else { return };
        let (sender, receiver) = mpsc::channel();
        spawn_thread(move || drop(sender.send(request.send(stream))));
        (self.attempt, self.is_resume_new) = (Some(receiver), true);
    }
}

/// Shows a later service the segment, which records how the endpoint ended. Otherwise that service
/// would keep the endpoint's peers waiting until this process exits.
pub(super) fn report_end_later(request: ResumeRequest) {
    spawn_thread(move || {
        let start = Instant::now();
        while start.elapsed() < REPORT_TIMEOUT
            && connect_without_blocking(&request.socket)
                .and_then(|stream| request.send(stream))
                .is_err_and(|error| !is_final(&error))
        {
            std::thread::sleep(REPORT_INTERVAL);
        }
    });
}

/// Whether a service that gave this reply to a resume will never give another.
fn is_final(error: &Error) -> bool {
    matches!(error, Error::Incompatible(_) | Error::NotFound(_))
}

/// If no thread can be started, `action` is dropped, which reads as a failed attempt.
pub(super) fn spawn_thread(action: impl FnOnce() + Send + 'static) {
    let _ = LibraryThread::spawn(action);
}
