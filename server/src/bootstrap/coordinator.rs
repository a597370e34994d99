//! [`BootstrapCoordinator`] owns the jobs whose root is this node. It receives reports, announces
//! status changes, and times out nodes that stop reporting.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Status;
use trunkline_proto::address::Address;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::grpc::{
    AnnounceRequest, BootstrapStatus, NodeReport, NodeReportRecord, Placement,
};
use trunkline_proto::ids::JobInstance;

use super::root_state::{RootState, StatusSummary, ValidatedReport};
use crate::connection::{DialClass, Dialer, RetryBackoff};
use crate::job::JobRegistry;
use crate::journal::{Journal, Key};
use crate::node::{NodeContext, check_version};

/// After this many, the node learns the status from the reply to its next report.
const MAX_ANNOUNCE_ATTEMPTS: usize = 8;
/// How long a job's monitor sleeps when no node has a deadline.
const IDLE_CHECK_PERIOD: Duration = Duration::from_secs(3600);

/// A user id and a job name.
type UserAndName = (u32, String);

struct CoordinatedJob {
    bootstrap_id: u64,
    key: UserAndName,
    state: Mutex<RootState>,
    /// The summary that each node has received, or that is being sent to it.
    sent_summaries: Mutex<HashMap<JobInstance, StatusSummary>>,
    change_notify: Notify,
}

pub(crate) struct BootstrapCoordinator {
    node: Arc<NodeContext>,
    journal: Arc<Journal>,
    dialer: Arc<Dialer>,
    local_jobs: Arc<JobRegistry>,
    /// The jobs that still accept ranks.
    joinable_jobs: DashMap<UserAndName, Arc<CoordinatedJob>>,
    /// Each node has its own instance of a job.
    jobs_by_instance: DashMap<JobInstance, Arc<CoordinatedJob>>,
}

