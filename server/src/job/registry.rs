//! [`JobRegistry`] owns the set of jobs on this node, which new jobs are refused, and the finished
//! jobs' totals.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::grpc::{DrainRecord, JobRecord, JobStatus, SlurmJob};
use trunkline_proto::ids::{EndpointNumber, JobInstance};

use super::endpoint_table::Reservation;
use super::index::JobIndex;
use super::lifecycle::{Job, JobDependencies, JobEvent};
use super::liveness::LivenessLocks;
use super::spec::{JobKey, JobSpec};
use crate::counters::add_job_counts;
use crate::engine_pool::EnginePool;
use crate::journal::{Journal, Key};
use crate::limits::{BlockingCalls, Budgets};
use crate::node::NodeContext;

/// How long an evicted job's name is refused, so that its processes cannot simply attach again.
const EVICTION_DURATION: Duration = Duration::from_secs(60);

pub(crate) struct JobRegistry {
    dependencies: Arc<JobDependencies>,
    jobs: DashMap<JobInstance, Arc<Job>>,
    /// `Some` while the node is draining.
    drain: Mutex<Option<DrainRecord>>,
    /// By user id and display name.
    eviction_times: Mutex<HashMap<(u32, String), Instant>>,
    /// The counters of all finished jobs, so that sums over jobs never decrease.
    finished_totals: Mutex<JobStatus>,
}

