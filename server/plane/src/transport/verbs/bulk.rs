//! Bulk transfers: grants and RDMA writes of chunks, and the registration cache that pins them.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use trunkline_proto::Malformed;
use trunkline_proto::ids::{AreaId, JobInstance};

use super::cache::{
    CacheTask, ChunkKey, EntryId, PinHandle, PinPurpose, RegistrationCache, RegistrationState,
};
use super::connection::{GrantedChunk, RdmaConnection};
use super::connection_table::ConnectionTable;
use super::counters::VerbsCounters;
use super::lane::HeldResource;
use super::layout::MAX_SENDS;
use super::pools::{DevicePools, PoolTable};
use super::rail_scheduler::{ChunkLocation, LaneChoice};
use super::rails::BulkLaneId;
use super::sizing::MIN_CHUNKS;
use super::sys::{self, LocalBuffer, MemoryRegion, RemoteAddress, SendOperation};
use super::worker::{Worker, WorkerTask};
use super::{Settings, Sizing};
use crate::transport::{Chunk, ChunkId, EventSink, Grant, PinError};

/// The weight of a new registration's duration in the average is one in this many.
const AVERAGE_DIVISOR: u32 = 8;

pub struct BulkTransfers {
    cache: RegistrationCache<MemoryRegion>,
    registrar: Worker,
    chunk_bytes: u64,
    is_pipelined: bool,
    /// The average duration of a registration.
    registration_time: Duration,
    /// The time of the last poll.
    now: Instant,
    counters: Arc<VerbsCounters>,
}

/// A chunk, and the cache that may have it.
struct CachedChunk<'a>(&'a BulkTransfers, &'a Chunk);

impl ChunkLocation for CachedChunk<'_> {
    fn get_len(&self) -> usize {
        self.1.bytes.len()
    }

    fn get_registration_state(&self, device: usize) -> RegistrationState {
        self.0.cache.get_registration_state(self.0.make_key(device, self.1))
    }

    fn find_numa_node(&self) -> Option<u32> {
        sys::find_numa_node(&self.1.bytes)
    }
}

impl BulkTransfers {
    pub fn new(
        settings: &Settings,
        sizing: &Sizing,
        registrar: Worker,
        counters: Arc<VerbsCounters>,
    ) -> Self {
        let [max_chunks, max_job_chunks] = [sizing.cache_bytes, sizing.job_cache_bytes]
            .map(|bytes| (bytes / sizing.chunk_bytes) as usize);
        Self {
            cache: RegistrationCache::new(max_chunks, max_job_chunks, settings.leave_pinned),
            registrar,
            chunk_bytes: sizing.chunk_bytes,
            is_pipelined: settings.pipeline,
            registration_time: Duration::from_micros(100),
            now: Instant::now(),
            counters,
        }
    }

    /// Starts a round of the cache. Called once per poll.
    #[inline]
    pub fn start_round(&mut self, now: Instant) {
        self.now = now;
        self.cache.start_round();
    }

    /// Whether a request that got `PinError::Retry` may succeed in a later round with no event.
    pub fn needs_next_round(&self) -> bool {
        self.cache.needs_next_round
    }

    pub fn set_cache_limits(&mut self, max_job_chunks: usize, max_user_chunks: usize) {
        (self.cache.job_cap, self.cache.user_cap) = (max_job_chunks, max_user_chunks);
    }

    /// Limits the cache to `max_bytes` and to `max_region_count` memory regions.
    pub fn resize_cache(&mut self, max_bytes: u64, max_region_count: u64) {
        let cap = (max_bytes / self.chunk_bytes).min(max_region_count).max(MIN_CHUNKS);
        self.cache.set_cap(cap as usize);
        self.submit_tasks(None);
    }

    pub fn evict_idle_chunks(&mut self) {
        self.cache.evict_idle_entries();
        self.submit_tasks(None);
    }

    pub fn invalidate_device(&mut self, device: usize) {
        self.cache.invalidate_device(device);
        self.submit_tasks(None);
    }

    fn select_lane(&self, connection: &mut RdmaConnection, chunk: &Chunk) -> LaneChoice {
        connection.scheduler.select_lane(
            &CachedChunk(self, chunk),
            self.registration_time,
            self.now,
        )
    }

