//! The signals that the launcher and its agents forward to ranks, and exit statuses.

use std::future::poll_fn;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::task::Poll;

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::process::read_process_status;

const TERMINATING_SIGNALS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// Forwarded without terminating the job. Programs use them to request a checkpoint, for example.
const USER_SIGNALS: [Signal; 2] = [Signal::USR1, Signal::USR2];

/// Receives `TERMINATING_SIGNALS` and `USER_SIGNALS` from its creation on.
pub struct SignalListener(Vec<(Signal, unix::Signal)>);

impl SignalListener {
    pub fn install() -> io::Result<Self> {
        let ignored_mask = read_ignored_mask();
        // A job under `nohup` must outlive its terminal.
        let should_handle = |signal: &Signal| *signal != Signal::HUP || ignored_mask & 1 == 0;
        let register_signal =
            |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        let signals = TERMINATING_SIGNALS.into_iter().chain(USER_SIGNALS).filter(should_handle);
        signals.map(register_signal).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            signals
                .find_map(|(signal, stream)| {
                    stream.poll_recv(context).is_ready().then_some(*signal)
                })
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// The signals that this process ignores, with SIGHUP as the lowest bit.
fn read_ignored_mask() -> u64 {
    read_process_status("SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0)
}

/// Whether forwarding `signal` to the ranks terminates the job.
pub fn is_terminating(signal: Signal) -> bool {
    !USER_SIGNALS.contains(&signal)
}

/// The exit code by which a shell reports death by `signal`.
pub fn get_exit_code(signal: i32) -> u8 {
    128 + signal as u8
}

/// A description such as "exited with status 3", and the exit code that a shell would report.
pub fn describe_exit(status: ExitStatus) -> (String, u8) {
    match status.signal() {
        Some(signal) => {
            (format!("was killed by {status}").replace("signal:", "signal"), get_exit_code(signal))
        }
        None => {
            let code = status.code().unwrap_or(1);
            (format!("exited with status {code}"), code as u8)
        }
    }
}
