//! Bulk transfers: moves a buffer to or from a peer, and owns the staging memory for that.
//!
//! Memory that can be mapped is copied at once, and a region is moved whole by an engine. All other
//! memory passes through staging, one fragment at a time.

use std::io;

use slab::Slab;
use smallvec::SmallVec;
use trunkline_proto::shm::{OperationStatus, RemoteTarget};

use super::context::ProtocolContext;
use super::ids::{OperationId, ReceiveId};
use super::round_robin::RoundRobin;
use super::wire::Control;
use crate::memory::{ArenaRegion, RecvBuffer, SendBuffer, StagingAllocation, StagingPool};
use crate::transport::{Direction, PeerIndex, Transport, WorkRequest};

/// For a peer that maps it, a message is staged in about this many chunks, so that both copies
/// overlap. An engine gets chunks of the full size, as each costs it frames and context switches.
const PIPELINE_DEPTH: usize = 4;
/// The range of the size of those chunks.
const PIPELINE_CHUNK_BYTES: (usize, usize) = (16 << 10, 128 << 10);

/// The index of the pool for rendezvous sends, which receivers can delay.
const OUTBOUND: usize = 0;
/// The index of the pool for reads and writes, which wait only for engines.
const INBOUND: usize = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct TransferId(pub(super) usize);

/// This endpoint's side of a transfer.
#[derive(Debug, Clone, Copy)]
pub(crate) enum LocalBuffer {
    Source(SendBuffer),
    Destination(RecvBuffer),
}

impl LocalBuffer {
    pub(super) fn as_readable(&self) -> SendBuffer {
        match *self {
            Self::Source(data) => data,
            Self::Destination(buffer) => buffer.into(),
        }
    }

