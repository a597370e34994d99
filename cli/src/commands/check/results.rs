//! What a check has collected about each node and each link.

use crate::protocol::check::{LinkMeasurement, NodeError, NodeInfo};

pub struct NodeResult {
    pub name: String,
    pub info: Result<NodeInfo, NodeError>,
}

/// The result of a link test between two nodes.
pub struct LinkResult {
    pub node_names: [String; 2],
    /// Whether both nodes have a usable RDMA port.
    pub is_rdma_capable: bool,
    /// The MTU of each node's route to the other.
    pub mtu_bytes: [Option<u32>; 2],
    /// For each node, why it cannot connect to the other's peer port.
    pub probe_errors: [Option<String>; 2],
    /// `None` if the link was not measured.
    pub result: Option<Result<LinkMeasurement, String>>,
}

/// The nodes of `--peers` that have answered, by whether they have this node's cluster key.
#[derive(Default)]
pub struct PeerKeys {
    pub matching_hosts: Vec<String>,
    pub differing_hosts: Vec<String>,
}
