//! Memory regions (MRs) that peers may access.
//!
//! An MR belongs to a domain. Each enabled endpoint of that domain exposes it as one of its
//! driver's windows, under the MR's key.

use rustc_hash::FxHashMap;
use trunkline::raw::{Driver, Started, WindowBuffer, WindowId};

use crate::ids::CounterId;

#[derive(Clone, Copy)]
pub struct Region {
    pub buffer: WindowBuffer,
    /// The address by which peers refer to the first byte of `buffer`.
    pub base_address: u64,
}

/// The counters that `fi_mr_bind` has bound to MRs.
#[derive(Default)]
pub struct RegionCounters {
    /// Each counter, with the completion flags that it counts.
    by_key: FxHashMap<u64, Vec<(u64, CounterId)>>,
    /// By the index of a counter that has any.
    binding_counts: FxHashMap<usize, usize>,
}

impl RegionCounters {
    pub fn bind_counter(&mut self, key: u64, counter: CounterId, flags: u64) {
        self.by_key.entry(key).or_default().push((flags, counter));
        *self.binding_counts.entry(counter.0).or_default() += 1;
    }

    pub fn unbind_region(&mut self, key: u64) {
        for (_, counter) in self.by_key.remove(&key).unwrap_or_default() {
            if let Some(count @ 2..) = self.binding_counts.remove(&counter.0) {
                self.binding_counts.insert(counter.0, count - 1);
            }
        }
    }

    #[inline]
    pub fn is_bound(&self, counter: CounterId) -> bool {
        self.binding_counts.contains_key(&counter.0)
    }

    pub fn select_counters(&self, key: u64, access_flags: u64) -> impl Iterator<Item = CounterId> {
        let counters = self.by_key.get(&key).into_iter().flatten();
        counters.filter(move |(flags, _)| flags & access_flags != 0).map(|&(_, id)| id)
    }
}

/// The MRs that one endpoint exposes.
#[derive(Default)]
pub struct WindowTable {
    by_key: FxHashMap<u64, WindowId>,
    pending_revocation_count: usize,
    has_exposed_memory: bool,
}

impl WindowTable {
    /// Returns whether `region` is the first MR that the endpoint has ever exposed.
    pub fn expose_region(&mut self, driver: &mut Driver, key: u64, region: Region) -> bool {
        self.by_key.insert(key, driver.expose_with_key(key, region.base_address, region.buffer));
        !std::mem::replace(&mut self.has_exposed_memory, true)
    }

    /// Returns `None` if `key` is not exposed. Otherwise the operation's completion must call
    /// [`finish_revocation`](Self::finish_revocation).
    pub fn start_revocation(
        &mut self,
        driver: &mut Driver,
        key: u64,
    ) -> Option<trunkline::Result<Started>> {
        let window = self.by_key.remove(&key)?;
        self.pending_revocation_count += 1;
        Some(driver.start_revoke(window))
    }

    pub fn finish_revocation(&mut self) {
        self.pending_revocation_count -= 1;
    }

    pub fn has_pending_revocations(&self) -> bool {
        self.pending_revocation_count != 0
    }

    /// Stays true after the last MR is closed.
    #[inline]
    pub fn has_exposed_memory(&self) -> bool {
        self.has_exposed_memory
    }
}
