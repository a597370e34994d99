//! [`DirectBroker`] connects the direct connections that endpoints request, passes them to both
//! endpoints, and resets them when they must not or cannot be used any more.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::sync::{Notify, OnceCell};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tonic::Status;
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::grpc::{OpenDirectReply, OpenDirectRequest};
use trunkline_proto::handoff::{self, DirectOffer};
use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};
use trunkline_proto::shm::{Member, Shared};

use super::socket::DirectSocket;
use super::table::{
    CloseReason, DirectCounts, DirectLimits, DirectTable, DirectTraffic, Origin, Pair,
    RemovedConnection,
};
use crate::connection::{ConnectionManager, DialClass, Dialer, PeerChannel, PeerPort, dial_lane};
use crate::core::{EngineCommand, TrunkSender};
use crate::engine_pool::EnginePool;
use crate::job::{Job, JobRegistry};
use crate::limits::Budgets;
use crate::node::NodeContext;
use crate::transport::TransportKind;

/// How often the connections are checked, while there are any.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Jobs that have sent to one node within this time share its trunk.
const SHARING_INTERVAL: Duration = Duration::from_secs(1);
const SETUP_TIMEOUT: Duration = Duration::from_secs(4);

type SharedChannel = OnceCell<PeerChannel>;

/// What the broker needs of an attached endpoint.
struct EndpointSession {
    socket: Arc<UnixStream>,
    member: Shared<Member>,
    uid: u32,
}

/// Keeps an endpoint eligible for direct connections. Dropping it resets those that it has.
pub(crate) struct SessionGuard {
    broker: Arc<DirectBroker>,
    endpoint: EndpointId,
}

pub(crate) struct DirectBroker {
    node: Arc<NodeContext>,
    engines: Arc<EnginePool>,
    jobs: Arc<JobRegistry>,
    budgets: Arc<Budgets>,
    dialer: Arc<Dialer>,
    connections: Arc<ConnectionManager>,
    /// `None` without a cluster key.
    peer_port: Option<Arc<PeerPort>>,
    sessions: Mutex<HashMap<EndpointId, Arc<EndpointSession>>>,
    table: Mutex<DirectTable>,
    /// By node and user id.
    channels: Mutex<HashMap<(NodeId, u32), Weak<SharedChannel>>>,
    connection_added: Notify,
    /// Since the last call of `take_traffic`.
    traffic_by_node: Mutex<HashMap<NodeId, DirectTraffic>>,
}

impl SessionGuard {
    /// Starts to connect the endpoint to `remote`. It is not told of a refusal, and asks again.
    pub(crate) fn request_connection(&self, remote: EndpointId) {
        let (broker, pair) = (self.broker.clone(), Pair { local: self.endpoint, remote });
        tokio::spawn(async move {
            if let Err(error) = broker.dial_connection(pair).await {
                tracing::debug!(node = %remote.node, "no direct connection: {}", error.message());
            }
        });
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.broker.sessions.lock().remove(&self.endpoint);
        self.broker.update_table(|table| table.remove_endpoint(self.endpoint));
    }
}

