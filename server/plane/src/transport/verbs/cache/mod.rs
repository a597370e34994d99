//! The registration cache's policy: which chunks are pinned, for which job, and which are evicted.
//!
//! It does no I/O, and emits [`CacheTask`]s that must be executed in order.
//!
//! A write waits for nothing but its registration, while a grant waits for another node's write.
//! So grants get at most half of the cache and of a job's or a user's cap, and two full nodes
//! cannot wait for each other.

mod fair_share;

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;
use trunkline_proto::ids::{AreaId, JobInstance};

pub(super) use self::fair_share::is_within_fair_share;
use crate::transport::PinError;

/// Identifies the registration of one chunk on one adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChunkKey {
    pub job: JobInstance,
    pub area: AreaId,
    pub chunk: u64,
    pub device: usize,
    /// The job's user.
    pub uid: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EntryId(usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinPurpose {
    Write,
    Grant,
}

/// Keeps a chunk registered, until it is given to [`RegistrationCache::unpin_chunk`].
#[derive(Debug)]
#[must_use]
pub struct PinHandle(EntryId, PinPurpose);

/// Whether the cache has a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RegistrationState {
    Absent,
    Registering,
    Ready,
}

pub enum CacheTask<Registration> {
    /// To be answered with [`RegistrationCache::complete_registration`].
    Register(EntryId, ChunkKey),
    Deregister(Registration),
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct CacheStatistics {
    pub hit_count: u64,
    pub miss_count: u64,
    pub eviction_count: u64,
}

enum EntryState<Registration> {
    Registering,
    Ready(Registration),
    Failed(String),
}

struct CacheEntry<Registration> {
    key: ChunkKey,
    state: EntryState<Registration>,
    pins: u32,
    /// How many of the pins are grants.
    grants: u32,
    /// Its key in its job's LRU list of idle entries.
    lru_stamp: u64,
    /// It cannot be evicted before this round, because a request is waiting for it.
    reserved_until: u64,
    is_used: bool,
    /// Whether its registration has failed once already, for the request that waits for it.
    is_retry: bool,
    /// Whether it is in `index`. If not, it is removed as soon as it is idle.
    is_indexed: bool,
}

#[derive(Default)]
struct JobUsage {
    uid: u32,
    entries: usize,
    granted_count: usize,
    /// Least recently used first.
    idle_entries: BTreeMap<u64, EntryId>,
}

/// The jobs whose entries may be evicted.
#[derive(Clone, Copy)]
enum EvictionScope {
    OneJob(JobInstance),
    User(u32),
    All,
}

pub struct RegistrationCache<Registration> {
    /// In chunks, as are the other caps.
    cap: usize,
    pub job_cap: usize,
    pub user_cap: usize,
    leave_pinned: bool,
    entries: Slab<CacheEntry<Registration>>,
    index: BTreeMap<ChunkKey, EntryId>,
    jobs: FxHashMap<JobInstance, JobUsage>,
    granted_count: usize,
    lru_clock: u64,
    round: u64,
    /// Whether a request in this round failed because of a reservation that may expire.
    pub needs_next_round: bool,
    pub tasks: Vec<CacheTask<Registration>>,
    pub statistics: CacheStatistics,
}

impl<Registration> RegistrationCache<Registration> {
    pub fn new(cap: usize, job_cap: usize, leave_pinned: bool) -> Self {
        Self {
            cap,
            job_cap,
            user_cap: cap,
            leave_pinned,
            entries: Slab::new(),
            index: BTreeMap::new(),
            jobs: FxHashMap::default(),
            granted_count: 0,
            lru_clock: 0,
            round: 0,
            needs_next_round: false,
            tasks: Vec::new(),
            statistics: CacheStatistics::default(),
        }
    }

    /// Sets the cap, and evicts what exceeds it as soon as that is idle.
    pub fn set_cap(&mut self, cap: usize) {
        self.cap = cap;
        while self.entries.len() > cap && self.evict_entry(EvictionScope::All, &[]) {}
    }

    pub fn evict_idle_entries(&mut self) {
        while self.evict_entry(EvictionScope::All, &[]) {}
    }

    /// Whether `key` could be added without an eviction.
    pub fn has_space(&self, key: ChunkKey) -> bool {
        self.find_exceeded_limit(key, 1).is_none()
    }

    pub fn get_registration_state(&self, key: ChunkKey) -> RegistrationState {
        match self.index.get(&key).map(|id| &self.entries[id.0].state) {
            None => RegistrationState::Absent,
            Some(EntryState::Ready(_)) => RegistrationState::Ready,
            Some(_) => RegistrationState::Registering,
        }
    }

    /// Starts a round. A waiting request must be repeated in each round, or it loses its
    /// reservation.
    pub fn start_round(&mut self) {
        self.round += 1;
        self.needs_next_round = false;
    }

