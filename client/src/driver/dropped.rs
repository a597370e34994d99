//! The deferred-free list: requests, claims and windows that were dropped while their endpoint still
//! used them.
//!
//! Each stays here with its buffer until the endpoint's next call. One list for the whole process
//! saves every request a reference count.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::protocol::{ClaimId, OperationId, WindowId};
use crate::sys::ProcessMark;

static HANDLES_BY_OWNER: Mutex<BTreeMap<u64, Vec<DroppedHandle>>> = Mutex::new(BTreeMap::new());
/// Counts all handles that were ever added, so that an endpoint can check without the lock.
static DROP_COUNT: AtomicU64 = AtomicU64::new(0);

fn lock_handles() -> MutexGuard<'static, BTreeMap<u64, Vec<DroppedHandle>>> {
    HANDLES_BY_OWNER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A dropped handle, and the buffer that must outlive its use.
pub(crate) enum DroppedHandle {
    Request(OperationId, Box<dyn Send>),
    Window(WindowId, Box<dyn Send>),
    Claim(ClaimId),
}

/// Identifies an endpoint within its process.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OwnerId {
    number: u64,
    process: ProcessMark,
}

impl OwnerId {
    /// Passes `handle` to its endpoint. An endpoint that has closed no longer uses any buffer.
    pub(crate) fn defer_drop(self, handle: DroppedHandle) {
        if !self.process.is_inherited()
            && let Some(handles) = lock_handles().get_mut(&self.number)
        {
            handles.push(handle);
            DROP_COUNT.fetch_add(1, Relaxed);
        }
    }

    /// Panics unless `owner` is this endpoint.
    #[inline]
    pub(crate) fn assert_owns(self, owner: Self) {
        assert!(
            owner.number == self.number,
            "a request, claim or window belongs to another endpoint"
        );
    }
}

/// One endpoint's entry in the list. It is dropped after the endpoint has closed.
pub(super) struct DroppedHandles {
    owner_id: OwnerId,
    checked_drop_count: u64,
    retained_buffers: Vec<Box<dyn Send>>,
}

impl DroppedHandles {
    pub(super) fn new(process: ProcessMark) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        lock_handles().insert(number, Vec::new());
        Self {
            owner_id: OwnerId { number, process },
            checked_drop_count: 0,
            retained_buffers: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn owner_id(&self) -> OwnerId {
        self.owner_id
    }

    #[inline]
    pub(super) fn may_have_handles(&self) -> bool {
        DROP_COUNT.load(Relaxed) != self.checked_drop_count
    }

    /// Keeps `buffer` until the endpoint has closed.
    pub(super) fn retain_buffer(&mut self, buffer: Box<dyn Send>) {
        self.retained_buffers.push(buffer);
    }

    pub(super) fn take_handles(&mut self) -> Vec<DroppedHandle> {
        let mut handles = lock_handles();
        self.checked_drop_count = DROP_COUNT.load(Relaxed);
        handles.get_mut(&self.owner_id.number).map(std::mem::take).unwrap_or_default()
    }
}

impl Drop for DroppedHandles {
    fn drop(&mut self) {
        if !self.owner_id.process.is_inherited() {
            // The binding delays dropping the buffers until the lock is free.
            let _handles = lock_handles().remove(&self.owner_id.number);
        }
    }
}
