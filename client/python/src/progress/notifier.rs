//! Reports completions to an event loop.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

/// A list of tokens, and a descriptor that is readable while the list is not empty.
pub(crate) struct Notifier {
    tokens: Mutex<Vec<u64>>,
    event_counter: OwnedFd,
}

impl Notifier {
    pub(crate) fn new() -> io::Result<Self> {
        let event_counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { tokens: Mutex::default(), event_counter })
    }

    pub(crate) fn get_descriptor(&self) -> RawFd {
        self.event_counter.as_raw_fd()
    }

    pub(super) fn push_token(&self, token: u64) {
        let mut tokens = self.tokens.lock();
        tokens.push(token);
        let is_first = tokens.len() == 1;
        drop(tokens);
        if is_first {
            // It fails only if the counter is full, and then the descriptor is readable.
            let _ = rustix::io::write(&self.event_counter, &1u64.to_ne_bytes());
        }
    }

    pub(crate) fn take_tokens(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.event_counter, &mut [0; size_of::<u64>()]);
        std::mem::take(&mut self.tokens.lock())
    }
}
