//! The work requests of this endpoint, from posting to completion.
//!
//! A request is kept until it completes, so that it can be replayed to a restarted service.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;
use trunkline_proto::ids::{FlowId, INITIAL_SEQUENCE, OperationId};
use trunkline_proto::limits::MAX_OPERATIONS;
use trunkline_proto::shm::{Command, OperationStatus, PackedTransfer, Transfer};

use crate::transport::interface::{Direction, WorkCompletion, WorkRequest};
use crate::transport::peer_map::PeerIndex;

struct IssuedWork {
    request: WorkRequest,
    /// Lets the target recognize a replayed atomic.
    serial: u32,
    /// The engines that have yet to report its completion.
    pending_engine_count: usize,
}

#[derive(Default)]
pub(super) struct WorkQueue {
    issued_work: Slab<IssuedWork>,
    /// Requests beyond what engines accept at a time.
    waiting_requests: VecDeque<WorkRequest>,
    /// For each peer with an atomic in flight, the atomics that follow it.
    queued_atomics: FxHashMap<PeerIndex, VecDeque<WorkRequest>>,
    completions: VecDeque<WorkCompletion>,
    issue_count: u32,
}

impl WorkQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.issued_work.is_empty()
            && self.waiting_requests.is_empty()
            && self.completions.is_empty()
    }

    #[inline]
    fn can_issue(&self) -> bool {
        !self.waiting_requests.is_empty() && self.issued_work.len() < MAX_OPERATIONS / 2
    }

    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        !self.completions.is_empty() || self.can_issue()
    }

    fn iterate_requests(&self) -> impl Iterator<Item = &WorkRequest> {
        let issued_work = self.issued_work.iter().map(|(_, work)| &work.request);
        let completed = self.completions.iter().map(|completion| &completion.request);
        issued_work.chain(&self.waiting_requests).chain(completed)
    }

    pub(super) fn has_work_for(&self, peer: PeerIndex) -> bool {
        self.iterate_requests().any(|request| request.peer() == Some(peer))
    }

    pub(super) fn has_region_work(&self, staging_offsets: &Range<u64>) -> bool {
        self.iterate_requests().any(|request| match request {
            WorkRequest::Transfer { local_offset, .. } => !staging_offsets.contains(local_offset),
            WorkRequest::Revoke { .. } => true,
            WorkRequest::Packed { .. }
            | WorkRequest::Atomic { .. }
            | WorkRequest::Deregister(_) => false,
        })
    }

    pub(super) fn push(&mut self, request: WorkRequest) {
        if let WorkRequest::Atomic { peer, .. } = request {
            match self.queued_atomics.get_mut(&peer) {
                Some(later) => return later.push_back(request),
                None => self.queued_atomics.insert(peer, VecDeque::new()),
            };
        }
        self.waiting_requests.push_back(request);
    }

    /// Assigns an id to the next waiting request, if engines accept another.
    pub(super) fn issue_next_request(&mut self) -> Option<OperationId> {
        let request = self.can_issue().then(|| self.waiting_requests.pop_front())??;
        let serial = INITIAL_SEQUENCE.wrapping_add(self.issue_count);
        self.issue_count = self.issue_count.wrapping_add(1);
        let index =
            self.issued_work.insert(IssuedWork { request, serial, pending_engine_count: 1 });
        Some(OperationId(index as u32))
    }

    pub(super) fn list_issued_operations(&self) -> Vec<OperationId> {
        self.issued_work.iter().map(|(index, _)| OperationId(index as u32)).collect()
    }

    pub(super) fn get_peer(&self, operation: OperationId) -> Option<PeerIndex> {
        self.issued_work[operation.0 as usize].request.peer()
    }

    /// The command for a request, which completes when `engine_count` engines have reported.
    pub(super) fn prepare_command(
        &mut self,
        operation: OperationId,
        engine_count: usize,
        repeated: bool,
    ) -> Command {
        let work = &mut self.issued_work[operation.0 as usize];
        work.pending_engine_count = engine_count;
        match work.request {
            WorkRequest::Transfer { peer, direction, local_offset, remote, len, .. } => {
                let flow = FlowId(peer.0);
                let transfer = Transfer { operation, flow, local: local_offset, remote, len };
                match direction {
                    Direction::Read => Command::Pull(transfer),
                    Direction::Write => Command::Push(transfer),
                }
            }
            WorkRequest::Packed {
                peer,
                direction,
                local_offset: local,
                window,
                range_count,
                len,
                ..
            } => {
                let (flow, is_write) = (FlowId(peer.0), direction == Direction::Write);
                Command::Packed(PackedTransfer {
                    operation,
                    flow,
                    local,
                    window,
                    range_count,
                    len,
                    is_write,
                })
            }
            WorkRequest::Atomic { peer, remote, atomic, .. } => {
                let (flow, serial) = (FlowId(peer.0), work.serial);
                Command::Atomic { operation, flow, remote, atomic, serial, repeated }
            }
            WorkRequest::Revoke { key, .. } => Command::Revoke { operation, window: key },
            WorkRequest::Deregister(Range { start, end }) => {
                Command::Release { operation, offset: start, len: end - start }
            }
        }
    }

    /// Records one engine's report.
    pub(super) fn record_report(
        &mut self,
        operation: OperationId,
        status: OperationStatus,
        value: u64,
    ) {
        let Some(work) = self.issued_work.get_mut(operation.0 as usize) else { return };
        work.pending_engine_count -= 1;
        if work.pending_engine_count == 0 {
            self.complete(operation, status, value);
        }
    }

    pub(super) fn complete(&mut self, operation: OperationId, status: OperationStatus, value: u64) {
        let request = self.issued_work.remove(operation.0 as usize).request;
        if let WorkRequest::Atomic { peer, .. } = request {
            match self.queued_atomics.get_mut(&peer).and_then(VecDeque::pop_front) {
                Some(next) => self.waiting_requests.push_back(next),
                None => drop(self.queued_atomics.remove(&peer)),
            }
        }
        self.completions.push_back(WorkCompletion { request, status, value });
    }

    pub(super) fn pop_completion(&mut self) -> Option<WorkCompletion> {
        self.completions.pop_front()
    }
}
