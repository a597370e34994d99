//! [`StatusReporter`] collects the state of the other components into a `StatusReply`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tonic::Status;
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::grpc::{
    JobRequest, JobStatus, PeerContact, RailStatus, StatusReply, StatusRequest, TrunkStatus,
};
use trunkline_proto::ids::JobInstance;

use super::job::JobStatusBuilder;
use super::job_group::JobGroup;
use super::links::LinkMonitor;
use super::rdma::get_rdma_status;
use super::remote::RemoteQuery;
use super::user_names::UserNames;
use crate::bootstrap::BootstrapCoordinator;
use crate::connection::{ConnectionManager, Dialer, KeyStore};
use crate::core::{Memory, Snapshot, TrunkCounts, TrunkReport};
use crate::counters::{get_transport_name, group_by_route, set_byte_totals};
use crate::credentials::Principal;
use crate::direct::{DirectBroker, DirectCounts};
use crate::engine_pool::EnginePool;
use crate::job::{Job, JobRegistry};
use crate::journal::Journal;
use crate::node::NodeContext;

const LINK_SAMPLE_PERIOD: Duration = Duration::from_secs(5);

pub(crate) struct StatusReporter {
    node: Arc<NodeContext>,
    engines: Arc<EnginePool>,
    journal: Arc<Journal>,
    jobs: Arc<JobRegistry>,
    coordinator: Arc<BootstrapCoordinator>,
    connections: Arc<ConnectionManager>,
    broker: Arc<DirectBroker>,
    dialer: Arc<Dialer>,
    /// `None` without a cluster key.
    keys: Option<Arc<KeyStore>>,
    links: LinkMonitor,
    user_names: UserNames,
}

impl StatusReporter {
    #[allow(clippy::too_many_arguments, reason = "it reads every other component")]
    pub(crate) fn new(
        node: Arc<NodeContext>,
        engines: Arc<EnginePool>,
        journal: Arc<Journal>,
        jobs: Arc<JobRegistry>,
        coordinator: Arc<BootstrapCoordinator>,
        connections: Arc<ConnectionManager>,
        broker: Arc<DirectBroker>,
        dialer: Arc<Dialer>,
        keys: Option<Arc<KeyStore>>,
    ) -> Self {
        let links =
            LinkMonitor::new(node.clone(), engines.clone(), connections.clone(), broker.clone());
        let user_names = UserNames::default();
        Self {
            node,
            engines,
            journal,
            jobs,
            coordinator,
            connections,
            broker,
            dialer,
            keys,
            links,
            user_names,
        }
    }

    /// Samples the links periodically, so that their problems are logged and recent figures exist.
    pub(crate) async fn monitor_links(self: Arc<Self>) {
        loop {
            let (rdma, _) = get_rdma_status(&self.engines).await;
            self.links.take_sample(rdma.as_ref()).await;
            tokio::time::sleep(LINK_SAMPLE_PERIOD).await;
        }
    }

    /// Starts to look up the name of a user who is about to have a job.
    pub(crate) fn prefetch_user_name(&self, uid: u32) {
        self.user_names.get_name(uid);
    }

    pub(crate) fn log_job_summary(&self, job: &Job) {
        self.create_job_builder(&[], DirectCounts::default()).log_summary(job);
    }

    /// Whether the engines and adapters work, and the journal is up to date.
    pub(crate) fn is_healthy(&self) -> bool {
        self.engines.is_healthy() && self.journal.get_write_error().is_none()
    }

    /// The node's status, with the jobs that `principal` may see.
    pub(crate) async fn get_status(
        &self,
        principal: Principal,
        request: StatusRequest,
    ) -> StatusReply {
        let (mut status, snapshots) = self.get_node_status().await;
        status.is_caller_administrator = principal.is_administrator;
        let mut groups = self.list_job_groups();
        groups.retain(|group| principal.may_see_user(group.get_main_part().key().uid));
        let builder = self.create_job_builder(&snapshots, self.broker.get_counts());
        if request.job.is_empty() {
            status.settings = self.node.config().list_values();
            status.jobs = groups.iter().map(|group| builder.build_status(group, false)).collect();
        } else {
            for group in groups.iter().filter(|group| group.matches_filter(&request.job)) {
                let job = self.build_job_detail(&builder, group, &status);
                let query = RemoteQuery::new(&job, self.node.id(), self.dialer.clone());
                let rank_count = job.rank_count;
                status.jobs.push(job);
                if request.all_nodes {
                    let neighbors = self.connections.list_neighbors();
                    let query = query.query_nodes(group, rank_count, &self.coordinator, neighbors);
                    status.jobs.extend(query.await);
                }
            }
        }
        if request.is_summary {
            status.trunks.retain(has_trunk_problem);
        }
        status
    }

