//! Bounds the unexpected messages that enlarged fragments can add to a rank's memory.
//!
//! The `ob1` PML buffers every eager message that no receive matches, without flow control. So a
//! receiver whose backlog is above its limit sends a notice to each sender of enlarged fragments.
//! That sender returns to the BTL's own eager limit, until a second notice says that the backlog
//! has fallen. Its longer messages then wait for their receives, and no message is ever blocked.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use rustc_hash::FxHashSet;
use trunkline::Peer;

use super::{fragments, mca};

/// Precedes each allocation, holds its size and keeps its alignment.
const PREFIX_BYTES: usize = 16;

static BACKLOG_BYTES: AtomicUsize = AtomicUsize::new(0);
static ORIGINAL_ALLOCATE: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static ORIGINAL_FREE: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

/// The state of the BTL's endpoint as a receiver and as a sender.
pub struct BacklogControl {
    limit_bytes: usize,
    /// The senders that this endpoint has asked to lower their eager limit.
    notified_senders: FxHashSet<Peer>,
    /// The receivers that have asked the same of this endpoint.
    congested_receivers: FxHashSet<Peer>,
}

impl BacklogControl {
    pub fn new(unexpected_limit: usize) -> Self {
        Self {
            // The PML's allocator rounds each size up to a power of two.
            limit_bytes: unexpected_limit / 2,
            notified_senders: FxHashSet::default(),
            congested_receivers: FxHashSet::default(),
        }
    }

    /// Records a received message of `len` bytes. Returns whether to notify `sender` of congestion.
    #[inline]
    pub fn record_receive(&mut self, sender: Peer, len: usize) -> bool {
        len > fragments::ORIGINAL_RECEIVE_BYTES
            && BACKLOG_BYTES.load(Relaxed) > self.limit_bytes
            && self.notified_senders.insert(sender)
    }

    /// The senders to notify that the congestion has ended.
    #[inline]
    pub fn take_senders_to_resume(&mut self) -> Option<FxHashSet<Peer>> {
        (!self.notified_senders.is_empty() && BACKLOG_BYTES.load(Relaxed) < self.limit_bytes / 2)
            .then(|| std::mem::take(&mut self.notified_senders))
    }

    pub fn handle_notice(&mut self, receiver: Peer, is_congested: bool) {
        if is_congested {
            self.congested_receivers.insert(receiver);
        } else if !self.congested_receivers.remove(&receiver) {
            return;
        }
        fragments::select_eager_limit(self.congested_receivers.is_empty());
    }

    pub fn remove_peer(&mut self, peer: Peer) {
        self.notified_senders.remove(&peer);
        self.handle_notice(peer, false);
    }
}

/// Makes the PML's allocator of unexpected messages count its bytes.
///
/// # Safety
/// Unless it has been called for this allocator before, the PML must not have received a message.
pub unsafe fn intercept_allocator() {
    let Some(allocator) = mca::find_unexpected_allocator() else { return };
    // SAFETY: guaranteed by the caller, so every block that is freed later has a prefix.
    unsafe {
        let allocator = allocator.as_ptr();
        if (*allocator).allocate as *const () != allocate as *const () {
            ORIGINAL_ALLOCATE.store((*allocator).allocate as *mut (), Relaxed);
            ORIGINAL_FREE.store((*allocator).free as *mut (), Relaxed);
            ((*allocator).allocate, (*allocator).free) = (allocate, free);
        }
    }
}

unsafe extern "C" fn allocate(
    allocator: *mut c_void,
    size: usize,
    alignment: usize,
) -> *mut c_void {
    // SAFETY: it replaces the stored function. The PML requests no alignment.
    unsafe {
        let original: mca::Allocate = transmute(ORIGINAL_ALLOCATE.load(Relaxed));
        let block = original(allocator, size + PREFIX_BYTES, alignment);
        if block.is_null() {
            return block;
        }
        BACKLOG_BYTES.fetch_add(size, Relaxed);
        block.cast::<usize>().write_unaligned(size);
        block.byte_add(PREFIX_BYTES)
    }
}

unsafe extern "C" fn free(allocator: *mut c_void, payload: *mut c_void) {
    // SAFETY: it replaces the stored function, and `allocate` returned `payload`.
    unsafe {
        let original: mca::Free = transmute(ORIGINAL_FREE.load(Relaxed));
        let block = payload.byte_sub(PREFIX_BYTES);
        BACKLOG_BYTES.fetch_sub(block.cast::<usize>().read_unaligned(), Relaxed);
        original(allocator, block);
    }
}
