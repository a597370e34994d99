//! The sequence numbers and unacknowledged messages of the traffic with one peer of another node.
//!
//! A message stays here until it is in its receiver's memory, so that it can be replayed through a
//! restarted service.

use std::collections::VecDeque;
use std::time::Duration;

use trunkline_proto::address::Address;
use trunkline_proto::address_prefix::AddressPrefix;
use trunkline_proto::ids::{EndpointNumber, FlowId, SequenceNumber};
use trunkline_proto::message::{HEADER_BYTES, Header, filter_duplicates};
use trunkline_proto::shm::{Area, Command, LogState, REPLAY_LOG_CAPACITY, WindowScale};
use zerocopy::IntoBytes;

use super::send_pool::{SendDescriptor, SendPool};
use crate::Peer;
use crate::transport::interface::Payload;

/// The bytes that one flow may have unacknowledged at a window scale of 1.
const WINDOW_BYTES: usize = 256 << 10;

/// Stands for one message's arrival in the memory of its receiver on another node.
#[derive(Debug, Clone, Copy)]
pub struct Receipt {
    peer: Peer,
    /// The sequence number of the message after it.
    next: SequenceNumber,
}

impl Receipt {
    pub(in crate::transport) fn peer(&self) -> Peer {
        self.peer
    }
}

/// The replay log that lists a flow's latest messages.
#[derive(Clone, Copy)]
pub(super) struct FlowLog {
    pub(super) engine: usize,
    pub(super) index: usize,
    /// What this endpoint last wrote to it.
    pub(super) state: LogState,
    /// The peer's latest ACK on the socket. It takes effect once the engine has acknowledged all
    /// messages before the log.
    pub(super) peer_ack: SequenceNumber,
    /// The first periodic check since its last ACK, on the coarse clock.
    pub(super) last_progress: Option<Duration>,
}

/// All that a [`Flow`] must keep while it has no message in flight.
pub(super) struct IdleFlow {
    prefix: AddressPrefix,
    number: EndpointNumber,
    engine: Option<u8>,
    window_scale: WindowScale,
    next_sent: SequenceNumber,
    expected: SequenceNumber,
    mark_index: Option<u8>,
}

impl IdleFlow {
    pub(super) fn expected(&self) -> SequenceNumber {
        self.expected
    }

    pub(super) fn is_open(&self) -> bool {
        self.engine.is_some()
    }
}

pub(super) struct Flow {
    address: Address,
    /// The engine through which the current service knows the flow.
    engine: Option<usize>,
    /// The sequence number of the first of `unacked`, or else of the next message.
    first_unacked: SequenceNumber,
    unacked_descriptors: VecDeque<SendDescriptor>,
    unacked_bytes: usize,
    window_scale: WindowScale,
    /// The factor for the window that suits the direct connection. It outlasts `log` until the next
    /// ACK, so that the window does not shrink between the messages of one send.
    direct_scale: u8,
    /// The sequence number of the next message from the peer. Any other is dropped.
    expected: SequenceNumber,
    /// How many of the next messages request an immediate ACK.
    urgent_count: usize,
    /// Whether the peer has paused this endpoint.
    is_paused: bool,
    /// Set while its messages go by a direct connection.
    log: Option<FlowLog>,
    /// The index of the peer's delivery mark, if it has been assigned one.
    mark_index: Option<u8>,
    /// Whether the engine has closed it. No engine would then release a log that it activated.
    is_closed: bool,
}

impl Flow {
    pub(super) fn new(address: Address) -> Self {
        Self {
            address,
            engine: None,
            first_unacked: SequenceNumber::FIRST,
            unacked_descriptors: VecDeque::new(),
            unacked_bytes: 0,
            window_scale: WindowScale::INITIAL,
            direct_scale: 1,
            expected: SequenceNumber::FIRST,
            urgent_count: 0,
            is_paused: false,
            log: None,
            mark_index: None,
            is_closed: false,
        }
    }

    pub(super) fn from_idle(idle: &IdleFlow) -> Self {
        Self {
            engine: idle.engine.map(usize::from),
            first_unacked: idle.next_sent,
            expected: idle.expected,
            window_scale: idle.window_scale,
            mark_index: idle.mark_index,
            ..Self::new(idle.prefix.to_address(idle.number))
        }
    }

    /// `None` if it has more state than an [`IdleFlow`] holds.
    pub(super) fn to_idle(&self) -> Option<IdleFlow> {
        // The pattern is exhaustive, so that a new field cannot be forgotten here.
        let Self {
            address,
            engine,
            first_unacked,
            ref unacked_descriptors,
            unacked_bytes: _,
            expected,
            urgent_count,
            is_paused,
            window_scale,
            direct_scale: _,
            log,
            mark_index,
            is_closed,
        } = *self;
        let is_idle = unacked_descriptors.is_empty()
            && urgent_count == 0
            && !is_paused
            && log.is_none()
            && !is_closed;
        is_idle.then(|| {
            let (prefix, number) = AddressPrefix::split_address(&address);
            let engine = engine.map(|engine| engine as u8);
            IdleFlow {
                prefix,
                number,
                engine,
                window_scale,
                next_sent: first_unacked,
                expected,
                mark_index,
            }
        })
    }

