//! Implements [`Transport`] by routing each peer to shared memory, a direct connection or the service.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use trunkline_proto::address::Address;
use trunkline_proto::atomic::Atomic;
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::ids::{EndpointId, EndpointNumber, WindowKey};
use trunkline_proto::message::Header;
use trunkline_proto::shm::{
    Ending, Extent, OperationStatus, Protocol, RemoteTarget, Shared, SharedCopy,
};

use super::direct::{DirectTransport, SendOutcome};
use super::interface::{Payload, Transport, WorkCompletion, WorkRequest};
use super::peer_map::PeerIndex;
use super::peers::{PeerLookup, PeerTable};
use super::service::{PeerEnding, Receipt, ServiceTransport};
use super::shm::{FastRingSettings, ShmTransport};
use super::streams::{
    IncomingPayload, OutgoingPayload, PayloadArrival, PayloadCompletion, PayloadStreams, StreamId,
};
use crate::memory::{RecvBuffer, SendBuffer};
use crate::session::Session;
use crate::sys::{ProcessMark, StreamSocket};
use crate::{Departure, Error, Peer, Result};

pub(crate) struct Router {
    peers: PeerTable,
    shm: ShmTransport,
    service: ServiceTransport,
    direct: DirectTransport,
    /// Why a peer could not be added. That is fatal, as its message may have been read already.
    setup_failure: Option<Error>,
}

impl Router {
    pub(crate) fn new(
        session: &Session,
        fast_rings: FastRingSettings,
        engine_count: usize,
    ) -> Result<Self> {
        let shm = ShmTransport::new(session, fast_rings)
            .map_err(Error::system("map the endpoint's memory"))?;
        Ok(Self {
            peers: PeerTable::new(session.segment().clone(), session.address()),
            service: ServiceTransport::new(session, shm.own_area().clone(), engine_count),
            direct: DirectTransport::new(
                session.member().clone(),
                session.settings().direct_connections as usize,
            ),
            shm,
            setup_failure: None,
        })
    }

    #[inline]
    pub(crate) fn peers(&self) -> &PeerTable {
        &self.peers
    }

    #[inline]
    pub(crate) fn shm(&self) -> &ShmTransport {
        &self.shm
    }

    #[inline]
    pub(crate) fn shm_mut(&mut self) -> &mut ShmTransport {
        &mut self.shm
    }

    #[inline]
    pub(crate) fn service(&self) -> &ServiceTransport {
        &self.service
    }

    #[inline]
    pub(crate) fn service_mut(&mut self) -> &mut ServiceTransport {
        &mut self.service
    }

    /// [`resolve_peer`](Self::resolve_peer) for a send, which caches the result.
    #[inline(always)]
    pub(crate) fn resolve_destination(&mut self, peer: Peer) -> Option<PeerIndex> {
        match self.peers.find_cached_index(peer) {
            Some(index) => Some(index),
            None => self.resolve_and_cache(peer),
        }
    }

    #[inline(never)]
    fn resolve_and_cache(&mut self, peer: Peer) -> Option<PeerIndex> {
        self.resolve_peer(peer).ok().inspect(|&index| self.peers.set_cached_index(peer, index))
    }

    /// The index of `peer`. A rank is added on first use.
    #[inline]
    pub(crate) fn resolve_peer(&mut self, peer: Peer) -> Result<PeerIndex> {
        match self.peers.find(peer) {
            Some(index) => Ok(index),
            None if self.peers.is_ranked() => self.add_by_number(EndpointNumber(peer.0)),
            None => Err(Error::NoSuchPeer(peer)),
        }
    }

    /// The index of a rank, or of an open job's endpoint on this node.
    #[inline]
    pub(crate) fn resolve_number(&mut self, number: EndpointNumber) -> Result<PeerIndex> {
        self.peers.find_by_number(number).map_or_else(|| self.add_by_number(number), Ok)
    }

    pub(crate) fn resolve_address(&mut self, address: &Address) -> Result<PeerIndex> {
        match self.peers.look_up_address(address)? {
            PeerLookup::Known(index) => Ok(index),
            lookup => self.add_peer(lookup),
        }
    }

    #[cold]
    fn add_by_number(&mut self, number: EndpointNumber) -> Result<PeerIndex> {
        self.add_peer(self.peers.look_up_number(number)?)
    }

