//! One direct connection: merges its messages with those of the trunk, and acknowledges them.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use smallvec::SmallVec;
use trunkline_proto::ids::SequenceNumber;
use trunkline_proto::message::Header;
use trunkline_proto::shm::WindowScale;

use super::burst::{BurstDetector, MAX_BATCHED_MESSAGE_BYTES};
use super::frame::FrameHeader;
use super::reader::{PayloadReader, ReadBuffer, ReadSize};
use super::readiness::SocketSet;
use super::writer::FrameWriter;
use crate::clock;
use crate::memory::{RecvBuffer, SendBuffer};
use crate::sys::{SocketFailure, StreamSocket};
use crate::transport::interface::Payload;
use crate::transport::peer_map::PeerIndex;
use crate::transport::service::{LogRefusal, LoggedMessage, ServiceTransport};
use crate::transport::streams::{
    IncomingPayload, OutgoingPayload, PayloadArrival, PayloadCompletion, StreamId,
};

/// The received messages, or their bytes, that are acknowledged without waiting for a reply.
const ACK_MESSAGE_COUNT: u32 = 128;
const ACK_BYTES: usize = 64 << 10;
/// The round-trip time for which a flow's window suffices at a scale of 1.
const WINDOW_ROUND_TRIP_TIME: Duration = Duration::from_micros(100);
/// How long a sender waits for an ACK when its window is full, beyond two round trips. The receiver
/// is then taken to be computing, and the messages go through the trunk to its inbox.
const ACK_TIMEOUT: Duration = Duration::from_millis(1);
/// The longest payload that is attached to its RTS although no receive may have been posted.
const MAX_SPECULATIVE_BYTES: usize = 256 << 10;
/// The payloads that are not attached after the receiver has dropped one.
const SPECULATION_PAUSE: u32 = 16;
/// An RTS, and all but the last of its fragments.
const MAX_CORKED_FRAMES: usize = 3;
/// The reads of one poll.
const MAX_READ_COUNT: u32 = 16;

/// What has become of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::transport) enum SendOutcome {
    Sent,
    /// It has been sent, as part of a batch that is due to be written.
    BatchDue,
    /// It must be tried again.
    NoSpace,
    /// It must go through the trunk.
    UseTrunk,
}

/// One poll of a connection.
pub(in crate::transport) struct ReadPass {
    pub(in crate::transport) buffer: ReadBuffer,
    remaining_read_count: u32,
    has_progress: bool,
}

impl ReadPass {
    /// Limits the pass to the frames that have been read.
    #[inline]
    pub(in crate::transport) fn stop_reading(&mut self) {
        self.remaining_read_count = 0;
    }
}

pub(super) struct Connection {
    peer: PeerIndex,
    id: StreamId,
    socket: StreamSocket,
    round_trip_time: Duration,
    window_scale: u8,
    writer: FrameWriter,
    buffer: ReadBuffer,
    payloads: PayloadReader,
    burst: BurstDetector,
    /// Whether a frame has arrived, which shows that the peer has its end.
    is_confirmed: bool,
    has_failed: bool,
    /// Whether the next message in `buffer` follows some that are still coming through the trunk.
    has_gap: bool,
    /// What has been received since the last ACK.
    unacked_count: u32,
    unacked_bytes: usize,
    is_ack_due: bool,
    window_full_since: Option<Instant>,
    /// The messages up to and including the next one that is not corked.
    cork_count: usize,
    /// They are written with that message, straight from the send buffer pool.
    corked_frames: SmallVec<[(FrameHeader, LoggedMessage); MAX_CORKED_FRAMES]>,
    /// Whether the next message may wait in the kernel.
    is_delay_allowed: bool,
    /// Whether its messages are being handled. The replies are then written together.
    is_reading: bool,
    /// The send whose payload was last attached speculatively.
    speculative_send_id: Option<u32>,
    speculation_pause: u32,
    /// The events for which the socket is in the [`SocketSet`].
    interest: EventFlags,
}

