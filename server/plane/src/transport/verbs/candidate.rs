//! The queue pairs of a handshake, and how each is connected and probed.

use std::sync::Arc;

use trunkline_proto::Malformed;
use trunkline_proto::grpc::{RdmaQueuePair, RdmaRoute};

use super::Error;
use super::path::Path;
use super::probe::{ProbePages, ProbeResult};
use super::rails::BulkLaneState;
use super::sys::{QueuePair, RemoteAddress};

/// Packet sequence numbers have 24 bits.
const PSN_MODULUS: u32 = 1 << 24;

/// A queue pair that the engine owns, and that the handshake connects.
#[derive(Clone)]
pub struct LocalQueuePair {
    queue_pair: Arc<QueuePair>,
    first_packet: u32,
    path: Path,
}

impl LocalQueuePair {
    pub fn new(queue_pair: Arc<QueuePair>, path: Path) -> Self {
        Self { queue_pair, first_packet: rand::random_range(0..PSN_MODULUS), path }
    }

    pub fn describe(&self) -> Option<RdmaQueuePair> {
        Some(RdmaQueuePair { number: self.queue_pair.number(), first_packet: self.first_packet })
    }

    pub fn connect(&self, remote: Option<RdmaQueuePair>) -> Result<(), Error> {
        let Self { queue_pair, first_packet, path } = self;
        let remote = remote.ok_or(Malformed::new("a queue pair's number", 0))?;
        let receive_psn = remote.first_packet % PSN_MODULUS;
        queue_pair
            .connect(&path.attributes, remote.number, *first_packet, receive_psn)
            .map_err(|source| Error::Connect { path: path.to_string(), source })
    }
}

/// A bulk lane that is not yet known to work.
#[derive(Clone)]
pub struct Candidate {
    pub local: LocalQueuePair,
    pub state: Arc<BulkLaneState>,
    pub probe_pages: Arc<ProbePages>,
}

impl Candidate {
    /// Converts a step that has no `result` to a failure.
    pub fn resolve_timeout(&self, result: Option<Result<(), Error>>) -> Result<(), Error> {
        result.unwrap_or_else(|| Err(Error::Unreachable { path: self.local.path.to_string() }))
    }

    pub fn describe(&self) -> RdmaRoute {
        let zero_page = self.probe_pages.remote_address();
        RdmaRoute {
            lane_id: self.state.id.0,
            own: Some(self.local.path.local.clone()),
            other: Some(self.local.path.remote.clone()),
            queue_pair: self.local.describe(),
            probe_address: zero_page.address,
            probe_key: zero_page.key,
            failure: String::new(),
        }
    }

    pub fn connect_and_probe(&self, route: Option<RdmaRoute>) -> Result<(), Error> {
        let route = route.unwrap_or_default();
        if !route.failure.is_empty() {
            return Err(Error::Remote(route.failure.replace(char::is_control, " ")));
        }
        self.local.connect(route.queue_pair)?;
        let LocalQueuePair { queue_pair, path, .. } = &self.local;
        let zero_page = RemoteAddress { address: route.probe_address, key: route.probe_key };
        let mtu_bytes = path.attributes.mtu_bytes;
        let result = self.probe_pages.probe(queue_pair, zero_page, mtu_bytes as usize);
        match result.map_err(Error::from_verbs(&path.local.name, "send a probe"))? {
            ProbeResult::Reachable => Ok(()),
            ProbeResult::DropsAll => Err(Error::Unreachable { path: path.to_string() }),
            ProbeResult::DropsFullPackets => Err(Error::Mtu { path: path.to_string(), mtu_bytes }),
        }
    }
}
