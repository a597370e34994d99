//! The library's own threads, which must not receive the application's signals.

use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::thread::{self, Builder, JoinHandle};

use super::fork::ProcessMark;

/// A thread that has all signals blocked. Dropping this detaches it.
pub struct LibraryThread {
    /// A forked child inherits the handle without the thread, and must not use it.
    handle: ManuallyDrop<Option<JoinHandle<()>>>,
    process: ProcessMark,
}

impl LibraryThread {
    /// Runs `body` on a new thread.
    pub fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let process = ProcessMark::new()?;
        let (mut full_mask, mut saved_mask) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each signal set is filled before it is read.
        let handle = unsafe {
            libc::sigfillset(full_mask.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, full_mask.as_ptr(), saved_mask.as_mut_ptr());
            let handle = Builder::new().name("trunkline".into()).spawn(body);
            libc::pthread_sigmask(libc::SIG_SETMASK, saved_mask.as_ptr(), std::ptr::null_mut());
            handle
        };
        Ok(Self { handle: ManuallyDrop::new(Some(handle?)), process })
    }

    /// Whether this process is a forked child, in which the thread does not exist.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    pub(crate) fn unpark(&self) {
        self.handle.iter().for_each(|handle| handle.thread().unpark());
    }

    /// Waits for the thread to exit, unless it is the caller or does not exist.
    pub(crate) fn join(mut self) {
        if !self.is_inherited()
            && let Some(handle) =
                self.handle.take_if(|handle| handle.thread().id() != thread::current().id())
        {
            // The panic hook has reported any panic.
            let _ = handle.join();
        }
    }
}

impl Drop for LibraryThread {
    fn drop(&mut self) {
        if !self.is_inherited() {
            drop(Option::take(&mut self.handle));
        }
    }
}
