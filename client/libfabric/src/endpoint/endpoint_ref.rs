//! Tracks an endpoint's operations from their start to their CQ entries and counter updates.

use std::ops::{Deref, DerefMut};

use trunkline::raw::{Completion, OperationId, RecvBuffer, SendBuffer, Started, WindowAccess};
use trunkline::{Ending, Error, Peer, RecvTag, SendTag, Source, Status};

use super::Endpoint;
use super::completion::{CompletionAction, CompletionInfo, Sequence};
use super::operations::list_undirected_receives;
use super::recv_queue::UntaggedRecv;
use super::resources::Resources;
use crate::abi::*;
use crate::channel::{BACKLOG_NOTICES, REMOTE_CQ_DATA};
use crate::cq::CqError;
use crate::error::{ErrorCode, Result, is_orderly_close, require};
use crate::info::REMOTE_ACCESS;
use crate::mr::Region;
use crate::workarounds::open_mpi::{self, BacklogControl};

const POLLS_PER_DEPARTURE_CHECK: u8 = 16;

/// An endpoint, borrowed together with the objects that it is bound to.
pub struct EndpointRef<'a> {
    endpoint: &'a mut Endpoint,
    resources: &'a mut Resources,
}

impl Deref for EndpointRef<'_> {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        self.endpoint
    }
}

impl DerefMut for EndpointRef<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.endpoint
    }
}

impl<'a> EndpointRef<'a> {
    #[inline]
    pub fn new(endpoint: &'a mut Endpoint, resources: &'a mut Resources) -> Self {
        Self { endpoint, resources }
    }

    /// The peer at `fi_addr` in the AV. Its first use connects to it.
    #[inline]
    pub fn resolve_peer(&mut self, fi_addr: u64) -> Result<Peer> {
        match self.peers.get(fi_addr) {
            Some(peer) => Ok(peer),
            None => self.connect_peer(fi_addr),
        }
    }

    #[cold]
    fn connect_peer(&mut self, fi_addr: u64) -> Result<Peer> {
        let Endpoint { client, bindings, peers, is_enabled, .. } = &mut *self.endpoint;
        require(*is_enabled, FI_EOPBADSTATE)?;
        let address = self.resources.avs[bindings.get_av()?.0].get(fi_addr)?;
        let peer =
            client.driver().connect(&address).map_err(|error| client.report_error(&error))?;
        peers.insert(fi_addr, peer);
        open_mpi::resume_polling();
        Ok(peer)
    }

    /// Records an operation that was just started, or completes it if the driver already has.
    #[inline(always)]
    pub fn track_operation(
        &mut self,
        started: trunkline::Result<Started>,
        info: CompletionInfo,
        action: CompletionAction,
    ) {
        self.client.mark_progress();
        match started {
            Ok(Started::Pending(id)) => {
                let user_data = self.operations.record_start(id, info, action);
                self.driver().report_completion(id, user_data);
            }
            Ok(Started::Done(status)) => self.complete_operation(info, action, Ok(status)),
            Err(error) => self.complete_operation(info, action, Err(error)),
        }
    }

    /// [`track_operation`](Self::track_operation) for one that a later fence to `peer` waits for.
    #[inline(always)]
    pub fn track_transmit(
        &mut self,
        peer: Peer,
        started: trunkline::Result<Started>,
        info: CompletionInfo,
        action: CompletionAction,
    ) {
        if let (Ok(Started::Pending(id)), Some(fences)) = (&started, &mut self.fences) {
            fences.record_start(peer, *id);
        }
        self.track_operation(started, info, action);
    }

    /// Makes progress, and fails with `FI_EAGAIN`. This is for an inject that cannot start now. The
    /// application would regard a buffered one as done, and might never poll again.
    #[cold]
    pub fn request_retry(&mut self) -> Result<()> {
        self.make_progress();
        Err(ErrorCode(FI_EAGAIN))
    }

