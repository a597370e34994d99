//! [`RankState`] owns what this node knows about the ranks of one job, and writes it to the segment.

use std::collections::BTreeMap;

use trunkline_proto::address::Address;
use trunkline_proto::grpc::{BootstrapStatus, JobRecord, Placement, RankFailure};
use trunkline_proto::ids::{EndpointNumber, NodeId, Slot};
use trunkline_proto::limits::MAX_NODES;
use trunkline_proto::shm::{Ending, RankLocation, Segment};

use crate::rank_set::{RankSet, decode_ranks};

#[derive(Default)]
pub(crate) struct RankState {
    /// The slot of each rank that joined on this node.
    local_slots: BTreeMap<u32, Slot>,
    /// The first rank that this node saw die, or lost.
    local_failure: Option<RankFailure>,
    /// The root's latest status, without its placement.
    status: BootstrapStatus,
    /// The placement, until it is written to the segment.
    pending_placement: Option<Placement>,
    is_preconnecting: bool,
    /// Whether the placement is in the segment, and the job has started.
    is_placed: bool,
    /// Why the last report to the root failed.
    report_error: Option<String>,
}

impl RankState {
    pub(super) fn from_record(record: &JobRecord) -> Self {
        Self {
            is_placed: record.is_placed,
            local_failure: record.first_failure.clone(),
            status: record.bootstrap_status.clone().unwrap_or_default(),
            ..Self::default()
        }
    }

    pub(crate) fn status(&self) -> &BootstrapStatus {
        &self.status
    }

    pub(crate) fn local_failure(&self) -> Option<&RankFailure> {
        self.local_failure.as_ref()
    }

    pub(crate) fn report_error(&self) -> Option<&str> {
        self.report_error.as_deref()
    }

    pub(crate) fn is_placed(&self) -> bool {
        self.is_placed
    }

    pub(crate) fn is_bootstrapping(&self) -> bool {
        self.status.node_count == 0 && self.status.failure.is_none()
    }

    /// The first death or loss that this node saw, or else that the root knows of.
    pub(crate) fn get_first_failure(&self) -> Option<&RankFailure> {
        self.local_failure.as_ref().or(self.status.first_failure.as_ref())
    }

    pub(crate) fn local_rank_count(&self) -> usize {
        self.local_slots.len()
    }

    pub(crate) fn get_local_ranks(&self) -> RankSet {
        self.local_slots.keys().map(|rank| *rank..rank + 1).collect()
    }

    pub(super) fn add_local_rank(&mut self, rank: EndpointNumber, slot: Slot) {
        self.local_slots.insert(rank.0, slot);
    }

    pub(super) fn set_report_error(&mut self, error: Option<String>) {
        self.report_error = error;
    }

    pub(crate) fn fail_bootstrap(&mut self, reason: String) {
        self.status.failure = Some(reason);
    }

    /// Keeps only the first failure.
    pub(crate) fn record_failure(&mut self, failure: RankFailure) {
        self.local_failure.get_or_insert(failure);
    }

    /// Returns whether the end of `rank` on `host` is this node's first failure.
    pub(super) fn record_rank_end(
        &mut self,
        rank: EndpointNumber,
        ending: Ending,
        has_segment: bool,
        host: &str,
    ) -> bool {
        let is_failure = ending != Ending::Left || self.is_bootstrapping();
        // Only the segment shows whether it left. With no other node to notify, that can wait.
        let can_defer = !has_segment && self.status.node_count == 1;
        if !is_failure || can_defer || self.local_failure.is_some() {
            return false;
        }
        let loss_reason =
            (ending == Ending::Lost).then(|| format!("it has lost its service on {host}"));
        self.record_failure(RankFailure { rank: rank.0, loss_reason });
        true
    }

    /// Merges a status from the root. An announcement and a report's reply may be reordered, so
    /// nothing is retracted once the bootstrap is complete.
    pub(super) fn merge_status(&mut self, mut status: BootstrapStatus) {
        let placement = status.placement.take();
        if self.is_bootstrapping() {
            self.status = status;
        } else {
            self.status.first_failure = self.status.first_failure.take().or(status.first_failure);
            self.status.others_ended |= status.others_ended;
            if status.node_count > 0 {
                self.status.root_rank = status.root_rank;
            }
        }
        if !self.is_placed && !self.is_preconnecting && placement.is_some() {
            self.pending_placement = placement;
        }
    }

    /// Writes the pending placement to `segment`, and returns the other nodes if it did. An
    /// invalid placement fails the bootstrap.
    pub(super) fn apply_placement(
        &mut self,
        segment: &Segment,
        local_node: NodeId,
    ) -> Option<Vec<Address>> {
        let placement = self.pending_placement.take_if(|_| self.status.failure.is_none())?;
        let remote_nodes = self.write_locations(segment, &placement, local_node);
        if remote_nodes.is_none() {
            self.fail_bootstrap(format!(
                "the root sent an invalid placement of {} ranks on {} nodes",
                segment.job_kind().rank_count(),
                placement.nodes.len()
            ));
        }
        remote_nodes
    }

    fn write_locations(
        &self,
        segment: &Segment,
        placement: &Placement,
        local_node: NodeId,
    ) -> Option<Vec<Address>> {
        let (size, mut remote_nodes) = (segment.job_kind().rank_count(), Vec::new());
        if placement.nodes.len() > size.min(MAX_NODES) as usize {
            return None;
        }
        for (index, node_ranks) in (0..).zip(&placement.nodes) {
            let address = Address::from_bytes(&node_ranks.address).ok()?;
            let is_local = address.id().node == local_node;
            segment.set_node(index, &address);
            for rank in decode_ranks(&node_ranks.ranks, size)?.into_iter().flatten() {
                let location = if is_local {
                    RankLocation::Local(*self.local_slots.get(&rank)?)
                } else {
                    RankLocation::Remote(index)
                };
                segment.set_location(rank, location);
            }
            remote_nodes.extend((!is_local).then_some(address));
        }
        Some(remote_nodes)
    }

    pub(super) fn mark_preconnecting(&mut self) {
        self.is_preconnecting = true;
    }

    /// Releases the ranks that wait for the bootstrap.
    pub(super) fn start_job(&mut self, segment: &Segment) {
        segment.header().start(self.status.node_count);
        self.is_placed = true;
    }

    /// Writes a rank failure, a bootstrap failure and the end of the other nodes to `segment`,
    /// each once. Returns whether the segment changed.
    pub(super) fn write_outcomes(&self, segment: &Segment, job_name: &str) -> bool {
        let header = segment.header();
        let previous_change_count = header.change_count();
        if let Some(RankFailure { rank, loss_reason }) = self.get_first_failure()
            && header.first_failed_rank().is_none()
        {
            match loss_reason {
                Some(reason) => header.report_loss(EndpointNumber(*rank), reason),
                None => header.report_death(EndpointNumber(*rank)),
            }
        }
        if let Some(failure) = &self.status.failure {
            header.fail(&format!("{job_name:?}: {failure}"));
        }
        if self.status.others_ended && !header.others_ended() {
            header.report_others_ended();
        }
        header.change_count() != previous_change_count
    }

    /// The most severe problem, for status and the log.
    pub(crate) fn describe_problem(&self) -> Option<String> {
        let rank_failure =
            self.get_first_failure().map(|RankFailure { rank, loss_reason }| match loss_reason {
                Some(reason) => format!("rank {rank} cannot be reached: {reason}"),
                None => format!("rank {rank} died"),
            });
        self.status.failure.clone().or(rank_failure).or(self.report_error.clone())
    }
}
