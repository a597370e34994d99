//! What ends or interrupts communication: a peer's departure or disconnection, a restart of the
//! service, the endpoint's own failure, and its close.

use std::sync::Arc;
use std::time::Instant;

use trunkline_proto::address::{Address, Contact};
use trunkline_proto::ids::EndpointId;
use trunkline_proto::limits::READ_LEASE;
use trunkline_proto::shm::Ending;

use super::Driver;
use super::departures::Epoch;
use super::reconnect::{ReconnectReply, Reconnection};
use crate::memory::SendBuffer;
use crate::protocol::{CompletionTarget, ReconnectRequest, Started};
use crate::session::ServiceEvent;
use crate::transport::{PeerEnding, PeerIndex, PollBudget, Transport};
use crate::{Channel, Departure, Error, Peer, Result, SendTag, Source, clock};

impl Driver {
    /// The earliest departure from an open job that has not been collected. It concerns a peer that
    /// this endpoint has sent to, received from or waited for. This call makes no progress.
    pub fn next_departure(&mut self) -> Option<Departure> {
        self.departures.pop_unreported_departure()
    }

    pub(crate) fn has_departures(&self) -> bool {
        self.departures.has_unreported_departures()
    }

    pub(crate) fn get_epoch(&self) -> Epoch {
        self.departures.get_epoch(self.is_alone())
    }

    /// Fails with the death that has ended a ranked job as a whole.
    #[inline]
    pub fn check_job(&self) -> Result<()> {
        self.departures.check_job()
    }

