//! The gRPC client of a node's service.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::node_client::NodeClient;
use trunkline_proto::grpc::{
    CallNodesRequest, NodeCall, NodeCallResult, PeerContact, StatusReply, StatusRequest,
};
use trunkline_proto::limits::{MAX_CALLED_NODES, MAX_NODE_CALL_TIMEOUT};
use trunkline_proto::socket::{find_socket, with_short_path};

use crate::process::build_runtime;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// The bytes of host names in one request, which the service limits to 16 KiB.
const MAX_BATCH_BYTES: usize = 12 << 10;

/// The `--socket` option of every command that calls a service.
#[derive(clap::Args)]
pub struct SocketOption {
    /// The service's socket [default: $TRUNKLINE_SOCKET, your own service's, or the node's]
    #[arg(long, value_name = "PATH", global = true)]
    socket: Option<PathBuf>,
}

impl SocketOption {
    pub fn resolve_path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(find_socket)
    }

    /// The absolute path given by `--socket`. If it is `None`, each node uses its default socket.
    pub fn get_explicit_path(&self) -> Option<std::ffi::OsString> {
        self.socket.as_ref().map(|path| std::path::absolute(path).unwrap_or(path.clone()).into())
    }
}

pub async fn connect_client(socket: &Path) -> anyhow::Result<NodeClient<Channel>> {
    connect_with_timeout(socket, CALL_TIMEOUT).await
}

async fn connect_with_timeout(
    socket: &Path,
    timeout: Duration,
) -> anyhow::Result<NodeClient<Channel>> {
    let stream = with_short_path(socket, |path| std::os::unix::net::UnixStream::connect(path));
    let stream = stream.map_err(|error| {
        let (error, socket) = (anyhow::Error::from(error), socket.display());
        if is_not_running(&error) {
            error.context(format!(
                "no service is running at {socket} (`trunkline serve` starts one)"
            ))
        } else {
            error.context(format!("cannot use the service at {socket}"))
        }
    })?;
    stream.set_nonblocking(true)?;
    let mut stream = Some(TokioIo::new(tokio::net::UnixStream::from_std(stream)?));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or("the service has closed the connection"))
    });
    let endpoint = Endpoint::from_static("http://node").timeout(timeout);
    let channel = endpoint.connect_with_connector(connector).await?;
    Ok(NodeClient::new(channel).max_decoding_message_size(usize::MAX))
}

pub async fn fetch_status(socket: &Path, request: StatusRequest) -> anyhow::Result<StatusReply> {
    Ok(connect_client(socket).await?.status(request).await.map_err(convert_rpc_error)?.into_inner())
}

/// Makes one call on each of `hosts`, through the service at `socket`. An empty host is that
/// service, and no `request` only tests that a node answers. Each node has `timeout` to answer.
pub async fn call_nodes(
    socket: &Path,
    mut hosts: &[String],
    request: Option<Request>,
    timeout: Duration,
) -> anyhow::Result<Vec<Result<NodeCallResult, String>>> {
    let timeout = timeout.clamp(Duration::from_millis(1), MAX_NODE_CALL_TIMEOUT);
    let mut client = connect_with_timeout(socket, CALL_TIMEOUT + timeout).await?;
    let mut results = Vec::new();
    while !hosts.is_empty() {
        let mut batch_bytes = 0;
        let has_space = |host: &&String| {
            batch_bytes += host.len() + 3;
            batch_bytes <= MAX_BATCH_BYTES
        };
        let batch_len = hosts.iter().take(MAX_CALLED_NODES).take_while(has_space).count().max(1);
        let batch;
        (batch, hosts) = hosts.split_at(batch_len);
        let request = CallNodesRequest {
            hosts: batch.to_vec(),
            call: Some(NodeCall { request: request.clone() }),
            timeout_ms: timeout.as_millis() as u32,
        };
        results.extend(
            client.call_nodes(request).await.map_err(convert_rpc_error)?.into_inner().results,
        );
    }
    let check_result = |result: NodeCallResult| {
        if result.error.is_empty() { Ok(result) } else { Err(result.error) }
    };
    Ok(results.into_iter().map(check_result).collect())
}

/// As [`call_nodes`], for one node.
pub async fn call_node(
    socket: &Path,
    host: &str,
    request: Request,
    timeout: Duration,
) -> anyhow::Result<NodeCallResult> {
    let result = call_nodes(socket, &[host.into()], Some(request), timeout).await?.pop();
    result.context("the service's reply has no result")?.map_err(anyhow::Error::msg)
}

/// Has the service of `host` connect to the peer port of `peer`.
pub async fn probe_peer_port(
    socket: &Path,
    host: &str,
    peer: PeerContact,
    timeout: Duration,
) -> anyhow::Result<()> {
    call_node(socket, host, Request::Probe(peer), timeout).await.map(drop)
}

/// Converts a gRPC status to an error that keeps the service's message.
pub fn convert_rpc_error(status: tonic::Status) -> anyhow::Error {
    match status.code() {
        tonic::Code::Cancelled => anyhow!("the service did not answer in {CALL_TIMEOUT:?}"),
        _ => anyhow!("{}", status.message()),
    }
}

pub fn is_not_running(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
    })
}

/// Reads a service's status from a thread that has no async runtime.
pub struct BlockingClient {
    socket: PathBuf,
    timeout: Duration,
}

impl BlockingClient {
    pub fn new(socket: PathBuf, timeout: Duration) -> Self {
        Self { socket, timeout }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn probe_peer_port(&self, peer: PeerContact) -> anyhow::Result<()> {
        build_runtime()?.block_on(probe_peer_port(&self.socket, "", peer, self.timeout))
    }

    pub fn fetch_status(&self) -> anyhow::Result<StatusReply> {
        build_runtime()?.block_on(async {
            let status = fetch_status(&self.socket, StatusRequest::default());
            let timeout = humantime::format_duration(self.timeout);
            let status = tokio::time::timeout(self.timeout, status).await.ok();
            status.with_context(|| format!("the service did not answer in {timeout}"))?
        })
    }
}
