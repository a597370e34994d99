//! The table of the program's large allocations.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::MIN_BUFFER_BYTES;

const SHARD_COUNT: usize = 16;
/// glibc gives each thread's arena heaps of this size and alignment, so threads use different shards.
const THREAD_HEAP_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    pub len: usize,
    /// Whether the arena may have a block for it.
    pub has_block: bool,
}

/// Allocations by address.
pub type ShardGuard = MutexGuard<'static, BTreeMap<usize, Allocation>>;

#[repr(align(128))]
struct Shard(Mutex<BTreeMap<usize, Allocation>>);

static SHARDS: [Shard; SHARD_COUNT] = [const { Shard(Mutex::new(BTreeMap::new())) }; SHARD_COUNT];

/// Pointers above this are glibc's blocks. It is 0 while allocations are tracked, so that one
/// comparison excludes both a null pointer and another allocator's.
static UNTRACKED_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn start_tracking() {
    UNTRACKED_LIMIT.store(0, Relaxed);
}

pub fn is_tracking() -> bool {
    UNTRACKED_LIMIT.load(Relaxed) == 0
}

/// # Safety
/// `pointer` must be null or an allocated block.
#[inline(always)]
pub unsafe fn may_be_tracked(pointer: *mut c_void) -> bool {
    // SAFETY: glibc keeps a block's size in the word before it, where `free` reads it next. The
    // size is at least the requested one, and other threads change only its flag bits.
    pointer.addr() > UNTRACKED_LIMIT.load(Relaxed)
        && unsafe { AtomicUsize::from_ptr(pointer.cast::<usize>().sub(1)) }.load(Relaxed)
            >= MIN_BUFFER_BYTES
}

fn lock_shard(index: usize) -> ShardGuard {
    SHARDS[index % SHARD_COUNT].0.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the allocation that was still recorded at `address`.
pub fn insert_allocation(address: usize, allocation: Allocation) -> Option<Allocation> {
    lock_shard(address / THREAD_HEAP_BYTES).insert(address, allocation)
}

pub fn remove_allocation(address: usize) -> Option<Allocation> {
    lock_shard(address / THREAD_HEAP_BYTES).remove(&address)
}

/// Returns the addresses of the allocation that contains `buffer`, and sets its `has_block`.
pub fn claim_allocation(buffer: &Range<usize>) -> Option<Range<usize>> {
    // Most buffers lie near the start of their allocation, so its shard is searched first.
    let first_index = buffer.start / THREAD_HEAP_BYTES + SHARD_COUNT;
    (0..SHARD_COUNT).find_map(|distance| {
        let mut shard = lock_shard(first_index - distance);
        let (&start, allocation) = shard.range_mut(..=buffer.start).next_back()?;
        (buffer.end <= start + allocation.len).then(|| {
            allocation.has_block = true;
            start..start + allocation.len
        })
    })
}

pub fn lock_all_shards() -> [ShardGuard; SHARD_COUNT] {
    std::array::from_fn(lock_shard)
}