    /// Whether every other rank has ended, and all of their messages have been read.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.departures.is_alone() && !self.has_queued_messages()
    }

    /// Finds the peers that have ended, and fails what depends on them after their last messages.
    #[cold]
    pub(super) fn check_departures(&mut self) {
        self.departures.start_check();
        if self.stack.failure().is_some() {
            // All peers have been failed, so their endings only need to be cleared.
            return drop(self.stack.transport_mut().collect_endings());
        }
        self.waiter.update_oversubscription();
        if let Some(failure) = self.stack.transport_mut().take_setup_failure() {
            return self.abort(failure);
        }
        let endings = self.stack.transport_mut().collect_endings();
        self.receive_queues.shm_mut().open_spare_inboxes();
        self.receive_queues.shm_mut().close_abandoned_rings(&mut self.stack);
        let job = self.departures.read_job_snapshot();
        if endings.is_empty() && job.failure.is_none() && !job.is_alone {
            return;
        }
        // A peer that had ended before this poll has nothing in the rings after it.
        self.receive_queues.poll(&mut self.stack, PollBudget::Unlimited);
        for PeerEnding { peer, ending, reason } in endings {
            let departure = Arc::new(self.stack.transport().build_departure(peer, ending, reason));
            self.fail_peer(peer, &departure, &Error::Gone(departure.clone()));
        }
        if let Some(death) = &job.failure {
            self.stack.fail_receives_from(Source::Any, &Error::Gone(death.clone()));
        }
        self.departures.apply_job_snapshot(job);
    }

    fn fail_peer(&mut self, peer: PeerIndex, departure: &Arc<Departure>, error: &Error) {
        if self.stack.transport().check_peer(peer).is_err() {
            return;
        }
        if self.stack.failure().is_none() {
            self.receive_queues.shm_mut().fail_peer(&mut self.stack, peer);
        }
        if self.stack.fail_peer(peer, departure, error) {
            self.departures.record_message_loss(error);
        }
        self.departures.record_departure(departure);
    }

    /// Drops all state of an open job's peer that has ended, with its messages that were never
    /// received. `peer` is invalid afterwards.
    pub fn forget_peer(&mut self, peer: Peer) -> Result<()> {
        let index = self.stack.transport_mut().resolve_peer(peer)?;
        let error = self.stack.transport().check_peer(index).err().filter(|_| !self.is_ranked());
        let error = error.ok_or_else(|| {
            Error::Invalid(format!("peer {peer} is not one that has left an open job"))
        })?;
        self.check_usable()?;
        self.receive_queues.shm_mut().close_abandoned_rings(&mut self.stack);
        self.stack.forget_peer(index, &error);
        self.departures.forget_peer(peer);
        self.stack.transport_mut().forget_peer(index);
        Ok(())
    }

    /// Detects the end of the service, and resumes with its successor or fails the endpoint. This is
    /// the only resume path, also for a rank that is still joining.
    pub(super) fn check_service(&mut self) {
        // Without a service no death would be detected, so everything fails instead of hanging.
        if self.check_usable().is_ok()
            && let Err(failure) = self.handle_service_events()
        {
            self.fail_endpoint(Ending::Lost, failure);
        }
    }

    fn handle_service_events(&mut self) -> Result<()> {
        while let Some(event) = self.session.connection_mut().poll_service()? {
            match event {
                ServiceEvent::Connected => {
                    self.drain_ports();
                    let lost_peer_count = self.stack.transport().peers().list_lost_peers().len();
                    self.session.connection_mut().start_resume(lost_peer_count as u32);
                }
                ServiceEvent::Resumed => self.replay_to_service(),
            }
        }
        if self.session.is_in_outage() {
            self.stack.transport_mut().service_mut().suspend();
            self.stack.transport_mut().close_direct_connections();
        }
        Ok(())
    }

    /// Reads all that the old service's engines wrote, and empties the ports for the new one's.
    #[cold]
    fn drain_ports(&mut self) {
        self.release_dropped_handles();
        self.stack.transport_mut().service_mut().suspend();
        // The next service could not revoke them.
        self.stack.transport_mut().close_direct_connections();
        self.stack.transport_mut().service_mut().poll();
        self.stack.handle_work_completions();
        self.receive_queues.poll(&mut self.stack, PollBudget::Unlimited);
        self.check_departures();
        self.stack.transport_mut().service_mut().clear_ports();
        self.receive_queues.reset_ports(self.engine_count());
    }

    #[cold]
    fn replay_to_service(&mut self) {
        let router = self.stack.transport_mut();
        let lost_peers = router.peers().list_lost_peers();
        router.service_mut().replay(self.session.connection().get_doorbells(), &lost_peers);
        self.receive_queues.reset_ports(self.engine_count());
        // The job's other endpoints may be in long sleeps.
        self.session.notify_members();
    }

    /// Ends this endpoint as if it had died, because it cannot do what others are waiting for.
    #[cold]
    pub(crate) fn abort(&mut self, failure: Error) {
        // The shared memory is the parent's.
        if self.is_forked() {
            return;
        }
        // The service is alive, so an engine may be writing to a buffer or a window.
        self.stack.unpublish_windows();
        self.wait_until(None, |driver| !driver.stack.transport().service().has_work());
        if self.check_usable().is_ok() {
            self.fail_endpoint(Ending::Died, failure);
        }
    }

    /// Like [`abort`](Self::abort), but disconnects the peers whose transfers would delay that, and
    /// abandons the work that accesses only staging, as the death of the process would.
    #[cold]
    pub(crate) fn abort_promptly(&mut self, failure: Error) {
        if self.check_usable().is_err() {
            return;
        }
        self.stack.unpublish_windows();
        // No engine runs during an outage.
        self.wait_until(Some(clock::now() + READ_LEASE), |driver| {
            !driver.stack.transport().service().has_work() || driver.session.is_in_outage()
        });
        let are_regions_idle = |driver: &mut Self| {
            !driver.stack.transport().service().has_region_work(&driver.staging_offsets)
                || driver.session.is_in_outage()
        };
        if !are_regions_idle(self) {
            let router = self.stack.transport_mut();
            for peer in router.peers().list_indexes() {
                if router.service().has_work_for(peer) {
                    router.disconnect_peer(peer);
                }
            }
            self.wait_until(None, are_regions_idle);
        }
        if self.check_usable().is_ok() {
            self.fail_endpoint(Ending::Died, failure);
        }
    }

    /// Fails every operation with `failure`, once nobody accesses its buffer. No engine may be
    /// writing to this endpoint's regions.
    #[cold]
    fn fail_endpoint(&mut self, ending: Ending, failure: Error) {
        let ending = if self.is_closed() { Ending::Left } else { ending };
        self.stack.set_failure(failure.clone());
        self.departures.advance_epoch();
        let window_keys = self.stack.unpublish_windows();
        self.final_stats = Some(Box::new(self.get_stats()));
        // From here on the slot, with its inbox and wake flag, may belong to another endpoint.
        self.waiter.release_wake_flag();
        self.detach(ending);
        self.session.notify_members();
        self.stack.transport_mut().shm_mut().wait_for_accesses(&window_keys);
        if self.stack.has_exposed_memory() && self.engine_count() > 0 {
            clock::sleep(READ_LEASE);
        }
        for peer in self.stack.transport().peers().list_indexes() {
            let departure =
                self.stack.transport().build_departure(peer, Ending::Lost, failure.to_string());
            self.fail_peer(peer, &Arc::new(departure), &failure);
        }
        self.stack.fail_receives_from(Source::Any, &failure);
        self.stack.transport_mut().service_mut().shut_down();
        self.stack.handle_work_completions();
    }

    /// Ends the endpoint without completing its operations.
    fn detach(&mut self, ending: Ending) {
        self.stack.regions().freeze();
        self.session.disconnect(ending, self.engine_count() > 0);
    }

    /// Whether messages wait for space in a transport.
    #[inline]
    pub(crate) fn has_queued_messages(&self) -> bool {
        !self.stack.send_queues().is_empty()
    }

    /// Whether every message that was sent, or its RTS, is in its receiver's memory.
    pub fn is_flushed(&self) -> bool {
        !self.has_queued_messages() && !self.stack.transport().service().has_unacked_messages()
    }

    /// Like [`is_flushed`](Self::is_flushed), for a caller that waits for it. A direct connection
    /// delivers only while the receiver makes calls, so its messages are also sent through the trunk.
    pub fn poll_flush(&mut self) -> bool {
        self.stack.transport_mut().service_mut().resync_all();
        self.is_flushed()
    }

    /// Waits until it [is flushed](Self::is_flushed). Fails if a peer has died or been lost, since
    /// the last flush, with messages that it had not acknowledged.
    pub fn flush(&mut self) -> Result<()> {
        self.check_usable()?;
        self.wait_until(None, Self::poll_flush);
        self.departures.take_message_loss()
    }

    /// Cancels receives, declines the messages that were not received, and waits until all sends are
    /// complete. Fails as a flush does.
    pub(crate) fn close(&mut self) -> Result<()> {
        if self.stack.is_closing() && !self.is_forked() {
            return Ok(());
        }
        self.close_before(None)
    }

    /// Starts or continues to close. At `deadline` it aborts the endpoint, and fails.
    pub(crate) fn close_before(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.close_within(deadline, &|| false)
    }

    /// Like [`close_before`](Self::close_before), and also aborts once `is_cancelled`.
    pub(crate) fn close_within(
        &mut self,
        deadline: Option<Instant>,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<()> {
        if self.is_forked() {
            return Err(Error::Forked);
        }
        if !self.stack.is_closing() {
            self.start_close();
        }
        self.wait_until(deadline, |driver| driver.is_closed() || is_cancelled());
        if !self.is_closed() {
            return Err(self.abort_close(is_cancelled()));
        }
        self.departures.take_message_loss()
    }

    /// Aborts the endpoint because its close was cancelled or timed out. Returns the close's error.
    pub(crate) fn abort_close(&mut self, is_cancelled: bool) -> Error {
        let (reason, error) = match is_cancelled {
            true => ("its close was cancelled", Error::Cancelled),
            false => ("its close timed out", Error::TimedOut),
        };
        self.abort_promptly(Error::Aborted(reason.into()));
        error
    }

    /// The part of closing that does not wait: cancels receives, declines the messages that were not
    /// received, and revokes all windows.
    pub fn start_close(&mut self) {
        self.release_dropped_handles();
        self.stack.transport_mut().stop_direct_messages();
        self.stack.start_close();
        self.check_service();
    }

    /// For the simulator: the result of the close, once [`close`](Self::close) would return.
    pub(crate) fn poll_close(&mut self) -> Option<Result<()>> {
        self.is_closed().then(|| self.departures.take_message_loss())
    }

    /// For the simulator: makes every later call, and the drop, leave shared memory unchanged.
    pub(crate) fn simulate_death(&mut self) {
        // The kernel refuses reads of a dead process.
        self.stack.transport().withdraw_heap();
        self.stack.regions().freeze();
        self.process.mark_inherited();
    }

    /// Whether it is closing, and has nothing left in progress.
    pub fn is_closed(&self) -> bool {
        self.stack.is_closing()
            && self.stack.requests().pending_count() == 0
            && self.is_flushed()
            && !self.stack.transport().service().has_work()
    }

    /// Starts to close without waiting for any peer. Every operation and window is dropped with no
    /// result, its id becomes invalid, and its buffer is not accessed again. Complete sends are
    /// still [delivered](Self::wait_until_delivered).
    ///
    /// Peers and engines access regions by themselves, so no buffer may lie in one. A buffer in
    /// the arena of `trunkline exec` may be in use: it is detached from the arena.
    pub fn discard_operations(&mut self) {
        if !self.is_forked() {
            self.stack.transport_mut().stop_direct_messages();
            self.stack.transport_mut().close_direct_connections();
            self.stack.discard_operations();
            self.stack.transport_mut().service_mut().discard_work();
        }
    }

    /// After [`discard_operations`](Self::discard_operations), waits until every complete send is in
    /// its receiver's memory. Returns `None` at `deadline`, and fails as a flush does.
    pub fn wait_until_delivered(&mut self, deadline: Option<Instant>) -> Option<Result<()>> {
        if self.is_forked() {
            return Some(Err(Error::Forked));
        }
        let is_delivered =
            |driver: &mut Self| !driver.stack.transport().service().has_unacked_messages();
        self.wait_until(deadline, is_delivered).then(|| self.departures.take_message_loss())
    }
}

