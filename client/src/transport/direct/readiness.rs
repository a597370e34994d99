//! Finds the sockets that have data, and wakes a sleeping endpoint for them.
//!
//! An endpoint sleeps on a futex, which a socket cannot wake. So its first sleep with a direct
//! connection starts a thread that waits for the sockets, only while the endpoint sleeps.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use trunkline_proto::limits::MAX_DIRECT_CONNECTIONS;
use trunkline_proto::shm::{Member, Shared};

use crate::clock;
use crate::sys::LibraryThread;

const SOCKETS_READY: u64 = 0;
const STOP_REQUESTED: u64 = 1;

/// The sockets of an endpoint, each under a key below [`MAX_DIRECT_CONNECTIONS`].
pub(super) struct SocketSet {
    epoll: OwnedFd,
    watcher: Option<WatcherThread>,
}

impl SocketSet {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, watcher: None })
    }

    /// Changes the events for which `socket` is ready from `previous` to `interest`. With none it is
    /// removed, as its failure would be reported otherwise.
    pub(super) fn set_interest(
        &self,
        socket: impl AsFd,
        key: usize,
        previous: EventFlags,
        interest: EventFlags,
    ) -> io::Result<()> {
        let data = EventData::new_u64(key as u64);
        match (previous.is_empty(), interest.is_empty()) {
            _ if previous == interest => {}
            (true, _) => epoll::add(&self.epoll, socket, data, interest)?,
            (false, true) => epoll::delete(&self.epoll, socket)?,
            (false, false) => epoll::modify(&self.epoll, socket, data, interest)?,
        }
        Ok(())
    }

    /// One bit for the key of each socket that is ready.
    pub(super) fn find_ready_keys(&self) -> u64 {
        let mut events = [MaybeUninit::uninit(); MAX_DIRECT_CONNECTIONS];
        let result = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        result.unwrap_or_default().0.iter().fold(0, |keys, event| keys | 1 << event.data.u64())
    }

    /// Wakes `member` once, when any socket is ready.
    pub(super) fn request_wakeup(&mut self, member: &Shared<Member>) -> io::Result<()> {
        let (data, flags) =
            (EventData::new_u64(SOCKETS_READY), EventFlags::IN | EventFlags::ONESHOT);
        match &self.watcher {
            Some(watcher) => epoll::modify(&watcher.epoll, &self.epoll, data, flags)?,
            // The simulator has one thread, and wakes the endpoint itself.
            None if clock::is_virtual() => {}
            None => {
                let watcher = WatcherThread::spawn(member.clone())?;
                epoll::add(&watcher.epoll, &self.epoll, data, flags)?;
                self.watcher = Some(watcher);
            }
        }
        Ok(())
    }
}

struct WatcherThread {
    epoll: Arc<OwnedFd>,
    stop_counter: OwnedFd,
    thread: Option<LibraryThread>,
}

impl WatcherThread {
    fn spawn(member: Shared<Member>) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let stop_counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &stop_counter, EventData::new_u64(STOP_REQUESTED), EventFlags::IN)?;
        let thread_epoll = epoll.clone();
        let thread = LibraryThread::spawn(move || {
            loop {
                match epoll::wait(&thread_epoll, &mut [MaybeUninit::uninit()], None) {
                    Ok(([event], _)) if event.data.u64() == SOCKETS_READY => {
                        member.wake_flag.wake()
                    }
                    Err(Errno::INTR) => {}
                    Ok(_) | Err(_) => return,
                }
            }
        })?;
        Ok(Self { epoll, stop_counter, thread: Some(thread) })
    }
}

impl Drop for WatcherThread {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take().filter(|thread| !thread.is_inherited())
            && rustix::io::write(&self.stop_counter, &1u64.to_ne_bytes()).is_ok()
        {
            thread.join();
        }
    }
}
