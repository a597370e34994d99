//! What an endpoint knows about the ends of its peers and of its job.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use trunkline_proto::ids::EndpointNumber;
use trunkline_proto::shm::{Ending, JobHeader, JobKind, Segment, Shared};

use crate::session::Session;
use crate::{Departure, Error, Peer, Result, clock};

/// How long after a rank's death its ranked job fails. A rank that exits without closing has often
/// done its part, and the others should be able to finish their current step.
const JOB_FAILURE_DELAY: Duration = Duration::from_secs(1);

/// Changes whenever a receive that has no message may have a new reason to fail, or must record
/// again whom it waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Epoch {
    event_count: u64,
    is_alone: bool,
}

/// The state of a ranked job, as it was before the receive queues were drained.
pub(super) struct JobSnapshot {
    /// The death that has failed the job.
    pub(super) failure: Option<Arc<Departure>>,
    /// Whether every other rank has ended.
    pub(super) is_alone: bool,
}

pub(super) struct DepartureTracker {
    segment: Arc<Segment>,
    job_header: Shared<JobHeader>,
    own_number: EndpointNumber,
    /// Counts checks, the endpoint's failure and the deadlock probes that it sends.
    event_count: u64,
    /// The job header's change count at the last check.
    checked_change_count: u32,
    is_check_requested: bool,
    /// In an open job, the departures that the program has not collected.
    unreported_departures: VecDeque<Departure>,
    /// In a ranked job, the first death, and when it fails the job.
    first_death: Option<(Arc<Departure>, Instant)>,
    applied_snapshot: JobSnapshot,
    /// The first departure since the last flush that lost unacknowledged messages.
    message_loss: Option<Error>,
}

impl DepartureTracker {
    pub(super) fn new(session: &Session) -> Self {
        Self {
            segment: session.segment().clone(),
            job_header: session.job_header().clone(),
            own_number: session.address().id().number,
            event_count: 0,
            checked_change_count: 0,
            is_check_requested: true,
            unreported_departures: VecDeque::new(),
            first_death: None,
            applied_snapshot: JobSnapshot { failure: None, is_alone: false },
            message_loss: None,
        }
    }

    #[inline]
    pub(super) fn is_check_due(&self) -> bool {
        self.job_header.change_count() != self.checked_change_count || self.is_check_requested
    }

    /// Call this before reading any peer's liveness, so that a later change causes another check.
    pub(super) fn start_check(&mut self) {
        (self.checked_change_count, self.is_check_requested) =
            (self.job_header.change_count(), false);
        self.advance_epoch();
    }

    pub(super) fn read_job_snapshot(&mut self) -> JobSnapshot {
        if let Some(rank) = self.job_header.first_failed_rank() {
            let (ending, reason) = match self.job_header.get_loss_reason() {
                Some(reason) => (Ending::Lost, reason),
                None => (Ending::Died, String::new()),
            };
            let departure = Departure::new(Peer(rank.0), ending, format!("rank {rank}"), reason);
            self.record_death(&Arc::new(departure));
        }
        let mut active_ranks =
            self.segment.used_members().iter().filter_map(|member| member.get_active_endpoint());
        let is_alone = matches!(self.segment.job_kind(), JobKind::Ranked(2..))
            && self.job_header.others_ended()
            && active_ranks.all(|rank| rank == self.own_number);
        JobSnapshot { failure: self.get_expired_death().cloned(), is_alone }
    }

    /// Call this once all messages that were sent before `snapshot` have been read.
    pub(super) fn apply_job_snapshot(&mut self, snapshot: JobSnapshot) {
        self.applied_snapshot = snapshot;
    }

    fn get_expired_death(&self) -> Option<&Arc<Departure>> {
        let (departure, deadline) = self.first_death.as_ref()?;
        (clock::now() >= *deadline).then_some(departure)
    }

    /// Requests a check if a death has failed the job since the last one.
    pub(super) fn check_failure_deadline(&mut self) {
        self.is_check_requested |=
            self.applied_snapshot.failure.is_none() && self.get_expired_death().is_some();
    }

    /// When the first death fails the job, unless it did so more than `max_age` ago.
    pub(super) fn get_failure_deadline(&self, max_age: Duration) -> Option<Instant> {
        let deadline = self.first_death.as_ref()?.1;
        (self.applied_snapshot.failure.is_none() || clock::elapsed_since(deadline) < max_age)
            .then_some(deadline)
    }

    /// In a failed job, requests the check that fails a new receive from any source.
    #[inline]
    pub(super) fn record_wildcard_receive(&mut self) {
        self.is_check_requested |= self.applied_snapshot.failure.is_some();
    }

    /// Like [`check_job`](Self::check_job), unless messages may have arrived since the last check.
    pub(super) fn check_wildcard_probe(&self) -> Result<()> {
        if self.is_check_requested { Ok(()) } else { self.check_job() }
    }

    #[inline]
    pub(super) fn check_job(&self) -> Result<()> {
        self.applied_snapshot
            .failure
            .clone()
            .map_or(Ok(()), |departure| Err(Error::Gone(departure)))
    }

    #[inline]
    pub(super) fn is_alone(&self) -> bool {
        self.applied_snapshot.is_alone
    }

    pub(super) fn advance_epoch(&mut self) {
        self.event_count += 1;
    }

    pub(super) fn get_epoch(&self, is_alone: bool) -> Epoch {
        Epoch { event_count: self.event_count, is_alone }
    }

    pub(super) fn record_departure(&mut self, departure: &Arc<Departure>) {
        if self.segment.job_kind() == JobKind::Open {
            self.unreported_departures.push_back(Departure::clone(departure));
        } else if departure.ending != Ending::Left {
            self.record_death(departure);
        }
    }

    pub(super) fn record_death(&mut self, departure: &Arc<Departure>) {
        if self.segment.job_kind() != JobKind::Open {
            self.first_death.get_or_insert((departure.clone(), clock::now() + JOB_FAILURE_DELAY));
        }
    }

    pub(super) fn get_first_death(&self) -> Option<Error> {
        self.first_death.as_ref().map(|(departure, _)| Error::Gone(departure.clone()))
    }

    pub(super) fn record_message_loss(&mut self, error: &Error) {
        self.message_loss.get_or_insert_with(|| error.clone());
    }

    pub(super) fn take_message_loss(&mut self) -> Result<()> {
        self.message_loss.take().map_or(Ok(()), Err)
    }

    pub(super) fn has_unreported_departures(&self) -> bool {
        !self.unreported_departures.is_empty()
    }

    pub(super) fn pop_unreported_departure(&mut self) -> Option<Departure> {
        self.unreported_departures.pop_front()
    }

    pub(super) fn forget_peer(&mut self, peer: Peer) {
        self.unreported_departures.retain(|departure| departure.peer != peer);
    }
}
