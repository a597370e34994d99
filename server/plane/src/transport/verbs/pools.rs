//! One engine's buffers and lanes on each adapter. A pool grows on the engine's registrar.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Error;
use super::budget::Reservation;
use super::counters::{Counter, VerbsCounters};
use super::lane::RdmaLane;
use super::layout::PoolKind;
use super::queues::{DeviceQueues, PoolBlock};
use super::rails::BulkLaneId;
use super::receive_pool::ReceivePool;
use super::send_pool::SendPool;
use super::sys::{ReceiveTarget, RegisteredBuffer};
use super::worker::{Worker, WorkerTask};

/// How long an adapter's pools do not grow after a failure.
const GROWTH_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The owner of a queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaneLocation {
    /// The key of its connection, and its index there.
    Frames(usize, usize),
    Bulk(usize, BulkLaneId),
    /// The key of its closing group, and its index there.
    Closing(usize, usize),
}

#[derive(Clone, Copy)]
struct LaneEntry {
    location: LaneLocation,
    /// The SRQ's class, if it is a frame lane on one.
    frame_class: Option<usize>,
}

/// One engine's buffer pools and work request counts on one adapter.
pub struct DevicePools {
    pub queues: Arc<DeviceQueues>,
    /// For each class; those that are not shared stay empty.
    pub receive: Vec<ReceivePool>,
    pub send: [SendPool; 2],
    /// Eager RDMA rings that are not assigned to a connection.
    pub rings: Vec<RegisteredBuffer>,
    /// The outstanding work requests in its send queues.
    pub send_count: usize,
    /// The outstanding drain markers, which `send_count` excludes.
    pub marker_count: usize,
    /// Whether its last poll left completions in the queue.
    pub has_backlog: bool,
    /// Whether its next completion makes its descriptor readable, or has done so.
    pub is_armed: bool,
    /// The lanes that can complete anything, by queue pair number.
    lanes: FxHashMap<u32, LaneEntry>,
    /// Those, and the lanes that are being destroyed.
    lane_count: usize,
    ring_count: u32,
    growing_pools: Vec<PoolKind>,
    growth_failure_time: Option<Instant>,
    reservations: Vec<Reservation>,
    registrar: Worker,
    counters: Arc<VerbsCounters>,
}

impl DevicePools {
    fn new(queues: Arc<DeviceQueues>, registrar: Worker, counters: Arc<VerbsCounters>) -> Self {
        let layout = &queues.layout;
        Self {
            receive: layout.classes.iter().map(|it| ReceivePool::new(it.buffer_bytes)).collect(),
            send: [0, 1]
                .map(|it| SendPool::new(it, layout.get_max_count(PoolKind::Send(it.into())))),
            queues,
            rings: Vec::new(),
            send_count: 0,
            marker_count: 0,
            has_backlog: false,
            is_armed: false,
            lanes: FxHashMap::default(),
            lane_count: 0,
            ring_count: 0,
            growing_pools: Vec::new(),
            growth_failure_time: None,
            reservations: Vec::new(),
            registrar,
            counters,
        }
    }

