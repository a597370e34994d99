//! An endpoint's state in the shared-memory node barrier.
//!
//! The loom model of the barrier in `trunkline_proto` assumes the order of the calls here.

use std::sync::Arc;

use trunkline_proto::ids::{EndpointNumber, Slot};
use trunkline_proto::shm::{ContributionHeader, Segment};

use crate::session::Session;

/// What a rank that has arrived waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BarrierWait {
    /// The arrival of this many ranks.
    Arrivals(u32),
    Result,
}

pub(super) struct NodeBarrier {
    segment: Arc<Segment>,
    slot: Slot,
    /// The latest round at which this rank has arrived.
    round: u32,
    /// `Some` until a progress step finds the condition satisfied.
    current_wait: Option<BarrierWait>,
    /// The job header's change count when all local ranks were last seen active.
    checked_change_count: Option<u32>,
    /// Set once a rank has exited without arriving, after which no round can complete.
    is_disabled: bool,
}

impl NodeBarrier {
    pub(super) fn new(session: &Session) -> Self {
        let (segment, slot) = (session.segment().clone(), session.slot());
        Self {
            segment,
            slot,
            round: 0,
            current_wait: None,
            checked_change_count: None,
            is_disabled: false,
        }
    }

    pub(super) fn round(&self) -> u32 {
        self.round
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.current_wait.is_some()
    }

    /// Returns whether this rank is the last of `count`, or `None` if the barrier is disabled.
    #[inline]
    pub(super) fn arrive(
        &mut self,
        count: u32,
        header: ContributionHeader,
        contribution: &[u8],
    ) -> Option<bool> {
        if self.is_disabled {
            return None;
        }
        self.round = self.round.wrapping_add(1);
        self.segment.barrier_slot(self.slot).write(self.round, header, contribution);
        Some(self.segment.barrier().arrive(self.round, count))
    }

    /// Ends the current wait, and returns whether `condition` holds.
    #[inline]
    pub(super) fn test_condition(&mut self, condition: BarrierWait) -> bool {
        self.current_wait = None;
        self.is_satisfied(condition)
    }

    /// Starts to wait for `condition`. Returns false, on all ranks, if it can never hold.
    #[inline]
    pub(super) fn start_wait(&mut self, condition: BarrierWait) -> bool {
        if self.checked_change_count != Some(self.segment.header().change_count())
            && self.has_rank_exited()
        {
            self.is_disabled = true;
            return false;
        }
        self.current_wait = Some(condition);
        true
    }

    #[inline]
    pub(super) fn publish_result(&self, header: ContributionHeader, contribution: &[u8]) {
        let barrier = self.segment.barrier();
        barrier.result().write(self.round, header, contribution);
        if barrier.take_sleepers() {
            self.segment.used_members().iter().for_each(|member| member.wake_flag.wake_unfenced());
        }
    }

    /// Returns true once when the awaited condition becomes satisfied.
    #[inline]
    pub(super) fn take_progress(&mut self) -> bool {
        let is_satisfied = self.current_wait.is_some_and(|condition| self.is_satisfied(condition));
        if is_satisfied {
            self.current_wait = None;
        }
        is_satisfied
    }

    /// The rank that delays the current round: one that has not arrived, or else the leader.
    pub(super) fn find_straggler(&self) -> Option<EndpointNumber> {
        self.current_wait?;
        let is_late = |&(slot, _): &_| self.segment.barrier_slot(slot).round() != self.round;
        let straggler = self.segment.local_ranks().find(is_late).map(|(_, rank)| rank);
        straggler
            .or_else(|| self.segment.local_ranks().map(|(_, rank)| rank).min())
            .map(EndpointNumber)
    }

    pub(super) fn request_wakeup(&self) {
        if self.current_wait == Some(BarrierWait::Result) {
            self.segment.barrier().request_wakeup();
        }
    }

    #[inline]
    fn is_satisfied(&self, condition: BarrierWait) -> bool {
        let barrier = self.segment.barrier();
        match condition {
            BarrierWait::Arrivals(count) => barrier.is_complete(self.round, count),
            BarrierWait::Result => barrier.result().round() == self.round,
        }
    }

    /// Whether a local rank has exited without arriving at this round. Once true, it stays true.
    #[cold]
    fn has_rank_exited(&mut self) -> bool {
        let change_count = self.segment.header().change_count();
        let slots = self.segment.local_ranks().map(|(slot, _)| slot);
        let mut exited_slots =
            slots.filter(|&slot| self.segment.member(slot).get_active_endpoint().is_none());
        let Some(first) = exited_slots.next() else {
            self.checked_change_count = Some(change_count);
            return false;
        };
        let is_behind =
            |slot| self.segment.barrier_slot(slot).round().wrapping_add(1) == self.round;
        std::iter::once(first).chain(exited_slots).any(is_behind)
    }
}
