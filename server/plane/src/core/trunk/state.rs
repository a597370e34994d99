//! The state of one trunk.

use std::time::Instant;

use rustc_hash::FxHashSet;
use trunkline_proto::address::Contact;
use trunkline_proto::ids::NodeId;

use super::stall::StallTracker;
use crate::core::common::context::Context;
use crate::core::common::event::EngineEvent;
use crate::core::common::keys::{FlowKey, JobKey, OperationKey};
use crate::core::common::report::TrunkCounts;
use crate::core::connection::{ConnectionActivity, ConnectionTable};
use crate::transport::ConnectionId;

/// The `pub(super)` fields change only through `TrunkTable`.
pub(crate) struct Trunk {
    node: NodeId,
    pub(super) contact: Contact,
    /// The user whose job supplied `contact`, if a job did.
    contact_uid: Option<u32>,
    pub(super) connection: Option<ConnectionId>,
    flows: FxHashSet<FlowKey>,
    operations: FxHashSet<OperationKey>,
    /// The job that created the trunk, until the peer's first frame.
    pub(super) creator_job: Option<JobKey>,
    /// Whether `TrunkRequested` is outstanding.
    pub(super) is_connecting: bool,
    /// Whether it needs one more connection, even if it has no flow or operation.
    pub(super) needs_reconnect: bool,
    /// Whether its last connection was closed gracefully.
    pub(super) is_gracefully_closed: bool,
    /// While there is a connection, that has the current values.
    pub(super) activity: ConnectionActivity,
    pub(super) last_error: String,
    stalls: StallTracker,
}

impl Trunk {
    pub(super) fn new(node: NodeId, contact: Contact, now: Instant) -> Self {
        Self {
            node,
            contact,
            contact_uid: None,
            connection: None,
            flows: FxHashSet::default(),
            operations: FxHashSet::default(),
            creator_job: None,
            is_connecting: false,
            needs_reconnect: false,
            is_gracefully_closed: false,
            activity: ConnectionActivity {
                received_at: now,
                used_at: now,
                counts: TrunkCounts::default(),
            },
            last_error: String::new(),
            stalls: StallTracker::default(),
        }
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    pub fn contact(&self) -> Contact {
        self.contact
    }

    #[inline]
    pub fn connection(&self) -> Option<ConnectionId> {
        self.connection
    }

    pub fn is_connecting(&self) -> bool {
        self.is_connecting
    }

    pub fn is_gracefully_closed(&self) -> bool {
        self.is_gracefully_closed
    }

    pub fn get_activity<'a>(&'a self, connections: &'a ConnectionTable) -> &'a ConnectionActivity {
        self.connection.map_or(&self.activity, |id| connections[id].activity())
    }

    pub fn stalls_mut(&mut self) -> &mut StallTracker {
        &mut self.stalls
    }

    pub fn list_flows(&self) -> Vec<FlowKey> {
        self.flows.iter().copied().collect()
    }

    pub fn add_flow(&mut self, flow: FlowKey) {
        self.flows.insert(flow);
    }

    pub fn remove_flow(&mut self, flow: FlowKey) {
        self.flows.remove(&flow);
        self.stalls.clear_flow(flow);
    }

    pub fn list_operations(&self) -> Vec<OperationKey> {
        self.operations.iter().copied().collect()
    }

    pub(super) fn has_operations(&self) -> bool {
        !self.operations.is_empty()
    }

    pub fn add_operation(&mut self, operation: OperationKey) {
        self.operations.insert(operation);
    }

    pub fn remove_operation(&mut self, operation: OperationKey) {
        self.operations.remove(&operation);
    }

    /// Whether this node depends on the trunk.
    pub(super) fn is_needed(&self) -> bool {
        self.needs_reconnect || !self.flows.is_empty() || self.has_operations()
    }

    /// Restarts `link_timeout`, unless something already depends on the peer.
    pub(super) fn restart_timeout(&mut self, now: Instant) {
        if self.connection.is_none() && !self.is_needed() {
            self.activity.received_at = now;
        }
    }

    /// Replaces the contact of a disconnected trunk, because the earlier one may be wrong.
    pub(super) fn update_contact(
        &mut self,
        contact: Contact,
        uid: Option<u32>,
        context: &mut Context,
    ) {
        if self.connection.is_none() && (self.contact, self.contact_uid) != (contact, uid) {
            (self.contact, self.contact_uid) = (contact, uid);
            if self.is_connecting {
                self.emit_request(context);
            }
        }
    }

    /// Asks the control plane for a connection. The core connects the loopback trunk by itself.
    pub(super) fn emit_request(&self, context: &mut Context) {
        let Self { node, contact, contact_uid: uid, .. } = *self;
        if node != context.settings().node {
            context.push_engine_event(EngineEvent::TrunkRequested { node, contact, uid });
        }
    }
}
