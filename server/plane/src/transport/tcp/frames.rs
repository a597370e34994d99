//! Frames on a TCP connection, each preceded by its length.
//!
//! All connections share one buffer for each direction. A connection keeps bytes of its own only
//! while a frame is half read or half written.

use std::io;
use std::net::TcpStream;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{FRAME_BYTES, check_transferred_len};
use crate::transport::{ConnectionId, EventSink, Lane};

const PREFIX_BYTES: usize = size_of::<u32>();
/// Half of an inbox, so that its endpoint can empty it between two reads of a backlog.
const READ_BYTES: usize = PREFIX_BYTES + FRAME_BYTES;
/// A partial frame, and one read.
const INCOMING_BYTES: usize = 2 * READ_BYTES;

pub(super) struct Buffers {
    outgoing: Box<[u8]>,
    incoming: Box<[u8]>,
}

impl Default for Buffers {
    fn default() -> Self {
        Self {
            outgoing: vec![0; PREFIX_BYTES + FRAME_BYTES].into(),
            incoming: vec![0; INCOMING_BYTES].into(),
        }
    }
}

impl Buffers {
    /// Where the next frame is built.
    pub(super) fn get_frame_buffer(&mut self) -> &mut [u8] {
        &mut self.outgoing[PREFIX_BYTES..]
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.outgoing.len() + self.incoming.len()
    }
}

pub(super) struct FrameLane {
    pub(super) stream: TcpStream,
    /// The end of a frame that the socket had no space for.
    unsent: Vec<u8>,
    /// The start of a frame that has not all arrived.
    partial_frame: Vec<u8>,
}

impl FrameLane {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self { stream, unsent: Vec::new(), partial_frame: Vec::new() }
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.unsent.capacity() + self.partial_frame.capacity()
    }

    /// Sends the frame of `len` bytes that was built in `buffers`.
    #[inline]
    pub(super) fn send(&mut self, buffers: &mut Buffers, len: usize) -> io::Result<()> {
        let bytes = &mut buffers.outgoing[..PREFIX_BYTES + len];
        bytes[..PREFIX_BYTES].copy_from_slice(&(len as u32).to_le_bytes());
        self.send_bytes(bytes)
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let unsent = std::mem::take(&mut self.unsent);
        if unsent.is_empty() { Ok(()) } else { self.send_bytes(&unsent) }
    }

    #[inline]
    fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        let sent = check_transferred_len(send(&self.stream, bytes, SendFlags::NOSIGNAL))?;
        self.unsent.extend_from_slice(&bytes[sent..]);
        Ok(())
    }

    /// Reads once, and reports the frames that are then complete. Returns whether bytes arrived.
    #[inline]
    pub(super) fn receive(
        &mut self,
        id: ConnectionId,
        buffers: &mut Buffers,
        sink: &mut dyn EventSink,
    ) -> io::Result<bool> {
        let partial_len = self.partial_frame.len();
        let free_space = &mut buffers.incoming[partial_len..][..READ_BYTES];
        let len = check_transferred_len(
            recv(&self.stream, free_space, RecvFlags::empty()).map(|(len, _)| len),
        )?;
        if len == 0 {
            return Ok(false);
        }
        buffers.incoming[..partial_len].copy_from_slice(&self.partial_frame);
        let mut bytes = &buffers.incoming[..partial_len + len];
        while let Some((prefix, rest)) = bytes.split_first_chunk() {
            let len = u32::from_le_bytes(*prefix) as usize;
            if len > FRAME_BYTES {
                return Err(io::Error::other(format!("the peer sent a frame of {len} bytes")));
            }
            let Some((frame, rest)) = rest.split_at_checked(len) else { break };
            sink.on_frame(id, Some(Lane(0)), frame);
            bytes = rest;
        }
        self.partial_frame = bytes.to_vec();
        Ok(true)
    }
}
