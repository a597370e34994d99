//! [`Dialer`] opens gRPC connections to other services, by contact or by host name. It owns the
//! dial limits and the contacts that services have advertised.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use trunkline_proto::address::Contact;
use trunkline_proto::grpc::peer_client::PeerClient;
use trunkline_proto::ids::NodeId;
use trunkline_proto::limits::MAX_NODES;

use super::dial_limits::{DestinationPermit, DialClass, DialLimits, DialPool};
use super::interfaces::is_local;
use super::key_store::KeyStore;
use super::peer_port::{AUTHENTICATION_TIMEOUT, build_missing_key_error};
use super::slurm::SlurmNodes;
use super::tls::{KEY_MISMATCH_REASON, build_server_name, describe_handshake_error};
use crate::config::DEFAULT_PEER_PORT;
use crate::limits::{BlockingCalls, Permit, TimedPermit};
use crate::node::{HostAndPort, NodeContext};

/// The deadline of any gRPC call, incoming or outgoing.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Fits the placement of the largest job, with its ranks distributed round-robin.
pub(crate) const MAX_PEER_MESSAGE_BYTES: usize = 128 << 20;
/// The delay before the next address is tried in parallel, as in RFC 8305.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Shorter than TCP's own backoff grows, so that a network that recovers is soon detected.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

const LOOKUP_FAILURE_MESSAGE: &str = "cannot look up";

/// Whether `error`, from [`Dialer::dial_host`], means that the host's name does not resolve.
pub(crate) fn is_lookup_failure(error: &Status) -> bool {
    error.message().starts_with(LOOKUP_FAILURE_MESSAGE)
}

/// A TLS stream whose other end is authenticated as the expected service.
struct AuthenticatedStream {
    stream: Box<TlsStream<TcpStream>>,
    permits: (Permit, TimedPermit),
}

/// Exponential backoff with jitter, up to one second.
#[derive(Default)]
pub(crate) struct RetryBackoff {
    failure_count: u32,
}

impl RetryBackoff {
    pub(crate) fn next_delay(&mut self) -> Duration {
        self.failure_count = (self.failure_count + 1).min(8);
        Duration::from_millis(4 << self.failure_count).mul_f64(rand::random_range(0.5..1.0))
    }
}

/// A gRPC connection to a peer. Dropping it closes it, and releases its permits.
pub(crate) struct PeerChannel {
    client: PeerClient<Channel>,
    address: SocketAddr,
    _permits: (Permit, TimedPermit),
    _destination_permit: Option<DestinationPermit>,
}

impl PeerChannel {
    pub(crate) fn client(&mut self) -> &mut PeerClient<Channel> {
        &mut self.client
    }

