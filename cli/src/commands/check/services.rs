//! Checks other nodes through their services, with no login.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::JoinSet;
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{MeasureLinkRequest, PeerContact, StatusReply, StatusRequest};
use trunkline_proto::limits::MAX_NODE_CALL_TIMEOUT;
use trunkline_server::KEY_MISMATCH_REASON;

use super::results::{LinkResult, NodeResult, PeerKeys};
use super::rounds::schedule_rounds;
use crate::cluster::hosts::{NodeStatus, fetch_summaries};
use crate::protocol::check::{LinkMeasurement, NodeError, NodeInfo};
use crate::service_client;

/// Each holds a connection to this node's service, and one from there to another node.
const MAX_CONCURRENT_LINKS: usize = 64;

/// A node whose links can be tested.
#[derive(Clone)]
struct LinkEnd {
    host: String,
    contact: PeerContact,
    has_rdma: bool,
}

pub struct ServiceCheck {
    socket: PathBuf,
    timeout: Duration,
    /// Only an administrator may make services send traffic of their own.
    may_measure: bool,
}

impl ServiceCheck {
    /// The error says why this node's service cannot reach other nodes.
    pub async fn connect(socket: PathBuf, timeout: Duration) -> anyhow::Result<Self> {
        let status = service_client::fetch_status(&socket, StatusRequest::default()).await?;
        anyhow::ensure!(
            !status.peer_addresses.is_empty(),
            "this node's service has no cluster key"
        );
        let timeout = timeout.min(MAX_NODE_CALL_TIMEOUT);
        Ok(Self { socket, timeout, may_measure: status.is_caller_administrator })
    }

    pub fn may_measure(&self) -> bool {
        self.may_measure
    }

    pub async fn check_nodes(
        &self,
        hosts: &[String],
        all_pairs: bool,
    ) -> anyhow::Result<(Vec<NodeResult>, Vec<LinkResult>)> {
        let statuses = fetch_summaries(&self.socket, hosts, "", self.timeout).await?;
        let mut ends = Vec::<LinkEnd>::new();
        for end in statuses.iter().filter_map(build_link_end) {
            // A node may have been named in two ways.
            if ends.iter().all(|other| other.contact.node != end.contact.node) {
                ends.push(end);
            }
        }
        let mut links = Vec::new();
        for pairs in schedule_rounds(ends.len(), all_pairs) {
            for pairs in pairs.chunks(MAX_CONCURRENT_LINKS) {
                let mut tests = JoinSet::new();
                for &pair in pairs {
                    let (socket, timeout, may_measure) =
                        (self.socket.clone(), self.timeout, self.may_measure);
                    let ends = pair.map(|index| ends[index].clone());
                    tests.spawn(async move {
                        (pair, test_link(&socket, ends, timeout, may_measure).await)
                    });
                }
                let mut results = tests.join_all().await;
                results.sort_by_key(|(pair, _)| *pair);
                links.extend(results.into_iter().map(|(_, link)| link));
            }
        }
        let nodes = statuses.into_iter().map(|NodeStatus { host, status }| NodeResult {
            name: host,
            info: status
                .map(|status| NodeInfo::new(status, Ok(Vec::new())))
                .map_err(NodeError::Unreachable),
        });
        Ok((nodes.collect(), links))
    }
}

fn build_link_end(NodeStatus { host, status }: &NodeStatus) -> Option<LinkEnd> {
    let StatusReply { node, peer_addresses, rdma, .. } =
        status.as_ref().ok().filter(|status| !status.draining)?;
    Some(LinkEnd {
        host: host.clone(),
        contact: PeerContact { node: node.clone(), addresses: peer_addresses.clone() },
        has_rdma: rdma.as_ref().is_some_and(|rdma| !rdma.ports.is_empty()),
    })
}

async fn test_link(
    socket: &Path,
    ends: [LinkEnd; 2],
    timeout: Duration,
    may_measure: bool,
) -> LinkResult {
    let probe = async |from: usize| {
        let (host, peer) = (&ends[from].host, ends[1 - from].contact.clone());
        service_client::probe_peer_port(socket, host, peer, timeout)
            .await
            .err()
            .map(|error| format!("{error:#}"))
    };
    let mut link = LinkResult {
        probe_errors: tokio::join!(probe(0), probe(1)).into(),
        node_names: ends.each_ref().map(|end| end.host.clone()),
        is_rdma_capable: ends.iter().all(|end| end.has_rdma),
        mtu_bytes: [None; 2],
        result: None,
    };
    if !may_measure || link.probe_errors.iter().any(Option::is_some) {
        return link;
    }
    // One message times out before the whole call does, so that the error says which it was.
    let (peer, timeout_ms) = (Some(ends[1].contact.clone()), timeout.as_millis() as u32 / 2);
    let request = Request::MeasureLink(MeasureLinkRequest { peer, timeout_ms });
    let reply = service_client::call_node(socket, &ends[0].host, request, timeout).await;
    link.result = Some(reply.map_err(|error| format!("{error:#}")).and_then(|result| {
        let reply = result.measure_link.unwrap_or_default();
        link.mtu_bytes = [reply.mtu_bytes, reply.peer_mtu_bytes];
        if !reply.error.is_empty() {
            return Err(reply.error);
        }
        Ok(LinkMeasurement {
            transport: reply.transport,
            reason: reply.no_rdma_reason,
            latency_seconds: reply.latency_seconds,
            bytes_per_second: reply.bytes_per_second,
        })
    }));
    link
}

/// Has this node's service authenticate with each of `peers`. Those that are down are left out.
pub async fn compare_keys(
    socket: &Path,
    peers: &[String],
    timeout: Duration,
) -> anyhow::Result<PeerKeys> {
    let own_node = service_client::fetch_status(socket, StatusRequest::default()).await?.node;
    let mut keys = PeerKeys::default();
    for NodeStatus { host, status } in fetch_summaries(socket, peers, "", timeout).await? {
        match status {
            Ok(status) if status.node != own_node => keys.matching_hosts.push(host),
            Err(error) if error.contains(KEY_MISMATCH_REASON) => keys.differing_hosts.push(host),
            _ => {}
        }
    }
    Ok(keys)
}
