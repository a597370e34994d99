//! [`ControlPlane`] constructs the components, restores them from the journal and starts their
//! tasks. It has no state of its own, and no component refers to it.

mod error;
mod events;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod peer_listener;
#[cfg(test)]
mod peer_tests;
mod private_services;
mod service;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::ids::NodeId;

pub use self::error::StartError;
use self::events::EventDispatcher;
use self::peer_listener::{PeerListener, open_peer_listener};
pub use self::service::Service;
use crate::bootstrap::{BootstrapCoordinator, BootstrapReporter};
use crate::config::Config;
use crate::connection::{ConnectionManager, Dialer, KeyStore, PeerPort};
use crate::core::Settings;
use crate::direct::DirectBroker;
use crate::engine_pool::{EnginePool, RdmaResources, open_adapters};
use crate::job::{AdmissionController, Job, JobRecovery, JobRegistry};
use crate::journal::{Journal, Key};
use crate::limits::{BlockingCalls, Budgets, QuotaTable};
use crate::metrics::MetricsServer;
use crate::name_registry::NameRegistry;
use crate::node::{NodeContext, NodeIdentity, SocketLock, compute_node_id, get_host_name};
use crate::rpc::{
    GrpcServer, HealthMonitor, LocalListener, NodeCallRouter, NodeService, PeerService,
    serve_handoffs,
};
use crate::status::StatusReporter;

/// How long a stopping service lets ended jobs deliver their last messages and reports.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const SHUTDOWN_POLL_PERIOD: Duration = Duration::from_millis(2);

pub(crate) struct ControlPlane {
    node: Arc<NodeContext>,
    engines: Arc<EnginePool>,
    journal: Arc<Journal>,
    jobs: Arc<JobRegistry>,
    names: Arc<NameRegistry>,
    admission: Arc<AdmissionController>,
    dialer: Arc<Dialer>,
    /// These two are `None` without a cluster key.
    keys: Option<Arc<KeyStore>>,
    peer_port: Option<Arc<PeerPort>>,
    connections: Arc<ConnectionManager>,
    broker: Arc<DirectBroker>,
    coordinator: Arc<BootstrapCoordinator>,
    status: Arc<StatusReporter>,
    router: Arc<NodeCallRouter>,
}

struct Listeners {
    handoff: LocalListener,
    node: LocalListener,
    peer: Option<PeerListener>,
    metrics: Option<TcpListener>,
}

