//! A stream socket that sends from and receives into callers' buffers, never blocks, raises no
//! SIGPIPE, and is closed in a forked child.

use std::cell::Cell;
use std::io::IoSlice;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, recv, sendmsg, shutdown};
use smallvec::SmallVec;
use trunkline_proto::shm::Bytes;

use super::fork::ProcessMark;

/// The descriptors of all of this process's [`StreamSocket`]s.
static OPEN_DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

fn lock_descriptors() -> MutexGuard<'static, Vec<RawFd>> {
    OPEN_DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// The lock, while this thread forks. A child would otherwise inherit it from a thread that it lacks.
    static FORK_GUARD: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn lock_before_fork() {
    let _ = FORK_GUARD.try_with(|guard| guard.set(Some(lock_descriptors())));
}

extern "C" fn unlock_in_parent() {
    let _ = FORK_GUARD.try_with(Cell::take);
}

extern "C" fn close_inherited_descriptors() {
    if let Ok(Some(mut descriptors)) = FORK_GUARD.try_with(Cell::take) {
        for descriptor in descriptors.drain(..) {
            // SAFETY: a `StreamSocket` that a child has inherited neither uses nor closes it.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// The socket has been closed or reset, or has timed out.
#[derive(Debug)]
pub(crate) struct SocketFailure;

/// The byte ranges of one write. Only the kernel reads them.
pub(crate) struct WriteParts<'a>(SmallVec<[IoSlice<'a>; 12]>);

impl<'a> WriteParts<'a> {
    #[inline]
    pub(crate) fn new(prefix: &'a [u8]) -> Self {
        let mut parts = Self(SmallVec::new());
        parts.push_slice(prefix);
        parts
    }

    #[inline]
    pub(crate) fn push_slice(&mut self, part: &'a [u8]) {
        if !part.is_empty() {
            self.0.push(IoSlice::new(part));
        }
    }

    #[inline]
    pub(crate) fn push_bytes(&mut self, part: &'a Bytes) {
        // SAFETY: the range is readable, and only the kernel reads through the slice.
        self.push_slice(unsafe { std::slice::from_raw_parts(part.as_ptr(), part.len()) });
    }

    #[inline]
    pub(crate) fn total_len(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }
}

pub(crate) struct StreamSocket {
    descriptor: ManuallyDrop<OwnedFd>,
    process: ProcessMark,
}

impl StreamSocket {
    pub(crate) fn new(descriptor: OwnedFd, process: ProcessMark) -> Self {
        static FORK_HANDLER: Once = Once::new();
        FORK_HANDLER.call_once(|| {
            // SAFETY: the child's handler neither blocks nor allocates.
            unsafe {
                libc::pthread_atfork(
                    Some(lock_before_fork),
                    Some(unlock_in_parent),
                    Some(close_inherited_descriptors),
                )
            };
        });
        lock_descriptors().push(descriptor.as_raw_fd());
        Self { descriptor: ManuallyDrop::new(descriptor), process }
    }

    /// Writes as much of `parts` as fits, and returns how many bytes that was. If `is_corked`, the
    /// kernel may hold them until the next write.
    #[inline]
    pub(crate) fn send_parts(
        &self,
        parts: WriteParts<'_>,
        is_corked: bool,
    ) -> Result<usize, SocketFailure> {
        let mut flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        flags.set(SendFlags::MORE, is_corked);
        match sendmsg(self, &parts.0, &mut SendAncillaryBuffer::default(), flags) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            result => result.or(Err(SocketFailure)),
        }
    }

    /// Reads what has arrived into `target`, which is not empty, and returns how many bytes that was.
    #[inline]
    pub(crate) fn receive_into(&self, target: &Bytes) -> Result<usize, SocketFailure> {
        let start = target.as_ptr().cast::<MaybeUninit<u8>>();
        // SAFETY: the range is writable, and only the kernel writes through the slice.
        let buffer = unsafe { std::slice::from_raw_parts_mut(start, target.len()) };
        check_received_len(recv(self, buffer, RecvFlags::DONTWAIT).map(|(_, len)| len))
    }

    /// Like [`receive_into`](Self::receive_into), for at most 1,024 `targets`, which may overlap.
    pub(crate) fn receive_parts<'a>(
        &self,
        targets: impl Iterator<Item = &'a Bytes>,
    ) -> Result<usize, SocketFailure> {
        let describe_target = |target: &Bytes| libc::iovec {
            iov_base: target.as_ptr().cast(),
            iov_len: target.len(),
        };
        let mut targets: SmallVec<[_; 4]> = targets.map(describe_target).collect();
        // SAFETY: a zeroed header is valid, and the kernel writes only the ranges, which are writable.
        let len = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (targets.as_mut_ptr(), targets.len() as _);
            libc::recvmsg(self.descriptor.as_raw_fd(), &mut header, libc::MSG_DONTWAIT)
        };
        check_received_len(usize::try_from(len).map_err(|_| {
            Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
        }))
    }
}

#[inline]
fn check_received_len(result: rustix::io::Result<usize>) -> Result<usize, SocketFailure> {
    match result {
        Ok(len @ 1..) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Ok(_) | Err(_) => Err(SocketFailure),
    }
}

impl AsFd for StreamSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for StreamSocket {
    fn drop(&mut self) {
        if self.process.is_inherited() {
            return;
        }
        // The service has a descriptor for it too, so closing alone would not tell the other end.
        let _ = shutdown(&*self, Shutdown::Both);
        lock_descriptors().retain(|&descriptor| descriptor != self.descriptor.as_raw_fd());
        // SAFETY: the descriptor is not used after this.
        unsafe { ManuallyDrop::drop(&mut self.descriptor) };
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn wrap_stream(stream: UnixStream) -> StreamSocket {
        StreamSocket::new(stream.into(), ProcessMark::new().unwrap())
    }

    impl StreamSocket {
        /// A socket that a forked child keeps.
        pub(crate) fn new_inheritable(descriptor: OwnedFd) -> Self {
            Self { descriptor: ManuallyDrop::new(descriptor), process: ProcessMark::new().unwrap() }
        }
    }

    /// Runs `check` in a forked child, and returns whether it passed without a signal.
    pub(crate) fn check_in_child(check: impl FnOnce() -> bool) -> bool {
        let mut status = 0;
        // SAFETY: the child runs only `check`, which takes no lock, and exits without unwinding.
        unsafe {
            match libc::fork() {
                0 => libc::_exit((!check()).into()),
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        status == 0
    }

    #[test]
    fn forked_child_has_no_descriptor_and_a_closed_peer_raises_no_signal() {
        let (first, second) = UnixStream::pair().unwrap();
        let (socket, peer) = (wrap_stream(first), wrap_stream(second));
        let descriptor = socket.as_fd().as_raw_fd();
        // SAFETY: it only queries the descriptor's flags.
        assert!(check_in_child(|| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == -1));
        assert_eq!(socket.send_parts(WriteParts::new(b"open"), false).ok(), Some(4));

        drop(peer);
        let copy = StreamSocket::new_inheritable(socket.as_fd().try_clone_to_owned().unwrap());
        assert!(check_in_child(|| {
            // SAFETY: the child has one thread, and no handler that this replaces.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            copy.send_parts(WriteParts::new(b"closed"), false).is_err()
        }));
    }
}
