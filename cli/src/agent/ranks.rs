//! Owns one node's rank processes: spawning, rank 0's input, signals and exit statuses.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ChildStdin, ExitStatus};

use rustix::process::{self, Pid, Signal};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::reporter::{ReportSender, Reporter};
use super::spawn::Spawner;
use crate::protocol::messages::{Failure, Report, Start, Stream};
use crate::signals;

pub struct Ranks {
    spawner: Spawner,
    is_line_buffered: bool,
    unstarted_ranks: std::vec::IntoIter<u32>,
    running_ranks: HashMap<Pid, u32>,
    input: mpsc::UnboundedSender<Vec<u8>>,
    /// Buffers rank 0's input until it has been spawned.
    pending_input: Option<mpsc::UnboundedReceiver<Vec<u8>>>,
    /// Once set, no rank starts and no exit is a failure.
    is_terminating: bool,
}

impl Ranks {
    pub fn new(start: Start, socket: &Path) -> anyhow::Result<Self> {
        let (input, pending_input) = mpsc::unbounded_channel();
        Ok(Self {
            spawner: Spawner::new(&start, socket)?,
            is_line_buffered: start.is_line_buffered,
            unstarted_ranks: start.ranks.into_iter(),
            running_ranks: HashMap::new(),
            input,
            pending_input: Some(pending_input),
            is_terminating: false,
        })
    }

    /// The cores that no rank will be pinned to. Call it before any rank is spawned.
    pub fn get_unused_cores(&self) -> Option<rustix::thread::CpuSet> {
        self.spawner.get_unused_cores(self.unstarted_ranks.len())
    }

    pub fn is_starting(&self) -> bool {
        !self.is_terminating && self.unstarted_ranks.len() > 0
    }

    pub fn is_running(&self) -> bool {
        !self.running_ranks.is_empty()
    }

    pub fn is_terminating(&self) -> bool {
        self.is_terminating
    }

    pub fn spawn_next_rank(&mut self, reporter: &mut Reporter) {
        let Some(rank) = self.unstarted_ranks.next() else { return };
        if let Err(error) = self.spawn_rank(rank, reporter) {
            let (message, exit_code) = self.spawner.describe_error(&error);
            self.report_failure(Failure { rank: Some(rank), message, exit_code }, reporter);
        }
    }

    fn spawn_rank(&mut self, rank: u32, reporter: &mut Reporter) -> io::Result<()> {
        let mut child = self.spawner.spawn(rank)?;
        self.running_ranks.insert(Pid::from_child(&child), rank);
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("stdout and stderr are piped");
        reporter.forward_output(rank, Stream::Stdout, stdout.into(), self.is_line_buffered)?;
        reporter.forward_output(rank, Stream::Stderr, stderr.into(), self.is_line_buffered)?;
        if let Some(input) = child.stdin.take() {
            let chunks = self.pending_input.take().expect("only rank 0 has input");
            tokio::spawn(forward_input(input, chunks, reporter.clone_sender()));
        }
        Ok(())
    }

    pub fn queue_input(&self, bytes: Vec<u8>) {
        self.input.send(bytes).ok();
    }

    /// Signals the agent's process group, so that the children of a rank's script receive it too.
    pub fn send_signal(&mut self, signal: Signal) {
        self.is_terminating |= signals::is_terminating(signal);
        if self.is_running() {
            process::kill_current_process_group(signal).ok();
        }
    }

    pub fn kill(&self) {
        for pid in self.running_ranks.keys() {
            process::kill_process(*pid, Signal::KILL).ok();
        }
    }

    pub fn handle_exits(&mut self, exit_statuses: &[(Pid, ExitStatus)], reporter: &mut Reporter) {
        let ranks = exit_statuses
            .iter()
            .filter_map(|(pid, status)| Some((self.running_ranks.remove(pid)?, *status)));
        let ranks: Vec<_> = ranks.collect();
        if self.is_terminating || ranks.is_empty() {
            return;
        }
        // The exit order is unknown. Prefer a rank killed by a signal as the cause, because ranks
        // that lose a peer exit with a status.
        let failures = ranks.into_iter().filter(|(_, status)| !status.success());
        if let Some((rank, status)) = failures.min_by_key(|(_, status)| status.signal().is_none()) {
            let (message, exit_code) = signals::describe_exit(status);
            self.report_failure(Failure { rank: Some(rank), message, exit_code }, reporter);
        } else if !self.is_running() && !self.is_starting() {
            reporter.queue_report(Report::Done);
        }
    }

    fn report_failure(&mut self, failure: Failure, reporter: &mut Reporter) {
        reporter.queue_report(Report::Failed(failure));
        self.send_signal(Signal::TERM);
    }
}

/// Requests a chunk only after rank 0 has consumed the previous one, so that instructions never
/// queue behind input.
async fn forward_input(
    input: ChildStdin,
    mut chunks: mpsc::UnboundedReceiver<Vec<u8>>,
    sender: ReportSender,
) -> io::Result<()> {
    let mut input = pipe::Sender::from_owned_fd(input.into())?;
    while let Some(bytes) = chunks.recv().await.filter(|bytes| !bytes.is_empty()) {
        input.write_all(&bytes).await?;
        sender.send(&Report::InputConsumed).await;
    }
    Ok(())
}
