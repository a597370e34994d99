//! An engine's RDMA connections: their lanes come and go here, and their states change.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Settings;
use super::closing::{ClosingLanes, GroupOwner};
use super::connection::{BulkLane, ConnectionSerial, RdmaConnection, RdmaState};
use super::lane::RdmaLane;
use super::messages::{ControlMessage, SendKind};
use super::pairing::is_fast_enough;
use super::path::Path;
use super::pools::{LaneLocation, PoolTable};
use super::port_selection::PortSelection;
use super::rail_scheduler::SpeedMeter;
use super::rails::{BulkLaneId, BulkLaneState};
use crate::transport::{ConnectionId, EventSink};

/// Only a peer that asks for replies and receives none makes a control queue longer.
const MAX_CONTROL_QUEUE_LEN: usize = 1024;

/// Connections are indexed by a *key*, because they exist before the core gives them an id.
pub struct ConnectionTable {
    pub closing: ClosingLanes,
    connections: Slab<RdmaConnection>,
    /// Indexed by [`ConnectionId`].
    keys_by_id: Vec<usize>,
    /// The connections that are not closing.
    keys_by_serial: FxHashMap<ConnectionSerial, usize>,
    /// The keys of connections that have something to report to the core.
    scheduled_keys: Vec<usize>,
    /// The keys of connections whose control queue is not empty.
    pub control_senders: Vec<usize>,
}

impl Index<usize> for ConnectionTable {
    type Output = RdmaConnection;

    #[inline]
    fn index(&self, key: usize) -> &RdmaConnection {
        &self.connections[key]
    }
}

impl IndexMut<usize> for ConnectionTable {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut RdmaConnection {
        &mut self.connections[key]
    }
}

/// Connections.
impl ConnectionTable {
    pub fn new(closing: ClosingLanes) -> Self {
        let (connections, keys_by_id, keys_by_serial, scheduled_keys, control_senders) =
            Default::default();
        Self { closing, connections, keys_by_id, keys_by_serial, scheduled_keys, control_senders }
    }

    #[inline]
    pub fn get_key(&self, id: ConnectionId) -> usize {
        self.keys_by_id[id.0]
    }

    /// Returns the key of connection `id`, unless it has failed.
    #[inline]
    pub fn get_healthy_key(&self, id: ConnectionId) -> Option<usize> {
        Some(self.get_key(id)).filter(|key| self[*key].is_healthy())
    }

    pub fn find_key(&self, serial: ConnectionSerial) -> Option<usize> {
        self.keys_by_serial.get(&serial).copied()
    }

    pub fn add_pending_connection(&mut self, connection: RdmaConnection) {
        self.keys_by_serial.insert(connection.serial, self.connections.insert(connection));
    }

    /// Gives the pending connection `serial` its `id`, after a successful handshake.
    pub fn assign_id(
        &mut self,
        serial: ConnectionSerial,
        id: ConnectionId,
        peer_accepts_ring: bool,
    ) -> Result<(), String> {
        let key = self.find_key(serial).ok_or("the lanes were made for another engine")?;
        let connection = &mut self[key];
        let (RdmaState::Connecting(frames), None) = (&mut connection.state, &connection.failure)
        else {
            return Err(connection.failure.clone().unwrap_or_default());
        };
        connection.state = RdmaState::Added(id, std::mem::take(frames));
        connection.eager.peer_accepts_ring = peer_accepts_ring;
        self.keys_by_id.resize(self.keys_by_id.len().max(id.0 + 1), usize::MAX);
        self.keys_by_id[id.0] = key;
        self.schedule_report(key);
        Ok(())
    }

    /// Marks a connection as failed. Only the first `reason` is kept.
    pub fn fail_connection(&mut self, key: usize, reason: String) {
        if self[key].is_healthy() {
            self[key].failure = Some(reason);
            self.schedule_report(key);
        }
    }

    pub fn close_connection(
        &mut self,
        key: usize,
        id: Option<ConnectionId>,
        pools: &mut PoolTable,
    ) {
        let connection = &mut self.connections[key];
        self.keys_by_serial.remove(&connection.serial);
        connection.failure.get_or_insert_default();
        connection.state = RdmaState::Closing(id);
        connection.closing_group_count += 1;
        let mut lanes = std::mem::take(&mut connection.frame_lanes);
        lanes.extend(connection.bulk_lanes.drain(..).map(|bulk_lane| bulk_lane.lane));
        self.closing.close_lanes(GroupOwner::Connection(key), lanes, pools);
    }