/// Setting up.
impl DirectBroker {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        engines: Arc<EnginePool>,
        jobs: Arc<JobRegistry>,
        budgets: Arc<Budgets>,
        dialer: Arc<Dialer>,
        connections: Arc<ConnectionManager>,
        peer_port: Option<Arc<PeerPort>>,
    ) -> Self {
        let (sessions, table, channels, connection_added, traffic_by_node) = Default::default();
        Self {
            node,
            engines,
            jobs,
            budgets,
            dialer,
            connections,
            peer_port,
            sessions,
            table,
            channels,
            connection_added,
            traffic_by_node,
        }
    }

    /// Registers the session `socket` of an endpoint, unless that has ended.
    pub(crate) fn add_session(
        self: &Arc<Self>,
        job: &Job,
        number: EndpointNumber,
        socket: Arc<UnixStream>,
    ) -> Option<SessionGuard> {
        let member = {
            let state = job.lock_state();
            let slot = state.endpoints().get(number)?.slot();
            state.segment()?.members().project(|members| &members[slot.0 as usize])
        };
        let endpoint = EndpointId { node: self.node.id(), job: job.instance(), number };
        let session = EndpointSession { socket, member, uid: job.key().uid };
        self.sessions.lock().insert(endpoint, Arc::new(session));
        Some(SessionGuard { broker: self.clone(), endpoint })
    }

    fn get_session(&self, endpoint: EndpointId) -> Result<Arc<EndpointSession>, Status> {
        self.sessions.lock().get(&endpoint).cloned().ok_or_else(|| build_absent_error(endpoint))
    }

    fn get_limits(&self) -> DirectLimits {
        let config = self.node.config();
        DirectLimits {
            per_endpoint: config.direct_connections,
            per_node: config.max_direct_connections,
        }
    }

    /// Checks that this node allows a connection for `pair`, and reserves it. Returns the number of
    /// the attempt, and the other node's contact.
    async fn reserve_connection(
        self: &Arc<Self>,
        pair: Pair,
        origin: Origin,
        uid: u32,
    ) -> Result<(u64, Contact), Status> {
        let node = pair.remote.node;
        let Some((TransportKind::Tcp, contact)) = self.connections.get_connection(node) else {
            return Err(Status::failed_precondition(format!(
                "the trunk to {node} is not up on TCP"
            )));
        };
        if self.node.config().job_rate_limit.is_some() {
            return Err(Status::failed_precondition("job_rate_limit is set"));
        }
        if self.find_shared_nodes(Some((node, pair.local.job))).await.contains(&node) {
            return Err(Status::unavailable(format!("several jobs share the trunk to {node}")));
        }
        let (charge, limits) = (self.budgets.charge_direct_connection(uid)?, self.get_limits());
        let attempt = self.update_table(|table| {
            table.reserve_connection(pair, origin, limits, charge, Instant::now())
        });
        Ok((attempt.map_err(Status::resource_exhausted)?, contact))
    }

    /// The channel of the attempts that user `uid` is making to `node`. A TLS handshake costs more
    /// than the rest of an attempt, and the ranks of a job become busy together.
    fn share_channel(&self, node: NodeId, uid: u32) -> Arc<SharedChannel> {
        let mut channels = self.channels.lock();
        channels.retain(|_, channel| channel.strong_count() > 0);
        let entry = channels.entry((node, uid)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let channel = Arc::default();
            *entry = Arc::downgrade(&channel);
            channel
        })
    }

    /// The initiator's side.
    async fn dial_connection(self: &Arc<Self>, pair: Pair) -> Result<(), Status> {
        let uid = self.get_session(pair.local)?.uid;
        let (attempt, contact) = self.reserve_connection(pair, Origin::Local, uid).await?;
        let stream = async {
            let request = OpenDirectRequest {
                initiator: self
                    .node
                    .identity()
                    .build_address(pair.local.job, pair.local.number)
                    .to_bytes()
                    .into(),
                job: pair.remote.job.0,
                endpoint: pair.remote.number.0,
                uid,
            };
            let shared_channel = self.share_channel(pair.remote.node, uid);
            let dial = || self.dialer.dial_node(pair.remote.node, contact, uid, DialClass::Direct);
            let channel = shared_channel.get_or_try_init(dial).await?;
            let OpenDirectReply { token, id } =
                channel.clone_client().open_direct(request).await?.into_inner();
            Ok((id, dial_lane(channel.address(), &token).await?))
        };
        self.complete_attempt(pair, attempt, Box::pin(stream)).await
    }

    /// The listener's side of `OpenDirect`.
    pub(crate) async fn handle_open(
        self: &Arc<Self>,
        request: OpenDirectRequest,
    ) -> Result<OpenDirectReply, Status> {
        let initiator = Address::from_bytes(&request.initiator)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let (job, number) = (JobInstance(request.job), EndpointNumber(request.endpoint));
        let local = EndpointId { node: self.node.id(), job, number };
        let is_own_user = self.get_session(local)?.uid == request.uid;
        let port = self
            .peer_port
            .as_ref()
            .filter(|_| is_own_user)
            .ok_or_else(|| build_absent_error(local))?;
        let pair = Pair { local, remote: initiator.id() };
        let (attempt, _) = self.reserve_connection(pair, Origin::Remote, request.uid).await?;
        let (broker, lane, id) = (self.clone(), port.expect_lane(), rand::random());
        let reply = OpenDirectReply { token: lane.token().into(), id };
        tokio::spawn(async move {
            let stream = async { Ok((id, lane.wait_for_stream().await?)) };
            broker.complete_attempt(pair, attempt, stream).await
        });
        Ok(reply)
    }

    /// Waits for the id and the socket of a reserved connection, and passes them to its endpoint.
    async fn complete_attempt(
        self: &Arc<Self>,
        pair: Pair,
        attempt: u64,
        stream: impl Future<Output = Result<(u64, TcpStream), Status>>,
    ) -> Result<(), Status> {
        let stream = timeout(SETUP_TIMEOUT, stream).await;
        let stream = stream.unwrap_or_else(|elapsed| Err(io::Error::from(elapsed).into()));
        let result = stream.and_then(|(id, stream)| self.pass_socket(pair, attempt, id, stream));
        result.inspect_err(|_| self.update_table(|table| table.remove_attempt(pair, attempt)))
    }

    fn pass_socket(
        &self,
        pair: Pair,
        attempt: u64,
        id: u64,
        stream: TcpStream,
    ) -> Result<(), Status> {
        let (session, socket) =
            (self.get_session(pair.local)?, Arc::new(DirectSocket::new(stream)?));
        let sampled_socket = (socket.clone(), socket.read_sample());
        let round_trip_time = sampled_socket.1.min_round_trip_time;
        if !self.table.lock().install_socket(pair, attempt, sampled_socket, Instant::now()) {
            return Err(Status::aborted("the attempt has been superseded or revoked"));
        }
        self.connection_added.notify_one();
        let peer = Address::new(pair.remote, Contact::default());
        handoff::send_direct_offer(
            &session.socket,
            DirectOffer { peer, id, round_trip_time, socket: socket.as_fd() },
        )?;
        session.member.direct_offer_count.fetch_add(1, Release);
        session.member.wake_flag.wake();
        Ok(())
    }
}