impl ControlPlane {
    /// Starts the engines, and the control plane's tasks on the current runtime.
    pub(crate) fn start(
        config: Config,
        socket_lock: &SocketLock,
        metrics_listener: Option<TcpListener>,
    ) -> Result<Self, StartError> {
        let socket = socket_lock.socket();
        // First, so that clients queue up instead of being refused during the rest of start-up.
        let [handoff_listener, node_listener] =
            socket_lock.listen().map_err(StartError::from_listen_error(socket.display()))?;
        let (node_id, path) = (compute_node_id(socket), socket_lock.get_journal_path());
        let (journal, records) = Journal::open(path.clone(), node_id)
            .map_err(|error| StartError::Journal { path, error })?;
        let peer_listener = open_peer_listener(&config, node_id, &records)?;
        let rdma = open_adapters(&config, peer_listener.is_some()).map_err(StartError::Rdma)?;
        let identity = build_identity(node_id, peer_listener.as_ref(), &rdma);
        let (node, journal) = (Arc::new(NodeContext::new(identity, config)), Arc::new(journal));
        let (engine_sender, engine_events) = mpsc::unbounded_channel();
        let engines = EnginePool::start(&node, rdma, journal.has_lost_records(), &engine_sender);
        let engines = Arc::new(engines.map_err(StartError::Threads)?);

        let (quotas, budgets) = (Arc::new(QuotaTable::default()), Arc::new(Budgets::new()));
        let blocking_calls = Arc::new(BlockingCalls::default());
        let (job_sender, job_events) = mpsc::unbounded_channel();
        let jobs = Arc::new(JobRegistry::new(
            node.clone(),
            engines.clone(),
            journal.clone(),
            budgets.clone(),
            blocking_calls.clone(),
            socket_lock.get_liveness_directory(),
            job_sender,
        ));
        let names = Arc::new(NameRegistry::new(node.clone(), quotas.clone()));
        let admission = Arc::new(AdmissionController::new(
            node.clone(),
            jobs.clone(),
            names.clone(),
            quotas.clone(),
            budgets.clone(),
        ));
        let keys = peer_listener.as_ref().map(|listener| listener.keys.clone());
        let dialer = Arc::new(Dialer::new(node.clone(), blocking_calls, keys.clone()));
        let peer_port = keys.clone().map(|keys| Arc::new(PeerPort::new(node.clone(), keys)));
        let connections = Arc::new(ConnectionManager::new(
            node.clone(),
            engines.clone(),
            journal.clone(),
            dialer.clone(),
            peer_port.clone(),
        ));
        let broker = Arc::new(DirectBroker::new(
            node.clone(),
            engines.clone(),
            jobs.clone(),
            budgets.clone(),
            dialer.clone(),
            connections.clone(),
            peer_port.clone(),
        ));
        let coordinator = Arc::new(BootstrapCoordinator::new(
            node.clone(),
            journal.clone(),
            dialer.clone(),
            jobs.clone(),
        ));
        let reporter = Arc::new(BootstrapReporter::new(
            node.clone(),
            dialer.clone(),
            connections.clone(),
            coordinator.clone(),
        ));
        let status = Arc::new(StatusReporter::new(
            node.clone(),
            engines.clone(),
            journal.clone(),
            jobs.clone(),
            coordinator.clone(),
            connections.clone(),
            broker.clone(),
            dialer.clone(),
            keys.clone(),
        ));
        let router = Arc::new(NodeCallRouter::new(
            jobs.clone(),
            status.clone(),
            dialer.clone(),
            keys.clone(),
        ));
        let dispatcher = EventDispatcher::new(
            node.clone(),
            jobs.clone(),
            connections.clone(),
            broker.clone(),
            reporter,
            status.clone(),
        );
        let wrap_listener =
            |listener: UnixListener| LocalListener::new(listener, node.clone(), budgets.clone());
        let listeners = Listeners {
            handoff: wrap_listener(handoff_listener),
            node: wrap_listener(node_listener),
            peer: peer_listener,
            metrics: metrics_listener,
        };
        let control = Self {
            node,
            engines,
            journal,
            jobs,
            names,
            admission,
            dialer,
            keys,
            peer_port,
            connections,
            broker,
            coordinator,
            status,
            router,
        };

        control.apply_initial_config();
        control.restore_records(records, &quotas, &budgets);
        tokio::spawn(dispatcher.dispatch_events(job_events, engine_events));
        control.spawn_servers(listeners, quotas);
        let contact = control.node.identity().contact;
        tracing::info!(socket = %socket.display(), node = %node_id, peers = ?contact, "serving");
        Ok(control)
    }

    fn apply_initial_config(&self) {
        let config = self.node.config();
        self.engines.apply_pinned_limits(&config);
        config.warn_of_weights_without_user();
        if let Err(error) = self.engines.set_default_affinity(&config) {
            tracing::warn!(
                "cannot bind the engines to the CPUs local to their adapters: {error}; set engine_cpus"
            );
        }
    }

    /// Passes each of the previous service's `records` to its owner, and removes unusable ones.
    fn restore_records(&self, records: Vec<(Key, Record)>, quotas: &QuotaTable, budgets: &Budgets) {
        let mut recovery = JobRecovery::new(&self.node, &self.jobs, &self.names, quotas, budgets);
        let mut node_reports = Vec::new();
        for (key, record) in records {
            let is_restored = match (key, record) {
                (Key::Job(instance), Record::Job(record)) => {
                    recovery.restore_job(instance, &record);
                    true
                }
                (Key::Endpoint(instance, number), Record::Endpoint(record)) => {
                    recovery.restore_endpoint(instance, number, record)
                }
                (Key::NodeReport(_), Record::NodeReport(record)) => {
                    node_reports.push(record);
                    true
                }
                (Key::Drain, Record::Drain(drain)) => {
                    self.jobs.set_drain(Some(drain));
                    true
                }
                (Key::IdleTrunk(node), Record::IdleTrunk(record)) => {
                    self.connections.restore_idle_trunk(node, &record)
                }
                _ => false,
            };
            if !is_restored {
                self.journal.remove(key);
            }
        }
        self.coordinator.restore_jobs(node_reports);
        recovery.finish_recovery();
    }