    /// A client for a call that is concurrent with others.
    pub(crate) fn clone_client(&self) -> PeerClient<Channel> {
        self.client.clone()
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

pub(crate) struct Dialer {
    node: Arc<NodeContext>,
    blocking_calls: Arc<BlockingCalls>,
    /// `None` without a cluster key.
    keys: Option<Arc<KeyStore>>,
    limits: Arc<DialLimits>,
    /// Contacts that came from services. One in a client's address may be forged.
    trusted_contacts: DashMap<NodeId, Contact>,
    slurm_nodes: SlurmNodes,
}

impl Dialer {
    pub(crate) fn new(
        node: Arc<NodeContext>,
        blocking_calls: Arc<BlockingCalls>,
        keys: Option<Arc<KeyStore>>,
    ) -> Self {
        let limits = Arc::new(DialLimits::new());
        Self {
            node,
            blocking_calls,
            keys,
            limits,
            trusted_contacts: DashMap::new(),
            slurm_nodes: SlurmNodes::default(),
        }
    }

    fn get_connector(&self) -> Result<TlsConnector, Status> {
        let keys = self.keys.as_ref().ok_or_else(|| build_missing_key_error(&self.node))?;
        Ok(keys.get_connector())
    }

    /// Records the contact that the service of `node` has advertised.
    pub(crate) fn record_contact(&self, node: NodeId, contact: Contact) {
        // Each private service is a new node, so the map would otherwise grow without bound.
        if self.trusted_contacts.len() > MAX_NODES as usize {
            self.trusted_contacts.clear();
        }
        self.trusted_contacts.insert(node, contact);
    }

    /// Dials `node` for a call that user `uid` has caused.
    pub(crate) async fn dial_node(
        &self,
        node: NodeId,
        contact: Contact,
        uid: u32,
        class: DialClass,
    ) -> Result<PeerChannel, Status> {
        let (connector, pool) = (self.get_connector()?, DialPool { uid: Some(uid), class });
        let addresses = self.list_addresses(node, pool, &[(pool, contact)])?;
        self.dial_destination(&connector, pool, node.to_string(), Some(node), addresses).await
    }

    /// Dials `node` for its trunk, which has one dial task. Each contact is dialled in the pool of
    /// the user who supplied it.
    pub(super) async fn dial_trunk(
        &self,
        node: NodeId,
        contacts: &[(Option<u32>, Contact)],
        class: DialClass,
    ) -> Result<PeerChannel, Status> {
        let contacts: Vec<_> =
            contacts.iter().map(|&(uid, contact)| (DialPool { uid, class }, contact)).collect();
        let connector = self.get_connector()?;
        let addresses = self.list_addresses(node, DialPool { uid: None, class }, &contacts)?;
        self.open_channel(&connector, Some(node), addresses).await
    }

    /// A cluster's nodes share their settings, so a peer's port is likely to be this one's.
    pub(crate) fn get_default_peer_port(&self) -> u16 {
        match self.node.config().peer_listen.port() {
            0 => DEFAULT_PEER_PORT,
            port => port,
        }
    }

    /// Dials HOST or HOST:PORT for user `uid`. Returns `None` if that is this service.
    pub(crate) async fn dial_host(
        &self,
        destination: &str,
        uid: u32,
        class: DialClass,
    ) -> Result<Option<PeerChannel>, Status> {
        let HostAndPort { host, port } = HostAndPort::parse(destination)?;
        if port.is_none() && (host.is_empty() || host == self.node.host()) {
            return Ok(None);
        }
        let configured_port = Some(self.node.config().peer_listen.port()).filter(|port| *port != 0);
        let remote_port = port.unwrap_or_else(|| self.get_default_peer_port());
        let addresses = self.look_up_host(uid, host, remote_port).await?;
        let is_this_service = |address: &SocketAddr| match self.node.identity().peer_address {
            // Behind NAT, its advertised address belongs to none of its interfaces.
            _ if self.node.identity().contact.sockets().any(|own| own == *address) => true,
            Some(bound) if port.is_some() && address.port() != bound.port() => false,
            Some(bound) if !bound.ip().is_unspecified() => address.ip() == bound.ip(),
            None if port.is_some_and(|port| Some(port) != configured_port) => false,
            _ => is_local(address.ip()),
        };
        if addresses.iter().any(is_this_service) {
            return Ok(None);
        }
        let (connector, pool) = (self.get_connector()?, DialPool { uid: Some(uid), class });
        let addresses = addresses.into_iter().map(|address| (pool, address)).collect();
        self.dial_destination(&connector, pool, destination.into(), None, addresses).await.map(Some)
    }

    /// Resolves `host` as a host name, or else as the name of a Slurm node.
    async fn look_up_host(
        &self,
        uid: u32,
        host: &str,
        port: u16,
    ) -> Result<Vec<SocketAddr>, Status> {
        let resolve = async |name: &str| self.blocking_calls.look_up_host(uid, name, port).await;
        // A lookup that fails can take seconds, so it is not repeated for each heartbeat.
        let mut result = Err(io::ErrorKind::NotFound.into());
        if !self.slurm_nodes.contains(host) {
            result = resolve(host).await;
        }
        if result.is_err()
            && let Some(address) =
                self.slurm_nodes.get_address(&self.blocking_calls, uid, host).await
        {
            result = resolve(&address).await;
        }
        result.map_err(|error| {
            let own_host = self.node.host();
            Status::unavailable(format!("{LOOKUP_FAILURE_MESSAGE} {host:?} on {own_host}: {error}"))
        })
    }

    /// The addresses of `node`'s trusted contact, in `trusted_pool`, and then those of `contacts`.
    fn list_addresses(
        &self,
        node: NodeId,
        trusted_pool: DialPool,
        contacts: &[(DialPool, Contact)],
    ) -> Result<Vec<(DialPool, SocketAddr)>, Status> {
        let trusted = self.trusted_contacts.get(&node).map(|contact| (trusted_pool, *contact));
        let mut addresses = Vec::new();
        for (pool, contact) in trusted.iter().chain(contacts) {
            for address in contact.sockets() {
                // An address that two users gave is dialled for both, as either pool may be full.
                if !addresses.contains(&(trusted_pool, address))
                    && !addresses.contains(&(*pool, address))
                {
                    addresses.push((*pool, address));
                }
            }
        }
        if addresses.is_empty() {
            return Err(Status::failed_precondition(format!("node {node} has no cluster key")));
        }
        Ok(addresses)
    }

    /// Dials within the limit on connections to one `destination`.
    async fn dial_destination(
        &self,
        connector: &TlsConnector,
        pool: DialPool,
        destination: String,
        node: Option<NodeId>,
        addresses: Vec<(DialPool, SocketAddr)>,
    ) -> Result<PeerChannel, Status> {
        let permit = self.limits.acquire_destination(pool, destination).await;
        let permit = permit.map_err(Status::unavailable)?;
        let channel = self.open_channel(connector, node, addresses).await;
        let channel = channel.inspect_err(|error| permit.report_failure(error.message()))?;
        Ok(PeerChannel { _destination_permit: Some(permit), ..channel })
    }

    async fn open_channel(
        &self,
        connector: &TlsConnector,
        node: Option<NodeId>,
        addresses: Vec<(DialPool, SocketAddr)>,
    ) -> Result<PeerChannel, Status> {
        self.node.heap_trimmer().record_call();
        let (address, AuthenticatedStream { stream, permits }) =
            self.connect_first_address(connector, node, addresses).await?;
        let mut stream = Some(TokioIo::new(stream));
        let take_stream = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or("the connection was closed"))
        });
        let endpoint = Endpoint::from_static("http://peer").timeout(CALL_TIMEOUT);
        let channel = Box::pin(endpoint.connect_with_connector(take_stream)).await;
        let channel =
            channel.map_err(|error| Status::unavailable(format!("{address}: {error}")))?;
        let client = PeerClient::new(channel).max_decoding_message_size(MAX_PEER_MESSAGE_BYTES);
        Ok(PeerChannel { client, address, _permits: permits, _destination_permit: None })
    }

    /// The first of `addresses` at which the expected service answers, or the error of each. That
    /// is `FailedPrecondition` if the best address has another key, which no retry would change.
    async fn connect_first_address(
        &self,
        connector: &TlsConnector,
        node: Option<NodeId>,
        addresses: Vec<(DialPool, SocketAddr)>,
    ) -> Result<(SocketAddr, AuthenticatedStream), Status> {
        let best_address = addresses.first().map(|(_, address)| *address);
        let (mut remaining, mut attempts) = (addresses.into_iter(), JoinSet::new());
        let (mut errors, mut code) = (Vec::new(), Code::Unavailable);
        loop {
            if let Some((pool, address)) = remaining.next() {
                let (limits, connector) = (self.limits.clone(), connector.clone());
                attempts.spawn(async move {
                    (address, connect_tls(&limits, pool, connector, node, address).await)
                });
            }
            let Ok(finished) = timeout(ATTEMPT_DELAY, attempts.join_next()).await else { continue };
            let finished = finished.ok_or_else(|| Status::new(code, errors.join("; ")))?;
            match finished.map_err(|error| Status::unavailable(error.to_string()))? {
                (address, Ok(stream)) => return Ok((address, stream)),
                (address, Err(error)) => {
                    let reason = describe_handshake_error(&error);
                    if reason == KEY_MISMATCH_REASON && Some(address) == best_address {
                        code = Code::FailedPrecondition;
                    }
                    errors.push(format!("{address}: {reason}"));
                }
            }
        }
    }
}

/// The active permit is acquired only after TCP connects, so unresponsive addresses hold none.
async fn connect_tls(
    limits: &DialLimits,
    pool: DialPool,
    connector: TlsConnector,
    node: Option<NodeId>,
    address: SocketAddr,
) -> io::Result<AuthenticatedStream> {
    let socket_permit = limits.acquire_socket(pool).await?;
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    let active_permit = limits.acquire_active_permit(pool).await;
    // Boxed, so that a dial that waits for its socket takes little memory.
    let handshake = Box::pin(connector.connect(build_server_name(node), stream));
    let stream = Box::new(timeout(AUTHENTICATION_TIMEOUT, handshake).await??);
    Ok(AuthenticatedStream { stream, permits: (socket_permit, active_permit) })
}
