//! The `Node` gRPC service, for the programs of this node.

use std::sync::Arc;

use tonic::service::Routes;
use tonic::{Request, Response, Status};
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::grpc::node_server::{Node, NodeServer, SERVICE_NAME};
use trunkline_proto::grpc::*;
use trunkline_proto::ids::NodeId;
use trunkline_proto::limits::{MAX_NAME_BYTES, MAX_RANKS};

use super::health::HealthMonitor;
use super::local_listener::LocalListener;
use super::node_calls::NodeCallRouter;
use super::server::{CallerKind, Connection, GrpcServer, Reply};
use crate::connection::{ConnectionManager, DialClass, Dialer};
use crate::credentials::{Caller, Principal};
use crate::job::{AdmissionController, JobKey, JobRegistry, reopen_job};
use crate::limits::KeyedSemaphore;
use crate::name_registry::NameRegistry;
use crate::node::{NodeContext, check_name};
use crate::status::StatusReporter;

const MAX_REQUEST_BYTES: usize = 16 << 10;
/// Each holds tens of kibibytes. A user's further connections wait, and hold only a descriptor.
const MAX_SERVED_CONNECTIONS_PER_USER: usize = 1024;

pub(crate) struct NodeService {
    node: Arc<NodeContext>,
    admission: Arc<AdmissionController>,
    jobs: Arc<JobRegistry>,
    names: Arc<NameRegistry>,
    dialer: Arc<Dialer>,
    connections: Arc<ConnectionManager>,
    status: Arc<StatusReporter>,
    router: Arc<NodeCallRouter>,
}

impl NodeService {
    #[allow(clippy::too_many_arguments, reason = "it dispatches to each of them")]
    pub(crate) fn new(
        node: Arc<NodeContext>,
        admission: Arc<AdmissionController>,
        jobs: Arc<JobRegistry>,
        names: Arc<NameRegistry>,
        dialer: Arc<Dialer>,
        connections: Arc<ConnectionManager>,
        status: Arc<StatusReporter>,
        router: Arc<NodeCallRouter>,
    ) -> Self {
        Self { node, admission, jobs, names, dialer, connections, status, router }
    }

    /// Serves `Node`, health and reflection on the connections of `listener`.
    pub(crate) async fn serve_users(
        self,
        server: Arc<GrpcServer>,
        listener: LocalListener,
        health_monitor: HealthMonitor,
    ) {
        let (health_reporter, health_service) = tonic_health::server::health_reporter();
        let configure_reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(SERVICE_NAME)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
        };
        let routes =
            Routes::new(NodeServer::new(self).max_decoding_message_size(MAX_REQUEST_BYTES))
                .add_service(health_service)
                .add_service(configure_reflection().build_v1().expect("the descriptors are valid"))
                .add_service(
                    configure_reflection().build_v1alpha().expect("the descriptors are valid"),
                );
        tokio::spawn(health_monitor.run_checks(health_reporter));
        let sender = server.serve_routes(routes, CallerKind::Users);
        let connection_permits = Arc::new(KeyedSemaphore::new(MAX_SERVED_CONNECTIONS_PER_USER));
        loop {
            let (stream, caller, charge) = listener.accept_caller().await;
            let (sender, connection_permits) = (sender.clone(), connection_permits.clone());
            tokio::spawn(async move {
                let _permits = Box::new((charge, connection_permits.acquire(caller.uid).await));
                let stream = super::authority::AuthorityFilter::new(stream);
                let _ = sender.send(Connection { stream, caller: Some(caller), _permits });
            });
        }
    }
}

fn get_caller<T>(request: &Request<T>) -> Caller {
    let caller = request.extensions().get::<Option<Caller>>().copied().flatten();
    caller.expect("every connection to this server has a caller")
}

fn get_principal<T>(request: &Request<T>) -> Principal {
    get_caller(request).into()
}

fn parse_node_id(text: &str) -> Result<NodeId, Status> {
    u64::from_str_radix(text, 16).map(NodeId).map_err(|_| {
        Status::invalid_argument(format!(
            "a node is 16 hexadecimal digits, as status shows it, not \"{:.64}\"",
            text.escape_debug().to_string()
        ))
    })
}

