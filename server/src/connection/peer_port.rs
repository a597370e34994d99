//! [`PeerPort`] authenticates incoming TCP connections: by TLS for the `Peer` service, and by a
//! single-use token for the lanes of a trunk and for direct connections.

use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use rustls::AlertDescription::DecryptError;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tonic::Status;
use trunkline_proto::handoff::TOKEN_BYTES;

use super::key_store::KeyStore;
use super::tls::describe_handshake_error;
use crate::limits::{AcceptTable, KeyedSemaphore, TimedPermit, get_descriptor_limit};
use crate::node::{NodeContext, accept_with_retry};

/// The first byte of a lane. No TLS handshake starts with it.
const LANE_MAGIC: u8 = b'L';
pub(super) const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// The bound on connections that are not yet authenticated, if the descriptor limit allows it.
const MAX_UNAUTHENTICATED: usize = 512;
/// TLS connections that make progress at a time, as each holds tens of kibibytes.
const MAX_ACTIVE: usize = 16;
/// Those of them that come from one IP address.
const MAX_ACTIVE_PER_SOURCE: usize = 8;
/// How long a connection waits for an active permit before it is served without one.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(1);

type LaneToken = [u8; TOKEN_BYTES];
type LaneMap = Arc<DashMap<LaneToken, oneshot::Sender<TcpStream>>>;
/// An authenticated connection, and the permit to hold while it is served.
pub(crate) type AcceptedStream = (TlsStream<TcpStream>, Option<TimedPermit>);

pub(crate) struct PeerPort {
    node: Arc<NodeContext>,
    keys: Arc<KeyStore>,
    active_permits: Arc<Semaphore>,
    active_permits_by_source: KeyedSemaphore<IpAddr>,
    expected_lanes: LaneMap,
    /// Connections that presented neither the key nor a token.
    dropped_count: AtomicU64,
    /// Those of them whose other end has a different key.
    wrong_key_count: AtomicU64,
}

/// A lane for which a peer has received a token. Dropping it revokes the token.
pub(crate) struct ExpectedLane {
    token: LaneToken,
    receiver: oneshot::Receiver<TcpStream>,
    expected_lanes: LaneMap,
}

impl ExpectedLane {
    pub(crate) fn token(&self) -> LaneToken {
        self.token
    }

    pub(crate) async fn wait_for_stream(mut self) -> io::Result<std::net::TcpStream> {
        (&mut self.receiver).await.map_err(io::Error::other)?.into_std()
    }
}

impl Drop for ExpectedLane {
    fn drop(&mut self) {
        self.expected_lanes.remove(&self.token);
    }
}

/// Connects a lane that the service at `address` expects.
pub(crate) async fn dial_lane(
    address: SocketAddr,
    token: &[u8],
) -> io::Result<std::net::TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(&[&[LANE_MAGIC], token].concat()).await?;
    stream.into_std()
}

