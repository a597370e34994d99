//! [`AdmissionController`] validates the requests that consume a user's quotas, and applies those
//! that it admits: attaching an endpoint, publishing a name and claiming regions.

use std::sync::Arc;
use std::time::Duration;

use tonic::{Code, Status};
use trunkline_proto::features::Features;
use trunkline_proto::grpc::{
    AttachReply, AttachRequest, ClaimRegionsReply, ClaimRegionsRequest, Launch, PublishRequest,
    Ranked, Resume,
};
use trunkline_proto::ids::JobInstance;
use trunkline_proto::limits::{AREA_BYTES, MAX_NODE_LIST_BYTES, MAX_RANKS};

use super::lifecycle::Job;
use super::process::ProcessId;
use super::registry::JobRegistry;
use super::spec::{JobKey, JobSpec, RankedSpec};
use crate::credentials::Caller;
use crate::limits::{Admission, Budgets, QuotaTable, Resource, check_byte_quotas};
use crate::name_registry::NameRegistry;
use crate::node::{HostAndPort, NodeContext, check_name, check_version, parse_address};

/// From `Attach` to the end of the hand-off. It is long to allow for oversubscribed nodes.
pub(crate) const HANDOFF_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct AdmissionController {
    node: Arc<NodeContext>,
    jobs: Arc<JobRegistry>,
    names: Arc<NameRegistry>,
    quotas: Arc<QuotaTable>,
    budgets: Arc<Budgets>,
}

