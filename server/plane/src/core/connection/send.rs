//! The send side of a connection: posting bulk transfers, and sizing and finishing frames.

use std::time::Instant;

use trunkline_proto::shm::WindowScale;
use trunkline_proto::wire::{FRAME_HEADER_BYTES, FrameHeader};

use super::frame::FrameBuilder;
use super::send_queue::SendQueue;
use super::send_window::SentBatch;
use super::state::Connection;
use crate::core::bulk::{BulkEvent, BulkIo, SendStatus};
use crate::core::common::context::Context;
use crate::core::common::keys::{FlowKey, JobKey};
use crate::core::common::timers::Timer;
use crate::core::job::JobTable;
use crate::core::port::PortTable;
use crate::transport::{Lane, MAX_LANES, Route, Transport};

/// The limits of the next frame.
pub(crate) struct FramePlan {
    /// The size of the send buffer to reserve.
    pub buffer_bytes: usize,
    /// The free bytes of the congestion window, or `None` if only control records may be sent.
    pub window_space: Option<usize>,
    /// Whether the frame must be sent even if it has no record.
    pub is_required: bool,
    credits: [u8; MAX_LANES],
}

/// A frame that is ready for `Transport::send`.
pub(crate) struct FinishedFrame {
    pub lane: Lane,
    pub len: usize,
    number: u32,
    /// Whether it has only control records, and so takes no credit and gets no ACK.
    is_pure_ack: bool,
}

impl Connection {
    #[inline]
    pub fn send_queue_mut(&mut self) -> &mut SendQueue {
        &mut self.send_queue
    }

    pub fn get_largest_frame_bytes(&self) -> usize {
        self.send_window.get_largest_frame_bytes()
    }

    #[inline]
    pub fn has_bulk_work(&self) -> bool {
        self.bulk_target.is_active() || self.bulk_source.has_queued_writes()
    }

    /// Grants chunks and posts writes. While `has_unclosed_predecessor` nothing is granted, because
    /// a write of an earlier connection could overwrite a later one.
    pub fn post_bulk_transfers(
        &mut self,
        has_unclosed_predecessor: bool,
        transport: &mut dyn Transport,
        jobs: &mut JobTable,
        ports: &mut PortTable,
        context: &mut Context,
    ) -> SendStatus {
        self.bulk_target.revoke_rejected_grants(self.id, transport, ports, context);
        let mut io = BulkIo {
            connection: self.id,
            max_chunk_bytes: self.max_chunk_bytes,
            chunk_bytes: self.congestion.get_chunk_bytes(self.max_chunk_bytes),
            window_scale: self.congestion.get_scale().bulk,
            transport,
            jobs,
            ports,
            context,
        };
        let is_target_blocked = self.is_open()
            && !has_unclosed_predecessor
            && self.bulk_target.grant_chunks(&mut io) == SendStatus::Blocked;
        let source_status = self.bulk_source.post_writes(&mut io);
        self.apply_bulk_events(context);
        if is_target_blocked { SendStatus::Blocked } else { source_status }
    }

    /// Applies the events of the bulk source and target. Returns whether a record was queued.
    pub(super) fn apply_bulk_events(&mut self, context: &mut Context) -> bool {
        let mut has_record = false;
        while let Some(event) =
            self.bulk_target.pop_event().or_else(|| self.bulk_source.pop_event())
        {
            match event {
                BulkEvent::Record(record) => {
                    self.send_queue.push_record(record);
                    has_record = true;
                }
                BulkEvent::ChunkGranted(job) => self.record_sender(job, context.now()),
                BulkEvent::WritePosted(job, len) => {
                    self.record_sender(job, context.now());
                    self.activity.counts.bulk_sent.add(1, len);
                    // Writes are posted at the rate at which earlier ones are acknowledged.
                    self.congestion.record_delivered_chunk(len as u64, context.now());
                }
                BulkEvent::Throttled(deadline) => self.throttle_until(deadline, context),
            }
        }
        has_record
    }

    /// Has the connection scheduled again at `deadline`, when a job's rate cap allows it to send.
    pub fn throttle_until(&mut self, deadline: Instant, context: &mut Context) {
        if self.scheduling.unthrottle_at.is_none_or(|current| deadline < current) {
            self.scheduling.unthrottle_at = Some(deadline);
            context.set_timer(deadline, Timer::Unthrottle(self.id));
        }
    }

    #[inline]
    pub fn record_sender(&mut self, job: JobKey, now: Instant) {
        self.congestion.record_sender(job, now);
    }

    #[inline]
    pub fn record_delivered_messages(&mut self, count: u32, bytes: u32, now: Instant) {
        self.congestion.record_delivered_messages(count, bytes, now);
    }

