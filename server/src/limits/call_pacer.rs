//! [`CallPacer`] starts calls to many nodes a few at a time, and gives each its own timeout.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tonic::Status;

use super::keyed::TimedPermit;

/// As many as one pool of dials lets make progress.
const CONCURRENT_CALLS: usize = 16;

#[derive(Clone)]
pub(crate) struct CallPacer {
    permits: Arc<Semaphore>,
    timeout: Duration,
}

impl CallPacer {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { permits: Arc::new(Semaphore::new(CONCURRENT_CALLS)), timeout }
    }

    /// The timeout starts with the call, so that waiting for others is not held against its node. A
    /// node that does not answer delays the next call only briefly.
    pub(crate) async fn run_call<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let _permit = TimedPermit::start(self.permits.clone().acquire_owned().await);
        let result = tokio::time::timeout(self.timeout, Box::pin(call)).await;
        result.map_err(|_| Status::unavailable(format!("no answer within {:?}", self.timeout)))?
    }
}
