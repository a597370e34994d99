//! Keeps a trunk on TCP for a while if its RDMA connections pass their probes, but then keep failing
//! at once.

use std::time::{Duration, Instant};

/// A connection that fails within this time counts as broken at once. It exceeds the default
/// retransmission timeout.
const MIN_LIFETIME: Duration = Duration::from_secs(5);
const MAX_EARLY_FAILURES: u32 = 4;
/// How long RDMA is suspended. It doubles with each further early failure.
const MIN_SUSPENSION: Duration = Duration::from_secs(10);
const MAX_SUSPENSION: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct RdmaFailures {
    connected_at: Option<Instant>,
    early_failure_count: u32,
    /// The end of the suspension, and its reason.
    suspension: Option<(Instant, String)>,
}

impl RdmaFailures {
    pub(super) fn record_connection(&mut self, is_rdma: bool, now: Instant) {
        if self.connected_at.is_some_and(|time| now - time >= MIN_LIFETIME) {
            self.early_failure_count = 0;
        }
        self.connected_at = is_rdma.then_some(now);
    }

    pub(super) fn record_failure(&mut self, reason: &str, now: Instant) {
        let Some(connected_at) = self.connected_at.take() else { return };
        let count =
            if now - connected_at < MIN_LIFETIME { self.early_failure_count + 1 } else { 0 };
        self.early_failure_count = count;
        if let Some(excess_count) = count.checked_sub(MAX_EARLY_FAILURES) {
            let duration = MAX_SUSPENSION.min(MIN_SUSPENSION * (1 << excess_count.min(8)));
            let reason = format!("{count} RDMA connections in a row have failed at once: {reason}");
            self.suspension = Some((now + duration, reason));
        }
    }

    /// Why RDMA is not tried now, if it is not.
    pub(super) fn get_suspension(&self, now: Instant) -> Option<String> {
        self.suspension.as_ref().filter(|(end, _)| now < *end).map(|(_, reason)| reason.clone())
    }
}

#[test]
fn only_consecutive_early_failures_suspend_rdma() {
    let (mut failures, mut now) = (RdmaFailures::default(), Instant::now());
    let suspensions = [1, 1, 1, 60, 1, 1, 1, 1].map(|lifetime_seconds| {
        failures.record_connection(true, now);
        now += Duration::from_secs(lifetime_seconds);
        failures.record_failure("timeout", now);
        failures.get_suspension(now).is_some()
    });
    assert_eq!(suspensions.iter().position(|is_suspended| *is_suspended), Some(7));
    assert_eq!(failures.get_suspension(now + MIN_SUSPENSION), None);
}
