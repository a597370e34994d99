//! The direct connections of one endpoint, from the service's offer to their failure.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::limits::MAX_DIRECT_CONNECTIONS;
use trunkline_proto::message::Header;
use trunkline_proto::shm::{Member, Shared};

use super::connection::{Connection, ReadPass, SendOutcome};
use super::readiness::SocketSet;
use super::requests::RequestPolicy;
use super::writer::{FrameWriter, SparePipe};
use crate::memory::{RecvBuffer, SendBuffer};
use crate::sys::StreamSocket;
use crate::transport::interface::Payload;
use crate::transport::peer_map::{PeerIndex, PeerMap};
use crate::transport::service::ServiceTransport;
use crate::transport::streams::{
    IncomingPayload, OutgoingPayload, PayloadArrival, PayloadCompletion, StreamId,
};

/// Up to this many sockets, reading each is faster than asking which are ready.
const MAX_UNCONDITIONAL_READS: usize = 1;

pub(crate) struct DirectTransport {
    member: Shared<Member>,
    /// Keys are below [`MAX_DIRECT_CONNECTIONS`], so that a set of them is one word.
    connections: Slab<Connection>,
    keys: PeerMap<u8>,
    /// The connections that may have something to write, or have failed.
    pending_keys: u64,
    /// The connections whose next message waits for earlier ones from the trunk.
    gap_keys: u64,
    /// `None` until the first connection.
    sockets: Option<SocketSet>,
    requests: RequestPolicy,
    spare_pipe: SparePipe,
    completions: VecDeque<PayloadCompletion>,
    /// Whether the endpoint is closing, so that all messages go through the trunk.
    is_closing: bool,
}

/// The positions of the bits that are set in `keys`.
#[inline]
fn iterate_keys(mut keys: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let key = (keys != 0).then_some(keys.trailing_zeros() as usize);
        keys &= keys.wrapping_sub(1);
        key
    })
}

impl DirectTransport {
    /// `limit` is the service's `direct_connections`.
    pub(in crate::transport) fn new(member: Shared<Member>, limit: usize) -> Self {
        Self {
            member,
            connections: Slab::new(),
            keys: PeerMap::default(),
            pending_keys: 0,
            gap_keys: 0,
            sockets: None,
            requests: RequestPolicy::new(limit),
            spare_pipe: SparePipe::default(),
            completions: VecDeque::new(),
            is_closing: false,
        }
    }

    #[inline(always)]
    pub(crate) fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    #[inline(always)]
    pub(crate) fn has_unsent_requests(&self) -> bool {
        self.requests.has_unsent_requests()
    }

    /// The next peer for which the service should be asked for a connection.
    pub(in crate::transport) fn pop_request(&mut self) -> Option<PeerIndex> {
        self.requests.pop_request()
    }

    /// Starts to use the offered socket, in place of any earlier connection to `peer`, or else closes it.
    pub(in crate::transport) fn add_connection(
        &mut self,
        peer: PeerIndex,
        offer: DirectOffer<StreamSocket>,
        service: &mut ServiceTransport,
    ) {
        self.close_connection(peer, service);
        let key = self.connections.vacant_key();
        self.sockets = self.sockets.take().or_else(|| SocketSet::new().ok());
        if let Some(sockets) = &self.sockets
            && key < MAX_DIRECT_CONNECTIONS
            && !self.is_closing
            && service.open_flow(peer).is_some()
        {
            let (id, writer) = (StreamId(offer.id), FrameWriter::new(self.spare_pipe.clone()));
            let mut connection =
                Connection::new(peer, id, offer.socket, writer, offer.round_trip_time);
            connection.update_interest(sockets, key, false);
            self.keys.insert(peer, self.connections.insert(connection) as u8);
            self.pending_keys |= 1 << key;
            service.assign_mark(peer, key);
            self.requests.record_grant();
            self.member.wake_flag.wake();
        }
    }

    /// Closes any connection to `peer`. Its messages go through the trunk, and its receives fail.
    fn close_connection(&mut self, peer: PeerIndex, service: &mut ServiceTransport) {
        let Some(key) = self.keys.remove(peer).map(usize::from) else { return };
        let mut connection = self.connections.remove(key);
        self.sockets.iter().for_each(|sockets| connection.update_interest(sockets, key, true));
        self.pending_keys &= !(1 << key);
        self.gap_keys &= !(1 << key);
        self.completions.extend(connection.abort_receives());
        service.resync_flow(peer);
    }

    pub(in crate::transport) fn close_all(&mut self, service: &mut ServiceTransport) {
        let peers: Vec<_> = self.keys.iter().map(|(peer, _)| peer).collect();
        peers.into_iter().for_each(|peer| self.close_connection(peer, service));
    }

    /// Closes any connection to `peer`, whose receives have no completions.
    pub(in crate::transport) fn fail_peer(
        &mut self,
        peer: PeerIndex,
        service: &mut ServiceTransport,
    ) {
        self.close_connection(peer, service);
        self.completions.retain(|completion| completion.peer != peer);
    }

