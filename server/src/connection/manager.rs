//! [`ConnectionManager`] gives each trunk the connection that its engine requests, returns it to
//! RDMA after a fallback to TCP, and adds the rails that it lacks.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::grpc::{
    FinishRequest, IdleTrunkRecord, OfferRailsRequest, OpenReply, OpenRequest, ProbeRequest,
    RdmaLanes, TrunkStatus,
};
use trunkline_proto::ids::NodeId;
use zerocopy::{FromBytes, IntoBytes};

use super::dialer::{Dialer, RetryBackoff};
use super::handshake::Handshaker;
use super::lanes::{ConnectedLanes, EstablishedConnection};
use super::peer_port::PeerPort;
use super::trunk_table::{DialGoal, TrunkTable};
use crate::core::{EngineCommand, NewConnection};
use crate::counters::get_transport_name;
use crate::engine_pool::EnginePool;
use crate::journal::{Journal, Key};
use crate::node::NodeContext;
use crate::transport::TransportKind;

/// The delay before the first retry of RDMA on a trunk that is on TCP. It then doubles.
const INITIAL_UPGRADE_DELAY: Duration = Duration::from_secs(1);
const MAX_UPGRADE_DELAY: Duration = Duration::from_secs(300);
/// The maximum for a trunk on which RDMA has worked before.
const MAX_UPGRADE_DELAY_AFTER_RDMA: Duration = Duration::from_secs(4);
/// How often trunks are checked for missing rails.
const RAIL_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct ConnectionManager {
    node: Arc<NodeContext>,
    engines: Arc<EnginePool>,
    journal: Arc<Journal>,
    dialer: Arc<Dialer>,
    trunks: Arc<TrunkTable>,
    handshaker: Handshaker,
}

