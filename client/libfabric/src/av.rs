//! An address vector (AV): the table from `fi_addr_t` values to endpoint addresses.
//!
//! An `fi_addr_t` is an index in its low half. In an `FI_AV_MAP` its high half is the generation of
//! that index, so a removed value stays invalid. `FI_AV_TABLE` must reuse the same value.

use std::collections::BTreeSet;

use trunkline::Address;
use trunkline::raw::{AddressPrefix, EndpointNumber};

use crate::abi::FI_EINVAL;
use crate::error::{ErrorCode, Result};

#[inline]
pub fn get_index(fi_addr: u64) -> usize {
    fi_addr as u32 as usize
}

#[inline]
pub fn get_generation(fi_addr: u64) -> u32 {
    (fi_addr >> 32) as u32
}

struct Slot {
    /// That of its address, or of the next one that is inserted here.
    generation: u32,
    /// `None` if it is free.
    prefix: Option<AddressPrefix>,
    number: EndpointNumber,
}

pub struct AddressVector {
    slots: Vec<Slot>,
    free_indices: BTreeSet<usize>,
    has_generations: bool,
}

impl AddressVector {
    pub fn new(has_generations: bool) -> Self {
        Self { slots: Vec::new(), free_indices: BTreeSet::new(), has_generations }
    }

    /// Uses the lowest free index. Nothing is connected until an endpoint uses it.
    pub fn insert(&mut self, address: Address) -> u64 {
        let (prefix, number) = AddressPrefix::split_address(&address);
        let index = self.free_indices.pop_first().unwrap_or_else(|| {
            self.slots.push(Slot { generation: 0, prefix: None, number });
            self.slots.len() - 1
        });
        let slot = &mut self.slots[index];
        (slot.prefix, slot.number) = (Some(prefix), number);
        u64::from(slot.generation) << 32 | index as u64
    }

    pub fn get(&self, fi_addr: u64) -> Result<Address> {
        let slot = self.slots.get(get_index(fi_addr));
        let slot = slot.filter(|slot| slot.generation == get_generation(fi_addr));
        let address = slot.and_then(|slot| Some(slot.prefix.as_ref()?.to_address(slot.number)));
        address.ok_or(ErrorCode(FI_EINVAL))
    }

    pub fn remove(&mut self, fi_addr: u64) -> Result<()> {
        self.get(fi_addr)?;
        let slot = &mut self.slots[get_index(fi_addr)];
        slot.generation = slot.generation.wrapping_add(self.has_generations.into());
        slot.prefix = None;
        self.free_indices.insert(get_index(fi_addr));
        Ok(())
    }
}