impl BootstrapCoordinator {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        journal: Arc<Journal>,
        dialer: Arc<Dialer>,
        local_jobs: Arc<JobRegistry>,
    ) -> Self {
        Self {
            node,
            journal,
            dialer,
            local_jobs,
            joinable_jobs: DashMap::new(),
            jobs_by_instance: DashMap::new(),
        }
    }

    fn get_job(&self, instance: JobInstance) -> Result<Arc<CoordinatedJob>, Status> {
        let job = self.jobs_by_instance.get(&instance).map(|job| job.clone());
        job.ok_or_else(|| {
            Status::not_found(format!("the root does not know the job (instance {instance})"))
        })
    }

    pub(crate) fn get_status(&self, instance: JobInstance) -> Result<BootstrapStatus, Status> {
        Ok(self.get_job(instance)?.state.lock().get_status(instance))
    }

    pub(crate) fn get_placement(&self, instance: JobInstance) -> Result<Placement, Status> {
        Ok(self.get_job(instance)?.state.lock().build_placement())
    }

    /// The hosts that have reported so far, if the job waits for more ranks.
    pub(crate) fn format_reported_nodes(&self, instance: JobInstance) -> Option<String> {
        let job = self.get_job(instance).ok()?;
        let state = job.state.lock();
        state.is_open().then(|| state.format_reported_nodes())
    }

    pub(crate) fn handle_report(
        self: &Arc<Self>,
        report: NodeReport,
    ) -> Result<BootstrapStatus, Status> {
        check_version(&report.host, report.format_version)?;
        let (host, size) = (report.host.clone(), report.size);
        let report =
            ValidatedReport::from_node_report(report, Instant::now()).ok_or_else(|| {
                Status::invalid_argument(format!(
                    "the report of {host} for a job of size {size} has a malformed address or ranks"
                ))
            })?;
        let instance = report.address.id().job;
        let job = match self.get_job(instance) {
            Err(_) if !report.node_report.is_placed => self.register_node(&report)?,
            job => job?,
        };
        let mut state = job.state.lock();
        let (previous_summary, was_open) = (state.get_summary(), state.is_open());
        state.apply_report(report);
        if !state.is_open() {
            self.remove_joinable_job(&job);
            let changed_reports = state
                .iter_reports()
                .filter(|report| was_open || report.address.id().job == instance);
            changed_reports.for_each(|report| self.write_record(&job, &state, report));
        }
        if was_open || state.get_summary() != previous_summary || state.is_finished() {
            job.change_notify.notify_one();
        }
        job.sent_summaries.lock().insert(instance, state.get_summary());
        Ok(state.get_status(instance))
    }

    /// Finds or creates the job for the first report of an instance.
    fn register_node(
        self: &Arc<Self>,
        report: &ValidatedReport,
    ) -> Result<Arc<CoordinatedJob>, Status> {
        let (id, report) = (report.address.id(), &report.node_report);
        let entry = self.joinable_jobs.entry((report.uid, report.job.clone()));
        let job = entry.or_insert_with(|| self.create_job(rand::random(), report)).clone();
        let mut state = job.state.lock();
        // A node bootstraps one job of a name at a time, so one of the two instances is stale.
        if let Some(other_instance) = state.get_instance_on(id.node) {
            if report.has_ended || report.first_failure.is_some() {
                return Err(Status::not_found(format!(
                    "a newer job has the same name, {:?}",
                    report.job
                )));
            }
            state.remove_report(other_instance);
            self.jobs_by_instance.remove(&other_instance);
        }
        drop(state);
        self.jobs_by_instance.insert(id.job, job.clone());
        Ok(job)
    }

    fn create_job(self: &Arc<Self>, bootstrap_id: u64, report: &NodeReport) -> Arc<CoordinatedJob> {
        let job = Arc::new(CoordinatedJob {
            bootstrap_id,
            key: (report.uid, report.job.clone()),
            state: Mutex::new(RootState::new(self.node.id(), report.size)),
            sent_summaries: Mutex::default(),
            change_notify: Notify::new(),
        });
        tokio::spawn(self.clone().monitor_job(job.clone()));
        job
    }

    fn remove_joinable_job(&self, job: &CoordinatedJob) {
        self.joinable_jobs
            .remove_if(&job.key, |_, joinable_job| joinable_job.bootstrap_id == job.bootstrap_id);
    }

    /// Only running jobs are journaled. The nodes of any other job report again after a restart.
    fn write_record(&self, job: &CoordinatedJob, state: &RootState, report: &ValidatedReport) {
        if state.is_running() {
            let record = NodeReportRecord {
                bootstrap_id: job.bootstrap_id,
                node_report: Some(report.node_report.clone()),
            };
            self.journal.put(Key::NodeReport(report.address.id().job), Record::NodeReport(record));
        }
    }

    pub(crate) fn restore_jobs(self: &Arc<Self>, records: Vec<NodeReportRecord>) {
        let mut jobs = HashMap::new();
        for NodeReportRecord { bootstrap_id, node_report } in records {
            let Some(report) = node_report
                .and_then(|report| ValidatedReport::from_node_report(report, Instant::now()))
            else {
                continue;
            };
            let job = jobs
                .entry(bootstrap_id)
                .or_insert_with(|| self.create_job(bootstrap_id, &report.node_report));
            self.jobs_by_instance.insert(report.address.id().job, job.clone());
            // A node that missed a change learns of it with its next report.
            job.sent_summaries.lock().insert(report.address.id().job, StatusSummary::STARTED);
            job.state.lock().restore_report(report);
        }
        // A crash while the records were written leaves a job whose start no node has seen.
        for job in jobs.into_values().filter(|job| job.state.lock().is_open()) {
            self.joinable_jobs.insert(job.key.clone(), job);
        }
    }

    async fn monitor_job(self: Arc<Self>, job: Arc<CoordinatedJob>) {
        while let Some(deadline) = self.check_job(&job) {
            let _ = tokio::time::timeout_at(deadline.into(), job.change_notify.notified()).await;
        }
        for report in job.state.lock().iter_reports() {
            self.jobs_by_instance.remove(&report.address.id().job);
            self.journal.remove(Key::NodeReport(report.address.id().job));
        }
    }

    /// Expires silent nodes and announces changes. Returns the time of the next check, or `None`
    /// once the job has finished.
    fn check_job(self: &Arc<Self>, job: &CoordinatedJob) -> Option<Instant> {
        let (mut state, now) = (job.state.lock(), Instant::now());
        let lost_instances = state.expire_silent_nodes(now);
        for report in lost_instances.into_iter().filter_map(|instance| state.get_report(instance)) {
            let NodeReport { job: name, host, link_timeout_ms, .. } = &report.node_report;
            tracing::warn!(
                job = name,
                host,
                "lost a node, which sent no report for its link_timeout of {link_timeout_ms} ms"
            );
            self.write_record(job, &state, report);
        }
        if !state.is_open() {
            self.remove_joinable_job(job);
        }
        let (summary, mut sent_summaries) = (state.get_summary(), job.sent_summaries.lock());
        for report in state.iter_reports().filter(|report| !report.node_report.has_ended) {
            if sent_summaries.insert(report.address.id().job, summary) != Some(summary) {
                tokio::spawn(self.clone().announce_status(report.address, job.key.0));
            }
        }
        (!state.is_finished()).then(|| state.get_next_deadline().unwrap_or(now + IDLE_CHECK_PERIOD))
    }

    async fn announce_status(self: Arc<Self>, destination: Address, uid: u32) {
        let (id, mut backoff) = (destination.id(), RetryBackoff::default());
        if id.node == self.node.id() {
            if let (Ok(status), Some(job)) =
                (self.get_status(id.job), self.local_jobs.get_job(id.job))
            {
                job.apply_bootstrap_status(status);
            }
            return;
        }
        for attempt in 0..MAX_ANNOUNCE_ATTEMPTS {
            let class = if attempt == 0 { DialClass::Critical } else { DialClass::Retry };
            if let Ok(mut channel) =
                self.dialer.dial_node(id.node, destination.contact(), uid, class).await
            {
                let Ok(status) = self.get_status(id.job) else { return };
                let request =
                    AnnounceRequest { instance: id.job.0, bootstrap_status: Some(status) };
                if channel.client().announce(request).await.is_ok() {
                    return;
                }
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }
}
