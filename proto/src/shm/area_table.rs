//! The memfds behind the areas of a job's endpoints, as far as this process holds them.
//!
//! An area is an endpoint's address space as engines and local peers see it. Memory `id` covers the
//! offsets from `id * MEMORY_BYTES`. Memory 0 holds the [`Area`] structure, the scratch buffer,
//! staging and regions. The others are memfds that the program has registered.

use std::io;
use std::mem::offset_of;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::{
    Area, Bytes, FastRing, HUGE_PAGE_BYTES, MappingCharge, MemoryFile, PeerTables, Shared,
};
use crate::ids::{AreaId, MemoryId};
use crate::limits::{MAX_FAST_RINGS, MAX_MEMORIES, MEMORY_BYTES, REGIONS_START};

type MappingQuota = dyn Fn() -> io::Result<MappingCharge> + Send + Sync;
type Resolver = dyn Fn(AreaId, MemoryId) -> io::Result<MemoryFile> + Send + Sync;

/// The memfds of each area, by [`MemoryId`].
///
/// The service holds those of every endpoint. A client holds its own, and obtains a peer's from its
/// resolver for each new mapping, so that it needs no descriptor for each peer.
#[derive(Default)]
pub struct AreaTable {
    files: RwLock<FxHashMap<AreaId, Vec<Arc<MemoryFile>>>>,
    resolver: OnceLock<Box<Resolver>>,
    mapping_quota: OnceLock<Box<MappingQuota>>,
}

impl AreaTable {
    /// Creates the memory 0 of an endpoint, with `region_bytes` of staging and regions.
    pub fn create_file(region_bytes: u64) -> io::Result<MemoryFile> {
        MemoryFile::create("trunkline-area", round_up_file_len(REGIONS_START + region_bytes))
    }

    /// Appends a memory to `area`. Fails if the area has [`MAX_MEMORIES`] already.
    pub fn add_file(&self, area: AreaId, file: Arc<MemoryFile>) -> io::Result<MemoryId> {
        let mut files = self.files.write().unwrap_or_else(PoisonError::into_inner);
        let files = files.entry(area).or_default();
        if files.len() == MAX_MEMORIES {
            let limit = MAX_MEMORIES - 1;
            return Err(io::Error::other(format!("an endpoint can register {limit} memfds")));
        }
        files.push(file);
        Ok(MemoryId(files.len() as u32 - 1))
    }

    /// The memories of `area` that this process holds, in the order of their ids.
    pub fn list_files(&self, area: AreaId) -> Vec<Arc<MemoryFile>> {
        let files = self.files.read().unwrap_or_else(PoisonError::into_inner);
        files.get(&area).cloned().unwrap_or_default()
    }

    /// Removes the memories of `area`. Dropping the last reference to one frees its pages.
    pub fn remove_files(&self, area: AreaId) -> Vec<Arc<MemoryFile>> {
        self.files.write().unwrap_or_else(PoisonError::into_inner).remove(&area).unwrap_or_default()
    }

    /// For a client: sets how the memories of other endpoints are obtained. Only the first call
    /// has an effect.
    pub fn set_resolver(
        &self,
        resolve_file: impl Fn(AreaId, MemoryId) -> io::Result<MemoryFile> + Send + Sync + 'static,
    ) {
        self.resolver.get_or_init(|| Box::new(resolve_file));
    }

    /// For the service: makes each [`map`](Self::map) call `take_charge`, and fail if that fails.
    /// Only the first call has an effect.
    pub fn set_mapping_quota(
        &self,
        take_charge: impl Fn() -> io::Result<MappingCharge> + Send + Sync + 'static,
    ) {
        self.mapping_quota.get_or_init(|| Box::new(take_charge));
    }

    /// The file that holds `offset` of `area`, and the corresponding offset in that file.
    pub fn locate(&self, area: AreaId, offset: u64) -> io::Result<(Arc<MemoryFile>, u64)> {
        let id = MemoryId::from_offset(offset);
        let files = self.files.read().unwrap_or_else(PoisonError::into_inner);
        let cached_file = files.get(&area).and_then(|files| files.get(id.0 as usize)).cloned();
        drop(files);
        let file = match (cached_file, self.resolver.get()) {
            (Some(file), _) => file,
            (None, Some(resolve_file)) => Arc::new(resolve_file(area, id)?),
            (None, None) => {
                let message = format!("area {area} has no memory {id}");
                return Err(io::Error::new(io::ErrorKind::NotFound, message));
            }
        };
        Ok((file, offset % MEMORY_BYTES))
    }