    /// Completes the operation that has `context` with `FI_ECANCELED`, unless it has matched.
    pub fn cancel_operation(&mut self, context: usize) -> Result<()> {
        require(context != 0, FI_ENOENT)?;
        self.drain_completions();
        self.client.mark_progress();
        if let Some(receive) = self.untagged_queue.remove_blocked_receive(context) {
            let release_flag = if receive.is_multi_recv { FI_MULTI_RECV } else { 0 };
            let info = CompletionInfo { flags: receive.info.flags | release_flag, ..receive.info };
            self.report_result(info, Err(Error::Cancelled));
        } else if let Some((info, action)) = self.operations.take_unmatchable_receive(context) {
            self.complete_operation(info, action, Err(Error::Cancelled));
        } else {
            let Endpoint { operations, client, .. } = &mut *self.endpoint;
            let id =
                operations.find_by_context(client.driver(), context).ok_or(ErrorCode(FI_ENOENT))?;
            client.driver().cancel(id);
        }
        self.drain_completions();
        Ok(())
    }

    #[inline]
    pub fn make_progress(&mut self) {
        self.was_polled = true;
        self.poll_count = self.poll_count.wrapping_add(1);
        // Open MPI polls its RMA endpoint twice per progress call, even if it creates no window.
        // Such an endpoint needs only a rare poll, to reattach to a service that has restarted.
        if self.poll_count != 0 && self.is_unused() {
            return;
        }
        if self.driver().poll() {
            self.client.mark_progress();
        }
        self.drain_completions();
        if self.poll_count.is_multiple_of(POLLS_PER_DEPARTURE_CHECK) {
            self.release_departed_peers();
            let control = self.backlog_control.as_mut();
            if let Some(senders) = control.and_then(BacklogControl::take_senders_to_resume) {
                senders.into_iter().for_each(|sender| self.send_backlog_notice(sender, false));
            }
        }
    }

    /// Handles the operations that the driver has completed, without polling it.
    #[inline]
    pub fn drain_completions(&mut self) {
        while let Some(Completion { id, user_data, result }) = self.driver().next_completion() {
            let (info, action) = self.operations.record_completion(id, user_data);
            self.client.mark_progress();
            if self.fences.is_none() {
                self.complete_operation(info, action, result);
            } else {
                self.complete_before_fence(id, info, action, result);
            }
        }
        while let Some(access) = self.driver().next_window_access() {
            self.count_remote_access(access);
        }
        self.start_ready_receives();
        if !self.receipts.is_empty() {
            self.drain_receipts();
        }
    }

    /// Handles all that a poll may have found, for a thread that is about to sleep.
    pub fn report_all_events(&mut self) {
        self.drain_completions();
        self.release_departed_peers();
    }

    /// Completes the operation `id`, and then starts those that have waited only for it.
    #[inline(never)]
    fn complete_before_fence(
        &mut self,
        id: OperationId,
        info: CompletionInfo,
        action: CompletionAction,
        result: trunkline::Result<Status>,
    ) {
        let peer = self.fences.as_mut().and_then(|fences| fences.record_completion(id));
        self.complete_operation(info, action, result);
        while let Some(start) =
            peer.and_then(|peer| self.fences.as_mut()?.pop_ready_operation(peer))
        {
            start(self);
        }
    }

