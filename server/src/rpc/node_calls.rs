//! [`NodeCallRouter`] forwards a local user's call to other nodes, and executes those for this one.
//!
//! The node on which a call begins identifies its caller. The others trust that, as they trust every
//! holder of the cluster key, and apply the same rules as to a local caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::task::JoinSet;
use tonic::{Response, Status};
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{
    CallNodesReply, CallNodesRequest, EvictRequest, ForwardedCall, NodeCall, NodeCallResult,
    PeerContact,
};
use trunkline_proto::limits::{MAX_CALLED_NODES, MAX_NODE_CALL_TIMEOUT};

use super::link_test::LinkTester;
use crate::connection::{DialClass, Dialer, KeyStore, PeerChannel};
use crate::credentials::Principal;
use crate::job::JobRegistry;
use crate::limits::{CallPacer, KeyedSemaphore};
use crate::node::check_name;
use crate::status::StatusReporter;

/// Requests for several hosts whose replies have not been sent. More wait.
const MAX_MULTI_HOST_CALLS_PER_USER: usize = 4;
/// The hosts of one request that may be this node, which can have several names.
const MAX_LOCAL_CALLS_PER_REQUEST: usize = 4;

pub(crate) struct NodeCallRouter {
    jobs: Arc<JobRegistry>,
    status: Arc<StatusReporter>,
    dialer: Arc<Dialer>,
    /// `None` without a cluster key.
    keys: Option<Arc<KeyStore>>,
    link_tester: LinkTester,
    multi_host_calls: KeyedSemaphore<u32>,
}

fn check_permission(principal: Principal, call: &NodeCall) -> Result<(), Status> {
    match call.request {
        None | Some(Request::Status(_) | Request::Probe(_)) => Ok(()),
        Some(_) => principal.require_administrator(),
    }
}

fn build_forwarded_call(principal: Principal, call: NodeCall) -> ForwardedCall {
    let Principal { uid, is_administrator } = principal;
    ForwardedCall { uid, is_administrator, call: Some(call) }
}

impl NodeCallRouter {
    pub(crate) fn new(
        jobs: Arc<JobRegistry>,
        status: Arc<StatusReporter>,
        dialer: Arc<Dialer>,
        keys: Option<Arc<KeyStore>>,
    ) -> Self {
        let multi_host_calls = KeyedSemaphore::new(MAX_MULTI_HOST_CALLS_PER_USER);
        Self { jobs, status, dialer, keys, link_tester: LinkTester::default(), multi_host_calls }
    }

    pub(crate) fn link_tester(&self) -> &LinkTester {
        &self.link_tester
    }

    pub(super) async fn call_nodes(
        self: &Arc<Self>,
        principal: Principal,
        CallNodesRequest { hosts, call, timeout_ms }: CallNodesRequest,
    ) -> Result<Response<CallNodesReply>, Status> {
        let (call, timeout) = (call.unwrap_or_default(), Duration::from_millis(timeout_ms.into()));
        check_permission(principal, &call)?;
        if hosts.len() > MAX_CALLED_NODES || timeout.is_zero() || timeout > MAX_NODE_CALL_TIMEOUT {
            return Err(Status::invalid_argument(format!(
                "a request has at most {MAX_CALLED_NODES} hosts and a timeout from 1ms to \
                 {MAX_NODE_CALL_TIMEOUT:?}, not {} hosts and {timeout:?}",
                hosts.len()
            )));
        }
        let mut permit = None;
        if hosts.len() > 1 {
            if let Some(Request::Status(request)) = &call.request
                && (request.all_nodes || !request.is_summary)
            {
                return Err(Status::invalid_argument(
                    "a status request for several hosts must set is_summary, and not all_nodes",
                ));
            }
            permit = Some(self.multi_host_calls.acquire(principal.uid).await);
        }
        let local_call_count = Arc::new(AtomicUsize::new(0));
        let (pacer, mut calls) = (CallPacer::new(timeout), JoinSet::new());
        for (index, host) in hosts.into_iter().enumerate() {
            let (router, pacer, call) = (self.clone(), pacer.clone(), call.clone());
            let local_call_count = local_call_count.clone();
            calls.spawn(async move {
                let result = router.call_node(&host, principal, call, &local_call_count);
                (index, pacer.run_call(result).await)
            });
        }
        let mut results = calls.join_all().await;
        results.sort_by_key(|(index, _)| *index);
        let results = results.into_iter().map(|(_, result)| {
            result.unwrap_or_else(|error| {
                let error = match error.message() {
                    "" => error.code().description(),
                    message => message,
                };
                NodeCallResult { error: error.into(), ..NodeCallResult::default() }
            })
        });
        let mut response = Response::new(CallNodesReply { results: results.collect() });
        if let Some(permit) = permit {
            // `CallPermit::hold_until_sent` keeps it until the client has read the reply.
            response.extensions_mut().insert(Arc::new(permit));
        }
        Ok(response)
    }

