//! A descriptor that becomes readable when the endpoint is woken, for `poll` and event loops.
//!
//! Peers and engines wake an endpoint through a futex, which needs no descriptor on their side. A
//! thread relays each such wake-up to an eventfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};
use trunkline_proto::shm::{Member, Shared};

use crate::sys::LibraryThread;

struct Relay {
    member: Shared<Member>,
    event_counter: OwnedFd,
    is_stopped: AtomicBool,
}

impl Relay {
    fn signal(&self) {
        // It fails only if the counter is full, and then the descriptor is readable.
        let _ = rustix::io::write(&self.event_counter, &1u64.to_ne_bytes());
    }
}

pub(super) struct WaitDescriptor {
    relay: Arc<Relay>,
    thread: Option<LibraryThread>,
}

impl WaitDescriptor {
    pub(super) fn new(member: Shared<Member>) -> io::Result<Self> {
        let event_counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let relay = Arc::new(Relay { member, event_counter, is_stopped: AtomicBool::new(false) });
        let thread_relay = relay.clone();
        let thread = LibraryThread::spawn(move || {
            while !thread_relay.is_stopped.load(SeqCst) {
                thread_relay.member.wake_flag.wait_for_wake();
                thread_relay.signal();
            }
        })?;
        Ok(Self { relay, thread: Some(thread) })
    }

    /// Makes it readable.
    pub(super) fn signal(&self) {
        self.relay.signal();
    }

    /// Makes it unreadable until the next wake-up.
    pub(super) fn clear(&self) {
        let _ = rustix::io::read(&self.relay.event_counter, &mut [0; size_of::<u64>()]);
    }

    /// Ends the thread. Only [`signal`](Self::signal) makes it readable afterwards.
    pub(super) fn stop_relay(&mut self) {
        let Some(thread) = self.thread.take().filter(|thread| !thread.is_inherited()) else {
            return;
        };
        self.relay.is_stopped.store(true, SeqCst);
        self.relay.member.wake_flag.arm();
        self.relay.member.wake_flag.wake();
        thread.join();
    }
}

impl AsFd for WaitDescriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.relay.event_counter.as_fd()
    }
}

impl Drop for WaitDescriptor {
    fn drop(&mut self) {
        self.stop_relay();
    }
}
