//! The memfd that holds the process's converted pages, and the record of which those are.
//!
//! An allocation with converted pages has a *block*: an extent of the memfd with one page for each of
//! its own. No offset is used for a second block, so a registration or a peer's mapping of an extent
//! can never show another allocation's bytes.
//!
//! A transfer can end for the program while a peer or an engine still accesses its offset. Its pages
//! are then *detached*: the program gets private ones, and the memfd keeps the old ones.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rangemap::RangeSet;
use rustix::mm::MprotectFlags;
use trunkline_proto::limits::MEMORY_BYTES;
use trunkline_proto::shm::{HUGE_PAGE_BYTES, MemoryFile, round_up_file_len};

use super::directory::{ARENA_NAME, Directory, MAX_RUN_COUNT, Run, RunTable};
use super::interruptions::InterruptionGuard;
use super::maps::ProcessMaps;
use super::pages::{self, PrivateCopy, intersect_ranges, shrink_to_pages};
use super::policy::{BufferRole, ConversionPolicy, ConversionReason};
use super::spare::SpareList;
use super::{allocations, next, stats};

/// Bounds what `fork` has to copy.
const MAX_CONVERTED_BYTES: usize = 1 << 30;
/// The freed extents that are remembered for endpoints to deregister.
const MAX_RETIRED_COUNT: usize = 1024;
/// The directory precedes the extents.
const FIRST_EXTENT_OFFSET: u64 = HUGE_PAGE_BYTES as u64;

static ARENA: Mutex<Arena> = Mutex::new(Arena::new());
static HAS_BLOCKS: AtomicBool = AtomicBool::new(false);
/// The allocation of each block.
static BLOCK_TABLE: RunTable = RunTable::new();

pub struct ArenaGuard {
    arena: MutexGuard<'static, Arena>,
    /// It is dropped after the lock is released.
    _interruptions: InterruptionGuard,
}

impl Deref for ArenaGuard {
    type Target = Arena;

    fn deref(&self) -> &Arena {
        &self.arena
    }
}

impl DerefMut for ArenaGuard {
    fn deref_mut(&mut self) -> &mut Arena {
        &mut self.arena
    }
}

/// It is taken before any lock of the allocation table.
pub fn lock_arena() -> ArenaGuard {
    let _interruptions = InterruptionGuard::new();
    ArenaGuard { arena: ARENA.lock().unwrap_or_else(PoisonError::into_inner), _interruptions }
}

/// Returns false only if no block has a page within `addresses`. It takes no lock.
pub fn may_overlap_block(addresses: &Range<usize>) -> bool {
    BLOCK_TABLE.may_overlap(addresses)
}

pub fn has_blocks() -> bool {
    HAS_BLOCKS.load(Relaxed)
}

struct Block {
    allocation: Range<usize>,
    /// Starts at a huge page. An address and its offset have the same position in their huge pages.
    extent: Range<u64>,
    converted_pages: RangeSet<usize>,
    /// Private mappings of the memfd. They are not anonymous, so glibc must not get them either.
    detached_pages: RangeSet<usize>,
    /// Set once a buffer has been detached. No new transfer or allocation may then use the extent.
    is_quarantined: bool,
}

impl Block {
    fn new(allocation: Range<usize>, extent: Range<u64>) -> Self {
        let (converted_pages, detached_pages, is_quarantined) = Default::default();
        Self { allocation, extent, converted_pages, detached_pages, is_quarantined }
    }

    fn get_offset(&self, address: usize) -> u64 {
        let first_address = self.allocation.start - self.allocation.start % HUGE_PAGE_BYTES;
        self.extent.start + (address - first_address) as u64
    }

    /// Whether all whole pages of `buffer` are converted, and a new transfer may use them.
    fn has_pages(&self, buffer: &Range<usize>) -> bool {
        !self.is_quarantined && self.converted_pages.gaps(&shrink_to_pages(buffer)).next().is_none()
    }

    fn iterate_runs(&self) -> impl Iterator<Item = Run> {
        let build_run = |addresses: &Range<usize>| Run {
            addresses: addresses.clone(),
            offset: self.get_offset(addresses.start),
        };
        self.converted_pages.iter().map(build_run)
    }
}

struct ArenaFile {
    file: MemoryFile,
    directory: Directory,
}

