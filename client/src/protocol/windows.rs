//! The window table: the memory that this endpoint exposes, from exposure to revocation.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use rustc_hash::FxHashMap;
use slab::Slab;
use trunkline_proto::address::Address;
use trunkline_proto::ids::WindowKey;
use trunkline_proto::limits::MAX_WINDOWS;
use trunkline_proto::shm::{Extent, OperationStatus, RemoteTarget};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::context::ProtocolContext;
use super::ids::{OperationId, WindowId};
use super::requests::{AccessKind, CompletionTarget, RequestTable};
use crate::memory::{RecvBuffer, SendBuffer, WindowBuffer};
use crate::transport::{Transport, WorkRequest};
use crate::{AccessError, Error, Result, Status};

/// Lets the job's endpoints reach a window. It is an [`Element`](crate::Element), so it can be
/// sent like any other data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Handle {
    owner: Address,
    job_hash: u64,
    key: WindowKey,
    len: u64,
    is_writable: u32,
    is_in_region: u32,
}

impl Handle {
    /// The handle of a window with a caller-chosen key. Only its owner checks accesses.
    pub(crate) fn for_key(owner: Address, job_hash: u64, key: u64) -> Self {
        Self {
            owner,
            job_hash,
            key: WindowKey(key),
            len: u64::MAX,
            is_writable: 1,
            is_in_region: 0,
        }
    }

    /// The handle as bytes, which may be passed around by any means.
    pub fn to_bytes(&self) -> [u8; size_of::<Self>()] {
        zerocopy::transmute!(*self)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let handle = Self::read_from_bytes(bytes).map_err(|_| {
            Error::Invalid(format!("a handle has {} bytes, not {}", size_of::<Self>(), bytes.len()))
        })?;
        Address::from_bytes(handle.owner.as_bytes())?;
        Ok(handle)
    }

    /// The handle as hexadecimal digits, which [`str::parse`] reads.
    pub fn to_text(&self) -> String {
        hex::encode(self.to_bytes())
    }

    /// The endpoint that exposed the window.
    pub fn owner(&self) -> Address {
        self.owner
    }

    /// The window's length in bytes.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn is_in_region(&self) -> bool {
        self.is_in_region != 0
    }

    pub(super) fn is_keyed(&self) -> bool {
        self.len == u64::MAX
    }

    pub(super) fn get_target(&self, offset: u64) -> RemoteTarget {
        RemoteTarget { window: self.key, offset }
    }

    /// Its owner, if it is a well-formed handle of the job with `job_hash`.
    pub(crate) fn validate_owner(&self, job_hash: u64) -> Option<Address> {
        let is_whole_area = self.is_in_region() && self.key == RemoteTarget::AREA;
        let owner = Address::from_bytes(self.owner.as_bytes()).ok();
        owner.filter(|_| self.job_hash == job_hash && !is_whole_area)
    }

    pub(super) fn check_range(
        &self,
        offset: u64,
        len: usize,
        is_write: bool,
    ) -> Result<(), AccessError> {
        let extent = Extent { start: 0, len: self.len, writable: self.is_writable != 0 };
        extent
            .locate(offset, len as u64, is_write)
            .map_or_else(AccessError::check_status, |_| Ok(()))
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = hex::decode(text.trim())
            .map_err(|error| Error::Invalid(format!("the handle is not hexadecimal: {error}")))?;
        Self::from_bytes(&bytes)
    }
}

/// A peer's put, get or array atomic that a window's owner has served successfully.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WindowAccess {
    /// The window's key.
    pub key: u64,
    /// What the access did.
    pub kind: AccessKind,
}

struct WindowEntry {
    key: WindowKey,
    /// The offset by which peers address its first byte.
    base_offset: u64,
    buffer: WindowBuffer,
    is_in_region: bool,
    /// The requests that serve accesses to it, and its incomplete `Revoke` work requests.
    reference_count: usize,
    revocation: Option<OperationId>,
}

impl WindowEntry {
    fn new(key: WindowKey, buffer: WindowBuffer, is_in_region: bool) -> Self {
        Self { key, base_offset: 0, buffer, is_in_region, reference_count: 0, revocation: None }
    }

    fn get_extent(&self, start: u64) -> Extent {
        let (len, writable) =
            (self.buffer.as_readable().len() as u64, self.buffer.as_writable().is_some());
        Extent { start, len, writable }
    }
}

