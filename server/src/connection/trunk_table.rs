//! [`TrunkTable`] owns the control plane's state of each trunk. It does no I/O.
//!
//! Each handshake attempt has a number, and a node answers only one that is higher than any it
//! knows of. So when both nodes dial at once, exactly one is answered.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use dashmap::DashMap;
use tokio::sync::{Notify, oneshot};
use tokio_util::task::AbortOnDropHandle;
use trunkline_proto::address::Contact;
use trunkline_proto::grpc::{BulkLaneStatus, TrunkStatus};
use trunkline_proto::ids::NodeId;

use super::dial_limits::DialClass;
use super::lanes::{EstablishedConnection, PeerIdentity, PendingLanes};
use super::rdma_failures::RdmaFailures;
use crate::transport::TransportKind;
use crate::transport::verbs::{Handshake, INJECTED_FAILURE, RailSet};

/// The contacts that an unconnected trunk keeps trying, for each user.
const MAX_CANDIDATES_PER_USER: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DialGoal {
    /// A connection on any transport.
    Connect,
    /// RDMA, in place of a working TCP connection.
    Upgrade,
}

/// The input of one outgoing handshake.
pub(super) struct DialPlan {
    /// Each with the user who supplied it, or `None` if a service did.
    pub contacts: Vec<(Option<u32>, Contact)>,
    pub class: DialClass,
    pub rdma_error: Option<String>,
}

/// An attempt of the other node, between its `Open` and its `Finish`.
struct InboundAttempt {
    attempt: u64,
    /// Until then, this node starts no attempt of its own.
    priority_deadline: Instant,
    /// `None` while one of the two calls is in progress.
    pending: Option<(PeerIdentity, PendingLanes)>,
}

#[derive(Default)]
struct Trunk {
    host: String,
    /// What the node advertised with its latest connection.
    contact: Contact,
    /// What flows have supplied since, latest first, with their users. Any may be stale or forged.
    candidate_contacts: Vec<(Option<u32>, Contact)>,
    has_dial_failed: bool,
    /// Why RDMA has failed since the latest connection.
    rdma_error: Option<String>,
    /// The highest attempt that either node is known to have made.
    highest_attempt: u64,
    /// The attempt of the latest connection. Both nodes accept only higher ones, so they converge.
    epoch: u64,
    /// The transport and frame lane count of that connection, while it is up.
    connection: Option<(TransportKind, usize)>,
    /// Its bulk lanes, if it is on RDMA.
    rails: Option<Arc<RailSet>>,
    /// A repair that the other node has begun, and its deadline.
    inbound_repair: Option<(Box<Handshake>, Instant)>,
    rdma_failures: RdmaFailures,
    /// What status shows about the connection, or why there is none.
    reason: String,
    is_requested: bool,
    has_used_rdma: bool,
    inbound: Option<InboundAttempt>,
    dial_task: Option<AbortOnDropHandle<()>>,
    dial_wakeup: Arc<Notify>,
    /// Each receives the reason if the node is lost, and is dropped otherwise.
    waiters: Vec<oneshot::Sender<String>>,
}

impl Trunk {
    /// Whether an attempt for `goal` would still be useful.
    fn needs_dial(&self, goal: DialGoal) -> bool {
        match goal {
            DialGoal::Connect => self.is_requested,
            DialGoal::Upgrade => matches!(self.connection, Some((TransportKind::Tcp, _))),
        }
    }

    fn start_dial_task(&mut self, spawn_task: impl FnOnce(Arc<Notify>) -> AbortOnDropHandle<()>) {
        if self.dial_task.as_ref().is_none_or(|task| task.is_finished()) {
            self.dial_task = Some(spawn_task(self.dial_wakeup.clone()));
        }
    }

    fn has_inbound_priority(&self) -> bool {
        self.inbound.as_ref().is_some_and(|inbound| Instant::now() < inbound.priority_deadline)
    }

    fn list_contacts(&self) -> Vec<(Option<u32>, Contact)> {
        [&[(None, self.contact)], &self.candidate_contacts[..]].concat()
    }

    fn add_candidate(&mut self, uid: Option<u32>, contact: Contact) {
        self.candidate_contacts.retain(|candidate| *candidate != (uid, contact));
        self.candidate_contacts.insert(0, (uid, contact));
        let mut user_count = 0;
        self.candidate_contacts.retain(|(owner, _)| {
            user_count += usize::from(*owner == uid);
            *owner != uid || user_count <= MAX_CANDIDATES_PER_USER
        });
    }

