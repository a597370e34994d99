//! The source side of bulk transfers: validates each chunk that the peer requests, and writes it
//! when its job is scheduled.
//!
//! A write is in flight until the peer's `ChunkAck`. That keeps the queues of sockets and adapters
//! short, where jobs are not scheduled.

use std::collections::VecDeque;

use smallvec::SmallVec;
use trunkline_proto::Malformed;
use trunkline_proto::ids::EndpointId;
use trunkline_proto::shm::{OperationStatus, RemoteTarget, WindowScale};
use trunkline_proto::wire::{ChunkId, Grant, Record};

use super::io::{BulkEvent, BulkIo, SendStatus};
use crate::core::common::event::WritePair;
use crate::core::common::keys::{JobKey, PortKey};
use crate::core::job::{JobTable, Scheduler, Selection};
use crate::core::port::{MemoryAccess, PortTable};
use crate::transport::Chunk;

/// The scheduling cost of a write in addition to its bytes.
const WRITE_COST: usize = 4096;
/// The maximum number of writes in flight, regardless of their size.
const MAX_POSTED_WRITES: usize = 64;
const MAX_QUEUED_WRITES: usize = 1 << 18;
/// A connection that has lost this many bulk lanes is replaced.
const MAX_CLOSED_LANES: usize = 256;

/// A peer's request for one chunk.
#[derive(Clone, Copy)]
pub(crate) struct ChunkWrite {
    pub chunk_id: ChunkId,
    pub grant: Grant,
    pub port: PortKey,
    pub reader: EndpointId,
    pub source: RemoteTarget,
    pub len: u32,
    pub window_scale: u8,
}

struct PostedWrite {
    chunk_id: ChunkId,
    bulk_lane: u32,
    port: PortKey,
    reader: EndpointId,
    access: MemoryAccess,
    has_local_completion: bool,
    has_remote_completion: bool,
}

pub(crate) struct BulkSource {
    queued: Scheduler<ChunkWrite, { 16 << 10 }>,
    posted: Vec<PostedWrite>,
    posted_bytes: u64,
    /// The bulk lanes on which the peer expects nothing more.
    closed_lanes: Vec<u32>,
    /// That of the peer's last request. A larger window would hold every granted chunk, and leave
    /// the scheduler nothing to order.
    window_scale: u8,
    /// The keepalive ticks with writes in flight since the last `ChunkAck`.
    stalled_ticks: u32,
    /// The consecutive keepalive ticks with no write queued or in flight.
    idle_ticks: u32,
    events: VecDeque<BulkEvent>,
}

