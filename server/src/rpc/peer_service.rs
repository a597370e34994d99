//! The `Peer` gRPC service, for the services of other nodes.

use std::sync::Arc;

use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::{Request, Response};
use trunkline_proto::grpc::peer_server::{Peer, PeerServer};
use trunkline_proto::grpc::*;
use trunkline_proto::ids::JobInstance;

use super::node_calls::NodeCallRouter;
use super::server::{CallerKind, Connection, GrpcServer, Reply};
use crate::bootstrap::BootstrapCoordinator;
use crate::connection::{ConnectionManager, MAX_PEER_MESSAGE_BYTES, PeerPort};
use crate::credentials::Principal;
use crate::direct::DirectBroker;
use crate::job::JobRegistry;
use crate::name_registry::NameRegistry;
use crate::status::StatusReporter;

pub(crate) struct PeerService {
    connections: Arc<ConnectionManager>,
    broker: Arc<DirectBroker>,
    coordinator: Arc<BootstrapCoordinator>,
    jobs: Arc<JobRegistry>,
    names: Arc<NameRegistry>,
    status: Arc<StatusReporter>,
    router: Arc<NodeCallRouter>,
}

impl PeerService {
    pub(crate) fn new(
        connections: Arc<ConnectionManager>,
        broker: Arc<DirectBroker>,
        coordinator: Arc<BootstrapCoordinator>,
        jobs: Arc<JobRegistry>,
        names: Arc<NameRegistry>,
        status: Arc<StatusReporter>,
        router: Arc<NodeCallRouter>,
    ) -> Self {
        Self { connections, broker, coordinator, jobs, names, status, router }
    }

    /// Serves `Peer` on the connections of `listener` that `port` authenticates.
    pub(crate) async fn serve_peers(
        self,
        server: Arc<GrpcServer>,
        port: Arc<PeerPort>,
        listener: TcpListener,
    ) {
        let service = PeerServer::new(self).max_decoding_message_size(MAX_PEER_MESSAGE_BYTES);
        let sender = server.serve_routes(Routes::new(service), CallerKind::Peers);
        let deliver = move |(stream, permit)| {
            let _ = sender.send(Connection { stream, caller: None, _permits: Box::new(permit) });
        };
        port.run_accept_loop(listener, deliver).await;
    }
}

#[tonic::async_trait]
impl Peer for PeerService {
    async fn open(&self, request: Request<OpenRequest>) -> Reply<OpenReply> {
        self.connections.handle_open(request.into_inner()).await.map(Response::new)
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Reply<RdmaLanes> {
        self.connections.handle_probe(request.into_inner()).await.map(Response::new)
    }

    async fn offer_rails(&self, request: Request<OfferRailsRequest>) -> Reply<RdmaLanes> {
        self.connections.handle_rail_offer(request.into_inner()).await.map(Response::new)
    }

    async fn finish(&self, request: Request<FinishRequest>) -> Reply<FinishReply> {
        self.connections.handle_finish(request.into_inner()).await?;
        Ok(Response::new(FinishReply {}))
    }

    async fn open_direct(&self, request: Request<OpenDirectRequest>) -> Reply<OpenDirectReply> {
        self.broker.handle_open(request.into_inner()).await.map(Response::new)
    }

    async fn report(&self, request: Request<NodeReport>) -> Reply<BootstrapStatus> {
        self.coordinator.handle_report(request.into_inner()).map(Response::new)
    }

    async fn announce(&self, request: Request<AnnounceRequest>) -> Reply<AnnounceReply> {
        let AnnounceRequest { instance, bootstrap_status } = request.into_inner();
        if let Some(job) = self.jobs.get_job(JobInstance(instance)) {
            job.apply_bootstrap_status(bootstrap_status.unwrap_or_default());
        }
        Ok(Response::new(AnnounceReply {}))
    }

    async fn locate(&self, request: Request<JobRequest>) -> Reply<Placement> {
        self.coordinator
            .get_placement(JobInstance(request.into_inner().instance))
            .map(Response::new)
    }

    async fn describe(&self, request: Request<JobRequest>) -> Reply<JobStatus> {
        self.status.get_job_status(request.into_inner()).await.map(Response::new)
    }

    async fn forward(&self, request: Request<ForwardedCall>) -> Reply<NodeCallResult> {
        let ForwardedCall { uid, is_administrator, call } = request.into_inner();
        let principal = Principal { uid, is_administrator };
        self.router.execute_call(principal, call.unwrap_or_default()).await.map(Response::new)
    }

    async fn lookup(&self, request: Request<LookupRequest>) -> Reply<ResolveReply> {
        let LookupRequest { uid, name } = request.into_inner();
        let address = self.names.look_up(uid, &name)?;
        Ok(Response::new(ResolveReply { address: address.to_bytes().into() }))
    }
}
