//! A safe layer over libibverbs, which holds all of the transport's `unsafe`.
//!
//! Each object keeps alive what it was made from, so any order of drops is right. An adapter
//! reaches only [`MemoryRegion`] pages, which are never given to anything else while they are
//! pinned, and which the service sees as shared [`Bytes`](trunkline_proto::shm::Bytes). Work that
//! outlives its registration fails in the adapter, and touches nothing.
#![allow(unsafe_code)]

mod abi;
mod completion;
mod device;
mod library;
mod memory;
pub mod port_table;
mod queue_pair;
mod receive;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub use self::completion::{Completion, CompletionBatch, CompletionQueue};
pub use self::device::{Context, DeviceEvent, DeviceLimits, open_devices};
pub use self::library::{allow_destruction_after_removal, load_library};
pub use self::memory::{
    Access, MemoryRegion, RegisteredBuffer, RemoteAddress, ScatterGatherEntry, find_numa_node,
};
pub use self::queue_pair::{
    LocalBuffer, PathAttributes, QueuePair, ReceiveQueueKind, SendOperation, WorkRequest,
};
pub use self::receive::{ReceiveBufferSet, ReceiveTarget, SharedReceiveQueue};

/// The purpose of a work request, which its completion returns as `wr_id`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkRequestId {
    /// A receive into `buffer` of the SRQ of `class`, or of a private queue if `class` is `None`.
    Receive {
        class: Option<u8>,
        buffer: u32,
        /// How often the buffer had been reclaimed when it was posted.
        generation: u16,
    },
    Send,
    /// The last request of a queue pair that is being drained.
    Marker,
}

impl WorkRequestId {
    fn to_wr_id(self) -> u64 {
        match self {
            Self::Send => u64::MAX,
            Self::Marker => u64::MAX - 1,
            Self::Receive { class, buffer, generation } => {
                u64::from(generation) << 40
                    | u64::from(class.unwrap_or(u8::MAX)) << 32
                    | u64::from(buffer)
            }
        }
    }

    fn from_wr_id(word: u64) -> Self {
        match word {
            u64::MAX => Self::Send,
            _ if word == Self::Marker.to_wr_id() => Self::Marker,
            _ => {
                let class = Some((word >> 32) as u8).filter(|class| *class != u8::MAX);
                Self::Receive { class, buffer: word as u32, generation: (word >> 40) as u16 }
            }
        }
    }
}

/// A pointer to an object of libibverbs.
struct VerbsHandle<T>(NonNull<T>);

// SAFETY: libibverbs locks its objects itself, so any thread may use or destroy one.
unsafe impl<T> Send for VerbsHandle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for VerbsHandle<T> {}

impl<T> VerbsHandle<T> {
    /// Wraps a verb's return value, which is null with `errno` set on failure.
    fn new(object: *mut T) -> io::Result<Self> {
        NonNull::new(object).map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Verbs return an error number, or in some providers -1 with `errno` set.
fn check_status(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        number => Err(io::Error::from_raw_os_error(number.abs())),
    }
}

fn set_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::fs::fcntl_setfl(descriptor, rustix::fs::OFlags::NONBLOCK)?)
}
