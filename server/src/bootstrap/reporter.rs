//! [`BootstrapReporter`] reports this node's ranks to a job's root, in batches, until the job ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout, timeout_at};
use tonic::{Code, Status};
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::address::Address;
use trunkline_proto::grpc::{BootstrapStatus, NodeRanks, NodeReport, RankFailure};
use trunkline_proto::ids::EndpointNumber;

use super::coordinator::BootstrapCoordinator;
use crate::connection::{ConnectionManager, DialClass, Dialer, RetryBackoff, is_lookup_failure};
use crate::job::{Job, RankState};
use crate::node::NodeContext;
use crate::rank_set::{encode_ranks, get_first_rank};

/// A batch ends when no rank has joined for the batch delay. The delay doubles with each report,
/// so that a slow start costs few connections.
const INITIAL_BATCH_DELAY: Duration = Duration::from_millis(1);
const MAX_BATCH_DELAY: Duration = Duration::from_millis(128);
const MAX_BATCH_DURATION: Duration = Duration::from_secs(2);
/// The timeout of a report whose deadline is closer than this, or has passed.
const MIN_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// The heartbeat period is half of the job's age, from this up to a quarter of `link_timeout`.
const INITIAL_HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// A starting job fails when its root's name has not resolved for this long, in this many tries.
const ROOT_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_ROOT_LOOKUPS: u32 = 3;

pub(crate) struct BootstrapReporter {
    node: Arc<NodeContext>,
    dialer: Arc<Dialer>,
    connections: Arc<ConnectionManager>,
    /// Receives the reports of jobs whose root is this node.
    local_coordinator: Arc<BootstrapCoordinator>,
}

