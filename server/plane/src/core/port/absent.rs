//! What is known about endpoints that have no port.
//!
//! An endpoint has no port in three cases. Its `AddPort` may still be queued, so none is reported
//! as ended before the commands have been read once more. It may not have resumed yet after a
//! restart. Or it has ended.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use trunkline_proto::ids::{EndpointNumber, JobInstance};
use trunkline_proto::shm::Ending;
use trunkline_proto::wire::EndpointRef;

use crate::core::common::keys::PortKey;

/// The number of endings kept. An older endpoint gets `Settings::unknown_endpoint_ending`.
const MAX_RECORDED_ENDINGS: usize = 8192;

/// The result of resolving an endpoint that a peer names.
#[derive(Clone, Copy)]
pub(crate) enum PortLookup {
    Found(PortKey),
    Ended(Ending),
    /// Its job belongs to another user than the peer's.
    OtherUser,
}

impl PortLookup {
    pub fn port(self) -> Option<PortKey> {
        match self {
            Self::Found(port) => Some(port),
            Self::Ended(_) | Self::OtherUser => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct AbsentEndpoints {
    resuming_jobs: FxHashSet<JobInstance>,
    endings: FxHashMap<(JobInstance, EndpointNumber), Ending>,
    eviction_order: VecDeque<(JobInstance, EndpointNumber)>,
}

impl AbsentEndpoints {
    /// Returns whether this ends the wait for the endpoints of `job`.
    pub fn set_resume_pending(&mut self, job: JobInstance, is_pending: bool) -> bool {
        if is_pending {
            self.resuming_jobs.insert(job);
        }
        !is_pending && self.resuming_jobs.remove(&job)
    }

    pub fn clear_ending(&mut self, job: JobInstance, number: EndpointNumber) {
        self.endings.remove(&(job, number));
    }

    pub fn record_ending(&mut self, job: JobInstance, number: EndpointNumber, ending: Ending) {
        if self.eviction_order.len() == MAX_RECORDED_ENDINGS
            && let Some(oldest_key) = self.eviction_order.pop_front()
        {
            self.endings.remove(&oldest_key);
        }
        self.eviction_order.push_back((job, number));
        self.endings.entry((job, number)).or_insert(ending);
    }

    /// The recorded ending of `endpoint`, or else `default`; `None` while it may still resume.
    pub fn get_ending(&self, endpoint: EndpointRef, default: Ending) -> Option<Ending> {
        let ending = self.endings.get(&(endpoint.job, endpoint.number)).copied();
        ending.or((!self.resuming_jobs.contains(&endpoint.job)).then_some(default))
    }
}
