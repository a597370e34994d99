//! The process behind an endpoint, through which peers detect its exit, open its memfds and read
//! its heap without the service.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use zerocopy::FromBytes;

use super::MemoryFile;
use super::entry::{join_halves, split_halves};
use crate::ids::MemoryId;
use crate::limits::MAX_MEMORIES;

/// Where a process keeps a memfd.
#[derive(FromBytes)]
#[repr(C)]
struct DescriptorRecord {
    number: AtomicU64,
    inode: AtomicU64,
}

/// A random word in a process's private memory, by which a reader of that memory identifies it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HeapToken {
    /// Its virtual address.
    pub address: u64,
    /// Its value, which is not zero.
    pub value: u64,
}

/// An endpoint's process, and the descriptors of its memories in that process.
#[derive(FromBytes)]
#[repr(C)]
pub struct OwnerProcess {
    /// The process id, and above it the inode of the PID namespace in which that is valid.
    id: AtomicU64,
    heap_token_address: AtomicU64,
    /// Zero while peers may not read the heap.
    heap_token: AtomicU64,
    memories: [DescriptorRecord; MAX_MEMORIES],
}

impl OwnerProcess {
    /// For the endpoint: records the calling process.
    pub fn record_self(&self) {
        let pid = getpid().as_raw_nonzero().get() as u32;
        self.id.store(join_halves(pid, get_pid_namespace().unwrap_or(0)), Relaxed);
    }

    /// For the endpoint: records where the calling process keeps memory `id`.
    pub fn record_memory(&self, id: MemoryId, file: &MemoryFile) {
        let record = &self.memories[id.0 as usize];
        record.number.store(file.as_fd().as_raw_fd() as u64, Relaxed);
        record.inode.store(file.inode(), Relaxed);
    }

    /// Opens memory `id` through `/proc`. That fails if the process is in another PID or user
    /// namespace, is not dumpable, or has exited.
    pub fn open_memory(&self, id: MemoryId) -> Option<MemoryFile> {
        let record = self.memories.get(id.0 as usize)?;
        let (pid, number) = (self.get_visible_pid()?, record.number.load(Relaxed));
        let link = format!("/proc/{}/fd/{number}", pid.as_raw_nonzero());
        MemoryFile::open_proc_link(link.as_ref(), record.inode.load(Relaxed))
    }

    /// For the endpoint: lets peers read the heap ranges that its messages name.
    pub fn offer_heap(&self, token: HeapToken) {
        self.heap_token_address.store(token.address, Relaxed);
        self.heap_token.store(token.value, Release);
    }

    /// For the endpoint: invalidates every read of its heap that has not ended, and all later ones.
    pub fn withdraw_heap(&self) {
        self.heap_token.store(0, Relaxed);
        fence(SeqCst);
    }

    /// `None` if the endpoint does not offer its heap.
    pub fn get_heap_token(&self) -> Option<HeapToken> {
        let value = self.heap_token.load(Acquire);
        (value != 0).then(|| HeapToken { address: self.heap_token_address.load(Relaxed), value })
    }

    /// Its process id, if `observer` is in the same PID namespace.
    pub fn get_pid_seen_by(&self, observer: &Self) -> Option<i32> {
        let [(pid, namespace), (_, observer_namespace)] =
            [self, observer].map(|process| split_halves(process.id.load(Relaxed)));
        (namespace != 0 && namespace == observer_namespace).then_some(pid as i32)
    }

    /// For the service: erases the record of the slot's previous endpoint.
    pub(super) fn clear(&self) {
        self.id.store(0, Relaxed);
        self.heap_token.store(0, Relaxed);
        self.memories.iter().for_each(|record| record.inode.store(0, Relaxed));
    }

    fn get_visible_pid(&self) -> Option<Pid> {
        let (pid, namespace) = split_halves(self.id.load(Relaxed));
        Pid::from_raw(pid as i32).filter(|_| get_pid_namespace() == Some(namespace))
    }

    /// Whether the process is known to have exited. One in another PID namespace never is.
    pub fn has_exited(&self) -> bool {
        self.get_visible_pid().is_some_and(|pid| match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(process) => {
                poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default()))
                    == Ok(1)
            }
            Err(error) => error == Errno::SRCH,
        })
    }
}

fn get_pid_namespace() -> Option<u32> {
    rustix::fs::stat("/proc/self/ns/pid").ok().map(|stat| stat.st_ino as u32)
}