impl Connection {
    pub(super) fn new(
        peer: PeerIndex,
        id: StreamId,
        socket: StreamSocket,
        writer: FrameWriter,
        round_trip_time: Duration,
    ) -> Self {
        let window_scale = 1 + round_trip_time.as_micros() / WINDOW_ROUND_TRIP_TIME.as_micros();
        Self {
            peer,
            id,
            socket,
            round_trip_time,
            window_scale: window_scale.min(WindowScale::MAX_FACTOR.into()) as u8,
            writer,
            buffer: ReadBuffer::new(),
            payloads: PayloadReader::default(),
            burst: BurstDetector::new(),
            is_confirmed: false,
            has_failed: false,
            has_gap: false,
            unacked_count: 0,
            unacked_bytes: 0,
            // The first ACK confirms the connection to the peer.
            is_ack_due: true,
            window_full_since: None,
            cork_count: 0,
            corked_frames: SmallVec::new(),
            is_delay_allowed: false,
            is_reading: false,
            speculative_send_id: None,
            speculation_pause: 0,
            interest: EventFlags::empty(),
        }
    }

    #[inline]
    pub(super) fn peer(&self) -> PeerIndex {
        self.peer
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        self.is_confirmed && !self.has_failed
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    #[inline]
    pub(super) fn has_gap(&self) -> bool {
        self.has_gap
    }

    /// Whether it has something to write, or must be closed.
    #[inline]
    pub(super) fn has_pending_work(&self) -> bool {
        self.has_failed || self.is_ack_due || !self.writer.is_idle()
    }

    /// Marks the connection as failed if `result` is a failure. It is closed by the next poll.
    #[inline]
    fn record_result<T: Default>(&mut self, result: Result<T, SocketFailure>) -> T {
        self.has_failed |= result.is_err();
        result.unwrap_or_default()
    }

    /// Registers the events that the connection waits for. A closing connection waits for none.
    pub(super) fn update_interest(&mut self, sockets: &SocketSet, key: usize, is_closing: bool) {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, !is_closing && !self.has_gap);
        interest.set(EventFlags::OUT, !is_closing && !self.writer.is_idle());
        match sockets.set_interest(&self.socket, key, self.interest, interest) {
            Ok(()) => self.interest = interest,
            Err(_) => self.has_failed = true,
        }
    }

    /// The next ACK.
    #[inline]
    fn take_ack(&mut self, service: &ServiceTransport) -> SequenceNumber {
        (self.unacked_count, self.unacked_bytes, self.is_ack_due) = (0, 0, false);
        service.get_expected(self.peer)
    }

    /// Has any received messages acknowledged by the next [`write_pending`](Self::write_pending).
    pub(super) fn request_ack(&mut self) {
        self.is_ack_due |= self.unacked_count > 0;
    }
}

/// Sending.
impl Connection {
    /// Whether a message of `len` bytes should go by the socket.
    #[inline(always)]
    pub(super) fn accepts_message(&mut self, len: usize, service: &ServiceTransport) -> bool {
        self.cork_count = self.cork_count.saturating_sub(1);
        self.burst.record_message(len, service.get_expected(self.peer));
        self.is_usable() && (self.writer.has_batch() || self.writer.is_between_frames())
    }

    /// Writes the batch, if there is one. Returns whether there was.
    #[inline]
    pub(super) fn write_batch(&mut self, service: &mut ServiceTransport) -> bool {
        let has_batch = self.writer.has_batch();
        if has_batch {
            let result = self.writer.write_frames(&self.socket, &[], None, false);
            if !self.record_result(result) {
                service.resync_flow(self.peer);
            }
        }
        has_batch
    }

    pub(super) fn cork_messages(&mut self, count: usize) {
        self.cork_count = count + 1;
    }

    pub(super) fn set_delay_allowed(&mut self, is_allowed: bool) {
        self.is_delay_allowed = is_allowed;
    }

    pub(super) fn window_scale(&self) -> usize {
        self.window_scale.into()
    }

    /// Whether `attached` should follow its RTS. See `PayloadStreams::try_send_attached`.
    pub(super) fn accepts_payload(
        &mut self,
        attached: &OutgoingPayload,
        is_expected: bool,
    ) -> bool {
        if is_expected {
            return true;
        }
        let is_accepted =
            attached.data.len() <= MAX_SPECULATIVE_BYTES && self.speculation_pause == 0;
        self.speculation_pause = self.speculation_pause.saturating_sub(1);
        self.speculative_send_id = is_accepted.then_some(attached.send_id);
        is_accepted
    }