    /// The status with every job, and the snapshots that it was built from.
    pub(crate) async fn get_full_status(&self) -> (StatusReply, Vec<Snapshot>) {
        let (mut status, snapshots) = self.get_node_status().await;
        let builder = self.create_job_builder(&snapshots, self.broker.get_counts());
        let groups = self.list_job_groups();
        status.jobs = groups.iter().map(|group| builder.build_status(group, false)).collect();
        (status, snapshots)
    }

    /// One job's status on this node, with its endpoints, for another node.
    pub(crate) async fn get_job_status(&self, request: JobRequest) -> Result<JobStatus, Status> {
        let is_requested = |group: &JobGroup| match &request.open_job {
            None => group.contains(JobInstance(request.instance)),
            Some(query) => {
                let key = group.get_main_part().key();
                !key.is_ranked && key.uid == query.uid && key.get_display_name() == query.name
            }
        };
        let group = self.list_job_groups().into_iter().rfind(is_requested);
        let group = group
            .ok_or_else(|| Status::not_found(format!("{} has no such job", self.node.host())))?;
        let (node_status, snapshots) = self.get_node_status().await;
        let builder = self.create_job_builder(&snapshots, self.broker.get_counts());
        let mut status = self.build_job_detail(&builder, &group, &node_status);
        if let Some(query) = request.open_job {
            let known_nodes: HashSet<_> = query.known_nodes.into_iter().collect();
            let neighbors = self.connections.list_neighbors().into_iter();
            let neighbors = neighbors.filter(|(node, _)| !known_nodes.contains(&node.0));
            status
                .neighbors
                .extend(neighbors.map(|(node, contact)| PeerContact::new(node, contact)));
        }
        Ok(status)
    }

    pub(crate) fn get_finished_job_totals(&self) -> JobStatus {
        let mut totals = self.jobs.get_finished_totals();
        set_byte_totals(&mut totals);
        totals
    }

    fn list_job_groups(&self) -> Vec<JobGroup> {
        JobGroup::group_jobs(self.jobs.list_jobs())
    }

    /// A job's status with its endpoints, and with the node's links that have a problem.
    fn build_job_detail(
        &self,
        builder: &JobStatusBuilder<'_>,
        group: &JobGroup,
        node_status: &StatusReply,
    ) -> JobStatus {
        let has_problem = |rail: &&RailStatus| {
            rail.health.as_ref().is_some_and(|health| !health.problem.is_empty())
        };
        let trunks = node_status.trunks.iter().filter(|trunk| has_trunk_problem(trunk));
        JobStatus {
            contact: Some(PeerContact::new(self.node.id(), self.node.identity().contact)),
            trunks: trunks.cloned().collect(),
            rails: node_status.rails.iter().filter(has_problem).cloned().collect(),
            ..builder.build_status(group, true)
        }
    }

