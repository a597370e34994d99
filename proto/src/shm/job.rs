//! The job state that a service publishes to all of the job's endpoints on its node.
//!
//! Each change counts in [`JobHeader::change_count`], after which the service wakes every member.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use zerocopy::FromBytes;

use super::entry::{join_halves, split_halves};
use super::{ByteArray, ReadyBitmap, SharedCpu};
use crate::ids::{EndpointNumber, Slot};
use crate::limits::MAX_ENGINES;

const REASON_BYTES: usize = 2048;
const BOOTSTRAPPING: u32 = 0;
const RUNNING: u32 = 1;
const FAILED: u32 = 2;

/// The state of a ranked job's bootstrap. An open job is always running.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    /// Ranks are missing.
    Bootstrapping,
    /// The placement is in the segment.
    Running,
    /// It will never run, for this reason.
    Failed(String),
}

/// Where a rank is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RankLocation {
    /// On this node.
    Local(Slot),
    /// On the node with this index in the segment's table of nodes.
    Remote(u32),
}

impl RankLocation {
    const LOCAL: u32 = 1 << 31;

    pub(super) fn pack(self) -> u32 {
        match self {
            Self::Local(slot) => Self::LOCAL | slot.0,
            Self::Remote(node) => node,
        }
    }

    pub(super) fn unpack(word: u32) -> Self {
        if word & Self::LOCAL == 0 {
            Self::Remote(word)
        } else {
            Self::Local(Slot(word & !Self::LOCAL))
        }
    }
}

/// The start of a segment.
#[derive(FromBytes)]
#[repr(C)]
pub struct JobHeader {
    change_count: AtomicU32,
    phase: AtomicU32,
    node_count: AtomicU32,
    member_count: AtomicU32,
    /// One more than the first rank that died or was lost, on any node.
    first_failed_rank: AtomicU32,
    is_first_failure_a_loss: AtomicU32,
    others_ended: AtomicU32,
    /// The slot of the liveness monitor, and above it the time of its last renewal in milliseconds.
    liveness_monitor: AtomicU64,
    reason_len: AtomicU32,
    reason: ByteArray<REASON_BYTES>,
    /// The CPUs on which any member may run. Members add their own.
    pub cpus: [AtomicU64; 16],
    /// One more than the highest slot that the service has given out.
    pub slots_used: AtomicU32,
    /// One for each engine.
    pub ready_bitmaps: [ReadyBitmap; MAX_ENGINES],
    /// One for each engine.
    pub shared_cpus: [SharedCpu; MAX_ENGINES],
    is_evicted: AtomicU64,
    /// Zero. Later features take their fields from here, so that the layout stays.
    reserved: [AtomicU64; 31],
}

impl JobHeader {
    /// A counter that increases whenever the header changes, or a member has ended.
    #[inline]
    pub fn change_count(&self) -> u32 {
        // Pairs with the addition in `record_change`.
        self.change_count.load(Acquire)
    }

    /// Tells members to reread the header and each other's liveness.
    pub fn record_change(&self) {
        self.change_count.fetch_add(1, Release);
    }

    /// Starts the job, whose placement has been written and names `node_count` nodes.
    pub fn start(&self, node_count: u32) {
        self.node_count.store(node_count, Relaxed);
        self.phase.store(RUNNING, Release);
        self.record_change();
    }

    /// Fails the bootstrap.
    pub fn fail(&self, reason: &str) {
        self.write_reason(reason);
        self.phase.store(FAILED, Release);
        self.record_change();
    }

    fn write_reason(&self, reason: &str) {
        let reason = &reason.as_bytes()[..reason.len().min(REASON_BYTES)];
        self.reason.write(0, reason);
        self.reason_len.store(reason.len() as u32, Relaxed);
    }

    fn read_reason(&self) -> String {
        let mut reason = vec![0; REASON_BYTES.min(self.reason_len.load(Relaxed) as usize)];
        self.reason.read(0, &mut reason);
        String::from_utf8_lossy(&reason).into()
    }

    /// The state of the bootstrap.
    pub fn phase(&self) -> Phase {
        // Pairs with the stores in `start` and `fail`.
        match self.phase.load(Acquire) {
            BOOTSTRAPPING => Phase::Bootstrapping,
            RUNNING => Phase::Running,
            _ => Phase::Failed(self.read_reason()),
        }
    }

    /// Announces that the service is about to end every member, while their processes continue.
    pub fn mark_evicted(&self) {
        self.is_evicted.store(1, Relaxed);
    }

    /// True in a caller that has seen a member's ending by eviction, as [`Member::liveness`]
    /// acquires that.
    ///
    /// [`Member::liveness`]: super::Member::liveness
    pub fn is_evicted(&self) -> bool {
        self.is_evicted.load(Relaxed) != 0
    }

    /// The nodes of a running ranked job, this one included.
    pub fn node_count(&self) -> u32 {
        self.node_count.load(Relaxed)
    }

    /// Records how many endpoints the job has on this node now.
    pub fn set_member_count(&self, count: u32) {
        self.member_count.store(count, Relaxed);
    }

    /// How many endpoints the job has on this node now.
    pub fn member_count(&self) -> u32 {
        self.member_count.load(Relaxed)
    }

    /// Makes the sleeper in `slot` the one that checks the service's liveness, unless another has
    /// renewed that role within `timeout`. A race leaves two for a while, which does no harm.
    pub fn claim_liveness_monitor(&self, slot: Slot, now: Duration, timeout: Duration) -> bool {
        let ((monitor, renewed_at), now) =
            (split_halves(self.liveness_monitor.load(Relaxed)), now.as_millis() as u32);
        let is_monitor =
            monitor == slot.0 || now.wrapping_sub(renewed_at) > timeout.as_millis() as u32;
        if is_monitor {
            self.liveness_monitor.store(join_halves(slot.0, now), Relaxed);
        }
        is_monitor
    }

    /// Records that a rank, on any node, died or was lost with its node. Only the first report is
    /// kept.
    pub fn report_death(&self, rank: EndpointNumber) {
        let _ =
            self.first_failed_rank.compare_exchange(0, rank.0.wrapping_add(1), Release, Relaxed);
        self.record_change();
    }

    /// For the service: records that `rank` cannot be reached, for `reason`, and may be alive. It
    /// has no effect after another death or loss, or in a job that failed to start.
    pub fn report_loss(&self, rank: EndpointNumber, reason: &str) {
        if self.first_failed_rank().is_none() && self.phase.load(Relaxed) != FAILED {
            self.write_reason(reason);
            self.is_first_failure_a_loss.store(1, Relaxed);
            self.report_death(rank);
        }
    }

    /// Why [`first_failed_rank`](Self::first_failed_rank) cannot be reached, if it was lost and did
    /// not die.
    pub fn get_loss_reason(&self) -> Option<String> {
        (self.is_first_failure_a_loss.load(Relaxed) != 0).then(|| self.read_reason())
    }

    /// The first rank that died or was lost.
    pub fn first_failed_rank(&self) -> Option<EndpointNumber> {
        // Pairs with the exchange in `report_death`.
        self.first_failed_rank.load(Acquire).checked_sub(1).map(EndpointNumber)
    }

    /// Records that every rank on other nodes has ended, and that all they sent has arrived.
    pub fn report_others_ended(&self) {
        self.others_ended.store(1, Release);
        self.record_change();
    }

    /// Whether every rank on other nodes has ended.
    pub fn others_ended(&self) -> bool {
        self.node_count() == 1 || self.others_ended.load(Acquire) != 0
    }
}
