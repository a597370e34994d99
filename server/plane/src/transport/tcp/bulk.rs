//! Bulk writes on a TCP connection, each preceded by its chunk id and length.
//!
//! The pages of a long chunk go to the socket by reference, and the target is filled straight from it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::net::sockopt::set_tcp_cork;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use smallvec::SmallVec;
use trunkline_proto::shm::{Bytes, Shared};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::check_transferred_len;
use crate::transport::{Chunk, ChunkId, ConnectionId, EventSink};

/// What one round moves in each direction, so that frames do not wait for long.
const ROUND_BYTES: usize = 512 << 10;
/// Shorter chunks are copied, several in one call, as each call sends at least one packet.
const MIN_REFERENCE_BYTES: usize = 64 << 10;
const MAX_GATHERED_PARTS: usize = 128;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    chunk_id: ChunkId,
    len: u32,
}

enum Part {
    Header(Header),
    /// With the id of the write that it ends.
    Payload(Chunk, Option<ChunkId>),
}

impl Part {
    fn len(&self) -> usize {
        match self {
            Self::Header(_) => size_of::<Header>(),
            Self::Payload(chunk, _) => chunk.bytes.len(),
        }
    }

    /// Its chunk, if that goes to the socket by reference.
    fn get_referenced_chunk(&self) -> Option<&Chunk> {
        match self {
            Self::Payload(chunk, _) if chunk.bytes.len() >= MIN_REFERENCE_BYTES => Some(chunk),
            _ => None,
        }
    }
}

pub(super) struct BulkLane {
    pub(super) stream: TcpStream,
    outgoing: VecDeque<Part>,
    /// How much of the first part has been sent.
    sent: usize,
    granted: FxHashMap<ChunkId, Shared<Bytes>>,
    /// The next chunk's header, and how much of it has arrived.
    header: Header,
    header_len: usize,
    /// The chunk that is arriving, and how much of it has.
    target: Option<(ChunkId, Shared<Bytes>)>,
    payload_len: usize,
}

