//! Packs and sends frames. Everything that is queued for one node goes into one frame, in the order
//! of the connection's scheduler, and no frame is delayed to fill it.

use trunkline_proto::wire::FRAME_HEADER_BYTES;

use super::operation::OperationTable;
use super::outbound::OutboundFlowTable;
use super::outbound_flow::{FrameFull, OutboundFlow, PackedBatch};
use super::packed::{MemoryTables, PackedRecord};
use super::tables::Tables;
use crate::core::bulk::SendStatus;
use crate::core::common::context::Context;
use crate::core::common::keys::FlowKey;
use crate::core::common::report::Histogram;
use crate::core::connection::{Connection, FrameBuilder, SendItem};
use crate::core::job::{JobTable, Selection};
use crate::core::port::PortTable;
use crate::transport::Transport;
use crate::transport::set::TransportSet;

/// The scheduling cost of a message in addition to its bytes.
const MESSAGE_COST: usize = 32;
/// The scheduling cost of a request for an operation, or of opening a flow.
const REQUEST_COST: usize = 256;

#[derive(Default)]
pub(crate) struct Transmitter {
    /// The batches of the current frame, which are counted once its route is known.
    packed_batches: Vec<PackedBatch>,
    queue_delay_histogram: Histogram,
}

/// What frames are packed from.
struct FrameSources<'a> {
    flows: &'a mut OutboundFlowTable,
    operations: &'a mut OperationTable,
    jobs: &'a mut JobTable,
    ports: &'a mut PortTable,
    context: &'a mut Context,
}

impl Transmitter {
    pub fn queue_delay_histogram(&self) -> &Histogram {
        &self.queue_delay_histogram
    }

    /// Lets each scheduled connection send until it is idle or blocked.
    #[inline]
    pub fn transmit_scheduled_frames(
        &mut self,
        flows: &mut OutboundFlowTable,
        operations: &mut OperationTable,
        tables: &mut Tables,
        transports: &mut TransportSet,
    ) {
        let Tables { context, jobs, ports, connections, .. } = tables;
        connections.run_scheduled_connections(|connection, sender_count, has_predecessor| {
            let transport = transports.get_mut(connection.transport());
            let transport = transport.expect("a connection has a transport");
            let is_bulk_blocked = connection.has_bulk_work()
                && connection.post_bulk_transfers(has_predecessor, transport, jobs, ports, context)
                    == SendStatus::Blocked;
            let mut sources = FrameSources { flows, operations, jobs, ports, context };
            let status = self.send_frames(connection, sender_count, transport, &mut sources);
            if is_bulk_blocked { SendStatus::Blocked } else { status }
        });
    }

    #[inline]
    fn send_frames(
        &mut self,
        connection: &mut Connection,
        sender_count: u32,
        transport: &mut dyn Transport,
        sources: &mut FrameSources<'_>,
    ) -> SendStatus {
        let (id, now) = (connection.id(), sources.context.now());
        loop {
            let get_unsent_bytes =
                |key| sources.flows.get(key).map_or(0, OutboundFlow::get_unsent_bytes);
            let Some(plan) = connection.plan_frame(get_unsent_bytes, sender_count, transport, now)
            else {
                return SendStatus::Idle;
            };
            let Some(buffer) = transport.reserve(id, plan.buffer_bytes) else {
                return SendStatus::Blocked;
            };
            let mut frame = FrameBuilder::new(&mut buffer[..plan.buffer_bytes]);
            connection.send_queue_mut().pack_control_records(&mut frame);
            let control_len = frame.len();
            let is_urgent = plan.window_space.is_some_and(|window_space| {
                self.pack_data(connection, &mut frame, window_space, sources)
            });
            if frame.len() == FRAME_HEADER_BYTES && !plan.is_required {
                return SendStatus::Idle;
            }
            let frame = connection.finish_frame(&mut frame, &plan, control_len, is_urgent);
            let route = transport.send(id, frame.lane, frame.len);
            connection.record_sent_frame(&frame, route, sources.context);
            while let Some(PackedBatch { port, job, message_count, bytes, .. }) =
                self.packed_batches.pop()
            {
                sources.jobs[job].counts_mut().sent[route as usize].add(message_count, bytes);
                sources.ports[port].count_sent_messages(route, message_count, bytes);
            }
        }
    }

