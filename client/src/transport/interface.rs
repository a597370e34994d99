//! The one interface between the protocols and the transports.

use std::ops::Range;
use std::sync::Arc;

use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::{EndpointId, WindowKey};
use trunkline_proto::message::Header;
use trunkline_proto::shm::{
    Bytes, Ending, Extent, OperationStatus, Protocol, RemoteTarget, Shared, SharedCopy,
};

use super::peer_map::PeerIndex;
use super::streams::PayloadStreams;
use crate::memory::{RecvBuffer, SendBuffer};
use crate::{Departure, Peer, Result};

/// A message's payload in two parts: a protocol's own bytes, then the caller's data.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    pub(crate) prefix: &'a [u8],
    pub(crate) data: SendBuffer,
}

impl Payload<'_> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.prefix.len() + self.data.len()
    }

    #[inline(always)]
    pub(crate) fn write_to(&self, target: &Bytes) {
        target.write(0, self.prefix);
        self.data.copy_to(0, target.slice(self.prefix.len(), self.data.len()));
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the peer's memory.
    Read,
    /// Into the peer's memory.
    Write,
}

/// Asynchronous work for the service's engines. Each `id` is the poster's own.
#[derive(Debug, Clone)]
pub(crate) enum WorkRequest {
    /// Moves `len` bytes between `local_offset` in this endpoint's area and `remote`.
    Transfer {
        id: usize,
        peer: PeerIndex,
        direction: Direction,
        local_offset: u64,
        remote: RemoteTarget,
        len: u64,
    },
    /// Moves the `range_count` ranges of `window` that a table at `local_offset` lists. Their `len`
    /// bytes of data follow the table.
    Packed {
        id: usize,
        peer: PeerIndex,
        direction: Direction,
        local_offset: u64,
        window: WindowKey,
        range_count: u32,
        len: u32,
    },
    Atomic {
        id: usize,
        peer: PeerIndex,
        remote: RemoteTarget,
        atomic: Atomic,
    },
    /// Completes once no engine accesses the window with `key`.
    Revoke {
        id: usize,
        key: WindowKey,
    },
    /// Completes once no engine has this range of the area registered.
    Deregister(Range<u64>),
}

impl WorkRequest {
    /// The peer whose engine executes it. A request without one goes to every engine.
    pub(crate) fn peer(&self) -> Option<PeerIndex> {
        match *self {
            Self::Transfer { peer, .. } | Self::Packed { peer, .. } | Self::Atomic { peer, .. } => {
                Some(peer)
            }
            Self::Revoke { .. } | Self::Deregister(_) => None,
        }
    }
}

pub(crate) struct WorkCompletion {
    pub(crate) request: WorkRequest,
    pub(crate) status: OperationStatus,
    /// The previous value of an atomic's word.
    pub(crate) value: u64,
}

/// Reliable, ordered messages to each peer, and access to peers' memory.
///
/// No method blocks or calls its caller. An access that reports
/// [`PeerUnavailable`](OperationStatus::PeerUnavailable) is followed by the peer's failure.
pub(crate) trait Transport: PayloadStreams {
    // Peers.

    fn get_peer(&self, peer: PeerIndex) -> Peer;
    fn find_index(&self, peer: Peer) -> Option<PeerIndex>;
    /// `None` if the peer has been forgotten, and its index is vacant.
    fn get_endpoint_id(&self, peer: PeerIndex) -> Option<EndpointId>;
    fn peer_count(&self) -> usize;
    /// Fails with the peer's departure, once [`fail_peer`](Self::fail_peer) has been called.
    fn check_peer(&self, peer: PeerIndex) -> Result<()>;
    fn build_departure(&self, peer: PeerIndex, ending: Ending, reason: String) -> Departure;
    /// Drops the peer's state. Returns whether messages to it were unacknowledged.
    fn fail_peer(&mut self, peer: PeerIndex, departure: &Arc<Departure>) -> bool;

    // Messages.

