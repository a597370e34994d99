//! Reads the frames of one direct connection, and owns the receives that wait for its payloads.

use std::ops::Range;

use rustc_hash::FxHashMap;
use trunkline_proto::shm::Bytes;
use zerocopy::FromBytes;

use super::frame::{FRAME_HEADER_BYTES, FrameHeader, MAX_MESSAGE_BYTES};
use crate::sys::{SocketFailure, StreamSocket};
use crate::transport::streams::IncomingPayload;

/// What a read takes beyond the current frame. A payload that it includes is copied twice.
const READ_AHEAD_BYTES: usize = 8 << 10;
/// A long message is usually a fragment that others follow, so the buffer holds three.
const BUFFER_BYTES: usize = 3 * (FRAME_HEADER_BYTES + MAX_MESSAGE_BYTES) + READ_AHEAD_BYTES;

/// The bytes that have been read from a socket and not parsed. It is a value of its own, so that a
/// message in it can be handled while the connection sends.
#[derive(Default)]
pub(in crate::transport) struct ReadBuffer {
    bytes: Box<[u8]>,
    unparsed: Range<usize>,
}

impl ReadBuffer {
    pub(super) fn new() -> Self {
        Self { bytes: vec![0; BUFFER_BYTES].into(), unparsed: 0..0 }
    }

    #[inline]
    pub(in crate::transport) fn get_bytes(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range]
    }

    /// The header of the next frame, if that and its message are complete.
    #[inline]
    pub(super) fn peek_frame(&self) -> Result<Option<FrameHeader>, SocketFailure> {
        let Ok((header, rest)) = FrameHeader::read_from_prefix(&self.bytes[self.unparsed.clone()])
        else {
            return Ok(None);
        };
        match usize::from(header.message_len) {
            len if len > MAX_MESSAGE_BYTES => Err(SocketFailure),
            len => Ok((len <= rest.len()).then_some(header)),
        }
    }

    /// Removes the frame that has `header`, except its payload. Returns the range of its message.
    #[inline]
    pub(super) fn pop_frame(&mut self, header: &FrameHeader) -> Range<usize> {
        let start = self.unparsed.start + FRAME_HEADER_BYTES;
        self.unparsed.start = start + usize::from(header.message_len);
        start..self.unparsed.start
    }

    /// Reads more of an incomplete frame.
    #[inline]
    pub(super) fn read_frame(&mut self, socket: &StreamSocket) -> Result<ReadSize, SocketFailure> {
        if self.unparsed.start > 0 {
            self.bytes.copy_within(self.unparsed.clone(), 0);
            self.unparsed = 0..self.unparsed.len();
        }
        let header = FrameHeader::read_from_prefix(&self.bytes[self.unparsed.clone()]);
        let message_len = header.map_or(0, |(header, _)| usize::from(header.message_len));
        let end = match message_len {
            READ_AHEAD_BYTES.. => BUFFER_BYTES,
            _ => FRAME_HEADER_BYTES + message_len + READ_AHEAD_BYTES,
        };
        self.read_until(socket, end)
    }

    #[inline]
    fn read_until(&mut self, socket: &StreamSocket, end: usize) -> Result<ReadSize, SocketFailure> {
        let target = Bytes::from_mut(&mut self.bytes[self.unparsed.end..end]);
        let len = socket.receive_into(target)?;
        self.unparsed.end += len;
        Ok(ReadSize::new(len, target.len()))
    }
}

/// How much a read has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadSize {
    Empty,
    /// All that had arrived.
    Partial,
    /// All that was asked for, so more may have arrived.
    Full,
}

impl ReadSize {
    #[inline]
    fn new(len: usize, requested_len: usize) -> Self {
        match len {
            0 => Self::Empty,
            _ if len < requested_len => Self::Partial,
            _ => Self::Full,
        }
    }
}

struct CurrentPayload {
    len: usize,
    read_bytes: usize,
    /// The id of its send, while the message that it is attached to is being handled.
    attached_send_id: Option<u32>,
    /// Bytes beyond its buffer, or all if this is `None`, are dropped.
    target: Option<IncomingPayload>,
}

