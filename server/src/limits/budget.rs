//! Each user's share of the descriptors and mappings that the kernel allows the service.
//!
//! A user may hold only a fixed multiple of what is still free. So a single user gets most of a
//! limit, and there is always some left for the next.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tonic::Status;
use trunkline_proto::shm::Segment;

/// Descriptors that the service needs whatever it serves.
const BASE_DESCRIPTORS: usize = 48;
/// The fraction of each limit that is kept for trunks, dials, threads and the heap.
const SERVICE_SHARE_DIVISOR: usize = 8;
/// An endpoint's session socket, its memfd, and its process's pidfd.
const DESCRIPTORS_PER_ENDPOINT: usize = 3;
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;
/// What a user may always hold, so that status and resuming work on a full node.
const GUARANTEED_TRANSIENT_UNITS: usize = 4;

/// The classes are limited separately, so that a user's endpoints cannot block that user's calls.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum UsageClass {
    /// Jobs and endpoints: up to three quarters of what other users leave.
    Persistent,
    /// Connections and transfers: up to half.
    Transient,
    /// Direct connections, which jobs can do without: up to a fifth.
    Optional,
}

/// Whether a charge may be refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    New,
    /// An earlier service granted it.
    Restored,
}

#[derive(Default)]
struct Usage {
    total: usize,
    by_user: HashMap<(u32, UsageClass), usize>,
}

#[derive(Clone, Copy)]
enum Limit {
    Descriptors,
    Mappings { max_map_count: usize },
}

#[derive(Clone)]
struct Budget {
    limit: Limit,
    usage: Arc<Mutex<Usage>>,
}

/// Units of one budget, until it is dropped.
pub(crate) struct Charge {
    usage: Arc<Mutex<Usage>>,
    key: (u32, UsageClass),
    units: usize,
}

/// What one job or endpoint holds.
pub(crate) struct Charges {
    pub descriptors: Charge,
    pub mapping: Charge,
}

pub(crate) struct Budgets {
    descriptors: Budget,
    mappings: Budget,
}

impl Budgets {
    pub(crate) fn new() -> Self {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        Self::with_max_map_count(text.trim().parse().unwrap_or(DEFAULT_MAX_MAP_COUNT))
    }

    fn with_max_map_count(max_map_count: usize) -> Self {
        let create = |limit| Budget { limit, usage: Arc::default() };
        Self {
            descriptors: create(Limit::Descriptors),
            mappings: create(Limit::Mappings { max_map_count }),
        }
    }

    pub(crate) fn charge_endpoint(
        &self,
        uid: u32,
        admission: Admission,
    ) -> Result<Charges, Status> {
        self.charge_persistent_resources(uid, DESCRIPTORS_PER_ENDPOINT, admission)
    }

    /// A job has its segment, and a doorbell for each engine.
    pub(crate) fn charge_job(
        &self,
        uid: u32,
        engine_count: usize,
        admission: Admission,
    ) -> Result<Charges, Status> {
        self.charge_persistent_resources(uid, 1 + engine_count, admission)
    }

    fn charge_persistent_resources(
        &self,
        uid: u32,
        descriptor_count: usize,
        admission: Admission,
    ) -> Result<Charges, Status> {
        if admission == Admission::New {
            check_free_descriptors()?;
        }
        Ok(Charges {
            descriptors: self.descriptors.charge(
                uid,
                UsageClass::Persistent,
                descriptor_count,
                admission,
            )?,
            mapping: self.mappings.charge(uid, UsageClass::Persistent, 1, admission)?,
        })
    }

    /// Charges for the descriptor of a registered memory.
    pub(crate) fn charge_memory(&self, uid: u32, admission: Admission) -> Result<Charge, Status> {
        self.descriptors.charge(uid, UsageClass::Persistent, 1, admission)
    }

    pub(crate) fn charge_direct_connection(&self, uid: u32) -> Result<Charge, Status> {
        check_free_descriptors()?;
        self.descriptors.charge(uid, UsageClass::Optional, 1, Admission::New)
    }

    pub(crate) fn charge_connection(&self, uid: u32) -> Result<Charge, Status> {
        self.descriptors.charge(uid, UsageClass::Transient, 1, Admission::New)
    }

    /// Charges user `uid` for each range of the areas of `segment` that is mapped for a transfer.
    pub(crate) fn limit_transfer_mappings(&self, uid: u32, segment: &Segment) {
        let mappings = self.mappings.clone();
        segment.areas().set_mapping_quota(move || {
            match mappings.charge(uid, UsageClass::Transient, 1, Admission::New) {
                Ok(charge) => Ok(Box::new(charge)),
                Err(error) => Err(io::Error::other(error.message())),
            }
        });
    }
}

