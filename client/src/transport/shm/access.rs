//! Reads and writes the memory of a peer of this node, and tracks peers' accesses to this one's.
//!
//! An endpoint publishes in `accessed_key` what it is accessing. The owner withdraws the memory and
//! then reads that word, so one of the two sees the other.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::WindowKey;
use trunkline_proto::limits::{SCRATCH_BYTES, SCRATCH_START, is_in_regions};
use trunkline_proto::shm::{Bytes, Member, OperationStatus, RemoteTarget, Shared, SharedCopy};

use super::ShmTransport;
use super::peer::{ShmPeer, get_copy_key};
use crate::clock;
use crate::memory::{RecvBuffer, SendBuffer};
use crate::transport::peer_map::PeerIndex;

const ACCESS_POLL_INTERVAL: Duration = Duration::from_micros(200);
const MAPPING_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Repeats `map` while the peer's memfd is unavailable because of a restart of the service. That
/// happens only if the peer's process is not visible in `/proc`.
fn retry_mapping<T>(
    peer: &mut ShmPeer,
    restart_timeout: Duration,
    mut map: impl FnMut(&mut ShmPeer) -> io::Result<T>,
) -> io::Result<T> {
    let mut outage_start = None;
    loop {
        let result = map(peer);
        let is_transient = match result.as_ref().map_err(io::Error::kind) {
            Err(io::ErrorKind::WouldBlock) => true,
            Err(io::ErrorKind::NotConnected) => {
                clock::elapsed_since(*outage_start.get_or_insert_with(clock::now)) < restart_timeout
            }
            _ => false,
        };
        if !is_transient || !peer.is_alive() {
            return result;
        }
        clock::sleep(MAPPING_RETRY_INTERVAL);
    }
}

fn flatten_status(result: Result<(), OperationStatus>) -> OperationStatus {
    result.err().unwrap_or(OperationStatus::Success)
}

impl ShmTransport {
    pub(in crate::transport) fn read(
        &mut self,
        index: PeerIndex,
        source: RemoteTarget,
        buffer: RecvBuffer,
    ) -> OperationStatus {
        flatten_status(self.access(index, source, buffer.len(), false, |shm, offset| {
            shm.copy_range(index, offset, buffer.len(), |copied_bytes, mapped_bytes| {
                buffer
                    .bytes()
                    .slice(copied_bytes, mapped_bytes.len())
                    .copy_from_at(mapped_bytes, 0);
            })
        }))
    }

    pub(in crate::transport) fn write(
        &mut self,
        index: PeerIndex,
        target: RemoteTarget,
        data: SendBuffer,
    ) -> OperationStatus {
        flatten_status(self.access(index, target, data.len(), true, |shm, offset| {
            shm.copy_range(index, offset, data.len(), |copied_bytes, mapped_bytes| {
                data.copy_to(copied_bytes, mapped_bytes)
            })
        }))
    }

    pub(in crate::transport) fn apply_atomic(
        &mut self,
        index: PeerIndex,
        target: RemoteTarget,
        atomic: Atomic,
    ) -> Result<u64, OperationStatus> {
        self.access(index, target, atomic.width as usize, true, |shm, offset| {
            let word = shm.map_range(index, offset, atomic.width as u64);
            word.map_err(|_| OperationStatus::NoMemory)?
                .apply_atomic(atomic)
                .ok_or(OperationStatus::Misaligned)
        })
    }

    /// Runs `operation` on the offset of `target` in the peer's area. Meanwhile the peer neither
    /// completes the window's revocation nor, if it fails, returns a receive buffer.
    fn access<T>(
        &mut self,
        index: PeerIndex,
        target: RemoteTarget,
        len: usize,
        is_write: bool,
        operation: impl FnOnce(&mut Self, u64) -> Result<T, OperationStatus>,
    ) -> Result<T, OperationStatus> {
        let (peer, _) = self.peers.get_mut(index).ok_or(OperationStatus::PeerUnavailable)?;
        let offset = if target.window != RemoteTarget::AREA {
            let tables = retry_mapping(peer, self.restart_timeout, |peer| {
                peer.map_tables(&self.segment).map(drop)
            });
            self.own_member.accessed_key.store(target.window.0, SeqCst);
            let tables = tables.ok().and(peer.mapped_tables()).ok_or(OperationStatus::NoMemory);
            tables.and_then(|tables| tables.windows.locate(target, len as u64, is_write))
        } else {
            if is_write {
                self.own_member.accessed_key.store(get_copy_key(peer.slot()), Relaxed);
                // Pairs with the fence in `wait_for_accesses_to`.
                fence(SeqCst);
            }
            Ok(target.offset)
        };
        let result = offset.and_then(|offset| operation(self, offset));
        if is_write || target.window != RemoteTarget::AREA {
            self.own_member.accessed_key.store(0, Release);
        }
        // An owner that has ended may have freed its pages during the access.
        if self.confirm_alive(index) { result } else { Err(OperationStatus::PeerUnavailable) }
    }

