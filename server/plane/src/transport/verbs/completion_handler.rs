//! [`CompletionHandler`] ends work requests: those that an adapter has completed, and those of lanes
//! that have been destroyed. It borrows the components whose resources they held.

use std::time::Instant;

use trunkline_proto::Malformed;

use super::bulk::BulkTransfers;
use super::closing::{ClosingGroup, GroupOwner};
use super::command_handler::CommandHandler;
use super::connection::{RdmaState, ReceiveEvent};
use super::connection_table::ConnectionTable;
use super::counters::VerbsCounters;
use super::lane::HeldResource;
use super::messages::{ControlMessage, LaneSpeed, SendKind};
use super::pools::{LaneLocation, PoolTable};
use super::rails::BulkLaneId;
use super::ring_table::RingTable;
use super::sys::{Completion, CompletionBatch, ReceiveTarget, WorkRequestId};
use crate::transport::{ChunkId, EventSink};

pub(super) struct CompletionHandler<'a> {
    pub(super) connections: &'a mut ConnectionTable,
    pub(super) pools: &'a mut PoolTable,
    pub(super) rings: &'a mut RingTable,
    pub(super) bulk: &'a mut BulkTransfers,
    pub(super) commands: &'a mut CommandHandler,
    pub(super) counters: &'a VerbsCounters,
}

