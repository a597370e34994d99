//! [`JobRecovery`] rebuilds the jobs of a previous service from its journal records.
//!
//! An endpoint resumes only when its program next makes a call, which may be minutes later. Until
//! then its traffic is paused. No quota or budget rejects what the previous service admitted.

use std::sync::Arc;

use trunkline_proto::grpc::{EndpointRecord, JobRecord};
use trunkline_proto::ids::{AreaId, EndpointNumber, JobInstance, Slot};
use trunkline_proto::limits::{MAX_AREAS, MAX_MEMORIES};

use super::endpoint_table::{Endpoint, EndpointState};
use super::lifecycle::Job;
use super::process::ProcessId;
use super::registry::JobRegistry;
use super::spec::{JobKey, JobSpec, RankedSpec};
use crate::limits::{Admission, Budgets, QuotaTable, Resource};
use crate::name_registry::NameRegistry;
use crate::node::NodeContext;

const NEVER_REJECTED: &str = "a restored charge is never rejected";

pub(crate) struct JobRecovery<'a> {
    node: &'a NodeContext,
    jobs: &'a JobRegistry,
    names: &'a NameRegistry,
    quotas: &'a QuotaTable,
    budgets: &'a Budgets,
    restored_jobs: Vec<Arc<Job>>,
    /// The endpoints whose liveness locks are kept.
    restored_endpoints: Vec<(JobInstance, EndpointNumber)>,
}

impl<'a> JobRecovery<'a> {
    pub(crate) fn new(
        node: &'a NodeContext,
        jobs: &'a JobRegistry,
        names: &'a NameRegistry,
        quotas: &'a QuotaTable,
        budgets: &'a Budgets,
    ) -> Self {
        Self {
            node,
            jobs,
            names,
            quotas,
            budgets,
            restored_jobs: Vec::new(),
            restored_endpoints: Vec::new(),
        }
    }

    pub(crate) fn restore_job(&mut self, instance: JobInstance, record: &JobRecord) {
        let JobRecord { uid, size, preconnect, .. } = *record;
        let ranked = (size > 0).then(|| RankedSpec { size, root: record.root.clone(), preconnect });
        let key =
            JobKey::new(uid, record.name.clone(), ranked.as_ref().map(|ranked| &*ranked.root));
        let quota = self.quotas.acquire_unchecked(uid, Resource::Jobs, 1);
        let charges = self.budgets.charge_job(uid, self.node.config().engines, Admission::Restored);
        let reservation = (quota, charges.expect(NEVER_REJECTED));
        self.restored_jobs.push(self.jobs.restore_job(
            JobSpec { instance, key, ranked, launch: record.launch.clone().unwrap_or_default() },
            reservation,
            record,
        ));
    }

    /// Returns false if the record is obsolete or invalid. Its job must be restored first.
    pub(crate) fn restore_endpoint(
        &mut self,
        instance: JobInstance,
        number: EndpointNumber,
        record: EndpointRecord,
    ) -> bool {
        // It never received its segment, so no peer knows of it, and it may attach again.
        if record.is_provisional && self.jobs.liveness_locks().is_released(instance, number) {
            return false;
        }
        self.restored_endpoints.push((instance, number));
        let Some(job) = self.jobs.get_job(instance) else { return false };
        if record.slot >= job.spec().get_kind().slot_count() || record.area >= MAX_AREAS {
            return false;
        }
        let (uid, slot, area) = (job.key().uid, Slot(record.slot), AreaId(record.area));
        let process = ProcessId { pid: record.pid, start_ticks: record.start_ticks };
        let quota = self.quotas.acquire_unchecked(uid, Resource::Endpoints, 1);
        let charges = self.budgets.charge_endpoint(uid, Admission::Restored).expect(NEVER_REJECTED);
        let mut endpoint =
            Endpoint::new(slot, area, EndpointState::ResumePending, process, (quota, charges));
        endpoint.set_launch_rank(record.rank);
        endpoint.set_region_bytes(self.quotas, uid, record.region_bytes);
        for _ in (1..MAX_MEMORIES).take(record.registered_memory_count as usize) {
            let charge = self.budgets.charge_memory(uid, Admission::Restored);
            endpoint.add_memory_charge(charge.expect(NEVER_REJECTED));
        }
        let address = self.node.identity().build_address(instance, number);
        for name in record.names {
            endpoint.add_name(self.names.restore_name(uid, name, address));
        }
        job.restore_endpoint(number, endpoint);
        true
    }

    /// Removes stale liveness locks and activates the jobs, after the last record.
    pub(crate) fn finish_recovery(self) {
        self.jobs.liveness_locks().retain(&self.restored_endpoints);
        self.restored_jobs.iter().for_each(Job::finish_restore);
        if !self.restored_jobs.is_empty() {
            tracing::info!(jobs = self.restored_jobs.len(), "took over from an earlier service");
        }
    }
}
