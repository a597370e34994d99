//! The memfd that all of a job's endpoints on one node share, and its layout.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, fence};

use super::barrier::BarrierPayload;
use super::{
    AreaTable, BarrierSlot, BarrierSlotHeader, ByteArray, JobHeader, Member, MemoryFile,
    NodeBarrier, RankLocation, Ring, Shared,
};
use crate::Malformed;
use crate::address::{ADDRESS_BYTES, Address};
use crate::ids::{AreaId, MemoryId, Slot};
use crate::limits::{MAX_NODES, MAX_RANKS, MAX_SLOTS};

/// The alignment of each table in the file.
const TABLE_ALIGNMENT: usize = 4096;
/// Inboxes that are mapped together, so that a process with many peers needs few mappings.
const INBOXES_PER_GROUP: usize = 16;

/// The kind of a job, which decides its segment's layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    /// It has this many ranks, at most [`MAX_RANKS`].
    Ranked(u32),
    /// Endpoints attach and close at any time.
    Open,
}

impl JobKind {
    /// The maximum number of its endpoints on one node.
    pub fn slot_count(self) -> u32 {
        match self {
            Self::Ranked(size) => size.min(MAX_SLOTS),
            Self::Open => MAX_SLOTS,
        }
    }

    /// The number of its ranks; zero for an open job.
    pub fn rank_count(self) -> u32 {
        match self {
            Self::Ranked(size) => size.min(MAX_RANKS),
            Self::Open => 0,
        }
    }
}

/// One job's shared memory on one node: the job's tables, which are always mapped, its inboxes,
/// which are mapped on demand, and its endpoints' [areas](AreaTable).
pub struct Segment {
    file: MemoryFile,
    job_kind: JobKind,
    header: Shared<JobHeader>,
    locations: Shared<[AtomicU32]>,
    nodes: Shared<[ByteArray<ADDRESS_BYTES>]>,
    members: Shared<[Member]>,
    barrier: Shared<NodeBarrier>,
    barrier_headers: Shared<[BarrierSlotHeader]>,
    barrier_payloads: Shared<[BarrierPayload]>,
    inboxes_offset: usize,
    inbox_groups: Box<[OnceLock<Shared<[Ring]>>]>,
    areas: AreaTable,
}

impl Segment {
    /// Creates a new job's segment.
    pub fn create(job_kind: JobKind) -> io::Result<Self> {
        Self::map_tables(MemoryFile::create("trunkline-job", 0)?, job_kind, true)
    }

    /// Maps a segment that another process created. Fails if `file` is too short for `job_kind`.
    pub fn open(file: MemoryFile, job_kind: JobKind) -> io::Result<Self> {
        Self::map_tables(file, job_kind, false)
    }

    fn map_tables(file: MemoryFile, job_kind: JobKind, is_new: bool) -> io::Result<Self> {
        let rank_count = job_kind.rank_count() as usize;
        let slot_count = job_kind.slot_count() as usize;
        let node_count = rank_count.min(MAX_NODES as usize);
        let barrier_slot_count = slot_count.min(rank_count);
        let mut len = 0;
        let mut reserve = |bytes: usize| {
            let offset = len;
            len += bytes.next_multiple_of(TABLE_ALIGNMENT);
            offset
        };
        let header = reserve(size_of::<JobHeader>());
        let locations = reserve(rank_count * size_of::<AtomicU32>());
        let nodes = reserve(node_count * ADDRESS_BYTES);
        let members = reserve(slot_count * size_of::<Member>());
        let barrier = reserve(size_of::<NodeBarrier>());
        let barrier_headers = reserve(barrier_slot_count * size_of::<BarrierSlotHeader>());
        let barrier_payloads = reserve(barrier_slot_count * size_of::<BarrierPayload>());
        if is_new {
            file.grow(len as u64)?;
        }
        let tables = file.map(0, len, None)?.exclude_from_dumps()?;
        let group_count = slot_count.div_ceil(INBOXES_PER_GROUP);
        Ok(Self {
            file,
            job_kind,
            header: tables.cast(header),
            locations: tables.cast_slice(locations, rank_count),
            nodes: tables.cast_slice(nodes, node_count),
            members: tables.cast_slice(members, slot_count),
            barrier: tables.cast(barrier),
            barrier_headers: tables.cast_slice(barrier_headers, barrier_slot_count),
            barrier_payloads: tables.cast_slice(barrier_payloads, barrier_slot_count),
            inboxes_offset: len,
            inbox_groups: (0..group_count).map(|_| OnceLock::new()).collect(),
            areas: AreaTable::default(),
        })
    }

    /// Identifies the segment's memfd.
    pub fn inode(&self) -> u64 {
        self.file.inode()
    }

    /// The kind of its job.
    pub fn job_kind(&self) -> JobKind {
        self.job_kind
    }

    /// The job's state.
    #[inline]
    pub fn header(&self) -> &Shared<JobHeader> {
        &self.header
    }

    /// The memory of the job's endpoints.
    #[inline]
    pub fn areas(&self) -> &AreaTable {
        &self.areas
    }

    /// One member for each slot.
    #[inline]
    pub fn members(&self) -> &Shared<[Member]> {
        &self.members
    }

    /// The members of the slots that have ever been assigned. Reading others would allocate them.
    pub fn used_members(&self) -> &[Member] {
        let count = self.header.slots_used.load(Relaxed) as usize;
        &self.members[..count.min(self.members.len())]
    }

    /// The member in `slot`, which must be below [`JobKind::slot_count`].
    #[inline]
    pub fn member(&self, slot: Slot) -> &Member {
        &self.members[slot.0 as usize]
    }