impl CompletionHandler<'_> {
    fn process_commands(&mut self) {
        self.commands.process_commands(self.connections, self.pools, self.bulk);
    }

    /// Handles one batch of the completions of `device`. Returns whether there was anything to do.
    #[inline]
    pub(super) fn poll_device(
        &mut self,
        device: usize,
        batch: &mut CompletionBatch,
        now: Instant,
        sink: &mut dyn EventSink,
    ) -> bool {
        let pools = &mut self.pools[device];
        let (capacity, completions) = (batch.len(), pools.queues.completions.poll(batch));
        let had_backlog = std::mem::replace(&mut pools.has_backlog, completions.len() == capacity);
        if completions.is_empty() && !had_backlog {
            return false;
        }
        completions.iter().for_each(|it| self.handle_completion(device, it, now, sink));
        if self.pools[device].is_audit_due() {
            // An audit must know every lane that can have taken a buffer.
            self.process_commands();
            self.pools[device].start_audits(|location| {
                if let LaneLocation::Frames(key, index) = location {
                    let request = ControlMessage::new(SendKind::EchoRequest, &(index as u32));
                    self.connections.queue_control(key, request);
                }
            });
        }
        self.pools[device].refill_queues();
        true
    }

    #[inline]
    fn handle_completion(
        &mut self,
        device: usize,
        completion: &Completion,
        now: Instant,
        sink: &mut dyn EventSink,
    ) {
        let find_lane =
            |handler: &Self| handler.pools[device].find_lane(completion.queue_pair_number());
        // A lane is sent to the engine before it can complete anything, but may still be queued.
        let mut location = find_lane(self).or_else(|| {
            self.process_commands();
            find_lane(self)
        });
        if let (Some(failed_location), Some(failure)) = (location, completion.get_error()) {
            let reason = format!("a queue pair failed: {failure}");
            self.connections.fail_lane(failed_location, &reason, self.pools);
            location = find_lane(self);
        }
        match (completion.id(), location) {
            (WorkRequestId::Receive { class, .. }, _) => {
                self.handle_receive(device, class, location, completion, sink);
            }
            (WorkRequestId::Marker, Some(location @ LaneLocation::Closing(..))) => {
                let marker_count = &mut self.pools[device].marker_count;
                self.connections.get_lane_mut(location).finish_drain(marker_count);
            }
            (WorkRequestId::Send, Some(location @ LaneLocation::Frames(key, _)))
            | (WorkRequestId::Send, Some(location @ LaneLocation::Bulk(key, _)))
                if self.connections[key].is_healthy() =>
            {
                self.handle_send_completion(device, key, location, now, sink);
            }
            // The work requests of a failed lane are released once it has been destroyed.
            _ => {}
        }
    }

    #[inline]
    fn handle_send_completion(
        &mut self,
        device: usize,
        key: usize,
        location: LaneLocation,
        now: Instant,
        sink: &mut dyn EventSink,
    ) {
        while let Some((held_resource, was_signalled)) =
            self.connections.get_lane_mut(location).pop_oldest_request()
        {
            if let Some(len) = self.release_request(key, device, held_resource, sink)
                && let LaneLocation::Bulk(_, lane_id) = location
            {
                self.measure_write(key, lane_id, len, now);
            }
            if was_signalled {
                break;
            }
        }
    }

    fn measure_write(&mut self, key: usize, lane_id: BulkLaneId, len: usize, now: Instant) {
        let connection = &mut self.connections[key];
        let has_several_lanes = connection.bulk_lanes.len() > 1;
        let Some(lane) = connection.find_bulk_lane(lane_id) else { return };
        let Some(bytes_per_second) = lane.meter.record_completion(len, now) else { return };
        lane.state.bytes_per_second.set(bytes_per_second);
        if has_several_lanes && connection.control_queue.len() < connection.bulk_lanes.len() {
            let speed = LaneSpeed { bytes_per_second, lane_id: lane_id.0 };
            self.connections.queue_control(key, ControlMessage::new(SendKind::LaneSpeed, &speed));
        }
    }

    /// Releases what a work request held. If it ends a write, reports that and returns its length.
    fn release_request(
        &mut self,
        key: usize,
        device: usize,
        held_resource: HeldResource,
        sink: &mut dyn EventSink,
    ) -> Option<usize> {
        let pools = &mut self.pools[device];
        pools.send_count -= 1;
        match held_resource {
            HeldResource::Nothing => None,
            HeldResource::Buffer(buffer) => {
                self.connections[key].send_buffers[usize::from(buffer.size)] -= 1;
                pools.send[usize::from(buffer.size)].release_buffer(buffer);
                None
            }
            HeldResource::Chunk(pin, end) => {
                self.bulk.unpin_chunk(pin);
                let ((chunk_id, len), id) = end.zip(self.connections[key].get_open_id())?;
                sink.on_write_completed(id, chunk_id);
                Some(len)
            }
        }
    }

    /// Delivers the contents of a receive buffer. An SRQ gets its buffer back after the batch, even
    /// if the lane no longer exists.
    fn handle_receive(
        &mut self,
        device: usize,
        shared_class: Option<u8>,
        location: Option<LaneLocation>,
        completion: &Completion,
        sink: &mut dyn EventSink,
    ) {
        let pools = &mut self.pools[device];
        let buffer =
            shared_class.and_then(|it| pools.receive[usize::from(it)].take_buffer(completion));
        // A failed queue pair would flush a reposted buffer immediately.
        let (location, key) = match location {
            Some(location @ (LaneLocation::Frames(key, _) | LaneLocation::Bulk(key, _)))
                if self.connections[key].is_healthy() =>
            {
                (location, key)
            }
            _ => return,
        };
        let mut private_queue = self.connections.get_lane_mut(location).private_queue.take();
        let private_buffer =
            private_queue.as_mut().and_then(|it| it.buffers.take_buffer(completion));
        let (buffer, connection) =
            (buffer.or(private_buffer.map(|it| it.1)), &mut self.connections[key]);
        let event = match (location, completion.get_immediate()) {
            (LaneLocation::Frames(_, index), _) => {
                connection.handle_send(index, completion, buffer, sink)
            }
            (LaneLocation::Bulk(_, lane_id), Some(immediate)) => (self.bulk)
                .complete_grant(connection, lane_id, ChunkId(immediate), sink)
                .map(|()| ReceiveEvent::None),
            _ => Err(Malformed::new("the length of a send on a bulk lane", completion.len())),
        };
        let lane = self.connections.get_lane_mut(location);
        let target = ReceiveTarget::Private(lane.queue_pair());
        let post_result =
            private_queue.as_mut().map_or(Ok(()), |it| it.buffers.post_buffers(target));
        lane.private_queue = private_queue;
        let class = lane.class;
        let result = event.and_then(|event| match event {
            ReceiveEvent::None => Ok(()),
            ReceiveEvent::Frame { is_small } => {
                class.into_iter().for_each(|class| self.counters.classes[class].frames.add(1));
                if is_small {
                    self.rings.record_small_frame(self.connections, key, self.pools);
                }
                Ok(())
            }
            ReceiveEvent::Control(message) => self.handle_control(key, &message, sink),
        });
        if let Err(error) = result {
            let reason = format!("the peer broke the RDMA protocol: {error}");
            self.connections.fail_connection(key, reason);
        } else if let Err(error) = post_result {
            let reason = format!("a receive buffer cannot be posted: {error}");
            self.connections.fail_lane(location, &reason, self.pools);
        }
    }

    fn handle_control(
        &mut self,
        key: usize,
        message: &ControlMessage,
        sink: &mut dyn EventSink,
    ) -> Result<(), Malformed> {
        let Self { connections, pools, rings, .. } = self;
        match message.kind {
            SendKind::LaneClosed => {
                connections.close_bulk_lane(key, BulkLaneId(message.decode_body()?), None, pools);
            }
            SendKind::LaneSpeed => {
                let LaneSpeed { bytes_per_second, lane_id } = message.decode_body()?;
                connections[key].scheduler.set_speed(BulkLaneId(lane_id), bytes_per_second);
            }
            SendKind::EchoRequest => {
                let lane = message.decode_body::<u32>()? as usize;
                if lane >= connections[key].frame_lanes.len() {
                    return Err(Malformed::new("the lane of an echo request", lane));
                }
                let echo = ControlMessage { lane, ..ControlMessage::new(SendKind::Echo, &()) };
                connections.queue_control(key, echo);
            }
            _ => rings.handle_control(connections, key, pools, message, sink)?,
        }
        Ok(())
    }

    /// Releases what a group of lanes held, once their queue pairs have been destroyed.
    pub(super) fn finish_group(&mut self, group: ClosingGroup, sink: &mut dyn EventSink) {
        let ClosingGroup { owner, mut lanes } = group;
        if let GroupOwner::Connection(key) | GroupOwner::BulkLane(key, _) = owner {
            for lane in &mut lanes {
                while let Some((held_resource, _)) = lane.pop_oldest_request() {
                    self.release_request(key, lane.device, held_resource, sink);
                }
            }
            let connection = &mut self.connections[key];
            match owner {
                GroupOwner::BulkLane(_, lane_id) => {
                    self.bulk.abort_grants(connection, lane_id, sink)
                }
                _ => self.rings.reclaim_ring(connection, key, self.pools),
            }
            connection.closing_group_count -= 1;
            if let (&RdmaState::Closing(id), 0) =
                (&connection.state, connection.closing_group_count)
            {
                let grants = self.connections.remove(key).grants;
                grants.into_values().for_each(|grant| self.bulk.unpin_chunk(grant.pin));
                id.into_iter().for_each(|id| sink.on_closed(id));
            }
        }
        self.connections.closing.release_lanes(lanes, self.pools);
        self.commands.mark_devices_changed();
    }
}
