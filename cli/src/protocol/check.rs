//! The tasks that `trunkline check` sends to an agent, and their results.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use trunkline_proto::grpc::StatusReply;

use crate::status_summary::{describe_port, get_problem, get_trunk_name};

pub const LARGE_MESSAGE_FAILURE: &str = "small messages arrive, but a large one does not";

#[derive(Serialize, Deserialize)]
pub enum CheckTask {
    /// Read the service's status, and attach to it.
    Inspect {
        socket: Option<OsString>,
        timeout: Duration,
    },
    LinkTest(LinkTest),
}

#[derive(Serialize, Deserialize)]
pub struct LinkTest {
    /// The address of the other node's endpoint.
    pub peer_address: Vec<u8>,
    pub is_initiator: bool,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum CheckResult {
    Inspected(Result<Box<NodeInfo>, NodeError>),
    LinkTested {
        mtu_bytes: Option<u32>,
        /// Why this node cannot connect to the peer port of the other.
        probe_error: Option<String>,
        result: Result<LinkMeasurement, String>,
    },
}

/// Why a node could not be inspected.
#[derive(Clone, Serialize, Deserialize)]
pub enum NodeError {
    /// Its agent did not start, or ended.
    Login(String),
    NotRunning(String),
    /// Its service timed out, or denied access to this user.
    Service(String),
    /// The service of the node that runs the check cannot reach it.
    Unreachable(String),
}

/// The result of a link test. The responder returns the default value.
#[derive(Default, Serialize, Deserialize)]
pub struct LinkMeasurement {
    pub transport: String,
    /// Why the transport is not RDMA, if it is not.
    pub reason: String,
    /// Half the median round trip of a small message.
    pub latency_seconds: f64,
    pub bytes_per_second: f64,
}

/// The fields of a service's status that the check evaluates.
#[derive(Serialize, Deserialize)]
pub struct NodeInfo {
    pub version: String,
    /// The uid, on this node, of the user who runs the check.
    pub uid: u32,
    pub is_draining: bool,
    /// Empty if the journal is up to date.
    pub journal_problem: String,
    /// Absent without a cluster key.
    pub peer_address: Option<String>,
    /// Of the cluster keys that it accepts. It presents the first.
    pub key_fingerprints: Vec<String>,
    /// Each trunk and rail that has a problem, with that.
    pub degraded_links: Vec<(String, String)>,
    /// Each usable RDMA port, with its GID, MTU and speed.
    pub ports: Vec<String>,
    /// The MTU of the fastest port.
    pub rdma_mtu_bytes: Option<u32>,
    /// The other adapters and ports, and why they are not used.
    pub skipped: BTreeMap<String, String>,
    pub no_rdma_reason: String,
    /// Whether RDMA is required, or has had a usable port.
    pub is_rdma_expected: bool,
    pub budget_bytes: u64,
    pub locked_limit_bytes: Option<u64>,
    pub descriptor_limit: Option<u64>,
    pub settings: BTreeMap<String, String>,
    /// The address of the node check's endpoint, or the error from opening it.
    pub address: Result<Vec<u8>, String>,
}

impl NodeInfo {
    pub fn new(status: StatusReply, address: Result<Vec<u8>, String>) -> Self {
        let trunks = status.trunks.iter().map(|trunk| {
            (
                format!("the link to {}", get_trunk_name(trunk)),
                get_problem(&trunk.health).to_owned(),
            )
        });
        let rails = status
            .rails
            .iter()
            .map(|rail| (format!("the rail {}", rail.name), get_problem(&rail.health).to_owned()));
        let degraded_links =
            trunks.chain(rails).filter(|(_, problem)| !problem.is_empty()).collect();
        let rdma = status.rdma.unwrap_or_default();
        Self {
            version: status.version,
            uid: rustix::process::getuid().as_raw(),
            is_draining: status.draining,
            journal_problem: status.journal_problem.clone(),
            peer_address: status.peer_addresses.into_iter().next(),
            key_fingerprints: status.key_fingerprints,
            degraded_links,
            ports: rdma.ports.iter().map(describe_port).collect(),
            rdma_mtu_bytes: rdma.ports.first().map(|port| port.mtu_bytes),
            skipped: rdma.skipped,
            is_rdma_expected: rdma.expected,
            no_rdma_reason: status.no_rdma_reason,
            budget_bytes: status.memory_budget_bytes,
            locked_limit_bytes: status.locked_limit_bytes,
            descriptor_limit: status.descriptor_limit,
            settings: status.settings,
            address,
        }
    }
}
