//! The part of an address that all endpoints of a job on one node share, stored once.
//!
//! A table with an entry for each peer keeps a prefix and a number: 12 bytes instead of 64.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::address::Address;
use crate::ids::EndpointNumber;

thread_local! {
    /// A thread's own set needs no lock, which `fork` could leave held.
    static PREFIXES: RefCell<FxHashSet<Arc<Address>>> = RefCell::default();
}

/// An [`Address`] without its endpoint number.
#[derive(Debug, Clone)]
pub struct AddressPrefix(Arc<Address>);

impl AddressPrefix {
    /// Splits `address`. Equal prefixes that one thread creates share their memory.
    pub fn split_address(address: &Address) -> (Self, EndpointNumber) {
        let prefix = address.with_number(EndpointNumber(0));
        let interned = PREFIXES.try_with(|set| intern_prefix(&mut set.borrow_mut(), prefix));
        (Self(interned.unwrap_or_else(|_| Arc::new(prefix))), address.id().number)
    }

    /// The address of endpoint `number`.
    #[inline]
    pub fn to_address(&self, number: EndpointNumber) -> Address {
        self.0.with_number(number)
    }
}

fn intern_prefix(set: &mut FxHashSet<Arc<Address>>, prefix: Address) -> Arc<Address> {
    if let Some(interned) = set.get(&prefix) {
        return interned.clone();
    }
    // Unused prefixes are dropped before the set would grow, at a constant amortized cost.
    if set.len() == set.capacity() {
        set.retain(|interned| Arc::strong_count(interned) > 1);
        set.shrink_to(2 * set.len());
        set.reserve(set.len());
    }
    let interned = Arc::new(prefix);
    set.insert(interned.clone());
    interned
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Contact;
    use crate::ids::{EndpointId, JobInstance, NodeId};

    #[test]
    fn equal_prefixes_are_shared_and_unused_ones_are_dropped() {
        let build_address = |job, number| {
            let (job, number) = (JobInstance(job), EndpointNumber(number));
            Address::new(EndpointId { node: NodeId(1), job, number }, Contact::default())
        };
        let (first, number) = AddressPrefix::split_address(&build_address(0, 5));
        assert_eq!(first.to_address(number), build_address(0, 5));
        (1..1000).for_each(|job| drop(AddressPrefix::split_address(&build_address(job, 0))));
        assert!(PREFIXES.with_borrow(|set| set.len()) < 10);
        assert!(Arc::ptr_eq(&first.0, &AddressPrefix::split_address(&build_address(0, 6)).0.0));
    }
}
