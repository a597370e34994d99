//! Sends frames and control messages, by eager RDMA write if possible and otherwise by send.

use std::sync::Arc;

use super::connection::RdmaConnection;
use super::connection_table::ConnectionTable;
use super::counters::VerbsCounters;
use super::lane::HeldResource;
use super::layout::{MAX_SENDS, PoolKind};
use super::messages::{ControlMessage, SendKind};
use super::pools::PoolTable;
use super::sizing::{SEND_BUFFER_BYTES, SLOT_BYTES};
use super::sys::{LocalBuffer, SendOperation};
use crate::transport::Route;

pub struct FrameSender {
    /// The index in `SEND_BUFFER_BYTES` of the buffer that was reserved last.
    reserved_size: usize,
    counters: Arc<VerbsCounters>,
}

impl FrameSender {
    pub fn new(counters: Arc<VerbsCounters>) -> Self {
        Self { reserved_size: 0, counters }
    }

    /// Returns a send buffer of at least `len` bytes, if every frame lane could post it.
    #[inline]
    pub fn reserve_buffer<'a>(
        &mut self,
        connection: &RdmaConnection,
        device_pools: &'a mut PoolTable,
        len: usize,
    ) -> Option<&'a mut [u8]> {
        if !connection.is_healthy() {
            return None;
        }
        let pools = &mut device_pools[connection.frame_device];
        let size = usize::from(len > SEND_BUFFER_BYTES[0] as usize);
        let has_capacity = connection.frame_lanes.iter().all(|lane| lane.has_capacity(1))
            && pools.send_count < MAX_SENDS
            && pools.send[size].may_take_buffer(connection.send_buffers[size]);
        if !has_capacity {
            return None;
        }
        if pools.send[size].is_empty() {
            pools.request_growth(PoolKind::Send(size));
        }
        self.reserved_size = size;
        pools.send[size].peek_buffer()
    }

    /// Posts the first `len` bytes of the buffer that was reserved last, on connection `key`.
    #[inline]
    pub fn post_reserved_buffer(
        &self,
        connections: &mut ConnectionTable,
        key: usize,
        device_pools: &mut PoolTable,
        lane: usize,
        kind: SendKind,
        len: usize,
    ) -> Route {
        let connection = &mut connections[key];
        let pools = &mut device_pools[connection.frame_device];
        let pool = &mut pools.send[self.reserved_size];
        let buffer = pool.peek_buffer().expect("a buffer was reserved");
        let consumed_count = connection.eager.reader.report_consumed_slots();
        let writer = &mut connection.eager.writer;
        let slot =
            (kind == SendKind::Frame).then(|| writer.encode_slot(buffer, len, consumed_count));
        let (route, lane, operation, len) = match slot.flatten() {
            Some((address, len)) => (Route::EagerRdma, 0, SendOperation::Write(address), len),
            None => {
                let operation = SendOperation::Send(kind.encode_immediate(consumed_count));
                (Route::ReceiveQueue, lane, operation, len)
            }
        };
        self.counters.eager_frames_sent.add((route == Route::EagerRdma).into());
        let (lane, send_count) = (&mut connection.frame_lanes[lane], &mut pools.send_count);
        let result = if len <= lane.queue_pair().inline_bytes() {
            lane.post(
                send_count,
                LocalBuffer::Inline(&buffer[..len]),
                operation,
                HeldResource::Nothing,
            )
        } else {
            let (buffer, sge) = pool.take_buffer(len);
            connection.send_buffers[self.reserved_size] += 1;
            lane.post(
                send_count,
                LocalBuffer::Registered(sge),
                operation,
                HeldResource::Buffer(buffer),
            )
        };
        if let Err(error) = result {
            connections.fail_connection(key, format!("a frame cannot be posted: {error}"));
        }
        route
    }

    /// Sends queued control messages while send buffers and send queue entries are available.
    #[inline]
    pub fn flush_control(&mut self, connections: &mut ConnectionTable, pools: &mut PoolTable) {
        if connections.control_senders.is_empty() {
            return;
        }
        let mut keys = std::mem::take(&mut connections.control_senders);
        keys.retain(|&key| {
            // Until it is open, the peer's frame lanes may not be connected.
            while connections[key].get_open_id().is_some()
                && let Some(buffer) = self.reserve_buffer(&connections[key], pools, SLOT_BYTES)
            {
                let Some(ControlMessage { kind, lane, body }) =
                    connections[key].control_queue.pop_front()
                else {
                    break;
                };
                buffer[..body.len()].copy_from_slice(&body);
                self.post_reserved_buffer(connections, key, pools, lane, kind, body.len());
            }
            connections[key].is_healthy() && !connections[key].control_queue.is_empty()
        });
        connections.control_senders = keys;
    }
}
