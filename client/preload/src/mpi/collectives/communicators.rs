//! The Trunkline group of each communicator that has been used in a collective.
//!
//! A group is created on first use and without communication, and communicators with the same
//! members share one. An attribute on each communicator reports when its handle becomes invalid.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use trunkline::Group;

use crate::mpi::library::abi::SUCCESS;
use crate::mpi::library::{Handle, Library};

/// Ranks of `MPI_COMM_WORLD`.
type Members = Arc<[u32]>;

#[derive(Clone)]
enum Entry {
    /// It has a rank of another launch. All of its ranks find the same.
    Unsupported,
    World,
    Listed(Members, Group),
}

#[derive(Default)]
struct Tables {
    entries: FxHashMap<Handle, Entry>,
    /// Each group with its number of entries.
    groups: HashMap<Members, (Group, usize)>,
    /// The communicators that are being freed.
    expiring_handles: Vec<Handle>,
}

/// The lock is never held during a call of the MPI library, which may delete an attribute.
fn lock_tables() -> MutexGuard<'static, Tables> {
    static TABLES: LazyLock<Mutex<Tables>> = LazyLock::new(Mutex::default);
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn remove_entry(communicator: usize) -> c_int {
    let mut tables = lock_tables();
    let handle = Library::get().map(|library| library.abi().to_handle(communicator));
    if let Some(Entry::Listed(members, _)) =
        handle.and_then(|handle| tables.entries.remove(&handle))
        && let Some((_, entry_count)) = tables.groups.get_mut(&members)
    {
        *entry_count -= 1;
        if *entry_count == 0 {
            tables.groups.remove(&members);
        }
    }
    SUCCESS
}

/// Runs `free`, which frees `communicator`. The callbacks of its attributes may use it meanwhile.
pub fn run_free(communicator: Handle, free: impl FnOnce() -> c_int) -> c_int {
    lock_tables().expiring_handles.push(communicator);
    let code = free();
    let handles = &mut lock_tables().expiring_handles;
    if let Some(index) = handles.iter().position(|&handle| handle == communicator) {
        handles.swap_remove(index);
    }
    code
}

pub struct CommunicatorTable {
    library: &'static Library,
    attribute_key: c_int,
    world: Group,
}

impl CommunicatorTable {
    pub fn new(library: &'static Library, world: Group) -> Option<Self> {
        Some(Self { library, attribute_key: library.create_key(remove_entry)?, world })
    }

    #[inline]
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The number of groups other than the world's.
    pub fn count_groups(&self) -> usize {
        lock_tables().groups.len()
    }

    /// Returns `None` if `communicator` is invalid or unsupported.
    pub fn find_group(
        &self,
        communicator: Handle,
        create_group: impl FnOnce(Vec<u32>) -> Option<Group>,
    ) -> Option<Group> {
        let to_group = |entry: &Entry| match entry {
            Entry::Unsupported => None,
            Entry::World => Some(self.world.clone()),
            Entry::Listed(_, group) => Some(group.clone()),
        };
        if let Some(entry) = lock_tables().entries.get(&communicator) {
            return to_group(entry);
        }
        if self.library.is_null(communicator) {
            return None;
        }
        if self.library.is_intercommunicator(communicator)?
            || self.library.get_size(communicator) == 1
        {
            return None;
        }
        let members = self.library.list_world_ranks(communicator);
        let is_world = |members: &[u32]| members.iter().copied().eq(0..self.world.size() as u32);
        // The MPI library would not delete an attribute that is set while it deletes the others.
        if lock_tables().expiring_handles.contains(&communicator) {
            let members = members?;
            return if is_world(&members) {
                Some(self.world.clone())
            } else {
                create_group(members)
            };
        }
        self.library.set_attribute(communicator, self.attribute_key).then_some(())?;
        let entry = match members {
            Some(members) if is_world(&members) => Entry::World,
            Some(members) => share_group(members, create_group).unwrap_or(Entry::Unsupported),
            None => Entry::Unsupported,
        };
        let group = to_group(&entry);
        lock_tables().entries.insert(communicator, entry);
        group
    }
}

fn share_group(
    members: Vec<u32>,
    create_group: impl FnOnce(Vec<u32>) -> Option<Group>,
) -> Option<Entry> {
    let mut tables = lock_tables();
    let (members, group, entry_count) = match tables.groups.remove_entry(&members[..]) {
        Some((members, (group, entry_count))) => (members, group, entry_count),
        None => (members[..].into(), create_group(members)?, 0),
    };
    tables.groups.insert(members.clone(), (group.clone(), entry_count + 1));
    Some(Entry::Listed(members, group))
}