/// Listens on `address`. `[::]` accepts IPv4 too, even on a node without IPv6.
pub(crate) fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind_listener((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(libc::SOMAXCONN)?;
    TcpListener::from_std(socket.into())
}

/// The error of any operation that needs a peer, on a node without a peer port.
pub(super) fn build_missing_key_error(node: &NodeContext) -> Status {
    Status::failed_precondition(format!(
        "{} has no cluster key at {}, and so reaches no other node; see `trunkline keygen`",
        node.host(),
        node.config().key_file.display()
    ))
}

impl PeerPort {
    pub(crate) fn new(node: Arc<NodeContext>, keys: Arc<KeyStore>) -> Self {
        Self {
            node,
            keys,
            active_permits: Arc::new(Semaphore::new(MAX_ACTIVE)),
            active_permits_by_source: KeyedSemaphore::new(MAX_ACTIVE_PER_SOURCE),
            expected_lanes: Arc::default(),
            dropped_count: AtomicU64::new(0),
            wrong_key_count: AtomicU64::new(0),
        }
    }

    pub(crate) fn dropped_count(&self) -> u64 {
        self.dropped_count.load(Relaxed)
    }

    pub(crate) fn wrong_key_count(&self) -> u64 {
        self.wrong_key_count.load(Relaxed)
    }

    pub(crate) fn expect_lane(&self) -> ExpectedLane {
        let (token, (sender, receiver)) = (rand::random(), oneshot::channel());
        self.expected_lanes.insert(token, sender);
        ExpectedLane { token, receiver, expected_lanes: self.expected_lanes.clone() }
    }

    /// Accepts connections, and passes each that TLS authenticates to `deliver`.
    pub(crate) async fn run_accept_loop(
        self: Arc<Self>,
        listener: TcpListener,
        deliver: impl FnOnce(AcceptedStream) + Clone + Send + 'static,
    ) {
        let mut unauthenticated =
            AcceptTable::new(MAX_UNAUTHENTICATED.min(get_descriptor_limit() / 16));
        loop {
            let stream = accept_with_retry(|| listener.accept()).await;
            let (port, deliver) = (self.clone(), deliver.clone());
            let source = stream.peer_addr().ok().map(|address| address.ip());
            let has_evicted = unauthenticated.spawn(source, async move {
                let result =
                    timeout(AUTHENTICATION_TIMEOUT, port.authenticate_stream(stream)).await;
                match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    Ok(None) => {}
                    Ok(Some(accepted)) => deliver(accepted),
                    Err(error) => port.record_dropped_connection(source, &error),
                }
            });
            self.dropped_count.fetch_add(has_evicted.into(), Relaxed);
        }
    }

    /// Returns a TLS connection, or passes a lane to its [`ExpectedLane`] and returns `None`.
    async fn authenticate_stream(
        &self,
        mut stream: TcpStream,
    ) -> io::Result<Option<AcceptedStream>> {
        stream.set_nodelay(true)?;
        let mut first_byte = [0];
        stream.peek(&mut first_byte).await?;
        if first_byte != [LANE_MAGIC] {
            let permit = self.acquire_active_permit(stream.peer_addr()?.ip());
            let permit = timeout(PERMIT_TIMEOUT, permit).await.ok();
            return Ok(Some((self.keys.get_acceptor().accept(stream).await?, permit)));
        }
        let mut token = LaneToken::default();
        stream.read_u8().await?;
        stream.read_exact(&mut token).await?;
        let (_, sender) =
            self.expected_lanes.remove(&token).ok_or(io::Error::other("its token is unknown"))?;
        let _ = sender.send(stream);
        Ok(None)
    }

    async fn acquire_active_permit(&self, source: IpAddr) -> TimedPermit {
        let source_permit = self.active_permits_by_source.acquire(source).await;
        TimedPermit::start((source_permit, self.active_permits.clone().acquire_owned().await))
    }

    fn record_dropped_connection(&self, source: Option<IpAddr>, error: &io::Error) {
        let has_wrong_key = is_wrong_key(error);
        self.wrong_key_count.fetch_add(has_wrong_key.into(), Relaxed);
        self.dropped_count.fetch_add(1, Relaxed);
        let Some(source) = source.filter(|_| self.node.may_log_for_peers()) else { return };
        let source = source.to_canonical();
        if has_wrong_key {
            tracing::warn!("refused a connection from {source}: it has another cluster key");
        } else if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) {
            // A peer that dials several addresses in parallel closes all but the first to answer.
            tracing::debug!("{source} closed a connection before authenticating");
        } else {
            tracing::info!(
                "dropped a connection from {source}: {}",
                describe_handshake_error(error)
            );
        }
    }
}

/// Whether either end found that none of its keys had signed the other's certificate. A caller
/// that expected another node at this address sends a different alert.
fn is_wrong_key(error: &io::Error) -> bool {
    matches!(
        error.get_ref().and_then(|error| error.downcast_ref()),
        Some(rustls::Error::AlertReceived(DecryptError) | rustls::Error::InvalidCertificate(_))
    )
}