    pub fn remove(&mut self, key: usize) -> RdmaConnection {
        self.scheduled_keys.retain(|scheduled_key| *scheduled_key != key);
        self.control_senders.retain(|sender_key| *sender_key != key);
        self.connections.remove(key)
    }

    pub fn queue_control(&mut self, key: usize, message: ControlMessage) {
        let queue = &mut self.connections[key].control_queue;
        if queue.len() == MAX_CONTROL_QUEUE_LEN {
            return self.fail_connection(key, "the peer receives no control messages".into());
        }
        queue.push_back(message);
        if queue.len() == 1 {
            self.control_senders.push(key);
        }
    }

    pub fn schedule_report(&mut self, key: usize) {
        if !self.scheduled_keys.contains(&key) {
            self.scheduled_keys.push(key);
        }
    }

    #[inline]
    pub fn has_reports(&self) -> bool {
        !self.scheduled_keys.is_empty()
    }

    /// Reports failures, buffered frames, skipped writes and changed lane counts.
    pub fn report_events(&mut self, sink: &mut dyn EventSink) {
        for key in self.scheduled_keys.drain(..) {
            let connection = &mut self.connections[key];
            match (&connection.state, &connection.failure, &connection.frame_path) {
                (&(RdmaState::Open(id) | RdmaState::Added(id, _)), Some(reason), Some(path)) => {
                    sink.on_error(id, format!("{reason} ({path})"));
                    connection.state = RdmaState::Failed;
                }
                (&RdmaState::Added(id, ref frames), ..) => {
                    frames.iter().for_each(|(lane, frame)| sink.on_frame(id, Some(*lane), frame));
                    connection.state = RdmaState::Open(id);
                }
                _ => {}
            }
            let Some(id) = connection.get_open_id() else { continue };
            connection.skipped_writes.drain(..).for_each(|it| sink.on_write_completed(id, it));
            let lane_count = connection.scheduler.lane_count();
            if std::mem::replace(&mut connection.reported_lane_count, lane_count) != lane_count {
                sink.on_bulk_lane_count(id, lane_count);
            }
        }
    }
}

/// Lanes.
impl ConnectionTable {
    pub fn add_frame_lanes(
        &mut self,
        serial: ConnectionSerial,
        lanes: Vec<RdmaLane>,
        path: Box<Path>,
        pools: &mut PoolTable,
    ) {
        let Some(key) = self.find_key(serial) else {
            return self.closing.close_lanes(GroupOwner::Nothing, lanes, pools);
        };
        for (index, lane) in lanes.iter().enumerate() {
            pools[lane.device].route_lane(lane, LaneLocation::Frames(key, index));
        }
        let connection = &mut self[key];
        (connection.frame_lanes, connection.frame_device) = (lanes, path.device);
        connection.frame_path = Some(path);
    }

    pub fn add_bulk_lane(
        &mut self,
        serial: ConnectionSerial,
        lane: RdmaLane,
        state: Arc<BulkLaneState>,
        pools: &mut PoolTable,
    ) {
        match self.find_key(serial) {
            Some(key) if self.connections[key].find_bulk_lane(state.id).is_none() => {
                pools[lane.device].route_lane(&lane, LaneLocation::Bulk(key, state.id));
                let meter = SpeedMeter::new(Instant::now());
                self[key].bulk_lanes.push(BulkLane { lane, state, meter });
            }
            _ => self.closing.close_lanes(GroupOwner::Nothing, vec![lane], pools),
        }
    }

    /// Lets chunks be granted on the bulk lanes with `ids`.
    pub fn activate_lanes(&mut self, key: usize, ids: &[BulkLaneId]) {
        let RdmaConnection { bulk_lanes, scheduler, frame_path, .. } = &mut self.connections[key];
        let mut reason = None;
        for BulkLane { lane, state, .. } in
            bulk_lanes.iter().filter(|it| ids.contains(&it.state.id))
        {
            let speed = state.path.megabits_per_second();
            scheduler.add_lane(
                (state.id, lane.device),
                lane.queues.numa_node,
                speed,
                Instant::now(),
            );
            if frame_path
                .as_ref()
                .is_some_and(|it| !is_fast_enough(it.megabits_per_second(), speed))
            {
                reason = Some(format!("{} is much faster, and is now used", state.path.local.name));
            }
        }
        if scheduler.lane_count() == 0 {
            reason = Some("its bulk lanes have failed".into());
        }
        self.schedule_report(key);
        reason.into_iter().for_each(|reason| self.fail_connection(key, reason));
    }