    #[cold]
    fn add_peer(&mut self, lookup: PeerLookup) -> Result<PeerIndex> {
        let (address, slot) = match lookup {
            PeerLookup::Known(index) => return Ok(index),
            PeerLookup::New { address, slot } => (address, slot),
        };
        let added = self.peers.get_vacant_index().and_then(|index| {
            match slot {
                Some(slot) => self
                    .shm
                    .add_peer(index, slot, address.id().number)
                    .map_err(Error::system("map a peer's inbox"))?,
                None => self.service.add_peer(index, address),
            }
            self.peers.insert(address);
            Ok(index)
        });
        added.inspect_err(|error| {
            self.setup_failure = Some(error.clone());
            self.shm.request_liveness_check();
        })
    }

    pub(crate) fn take_setup_failure(&mut self) -> Option<Error> {
        self.setup_failure.take()
    }

    /// Makes [`collect_endings`](Self::collect_endings) report the peer as lost, as soon as it can no
    /// longer access this endpoint's buffers.
    pub(crate) fn disconnect_peer(&mut self, peer: PeerIndex) {
        self.shm.disconnect_peer(peer);
        self.service.disconnect_peer(peer);
    }

    /// Treats the endpoint at `address`, which has failed or is unknown, as a new peer from now on.
    pub(crate) fn reset_peer(&mut self, address: &Address) {
        if let Some(peer) = self.peers.find_by_address(address) {
            self.peers.supersede_peer(peer);
        }
        match self.peers.find_live_slot(address.id()) {
            Some(slot) => self.shm.own_member().disconnected.remove(slot),
            None => self.service.accept_peer(*address),
        }
    }

    /// Invalidates a failed peer. Its index is freed once no work request refers to it.
    pub(crate) fn forget_peer(&mut self, peer: PeerIndex) {
        self.peers.forget_peer(peer);
        self.free_forgotten_peers();
    }

    pub(crate) fn free_forgotten_peers(&mut self) {
        self.peers.free_forgotten(|peer| self.service.has_work_for(peer));
    }

    /// Whether [`collect_endings`](Self::collect_endings) may find one.
    #[inline]
    pub(crate) fn may_have_endings(&self) -> bool {
        self.shm.is_liveness_check_due() || self.service.has_closed_flows()
    }

    /// The peers that have ended and have not been failed yet. All their messages are in the
    /// receive queues, or have been read.
    pub(crate) fn collect_endings(&mut self) -> Vec<PeerEnding> {
        let mut endings = self.service.take_closed_flows();
        endings.retain(|ending| self.peers.contains(ending.peer));
        for (peer, ending, reason) in self.shm.find_ended_peers() {
            endings.push(PeerEnding { peer, ending, reason: reason.into() });
        }
        endings
    }

    /// Whether the message that `receipt` stands for has arrived. Fails if it may never.
    pub(crate) fn has_arrived(&self, receipt: Receipt) -> Result<bool> {
        let peer = self.peers.find(receipt.peer()).ok_or(Error::NoSuchPeer(receipt.peer()))?;
        match self.peers.get_departure(peer) {
            Some(departure) if departure.ending != Ending::Left => {
                Err(Error::Gone(departure.clone()))
            }
            _ => Ok(self.service.is_acknowledged(peer, receipt)),
        }
    }
}

/// Direct connections.
impl Router {
    #[inline(always)]
    pub(crate) fn direct(&self) -> &DirectTransport {
        &self.direct
    }

    #[inline(always)]
    pub(crate) fn direct_mut(&mut self) -> &mut DirectTransport {
        &mut self.direct
    }

    #[inline(always)]
    pub(super) fn split_remote(&mut self) -> (&mut DirectTransport, &mut ServiceTransport) {
        (&mut self.direct, &mut self.service)
    }

    /// Reads the engines' events, and writes what waits for engines and sockets. Returns whether
    /// anything happened.
    #[inline(always)]
    pub(crate) fn poll_remote(&mut self) -> bool {
        self.service.poll() | self.direct.make_progress(&mut self.service)
    }

    /// The next busy peer that has no direct connection.
    pub(crate) fn pop_direct_request(&mut self) -> Option<Address> {
        let is_alive =
            |peers: &PeerTable, peer| peers.contains(peer) && peers.get_departure(peer).is_none();
        let peer = std::iter::from_fn(|| self.direct.pop_request())
            .find(|&peer| is_alive(&self.peers, peer))?;
        Some(self.peers.get_address(peer))
    }

    /// Starts to use a connection, unless its peer is unknown or has failed.
    pub(crate) fn accept_direct_offer(
        &mut self,
        offer: DirectOffer<OwnedFd>,
        process: ProcessMark,
    ) {
        // A busy peer is known, unless it has been forgotten or its messages are still unread.
        let peer = self.peers.find_by_address(&offer.peer);
        let offer = offer.map_socket(|socket| StreamSocket::new(socket, process));
        if let Some(peer) = peer {
            self.direct.add_connection(peer, offer, &mut self.service);
        }
    }

