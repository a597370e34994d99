//! Writes the frames of one direct connection, and owns what the socket has had no space for.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use trunkline_proto::ids::SequenceNumber;
use trunkline_proto::shm::Bytes;
use zerocopy::IntoBytes;

use super::frame::FrameHeader;
use crate::memory::{PagePipe, SendBuffer};
use crate::sys::{SocketFailure, StreamSocket, WriteParts};
use crate::transport::streams::OutgoingPayload;

/// The most that one call writes of a payload, so that the endpoint keeps receiving.
const MAX_WRITE_BYTES: usize = 2 << 20;

/// A batch is written when it has this many frames, or this many bytes.
const MAX_BATCH_FRAMES: usize = 128;
const MAX_BATCH_BYTES: usize = 48 << 10;

struct PartialPayload {
    payload: OutgoingPayload,
    /// Present while it is written by reference.
    pipe: Option<PagePipe>,
}

impl PartialPayload {
    /// Adds what one call writes to `parts`, and returns true, unless it is written by reference.
    fn push_copied_parts<'a>(&'a self, parts: &mut WriteParts<'a>) -> bool {
        if self.pipe.is_none() {
            let data = self.payload.data.iterate_parts(MAX_WRITE_BYTES);
            data.for_each(|part| parts.push_bytes(part));
        }
        self.pipe.is_none()
    }

    /// Records that `len` more bytes are in the socket. Returns whether all are.
    fn advance(&mut self, len: usize) -> bool {
        self.payload.data.advance(len);
        self.payload.data.remaining_len() == 0
    }
}

/// An empty pipe that an endpoint's connections share, as a user may have only so many.
pub(super) type SparePipe = Arc<Mutex<Option<PagePipe>>>;

pub(super) struct FrameWriter {
    /// The unwritten rest of the current frame's header and message, or of a batch of frames.
    unwritten: Vec<u8>,
    /// The frames in `unwritten`, while no write of them has been tried.
    batch_frame_count: usize,
    /// The current frame's payload.
    current: Option<PartialPayload>,
    /// The payloads that have been requested, by their send ids and with their receive ids.
    requested: FxHashMap<u32, (u32, OutgoingPayload)>,
    /// Their send ids in order, and some of cancelled ones.
    request_order: VecDeque<u32>,
    spare_pipe: SparePipe,
}

impl FrameWriter {
    pub(super) fn new(spare_pipe: SparePipe) -> Self {
        let (unwritten, batch_frame_count, current, requested, request_order) = Default::default();
        Self { unwritten, batch_frame_count, current, requested, request_order, spare_pipe }
    }

    /// Whether another frame can start.
    #[inline]
    pub(super) fn is_between_frames(&self) -> bool {
        self.unwritten.is_empty() && self.current.is_none()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.is_between_frames() && self.requested.is_empty()
    }

    /// Writes the batch, if there is one, and then `frames` with one system call. `payload` belongs
    /// to the last frame. Returns whether all but the payload is in the socket.
    #[inline]
    pub(super) fn write_frames(
        &mut self,
        socket: &StreamSocket,
        frames: &[(&FrameHeader, &Bytes)],
        payload: Option<OutgoingPayload>,
        is_corked: bool,
    ) -> Result<bool, SocketFailure> {
        let is_by_reference = payload.as_ref().is_some_and(|payload| payload.is_by_reference);
        let pipe = if is_by_reference { self.take_pipe() } else { None };
        let mut current = payload.map(|payload| PartialPayload { payload, pipe });
        let mut parts = WriteParts::new(&self.unwritten);
        for (header, message) in frames {
            parts.push_slice(header.as_bytes());
            parts.push_bytes(message);
        }
        let frame_bytes = parts.total_len();
        let has_pipe =
            current.as_ref().is_some_and(|current| !current.push_copied_parts(&mut parts));
        let len = socket.send_parts(parts, is_corked || has_pipe)?;
        self.batch_frame_count = 0;
        if len < frame_bytes {
            frames.iter().for_each(|(header, message)| self.copy_frame(header, message));
            self.unwritten.drain(..len);
        } else {
            self.unwritten.clear();
        }
        current.take_if(|current| current.advance(len.saturating_sub(frame_bytes)));
        self.current = current;
        if has_pipe {
            self.write_pages(socket);
        }
        Ok(len >= frame_bytes)
    }

