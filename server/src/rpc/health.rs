//! [`HealthMonitor`] retries failed journal writes, and keeps the gRPC health status current.

use std::sync::Arc;
use std::time::Duration;

use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use trunkline_proto::grpc::node_server::SERVICE_NAME;

use crate::job::JobRegistry;
use crate::journal::Journal;
use crate::status::StatusReporter;

const HEALTH_CHECK_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct HealthMonitor {
    journal: Arc<Journal>,
    jobs: Arc<JobRegistry>,
    status: Arc<StatusReporter>,
}

impl HealthMonitor {
    pub(crate) fn new(
        journal: Arc<Journal>,
        jobs: Arc<JobRegistry>,
        status: Arc<StatusReporter>,
    ) -> Self {
        Self { journal, jobs, status }
    }

    pub(super) async fn run_checks(self, reporter: HealthReporter) {
        let mut reported_status = None;
        loop {
            self.journal.repair();
            let is_serving = self.status.is_healthy() && !self.jobs.is_draining();
            let status =
                if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
            if reported_status.replace(status) != Some(status) {
                for service in ["", SERVICE_NAME] {
                    reporter.set_service_status(service, status).await;
                }
            }
            tokio::time::sleep(HEALTH_CHECK_PERIOD).await;
        }
    }
}
