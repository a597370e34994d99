//! The commands that the control plane sends to an engine.
//!
//! An engine executes commands in order, and before it rejects any frame that arrives after they
//! were sent. It ignores a command that names an unknown job, port or trunk.

use std::any::Any;
use std::num::NonZeroU32;
use std::sync::Arc;

use trunkline_proto::address::Contact;
use trunkline_proto::ids::{AreaId, EndpointId, EndpointNumber, JobInstance, NodeId, Slot};
use trunkline_proto::shm::{Area, Ending, Segment, Shared};

use super::rate_cap::RateCap;
use super::report::{LinkReport, Snapshot, TrunkSender};
use crate::transport::TransportKind;

/// A job's share of the bandwidth of each trunk.
#[derive(Debug, Clone)]
pub struct Share {
    /// Backlogged jobs send in proportion to their weights.
    pub weight: NonZeroU32,
    /// Limits the job's total rate over all engines that hold the same `RateCap`.
    pub rate_cap: Option<Arc<RateCap>>,
}

impl Default for Share {
    fn default() -> Self {
        Self { weight: NonZeroU32::MIN, rate_cap: None }
    }
}

/// The description of a job that every engine receives.
#[derive(Clone)]
pub struct NewJob {
    /// The instance number, unique among the engine's jobs.
    pub job: JobInstance,
    /// The job's shared memory.
    pub segment: Arc<Segment>,
    /// The job's user. Only endpoints of the same user can reach the job.
    pub uid: u32,
    /// The job's share of each trunk.
    pub share: Share,
}

/// The description of an endpoint that every engine receives. Its queues and inbox must be empty.
#[derive(Clone)]
pub struct NewPort {
    /// The endpoint's job.
    pub job: JobInstance,
    /// The endpoint's number, unique among the job's ports that have not drained.
    pub number: EndpointNumber,
    /// The endpoint's slot, below `JobKind::slot_count`. `EndPort` frees it immediately.
    pub slot: Slot,
    /// The endpoint's area.
    pub area: AreaId,
    /// The result of `AreaTable::map_area` for `area`.
    pub memory: Shared<Area>,
    /// The number of `Command::RejectPeer` that will follow. No message is delivered before them.
    pub lost_peers: u32,
}

/// An established connection, for the engine that `NodeId::engine` selects.
pub struct NewConnection {
    /// The peer.
    pub node: NodeId,
    /// The peer's listening address, for reconnecting.
    pub contact: Contact,
    /// Identifies the peer's service process. It is only reported.
    pub incarnation: u64,
    /// Identifies the connection attempt on both nodes. Frames and events carry it.
    pub epoch: u64,
    /// The transport that takes ownership of `lanes`.
    pub transport: TransportKind,
    /// `tcp::Lanes`, or the corresponding type of the verbs transport.
    pub lanes: Box<dyn Any + Send>,
    /// The peer's maximum frame size on each lane, ascending: at most `MAX_LANES` values, from
    /// `MIN_FRAME_BYTES`, the last at least `MIN_LARGEST_FRAME_BYTES`. For TCP it is
    /// `[tcp::FRAME_BYTES]`.
    pub frame_bytes: Vec<usize>,
    /// The minimum of the two nodes' `chunk_bytes`.
    pub chunk_bytes: u64,
}

/// A command to an engine.
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum EngineCommand {
    /// Starts to serve a job. `Engine::add_job` sends this together with the job's doorbell.
    AddJob(NewJob),
    /// Changes a job's share.
    SetShare { job: JobInstance, share: Share },
    /// Ends a job's remaining ports and discards their undelivered messages. `PortDrained` follows
    /// for each port, and then `JobRemoved`.
    RemoveJob(JobInstance),
    /// Starts to serve an endpoint.
    AddPort(NewPort),
    /// Reports that an endpoint has ended. Its submitted messages are still delivered.
    /// `AccessesEnded` and `PortDrained` follow.
    EndPort { job: JobInstance, number: EndpointNumber, ending: Ending },
    /// Sets whether endpoints of `job` may still resume after a restart. While `is_pending`,
    /// traffic for an unknown endpoint is paused instead of answered with `PeerUnavailable`. The
    /// job need not have been added. `EndPort` ends the wait for one endpoint, without an event.
    SetResumePending { job: JobInstance, is_pending: bool },
    /// Creates and connects the trunk to `node` before any flow needs it.
    RequestTrunk { node: NodeId, contact: Contact },
    /// Gives a trunk a connection, requested or not, which replaces any current one. Both nodes
    /// must therefore add their connections in the same order.
    AddConnection(NewConnection),
    /// Reports that a disconnected trunk cannot be connected. Its flows end as lost, with `reason`.
    FailTrunk { node: NodeId, reason: String },
    /// Records why the last connection attempt failed, for the error after `link_timeout`.
    ReportConnectError { node: NodeId, reason: String },
    /// Injects a lane failure into the trunk to `node`, or with `None` into every trunk.
    BreakLane { node: Option<NodeId> },
    /// Sends through the trunk what an endpoint has written to its direct connection with `peer`,
    /// and has not seen acknowledged. The connection must have been reset.
    ReplayDirect { job: JobInstance, number: EndpointNumber, peer: EndpointId },
    /// Calls the function with the last two jobs that have sent on each connection.
    ReportSenders(Box<dyn FnOnce(Vec<TrunkSender>) + Send>),
    /// Calls `callback` with the counters of the next trunks to other nodes, in the order of their
    /// ids and after the node `after`. The list is empty when no trunk is left.
    ReportLinks { after: Option<NodeId>, callback: Box<dyn FnOnce(Vec<LinkReport>) + Send> },
    /// Calls the function with the engine's counters, on the engine's thread.
    Report(Box<dyn FnOnce(Snapshot) + Send>),
}