    pub fn set_bulk_lane_count(&mut self, count: usize) {
        self.congestion.set_bulk_lane_count(count);
    }

    #[inline]
    pub fn get_window_scale(&self) -> WindowScale {
        self.congestion.get_scale()
    }

    /// The last two jobs that sent, and when they did.
    pub fn iter_last_senders(&self) -> impl Iterator<Item = (JobKey, Instant)> {
        self.congestion.iter_last_senders()
    }

    /// Records that the frame being built carries `batch`.
    #[inline]
    pub fn record_batch(&mut self, batch: SentBatch) {
        self.send_window.add_batch(batch);
    }

    /// Returns the limits of the next frame, or `None` if no frame can or need be sent.
    #[inline]
    pub fn plan_frame(
        &mut self,
        get_unsent_bytes: impl FnOnce(FlowKey) -> usize,
        sender_count: u32,
        transport: &dyn Transport,
        now: Instant,
    ) -> Option<FramePlan> {
        let is_required = self.ack.is_frame_due() || self.send_queue.has_control_records();
        let has_data = self.is_open() && self.send_queue.has_data();
        let window_space =
            self.congestion.window_bytes().saturating_sub(self.send_window.bytes_in_flight());
        let capacity = (has_data && window_space > 0)
            .then(|| self.send_window.get_frame_capacity(now))
            .flatten();
        if has_data && capacity.is_none() {
            self.wait_for_ack(window_space > 0);
        }
        if capacity.is_none() && !is_required {
            return None;
        }
        let lane_count = self.send_window.lane_count();
        let credits =
            self.credit_grant.refresh_credits(self.id, lane_count, sender_count, transport, now);
        let buffer_bytes = match capacity {
            Some(capacity) => capacity.min(self.send_queue.estimate_frame_bytes(get_unsent_bytes)),
            None => self.send_window.get_smallest_frame_bytes(),
        };
        let window_space = capacity.map(|_| window_space);
        Some(FramePlan { buffer_bytes, window_space, is_required, credits })
    }

    /// Handles a frame into which nothing fitted: the next item needs a lane that has no credit.
    pub fn handle_empty_frame(&mut self) {
        if self.send_queue.has_data() && self.send_window.bytes_in_flight() > 0 {
            self.wait_for_ack(self.scheduling.unthrottle_at.is_none());
        }
    }

    fn wait_for_ack(&mut self, is_out_of_credits: bool) {
        if !std::mem::replace(&mut self.scheduling.is_waiting_for_ack, true) && is_out_of_credits {
            self.activity.counts.credit_stalls += 1;
        }
    }

    /// Writes the header of `frame`, whose first `control_len` bytes need no credit.
    #[inline]
    pub fn finish_frame(
        &mut self,
        frame: &mut FrameBuilder<'_>,
        plan: &FramePlan,
        control_len: usize,
        is_urgent: bool,
    ) -> FinishedFrame {
        let (window, len) = (&mut self.send_window, frame.len());
        debug_assert!(len > FRAME_HEADER_BYTES || plan.is_required);
        let is_pure_ack = len == control_len && len <= window.get_smallest_frame_bytes();
        let lane = if is_pure_ack { Lane(0) } else { window.select_lane(len) };
        let is_window_filling = !is_pure_ack
            && (window.is_low_on_credits(lane)
                || window.bytes_in_flight() + len >= self.congestion.window_bytes() / 2);
        let is_urgent = self.ack.record_sent_frame() || is_urgent || is_window_filling;
        let number = window.allocate_frame_number();
        frame.write_header(&FrameHeader {
            number,
            acknowledged: self.send_queue.get_ack_limit().unwrap_or(self.reorder.next_number()),
            epoch: self.epoch() as u32,
            flags: if is_pure_ack { 0 } else { FrameHeader::ACK_REQUESTED }
                | if is_urgent { FrameHeader::URGENT } else { 0 },
            window_scale: self.congestion.get_scale().messages.into(),
            credits: plan.credits,
        });
        FinishedFrame { lane, len, number, is_pure_ack }
    }

    #[inline]
    pub fn record_sent_frame(
        &mut self,
        frame: &FinishedFrame,
        route: Route,
        context: &mut Context,
    ) {
        self.activity.counts.frames_sent[route as usize].add(1, frame.len);
        if frame.is_pure_ack {
            self.activity.counts.pure_ack_frames += 1;
        } else {
            let credit_lane = (route != Route::EagerRdma).then_some(frame.lane);
            self.send_window.add_frame(frame.number, frame.len, credit_lane, context.now());
            self.activity.used_at = context.now();
            context.mark_progress();
        }
    }
}
