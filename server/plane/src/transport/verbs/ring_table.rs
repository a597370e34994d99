//! Assigns an engine's eager RDMA rings to its busiest connections, polls them, and revokes them.

use std::sync::Arc;

use trunkline_proto::Malformed;

use super::connection::{AssignedRing, EagerState, RdmaConnection};
use super::connection_table::ConnectionTable;
use super::counters::VerbsCounters;
use super::eager::RingAssignment;
use super::layout::PoolKind;
use super::messages::{ControlMessage, SendKind};
use super::pools::PoolTable;
use super::sizing::{SLOT_BYTES, Sizing};
use super::sys::RemoteAddress;
use crate::transport::EventSink;

/// A ring can be reassigned after the engine has received this many small frames without it.
const IDLE_FRAME_COUNT: u64 = 256;

pub struct RingTable {
    max_rings: usize,
    slot_count: u32,
    /// The keys of the connections that have a ring.
    assigned_keys: Vec<usize>,
    /// The small frames received on all connections, through rings or receive queues.
    small_frame_count: u64,
    /// A slot is copied here before it is validated, because the peer can overwrite the ring.
    slot_copy: [u8; SLOT_BYTES],
    counters: Arc<VerbsCounters>,
}

impl RingTable {
    pub fn new(sizing: &Sizing, slot_count: u32, counters: Arc<VerbsCounters>) -> Self {
        Self {
            max_rings: sizing.rings as usize,
            slot_count,
            assigned_keys: Vec::new(),
            small_frame_count: 0,
            slot_copy: [0; SLOT_BYTES],
            counters,
        }
    }

    /// Records a frame that arrived through a receive queue but would have fitted in a slot. At the
    /// threshold, connection `key` is assigned a ring, or an idle ring is revoked for later use.
    pub fn record_small_frame(
        &mut self,
        connections: &mut ConnectionTable,
        key: usize,
        device_pools: &mut PoolTable,
    ) {
        self.small_frame_count += 1;
        let eager = &mut connections[key].eager;
        eager.promotion.record_frame();
        if !eager.peer_accepts_ring || eager.ring.is_some() || !eager.promotion.take_promotion() {
            return;
        }
        if self.assigned_keys.len() < self.max_rings {
            return self.assign_ring(connections, key, device_pools);
        }
        let get_last_use =
            |key: &usize| connections[*key].eager.ring.as_ref().map(|ring| ring.last_used_at);
        let lru_key = self.assigned_keys.iter().copied().min_by_key(get_last_use);
        let is_idle = |key: &usize| {
            get_last_use(key).is_some_and(|count| count + IDLE_FRAME_COUNT < self.small_frame_count)
        };
        if let Some(key) = lru_key.filter(is_idle) {
            revoke_ring(connections, key);
        }
    }

    fn assign_ring(
        &mut self,
        connections: &mut ConnectionTable,
        key: usize,
        pools: &mut PoolTable,
    ) {
        let connection = &mut connections[key];
        let pools = &mut pools[connection.frame_device];
        // Frames continue to use the receive queue, until the connection is promoted again.
        let Some(buffer) = pools.rings.pop() else { return pools.request_growth(PoolKind::Rings) };
        let RemoteAddress { address, key: rkey } = buffer.remote_address();
        let assignment =
            RingAssignment { epoch: rand::random(), address, key: rkey, slots: self.slot_count };
        connection.eager.reader.attach_ring(&assignment);
        connection.eager.ring =
            Some(AssignedRing { buffer, is_revoked: false, last_used_at: self.small_frame_count });
        self.assigned_keys.push(key);
        self.counters.assigned_rings.add(1);
        self.counters.ring_assignments.add(1);
        connections.queue_control(key, ControlMessage::new(SendKind::Assign, &assignment));
    }

    /// Queues a revocation of every ring. Once those are sent the engine can sleep, because each
    /// peer's release wakes it.
    pub fn revoke_all(&mut self, connections: &mut ConnectionTable) {
        self.assigned_keys.iter().for_each(|&key| revoke_ring(connections, key));
    }

    /// Returns the ring of `connection` to its pool. The peer must no longer write to it.
    pub fn reclaim_ring(
        &mut self,
        connection: &mut RdmaConnection,
        key: usize,
        device_pools: &mut PoolTable,
    ) {
        if let Some(AssignedRing { buffer, .. }) = connection.eager.ring.take() {
            connection.eager.promotion.end_assignment();
            device_pools[connection.frame_device].rings.push(buffer);
            self.assigned_keys.retain(|assigned_key| *assigned_key != key);
            self.counters.assigned_rings.subtract(1);
        }
    }

    /// Handles a control message of the eager RDMA protocol.
    pub fn handle_control(
        &mut self,
        connections: &mut ConnectionTable,
        key: usize,
        device_pools: &mut PoolTable,
        message: &ControlMessage,
        sink: &mut dyn EventSink,
    ) -> Result<(), Malformed> {
        let connection = &mut connections[key];
        match message.kind {
            SendKind::Assign => connection.eager.writer.attach_ring(&message.body)?,
            SendKind::Revoke => {
                connection.eager.writer.detach_ring()?;
                connections.queue_control(key, ControlMessage::new(SendKind::Release, &()));
            }
            SendKind::Release => {
                self.poll_ring(connection, sink);
                self.reclaim_ring(connection, key, device_pools);
            }
            _ => {}
        }
        Ok(())
    }

    /// Delivers the frames in all rings. Returns whether there were any.
    #[inline]
    pub fn poll_rings(
        &mut self,
        connections: &mut ConnectionTable,
        sink: &mut dyn EventSink,
    ) -> bool {
        let mut has_delivered = false;
        for index in 0..self.assigned_keys.len() {
            let key = self.assigned_keys[index];
            let connection = &mut connections[key];
            if self.poll_ring(connection, sink) {
                has_delivered = true;
                if connection.eager.reader.needs_credit_update()
                    && connection.control_queue.is_empty()
                {
                    connections.queue_control(key, ControlMessage::new(SendKind::Credit, &()));
                }
            }
        }
        has_delivered
    }

    fn poll_ring(&mut self, connection: &mut RdmaConnection, sink: &mut dyn EventSink) -> bool {
        let (Some(id), EagerState { writer, reader, promotion, ring: Some(ring), .. }) =
            (connection.get_open_id(), &mut connection.eager)
        else {
            return false;
        };
        let mut frame_count = 0;
        while let Some((frame, consumed_count)) =
            reader.read_frame(&ring.buffer, &mut self.slot_copy)
        {
            writer.apply_credit(consumed_count);
            promotion.record_frame();
            sink.on_frame(id, None, frame);
            frame_count += 1;
            // A correct writer cannot refill a slot before it receives a credit.
            if frame_count == self.slot_count {
                break;
            }
        }
        if frame_count > 0 {
            self.small_frame_count += u64::from(frame_count);
            ring.last_used_at = self.small_frame_count;
            self.counters.eager_frames_received.add(frame_count.into());
        }
        frame_count > 0
    }
}

fn revoke_ring(connections: &mut ConnectionTable, key: usize) {
    let ring = connections[key].eager.ring.as_mut();
    if ring.is_some_and(|ring| !std::mem::replace(&mut ring.is_revoked, true)) {
        connections.queue_control(key, ControlMessage::new(SendKind::Revoke, &()));
    }
}
