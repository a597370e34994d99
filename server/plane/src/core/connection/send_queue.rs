//! Everything that waits for space in a connection's frames, in order of priority: control records,
//! other records, the rest of an oversized batch, and the flows and operations of jobs.

use std::collections::VecDeque;
use std::time::Instant;

use trunkline_proto::wire::{FRAME_HEADER_BYTES, Record};

use super::frame::{FrameBuilder, OversizedBatch};
use super::send_window::SentBatch;
use crate::core::common::keys::{FlowKey, GatherKey, JobKey, OperationKey};
use crate::core::job::Scheduler;

#[derive(Clone, Copy)]
pub(crate) enum SendItem {
    Flow(FlowKey),
    Operation(OperationKey),
    /// The requests of a packed transfer.
    Packed(OperationKey),
    /// The reply to a `Record::Gather`.
    Gather(GatherKey),
}

pub(crate) type FrameScheduler = Scheduler<SendItem, 4096>;

pub(crate) struct SendQueue {
    /// Records that need no credit, each with the first frame whose ACK must not precede it.
    control_records: VecDeque<(u32, Record)>,
    records: VecDeque<Record>,
    oversized: Option<OversizedBatch>,
    scheduler: FrameScheduler,
    /// The flow whose queueing delay is being measured, and the time at which it was queued.
    delay_sample: Option<(FlowKey, Instant)>,
}

impl SendQueue {
    pub fn new(is_fair: bool) -> Self {
        Self {
            control_records: VecDeque::new(),
            records: VecDeque::new(),
            oversized: None,
            scheduler: Scheduler::new(is_fair),
            delay_sample: None,
        }
    }

    #[inline]
    pub fn has_control_records(&self) -> bool {
        !self.control_records.is_empty()
    }

    /// Whether anything is queued that needs a credit.
    #[inline]
    pub fn has_data(&self) -> bool {
        !self.scheduler.is_empty() || !self.records.is_empty() || self.oversized.is_some()
    }

    #[inline]
    pub fn record_count(&self) -> usize {
        self.control_records.len() + self.records.len()
    }

    pub fn memory_bytes(&self) -> usize {
        (self.control_records.capacity() + self.records.capacity()) * size_of::<Record>()
    }

    #[inline]
    pub fn scheduler_mut(&mut self) -> &mut FrameScheduler {
        &mut self.scheduler
    }

    pub fn push_control_record(&mut self, ack_limit: u32, record: Record) {
        self.control_records.push_back((ack_limit, record));
    }

    pub fn push_record(&mut self, record: Record) {
        self.records.push_back(record);
    }

    #[inline]
    pub fn push_item(&mut self, job: JobKey, item: SendItem, now: Instant) {
        self.scheduler.push(job, item);
        if let SendItem::Flow(flow) = item {
            self.delay_sample.get_or_insert((flow, now));
        }
    }

    pub fn set_oversized_batch(&mut self, oversized: OversizedBatch) {
        self.oversized = Some(oversized);
    }

    #[inline]
    pub fn has_oversized_batch(&self) -> bool {
        self.oversized.is_some()
    }

    /// Returns the time at which `flow` was queued, if it is the sampled flow.
    #[inline]
    pub fn take_delay_sample(&mut self, flow: FlowKey) -> Option<Instant> {
        self.delay_sample.take_if(|(sampled, _)| *sampled == flow).map(|(_, queued_at)| queued_at)
    }

    /// The highest cumulative ACK that does not precede a queued control record.
    #[inline]
    pub fn get_ack_limit(&self) -> Option<u32> {
        self.control_records.front().map(|(limit, _)| *limit)
    }

    /// An upper bound of the next frame's size, which is tight if at most one item is queued.
    #[inline]
    pub fn estimate_frame_bytes(&self, get_unsent_bytes: impl FnOnce(FlowKey) -> usize) -> usize {
        let unsent_bytes = match self.scheduler.get_single_item() {
            _ if self.oversized.is_some() || self.scheduler.len() > 1 => return usize::MAX,
            Some(SendItem::Flow(flow)) => get_unsent_bytes(flow),
            Some(SendItem::Packed(_) | SendItem::Gather(_)) => return usize::MAX,
            _ => 0,
        };
        let record_count = self.record_count() + self.scheduler.len();
        FRAME_HEADER_BYTES
            + record_count * Record::OPEN_BYTES
            + 2 * Record::BATCH_BYTES
            + unsent_bytes
    }

    #[inline]
    pub fn pack_control_records(&mut self, frame: &mut FrameBuilder<'_>) {
        while self.control_records.front().is_some_and(|(_, record)| frame.add_record(record)) {
            self.control_records.pop_front();
        }
    }

    #[inline]
    pub fn pack_records(&mut self, frame: &mut FrameBuilder<'_>) {
        while self.records.front().is_some_and(|record| frame.add_record(record)) {
            self.records.pop_front();
        }
    }

    /// Packs the next fragment of the oversized batch. Returns the batch after its last fragment.
    pub fn pack_fragment(&mut self, frame: &mut FrameBuilder<'_>) -> Option<SentBatch> {
        let batch = frame.add_fragment(self.oversized.as_mut()?)?;
        self.oversized = None;
        Some(batch)
    }
}