impl BulkLane {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            outgoing: VecDeque::new(),
            sent: 0,
            granted: FxHashMap::default(),
            header: Header::new_zeroed(),
            header_len: 0,
            target: None,
            payload_len: 0,
        }
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Closes it, and makes the kernel release the pages that it has not sent.
    pub(super) fn discard(self) {
        let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
    }

    pub(super) fn add_grant(&mut self, chunk_id: ChunkId, target: &Chunk) {
        self.granted.insert(chunk_id, target.bytes.clone());
    }

    pub(super) fn revoke_grant(&mut self, chunk_id: ChunkId) -> io::Result<()> {
        let granted = self.granted.remove(&chunk_id).map(drop);
        granted.ok_or_else(|| io::Error::other("the peer refused a chunk that it is writing"))
    }

    pub(super) fn queue_write(&mut self, chunk_id: ChunkId, source: &[Chunk]) {
        let len = source.iter().map(|chunk| chunk.bytes.len() as u32).sum();
        self.outgoing.push_back(Part::Header(Header { chunk_id, len }));
        for (index, chunk) in source.iter().enumerate() {
            let completed_id = (index + 1 == source.len()).then_some(chunk_id);
            self.outgoing.push_back(Part::Payload(chunk.clone(), completed_id));
        }
    }

    pub(super) fn flush(&mut self, id: ConnectionId, sink: &mut dyn EventSink) -> io::Result<()> {
        // Each `sendfile` would otherwise end with a short packet of its own.
        let is_corked = self.outgoing.len() > 2;
        if is_corked {
            set_tcp_cork(&self.stream, true)?;
        }
        let mut budget_bytes = ROUND_BYTES;
        while let Some(part) = self.outgoing.front().filter(|_| budget_bytes > 0) {
            let (result, requested_len) = match part.get_referenced_chunk() {
                Some(chunk) => self.send_file_range(chunk, budget_bytes)?,
                None => self.send_copied_parts(budget_bytes),
            };
            let len = check_transferred_len(result)?;
            // A header that counted would leave the last bytes of a full chunk for the next round.
            if len > size_of::<Header>() {
                budget_bytes = budget_bytes.saturating_sub(len);
            }
            self.sent += len;
            while self.outgoing.front().is_some_and(|part| part.len() <= self.sent)
                && let Some(part) = self.outgoing.pop_front()
            {
                self.sent -= part.len();
                if let Part::Payload(_, Some(chunk_id)) = part {
                    sink.on_write_completed(id, chunk_id);
                }
            }
            if len < requested_len {
                break;
            }
        }
        if is_corked {
            set_tcp_cork(&self.stream, false)?;
        }
        Ok(())
    }

    /// Continues `chunk`, the first part. Returns the call's result, and the length that it was given.
    fn send_file_range(
        &self,
        chunk: &Chunk,
        max_len: usize,
    ) -> io::Result<(rustix::io::Result<usize>, usize)> {
        let (file, mut offset) =
            chunk.segment.areas().locate(chunk.area, chunk.offset + self.sent as u64)?;
        let len = (chunk.bytes.len() - self.sent).min(max_len);
        Ok((rustix::fs::sendfile(&self.stream, &*file, Some(&mut offset), len), len))
    }

    /// The same for the leading parts that are copied, up to about `max_len` bytes.
    fn send_copied_parts(&self, max_len: usize) -> (rustix::io::Result<usize>, usize) {
        let (mut slices, mut len) = (SmallVec::<[_; 8]>::new(), 0);
        let mut flags = SendFlags::NOSIGNAL;
        for part in self.outgoing.iter().take(MAX_GATHERED_PARTS) {
            if len >= max_len || part.get_referenced_chunk().is_some() {
                flags.set(SendFlags::MORE, len < max_len);
                break;
            }
            let bytes = match part {
                Part::Header(header) => header.as_bytes(),
                // SAFETY: the range is mapped, and only the kernel reads through the slice.
                Part::Payload(chunk, _) => unsafe {
                    std::slice::from_raw_parts(chunk.bytes.as_ptr(), chunk.bytes.len())
                },
            };
            let start = if slices.is_empty() { self.sent } else { 0 };
            slices.push(IoSlice::new(&bytes[start..]));
            len += bytes.len() - start;
        }
        (sendmsg(&self.stream, &slices, &mut SendAncillaryBuffer::default(), flags), len)
    }

    pub(super) fn receive(&mut self, id: ConnectionId, sink: &mut dyn EventSink) -> io::Result<()> {
        let mut budget_bytes = ROUND_BYTES;
        while budget_bytes > 0 {
            let (payload, is_last_part) = match &self.target {
                Some((_, target)) => {
                    let missing_len = target.len() - self.payload_len;
                    let len = missing_len.min(budget_bytes);
                    (target.slice(self.payload_len, len), len == missing_len)
                }
                None => (Bytes::from_mut(&mut []), true),
            };
            // The call that ends a chunk also reads the next header.
            let header = &mut self.header.as_mut_bytes()[self.header_len..];
            let header = if is_last_part { header } else { &mut [] };
            let requested_len = payload.len() + header.len();
            let len = check_transferred_len(receive_into(&self.stream, payload, header))?;
            let payload_len = len.min(payload.len());
            self.payload_len += payload_len;
            self.header_len += len - payload_len;
            budget_bytes -= payload_len;
            if let Some((chunk_id, _)) =
                self.target.take_if(|(_, target)| target.len() == self.payload_len)
            {
                sink.on_chunk_received(id, chunk_id);
            }
            if self.header_len == size_of::<Header>() {
                self.start_chunk()?;
            }
            if len < requested_len {
                break;
            }
        }
        Ok(())
    }

    /// Selects the target that the complete header names.
    fn start_chunk(&mut self) -> io::Result<()> {
        let Header { chunk_id, len } = self.header;
        let target = self.granted.remove(&chunk_id).filter(|target| target.len() == len as usize);
        let target = target.ok_or_else(|| {
            io::Error::other(format!("the peer wrote {len} bytes that were not granted"))
        })?;
        (self.target, self.header_len, self.payload_len) = (Some((chunk_id, target)), 0, 0);
        Ok(())
    }
}

/// Fills `payload` and then `header`. A client may be writing the former too, so it cannot be
/// borrowed as a slice.
fn receive_into(
    stream: &TcpStream,
    payload: &Bytes,
    header: &mut [u8],
) -> rustix::io::Result<usize> {
    let parts = [(payload.as_ptr(), payload.len()), (header.as_mut_ptr(), header.len())]
        .map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len });
    // SAFETY: both ranges are mapped and writable, and `Bytes` allows any bytes at any time.
    let len = unsafe { libc::readv(stream.as_raw_fd(), parts.as_ptr(), parts.len() as _) };
    usize::try_from(len).map_err(|_| {
        rustix::io::Errno::from_io_error(&io::Error::last_os_error())
            .unwrap_or(rustix::io::Errno::IO)
    })
}