    /// Acknowledges what has been received, and bypasses connections on which ACKs have stopped.
    pub(crate) fn run_direct_timers(&mut self) {
        self.direct.request_acks();
        self.service.resync_stalled_flows();
    }

    pub(crate) fn close_direct_connections(&mut self) {
        self.direct.close_all(&mut self.service);
    }

    /// Sends all messages through the trunk from now on, as the endpoint is closing.
    pub(crate) fn stop_direct_messages(&mut self) {
        self.direct.start_close(&mut self.service);
    }
}

impl PayloadStreams for Router {
    fn has_stream(&self, peer: PeerIndex) -> bool {
        self.direct.has_stream(peer)
    }

    fn get_stream_scale(&self, peer: PeerIndex) -> usize {
        self.direct.get_stream_scale(peer)
    }

    fn cork_messages(&mut self, peer: PeerIndex, count: usize) {
        self.direct.cork_messages(peer, count);
    }

    fn set_delay_allowed(&mut self, peer: PeerIndex, is_allowed: bool) {
        self.direct.set_delay_allowed(peer, is_allowed);
    }

    fn try_send_attached(
        &mut self,
        peer: PeerIndex,
        message: (Header, Payload<'_>),
        attached: OutgoingPayload,
        is_expected: bool,
    ) -> bool {
        self.direct.try_send_attached(peer, message, (attached, is_expected), &mut self.service)
    }

    fn expect_payload(
        &mut self,
        peer: PeerIndex,
        send_id: u32,
        incoming: IncomingPayload,
    ) -> Option<PayloadArrival> {
        self.direct.expect_payload(peer, send_id, incoming)
    }

    fn send_payload(
        &mut self,
        peer: PeerIndex,
        stream: StreamId,
        receive_id: u32,
        outgoing: OutgoingPayload,
    ) {
        self.direct.send_payload(peer, (stream, receive_id), outgoing);
    }

    fn cancel_outgoing(&mut self, peer: PeerIndex, send_id: u32) {
        self.direct.cancel_outgoing(peer, send_id);
    }

    fn cancel_incoming(&mut self, peer: PeerIndex, receive_id: u32) {
        self.direct.cancel_incoming(peer, receive_id);
    }

    fn discard_incoming(&mut self, peer: PeerIndex, receive_id: u32) {
        self.direct.discard_incoming(peer, receive_id);
    }

    fn replace_outgoing(&mut self, peer: PeerIndex, send_id: u32, copy: SendBuffer) {
        self.direct.replace_outgoing(peer, send_id, copy);
    }

    fn replace_incoming(&mut self, peer: PeerIndex, receive_id: u32, scratch: RecvBuffer) {
        self.direct.replace_incoming(peer, receive_id, scratch);
    }

    fn next_payload_completion(&mut self) -> Option<PayloadCompletion> {
        self.direct.pop_completion()
    }
}

impl Transport for Router {
    #[inline]
    fn get_peer(&self, peer: PeerIndex) -> Peer {
        self.peers.get_peer(peer)
    }

    #[inline]
    fn find_index(&self, peer: Peer) -> Option<PeerIndex> {
        self.peers.find(peer)
    }

    #[inline]
    fn get_endpoint_id(&self, peer: PeerIndex) -> Option<EndpointId> {
        self.peers.contains(peer).then(|| self.peers.get_address(peer).id())
    }

