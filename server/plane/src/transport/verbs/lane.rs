//! A lane: one queue pair of a connection, with its outstanding work requests.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::Error;
use super::budget::{PinnedUse, Reservation};
use super::cache::PinHandle;
use super::counters::{Counter, VerbsCounters};
use super::layout::{LaneRole, MAX_SENDS};
use super::path::Path;
use super::probe::PROBE_REQUESTS;
use super::queues::{DeviceQueues, EntryReservation, PoolBlock};
use super::send_pool::SendBuffer;
use super::sys::{
    LocalBuffer, QueuePair, ReceiveBufferSet, ReceiveQueueKind, ReceiveTarget, SendOperation,
    WorkRequest, WorkRequestId,
};
use crate::transport::ChunkId;

/// The progress of a lane's drain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DrainState {
    /// The queue pair may still consume buffers of its SRQ.
    Attached,
    Detached,
    /// A final work request is posted, which completes after all others.
    MarkerPosted,
    /// The adapter has refused a step, so only the timeout ends the drain.
    Refused,
    Done,
}

/// The resource that a work request holds until it completes.
pub enum HeldResource {
    Nothing,
    Buffer(SendBuffer),
    /// The source of an RDMA write. The last work request of a write has its chunk id and length.
    Chunk(PinHandle, Option<(ChunkId, usize)>),
}

/// A receive queue that belongs to one lane, as opposed to an SRQ.
pub struct PrivateReceiveQueue {
    pub buffers: ReceiveBufferSet,
    _reservations: (Reservation, EntryReservation),
}

/// Dropping it makes control verbs, so an engine passes it to a worker.
pub struct RdmaLane {
    /// `None` once it has been passed to a worker for destruction.
    pub queue_pair: Option<Arc<QueuePair>>,
    pub queues: Arc<DeviceQueues>,
    /// The adapter's id.
    pub device: usize,
    pub is_frame_lane: bool,
    /// The receive buffer class, or `None` for a private queue that receives only notifications.
    pub class: Option<usize>,
    /// Also `None` while one of its buffers is being read.
    pub private_queue: Option<Box<PrivateReceiveQueue>>,
    pub drain: DrainState,
    /// The outstanding work requests in posting order, each with whether it is signalled.
    posted_requests: VecDeque<(HeldResource, bool)>,
    depth: usize,
    unsignalled_count: usize,
    _reservation: Reservation,
}

impl RdmaLane {
    pub fn new(
        queues: &Arc<DeviceQueues>,
        path: &Path,
        role: LaneRole,
        inline_bytes: u32,
    ) -> Result<Self, Error> {
        let (class_index, class) = queues.layout.get_class(role);
        let queue_bytes = queues.layout.estimate_queue_pair_bytes(role);
        let reservation = queues.budget.reserve(PinnedUse::Queues, queue_bytes, false)?;
        let (receives, mut private_queue) = match class_index
            .and_then(|index| queues.shared_queues[index].clone())
        {
            Some(queue) => (ReceiveQueueKind::Shared(queue), None),
            None => {
                let (PoolBlock { buffer, reservation }, entries) =
                    queues.allocate_private_queue(class)?;
                let mut buffers = ReceiveBufferSet::new(class.buffer_bytes);
                buffers.add_block(buffer);
                let queue = PrivateReceiveQueue { buffers, _reservations: (reservation, entries) };
                (ReceiveQueueKind::Private(class.buffers), Some(Box::new(queue)))
            }
        };
        let depth = role.get_send_depth();
        let create_queue_pair = || {
            let queue_pair = QueuePair::new(&queues.completions, receives, depth, inline_bytes)?;
            queue_pair.transition_to_init(&path.attributes)?;
            if let Some(queue) = &mut private_queue {
                queue.buffers.post_buffers(ReceiveTarget::Private(&queue_pair))?;
            }
            Ok(queue_pair)
        };
        let queue_pair = create_queue_pair()
            .map_err(Error::from_verbs(&queues.device_name, "make a queue pair"))?;
        let is_frame_lane = matches!(role, LaneRole::Frames { .. });
        // Each send queue reserves one entry for the drain marker.
        let reserved_entries = if is_frame_lane { 1 } else { 1 + PROBE_REQUESTS };
        Ok(Self {
            queue_pair: Some(Arc::new(queue_pair)),
            queues: queues.clone(),
            device: path.device,
            is_frame_lane,
            class: class_index,
            // Only a queue pair on an SRQ has to wait for the last-WQE-reached event.
            drain: if class.is_shared { DrainState::Attached } else { DrainState::Detached },
            private_queue,
            posted_requests: VecDeque::new(),
            depth: (depth - reserved_entries) as usize,
            unsignalled_count: 0,
            _reservation: reservation,
        })
    }

    /// The class of its SRQ, if it has one.
    pub fn get_shared_class(&self) -> Option<usize> {
        self.class.filter(|_| self.private_queue.is_none())
    }

    pub fn queue_pair(&self) -> &Arc<QueuePair> {
        self.queue_pair.as_ref().expect("a lane is not used once it is being destroyed")
    }

    /// Adds its queue pair and its own buffers to `counters`, or subtracts them.
    pub fn update_counters(&self, counters: &VerbsCounters, update_counter: fn(&Counter, u64)) {
        update_counter(&counters.queue_pairs, 1);
        if let (Some(queue), Some(class)) = (&self.private_queue, self.class) {
            update_counter(&counters.classes[class].buffers, queue.buffers.count().into());
        }
    }

    pub fn has_capacity(&self, request_count: usize) -> bool {
        self.posted_requests.len() + request_count <= self.depth
    }

    /// Posts a work request and increments `send_count`, the adapter's total. The request is
    /// signalled only if it holds a resource that must be released, or if the queues are half full.
    #[inline]
    pub fn post(
        &mut self,
        send_count: &mut usize,
        local_buffer: LocalBuffer<'_>,
        operation: SendOperation,
        held_resource: HeldResource,
    ) -> io::Result<()> {
        *send_count += 1;
        self.unsignalled_count += 1;
        let is_signalled =
            matches!(held_resource, HeldResource::Buffer(_) | HeldResource::Chunk(_, Some(_)))
                || self.unsignalled_count >= self.depth / 2
                || *send_count > MAX_SENDS / 2;
        if is_signalled {
            self.unsignalled_count = 0;
        }
        self.posted_requests.push_back((held_resource, is_signalled));
        self.queue_pair().post(WorkRequest {
            id: WorkRequestId::Send,
            local_buffer,
            operation,
            is_signalled,
        })
    }

    /// Ends the drain, and decrements the adapter's `marker_count` if a marker was outstanding.
    pub fn finish_drain(&mut self, marker_count: &mut usize) {
        if std::mem::replace(&mut self.drain, DrainState::Done) == DrainState::MarkerPosted {
            *marker_count -= 1;
        }
    }

    /// Removes the oldest work request, and returns its resource and whether it was signalled. One
    /// completion retires all requests up to and including the first signalled one.
    pub fn pop_oldest_request(&mut self) -> Option<(HeldResource, bool)> {
        self.posted_requests.pop_front()
    }
}
