//! Reads local ranks' converted pages through a mapping, which is faster than `process_vm_readv`.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;

use libc::{iovec, pid_t};
use rustix::process::{Resource, getrlimit};
use trunkline_proto::shm::{Bytes, MemoryFile, Shared};

use super::directory::{ARENA_NAME, Directory, OwnerToken, Run};
use super::pages::intersect_ranges;
use super::{next, stats};

/// Bounds the mapped runs of all peers together, as they count against `vm.max_map_count`.
const MAX_MAPPING_COUNT: usize = 4096;

static PEERS: Mutex<PeerTable> = Mutex::new(PeerTable::new());

struct PeerArena {
    /// `/proc/PID/fd/N`. No descriptor is kept, as a node can have hundreds of ranks.
    link: PathBuf,
    token: OwnerToken,
    directory: Directory,
    mappings: Vec<(Run, Shared<Bytes>)>,
}

impl PeerArena {
    fn open(pid: pid_t) -> Option<Self> {
        // The mappings would take address space that the program may need.
        if getrlimit(Resource::As).current.is_some() {
            return None;
        }
        let expected_target = PathBuf::from(format!("/memfd:{ARENA_NAME} (deleted)"));
        let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
        entries.flatten().map(|entry| entry.path()).find_map(|link| {
            std::fs::read_link(&link).ok().filter(|target| *target == expected_target)?;
            let file = MemoryFile::open_proc_link(&link, link.metadata().ok()?.ino())?;
            let directory = Directory::map(&file).ok()?;
            Some(Self { link, token: directory.get_token(pid)?, directory, mappings: Vec::new() })
        })
    }

    /// Maps `run`, and unmaps the runs that the owner no longer has.
    fn map_run(&mut self, run: Run) -> Option<(Run, Shared<Bytes>)> {
        self.mappings
            .retain(|(run, _)| self.directory.find_run(run.addresses.start).as_ref() == Some(run));
        let file = MemoryFile::open_proc_link(&self.link, self.token.value)?;
        let bytes = file.map(run.offset, run.addresses.len(), None).ok()?;
        self.mappings.push((run, bytes));
        self.mappings.last().cloned()
    }
}

#[derive(Default)]
struct LocalPeer {
    arena: Option<PeerArena>,
    /// The reads that found no arena. It is searched for again whenever their number has doubled.
    miss_count: u64,
}

struct PeerTable {
    peers: BTreeMap<pid_t, LocalPeer>,
    /// The reads that `MAX_MAPPING_COUNT` has left to the kernel.
    refusal_count: usize,
}

impl PeerTable {
    const fn new() -> Self {
        Self { peers: BTreeMap::new(), refusal_count: 0 }
    }

    fn iterate_arenas(&mut self) -> impl Iterator<Item = &mut PeerArena> {
        self.peers.values_mut().filter_map(|peer| peer.arena.as_mut())
    }

    fn count_mappings(&mut self) -> usize {
        self.iterate_arenas().map(|arena| arena.mappings.len()).sum()
    }

    /// Returns whether another run may be mapped. An eviction for each read would cost more than the
    /// kernel's copy, so all runs, of which many may be unused, are unmapped after as many refusals.
    fn admit_mapping(&mut self) -> bool {
        if self.count_mappings() < MAX_MAPPING_COUNT {
            return true;
        }
        self.refusal_count += 1;
        if self.refusal_count.is_multiple_of(MAX_MAPPING_COUNT) {
            self.iterate_arenas().for_each(|arena| arena.mappings.clear());
        }
        false
    }

    /// Returns the run in the middle of `source`, its mapping, and its owner's token.
    fn find_mapping(
        &mut self,
        pid: pid_t,
        source: &Range<usize>,
    ) -> Option<(Run, Shared<Bytes>, OwnerToken)> {
        let peer = self.peers.entry(pid).or_default();
        if peer.arena.is_none() {
            peer.miss_count += 1;
            peer.arena = peer.miss_count.is_power_of_two().then(|| PeerArena::open(pid)).flatten();
        }
        let arena = peer.arena.as_ref()?;
        let (run, token) =
            (arena.directory.find_run(source.start + source.len() / 2)?, arena.token);
        let (run, bytes) = match arena.mappings.iter().find(|(mapped_run, _)| *mapped_run == run) {
            Some(mapping) => mapping.clone(),
            None => {
                self.admit_mapping().then_some(())?;
                self.peers.get_mut(&pid)?.arena.as_mut()?.map_run(run)?
            }
        };
        Some((run, bytes, token))
    }
}

