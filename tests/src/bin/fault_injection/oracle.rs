//! Decides whether a run met the guarantees of `docs/reliability.md`.
//!
//! Workers verify bytes, order and the results of atomics themselves. This checks what needs the
//! faults or several histories: that everything ended, and that each error has a cause and is true.
//! No rule depends on how fast the machine is: a short `link_timeout` may always expire, and
//! the other timeouts are compared with the faults' durations as they were measured.

use std::collections::HashSet;
use std::time::Duration;

use crate::history::{Cause, Event, Failure, Operation, Record, list_pending_operations};
use crate::plan::{JobKind, JobPlan, Plan, Settings};
use crate::runner::{FINISH_TIMEOUT, JobOutcome, Outcome};

/// What an MPI rank prints before it aborts at a wrong result.
const MPI_WRONG_RESULT: &str = "wrong result";

pub fn find_violations(plan: &Plan, outcome: &Outcome) -> Vec<String> {
    let mut violations = Vec::new();
    for (index, node) in outcome.nodes.iter().enumerate() {
        if node.has_crashed || node.log.contains("panicked") {
            violations.push(format!("node {index}: its service crashed"));
        }
    }
    for (index, (job_plan, job)) in plan.jobs.iter().zip(&outcome.jobs).enumerate() {
        let oracle = JobOracle { plan, outcome, job_plan, job };
        let new_violations = match job_plan.kind {
            JobKind::Mpi(_) => oracle.check_mpi_job().into_iter().collect(),
            _ => oracle.check_workers(),
        };
        violations.extend(new_violations.into_iter().map(|text| format!("job {index}: {text}")));
    }
    violations
}

struct JobOracle<'a> {
    plan: &'a Plan,
    outcome: &'a Outcome,
    job_plan: &'a JobPlan,
    job: &'a JobOutcome,
}

/// What happened to the job.
impl JobOracle<'_> {
    fn list_ranks(&self) -> std::ops::Range<usize> {
        0..self.job_plan.nodes.len()
    }

    fn get_history(&self, rank: usize) -> &[Record] {
        &self.job.processes[rank].history
    }

    fn has_event(&self, rank: usize, predicate: impl Fn(&Event) -> bool) -> bool {
        self.get_history(rank).iter().any(|record| predicate(&record.event))
    }

    /// Whether the `link_timeout` or `join_timeout` of its node may expire.
    fn may_time_out(&self, rank: usize) -> bool {
        self.outcome.has_overrun()
            || self
                .plan
                .list_settings(self.job_plan.nodes[rank])
                .any(Settings::has_short_link_timeout)
    }

    /// Whether either rank's node may declare the other's lost.
    fn may_lose(&self, rank: usize, peer: usize) -> bool {
        self.job_plan.nodes[rank] != self.job_plan.nodes[peer]
            && (self.may_time_out(rank) || self.may_time_out(peer))
    }

    /// Whether `rank` can have found its service absent at two times, before `time`, that are a
    /// `restart_timeout` apart.
    fn may_lose_service(&self, rank: usize, time: Duration) -> bool {
        let node = self.job_plan.nodes[rank];
        let timeouts = self.plan.list_settings(node).map(|settings| settings.restart_timeout);
        let outages = &self.outcome.nodes[node].outages;
        let Some(last) = outages.iter().rfind(|outage| outage.start < time) else { return false };
        timeouts.min().is_some_and(|timeout| last.end.min(time) - outages[0].start >= timeout)
    }

    fn was_killed_before(&self, rank: usize, time: Duration) -> bool {
        self.job.kill_times.get(&rank).is_some_and(|kill_time| *kill_time < time)
    }

    /// Whether `rank` was killed before `time`, or its endpoint failed, which it may notice later.
    fn has_died(&self, rank: usize, time: Duration) -> bool {
        self.was_killed_before(rank, time)
            || self.job.processes[rank]
                .status
                .is_some_and(|status| status.code().is_some_and(|code| code != 0))
            || self.has_event(rank, |event| match event {
                Event::Failed(_, Failure { cause: Cause::ServiceLost, .. }) => true,
                Event::Failed(operation, _) => {
                    matches!(operation, Operation::Attach | Operation::Join)
                }
                event => matches!(event, Event::EndpointFailed(_)),
            })
            || self.has_started(rank, Operation::Close, time) && self.may_lose_service(rank, time)
            || self.job.kill_times.contains_key(&rank) && self.may_fail_endpoint(rank, time)
    }

    /// Whether the endpoint of `rank` can have failed before `time`. Its peers learn of that before
    /// it does, so a rank that is killed may never record it.
    fn may_fail_endpoint(&self, rank: usize, time: Duration) -> bool {
        let may_fail_collective = |other| {
            self.may_time_out(other)
                || self.may_lose_service(other, time)
                || self.was_killed_before(other, time)
        };
        self.may_lose_service(rank, time)
            || self.job_plan.has_collectives && self.list_ranks().any(may_fail_collective)
    }

    fn has_started(&self, rank: usize, operation: Operation, time: Duration) -> bool {
        let earlier_records = self.get_history(rank).iter().take_while(|record| record.time < time);
        earlier_records
            .into_iter()
            .any(|record| matches!(record.event, Event::Started(started) if started == operation))
    }

    /// Whether anything can have separated the two ranks.
    fn is_pair_disrupted(&self, rank: usize, peer: usize, time: Duration) -> bool {
        self.may_lose(rank, peer) || self.has_died(rank, time) || self.has_died(peer, time)
    }

    fn is_job_disrupted(&self, time: Duration) -> bool {
        self.list_ranks().any(|rank| self.may_time_out(rank) || self.has_died(rank, time))
    }
}

