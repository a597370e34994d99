//! The target side of bulk transfers: pins local memory one chunk at a time, and grants each chunk
//! to the source. It serves the pulls of local endpoints and the pushes of remote ones.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slab::Slab;
use trunkline_proto::Malformed;
use trunkline_proto::ids::INITIAL_SEQUENCE;
use trunkline_proto::limits::READ_LEASE;
use trunkline_proto::shm::{OperationStatus, RemoteTarget};
use trunkline_proto::wire::{ChunkId, EndpointRef, Record, Token};

use super::io::{BulkEvent, BulkIo, SendStatus};
use crate::core::common::context::Context;
use crate::core::common::event::CoreEvent;
use crate::core::common::keys::{JobKey, OperationKey, PortKey};
use crate::core::port::{MemoryAccess, PortTable};
use crate::transport::{ConnectionId, Transport};

/// The maximum number of outstanding grants of one job, regardless of their size.
const MAX_GRANTS_PER_JOB: u32 = 128;
/// The number of pulls above which a push is refused.
const MAX_PULLS: usize = 1 << 18;
/// A chunk that arrives later than this after its grant may have outlived the source's read lease.
const CONFIRMATION_THRESHOLD: Duration = READ_LEASE.checked_div(2).unwrap();

#[derive(Clone, Copy)]
pub(crate) enum PullOrigin {
    /// A pull of a local endpoint.
    Local(OperationKey),
    /// A push of a remote endpoint, identified by its engine's token.
    Remote(Token),
}

#[derive(Clone, Copy)]
pub(crate) struct PullRequest {
    pub origin: PullOrigin,
    pub port: PortKey,
    /// In the port's area for a local origin, and in a window for a remote one.
    pub destination: RemoteTarget,
    pub peer: EndpointRef,
    pub source: RemoteTarget,
    pub len: u64,
}

struct Pull {
    request: PullRequest,
    job: JobKey,
    granted_bytes: u64,
    outstanding_chunks: u32,
    /// Whether it is in `JobWindow::queued_pulls`.
    is_queued: bool,
    status: OperationStatus,
}

struct GrantedChunk {
    pull_index: usize,
    port: PortKey,
    offset_in_pull: u64,
    access: MemoryAccess,
    granted_at: Instant,
    state: ChunkState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChunkState {
    Granted,
    /// It arrived in the last poll.
    Received,
    /// It arrived after `CONFIRMATION_THRESHOLD`, and waits for the source's `ChunkConfirm`.
    Unconfirmed,
    /// The source answered with `PullNak`.
    Rejected,
    /// Its bulk lane has closed, and it waits to be granted again.
    Lost,
}

/// The grants of one job. Each job has its own window, so none waits for another job's source.
struct JobWindow {
    job: JobKey,
    queued_pulls: VecDeque<usize>,
    granted_bytes: u64,
    granted_chunks: u32,
}

#[derive(Default)]
pub(crate) struct BulkTarget {
    pulls: Slab<Pull>,
    job_windows: Vec<JobWindow>,
    chunks: FxHashMap<ChunkId, GrantedChunk>,
    /// The grants that must be revoked from the transport.
    rejected_chunks: Vec<ChunkId>,
    /// The chunks in state `Lost`.
    lost_chunks: Vec<ChunkId>,
    /// Whether any has been lost. The source may have rejected such a chunk meanwhile.
    has_lost_chunks: bool,
    grant_count: u32,
    events: VecDeque<BulkEvent>,
}

impl BulkTarget {
    pub fn is_empty(&self) -> bool {
        self.pulls.is_empty()
    }

    /// Whether `revoke_rejected_grants` or `grant_chunks` may have anything to do.
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.job_windows.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.pulls.len() >= MAX_PULLS
    }

    pub fn pop_event(&mut self) -> Option<BulkEvent> {
        self.events.pop_front()
    }

    pub fn iter_accesses(&self) -> impl Iterator<Item = (PortKey, MemoryAccess)> {
        self.chunks.values().map(|chunk| (chunk.port, chunk.access))
    }

    pub fn memory_bytes(&self) -> usize {
        self.pulls.capacity() * size_of::<Pull>()
            + self.chunks.capacity() * size_of::<GrantedChunk>()
            + self.events.capacity() * size_of::<BulkEvent>()
    }