    /// Whether any queue pair can complete anything.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        !self.lanes.is_empty()
    }

    #[inline]
    pub fn find_lane(&self, number: u32) -> Option<LaneLocation> {
        self.lanes.get(&number).map(|entry| entry.location)
    }

    pub fn list_lanes(&self) -> Vec<LaneLocation> {
        self.lanes.values().map(|entry| entry.location).collect()
    }

    /// Routes the completions of `lane` to `location`. The first call for a lane counts it.
    pub fn route_lane(&mut self, lane: &RdmaLane, location: LaneLocation) {
        let frame_class = lane.get_shared_class().filter(|_| lane.is_frame_lane);
        if self
            .lanes
            .insert(lane.queue_pair().number(), LaneEntry { location, frame_class })
            .is_none()
        {
            self.lane_count += 1;
            lane.update_counters(&self.counters, Counter::add);
            lane.get_shared_class().into_iter().for_each(|class| self.receive[class].add_lane());
            self.refill_queues();
        }
    }

    /// Stops routing the completions of a lane that has been drained.
    pub fn detach_lane(&mut self, lane: &RdmaLane) {
        let number = lane.queue_pair().number();
        self.lanes.remove(&number);
        if let Some(class) = lane.get_shared_class() {
            self.receive[class].remove_lane(number, lane.is_frame_lane);
            self.refill_queues();
        }
    }

    /// Stops counting a lane whose queue pair has been destroyed.
    pub fn remove_lane(&mut self, lane: &RdmaLane) {
        self.lane_count -= 1;
        lane.update_counters(&self.counters, Counter::subtract);
    }

    /// Asks the registrar for more buffers, unless the pool is growing, or at its limit.
    #[cold]
    pub fn request_growth(&mut self, kind: PoolKind) {
        let count = match kind {
            PoolKind::Receive(class) => self.receive[class].buffers.count(),
            PoolKind::Send(size) => self.send[size].count(),
            PoolKind::Rings => self.ring_count,
        };
        let added_count = self.queues.layout.get_growth(kind, count);
        // The first buffers come from the handshake.
        if count > 0
            && added_count > 0
            && !self.growing_pools.contains(&kind)
            && self.growth_failure_time.is_none_or(|time| time.elapsed() > GROWTH_RETRY_DELAY)
        {
            self.growing_pools.push(kind);
            self.registrar.submit_task(WorkerTask::GrowPool(
                self.queues.clone(),
                kind,
                added_count,
            ));
        }
    }

    pub fn finish_growth(&mut self, kind: PoolKind, result: Result<PoolBlock, Error>) {
        self.growing_pools.retain(|growing_kind| *growing_kind != kind);
        let PoolBlock { buffer, reservation } = match result {
            Ok(block) => block,
            Err(error) => {
                if self.growth_failure_time.replace(Instant::now()).is_none() {
                    tracing::warn!("{} gets no more buffers: {error}", self.queues.device_name);
                }
                return;
            }
        };
        self.reservations.push(reservation);
        match kind {
            PoolKind::Receive(class) => {
                let count = buffer.len() as u32 / self.queues.layout.get_buffer_bytes(kind);
                self.counters.classes[class].buffers.add(count.into());
                self.receive[class].buffers.add_block(buffer);
                self.refill_queues();
            }
            PoolKind::Send(size) => self.send[size].add_block(buffer),
            PoolKind::Rings => {
                self.ring_count += 1;
                self.rings.push(buffer);
            }
        }
    }

    /// Posts the free buffers of each SRQ, and grows those that are too small.
    #[inline]
    pub fn refill_queues(&mut self) {
        for class in 0..self.receive.len() {
            let (pool, Some(queue)) = (&mut self.receive[class], &self.queues.shared_queues[class])
            else {
                continue;
            };
            self.counters.reclaimed_buffers.add(pool.finish_audit() as u64);
            // A buffer that is refused is posted by a later call.
            let _ = pool.buffers.post_buffers(ReceiveTarget::Shared { class: class as u8, queue });
            let is_low = pool.take_low_water_event(self.has_backlog);
            self.counters.classes[class].low_water_events.add(is_low.into());
            if is_low || pool.needs_more_buffers() {
                self.request_growth(PoolKind::Receive(class));
            }
        }
    }

    #[inline]
    pub fn is_audit_due(&self) -> bool {
        self.receive.iter().any(ReceivePool::is_audit_due)
    }

    /// Starts the audits that are due, and calls `request_echo` for each lane that one waits for.
    pub fn start_audits(&mut self, mut request_echo: impl FnMut(LaneLocation)) {
        for (class, pool) in self.receive.iter_mut().enumerate() {
            pool.start_audit(|| {
                let lanes = self.lanes.iter().filter(|(_, it)| it.frame_class == Some(class));
                lanes
                    .inspect(|(_, it)| request_echo(it.location))
                    .map(|(number, _)| *number)
                    .collect()
            });
        }
    }
}

/// The pools of each adapter that the engine has used, by the adapter's id.
pub struct PoolTable {
    pools: Vec<Option<Box<DevicePools>>>,
    /// The ids that have pools.
    ids: Vec<usize>,
    registrar: Worker,
    counters: Arc<VerbsCounters>,
}

impl PoolTable {
    pub fn new(registrar: Worker, counters: Arc<VerbsCounters>) -> Self {
        Self { pools: Vec::new(), ids: Vec::new(), registrar, counters }
    }

    #[inline]
    pub fn ids(&self) -> &[usize] {
        &self.ids
    }

    pub fn get_mut(&mut self, id: usize) -> Option<&mut DevicePools> {
        self.pools.get_mut(id)?.as_deref_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &DevicePools> {
        self.ids.iter().map(|&id| &self[id])
    }

    /// Returns whether the adapter of `queues` is new.
    pub fn add_device(&mut self, queues: &Arc<DeviceQueues>) -> bool {
        let id = queues.device_id;
        let is_new = self.get_mut(id).is_none();
        if is_new {
            self.pools.resize_with(self.pools.len().max(id + 1), || None);
            let (registrar, counters) = (self.registrar.clone(), self.counters.clone());
            self.pools[id] = Some(Box::new(DevicePools::new(queues.clone(), registrar, counters)));
            self.ids.push(id);
        }
        is_new
    }

    /// Releases the pools of adapter `id`, if it has no lane left.
    pub fn remove_unused_device(&mut self, id: usize) {
        let Some(pools) = self.pools[id].take_if(|pools| pools.lane_count == 0) else { return };
        self.ids.retain(|&listed_id| listed_id != id);
        for (counters, pool) in self.counters.classes.iter().zip(&pools.receive) {
            counters.buffers.subtract(pool.buffers.count().into());
        }
        self.registrar.submit_task(WorkerTask::Release(pools));
    }
}

impl Index<usize> for PoolTable {
    type Output = DevicePools;

    #[inline]
    fn index(&self, id: usize) -> &DevicePools {
        self.pools[id].as_ref().expect("an adapter's pools outlive its lanes")
    }
}

impl IndexMut<usize> for PoolTable {
    #[inline]
    fn index_mut(&mut self, id: usize) -> &mut DevicePools {
        self.pools[id].as_mut().expect("an adapter's pools outlive its lanes")
    }
}