    /// Whether the engine does not know it, and nothing waits for it.
    fn is_unused(&self) -> bool {
        self.epoch == 0 && !self.is_requested && self.waiters.is_empty()
    }
}

#[derive(Default)]
pub(super) struct TrunkTable {
    trunks: DashMap<NodeId, Trunk>,
}

impl TrunkTable {
    /// Records an engine's request for a connection. Wakes the trunk's dial task, or starts one
    /// through `spawn_dial_task`.
    pub(super) fn record_request(
        &self,
        node: NodeId,
        contact: Contact,
        uid: Option<u32>,
        spawn_dial_task: impl FnOnce(Arc<Notify>) -> AbortOnDropHandle<()>,
    ) {
        let mut trunk = self.trunks.entry(node).or_default();
        // The engine sent the request before it received this connection.
        if trunk.connection.is_some() {
            return;
        }
        trunk.is_requested = true;
        trunk.add_candidate(uid, contact);
        // A dial task is never aborted here: the other node may already use its connection.
        trunk.dial_wakeup.notify_one();
        trunk.start_dial_task(spawn_dial_task);
    }

    pub(super) fn needs_dial(&self, node: NodeId, goal: DialGoal) -> bool {
        self.trunks.get(&node).is_some_and(|trunk| trunk.needs_dial(goal))
    }

    pub(super) fn has_ever_connected(&self, node: NodeId) -> bool {
        self.trunks.get(&node).is_some_and(|trunk| trunk.epoch != 0)
    }

    pub(super) fn has_used_rdma(&self, node: NodeId) -> bool {
        self.trunks.get(&node).is_some_and(|trunk| trunk.has_used_rdma)
    }

    /// Returns `None` while an attempt of the other node has priority.
    pub(super) fn plan_dial(&self, node: NodeId) -> Option<DialPlan> {
        let trunk = self.trunks.get(&node).filter(|trunk| !trunk.has_inbound_priority())?;
        let class = if trunk.has_dial_failed { DialClass::Retry } else { DialClass::Normal };
        Some(DialPlan {
            contacts: trunk.list_contacts(),
            class,
            rdma_error: trunk.rdma_error.clone(),
        })
    }

    pub(super) fn set_dial_failed(&self, node: NodeId, has_failed: bool) {
        if let Some(mut trunk) = self.trunks.get_mut(&node) {
            trunk.has_dial_failed = has_failed;
        }
    }

    /// Why the trunk to `node` must not use RDMA for now, if it has the choice.
    pub(super) fn get_rdma_suspension(&self, node: NodeId) -> Option<String> {
        self.trunks.get(&node)?.rdma_failures.get_suspension(Instant::now())
    }

    /// The rails of the connection to `node` that attempt `epoch` has made, while that is up.
    pub(super) fn get_rails(&self, node: NodeId, epoch: u64) -> Option<Arc<RailSet>> {
        self.trunks.get(&node).filter(|trunk| trunk.epoch == epoch)?.rails.clone()
    }

    pub(super) fn store_repair(&self, node: NodeId, handshake: Box<Handshake>, deadline: Instant) {
        if let Some(mut trunk) = self.trunks.get_mut(&node) {
            trunk.inbound_repair = Some((handshake, deadline));
        }
    }

    pub(super) fn take_repair(&self, node: NodeId, epoch: u64) -> Option<Box<Handshake>> {
        let mut trunk = self.trunks.get_mut(&node).filter(|trunk| trunk.epoch == epoch)?;
        trunk.inbound_repair.take().map(|(handshake, _)| handshake)
    }

    /// Drops the other nodes' expired repairs. Returns the node, epoch and rails of each connection
    /// that needs one, at the local ports' `port_generation`.
    pub(super) fn list_due_repairs(
        &self,
        port_generation: u64,
    ) -> Vec<(NodeId, u64, Arc<RailSet>)> {
        let repairs = self.trunks.iter_mut().filter_map(|mut trunk| {
            trunk.inbound_repair.take_if(|(_, deadline)| *deadline <= Instant::now());
            let rails = trunk.rails.as_ref().filter(|rails| rails.needs_repair(port_generation))?;
            Some((*trunk.key(), trunk.epoch, rails.clone()))
        });
        repairs.collect()
    }

    /// Gives each trunk that is on TCP a dial task.
    pub(super) fn start_upgrades(
        &self,
        spawn_dial_task: impl Fn(NodeId, Arc<Notify>) -> AbortOnDropHandle<()>,
    ) {
        for mut trunk in self.trunks.iter_mut().filter(|it| it.needs_dial(DialGoal::Upgrade)) {
            let node = *trunk.key();
            trunk.start_dial_task(|wakeup| spawn_dial_task(node, wakeup));
        }
    }