    pub fn add_pull(&mut self, job: JobKey, request: PullRequest) {
        let index = self.pulls.insert(Pull {
            request,
            job,
            granted_bytes: 0,
            outstanding_chunks: 0,
            is_queued: true,
            status: OperationStatus::Success,
        });
        self.get_job_window(job).queued_pulls.push_back(index);
    }

    fn get_job_window(&mut self, job: JobKey) -> &mut JobWindow {
        let windows = &mut self.job_windows;
        let index = windows.iter().position(|window| window.job == job).unwrap_or_else(|| {
            let queued_pulls = VecDeque::new();
            windows.push(JobWindow { job, queued_pulls, granted_bytes: 0, granted_chunks: 0 });
            windows.len() - 1
        });
        &mut windows[index]
    }

    pub fn revoke_rejected_grants(
        &mut self,
        connection: ConnectionId,
        transport: &mut dyn Transport,
        ports: &mut PortTable,
        context: &mut Context,
    ) {
        while let Some(chunk_id) = self.rejected_chunks.pop() {
            transport.revoke_grant(connection, chunk_id);
            self.finish_chunk(chunk_id, ports, context);
        }
    }

    /// Grants as many chunks as each job's window allows.
    pub fn grant_chunks(&mut self, io: &mut BulkIo<'_>) -> SendStatus {
        let quantum_bytes = io.max_chunk_bytes * u64::from(io.context.settings().chunks_in_flight);
        let mut send_status = self.grant_lost_chunks(io);
        for window_index in 0..self.job_windows.len() {
            while let window = &self.job_windows[window_index]
                && let Some(&index) = window.queued_pulls.front()
                && window.granted_bytes < 2 * quantum_bytes * u64::from(io.window_scale)
                && window.granted_chunks < MAX_GRANTS_PER_JOB
            {
                let result = self.grant_chunk(index, io);
                let pull = &mut self.pulls[index];
                match result {
                    Ok(SendStatus::Blocked) => {
                        send_status = SendStatus::Blocked;
                        break;
                    }
                    Ok(SendStatus::Idle) => {}
                    Err(status) => pull.status = status,
                }
                let queued_pulls = &mut self.job_windows[window_index].queued_pulls;
                if pull.granted_bytes == pull.request.len || pull.status != OperationStatus::Success
                {
                    queued_pulls.pop_front();
                    pull.is_queued = false;
                    self.finish_pull_if_done(index, io.context);
                } else if pull.granted_bytes % quantum_bytes < io.chunk_bytes {
                    // Round robin, so that a long pull does not delay the job's other pulls.
                    queued_pulls.rotate_left(1);
                }
            }
        }
        self.job_windows
            .retain(|window| window.granted_chunks > 0 || !window.queued_pulls.is_empty());
        send_status
    }

    /// Grants the next chunk of pull `index`, unless the transport is blocked or the pull has
    /// failed.
    fn grant_chunk(
        &mut self,
        index: usize,
        io: &mut BulkIo<'_>,
    ) -> Result<SendStatus, OperationStatus> {
        let Pull { request, granted_bytes: start, status, .. } = self.pulls[index];
        if status != OperationStatus::Success || start == request.len {
            return Ok(SendStatus::Idle);
        }
        let (offset, len) = locate_chunk(&request, start, io)?;
        let send_status = self.grant_range(index, start, (offset, len), io)?;
        if send_status == SendStatus::Idle {
            self.pulls[index].granted_bytes += len;
        }
        Ok(send_status)
    }

    /// Grants each lost chunk again, under a new id.
    fn grant_lost_chunks(&mut self, io: &mut BulkIo<'_>) -> SendStatus {
        let mut lost_chunks = std::mem::take(&mut self.lost_chunks);
        lost_chunks.retain(|&chunk_id| {
            let GrantedChunk { pull_index: index, offset_in_pull: start, access, .. } =
                self.chunks[&chunk_id];
            let result = match self.pulls[index].status {
                OperationStatus::Success => locate_chunk(&self.pulls[index].request, start, io)
                    .and_then(|_| self.grant_range(index, start, (access.offset, access.len), io)),
                status => Err(status),
            };
            match result {
                Ok(SendStatus::Blocked) => return true,
                Ok(SendStatus::Idle) => {}
                Err(status) => self.pulls[index].status = status,
            }
            self.finish_chunk(chunk_id, io.ports, io.context);
            false
        });
        self.lost_chunks = lost_chunks;
        if self.lost_chunks.is_empty() { SendStatus::Idle } else { SendStatus::Blocked }
    }

