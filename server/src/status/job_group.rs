//! [`JobGroup`] is what status shows as one job: a job, or the parts of an MPI job under
//! `trunkline exec`, whose collectives run in a ranked job of their own.

use std::sync::Arc;

use trunkline_proto::ids::JobInstance;

use crate::job::Job;

/// Never empty. An MPI job's own part is first.
pub(super) struct JobGroup(Vec<Arc<Job>>);

impl JobGroup {
    /// Keeps the order of `jobs`, except for collectives whose MPI job has no other part.
    pub(super) fn group_jobs(jobs: Vec<Arc<Job>>) -> Vec<Self> {
        let (collectives, jobs): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| job.key().is_for_collectives());
        let mut groups: Vec<_> = jobs.into_iter().map(|job| Self(vec![job])).collect();
        for job in collectives {
            let is_same_job =
                |group: &&mut Self| group.get_main_part().key().is_same_mpi_job(job.key());
            match groups.iter_mut().rev().find(is_same_job) {
                Some(group) => group.0.push(job),
                None => groups.push(Self(vec![job])),
            }
        }
        groups
    }

    pub(super) fn parts(&self) -> &[Arc<Job>] {
        &self.0
    }

    pub(super) fn get_main_part(&self) -> &Job {
        &self.0[0]
    }

    pub(super) fn find_ranked_part(&self) -> Option<&Job> {
        self.0.iter().map(Arc::as_ref).find(|job| job.key().is_ranked)
    }

    pub(super) fn contains(&self, instance: JobInstance) -> bool {
        self.0.iter().any(|job| job.instance() == instance)
    }

    /// Whether `filter` is its name or the id of its Slurm job.
    pub(super) fn matches_filter(&self, filter: &str) -> bool {
        self.0.iter().any(|job| {
            let slurm_job = job.spec().launch.slurm_job;
            [job.key().get_display_name(), &job.key().name].contains(&filter)
                || slurm_job != 0 && filter.parse() == Ok(slurm_job)
        })
    }
}
