//! Passes a caller's pages to a socket by reference, through a pipe, which saves the kernel's copy.
//!
//! The kernel may read the pages until the other end has received them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::pipe::{
    IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice,
};
use smallvec::SmallVec;
use trunkline_proto::shm::Bytes;

use super::{BufferList, SendBuffer};
use crate::sys::StreamSocket;

/// It counts against the user's `fs.pipe-user-pages-soft`, which is 64 MiB by default.
const PIPE_BYTES: usize = 128 << 10;

pub(crate) struct PagePipe {
    reader: OwnedFd,
    writer: OwnedFd,
    /// The bytes in the pipe, for which the socket has had no space.
    held_len: usize,
}

impl PagePipe {
    pub(crate) fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // A smaller pipe only takes more system calls.
        let _ = fcntl_setpipe_size(&writer, PIPE_BYTES);
        Ok(Self { reader, writer, held_len: 0 })
    }

    /// Passes as much of `data` as fits, up to about `max_len` bytes, to `socket`, which has
    /// `O_NONBLOCK`. Advances `data`, and returns by how much. The next call must be for the same list.
    ///
    /// After a failure, such as from a seccomp filter or for device memory, nothing has been passed
    /// and the pipe must be dropped.
    pub(crate) fn send_pages(
        &mut self,
        socket: &StreamSocket,
        data: &mut BufferList<SendBuffer>,
        max_len: usize,
    ) -> io::Result<usize> {
        let mut sent_len = 0;
        let result = suppress_sigpipe(|| {
            while sent_len < max_len && data.remaining_len() > 0 {
                if self.held_len == 0 {
                    self.held_len = self.add_pages(data)?;
                }
                let mut flags = SpliceFlags::NONBLOCK;
                flags.set(SpliceFlags::MORE, self.held_len < data.remaining_len());
                let len = splice(&self.reader, None, socket, None, self.held_len, flags)?;
                data.advance(len);
                (sent_len, self.held_len) = (sent_len + len, self.held_len - len);
                if self.held_len > 0 {
                    return Err(Errno::AGAIN);
                }
            }
            Ok(())
        });
        match result {
            Err(error) if sent_len == 0 && !matches!(error, Errno::AGAIN | Errno::INTR) => {
                Err(error.into())
            }
            _ => Ok(sent_len),
        }
    }

    fn add_pages(&self, data: &BufferList<SendBuffer>) -> rustix::io::Result<usize> {
        // SAFETY: the ranges are readable, and only the kernel reads through the slices. The
        // descriptor is the pipe's writing end, so the call writes no memory.
        unsafe {
            let describe_part = |part: &Bytes| {
                IoSliceRaw::from_slice(std::slice::from_raw_parts(part.as_ptr(), part.len()))
            };
            let parts: SmallVec<[_; 16]> =
                data.iterate_parts(PIPE_BYTES).map(describe_part).collect();
            vmsplice(&self.writer, &parts, SpliceFlags::NONBLOCK)
        }
    }
}

/// Discards the SIGPIPE that a failed `write` raises, as `splice` has no `MSG_NOSIGNAL`.
fn suppress_sigpipe(write: impl FnOnce() -> rustix::io::Result<()>) -> rustix::io::Result<()> {
    let [mut sigpipe, mut saved_mask, mut pending] = [MaybeUninit::<libc::sigset_t>::uninit(); 3];
    // SAFETY: each signal set is filled before it is read, and the thread's mask is restored.
    unsafe {
        libc::sigemptyset(sigpipe.as_mut_ptr());
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), saved_mask.as_mut_ptr());
        let was_blocked = libc::sigismember(saved_mask.as_ptr(), libc::SIGPIPE) == 1;
        // Such a signal is the program's own.
        let was_pending = was_blocked
            && libc::sigpending(pending.as_mut_ptr()) == 0
            && libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 1;
        let result = write();
        if result.is_err() && !was_pending {
            let no_wait: libc::timespec = std::mem::zeroed();
            libc::sigtimedwait(sigpipe.as_ptr(), std::ptr::null_mut(), &no_wait);
        }
        if !was_blocked {
            libc::pthread_sigmask(libc::SIG_UNBLOCK, sigpipe.as_ptr(), std::ptr::null_mut());
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::memory::InFlightBuffer;
    use crate::sys::{ProcessMark, check_in_child};

    fn create_socket_pair() -> (StreamSocket, UnixStream) {
        let (socket, peer) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        (StreamSocket::new(socket.into(), ProcessMark::new().unwrap()), peer)
    }

    #[test]
    fn pages_arrive_in_order_through_a_full_socket() {
        let bytes: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
        let (owner, data) = InFlightBuffer::new(bytes);
        let parts = [data.slice(0, 5), data.slice(5, 1_000_000), data.slice(1_000_005, 1_999_995)];
        let (mut list, mut pipe) = (BufferList::from_iter(parts), PagePipe::new().unwrap());
        let ((socket, peer), mut received) = (create_socket_pair(), Vec::new());
        while list.remaining_len() > 0 {
            let len = pipe.send_pages(&socket, &mut list, usize::MAX).unwrap();
            (&peer).take(len as u64).read_to_end(&mut received).unwrap();
        }
        assert!(received == owner.into_inner());
    }

    #[test]
    fn closed_peer_raises_no_signal() {
        let mut list = BufferList::from(InFlightBuffer::new(&b"closed"[..]).1);
        let mut pipe = PagePipe::new().unwrap();
        let (socket, peer) = UnixStream::pair().unwrap();
        peer.shutdown(std::net::Shutdown::Both).unwrap();
        let socket = StreamSocket::new_inheritable(socket.into());
        assert!(check_in_child(|| {
            // SAFETY: the child has one thread, and no handler that this replaces.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            pipe.send_pages(&socket, &mut list, usize::MAX).is_err()
        }));
    }
}