    fn spawn_servers(&self, listeners: Listeners, quotas: Arc<QuotaTable>) {
        let Self { node, journal, jobs, names, connections, status, .. } = self;
        let trimmer_node = node.clone();
        tokio::spawn(async move { trimmer_node.heap_trimmer().trim_after_bursts().await });
        tokio::spawn(serve_handoffs(listeners.handoff, jobs.clone(), self.broker.clone()));
        tokio::spawn(self.broker.clone().monitor_connections());
        tokio::spawn(connections.clone().maintain_rails());
        tokio::spawn(status.clone().monitor_links());

        let server = Arc::new(GrpcServer::new(node.clone(), quotas));
        let health_monitor = HealthMonitor::new(journal.clone(), jobs.clone(), status.clone());
        let node_service = NodeService::new(
            node.clone(),
            self.admission.clone(),
            jobs.clone(),
            names.clone(),
            self.dialer.clone(),
            connections.clone(),
            status.clone(),
            self.router.clone(),
        );
        tokio::spawn(node_service.serve_users(server.clone(), listeners.node, health_monitor));

        let peer_listener = listeners.peer.map(|peer| peer.listener);
        if let Some((port, listener)) = self.peer_port.clone().zip(peer_listener) {
            let peer_service = PeerService::new(
                connections.clone(),
                self.broker.clone(),
                self.coordinator.clone(),
                jobs.clone(),
                names.clone(),
                status.clone(),
                self.router.clone(),
            );
            tokio::spawn(peer_service.serve_peers(server.clone(), port, listener));
        }
        if let Some(listener) = listeners.metrics {
            let metrics = MetricsServer::new(
                node.clone(),
                status.clone(),
                server,
                self.peer_port.clone(),
                self.keys.clone(),
            );
            tokio::spawn(Arc::new(metrics).serve_scrapes(listener));
        }
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        self.node.identity().peer_address
    }

    /// Whether every engine runs and answers a command.
    pub(crate) async fn check_engines(&self) -> bool {
        self.engines.check_engines_respond().await
    }

    /// Applies the reloadable settings and the cluster key. Returns the changed settings that need a
    /// restart.
    pub(crate) fn reload_config(&self, config: &Config) -> Vec<&'static str> {
        let deferred_keys = self.node.reload_config(config);
        if let Some(Err(error)) = self.keys.as_ref().map(|keys| keys.reload()) {
            tracing::error!("{error}; the previous key stays in use");
        }
        self.jobs.list_jobs().iter().for_each(|job| job.update_share());
        self.engines.apply_pinned_limits(&self.node.config());
        config.warn_of_weights_without_user();
        deferred_keys
    }

    /// Stops the engines. That must precede closing the session sockets, because clients then
    /// clear the queues that the engines use.
    pub(crate) async fn shut_down(&self) {
        let is_ending = |job: &Arc<Job>| job.lock_state().endpoints().live_count() == 0;
        let start_time = Instant::now();
        while !self.jobs.is_empty() && start_time.elapsed() < SHUTDOWN_TIMEOUT {
            tokio::time::sleep(SHUTDOWN_POLL_PERIOD).await;
            if !self.jobs.list_jobs().iter().any(is_ending) {
                break;
            }
        }
        self.engines.stop_engines();
        self.journal.repair();
    }
}

fn build_identity(
    id: NodeId,
    peer_listener: Option<&PeerListener>,
    rdma: &RdmaResources,
) -> NodeIdentity {
    let contact = peer_listener.map(|listener| listener.contact).unwrap_or_default();
    let default_chunk_bytes = Settings::new(id, contact).chunk_bytes;
    NodeIdentity {
        id,
        host: get_host_name(),
        incarnation: rand::random(),
        peer_address: peer_listener.map(|listener| listener.address),
        contact,
        chunk_bytes: rdma
            .adapters
            .as_ref()
            .map_or(default_chunk_bytes, |adapters| adapters.sizing().chunk_bytes),
    }
}