/// The rules.
impl JobOracle<'_> {
    fn check_mpi_job(&self) -> Option<String> {
        let launcher = &self.job.processes[0];
        if let Some(line) = launcher.output.lines().find(|line| line.contains(MPI_WRONG_RESULT)) {
            return Some(line.into());
        }
        let Some(status) = launcher.status else {
            return Some(format!(
                "hang: the MPI job still ran {FINISH_TIMEOUT:?} after the last step"
            ));
        };
        let is_disrupted = !self.job.kill_times.is_empty()
            || self
                .list_ranks()
                .any(|rank| self.may_time_out(rank) || self.may_lose_service(rank, Duration::MAX));
        let has_finished = status.success()
            && launcher.output.matches("finished").count() == self.list_ranks().len();
        (!has_finished && !is_disrupted)
            .then(|| format!("the MPI job failed with no cause: {status}"))
    }

    fn check_workers(&self) -> Vec<String> {
        let mut violations = Vec::new();
        for rank in self.list_ranks() {
            let new_violations = self.check_exit(rank).into_iter().chain(self.check_errors(rank));
            let new_violations = new_violations
                .chain(self.check_counters(rank))
                .chain(self.check_slots(rank))
                .chain(self.check_delivery(rank));
            violations.extend(new_violations.map(|text| format!("rank {rank}: {text}")));
        }
        violations
    }

    fn check_exit(&self, rank: usize) -> Option<String> {
        let process = &self.job.processes[rank];
        let Some(status) = process.status else {
            let pending = list_pending_operations(&process.history);
            return Some(format!(
                "hang: {FINISH_TIMEOUT:?} after the last step it waits for {pending:?}"
            ));
        };
        let was_killed = self.job.kill_times.contains_key(&rank) && status.code().is_none();
        let output = process.output.split_whitespace().collect::<Vec<_>>().join(" ");
        (!status.success() && !was_killed || output.contains("panicked"))
            .then(|| format!("{status}: {output}"))
    }

    /// Reports the first error of each cause that is untrue or has no reason.
    fn check_errors(&self, rank: usize) -> Vec<String> {
        let (mut violations, mut reported_ranks, mut endpoint_cause) =
            (Vec::new(), HashSet::new(), None);
        for Record { time, event } in self.get_history(rank) {
            let (failure, check_result) = match event {
                Event::Failed(_, failure) if endpoint_cause == Some(failure.cause) => continue,
                Event::Failed(operation, failure) => {
                    (failure, self.check_failure(rank, *operation, failure.cause, *time))
                }
                // An endpoint that has failed reports each of its peers as lost.
                Event::Departure(Failure { cause: Cause::Lost(_), .. })
                    if self.has_died(rank, *time) =>
                {
                    continue;
                }
                Event::Departure(failure) => {
                    (failure, self.check_reported_cause(rank, failure.cause, *time))
                }
                Event::EndpointFailed(failure) => {
                    endpoint_cause = Some(failure.cause);
                    (failure, self.check_endpoint_failure(rank, failure.cause, *time))
                }
                _ => continue,
            };
            if let Err(reason) = check_result
                && reported_ranks.insert(failure.cause)
            {
                let time = time.saturating_sub(self.outcome.start_time);
                violations.push(format!("{reason}: at {time:.3?}, {event:?}"));
            }
        }
        violations
    }

    /// Only the loss of its service, or a collective that cannot be finished, ends an endpoint.
    fn check_endpoint_failure(&self, rank: usize, cause: Cause, time: Duration) -> CheckResult {
        let (Cause::Left(_), true) = (cause, self.job_plan.has_collectives) else {
            return check_condition(
                cause == Cause::ServiceLost && self.may_lose_service(rank, time),
                "an endpoint failed with no cause",
            );
        };
        let is_disrupted =
            |other| self.may_time_out(other) || other != rank && self.has_died(other, time);
        check_condition(self.list_ranks().any(is_disrupted), "an endpoint failed with no cause")?;
        self.check_reported_cause(rank, cause, time)
    }

    /// Checks what `rank` was told about another rank.
    fn check_reported_cause(&self, rank: usize, cause: Cause, time: Duration) -> CheckResult {
        match cause {
            Cause::Died(peer) => {
                check_condition(self.has_died(peer, time), "a rank was falsely reported as died")
            }
            Cause::Left(peer) => check_condition(
                self.has_started(peer, Operation::Close, time) || self.has_died(peer, time),
                "a rank was falsely reported as left",
            ),
            Cause::Lost(peer) => check_condition(
                self.is_pair_disrupted(rank, peer, time),
                "a rank was lost within its timeouts",
            ),
            _ => Err("an error with no cause"),
        }
    }

    fn check_failure(
        &self,
        rank: usize,
        operation: Operation,
        cause: Cause,
        time: Duration,
    ) -> CheckResult {
        let node = &self.outcome.nodes[self.job_plan.nodes[rank]];
        let has_cause = match (operation, operation.get_peer(), cause) {
            (Operation::Attach, ..) => {
                let start = self.get_history(rank)[0].time;
                node.outages.iter().any(|outage| outage.start < time && start < outage.end)
            }
            (_, _, Cause::ServiceLost) => self.may_lose_service(rank, time),
            (Operation::Join, _, Cause::NotStarted) => self.may_fail_to_start(time),
            (Operation::Atomic { peer, .. }, _, Cause::OutcomeUnknown) => {
                self.outcome.nodes[self.job_plan.nodes[peer]].was_killed
            }
            (_, Some(peer), Cause::Revoked) => {
                self.is_pair_disrupted(rank, peer, time)
                    && (self.has_started(peer, Operation::Revoke, time)
                        || self.has_died(peer, time))
            }
            // A collective passes on what any rank has found.
            (Operation::Collective { .. }, _, Cause::Lost(_)) => self.is_job_disrupted(time),
            (Operation::Collective { .. }, ..) => {
                self.check_reported_cause(rank, cause, time)?;
                self.is_job_disrupted(time)
            }
            (_, peer, Cause::Died(named) | Cause::Left(named) | Cause::Lost(named)) => {
                self.check_reported_cause(rank, cause, time)?;
                peer.is_none_or(|peer| peer == named) && self.is_pair_disrupted(rank, named, time)
            }
            _ => false,
        };
        check_condition(has_cause, "an error with no cause")
    }

    /// A failed join is not its own cause, unlike the other ways in which a rank ends.
    fn may_fail_to_start(&self, time: Duration) -> bool {
        self.list_ranks().any(|rank| {
            self.may_time_out(rank)
                || self.was_killed_before(rank, time)
                || self.has_event(rank, |event| {
                    matches!(
                        event,
                        Event::Failed(Operation::Attach, _)
                            | Event::Failed(_, Failure { cause: Cause::ServiceLost, .. })
                    )
                })
        })
    }

    /// Only a put that fails may leave other bytes than its own in a window.
    fn check_slots(&self, rank: usize) -> Option<String> {
        self.get_history(rank).iter().find_map(|Record { event, .. }| {
            let Event::ForeignByte { origin, window, .. } = *event else { return None };
            let put = Operation::Put { peer: rank, window };
            let has_failed = self.has_event(
                origin,
                |event| matches!(event, Event::Failed(failed, _) if *failed == put),
            );
            (!has_failed).then(|| format!("wrong bytes in a window: {event:?}"))
        })
    }

    /// Each atomic was applied at most once, and exactly once if it succeeded.
    fn check_counters(&self, rank: usize) -> Option<String> {
        self.get_history(rank).iter().find_map(|record| {
            let Event::Counter { origin, window, value } = record.event else { return None };
            let (atomic, mut successes, mut attempts) = (Operation::Atomic { peer: rank, window }, 0, 0);
            for record in self.get_history(origin) {
                attempts += u64::from(matches!(record.event, Event::Started(operation) if operation == atomic));
                successes += u64::from(matches!(record.event, Event::Succeeded(operation) if operation == atomic));
            }
            (!(successes..=attempts).contains(&value)).then(|| format!(
                "wrong value of a counter: {value} in the {window:?} window, after {attempts} atomics \
                 from rank {origin} of which {successes} succeeded"
            ))
        })
    }

    /// Each message that `sender` flushed was received, even if the sender was killed afterwards.
    /// A receiver that has been told that the sender is lost is covered by the rules for its errors.
    fn check_delivery(&self, sender: usize) -> Option<String> {
        let (mut sent_messages, mut flushed_count) = (Vec::new(), 0);
        for record in self.get_history(sender) {
            match record.event {
                Event::Succeeded(Operation::Send { peer, sequence }) => {
                    sent_messages.push((peer, sequence))
                }
                Event::Succeeded(Operation::Flush | Operation::Close) => {
                    flushed_count = sent_messages.len()
                }
                Event::Failed(Operation::Flush, _) | Event::EndpointFailed(_) => break,
                _ => {}
            }
        }
        let mut received = HashSet::new();
        for receiver in self.list_ranks() {
            received.extend(self.get_history(receiver).iter().filter_map(
                |record| match record.event {
                    Event::Succeeded(Operation::Receive { peer, sequence }) if peer == sender => {
                        Some((receiver, sequence))
                    }
                    _ => None,
                },
            ));
        }
        let reports_loss = |event: &Event| {
            matches!(event, Event::Failed(_, failure) | Event::Departure(failure)
                if failure.cause == Cause::Lost(sender))
        };
        let must_receive: Vec<_> = self
            .list_ranks()
            .map(|receiver| {
                !self.has_event(receiver, reports_loss) && !self.has_died(receiver, Duration::MAX)
            })
            .collect();
        let mut flushed_messages = sent_messages[..flushed_count].iter();
        let (receiver, sequence) = flushed_messages
            .find(|message| must_receive[message.0] && !received.contains(message))?;
        Some(format!(
            "a flushed message was lost: rank {receiver} never received number {sequence}"
        ))
    }
}

type CheckResult = Result<(), &'static str>;

fn check_condition(condition: bool, violation: &'static str) -> CheckResult {
    condition.then_some(()).ok_or(violation)
}
