//! A [`Transport`] of in-memory queues. A test controls their space, whether peers can map each
//! other, and when work requests complete.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::{AreaId, EndpointId, EndpointNumber, JobInstance, NodeId, WindowKey};
use trunkline_proto::message::Header;
use trunkline_proto::shm::{
    Bytes, Ending, Extent, OperationStatus, PackedRange, Protocol, RemoteTarget, Segment, Shared,
    SharedCopy,
};
use zerocopy::IntoBytes;

use crate::memory::{RecvBuffer, SendBuffer};
use crate::transport::{Direction, Payload, PeerIndex, Transport, WorkCompletion, WorkRequest};
use crate::{Departure, Error, Peer, Result};

const PAGE_BYTES: u64 = 4096;

pub(super) fn get_endpoint_id(rank: usize) -> EndpointId {
    EndpointId { node: NodeId(1), job: JobInstance(1), number: EndpointNumber(rank as u32) }
}

/// The part of one endpoint's transport that peers and the test access.
#[derive(Default)]
pub(super) struct EndpointState {
    /// The unread messages, each with its sender's rank.
    pub(super) inbox: VecDeque<(usize, Header, Vec<u8>)>,
    /// The messages that `inbox` can hold; `None` for any number.
    pub(super) inbox_capacity: Option<usize>,
    pub(super) pending_work: VecDeque<WorkRequest>,
    pub(super) bulk_window_scale: Option<usize>,
    pub(super) has_ended: bool,
    /// Whether its packed transfers end with `NotPacked`.
    pub(super) refuses_packing: bool,
    /// The window that a peer is in a mapped access to.
    pub(super) accessed_window: Option<WindowKey>,
    /// The status with which its accesses to peers' memory fail.
    pub(super) access_failure: Option<OperationStatus>,
    /// The protocol and length of each message that it has counted as sent.
    pub(super) sent: Vec<(Protocol, usize)>,
    /// Its buffers on the heap that peers may read.
    pub(super) readable_buffers: Vec<SendBuffer>,
    completions: VecDeque<WorkCompletion>,
    pause_flags: BTreeSet<usize>,
    windows: BTreeMap<WindowKey, Extent>,
}

/// All endpoints' queues and memory.
pub(super) struct Fabric {
    pub(super) endpoints: Vec<EndpointState>,
    segment: Arc<Segment>,
}

impl Fabric {
    pub(super) fn new(segment: Arc<Segment>, rank_count: usize) -> Self {
        Self { endpoints: (0..rank_count).map(|_| EndpointState::default()).collect(), segment }
    }

    fn map_range(&self, rank: usize, offset: u64, len: usize) -> Shared<Bytes> {
        let page_offset = (offset % PAGE_BYTES) as usize;
        let pages = self.segment.areas().map(
            AreaId(rank as u32),
            offset - page_offset as u64,
            page_offset + len,
        );
        pages.unwrap().project(|pages: &Bytes| pages.slice(page_offset, len))
    }

    /// The memory of `owner` that an access by `rank` reaches.
    fn map_target(
        &self,
        rank: usize,
        owner: PeerIndex,
        target: RemoteTarget,
        len: usize,
        is_write: bool,
    ) -> Result<Shared<Bytes>, OperationStatus> {
        let state = &self.endpoints[owner.0 as usize];
        if state.has_ended {
            return Err(OperationStatus::PeerUnavailable);
        }
        self.endpoints[rank].access_failure.map_or(Ok(()), Err)?;
        let offset = if target.window == RemoteTarget::AREA {
            target.offset
        } else {
            let extent = state.windows.get(&target.window).ok_or(OperationStatus::NoWindow)?;
            extent.locate(target.offset, len as u64, is_write)?
        };
        Ok(self.map_range(owner.0 as usize, offset, len))
    }

    fn apply_atomic(
        &self,
        rank: usize,
        owner: PeerIndex,
        target: RemoteTarget,
        atomic: Atomic,
    ) -> Result<u64, OperationStatus> {
        let word = self.map_target(rank, owner, target, atomic.width as usize, true)?;
        word.apply_atomic(atomic).ok_or(OperationStatus::Misaligned)
    }

    fn copy_range(
        &self,
        (rank, local_offset): (usize, u64),
        (peer, remote): (PeerIndex, RemoteTarget),
        len: u64,
        direction: Direction,
    ) -> Result<(), OperationStatus> {
        let is_write = direction == Direction::Write;
        let remote = self.map_target(rank, peer, remote, len as usize, is_write)?;
        let local = self.map_range(rank, local_offset, len as usize);
        let (target, source) = if is_write { (remote, local) } else { (local, remote) };
        target.copy_from_at(&source, 0);
        Ok(())
    }

