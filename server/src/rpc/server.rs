//! [`GrpcServer`] owns what the `Node` and `Peer` services share: call limits and request counts.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::Connected;
use tonic::{Code, Status};
use tower::{ServiceExt, service_fn};

use super::call_limits::CallLimits;
use crate::connection::CALL_TIMEOUT;
use crate::credentials::Caller;
use crate::limits::QuotaTable;
use crate::node::NodeContext;

const CALLS_PER_CONNECTION: u32 = 64;
const MAX_HEADER_BYTES: u32 = 8 << 10;
/// The bytes of requests that a user's connection can have the service buffer.
const USER_WINDOW_BYTES: u32 = 64 << 10;
/// Peers close theirs after a call or two. This closes those of a peer that has crashed.
const MAX_PEER_CONNECTION_AGE: Duration = Duration::from_secs(60);

pub(super) enum CallerKind {
    Users,
    Peers,
}

pub(super) type Reply<T> = Result<tonic::Response<T>, Status>;

/// An accepted connection, and who is at its other end if that is a process of this node.
pub(super) struct Connection<T> {
    pub stream: T,
    pub caller: Option<Caller>,
    /// What it counts against, until it closes.
    pub _permits: Box<dyn Send>,
}

impl<T> Connected for Connection<T> {
    type ConnectInfo = Option<Caller>;

    fn connect_info(&self) -> Option<Caller> {
        self.caller
    }
}

type IoPoll<T> = Poll<io::Result<T>>;

impl<T: AsyncRead + Unpin> AsyncRead for Connection<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Connection<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> IoPoll<usize> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

pub(crate) struct GrpcServer {
    node: Arc<NodeContext>,
    call_limits: CallLimits,
    /// By method and status code.
    request_counts: Mutex<BTreeMap<(String, String), u64>>,
}

impl GrpcServer {
    pub(crate) fn new(node: Arc<NodeContext>, quotas: Arc<QuotaTable>) -> Self {
        Self { node, call_limits: CallLimits::new(quotas), request_counts: Mutex::default() }
    }

    pub(crate) fn get_request_counts(&self) -> BTreeMap<(String, String), u64> {
        self.request_counts.lock().clone()
    }

    /// Serves `routes` on each connection that is sent to the result.
    pub(super) fn serve_routes<T: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        self: &Arc<Self>,
        routes: Routes,
        caller_kind: CallerKind,
    ) -> mpsc::UnboundedSender<Connection<T>> {
        let (router, routes) = (self.clone(), routes.prepare());
        let service =
            service_fn(move |request| router.clone().route_request(routes.clone(), request));
        let mut server = Server::builder()
            .timeout(CALL_TIMEOUT)
            .max_concurrent_streams(CALLS_PER_CONNECTION)
            .concurrency_limit_per_connection(CALLS_PER_CONNECTION as usize);
        server = match caller_kind {
            CallerKind::Users => server
                .http2_max_header_list_size(MAX_HEADER_BYTES)
                .initial_connection_window_size(USER_WINDOW_BYTES),
            CallerKind::Peers => server
                .max_connection_age(MAX_PEER_CONNECTION_AGE)
                .max_connection_age_grace(CALL_TIMEOUT),
        };
        let (sender, connections) = mpsc::unbounded_channel();
        let connections = UnboundedReceiverStream::new(connections).map(io::Result::Ok);
        tokio::spawn(server.serve_with_incoming(service, connections));
        sender
    }

    async fn route_request(
        self: Arc<Self>,
        routes: Routes,
        request: Request<Body>,
    ) -> Result<Response<Body>, std::convert::Infallible> {
        self.node.heap_trimmer().record_call();
        let path = request.uri().path().to_owned();
        let limit = self.node.config().max_requests_per_second;
        let caller = request.extensions().get::<Option<Caller>>().copied().flatten();
        let (response, is_routed) = match caller {
            None => (routes.oneshot(request).await?, true),
            Some(Caller { uid, .. }) => {
                match self.call_limits.admit_call(uid, limit, &path).await {
                    Ok(permit) => (permit.hold_until_sent(routes.oneshot(request).await?), true),
                    Err(error) => (error.into_http(), false),
                }
            }
        };
        let code =
            Status::from_header_map(response.headers()).map_or(Code::Ok, |status| status.code());
        // A caller can send any path, which must not create a metric series.
        let is_known = is_routed && code != Code::Unimplemented;
        let method = path.rsplit('.').next().filter(|_| is_known).unwrap_or("other");
        *self.request_counts.lock().entry((method.into(), format!("{code:?}"))).or_default() += 1;
        Ok(response)
    }
}
