//! Finds the other nodes of a job, and asks them for their status of it.
//!
//! The root of a ranked job knows its nodes. An open job has no root, so its nodes are searched for
//! along trunks: each node that has the job names the nodes that it has trunks to.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::grpc::{JobRequest, JobStatus, NodeRanks, OpenJobQuery, PeerContact};
use trunkline_proto::ids::NodeId;

use super::job_group::JobGroup;
use crate::bootstrap::BootstrapCoordinator;
use crate::connection::{DialClass, Dialer};
use crate::job::Job;
use crate::limits::CallPacer;
use crate::rank_set::format_node_ranks;

/// The timeout of each node's reply.
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
/// After this time the search for an open job's nodes returns those that it has found.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);

/// The queries for one job.
#[derive(Clone)]
pub(super) struct RemoteQuery {
    local_node: NodeId,
    dialer: Arc<Dialer>,
    pacer: CallPacer,
    /// The status of a node that does not answer, before its host and the error are set.
    fallback: Arc<JobStatus>,
}

impl RemoteQuery {
    pub(super) fn new(local_status: &JobStatus, local_node: NodeId, dialer: Arc<Dialer>) -> Self {
        let fallback = Arc::new(JobStatus {
            name: local_status.name.clone(),
            uid: local_status.uid,
            user: local_status.user.clone(),
            kind: local_status.kind.clone(),
            size: local_status.size,
            phase: "unreachable".into(),
            ..JobStatus::default()
        });
        Self { local_node, dialer, pacer: CallPacer::new(QUERY_TIMEOUT), fallback }
    }

    /// One status for each of the job's other nodes. `local_rank_count` of its ranks are on this one.
    pub(super) async fn query_nodes(
        &self,
        group: &JobGroup,
        local_rank_count: u32,
        coordinator: &BootstrapCoordinator,
        neighbors: Vec<(NodeId, Contact)>,
    ) -> Vec<JobStatus> {
        if let Some(job) = group.find_ranked_part() {
            match self.fetch_placement(job, coordinator).await {
                Ok(nodes) => return self.query_placement(nodes).await,
                Err(root_status) if group.get_main_part().key().is_ranked => {
                    return vec![*root_status];
                }
                Err(_) => {}
            }
        }
        self.search_trunks(local_rank_count, neighbors).await
    }

    /// The error is the status of the root's node.
    async fn fetch_placement(
        &self,
        job: &Job,
        coordinator: &BootstrapCoordinator,
    ) -> Result<Vec<NodeRanks>, Box<JobStatus>> {
        let root = job.spec().ranked.as_ref().map_or("", |ranked| &ranked.root);
        let placement = self.pacer.run_call(async {
            let request = JobRequest { instance: job.instance().0, open_job: None };
            match self.dialer.dial_host(root, job.key().uid, DialClass::Query).await? {
                None => coordinator.get_placement(job.instance()),
                Some(mut channel) => Ok(channel.client().locate(request).await?.into_inner()),
            }
        });
        let placement = placement.await;
        placement
            .map(|placement| placement.nodes)
            .map_err(|error| self.build_failure(root, &error).into())
    }

    /// The statuses are in rank order.
    async fn query_placement(&self, nodes: Vec<NodeRanks>) -> Vec<JobStatus> {
        let mut queries = JoinSet::new();
        for (index, node_ranks) in nodes.into_iter().enumerate() {
            let Ok(address) = Address::from_bytes(&node_ranks.address) else { continue };
            let (query, id) = (self.clone(), address.id());
            if id.node != self.local_node {
                queries.spawn(async move {
                    let build_request = || JobRequest { instance: id.job.0, open_job: None };
                    let mut status =
                        query.query_node(id.node, address.contact(), build_request).await?;
                    if status.phase == query.fallback.phase {
                        status.ranks = format_node_ranks(&node_ranks, status.size);
                    }
                    Some((index, status))
                });
            }
        }
        let mut replies: Vec<_> = queries.join_all().await.into_iter().flatten().collect();
        replies.sort_by_key(|(index, _)| *index);
        replies.into_iter().map(|(_, status)| status).collect()
    }

    /// The nodes that do not answer are reported only if ranks are missing, as they may have no
    /// part in the job.
    async fn search_trunks(
        &self,
        mut found_rank_count: u32,
        mut neighbors: Vec<(NodeId, Contact)>,
    ) -> Vec<JobStatus> {
        let (mut known_nodes, mut queries) = (HashSet::from([self.local_node]), JoinSet::new());
        let (mut statuses, deadline) = (Vec::<JobStatus>::new(), Instant::now() + SEARCH_TIMEOUT);
        let size = self.fallback.size;
        while size == 0 || found_rank_count < size {
            neighbors.retain(|(node, _)| known_nodes.insert(*node));
            if !neighbors.is_empty() {
                let node_ids: Arc<[u64]> = known_nodes.iter().map(|node| node.0).collect();
                for (node, contact) in neighbors.drain(..) {
                    let (query, node_ids) = (self.clone(), node_ids.clone());
                    queries.spawn(async move {
                        let build_request = || JobRequest {
                            instance: 0,
                            open_job: Some(OpenJobQuery {
                                uid: query.fallback.uid,
                                name: query.fallback.name.clone(),
                                known_nodes: node_ids.to_vec(),
                            }),
                        };
                        query.query_node(node, contact, build_request).await
                    });
                }
            }
            let Ok(Some(reply)) = timeout_at(deadline, queries.join_next()).await else { break };
            if let Ok(Some(mut status)) = reply {
                neighbors.extend(status.neighbors.drain(..).filter_map(|contact| contact.parse()));
                found_rank_count = found_rank_count.saturating_add(status.rank_count);
                statuses.push(status);
            }
        }
        statuses.retain(|status| status.phase != self.fallback.phase || found_rank_count < size);
        statuses.sort_by(|left, right| left.host.cmp(&right.host));
        statuses
    }

    /// Returns `None` if the node does not have the job. A request can be large, so it is built
    /// only when the node has been dialled.
    async fn query_node(
        &self,
        node: NodeId,
        contact: Contact,
        build_request: impl FnOnce() -> JobRequest + Send,
    ) -> Option<JobStatus> {
        let reply = self.pacer.run_call(async {
            let mut channel =
                self.dialer.dial_node(node, contact, self.fallback.uid, DialClass::Query).await?;
            Ok(channel.client().describe(build_request()).await?.into_inner())
        });
        match reply.await {
            Ok(status) => Some(status),
            Err(error) if error.code() == Code::NotFound => None,
            Err(error) => Some(JobStatus {
                contact: Some(PeerContact::new(node, contact)),
                ..self.build_failure(&contact.sockets().next()?.to_string(), &error)
            }),
        }
    }

    fn build_failure(&self, host: &str, error: &Status) -> JobStatus {
        JobStatus { host: host.into(), problem: error.message().into(), ..(*self.fallback).clone() }
    }
}
