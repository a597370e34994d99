//! The messages of a flow that go by a direct connection. They take send pool slots and sequence
//! numbers as all others do, but are listed in a replay log instead of being submitted to an engine.

use std::time::Duration;

use trunkline_proto::ids::{FlowId, SequenceNumber};
use trunkline_proto::message::{Header, packed_len};
use trunkline_proto::shm::{Bytes, Command, LogState, REPLAY_LOG_CAPACITY};

use super::ServiceTransport;
use super::flow::FlowLog;
use super::send_pool::SendDescriptor;
use crate::clock;
use crate::transport::interface::Payload;
use crate::transport::peer_map::PeerIndex;

/// How long a logged message may stay unacknowledged before it is also sent through the trunk.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(in crate::transport) struct LoggedMessage {
    pub(in crate::transport) sequence: SequenceNumber,
    /// Whether its slot should be freed soon.
    pub(in crate::transport) is_pool_low: bool,
    descriptor: SendDescriptor,
}

/// Why a message has not been logged.
pub(in crate::transport) enum LogRefusal {
    /// An ACK must free some.
    NoSpace,
    UseTrunk,
}

impl ServiceTransport {
    /// Copies a message into the send pool, and lists it in its flow's log.
    #[inline]
    pub(in crate::transport) fn log_message(
        &mut self,
        peer: PeerIndex,
        header: Header,
        payload: Payload<'_>,
        window_scale: u8,
    ) -> Result<LoggedMessage, LogRefusal> {
        let flow = self.flows.get_mut(peer).ok_or(LogRefusal::UseTrunk)?;
        // Only the engine acknowledges a message whose receiver makes no call.
        if flow.is_receipt_requested() {
            return Err(LogRefusal::UseTrunk);
        }
        let mut log = match flow.log() {
            Some(log) => log,
            None => self.activate_log(peer, window_scale).ok_or(LogRefusal::UseTrunk)?,
        };
        let flow = self.flows.get_mut(peer).ok_or(LogRefusal::UseTrunk)?;
        // A `Resync` or `WatchBatches` may follow, which must not wait for a further call.
        if !self.ports[log.engine].can_submit_sends(1) {
            return Err(LogRefusal::UseTrunk);
        }
        if !flow.has_log_space(1) {
            // The trunk takes more messages in flight, and the wait for an ACK would be long.
            let is_wait_long = window_scale > 1 || flow.first_unacked() != log.state.first;
            return Err(if is_wait_long { LogRefusal::UseTrunk } else { LogRefusal::NoSpace });
        }
        if !flow.has_window_space(0) {
            return Err(LogRefusal::NoSpace);
        }
        let allocation = flow.allocate_slot(&mut self.send_pool, packed_len(payload.len()));
        let (descriptor, is_pool_low) = allocation.ok_or(LogRefusal::NoSpace)?;
        flow.write_message(&self.area, descriptor, header, payload);
        let (sequence, SendDescriptor { offset, len, .. }) = (log.state.get_end(), descriptor);
        let shared_log = self.area.ports[log.engine].get_replay_log(log.index);
        if !shared_log.append_message(&mut log.state, offset, len) {
            self.send_pool.free(descriptor);
            return Err(LogRefusal::UseTrunk);
        }
        flow.push_logged(descriptor, log);
        Ok(LoggedMessage { sequence, is_pool_low, descriptor })
    }

    /// Gives the peer's flow a free log.
    #[inline(never)]
    fn activate_log(&mut self, peer: PeerIndex, window_scale: u8) -> Option<FlowLog> {
        let flow = self.flows.get_mut(peer).filter(|flow| !flow.is_closed())?;
        let engine = flow.engine()?;
        let (port, id) = (&mut self.ports[engine], FlowId(peer.0));
        // The engine must find all earlier messages in the queue, and the flow's last log adopted.
        // A flood that has more in flight than a log can list stays on the trunk.
        if !port.can_submit_sends(1)
            || flow.unacked_count() >= REPLAY_LOG_CAPACITY as usize
            || port
                .shared()
                .iterate_replay_logs()
                .any(|log| log.read_state().is_some_and(|state| state.flow == id))
        {
            return None;
        }
        let index =
            port.shared().iterate_replay_logs().position(|log| log.read_state().is_none())?;
        let state = LogState { flow: id, first: flow.get_next_sequence(), count: 0 };
        port.shared().get_replay_log(index).activate(state);
        let log = FlowLog { engine, index, state, peer_ack: state.first, last_progress: None };
        flow.start_log(log, window_scale);
        self.logging_peers.push(peer);
        Some(log)
    }

    #[inline]
    pub(in crate::transport) fn get_message_bytes(&self, message: LoggedMessage) -> &Bytes {
        self.area.send_pool.slice(message.descriptor.offset as usize, message.descriptor.len.into())
    }