    async fn call_node(
        &self,
        host: &str,
        principal: Principal,
        call: NodeCall,
        local_call_count: &AtomicUsize,
    ) -> Result<NodeCallResult, Status> {
        match self.dialer.dial_host(host, principal.uid, DialClass::Query).await? {
            None if local_call_count.fetch_add(1, Ordering::Relaxed)
                >= MAX_LOCAL_CALLS_PER_REQUEST =>
            {
                Err(Status::invalid_argument(format!(
                    "the request names this node more than {MAX_LOCAL_CALLS_PER_REQUEST} times"
                )))
            }
            None => self.execute_call(principal, call).await,
            Some(mut channel) => {
                let reply = channel.client().forward(build_forwarded_call(principal, call)).await?;
                Ok(reply.into_inner())
            }
        }
    }

    pub(super) async fn execute_call(
        &self,
        principal: Principal,
        call: NodeCall,
    ) -> Result<NodeCallResult, Status> {
        check_permission(principal, &call)?;
        let mut result = NodeCallResult::default();
        match call.request {
            None => {}
            Some(Request::Status(request)) => {
                result.status = Some(self.status.get_status(principal, request).await);
            }
            Some(Request::Probe(peer)) => {
                // In TLS 1.3 a client learns that its own key is refused only after its handshake.
                let mut channel = self.dial_peer(&peer, principal).await?;
                channel
                    .client()
                    .forward(build_forwarded_call(principal, NodeCall::default()))
                    .await?;
            }
            Some(Request::Evict(request)) => {
                result.evicted_endpoints = self.evict_job(principal, &request)?;
            }
            Some(Request::MeasureLink(request)) => {
                let channel = self.dial_peer(&request.peer.unwrap_or_default(), principal).await?;
                let reply =
                    self.link_tester.measure_link(channel, principal.uid, request.timeout_ms);
                result.measure_link = Some(reply.await?);
            }
            Some(Request::Echo(request)) => {
                result.echo = Some(self.link_tester.start_echo(request).await?);
            }
            Some(Request::ReloadKey(_)) => {
                let keys = self.keys.as_ref().ok_or_else(|| {
                    Status::failed_precondition("the service started without a key; restart it")
                })?;
                // The file may be on a network file system that has stalled.
                let store = Arc::clone(keys);
                tokio::task::spawn_blocking(move || store.reload())
                    .await
                    .map_err(|error| Status::internal(error.to_string()))?
                    .map_err(Status::failed_precondition)?;
                result.key_fingerprints = keys.list_fingerprints();
            }
        }
        Ok(result)
    }

    fn evict_job(&self, principal: Principal, request: &EvictRequest) -> Result<u32, Status> {
        let EvictRequest { job, uid } = request;
        check_name("a job's name", job)?;
        let endpoint_count = self.jobs.evict_job(*uid, job) as u32;
        tracing::warn!(
            job,
            uid,
            endpoints = endpoint_count,
            by_uid = principal.uid,
            "evicted a job"
        );
        Ok(endpoint_count)
    }

    async fn dial_peer(
        &self,
        peer: &PeerContact,
        principal: Principal,
    ) -> Result<PeerChannel, Status> {
        let (node, contact) = peer.parse().ok_or_else(|| {
            Status::invalid_argument(format!(
                "a peer is a node id and its addresses, as status shows them, not {:.200}",
                format!("{peer:?}")
            ))
        })?;
        let port = self.dialer.get_default_peer_port();
        if !principal.is_administrator && contact.sockets().any(|address| address.port() != port) {
            return Err(Status::permission_denied(format!(
                "only an administrator may probe a port other than {port}"
            )));
        }
        self.dialer.dial_node(node, contact, principal.uid, DialClass::Query).await
    }
}
