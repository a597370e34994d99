//! The control plane's view of one connection's bulk lanes: their traffic, and when to look for
//! more of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::ConnectionSerial;
use super::counters::Counter;
use super::path::{self, Path};

/// The delay before missing rails are probed again. It then doubles.
const MIN_REPAIR_DELAY: Duration = Duration::from_secs(1);
const MAX_REPAIR_DELAY: Duration = Duration::from_secs(32);

/// Identifies a bulk lane on both of its nodes. It is random, and so never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BulkLaneId(pub u32);

/// What an engine publishes of one bulk lane.
pub struct BulkLaneState {
    pub id: BulkLaneId,
    pub path: Path,
    pub sent_bytes: Counter,
    pub received_bytes: Counter,
    /// The measured speed of its writes, or 0 before the first.
    pub bytes_per_second: Counter,
    pub is_closed: AtomicBool,
}

impl BulkLaneState {
    pub fn new(id: BulkLaneId, path: Path) -> Self {
        let (sent_bytes, received_bytes, bytes_per_second, is_closed) = Default::default();
        Self { id, path, sent_bytes, received_bytes, bytes_per_second, is_closed }
    }
}

/// One bulk lane of a trunk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RailStatus {
    /// As in `mlx5_0:1`.
    pub local_port: String,
    /// The port of the other node.
    pub remote_port: String,
    /// Both ports with their addresses, and the MTU.
    pub description: String,
    /// Whether the trunk's frames use the same pair of ports.
    pub carries_frames: bool,
    /// The nominal speed of the slower port.
    pub megabits_per_second: u32,
    /// The measured speed of its writes, or 0 before the first.
    pub measured_bytes_per_second: u64,
    /// Bulk data written to the other node.
    pub sent_bytes: u64,
    /// Bulk data written by the other node.
    pub received_bytes: u64,
}

struct RailSetState {
    lanes: Vec<Arc<BulkLaneState>>,
    /// The local port of the first lane that it has had.
    frame_port: Option<String>,
    /// That of the local ports at the last handshake.
    port_generation: u64,
    /// Whether a rail has failed or may be missing.
    is_incomplete: bool,
    /// Whether a lane has closed since the last handshake began.
    has_lost_lane: bool,
    is_in_handshake: bool,
    /// When the next repair may start, and the delay that precedes it.
    schedule: (Instant, Duration),
    /// The bulk bytes at the last repair that added nothing. An idle trunk is not probed again.
    idle_bytes: Option<u64>,
}

/// The bulk lanes of one connection.
pub struct RailSet {
    pub(super) serial: ConnectionSerial,
    pub(super) engine: usize,
    state: Mutex<RailSetState>,
}

impl RailSet {
    /// The set of a connection whose handshake has begun.
    pub(super) fn new(serial: ConnectionSerial, engine: usize) -> Self {
        let state = RailSetState {
            lanes: Vec::new(),
            frame_port: None,
            port_generation: 0,
            is_incomplete: false,
            has_lost_lane: false,
            is_in_handshake: true,
            schedule: (Instant::now(), Duration::ZERO),
            idle_bytes: None,
        };
        Self { serial, engine, state: Mutex::new(state) }
    }

    /// Whether a handshake could add a rail now, given the ports' `port_generation`.
    pub fn needs_repair(&self, port_generation: u64) -> bool {
        let state = &mut *self.state.lock();
        state.remove_closed_lanes();
        let is_due = state.is_incomplete
            && Instant::now() >= state.schedule.0
            && state.idle_bytes != Some(state.sum_bytes());
        !state.is_in_handshake && (is_due || state.port_generation != port_generation)
    }

    /// Returns false if another handshake is in progress.
    pub(super) fn try_begin_handshake(&self) -> bool {
        let state = &mut *self.state.lock();
        state.remove_closed_lanes();
        state.has_lost_lane &= state.is_in_handshake;
        !std::mem::replace(&mut state.is_in_handshake, true)
    }

    /// Ends a handshake that began at `port_generation`. `is_incomplete` is `None` if it failed.
    pub(super) fn end_handshake(&self, port_generation: u64, is_incomplete: Option<bool>) {
        let state = &mut *self.state.lock();
        let is_first = state.schedule.1.is_zero() || state.port_generation != port_generation;
        let delay =
            if is_first { MIN_REPAIR_DELAY } else { MAX_REPAIR_DELAY.min(2 * state.schedule.1) };
        // The jitter keeps both nodes from starting at the same time again.
        state.schedule = (Instant::now() + delay.mul_f64(rand::random_range(0.5..1.0)), delay);
        state.idle_bytes =
            is_incomplete.filter(|_| !is_first && !state.has_lost_lane).map(|_| state.sum_bytes());
        state.is_incomplete = is_incomplete.unwrap_or(true) || state.has_lost_lane;
        (state.port_generation, state.is_in_handshake) = (port_generation, false);
    }

    pub(super) fn add_lanes(&self, lanes: impl IntoIterator<Item = Arc<BulkLaneState>>) {
        let state = &mut *self.state.lock();
        state.lanes.extend(lanes);
        let first_port = state.lanes.first().map(|lane| lane.path.local.name.clone());
        state.frame_port = state.frame_port.take().or(first_port);
    }

    /// The path of each lane that is open.
    pub(super) fn list_paths(&self) -> Vec<Path> {
        let state = &mut *self.state.lock();
        state.remove_closed_lanes();
        state.lanes.iter().map(|lane| lane.path.clone()).collect()
    }

    /// The status of each lane that is open.
    pub fn list_statuses(&self) -> Vec<RailStatus> {
        let state = &mut *self.state.lock();
        state.remove_closed_lanes();
        let statuses = state.lanes.iter().map(|lane| RailStatus {
            local_port: lane.path.local.name.clone(),
            remote_port: lane.path.remote.name.escape_debug().to_string(),
            description: path::describe_path(&lane.path),
            carries_frames: state.frame_port.as_ref() == Some(&lane.path.local.name),
            megabits_per_second: lane.path.megabits_per_second(),
            measured_bytes_per_second: lane.bytes_per_second.get(),
            sent_bytes: lane.sent_bytes.get(),
            received_bytes: lane.received_bytes.get(),
        });
        statuses.collect()
    }
}

impl RailSetState {
    fn sum_bytes(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.sent_bytes.get() + lane.received_bytes.get()).sum()
    }

    fn remove_closed_lanes(&mut self) {
        let initial_count = self.lanes.len();
        self.lanes.retain(|lane| !lane.is_closed.load(Relaxed));
        if self.lanes.len() < initial_count {
            (self.is_incomplete, self.has_lost_lane, self.idle_bytes) = (true, true, None);
            // A lane that keeps failing keeps its growing delay.
            if self.schedule.0.elapsed() > MAX_REPAIR_DELAY {
                self.schedule.1 = Duration::ZERO;
            }
        }
    }
}
