//! Cancellation-safe receives.
//!
//! Receives are not pre-posted: a task claims a message only after it has arrived, and copies a
//! small one in the same poll. If the future of a large receive is dropped, the message is
//! *recovered*: it is received completely and reinserted in order into the unexpected queue.

use super::Endpoint;
use super::limit::WaitLimit;
use super::shared_endpoint::SharedEndpoint;
use super::state::{EndpointState, WaitCondition};
use crate::driver::Driver;
use crate::memory::{InFlightBuffer, RecvBuffer};
use crate::protocol::{MessageOrigin, OperationId, Pattern};
use crate::{Claimed, Error, RecvTag, Request, Result, Source, Status, Writable};

/// Finishes a completed receive, and returns a copy of its payload if it succeeded.
type RecoverPayload = Box<dyn FnOnce(&mut Driver) -> Option<Vec<u8>> + Send>;

pub(super) struct ReceiveRecovery {
    origin: MessageOrigin,
    id: OperationId,
    recover_payload: RecoverPayload,
}

/// A large receive in progress. Dropping it starts the recovery of its message.
struct ReceiveGuard<'a, B: Writable> {
    shared_endpoint: &'a SharedEndpoint,
    origin: MessageOrigin,
    id: OperationId,
    /// `None` after completion.
    request: Option<Request<B>>,
}

impl EndpointState {
    /// Returns the status of the first matching message, or an error if none can ever arrive.
    pub(super) fn peek_message(&mut self, from: Source, tag: RecvTag) -> Option<Result<Status>> {
        let from = self.select_source(from, tag)?;
        let driver = self.driver();
        let has_no_senders = from == Source::Any && driver.is_alone();
        driver.peek(from, tag).transpose().or_else(|| has_no_senders.then_some(Err(Error::Alone)))
    }

    /// Narrows `from`, so that a sender's later messages do not overtake one that is being recovered.
    /// Returns `None` if the receive must wait.
    #[inline]
    fn select_source(&mut self, from: Source, tag: RecvTag) -> Option<Source> {
        let pattern = Pattern::new(from, tag);
        let recovered_envelopes = self.recoveries.iter().map(|recovery| recovery.origin.envelope);
        let blocking_envelopes = recovered_envelopes.filter(|&envelope| pattern.matches(envelope));
        if blocking_envelopes.clone().next().is_none() {
            return Some(from);
        }
        let is_available = |source| blocking_envelopes.clone().all(|other| other.source != source);
        let driver = &mut *self.endpoint.driver;
        let first_source = driver.find_unexpected_message(from, tag)?.source;
        if is_available(first_source) {
            return Some(first_source.into());
        }
        let (mut order, is_wildcard) = (0, from == Source::Any);
        let mut envelopes = is_wildcard.then(|| driver.list_unexpected_after(&mut order))?;
        let envelope =
            envelopes.find(|&envelope| pattern.matches(envelope) && is_available(envelope.source));
        envelope.map(|envelope| envelope.source.into())
    }

    /// Requeues the messages of completed recoveries. Returns whether any completed.
    pub(super) fn complete_recoveries(&mut self) -> bool {
        let (driver, recovery_count) = (&mut *self.endpoint.driver, self.recoveries.len());
        while let Some(index) =
            self.recoveries.iter().position(|recovery| driver.is_complete(recovery.id))
        {
            let ReceiveRecovery { origin, recover_payload, .. } =
                self.recoveries.swap_remove(index);
            if let Some(payload) = recover_payload(driver) {
                driver.restore_message(origin, payload);
            }
        }
        self.recoveries.len() < recovery_count
    }
}

/// Calls `action` with the memory of `buffer`, which no operation may be using.
fn with_memory<B: Writable, T>(buffer: B, action: impl FnOnce(RecvBuffer) -> T) -> (T, B) {
    let (in_flight, memory) = InFlightBuffer::new_mut(buffer);
    (action(memory), in_flight.into_inner())
}

impl<B: Writable> Drop for ReceiveGuard<'_, B> {
    fn drop(&mut self) {
        let Some(request) = self.request.take().filter(|_| !self.shared_endpoint.is_inherited())
        else {
            return;
        };
        let recover_payload = Box::new(|driver: &mut Driver| {
            let (status, buffer) = request.finish(driver);
            let (len, mut payload) = (status.ok()?.len, Vec::new());
            with_memory(buffer, |memory| memory.bytes().slice(0, len).append_to(&mut payload));
            Some(payload)
        });
        let mut state = self.shared_endpoint.lock();
        state.recoveries.push(ReceiveRecovery {
            origin: self.origin,
            id: self.id,
            recover_payload,
        });
        state.dispatch_events();
    }
}