    /// Packs records and then scheduled items, until the frame is full or exceeds `window_space`.
    /// Returns whether the peer should acknowledge the frame without delay.
    #[inline]
    fn pack_data(
        &mut self,
        connection: &mut Connection,
        frame: &mut FrameBuilder<'_>,
        window_space: usize,
        sources: &mut FrameSources<'_>,
    ) -> bool {
        connection.send_queue_mut().pack_records(frame);
        let mut is_urgent = false;
        while frame.len() < window_space.max(FRAME_HEADER_BYTES + 1) {
            let queue = connection.send_queue_mut();
            if queue.has_oversized_batch() {
                let Some(batch) = queue.pack_fragment(frame) else { break };
                connection.record_batch(batch);
                is_urgent = true;
                continue;
            }
            let scheduler = queue.scheduler_mut();
            match scheduler.select_next(sources.jobs, sources.context.now()) {
                Selection::Empty => break,
                Selection::Throttled(deadline) => {
                    connection.throttle_until(deadline, sources.context);
                    break;
                }
                Selection::Item(SendItem::Flow(key), budget) => {
                    let target_bytes = budget.min(window_space.saturating_sub(frame.len()));
                    match self.pack_flow(key, connection, frame, target_bytes, sources) {
                        Ok(is_batch_urgent) => is_urgent |= is_batch_urgent,
                        Err(FrameFull) => break,
                    }
                }
                Selection::Item(SendItem::Operation(key), _) => {
                    if !sources.operations.pack_request(key, frame, sources.ports) {
                        break;
                    }
                    scheduler.charge_cost(REQUEST_COST);
                    scheduler.pop_current();
                }
                Selection::Item(item @ (SendItem::Packed(_) | SendItem::Gather(_)), budget) => {
                    let target_bytes = budget.min(window_space.saturating_sub(frame.len()));
                    if pack_ranges(item, connection, frame, target_bytes, sources).is_none() {
                        break;
                    }
                }
            }
        }
        if frame.len() == FRAME_HEADER_BYTES {
            connection.handle_empty_frame();
        }
        is_urgent
    }

    /// Packs about `target_bytes` of the scheduler's current flow. Returns whether that is urgent.
    #[inline]
    fn pack_flow(
        &mut self,
        key: FlowKey,
        connection: &mut Connection,
        frame: &mut FrameBuilder<'_>,
        target_bytes: usize,
        sources: &mut FrameSources<'_>,
    ) -> Result<bool, FrameFull> {
        let (now, settings) = (sources.context.now(), sources.context.settings());
        let queue = connection.send_queue_mut();
        if let Some(queued_at) = queue.take_delay_sample(key) {
            self.queue_delay_histogram.record_sample(now - queued_at);
        }
        let Some(flow) = sources.flows.get_mut(key) else {
            queue.scheduler_mut().pop_current();
            return Ok(false);
        };
        if flow.is_unopened() {
            if !flow.pack_open(key, frame, sources.ports) {
                return Err(FrameFull);
            }
            queue.scheduler_mut().charge_cost(REQUEST_COST);
        }
        let mut is_urgent = false;
        if let Some(batch) =
            flow.pack_messages(key, frame, target_bytes, connection, sources.ports, settings)?
        {
            let cost = batch.bytes + batch.message_count as usize * MESSAGE_COST;
            connection.send_queue_mut().scheduler_mut().charge_cost(cost);
            connection.record_sender(batch.job, now);
            sources.jobs[batch.job].charge_rate_cap(batch.bytes, now);
            is_urgent = batch.is_urgent;
            self.packed_batches.push(batch);
        }
        let scheduler = connection.send_queue_mut().scheduler_mut();
        if flow.update_queued_state(settings) {
            scheduler.requeue_current();
        } else {
            scheduler.pop_current();
        }
        Ok(is_urgent)
    }
}

/// Packs about `target_bytes` of the scheduler's current `item`, which belongs to a packed transfer.
/// Returns `None` if `frame` is full.
fn pack_ranges(
    item: SendItem,
    connection: &mut Connection,
    frame: &mut FrameBuilder<'_>,
    target_bytes: usize,
    sources: &mut FrameSources<'_>,
) -> Option<()> {
    let FrameSources { operations, jobs, ports, context, .. } = sources;
    let (initial_len, tables) = (frame.len(), &mut MemoryTables { ports, jobs, context });
    let PackedRecord { data, is_last } = match item {
        SendItem::Packed(key) => operations.pack_ranges(key, frame, target_bytes, tables)?,
        SendItem::Gather(key) => {
            operations.packed_target_mut().pack_reply(key, frame, target_bytes, tables)?
        }
        _ => unreachable!("no other item has ranges"),
    };
    if let Some((job, len)) = data {
        connection.record_sender(job, context.now());
        jobs[job].charge_rate_cap(len, context.now());
        jobs[job].counts_mut().bulk_sent[connection.transport() as usize].add(1, len);
    }
    let scheduler = connection.send_queue_mut().scheduler_mut();
    scheduler.charge_cost(frame.len() - initial_len + REQUEST_COST);
    if is_last {
        scheduler.pop_current();
    } else {
        scheduler.requeue_current();
    }
    Some(())
}