    /// Pins all of `keys`, which are one job's, or none.
    pub fn pin_keys(
        &mut self,
        keys: &[ChunkKey],
        purpose: PinPurpose,
    ) -> Result<SmallVec<[PinHandle; 2]>, PinError> {
        if purpose == PinPurpose::Grant && !self.may_grant(keys[0]) || !self.admit_keys(keys) {
            return Err(PinError::Retry);
        }
        let ids: SmallVec<[EntryId; 2]> = keys.iter().map(|key| self.index[key]).collect();
        let mut is_ready = true;
        for &id in &ids {
            let entry = &mut self.entries[id.0];
            let has_waiter =
                std::mem::replace(&mut entry.reserved_until, self.round + 2) > self.round;
            is_ready &= matches!(entry.state, EntryState::Ready(_));
            match &mut entry.state {
                EntryState::Failed(reason) if has_waiter && entry.is_retry => {
                    let reason = std::mem::take(reason);
                    self.remove(id);
                    return Err(PinError::Failed(reason));
                }
                EntryState::Failed(_) => {
                    (entry.state, entry.is_retry) = (EntryState::Registering, has_waiter);
                    self.jobs
                        .entry(entry.key.job)
                        .or_default()
                        .idle_entries
                        .remove(&entry.lru_stamp);
                    self.tasks.push(CacheTask::Register(id, entry.key));
                }
                _ => {}
            }
        }
        if !is_ready {
            return Err(PinError::Retry);
        }
        Ok(ids.into_iter().map(|id| self.add_pin(id, purpose)).collect())
    }

    /// Starts to register `key` ahead of its use, if the limits allow it.
    pub fn prefetch_registration(&mut self, key: ChunkKey) {
        let needs_next_round = self.needs_next_round;
        self.admit_keys(&[key]);
        self.needs_next_round = needs_next_round;
    }

    pub fn get_registration(&self, pin: &PinHandle) -> &Registration {
        match &self.entries[pin.0.0].state {
            EntryState::Ready(registration) => registration,
            _ => unreachable!("only a registered chunk is pinned"),
        }
    }

    pub fn unpin_chunk(&mut self, PinHandle(id, purpose): PinHandle) {
        let is_within_cap = self.entries.len() <= self.cap;
        let entry = &mut self.entries[id.0];
        entry.pins -= 1;
        if purpose == PinPurpose::Grant {
            entry.grants -= 1;
            if entry.grants == 0 {
                self.granted_count -= 1;
                self.jobs.entry(entry.key.job).or_default().granted_count -= 1;
            }
        }
        if entry.pins == 0 {
            let is_retained = entry.is_indexed
                && (self.leave_pinned && is_within_cap || entry.reserved_until > self.round);
            if is_retained { self.mark_idle(id) } else { self.remove(id) }
        }
    }

    pub fn complete_registration(&mut self, id: EntryId, result: Result<Registration, String>) {
        let entry = &mut self.entries[id.0];
        let has_failed = result.is_err();
        entry.state = result.map_or_else(EntryState::Failed, EntryState::Ready);
        if !entry.is_indexed || has_failed && entry.reserved_until <= self.round {
            return self.remove(id);
        }
        // The kernel's limit may be below the cache's, so evict all idle entries before the retry.
        if has_failed {
            self.evict_idle_entries();
        }
        self.mark_idle(id);
    }

    /// Drops the chunks of a range from lookups. Returns `false` while one is being registered.
    pub fn invalidate_chunks(
        &mut self,
        job: JobInstance,
        area: AreaId,
        chunks: Range<u64>,
    ) -> bool {
        let key = |chunk| ChunkKey { job, area, chunk, device: 0, uid: 0 };
        let range = self.index.range(key(chunks.start)..key(chunks.end));
        let is_registering =
            |id: &EntryId| matches!(self.entries[id.0].state, EntryState::Registering);
        let (pending_ids, ids): (Vec<_>, Vec<_>) =
            range.map(|(_, id)| *id).partition(is_registering);
        ids.into_iter().for_each(|id| self.invalidate_entry(id));
        pending_ids.is_empty()
    }

    /// Drops the chunks of a failed adapter from lookups, and removes each once it is idle.
    pub fn invalidate_device(&mut self, device: usize) {
        let entries = self.index.iter().filter(|(key, _)| key.device == device);
        let ids: Vec<_> = entries.map(|(_, id)| *id).collect();
        ids.into_iter().for_each(|id| self.invalidate_entry(id));
    }

    fn invalidate_entry(&mut self, id: EntryId) {
        let entry = &mut self.entries[id.0];
        if entry.pins == 0 && !matches!(entry.state, EntryState::Registering) {
            return self.remove(id);
        }
        entry.is_indexed = false;
        self.index.remove(&entry.key);
    }

    fn may_grant(&self, key: ChunkKey) -> bool {
        let job_chunk_count = self.jobs.get(&key.job).map_or(0, |job| job.granted_count);
        let has_fair_share = |cap: usize, granted_count| {
            is_within_fair_share(job_chunk_count, (cap / 2).saturating_sub(granted_count))
        };
        self.index.get(&key).is_some_and(|id| self.entries[id.0].grants > 0)
            || job_chunk_count < self.job_cap / 2
                && has_fair_share(self.cap, self.granted_count)
                && has_fair_share(
                    self.user_cap,
                    self.sum_over_user(key.uid, |job| job.granted_count),
                )
    }

