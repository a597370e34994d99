//! Reads the launcher's standard input for rank 0.

use std::io::{self, Read};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::mpsc;

use crate::process::read_process_status;

const CHUNK_BYTES: usize = 64 << 10;
const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Returns the input in chunks. An empty chunk marks EOF.
pub fn spawn_input_reader() -> mpsc::Receiver<Vec<u8>> {
    let (chunks, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            wait_for_input();
            let len = match io::stdin().read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                len => len.unwrap_or(0),
            };
            if chunks.blocking_send(buffer[..len].to_vec()).is_err() || len == 0 {
                return;
            }
        }
    });
    receiver
}

/// Also waits while the launcher is a background job, where reading the terminal raises SIGTTIN.
fn wait_for_input() {
    let input = io::stdin();
    loop {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&input, PollFlags::IN)], None)).ok();
        match rustix::termios::tcgetpgrp(&input) {
            Ok(group)
                if read_process_group()
                    .is_some_and(|process_group| process_group != group.as_raw_pid()) =>
            {
                std::thread::sleep(BACKGROUND_POLL_INTERVAL)
            }
            _ => return,
        }
    }
}

/// Zero if the group's leader is outside this PID namespace, which `getpgrp` cannot return.
fn read_process_group() -> Option<i32> {
    read_process_status("NSpgid:")?.split('\t').next_back()?.parse().ok()
}