impl Endpoint {
    /// Receives the earliest message that matches into the start of `buffer`, and returns that.
    ///
    /// A longer message fills the buffer, and fails with [`Truncated`](Error::Truncated). Of
    /// several tasks that wait for the same messages, any may get the next.
    #[inline]
    pub async fn recv<B: Writable>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
        buffer: B,
    ) -> (Result<Status>, B) {
        let (from, tag, limit) = (from.into(), tag.into(), self.1.start());
        let claim = |driver: &mut Driver, from, status| Claimed::new(driver, from, tag, status);
        match self.wait_for_message(&limit, from, tag, claim).await {
            Ok(message) => self.receive_message(&limit, message, buffer).await,
            Err(error) => (Err(error), buffer),
        }
    }

    /// Waits for a message that matches, and describes it.
    pub async fn probe(&self, from: impl Into<Source>, tag: impl Into<RecvTag>) -> Result<Status> {
        self.wait_for_message(&self.1, from.into(), tag.into(), |_, _, status| status).await
    }

    /// Waits for a message that matches, and removes it from matching.
    #[inline]
    pub async fn claim(&self, from: impl Into<Source>, tag: impl Into<RecvTag>) -> Result<Claimed> {
        let (from, tag) = (from.into(), tag.into());
        self.wait_for_message(&self.1, from, tag, |driver, from, status| {
            Claimed::new(driver, from, tag, status)
        })
        .await
    }

    #[inline]
    async fn wait_for_message<T>(
        &self,
        limit: &WaitLimit,
        from: Source,
        tag: RecvTag,
        on_ready: impl FnOnce(&mut Driver, Source, Status) -> T,
    ) -> Result<T> {
        let peek_result = self.0.wait_within(limit, WaitCondition::Message(from, tag), |state| {
            state.driver().check_usable()?;
            let status = state.peek_message(from, tag).expect("it was waited for")?;
            // The first match of a wildcard may be one that `select_source` has skipped.
            let from = if state.recoveries.is_empty() { from } else { status.source.into() };
            Ok(on_ready(state.driver(), from, status))
        });
        peek_result.await
    }

    /// Receives a claimed message. If this is dropped after its first poll, the message is not
    /// claimed any more.
    #[inline]
    pub async fn recv_claimed<B: Writable>(
        &self,
        message: Claimed,
        buffer: B,
    ) -> (Result<Status>, B) {
        self.receive_message(&self.1, message, buffer).await
    }

    #[inline]
    async fn receive_message<B: Writable>(
        &self,
        limit: &WaitLimit,
        message: Claimed,
        buffer: B,
    ) -> (Result<Status>, B) {
        let (status, (capacity, buffer)) =
            (message.status(), with_memory(buffer, |memory| memory.len()));
        if status.len <= capacity {
            return self.receive_into(limit, message, buffer).await;
        }
        // Receive the full message, because after a cancellation another receive may need all of
        // it.
        let (result, full_message) =
            Box::pin(self.receive_into(limit, message, vec![0u8; status.len])).await;
        let ((), buffer) =
            with_memory(buffer, |memory| memory.bytes().write(0, &full_message[..capacity]));
        (result.and(Err(Error::Truncated { status, capacity })), buffer)
    }

    #[inline]
    async fn receive_into<B: Writable>(
        &self,
        limit: &WaitLimit,
        message: Claimed,
        buffer: B,
    ) -> (Result<Status>, B) {
        let mut transfer = {
            let mut state = self.0.lock();
            let driver = state.driver();
            let claim = message.into_id(driver);
            let origin = driver.get_message_origin(claim);
            let request = Request::start_with_recv_buffer(driver, buffer, |driver, memory| {
                driver.start_recv_claimed(claim, memory)
            });
            let Some(id) = request.get_pending_id(driver) else {
                // The acknowledgement to the sender may still be queued.
                if driver.has_queued_messages() {
                    self.0.wake_progress_thread();
                }
                return request.finish(driver);
            };
            ReceiveGuard { shared_endpoint: &self.0, origin, id, request: Some(request) }
        };
        if !limit.is_unlimited() {
            // A receive that has matched is never detached from its buffer.
            Box::pin(self.0.wait_or_cancel(limit, transfer.id)).await;
        }
        let completion = self.0.wait_for(WaitCondition::Completion(transfer.id), |state| {
            transfer.request.take().expect("it ends once").finish(state.driver())
        });
        completion.await
    }
}