    #[inline]
    pub(super) fn engine(&self) -> Option<usize> {
        self.engine
    }

    /// Allocates a slot for `len` bytes, and returns whether it should be freed soon.
    #[inline(always)]
    pub(super) fn allocate_slot(
        &self,
        pool: &mut SendPool,
        len: usize,
    ) -> Option<(SendDescriptor, bool)> {
        pool.allocate(len, !self.has_unacked_messages()).or_else(|| {
            let may_overflow = self.get_window_bytes() > WINDOW_BYTES;
            Some((may_overflow.then(|| pool.allocate_overflow(len))??, true))
        })
    }

    /// Packs a message to the peer into the slot of `descriptor`.
    #[inline(always)]
    pub(super) fn write_message(
        &self,
        area: &Area,
        descriptor: SendDescriptor,
        header: Header,
        payload: Payload<'_>,
    ) {
        let header =
            Header { len: payload.len() as u16, target: self.address.id().number, ..header };
        let slot = area.send_pool.slice(descriptor.offset as usize, descriptor.len.into());
        let [first_word, tag, immediate] = header.to_words();
        slot.write(0, first_word.as_bytes());
        slot.write(size_of::<u64>(), tag.as_bytes());
        slot.write(2 * size_of::<u64>(), immediate.as_bytes());
        payload.write_to(slot.slice(HEADER_BYTES, payload.len()));
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    #[inline]
    pub(super) fn has_unacked_messages(&self) -> bool {
        !self.unacked_descriptors.is_empty()
    }

    /// Whether the window is still open after `len` more bytes.
    #[inline]
    pub(super) fn has_window_space(&self, len: usize) -> bool {
        self.unacked_bytes + len < self.get_window_bytes()
    }

    #[inline]
    fn get_window_bytes(&self) -> usize {
        WINDOW_BYTES * usize::from(self.window_scale.messages.max(self.direct_scale))
    }

    #[inline]
    pub(super) fn window_scale(&self) -> WindowScale {
        self.window_scale
    }

    pub(super) fn set_window_scale(&mut self, scale: WindowScale) {
        self.window_scale = scale;
    }

    /// Records a message, and returns the command that submits it.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        id: FlowId,
        descriptor: SendDescriptor,
        is_pool_low: bool,
    ) -> Command {
        self.unacked_descriptors.push_back(descriptor);
        self.unacked_bytes += usize::from(descriptor.len);
        let is_requested = self.urgent_count > 0;
        self.urgent_count -= usize::from(is_requested);
        let is_urgent =
            is_requested || is_pool_low || self.unacked_bytes > self.get_window_bytes() / 4;
        build_send_command(id, descriptor, is_urgent)
    }

    /// Selects an engine, and returns it with the commands that open the flow and replay it.
    pub(super) fn open(
        &mut self,
        id: FlowId,
        engine_count: usize,
    ) -> (usize, impl Iterator<Item = Command>) {
        let engine = *self.engine.insert(self.address.id().node.engine(engine_count));
        self.window_scale = WindowScale::INITIAL;
        (self.log, self.direct_scale) = (None, 1);
        let open = Command::Open { flow: id, to: self.address, next: self.first_unacked };
        let sends = self
            .unacked_descriptors
            .iter()
            .map(move |&descriptor| build_send_command(id, descriptor, true));
        (engine, std::iter::once(open).chain(sends))
    }

    /// Passes the messages before `next` to `free`. The last comes first, so that the pool's slots
    /// are reused in ascending order.
    pub(super) fn acknowledge(
        &mut self,
        next: SequenceNumber,
        mut free: impl FnMut(SendDescriptor),
    ) {
        let count = self
            .unacked_descriptors
            .len()
            .min(next.distance_from(self.first_unacked).max(0) as usize);
        self.first_unacked = self.first_unacked.wrapping_add(count as u32);
        if self.log.is_none() {
            self.direct_scale = 1;
        }
        for descriptor in self.unacked_descriptors.drain(..count).rev() {
            self.unacked_bytes -= usize::from(descriptor.len);
            free(descriptor);
        }
    }

    pub(super) fn into_unacked_descriptors(self) -> VecDeque<SendDescriptor> {
        self.unacked_descriptors
    }

    /// A receipt for the message that follows `queued_count` unsent ones.
    pub(super) fn request_receipt(&mut self, peer: Peer, queued_count: usize) -> Receipt {
        self.urgent_count = queued_count + 1;
        let next = self
            .first_unacked
            .wrapping_add((self.unacked_descriptors.len() + self.urgent_count) as u32);
        Receipt { peer, next }
    }

