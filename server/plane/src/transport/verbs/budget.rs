//! Accounts for what one engine pins besides its registration cache, over all adapters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::counters::VerbsCounters;
use super::sizing::round_to_pages;
use super::{Error, Sizing};

/// What pinned memory is used for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinnedUse {
    Receive,
    Send,
    Rings,
    /// The work and completion queues that a provider allocates.
    Queues,
}

pub struct PoolBudget {
    sizing: Sizing,
    counters: Arc<VerbsCounters>,
    /// Indexed by [`PinnedUse`].
    used_bytes: [AtomicU64; 4],
    /// Makes the check and the increase of a reservation one step.
    reservation_lock: Mutex<()>,
}

/// Bytes of a [`PoolBudget`], which are released when it is dropped.
pub struct Reservation {
    budget: Arc<PoolBudget>,
    purpose: PinnedUse,
    bytes: u64,
}

impl PoolBudget {
    pub fn new(sizing: &Sizing, counters: Arc<VerbsCounters>) -> Self {
        let (used_bytes, reservation_lock) = Default::default();
        Self { sizing: sizing.clone(), counters, used_bytes, reservation_lock }
    }

    pub fn get_used_bytes(&self, purpose: PinnedUse) -> u64 {
        self.used_bytes[purpose as usize].load(Relaxed)
    }

    fn sum_used_bytes(&self) -> u64 {
        self.used_bytes.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    /// How much the registration cache may pin now.
    pub fn get_cache_limit(&self) -> u64 {
        self.sizing.get_cache_limit(self.sum_used_bytes())
    }

    /// Reserves `bytes`, in whole pages. A reservation that `is_optional` leaves an eighth of the
    /// limit for those without which a trunk cannot connect.
    pub fn reserve(
        self: &Arc<Self>,
        purpose: PinnedUse,
        bytes: u64,
        is_optional: bool,
    ) -> Result<Reservation, Error> {
        let _guard = self.reservation_lock.lock();
        let (bytes, used_bytes) = (round_to_pages(bytes), self.sum_used_bytes());
        let Sizing { pool_bytes, engine_bytes, .. } = self.sizing;
        if used_bytes + bytes > pool_bytes - if is_optional { pool_bytes / 8 } else { 0 } {
            return Err(Error::PoolsExhausted { bytes, used_bytes, limit_bytes: pool_bytes });
        }
        if used_bytes + bytes + self.counters.cache_bytes.get() > engine_bytes {
            return Err(Error::CacheFull);
        }
        self.used_bytes[purpose as usize].fetch_add(bytes, Relaxed);
        Ok(Reservation { budget: self.clone(), purpose, bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used_bytes[self.purpose as usize].fetch_sub(self.bytes, Relaxed);
    }
}

#[test]
fn pools_and_cache_together_stay_within_budget() {
    const MIB: u64 = 1 << 20;
    let sizing = Sizing::new(&super::Settings::default(), 128 * MIB, None, 1).unwrap();
    let counters = Arc::<VerbsCounters>::default();
    let budget = Arc::new(PoolBudget::new(&sizing, counters.clone()));
    let reserve = |bytes, is_optional| budget.reserve(PinnedUse::Queues, bytes, is_optional);
    counters.cache_bytes.set(budget.get_cache_limit());
    assert!(reserve(40 * MIB, false).is_err_and(|error| error.is_out_of_memory()));
    let _first = reserve(20 * MIB, false).unwrap();
    counters.cache_bytes.set(budget.get_cache_limit());
    let _second = reserve(20 * MIB, true).unwrap();
    counters.cache_bytes.set(budget.get_cache_limit());
    assert!(reserve(20 * MIB, true).is_err() && reserve(20 * MIB, false).is_ok());
    assert!(reserve(30 * MIB, false).is_err_and(|error| !error.is_out_of_memory()));
}