    /// Closes a bulk lane, and with a `failure` tells the peer. The connection fails with its last
    /// active one.
    pub fn close_bulk_lane(
        &mut self,
        key: usize,
        id: BulkLaneId,
        failure: Option<&str>,
        pools: &mut PoolTable,
    ) {
        let connection = &mut self.connections[key];
        let Some(index) = connection.bulk_lanes.iter().position(|it| it.state.id == id) else {
            return;
        };
        let BulkLane { lane, state, .. } = connection.bulk_lanes.remove(index);
        state.is_closed.store(true, Relaxed);
        connection.closing_group_count += 1;
        self.closing.close_lanes(GroupOwner::BulkLane(key, id), vec![lane], pools);
        let previous_count = connection.scheduler.lane_count();
        connection.scheduler.remove_lane(id);
        let reason = failure.unwrap_or("the other node has closed a bulk lane");
        match connection.scheduler.lane_count() {
            count if count == previous_count => {}
            0 => self.fail_connection(key, reason.into()),
            _ => {
                if connection.is_healthy() {
                    tracing::info!("a trunk has lost a rail: {reason} ({})", state.path);
                }
                self.schedule_report(key);
            }
        }
        if failure.is_some() {
            self.queue_control(key, ControlMessage::new(SendKind::LaneClosed, &id.0));
        }
    }

    /// Closes a bulk lane for `reason`, or fails the connection of a frame lane.
    pub fn fail_lane(&mut self, location: LaneLocation, reason: &str, pools: &mut PoolTable) {
        match location {
            LaneLocation::Frames(key, _) => self.fail_connection(key, reason.into()),
            LaneLocation::Bulk(key, id) => self.close_bulk_lane(key, id, Some(reason), pools),
            LaneLocation::Closing(..) => {}
        }
    }

    /// Fails the lanes whose local ports are no longer in `selection` as they were.
    pub fn fail_outdated_lanes(
        &mut self,
        selection: &PortSelection,
        settings: &Settings,
        pools: &mut PoolTable,
    ) {
        let mut failures = Vec::new();
        for &key in self.keys_by_serial.values() {
            let RdmaConnection { frame_path, bulk_lanes, .. } = &self.connections[key];
            let frames = frame_path.iter().map(|path| (LaneLocation::Frames(key, 0), &**path));
            let bulk =
                bulk_lanes.iter().map(|it| (LaneLocation::Bulk(key, it.state.id), &it.state.path));
            let outdated_lanes = frames
                .chain(bulk)
                .filter(|(_, path)| !path.is_current(&selection.usable, settings));
            failures.extend(outdated_lanes.map(|(location, path)| {
                (location, format!("{} went down or changed", path.local.name))
            }));
        }
        failures
            .into_iter()
            .for_each(|(location, reason)| self.fail_lane(location, &reason, pools));
    }

    /// Closes each bulk lane that has stalled while another of its connection works. Returns
    /// whether a connection with several lanes still has writes outstanding.
    pub fn fail_stalled_lanes(&mut self, now: Instant, pools: &mut PoolTable) -> bool {
        let (mut stalled_lanes, mut has_writes) = (Vec::new(), false);
        for (key, connection) in
            self.connections.iter().filter(|(_, it)| it.scheduler.lane_count() > 1)
        {
            let lanes = connection.bulk_lanes.iter().filter(|it| !it.meter.is_idle());
            has_writes |= lanes.clone().next().is_some();
            let ids =
                Vec::from_iter(lanes.filter(|it| it.meter.has_stalled(now)).map(|it| it.state.id));
            if ids.len() < connection.scheduler.lane_count() {
                stalled_lanes.extend(ids.into_iter().map(|id| LaneLocation::Bulk(key, id)));
            }
        }
        for location in stalled_lanes {
            self.fail_lane(location, "its writes have stalled", pools);
        }
        has_writes
    }

    pub fn get_lane_mut(&mut self, location: LaneLocation) -> &mut RdmaLane {
        match location {
            LaneLocation::Frames(key, index) => &mut self[key].frame_lanes[index],
            LaneLocation::Bulk(key, id) => {
                &mut self[key].find_bulk_lane(id).expect("a routed lane exists").lane
            }
            LaneLocation::Closing(key, index) => self.closing.get_lane_mut(key, index),
        }
    }
}