    /// Pins `target`, and returns the grant with which the peer can write it.
    pub fn grant_chunk(
        &mut self,
        connection: &mut RdmaConnection,
        pools: &PoolTable,
        chunk_id: ChunkId,
        target: &Chunk,
    ) -> Result<Grant, PinError> {
        let LaneChoice { id: lane_id, device, replica_device } =
            self.select_lane(connection, target);
        let chunks = std::slice::from_ref(target);
        let pin = self.pin_chunks(&pools[device], chunks, PinPurpose::Grant)?.remove(0);
        if let Some(device) = replica_device
            && self.cache.has_space(self.make_key(device, target))
        {
            self.prefetch_chunk(&pools[device], target);
        }
        let start = self.cache.get_registration(&pin).remote_address();
        let RemoteAddress { address, key } = start.add_offset(self.get_region_offset(target));
        let len = target.bytes.len();
        connection.scheduler.record_grant(lane_id, len, self.now);
        let previous_grant = connection.grants.insert(chunk_id, GrantedChunk { pin, lane_id, len });
        assert!(previous_grant.is_none(), "{chunk_id:?} is already granted");
        Ok(Grant { address, key, bulk_lane: lane_id.0 })
    }

    /// Pins `source` and writes it to `grant`. The last work request notifies the peer.
    pub fn write_chunk(
        &mut self,
        connections: &mut ConnectionTable,
        key: usize,
        pool_table: &mut PoolTable,
        chunk_id: ChunkId,
        grant: Grant,
        source: &[Chunk],
    ) -> Result<(), PinError> {
        let lane_id = BulkLaneId(grant.bulk_lane);
        let Some(bulk_lane) = connections[key].find_bulk_lane(lane_id) else {
            // The peer grants the chunk again once it has closed its end of the lane.
            connections[key].skipped_writes.push(chunk_id);
            connections.schedule_report(key);
            return Ok(());
        };
        let pools = &mut pool_table[bulk_lane.lane.device];
        if !bulk_lane.lane.has_capacity(source.len()) || pools.send_count + source.len() > MAX_SENDS
        {
            return Err(PinError::Retry);
        }
        let pins = self.pin_chunks(pools, source, PinPurpose::Write)?;
        let (mut written_len, mut result) = (0, Ok(()));
        for (index, (chunk, pin)) in source.iter().zip(pins).enumerate() {
            let destination =
                RemoteAddress { address: grant.address, key: grant.key }.add_offset(written_len);
            let len = chunk.bytes.len();
            written_len += len;
            let end = (index + 1 == source.len()).then_some((chunk_id, written_len));
            let sge = self.cache.get_registration(&pin).to_sge(self.get_region_offset(chunk), len);
            let (buffer, resource) = (LocalBuffer::Registered(sge), HeldResource::Chunk(pin, end));
            // The peer must not be notified of a chunk whose first part was not posted.
            let operation = match end {
                Some(_) if result.is_ok() => SendOperation::WriteAndNotify(destination, chunk_id.0),
                _ => SendOperation::Write(destination),
            };
            let post_result =
                bulk_lane.lane.post(&mut pools.send_count, buffer, operation, resource);
            result = result.and(post_result);
        }
        bulk_lane.meter.record_post(self.now);
        bulk_lane.state.sent_bytes.add(written_len as u64);
        self.counters.bulk_bytes_written.add(written_len as u64);
        if let Err(error) = result {
            let reason = format!("a bulk write cannot be posted: {error}");
            connections.close_bulk_lane(key, lane_id, Some(&reason), pool_table);
        }
        Ok(())
    }

    /// Starts to register `chunk` ahead of its transfer: as a source if it has a `grant`.
    pub fn prepare_chunk(
        &mut self,
        connection: &mut RdmaConnection,
        pools: &PoolTable,
        chunk: &Chunk,
        grant: Option<Grant>,
    ) {
        let device = match grant.map(|grant| BulkLaneId(grant.bulk_lane)) {
            _ if !self.is_pipelined => None,
            Some(lane_id) => connection.find_bulk_lane(lane_id).map(|it| it.lane.device),
            None => Some(self.select_lane(connection, chunk).device),
        };
        device.into_iter().for_each(|device| self.prefetch_chunk(&pools[device], chunk));
    }

    fn prefetch_chunk(&mut self, pools: &DevicePools, chunk: &Chunk) {
        if !pools.queues.has_failed() {
            self.cache.prefetch_registration(self.make_key(pools.queues.device_id, chunk));
            self.submit_tasks(Some((pools, chunk)));
        }
    }

    /// Handles the peer's notification, on lane `lane_id`, that it has written a granted chunk.
    pub fn complete_grant(
        &mut self,
        connection: &mut RdmaConnection,
        lane_id: BulkLaneId,
        chunk_id: ChunkId,
        sink: &mut dyn EventSink,
    ) -> Result<(), Malformed> {
        let grant = connection.grants.get(&chunk_id).filter(|grant| grant.lane_id == lane_id);
        let (Some(&GrantedChunk { len, .. }), Some(id)) = (grant, connection.get_open_id()) else {
            return Err(Malformed::new("the chunk id of a write notification", chunk_id.0));
        };
        connection.find_bulk_lane(lane_id).inspect(|it| it.state.received_bytes.add(len as u64));
        self.end_grant(connection, chunk_id);
        sink.on_chunk_received(id, chunk_id);
        Ok(())
    }