    /// For a client: opens a memory of another endpoint through `/proc`, if its process permits
    /// that.
    pub fn open_peer_memory(&self, area: AreaId, id: MemoryId) -> Option<MemoryFile> {
        // A ranked job's areas are numbered like its slots, unless an attach was abandoned.
        let (members, is_owner) =
            (self.used_members(), |member: &&Member| member.is_area_owner(area));
        let owner = members
            .get(area.0 as usize)
            .filter(is_owner)
            .or_else(|| members.iter().find(is_owner))?;
        let file = owner.process.open_memory(id)?;
        // The slot may have been reused meanwhile, and the record be that of its next endpoint.
        fence(Acquire);
        is_owner(&owner).then_some(file)
    }

    /// The slot and the number of each of a ranked job's ranks on this node, also ended ones.
    pub fn local_ranks(&self) -> impl Iterator<Item = (Slot, u32)> {
        let slots = (0..self.header().slots_used.load(Relaxed)).map(Slot);
        slots
            .map(|slot| (slot, self.member(slot).get_last_endpoint().0))
            .filter(|&(slot, rank)| self.get_location(rank) == Some(RankLocation::Local(slot)))
    }

    /// The barrier of a ranked job's ranks on this node.
    #[inline]
    pub fn barrier(&self) -> &NodeBarrier {
        &self.barrier
    }

    /// The first cache line of each barrier slot.
    pub fn barrier_headers(&self) -> &[BarrierSlotHeader] {
        &self.barrier_headers
    }

    /// Where the rank in `slot` writes its contribution to the barrier.
    #[inline]
    pub fn barrier_slot(&self, slot: Slot) -> BarrierSlot<'_> {
        BarrierSlot(&self.barrier_headers[slot.0 as usize], &self.barrier_payloads[slot.0 as usize])
    }

    /// For a client: maps the inbox of `slot`, and extends the file to it if necessary.
    pub fn map_inbox(&self, slot: Slot) -> io::Result<Shared<Ring>> {
        let index = slot.0 as usize % INBOXES_PER_GROUP;
        let first_slot = slot.0 as usize - index;
        let cell = &self.inbox_groups[first_slot / INBOXES_PER_GROUP];
        let group = match cell.get() {
            Some(group) => group,
            None => {
                let count = INBOXES_PER_GROUP.min(self.members.len() - first_slot);
                let offset = self.inboxes_offset + first_slot * size_of::<Ring>();
                let len = count * size_of::<Ring>();
                self.file.grow((offset + len) as u64)?;
                let bytes = self.file.map(offset as u64, len, None)?.exclude_from_dumps()?;
                cell.get_or_init(|| bytes.cast_slice(0, count))
            }
        };
        Ok(group.project(|inboxes| &inboxes[index]))
    }

    /// For the service: records where a rank runs, before the job starts.
    pub fn set_location(&self, rank: u32, location: RankLocation) {
        self.locations[rank as usize].store(location.pack(), Relaxed);
    }

    /// Where `rank` runs, if the job has it.
    #[inline]
    pub fn get_location(&self, rank: u32) -> Option<RankLocation> {
        self.locations.get(rank as usize).map(|word| RankLocation::unpack(word.load(Relaxed)))
    }

    /// For the service: records a node, by the address of the job's lowest rank there. Nodes are
    /// ordered by those ranks, which are their leaders in collectives.
    pub fn set_node(&self, index: u32, address: &Address) {
        self.nodes[index as usize].write(0, &address.to_bytes());
    }

    /// What [`set_node`](Self::set_node) recorded.
    pub fn node(&self, index: u32) -> Result<Address, Malformed> {
        let node = self.nodes.get(index as usize).ok_or(Malformed::new("a node's index", index))?;
        let mut bytes = [0; ADDRESS_BYTES];
        node.read(0, &mut bytes);
        Address::from_bytes(&bytes)
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::EndpointNumber;
    use crate::message::Header;
    use crate::shm::{RING_CELLS, RingReader, RingWriter};

    fn reopen_segment(segment: &Segment, job_kind: JobKind) -> io::Result<Segment> {
        let descriptor = segment.as_fd().try_clone_to_owned().unwrap();
        Segment::open(MemoryFile::from_descriptor(descriptor).unwrap(), job_kind)
    }

    #[test]
    fn file_grows_with_mapped_inboxes() {
        let first_segment = Segment::create(JobKind::Open).unwrap();
        let second_segment = reopen_segment(&first_segment, JobKind::Open).unwrap();
        let get_file_len = || rustix::fs::fstat(&first_segment).unwrap().st_size;
        first_segment.map_inbox(Slot(0)).unwrap();
        assert!(get_file_len() < 16 << 20, "{}", get_file_len());

        let slot = Slot(MAX_SLOTS - 1);
        let (writer_inbox, reader_inbox) =
            (first_segment.map_inbox(slot).unwrap(), second_segment.map_inbox(slot).unwrap());
        let mut writer = RingWriter::new(&writer_inbox, RING_CELLS);
        assert!(writer.push(&writer_inbox, EndpointNumber(0), Header::default(), b"x"));
        let mut reader = RingReader::new(&reader_inbox, RING_CELLS);
        assert_eq!(reader.pop(&reader_inbox, |record| record.payload.to_vec()).unwrap(), b"x");
    }

    #[test]
    fn file_shorter_than_job_tables_is_rejected() {
        let segment = Segment::create(JobKind::Ranked(2)).unwrap();
        assert!(reopen_segment(&segment, JobKind::Open).is_err());
    }
}