impl ArenaFile {
    fn create() -> io::Result<Self> {
        let file = MemoryFile::create(ARENA_NAME, FIRST_EXTENT_OFFSET)?;
        Ok(Self { directory: Directory::create(&file)?, file })
    }

    /// Fails if the program has closed the descriptor, whose number may now be another file's.
    fn get_verified_file(&self) -> Option<&MemoryFile> {
        let stat = rustix::fs::fstat(&self.file).ok()?;
        (stat.st_ino == self.file.inode() && stat.st_nlink == 0).then_some(&self.file)
    }
}

pub struct Arena {
    file: Option<ArenaFile>,
    /// By the address of their allocation.
    blocks: BTreeMap<usize, Block>,
    next_offset: u64,
    policy: ConversionPolicy,
    spares: SpareList,
    /// The last of the `retired_count` extents that have been freed.
    retired_extents: VecDeque<Range<u64>>,
    retired_count: u64,
    /// The extent that each lease keeps from being freed, by the lease's id.
    leases: BTreeMap<u64, Range<u64>>,
    last_lease_id: u64,
    /// Why no more pages are converted.
    stop_reason: Option<String>,
}

impl Arena {
    const fn new() -> Self {
        Self {
            file: None,
            blocks: BTreeMap::new(),
            next_offset: FIRST_EXTENT_OFFSET,
            policy: ConversionPolicy::new(),
            spares: SpareList::new(),
            retired_extents: VecDeque::new(),
            retired_count: 0,
            leases: BTreeMap::new(),
            last_lease_id: 0,
            stop_reason: None,
        }
    }

    pub fn get_stop_reason(&self) -> Option<&str> {
        self.stop_reason.as_deref()
    }

    /// Creates the memfd on the first call.
    fn open_file(&mut self) -> io::Result<&MemoryFile> {
        let file = match &mut self.file {
            Some(file) => file,
            absent => absent.insert(ArenaFile::create()?),
        };
        file.get_verified_file()
            .ok_or_else(|| io::Error::other("the program has closed the arena's descriptor"))
    }

    pub fn duplicate_descriptor(&mut self) -> io::Result<OwnedFd> {
        self.open_file()?.as_fd().try_clone_to_owned()
    }

