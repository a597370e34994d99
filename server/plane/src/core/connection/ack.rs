//! When a connection must send a frame to acknowledge or to probe, even if it has no data.

use std::time::{Duration, Instant};

use crate::core::common::context::Context;
use crate::core::common::timers::Timer;
use crate::transport::ConnectionId;

/// An ACK waits for an outgoing frame for one RTT, clamped to these bounds.
const MIN_ACK_DELAY: Duration = Duration::from_micros(200);
const MAX_ACK_DELAY: Duration = Duration::from_millis(1);

pub(crate) struct AckState {
    /// The arrival time of the oldest unacknowledged frame.
    pending_since: Option<Instant>,
    has_timer: bool,
    is_frame_due: bool,
    /// Whether the next frame must request an immediate ACK.
    is_probe_due: bool,
}

impl AckState {
    /// The first frame is due at once: it gives the peer its credits and shows that the lanes work.
    pub fn new() -> Self {
        Self { pending_since: None, has_timer: false, is_frame_due: true, is_probe_due: false }
    }

    #[inline]
    pub fn is_frame_due(&self) -> bool {
        self.is_frame_due
    }

    #[inline]
    pub fn request_frame(&mut self) {
        self.is_frame_due = true;
    }

    pub fn request_probe(&mut self) {
        (self.is_frame_due, self.is_probe_due) = (true, true);
    }

    /// Ensures that a frame is sent within the ACK delay for `min_rtt`.
    #[inline]
    pub fn schedule_ack(&mut self, id: ConnectionId, min_rtt: Duration, context: &mut Context) {
        let pending_since = *self.pending_since.get_or_insert(context.now());
        if !std::mem::replace(&mut self.has_timer, true) {
            context.set_timer(pending_since + compute_ack_delay(min_rtt), Timer::DelayedAck(id));
        }
    }

    /// Returns whether the ACK delay has expired, so that a frame is due.
    pub fn handle_timer(
        &mut self,
        id: ConnectionId,
        min_rtt: Duration,
        context: &mut Context,
    ) -> bool {
        self.has_timer = false;
        let Some(pending_since) = self.pending_since else { return false };
        let has_expired = context.now() >= pending_since + compute_ack_delay(min_rtt);
        if has_expired {
            self.request_frame();
        } else {
            self.schedule_ack(id, min_rtt, context);
        }
        has_expired
    }

    /// Records that a frame is being sent. Returns whether it is a probe.
    #[inline]
    pub fn record_sent_frame(&mut self) -> bool {
        (self.is_frame_due, self.pending_since) = (false, None);
        std::mem::take(&mut self.is_probe_due)
    }
}

fn compute_ack_delay(min_rtt: Duration) -> Duration {
    min_rtt.clamp(MIN_ACK_DELAY, MAX_ACK_DELAY)
}
