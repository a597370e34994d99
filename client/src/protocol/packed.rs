//! Packs the small ranges of a put or a get for a window in a region on another node.
//!
//! Each fragment is one work request: a table of ranges in staging, followed by their data.

use std::collections::VecDeque;

use slab::Slab;
use trunkline_proto::ids::WindowKey;
use trunkline_proto::limits::{MAX_PACKED_BUFFER_BYTES, MAX_PACKED_RANGES};
use trunkline_proto::shm::{OperationStatus, PackedRange};
use zerocopy::IntoBytes;

use super::bulk::LocalBuffer;
use super::context::ProtocolContext;
use super::ids::OperationId;
use super::requests::Started;
use super::round_robin::RoundRobin;
use crate::Status;
use crate::memory::{StagingAllocation, StagingPool};
use crate::transport::{Direction, PeerIndex, Transport, WorkRequest};

/// For a longer range, the copies cost more than a bulk transfer of its own.
pub(super) const MAX_PACKED_BYTES: usize = 16 << 10;
/// The table and the data of one work request.
const FRAGMENT_BYTES: usize = MAX_PACKED_BUFFER_BYTES / 4;
const ENTRY_BYTES: usize = size_of::<PackedRange>();

/// Ranges of one window, all in one direction, each with its offset in the window.
pub(super) struct RangeList {
    pub(super) peer: PeerIndex,
    pub(super) window: WindowKey,
    /// The request of which they are one part.
    pub(super) request: OperationId,
    pub(super) ranges: VecDeque<(u64, LocalBuffer)>,
}

impl RangeList {
    /// The staging that the next fragment would take.
    fn get_fragment_bytes(&self) -> usize {
        let mut total_bytes = 0;
        for (_, buffer) in self.ranges.iter().take(MAX_PACKED_RANGES) {
            if total_bytes + ENTRY_BYTES + buffer.len() > FRAGMENT_BYTES {
                break;
            }
            total_bytes += ENTRY_BYTES + buffer.len();
        }
        total_bytes
    }

    /// Removes the ranges that fit in `capacity` bytes. The last may be a part of one.
    fn take_ranges(&mut self, mut capacity: usize) -> VecDeque<(u64, LocalBuffer)> {
        let mut taken = VecDeque::with_capacity(self.ranges.len().min(MAX_PACKED_RANGES));
        while capacity > ENTRY_BYTES
            && taken.len() < MAX_PACKED_RANGES
            && let Some((offset, buffer)) = self.ranges.pop_front()
        {
            let len = buffer.len().min(capacity - ENTRY_BYTES);
            if len < buffer.len() {
                self.ranges
                    .push_front((offset + len as u64, buffer.slice(len, buffer.len() - len)));
            }
            taken.push_back((offset, buffer.slice(0, len)));
            capacity -= ENTRY_BYTES + len;
        }
        taken
    }
}

#[derive(Default)]
pub(super) struct PackedAccesses {
    /// The ranges that wait for staging.
    lists: Slab<RangeList>,
    waiting: RoundRobin<usize>,
    fragments: Slab<(RangeList, StagingAllocation)>,
}

impl PackedAccesses {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.lists.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lists.is_empty() && self.fragments.is_empty()
    }

    /// Adds ranges that are not empty, and at most [`MAX_PACKED_BYTES`] long.
    pub(super) fn push(&mut self, mut list: RangeList) {
        // The target's engine maps neighbouring ranges together.
        list.ranges.make_contiguous().sort_by_key(|&(offset, _)| offset);
        self.waiting.push(list.peer, self.lists.insert(list));
    }

    /// Posts one fragment for each waiting peer, as far as there is space. Returns whether it did.
    pub(super) fn post_fragments<T: Transport>(
        &mut self,
        context: &mut ProtocolContext<T>,
        pool: &mut StagingPool,
    ) -> bool {
        let mut has_posted = false;
        for _ in 0..self.waiting.peer_count() {
            let next_peer = self.waiting.get_next_peer();
            let scale = next_peer.map_or(1, |peer| context.transport.get_bulk_window_scale(peer));
            if pool.is_full(scale) {
                break;
            }
            let Some(index) = self.waiting.select_next() else { break };
            let list = &mut self.lists[index];
            let RangeList { peer, window, request: parent, .. } = *list;
            let Some(staging) =
                pool.allocate_scaled(peer.0, list.get_fragment_bytes(), scale, &context.regions)
            else {
                continue;
            };
            let ranges = list.take_ranges(staging.len);
            if list.ranges.is_empty() {
                self.waiting.remove(peer, index);
                self.lists.remove(index);
            } else {
                context.requests.add_part(parent);
            }
            let (bytes, table_bytes) = (pool.get_bytes(staging), ranges.len() * ENTRY_BYTES);
            let (mut len, mut direction) = (0, Direction::Read);
            for (index, &(offset, buffer)) in ranges.iter().enumerate() {
                let entry = PackedRange { offset, len: buffer.len() as u64 };
                bytes.write(index * ENTRY_BYTES, entry.as_bytes());
                if let LocalBuffer::Source(data) = buffer {
                    data.copy_to(0, bytes.slice(table_bytes + len, data.len()));
                    direction = Direction::Write;
                }
                len += buffer.len();
            }
            context.transport.post_work(WorkRequest::Packed {
                id: self.fragments.vacant_key(),
                peer,
                direction,
                local_offset: staging.area_offset,
                window,
                range_count: ranges.len() as u32,
                len: len as u32,
            });
            let request = context.requests.insert_in_progress(Status::default());
            context.requests.link_part(parent, Ok(Started::Pending(request)));
            self.fragments.insert((RangeList { peer, window, request, ranges }, staging));
            has_posted = true;
        }
        has_posted
    }

    /// Handles the work completion of fragment `id`, and returns its ranges.
    pub(super) fn complete_fragment(
        &mut self,
        pool: &mut StagingPool,
        id: usize,
        status: OperationStatus,
    ) -> RangeList {
        let (list, staging) = self.fragments.remove(id);
        let (bytes, mut offset) = (pool.get_bytes(staging), list.ranges.len() * ENTRY_BYTES);
        for (_, buffer) in &list.ranges {
            let (LocalBuffer::Destination(buffer), OperationStatus::Success) = (buffer, status)
            else {
                break;
            };
            buffer.bytes().copy_from_at(bytes, offset);
            offset += buffer.len();
        }
        pool.free(staging);
        list
    }

    /// Drops the peer's waiting ranges, and returns the requests of which they were parts.
    pub(super) fn fail_peer(&mut self, peer: PeerIndex) -> Vec<OperationId> {
        let indexes = self.waiting.remove_peer(peer).into_iter();
        indexes.map(|index| self.lists.remove(index).request).collect()
    }
}