    fn create_job_builder<'a>(
        &'a self,
        snapshots: &'a [Snapshot],
        direct: DirectCounts,
    ) -> JobStatusBuilder<'a> {
        JobStatusBuilder {
            host: self.node.host(),
            engine_count: self.engines.engine_count(),
            coordinator: &self.coordinator,
            user_names: &self.user_names,
            snapshots,
            direct,
        }
    }

    async fn get_node_status(&self) -> (StatusReply, Vec<Snapshot>) {
        let (rdma, no_rdma_reason) = get_rdma_status(&self.engines).await;
        self.links.take_sample(rdma.as_ref()).await;
        let snapshots = self.engines.collect_snapshots().await;
        let sum_bytes = |select: fn(&Memory) -> u64| {
            snapshots.iter().map(|snapshot| select(&snapshot.memory)).sum::<u64>()
        };
        let memory_bytes = BTreeMap::from([
            ("ports".into(), sum_bytes(|memory| memory.ports)),
            ("flows".into(), sum_bytes(|memory| memory.flows)),
            ("trunks".into(), sum_bytes(|memory| memory.trunks)),
            ("buffers".into(), sum_bytes(|memory| memory.buffers)),
            ("pinned".into(), rdma.iter().flat_map(|rdma| rdma.pinned_bytes.values()).sum()),
        ]);
        let reports = snapshots.iter().flat_map(|snapshot| &snapshot.trunks);
        let direct = self.broker.get_counts();
        let mut trunks: Vec<_> =
            reports.map(|report| self.build_trunk_status(report, &direct)).collect();
        trunks.sort_by(|a, b| (&a.host, &a.address).cmp(&(&b.host, &b.address)));
        let jobs = self.jobs.list_jobs();
        let member_counts =
            jobs.iter().map(|job| job.lock_state().endpoints().member_count() as u32);
        let endpoint_count = member_counts.sum();
        let [network_sent_bytes, network_received_bytes] = self.sum_network_bytes(&snapshots);
        let mut status = StatusReply {
            node: self.node.id().to_string(),
            host: self.node.host().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            format_version: FORMAT_VERSION.into(),
            uptime_seconds: self.node.get_uptime().as_secs(),
            draining: self.jobs.is_draining(),
            peer_addresses: self
                .node
                .identity()
                .contact
                .sockets()
                .map(|address| address.to_string())
                .collect(),
            no_rdma_reason,
            job_count: JobGroup::group_jobs(jobs).len() as u32,
            endpoint_count,
            memory_budget_bytes: self.node.config().budget_bytes(),
            memory_bytes,
            jobs: Vec::new(),
            trunk_count: trunks.len() as u32,
            trunks,
            rails: Vec::new(),
            is_caller_administrator: false,
            network_sent_bytes,
            network_received_bytes,
            key_fingerprints: self.keys.iter().flat_map(|keys| keys.list_fingerprints()).collect(),
            rdma,
            settings: BTreeMap::new(),
            locked_limit_bytes: getrlimit(Resource::Memlock).current,
            healthy: self.is_healthy(),
            journal_problem: self.journal.get_write_error().unwrap_or_default(),
            direct_connections: direct.by_job.values().sum(),
            direct_opened: direct.opened_count,
            direct_closed: direct.closed_counts,
            descriptor_limit: getrlimit(Resource::Nofile).current,
        };
        self.links.fill_node_status(&mut status);
        (status, snapshots)
    }

    /// The bytes that all trunks to other nodes have sent and received.
    fn sum_network_bytes(&self, snapshots: &[Snapshot]) -> [u64; 2] {
        let count_bytes = |counts: &TrunkCounts| {
            let frame_bytes: u64 = counts.frames_sent.iter().map(|frames| frames.bytes).sum();
            let received_bytes = counts.frames_received.bytes + counts.bulk_received.bytes;
            [frame_bytes + counts.bulk_sent.bytes, received_bytes]
        };
        snapshots.iter().fold([0; 2], |sums, snapshot| {
            let loopback = snapshot.trunks.iter().find(|trunk| trunk.node == self.node.id());
            let local = loopback.map_or([0; 2], |trunk| count_bytes(&trunk.counts));
            let totals = count_bytes(&snapshot.totals);
            [0, 1].map(|index| sums[index] + totals[index] - local[index])
        })
    }

    fn build_trunk_status(&self, report: &TrunkReport, direct: &DirectCounts) -> TrunkStatus {
        let counts = &report.counts;
        let state = match report.connection {
            Some(_) => "up",
            None if report.is_requested => "connecting",
            None => "closed",
        };
        let mut status = TrunkStatus {
            node: report.node.to_string(),
            host: if report.node == self.node.id() { self.node.host() } else { "" }.into(),
            state: state.into(),
            transport: report
                .connection
                .map_or("", |connection| get_transport_name(connection.transport))
                .into(),
            jobs: report.jobs,
            flows: report.flows,
            frames_sent: group_by_route(&counts.frames_sent),
            frames_received: Some(counts.frames_received.into()),
            bulk_sent: Some(counts.bulk_sent.into()),
            bulk_received: Some(counts.bulk_received.into()),
            credit_stalls: counts.credit_stalls,
            links: counts.connection_count,
            breaks: counts.failure_count,
            idle_seconds: report.idle.as_secs(),
            direct_connections: direct.by_node.get(&report.node).copied().unwrap_or(0),
            ..TrunkStatus::default()
        };
        self.connections.fill_trunk_status(report.node, &mut status);
        self.links.fill_trunk_status(report.node, &mut status);
        status
    }
}

fn has_trunk_problem(trunk: &TrunkStatus) -> bool {
    trunk.state == "connecting"
        || trunk.health.as_ref().is_some_and(|health| !health.problem.is_empty())
}
