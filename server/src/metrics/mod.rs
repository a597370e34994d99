//! `/metrics` for Prometheus.
//!
//! Nothing is counted for it on the data path. Each scrape copies the engines' and endpoints' own
//! counters into a new recorder, so a job's series end with the job.

mod catalog;
mod scrape;
mod socket_owner;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use self::scrape::{Sample, render_metrics};
use self::socket_owner::find_socket_owner;
use crate::connection::{KeyStore, PeerPort};
use crate::credentials::is_administrator;
use crate::limits::AcceptTable;
use crate::node::{NodeContext, accept_with_retry};
use crate::rpc::GrpcServer;
use crate::status::StatusReporter;

const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const WRONG_TOKEN_MESSAGE: &str = "The bearer token is not that of this node's cluster key; \
    `trunkline config --metrics-token` prints it.\n";

pub(crate) struct MetricsServer {
    node: Arc<NodeContext>,
    status: Arc<StatusReporter>,
    grpc_server: Arc<GrpcServer>,
    peer_port: Option<Arc<PeerPort>>,
    /// The metrics token is derived from the cluster key.
    keys: Option<Arc<KeyStore>>,
}

impl MetricsServer {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        status: Arc<StatusReporter>,
        grpc_server: Arc<GrpcServer>,
        peer_port: Option<Arc<PeerPort>>,
        keys: Option<Arc<KeyStore>>,
    ) -> Self {
        Self { node, status, grpc_server, peer_port, keys }
    }

    pub(crate) async fn serve_scrapes(self: Arc<Self>, listener: TcpListener) {
        let mut connections = AcceptTable::new(MAX_CONNECTIONS);
        loop {
            let (stream, server) = (accept_with_retry(|| listener.accept()).await, self.clone());
            let (Ok(source), Ok(destination)) = (stream.peer_addr(), stream.local_addr()) else {
                continue;
            };
            let local_uid = find_socket_owner(source, destination);
            // A local user can connect from any loopback address, and so is keyed by user id.
            connections.spawn(local_uid.ok_or(source.ip()), async move {
                let service = service_fn(|request| server.handle_request(local_uid, request));
                let mut builder = http1::Builder::new();
                builder.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
                let connection = builder.serve_connection(TokioIo::new(stream), service);
                let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
            });
        }
    }

    /// Only administrators, and callers with the metrics token, are shown job names and user ids.
    async fn handle_request(
        &self,
        local_uid: Option<u32>,
        request: Request<Incoming>,
    ) -> Result<Response<String>, Infallible> {
        let token = get_bearer_token(&request);
        let is_authorized = local_uid.is_some_and(is_administrator)
            || token
                .zip(self.keys.as_ref())
                .is_some_and(|(token, keys)| keys.accepts_metrics_token(token));
        let (status, text) = if request.uri().path() != "/metrics" {
            (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into())
        } else if token.is_some() && !is_authorized {
            (StatusCode::FORBIDDEN, WRONG_TOKEN_MESSAGE.into())
        } else {
            let has_job_labels = is_authorized && self.node.config().metrics_job_labels;
            (StatusCode::OK, render_metrics(&self.collect_sample().await, has_job_labels))
        };
        let response = Response::builder().status(status);
        let response = response.header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
        Ok(response.body(text).expect("the header is valid"))
    }

    async fn collect_sample(&self) -> Sample {
        let (status, snapshots) = self.status.get_full_status().await;
        let peer_port = self.peer_port.as_deref();
        Sample {
            status,
            snapshots,
            finished_job_totals: self.status.get_finished_job_totals(),
            dropped_connection_count: peer_port.map_or(0, PeerPort::dropped_count),
            refused_connection_count: peer_port.map_or(0, PeerPort::wrong_key_count),
            request_counts: self.grpc_server.get_request_counts(),
        }
    }
}

fn get_bearer_token(request: &Request<Incoming>) -> Option<&str> {
    let (scheme, token) = request.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}