    /// Executes the oldest work request of `rank`, as an engine does. Returns false if it has none.
    pub(super) fn execute_work(&mut self, rank: usize) -> bool {
        let Some(request) = self.endpoints[rank].pending_work.pop_front() else { return false };
        let result = match request {
            WorkRequest::Transfer { peer, direction, local_offset, remote, len, .. } => {
                self.copy_range((rank, local_offset), (peer, remote), len, direction).map(|()| 0)
            }
            WorkRequest::Packed { .. } if self.endpoints[rank].refuses_packing => {
                Err(OperationStatus::NotPacked)
            }
            WorkRequest::Packed { peer, direction, local_offset, window, range_count, .. } => {
                let mut table = vec![PackedRange::default(); range_count as usize];
                let table_bytes = table.as_bytes().len();
                self.map_range(rank, local_offset, table_bytes).read(0, table.as_mut_bytes());
                let data_offset = local_offset + table_bytes as u64;
                table.into_iter().try_fold(
                    data_offset,
                    |local_offset, PackedRange { offset, len }| {
                        let remote = RemoteTarget { window, offset };
                        self.copy_range((rank, local_offset), (peer, remote), len, direction)
                            .map(|()| local_offset + len)
                    },
                )
            }
            WorkRequest::Atomic { peer, remote, atomic, .. } => {
                self.apply_atomic(rank, peer, remote, atomic)
            }
            WorkRequest::Revoke { .. } | WorkRequest::Deregister(_) => Ok(0),
        };
        let (status, value) =
            (result.err().unwrap_or(OperationStatus::Success), result.unwrap_or(0));
        self.endpoints[rank].completions.push_back(WorkCompletion { request, status, value });
        true
    }
}

/// One endpoint's transport. A peer's index is its rank.
pub(super) struct FakeTransport {
    rank: usize,
    fabric: Rc<RefCell<Fabric>>,
    can_map: bool,
    departures: BTreeMap<PeerIndex, Arc<Departure>>,
    /// The peers that have paused this endpoint by a message.
    paused_by: BTreeSet<PeerIndex>,
}

impl FakeTransport {
    pub(super) fn new(rank: usize, fabric: Rc<RefCell<Fabric>>, can_map: bool) -> Self {
        Self { rank, fabric, can_map, departures: BTreeMap::new(), paused_by: BTreeSet::new() }
    }

    fn update_state<T>(&self, update: impl FnOnce(&mut EndpointState) -> T) -> T {
        update(&mut self.fabric.borrow_mut().endpoints[self.rank])
    }

    fn map_counters(&self, rank: usize, index: usize) -> Shared<SharedCopy> {
        let tables =
            self.fabric.borrow().segment.areas().map_peer_tables(AreaId(rank as u32)).unwrap();
        tables.project(|tables| &tables.copies[index])
    }
}

impl Transport for FakeTransport {
    fn get_peer(&self, peer: PeerIndex) -> Peer {
        Peer(peer.0)
    }

    fn find_index(&self, peer: Peer) -> Option<PeerIndex> {
        (peer.index() < self.peer_count()).then_some(PeerIndex(peer.0))
    }

    fn get_endpoint_id(&self, peer: PeerIndex) -> Option<EndpointId> {
        Some(get_endpoint_id(peer.0 as usize))
    }

    fn peer_count(&self) -> usize {
        self.fabric.borrow().endpoints.len()
    }

    fn check_peer(&self, peer: PeerIndex) -> Result<()> {
        self.departures.get(&peer).map_or(Ok(()), |departure| Err(Error::Gone(departure.clone())))
    }

    fn build_departure(&self, peer: PeerIndex, ending: Ending, reason: String) -> Departure {
        Departure::new(Peer(peer.0), ending, format!("rank {}", peer.0), reason)
    }

    fn fail_peer(&mut self, peer: PeerIndex, departure: &Arc<Departure>) -> bool {
        self.departures.insert(peer, departure.clone());
        let inbox = &self.fabric.borrow().endpoints[peer.0 as usize].inbox;
        !self.can_map && inbox.iter().any(|&(sender, ..)| sender == self.rank)
    }

