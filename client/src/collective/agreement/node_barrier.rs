//! Agreement through the shared-memory node barrier, for groups that contain all local ranks.
//!
//! In a single-node group the last rank to arrive combines the contributions. Otherwise the node
//! leader does, because it must reduce with the other leaders before it publishes the result.

use std::future::poll_fn;

use trunkline_proto::shm::{BarrierSlot, ContributionHeader, prefetch};

use super::contribution::{Contribution, ContributionBuffer};
use super::tree::Tree;
use crate::borrowed::with_driver;
use crate::collective::operator::ByteOperator;
use crate::collective::topology::layout::GroupLayout;
use crate::collective::topology::subgroup::CollectiveTag;
use crate::driver::BarrierWait;
use crate::{Peer, Result};

/// The rank that combines the contributions.
pub(crate) enum Combiner {
    LastArrival,
    /// The node leader. The tree of leaders is `Some` on the leader itself.
    Leader(Option<Tree>),
}

impl Combiner {
    /// Like [`Tree::reduce`]. Returns false without side effects if a local rank has exited. All
    /// local ranks then fall back to the tree, which propagates the error to the whole group.
    pub(crate) async fn reduce(
        &self,
        group: &GroupLayout,
        tag: CollectiveTag,
        contribution: &mut Contribution,
        data: &mut [u8],
        operator: &dyn ByteOperator,
    ) -> Result<bool> {
        let count = group.local_count() as u32;
        let (error_code, bytes) = contribution.get_encoded_bytes();
        let header = ContributionHeader { group: tag.0, error_code };
        let Some(is_last) = with_driver(|driver| driver.arrive_at_barrier(count, header, bytes))
        else {
            return Ok(false);
        };
        let is_combiner = match self {
            Self::LastArrival => is_last,
            Self::Leader(tree) => tree.is_some(),
        };
        if is_last && !is_combiner {
            group
                .segment
                .member(group.get_slot(group.get_local_subgroup().get_peer(0)))
                .wake_flag
                .wake();
        }
        let condition =
            if is_combiner { BarrierWait::Arrivals(count) } else { BarrierWait::Result };
        if !poll_fn(|_| with_driver(|driver| driver.poll_barrier(condition))).await? {
            return Ok(false);
        }
        if !is_combiner {
            let (slot, mut scratch) = (group.segment.barrier().result(), ContributionBuffer::new());
            if let Some(result) = read_slot(contribution, Peer::default(), tag, slot, &mut scratch)
            {
                data.copy_from_slice(result);
            }
            return Ok(true);
        }
        combine_slots(group, tag, contribution, data, operator);
        if let Self::Leader(Some(leaders)) = self {
            let result = leaders.reduce(tag, contribution, data, operator).await;
            // If this leader has dropped out, peers observe its exit instead of a result.
            with_driver(|driver| driver.check_usable())?;
            contribution.record_result(result);
        }
        let (error_code, bytes) = contribution.get_encoded_bytes();
        with_driver(|driver| {
            driver.publish_barrier_result(ContributionHeader { error_code, ..header }, bytes)
        });
        Ok(true)
    }
}

/// Combines in rank order, so that the result does not depend on the arrival order.
fn combine_slots(
    group: &GroupLayout,
    tag: CollectiveTag,
    contribution: &mut Contribution,
    data: &mut [u8],
    operator: &dyn ByteOperator,
) {
    let (locals, mut scratch) = (group.get_local_subgroup(), ContributionBuffer::new());
    group
        .segment
        .barrier_headers()
        .iter()
        .take(locals.count)
        .for_each(|header| prefetch::for_reading(header));
    for index in 0..locals.count {
        let peer = locals.get_peer(index);
        match read_slot(
            contribution,
            peer,
            tag,
            group.segment.barrier_slot(group.get_slot(peer)),
            &mut scratch,
        ) {
            Some(part) if index == 0 => data.copy_from_slice(part),
            Some(part) => operator.combine(data, None, part),
            None => {}
        }
    }
    contribution.data_mut().copy_from_slice(data);
}

#[inline]
fn read_slot<'a>(
    contribution: &mut Contribution,
    from: Peer,
    tag: CollectiveTag,
    slot: BarrierSlot<'_>,
    scratch: &'a mut ContributionBuffer,
) -> Option<&'a [u8]> {
    let (header, bytes) = slot.read();
    if header.group != tag.0 && header.error_code.is_none() {
        contribution.record_mismatch(from, &"a collective of another group");
    }
    scratch.resize(bytes.len(), 0);
    bytes.read(0, scratch);
    contribution.decode_received_contribution(from, header.error_code, scratch)
}