    /// Sums `count` over the jobs of `uid`. Returns 0 without a search if users have no limit.
    fn sum_over_user(&self, uid: u32, count: impl Fn(&JobUsage) -> usize) -> usize {
        let jobs = self.jobs.values().filter(|job| job.uid == uid);
        if self.user_cap < self.cap { jobs.map(count).sum() } else { 0 }
    }

    /// Returns the scope whose limit `missing_count` more entries would exceed, if any.
    fn find_exceeded_limit(
        &self,
        ChunkKey { job, uid, .. }: ChunkKey,
        missing_count: usize,
    ) -> Option<EvictionScope> {
        let job_chunk_count = self.jobs.get(&job).map_or(0, |job| job.entries);
        if job_chunk_count + missing_count > self.job_cap {
            Some(EvictionScope::OneJob(job))
        } else if self.sum_over_user(uid, |job| job.entries) + missing_count > self.user_cap {
            Some(EvictionScope::User(uid))
        } else {
            (self.entries.len() + missing_count > self.cap).then_some(EvictionScope::All)
        }
    }

    /// Creates entries for all of `keys`. Returns false if the limits do not allow it.
    fn admit_keys(&mut self, keys: &[ChunkKey]) -> bool {
        let missing_count = keys.iter().filter(|key| !self.index.contains_key(key)).count();
        while missing_count > 0
            && let Some(scope) = self.find_exceeded_limit(keys[0], missing_count)
        {
            if !self.evict_entry(scope, keys) {
                return false;
            }
        }
        for &key in keys {
            if !self.index.contains_key(&key) {
                let id = EntryId(self.entries.insert(CacheEntry {
                    key,
                    state: EntryState::Registering,
                    pins: 0,
                    grants: 0,
                    lru_stamp: 0,
                    reserved_until: 0,
                    is_used: false,
                    is_retry: false,
                    is_indexed: true,
                }));
                self.index.insert(key, id);
                let job = self.jobs.entry(key.job).or_default();
                (job.uid, job.entries) = (key.uid, job.entries + 1);
                self.tasks.push(CacheTask::Register(id, key));
                self.statistics.miss_count += 1;
            }
        }
        true
    }

    /// Evicts the least recently used idle entry of the job in `scope` that has the most entries,
    /// so that one job's sequential scan does not evict other jobs' entries.
    fn evict_entry(&mut self, scope: EvictionScope, excluded_keys: &[ChunkKey]) -> bool {
        let mut is_any_reserved = false;
        let mut is_evictable = |id: &&EntryId| {
            let entry = &self.entries[id.0];
            is_any_reserved |= entry.reserved_until > self.round;
            entry.reserved_until <= self.round && !excluded_keys.contains(&entry.key)
        };
        let jobs = self.jobs.iter().filter(|(instance, job)| match scope {
            EvictionScope::OneJob(owner) => owner == **instance,
            EvictionScope::User(uid) => uid == job.uid,
            EvictionScope::All => true,
        });
        let oldest_entry = jobs.filter_map(|(_, job)| {
            Some((job.entries, *job.idle_entries.values().find(&mut is_evictable)?))
        });
        let Some((_, victim)) = oldest_entry.max_by_key(|(entries, _)| *entries) else {
            self.needs_next_round |= is_any_reserved;
            return false;
        };
        self.remove(victim);
        self.statistics.eviction_count += 1;
        true
    }

    fn add_pin(&mut self, id: EntryId, purpose: PinPurpose) -> PinHandle {
        let entry = &mut self.entries[id.0];
        let job = self.jobs.entry(entry.key.job).or_default();
        job.idle_entries.remove(&entry.lru_stamp);
        self.statistics.hit_count += u64::from(entry.is_used);
        (entry.is_used, entry.reserved_until) = (true, 0);
        entry.pins += 1;
        if purpose == PinPurpose::Grant {
            entry.grants += 1;
            if entry.grants == 1 {
                self.granted_count += 1;
                job.granted_count += 1;
            }
        }
        PinHandle(id, purpose)
    }

    fn mark_idle(&mut self, id: EntryId) {
        self.lru_clock += 1;
        let entry = &mut self.entries[id.0];
        entry.lru_stamp = self.lru_clock;
        self.jobs.entry(entry.key.job).or_default().idle_entries.insert(entry.lru_stamp, id);
    }

    fn remove(&mut self, id: EntryId) {
        let entry = self.entries.remove(id.0);
        if entry.is_indexed {
            self.index.remove(&entry.key);
        }
        let job = self.jobs.entry(entry.key.job).or_default();
        job.idle_entries.remove(&entry.lru_stamp);
        job.entries -= 1;
        if job.entries == 0 {
            self.jobs.remove(&entry.key.job);
        }
        if let EntryState::Ready(registration) = entry.state {
            self.tasks.push(CacheTask::Deregister(registration));
        }
    }
}

#[cfg(test)]
mod tests;