    fn try_send(
        &mut self,
        peer: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> Option<Protocol> {
        let receiver = &mut self.fabric.borrow_mut().endpoints[peer.0 as usize];
        let is_full =
            receiver.inbox_capacity.is_some_and(|capacity| receiver.inbox.len() >= capacity);
        if is_full || self.departures.contains_key(&peer) {
            return None;
        }
        let bytes = [payload.prefix, &payload.data.to_vec()].concat();
        receiver.inbox.push_back((self.rank, header, bytes));
        Some(if self.can_map { Protocol::Inbox } else { Protocol::Trunk })
    }

    fn has_space_for(
        &mut self,
        peer: PeerIndex,
        payload_lens: impl Iterator<Item = usize> + Clone,
    ) -> bool {
        let receiver = &self.fabric.borrow().endpoints[peer.0 as usize];
        let required_capacity = receiver.inbox.len() + payload_lens.count();
        !self.can_map
            && !self.departures.contains_key(&peer)
            && receiver.inbox_capacity.is_none_or(|capacity| capacity >= required_capacity)
    }

    fn try_send_fast(&mut self, _: PeerIndex, _: Header, _: Payload<'_>) -> bool {
        false
    }

    fn release_fast_ring(&mut self, _: PeerIndex) -> bool {
        false
    }

    fn record_local_access(&self, _len: usize) {}

    fn record_sent_message(&self, protocol: Protocol, len: usize) {
        self.update_state(|state| state.sent.push((protocol, len)));
    }

    fn is_paused_by(&self, peer: PeerIndex) -> bool {
        self.paused_by.contains(&peer)
            || self.fabric.borrow().endpoints[peer.0 as usize].pause_flags.contains(&self.rank)
    }

    fn record_pause_message(&mut self, peer: PeerIndex, is_paused: bool) {
        if is_paused {
            self.paused_by.insert(peer);
        } else {
            self.paused_by.remove(&peer);
        }
    }

    fn set_pause_flag(&mut self, peer: PeerIndex, is_paused: bool) -> bool {
        self.update_state(|state| {
            if is_paused && self.can_map {
                state.pause_flags.insert(peer.0 as usize);
            } else {
                state.pause_flags.remove(&(peer.0 as usize));
            }
        });
        self.can_map
    }

    fn find_flag_successor(&self, _: PeerIndex) -> Option<PeerIndex> {
        None
    }

    fn record_unexpected_bytes(&self, _: usize) {}

    fn can_map(&self, peer: PeerIndex) -> bool {
        self.can_map && !self.departures.contains_key(&peer)
    }

    fn read_mapped_memory(
        &mut self,
        peer: PeerIndex,
        source: RemoteTarget,
        buffer: RecvBuffer,
    ) -> OperationStatus {
        let source = self.fabric.borrow().map_target(self.rank, peer, source, buffer.len(), false);
        let result = source.map(|source| buffer.bytes().copy_from_at(&source, 0));
        result.err().unwrap_or(OperationStatus::Success)
    }

    fn write_mapped_memory(
        &mut self,
        peer: PeerIndex,
        target: RemoteTarget,
        data: SendBuffer,
    ) -> OperationStatus {
        let target = self.fabric.borrow().map_target(self.rank, peer, target, data.len(), true);
        target.map(|target| data.copy_to(0, &target)).err().unwrap_or(OperationStatus::Success)
    }

    fn apply_mapped_atomic(
        &mut self,
        peer: PeerIndex,
        target: RemoteTarget,
        atomic: Atomic,
    ) -> Result<u64, OperationStatus> {
        self.fabric.borrow().apply_atomic(self.rank, peer, target, atomic)
    }

    fn get_own_copy_counters(&self, index: usize) -> Shared<SharedCopy> {
        self.map_counters(self.rank, index)
    }

    fn map_copy_counters(&mut self, peer: PeerIndex, index: usize) -> Option<Shared<SharedCopy>> {
        Some(self.map_counters(peer.0 as usize, index))
    }

    fn get_bulk_window_scale(&self, _: PeerIndex) -> usize {
        self.update_state(|state| state.bulk_window_scale.unwrap_or(1))
    }

    fn can_read_heap(&self, peer: PeerIndex) -> bool {
        self.can_map(peer)
    }

    fn read_heap(&mut self, peer: PeerIndex, address: u64, buffer: RecvBuffer) -> bool {
        let state = &self.fabric.borrow().endpoints[peer.0 as usize];
        let source = state.readable_buffers.iter().find_map(|source| {
            source.get((address as usize).checked_sub(source.address())?, buffer.len())
        });
        let source = source.filter(|_| !state.has_ended);
        buffer.bytes().write(0, &source.map_or(vec![0xff; buffer.len()], SendBuffer::to_vec));
        source.is_some()
    }

    fn withdraw_heap(&self) {
        self.update_state(|state| state.readable_buffers.clear());
    }

    fn post_work(&mut self, request: WorkRequest) {
        self.update_state(|state| state.pending_work.push_back(request));
    }

    fn next_work_completion(&mut self) -> Option<WorkCompletion> {
        self.update_state(|state| state.completions.pop_front())
    }

    fn has_ready_work(&self) -> bool {
        self.update_state(|state| !state.completions.is_empty())
    }

    fn publish_window(&mut self, key: WindowKey, extent: Extent) {
        self.update_state(|state| state.windows.insert(key, extent));
    }

    fn unpublish_window(&mut self, key: WindowKey) {
        self.update_state(|state| state.windows.remove(&key));
    }

    fn is_window_accessed(&self, key: WindowKey) -> bool {
        self.update_state(|state| state.accessed_window == Some(key))
    }
}

impl crate::transport::PayloadStreams for FakeTransport {}