    /// Logs and writes a message that the connection [accepts](Self::accepts_message).
    #[inline]
    pub(super) fn send_message(
        &mut self,
        service: &mut ServiceTransport,
        (header, payload): (Header, Payload<'_>),
        attached: Option<OutgoingPayload>,
    ) -> SendOutcome {
        let logged = match service.log_message(self.peer, header, payload, self.window_scale) {
            Ok(logged) => logged,
            Err(LogRefusal::UseTrunk) => {
                // The trunk takes over all logged messages.
                self.corked_frames.clear();
                return SendOutcome::UseTrunk;
            }
            Err(LogRefusal::NoSpace) => return self.wait_for_ack(),
        };
        self.window_full_since = None;
        let acknowledged = self.take_ack(service);
        let message = service.get_message_bytes(logged);
        let frame_header = FrameHeader {
            acknowledged,
            sequence: logged.sequence,
            message_len: message.len() as u16,
            is_urgent: logged.is_pool_low.into(),
            payload_id: attached.as_ref().map_or(0, |attached| attached.send_id),
            payload_len: attached.as_ref().map_or(0, |attached| attached.data.len() as u64),
        };
        if self.cork_count > 0 {
            self.corked_frames.push((frame_header, logged));
            return SendOutcome::Sent;
        }
        let may_batch = attached.is_none()
            && payload.len() <= MAX_BATCHED_MESSAGE_BYTES
            && self.corked_frames.is_empty();
        if may_batch && (self.is_reading || self.burst.is_flood() && !self.is_delay_allowed) {
            if self.writer.append_frame(&frame_header, message) {
                return SendOutcome::BatchDue;
            }
            if !self.is_reading {
                service.watch_batch(self.peer);
            }
            return SendOutcome::Sent;
        }
        let corked_frames = self.corked_frames.iter();
        let frames: SmallVec<[_; MAX_CORKED_FRAMES + 1]> = corked_frames
            .map(|(header, logged)| (header, service.get_message_bytes(*logged)))
            .chain([(&frame_header, message)])
            .collect();
        let result =
            self.writer.write_frames(&self.socket, &frames, attached, self.is_delay_allowed);
        drop(frames);
        self.corked_frames.clear();
        // The frame of that ACK pushes a delayed message out, unless another message does.
        self.is_ack_due |= self.is_delay_allowed;
        if !self.record_result(result) {
            // The send is complete, and its caller may make no further call.
            service.resync_flow(self.peer);
        }
        self.burst.record_write();
        SendOutcome::Sent
    }

    #[cold]
    fn wait_for_ack(&mut self) -> SendOutcome {
        let waited = clock::elapsed_since(*self.window_full_since.get_or_insert_with(clock::now));
        if waited < ACK_TIMEOUT + 2 * self.round_trip_time {
            SendOutcome::NoSpace
        } else {
            SendOutcome::UseTrunk
        }
    }

    pub(super) fn send_payload(&mut self, stream: StreamId, id: u32, outgoing: OutgoingPayload) {
        if self.speculative_send_id.take_if(|send_id| *send_id == outgoing.send_id).is_some() {
            self.speculation_pause = SPECULATION_PAUSE;
        }
        if stream == self.id {
            self.writer.queue_payload(id, outgoing);
        }
    }

    pub(super) fn cancel_outgoing(&mut self, send_id: u32) {
        self.speculative_send_id.take_if(|speculative_id| *speculative_id == send_id);
        let result = self.writer.cancel_payload(send_id);
        self.record_result(result);
    }

    pub(super) fn replace_outgoing(&mut self, send_id: u32, copy: SendBuffer) {
        self.writer.replace_payload(send_id, copy);
    }

    /// Writes more of a payload, or an ACK that is due. Returns whether anything was written.
    pub(super) fn write_pending(&mut self, service: &ServiceTransport) -> bool {
        if self.has_failed {
            return false;
        }
        let result = if self.is_ack_due && self.writer.is_idle() {
            let header = FrameHeader::new(self.take_ack(service));
            self.writer.write_frames(
                &self.socket,
                &[(&header, SendBuffer::EMPTY.bytes())],
                None,
                false,
            )
        } else {
            self.writer.write_pending(&self.socket, service.get_expected(self.peer))
        };
        self.record_result(result)
    }
}

/// Receiving.
impl Connection {
    #[inline]
    pub(super) fn start_pass(&mut self) -> ReadPass {
        self.is_reading = true;
        let buffer = std::mem::take(&mut self.buffer);
        ReadPass { buffer, remaining_read_count: MAX_READ_COUNT, has_progress: false }
    }

    /// Returns whether anything was read.
    #[inline]
    pub(super) fn finish_pass(&mut self, pass: ReadPass, service: &mut ServiceTransport) -> bool {
        (self.buffer, self.is_reading) = (pass.buffer, false);
        self.write_batch(service);
        pass.has_progress
    }