    /// Unpins a chunk that the peer will not write, if it is granted.
    pub fn end_grant(&mut self, connection: &mut RdmaConnection, chunk_id: ChunkId) {
        if let Some(GrantedChunk { pin, lane_id, len }) = connection.grants.remove(&chunk_id) {
            connection.scheduler.record_end(lane_id, len, self.now);
            self.unpin_chunk(pin);
        }
    }

    /// Ends the grants of a lane that has been destroyed, and has the core repeat them.
    pub fn abort_grants(
        &mut self,
        connection: &mut RdmaConnection,
        lane_id: BulkLaneId,
        sink: &mut dyn EventSink,
    ) {
        let grants = connection.grants.iter().filter(|(_, grant)| grant.lane_id == lane_id);
        let chunk_ids: Vec<_> = grants.map(|(chunk_id, _)| *chunk_id).collect();
        chunk_ids.iter().for_each(|&chunk_id| self.end_grant(connection, chunk_id));
        if let Some(id) = connection.get_open_id().filter(|_| !chunk_ids.is_empty()) {
            sink.on_chunks_lost(id, lane_id.0, &chunk_ids);
        }
    }

    pub fn complete_registration(
        &mut self,
        entry: EntryId,
        result: io::Result<MemoryRegion>,
        duration: Duration,
    ) {
        self.registration_time =
            (self.registration_time * (AVERAGE_DIVISOR - 1) + duration) / AVERAGE_DIVISOR;
        let format_error = |error| format!("memory cannot be registered for RDMA: {error}");
        self.cache.complete_registration(entry, result.map_err(format_error));
        self.submit_tasks(None);
    }

    /// Invalidates the registrations that overlap `range`. Returns false while one is pending.
    pub fn deregister_range(&mut self, job: JobInstance, area: AreaId, range: Range<u64>) -> bool {
        let chunks = range.start / self.chunk_bytes..range.end.div_ceil(self.chunk_bytes);
        let is_done = self.cache.invalidate_chunks(job, area, chunks);
        self.submit_tasks(None);
        is_done
    }

    pub fn unpin_chunk(&mut self, pin: PinHandle) {
        self.cache.unpin_chunk(pin);
        self.submit_tasks(None);
    }

    fn pin_chunks(
        &mut self,
        pools: &DevicePools,
        chunks: &[Chunk],
        purpose: PinPurpose,
    ) -> Result<SmallVec<[PinHandle; 2]>, PinError> {
        // Its failures are not the memory's, and its lanes are about to be closed.
        if pools.queues.has_failed() {
            return Err(PinError::Retry);
        }
        let device = pools.queues.device_id;
        let keys: SmallVec<[ChunkKey; 2]> =
            chunks.iter().map(|chunk| self.make_key(device, chunk)).collect();
        // Both ranges can lie in one registration if the peer's chunk size is smaller.
        let is_same_key = keys.len() == 2 && keys[0] == keys[1];
        let mut pins = self.cache.pin_keys(&keys[usize::from(is_same_key)..], purpose);
        if let (true, Ok(pins)) = (is_same_key, &mut pins) {
            pins.extend(
                self.cache.pin_keys(&keys[..1], purpose).expect("the key is already pinned"),
            );
        }
        self.submit_tasks(Some((pools, &chunks[0])));
        pins
    }

    /// Passes the cache's tasks to the registrar. New registrations are on the adapter and in the
    /// segment of `request`.
    fn submit_tasks(&mut self, request: Option<(&DevicePools, &Chunk)>) {
        for task in self.cache.tasks.drain(..) {
            self.registrar.submit_task(match task {
                CacheTask::Deregister(region) => WorkerTask::Deregister(region),
                CacheTask::Register(entry, ChunkKey { area, chunk, .. }) => {
                    let (pools, requested_chunk) = request.expect("only a request adds an entry");
                    WorkerTask::Register {
                        entry,
                        queues: pools.queues.clone(),
                        segment: requested_chunk.segment.clone(),
                        area,
                        offset: chunk * self.chunk_bytes,
                        len: self.chunk_bytes as usize,
                    }
                }
            });
        }
        self.counters.cache_hits.set(self.cache.statistics.hit_count);
        self.counters.cache_misses.set(self.cache.statistics.miss_count);
        self.counters.cache_evictions.set(self.cache.statistics.eviction_count);
    }

    fn make_key(&self, device: usize, chunk: &Chunk) -> ChunkKey {
        let Chunk { job, area, uid, offset, .. } = *chunk;
        ChunkKey { job, area, chunk: offset / self.chunk_bytes, device, uid }
    }

    /// Returns the offset of `chunk` in the memory region that contains it.
    fn get_region_offset(&self, chunk: &Chunk) -> usize {
        (chunk.offset % self.chunk_bytes) as usize
    }
}