#[derive(Default)]
pub(super) struct PayloadReader {
    current: Option<CurrentPayload>,
    /// The receives whose payloads have been requested and have not started.
    requested: FxHashMap<u32, IncomingPayload>,
}

impl PayloadReader {
    /// Whether the next bytes of the connection are those of a payload.
    #[inline]
    pub(super) fn is_reading(&self) -> bool {
        self.current.is_some()
    }

    /// Starts the payload of the frame with `header`.
    pub(super) fn start_payload(&mut self, header: &FrameHeader) {
        let (id, is_attached) = (header.payload_id, header.message_len > 0);
        self.current = Some(CurrentPayload {
            len: header.payload_len as usize,
            read_bytes: 0,
            attached_send_id: is_attached.then_some(id),
            target: if is_attached { None } else { self.requested.remove(&id) },
        });
    }

    /// Directs the payload of send `send_id` to `incoming`. Returns whether it is attached to the
    /// message that is being handled; if not, it must be requested.
    pub(super) fn expect_payload(&mut self, send_id: u32, incoming: IncomingPayload) -> bool {
        match &mut self.current {
            Some(current) if current.attached_send_id == Some(send_id) => {
                (current.attached_send_id, current.target) = (None, Some(incoming));
                true
            }
            _ => {
                self.requested.insert(incoming.receive_id, incoming);
                false
            }
        }
    }

    /// Moves the current payload's bytes out of `buffer`. Returns the id of its receive, if it has
    /// one and is now complete.
    pub(super) fn take_buffered(&mut self, buffer: &mut ReadBuffer) -> Option<u32> {
        let current = self.current.as_mut()?;
        current.attached_send_id = None;
        let len = buffer.unparsed.len().min(current.len - current.read_bytes);
        if let Some(target) = &mut current.target {
            target.buffers.append_bytes(&buffer.bytes[buffer.unparsed.start..][..len]);
        }
        buffer.unparsed.start += len;
        current.read_bytes += len;
        let complete = self.current.take_if(|current| current.read_bytes == current.len)?;
        complete.target.map(|target| target.receive_id)
    }

    /// Reads more of the current payload, after [`take_buffered`](Self::take_buffered) has emptied
    /// `buffer`: into its receive's buffer, or else into `buffer`.
    pub(super) fn read_payload(
        &mut self,
        socket: &StreamSocket,
        buffer: &mut ReadBuffer,
    ) -> Result<ReadSize, SocketFailure> {
        if let Some(current) = &mut self.current
            && let Some(IncomingPayload { buffers, .. }) = &mut current.target
            && let requested_len @ 1.. =
                buffers.remaining_len().min(current.len - current.read_bytes)
        {
            let len = socket.receive_parts(buffers.iterate_parts(requested_len))?;
            buffers.advance(len);
            current.read_bytes += len;
            return Ok(ReadSize::new(len, requested_len));
        }
        buffer.unparsed = 0..0;
        buffer.read_until(socket, BUFFER_BYTES)
    }

    /// The destination of receive `receive_id`, if that waits for a payload.
    pub(super) fn find_target(&mut self, receive_id: u32) -> Option<&mut IncomingPayload> {
        let current = self.current.as_mut().and_then(|current| current.target.as_mut());
        current
            .filter(|target| target.receive_id == receive_id)
            .or(self.requested.get_mut(&receive_id))
    }

    /// The ids of the receives that wait for a payload.
    pub(super) fn into_receive_ids(self) -> impl Iterator<Item = u32> {
        let current = self.current.and_then(|current| Some(current.target?.receive_id));
        current.into_iter().chain(self.requested.into_keys())
    }

    /// Has the payload of receive `receive_id`, or the rest of it, dropped.
    pub(super) fn remove_target(&mut self, receive_id: u32) {
        self.requested.remove(&receive_id);
        if let Some(current) = &mut self.current {
            current.target.take_if(|target| target.receive_id == receive_id);
        }
    }
}
