//! The events by which a layer reports upward: `EngineEvent` to the control plane, and `CoreEvent`
//! to the other components of the core.

use trunkline_proto::address::Contact;
use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};
use trunkline_proto::shm::OperationStatus;

use super::keys::{JobKey, OperationKey, PortKey, TrunkKey};
use super::report::JobReport;

/// An event for the control plane, which does all logging.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum EngineEvent {
    /// A trunk needs a connection. Retry until `AddConnection`, `FailTrunk` or
    /// [`TrunkDropped`](Self::TrunkDropped); the event can race with an `AddConnection`. `uid` is
    /// the user whose job supplied `contact`. The event repeats only when one of the two changes.
    TrunkRequested { node: NodeId, contact: Contact, uid: Option<u32> },
    /// A connection has failed, timed out or delivered a malformed frame. `TrunkRequested` follows
    /// if this node needs a new one.
    ConnectionFailed { node: NodeId, epoch: u64, reason: String },
    /// A connection was closed gracefully, because of `idle_timeout` or `max_trunks`.
    ConnectionClosed { node: NodeId, epoch: u64 },
    /// The engine has removed a trunk. `lost` is the reason given to its flows after `FailTrunk` or
    /// `link_timeout`, and `None` if the trunk was unused.
    TrunkDropped { node: NodeId, lost: Option<String> },
    /// An endpoint wrote a malformed command. The engine stops reading its commands and reports it
    /// to peers as dead. Disconnect it, and send `EndPort` as usual.
    ClientMalformed { job: JobInstance, number: EndpointNumber, reason: String },
    /// No transfer of this engine, or of a peer that it has granted memory to, accesses the regions
    /// of an ended endpoint any more. `PortDrained` follows.
    AccessesEnded { job: JobInstance, number: EndpointNumber },
    /// Every message of an ended endpoint is delivered or undeliverable, and this engine neither
    /// accesses its area nor holds a registration of it.
    PortDrained { job: JobInstance, number: EndpointNumber },
    /// An operation failed because memory of `job` could not be mapped or pinned. The event is
    /// limited to one per second and job.
    MemoryFailed { job: JobInstance, reason: String },
    /// The engine holds no more state of a removed job. The report has its final counters.
    JobRemoved(Box<JobReport>),
}

/// A state change in one component that others depend on.
///
/// The core broadcasts each event to every subscriber, whose `handle_event` matches exhaustively.
/// The component that detects a failure therefore does not know which state must be cleaned up.
/// The keys in an event stay valid until it has been broadcast, except those of operations and jobs.
pub(crate) enum CoreEvent {
    /// The trunk has a new connection, on which the peer knows no flow or operation.
    ConnectionOpened(TrunkKey),
    ConnectionDropped(Box<DroppedConnection>),
    /// Every outbound flow and operation of `trunk` must end as lost.
    TrunkFailed {
        trunk: TrunkKey,
        reason: String,
    },
    /// The trunk is removed after this broadcast.
    TrunkRemoved(TrunkKey),
    /// `port` accepts no more messages or reads from `peer`.
    PeerRejected {
        port: PortKey,
        peer: EndpointId,
    },
    /// The control plane has removed the job, whose ports have all ended.
    JobRemoved(JobKey),
    /// No chunk of the pull `operation` is in flight any more.
    PullCompleted {
        operation: OperationKey,
        status: OperationStatus,
    },
}

/// The source port and the remote reader of a bulk write.
pub(crate) type WritePair = (PortKey, EndpointId);

/// What was in flight on a connection when its trunk dropped it.
pub(crate) struct DroppedConnection {
    pub trunk: TrunkKey,
    /// Whether the close handshake ended it.
    pub is_graceful: bool,
    /// Whether it had frames in flight and the peer never acknowledged any.
    pub has_stalled_frames: bool,
    /// The bulk writes in flight.
    pub abandoned_writes: Vec<WritePair>,
    /// Those of `abandoned_writes` that have made no progress for `link_timeout`.
    pub expired_writes: Vec<WritePair>,
    /// For each unfinished pull, the length of the prefix that has arrived.
    pub pull_progress: Vec<(OperationKey, u64)>,
}