impl AdmissionController {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        jobs: Arc<JobRegistry>,
        names: Arc<NameRegistry>,
        quotas: Arc<QuotaTable>,
        budgets: Arc<Budgets>,
    ) -> Self {
        Self { node, jobs, names, quotas, budgets }
    }

    /// Reserves an endpoint, and returns the token for its hand-off.
    pub(crate) fn attach(
        &self,
        caller: Caller,
        request: AttachRequest,
    ) -> Result<AttachReply, Status> {
        check_version("the client", request.format_version)?;
        let features = Features::negotiate(request.features).0;
        self.reserve_endpoint(caller, request).map(|reply| AttachReply { features, ..reply })
    }

    fn reserve_endpoint(
        &self,
        caller: Caller,
        request: AttachRequest,
    ) -> Result<AttachReply, Status> {
        let ranked = request.ranked.as_ref();
        let key = JobKey::new(caller.uid, request.job, ranked.map(|ranked| &*ranked.root));
        if self.jobs.is_evicted(&key) {
            // Only this code ends a client's attempts to resume.
            let code = if request.resume.is_some() { Code::NotFound } else { Code::Aborted };
            let (name, host) = (key.get_display_name(), self.node.host());
            let message = format!("an administrator has evicted job {name:?} from {host}");
            return Err(Status::new(code, message));
        }
        if let Some(resume) = &request.resume {
            return self.resume_endpoint(caller.uid, resume);
        }
        check_name("a job's name", &key.name)?;
        ranked.map_or(Ok(()), check_ranked)?;
        let launch = request.launch.unwrap_or_default();
        check_launch(&launch)?;
        let existing_job = self.jobs.find_joinable_job(&key);
        let process = ProcessId::from_pid(caller.pid);
        if let (Some(job), Some(ranked)) = (&existing_job, ranked)
            && let Some(reply) = job.renew_reservation(ranked, process)
        {
            return Ok(reply);
        }
        let charges = self.budgets.charge_endpoint(caller.uid, Admission::New)?;
        let limit = self.node.config().max_endpoints_per_user;
        let quota = self.quotas.try_acquire(caller.uid, Resource::Endpoints, limit)?;
        self.check_staging(&key, existing_job.as_deref())?;
        let launch_rank = launch.rank.filter(|_| ranked.is_none());
        let job = existing_job.map_or_else(|| self.admit_job(key, ranked, launch), Ok)?;
        job.reserve_endpoint(ranked, (process, launch_rank), (quota, charges), HANDOFF_TIMEOUT)
    }

    /// Every endpoint has the same staging. The new one is counted for its user, but not in `job`.
    fn check_staging(&self, key: &JobKey, job: Option<&Job>) -> Result<(), Status> {
        let job_endpoint_count = 1 + job.map_or(0, |job| job.lock_state().endpoints().live_count());
        let user_endpoint_count = self.quotas.get_usage(key.uid, Resource::Endpoints);
        let config = self.node.config();
        let to_bytes = |endpoint_count: usize| endpoint_count as u64 * config.staging_bytes();
        let job_usage = (to_bytes(job_endpoint_count), config.max_staging_per_job);
        let user_usage = (to_bytes(user_endpoint_count), config.max_staging_per_user);
        check_byte_quotas(&key.name, key.uid, "staging", job_usage, user_usage)
    }

    fn admit_job(
        &self,
        key: JobKey,
        ranked: Option<&Ranked>,
        launch: Launch,
    ) -> Result<Arc<Job>, Status> {
        // If `reopen_job` could not recover a job's segment, a new endpoint gets another, but it
        // still belongs to a job that was admitted earlier.
        let is_continuation = !key.is_ranked && self.jobs.find_without_segment(&key).is_some();
        if self.jobs.is_refused_by_drain(&key, launch.slurm_job) && !is_continuation {
            return Err(Status::aborted(format!(
                "{} is draining and takes no new jobs; `trunkline drain --cancel` ends that",
                self.node.host()
            )));
        }
        let limit = if is_continuation { usize::MAX } else { self.node.config().max_jobs_per_user };
        let quota = self.quotas.try_acquire(key.uid, Resource::Jobs, limit)?;
        let charges =
            self.budgets.charge_job(key.uid, self.node.config().engines, Admission::New)?;
        let ranked = ranked.map(|ranked| RankedSpec {
            size: ranked.size,
            root: ranked.root.clone(),
            preconnect: ranked.preconnect,
        });
        let (instance, name) = (JobInstance::new(rand::random(), key.is_ranked), key.name.clone());
        let spec = JobSpec { instance, key, ranked, launch };
        self.jobs.create_job(spec, (quota, charges)).map_err(|error| {
            Status::resource_exhausted(format!(
                "cannot create the shared memory of job {name:?}: {error}"
            ))
        })
    }

    /// Only an endpoint in the journal can resume, and only with the same user, slot and area.
    /// No quota applies, and `NotFound` is the only permanent error.
    fn resume_endpoint(&self, uid: u32, resume: &Resume) -> Result<AttachReply, Status> {
        let address = parse_address(&resume.address)?;
        let id = address.id();
        let job = self
            .jobs
            .get_job(id.job)
            .filter(|job| job.key().uid == uid && id.node == self.node.id());
        job.and_then(|job| job.reserve_resume(id.number, resume)).unwrap_or_else(|| {
            Err(Status::not_found(format!(
                "the service does not expect {address} back: it was disconnected, or the journal \
                 beside the socket was removed or could not be written"
            )))
        })
    }

    pub(crate) fn publish_name(
        &self,
        uid: u32,
        PublishRequest { token, name }: PublishRequest,
    ) -> Result<(), Status> {
        check_name("a published name", &name)?;
        let not_found =
            || Status::not_found(format!("the token names no attached endpoint of user {uid}"));
        let (job, number) = self.jobs.find_by_token(uid, &token).ok_or_else(not_found)?;
        let address = self.node.identity().build_address(job.instance(), number);
        let result = job.update_member(number, |endpoint| {
            if let Some(name) = self.names.publish(uid, name, address)? {
                endpoint.add_name(name);
            }
            Ok(())
        });
        result.ok_or_else(not_found)?
    }

    /// Sets an endpoint's region usage, which the library claims before it allocates. A claim that
    /// is no larger than the previous one always succeeds.
    pub(crate) fn claim_regions(
        &self,
        uid: u32,
        claim: ClaimRegionsRequest,
    ) -> Result<ClaimRegionsReply, Status> {
        let address = parse_address(&claim.address)?;
        let not_found =
            || Status::not_found(format!("user {uid} has no attached endpoint {address}"));
        let job = self
            .jobs
            .get_job(address.id().job)
            .filter(|job| job.key().uid == uid)
            .ok_or_else(not_found)?;
        let job_bytes: u64 = job
            .lock_state()
            .endpoints()
            .iter()
            .map(|(_, endpoint)| endpoint.get_region_bytes())
            .sum();
        let result = job.update_member(address.id().number, |endpoint| {
            let added_bytes =
                claim.bytes.min(AREA_BYTES).saturating_sub(endpoint.get_region_bytes());
            if added_bytes > 0 {
                let user_bytes = self.quotas.get_usage(uid, Resource::RegionBytes) as u64;
                let config = self.node.config();
                let job_usage = (job_bytes + added_bytes, config.max_regions_per_job);
                let user_usage = (user_bytes + added_bytes, config.max_regions_per_user);
                check_byte_quotas(&job.key().name, uid, "regions", job_usage, user_usage)?;
            }
            endpoint.set_region_bytes(&self.quotas, uid, claim.bytes);
            Ok::<(), Status>(())
        });
        let quota_error = result.ok_or_else(not_found)?.err();
        Ok(ClaimRegionsReply {
            refusal: quota_error.map(|error| error.message().into()).unwrap_or_default(),
        })
    }
}

fn check_ranked(Ranked { rank, size, root, .. }: &Ranked) -> Result<(), Status> {
    let message = if !(1..=MAX_RANKS).contains(size) {
        format!("a job has 1 to {MAX_RANKS} ranks, not {size}")
    } else if rank >= size {
        format!("rank {rank} is not below the job's size, {size}")
    } else {
        return HostAndPort::parse(root).map(drop);
    };
    Err(Status::invalid_argument(message))
}

fn check_launch(Launch { rank, size, slurm_nodes, .. }: &Launch) -> Result<(), Status> {
    let message = if *size > MAX_RANKS {
        format!("a launch has at most {MAX_RANKS} ranks, not {size}")
    } else if let Some(rank) = rank.filter(|rank| rank >= size) {
        format!("rank {rank} is not below the launch's size, {size}")
    } else if slurm_nodes.len() > MAX_NODE_LIST_BYTES {
        format!("slurm_nodes has at most {MAX_NODE_LIST_BYTES} bytes, not {}", slurm_nodes.len())
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(message))
}
