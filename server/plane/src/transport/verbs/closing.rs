//! Lanes that are being closed: they are stopped, drained and then destroyed.
//!
//! Destroying an undrained queue pair loses SRQ buffers, and only destruction guarantees that the
//! peer can no longer write granted memory.

use std::time::{Duration, Instant};

use slab::Slab;

use super::lane::{DrainState, RdmaLane};
use super::layout::MAX_MARKERS;
use super::pools::{LaneLocation, PoolTable};
use super::rails::BulkLaneId;
use super::sys::{LocalBuffer, SendOperation, WorkRequest, WorkRequestId};
use super::worker::{Worker, WorkerTask};

/// How long a drain waits for an adapter, which may have failed or may not report its progress.
pub const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);
/// The time for the kernel to destroy the queue pairs of an adapter whose verbs fail because it is
/// being removed.
const REMOVAL_TIMEOUT: Duration = Duration::from_millis(500);

/// What a group of lanes belonged to. The numbers are connection keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GroupOwner {
    /// The lanes came after their connection was closed.
    Nothing,
    /// All remaining lanes of a connection.
    Connection(usize),
    /// One bulk lane of a connection that continues.
    BulkLane(usize, BulkLaneId),
}

pub struct ClosingGroup {
    pub owner: GroupOwner,
    pub lanes: Vec<RdmaLane>,
}

pub struct ClosingLanes {
    groups: Slab<ClosingGroup>,
    /// The keys of the groups that have stopped, each with the deadline of its drain.
    draining_groups: Vec<(usize, Instant)>,
    destroyed_keys: Vec<usize>,
    worker: Worker,
}

impl ClosingLanes {
    pub fn new(worker: Worker) -> Self {
        Self {
            groups: Slab::new(),
            draining_groups: Vec::new(),
            destroyed_keys: Vec::new(),
            worker,
        }
    }

    pub fn get_lane_mut(&mut self, key: usize, index: usize) -> &mut RdmaLane {
        &mut self.groups[key].lanes[index]
    }

    pub fn close_lanes(&mut self, owner: GroupOwner, lanes: Vec<RdmaLane>, pools: &mut PoolTable) {
        let key = self.groups.vacant_key();
        for (index, lane) in lanes.iter().enumerate() {
            pools[lane.device].route_lane(lane, LaneLocation::Closing(key, index));
        }
        let queue_pairs = lanes.iter().map(|lane| lane.queue_pair().clone()).collect();
        self.worker.submit_task(WorkerTask::Stop(key, queue_pairs));
        self.groups.insert(ClosingGroup { owner, lanes });
    }

    /// `results` says for each lane whether it is in the error state.
    pub fn mark_stopped(&mut self, key: usize, results: &[bool]) {
        let mut timeout = DRAIN_TIMEOUT;
        for (lane, _) in self.groups[key].lanes.iter_mut().zip(results).filter(|(_, it)| !**it) {
            (lane.drain, timeout) = (DrainState::Refused, REMOVAL_TIMEOUT);
        }
        self.draining_groups.push((key, Instant::now() + timeout));
    }

    pub fn mark_destroyed(&mut self, key: usize) {
        self.destroyed_keys.push(key);
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.draining_groups.is_empty() || !self.destroyed_keys.is_empty()
    }

    /// Whether all of its work waits for an adapter, so that the engine may sleep.
    pub fn can_sleep(&self) -> bool {
        let can_group_sleep = |&(key, _): &(usize, Instant)| {
            let states = self.groups[key].lanes.iter().map(|lane| lane.drain);
            states.clone().all(|state| state != DrainState::Detached)
                && states.clone().any(|state| state != DrainState::Done)
        };
        self.destroyed_keys.is_empty() && self.draining_groups.iter().all(can_group_sleep)
    }

    /// Continues each drain, and has the queue pairs of the finished ones destroyed.
    pub fn advance_drains(&mut self, now: Instant, pools: &mut PoolTable) {
        self.draining_groups.retain(|&(key, deadline)| {
            let lanes = &mut self.groups[key].lanes;
            if !advance_drain(lanes, pools, now >= deadline) {
                return true;
            }
            let take_queue_pair = |lane: &mut RdmaLane| {
                lane.finish_drain(&mut pools[lane.device].marker_count);
                pools[lane.device].detach_lane(lane);
                lane.queue_pair.take()
            };
            let queue_pairs = lanes.iter_mut().filter_map(take_queue_pair).collect();
            self.worker.submit_task(WorkerTask::Destroy(key, queue_pairs));
            false
        });
    }

    /// Returns a group whose queue pairs are gone. Its lanes must go to `release_lanes`.
    pub fn pop_destroyed_group(&mut self) -> Option<ClosingGroup> {
        self.destroyed_keys.pop().map(|key| self.groups.remove(key))
    }

    pub fn release_lanes(&self, lanes: Vec<RdmaLane>, pools: &mut PoolTable) {
        lanes.iter().for_each(|lane| pools[lane.device].remove_lane(lane));
        self.worker.submit_task(WorkerTask::Release(Box::new(lanes)));
    }
}

/// Posts a drain marker on each lane that has detached from its SRQ. Returns whether the drain is
/// complete. After the timeout, a lane also counts as drained if its completion queue is empty.
fn advance_drain(lanes: &mut [RdmaLane], pool_table: &mut PoolTable, has_timed_out: bool) -> bool {
    let mut is_complete = true;
    for lane in lanes {
        let pools = &mut pool_table[lane.device];
        if lane.drain == DrainState::Detached && pools.marker_count < MAX_MARKERS {
            let marker = WorkRequest {
                id: WorkRequestId::Marker,
                local_buffer: LocalBuffer::Inline(&[]),
                operation: SendOperation::Send(0),
                is_signalled: true,
            };
            let is_posted = lane.queue_pair().post(marker).is_ok();
            lane.drain = if is_posted { DrainState::MarkerPosted } else { DrainState::Refused };
            pools.marker_count += usize::from(is_posted);
        }
        is_complete &= lane.drain == DrainState::Done || has_timed_out && !pools.has_backlog;
    }
    is_complete
}
