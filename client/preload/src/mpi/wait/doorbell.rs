//! A futex that the ranks of one launch share on each node.
//!
//! A message through the MPI library's own shared memory wakes nobody. So a rank *arms* the doorbell
//! before a long sleep, and every rank *rings* it after an MPI call that may have sent something.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

/// The lowest bit of the futex. Ringing increments an armed futex, which clears it.
const ARMED: u32 = 1;
/// `FUTEX2_SIZE_U32`
const FUTEX_SIZE_FLAG: u32 = 2;

/// A futex, and the value at which a thread sleeps on it. It has the layout of `struct futex_waitv`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FutexWait {
    value: u64,
    address: u64,
    flags: u32,
    reserved: u32,
}

impl FutexWait {
    pub fn new(address: *const u32, value: u32) -> Self {
        Self { value: value.into(), address: address as u64, flags: FUTEX_SIZE_FLAG, reserved: 0 }
    }
}

/// Sleeps until one of the futexes is woken or has another value, for at most `timeout`.
pub fn wait_on_futexes(futexes: &[FutexWait], timeout: Duration) -> Result<(), Errno> {
    let deadline =
        clock_gettime(ClockId::Monotonic) + Timespec::try_from(timeout).unwrap_or_default();
    let (first, count, clock) = (futexes.as_ptr(), futexes.len(), libc::CLOCK_MONOTONIC);
    // SAFETY: the kernel only reads the entries and the futexes, and checks their addresses.
    match unsafe {
        libc::syscall(libc::SYS_futex_waitv, first, count, 0, &raw const deadline, clock)
    } {
        0.. => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NOSYS)),
    }
}

#[repr(C)]
pub struct Doorbell {
    futex: AtomicU32,
    /// The processes that have opened it.
    rank_count: AtomicU32,
}

impl Doorbell {
    /// Maps the POSIX shared memory object for `launch_id`, and creates it if necessary.
    pub fn open(launch_id: u64) -> io::Result<&'static Self> {
        // Linux 5.16 added the call. It rejects an empty list.
        if let Err(error) = wait_on_futexes(&[], Duration::ZERO)
            && error != Errno::INVAL
        {
            return Err(error.into());
        }
        let (name, flags) =
            (format_name(launch_id), libc::O_RDWR | libc::O_CREAT | libc::O_CLOEXEC);
        // SAFETY: `name` is a C string, and a successful call returns a new descriptor.
        let file = unsafe {
            match libc::shm_open(name.as_ptr(), flags, 0o600) {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor),
            }
        };
        if rustix::fs::fstat(&file)?.st_uid != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        rustix::fs::fallocate(
            &file,
            rustix::fs::FallocateFlags::empty(),
            0,
            size_of::<Self>() as u64,
        )?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new and never unmapped, and any bytes are a valid `Doorbell`.
        let doorbell = unsafe {
            &*mmap(std::ptr::null_mut(), size_of::<Self>(), protection, MapFlags::SHARED, &file, 0)?
                .cast::<Self>()
        };
        doorbell.rank_count.fetch_add(1, Relaxed);
        Ok(doorbell)
    }

    /// Call it once all ranks have opened the doorbell.
    pub fn remove_name(launch_id: u64) {
        // SAFETY: the name is a C string.
        unsafe { libc::shm_unlink(format_name(launch_id).as_ptr()) };
    }

    pub fn get_rank_count(&self) -> u32 {
        self.rank_count.load(Relaxed)
    }

    /// Returns the futex's value, which the next ring changes. Poll the MPI library after this.
    pub fn arm(&self) -> u32 {
        self.futex.fetch_or(ARMED, SeqCst) | ARMED
    }

    pub fn has_rung(&self, armed_value: u32) -> bool {
        self.futex.load(Relaxed) != armed_value
    }

    pub fn get_futex_wait(&self, armed_value: u32) -> FutexWait {
        FutexWait::new(self.futex.as_ptr(), armed_value)
    }

    /// It costs one load unless the doorbell is armed. Without a fence it can miss a rank that arms
    /// at the same moment, so the first sleep after arming must be short.
    #[inline(always)]
    pub fn ring(&self) {
        let value = self.futex.load(Relaxed);
        if value & ARMED != 0 {
            self.wake_sleepers(value);
        }
    }

    #[cold]
    fn wake_sleepers(&self, value: u32) {
        if self.futex.compare_exchange(value, value.wrapping_add(1), SeqCst, Relaxed).is_ok() {
            let _ = futex::wake(&self.futex, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

fn format_name(launch_id: u64) -> CString {
    CString::new(format!("/trunkline-doorbell-{launch_id:016x}")).unwrap_or_default()
}