    /// For an endpoint's counter a fetching atomic is a read. For an MR's it is also a write.
    #[inline(never)]
    fn count_remote_access(&mut self, WindowAccess { key, kind }: WindowAccess) {
        let direction = if kind.is_read { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        self.increment_counters(direction, false);
        let Resources { counters, region_counters, .. } = &mut *self.resources;
        let flags = direction | if kind.is_write { FI_REMOTE_WRITE } else { 0 };
        region_counters
            .select_counters(key, flags)
            .for_each(|id| counters[id.0].add_count(false, 1));
        self.client.mark_progress();
    }

    #[inline(never)]
    fn drain_receipts(&mut self) {
        let Endpoint { receipts, client, .. } = &mut *self.endpoint;
        for (info, result) in receipts.take_finished_sends(client.driver()) {
            self.client.mark_progress();
            self.report_result(info, result.map(|()| Status::default()));
        }
    }

    /// Must follow `drain_completions`, which fails the operations that involve a departed peer.
    #[cold]
    fn release_departed_peers(&mut self) {
        while let Some(departure) = self.driver().next_departure() {
            self.peers.record_departure(departure.peer);
            if let Some(control) = &mut self.backlog_control {
                control.remove_peer(departure.peer);
            }
            if departure.ending == Ending::Lost {
                self.fail_undirected_receive(Error::Gone(departure.into()));
            }
        }
        let Endpoint { peers, client, .. } = &mut *self.endpoint;
        if peers.is_reclaim_due() {
            peers.reclaim_departed_peers(client.driver());
            client.mark_progress();
            self.drain_completions();
        }
    }

    /// Fails one receive from any source with `error`, the loss of a peer. Completed sends to that
    /// peer may be lost, and no launcher notices, so a program whose receives name no peer would
    /// otherwise wait forever. Open MPI 5 ignores an error entry that has no context.
    #[cold]
    fn fail_undirected_receive(&mut self, error: Error) {
        self.client.report_error(&error);
        self.cancellation_error = Some(error);
        for id in list_undirected_receives(self.driver()) {
            // This has no effect on a receive that has matched.
            self.driver().cancel(id);
            self.drain_completions();
            if self.cancellation_error.is_none() {
                break;
            }
        }
        self.cancellation_error = None;
    }

    #[inline(always)]
    pub fn complete_operation(
        &mut self,
        info: CompletionInfo,
        action: CompletionAction,
        result: trunkline::Result<Status>,
    ) {
        match (&action, &result) {
            (CompletionAction::None, Ok(status)) => self.report_success(info, status),
            _ => self.run_completion_action(info, action, result),
        }
    }

    #[inline(never)]
    fn run_completion_action(
        &mut self,
        info: CompletionInfo,
        action: CompletionAction,
        result: trunkline::Result<Status>,
    ) {
        let result = result.map_err(|error| match error {
            Error::Cancelled => self.cancellation_error.take().unwrap_or(error),
            error => error,
        });
        match (action, &result) {
            // An MPI rank may finalize while a peer has a receive for it that it will cancel.
            (action, Err(error)) if info.is_directed && is_orderly_close(error) => {
                self.operations.add_unmatchable_receive(info, action);
            }
            (CompletionAction::AwaitDelivery(peer, receipt, _bounce), Ok(_)) => {
                self.receipts.push(peer, receipt, info)
            }
            (
                CompletionAction::ReleaseBounce(bounce),
                Ok(Status { len, .. }) | Err(Error::Truncated { capacity: len, .. }),
            ) => {
                bounce.scatter(*len);
                self.report_result(info, result);
            }
            (CompletionAction::RepostMultiRecv(sequence), _) => {
                self.complete_multi_recv(sequence, info, result)
            }
            (CompletionAction::ReportRemoteWrite, Ok(notification)) => {
                self.report_remote_write(notification);
                self.post_remote_write_receive();
            }
            (CompletionAction::HandleBacklogNotice, Ok(notice)) => {
                self.handle_backlog_notice(notice);
                self.post_backlog_notice_receive();
            }
            (
                CompletionAction::ReportRemoteWrite | CompletionAction::HandleBacklogNotice,
                Err(_),
            )
            | (CompletionAction::Discard, _) => {}
            (CompletionAction::FinishRevocation, _) => self.windows.finish_revocation(),
            _ => self.report_result(info, result),
        }
    }

    /// Starts the untagged receives that no earlier multi-receive buffer blocks.
    #[inline(always)]
    pub fn start_ready_receives(&mut self) {
        while self.untagged_queue.has_ready_receives() {
            self.start_next_receive();
        }
    }

    #[inline(never)]
    fn start_next_receive(&mut self) {
        let Some((sequence, receive, bounce)) = self.untagged_queue.pop_ready_receive() else {
            return;
        };
        let UntaggedRecv { source, tag, buffer, info, is_multi_recv } = receive;
        let action =
            if is_multi_recv { CompletionAction::RepostMultiRecv(sequence) } else { bounce.into() };
        let started = self.driver().start_recv(source, tag, buffer);
        let info = if is_multi_recv { info.with_buffer(buffer) } else { info };
        self.track_operation(started, info, action);
    }

    /// Reports one message in a multi-receive buffer, and reposts or releases that buffer.
    fn complete_multi_recv(
        &mut self,
        sequence: Sequence,
        mut info: CompletionInfo,
        result: trunkline::Result<Status>,
    ) {
        let received_bytes = result.as_ref().ok().map(|status| status.len);
        if !self.untagged_queue.advance_multi_recv(sequence, received_bytes) {
            (info.flags, info.reports_success) = (info.flags | FI_MULTI_RECV, true);
        }
        self.report_result(info, result);
    }

    /// Lets peers access `region` through this endpoint, if it has a remote access capability.
    pub fn expose_region(&mut self, key: u64, region: Region) {
        let Endpoint { windows, client, caps, .. } = &mut *self.endpoint;
        if *caps & REMOTE_ACCESS != 0 && windows.expose_region(client.driver(), key, region) {
            open_mpi::resume_polling();
            self.post_remote_write_receive();
        }
    }

    /// Returns false if the endpoint does not expose `key`.
    pub fn revoke_region(&mut self, key: u64) -> bool {
        let Endpoint { windows, client, .. } = &mut *self.endpoint;
        let Some(started) = windows.start_revocation(client.driver(), key) else { return false };
        self.track_operation(
            started,
            CompletionInfo::default(),
            CompletionAction::FinishRevocation,
        );
        true
    }

    /// Posts the receive for the next notification of a write with remote CQ data.
    fn post_remote_write_receive(&mut self) {
        let tag = RecvTag::ANY.channel(REMOTE_CQ_DATA);
        loop {
            match self.driver().start_recv(Source::Any, tag, RecvBuffer::EMPTY) {
                Ok(Started::Done(notification)) => self.report_remote_write(&notification),
                started => {
                    let action = CompletionAction::ReportRemoteWrite;
                    return self.track_operation(started, CompletionInfo::default(), action);
                }
            }
        }
    }

    /// The tag of `notification` is the length of the write.
    fn report_remote_write(&mut self, notification: &Status) {
        let info = CompletionInfo::new(0, FI_RMA | FI_REMOTE_WRITE, true);
        self.write_cq_entry(
            info,
            &Status { len: notification.tag as usize, tag: 0, ..*notification },
        );
    }

    pub fn start_backlog_control(&mut self) {
        self.backlog_control = Some(BacklogControl::new(self.driver().unexpected_limit()));
        self.post_backlog_notice_receive();
    }

    fn post_backlog_notice_receive(&mut self) {
        let tag = RecvTag::ANY.channel(BACKLOG_NOTICES);
        let started = self.driver().start_recv(Source::Any, tag, RecvBuffer::EMPTY);
        let action = CompletionAction::HandleBacklogNotice;
        self.track_operation(started, CompletionInfo::default(), action);
    }

    fn handle_backlog_notice(&mut self, notice: &Status) {
        if let Some(control) = &mut self.backlog_control {
            control.handle_notice(notice.source, notice.tag != 0);
        }
    }

    #[cold]
    fn send_backlog_notice(&mut self, peer: Peer, is_congested: bool) {
        let tag = SendTag::new(is_congested.into()).channel(BACKLOG_NOTICES);
        let started = self.driver().start_send(peer, tag, SendBuffer::EMPTY);
        self.track_operation(started, CompletionInfo::default(), CompletionAction::Discard);
    }

    fn report_result(&mut self, info: CompletionInfo, result: trunkline::Result<Status>) {
        let error = match result {
            Ok(status) => return self.report_success(info, &status),
            Err(error) => error,
        };
        let (status, overflow_bytes) = match error {
            Error::Truncated { status, capacity } => {
                open_mpi::explain_truncation(status.len, capacity);
                (Status { len: capacity, ..status }, status.len - capacity)
            }
            _ => (Status::default(), 0),
        };
        let (entry, code) = (info.build_entry(&status), self.client.report_error(&error));
        self.increment_counters(info.flags, true);
        self.write_cq_error(CqError { entry, code, overflow_bytes, text: error.to_string() });
    }

    #[inline(always)]
    fn report_success(&mut self, info: CompletionInfo, status: &Status) {
        self.increment_counters(info.flags, false);
        self.write_cq_entry(info, status);
        if let Some(control) = &mut self.backlog_control
            && info.flags & FI_RECV != 0
            && control.record_receive(status.source, status.len)
        {
            self.send_backlog_notice(status.source, true);
        }
    }

    #[inline(always)]
    pub fn write_cq_entry(&mut self, info: CompletionInfo, status: &Status) {
        if info.reports_success
            && let Some(cq) = self.bindings.select_cq(info.flags)
        {
            self.resources.cqs[cq.0].push(info.build_entry(status));
        }
    }

    pub fn write_cq_error(&mut self, error: CqError) {
        if let Some(cq) = self.bindings.select_cq(error.entry.flags) {
            self.resources.cqs[cq.0].push_error(error);
        }
    }

    #[inline]
    pub fn increment_counters(&mut self, completion_flags: u64, is_error: bool) {
        for id in self.endpoint.bindings.select_counters(completion_flags) {
            self.resources.counters[id.0].add_count(is_error, 1);
        }
    }
}