    /// Records that the transport has lost a chunk, unless the source has rejected it.
    pub fn mark_lost(&mut self, chunk_id: ChunkId) {
        if self.advance_chunk(chunk_id, ChunkState::Granted, ChunkState::Lost).is_ok() {
            self.lost_chunks.push(chunk_id);
            self.has_lost_chunks = true;
        }
    }

    /// Grants `len` bytes at `offset` in the area, which begin `start` bytes into pull `index`.
    fn grant_range(
        &mut self,
        index: usize,
        start: u64,
        (offset, len): (u64, u64),
        io: &mut BulkIo<'_>,
    ) -> Result<SendStatus, OperationStatus> {
        let Pull { request, job, .. } = self.pulls[index];
        let PullRequest { port, peer, source, destination, .. } = request;
        let source_offset = source.offset.checked_add(start).ok_or(OperationStatus::OutOfRange)?;
        let chunk = match io.map_chunk(port, offset, len) {
            Ok(chunk) => chunk,
            Err(error) => return io.handle_pin_error(port, error),
        };
        let chunk_id = ChunkId(INITIAL_SEQUENCE.wrapping_add(self.grant_count));
        let result = io.transport.grant(io.connection, chunk_id, &chunk);
        if start + len < request.len
            && let Ok((next_offset, next_len)) = locate_chunk(&request, start + len, io)
            && let Ok(next_chunk) = io.map_chunk(port, next_offset, next_len)
        {
            io.transport.prepare(io.connection, &next_chunk, None);
        }
        let grant = match result {
            Ok(grant) => grant,
            Err(error) => return io.handle_pin_error(port, error),
        };
        let reader = io.ports[port].address().id();
        self.events.push_back(BulkEvent::ChunkGranted(job));
        self.events.push_back(BulkEvent::Record(Record::Pull {
            chunk_id,
            grant,
            from: peer,
            reader: EndpointRef { job: reader.job, number: reader.number, uid: peer.uid },
            window: source.window,
            offset: source_offset,
            len: len as u32,
            window_scale: io.window_scale,
        }));
        self.grant_count = self.grant_count.wrapping_add(1);
        let access =
            MemoryAccess { connection: io.connection, window: destination.window, offset, len };
        let granted_chunk = GrantedChunk {
            pull_index: index,
            port,
            offset_in_pull: start,
            access,
            granted_at: io.context.now(),
            state: ChunkState::Granted,
        };
        self.chunks.insert(chunk_id, granted_chunk);
        self.pulls[index].outstanding_chunks += 1;
        let window = self.get_job_window(job);
        window.granted_bytes += len;
        window.granted_chunks += 1;
        io.ports.begin_access(port, access, io.context);
        Ok(SendStatus::Idle)
    }

    /// Moves the chunk that the peer names from state `expected` to `next`.
    fn advance_chunk(
        &mut self,
        chunk_id: ChunkId,
        expected: ChunkState,
        next: ChunkState,
    ) -> Result<&GrantedChunk, Malformed> {
        let chunk = self.chunks.get_mut(&chunk_id).filter(|chunk| chunk.state == expected);
        let chunk =
            chunk.ok_or(Malformed::new("the id of a chunk that is not granted", chunk_id.0))?;
        chunk.state = next;
        Ok(chunk)
    }

    /// Records the arrival of a chunk, for `accept_chunk`. Returns its port and length.
    pub fn mark_received(&mut self, chunk_id: ChunkId) -> Result<(PortKey, usize), Malformed> {
        let chunk = self.advance_chunk(chunk_id, ChunkState::Granted, ChunkState::Received)?;
        Ok((chunk.port, chunk.access.len as usize))
    }

    /// Finishes a received chunk, unless it is late and needs the source's confirmation. Returns
    /// whether it is late, or `None` if it is unknown. The time in `context` must have been read
    /// after the chunk arrived.
    pub fn accept_chunk(
        &mut self,
        chunk_id: ChunkId,
        ports: &mut PortTable,
        context: &mut Context,
    ) -> Option<bool> {
        let chunk = self.chunks.get_mut(&chunk_id)?;
        let is_late = context.now() - chunk.granted_at >= CONFIRMATION_THRESHOLD;
        if is_late {
            chunk.state = ChunkState::Unconfirmed;
        } else {
            self.finish_chunk(chunk_id, ports, context);
        }
        Some(is_late)
    }

