//! [`EventDispatcher`] routes the events of engines and jobs to the components that handle them.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use trunkline_proto::shm::Ending;

use crate::bootstrap::BootstrapReporter;
use crate::connection::ConnectionManager;
use crate::core::EngineEvent;
use crate::direct::DirectBroker;
use crate::job::{JobEvent, JobRegistry};
use crate::node::NodeContext;
use crate::status::StatusReporter;

pub(super) struct EventDispatcher {
    node: Arc<NodeContext>,
    jobs: Arc<JobRegistry>,
    connections: Arc<ConnectionManager>,
    broker: Arc<DirectBroker>,
    reporter: Arc<BootstrapReporter>,
    status: Arc<StatusReporter>,
}

impl EventDispatcher {
    pub(super) fn new(
        node: Arc<NodeContext>,
        jobs: Arc<JobRegistry>,
        connections: Arc<ConnectionManager>,
        broker: Arc<DirectBroker>,
        reporter: Arc<BootstrapReporter>,
        status: Arc<StatusReporter>,
    ) -> Self {
        Self { node, jobs, connections, broker, reporter, status }
    }

    pub(super) async fn dispatch_events(
        self,
        mut job_events: UnboundedReceiver<JobEvent>,
        mut engine_events: UnboundedReceiver<EngineEvent>,
    ) {
        loop {
            // Job events have priority: a placement's contacts must be recorded before the trunk
            // requests of its ranks, so that those are dialled as trusted.
            tokio::select! {
                biased;
                Some(event) = job_events.recv() => self.handle_job_event(event),
                Some(event) = engine_events.recv() => self.handle_engine_event(event),
                else => return,
            }
        }
    }

    fn handle_job_event(&self, event: JobEvent) {
        match event {
            JobEvent::ReportingRequested(job) => self.reporter.start_reporting(job),
            JobEvent::Placed { job, remote_nodes } => {
                self.reporter.handle_placement(job, remote_nodes)
            }
            JobEvent::Finished(job) => {
                if self.jobs.remove_job(&job) && self.node.may_log_for_user(job.key().uid) {
                    self.status.log_job_summary(&job);
                }
            }
        }
    }

    fn handle_engine_event(&self, event: EngineEvent) {
        match event {
            EngineEvent::TrunkRequested { node, contact, uid } => {
                self.connections.handle_trunk_request(node, contact, uid);
            }
            EngineEvent::ConnectionFailed { node, epoch, reason } => {
                self.connections.handle_connection_failure(node, epoch, &reason);
                self.broker.handle_trunk_failure(node);
            }
            EngineEvent::ConnectionClosed { node, epoch } => {
                self.connections.handle_idle_close(node, epoch, !self.jobs.is_empty());
            }
            EngineEvent::TrunkDropped { node, lost } => {
                self.connections.handle_trunk_dropped(node, lost.as_deref());
                self.broker.handle_trunk_failure(node);
            }
            EngineEvent::ClientMalformed { job, number, reason } => {
                let Some(job) = self.jobs.get_job(job) else { return };
                if self.node.may_log_for_user(job.key().uid) {
                    tracing::warn!(job = job.key().name, "ended endpoint {number}: {reason}");
                }
                job.end_endpoint(number, Ending::Died);
            }
            EngineEvent::MemoryFailed { job, reason } => {
                let Some(job) = self.jobs.get_job(job) else { return };
                if self.node.may_log_for_user(job.key().uid) {
                    tracing::warn!(job = job.key().name, "a transfer failed: {reason}");
                }
            }
            EngineEvent::AccessesEnded { job, number } => {
                self.jobs.get_job(job).inspect(|job| job.handle_accesses_ended(number));
            }
            EngineEvent::PortDrained { job, number } => {
                self.jobs.get_job(job).inspect(|job| job.handle_port_drained(number));
            }
            EngineEvent::JobRemoved(report) => {
                self.jobs.get_job(report.job).inspect(|job| job.handle_engine_removal(&report));
            }
        }
    }
}
