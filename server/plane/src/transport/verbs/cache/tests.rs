//! The cache against a fake kernel that records the pinned chunks.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::PinPurpose::{Grant, Write};
use super::*;

struct CacheFixture {
    cache: RegistrationCache<ChunkKey>,
    queue: VecDeque<CacheTask<ChunkKey>>,
    pinned_keys: Vec<ChunkKey>,
}

/// Each user has ten jobs.
fn make_key(job: u64, chunk: u64) -> ChunkKey {
    ChunkKey { job: JobInstance(job), area: AreaId(0), chunk, device: 0, uid: job as u32 / 10 }
}

impl CacheFixture {
    fn new(cap: usize, job_cap: usize, leave_pinned: bool) -> Self {
        Self {
            cache: RegistrationCache::new(cap, job_cap, leave_pinned),
            queue: [].into(),
            pinned_keys: Vec::new(),
        }
    }

    /// Carries out up to `tasks` tasks, and starts the next round.
    fn run_tasks(&mut self, tasks: usize) {
        self.queue.extend(self.cache.tasks.drain(..));
        for task in self.queue.drain(..tasks.min(self.queue.len())) {
            match task {
                CacheTask::Register(id, key) => {
                    self.pinned_keys.push(key);
                    self.cache.complete_registration(id, Ok(key));
                }
                CacheTask::Deregister(key) => {
                    self.pinned_keys.remove(
                        self.pinned_keys.iter().position(|pinned_key| *pinned_key == key).unwrap(),
                    );
                }
            }
            assert!(self.pinned_keys.len() <= self.cache.cap);
        }
        self.cache.start_round();
    }

    fn pin_keys(
        &mut self,
        keys: &[ChunkKey],
        purpose: PinPurpose,
    ) -> Option<SmallVec<[PinHandle; 2]>> {
        (0..5).find_map(|_| {
            let pins = self.cache.pin_keys(keys, purpose).ok();
            self.run_tasks(usize::MAX);
            pins
        })
    }

    fn access_chunks(&mut self, job: u64, chunks: impl IntoIterator<Item = u64>) {
        for chunk in chunks {
            let pin = self.pin_keys(&[make_key(job, chunk)], Write).unwrap().remove(0);
            self.cache.unpin_chunk(pin);
        }
        self.run_tasks(usize::MAX);
    }

    fn list_chunks(&self, job: u64) -> Vec<u64> {
        self.pinned_keys.iter().filter(|key| key.job.0 == job).map(|key| key.chunk).collect()
    }
}

#[test]
fn reused_chunk_registers_once_and_lru_entry_is_evicted() {
    let mut fixture = CacheFixture::new(4, 4, true);
    fixture.access_chunks(1, [0, 1, 2, 3, 0, 0, 4]);
    assert_eq!(fixture.list_chunks(1), [0, 2, 3, 4]);
    assert_eq!(
        fixture.cache.statistics,
        CacheStatistics { hit_count: 2, miss_count: 5, eviction_count: 1 }
    );
}

#[test]
fn chunks_are_deregistered_without_leave_pinned() {
    let mut fixture = CacheFixture::new(4, 4, false);
    fixture.access_chunks(1, [0, 0]);
    assert_eq!((fixture.pinned_keys.len(), fixture.cache.statistics.miss_count), (0, 2));
}

#[test]
fn sequential_scan_respects_job_cap_and_keeps_smaller_jobs_entries() {
    let mut fixture = CacheFixture::new(8, 8, true);
    fixture.access_chunks(1, 0..3);
    fixture.access_chunks(2, 0..100);
    assert_eq!((fixture.list_chunks(1).len(), fixture.list_chunks(2).len()), (3, 5));
    fixture.cache.job_cap = 4;
    fixture.access_chunks(2, [200]);
    assert_eq!(fixture.list_chunks(2).len(), 4);
}

#[test]
fn user_cap_limits_only_that_users_jobs() {
    let mut fixture = CacheFixture::new(32, 32, true);
    fixture.cache.user_cap = 8;
    fixture.access_chunks(11, 0..8);
    (1..=3).for_each(|job| fixture.access_chunks(job, 0..20));
    let chunk_counts = [1, 2, 3].map(|job| fixture.list_chunks(job).len());
    assert!(
        chunk_counts.iter().sum::<usize>() == 8 && !chunk_counts.contains(&0),
        "{chunk_counts:?}"
    );
    assert_eq!(fixture.list_chunks(11).len(), 8);

    let mut grants =
        |job| (0..8).filter_map(|chunk| fixture.pin_keys(&[make_key(job, chunk)], Grant)).count();
    assert_eq!([1, 2, 3, 4, 11].map(&mut grants), [2, 1, 1, 0, 2]);
    assert!(fixture.pin_keys(&[make_key(4, 10), make_key(4, 11)], Write).is_some());
}