/// Monitoring and revocation.
impl DirectBroker {
    /// Calls `update`, and resets the connections that it has removed.
    fn update_table<T>(self: &Arc<Self>, update: impl FnOnce(&mut DirectTable) -> T) -> T {
        let mut table = self.table.lock();
        let (result, removed) = (update(&mut table), table.take_removed());
        drop(table);
        // A service that stops drops its sessions outside the runtime.
        if !removed.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            // An endpoint that holds its socket's lock delays only its own job.
            let mut by_job = HashMap::<_, Vec<_>>::new();
            for connection in removed {
                by_job.entry(connection.pair.local.job).or_default().push(connection);
            }
            for connections in by_job.into_values() {
                let broker = self.clone();
                runtime.spawn_blocking(move || {
                    connections
                        .into_iter()
                        .for_each(|connection| broker.end_connection(connection));
                });
            }
        }
        result
    }

    /// Runs on a blocking thread, as the endpoint can hold the socket's lock.
    fn end_connection(&self, RemovedConnection { pair, mut entry, reason }: RemovedConnection) {
        let Some(socket) = entry.socket().cloned() else { return };
        self.record_traffic(pair, entry.record_sample(socket.read_sample(), Instant::now()));
        match reason {
            // The sender's service may have ended, and so cannot replay what has arrived unread.
            CloseReason::Trunk => socket.shut_down(),
            _ => socket.reset_connection(),
        }
        // The endpoint may make no further call, and its completed sends must still arrive.
        let EndpointId { job, number, .. } = pair.local;
        let command = EngineCommand::ReplayDirect { job, number, peer: pair.remote };
        self.engines.send_trunk_command(pair.remote.node, command);
    }

    fn record_traffic(&self, pair: Pair, traffic: DirectTraffic) {
        if traffic == DirectTraffic::default() {
            return;
        }
        self.traffic_by_node.lock().entry(pair.remote.node).or_default().add_traffic(traffic);
        if let Some(job) = self.jobs.get_job(pair.local.job) {
            job.add_direct_traffic(traffic.sent_bytes, traffic.received_bytes);
        }
    }

    /// The traffic of all connections to each node since the last call.
    pub(crate) fn take_traffic(&self) -> HashMap<NodeId, DirectTraffic> {
        std::mem::take(&mut self.traffic_by_node.lock())
    }

    /// Resets the connections to `node`, whose trunk has failed. They are likely to be stalled.
    pub(crate) fn handle_trunk_failure(self: &Arc<Self>, node: NodeId) {
        let find_reason = |other| (other == node).then_some(CloseReason::Trunk);
        self.update_table(|table| table.remove_by_node(find_reason));
    }

    /// The nodes to which several jobs send, on the trunk or directly, if `new_sender` does too.
    async fn find_shared_nodes(
        &self,
        new_sender: Option<(NodeId, JobInstance)>,
    ) -> HashSet<NodeId> {
        if self.jobs.len() < 2 || !self.node.config().fair_turns {
            return HashSet::new();
        }
        let trunk_senders = self.engines.collect_senders().await;
        let direct_senders: Vec<_> = self.table.lock().iter_senders().collect();
        let now = Instant::now();
        let trunk_senders = trunk_senders
            .into_iter()
            .map(|TrunkSender { node, job, sent_at }| (node, job, sent_at));
        let senders = trunk_senders.chain(direct_senders).filter_map(|(node, job, sent_at)| {
            (now.saturating_duration_since(sent_at) < SHARING_INTERVAL).then_some((node, job))
        });
        let mut first_jobs = HashMap::new();
        let is_second_job = |&(node, job): &(NodeId, JobInstance)| {
            let first_job = *first_jobs.entry(node).or_insert(job);
            first_job != job && !self.is_same_launch(first_job, job)
        };
        senders.chain(new_sender).filter(is_second_job).map(|(node, _)| node).collect()
    }

    fn is_same_launch(&self, first: JobInstance, second: JobInstance) -> bool {
        let jobs = self.jobs.get_job(first).zip(self.jobs.get_job(second));
        jobs.is_some_and(|(first, second)| first.key().is_same_launch(second.key()))
    }

    /// Reads the kernel's counters of all connections, and removes those that have ended.
    async fn sample_connections(self: &Arc<Self>) {
        let sockets = self.table.lock().list_sockets();
        if sockets.is_empty() {
            return;
        }
        let read_samples = move || {
            let sockets = sockets.into_iter();
            sockets.map(|(pair, attempt, socket)| (pair, attempt, socket.read_sample())).collect()
        };
        let samples: Vec<_> = spawn_blocking(read_samples).await.unwrap_or_default();
        let now = Instant::now();
        for (pair, attempt, sample) in samples {
            let traffic =
                self.update_table(|table| table.record_sample(pair, attempt, sample, now));
            self.record_traffic(pair, traffic);
        }
    }

    /// Checks the connections periodically, and sleeps while there are none.
    pub(crate) async fn monitor_connections(self: Arc<Self>) {
        let mut sampling_task = None;
        loop {
            if self.table.lock().is_empty() {
                self.connection_added.notified().await;
            }
            sleep(CHECK_INTERVAL).await;
            // Revocation does not wait for a sample that an endpoint has blocked.
            let broker = self.clone();
            let sampling = sampling_task.get_or_insert_with(|| {
                tokio::spawn(async move { broker.sample_connections().await })
            });
            if timeout(CHECK_INTERVAL, sampling).await.is_ok() {
                sampling_task = None;
            }
            self.revoke_connections().await;
        }
    }

    async fn revoke_connections(self: &Arc<Self>) {
        let (shared_nodes, limits) = (self.find_shared_nodes(None).await, self.get_limits());
        let has_rate_limit = self.node.config().job_rate_limit.is_some();
        let find_reason = |node| match self.connections.get_connection(node) {
            _ if has_rate_limit => Some(CloseReason::RateLimit),
            _ if shared_nodes.contains(&node) => Some(CloseReason::SharedTrunk),
            Some((TransportKind::Rdma, _)) => Some(CloseReason::Trunk),
            _ => None,
        };
        self.update_table(|table| {
            table.remove_by_node(find_reason);
            table.remove_excess(limits, Instant::now());
        });
    }

    pub(crate) fn get_counts(&self) -> DirectCounts {
        self.table.lock().get_counts()
    }
}

/// Another user's endpoint appears not to exist.
fn build_absent_error(endpoint: EndpointId) -> Status {
    Status::not_found(format!("job instance {} has no endpoint {}", endpoint.job, endpoint.number))
}