/// Copies `source` in the process `pid` to `destination`, if a part of it is converted. After `None`,
/// the caller must copy all of it.
///
/// # Safety
/// `destination` must be writable for the length of `source`.
pub unsafe fn read_peer_memory(
    pid: pid_t,
    source: Range<usize>,
    destination: *mut u8,
) -> Option<()> {
    // Not waiting also serves a child that was forked while another thread held the lock.
    let (run, bytes, token) = PEERS.try_lock().ok()?.find_mapping(pid, &source)?;
    let mapped = intersect_ranges(&run.addresses, &source);
    let get_destination = |address: usize| destination.wrapping_add(address - source.start);
    let build_vector =
        |address: *mut u8, iov_len| iovec { iov_base: address.cast::<c_void>(), iov_len };

    // The kernel reads the rest. Reading the token with it checks the permission, and that the
    // process is alive and still the same one.
    let mut token_value = 0u64;
    let token_vector = |address| build_vector(address, size_of::<u64>());
    let (mut local, mut remote) =
        ([token_vector((&raw mut token_value).cast()); 3], [token_vector(token.address as _); 3]);
    for (index, part) in [(1, source.start..mapped.start), (2, mapped.end..source.end)] {
        local[index] = build_vector(get_destination(part.start), part.len());
        remote[index] = build_vector(part.start as _, part.len());
    }
    // SAFETY: the local vectors are `token_value` and parts of `destination`.
    let read_bytes =
        unsafe { next::process_vm_readv(pid, local.as_ptr(), 3, remote.as_ptr(), 3, 0) };
    if token_value != token.value {
        PEERS.try_lock().ok()?.peers.remove(&pid);
        return None;
    }
    (read_bytes as usize == size_of::<u64>() + source.len() - mapped.len()).then(|| {
        let part = bytes.slice(mapped.start - run.addresses.start, mapped.len());
        // SAFETY: `part` is mapped, and the target is a part of `destination`.
        unsafe { get_destination(mapped.start).copy_from(part.as_ptr(), part.len()) };
        stats::MAPPED_READS.record_event(source.len());
    })
}

#[cfg(test)]
mod tests {
    use super::super::directory::MAX_RUN_COUNT;
    use super::*;

    #[test]
    fn mappings_of_all_peers_are_bounded() {
        let page_bytes = rustix::param::page_size();
        let get_addresses = |index: usize| index * page_bytes..(index + 1) * page_bytes;
        let file = MemoryFile::create(ARENA_NAME, 1 << 20).unwrap();
        let mut directory = Directory::create(&file).unwrap();
        let build_run = |index| Run { addresses: get_addresses(index), offset: 0 };
        directory.publish_runs((0..MAX_RUN_COUNT).map(build_run));

        // Every peer has this process's arena.
        let (mut table, last_pid) =
            (PeerTable::new(), (MAX_MAPPING_COUNT / MAX_RUN_COUNT) as pid_t);
        let read_runs = |table: &mut PeerTable, pid| {
            let arena = PeerArena::open(std::process::id() as pid_t);
            table.peers.entry(pid).or_insert(LocalPeer { arena, miss_count: 0 });
            (0..MAX_RUN_COUNT)
                .filter_map(|index| table.find_mapping(pid, &get_addresses(index)))
                .count()
        };
        for pid in 0..last_pid {
            assert_eq!(read_runs(&mut table, pid), MAX_RUN_COUNT);
        }
        for _ in 0..MAX_MAPPING_COUNT / MAX_RUN_COUNT {
            assert_eq!(table.count_mappings(), MAX_MAPPING_COUNT);
            assert_eq!(read_runs(&mut table, 0), MAX_RUN_COUNT);
            assert_eq!(read_runs(&mut table, last_pid), 0);
        }
        assert_eq!(read_runs(&mut table, last_pid), MAX_RUN_COUNT);
        assert_eq!(table.count_mappings(), MAX_RUN_COUNT);
    }
}
