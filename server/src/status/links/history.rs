//! [`LinkHistory`] owns the counters of one trunk or rail, and their recent values.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use trunkline_proto::grpc::LinkHealth;

const BASELINE_INTERVAL: Duration = Duration::from_secs(15);
/// With [`BASELINE_INTERVAL`], the recent figures cover at most a minute.
const BASELINE_COUNT: usize = 4;
/// The figures cover less than that if a shorter period has at least this length and this many
/// packets. Otherwise the fast traffic before a fault would hide the slow traffic after it.
const MIN_PERIOD: Duration = Duration::from_secs(5);
const MIN_PACKETS: u64 = 1000;
/// Fewer retransmissions prove nothing, whatever their ratio.
const MIN_RETRANSMISSIONS: u64 = 10;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct LinkCounts {
    pub packets: u64,
    pub retransmissions: u64,
    /// Retransmissions of packets that had arrived.
    pub duplicates: u64,
    pub errors: u64,
    pub timeouts: u64,
    pub round_trips: u64,
    pub round_trip_microseconds: u64,
}

impl LinkCounts {
    pub(super) fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            packets: operation(self.packets, other.packets),
            retransmissions: operation(self.retransmissions, other.retransmissions),
            duplicates: operation(self.duplicates, other.duplicates),
            errors: operation(self.errors, other.errors),
            timeouts: operation(self.timeouts, other.timeouts),
            round_trips: operation(self.round_trips, other.round_trips),
            round_trip_microseconds: operation(
                self.round_trip_microseconds,
                other.round_trip_microseconds,
            ),
        }
    }

    fn count_losses(&self) -> u64 {
        self.retransmissions.saturating_sub(self.duplicates)
    }

    fn compute_loss_ratio(&self) -> Option<f64> {
        (self.packets > 0).then(|| (self.count_losses() as f64 / self.packets as f64).min(1.0))
    }

    /// Describes the retransmissions, if their ratio to the packets is at least `min_ratio`.
    pub(super) fn describe_loss(&self, min_ratio: f64) -> Option<String> {
        let ratio = self.compute_loss_ratio().filter(|ratio| *ratio >= min_ratio)?;
        (self.count_losses() >= MIN_RETRANSMISSIONS)
            .then(|| format!("packet loss, {:.1}% retransmitted", 100.0 * ratio))
    }
}

pub(super) struct LinkHistory {
    totals: LinkCounts,
    /// Earlier totals, oldest first. Never empty.
    baselines: VecDeque<(Instant, LinkCounts)>,
}

impl LinkHistory {
    pub(super) fn new(totals: LinkCounts, now: Instant) -> Self {
        let mut baselines = VecDeque::with_capacity(BASELINE_COUNT);
        baselines.push_back((now, totals));
        Self { totals, baselines }
    }

    pub(super) fn add_counts(&mut self, increments: LinkCounts, now: Instant) {
        self.totals = self.totals.combine(increments, u64::saturating_add);
        if self.baselines.back().is_some_and(|(time, _)| now - *time >= BASELINE_INTERVAL) {
            if self.baselines.len() == BASELINE_COUNT {
                self.baselines.pop_front();
            }
            self.baselines.push_back((now, self.totals));
        }
    }

    /// The increments over the recent period.
    pub(super) fn get_recent_counts(&self, now: Instant) -> LinkCounts {
        let subtract = |baseline: LinkCounts| self.totals.combine(baseline, u64::saturating_sub);
        let baselines = self.baselines.iter().rev().filter(|(time, _)| now - *time >= MIN_PERIOD);
        let mut periods = baselines.map(|(_, baseline)| subtract(*baseline));
        periods
            .find(|counts| counts.packets >= MIN_PACKETS)
            .unwrap_or_else(|| subtract(self.baselines[0].1))
    }

    /// The figures, with no `problem`.
    pub(super) fn build_health(&self, now: Instant) -> LinkHealth {
        let (recent, LinkCounts { packets, retransmissions, errors, timeouts, .. }) =
            (self.get_recent_counts(now), self.totals);
        LinkHealth {
            packets,
            retransmissions,
            errors,
            timeouts,
            retransmission_ratio: recent.compute_loss_ratio(),
            round_trip_seconds: (recent.round_trips > 0)
                .then(|| recent.round_trip_microseconds as f64 / 1e6 / recent.round_trips as f64),
            ..LinkHealth::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds the given counts every five seconds for `seconds`, and returns the verdict.
    fn run_traffic(
        (history, now): &mut (LinkHistory, Instant),
        seconds: u64,
        [packets, retransmissions, duplicates]: [u64; 3],
    ) -> Option<String> {
        for _ in 0..seconds / 5 {
            *now += Duration::from_secs(5);
            let counts = LinkCounts { packets, retransmissions, duplicates, ..Default::default() };
            history.add_counts(counts, *now);
        }
        history.get_recent_counts(*now).describe_loss(0.01)
    }

    fn create_link() -> (LinkHistory, Instant) {
        let now = Instant::now();
        (LinkHistory::new(LinkCounts::default(), now), now)
    }

    #[test]
    fn loss_is_reported_after_fast_traffic_and_expires() {
        let mut link = create_link();
        assert_eq!(run_traffic(&mut link, 60, [10_000_000, 5, 0]), None);
        let problem = run_traffic(&mut link, 20, [2000, 60, 0]);
        assert_eq!(problem.as_deref(), Some("packet loss, 3.0% retransmitted"));
        assert!(run_traffic(&mut link, 30, [0; 3]).is_some());
        assert_eq!(run_traffic(&mut link, 45, [0; 3]), None);
    }

    #[test]
    fn few_or_unnecessary_retransmissions_are_not_loss() {
        assert_eq!(run_traffic(&mut create_link(), 5, [20, 9, 0]), None);
        assert_eq!(run_traffic(&mut create_link(), 5, [2000, 100, 95]), None);
    }
}