    /// Makes this node's next attempt for [`DialGoal::Connect`] skip RDMA.
    pub(super) fn record_rdma_error(&self, node: NodeId, error: &str) {
        if let Some(mut trunk) = self.trunks.get_mut(&node).filter(|trunk| trunk.is_requested) {
            trunk.rdma_error = Some(error.into());
        }
    }

    /// Returns whether `reason` is new, for a trunk that still waits for a connection.
    pub(super) fn record_connect_error(&self, node: NodeId, reason: &str) -> bool {
        let trunk =
            self.trunks.get_mut(&node).filter(|trunk| trunk.is_requested && trunk.reason != reason);
        trunk.map(|mut trunk| trunk.reason = reason.into()).is_some()
    }

    /// The number for a new attempt of `local_node`, if one is due. The clock keeps the numbers
    /// increasing across restarts, and the lowest bit differs between the two nodes.
    pub(super) fn allocate_attempt(
        &self,
        node: NodeId,
        goal: DialGoal,
        local_node: NodeId,
    ) -> Option<u64> {
        let mut trunk = self
            .trunks
            .get_mut(&node)
            .filter(|trunk| trunk.needs_dial(goal) && !trunk.has_inbound_priority())?;
        let now_micros = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let sequence = now_micros.max(trunk.highest_attempt / 2 + 1);
        trunk.highest_attempt = sequence << 1 | u64::from(local_node < node);
        Some(trunk.highest_attempt)
    }

    pub(super) fn record_higher_attempt(&self, node: NodeId, attempt: u64) {
        if let Some(mut trunk) = self.trunks.get_mut(&node) {
            trunk.highest_attempt = trunk.highest_attempt.max(attempt);
        }
    }

    /// Gives `attempt` of the other node priority for `duration`. The error is the attempt that
    /// supersedes it.
    pub(super) fn begin_inbound(
        &self,
        node: NodeId,
        attempt: u64,
        duration: Duration,
    ) -> Result<(), u64> {
        let mut trunk = self.trunks.entry(node).or_default();
        if attempt <= trunk.highest_attempt {
            return Err(trunk.highest_attempt);
        }
        trunk.highest_attempt = attempt;
        let priority_deadline = Instant::now() + duration;
        trunk.inbound = Some(InboundAttempt { attempt, priority_deadline, pending: None });
        Ok(())
    }

    pub(super) fn store_pending_lanes(
        &self,
        attempt: u64,
        peer: PeerIdentity,
        lanes: PendingLanes,
    ) {
        self.update_inbound(peer.node, attempt, |inbound| inbound.pending = Some((peer, lanes)));
    }

    pub(super) fn take_pending_lanes(
        &self,
        node: NodeId,
        attempt: u64,
    ) -> Option<(PeerIdentity, PendingLanes)> {
        self.update_inbound(node, attempt, |inbound| inbound.pending.take()).flatten()
    }

    pub(super) fn renew_priority(&self, node: NodeId, attempt: u64, duration: Duration) {
        self.update_inbound(node, attempt, |inbound| {
            inbound.priority_deadline = Instant::now() + duration
        });
    }

    fn update_inbound<T>(
        &self,
        node: NodeId,
        attempt: u64,
        update: impl FnOnce(&mut InboundAttempt) -> T,
    ) -> Option<T> {
        let mut trunk = self.trunks.get_mut(&node)?;
        trunk.inbound.as_mut().filter(|inbound| inbound.attempt == attempt).map(update)
    }

    pub(super) fn end_inbound(&self, node: NodeId, attempt: u64) {
        self.trunks.remove_if_mut(&node, |_, trunk| {
            trunk.inbound.take_if(|inbound| inbound.attempt == attempt).is_some()
                && trunk.is_unused()
        });
    }

    /// Returns false if a later attempt has already connected.
    pub(super) fn record_connection(&self, connection: &EstablishedConnection) -> bool {
        let EstablishedConnection { peer, epoch, lanes, .. } = connection;
        let mut trunk = self.trunks.entry(peer.node).or_default();
        if *epoch <= trunk.epoch {
            return false;
        }
        trunk.host.clone_from(&peer.host);
        trunk.contact = peer.contact;
        trunk.candidate_contacts = Vec::new();
        trunk.has_dial_failed = false;
        trunk.rdma_error = None;
        trunk.epoch = *epoch;
        trunk.connection = Some((lanes.transport, lanes.frame_bytes.len()));
        (trunk.rails, trunk.inbound_repair) = (lanes.rails.clone(), None);
        trunk.rdma_failures.record_connection(lanes.rails.is_some(), Instant::now());
        trunk.reason.clone_from(&lanes.description);
        trunk.is_requested = false;
        trunk.has_used_rdma |= lanes.transport == TransportKind::Rdma;
        trunk.waiters.clear();
        true
    }