    pub(super) fn as_writable(&self) -> Option<RecvBuffer> {
        match *self {
            Self::Source(_) => None,
            Self::Destination(buffer) => Some(buffer),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.as_readable().len()
    }

    pub(super) fn slice(&self, offset: usize, len: usize) -> Self {
        match self {
            Self::Source(data) => Self::Source(data.slice(offset, len)),
            Self::Destination(buffer) => Self::Destination(buffer.slice(offset, len)),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum TransferOwner {
    /// A rendezvous send, whose receiver reads each fragment. The send removes the transfer.
    Send { receive_id: u64 },
    /// A chunk of a rendezvous receive, and a part of `request`. With `uses_arena`, an engine writes
    /// it into the arena.
    Receive { receive: ReceiveId, request: OperationId, uses_arena: bool },
    /// A put or a get.
    Access(OperationId),
}

/// The event of a transfer's end. Its buffer is no longer accessed.
pub(super) struct TransferCompletion {
    pub(super) peer: PeerIndex,
    pub(super) owner: TransferOwner,
    pub(super) remote_offset: u64,
    pub(super) len: usize,
    pub(super) status: OperationStatus,
}

/// A part of a transfer that is in flight.
struct Fragment {
    buffer_offset: usize,
    area_offset: u64,
    staging: Option<StagingAllocation>,
}

struct BulkTransfer {
    peer: PeerIndex,
    owner: TransferOwner,
    buffer: LocalBuffer,
    remote: RemoteTarget,
    issued_bytes: usize,
    fragments: SmallVec<[Fragment; 2]>,
    /// The first failure of any fragment.
    status: OperationStatus,
}

impl BulkTransfer {
    fn new(
        peer: PeerIndex,
        owner: TransferOwner,
        buffer: LocalBuffer,
        remote: RemoteTarget,
    ) -> Self {
        let (fragments, status) = (SmallVec::new(), OperationStatus::Success);
        Self { peer, owner, buffer, remote, issued_bytes: 0, fragments, status }
    }

    fn for_send(peer: PeerIndex, receive_id: u64, data: SendBuffer) -> Self {
        let unused = RemoteTarget { window: RemoteTarget::AREA, offset: 0 };
        Self::new(peer, TransferOwner::Send { receive_id }, LocalBuffer::Source(data), unused)
    }

    fn get_pool_index(&self) -> usize {
        if matches!(self.owner, TransferOwner::Send { .. }) { OUTBOUND } else { INBOUND }
    }

    /// Returns the buffer's offset in the arena, or else clears `uses_arena`.
    fn export_destination<T>(&mut self, context: &ProtocolContext<T>) -> Option<u64> {
        let TransferOwner::Receive { uses_arena, .. } = &mut self.owner else { return None };
        let arena = context.arena.as_ref().filter(|_| *uses_arena);
        let area_offset = arena.and_then(|arena| arena.export_buffer(self.buffer.as_readable()));
        *uses_arena = area_offset.is_some();
        area_offset
    }

    /// Records the next `len` bytes as in flight, and returns their offset in the buffer.
    fn add_fragment(
        &mut self,
        area_offset: u64,
        len: usize,
        staging: Option<StagingAllocation>,
    ) -> usize {
        let buffer_offset = self.issued_bytes;
        self.fragments.push(Fragment { buffer_offset, area_offset, staging });
        self.issued_bytes += len;
        buffer_offset
    }

    /// Hands the next `len` bytes, which are at `area_offset`, to the receiver or to an engine.
    fn issue_fragment<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        id: TransferId,
        area_offset: u64,
        len: usize,
        staging: Option<StagingAllocation>,
    ) {
        let (offset, len) = (self.add_fragment(area_offset, len, staging) as u64, len as u64);
        let direction = match (self.owner, self.buffer) {
            (TransferOwner::Send { receive_id }, _) => {
                let chunk = Control::Chunk { receive_id, offset, area_offset, len };
                return context.send_control(self.peer, chunk);
            }
            (_, LocalBuffer::Source(_)) => Direction::Write,
            (_, LocalBuffer::Destination(_)) => Direction::Read,
        };
        context.transport.post_work(WorkRequest::Transfer {
            id: id.0,
            peer: self.peer,
            direction,
            local_offset: area_offset,
            remote: RemoteTarget {
                offset: self.remote.offset.saturating_add(offset),
                ..self.remote
            },
            len,
        });
    }

    fn record_status(&mut self, status: OperationStatus) {
        if self.status == OperationStatus::Success {
            self.status = status;
        }
    }

    fn into_completion(self) -> TransferCompletion {
        let Self { peer, owner, remote, status, .. } = self;
        TransferCompletion {
            peer,
            owner,
            remote_offset: remote.offset,
            len: self.buffer.len(),
            status,
        }
    }
}

pub(super) struct BulkTransfers {
    transfers: Slab<BulkTransfer>,
    pools: [StagingPool; 2],
    /// For each pool, the transfers that wait for space in it.
    waiting: [RoundRobin<TransferId>; 2],
}

impl BulkTransfers {
    pub(super) fn new(pools: [StagingPool; 2]) -> Self {
        Self { transfers: Slab::new(), pools, waiting: Default::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.waiting[OUTBOUND].peer_count() + self.waiting[INBOUND].peer_count() == 0
    }

    /// Starts to move `buffer`, which is not empty. Returns the completion if that is immediate.
    #[must_use]
    pub(super) fn start_transfer<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        peer: PeerIndex,
        owner: TransferOwner,
        buffer: LocalBuffer,
        remote: RemoteTarget,
    ) -> Option<TransferCompletion> {
        let mut transfer = BulkTransfer::new(peer, owner, buffer, remote);
        if context.transport.can_map(peer) {
            transfer.status = match buffer {
                LocalBuffer::Source(data) => {
                    context.transport.write_mapped_memory(peer, remote, data)
                }
                LocalBuffer::Destination(buffer) => {
                    context.transport.read_mapped_memory(peer, remote, buffer)
                }
            };
            return Some(transfer.into_completion());
        }
        let area_offset = context.regions.find_offset(buffer.as_readable());
        if let Some(area_offset) = area_offset.or_else(|| transfer.export_destination(context)) {
            let id = TransferId(self.transfers.vacant_key());
            transfer.issue_fragment(context, id, area_offset, buffer.len(), None);
            self.transfers.insert(transfer);
            return None;
        }
        if self.pools[INBOUND].prepare_for_engines().is_err() {
            transfer.status = OperationStatus::NoMemory;
            return Some(transfer.into_completion());
        }
        self.waiting[INBOUND].push(peer, TransferId(self.transfers.insert(transfer)));
        self.stage_fragments(context, INBOUND);
        None
    }

    /// The pool for reads and writes.
    pub(super) fn inbound_pool_mut(&mut self) -> &mut StagingPool {
        &mut self.pools[INBOUND]
    }

    fn prepare_outbound_pool(
        &mut self,
        transport: &impl Transport,
        peer: PeerIndex,
    ) -> io::Result<()> {
        let pool = &mut self.pools[OUTBOUND];
        if transport.can_map(peer) { pool.map() } else { pool.prepare_for_engines() }
    }

    /// Prepares staging for a send that has not matched. For an engine to move, the first chunk is
    /// staged now, which saves a round trip; unless `allows_partial`, only if it is the only one.
    pub(super) fn stage_unmatched_send<T: Transport>(
        &mut self,
        context: &ProtocolContext<T>,
        peer: PeerIndex,
        data: SendBuffer,
        allows_partial: bool,
    ) -> io::Result<Option<(TransferId, StagingAllocation)>> {
        self.prepare_outbound_pool(&context.transport, peer)?;
        let len = data.len().min(context.settings.chunk_bytes);
        if context.transport.can_map(peer) || !allows_partial && len < data.len() {
            return Ok(None);
        }
        let pool = &mut self.pools[OUTBOUND];
        let Some(staging) = pool.allocate_for_unmatched_send(len) else { return Ok(None) };
        data.copy_to(0, pool.get_bytes(staging));
        let mut transfer = BulkTransfer::for_send(peer, 0, data);
        transfer.add_fragment(staging.area_offset, staging.len, Some(staging));
        Ok(Some((TransferId(self.transfers.insert(transfer)), staging)))
    }

    /// Starts to stage `data` in chunks for the peer's receive with `receive_id`.
    pub(super) fn start_send(
        &mut self,
        transport: &impl Transport,
        peer: PeerIndex,
        receive_id: u64,
        data: SendBuffer,
    ) -> io::Result<TransferId> {
        self.prepare_outbound_pool(transport, peer)?;
        let transfer = BulkTransfer::for_send(peer, receive_id, data);
        let id = TransferId(self.transfers.insert(transfer));
        self.resume_send(id, receive_id, data);
        Ok(id)
    }

    /// Stages the rest of `data` for the peer's receive with `receive_id`.
    pub(super) fn resume_send(&mut self, id: TransferId, receive_id: u64, data: SendBuffer) {
        let transfer = &mut self.transfers[id.0];
        transfer.owner = TransferOwner::Send { receive_id };
        transfer.buffer = LocalBuffer::Source(data);
        if transfer.issued_bytes < data.len() {
            self.waiting[OUTBOUND].push(transfer.peer, id);
        }
    }

    /// Removes the transfer of a send that has ended, and frees its staging.
    pub(super) fn remove_send(&mut self, id: TransferId) {
        let transfer = self.transfers.remove(id.0);
        if transfer.issued_bytes < transfer.buffer.len() {
            self.waiting[OUTBOUND].remove(transfer.peer, id);
        }
        for staging in transfer.fragments.iter().filter_map(|fragment| fragment.staging) {
            self.pools[OUTBOUND].free(staging);
        }
    }

    /// Returns whether it issued any fragment.
    pub(super) fn make_progress<T: Transport>(&mut self, context: &mut ProtocolContext<T>) -> bool {
        self.stage_fragments(context, INBOUND) | self.stage_fragments(context, OUTBOUND)
    }

    /// Issues one fragment for each peer that waits for the pool, as far as there is space.
    fn stage_fragments<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        pool_index: usize,
    ) -> bool {
        let (pool, waiting) = (&mut self.pools[pool_index], &mut self.waiting[pool_index]);
        let mut has_issued = false;
        for _ in 0..waiting.peer_count() {
            let next_peer = waiting.get_next_peer();
            let scale = next_peer.map_or(1, |peer| context.transport.get_bulk_window_scale(peer));
            if pool.is_full(scale) {
                break;
            }
            let Some(id) = waiting.select_next() else { break };
            let transfer = &mut self.transfers[id.0];
            let (peer, len) = (transfer.peer, transfer.buffer.len());
            let mut fragment_bytes = context.settings.chunk_bytes.min(len - transfer.issued_bytes);
            if context.transport.can_map(peer) {
                let (min_bytes, max_bytes) = PIPELINE_CHUNK_BYTES;
                let pipeline_bytes = (len / PIPELINE_DEPTH).next_power_of_two();
                fragment_bytes = fragment_bytes.min(pipeline_bytes.clamp(min_bytes, max_bytes));
            }
            let Some(staging) =
                pool.allocate_scaled(peer.0, fragment_bytes, scale, &context.regions)
            else {
                continue;
            };
            if let LocalBuffer::Source(data) = transfer.buffer {
                data.copy_to(transfer.issued_bytes, pool.get_bytes(staging));
            }
            transfer.issue_fragment(context, id, staging.area_offset, staging.len, Some(staging));
            if transfer.issued_bytes == len {
                waiting.remove(peer, id);
            }
            has_issued = true;
        }
        has_issued
    }

    /// Completes the buffer of a transfer that an engine has written into the arena with `status`.
    /// Returns the transfer's status.
    pub(super) fn import_destination<T>(
        &self,
        context: &ProtocolContext<T>,
        id: TransferId,
        status: OperationStatus,
    ) -> OperationStatus {
        let BulkTransfer { owner, buffer, .. } = self.transfers[id.0];
        match (owner, buffer, &context.arena, status) {
            (
                TransferOwner::Receive { uses_arena: true, .. },
                LocalBuffer::Destination(buffer),
                Some(arena),
                OperationStatus::Success,
            ) if !arena.import_buffer(buffer) => OperationStatus::NoMemory,
            _ => status,
        }
    }

    /// Handles the chunk ACK or work completion of the fragment at `area_offset`.
    pub(super) fn complete_fragment(
        &mut self,
        id: TransferId,
        area_offset: u64,
        status: OperationStatus,
    ) -> Option<TransferCompletion> {
        let transfer = &mut self.transfers[id.0];
        let index =
            transfer.fragments.iter().position(|fragment| fragment.area_offset == area_offset)?;
        let fragment = transfer.fragments.swap_remove(index);
        if let Some(staging) = fragment.staging {
            let pool = &mut self.pools[transfer.get_pool_index()];
            if let (LocalBuffer::Destination(buffer), OperationStatus::Success) =
                (transfer.buffer, status)
            {
                let target = buffer.bytes().slice(fragment.buffer_offset, staging.len);
                target.copy_from_at(pool.get_bytes(staging), 0);
            }
            pool.free(staging);
        }
        transfer.record_status(status);
        self.remove_if_complete(id)
    }

    fn remove_if_complete(&mut self, id: TransferId) -> Option<TransferCompletion> {
        let transfer = &self.transfers[id.0];
        let is_complete = transfer.fragments.is_empty()
            && transfer.issued_bytes == transfer.buffer.len()
            && !matches!(transfer.owner, TransferOwner::Send { .. });
        is_complete.then(|| self.transfers.remove(id.0).into_completion())
    }

    /// Issues no more fragments to the peer. Transfers with some in flight complete later.
    #[must_use]
    pub(super) fn fail_peer(&mut self, peer: PeerIndex) -> Vec<TransferCompletion> {
        let waiting = self.waiting.each_mut().map(|waiting| waiting.remove_peer(peer));
        let abort_transfer = |id: TransferId| {
            let transfer = &mut self.transfers[id.0];
            transfer.issued_bytes = transfer.buffer.len();
            transfer.record_status(OperationStatus::PeerUnavailable);
            self.remove_if_complete(id)
        };
        waiting.into_iter().flatten().filter_map(abort_transfer).collect()
    }

    /// Continues a send's transfer from `data`, a copy of its buffer.
    pub(super) fn replace_source(&mut self, id: TransferId, data: SendBuffer) {
        let transfer = &mut self.transfers[id.0];
        transfer.buffer = LocalBuffer::Source(data.slice(0, transfer.buffer.len()));
    }

    /// Continues each chunk into the buffer that `get_scratch` returns for its request, if any.
    pub(super) fn replace_destinations(
        &mut self,
        get_scratch: impl Fn(OperationId) -> Option<RecvBuffer>,
    ) {
        for (_, transfer) in &mut self.transfers {
            if let TransferOwner::Receive { request, .. } = transfer.owner
                && let Some(scratch) = get_scratch(request)
            {
                transfer.buffer = LocalBuffer::Destination(scratch.slice(0, transfer.buffer.len()));
            }
        }
    }

    /// Frees the extensions of staging that have been unused since the last call.
    pub(super) fn shrink_staging(&mut self) {
        self.pools.iter_mut().for_each(StagingPool::shrink_extensions);
    }

    /// Drops all transfers. Their staging stays allocated, as a peer or an engine may access it.
    /// For the same reason, their destinations are detached from `arena`.
    pub(super) fn discard_all_transfers(&mut self, arena: Option<&ArenaRegion>) {
        for (_, transfer) in &self.transfers {
            if let (TransferOwner::Receive { uses_arena: true, .. }, Some(arena)) =
                (transfer.owner, arena)
            {
                // Nothing reads what the engine still writes, so it needs no lease.
                drop(arena.detach_buffer(transfer.buffer.as_readable()));
            }
        }
        (self.transfers, self.waiting) = Default::default();
    }
}
