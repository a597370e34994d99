//! The trunks of one engine, and the attaching and dropping of their connections.
//!
//! Each such change is reported as a `CoreEvent`. Steps that depend on the subscribers' reaction
//! are deferred to `finish_transitions`.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slotmap::SlotMap;
use trunkline_proto::address::Contact;
use trunkline_proto::ids::NodeId;
use trunkline_proto::limits::MAX_NODES;

use super::state::Trunk;
use crate::core::common::command::NewConnection;
use crate::core::common::context::Context;
use crate::core::common::event::{CoreEvent, EngineEvent};
use crate::core::common::keys::{JobKey, TrunkKey};
use crate::core::common::report::TrunkCounts;
use crate::core::common::timers::Timer;
use crate::core::connection::ConnectionTable;
use crate::core::job::JobTable;
use crate::transport::loopback::Loopback;
use crate::transport::set::TransportSet;
use crate::transport::{ConnectionId, TransportKind};

/// A step that follows the broadcast of a trunk's events.
enum Transition {
    ReconnectIfNeeded,
    /// With the `lost` field of `TrunkDropped`.
    Remove(Option<String>),
}

#[derive(Default)]
pub(crate) struct TrunkTable {
    trunks: SlotMap<TrunkKey, Trunk>,
    keys: FxHashMap<NodeId, TrunkKey>,
    transitions: Vec<(TrunkKey, Transition)>,
    is_loopback_requested: bool,
    pub(super) has_tick_timer: bool,
    /// The sum of the counters of removed trunks.
    removed_counts: TrunkCounts,
}

impl TrunkTable {
    pub fn iter(&self) -> impl Iterator<Item = (TrunkKey, &Trunk)> {
        self.trunks.iter()
    }

    pub fn get(&self, key: TrunkKey) -> Option<&Trunk> {
        self.trunks.get(key)
    }

    pub fn find_connection(&self, node: NodeId) -> Option<ConnectionId> {
        self.trunks[*self.keys.get(&node)?].connection
    }

    pub fn memory_bytes(&self) -> usize {
        self.trunks.capacity() * size_of::<Trunk>()
    }

    /// The sum of the counters of all trunks, including removed ones.
    pub fn sum_counts(&self, connections: &ConnectionTable) -> TrunkCounts {
        let mut total_counts = self.removed_counts;
        for trunk in self.trunks.values() {
            total_counts.add_counts(&trunk.get_activity(connections).counts);
        }
        total_counts
    }

    fn get_or_create(&mut self, node: NodeId, contact: Contact, context: &mut Context) -> TrunkKey {
        self.arm_tick_timer(context);
        let create_trunk = || self.trunks.insert(Trunk::new(node, contact, context.now()));
        *self.keys.entry(node).or_insert_with(create_trunk)
    }

    pub(super) fn arm_tick_timer(&mut self, context: &mut Context) {
        if !std::mem::replace(&mut self.has_tick_timer, true) {
            let deadline = context.now() + context.settings().get_tick_interval();
            context.set_timer(deadline, Timer::KeepaliveTick);
        }
    }