#[test]
fn stalled_grants_do_not_block_other_jobs_or_writes() {
    let mut fixture = CacheFixture::new(8, 8, true);
    let mut grants =
        |job| (0..8).filter_map(|chunk| fixture.pin_keys(&[make_key(job, chunk)], Grant)).count();
    assert_eq!([1, 2, 3, 4].map(&mut grants), [2, 1, 1, 0]);
    assert!(fixture.pin_keys(&[make_key(1, 10), make_key(1, 11)], Write).is_some());
}

#[test]
fn invalidated_chunk_is_reregistered_while_old_pin_stays_valid() {
    let mut fixture = CacheFixture::new(4, 4, true);
    let invalidate = |fixture: &mut CacheFixture| {
        fixture.cache.invalidate_chunks(JobInstance(1), AreaId(0), 0..1)
    };
    fixture.cache.prefetch_registration(make_key(1, 0));
    assert!(!invalidate(&mut fixture));
    fixture.access_chunks(1, [1]);
    let previous_pin = fixture.pin_keys(&[make_key(1, 0)], Grant).unwrap().remove(0);
    assert!(invalidate(&mut fixture));
    fixture.access_chunks(1, [0]);
    assert_eq!(fixture.list_chunks(1), [0, 1, 0]);
    fixture.cache.unpin_chunk(previous_pin);
    assert!(invalidate(&mut fixture));
    fixture.run_tasks(usize::MAX);
    assert_eq!(fixture.list_chunks(1), [1]);
}

#[test]
fn registration_failure_evicts_idle_entries_and_retries_once() {
    let mut fixture = CacheFixture::new(4, 4, true);
    let fail_registration = |fixture: &mut CacheFixture| {
        let Some(CacheTask::Register(id, _)) = fixture.cache.tasks.pop() else {
            panic!("no registration")
        };
        fixture.cache.complete_registration(id, Err("no memory".into()));
        fixture.run_tasks(usize::MAX);
    };
    fixture.access_chunks(1, [0]);
    fixture.cache.prefetch_registration(make_key(2, 0));
    fail_registration(&mut fixture);
    assert_eq!(
        (fixture.pinned_keys.len(), fixture.cache.entries.len()),
        (1, 1),
        "a failed prefetch evicts nothing"
    );
    for _ in 0..2 {
        assert_eq!(fixture.cache.pin_keys(&[make_key(2, 0)], Write).unwrap_err(), PinError::Retry);
        fail_registration(&mut fixture);
        assert!(fixture.pinned_keys.is_empty());
    }
    assert_eq!(
        fixture.cache.pin_keys(&[make_key(2, 0)], Write).unwrap_err(),
        PinError::Failed("no memory".into())
    );
    fixture.access_chunks(2, [0]);
}

/// A transfer to one of two nodes from the other.
struct TestTransfer {
    to: usize,
    target: ChunkKey,
    source: Vec<ChunkKey>,
    grant: Option<PinHandle>,
    write: Option<SmallVec<[PinHandle; 2]>>,
}

proptest! {
    #[test]
    fn full_caches_complete_all_transfers_without_evicting_pinned_chunks(
        cap in 4..10usize,
        job_cap in 4..10usize,
        leave_pinned: bool,
        tasks_per_round in 1..4usize,
        requested in prop::collection::vec((0..2usize, 0..3u64, 0..12u64, 0..12u64, 1..=2u64), 1..60),
    ) {
        let mut nodes = [(); 2].map(|()| CacheFixture::new(cap, job_cap, leave_pinned));
        let mut transfers: Vec<_> = (requested.iter())
            .map(|&(to, job, target, source, chunk_count)| TestTransfer {
                to,
                target: make_key(job, target),
                source: (source..source + chunk_count).map(|chunk| make_key(job, chunk)).collect(),
                grant: None,
                write: None,
            })
            .collect();
        for _ in 0..20 * requested.len() {
            transfers.retain_mut(|TestTransfer { to, target, source, grant, write }| {
                let from = 1 - *to;
                if let Some(pins) = write.take() {
                    assert!(source.iter().all(|key| nodes[from].pinned_keys.contains(key)));
                    assert!(nodes[*to].pinned_keys.contains(target));
                    pins.into_iter().for_each(|pin| nodes[from].cache.unpin_chunk(pin));
                    nodes[*to].cache.unpin_chunk(grant.take().unwrap());
                    return false;
                }
                match grant {
                    None => *grant = nodes[*to].cache.pin_keys(&[*target], Grant).ok().map(|mut pins| pins.remove(0)),
                    Some(_) => *write = nodes[from].cache.pin_keys(source, Write).ok(),
                }
                true
            });
            nodes.iter_mut().for_each(|node| node.run_tasks(tasks_per_round));
        }
        assert_eq!(transfers.len(), 0);
        for node in &mut nodes {
            assert!((0..3).all(|job| node.cache.invalidate_chunks(JobInstance(job), AreaId(0), 0..20)));
            node.run_tasks(usize::MAX);
            assert!(node.pinned_keys.is_empty() && node.cache.jobs.is_empty() && node.cache.granted_count == 0);
        }
    }
}
