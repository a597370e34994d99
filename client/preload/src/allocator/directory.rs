//! The list of a process's converted pages, at the start of its arena, for local ranks to read.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use trunkline_proto::shm::{Bytes, MemoryFile, Shared};

/// It names the layout too: a rank of another release finds no arena.
pub const ARENA_NAME: &str = "trunkline-arena-1";
/// Also bounds the mappings that conversions add to the process.
pub const MAX_RUN_COUNT: usize = 1024;

/// Consecutive converted pages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub addresses: Range<usize>,
    /// Where they start in the arena.
    pub offset: u64,
}

/// A value in the owner's memory that no later process with its id has at that address.
#[derive(Debug, Clone, Copy)]
pub struct OwnerToken {
    pub address: usize,
    pub value: u64,
}

#[repr(C)]
struct DirectoryLayout {
    /// The arena's inode, which is the value of the token.
    inode: AtomicU64,
    /// The address of `inode` in the owner.
    token_address: AtomicU64,
    owner_pid: AtomicU64,
    runs: RunTable,
}

/// A list of runs with one writer, whose readers take no lock.
#[repr(C)]
pub struct RunTable {
    /// A sequence lock for the remaining fields: it is odd while they change.
    sequence: AtomicU64,
    run_count: AtomicU64,
    /// The start, end and offset of each run, in ascending order.
    runs: [[AtomicU64; 3]; MAX_RUN_COUNT],
}

pub struct Directory(Shared<Bytes>);

impl Directory {
    pub fn map(file: &MemoryFile) -> io::Result<Self> {
        file.map(0, size_of::<DirectoryLayout>(), None).map(Self)
    }

    /// Maps the directory of a new arena, and makes this process its owner.
    pub fn create(file: &MemoryFile) -> io::Result<Self> {
        let directory = Self::map(file)?;
        let layout = directory.get_layout();
        layout.inode.store(file.inode(), Relaxed);
        layout.token_address.store(layout.inode.as_ptr().addr() as u64, Relaxed);
        layout.owner_pid.store(std::process::id().into(), Release);
        Ok(directory)
    }

    fn get_layout(&self) -> &DirectoryLayout {
        // SAFETY: the mapping is aligned to a page and has the layout's size, and that holds only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// Returns the token if the process with `pid` owns the arena.
    pub fn get_token(&self, pid: i32) -> Option<OwnerToken> {
        let layout = self.get_layout();
        (layout.owner_pid.load(Acquire) == pid as u64).then(|| OwnerToken {
            address: layout.token_address.load(Relaxed) as usize,
            value: layout.inode.load(Relaxed),
        })
    }

    /// See [`RunTable::publish_runs`].
    pub fn publish_runs(&mut self, runs: impl Iterator<Item = Run>) {
        self.get_layout().runs.publish_runs(runs);
    }

    /// Returns the run that contains `address`, unless the list is being changed.
    pub fn find_run(&self, address: usize) -> Option<Run> {
        let run = self.get_layout().runs.find_next_run(address).flatten();
        run.filter(|run| run.addresses.contains(&address))
    }
}

impl RunTable {
    pub const fn new() -> Self {
        let runs = [const { [const { AtomicU64::new(0) }; 3] }; MAX_RUN_COUNT];
        Self { sequence: AtomicU64::new(0), run_count: AtomicU64::new(0), runs }
    }

    /// Replaces the list with the first [`MAX_RUN_COUNT`] of `runs`, which are in ascending order.
    pub fn publish_runs(&self, runs: impl Iterator<Item = Run>) {
        self.sequence.fetch_add(1, Relaxed);
        fence(Release);
        let mut run_count = 0;
        for ([start, end, offset], run) in self.runs.iter().zip(runs) {
            start.store(run.addresses.start as u64, Relaxed);
            end.store(run.addresses.end as u64, Relaxed);
            offset.store(run.offset, Relaxed);
            run_count += 1;
        }
        self.run_count.store(run_count, Relaxed);
        self.sequence.fetch_add(1, Release);
    }

    /// Returns the first run that ends after `address`, if there is one. The outer `None` means that
    /// the list is being changed, or that the run may be one that did not fit in it.
    fn find_next_run(&self, address: usize) -> Option<Option<Run>> {
        let sequence = self.sequence.load(Acquire);
        let runs = self.runs.get(..self.run_count.load(Relaxed) as usize)?;
        let index = runs.partition_point(|[_, end, _]| end.load(Relaxed) <= address as u64);
        let run = runs.get(index).map(|words| {
            let [start, end, offset] = words.each_ref().map(|word| word.load(Relaxed));
            Run { addresses: start as usize..end as usize, offset }
        });
        fence(Acquire);
        let is_stable = sequence.is_multiple_of(2) && self.sequence.load(Relaxed) == sequence;
        (is_stable && index < MAX_RUN_COUNT).then_some(run)
    }

    /// Returns false only if no run overlaps `addresses`.
    pub fn may_overlap(&self, addresses: &Range<usize>) -> bool {
        self.find_next_run(addresses.start)
            .is_none_or(|run| run.is_some_and(|run| run.addresses.start < addresses.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_is_excluded_only_within_the_published_runs() {
        let table = RunTable::new();
        let build_run =
            |index: usize| Run { addresses: 20 * index + 10..20 * index + 20, offset: 0 };
        table.publish_runs((0..2).map(build_run));
        let overlaps =
            [0..10, 0..11, 19..20, 20..30, 0..99, 40..99].map(|range| table.may_overlap(&range));
        assert_eq!(overlaps, [false, true, true, false, true, false]);

        table.publish_runs((0..=MAX_RUN_COUNT).map(build_run));
        assert!(table.may_overlap(&build_run(MAX_RUN_COUNT).addresses));
        assert!(!table.may_overlap(&(20..30)));
    }
}
