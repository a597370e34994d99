//! Reaps and kills the agent's descendants, including orphaned ones.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, timeout, timeout_at};

/// How long the ranks' child processes, such as a `tee`, may take to exit before SIGKILL.
const DESCENDANT_EXIT_TIMEOUT: Duration = Duration::from_millis(500);
/// A process that cannot be killed in this time is stuck in the kernel, or is another user's.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// Reparenting an orphan raises no signal, so /proc is scanned at this interval.
const SCAN_INTERVAL: Duration = Duration::from_millis(50);

pub struct Children {
    sigchld: unix::Signal,
    has_children: bool,
}

impl Children {
    /// Makes this process the leader of its group and the parent of its descendants' orphans.
    pub fn become_subreaper() -> io::Result<Self> {
        match process::setpgid(None, None) {
            // EPERM means that this is a session leader, which already leads its group.
            Ok(()) | Err(Errno::PERM) => {}
            Err(error) => return Err(error.into()),
        }
        process::set_child_subreaper(Some(process::getpid()))?;
        Ok(Self { sigchld: unix::signal(SignalKind::child())?, has_children: false })
    }

    /// Waits until a child may have ended.
    pub async fn wait_for_sigchld(&mut self) {
        self.sigchld.recv().await;
    }

    /// The children that have ended since the last call.
    pub fn reap_exited_children(&mut self) -> Vec<(Pid, ExitStatus)> {
        let mut exit_statuses = Vec::new();
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    exit_statuses.push((pid, ExitStatus::from_raw(status.as_raw())))
                }
                result => {
                    self.has_children = !matches!(result, Err(Errno::CHILD));
                    return exit_statuses;
                }
            }
        }
    }

    pub async fn kill_all_children(&mut self) {
        let deadline = Instant::now() + DESCENDANT_EXIT_TIMEOUT;
        while self.reap_and_check_remaining()
            && timeout_at(deadline, self.wait_for_sigchld()).await.is_ok()
        {}
        while self.reap_and_check_remaining() && deadline.elapsed() < KILL_TIMEOUT {
            // Only this process reaps its children, so none of these ids can have been reused.
            list_children()
                .for_each(|child| process::kill_process(child, Signal::KILL).unwrap_or(()));
            timeout(SCAN_INTERVAL, self.wait_for_sigchld()).await.ok();
        }
    }

    fn reap_and_check_remaining(&mut self) -> bool {
        self.reap_exited_children();
        self.has_children
    }
}

fn list_children() -> impl Iterator<Item = Pid> {
    let agent_pid = std::process::id().to_string();
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The parent is the second field after the program's name, which may hold any byte.
        let fields = stat.rsplit(|byte| *byte == b')').next()?;
        let parent = fields.split(|byte| *byte == b' ').nth(2)?;
        (parent == agent_pid.as_bytes()).then_some(pid)
    })
}