    /// Maps all rings and tables of an area, for its owner or the service.
    pub fn map_area(&self, area: AreaId) -> io::Result<Shared<Area>> {
        self.map_structure(area, 0)
    }

    /// Maps the tables of an area that its owner's local peers use.
    pub fn map_peer_tables(&self, area: AreaId) -> io::Result<Shared<PeerTables>> {
        self.map_structure(area, offset_of!(Area, tables))
    }

    /// Maps one fast ring of an area. `index` is below [`MAX_FAST_RINGS`].
    pub fn map_fast_ring(&self, area: AreaId, index: usize) -> io::Result<Shared<FastRing>> {
        assert!(index < MAX_FAST_RINGS);
        self.map_structure(area, offset_of!(Area, fast_rings) + index * size_of::<FastRing>())
    }

    fn map_structure<T: FromBytes + Sync>(
        &self,
        area: AreaId,
        offset: usize,
    ) -> io::Result<Shared<T>> {
        let (file, offset) = self.locate(area, offset as u64)?;
        Ok(file.map(offset, size_of::<T>(), None)?.exclude_from_dumps()?.cast(0))
    }

    /// Maps a range of an area. Fails unless one of its files contains the range.
    pub fn map(&self, area: AreaId, offset: u64, len: usize) -> io::Result<Shared<Bytes>> {
        let (file, offset) = self.locate(area, offset)?;
        self.map_file(&file, offset, len)
    }

    pub(super) fn map_file(
        &self,
        file: &MemoryFile,
        offset: u64,
        len: usize,
    ) -> io::Result<Shared<Bytes>> {
        let charge = self.mapping_quota.get().map(|take_charge| take_charge()).transpose()?;
        file.map(offset, len, charge)
    }

    /// For the area's owner: extends its file to contain a range, and maps that.
    pub fn grow_and_map(&self, area: AreaId, offset: u64, len: usize) -> io::Result<Shared<Bytes>> {
        let (file, offset) = self.locate(area, offset)?;
        file.grow(round_up_file_len(offset + len as u64))?;
        self.map_file(&file, offset, len)
    }

    /// See [`MemoryFile::allocate`].
    pub fn allocate(&self, area: AreaId, offset: u64, len: u64) -> io::Result<()> {
        self.locate(area, offset).and_then(|(file, offset)| file.allocate(offset, len))
    }

    /// See [`MemoryFile::discard`].
    pub fn discard(&self, area: AreaId, offset: u64, len: u64) -> io::Result<()> {
        self.locate(area, offset).and_then(|(file, offset)| file.discard(offset, len))
    }

    /// See [`MemoryFile::has_holes`].
    pub fn has_holes(&self, area: AreaId, offset: u64, len: u64) -> io::Result<bool> {
        self.locate(area, offset).and_then(|(file, offset)| file.has_holes(offset, len))
    }
}

/// The length of a memory's file that holds `len` bytes. Adapters register memory in aligned chunks
/// of up to a huge page, which must lie within the file.
pub fn round_up_file_len(len: u64) -> u64 {
    len.next_multiple_of(HUGE_PAGE_BYTES as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const AREA: AreaId = AreaId(7);

    #[test]
    fn offsets_select_memory_by_id() {
        let table = AreaTable::default();
        table.add_file(AREA, Arc::new(AreaTable::create_file(4096).unwrap())).unwrap();
        let registered_file = Arc::new(MemoryFile::create("test", 8192).unwrap());
        let id = table.add_file(AREA, registered_file.clone()).unwrap();
        registered_file.map(0, 8192, None).unwrap().write(5000, b"x");
        let read_byte = || {
            let mut byte = [1];
            table.map(AREA, id.get_start_offset() + 5000, 1).unwrap().read(0, &mut byte);
            byte
        };
        assert_eq!(read_byte(), *b"x");
        table.discard(AREA, id.get_start_offset(), 8192).unwrap();
        assert_eq!(read_byte(), [0]);

        assert!(table.map(AREA, id.get_start_offset() + 8192, 1).is_err());
        let error = table.map(AREA, MemoryId(2).get_start_offset(), 1).err().unwrap();
        assert_eq!(error.to_string(), "area 7 has no memory 2");
    }

    #[test]
    fn memory_count_is_bounded() {
        let (table, file) = (AreaTable::default(), MemoryFile::create("test", 0).unwrap());
        let file = Arc::new(file);
        let count = (0..100).filter(|_| table.add_file(AREA, file.clone()).is_ok()).count();
        assert_eq!(count, MAX_MEMORIES);
    }
}
