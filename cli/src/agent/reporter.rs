//! Sends the agent's reports and the ranks' output to the launcher.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::net::unix::pipe;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use crate::protocol::messages::{self, Output, Report, Stream};

const READ_BYTES: usize = 64 << 10;
/// A longer line is forwarded in chunks.
const MAX_LINE_BYTES: usize = 4 << 20;

/// The pipe to the launcher. Sends are serialized, and wait while it is full.
#[derive(Clone)]
pub struct ReportSender(Arc<Mutex<pipe::Sender>>);

impl ReportSender {
    pub async fn send(&self, report: &Report) {
        // The launcher's exit is detected as EOF on standard input.
        messages::write_frame(&mut *self.0.lock().await, report).await.ok();
    }
}

/// Sends reports from background tasks, which `finish` joins.
pub struct Reporter {
    sender: ReportSender,
    send_tasks: JoinSet<()>,
    is_finishing: watch::Sender<bool>,
}

impl Reporter {
    pub fn new(output: pipe::Sender) -> Self {
        let sender = ReportSender(Arc::new(Mutex::new(output)));
        Self { sender, send_tasks: JoinSet::new(), is_finishing: watch::Sender::new(false) }
    }

    pub fn clone_sender(&self) -> ReportSender {
        self.sender.clone()
    }

    pub fn queue_report(&mut self, report: Report) {
        let sender = self.clone_sender();
        self.send_tasks.spawn(async move { sender.send(&report).await });
    }

    /// Forwards the output that `rank` writes to `pipe`.
    pub fn forward_output(
        &mut self,
        rank: u32,
        stream: Stream,
        pipe: OwnedFd,
        is_line_buffered: bool,
    ) -> io::Result<()> {
        let pipe = pipe::Receiver::from_owned_fd(pipe)?;
        let (sender, mut is_finishing) = (self.clone_sender(), self.is_finishing.subscribe());
        self.send_tasks.spawn(async move {
            let mut buffered_bytes = Vec::new();
            let mut is_open = true;
            while is_open {
                let new_data_offset = buffered_bytes.len();
                is_open = tokio::select! {
                    biased;
                    _ = pipe.readable() => match pipe.try_io(|| read_and_append(&pipe, &mut buffered_bytes)) {
                        Ok(len) => len > 0,
                        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
                    },
                    // The write end may have been passed to a process that is not a descendant, so
                    // EOF may never come.
                    _ = is_finishing.wait_for(|is_finishing| *is_finishing) => {
                        read_and_append(&pipe, &mut buffered_bytes).is_ok_and(|len| len > 0)
                    }
                };
                let ready_len = match buffered_bytes[new_data_offset..].iter().rposition(|byte| *byte == b'\n') {
                    _ if !is_open || !is_line_buffered => buffered_bytes.len(),
                    Some(newline) => new_data_offset + newline + 1,
                    None if buffered_bytes.len() >= MAX_LINE_BYTES => buffered_bytes.len(),
                    None => 0,
                };
                if ready_len > 0 {
                    let remainder = buffered_bytes.split_off(ready_len);
                    let bytes = std::mem::replace(&mut buffered_bytes, remainder);
                    sender.send(&Report::Output(Output { rank, stream, bytes })).await;
                }
            }
        });
        Ok(())
    }

    /// Flushes the remaining output. Call it when no rank can write any more.
    pub async fn finish(self) {
        self.is_finishing.send_replace(true);
        self.send_tasks.join_all().await;
    }
}

/// Reads through a stack buffer, so that a rank without output needs no heap buffer.
fn read_and_append(pipe: &pipe::Receiver, buffered_bytes: &mut Vec<u8>) -> io::Result<usize> {
    let mut buffer = [std::mem::MaybeUninit::uninit(); READ_BYTES];
    let (bytes, _) = rustix::io::read(pipe, &mut buffer)?;
    buffered_bytes.extend_from_slice(bytes);
    Ok(bytes.len())
}