#[tonic::async_trait]
impl Node for NodeService {
    async fn attach(&self, request: Request<AttachRequest>) -> Reply<AttachReply> {
        let (caller, request) = (get_caller(&request), request.into_inner());
        if request.ranked.is_none() && request.resume.is_none() {
            let key = JobKey::new(caller.uid, request.job.clone(), None);
            reopen_job(&self.jobs, &key).await;
        }
        self.status.prefetch_user_name(caller.uid);
        self.admission.attach(caller, request).map(Response::new)
    }

    async fn publish(&self, request: Request<PublishRequest>) -> Reply<PublishReply> {
        self.admission.publish_name(get_caller(&request).uid, request.into_inner())?;
        Ok(Response::new(PublishReply {}))
    }

    async fn resolve(&self, request: Request<ResolveRequest>) -> Reply<ResolveReply> {
        let (uid, ResolveRequest { node, name }) = (get_caller(&request).uid, request.into_inner());
        check_name("a published name", &name)?;
        let channel = self.dialer.dial_host(&node, uid, DialClass::Normal).await;
        // A client would take FAILED_PRECONDITION for a mismatch of its own version.
        let reply = match channel.map_err(|error| Status::unavailable(error.message()))? {
            None => ResolveReply { address: self.names.look_up(uid, &name)?.to_bytes().into() },
            Some(mut channel) => {
                channel.client().lookup(LookupRequest { uid, name }).await?.into_inner()
            }
        };
        Ok(Response::new(reply))
    }

    async fn claim_regions(
        &self,
        request: Request<ClaimRegionsRequest>,
    ) -> Reply<ClaimRegionsReply> {
        self.admission
            .claim_regions(get_caller(&request).uid, request.into_inner())
            .map(Response::new)
    }

    async fn limits(&self, _: Request<LimitsRequest>) -> Reply<LimitsReply> {
        let config = self.node.config();
        Ok(Response::new(LimitsReply {
            format_version: FORMAT_VERSION.into(),
            max_ranks: MAX_RANKS,
            max_name_bytes: MAX_NAME_BYTES as u32,
            max_request_bytes: MAX_REQUEST_BYTES as u32,
            max_requests_per_second: config.max_requests_per_second,
            max_endpoints_per_job: config.max_endpoints_per_job as u32,
            max_endpoints_per_user: config.max_endpoints_per_user as u32,
            max_jobs_per_user: config.max_jobs_per_user as u32,
            max_names_per_user: config.max_names_per_user as u32,
            max_staging_per_job: config.max_staging_per_job,
            max_staging_per_user: config.max_staging_per_user,
            max_pinned_per_job: config.max_pinned_per_job,
            max_pinned_per_user: config.max_pinned_per_user,
            max_regions_per_job: config.max_regions_per_job,
            max_regions_per_user: config.max_regions_per_user,
            settings: Some(config.to_client_settings()),
        }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Reply<StatusReply> {
        Ok(Response::new(
            self.status.get_status(get_principal(&request), request.into_inner()).await,
        ))
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Reply<DrainReply> {
        get_principal(&request).require_administrator()?;
        let DrainRequest { cancel, slurm_jobs, ended_slurm_jobs } = request.into_inner();
        if cancel || ended_slurm_jobs.is_empty() {
            self.jobs.set_drain((!cancel).then_some(DrainRecord { slurm_jobs }));
        } else {
            self.jobs.remove_drain_exceptions(&ended_slurm_jobs);
        }
        Ok(Response::new(DrainReply {}))
    }

    async fn call_nodes(&self, request: Request<CallNodesRequest>) -> Reply<CallNodesReply> {
        self.router.call_nodes(get_principal(&request), request.into_inner()).await
    }

    async fn break_lane(&self, request: Request<BreakLaneRequest>) -> Reply<BreakLaneReply> {
        get_principal(&request).require_administrator()?;
        let node = request.into_inner().node;
        let node = (!node.is_empty()).then(|| parse_node_id(&node)).transpose()?;
        Ok(Response::new(BreakLaneReply { trunks: self.connections.break_lanes(node) }))
    }
}