    /// Sends a message, and returns its path. `None` if there is no space or the peer has ended.
    fn try_send(
        &mut self,
        peer: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> Option<Protocol>;
    /// Whether the peer is reached through an engine, and consecutive calls of
    /// [`try_send`](Self::try_send) with `payload_lens` will all succeed.
    fn has_space_for(
        &mut self,
        peer: PeerIndex,
        payload_lens: impl Iterator<Item = usize> + Clone,
    ) -> bool;
    /// The part of [`try_send`](Self::try_send) that is worth inlining: a write to a fast ring.
    fn try_send_fast(&mut self, peer: PeerIndex, header: Header, payload: Payload<'_>) -> bool;
    /// Stops using the peer's fast ring. If that returns true, the next message frees the ring.
    fn release_fast_ring(&mut self, peer: PeerIndex) -> bool;
    fn record_sent_message(&self, protocol: Protocol, len: usize);
    /// Counts a put or a get of `len` bytes in the region of a peer that can be mapped.
    fn record_local_access(&self, len: usize);

    // Flow control of unexpected messages.

    /// Whether the peer has paused this endpoint, by its flag or by a recorded message.
    fn is_paused_by(&self, peer: PeerIndex) -> bool;
    fn record_pause_message(&mut self, peer: PeerIndex, is_paused: bool);
    /// Sets the flag that the peer reads before each send. Returns false if it has none.
    fn set_pause_flag(&mut self, peer: PeerIndex, is_paused: bool) -> bool;
    /// The later peer that has taken over this peer's pause flag.
    fn find_flag_successor(&self, peer: PeerIndex) -> Option<PeerIndex>;
    fn record_unexpected_bytes(&self, bytes: usize);

    // Synchronous access to a peer's memory.

    /// Whether this endpoint can map the peer's memory. If not, post work requests instead.
    fn can_map(&self, peer: PeerIndex) -> bool;
    fn read_mapped_memory(
        &mut self,
        peer: PeerIndex,
        source: RemoteTarget,
        buffer: RecvBuffer,
    ) -> OperationStatus;
    fn write_mapped_memory(
        &mut self,
        peer: PeerIndex,
        target: RemoteTarget,
        data: SendBuffer,
    ) -> OperationStatus;
    fn apply_mapped_atomic(
        &mut self,
        peer: PeerIndex,
        target: RemoteTarget,
        atomic: Atomic,
    ) -> Result<u64, OperationStatus>;
    fn get_own_copy_counters(&self, index: usize) -> Shared<SharedCopy>;
    fn map_copy_counters(&mut self, peer: PeerIndex, index: usize) -> Option<Shared<SharedCopy>>;

    // The heap of a peer that can be mapped.

    /// Whether [`read_heap`](Self::read_heap) may succeed.
    fn can_read_heap(&self, peer: PeerIndex) -> bool;
    /// Fills `buffer` from the peer's virtual `address`. After a failure its bytes are unspecified.
    fn read_heap(&mut self, peer: PeerIndex, address: u64, buffer: RecvBuffer) -> bool;
    /// Makes all incomplete and later reads of this endpoint's heap fail.
    fn withdraw_heap(&self);

    // Asynchronous access.

    /// The factor by which the link to the peer multiplies the bulk data that should be in flight.
    fn get_bulk_window_scale(&self, peer: PeerIndex) -> usize;
    /// Each request has exactly one completion.
    fn post_work(&mut self, request: WorkRequest);
    fn next_work_completion(&mut self) -> Option<WorkCompletion>;
    /// Whether [`next_work_completion`](Self::next_work_completion) or
    /// [`next_payload_completion`](PayloadStreams::next_payload_completion) has anything to do.
    fn has_ready_work(&self) -> bool;

    // This endpoint's windows in regions.

    fn publish_window(&mut self, key: WindowKey, extent: Extent);
    /// No access to the window begins after this.
    fn unpublish_window(&mut self, key: WindowKey);
    /// Whether a peer is in a mapped access to the window.
    fn is_window_accessed(&self, key: WindowKey) -> bool;
}
