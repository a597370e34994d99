//! A domain: its endpoints, CQs, counters, AVs and MRs, and the bindings between them.
//!
//! One [`DomainLock`](crate::sys::DomainLock) protects all of them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use crate::abi::*;
use crate::av::AddressVector;
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::endpoint::{Endpoint, EndpointRef, Resources};
use crate::error::{Result, require};
use crate::ids::{AvId, CounterId, CqId, EndpointId};
use crate::mr::Region;

static OPEN_ENDPOINT_COUNT: AtomicU32 = AtomicU32::new(0);

/// The number of endpoints that this process has open, in all domains.
pub fn count_open_endpoints() -> u32 {
    OPEN_ENDPOINT_COUNT.load(Relaxed)
}

/// The object that a call polls or waits for.
#[derive(Debug, Clone, Copy)]
pub enum PollTarget {
    Cq(CqId),
    Counter(CounterId),
    Endpoint(EndpointId),
}

#[derive(Default)]
pub struct Domain {
    endpoints: SlotMap<EndpointId, Endpoint>,
    /// The keys of `endpoints`.
    endpoint_ids: Vec<EndpointId>,
    resources: Resources,
    regions: FxHashMap<u64, Region>,
}

impl Domain {
    #[inline]
    pub fn get_endpoint(&mut self, id: EndpointId) -> EndpointRef<'_> {
        EndpointRef::new(&mut self.endpoints[id], &mut self.resources)
    }

    /// Returns `None` if another thread has closed the endpoint.
    pub fn find_endpoint(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(id)
    }

    pub fn iter_endpoints(&mut self) -> impl Iterator<Item = (EndpointId, &mut Endpoint)> {
        self.endpoints.iter_mut()
    }

    #[inline]
    pub fn get_cq(&mut self, id: CqId) -> &mut CompletionQueue {
        &mut self.resources.cqs[id.0]
    }

    pub fn get_counter(&mut self, id: CounterId) -> &mut Counter {
        &mut self.resources.counters[id.0]
    }

    pub fn get_av(&mut self, id: AvId) -> &mut AddressVector {
        &mut self.resources.avs[id.0]
    }

    /// The endpoints whose progress can change `target`.
    #[inline]
    pub fn get_bound_endpoints<'a>(&'a self, target: &'a PollTarget) -> &'a [EndpointId] {
        match target {
            PollTarget::Cq(id) => self.resources.cqs.get_bound_endpoints(id.0),
            PollTarget::Counter(id) if self.resources.region_counters.is_bound(*id) => {
                &self.endpoint_ids
            }
            PollTarget::Counter(id) => self.resources.counters.get_bound_endpoints(id.0),
            PollTarget::Endpoint(id) if self.endpoints.contains_key(*id) => {
                std::slice::from_ref(id)
            }
            PollTarget::Endpoint(_) => &[],
        }
    }

    #[inline]
    pub fn for_each_bound_endpoint(
        &mut self,
        target: PollTarget,
        mut visit_endpoint: impl FnMut(EndpointRef<'_>),
    ) {
        for index in 0..self.get_bound_endpoints(&target).len() {
            visit_endpoint(self.get_endpoint(self.get_bound_endpoints(&target)[index]));
        }
    }

    #[inline]
    pub fn make_progress(&mut self, target: PollTarget) {
        self.for_each_bound_endpoint(target, |mut endpoint| endpoint.make_progress());
    }

    /// Makes the threads that wait for `target` check it again.
    pub fn notify_waiters(&mut self, target: PollTarget) {
        self.for_each_bound_endpoint(target, |mut endpoint| endpoint.client().mark_progress());
    }

    /// For `fi_trywait`. After a success, progress threads serve the CQ's endpoints.
    pub fn prepare_cq_wait(&mut self, id: CqId) -> Result<()> {
        self.prepare_wait(PollTarget::Cq(id), |domain| domain.get_cq(id).prepare_wait())
    }

    /// The same for a counter.
    pub fn prepare_counter_wait(&mut self, id: CounterId) -> Result<()> {
        self.prepare_wait(PollTarget::Counter(id), |domain| domain.get_counter(id).prepare_wait())
    }

    fn prepare_wait(
        &mut self,
        target: PollTarget,
        prepare_object: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.make_progress(target);
        prepare_object(self)?;
        self.for_each_bound_endpoint(target, |mut endpoint| endpoint.wake_progress_thread());
        Ok(())
    }

    pub fn add_endpoint(&mut self, endpoint: Endpoint) -> EndpointId {
        OPEN_ENDPOINT_COUNT.fetch_add(1, Relaxed);
        let id = self.endpoints.insert(endpoint);
        self.endpoint_ids.push(id);
        id
    }

    pub fn remove_endpoint(&mut self, id: EndpointId) -> Endpoint {
        OPEN_ENDPOINT_COUNT.fetch_sub(1, Relaxed);
        self.endpoint_ids.retain(|&open_id| open_id != id);
        self.resources.cqs.unbind_endpoint(id);
        self.resources.counters.unbind_endpoint(id);
        self.resources.avs.unbind_endpoint(id);
        self.endpoints.remove(id).expect("an endpoint is closed only once")
    }

    pub fn add_cq(&mut self, cq: CompletionQueue) -> CqId {
        CqId(self.resources.cqs.insert(cq))
    }

    pub fn remove_cq(&mut self, id: CqId) -> Result<()> {
        self.resources.cqs.remove(id.0)
    }

    pub fn add_counter(&mut self, counter: Counter) -> CounterId {
        CounterId(self.resources.counters.insert(counter))
    }

    pub fn remove_counter(&mut self, id: CounterId) -> Result<()> {
        require(!self.resources.region_counters.is_bound(id), FI_EBUSY)?;
        self.resources.counters.remove(id.0)
    }

    pub fn add_av(&mut self, av: AddressVector) -> AvId {
        AvId(self.resources.avs.insert(av))
    }

    pub fn remove_av(&mut self, id: AvId) -> Result<()> {
        self.resources.avs.remove(id.0)
    }

    pub fn bind_av(&mut self, id: EndpointId, av: AvId) -> Result<()> {
        self.endpoints[id].bindings().bind_av(av)?;
        self.resources.avs.bind_endpoint(av.0, id);
        Ok(())
    }

    pub fn bind_cq(&mut self, id: EndpointId, cq: CqId, flags: u64) -> Result<()> {
        self.endpoints[id].bindings().bind_cq(cq, flags)?;
        self.resources.cqs.bind_endpoint(cq.0, id);
        if self.get_cq(cq).has_wait_signal() {
            self.endpoints[id].enable_auto_progress();
        }
        Ok(())
    }

    pub fn bind_counter(&mut self, id: EndpointId, counter: CounterId, flags: u64) -> Result<()> {
        self.endpoints[id].bindings().bind_counter(counter, flags)?;
        self.resources.counters.bind_endpoint(counter.0, id);
        if self.get_counter(counter).has_wait_signal() {
            self.endpoints[id].enable_auto_progress();
        }
        Ok(())
    }

    pub fn bind_region_counter(&mut self, key: u64, counter: CounterId, flags: u64) {
        self.resources.region_counters.bind_counter(key, counter, flags);
    }

    pub fn enable_endpoint(&mut self, id: EndpointId) -> Result<()> {
        let mut endpoint = EndpointRef::new(&mut self.endpoints[id], &mut self.resources);
        if endpoint.enable()? {
            for (&key, &region) in &self.regions {
                endpoint.expose_region(key, region);
            }
        }
        Ok(())
    }

    pub fn register_region(&mut self, key: u64, region: Region) -> Result<()> {
        require(!self.regions.contains_key(&key), FI_ENOKEY)?;
        self.regions.insert(key, region);
        for endpoint in self.endpoints.values_mut().filter(|endpoint| endpoint.is_enabled()) {
            EndpointRef::new(endpoint, &mut self.resources).expose_region(key, region);
        }
        Ok(())
    }

    /// Returns the endpoints that have started to revoke the MR.
    pub fn deregister_region(&mut self, key: u64) -> Vec<EndpointId> {
        self.regions.remove(&key);
        self.resources.region_counters.unbind_region(key);
        let revoke_window = |(id, endpoint)| {
            EndpointRef::new(endpoint, &mut self.resources).revoke_region(key).then_some(id)
        };
        self.endpoints.iter_mut().filter_map(revoke_window).collect()
    }

    pub fn remove_address(&mut self, av: AvId, fi_addr: u64) -> Result<()> {
        self.resources.avs[av.0].remove(fi_addr)?;
        for &id in self.resources.avs.get_bound_endpoints(av.0) {
            self.endpoints[id].remove_address(fi_addr);
        }
        Ok(())
    }
}