    /// Returns the trunk for an address that a client of `job` supplied. Such an address can be
    /// arbitrary, so each user has at most `MAX_NODES` trunks whose peers have never answered.
    pub fn get_or_create_for_job(
        &mut self,
        node: NodeId,
        contact: Contact,
        job: JobKey,
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> Result<TrunkKey, String> {
        let uid = jobs[job].uid();
        let key = if let Some(&key) = self.keys.get(&node) {
            self.trunks[key].restart_timeout(context.now());
            key
        } else if jobs.sum_user_usage(job, |usage| usage.unconfirmed_trunks) >= MAX_NODES as usize {
            return Err(format!("user {uid} is waiting for {MAX_NODES} nodes to answer already"));
        } else {
            jobs[job].usage_mut().unconfirmed_trunks += 1;
            let key = self.get_or_create(node, contact, context);
            self.trunks[key].creator_job = Some(job);
            key
        };
        self.trunks[key].update_contact(contact, Some(uid), context);
        Ok(key)
    }

    /// Stops counting the trunk against the job that created it.
    pub fn release_creator(&mut self, key: TrunkKey, jobs: &mut JobTable) {
        if let Some(job) = self.trunks[key].creator_job.take().and_then(|job| jobs.get_mut(job)) {
            job.usage_mut().unconfirmed_trunks -= 1;
        }
    }

    /// Executes `EngineCommand::RequestTrunk`.
    pub fn request_trunk(&mut self, node: NodeId, contact: Contact, context: &mut Context) {
        let key = self.get_or_create(node, contact, context);
        self.trunks[key].update_contact(contact, None, context);
        if self.trunks[key].connection.is_none() {
            self.request_connection(key, context);
        }
    }

    /// Ensures that the trunk gets a new connection, now or when the current one has closed.
    pub fn request_connection(&mut self, key: TrunkKey, context: &mut Context) {
        let trunk = &mut self.trunks[key];
        trunk.restart_timeout(context.now());
        // Flows and operations keep a trunk needed by themselves, and only while they exist.
        trunk.needs_reconnect |= trunk.connection.is_some() || !trunk.is_needed();
        if trunk.connection.is_none() && !std::mem::replace(&mut trunk.is_connecting, true) {
            self.is_loopback_requested |= trunk.node() == context.settings().node;
            trunk.emit_request(context);
        }
    }

    /// Returns the parameters of the loopback connection, once for each time that it is requested.
    #[inline]
    pub fn take_loopback_request(&mut self, context: &Context) -> Option<NewConnection> {
        std::mem::take(&mut self.is_loopback_requested).then(|| NewConnection {
            node: context.settings().node,
            contact: context.settings().contact,
            incarnation: 0,
            epoch: 0,
            transport: TransportKind::Loopback,
            lanes: Box::new(()),
            frame_bytes: vec![Loopback::FRAME_BYTES],
            chunk_bytes: context.settings().chunk_bytes,
        })
    }

    pub fn record_connect_error(&mut self, node: NodeId, reason: String) {
        if let Some(&key) = self.keys.get(&node) {
            self.trunks[key].last_error = reason;
        }
    }

    /// Prepares the trunk to `node` for `attach_connection`, by dropping any current connection.
    /// The resulting events must be broadcast in between.
    pub fn prepare_attach(
        &mut self,
        node: NodeId,
        contact: Contact,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) -> TrunkKey {
        let key = self.get_or_create(node, contact, context);
        self.trunks[key].contact = contact;
        if let Some(id) = self.trunks[key].connection {
            self.drop_connection(id, false, connections, context);
        }
        key
    }

    pub fn attach_connection(
        &mut self,
        key: TrunkKey,
        parameters: NewConnection,
        connections: &mut ConnectionTable,
        transports: &mut TransportSet,
        context: &mut Context,
    ) {
        let (trunk, epoch) = (&mut self.trunks[key], parameters.epoch);
        if std::mem::take(&mut trunk.is_connecting) {
            // The peer closes the old connection when it attaches this one. A request for another
            // would make it close this one too.
            context.cancel_trunk_requests(trunk.node());
        }
        let mut activity = trunk.activity;
        activity.used_at = context.now();
        activity.counts.connection_count += 1;
        let timeout_factor = trunk.stalls_mut().get_bulk_timeout_factor();
        match connections.add_connection(
            key,
            parameters,
            activity,
            timeout_factor,
            transports,
            context,
        ) {
            Ok(id) => {
                (trunk.connection, trunk.is_gracefully_closed, trunk.needs_reconnect) =
                    (Some(id), false, false);
                context.push_core_event(CoreEvent::ConnectionOpened(key));
            }
            Err(reason) => {
                self.report_failure(key, epoch, reason, context);
                self.reconnect_if_needed(key, context);
            }
        }
    }

    /// Detaches connection `id` from its trunk.
    fn drop_connection(
        &mut self,
        id: ConnectionId,
        is_graceful: bool,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let mut dropped_connection = connections.drop_connection(id);
        let trunk = &mut self.trunks[dropped_connection.trunk];
        (trunk.connection, trunk.is_gracefully_closed) = (None, is_graceful);
        trunk.activity = *connections[id].activity();
        let (now, timeout) = (context.now(), context.settings().link_timeout);
        dropped_connection.is_graceful = is_graceful;
        dropped_connection.expired_writes =
            trunk.stalls_mut().record_writes(&dropped_connection.abandoned_writes, now, timeout);
        context.push_core_event(CoreEvent::ConnectionDropped(Box::new(dropped_connection)));
    }

    /// Drops a connection that has failed for `reason`.
    pub fn fail_connection(
        &mut self,
        id: ConnectionId,
        reason: String,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let connection = &connections[id];
        if connection.is_closing() {
            self.finish_close(id, connections, context);
        } else if connection.is_open() {
            let (key, epoch) = (connection.trunk(), connection.epoch());
            self.drop_connection(id, false, connections, context);
            self.report_failure(key, epoch, reason, context);
            self.transitions.push((key, Transition::ReconnectIfNeeded));
        }
    }

    /// Drops a connection at the end of the close handshake, which makes its trunk dormant.
    pub(super) fn finish_close(
        &mut self,
        id: ConnectionId,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let connection = &connections[id];
        let (key, node, epoch) = (connection.trunk(), connection.node(), connection.epoch());
        let was_idle = connection.is_idle();
        context.push_engine_event(EngineEvent::ConnectionClosed { node, epoch });
        self.drop_connection(id, true, connections, context);
        let trunk = &self.trunks[key];
        if !was_idle || trunk.needs_reconnect || trunk.has_operations() {
            self.request_connection(key, context);
        }
    }

    fn report_failure(&mut self, key: TrunkKey, epoch: u64, reason: String, context: &mut Context) {
        let trunk = &mut self.trunks[key];
        trunk.activity.counts.failure_count += 1;
        trunk.last_error.clone_from(&reason);
        context.push_engine_event(EngineEvent::ConnectionFailed {
            node: trunk.node(),
            epoch,
            reason,
        });
    }

    fn reconnect_if_needed(&mut self, key: TrunkKey, context: &mut Context) {
        if self.trunks[key].is_needed() {
            self.request_connection(key, context);
        }
    }

    /// Executes `EngineCommand::FailTrunk`.
    pub fn fail_trunk(
        &mut self,
        node: NodeId,
        reason: String,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        if let Some(&key) = self.keys.get(&node)
            && self.trunks[key].connection.is_none()
        {
            self.remove_trunk(key, Some(reason), connections, context);
        }
    }

    /// Starts the removal of a trunk. Its flows and operations end as lost, with `error`.
    pub(super) fn remove_trunk(
        &mut self,
        key: TrunkKey,
        error: Option<String>,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let reason = error.clone().unwrap_or_default();
        if let Some(id) = self.trunks[key].connection {
            let (node, epoch, reason) =
                (connections[id].node(), connections[id].epoch(), reason.clone());
            context.push_engine_event(EngineEvent::ConnectionFailed { node, epoch, reason });
            self.drop_connection(id, false, connections, context);
        }
        context.push_core_event(CoreEvent::TrunkFailed { trunk: key, reason });
        context.push_core_event(CoreEvent::TrunkRemoved(key));
        self.transitions.push((key, Transition::Remove(error)));
    }

    /// Runs the deferred steps, after every `CoreEvent` has been broadcast.
    pub fn finish_transitions(&mut self, jobs: &mut JobTable, context: &mut Context) {
        while let Some((key, transition)) = self.transitions.pop() {
            match transition {
                Transition::ReconnectIfNeeded => self.reconnect_if_needed(key, context),
                Transition::Remove(lost) => {
                    self.release_creator(key, jobs);
                    let trunk = self.trunks.remove(key).expect("a trunk is removed once");
                    self.keys.remove(&trunk.node());
                    self.removed_counts.add_counts(&trunk.activity.counts);
                    context
                        .push_engine_event(EngineEvent::TrunkDropped { node: trunk.node(), lost });
                }
            }
        }
    }
}

impl Index<TrunkKey> for TrunkTable {
    type Output = Trunk;

    #[inline]
    fn index(&self, key: TrunkKey) -> &Trunk {
        &self.trunks[key]
    }
}

impl IndexMut<TrunkKey> for TrunkTable {
    #[inline]
    fn index_mut(&mut self, key: TrunkKey) -> &mut Trunk {
        &mut self.trunks[key]
    }
}