impl Budget {
    fn charge(
        &self,
        uid: u32,
        class: UsageClass,
        units: usize,
        admission: Admission,
    ) -> Result<Charge, Status> {
        let (capacity, key, mut usage) =
            (self.limit.get_capacity(), (uid, class), self.usage.lock());
        let held = usage.by_user.get(&key).copied().unwrap_or(0);
        let free_after = capacity.saturating_sub(usage.total + units);
        let allowed_units = match class {
            UsageClass::Persistent => 3 * free_after,
            UsageClass::Optional => free_after / 4,
            UsageClass::Transient => free_after.max(GUARANTEED_TRANSIENT_UNITS),
        };
        if admission == Admission::New && held + units > allowed_units {
            return Err(Status::resource_exhausted(self.limit.describe_refusal(uid, held)));
        }
        usage.total += units;
        usage.by_user.insert(key, held + units);
        Ok(Charge { usage: self.usage.clone(), key, units })
    }
}

impl Limit {
    /// The units that all users together may hold.
    fn get_capacity(self) -> usize {
        let get_user_capacity = |limit: usize| limit - limit / SERVICE_SHARE_DIVISOR;
        match self {
            Self::Descriptors => {
                get_user_capacity(get_descriptor_limit()).saturating_sub(BASE_DESCRIPTORS)
            }
            Self::Mappings { max_map_count } => get_user_capacity(max_map_count),
        }
    }

    fn describe_refusal(self, uid: u32, held: usize) -> String {
        match self {
            Self::Descriptors => format!(
                "user {uid} holds {held} descriptors, which is their share of the service's limit \
                 of {} open descriptors; raise LimitNOFILE in its unit, or ulimit -n",
                get_descriptor_limit()
            ),
            Self::Mappings { max_map_count } => format!(
                "user {uid} holds {held} mappings, which is their share of the service's \
                 vm.max_map_count of {max_map_count}; raise that, and restart the service"
            ),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        usage.total -= self.units;
        let held = usage.by_user.remove(&self.key).unwrap_or(0) - self.units;
        if held > 0 {
            usage.by_user.insert(self.key, held);
        }
    }
}

pub(crate) fn get_descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64) as usize
}

/// Refuses while few descriptors are left, as trunks may take more than is kept for them.
fn check_free_descriptors() -> Result<(), Status> {
    let limit = get_descriptor_limit();
    // A new descriptor gets the lowest free number.
    match rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) {
        Ok(probe) if probe.as_raw_fd() as usize + BASE_DESCRIPTORS < limit => Ok(()),
        _ => Err(Status::resource_exhausted(format!(
            "the service is near its limit of {limit} open descriptors; raise LimitNOFILE in its \
             unit, or ulimit -n"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use trunkline_proto::ids::AreaId;
    use trunkline_proto::limits::REGIONS_START;
    use trunkline_proto::shm::{AreaTable, JobKind};

    use super::*;

    #[test]
    fn default_map_count_fits_default_quotas_of_one_user_and_a_full_job_of_another() {
        let mappings = Budgets::with_max_map_count(DEFAULT_MAX_MAP_COUNT).mappings;
        let charge = |uid, class, units| mappings.charge(uid, class, units, Admission::New);
        let _endpoints_and_jobs = charge(1, UsageClass::Persistent, 8192 + 1024).unwrap();
        let _cached_spans = charge(1, UsageClass::Transient, 4096).unwrap();
        let _other_job = charge(2, UsageClass::Persistent, 4096 + 1).unwrap();
    }

    #[test]
    fn transfer_mappings_are_limited_per_user_until_unmapped() {
        let budgets = Budgets::with_max_map_count(240);
        let [first, second] = [1, 2].map(|uid| {
            let segment = Segment::create(JobKind::Ranked(1)).unwrap();
            segment
                .areas()
                .add_file(AreaId(0), Arc::new(AreaTable::create_file(4096).unwrap()))
                .unwrap();
            budgets.limit_transfer_mappings(uid, &segment);
            segment
        });
        let map_page = |segment: &Segment| segment.areas().map(AreaId(0), REGIONS_START, 4096);
        let mut mapped: Vec<_> = (0..240).map_while(|_| map_page(&first).ok()).collect();
        assert_eq!(mapped.len(), 105);
        let error = map_page(&first).err().unwrap().to_string();
        assert!(error.contains("vm.max_map_count of 240"), "{error}");
        assert!(map_page(&second).is_ok());
        mapped.pop();
        assert!(map_page(&first).is_ok());
    }
}
