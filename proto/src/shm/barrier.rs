//! The shared-memory barrier of a job's ranks on one node, used in a collective's agreement phase.
//!
//! Each rank writes a contribution to its slot and increments the arrival counter. One rank, the
//! combiner, then reads all slots and publishes the result. On an oversubscribed core each rank
//! therefore needs to be scheduled only once per round, in any order.
//!
//! Slots need no double buffering: a rank writes its next contribution only after it has read the
//! result, and the next result is published only after every rank has arrived again.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicU32, AtomicU64, fence, sized};
use super::{ByteArray, Bytes};

/// The maximum payload length of a contribution or result.
pub const MAX_CONTRIBUTION_BYTES: usize = sized(4096 + 64, 64);
const INLINE_BYTES: usize = 40;

/// The metadata of a contribution or result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ContributionHeader {
    /// Identifies the group that runs the collective.
    pub group: u64,
    /// If set, the payload is the message of an error with this code.
    pub error_code: Option<u64>,
}

/// The first cache line of a slot. It includes payloads of up to `INLINE_BYTES`.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
pub struct BarrierSlotHeader {
    round: AtomicU32,
    len: AtomicU32,
    group: AtomicU64,
    /// The error code plus 1, or 0 for no error.
    error_code: AtomicU64,
    inline: ByteArray<INLINE_BYTES>,
}

/// Storage for longer payloads. It is separate from the headers, so that those span few pages.
pub type BarrierPayload = ByteArray<MAX_CONTRIBUTION_BYTES>;

/// The storage for one contribution or result.
#[derive(Clone, Copy)]
pub struct BarrierSlot<'a>(pub(super) &'a BarrierSlotHeader, pub(super) &'a BarrierPayload);

impl<'a> BarrierSlot<'a> {
    /// Publishes `header` and `bytes` as the slot's contents for `round`.
    #[inline]
    pub fn write(self, round: u32, header: ContributionHeader, bytes: &[u8]) {
        self.get_payload(bytes.len()).write(0, bytes);
        self.0.len.store(bytes.len() as u32, Relaxed);
        self.0.group.store(header.group, Relaxed);
        self.0.error_code.store(header.error_code.map_or(0, |code| code + 1), Relaxed);
        // Pairs with the load in `round`.
        self.0.round.store(round, Release);
    }

    /// The latest round that was published in this slot.
    #[inline]
    pub fn round(self) -> u32 {
        self.0.round.load(Acquire)
    }

    /// Returns the header and payload. Call it only after [`round`](Self::round) or the arrival
    /// counter has shown that they are published.
    #[inline]
    pub fn read(self) -> (ContributionHeader, &'a Bytes) {
        let (group, error_code) =
            (self.0.group.load(Relaxed), self.0.error_code.load(Relaxed).checked_sub(1));
        (
            ContributionHeader { group, error_code },
            self.get_payload(MAX_CONTRIBUTION_BYTES.min(self.0.len.load(Relaxed) as usize)),
        )
    }

    #[inline]
    fn get_payload(self, len: usize) -> &'a Bytes {
        if len <= INLINE_BYTES { self.0.inline.slice(0, len) } else { self.1.slice(0, len) }
    }
}

#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
struct ArrivalCounter {
    /// The wrapping total of arrivals over all rounds.
    arrival_count: AtomicU32,
    /// Nonzero if a rank has requested a wake-up since the last `take_sleepers`.
    has_sleepers: AtomicU32,
}

/// The arrival counter and the result slot, which all ranks share.
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct NodeBarrier {
    counter: ArrivalCounter,
    result_header: BarrierSlotHeader,
    result_payload: BarrierPayload,
}

impl NodeBarrier {
    /// Records the arrival of a rank that has written its slot. Returns whether it is the last of
    /// `rank_count`, in which case it may read all slots.
    #[inline]
    pub fn arrive(&self, round: u32, rank_count: u32) -> bool {
        // Pairs with the other ranks' increments, and with the load in `is_complete`.
        self.counter.arrival_count.fetch_add(1, AcqRel).wrapping_add(1)
            == round.wrapping_mul(rank_count)
    }

    /// Whether all `rank_count` contributions of `round` can be read.
    #[inline]
    pub fn is_complete(&self, round: u32, rank_count: u32) -> bool {
        self.counter.arrival_count.load(Acquire) == round.wrapping_mul(rank_count)
    }

    /// The slot in which the combiner publishes the result.
    #[inline]
    pub fn result(&self) -> BarrierSlot<'_> {
        BarrierSlot(&self.result_header, &self.result_payload)
    }

    /// Requests a wake-up for the result. The caller must arm its wake flag before this call, and
    /// check for the result after it.
    pub fn request_wakeup(&self) {
        // Pairs with the swap in `take_sleepers`: the previous round's combiner may consume this
        // request, and must then see the armed wake flag.
        self.counter.has_sleepers.store(1, Release);
        // Pairs with the fence in `take_sleepers`.
        fence(SeqCst);
    }

    /// Clears the wake-up request, and returns whether there was one. The combiner calls it after
    /// publishing the result, and on true must wake all ranks.
    #[inline]
    pub fn take_sleepers(&self) -> bool {
        // Pairs with the fence in `request_wakeup`.
        fence(SeqCst);
        self.counter.has_sleepers.load(Relaxed) != 0
            && self.counter.has_sleepers.swap(0, Acquire) != 0
    }
}
