//! A memfd that several processes map: its validation, growth and page allocation.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::cachestat::count_pages;
use super::{Bytes, MappingCharge, Shared};

/// The counts of a range that must all be short before it is taken to have holes.
const PAGE_COUNT_ATTEMPTS: usize = 4;

/// A memfd that is sealed against shrinking, so that no access below its length can fault.
pub struct MemoryFile {
    descriptor: OwnedFd,
    inode: u64,
    /// A lower bound of its length, which another process may increase.
    known_len: AtomicU64,
}

impl MemoryFile {
    /// Creates a sparse file of `len` bytes. `name` appears in `/proc/PID/maps`.
    pub fn create(name: &str, len: u64) -> io::Result<Self> {
        let descriptor = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fcntl_add_seals(&descriptor, SealFlags::SHRINK | SealFlags::SEAL)?;
        let file = Self::from_descriptor(descriptor)?;
        file.grow(len)?;
        Ok(file)
    }

    /// Validates a descriptor that may come from an untrusted process.
    pub fn from_descriptor(descriptor: OwnedFd) -> io::Result<Self> {
        // Only shared memory has seals. They are read first, as `stat` on another file may block.
        let seals = fs::fcntl_get_seals(&descriptor).unwrap_or(SealFlags::empty());
        let rejection_reason = if !seals.contains(SealFlags::SHRINK) {
            "is not a memfd with F_SEAL_SHRINK"
        } else if seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE) {
            "is sealed against writing"
        } else if fs::fstatfs(&descriptor)?.f_type != libc::TMPFS_MAGIC {
            "is on hugetlbfs, where an access can fault"
        } else {
            let stat = fs::fstat(&descriptor)?;
            let known_len = AtomicU64::new(stat.st_size as u64);
            return Ok(Self { descriptor, inode: stat.st_ino, known_len });
        };
        let message =
            format!("the descriptor {rejection_reason} (its seals are {:#x})", seals.bits());
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }

    /// Opens the memfd with `inode` through `link`, a path of the form `/proc/PID/fd/N`.
    ///
    /// The process can replace descriptor N at any time, so the link is resolved once, and its
    /// target is not opened before it has been identified.
    pub fn open_proc_link(link: &Path, inode: u64) -> Option<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(link).ok()?;
        let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
        let is_memfd = std::fs::read_link(&path).ok()?.to_str()?.starts_with("/memfd:");
        if !is_memfd || !handle.metadata().is_ok_and(|file| file.is_file() && file.ino() == inode) {
            return None;
        }
        Self::from_descriptor(File::options().read(true).write(true).open(path).ok()?.into()).ok()
    }

    /// Identifies the file among the node's memfds.
    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// The file's length. The kernel is queried only if the cached value is below `expected_len`.
    pub fn get_len(&self, expected_len: u64) -> io::Result<u64> {
        if self.known_len.load(Relaxed) < expected_len {
            self.known_len.fetch_max(fs::fstat(&self.descriptor)?.st_size as u64, Relaxed);
        }
        Ok(self.known_len.load(Relaxed))
    }

    /// Extends the file to at least `len` bytes, without allocating pages.
    ///
    /// It takes the inode's lock, which any holder of the file can keep, so the service calls it
    /// only on a file that it has not shared yet.
    pub fn grow(&self, len: u64) -> io::Result<()> {
        if self.get_len(len)? >= len {
            return Ok(());
        }
        // The kernel would answer with SIGXFSZ, which ends the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
            let message = format!(
                "a shared-memory file needs {len} bytes, but ulimit -f allows {limit} bytes"
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        match retry_on_intr(|| fs::ftruncate(&self.descriptor, len)) {
            // Another process has extended it further in the meantime.
            Err(Errno::PERM) if self.get_len(len)? >= len => Ok(()),
            result => Ok(result?),
        }
    }

    /// Maps `len` bytes at `offset`. Fails unless the file contains them.
    pub fn map(
        &self,
        offset: u64,
        len: usize,
        charge: Option<MappingCharge>,
    ) -> io::Result<Shared<Bytes>> {
        let end = offset.saturating_add(len as u64);
        let file_len = self.get_len(end)?;
        if end > file_len {
            let message =
                format!("offset {offset} + length {len} exceeds the memfd's {file_len} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        Shared::map(self.as_fd(), offset, len, charge)
    }

    /// Allocates the pages of a range, which charges them to the calling process.
    pub fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        Ok(retry_on_intr(|| fs::fallocate(self, FallocateFlags::KEEP_SIZE, offset, len))?)
    }

    /// Frees the pages of a range, which reads as zeros afterwards.
    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let mode = FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE;
        Ok(retry_on_intr(|| fs::fallocate(self, mode, offset, len))?)
    }

    /// Whether an access to a range would allocate pages. Fails before Linux 6.5.
    pub fn has_holes(&self, offset: u64, len: u64) -> io::Result<bool> {
        let page_bytes = rustix::param::page_size() as u64;
        let page_count = (offset + len).div_ceil(page_bytes) - offset / page_bytes;
        // The kernel counts without a lock, and on a busy machine sometimes misses pages.
        for _ in 0..PAGE_COUNT_ATTEMPTS {
            if len == 0 || count_pages(self.as_fd(), offset, len)? >= page_count {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn created_file_cannot_shrink() {
        let file = MemoryFile::create("test", 8192).unwrap();
        assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
        file.grow(4096).unwrap();
        assert_eq!(fs::fstat(&file).unwrap().st_size, 8192);
    }

    #[test]
    fn descriptors_that_can_fault_are_rejected() {
        let create_memfd = |seals| {
            let descriptor = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
            fs::fcntl_add_seals(&descriptor, seals).unwrap();
            descriptor
        };
        for (descriptor, expected) in [
            (create_memfd(SealFlags::GROW), "F_SEAL_SHRINK"),
            (File::open("/dev/null").unwrap().into(), "F_SEAL_SHRINK"),
            (create_memfd(SealFlags::SHRINK | SealFlags::WRITE), "sealed against writing"),
        ] {
            let error = MemoryFile::from_descriptor(descriptor).err().unwrap();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn mapping_beyond_end_fails_until_another_holder_grows_file() {
        let owner_file = MemoryFile::create("test", 4096).unwrap();
        let link = format!("/proc/self/fd/{}", owner_file.as_fd().as_raw_fd());
        assert!(MemoryFile::open_proc_link(link.as_ref(), owner_file.inode() + 1).is_none());
        let peer = MemoryFile::open_proc_link(link.as_ref(), owner_file.inode()).unwrap();
        let error = peer.map(4000, 200, None).err().unwrap();
        assert_eq!(error.to_string(), "offset 4000 + length 200 exceeds the memfd's 4096 bytes");

        owner_file.grow(8192).unwrap();
        owner_file.map(0, 8192, None).unwrap().write(4199, b"x");
        let mut byte = [0];
        peer.map(4000, 200, None).unwrap().read(199, &mut byte);
        assert_eq!(byte, *b"x");
    }

    /// The kernel miscounts a range that starts within a huge page when it preempts the caller.
    #[test]
    fn huge_pages_never_seem_to_have_holes_under_load() {
        const FILE_BYTES: u64 = 8 << 20;
        let file = MemoryFile::create("test", FILE_BYTES).unwrap();
        file.map(0, FILE_BYTES as usize, None).unwrap().prefer_huge_pages();
        file.allocate(0, FILE_BYTES).unwrap();
        let deadline = std::time::Instant::now() + std::time::Duration::from_millis(500);
        std::thread::scope(|scope| {
            for _ in 0..=std::thread::available_parallelism().unwrap().get().min(16) {
                scope.spawn(|| {
                    while std::time::Instant::now() < deadline {
                        assert!(!file.has_holes(2_800_000, 1_700_000).unwrap_or(false));
                    }
                });
            }
        });
    }
}