    /// Calls `copy_chunk` with the bytes copied so far and the next mapped part of the range.
    fn copy_range(
        &mut self,
        index: PeerIndex,
        offset: u64,
        len: usize,
        copy_chunk: impl Fn(usize, &Bytes),
    ) -> Result<(), OperationStatus> {
        if !is_in_regions(offset, len as u64) {
            return Err(OperationStatus::OutOfRange);
        }
        let mut copied_bytes = 0;
        while copied_bytes < len {
            // An eviction may have ended this endpoint already, and the peer not yet.
            if !self.confirm_alive(index) || self.segment.header().is_evicted() {
                return Err(OperationStatus::PeerUnavailable);
            }
            let mapped_bytes = self
                .map_range(index, offset + copied_bytes as u64, (len - copied_bytes) as u64)
                .map_err(|_| OperationStatus::NoMemory)?;
            copy_chunk(copied_bytes, &mapped_bytes);
            copied_bytes += mapped_bytes.len();
        }
        Ok(())
    }

    fn map_range(&mut self, index: PeerIndex, offset: u64, len: u64) -> io::Result<Shared<Bytes>> {
        let (peer, _) = self.peers.get_mut(index).ok_or(io::ErrorKind::NotFound)?;
        retry_mapping(peer, self.restart_timeout, |peer| {
            self.mappings.get(peer.area_id(), offset, len)
        })
    }

    /// Maps a range of the peer's regions, or as much of it as lies in one span.
    pub(crate) fn map_region_range(
        &mut self,
        index: PeerIndex,
        offset: u64,
        len: u64,
    ) -> io::Result<Shared<Bytes>> {
        if !is_in_regions(offset, len) {
            return Err(io::Error::other(format!(
                "{len} bytes at offset {offset} are not in a region"
            )));
        }
        self.map_range(index, offset, len)
    }

    /// The buffer in which the peer publishes a collective's data for the ranks of its node.
    pub(crate) fn map_scratch_buffer(&mut self, index: PeerIndex) -> io::Result<Shared<Bytes>> {
        self.map_range(index, SCRATCH_START, SCRATCH_BYTES as u64)
    }

    pub(in crate::transport) fn map_copy_counters(
        &mut self,
        index: PeerIndex,
        counter_index: usize,
    ) -> Option<Shared<SharedCopy>> {
        let tables = self.peers.get_mut(index)?.0.map_tables(&self.segment).ok()?;
        Some(tables.project(|tables| &tables.copies[counter_index]))
    }

    pub(in crate::transport) fn is_window_accessed(&self, key: WindowKey) -> bool {
        !self.is_quiesced
            && self.segment.used_members().iter().any(|member| {
                member.accessed_key.load(SeqCst) == key.0 && self.may_be_running(member)
            })
    }

    /// Whether `member` may still finish an access. An eviction ends all endpoints of a job, this
    /// one included, while their processes continue.
    fn may_be_running(&self, member: &Member) -> bool {
        member.get_active_endpoint().is_some()
            || (self.segment.header().is_evicted() || !self.owns_slot())
                && member.process.get_pid_seen_by(&self.own_member.process).is_some()
                && !member.process.has_exited()
    }

    /// Waits for the accesses that peers began before this endpoint recorded its end.
    pub(crate) fn wait_for_accesses(&mut self, window_keys: &[WindowKey]) {
        self.wait_for_accesses_to(window_keys);
        self.is_quiesced = true;
    }

    /// Waits until no peer accesses a receive buffer, or one of the windows with `window_keys`.
    pub(super) fn wait_for_accesses_to(&self, window_keys: &[WindowKey]) {
        fence(SeqCst);
        let copy_key = get_copy_key(self.identity.slot);
        let is_accessing = |member: &Member| {
            let key = member.accessed_key.load(SeqCst);
            // Without a service, nobody else records that a peer has died in mid-access.
            (key == copy_key || key != 0 && window_keys.contains(&WindowKey(key)))
                && self.may_be_running(member)
                && !member.process.has_exited()
        };
        while self.segment.used_members().iter().any(is_accessing) {
            clock::sleep(ACCESS_POLL_INTERVAL);
        }
    }
}