    pub fn handle_confirmation(
        &mut self,
        chunk_id: ChunkId,
        is_valid: bool,
        ports: &mut PortTable,
        context: &mut Context,
    ) -> Result<(), Malformed> {
        let index =
            self.advance_chunk(chunk_id, ChunkState::Unconfirmed, ChunkState::Received)?.pull_index;
        if !is_valid {
            self.pulls[index].status = OperationStatus::PeerUnavailable;
        }
        self.finish_chunk(chunk_id, ports, context);
        Ok(())
    }

    pub fn handle_nak(
        &mut self,
        chunk_id: ChunkId,
        status: OperationStatus,
    ) -> Result<(), Malformed> {
        if status == OperationStatus::Success {
            return Err(Malformed::new("the status of a rejected pull", status as u8));
        }
        let has_lost_chunks = self.has_lost_chunks;
        let index = match self.advance_chunk(chunk_id, ChunkState::Granted, ChunkState::Rejected) {
            Err(_) if has_lost_chunks => return Ok(()),
            result => result?.pull_index,
        };
        self.pulls[index].status = status;
        self.rejected_chunks.push(chunk_id);
        Ok(())
    }

    fn finish_chunk(&mut self, chunk_id: ChunkId, ports: &mut PortTable, context: &mut Context) {
        let chunk = self.chunks.remove(&chunk_id).expect("a chunk finishes once");
        let pull = &mut self.pulls[chunk.pull_index];
        pull.outstanding_chunks -= 1;
        let job = pull.job;
        let window = self.get_job_window(job);
        window.granted_bytes -= chunk.access.len;
        window.granted_chunks -= 1;
        ports.end_access(chunk.port, chunk.access);
        self.finish_pull_if_done(chunk.pull_index, context);
    }

    fn finish_pull_if_done(&mut self, index: usize, context: &mut Context) {
        if self.pulls[index].outstanding_chunks > 0 || self.pulls[index].is_queued {
            return;
        }
        let Pull { request, status, .. } = self.pulls.remove(index);
        match request.origin {
            PullOrigin::Local(operation) => {
                context.push_core_event(CoreEvent::PullCompleted { operation, status });
            }
            PullOrigin::Remote(operation) => {
                let completion = Record::Completion { operation, outcome: status, value: 0 };
                self.events.push_back(BulkEvent::Record(completion));
            }
        }
    }

    /// Discards all pulls. Returns, for each local one that has not failed, the length of the
    /// prefix that has arrived. The accesses remain until the transport has closed the connection.
    pub fn abort_pulls(&mut self) -> Vec<(OperationKey, u64)> {
        for chunk in self.chunks.values() {
            let pull = &mut self.pulls[chunk.pull_index];
            pull.granted_bytes = pull.granted_bytes.min(chunk.offset_in_pull);
        }
        let get_progress = |pull: Pull| match (pull.request.origin, pull.status) {
            (PullOrigin::Local(key), OperationStatus::Success) => Some((key, pull.granted_bytes)),
            _ => None,
        };
        self.pulls.drain().filter_map(get_progress).collect()
    }
}

/// The area offset and length of the chunk that begins `start` bytes into `request`. A window is
/// checked again for each chunk, because it can be revoked at any time.
fn locate_chunk(
    request: &PullRequest,
    start: u64,
    io: &BulkIo<'_>,
) -> Result<(u64, u64), OperationStatus> {
    let port = io.ports.get(request.port).filter(|port| !port.has_ended());
    let port = port.ok_or(OperationStatus::PeerUnavailable)?;
    let target = RemoteTarget { offset: request.destination.offset + start, ..request.destination };
    let remaining_bytes = request.len - start;
    let offset = match request.origin {
        PullOrigin::Local(_) => target.offset,
        PullOrigin::Remote(_) => port.resolve_target(target, remaining_bytes, true)?,
    };
    Ok((offset, remaining_bytes.min(io.get_bytes_to_boundary(offset)).min(io.chunk_bytes)))
}
