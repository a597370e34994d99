//! Progress deadlines for a trunk whose connections carry keepalives, but not its data.
//!
//! A stalled frame lane makes its connection silent, and a stalled bulk lane times out. In both
//! cases the connection is replaced. Data that stays undelivered for `link_timeout` over such
//! connections is reported as lost.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use trunkline_proto::ids::SequenceNumber;

use crate::core::common::event::WritePair;
use crate::core::common::keys::FlowKey;

/// The data that was in flight when connections were dropped, and has not progressed since.
#[derive(Default)]
pub(crate) struct StallTracker {
    /// Each flow's first unacknowledged message, and the first drop that found it in flight.
    flows: FxHashMap<FlowKey, (SequenceNumber, Instant)>,
    /// For each source and reader, the first drop that found one of their writes in flight.
    writes: FxHashMap<WritePair, Instant>,
    /// The number of drops that found any write in flight.
    bulk_drop_count: u32,
    /// The first of the consecutive drops of connections on which no frame was acknowledged.
    frames_stalled_since: Option<Instant>,
}

impl StallTracker {
    /// Records a drop with `message` of `flow` in flight. Returns how long it has been stalled.
    pub fn record_flow(
        &mut self,
        flow: FlowKey,
        message: SequenceNumber,
        now: Instant,
    ) -> Duration {
        let (stalled_message, stall_start) = self.flows.entry(flow).or_insert((message, now));
        if *stalled_message != message {
            (*stalled_message, *stall_start) = (message, now);
        }
        now - *stall_start
    }

    /// Clears the record of a flow that has ended, or whose data has reached the peer's engine.
    pub fn clear_flow(&mut self, flow: FlowKey) {
        self.flows.remove(&flow);
    }

    /// Records a drop. Returns true, and restarts the measurement, if every drop for longer than
    /// `timeout` had `is_stalled`.
    pub fn record_frames(&mut self, is_stalled: bool, now: Instant, timeout: Duration) -> bool {
        self.frames_stalled_since = is_stalled.then(|| self.frames_stalled_since.unwrap_or(now));
        self.frames_stalled_since.take_if(|stall_start| now - *stall_start > timeout).is_some()
    }

    /// Records a drop with writes of `pairs` in flight. Returns the pairs that have been stalled,
    /// with no write acknowledged on the trunk, for longer than `timeout`.
    pub fn record_writes(
        &mut self,
        pairs: &[WritePair],
        now: Instant,
        timeout: Duration,
    ) -> Vec<WritePair> {
        self.bulk_drop_count += u32::from(!pairs.is_empty());
        let mut expired_pairs = pairs.to_vec();
        expired_pairs.retain(|&pair| now - *self.writes.entry(pair).or_insert(now) > timeout);
        self.writes.retain(|pair, _| !expired_pairs.contains(pair));
        expired_pairs
    }

    #[inline]
    pub fn clear_writes(&mut self) {
        if std::mem::take(&mut self.bulk_drop_count) > 0 {
            self.writes = FxHashMap::default();
        }
    }

    /// The factor on the next connection's bulk timeout. It doubles with each drop, so that a path
    /// which is only slow gets enough time for one chunk.
    pub fn get_bulk_timeout_factor(&self) -> u32 {
        1 << self.bulk_drop_count.min(3)
    }
}