    fn lock_spare_pipe(&self) -> MutexGuard<'_, Option<PagePipe>> {
        self.spare_pipe.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn take_pipe(&self) -> Option<PagePipe> {
        self.lock_spare_pipe().take().or_else(|| PagePipe::new().ok())
    }

    /// Continues the current payload by reference, and returns how many bytes the socket took.
    /// `None` if a header precedes it, or it must be copied.
    fn write_pages(&mut self, socket: &StreamSocket) -> Option<usize> {
        let current = self.current.as_mut().filter(|_| self.unwritten.is_empty())?;
        // The copy reports any failure of the socket itself.
        let Ok(len) =
            current.pipe.as_mut()?.send_pages(socket, &mut current.payload.data, MAX_WRITE_BYTES)
        else {
            current.pipe = None;
            return None;
        };
        if current.payload.data.remaining_len() == 0 {
            let pipe = self.current.take()?.pipe;
            *self.lock_spare_pipe() = pipe;
        }
        Some(len)
    }

    #[inline]
    fn copy_frame(&mut self, header: &FrameHeader, message: &Bytes) {
        self.unwritten.extend_from_slice(header.as_bytes());
        message.append_to(&mut self.unwritten);
    }

    #[inline]
    pub(super) fn has_batch(&self) -> bool {
        self.batch_frame_count > 0
    }

    /// Appends a frame to the batch, or starts one between frames. Returns whether it is full.
    #[inline]
    pub(super) fn append_frame(&mut self, header: &FrameHeader, message: &Bytes) -> bool {
        self.copy_frame(header, message);
        self.batch_frame_count += 1;
        self.batch_frame_count >= MAX_BATCH_FRAMES || self.unwritten.len() >= MAX_BATCH_BYTES
    }

    pub(super) fn queue_payload(&mut self, receive_id: u32, payload: OutgoingPayload) {
        self.request_order.push_back(payload.send_id);
        self.requested.insert(payload.send_id, (receive_id, payload));
    }

    /// Continues the current frame, or else starts the next requested payload with the ACK
    /// `acknowledged`. Returns whether the socket took any bytes or a frame has started.
    pub(super) fn write_pending(
        &mut self,
        socket: &StreamSocket,
        acknowledged: SequenceNumber,
    ) -> Result<bool, SocketFailure> {
        let empty = SendBuffer::EMPTY;
        if self.is_between_frames() {
            let next_request = std::iter::from_fn(|| self.request_order.pop_front())
                .find_map(|send_id| self.requested.remove(&send_id));
            let Some((payload_id, payload)) = next_request else { return Ok(false) };
            let payload_len = payload.data.len() as u64;
            let header = FrameHeader { payload_id, payload_len, ..FrameHeader::new(acknowledged) };
            let frames = [(&header, empty.bytes())];
            return self.write_frames(socket, &frames, Some(payload), false).map(|_| true);
        }
        if let Some(len) = self.write_pages(socket) {
            return Ok(len > 0);
        }
        let mut parts = WriteParts::new(&self.unwritten);
        if let Some(current) = &self.current {
            current.push_copied_parts(&mut parts);
        }
        let len = socket.send_parts(parts, false)?;
        let prefix_len = len.min(self.unwritten.len());
        self.unwritten.drain(..prefix_len);
        self.current.take_if(|current| current.advance(len - prefix_len));
        Ok(len > 0)
    }

    /// Drops the payloads of send `send_id`. Fails if one is partly written.
    pub(super) fn cancel_payload(&mut self, send_id: u32) -> Result<(), SocketFailure> {
        self.requested.remove(&send_id);
        match self.current.take_if(|current| current.payload.send_id == send_id) {
            Some(_) => Err(SocketFailure),
            None => Ok(()),
        }
    }

    pub(super) fn replace_payload(&mut self, send_id: u32, copy: SendBuffer) {
        if let Some(current) = &mut self.current {
            // It holds pages of the old buffer.
            current.pipe.take_if(|_| current.payload.send_id == send_id);
        }
        let current = self.current.iter_mut().map(|current| &mut current.payload);
        let payloads = current.chain(self.requested.get_mut(&send_id).map(|(_, payload)| payload));
        for payload in payloads.filter(|payload| payload.send_id == send_id) {
            payload.data.replace_buffers(copy.slice(0, payload.data.len()));
            payload.is_by_reference = false;
        }
    }
}