impl BootstrapReporter {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        dialer: Arc<Dialer>,
        connections: Arc<ConnectionManager>,
        local_coordinator: Arc<BootstrapCoordinator>,
    ) -> Self {
        Self { node, dialer, connections, local_coordinator }
    }

    pub(crate) fn start_reporting(self: &Arc<Self>, job: Arc<Job>) {
        let reporter = self.clone();
        tokio::spawn(async move {
            if let Some(ranked) = &job.spec().ranked {
                reporter.run_report_loop(&job, &ranked.root).await;
            }
            job.finish_reporting();
        });
    }

    /// Records the contacts that the root sent, and connects to them if `job` has `preconnect`.
    pub(crate) fn handle_placement(&self, job: Arc<Job>, remote_nodes: Vec<Address>) {
        for address in &remote_nodes {
            self.dialer.record_contact(address.id().node, address.contact());
        }
        if job.spec().needs_preconnect() {
            let connections = self.connections.clone();
            tokio::spawn(async move {
                job.finish_preconnect(connections.preconnect_nodes(&remote_nodes).await)
            });
        }
    }

    async fn run_report_loop(&self, job: &Arc<Job>, root: &str) {
        let (join_timeout, link_timeout) = {
            let config = self.node.config();
            (config.join_timeout, config.link_timeout)
        };
        let join_deadline = job.start_time() + join_timeout;
        let (mut last_reply_time, mut backoff) = (Instant::now(), RetryBackoff::default());
        let (mut batch_delay, mut failed_lookup_count) = (INITIAL_BATCH_DELAY, 0);
        while !has_state_to_report(job) {
            job.report_needed().notified().await;
        }
        loop {
            if !root.is_empty() {
                wait_for_batch(job, batch_delay).await;
                batch_delay = MAX_BATCH_DELAY.min(2 * batch_delay);
            }
            let Some(report) = self.build_report(job, link_timeout, join_deadline) else { return };
            let is_final_report = report.has_ended;
            let deadline =
                if is_bootstrapping(job) { join_deadline } else { last_reply_time + link_timeout };
            let report_timeout =
                deadline.saturating_duration_since(Instant::now()).max(MIN_REPORT_TIMEOUT);
            let result = timeout(report_timeout, self.send_report(job, root, report)).await;
            let build_timeout_error =
                |_| Status::unavailable(format!("no answer within {report_timeout:.1?}"));
            let delay = match result.map_err(build_timeout_error).and_then(|reply| reply) {
                Ok(_) if is_final_report => return,
                Ok(status) => {
                    (last_reply_time, backoff) = (Instant::now(), RetryBackoff::default());
                    failed_lookup_count = 0;
                    job.set_report_error(None);
                    job.apply_bootstrap_status(status);
                    (job.start_time().elapsed() / 2)
                        .max(INITIAL_HEARTBEAT_PERIOD)
                        .min(link_timeout / 4)
                }
                Err(error) => {
                    failed_lookup_count += u32::from(is_lookup_failure(&error));
                    let is_root_unknown = is_bootstrapping(job)
                        && failed_lookup_count >= MIN_ROOT_LOOKUPS
                        && last_reply_time.elapsed() >= ROOT_LOOKUP_TIMEOUT;
                    let is_overdue = is_root_unknown || Instant::now() >= deadline;
                    match self.handle_report_error(job, root, &error, is_overdue) {
                        RetryDecision::Retry => backoff.next_delay().min(link_timeout / 8),
                        RetryDecision::Stop => return,
                    }
                }
            };
            let next_time = Instant::now() + delay;
            let next_time =
                if is_bootstrapping(job) { next_time.min(join_deadline) } else { next_time };
            let _ = timeout_at(next_time.into(), job.report_needed().notified()).await;
        }
    }

    /// This node's state, unless it never had a rank.
    fn build_report(
        &self,
        job: &Job,
        link_timeout: Duration,
        join_deadline: Instant,
    ) -> Option<NodeReport> {
        let state = job.lock_state();
        let mut local_ranks = state.ranks().get_local_ranks();
        if state.ranks().is_placed() && local_ranks.is_empty() {
            // They all ended before a restart. The root has them, and ignores this placeholder.
            local_ranks.insert(0..1);
        }
        let first_rank = EndpointNumber(get_first_rank(&local_ranks)?);
        let address = self.node.identity().build_address(job.instance(), first_rank);
        Some(NodeReport {
            format_version: FORMAT_VERSION.into(),
            uid: job.key().uid,
            job: job.key().name.clone(),
            size: job.spec().get_kind().rank_count(),
            node_ranks: Some(NodeRanks {
                address: address.to_bytes().into(),
                ranks: encode_ranks(&local_ranks),
            }),
            host: self.node.host().into(),
            link_timeout_ms: link_timeout.as_millis() as u64,
            is_placed: state.ranks().is_placed(),
            is_overdue: Instant::now() >= join_deadline,
            first_failure: state.ranks().local_failure().cloned(),
            has_ended: state.is_closed(),
        })
    }

    async fn send_report(
        &self,
        job: &Job,
        root: &str,
        report: NodeReport,
    ) -> Result<BootstrapStatus, Status> {
        let class = match job.lock_state().ranks().report_error() {
            Some(_) => DialClass::Retry,
            None if report.is_placed => DialClass::Critical,
            None => DialClass::Normal,
        };
        match self.dialer.dial_host(root, report.uid, class).await? {
            None => self.local_coordinator.handle_report(report),
            Some(mut channel) => Ok(channel.client().report(report).await?.into_inner()),
        }
    }

    /// Records a failed report, and fails the bootstrap or the root's rank if the error is final.
    fn handle_report_error(
        &self,
        job: &Job,
        root: &str,
        error: &Status,
        is_overdue: bool,
    ) -> RetryDecision {
        let message = format!("cannot report to its root {root:?}: {}", error.message());
        job.set_report_error(Some(message.clone()));
        let state = job.lock_state();
        let (ranks, has_ended) = (state.ranks(), state.is_closed());
        // For a running job, a wrong release or a missing key may last only until a restart.
        let is_rejected = error.code() == Code::NotFound
            || error.code() == Code::FailedPrecondition && ranks.is_bootstrapping();
        let is_final = is_overdue || is_rejected;
        if ranks.is_bootstrapping() {
            let reason = match ranks.local_failure() {
                Some(RankFailure { rank, .. }) => {
                    format!("rank {rank} ended before the job started")
                }
                None if is_final || has_ended => message,
                None => return RetryDecision::Retry,
            };
            drop(state);
            job.update_ranks(|ranks| ranks.fail_bootstrap(reason));
            return RetryDecision::Stop;
        }
        let BootstrapStatus { others_ended, ref failure, root_rank, .. } = *ranks.status();
        if !is_final {
            let is_root_needed = !others_ended && failure.is_none();
            return if is_root_needed { RetryDecision::Retry } else { RetryDecision::Stop };
        }
        if has_ended {
            return RetryDecision::Stop;
        }
        // With no rank on the root's node nothing is lost, and the root may still come back.
        if root_rank.is_none() && !is_rejected {
            return RetryDecision::Retry;
        }
        drop(state);
        tracing::warn!(job = job.key().name, "{message}");
        if let Some(rank) = root_rank {
            let loss_reason = Some(format!("{} {message}", self.node.host()));
            job.update_ranks(|ranks| ranks.record_failure(RankFailure { rank, loss_reason }));
        }
        RetryDecision::Stop
    }
}

enum RetryDecision {
    Retry,
    Stop,
}

fn is_bootstrapping(job: &Job) -> bool {
    job.lock_state().ranks().is_bootstrapping()
}

fn has_state_to_report(job: &Job) -> bool {
    let state = job.lock_state();
    state.ranks().local_rank_count() > 0 || state.is_closed()
}

/// Waits until no rank has joined for `batch_delay`, or no more can.
async fn wait_for_batch(job: &Job, batch_delay: Duration) {
    let (start_time, slot_count) = (Instant::now(), job.spec().get_kind().slot_count() as usize);
    let may_grow =
        |ranks: &RankState| ranks.is_bootstrapping() && ranks.local_rank_count() < slot_count;
    let count_while_growing = || {
        let state = job.lock_state();
        may_grow(state.ranks()).then(|| state.ranks().local_rank_count())
    };
    while let Some(previous_count) =
        count_while_growing().filter(|_| start_time.elapsed() < MAX_BATCH_DURATION)
    {
        sleep(batch_delay).await;
        if count_while_growing() == Some(previous_count) {
            break;
        }
    }
    // Consumes a pending notification: the report that follows covers every change so far.
    std::pin::pin!(job.report_needed().notified()).enable();
}