impl Driver {
    /// Starts to treat `peer` as unreachable. Its operations fail once it cannot access their buffers.
    pub fn start_disconnect(&mut self, peer: Peer) -> Result<()> {
        self.check_usable()?;
        let router = self.stack.transport_mut();
        let index = router.resolve_peer(peer)?;
        router.disconnect_peer(index);
        Ok(())
    }

    /// Whether `peer` has failed or been forgotten, and no engine works on an operation with it.
    pub fn is_disconnected(&self, peer: Peer) -> bool {
        let router = self.stack.transport();
        router.find_index(peer).is_none_or(|index| {
            router.check_peer(index).is_err() && !router.service().has_work_for(index)
        })
    }

    /// Starts to disconnect `peer` and to reconnect to it. Returns `None` if the peer has
    /// reconnected by itself, so that only [`connect`](Self::connect) is needed.
    pub fn start_reconnect(&mut self, peer: Peer) -> Result<Option<Reconnection>> {
        self.check_usable()?;
        if self.is_ranked() {
            return Err(Error::Invalid("the ranks of a ranked job cannot reconnect".into()));
        }
        let router = self.stack.transport_mut();
        let index = router.resolve_peer(peer)?;
        let address = router.peers().get_address(index);
        match router.check_peer(index) {
            _ if router.peers().is_superseded(index) => return Ok(None),
            Err(Error::Gone(departure)) if departure.ending != Ending::Lost => {
                return Err(Error::Gone(departure));
            }
            _ if self.reconnects.has_attempt(address.id()) => {
                return Err(Error::Invalid(format!("another call is reconnecting to peer {peer}")));
            }
            _ => router.disconnect_peer(index),
        }
        Ok(Some(self.reconnects.start_attempt(&self.session, peer, address)))
    }

