//! The request table and its completion queue: every operation from its start until its result has
//! been collected.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::ids::{OperationId, QueuePosition, SendId, WindowId};
use super::pattern::Pattern;
use super::vectored::VectoredKey;
use crate::memory::{InFlightBuffer, RecvBuffer};
use crate::transport::PeerIndex;
use crate::{Error, Peer, Result, SendTag, Source, Status};

/// An operation that has just been started, and did not fail at once.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub enum Started {
    /// It is complete already.
    Done(Status),
    /// Collect it with [`take_result`](crate::raw::Driver::take_result), or have it
    /// [reported](crate::raw::Driver::report_completion).
    Pending(OperationId),
}

/// What a caller keeps in the request table with an operation, so that it needs no table of its own.
pub type UserData = [u64; 4];

/// An entry of the completion queue.
#[derive(Debug)]
pub struct Completion {
    /// The id that the operation had. It may be reused now.
    pub id: OperationId,
    /// What the caller passed to [`report_completion`](crate::raw::Driver::report_completion).
    pub user_data: UserData,
    /// The operation's result.
    pub result: Result<Status>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum RequestState {
    /// An unmatched receive, with its sequence number among those posted.
    Posted(Pattern, u64),
    /// An eager send in the peer's send queue.
    Queued(PeerIndex, QueuePosition),
    /// A send that waits for its receiver.
    Rendezvous(PeerIndex, SendId),
    /// An access that waits for a reply from a window's owner, or for that peer's failure.
    AwaitingReply(PeerIndex),
    /// One end of a vectored access.
    Vectored(VectoredKey),
    /// It cannot be cancelled any more.
    InProgress,
    Complete,
    Vacant,
}

/// Whom an incomplete request waits for.
pub(crate) enum AwaitedPeer {
    Sender(Source),
    Receiver(PeerIndex),
}

/// The directions in which an access to a window moves data. A fetching atomic may have both.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AccessKind {
    /// Whether its initiator receives bytes of the window.
    pub is_read: bool,
    /// Whether it may change the window.
    pub is_write: bool,
}

impl AccessKind {
    pub(super) const GET: Self = Self { is_read: true, is_write: false };
    pub(super) const PUT: Self = Self { is_read: false, is_write: true };
}

/// Where a request's result goes.
pub(crate) enum CompletionTarget {
    /// It stays in the table until it is taken.
    Table,
    /// The completion queue.
    Queue,
    /// It stays in the table, and this key is added to the notifications.
    Notification(usize),
    /// Nowhere; the buffer is dropped.
    Detached(#[expect(dead_code, reason = "it is kept only to be dropped")] Box<dyn Send>),
    /// It completes one part of another request.
    Parent(OperationId),
    /// Like `Parent`, but on success the part continues with a message to the request's peer.
    ParentAfterMessage(Box<(OperationId, SendTag)>),
    /// It served an access to a window, whose revocation may be waiting for it.
    Window(WindowId, AccessKind),
}

/// What a completion leaves for another component to do.
pub(super) enum CompletionAction {
    /// Send an empty message as a part of this request.
    SendNotification(OperationId, SendTag),
    /// An access has ended. Its kind is present if it succeeded.
    ReleaseWindow(WindowId, Option<AccessKind>),
}

struct RequestEntry {
    state: RequestState,
    target: CompletionTarget,
    /// What it reports if it succeeds.
    status: Status,
    buffer: RecvBuffer,
    user_data: UserData,
    /// Its incomplete parts, less one. Parts are transfers, messages and other requests.
    extra_part_count: u32,
    /// The first error of any part.
    error: Option<Box<Error>>,
}

#[derive(Default)]
pub(crate) struct RequestTable {
    /// Entries are changed in place, field by field. Moving a whole one stalls on the stores that
    /// have just built it.
    entries: Vec<RequestEntry>,
    vacant_ids: Vec<OperationId>,
    pending_count: usize,
    /// Wraps.
    completed_count: u32,
    completion_queue: VecDeque<OperationId>,
    notifications: VecDeque<usize>,
    actions: VecDeque<CompletionAction>,
    /// The buffers of the receives for a message of any length. Each is empty until its match.
    unsized_buffers: FxHashMap<OperationId, Vec<u8>>,
}

impl RequestTable {
    /// Adds a request with one incomplete part.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        state: RequestState,
        status: Status,
        buffer: RecvBuffer,
    ) -> OperationId {
        self.pending_count += 1;
        let id = self.vacant_ids.pop().unwrap_or_else(|| self.grow_table());
        let entry = self.get_entry_mut(id);
        (entry.state, entry.status, entry.buffer) = (state, status, buffer);
        id
    }

