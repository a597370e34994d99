//! The in-flight accesses to an endpoint's memory, and the events that wait for them or for its
//! read lease.
//!
//! The read lease keeps a bulk write from delivering memory that its owner has reused. Data can
//! outlive its connection: a TCP socket holds the source's pages by reference, and a stopped target
//! reads them later. So the source keeps its memory unchanged for [`READ_LEASE`] after abandoning a
//! write, and `BulkTarget` has the source confirm any chunk that takes more than half of that.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use trunkline_proto::ids::{FlowId, OperationId, WindowKey};
use trunkline_proto::limits::READ_LEASE;
use trunkline_proto::shm::OperationStatus;

use crate::core::common::context::Context;
use crate::core::common::keys::PortKey;
use crate::core::common::timers::Timer;
use crate::transport::ConnectionId;

/// A chunk of a port's memory that a transport may be reading or writing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct MemoryAccess {
    pub connection: ConnectionId,
    pub window: WindowKey,
    pub offset: u64,
    pub len: u64,
}

/// An event for the endpoint that is delayed until certain accesses have ended.
pub(crate) enum Fence {
    /// Waits for the accesses in the range, and then for its deregistration.
    Release(OperationId, Range<u64>),
    /// Waits for the accesses through the window.
    Revoke(OperationId, WindowKey),
    /// Waits for the accesses of dropped connections, which may include an earlier attempt.
    Completion(OperationId, OperationStatus),
    /// Waits for no access. It reports the flow's peer as lost, with this reason.
    PeerLost(FlowId, String),
}

impl Fence {
    /// Whether the event lets the endpoint reuse memory that it has offered to a peer.
    pub(super) fn needs_lease_expiry(&self) -> bool {
        matches!(
            self,
            Self::Revoke(..)
                | Self::Completion(_, OperationStatus::PeerUnavailable)
                | Self::PeerLost(..)
        )
    }
}

pub(crate) struct FenceTracker {
    accesses: Vec<MemoryAccess>,
    fences: VecDeque<Fence>,
    /// The time until which abandoned writes may still deliver the port's memory.
    lease_expiry: Instant,
    has_lease_timer: bool,
}

impl FenceTracker {
    /// An earlier service may have left writes in flight, so a lease runs from `engine_start`.
    pub fn new(engine_start: Instant) -> Self {
        Self {
            accesses: Vec::new(),
            fences: VecDeque::new(),
            lease_expiry: engine_start + READ_LEASE,
            has_lease_timer: false,
        }
    }

    pub fn has_accesses(&self) -> bool {
        !self.accesses.is_empty()
    }

    pub fn list_connections(&self) -> Vec<ConnectionId> {
        self.accesses.iter().map(|access| access.connection).collect()
    }

    pub fn add_access(&mut self, access: MemoryAccess) {
        self.accesses.push(access);
    }

    pub fn remove_access(&mut self, access: MemoryAccess) {
        let index = self.accesses.iter().position(|&other_access| other_access == access);
        self.accesses.swap_remove(index.expect("an access ends once"));
    }

    #[inline]
    pub fn fence_count(&self) -> usize {
        self.fences.len()
    }

    pub fn push_fence(&mut self, fence: Fence) {
        self.fences.push_back(fence);
    }

    pub fn pop_fence(&mut self) -> Option<Fence> {
        self.fences.pop_front()
    }

    /// Whether an access that `fence` waits for is in flight.
    pub fn has_conflict(&self, fence: &Fence, is_dropped: impl Fn(ConnectionId) -> bool) -> bool {
        self.accesses.iter().any(|access| match fence {
            Fence::Release(_, range) => {
                access.offset < range.end && range.start < access.offset + access.len
            }
            Fence::Revoke(_, window) => access.window == *window,
            Fence::Completion(..) => is_dropped(access.connection),
            Fence::PeerLost(..) => false,
        })
    }

    pub fn extend_lease(&mut self, now: Instant) {
        self.lease_expiry = now + READ_LEASE;
    }

    /// Returns whether the lease is active, and if so ensures a timer for its expiry.
    pub fn arm_lease_timer(&mut self, port: PortKey, context: &mut Context) -> bool {
        let is_active = context.now() < self.lease_expiry;
        if is_active && !std::mem::replace(&mut self.has_lease_timer, true) {
            context.set_timer(self.lease_expiry, Timer::LeaseExpiry(port));
        }
        is_active
    }

    pub fn clear_lease_timer(&mut self) {
        self.has_lease_timer = false;
    }
}