    fn peer_count(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    fn check_peer(&self, peer: PeerIndex) -> Result<()> {
        match self.peers.get_departure(peer) {
            Some(departure) => Err(Error::Gone(departure.clone())),
            None => Ok(()),
        }
    }

    fn build_departure(&self, peer: PeerIndex, ending: Ending, reason: String) -> Departure {
        self.peers.build_departure(peer, ending, reason)
    }

    fn fail_peer(&mut self, peer: PeerIndex, departure: &Arc<Departure>) -> bool {
        self.peers.fail_peer(peer, departure);
        self.shm.fail_peer(peer);
        self.direct.fail_peer(peer, &mut self.service);
        self.service.fail_peer(peer)
    }

    #[inline(always)]
    fn try_send(
        &mut self,
        peer: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> Option<Protocol> {
        if self.shm.has_peer(peer) {
            return self.shm.try_send(peer, header, payload);
        }
        match self.direct.try_send(peer, (header, payload), &mut self.service) {
            SendOutcome::Sent | SendOutcome::BatchDue => Some(Protocol::Direct),
            SendOutcome::NoSpace => None,
            SendOutcome::UseTrunk => {
                self.service.try_send(peer, header, payload).then_some(Protocol::Trunk)
            }
        }
    }

    fn has_space_for(
        &mut self,
        peer: PeerIndex,
        payload_lens: impl Iterator<Item = usize> + Clone,
    ) -> bool {
        self.service.has_space_for(peer, payload_lens)
    }

    #[inline(always)]
    fn try_send_fast(&mut self, peer: PeerIndex, header: Header, payload: Payload<'_>) -> bool {
        self.shm.try_send_fast(peer, header, payload)
    }

    fn release_fast_ring(&mut self, peer: PeerIndex) -> bool {
        self.shm.release_fast_ring(peer)
    }

    #[inline]
    fn record_sent_message(&self, protocol: Protocol, len: usize) {
        self.shm.own_member().sent[protocol as usize].add(1, len as u64);
    }

    #[inline]
    fn record_local_access(&self, len: usize) {
        self.shm.own_member().local_accesses.add(1, len as u64);
    }

    #[inline(always)]
    fn is_paused_by(&self, peer: PeerIndex) -> bool {
        self.shm.read_pause_flag(peer).unwrap_or_else(|| self.service.is_paused_by(peer))
    }

    fn record_pause_message(&mut self, peer: PeerIndex, is_paused: bool) {
        self.service.set_paused_by(peer, is_paused);
    }

    fn set_pause_flag(&mut self, peer: PeerIndex, is_paused: bool) -> bool {
        self.shm.set_pause_flag(peer, is_paused)
    }

    fn find_flag_successor(&self, peer: PeerIndex) -> Option<PeerIndex> {
        let number = self.shm.get_slot_occupant(peer)?;
        self.peers.find_by_number(number).filter(|&successor| successor != peer)
    }

    #[inline]
    fn record_unexpected_bytes(&self, bytes: usize) {
        self.shm.record_unexpected_bytes(bytes);
    }

    #[inline]
    fn can_map(&self, peer: PeerIndex) -> bool {
        self.shm.has_peer(peer)
    }

    fn read_mapped_memory(
        &mut self,
        peer: PeerIndex,
        source: RemoteTarget,
        buffer: RecvBuffer,
    ) -> OperationStatus {
        self.shm.read(peer, source, buffer)
    }

    fn write_mapped_memory(
        &mut self,
        peer: PeerIndex,
        target: RemoteTarget,
        data: SendBuffer,
    ) -> OperationStatus {
        self.shm.write(peer, target, data)
    }

    fn apply_mapped_atomic(
        &mut self,
        peer: PeerIndex,
        target: RemoteTarget,
        atomic: Atomic,
    ) -> Result<u64, OperationStatus> {
        self.shm.apply_atomic(peer, target, atomic)
    }

    fn get_own_copy_counters(&self, index: usize) -> Shared<SharedCopy> {
        self.shm.own_area().project(|area| &area.tables.copies[index])
    }

    fn map_copy_counters(&mut self, peer: PeerIndex, index: usize) -> Option<Shared<SharedCopy>> {
        self.shm.map_copy_counters(peer, index)
    }

    fn get_bulk_window_scale(&self, peer: PeerIndex) -> usize {
        self.service.get_bulk_window_scale(peer)
    }

    fn can_read_heap(&self, peer: PeerIndex) -> bool {
        self.shm.can_read_heap(peer)
    }

    fn read_heap(&mut self, peer: PeerIndex, address: u64, buffer: RecvBuffer) -> bool {
        self.shm.read_heap(peer, address, buffer)
    }

    fn withdraw_heap(&self) {
        self.shm.withdraw_heap();
    }

    fn post_work(&mut self, request: WorkRequest) {
        self.service.post_work(request);
    }

    fn next_work_completion(&mut self) -> Option<WorkCompletion> {
        self.service.next_work_completion()
    }

    #[inline]
    fn has_ready_work(&self) -> bool {
        self.service.has_ready_work() | self.direct.has_completions()
    }

    fn publish_window(&mut self, key: WindowKey, extent: Extent) {
        self.shm.own_area().tables.windows.insert(key, extent);
    }

    fn unpublish_window(&mut self, key: WindowKey) {
        self.shm.own_area().tables.windows.remove(key);
    }

    fn is_window_accessed(&self, key: WindowKey) -> bool {
        self.shm.is_window_accessed(key)
    }
}
