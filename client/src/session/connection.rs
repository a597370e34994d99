//! What an endpoint needs from its node's service after it has attached.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use trunkline_proto::address::Address;
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::shm::Ending;

use crate::Result;

/// A step towards a new service, on which the endpoint must act.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServiceEvent {
    /// A new service listens. Empty the ports, and call [`ServiceConnection::start_resume`].
    Connected,
    /// The new service has the ports, and knows nothing else of the endpoint.
    Resumed,
}

/// An endpoint's control path. Only the simulator has a second implementation.
pub trait ServiceConnection: Send {
    /// The service's socket.
    fn socket(&self) -> &Path;
    /// One eventfd for each engine of the current service.
    fn get_doorbells(&self) -> Arc<[OwnedFd]>;
    /// Whether a service that knows this endpoint is running.
    fn is_connected(&self) -> bool;
    /// When to look for a new service next. `None` unless a poll has found the service gone.
    fn get_next_attempt(&self) -> Option<Instant>;
    /// Detects the end of the service, and looks for its successor. Fails if none will come.
    fn poll_service(&mut self) -> Result<Option<ServiceEvent>>;
    /// Asks the new service to take this endpoint back. The endpoint will then name
    /// `lost_peer_count` unreachable peers to each engine.
    fn start_resume(&mut self, lost_peer_count: u32);
    /// Asks for a direct connection to `peer`. It does not block, and a refusal is not reported.
    fn request_direct(&mut self, peer: &Address);
    /// The next direct connection that the service has passed.
    fn take_direct_offer(&mut self) -> Option<DirectOffer<OwnedFd>>;
    /// Gives the endpoint a name on its node.
    fn publish_name(&mut self, name: &str) -> Result<()>;
    /// Tells the service of the endpoint's `ending`, without waiting. A later service learns of it
    /// too: promptly if the endpoint `has_remote_peers`, and of a close even after the process exits.
    fn disconnect(&mut self, ending: Ending, has_remote_peers: bool);
}
