//! Chooses the bulk lane of each chunk that a connection receives. It does no I/O.
//!
//! A chunk goes to the lane that would finish it first, by the speed that the writer has measured
//! and the bytes already granted. Registering a chunk on another adapter takes far longer than a
//! fast rail needs to move it, so that time counts too. A chunk that no adapter has registered is
//! placed by weighted round robin, on an adapter near its memory if those keep up.

use std::time::{Duration, Instant};

use super::cache::RegistrationState;
use super::rails::BulkLaneId;

/// An adapter on another NUMA node gets a chunk once the near ones are this many chunks ahead.
const REMOTE_PLACEMENT_CHUNKS: f64 = 8.0;
/// A chunk is registered for later on an adapter that would finish it this many chunks earlier.
const REPLICATION_GAIN_CHUNKS: f64 = 2.0;
/// A lane below this fraction of the fastest one's speed may get no chunk, and so no new measurement.
const SLOW_FRACTION: f64 = 0.75;
/// It gets one after it has been idle for the time of this many.
const RETRY_CHUNKS: f64 = 16.0;
/// The weight of a speed's earlier samples at each new one.
const SAMPLE_DECAY: f64 = 0.75;
/// Samples are forgotten after a pause of this many times their duration.
const SAMPLE_LIFETIME_FACTOR: u32 = 8;
/// A speed is reported to the peer when it has changed by this fraction, at most this often.
const REPORT_THRESHOLD: f64 = 0.1;
const REPORT_INTERVAL: Duration = Duration::from_millis(5);
/// A lane has stalled if it completes no write for this time, and `STALL_FACTOR` times its recent writes' time.
const MIN_STALL_TIME: Duration = Duration::from_secs(1);
const STALL_FACTOR: f64 = 4.0;
/// The same before its first write has completed.
const INITIAL_STALL_TIME: Duration = Duration::from_secs(3);

struct LaneLoad {
    id: BulkLaneId,
    device: usize,
    numa_node: Option<u32>,
    /// In bytes per second.
    nominal_speed: f64,
    measured_speed: Option<f64>,
    granted_bytes: u64,
    /// The last arrival of a chunk, or the last grant while it was idle.
    progress_time: Instant,
    /// The time that its placed chunks take, which the round robin keeps equal between lanes.
    placed_seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneChoice {
    pub id: BulkLaneId,
    pub device: usize,
    /// An adapter on which the chunk is worth registering for its next use.
    pub replica_device: Option<usize>,
}

/// The chunk for which a lane is chosen.
pub trait ChunkLocation {
    fn get_len(&self) -> usize;
    fn get_registration_state(&self, device: usize) -> RegistrationState;
    fn find_numa_node(&self) -> Option<u32>;
}

/// The active bulk lanes of one connection.
#[derive(Default)]
pub struct RailScheduler {
    lanes: Vec<LaneLoad>,
}

impl RailScheduler {
    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    pub fn add_lane(
        &mut self,
        (id, device): (BulkLaneId, usize),
        numa_node: Option<u32>,
        megabits_per_second: u32,
        now: Instant,
    ) {
        let placed_seconds = self.lanes.iter().map(|lane| lane.placed_seconds).reduce(f64::min);
        self.lanes.push(LaneLoad {
            id,
            device,
            numa_node,
            nominal_speed: f64::from(megabits_per_second.max(1)) * 125e3,
            measured_speed: None,
            granted_bytes: 0,
            progress_time: now,
            placed_seconds: placed_seconds.unwrap_or(0.0),
        });
    }

    pub fn remove_lane(&mut self, id: BulkLaneId) {
        self.lanes.retain(|lane| lane.id != id);
    }

    fn find_lane(&mut self, id: BulkLaneId) -> Option<&mut LaneLoad> {
        self.lanes.iter_mut().find(|lane| lane.id == id)
    }

    pub fn set_speed(&mut self, id: BulkLaneId, bytes_per_second: u64) {
        if let Some(lane) = self.find_lane(id) {
            lane.measured_speed = Some(bytes_per_second.max(1) as f64);
        }
    }

    pub fn record_grant(&mut self, id: BulkLaneId, len: usize, now: Instant) {
        if let Some(lane) = self.find_lane(id) {
            lane.progress_time = if lane.granted_bytes == 0 { now } else { lane.progress_time };
            lane.granted_bytes += len as u64;
        }
    }

    /// Records that a granted chunk has arrived, or has been revoked.
    pub fn record_end(&mut self, id: BulkLaneId, len: usize, now: Instant) {
        if let Some(lane) = self.find_lane(id) {
            (lane.granted_bytes, lane.progress_time) = (lane.granted_bytes - len as u64, now);
        }
    }

    /// Panics if there is no lane.
    pub fn select_lane(
        &mut self,
        chunk: &impl ChunkLocation,
        registration_time: Duration,
        now: Instant,
    ) -> LaneChoice {
        let is_absent = |lane: &LaneLoad| {
            chunk.get_registration_state(lane.device) == RegistrationState::Absent
        };
        let (index, replica_index) = match self.lanes.len() {
            1 => (0, None),
            _ if self.lanes.iter().all(is_absent) => (self.place_chunk(chunk), None),
            _ => self.find_earliest_lane(chunk, registration_time.as_secs_f64(), now),
        };
        let LaneLoad { id, device, .. } = self.lanes[index];
        LaneChoice { id, device, replica_device: replica_index.map(|it| self.lanes[it].device) }
    }

