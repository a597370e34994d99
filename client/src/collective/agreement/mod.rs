//! The agreement phase, with which every collective starts. It checks that all ranks made the same
//! call and reduces inline data, through the node barrier if possible and otherwise over a tree.

pub(super) mod contribution;
mod error_codec;
mod node_barrier;
pub(crate) mod signature;
mod tree;

use self::contribution::{Contribution, SIGNATURE_BYTES};
use self::node_barrier::Combiner;
use self::signature::CallSignature;
use self::tree::{MAX_ROOTS, Tree};
use crate::borrowed::with_driver;
use crate::collective::operator::{ByteOperator, MERGE_OPERATOR};
use crate::collective::topology::layout::GroupLayout;
use crate::collective::topology::subgroup::CollectiveTag;
use crate::{Error, Result};

/// The maximum size of data that is reduced within the agreement phase.
pub(crate) const MAX_INLINE_BYTES: usize = 4096;
const _: () =
    assert!(SIGNATURE_BYTES + MAX_INLINE_BYTES <= trunkline_proto::shm::MAX_CONTRIBUTION_BYTES);

/// One rank's precomputed role in the agreement among a set of ranks.
pub(crate) struct Agreement {
    combiner: Option<Combiner>,
    tree: Tree,
}

impl Agreement {
    /// For all members of `group`.
    pub(crate) fn for_group(group: &GroupLayout) -> Self {
        if group.node_count() == 1 {
            return Self::for_node(group);
        }
        let combiner = || Combiner::Leader(group.get_leader_subgroup().map(Tree::for_leaders));
        Self {
            combiner: Self::uses_node_barrier(group).then(combiner),
            tree: Tree::for_group(group),
        }
    }

    /// For the members of `group` on this node.
    pub(crate) fn for_node(group: &GroupLayout) -> Self {
        let combiner = Self::uses_node_barrier(group).then_some(Combiner::LastArrival);
        Self { combiner, tree: Tree::for_node(group.get_local_subgroup()) }
    }

    /// For up to `MAX_ROOTS` ranks, a direct exchange of messages is faster.
    fn uses_node_barrier(group: &GroupLayout) -> bool {
        group.has_whole_node && group.local_count() > MAX_ROOTS
    }

    /// Reduces `data` in place over all ranks. An error in any contribution fails all ranks.
    #[inline]
    pub(crate) async fn run(
        &self,
        group: &GroupLayout,
        tag: CollectiveTag,
        mut contribution: Contribution,
        data: &mut [u8],
        operator: &dyn ByteOperator,
    ) -> Result<()> {
        let used_barrier = match &self.combiner {
            Some(combiner) => {
                combiner.reduce(group, tag, &mut contribution, data, operator).await?
            }
            None => false,
        };
        if !used_barrier {
            self.tree.reduce(tag, &mut contribution, data, operator).await?;
        }
        contribution.into_result()
    }
}

/// A group's layout with its precomputed agreement.
pub(crate) struct Communicator {
    layout: GroupLayout,
    agreement: Agreement,
}

impl std::ops::Deref for Communicator {
    type Target = GroupLayout;

    #[inline]
    fn deref(&self) -> &GroupLayout {
        &self.layout
    }
}

impl Communicator {
    pub(crate) fn new(layout: GroupLayout) -> Self {
        Self { agreement: Agreement::for_group(&layout), layout }
    }

    /// Like [`agree_on_call`](Self::agree_on_call), but a trusted group does not communicate. It is
    /// for collectives whose data phase synchronizes all ranks.
    pub(crate) async fn check_call(
        &self,
        call: CallSignature,
        validation: Result<(), String>,
    ) -> Result<()> {
        if self.is_trusted && validation.is_ok() {
            return with_driver(|driver| driver.check_usable().and_then(|()| driver.check_job()));
        }
        self.agree_on_call(call, validation).await
    }

    /// Runs the agreement over the group. `validation` is the result of this rank's argument
    /// checks.
    pub(crate) async fn agree_and_reduce(
        &self,
        call: CallSignature,
        validation: Result<(), String>,
        data: &mut [u8],
        operator: &dyn ByteOperator,
    ) -> Result<()> {
        with_driver(|driver| driver.check_usable().and_then(|()| driver.check_job()))?;
        let validation = validation.map_err(|reason| {
            Error::Invalid(format!(
                "{} on rank {}: {reason}",
                call.name(),
                self.get_peer(self.rank)
            ))
        });
        let contribution = Contribution::new(call, validation, data);
        let result =
            self.agreement.run(self, self.get_agreement_tag(), contribution, data, operator).await;
        result.map_err(|error| {
            with_driver(|driver| driver.find_root_failure(&error)).unwrap_or(error)
        })
    }

    /// Runs the agreement without inline data.
    pub(crate) fn agree_on_call(
        &self,
        call: CallSignature,
        validation: Result<(), String>,
    ) -> impl Future<Output = Result<()>> {
        self.agree_and_reduce(call, validation, &mut [], &MERGE_OPERATOR)
    }

    /// Returns a buffer of `len` bytes in which each rank has written its `part` at its `offset`.
    pub(crate) async fn agree_and_merge(
        &self,
        call: CallSignature,
        len: usize,
        offset: usize,
        part: &[u8],
    ) -> Result<Vec<u8>> {
        let mut merged_data = vec![0; len];
        merged_data[offset..][..part.len()].copy_from_slice(part);
        self.agree_and_reduce(call, Ok(()), &mut merged_data, &MERGE_OPERATOR)
            .await
            .map(|()| merged_data)
    }
}