    /// Reads up to the next message that is in sequence, and returns its range in the buffer.
    #[inline]
    pub(super) fn read_message(
        &mut self,
        pass: &mut ReadPass,
        service: &mut ServiceTransport,
        completions: &mut VecDeque<PayloadCompletion>,
    ) -> Option<Range<usize>> {
        if self.has_failed {
            return None;
        }
        let result = self.read_frames(pass, service, completions);
        self.record_result(result)
    }

    #[inline]
    fn read_frames(
        &mut self,
        pass: &mut ReadPass,
        service: &mut ServiceTransport,
        completions: &mut VecDeque<PayloadCompletion>,
    ) -> Result<Option<Range<usize>>, SocketFailure> {
        loop {
            if self.payloads.is_reading()
                && let Some(receive_id) = self.payloads.take_buffered(&mut pass.buffer)
            {
                completions.push_back(PayloadCompletion {
                    peer: self.peer,
                    receive_id,
                    has_arrived: true,
                });
                // Its FIN should not wait for the next payload.
                pass.stop_reading();
            }
            if !self.payloads.is_reading()
                && let Some(header) = pass.buffer.peek_frame()?
            {
                self.is_confirmed = true;
                service.acknowledge_logged(self.peer, header.acknowledged);
                let distance = header.sequence.distance_from(service.get_expected(self.peer));
                self.has_gap = header.message_len > 0 && distance > 0;
                if self.has_gap {
                    return Ok(None);
                }
                pass.has_progress = true;
                match self.accept_frame(&header, pass) {
                    Some(message) if distance == 0 => return Ok(Some(message)),
                    _ => continue,
                }
            }
            if pass.remaining_read_count == 0 {
                return Ok(None);
            }
            self.write_batch(service);
            let size = if self.payloads.is_reading() {
                self.payloads.read_payload(&self.socket, &mut pass.buffer)?
            } else {
                pass.buffer.read_frame(&self.socket)?
            };
            match size {
                ReadSize::Empty => return Ok(None),
                ReadSize::Partial => pass.stop_reading(),
                ReadSize::Full => pass.remaining_read_count -= 1,
            }
            pass.has_progress = true;
        }
    }

    /// Removes a frame from the buffer, and returns the range of its message if it has one.
    #[inline]
    fn accept_frame(&mut self, header: &FrameHeader, pass: &mut ReadPass) -> Option<Range<usize>> {
        let message = pass.buffer.pop_frame(header);
        if header.payload_len > 0 {
            self.payloads.start_payload(header);
        }
        if message.is_empty() {
            return None;
        }
        self.unacked_count += 1;
        self.unacked_bytes += message.len();
        self.is_ack_due |= header.is_urgent != 0
            || self.unacked_count >= ACK_MESSAGE_COUNT
            || self.unacked_bytes >= ACK_BYTES;
        Some(message)
    }

    pub(super) fn expect_payload(
        &mut self,
        send_id: u32,
        incoming: IncomingPayload,
    ) -> PayloadArrival {
        match self.payloads.expect_payload(send_id, incoming) {
            true => PayloadArrival::Attached,
            false => PayloadArrival::OnRequest(self.id),
        }
    }

    pub(super) fn replace_incoming(&mut self, receive_id: u32, scratch: RecvBuffer) {
        if let Some(target) = self.payloads.find_target(receive_id) {
            target.buffers.replace_buffers(scratch);
        }
    }

    pub(super) fn discard_incoming(&mut self, receive_id: u32) {
        self.payloads.remove_target(receive_id);
    }

    /// Fails the connection if receive `receive_id` waits for a payload, which can no longer be told
    /// from that of the next receive with its id. Returns the completions of all that waited.
    pub(super) fn cancel_incoming(&mut self, receive_id: u32) -> Vec<PayloadCompletion> {
        if self.payloads.find_target(receive_id).is_none() {
            return Vec::new();
        }
        self.abort_receives()
    }

    /// Fails the connection, and returns the completions of the receives that waited for payloads.
    pub(super) fn abort_receives(&mut self) -> Vec<PayloadCompletion> {
        self.has_failed = true;
        let (peer, payloads) = (self.peer, std::mem::take(&mut self.payloads));
        let build_completion =
            |receive_id| PayloadCompletion { peer, receive_id, has_arrived: false };
        payloads.into_receive_ids().map(build_completion).collect()
    }
}