    pub(super) fn is_acknowledged(&self, receipt: Receipt) -> bool {
        // Earlier messages may have been cancelled, and then `receipt.next` is too high.
        self.unacked_descriptors.is_empty() || self.first_unacked.distance_from(receipt.next) >= 0
    }

    /// Those messages of a received batch that are next in sequence.
    #[inline]
    pub(super) fn accept_batch<'a>(
        &mut self,
        header: &Header,
        batch: &'a [u8],
    ) -> Option<impl Iterator<Item = (Header, &'a [u8])> + use<'a>> {
        filter_duplicates(&mut self.expected, header, batch)
    }
}

/// The state that a direct connection uses.
impl Flow {
    #[inline]
    pub(super) fn log(&self) -> Option<FlowLog> {
        self.log
    }

    /// Whether its log, if it has one, can list `count` more messages.
    #[inline]
    pub(super) fn has_log_space(&self, count: usize) -> bool {
        self.log.is_none_or(|log| log.state.count as usize + count <= REPLAY_LOG_CAPACITY as usize)
    }

    #[inline(always)]
    pub(super) fn has_log(&self) -> bool {
        self.log.is_some()
    }

    pub(super) fn start_log(&mut self, log: FlowLog, direct_scale: u8) {
        (self.log, self.direct_scale) = (Some(log), direct_scale.max(self.direct_scale));
    }

    #[inline]
    pub(super) fn set_log(&mut self, log: FlowLog) {
        self.log = Some(log);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Records that the engine has closed it, and that its log has been released.
    pub(super) fn record_close(&mut self) {
        (self.is_closed, self.log) = (true, None);
    }

    pub(super) fn take_log(&mut self) -> Option<FlowLog> {
        self.log.take()
    }

    /// Records a message that has been appended to `log`.
    #[inline]
    pub(super) fn push_logged(&mut self, descriptor: SendDescriptor, log: FlowLog) {
        self.unacked_descriptors.push_back(descriptor);
        self.unacked_bytes += usize::from(descriptor.len);
        self.log = Some(log);
    }

    #[inline]
    pub(super) fn first_unacked(&self) -> SequenceNumber {
        self.first_unacked
    }

    pub(super) fn unacked_count(&self) -> usize {
        self.unacked_descriptors.len()
    }

    pub(super) fn get_next_sequence(&self) -> SequenceNumber {
        self.first_unacked.wrapping_add(self.unacked_descriptors.len() as u32)
    }

    #[inline]
    pub(super) fn is_receipt_requested(&self) -> bool {
        self.urgent_count > 0
    }

    #[inline]
    pub(super) fn expected(&self) -> SequenceNumber {
        self.expected
    }

    /// Counts the peer's next message as received.
    #[inline]
    pub(super) fn accept_next(&mut self) {
        self.expected = self.expected.wrapping_add(1);
    }

    pub(super) fn assign_mark(&mut self, area: &Area, index: usize) {
        if let Some(engine) = self.engine {
            area.ports[engine].delivery_marks.assign_mark(index, self.address.id(), self.expected);
            self.mark_index = Some(index as u8);
        }
    }

    /// Publishes `expected`, if the peer has a delivery mark.
    #[inline]
    pub(super) fn update_mark(&self, area: &Area) {
        if let (Some(index), Some(engine)) = (self.mark_index, self.engine) {
            let marks = &area.ports[engine].delivery_marks;
            marks.update_mark(index.into(), self.address.id(), self.expected);
        }
    }
}

#[inline]
fn build_send_command(flow: FlowId, descriptor: SendDescriptor, urgent: bool) -> Command {
    Command::Send { flow, offset: descriptor.offset, len: descriptor.len, urgent }
}

#[cfg(test)]
mod tests {
    use trunkline_proto::address::Contact;
    use trunkline_proto::ids::{EndpointId, JobInstance, NodeId};

    use super::*;

    #[test]
    fn window_does_not_shrink_with_a_new_connection_before_an_ack() {
        let id = EndpointId { node: NodeId(1), job: JobInstance(1), number: EndpointNumber(0) };
        let mut flow = Flow::new(Address::new(id, Contact::default()));
        let state = LogState { flow: FlowId(0), first: SequenceNumber::FIRST, count: 0 };
        let log =
            FlowLog { engine: 0, index: 0, state, peer_ack: state.first, last_progress: None };
        for direct_scale in [6, 1] {
            flow.start_log(log, direct_scale);
            flow.take_log();
            assert!(flow.has_window_space(5 * WINDOW_BYTES));
        }
        flow.acknowledge(SequenceNumber::FIRST, drop);
        assert!(!flow.has_window_space(WINDOW_BYTES));
    }
}
