//! Prints the ranks' output and the bootstrap's progress bar.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};

use crate::protocol::messages::{Output, Progress, Stream};

/// The chunks of output that are queued before backpressure reaches the ranks.
const QUEUE_CAPACITY: usize = 64;

/// Prints on a dedicated thread, so that a blocked reader cannot delay signal forwarding.
#[derive(Clone)]
pub struct Printer {
    queue: mpsc::Sender<Output>,
    progress_bar: ProgressBar,
    partial_line: PartialLine,
}

/// Whether a rank has left a line unfinished in the file of standard error.
#[derive(Clone, Default)]
pub struct PartialLine(Arc<AtomicBool>);

impl PartialLine {
    /// Ends that line, so that the launcher's next message starts its own.
    pub fn finish(&self) {
        if self.0.swap(false, Relaxed) {
            write_all(io::stderr(), b"\n").ok();
        }
    }
}

impl Printer {
    /// The returned receiver completes on a write error, or when every `Printer` is dropped and the
    /// queue is flushed.
    pub fn start(size: u32, is_labelled: bool) -> (Self, oneshot::Receiver<io::Result<()>>) {
        let style = ProgressStyle::with_template("joining {bar:30} {pos}/{len} {wide_msg}");
        let progress_bar =
            ProgressBar::with_draw_target(Some(size.into()), ProgressDrawTarget::hidden())
                .with_style(style.expect("the template is valid"));
        let (queue, mut chunks) = mpsc::channel::<Output>(QUEUE_CAPACITY);
        let (result_sender, result) = oneshot::channel();
        let partial_line = PartialLine::default();
        let printer =
            Self { queue, progress_bar: progress_bar.clone(), partial_line: partial_line.clone() };
        std::thread::spawn(move || {
            let new_writer = || LineWriter { is_labelled, partial_line_rank: None };
            let (mut stdout, mut stderr) = (new_writer(), new_writer());
            let has_one_file = are_outputs_one_file();
            let mut chunks = std::iter::from_fn(|| chunks.blocking_recv());
            let result = chunks.try_for_each(|Output { rank, stream, bytes }| {
                let mut write = || {
                    let result = match stream {
                        Stream::Stdout if has_one_file => stderr.write(io::stdout(), rank, &bytes),
                        Stream::Stdout => stdout.write(io::stdout(), rank, &bytes),
                        Stream::Stderr => stderr.write(io::stderr(), rank, &bytes),
                    };
                    partial_line.0.store(stderr.partial_line_rank.is_some(), Relaxed);
                    result
                };
                if progress_bar.is_hidden() || progress_bar.is_finished() {
                    write()
                } else {
                    progress_bar.suspend(write)
                }
            });
            progress_bar.finish_and_clear();
            result_sender.send(result).ok();
        });
        (printer, result)
    }

    pub fn get_partial_line(&self) -> PartialLine {
        self.partial_line.clone()
    }

    pub async fn print(&self, output: Output) {
        self.queue.send(output).await.ok();
    }

    /// Whether nodes are waiting for the reader of the output.
    pub fn is_queue_full(&self) -> bool {
        self.queue.capacity() == 0
    }

    pub fn show_progress(&self, progress: Option<Progress>) {
        let Some(Progress { joined, missing_ranks }) = progress else {
            return self.progress_bar.finish_and_clear();
        };
        if self.progress_bar.is_hidden() {
            self.progress_bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.progress_bar.set_position(joined.into());
        self.progress_bar.set_message(format!("waiting for ranks {missing_ranks}"));
    }
}

/// Whether standard output and error share their lines, as on a terminal or after `2>&1`.
fn are_outputs_one_file() -> bool {
    let get_id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    rustix::fs::fstat(io::stdout()).map(get_id) == rustix::fs::fstat(io::stderr()).map(get_id)
}

/// Keeps different ranks' text on different lines of one file.
struct LineWriter {
    is_labelled: bool,
    /// The rank whose text ended without a newline.
    partial_line_rank: Option<u32>,
}

impl LineWriter {
    fn write(&mut self, descriptor: impl AsFd, rank: u32, bytes: &[u8]) -> io::Result<()> {
        let mut text = Vec::with_capacity(bytes.len());
        if self.partial_line_rank.take_if(|other| *other != rank).is_some() {
            text.push(b'\n');
        }
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.is_labelled && self.partial_line_rank.is_none() {
                write!(text, "[{rank}] ")?;
            }
            text.extend_from_slice(line);
            self.partial_line_rank = (!line.ends_with(b"\n")).then_some(rank);
        }
        write_all(descriptor, &text)
    }
}

/// Prints `message` to standard error, and ignores write errors.
pub fn print_warning(message: &str) {
    write_all(io::stderr(), format!("trunkline: {message}\n").as_bytes()).ok();
}

/// Polls on EAGAIN, because ssh makes the descriptors that it shares with the launcher
/// non-blocking.
fn write_all(descriptor: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&descriptor, bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::AGAIN | Errno::INTR) => {
                poll(&mut [PollFd::new(&descriptor, PollFlags::OUT)], None).ok();
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
