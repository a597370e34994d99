//! A single copy from region to region, which the sender and the receiver perform together.
//!
//! Each side takes the next chunk from a shared counter, so either finishes alone if the other
//! makes no calls.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use trunkline_proto::shm::{OperationStatus, RemoteTarget, SHARED_COPIES, Shared, SharedCopy};

use super::ids::{ReceiveId, SendId};
use crate::memory::{RecvBuffer, SendBuffer};
use crate::transport::{PeerIndex, Transport};

/// A shorter message is copied before its sender could join.
const MIN_SHARED_BYTES: usize = 64 << 10;
const CHUNK_BYTES: (usize, usize) = (32 << 10, 256 << 10);
/// Set in the count of complete chunks by a side that could not map one.
const FAILED_FLAG: u32 = 1 << 31;

/// This endpoint's role in a copy. Its buffer may be accessed only for a chunk that it has taken.
#[derive(Clone, Copy)]
pub(super) enum CopyRole {
    Sender { send: SendId, receive_id: u64, data: SendBuffer },
    Receiver { receive: ReceiveId, buffer: RecvBuffer },
}

pub(super) enum CopyProgress {
    Idle,
    CopiedChunk,
    /// This side has copied the last chunk.
    Complete {
        role: CopyRole,
        status: OperationStatus,
    },
}

struct CopyTask {
    peer: PeerIndex,
    role: CopyRole,
    counters: Shared<SharedCopy>,
    /// Distinguishes this copy from later ones that use the same counters.
    generation: u32,
    /// The offset of the other side's buffer in its area.
    remote_offset: u64,
}

#[derive(Default)]
pub(super) struct SharedCopies {
    tasks: VecDeque<CopyTask>,
    /// One bit for each of this endpoint's counters that is in use.
    used_counters: u64,
    last_generation: u32,
}

const _: () = assert!(SHARED_COPIES == u64::BITS as usize);

/// Splits the generation and the index of the counters, as a `CopyRequest` carries them.
fn decode_counters_id(counters_id: u64) -> (u32, usize) {
    ((counters_id >> 32) as u32, counters_id as u32 as usize % SHARED_COPIES)
}

/// Takes a whole copy, as its only chunk. Returns false if the other side has, or if the counters
/// cannot be mapped.
pub(super) fn claim_copy(
    counters_id: u64,
    map_counters: impl FnOnce(usize) -> Option<Shared<SharedCopy>>,
) -> bool {
    let (generation, index) = decode_counters_id(counters_id);
    let unclaimed = u64::from(generation) << 32;
    map_counters(index).is_some_and(|counters| {
        counters.next.compare_exchange(unclaimed, unclaimed + 1, AcqRel, Acquire).is_ok()
    })
}

impl SharedCopies {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Starts to copy from `remote_offset` into `buffer`. Returns the id of the counters, which is
    /// never zero, or `None` if the receiver should copy alone.
    pub(super) fn start_copy(
        &mut self,
        transport: &impl Transport,
        peer: PeerIndex,
        receive: ReceiveId,
        buffer: RecvBuffer,
        remote_offset: u64,
    ) -> Option<u64> {
        if buffer.len() < MIN_SHARED_BYTES {
            return None;
        }
        let counters_id = self.allocate_counters(transport)?;
        let (generation, index) = decode_counters_id(counters_id);
        let (role, counters) =
            (CopyRole::Receiver { receive, buffer }, transport.get_own_copy_counters(index));
        self.tasks.push_back(CopyTask { peer, role, counters, generation, remote_offset });
        Some(counters_id)
    }

    /// Resets unused counters for a new copy, and returns their id.
    pub(super) fn allocate_counters(&mut self, transport: &impl Transport) -> Option<u64> {
        let index = self.used_counters.trailing_ones() as usize;
        if index == SHARED_COPIES {
            return None;
        }
        let generation = self.last_generation.checked_add(1).unwrap_or(1);
        self.last_generation = generation;
        self.used_counters |= 1 << index;
        let counters = transport.get_own_copy_counters(index);
        counters.done.store(0, Relaxed);
        counters.next.store(u64::from(generation) << 32, Release);
        Some(u64::from(generation) << 32 | index as u64)
    }

    pub(super) fn free_counters(&mut self, counters_id: u64) {
        self.used_counters &= !(1 << decode_counters_id(counters_id).1);
    }

    /// Joins the peer's copy as its sender. If the counters cannot be mapped, the peer copies alone.
    pub(super) fn join_copy(
        &mut self,
        transport: &mut impl Transport,
        peer: PeerIndex,
        role: CopyRole,
        counters_id: u64,
        remote_offset: u64,
    ) {
        let (generation, index) = decode_counters_id(counters_id);
        if let Some(counters) = transport.map_copy_counters(peer, index) {
            self.tasks.push_back(CopyTask { peer, role, counters, generation, remote_offset });
        }
    }

    /// Takes no more chunks of the send with `id`. Its receiver copies the rest alone.
    pub(super) fn leave_copy(&mut self, id: SendId) {
        self.tasks.retain(|task| !matches!(task.role, CopyRole::Sender { send, .. } if send == id));
    }

    /// Copies the next chunk of the earliest copy that has one left.
    pub(super) fn copy_next_chunk(&mut self, transport: &mut impl Transport) -> CopyProgress {
        while let Some(task) = self.tasks.front() {
            let CopyTask { peer, role, generation, remote_offset, .. } = *task;
            let total_bytes = match role {
                CopyRole::Sender { data, .. } => data.len(),
                CopyRole::Receiver { buffer, .. } => buffer.len(),
            };
            let chunk_bytes =
                (total_bytes / 4).next_power_of_two().clamp(CHUNK_BYTES.0, CHUNK_BYTES.1);
            let chunk_count = total_bytes.div_ceil(chunk_bytes) as u32;
            let advance = |next: u64| {
                (next >> 32 == generation.into() && (next as u32) < chunk_count).then_some(next + 1)
            };
            let Ok(taken) = task.counters.next.fetch_update(AcqRel, Acquire, advance) else {
                self.tasks.pop_front();
                continue;
            };
            let offset = taken as u32 as usize * chunk_bytes;
            let len = chunk_bytes.min(total_bytes - offset);
            let remote =
                RemoteTarget { window: RemoteTarget::AREA, offset: remote_offset + offset as u64 };
            let status = match role {
                CopyRole::Sender { data, .. } => {
                    transport.write_mapped_memory(peer, remote, data.slice(offset, len))
                }
                CopyRole::Receiver { buffer, .. } => {
                    transport.read_mapped_memory(peer, remote, buffer.slice(offset, len))
                }
            };
            match status {
                OperationStatus::Success => {}
                OperationStatus::PeerUnavailable => return CopyProgress::CopiedChunk,
                _ => drop(task.counters.done.fetch_or(FAILED_FLAG, Relaxed)),
            }
            // The side that completes the last chunk has seen all of the other side's.
            let previous = task.counters.done.fetch_add(1, AcqRel);
            if previous & !FAILED_FLAG != chunk_count - 1 {
                return CopyProgress::CopiedChunk;
            }
            let has_failed = previous & FAILED_FLAG != 0;
            let status =
                if has_failed { OperationStatus::NoMemory } else { OperationStatus::Success };
            return CopyProgress::Complete { role, status };
        }
        CopyProgress::Idle
    }

    pub(super) fn fail_peer(&mut self, peer: PeerIndex) {
        self.tasks.retain(|task| task.peer != peer);
    }
}