    /// Returns the node's host and contact, unless a later connection has replaced `epoch`.
    pub(super) fn record_disconnection(
        &self,
        node: NodeId,
        epoch: u64,
        reason: &str,
        is_failure: bool,
    ) -> Option<(String, Contact)> {
        let mut trunk = self.trunks.get_mut(&node).filter(|trunk| trunk.epoch == epoch)?;
        (trunk.connection, trunk.rails, trunk.inbound_repair) = (None, None, None);
        if is_failure && !reason.starts_with(INJECTED_FAILURE) {
            trunk.rdma_failures.record_failure(reason, Instant::now());
        }
        trunk.reason = reason.into();
        Some((trunk.host.clone(), trunk.contact))
    }

    /// Removes a trunk that its engine has dropped, and passes `loss_reason` to its waiters.
    pub(super) fn remove_trunk(&self, node: NodeId, loss_reason: Option<&str>) {
        self.trunks.remove_if_mut(&node, |_, trunk| {
            // A connection that is still queued for the engine recreates the trunk there.
            if trunk.connection.is_some() {
                return false;
            }
            for waiter in trunk.waiters.drain(..) {
                let _ = loss_reason.map(|reason| waiter.send(reason.into()));
            }
            let (highest_attempt, inbound) = (trunk.highest_attempt, trunk.inbound.take());
            *trunk = Trunk { highest_attempt, inbound, ..Trunk::default() };
            trunk.inbound.is_none()
        });
    }

    /// Returns `None` if the trunk is up. The receiver gets a reason if the node is lost, and
    /// closes once the trunk connects.
    pub(super) fn add_waiter(&self, node: NodeId) -> Option<oneshot::Receiver<String>> {
        let mut trunk = self.trunks.entry(node).or_default();
        trunk.connection.is_none().then(|| {
            let (sender, receiver) = oneshot::channel();
            trunk.waiters.push(sender);
            receiver
        })
    }

    pub(super) fn get_connection(&self, node: NodeId) -> Option<(TransportKind, Contact)> {
        let trunk = self.trunks.get(&node)?;
        Some((trunk.connection?.0, trunk.contact))
    }

    /// The node and the advertised contact of each trunk that has had a connection.
    pub(super) fn list_contacts(&self) -> Vec<(NodeId, Contact)> {
        let trunks = self.trunks.iter().filter(|trunk| trunk.epoch != 0);
        trunks.map(|trunk| (*trunk.key(), trunk.contact)).collect()
    }

    /// Counts the trunks that are up: the one to `node`, or all.
    pub(super) fn count_connected_trunks(&self, node: Option<NodeId>) -> usize {
        let connected = self.trunks.iter().filter(|trunk| trunk.connection.is_some());
        connected.filter(|trunk| node.is_none_or(|node| node == *trunk.key())).count()
    }

    pub(super) fn fill_status(&self, node: NodeId, status: &mut TrunkStatus) {
        let Some(trunk) = self.trunks.get(&node) else { return };
        status.host.clone_from(&trunk.host);
        let address =
            trunk.list_contacts().iter().find_map(|(_, contact)| contact.sockets().next());
        status.address = address.map(|address| address.to_string()).unwrap_or_default();
        status.reason.clone_from(&trunk.reason);
        let rails = trunk.rails.iter().flat_map(|rails| rails.list_statuses());
        status.bulk_lanes = Vec::from_iter(rails.map(|rail| BulkLaneStatus {
            local_port: rail.local_port,
            remote_port: rail.remote_port,
            description: rail.description,
            carries_frames: rail.carries_frames,
            megabits_per_second: rail.megabits_per_second,
            measured_bytes_per_second: rail.measured_bytes_per_second,
            sent_bytes: rail.sent_bytes,
            received_bytes: rail.received_bytes,
        }));
        if !status.bulk_lanes.is_empty() {
            status.reason =
                Vec::from_iter(status.bulk_lanes.iter().map(|it| &*it.description)).join("; ");
        }
        let bulk_lane_count = status.bulk_lanes.len().max(1);
        status.lanes = trunk.connection.map_or(0, |(_, count)| (count + bulk_lane_count) as u32);
    }
}