    /// Ensures that the engine sends the message that was just logged for `peer`, unless
    /// [`close_batch`](Self::close_batch) follows soon.
    #[inline]
    pub(in crate::transport) fn watch_batch(&mut self, peer: PeerIndex) {
        if let Some(log) = self.flows.get_expanded(peer).and_then(|flow| flow.log())
            && self.ports[log.engine].shared().batch_watch.record_unwritten_message()
        {
            self.ports[log.engine].submit([Command::WatchBatches]);
        }
    }

    /// Records that every logged message has been written, or submitted by a `Resync`.
    pub(in crate::transport) fn close_batch(&mut self) {
        for port in &mut self.ports {
            // A `Resync` in the backlog reaches the engine only with a further call.
            if port.can_submit_sends(0) {
                port.shared().batch_watch.close_batch();
            }
        }
    }

    /// Frees the logged messages before `next`, which the peer has acknowledged on its socket.
    #[inline]
    pub(in crate::transport) fn acknowledge_logged(
        &mut self,
        peer: PeerIndex,
        next: SequenceNumber,
    ) {
        let Some(flow) = self.flows.get_mut(peer) else { return };
        let Some(mut log) = flow.log() else { return };
        let count = next.distance_from(log.state.first).clamp(0, log.state.count as i32) as u32;
        if count == 0 {
            return;
        }
        log.peer_ack = log.state.first.wrapping_add(count);
        // The engine may still read the slots of earlier messages, and skips none while it has any.
        if flow.first_unacked().distance_from(log.state.first) < 0 {
            return flow.set_log(log);
        }
        let shared_log = self.area.ports[log.engine].get_replay_log(log.index);
        if !shared_log.remove_messages(&mut log.state, count) {
            return self.resync_flow(peer);
        }
        flow.set_log(FlowLog { last_progress: None, ..log });
        self.handle_ack(peer, log.state.first);
    }

    /// Handles the engine's ACK, and then any ACK from the socket that has waited for it.
    pub(super) fn handle_trunk_ack(&mut self, peer: PeerIndex, next: SequenceNumber) {
        self.handle_ack(peer, next);
        if let Some(log) = self.flows.get_expanded(peer).and_then(|flow| flow.log()) {
            self.acknowledge_logged(peer, log.peer_ack);
        }
    }

    /// Has the engine adopt the flow's log, if it has one. The flow's next message may be submitted.
    #[inline(never)]
    pub(in crate::transport) fn resync_flow(&mut self, peer: PeerIndex) {
        self.logging_peers.retain(|&other| other != peer);
        if let Some(log) = self.flows.get_mut(peer).and_then(|flow| flow.take_log())
            && let Some(port) = self.ports.get_mut(log.engine)
        {
            let LogState { flow, .. } = log.state;
            port.submit([Command::Resync {
                flow,
                log: log.index as u16,
                end: log.state.get_end(),
            }]);
        }
    }

    /// Resyncs each flow whose log has messages and satisfies `predicate`.
    fn resync_flows(&mut self, mut predicate: impl FnMut(&mut FlowLog) -> bool) {
        for index in (0..self.logging_peers.len()).rev() {
            let peer = self.logging_peers[index];
            let Some(flow) = self.flows.get_mut(peer) else { continue };
            let Some(mut log) = flow.log().filter(|log| log.state.count > 0) else { continue };
            match predicate(&mut log) {
                true => self.resync_flow(peer),
                false => flow.set_log(log),
            }
        }
    }

    /// Sends all logged messages through the trunk too, so that they are acknowledged even if their
    /// receivers make no call.
    #[inline(never)]
    pub(crate) fn resync_all(&mut self) {
        self.resync_flows(|_| true);
    }

    /// Resyncs the flows that have had no ACK for [`STALL_TIMEOUT`]. It is called periodically.
    pub(in crate::transport) fn resync_stalled_flows(&mut self) {
        self.resync_flows(|log| {
            let now = clock::coarse_now();
            now - *log.last_progress.get_or_insert(now) >= STALL_TIMEOUT
        });
    }

    /// The sequence number of the peer's next message.
    #[inline(always)]
    pub(in crate::transport) fn get_expected(&self, peer: PeerIndex) -> SequenceNumber {
        self.flows.get_expected(peer)
    }

    /// Publishes from now on how far the peer's messages have been read, in the mark at `index`.
    pub(in crate::transport) fn assign_mark(&mut self, peer: PeerIndex, index: usize) {
        self.flows.get_mut(peer).into_iter().for_each(|flow| flow.assign_mark(&self.area, index));
    }

    /// Records that the peer's next message has been read from its direct connection.
    #[inline]
    pub(in crate::transport) fn record_direct_delivery(&mut self, peer: PeerIndex) {
        if let Some(flow) = self.flows.get_mut(peer) {
            flow.accept_next();
            flow.update_mark(&self.area);
        }
    }
}