impl JobRegistry {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        engines: Arc<EnginePool>,
        journal: Arc<Journal>,
        budgets: Arc<Budgets>,
        blocking_calls: Arc<BlockingCalls>,
        liveness_directory: PathBuf,
        events: mpsc::UnboundedSender<JobEvent>,
    ) -> Self {
        let (liveness_locks, index) = (LivenessLocks::new(liveness_directory), JobIndex::default());
        let dependencies = JobDependencies {
            node,
            engines,
            journal,
            budgets,
            blocking_calls,
            liveness_locks,
            index,
            events,
        };
        Self {
            dependencies: Arc::new(dependencies),
            jobs: DashMap::new(),
            drain: Mutex::default(),
            eviction_times: Mutex::default(),
            finished_totals: Mutex::default(),
        }
    }

    pub(super) fn liveness_locks(&self) -> &LivenessLocks {
        &self.dependencies.liveness_locks
    }

    pub(super) fn blocking_calls(&self) -> &BlockingCalls {
        &self.dependencies.blocking_calls
    }

    pub(super) fn create_job(
        &self,
        spec: JobSpec,
        reservation: Reservation,
    ) -> io::Result<Arc<Job>> {
        let job = Job::create(self.dependencies.clone(), spec, reservation)?;
        self.jobs.insert(job.instance(), job.clone());
        Ok(job)
    }

    pub(super) fn restore_job(
        &self,
        spec: JobSpec,
        reservation: Reservation,
        record: &JobRecord,
    ) -> Arc<Job> {
        let job = Job::restore(self.dependencies.clone(), spec, reservation, record);
        self.jobs.insert(job.instance(), job.clone());
        job
    }

    /// Removes a job that has sent [`JobEvent::Finished`]. Returns false if another part of the same
    /// MPI job remains, which then has its counters.
    pub(crate) fn remove_job(&self, job: &Job) -> bool {
        self.jobs.remove(&job.instance());
        let (totals, other_part) =
            (job.lock_state().totals().clone(), self.find_mpi_part(job.key()));
        match &other_part {
            Some(other_part) => other_part.add_totals(&totals),
            None => add_job_counts(&mut self.finished_totals.lock(), &totals),
        }
        other_part.is_none()
    }

    /// A job that is part of the same MPI job as one with `key`.
    fn find_mpi_part(&self, key: &JobKey) -> Option<Arc<Job>> {
        self.jobs.iter().find(|job| Job::key(job).is_same_mpi_job(key)).map(|job| job.clone())
    }

    /// Ends the endpoints of user `uid`'s jobs with the display name `name`. Returns their number.
    pub(crate) fn evict_job(&self, uid: u32, name: &str) -> usize {
        let mut eviction_times = self.eviction_times.lock();
        eviction_times.retain(|_, time| time.elapsed() < EVICTION_DURATION);
        eviction_times.insert((uid, name.into()), Instant::now());
        drop(eviction_times);
        let mut jobs = self.list_jobs();
        jobs.retain(|job| job.key().uid == uid && job.key().get_display_name() == name);
        jobs.iter().map(Job::evict_endpoints).sum()
    }

    pub(super) fn is_evicted(&self, key: &JobKey) -> bool {
        let eviction_times = self.eviction_times.lock();
        let time = eviction_times.get(&(key.uid, key.get_display_name().into()));
        time.is_some_and(|time| time.elapsed() < EVICTION_DURATION)
    }

    pub(crate) fn get_job(&self, instance: JobInstance) -> Option<Arc<Job>> {
        self.jobs.get(&instance).map(|job| job.clone())
    }

    /// Every job, oldest first.
    pub(crate) fn list_jobs(&self) -> Vec<Arc<Job>> {
        let mut jobs: Vec<_> = self.jobs.iter().map(|job| job.clone()).collect();
        jobs.sort_by_key(|job| job.start_time());
        jobs
    }

    pub(crate) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(super) fn find_joinable_job(&self, key: &JobKey) -> Option<Arc<Job>> {
        self.get_job(self.dependencies.index.find_joinable_job(key)?)
    }

    /// The endpoint that `token` was issued for, if it belongs to user `uid`.
    pub(crate) fn find_by_token(
        &self,
        uid: u32,
        token: &[u8],
    ) -> Option<(Arc<Job>, EndpointNumber)> {
        let (instance, number) = self.dependencies.index.find_token(token)?;
        Some((self.get_job(instance).filter(|job| job.key().uid == uid)?, number))
    }

    /// A restored job with `key` that has endpoints, none of which has passed its segment back.
    pub(super) fn find_without_segment(&self, key: &JobKey) -> Option<Arc<Job>> {
        let lacks_segment = |job: &Job| {
            let state = job.lock_state();
            state.segment().is_none() && state.endpoints().has_pending_resume()
        };
        self.jobs
            .iter()
            .find(|job| Job::key(job) == key && lacks_segment(job))
            .map(|job| job.clone())
    }

    pub(crate) fn get_finished_totals(&self) -> JobStatus {
        self.finished_totals.lock().clone()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drain.lock().is_some()
    }

    /// Whether a drain refuses a new job with `key` in the Slurm job `slurm_job`.
    pub(super) fn is_refused_by_drain(&self, key: &JobKey, slurm_job: u32) -> bool {
        let slurm_job = SlurmJob { id: slurm_job, uid: key.uid };
        self.drain.lock().as_ref().is_some_and(|drain| !drain.slurm_jobs.contains(&slurm_job))
            && self.find_mpi_part(key).is_none()
    }

    /// Rejects new jobs, or with `None` accepts them again. The journal carries that to the next
    /// service.
    pub(crate) fn set_drain(&self, drain: Option<DrainRecord>) {
        self.replace_drain(&mut self.drain.lock(), drain);
    }

    /// If the node is draining, also rejects the new jobs of `slurm_jobs`.
    pub(crate) fn remove_drain_exceptions(&self, slurm_jobs: &[SlurmJob]) {
        let mut current_drain = self.drain.lock();
        if let Some(mut drain) = current_drain.clone() {
            drain.slurm_jobs.retain(|job| !slurm_jobs.contains(job));
            self.replace_drain(&mut current_drain, Some(drain));
        }
    }

    /// The caller holds the lock of `current_drain`, so the journal gets the changes in their order.
    fn replace_drain(&self, current_drain: &mut Option<DrainRecord>, drain: Option<DrainRecord>) {
        if std::mem::replace(current_drain, drain.clone()) == drain {
            return;
        }
        if let Some(drain) = drain {
            let slurm_jobs: Vec<_> = drain.slurm_jobs.iter().map(|job| job.id).collect();
            self.dependencies.journal.put(Key::Drain, Record::Drain(drain));
            tracing::info!(
                except_slurm_jobs = ?slurm_jobs,
                "refusing new jobs, until `trunkline drain --cancel`"
            );
        } else {
            self.dependencies.journal.remove(Key::Drain);
            tracing::info!("accepting new jobs");
        }
    }
}
