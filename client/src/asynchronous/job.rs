//! The asynchronous job and its collectives.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::Endpoint;
use super::shared_endpoint::run_blocking;
use super::state::WaitCondition;
use crate::{Collective, Element, Group, Operator, Result};

/// A rank of a ranked job. It is an [`Endpoint`], whose peers are the ranks.
///
/// ```
/// use trunkline::{Collective, Sum};
///
/// # let service = trunkline_server::Service::private()?;
/// # let job = trunkline::Job::alone(service.socket())?.into_async()?;
/// # tokio::runtime::Runtime::new()?.block_on(async {
/// # /*
/// let job = trunkline::asynchronous::Job::join().await?;
/// # */
/// assert_eq!(job.allreduce(vec![1], Sum).await?, [job.size()]);
/// let ranks = Collective::allgather(job.world(), vec![job.rank()], vec![0; job.size()]);
/// assert!(job.run(ranks).await?.into_iter().eq(0..job.size()));
/// job.close().await
/// # })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct Job {
    endpoint: Endpoint,
    world: Group,
}

impl crate::Job {
    /// Converts this into an asynchronous job, and starts its progress thread.
    pub fn into_async(self) -> Result<Job> {
        Ok(Job { world: self.world(), endpoint: self.endpoint.into_async()? })
    }
}

impl Job {
    /// Joins the job that the launcher started this process in, and waits for all its ranks.
    pub async fn join() -> Result<Self> {
        run_blocking(|| crate::Job::join()?.into_async()).await
    }

    /// This rank, from zero.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// All of the job's ranks, as a group.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// Runs any collective, of the job or of a group. A rank's collectives run one at a time, in
    /// the order of their first polls. Panics if the group is another endpoint's.
    pub async fn run<T: Send + 'static>(&self, collective: Collective<T>) -> Result<T> {
        let shared_endpoint = &self.endpoint.0;
        let (running_collective, count) = {
            let mut state = shared_endpoint.lock();
            let crate::Endpoint { driver, collectives, .. } = &mut state.endpoint;
            let running_collective = collectives.push(driver, collective);
            state.collectives_started += 1;
            state.dispatch_events();
            (running_collective, state.collectives_started)
        };
        shared_endpoint
            .wait_for(WaitCondition::Collectives(count), |state| {
                running_collective.into_result(state.driver())
            })
            .await
    }

    /// Ends once all ranks have called it.
    pub async fn barrier(&self) -> Result<()> {
        self.run(Collective::barrier(&self.world)).await
    }

    /// Combines all ranks' `values`, element by element, and returns them.
    pub async fn allreduce<T: Element, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        values: B,
        operator: impl Operator<T> + Send + 'static,
    ) -> Result<B> {
        self.run(Collective::allreduce(&self.world, values, operator)).await
    }

    /// Drops this clone, as [`Endpoint::close`] describes.
    pub async fn close(self) -> Result<()> {
        self.endpoint.close().await
    }

    /// Drops this clone, as [`Endpoint::close_timeout`] describes.
    pub async fn close_timeout(self, timeout: Duration) -> Result<()> {
        self.endpoint.close_timeout(timeout).await
    }
}

impl Deref for Job {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}