    /// Adds a request that is in progress, and has no receive buffer.
    pub(super) fn insert_in_progress(&mut self, status: Status) -> OperationId {
        self.insert(RequestState::InProgress, status, RecvBuffer::EMPTY)
    }

    #[cold]
    fn grow_table(&mut self) -> OperationId {
        self.entries.push(RequestEntry {
            state: RequestState::Vacant,
            target: CompletionTarget::Table,
            status: Status::default(),
            buffer: RecvBuffer::EMPTY,
            user_data: UserData::default(),
            extra_part_count: 0,
            error: None,
        });
        OperationId(self.entries.len() as u32 - 1)
    }

    #[inline(always)]
    fn get_entry_mut(&mut self, id: OperationId) -> &mut RequestEntry {
        &mut self.entries[id.0 as usize]
    }

    pub(crate) fn capacity(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn pending_count(&self) -> usize {
        self.pending_count
    }

    #[inline]
    pub(crate) fn completed_count(&self) -> u32 {
        self.completed_count
    }

    #[inline]
    pub(super) fn get_state(&self, id: OperationId) -> RequestState {
        self.entries[id.0 as usize].state
    }

    pub(super) fn set_state(&mut self, id: OperationId, state: RequestState) {
        self.get_entry_mut(id).state = state;
    }

    pub(super) fn get_status_mut(&mut self, id: OperationId) -> &mut Status {
        &mut self.get_entry_mut(id).status
    }

    #[inline(always)]
    pub(super) fn get_buffer(&self, id: OperationId) -> RecvBuffer {
        self.entries[id.0 as usize].buffer
    }

    /// Makes a receive allocate its buffer when it matches.
    pub(crate) fn mark_unsized(&mut self, id: OperationId) {
        self.unsized_buffers.insert(id, Vec::new());
    }

    /// The buffer of a receive that has matched a message of `len` bytes. If it cannot be
    /// allocated, the receive is truncated.
    #[inline]
    pub(super) fn fit_buffer(&mut self, id: OperationId, len: usize) -> RecvBuffer {
        if len > self.get_buffer(id).len()
            && let Some(owner) = self.unsized_buffers.get_mut(&id)
            && owner.try_reserve_exact(len).is_ok()
        {
            owner.resize(len, 0);
            let (bytes, buffer) = InFlightBuffer::new_mut(std::mem::take(owner));
            *owner = bytes.into_inner();
            self.set_buffer(id, buffer);
        }
        self.get_buffer(id)
    }

    pub(crate) fn take_unsized_buffer(&mut self, id: OperationId) -> Option<Vec<u8>> {
        self.unsized_buffers.remove(&id)
    }

    pub(super) fn set_buffer(&mut self, id: OperationId, buffer: RecvBuffer) {
        self.get_entry_mut(id).buffer = buffer;
    }

    #[inline]
    pub(crate) fn is_complete(&self, id: OperationId) -> bool {
        matches!(self.entries[id.0 as usize].state, RequestState::Complete)
    }

    /// The source of a receive that has not matched.
    pub(crate) fn get_posted_source(&self, id: OperationId) -> Option<Source> {
        match self.get_state(id) {
            RequestState::Posted(pattern, _) => Some(pattern.source()),
            _ => None,
        }
    }

    /// The request with the id that `peer` sent, if it waits for a reply from `peer`.
    pub(super) fn find_awaiting_reply(&self, wire_id: u64, peer: PeerIndex) -> Option<OperationId> {
        let state = self.entries.get(wire_id as usize)?.state;
        matches!(state, RequestState::AwaitingReply(awaited) if awaited == peer)
            .then_some(OperationId(wire_id as u32))
    }

    pub(super) fn list_by_state(
        &self,
        predicate: impl Fn(RequestState) -> bool,
    ) -> Vec<OperationId> {
        let ids = (0..self.entries.len() as u32).map(OperationId);
        ids.filter(|&id| predicate(self.get_state(id))).collect()
    }

    /// The requests that move the ranges of the put or get `access`, each with its parent. One that
    /// repeats a vectored access has parts of its own.
    pub(super) fn list_parts(&self, access: OperationId) -> Vec<(OperationId, OperationId)> {
        let get_parent = |id: &OperationId| match &self.entries[id.0 as usize].target {
            CompletionTarget::Parent(parent) => Some(*parent),
            CompletionTarget::ParentAfterMessage(link) => Some(link.0),
            _ => None,
        };
        let is_access = |id| std::iter::successors(Some(id), get_parent).any(|id| id == access);
        let get_part = |(index, entry): (u32, &RequestEntry)| match entry.target {
            CompletionTarget::Parent(parent) if is_access(parent) => {
                Some((OperationId(index), parent))
            }
            _ => None,
        };
        (0..).zip(&self.entries).filter_map(get_part).collect()
    }

    /// The other endpoint of a request that has matched, or is no receive.
    pub(crate) fn get_peer(&self, id: OperationId) -> Peer {
        self.entries[id.0 as usize].status.source
    }

    /// The requests that serve accesses to windows.
    pub(super) fn list_window_users(&self) -> Vec<(OperationId, WindowId)> {
        let get_user = |(index, entry): (u32, &RequestEntry)| match entry.target {
            CompletionTarget::Window(window, _) => Some((OperationId(index), window)),
            _ => None,
        };
        (0..).zip(&self.entries).filter_map(get_user).collect()
    }

    /// The peer of each request that waits for one.
    pub(crate) fn iterate_awaited_peers(&self) -> impl Iterator<Item = AwaitedPeer> {
        let count = if self.pending_count == 0 { 0 } else { self.entries.len() as u32 };
        let ids = (0..count).map(OperationId);
        ids.filter_map(|id| match self.get_state(id) {
            RequestState::Posted(pattern, _) => Some(AwaitedPeer::Sender(pattern.source())),
            RequestState::Queued(peer, _)
            | RequestState::Rendezvous(peer, _)
            | RequestState::Vectored(VectoredKey { peer, .. })
            | RequestState::AwaitingReply(peer) => Some(AwaitedPeer::Receiver(peer)),
            _ => None,
        })
    }

    /// Makes the request need one more call of [`complete_part`](Self::complete_part).
    pub(super) fn add_part(&mut self, id: OperationId) {
        self.get_entry_mut(id).extra_part_count += 1;
    }

    /// Completes one part. With its last part the request completes, with the first error if any.
    pub(super) fn complete_part(&mut self, id: OperationId, result: Result<()>) {
        let entry = self.get_entry_mut(id);
        if let Err(error) = result {
            entry.error.get_or_insert_with(|| Box::new(error));
        }
        if entry.extra_part_count > 0 {
            entry.extra_part_count -= 1;
            entry.state = RequestState::InProgress;
        } else {
            self.complete(id);
        }
    }

    /// Makes the operation that has just `started` complete one part of `parent`.
    pub(super) fn link_part(&mut self, parent: OperationId, started: Result<Started>) {
        match started {
            Ok(Started::Pending(child)) => self.set_target(child, CompletionTarget::Parent(parent)),
            completed => self.complete_part(parent, completed.map(drop)),
        }
    }

    /// Completes a request that has a single part, with `status`.
    #[inline(always)]
    pub(super) fn complete_with_status(&mut self, id: OperationId, status: Status) {
        self.get_entry_mut(id).status = status;
        self.complete(id);
    }

    #[inline(always)]
    fn complete(&mut self, id: OperationId) {
        self.get_entry_mut(id).state = RequestState::Complete;
        self.pending_count -= 1;
        self.completed_count = self.completed_count.wrapping_add(1);
        self.deliver_result(id);
    }

    #[inline(always)]
    pub(crate) fn set_target(&mut self, id: OperationId, target: CompletionTarget) {
        self.get_entry_mut(id).target = target;
        if self.is_complete(id) {
            self.deliver_result(id);
        }
    }

    #[inline(always)]
    pub(crate) fn report_completion(&mut self, id: OperationId, user_data: UserData) {
        self.get_entry_mut(id).user_data = user_data;
        self.set_target(id, CompletionTarget::Queue);
    }

    /// The requests that are in the completion queue, or will be.
    pub(crate) fn iterate_reported_operations(
        &self,
    ) -> impl Iterator<Item = (OperationId, UserData)> {
        let entries = (0..).map(OperationId).zip(&self.entries);
        entries
            .filter(|(_, entry)| matches!(entry.target, CompletionTarget::Queue))
            .map(|(id, entry)| (id, entry.user_data))
    }

    #[inline(always)]
    fn deliver_result(&mut self, id: OperationId) {
        match self.entries[id.0 as usize].target {
            CompletionTarget::Table => {}
            CompletionTarget::Queue => self.completion_queue.push_back(id),
            _ => self.deliver_internal_result(id),
        }
    }

    #[inline(never)]
    fn deliver_internal_result(&mut self, id: OperationId) {
        let target = std::mem::replace(&mut self.get_entry_mut(id).target, CompletionTarget::Table);
        if let CompletionTarget::Notification(key) = target {
            return self.notifications.push_back(key);
        }
        let result = self.take_result(id).expect("the request is complete").map(drop);
        match target {
            CompletionTarget::Parent(parent) => self.complete_part(parent, result),
            CompletionTarget::ParentAfterMessage(link) => match result {
                Ok(()) => {
                    self.actions.push_back(CompletionAction::SendNotification(link.0, link.1))
                }
                error => self.complete_part(link.0, error),
            },
            CompletionTarget::Window(window, kind) => {
                let kind = result.is_ok().then_some(kind);
                self.actions.push_back(CompletionAction::ReleaseWindow(window, kind));
            }
            _ => {}
        }
    }

    /// Removes a complete request, and returns its result.
    #[inline(always)]
    pub(crate) fn take_result(&mut self, id: OperationId) -> Option<Result<Status>> {
        if !self.is_complete(id) {
            return None;
        }
        self.vacant_ids.push(id);
        let entry = self.get_entry_mut(id);
        entry.state = RequestState::Vacant;
        if entry.error.is_none() {
            return Some(Ok(entry.status));
        }
        entry.error.take().map(|error| Err(*error))
    }

    /// What the caller is told of a request that it has just started.
    #[inline]
    pub(super) fn take_if_complete(&mut self, id: OperationId) -> Result<Started> {
        self.take_result(id).map_or(Ok(Started::Pending(id)), |result| result.map(Started::Done))
    }

    #[inline(always)]
    pub(crate) fn pop_completion(&mut self) -> Option<Completion> {
        let id = self.completion_queue.pop_front()?;
        let entry = self.get_entry_mut(id);
        entry.target = CompletionTarget::Table;
        let user_data = entry.user_data;
        Some(Completion {
            id,
            user_data,
            result: self.take_result(id).expect("the request is complete"),
        })
    }

    pub(crate) fn pop_notification(&mut self) -> Option<usize> {
        self.notifications.pop_front()
    }

    #[inline]
    pub(super) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    pub(super) fn pop_action(&mut self) -> Option<CompletionAction> {
        self.actions.pop_front()
    }

    /// Fails the requests that wait for a reply from `peer`.
    pub(super) fn fail_peer(&mut self, peer: PeerIndex, error: &Error) {
        let is_awaiting =
            |state| matches!(state, RequestState::AwaitingReply(awaited) if awaited == peer);
        for id in self.list_by_state(is_awaiting) {
            self.complete_part(id, Err(error.clone()));
        }
    }
}
