//! Detects that a value was inherited by a forked child, without a hook or a system call.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Identifies the process that created it.
#[derive(Debug, Clone, Copy)]
pub struct ProcessMark {
    /// In a page that the kernel clears in a child.
    current: &'static AtomicU64,
    creator: u64,
}

impl ProcessMark {
    /// The mark of the calling process.
    pub fn new() -> io::Result<Self> {
        static PAGE: OnceLock<rustix::io::Result<&'static AtomicU64>> = OnceLock::new();
        /// A child inherits this, so its marks differ from all of its ancestors'.
        static LAST_MARK: AtomicU64 = AtomicU64::new(0);
        let current = (*PAGE.get_or_init(map_page))?;
        let _ = current.compare_exchange(0, LAST_MARK.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
        Ok(Self { current, creator: current.load(Relaxed) })
    }

    /// Makes the value behave as it would in a forked child.
    pub(crate) fn mark_inherited(&mut self) {
        self.creator = u64::MAX;
    }

    /// Whether the calling process is a forked child of the creator.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.current.load(Relaxed) != self.creator
    }
}

/// Maps a word that the kernel clears in a forked child.
pub(super) fn map_page() -> rustix::io::Result<&'static AtomicU64> {
    let (len, access) = (size_of::<AtomicU64>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a fresh, zeroed page that is never unmapped, and reached only as this atomic.
    unsafe {
        let page = mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
        mm::madvise(page, len, Advice::LinuxWipeOnFork)?;
        Ok(&*page.cast())
    }
}