#[derive(Default)]
pub(crate) struct WindowTable {
    entries: Slab<WindowEntry>,
    /// The windows whose keys the caller chose.
    by_key: FxHashMap<u64, WindowId>,
    pending_revocations: VecDeque<WindowId>,
    /// Whether any window in `by_key` may serve an access that its key's window does not permit.
    has_key_fallback: bool,
    /// The accesses that have not been collected. `None` if they are not recorded.
    access_log: Option<VecDeque<WindowAccess>>,
}

impl WindowTable {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(crate) fn has_revocations(&self) -> bool {
        !self.pending_revocations.is_empty()
    }

    pub(super) fn expose_buffer<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        buffer: WindowBuffer,
        owner: Address,
        job_hash: u64,
    ) -> Result<(WindowId, Handle)> {
        let index = self.entries.vacant_key();
        if index >= MAX_WINDOWS {
            return Err(Error::Invalid(format!(
                "an endpoint can expose {MAX_WINDOWS} windows at a time"
            )));
        }
        let secret = RandomState::new().hash_one(index) | 1 << 63;
        let key = WindowKey(secret - secret % MAX_WINDOWS as u64 + index as u64);
        let region_offset = context.regions.find_offset(buffer.as_readable());
        let entry = WindowEntry::new(key, buffer, region_offset.is_some());
        if let Some(offset) = region_offset {
            context.transport.publish_window(key, entry.get_extent(offset));
        }
        let Extent { len, writable, .. } = entry.get_extent(0);
        let (is_writable, is_in_region) = (writable.into(), entry.is_in_region.into());
        self.entries.insert(entry);
        Ok((WindowId(index), Handle { owner, job_hash, key, len, is_writable, is_in_region }))
    }

    pub(crate) fn expose_with_key(
        &mut self,
        key: u64,
        base_offset: u64,
        buffer: WindowBuffer,
    ) -> WindowId {
        let entry = WindowEntry { base_offset, ..WindowEntry::new(WindowKey(key), buffer, false) };
        let window = WindowId(self.entries.insert(entry));
        self.by_key.insert(key, window);
        window
    }

    pub(crate) fn enable_key_fallback(&mut self) {
        self.has_key_fallback = true;
    }

    pub(crate) fn enable_access_log(&mut self) {
        self.access_log.get_or_insert_default();
    }

    pub(super) fn record_access(&mut self, window: WindowId, kind: AccessKind) {
        if let Some(log) = &mut self.access_log {
            log.push_back(WindowAccess { key: self.entries[window.0].key.0, kind });
        }
    }

    #[inline]
    pub(crate) fn pop_access(&mut self) -> Option<WindowAccess> {
        self.access_log.as_mut()?.pop_front()
    }

    /// The range is writable if `is_write`.
    pub(super) fn locate_buffer(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        is_write: bool,
    ) -> Result<(WindowId, WindowBuffer), OperationStatus> {
        if is_write {
            let (window, buffer) = self.locate_writable_range(key, offset, len)?;
            return Ok((window, WindowBuffer::Writable(buffer)));
        }
        let (window, buffer) = self.locate_readable_range(key, offset, len)?;
        Ok((window, WindowBuffer::ReadOnly(buffer)))
    }

    pub(super) fn locate_readable_range(
        &self,
        key: u64,
        offset: u64,
        len: u64,
    ) -> Result<(WindowId, SendBuffer), OperationStatus> {
        let (window, start) = self.locate_range(key, offset, len, false)?;
        Ok((window, self.entries[window.0].buffer.as_readable().slice(start, len as usize)))
    }

    pub(super) fn locate_writable_range(
        &self,
        key: u64,
        offset: u64,
        len: u64,
    ) -> Result<(WindowId, RecvBuffer), OperationStatus> {
        let (window, start) = self.locate_range(key, offset, len, true)?;
        let buffer =
            self.entries[window.0].buffer.as_writable().ok_or(OperationStatus::ReadOnly)?;
        Ok((window, buffer.slice(start, len as usize)))
    }

    /// The window that permits an access, and the access's offset in it.
    fn locate_range(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        is_write: bool,
    ) -> Result<(WindowId, usize), OperationStatus> {
        let locate_in_window = |&window: &WindowId| {
            let entry = &self.entries[window.0];
            let start = entry.get_extent(0).locate(
                offset.wrapping_sub(entry.base_offset),
                len,
                is_write,
            )?;
            Ok((window, start as usize))
        };
        let keyed_window = self.by_key.get(&key);
        if self.has_key_fallback {
            // The key's window comes first, so that overlapping windows are revoked independently.
            return keyed_window.map_or(Err(OperationStatus::NoWindow), locate_in_window).or_else(
                |status| {
                    self.by_key
                        .values()
                        .find_map(|window| locate_in_window(window).ok())
                        .ok_or(status)
                },
            );
        }
        let window = keyed_window.copied().unwrap_or(WindowId(key as usize % MAX_WINDOWS));
        match self.entries.get(window.0) {
            Some(entry) if entry.key.0 == key && entry.revocation.is_none() => {
                locate_in_window(&window)
            }
            _ => Err(OperationStatus::NoWindow),
        }
    }

    /// Delays the window's revocation until `request` completes.
    pub(super) fn add_reference(
        &mut self,
        requests: &mut RequestTable,
        window: WindowId,
        request: OperationId,
        kind: AccessKind,
    ) {
        self.entries[window.0].reference_count += 1;
        requests.set_target(request, CompletionTarget::Window(window, kind));
    }

    pub(super) fn release_reference(&mut self, window: WindowId) {
        self.entries[window.0].reference_count -= 1;
    }

    pub(super) fn is_keyed(&self, window: WindowId) -> bool {
        self.by_key.get(&self.entries[window.0].key.0) == Some(&window)
    }

    pub(super) fn is_revoked(&self, window: WindowId) -> bool {
        self.entries[window.0].revocation.is_some()
    }

    /// Refuses further accesses. The request completes when those in progress have ended.
    pub(super) fn start_revoke<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        window: WindowId,
    ) -> OperationId {
        let request = context.requests.insert_in_progress(Status::default());
        if self.is_keyed(window) {
            self.by_key.remove(&self.entries[window.0].key.0);
        }
        let entry = &mut self.entries[window.0];
        assert!(entry.revocation.replace(request).is_none(), "{window:?} is revoked twice");
        unpublish_entry(&mut context.transport, window.0, entry);
        self.pending_revocations.push_back(window);
        request
    }

    pub(super) fn revoke_all<T: Transport>(&mut self, context: &mut ProtocolContext<T>) {
        let active_entries = self.entries.iter().filter(|(_, entry)| entry.revocation.is_none());
        for window in active_entries.map(|(index, _)| WindowId(index)).collect::<Vec<_>>() {
            self.start_revoke(context, window);
        }
    }

    /// Stops direct accesses to all windows in regions, and returns their keys. Their owner still
    /// has to revoke them.
    pub(super) fn unpublish_all_windows(
        &mut self,
        transport: &mut impl Transport,
    ) -> Vec<WindowKey> {
        self.entries.iter_mut().for_each(|(index, entry)| unpublish_entry(transport, index, entry));
        let entries = self.entries.iter().map(|(_, entry)| entry);
        entries.filter(|entry| entry.is_in_region).map(|entry| entry.key).collect()
    }

    /// Completes the revocations of windows that are no longer accessed. Returns whether any was.
    pub(super) fn complete_revocations<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
    ) -> bool {
        let initial_count = self.pending_revocations.len();
        self.pending_revocations.retain(|window| {
            let entry = &self.entries[window.0];
            let is_in_use = entry.reference_count > 0
                || entry.is_in_region && context.transport.is_window_accessed(entry.key);
            if !is_in_use {
                let request = self.entries.remove(window.0).revocation;
                context.requests.complete_part(request.expect("the window is revoked"), Ok(()));
            }
            is_in_use
        });
        self.pending_revocations.len() < initial_count
    }
}

/// Stops peers and engines from starting accesses to a window in a region, and asks the engines to
/// report when theirs have ended.
fn unpublish_entry(transport: &mut impl Transport, index: usize, entry: &mut WindowEntry) {
    if entry.is_in_region {
        entry.reference_count += 1;
        transport.unpublish_window(entry.key);
        transport.post_work(WorkRequest::Revoke { id: index, key: entry.key });
    }
}