impl ConnectionManager {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        engines: Arc<EnginePool>,
        journal: Arc<Journal>,
        dialer: Arc<Dialer>,
        peer_port: Option<Arc<PeerPort>>,
    ) -> Self {
        let trunks = Arc::new(TrunkTable::default());
        let handshaker = Handshaker::new(
            node.clone(),
            engines.clone(),
            dialer.clone(),
            peer_port,
            trunks.clone(),
        );
        Self { node, engines, journal, dialer, trunks, handshaker }
    }

    /// Starts connecting to `node`. `contact` came from user `uid`, or from a service if `None`.
    pub(crate) fn handle_trunk_request(
        self: &Arc<Self>,
        node: NodeId,
        contact: Contact,
        uid: Option<u32>,
    ) {
        let spawn_dial_task = |wakeup| self.spawn_dial_task(node, wakeup, false);
        self.trunks.record_request(node, contact, uid, spawn_dial_task);
    }

    fn spawn_dial_task(
        self: &Arc<Self>,
        node: NodeId,
        wakeup: Arc<Notify>,
        may_upgrade: bool,
    ) -> AbortOnDropHandle<()> {
        // The handle keeps a finished task's own memory, but not what that had boxed.
        let dial_loop = Box::pin(self.clone().run_dial_loop(node, wakeup, may_upgrade));
        AbortOnDropHandle::new(tokio::spawn(dial_loop))
    }

    async fn run_dial_loop(self: Arc<Self>, node: NodeId, wakeup: Arc<Notify>, may_upgrade: bool) {
        let mut backoff = RetryBackoff::default();
        let mut upgrade_delay = may_upgrade.then_some(INITIAL_UPGRADE_DELAY);
        loop {
            if self.trunks.needs_dial(node, DialGoal::Connect) {
                match self.connect_trunk(node, DialGoal::Connect).await {
                    Ok(may_upgrade) => {
                        backoff = RetryBackoff::default();
                        upgrade_delay = may_upgrade.then_some(INITIAL_UPGRADE_DELAY);
                    }
                    // A node that was connected may have a wrong release or setting only briefly.
                    Err(error)
                        if error.code() == Code::FailedPrecondition
                            && !self.trunks.has_ever_connected(node) =>
                    {
                        let command =
                            EngineCommand::FailTrunk { node, reason: error.message().into() };
                        return self.engines.send_trunk_command(node, command);
                    }
                    Err(error) => self.report_connect_error(node, error.message()),
                }
                sleep(backoff.next_delay()).await;
                continue;
            }
            let Some(delay) =
                upgrade_delay.filter(|_| self.trunks.needs_dial(node, DialGoal::Upgrade))
            else {
                return;
            };
            let max_delay = match self.trunks.has_used_rdma(node) {
                true => MAX_UPGRADE_DELAY_AFTER_RDMA,
                false => MAX_UPGRADE_DELAY,
            };
            if timeout(delay, wakeup.notified()).await.is_err() {
                let result = self.connect_trunk(node, DialGoal::Upgrade).await;
                let is_permanent =
                    result.is_err_and(|error| error.code() == Code::FailedPrecondition);
                upgrade_delay = (!is_permanent).then_some(max_delay.min(2 * delay));
            }
        }
    }

    /// Returns whether it made a TCP connection that RDMA may later replace.
    async fn connect_trunk(&self, node: NodeId, goal: DialGoal) -> Result<bool, Status> {
        let Some(connection) = self.handshaker.initiate_handshake(node, goal).await? else {
            return Ok(false);
        };
        let may_upgrade = connection.may_upgrade;
        self.install_connection(connection);
        Ok(may_upgrade)
    }

    /// Starts the repairs that are due. When a first port becomes usable, it also moves the trunks
    /// that have had no reason to retry RDMA.
    pub(crate) async fn maintain_rails(self: Arc<Self>) {
        let Ok(adapters) = self.engines.get_adapters() else { return };
        let mut had_devices = adapters.has_devices();
        loop {
            sleep(RAIL_CHECK_INTERVAL).await;
            for (node, epoch, rails) in self.trunks.list_due_repairs(adapters.get_port_generation())
            {
                let Some(handshake) = adapters.begin_repair(&rails) else { continue };
                let manager = self.clone();
                tokio::spawn(async move {
                    if let Err(error) =
                        manager.handshaker.repair_rails(node, epoch, handshake).await
                    {
                        tracing::debug!(%node, "no rail was added: {}", error.message());
                    }
                });
            }
            let is_usable = adapters.health().is_ok();
            if is_usable && !had_devices {
                self.trunks.start_upgrades(|node, wakeup| self.spawn_dial_task(node, wakeup, true));
            }
            had_devices = is_usable || had_devices && adapters.has_devices();
        }
    }

    fn report_connect_error(&self, node: NodeId, reason: &str) {
        if self.trunks.record_connect_error(node, reason) {
            if self.node.may_log_for_peers() {
                tracing::info!(%node, "no connection yet: {reason}");
            }
            let command = EngineCommand::ReportConnectError { node, reason: reason.into() };
            self.engines.send_trunk_command(node, command);
        }
    }

    pub(crate) async fn handle_open(&self, request: OpenRequest) -> Result<OpenReply, Status> {
        self.handshaker.handle_open(request).await
    }

    pub(crate) async fn handle_probe(&self, request: ProbeRequest) -> Result<RdmaLanes, Status> {
        self.handshaker.handle_probe(request).await
    }

    pub(crate) async fn handle_rail_offer(
        &self,
        request: OfferRailsRequest,
    ) -> Result<RdmaLanes, Status> {
        self.handshaker.handle_rail_offer(request).await
    }

    pub(crate) async fn handle_finish(&self, request: FinishRequest) -> Result<(), Status> {
        let connection = self.handshaker.handle_finish(request).await?;
        let (node, attempt) = (connection.peer.node, connection.epoch);
        self.install_connection(connection);
        self.trunks.end_inbound(node, attempt);
        Ok(())
    }

    /// Passes `connection` to its engine, unless a later attempt has already connected.
    fn install_connection(&self, connection: EstablishedConnection) {
        if !self.trunks.record_connection(&connection) {
            return;
        }
        let EstablishedConnection { peer, epoch, lanes, .. } = connection;
        let (node, ConnectedLanes { transport, lanes, frame_bytes, description, .. }) =
            (peer.node, lanes);
        let transport_name = get_transport_name(transport);
        tracing::info!(%node, host = peer.host, transport = transport_name, "a trunk is up: {description}");
        self.dialer.record_contact(node, peer.contact);
        self.journal.remove(Key::IdleTrunk(node));
        let connection = NewConnection {
            node,
            contact: peer.contact,
            incarnation: peer.incarnation,
            epoch,
            transport,
            lanes,
            frame_bytes,
            chunk_bytes: peer.chunk_bytes.min(self.node.identity().chunk_bytes),
        };
        self.engines.send_trunk_command(node, EngineCommand::AddConnection(connection));
    }

    pub(crate) fn handle_connection_failure(&self, node: NodeId, epoch: u64, reason: &str) {
        if let Some((host, _)) = self.trunks.record_disconnection(node, epoch, reason, true)
            && self.node.may_log_for_peers()
        {
            tracing::info!(%node, host, "a connection failed: {reason}");
        }
    }

    /// Records that a connection was closed as idle. Its node would not notice a restart of this
    /// service, so with `has_jobs` the journal makes the next service reconnect.
    pub(crate) fn handle_idle_close(&self, node: NodeId, epoch: u64, has_jobs: bool) {
        if let Some((_, contact)) =
            self.trunks.record_disconnection(node, epoch, "it was idle", false)
            && has_jobs
        {
            let record = IdleTrunkRecord { contact: contact.as_bytes().into() };
            self.journal.put(Key::IdleTrunk(node), Record::IdleTrunk(record));
        }
    }

    /// Reconnects a trunk that was idle under the previous service, so that `node` queries the
    /// endpoints that it depends on again. Returns false if `record` is invalid.
    pub(crate) fn restore_idle_trunk(&self, node: NodeId, record: &IdleTrunkRecord) -> bool {
        let contact = Contact::read_from_bytes(&record.contact);
        contact.map(|contact| self.request_trunk(node, contact)).is_ok()
    }

    fn request_trunk(&self, node: NodeId, contact: Contact) {
        self.engines.send_trunk_command(node, EngineCommand::RequestTrunk { node, contact });
    }

    pub(crate) fn handle_trunk_dropped(&self, node: NodeId, loss_reason: Option<&str>) {
        if let Some(reason) = loss_reason.filter(|_| self.node.may_log_for_peers()) {
            tracing::warn!(%node, "a node is lost: {reason}");
        }
        self.journal.remove(Key::IdleTrunk(node));
        self.trunks.remove_trunk(node, loss_reason);
    }

    /// Returns once the trunk to each of `nodes` has been up.
    pub(crate) async fn preconnect_nodes(&self, nodes: &[Address]) -> Result<(), String> {
        let mut waiters = Vec::new();
        for address in nodes {
            if let Some(waiter) = self.trunks.add_waiter(address.id().node) {
                waiters.push((address, waiter));
                self.request_trunk(address.id().node, address.contact());
            }
        }
        for (address, waiter) in waiters {
            if let Ok(reason) = waiter.await {
                return Err(format!("cannot preconnect to the node of {address}: {reason}"));
            }
        }
        Ok(())
    }

    /// The transport of the trunk to `node` and that node's contact, if the trunk is up.
    pub(crate) fn get_connection(&self, node: NodeId) -> Option<(TransportKind, Contact)> {
        self.trunks.get_connection(node)
    }

    /// The nodes that this one has trunks to, as their services have described themselves.
    pub(crate) fn list_neighbors(&self) -> Vec<(NodeId, Contact)> {
        self.trunks.list_contacts()
    }

    /// Injects a lane failure into the trunk to `node`, or into all. Returns how many were up.
    pub(crate) fn break_lanes(&self, node: Option<NodeId>) -> u32 {
        self.engines.broadcast_command(|| EngineCommand::BreakLane { node });
        self.trunks.count_connected_trunks(node) as u32
    }

    /// Adds the fields that the engine does not know to the `status` of the trunk to `node`.
    pub(crate) fn fill_trunk_status(&self, node: NodeId, status: &mut TrunkStatus) {
        self.trunks.fill_status(node, status);
    }
}
