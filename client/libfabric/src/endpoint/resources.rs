//! The CQs, counters and AVs of a domain: the objects that its endpoints are bound to.

use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::abi::FI_EBUSY;
use crate::av::AddressVector;
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::error::{Result, require};
use crate::ids::EndpointId;
use crate::mr::RegionCounters;

/// A group of independent tables, so that an endpoint can borrow it beside its own state.
#[derive(Default)]
pub struct Resources {
    pub cqs: BindingTable<CompletionQueue>,
    pub counters: BindingTable<Counter>,
    pub avs: BindingTable<AddressVector>,
    pub region_counters: RegionCounters,
}

/// Objects of one class, each with the endpoints that are bound to it.
pub struct BindingTable<T> {
    slots: Slab<(T, Vec<EndpointId>)>,
}

impl<T> Default for BindingTable<T> {
    fn default() -> Self {
        Self { slots: Slab::new() }
    }
}

impl<T> BindingTable<T> {
    pub fn insert(&mut self, object: T) -> usize {
        self.slots.insert((object, Vec::new()))
    }

    /// Fails with `FI_EBUSY` while an endpoint is bound to the object.
    pub fn remove(&mut self, index: usize) -> Result<()> {
        require(self.get_bound_endpoints(index).is_empty(), FI_EBUSY)?;
        self.slots.remove(index);
        Ok(())
    }

    #[inline]
    pub fn get_bound_endpoints(&self, index: usize) -> &[EndpointId] {
        &self.slots[index].1
    }

    pub fn bind_endpoint(&mut self, index: usize, id: EndpointId) {
        let (_, endpoints) = &mut self.slots[index];
        if !endpoints.contains(&id) {
            endpoints.push(id);
        }
    }

    pub fn unbind_endpoint(&mut self, id: EndpointId) {
        for (_, (_, endpoints)) in &mut self.slots {
            endpoints.retain(|&bound_id| bound_id != id);
        }
    }
}

impl<T> Index<usize> for BindingTable<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.slots[index].0
    }
}

impl<T> IndexMut<usize> for BindingTable<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.slots[index].0
    }
}