    /// Sends all messages through the trunk from now on. Requested payloads are still streamed.
    pub(in crate::transport) fn start_close(&mut self, service: &mut ServiceTransport) {
        self.is_closing = true;
        service.resync_all();
    }

    /// Calls `action` on any connection to `peer`, and records whether it leaves work pending.
    #[inline(always)]
    fn update_connection<T>(
        &mut self,
        peer: PeerIndex,
        action: impl FnOnce(&mut Connection) -> T,
    ) -> Option<T> {
        let key = usize::from(*self.keys.get(peer)?);
        let connection = &mut self.connections[key];
        let result = action(connection);
        self.pending_keys |= u64::from(connection.has_pending_work()) << key;
        Some(result)
    }

    #[inline(always)]
    pub(in crate::transport) fn try_send(
        &mut self,
        peer: PeerIndex,
        message: (Header, Payload<'_>),
        service: &mut ServiceTransport,
    ) -> SendOutcome {
        let Some(&key) = self.keys.get(peer) else {
            self.requests.record_message(peer);
            return SendOutcome::UseTrunk;
        };
        if self.is_closing
            || !self.connections[key.into()].accepts_message(message.1.len(), service)
        {
            return SendOutcome::UseTrunk;
        }
        self.send_message(peer, message, None, service)
    }

    #[inline(never)]
    fn send_message(
        &mut self,
        peer: PeerIndex,
        message: (Header, Payload<'_>),
        attached: Option<OutgoingPayload>,
        service: &mut ServiceTransport,
    ) -> SendOutcome {
        let outcome = self.update_connection(peer, |connection| {
            connection.send_message(service, message, attached)
        });
        if outcome == Some(SendOutcome::BatchDue) {
            self.write_batches(service);
        }
        outcome.unwrap_or(SendOutcome::UseTrunk)
    }

    /// Writes the batches of all connections. Returns whether there were any.
    fn write_batches(&mut self, service: &mut ServiceTransport) -> bool {
        let mut has_batches = false;
        for key in iterate_keys(self.pending_keys) {
            has_batches |= self.connections[key].write_batch(service);
        }
        service.close_batch();
        has_batches
    }

    /// Writes what is pending, and closes failed connections. Returns whether anything happened.
    #[inline]
    pub(in crate::transport) fn make_progress(&mut self, service: &mut ServiceTransport) -> bool {
        self.pending_keys != 0 && self.run_pending_work(service)
    }

    #[inline(never)]
    fn run_pending_work(&mut self, service: &mut ServiceTransport) -> bool {
        let mut has_progress = self.write_batches(service);
        for key in iterate_keys(std::mem::take(&mut self.pending_keys)) {
            let connection = &mut self.connections[key];
            has_progress |= connection.write_pending(service) || connection.has_failed();
            self.pending_keys |= u64::from(connection.has_pending_work()) << key;
            if let (true, peer) = (connection.has_failed(), connection.peer()) {
                self.close_connection(peer, service);
            }
        }
        has_progress
    }

    /// Has all received messages acknowledged.
    pub(in crate::transport) fn request_acks(&mut self) {
        for (key, connection) in &mut self.connections {
            connection.request_ack();
            self.pending_keys |= u64::from(connection.has_pending_work()) << key;
        }
    }

    /// Has the endpoint woken when a socket is ready. Returns false if that is not possible.
    pub(crate) fn request_wakeup(&mut self) -> bool {
        let Some(sockets) = self.sockets.as_mut().filter(|_| !self.connections.is_empty()) else {
            return true;
        };
        for (key, connection) in &mut self.connections {
            connection.update_interest(sockets, key, false);
            self.pending_keys |= u64::from(connection.has_failed()) << key;
        }
        sockets.request_wakeup(&self.member).is_ok()
            && self.connections.iter().all(|(_, connection)| !connection.has_failed())
    }
}

/// Receiving, for `receive/direct`.
impl DirectTransport {
    /// The keys of the connections that may have a frame.
    #[inline]
    pub(in crate::transport) fn list_readable(&self) -> impl Iterator<Item = usize> + use<> {
        iterate_keys(match &self.sockets {
            Some(sockets) if self.connections.len() > MAX_UNCONDITIONAL_READS => {
                sockets.find_ready_keys() | self.gap_keys
            }
            _ => self.connections.iter().fold(0, |keys, (key, _)| keys | 1 << key),
        })
    }

    #[inline]
    pub(in crate::transport) fn start_pass(&mut self, key: usize) -> (PeerIndex, ReadPass) {
        let connection = &mut self.connections[key];
        (connection.peer(), connection.start_pass())
    }

    /// The range in the buffer of `pass` of the connection's next message, which counts as received.
    #[inline]
    pub(in crate::transport) fn read_message(
        &mut self,
        key: usize,
        pass: &mut ReadPass,
        service: &mut ServiceTransport,
    ) -> Option<Range<usize>> {
        let connection = &mut self.connections[key];
        let message = connection.read_message(pass, service, &mut self.completions)?;
        service.record_direct_delivery(connection.peer());
        Some(message)
    }

    /// Returns whether anything was read.
    #[inline]
    pub(in crate::transport) fn finish_pass(
        &mut self,
        key: usize,
        pass: ReadPass,
        service: &mut ServiceTransport,
    ) -> bool {
        let connection = &mut self.connections[key];
        let has_progress = connection.finish_pass(pass, service);
        self.pending_keys |= u64::from(connection.has_pending_work()) << key;
        if connection.has_gap() != (self.gap_keys & 1 << key != 0) {
            self.gap_keys ^= 1 << key;
            // A sleep during the gap has removed the socket from the set.
            if let Some(sockets) = self.sockets.as_ref().filter(|_| !connection.has_gap()) {
                connection.update_interest(sockets, key, false);
            }
        }
        if has_progress {
            // Another thread may sleep, and the watcher misses data that has been read.
            self.member.wake_flag.wake_unfenced();
        }
        has_progress
    }
}

/// Payloads. `PayloadStreams` describes these methods.
impl DirectTransport {
    pub(in crate::transport) fn has_stream(&self, peer: PeerIndex) -> bool {
        self.keys.get(peer).is_some_and(|&key| self.connections[key.into()].is_usable())
    }

    pub(in crate::transport) fn get_stream_scale(&self, peer: PeerIndex) -> usize {
        self.keys.get(peer).map_or(1, |&key| self.connections[key.into()].window_scale())
    }

    pub(in crate::transport) fn cork_messages(&mut self, peer: PeerIndex, count: usize) {
        self.update_connection(peer, |connection| connection.cork_messages(count));
    }

    pub(in crate::transport) fn set_delay_allowed(&mut self, peer: PeerIndex, is_allowed: bool) {
        self.update_connection(peer, |connection| connection.set_delay_allowed(is_allowed));
    }

    pub(in crate::transport) fn try_send_attached(
        &mut self,
        peer: PeerIndex,
        message: (Header, Payload<'_>),
        (attached, is_expected): (OutgoingPayload, bool),
        service: &mut ServiceTransport,
    ) -> bool {
        let accepts_both = |connection: &mut Connection| {
            // A payload counts as long whatever its length, so that it ends a flood.
            connection.accepts_message(usize::MAX, service)
                && connection.accepts_payload(&attached, is_expected)
        };
        !self.is_closing
            && self.update_connection(peer, accepts_both) == Some(true)
            && self.send_message(peer, message, Some(attached), service) == SendOutcome::Sent
    }

    pub(in crate::transport) fn expect_payload(
        &mut self,
        peer: PeerIndex,
        send_id: u32,
        incoming: IncomingPayload,
    ) -> Option<PayloadArrival> {
        self.update_connection(peer, |connection| {
            connection.is_usable().then(|| connection.expect_payload(send_id, incoming))
        })?
    }

    pub(in crate::transport) fn send_payload(
        &mut self,
        peer: PeerIndex,
        (stream, receive_id): (StreamId, u32),
        outgoing: OutgoingPayload,
    ) {
        self.update_connection(peer, |connection| {
            connection.send_payload(stream, receive_id, outgoing);
        });
    }

    pub(in crate::transport) fn cancel_outgoing(&mut self, peer: PeerIndex, send_id: u32) {
        self.update_connection(peer, |connection| connection.cancel_outgoing(send_id));
    }

    pub(in crate::transport) fn cancel_incoming(&mut self, peer: PeerIndex, receive_id: u32) {
        let aborted =
            self.update_connection(peer, |connection| connection.cancel_incoming(receive_id));
        self.completions.extend(aborted.into_iter().flatten());
        self.completions.retain(|completion| completion.receive_id != receive_id);
    }

    pub(in crate::transport) fn discard_incoming(&mut self, peer: PeerIndex, receive_id: u32) {
        self.update_connection(peer, |connection| connection.discard_incoming(receive_id));
    }

    pub(in crate::transport) fn replace_outgoing(
        &mut self,
        peer: PeerIndex,
        send_id: u32,
        copy: SendBuffer,
    ) {
        self.update_connection(peer, |connection| connection.replace_outgoing(send_id, copy));
    }

    pub(in crate::transport) fn replace_incoming(
        &mut self,
        peer: PeerIndex,
        receive_id: u32,
        scratch: RecvBuffer,
    ) {
        self.update_connection(peer, |connection| connection.replace_incoming(receive_id, scratch));
    }

    #[inline]
    pub(in crate::transport) fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    pub(in crate::transport) fn pop_completion(&mut self) -> Option<PayloadCompletion> {
        self.completions.pop_front()
    }
}
