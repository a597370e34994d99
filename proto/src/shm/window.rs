//! The table of windows that an endpoint has exposed in its regions.
//!
//! Its owner writes it. Engines and the node's other endpoints check each access against it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::FromBytes;

use super::{OperationStatus, RemoteTarget};
use crate::ids::WindowKey;
use crate::limits::{MAX_WINDOWS, is_in_regions};

/// The memory behind a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    /// Where it starts.
    pub start: u64,
    /// Its length.
    pub len: u64,
    /// Whether others may change it.
    pub writable: bool,
}

impl Extent {
    /// Where `len` bytes at `offset` in the window start, if the access is allowed.
    pub fn locate(&self, offset: u64, len: u64, is_write: bool) -> Result<u64, OperationStatus> {
        if is_write && !self.writable {
            return Err(OperationStatus::ReadOnly);
        }
        let is_in_bounds = offset.checked_add(len).is_some_and(|end| end <= self.len);
        self.start.checked_add(offset).filter(|_| is_in_bounds).ok_or(OperationStatus::OutOfRange)
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct WindowEntry {
    key: AtomicU64,
    start: AtomicU64,
    len: AtomicU64,
    writable: AtomicU64,
}

/// One entry for each window, at its key's index.
#[derive(FromBytes)]
#[repr(C)]
pub struct WindowTable([WindowEntry; MAX_WINDOWS]);

impl WindowTable {
    fn get_entry(&self, key: WindowKey) -> &WindowEntry {
        &self.0[key.0 as usize % MAX_WINDOWS]
    }

    /// For the owner: fills the key's entry, which must be empty.
    pub fn insert(&self, key: WindowKey, extent: Extent) {
        let entry = self.get_entry(key);
        entry.start.store(extent.start, Relaxed);
        entry.len.store(extent.len, Relaxed);
        entry.writable.store(extent.writable.into(), Relaxed);
        entry.key.store(key.0, SeqCst);
    }

    /// For the owner: no access begins after this.
    pub fn remove(&self, key: WindowKey) {
        self.get_entry(key).key.store(0, SeqCst);
        fence(SeqCst);
    }

    /// The offset in the owner's area of `len` bytes at `target`, if the access is allowed.
    /// Whatever the table holds, they lie among the owner's regions.
    pub fn locate(
        &self,
        target: RemoteTarget,
        len: u64,
        is_write: bool,
    ) -> Result<u64, OperationStatus> {
        let extent = if target.window == RemoteTarget::AREA {
            Extent { start: 0, len: u64::MAX, writable: false }
        } else {
            self.get_extent(target.window).ok_or(OperationStatus::NoWindow)?
        };
        let start = extent.locate(target.offset, len, is_write)?;
        if is_in_regions(start, len) { Ok(start) } else { Err(OperationStatus::OutOfRange) }
    }

    fn get_extent(&self, key: WindowKey) -> Option<Extent> {
        let entry = self.get_entry(key);
        let is_current = || entry.key.load(SeqCst) == key.0;
        let extent = is_current().then(|| Extent {
            start: entry.start.load(SeqCst),
            len: entry.len.load(SeqCst),
            writable: entry.writable.load(SeqCst) != 0,
        });
        extent.filter(|_| is_current())
    }
}
