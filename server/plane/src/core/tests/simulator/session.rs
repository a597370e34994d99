//! The session between an endpoint and its simulated service, which replaces gRPC and the hand-off
//! socket.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use trunkline::simulation::{ServiceConnection, ServiceEvent, get_time};
use trunkline::{Address, Ending, Error, Result};
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::ids::EndpointId;

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct SessionState {
    /// Whether a service process exists. It may be stopped.
    pub(super) is_service_listening: bool,
    /// Whether that service has the endpoint's ports.
    pub(super) is_attached: bool,
    /// The number of lost peers in a resume request that the service has not read.
    pub(super) resume_request: Option<u32>,
    /// The doorbells in a resume reply that the client has not read.
    pub(super) resume_reply: Option<Arc<[OwnedFd]>>,
    /// Set when the client has recorded its ending in the segment, and disconnected.
    pub(super) ending: Option<Ending>,
    pub(super) has_process_exited: bool,
    pub(super) direct_requests: Vec<EndpointId>,
    pub(super) direct_offers: VecDeque<DirectOffer<OwnedFd>>,
}

/// Shared by both sides.
#[derive(Clone, Default)]
pub(super) struct SessionHandle(Arc<Mutex<SessionState>>);

impl SessionHandle {
    pub(super) fn lock(&self) -> MutexGuard<'_, SessionState> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

struct SimulatedOutage {
    start: Instant,
    next_attempt: Instant,
}

/// The client's side.
pub(super) struct SimulatedConnection {
    session: SessionHandle,
    doorbells: Arc<[OwnedFd]>,
    restart_timeout: Duration,
    outage: Option<SimulatedOutage>,
}

impl SimulatedConnection {
    pub(super) fn new(
        session: SessionHandle,
        doorbells: Arc<[OwnedFd]>,
        restart_timeout: Duration,
    ) -> Self {
        Self { session, doorbells, restart_timeout, outage: None }
    }
}

impl ServiceConnection for SimulatedConnection {
    fn socket(&self) -> &Path {
        Path::new("")
    }

    fn get_doorbells(&self) -> Arc<[OwnedFd]> {
        self.doorbells.clone()
    }

    fn is_connected(&self) -> bool {
        self.outage.is_none() && self.session.lock().is_attached
    }

    fn get_next_attempt(&self) -> Option<Instant> {
        self.outage.as_ref().map(|outage| outage.next_attempt)
    }

    fn poll_service(&mut self) -> Result<Option<ServiceEvent>> {
        let (mut session, now) = (self.session.lock(), get_time());
        if let Some(doorbells) = session.resume_reply.take() {
            (self.doorbells, self.outage) = (doorbells, None);
            return Ok(Some(ServiceEvent::Resumed));
        }
        if session.is_attached || session.ending.is_some() {
            return Ok(None);
        }
        let outage = self.outage.get_or_insert(SimulatedOutage { start: now, next_attempt: now });
        if now < outage.next_attempt {
            return Ok(None);
        }
        outage.next_attempt = now + RETRY_INTERVAL;
        if session.is_service_listening {
            return Ok(session.resume_request.is_none().then_some(ServiceEvent::Connected));
        }
        if now - outage.start > self.restart_timeout {
            let timeout = self.restart_timeout;
            return Err(Error::ServiceLost(format!("none returned within {timeout:?}")));
        }
        Ok(None)
    }

    fn start_resume(&mut self, lost_peer_count: u32) {
        self.session.lock().resume_request = Some(lost_peer_count);
    }

    fn request_direct(&mut self, peer: &Address) {
        self.session.lock().direct_requests.push(peer.id());
    }

    fn take_direct_offer(&mut self) -> Option<DirectOffer<OwnedFd>> {
        self.session.lock().direct_offers.pop_front()
    }

    fn publish_name(&mut self, name: &str) -> Result<()> {
        Err(Error::Refused(format!("cannot publish {name:?}: the simulator has no name registry")))
    }

    fn disconnect(&mut self, ending: Ending, _has_remote_peers: bool) {
        self.outage = None;
        self.session.lock().ending.get_or_insert(ending);
    }
}