    /// After the `reply` to its exchange, forgets the old peer and returns the new one.
    pub fn finish_reconnect(
        &mut self,
        reconnection: Reconnection,
        reply: ReconnectReply,
    ) -> Result<Peer> {
        self.check_usable()?;
        // The number of lost peers that a resuming endpoint has announced must not change.
        if self.session.is_in_outage() {
            return Err(Error::TimedOut);
        }
        if !reconnection.is_peer_reset() {
            self.reset_peer(reconnection.address());
        }
        self.reconnects.mark_served(reconnection.address().id(), reply.peer_attempt);
        // It fails only if the caller has forgotten the peer already.
        let _ = self.forget_peer(reconnection.peer());
        self.connect(reconnection.address())
    }

    /// Both sides have failed each other, so all of the peer's messages are in the receive queues.
    fn reset_peer(&mut self, address: &Address) {
        self.receive_queues.poll(&mut self.stack, PollBudget::Unlimited);
        if let Some(index) = self.stack.transport().peers().find_by_address(address) {
            self.receive_queues.shm_mut().close_ring(&mut self.stack, index);
        }
        self.stack.transport_mut().reset_peer(address);
    }

    pub(super) fn serve_reconnect_requests(&mut self) {
        if self.session.is_in_outage() {
            return;
        }
        for request in std::mem::take(self.stack.reconnect_requests_mut()) {
            if !self.try_serve_reconnect(&request) {
                self.stack.reconnect_requests_mut().push(request);
            }
        }
    }

    /// Returns false if the request must wait.
    fn try_serve_reconnect(&mut self, request: &ReconnectRequest) -> bool {
        let &ReconnectRequest { initiator, attempt, reply_to } = request;
        if self.is_ranked() {
            return true;
        }
        let mut tag = SendTag::new(attempt).channel(Channel::RECONNECT);
        if !self.reconnects.is_served(initiator, attempt) {
            let get_order = |id: EndpointId| (id.node.0, id.job.0, id.number.0);
            if self.reconnects.has_attempt(initiator)
                && get_order(self.address().id()) < get_order(initiator)
                || !self.try_reset_initiator(initiator)
            {
                return false;
            }
            tag = tag.immediate(self.reconnects.record_reset(initiator, attempt));
        }
        if let Ok(Started::Pending(id)) = self.start_send(reply_to, tag, SendBuffer::EMPTY) {
            self.stack.requests_mut().set_target(id, CompletionTarget::Detached(Box::new(())));
        }
        true
    }

    /// Returns false until the initiator is disconnected.
    fn try_reset_initiator(&mut self, initiator: EndpointId) -> bool {
        let (address, router) =
            (Address::new(initiator, Contact::default()), self.stack.transport_mut());
        if let Some(index) = router.peers().find_by_address(&address) {
            router.disconnect_peer(index);
            let peer = router.get_peer(index);
            if !self.is_disconnected(peer) {
                return false;
            }
        }
        self.reset_peer(&address);
        true
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        if std::thread::panicking() || !self.has_started {
            return self.detach(Ending::Died);
        }
        // A caller that wants to know of lost messages has closed explicitly.
        let _ = self.close();
        self.session.disconnect(Ending::Left, self.engine_count() > 0);
    }
}