    fn find_block(&self, buffer: &Range<usize>) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=buffer.start).next_back()?;
        (buffer.end <= block.allocation.end).then_some(block)
    }

    fn iterate_runs(&self) -> impl Iterator<Item = Run> {
        self.blocks.values().flat_map(Block::iterate_runs)
    }

    pub fn is_converted(&self, buffer: &Range<usize>) -> bool {
        self.find_block(buffer).is_some_and(|block| block.has_pages(buffer))
    }

    /// The parts of `addresses` that are converted or detached.
    fn list_mapped_ranges(&self, addresses: &Range<usize>) -> Vec<Range<usize>> {
        let blocks = self.blocks.range(..addresses.end).rev().map(|(_, block)| block);
        blocks
            .take_while(|block| block.allocation.end > addresses.start)
            .flat_map(|block| [&block.converted_pages, &block.detached_pages])
            .flat_map(|pages| pages.overlapping(addresses))
            .map(|pages| intersect_ranges(pages, addresses))
            .collect()
    }

    fn publish_runs(&mut self) {
        HAS_BLOCKS.store(!self.blocks.is_empty(), Relaxed);
        BLOCK_TABLE.publish_runs(self.blocks.values().map(|block| Run {
            addresses: block.allocation.clone(),
            offset: block.get_offset(block.allocation.start),
        }));
        if let Some(file) = &mut self.file {
            file.directory.publish_runs(self.blocks.values().flat_map(Block::iterate_runs));
        }
    }

    /// Records a transfer of `buffer`, and converts its whole pages if the policy says so.
    ///
    /// # Safety
    /// Nothing may write `buffer` during the call.
    pub unsafe fn share_buffer(&mut self, buffer: &Range<usize>, role: BufferRole) {
        if self.stop_reason.is_some() {
            return;
        }
        let whole_pages = shrink_to_pages(buffer);
        let (allocation, private_ranges) = match self.find_block(buffer) {
            Some(block) if block.is_quarantined => return,
            Some(block) => {
                (block.allocation.clone(), block.converted_pages.gaps(&whole_pages).collect())
            }
            None => match allocations::claim_allocation(buffer) {
                Some(allocation) => (allocation, vec![whole_pages]),
                None => return,
            },
        };
        let private_bytes = private_ranges.iter().map(Range::len).sum();
        if private_bytes == 0 {
            return self.policy.record_hit(buffer.len());
        }
        let Some(reason) = self.policy.record_miss(buffer.start, buffer.len(), private_bytes)
        else {
            return;
        };
        let (run_count, converted_bytes) = self
            .iterate_runs()
            .fold((0, 0), |(count, bytes), run| (count + 1, bytes + run.addresses.len()));
        if run_count >= MAX_RUN_COUNT || converted_bytes + private_bytes > MAX_CONVERTED_BYTES {
            return;
        }
        // Zeros may be untouched pages, which take no memory until they are converted.
        let stops_at_zeros = role == BufferRole::Source && reason != ConversionReason::FirstUse;
        // SAFETY: guaranteed by the caller.
        let result = unsafe { self.convert_pages(allocation, private_ranges, stops_at_zeros) };
        self.stop_reason = result.err().map(|error| error.to_string());
        self.publish_runs();
    }

    /// # Safety
    /// `ranges` must be whole pages of `allocation` that nothing writes during the call.
    unsafe fn convert_pages(
        &mut self,
        allocation: Range<usize>,
        ranges: Vec<Range<usize>>,
        stops_at_zeros: bool,
    ) -> io::Result<()> {
        let Some(maps) = ProcessMaps::read() else { return Ok(()) };
        if maps.has_device() {
            return Err(io::Error::other("a device may have pinned the program's memory"));
        }
        if !ranges.iter().all(|addresses| maps.is_plain_memory(addresses)) {
            return Ok(());
        }
        self.add_block(&allocation)?;
        let (Some(ArenaFile { file, .. }), Some(block)) =
            (&self.file, self.blocks.get_mut(&allocation.start))
        else {
            return Ok(());
        };
        let mut converted_bytes = 0;
        // One chunk at a time, so that the process never holds more than that twice.
        for chunk in ranges.into_iter().flat_map(pages::split_into_chunks) {
            // SAFETY: guaranteed by the caller, and the pages are private.
            unsafe {
                if stops_at_zeros && chunk.len() == HUGE_PAGE_BYTES && pages::is_zero(&chunk) {
                    break;
                }
                pages::move_to_file(&chunk, file, block.get_offset(chunk.start))?;
            }
            converted_bytes += chunk.len();
            block.converted_pages.insert(chunk);
        }
        stats::CONVERTED.record_event(converted_bytes);
        Ok(())
    }

    /// Verifies the memfd, and adds a block for `allocation` unless it has one or no offsets are left.
    fn add_block(&mut self, allocation: &Range<usize>) -> io::Result<()> {
        let extent_len = allocation.start % HUGE_PAGE_BYTES + allocation.len();
        let extent = self.next_offset..self.next_offset + round_up_file_len(extent_len as u64);
        let is_new = !self.blocks.contains_key(&allocation.start) && extent.end <= MEMORY_BYTES;
        let file = self.open_file()?;
        if is_new {
            file.grow(extent.end)?;
            self.next_offset = extent.end;
            self.blocks.insert(allocation.start, Block::new(allocation.clone(), extent));
        }
        Ok(())
    }

    /// Applies `copy` to each part of `buffer` that is not converted, with its offset.
    fn copy_private_parts(
        &self,
        block: &Block,
        buffer: &Range<usize>,
        copy: impl Fn(&Range<usize>, &MemoryFile, u64) -> io::Result<()>,
    ) -> Option<()> {
        let mut parts = block.converted_pages.gaps(buffer).peekable();
        if parts.peek().is_some() {
            let file = self.file.as_ref()?.get_verified_file()?;
            parts.try_for_each(|part| copy(&part, file, block.get_offset(part.start))).ok()?;
        }
        Some(())
    }

    /// If all whole pages of `buffer` are converted, copies the rest of it into the memfd, and returns
    /// its offset there.
    ///
    /// # Safety
    /// `buffer` must be readable.
    pub unsafe fn export_buffer(&self, buffer: &Range<usize>) -> Option<u64> {
        let block = self.find_block(buffer).filter(|block| block.has_pages(buffer))?;
        // SAFETY: guaranteed by the caller.
        self.copy_private_parts(block, buffer, |part, file, offset| unsafe {
            pages::copy_to_file(part, file, offset)
        })?;
        stats::EXPORTED.record_event(buffer.len());
        Some(block.get_offset(buffer.start))
    }

    /// Copies the parts of an exported `buffer` that are not converted back from the memfd.
    ///
    /// # Safety
    /// The caller must own the bytes of `buffer`.
    pub unsafe fn import_buffer(&self, buffer: &Range<usize>) -> Option<()> {
        // SAFETY: guaranteed by the caller.
        self.copy_private_parts(self.find_block(buffer)?, buffer, |part, file, offset| unsafe {
            pages::copy_from_file(part, file, offset)
        })
    }

    /// Detaches the converted pages that contain a byte of `buffer`, and quarantines its block. Returns
    /// the id of a lease on the extent, unless `buffer` has no block.
    ///
    /// Other transfers in those pages continue: [`import_buffer`](Self::import_buffer) copies them.
    pub fn detach_buffer(&mut self, buffer: &Range<usize>) -> io::Result<Option<u64>> {
        let Some(block) = self.find_block(buffer) else { return Ok(None) };
        let (address, addresses) = (block.allocation.start, pages::expand_to_pages(buffer));
        let shared_ranges = block.converted_pages.overlapping(&addresses);
        let shared_ranges =
            Vec::from_iter(shared_ranges.map(|range| intersect_ranges(range, &addresses)));
        let mappings = self.split_by_protection(&shared_ranges);
        let block = self.blocks.get_mut(&address).expect("the block of `buffer`");
        block.is_quarantined = true;
        self.last_lease_id += 1;
        self.leases.insert(self.last_lease_id, block.extent.clone());
        if let Some(file) = self.file.as_ref().and_then(ArenaFile::get_verified_file) {
            for (part, protection) in mappings {
                let offset = block.get_offset(part.start);
                // SAFETY: the pages are converted, and have this offset and protection.
                unsafe { pages::detach_from_file(&part, protection, file, offset) }?;
                block.converted_pages.remove(part.clone());
                block.detached_pages.insert(part);
            }
            self.publish_runs();
        } else {
            // SAFETY: the program has closed the descriptor under a transfer that still owns `buffer`.
            // Only a write to the rest of its first or last page could be lost.
            unsafe { self.restore_pages(&addresses) }?;
        }
        Ok(Some(self.last_lease_id))
    }

    /// Ends the lease with `id`, and frees its extent if the allocation has been freed.
    pub fn release_lease(&mut self, id: u64) {
        if let Some(extent) = self.leases.remove(&id)
            && self.blocks.values().all(|block| block.extent != extent)
        {
            self.retire_extent(extent);
        }
    }

    /// Returns the freed extent with the index `cursor`, and advances that. A caller that has missed
    /// some gets all offsets.
    pub fn get_retired_extent(&self, cursor: &mut u64) -> Option<Range<u64>> {
        let first_index = self.retired_count - self.retired_extents.len() as u64;
        let Some(index) = cursor.checked_sub(first_index) else {
            *cursor = self.retired_count;
            return Some(FIRST_EXTENT_OFFSET..self.next_offset);
        };
        self.retired_extents.get(index as usize).cloned().inspect(|_| *cursor += 1)
    }

    /// Splits `ranges`, which map the memfd, into parts with the protection that the program gave them.
    fn split_by_protection(&self, ranges: &[Range<usize>]) -> Vec<(Range<usize>, MprotectFlags)> {
        let Some(ArenaFile { file, .. }) = self.file.as_ref().filter(|_| !ranges.is_empty()) else {
            return Vec::new();
        };
        let Some(maps) = ProcessMaps::read() else {
            let protection = MprotectFlags::READ | MprotectFlags::WRITE;
            return ranges.iter().map(|range| (range.clone(), protection)).collect();
        };
        let mut parts = Vec::new();
        for entry in maps.iterate_memfd_entries(file.inode()) {
            let overlaps = ranges.iter().map(|range| intersect_ranges(range, &entry.addresses));
            let overlaps = overlaps.filter(|part| !part.is_empty());
            parts.extend(overlaps.map(|part| (part, entry.get_protection())));
        }
        parts
    }

    /// Copies the converted and detached pages within `addresses`, with their protection.
    pub fn copy_pages(&self, addresses: &Range<usize>) -> io::Result<Vec<PrivateCopy>> {
        let parts = self.split_by_protection(&self.list_mapped_ranges(addresses)).into_iter();
        // SAFETY: the pages map the memfd, and have this protection.
        parts.map(|(part, protection)| unsafe { PrivateCopy::new(part, protection) }).collect()
    }

    /// Makes the converted pages within `addresses` private again, with their contents.
    ///
    /// # Safety
    /// Nothing may write them during the call.
    pub unsafe fn restore_pages(&mut self, addresses: &Range<usize>) -> io::Result<()> {
        let ranges = self.list_mapped_ranges(addresses);
        if ranges.is_empty() {
            return Ok(());
        }
        for copy in self.copy_pages(addresses)? {
            // SAFETY: guaranteed by the caller.
            unsafe { copy.replace_original() }?;
        }
        for range in ranges {
            if let Some((_, block)) = self.blocks.range_mut(..=range.start).next_back() {
                block.converted_pages.remove(range.clone());
                block.detached_pages.remove(range);
            }
        }
        self.publish_runs();
        Ok(())
    }

    /// Removes the block of the allocation at `address`, if it has one, and keeps its contents.
    ///
    /// # Safety
    /// The caller must own the allocation.
    pub unsafe fn restore_allocation(&mut self, address: usize) -> io::Result<()> {
        if let Some(allocation) = self.blocks.get(&address).map(|block| block.allocation.clone()) {
            // SAFETY: guaranteed by the caller.
            unsafe { self.restore_pages(&allocation) }?;
            self.remove_block(address);
        }
        Ok(())
    }

    fn remove_block(&mut self, address: usize) {
        let Some(Block { extent, .. }) = self.blocks.remove(&address) else { return };
        self.publish_runs();
        self.retire_extent(extent);
    }

    /// Frees the `extent` of a removed block, unless it has a lease.
    fn retire_extent(&mut self, extent: Range<u64>) {
        if self.leases.values().any(|leased_extent| *leased_extent == extent) {
            return;
        }
        if let Some(file) = self.file.as_ref().and_then(ArenaFile::get_verified_file) {
            let _ = file.discard(extent.start, extent.end - extent.start);
        }
        if self.retired_extents.len() == MAX_RETIRED_COUNT {
            self.retired_extents.pop_front();
        }
        self.retired_extents.push_back(extent);
        self.retired_count += 1;
    }

    /// Takes the allocation at `address` over if it has a block, and returns whether it did.
    ///
    /// # Safety
    /// The program must have freed it.
    pub unsafe fn retain_allocation(&mut self, address: usize) -> bool {
        let Some(block) = self.blocks.get(&address) else { return false };
        let evicted_allocations = match block.allocation.clone() {
            allocation if block.is_quarantined => vec![allocation],
            allocation => self.spares.insert_allocation(allocation),
        };
        for evicted in evicted_allocations {
            // SAFETY: the program has freed each spare allocation.
            unsafe { self.free_allocation(evicted) };
        }
        true
    }

    /// # Safety
    /// As for [`retain_allocation`](Self::retain_allocation).
    unsafe fn free_allocation(&mut self, allocation: Range<usize>) {
        let ranges = self.list_mapped_ranges(&allocation);
        // SAFETY: guaranteed by the caller. If pages stay shared, glibc must not reuse them.
        unsafe {
            if ranges.iter().all(|addresses| pages::discard_pages(addresses).is_ok()) {
                self.remove_block(allocation.start);
                next::free(allocation.start as *mut c_void);
            }
        }
    }

    /// Returns a freed allocation of at least `size` bytes that has a block.
    pub fn take_spare(&mut self, size: usize, alignment: usize) -> Option<Range<usize>> {
        self.spares.take_allocation(size, alignment).inspect(|_| stats::RECYCLED.record_event(size))
    }

    /// Returns whether there were any.
    pub fn free_spares(&mut self) -> bool {
        let spares = self.spares.take_all();
        // SAFETY: the program has freed each spare allocation.
        spares.into_iter().map(|spare| unsafe { self.free_allocation(spare) }).count() > 0
    }

    /// For a forked child, whose pages are all private: forgets the parent's memfd.
    pub fn reset_in_child(&mut self) {
        let file = self.file.take();
        if file.as_ref().is_some_and(|file| file.get_verified_file().is_none()) {
            std::mem::forget(file);
        }
        self.blocks.clear();
        self.publish_runs();
        self.free_spares();
        *self = Self::new();
    }
}