impl BulkSource {
    pub fn new(is_fair: bool) -> Self {
        Self {
            queued: Scheduler::new(is_fair),
            posted: Vec::new(),
            posted_bytes: 0,
            closed_lanes: Vec::new(),
            window_scale: 1,
            stalled_ticks: 0,
            idle_ticks: 0,
            events: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.posted.is_empty()
    }

    #[inline]
    pub fn has_queued_writes(&self) -> bool {
        !self.queued.is_empty()
    }

    pub fn idle_ticks(&self) -> u32 {
        self.idle_ticks
    }

    pub fn pop_event(&mut self) -> Option<BulkEvent> {
        self.events.pop_front()
    }

    /// Counts a keepalive tick. Returns the number of whole tick intervals without a `ChunkAck`.
    pub fn count_tick(&mut self) -> u32 {
        self.stalled_ticks = if self.posted.is_empty() { 0 } else { self.stalled_ticks + 1 };
        self.idle_ticks = if self.is_empty() { self.idle_ticks.saturating_add(1) } else { 0 };
        self.stalled_ticks.saturating_sub(1)
    }

    pub fn list_posted_pairs(&self) -> Vec<WritePair> {
        self.posted.iter().map(|write| (write.port, write.reader)).collect()
    }

    pub fn iter_accesses(&self) -> impl Iterator<Item = (PortKey, MemoryAccess)> {
        self.posted.iter().map(|write| (write.port, write.access))
    }

    pub fn memory_bytes(&self) -> usize {
        self.queued.len() * size_of::<ChunkWrite>()
            + self.posted.capacity() * size_of::<PostedWrite>()
            + self.events.capacity() * size_of::<BulkEvent>()
    }

    pub fn queue_write(&mut self, job: JobKey, write: ChunkWrite) -> Result<(), OperationStatus> {
        if self.queued.len() >= MAX_QUEUED_WRITES {
            return Err(OperationStatus::NoMemory);
        }
        self.window_scale = write.window_scale.clamp(1, WindowScale::MAX_FACTOR);
        self.queued.push(job, write);
        Ok(())
    }

    /// Posts as many queued writes as the bulk window allows.
    pub fn post_writes(&mut self, io: &mut BulkIo<'_>) -> SendStatus {
        let chunks_in_flight = u64::from(io.context.settings().chunks_in_flight);
        let window_bytes = io.chunk_bytes * chunks_in_flight * u64::from(self.window_scale);
        let now = io.context.now();
        // While one job waits for a registration, the others send and overdraw their deficits.
        let mut blocked_jobs = 0;
        while blocked_jobs < self.queued.job_count()
            && self.posted_bytes < window_bytes
            && self.posted.len() < MAX_POSTED_WRITES
        {
            let selection = if blocked_jobs == 0 {
                self.queued.select_next(io.jobs, now)
            } else {
                self.queued.select_ignoring_deficit(io.jobs, now)
            };
            let write = match selection {
                Selection::Item(write, _) => write,
                Selection::Empty => break,
                Selection::Throttled(deadline) => {
                    self.events.push_back(BulkEvent::Throttled(deadline));
                    if blocked_jobs == 0 {
                        break;
                    }
                    self.queued.skip_job();
                    blocked_jobs += 1;
                    continue;
                }
            };
            match self.post_write(write, io) {
                Ok(SendStatus::Blocked) => {
                    self.queued.skip_job();
                    blocked_jobs += 1;
                    continue;
                }
                Ok(SendStatus::Idle) => self.queued.charge_cost(write.len as usize + WRITE_COST),
                Err(outcome) => {
                    let nak = Record::PullNak { chunk_id: write.chunk_id, outcome };
                    self.events.push_back(BulkEvent::Record(nak));
                }
            }
            self.queued.pop_current();
        }
        if blocked_jobs > 0 { SendStatus::Blocked } else { SendStatus::Idle }
    }

    fn post_write(
        &mut self,
        write: ChunkWrite,
        io: &mut BulkIo<'_>,
    ) -> Result<SendStatus, OperationStatus> {
        let ChunkWrite { chunk_id, grant, port: key, reader, source, len, .. } = write;
        if self.closed_lanes.contains(&grant.bulk_lane) {
            return Ok(SendStatus::Idle);
        }
        let port = io.ports.get(key).filter(|port| port.is_readable_by(reader, io.jobs));
        let port = port.ok_or(OperationStatus::PeerUnavailable)?;
        let (job_key, len) = (port.job(), u64::from(len));
        let offset = port.resolve_target(source, len, false)?;
        let first_len = len.min(io.get_bytes_to_boundary(offset));
        let chunks: Result<SmallVec<[Chunk; 2]>, _> =
            [(offset, first_len), (offset + first_len, len - first_len)]
                .into_iter()
                .filter(|&(_, len)| len > 0)
                .map(|(offset, len)| io.map_chunk(key, offset, len))
                .collect();
        let result =
            chunks.and_then(|chunks| io.transport.write(io.connection, chunk_id, grant, &chunks));
        // Only a chunk that is already queued is certain to be written, and so worth registering.
        if let Some(next) = self.queued.peek_following_item()
            && next.port == key
            && let Ok(offset) = io.ports[key].resolve_target(next.source, next.len.into(), false)
            && let Ok(chunk) = io.map_chunk(key, offset + u64::from(next.len) - 1, 1)
        {
            io.transport.prepare(io.connection, &chunk, Some(next.grant));
        }
        if let Err(error) = result {
            return io.handle_pin_error(key, error);
        }
        let job = &mut io.jobs[job_key];
        job.charge_rate_cap(len as usize, io.context.now());
        job.counts_mut().bulk_sent[io.transport.kind() as usize].add(1, len as usize);
        self.events.push_back(BulkEvent::WritePosted(job_key, len as usize));
        let access = MemoryAccess { connection: io.connection, window: source.window, offset, len };
        self.posted.push(PostedWrite {
            chunk_id,
            bulk_lane: grant.bulk_lane,
            port: key,
            reader,
            access,
            has_local_completion: false,
            has_remote_completion: false,
        });
        self.posted_bytes += len;
        io.ports.begin_access(key, access, io.context);
        Ok(SendStatus::Idle)
    }

    /// Whether the source memory of the posted write `chunk_id` is still unchanged.
    pub fn is_source_valid(&self, chunk_id: ChunkId, ports: &PortTable, jobs: &JobTable) -> bool {
        let write = self.posted.iter().find(|write| write.chunk_id == chunk_id);
        write.is_some_and(|write| ports[write.port].is_readable_by(write.reader, jobs))
    }

    /// Returns whether the completion lets a queued write be posted.
    pub fn handle_local_completion(&mut self, chunk_id: ChunkId, ports: &mut PortTable) -> bool {
        self.set_completion(chunk_id, |write| &mut write.has_local_completion, ports) == Some(true)
    }

    /// Returns whether the `ChunkAck` lets a queued write be posted.
    pub fn handle_chunk_ack(
        &mut self,
        chunk_id: ChunkId,
        ports: &mut PortTable,
    ) -> Result<bool, Malformed> {
        self.stalled_ticks = 0;
        self.set_completion(chunk_id, |write| &mut write.has_remote_completion, ports).ok_or(
            Malformed::new("the id of an acknowledged chunk that was not written", chunk_id.0),
        )
    }

    /// Stops waiting for the ACKs of the writes on `bulk_lane`, whose chunks the peer requests again.
    pub fn abandon_lane(&mut self, bulk_lane: u32, ports: &mut PortTable) -> Result<(), Malformed> {
        if self.closed_lanes.len() == MAX_CLOSED_LANES {
            return Err(Malformed::new("the number of closed bulk lanes", MAX_CLOSED_LANES));
        }
        self.closed_lanes.push(bulk_lane);
        self.stalled_ticks = 0;
        let writes = self.posted.iter().filter(|write| write.bulk_lane == bulk_lane);
        for chunk_id in writes.map(|write| write.chunk_id).collect::<Vec<_>>() {
            self.set_completion(chunk_id, |write| &mut write.has_remote_completion, ports);
        }
        Ok(())
    }

    /// Sets one of a write's two completion flags, and ends the write once both are set. Returns
    /// whether a queued write can be posted, or `None` if no write lacks that flag.
    fn set_completion(
        &mut self,
        chunk_id: ChunkId,
        select_flag: fn(&mut PostedWrite) -> &mut bool,
        ports: &mut PortTable,
    ) -> Option<bool> {
        let index = self.posted.iter_mut().position(|write| {
            write.chunk_id == chunk_id && !std::mem::replace(select_flag(write), true)
        })?;
        let write = &self.posted[index];
        if !(write.has_local_completion && write.has_remote_completion) {
            return Some(false);
        }
        let PostedWrite { port, access, .. } = self.posted.remove(index);
        self.posted_bytes -= access.len;
        ports.end_access(port, access);
        Some(self.has_queued_writes())
    }
}