    /// A lane that has not been measured is assumed to be as far from nominal as the others.
    fn get_speed(&self, lane: &LaneLoad) -> f64 {
        lane.measured_speed.unwrap_or_else(|| {
            let ratios =
                self.lanes.iter().flat_map(|it| Some(it.measured_speed? / it.nominal_speed));
            lane.nominal_speed * ratios.reduce(f64::max).unwrap_or(1.0)
        })
    }

    /// The index of the lane with the lowest `cost`, and that cost.
    fn find_minimum(&self, cost: impl Fn(&LaneLoad) -> f64) -> (usize, f64) {
        let costs = self.lanes.iter().map(cost).enumerate();
        costs.min_by(|left, right| left.1.total_cmp(&right.1)).expect("a connection has a lane")
    }

    fn place_chunk(&mut self, chunk: &impl ChunkLocation) -> usize {
        let spans_nodes = self.lanes.iter().any(|lane| lane.numa_node != self.lanes[0].numa_node);
        let numa_node = spans_nodes.then(|| chunk.find_numa_node()).flatten();
        let get_seconds = |lane: &LaneLoad| chunk.get_len() as f64 / self.get_speed(lane);
        let (index, _) = self.find_minimum(|lane| {
            let is_remote = numa_node.is_some() && lane.numa_node != numa_node;
            let chunk_count = if is_remote { 1.0 + REMOTE_PLACEMENT_CHUNKS } else { 1.0 };
            lane.placed_seconds + chunk_count * get_seconds(lane)
        });
        self.lanes[index].placed_seconds += get_seconds(&self.lanes[index]);
        index
    }

    fn find_earliest_lane(
        &self,
        chunk: &impl ChunkLocation,
        registration_seconds: f64,
        now: Instant,
    ) -> (usize, Option<usize>) {
        let get_seconds = |lane: &LaneLoad| chunk.get_len() as f64 / self.get_speed(lane);
        let get_wait = |lane: &LaneLoad| (now - lane.progress_time).as_secs_f64();
        let (_, min_seconds) = self.find_minimum(get_seconds);
        let is_outdated = |lane: &LaneLoad| {
            lane.granted_bytes == 0
                && min_seconds < SLOW_FRACTION * get_seconds(lane)
                && get_wait(lane) > RETRY_CHUNKS * get_seconds(lane)
        };
        if self.lanes.iter().any(|lane| lane.granted_bytes > 0)
            && let Some(index) = self.lanes.iter().position(is_outdated)
        {
            return (index, None);
        }
        let get_finish = |lane: &LaneLoad| {
            let backlog_seconds = lane.granted_bytes as f64 / self.get_speed(lane);
            // A lane that has stalled reports no new speed.
            let stall_seconds = if lane.granted_bytes > 0 { get_wait(lane) / 2.0 } else { 0.0 };
            backlog_seconds.max(stall_seconds) + get_seconds(lane)
        };
        let (index, finish) =
            self.find_minimum(|lane| match chunk.get_registration_state(lane.device) {
                RegistrationState::Ready => get_finish(lane),
                RegistrationState::Registering => get_finish(lane) + registration_seconds / 2.0,
                RegistrationState::Absent => get_finish(lane) + registration_seconds,
            });
        let (best_index, best_finish) = self.find_minimum(get_finish);
        let min_gain = REPLICATION_GAIN_CHUNKS * get_seconds(&self.lanes[best_index]);
        (index, (best_index != index && finish - best_finish > min_gain).then_some(best_index))
    }
}

/// Measures the speed of one lane's writes, over the time during which it has any.
pub struct SpeedMeter {
    outstanding_count: u32,
    /// The last completion, or the last post while it was idle.
    sample_start: Instant,
    /// Decayed sums over the samples.
    bytes: f64,
    seconds: f64,
    /// The longest recent sample, decayed likewise.
    write_time: Duration,
    last_report: Option<(Instant, f64)>,
}

impl SpeedMeter {
    pub fn new(now: Instant) -> Self {
        Self {
            outstanding_count: 0,
            sample_start: now,
            bytes: 0.0,
            seconds: 0.0,
            write_time: Duration::ZERO,
            last_report: None,
        }
    }

    pub fn record_post(&mut self, now: Instant) {
        if self.outstanding_count == 0
            && now - std::mem::replace(&mut self.sample_start, now)
                > self.write_time * SAMPLE_LIFETIME_FACTOR
        {
            (self.bytes, self.seconds) = (0.0, 0.0);
        }
        self.outstanding_count += 1;
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding_count == 0
    }

    /// Whether a write is overdue. Some adapters retry for ever, or for far longer than configured.
    pub fn has_stalled(&self, now: Instant) -> bool {
        let timeout = match self.last_report {
            Some(_) => MIN_STALL_TIME.max(self.write_time.mul_f64(STALL_FACTOR)),
            None => INITIAL_STALL_TIME,
        };
        !self.is_idle() && now - self.sample_start > timeout
    }

    /// Returns the bytes per second if the peer should be told.
    pub fn record_completion(&mut self, len: usize, now: Instant) -> Option<u64> {
        self.outstanding_count -= 1;
        let duration = now - std::mem::replace(&mut self.sample_start, now);
        self.bytes = self.bytes * SAMPLE_DECAY + len as f64;
        self.seconds = self.seconds * SAMPLE_DECAY + duration.as_secs_f64();
        self.write_time = duration.max(self.write_time.mul_f64(SAMPLE_DECAY));
        let speed = self.bytes / self.seconds;
        let is_new = |(time, reported_speed): (Instant, f64)| {
            now - time >= REPORT_INTERVAL && (speed / reported_speed - 1.0).abs() > REPORT_THRESHOLD
        };
        (speed.is_finite() && self.last_report.is_none_or(is_new)).then(|| {
            self.last_report = Some((now, speed));
            speed as u64
        })
    }
}
