//! Probing and claiming a message before receiving it.

use crate::borrowed::receive_slice;
use crate::driver::{Driver, DroppedHandle, OwnerId};
use crate::protocol::ClaimId;
use crate::{Element, Endpoint, Error, RecvTag, Request, Result, Source, Status, Writable};

/// A message that only its holder can receive. Dropping it discards the message.
///
/// ```
/// # use trunkline::{RecvTag, Source};
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// job.send(0, 7, &[1u16, 2, 3])?;
/// let message = job.claim(Source::Any, RecvTag::ANY)?;
/// let mut values = vec![0u16; message.status().count::<u16>()];
/// job.recv_claimed(message, &mut values)?;
/// assert_eq!(values, [1, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a claimed message discards it"]
pub struct Claimed {
    owner: OwnerId,
    id: ClaimId,
    status: Status,
}

impl Claimed {
    /// Takes the message that a probe has just described as `status`.
    pub(crate) fn new(driver: &mut Driver, from: Source, tag: RecvTag, status: Status) -> Self {
        let id = driver.claim_message(from, tag).expect("the message that was probed");
        Self { owner: driver.owner_id(), id, status }
    }

    /// Its source, tag, length and immediate data.
    pub fn status(&self) -> Status {
        self.status
    }

    pub(crate) fn into_id(self, driver: &Driver) -> ClaimId {
        driver.owner_id().assert_owns(self.owner);
        std::mem::ManuallyDrop::new(self).id
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.owner.defer_drop(DroppedHandle::Claim(self.id));
    }
}

impl Endpoint {
    /// Describes the message that a receive would take now, if there is one.
    pub fn try_probe(
        &mut self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
    ) -> Result<Option<Status>> {
        self.driver.probe(from.into(), tag.into())
    }

    /// Waits for a message that matches, and describes it.
    pub fn probe(&mut self, from: impl Into<Source>, tag: impl Into<RecvTag>) -> Result<Status> {
        let (from, tag) = (from.into(), tag.into());
        let mut result = Err(Error::Forked);
        self.driver.wait_until(None, |driver| {
            let has_no_senders = from == Source::Any && driver.is_alone() && !driver.poll();
            let peek_result =
                driver.peek(from, tag).transpose().or(has_no_senders.then_some(Err(Error::Alone)));
            peek_result.map(|peek_result| result = peek_result).is_some()
        });
        result
    }

    /// Removes the message that a receive would take now from matching, if there is one.
    pub fn try_claim(
        &mut self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
    ) -> Result<Option<Claimed>> {
        let (from, tag) = (from.into(), tag.into());
        Ok(self
            .try_probe(from, tag)?
            .map(|status| Claimed::new(&mut self.driver, from, tag, status)))
    }

    /// Waits for a message that matches, and removes it from matching.
    pub fn claim(&mut self, from: impl Into<Source>, tag: impl Into<RecvTag>) -> Result<Claimed> {
        let (from, tag) = (from.into(), tag.into());
        self.probe(from, tag).map(|status| Claimed::new(&mut self.driver, from, tag, status))
    }

    /// Receives a claimed message.
    pub fn recv_claimed<T: Element>(
        &mut self,
        message: Claimed,
        buffer: &mut [T],
    ) -> Result<Status> {
        let id = message.into_id(&self.driver);
        receive_slice(&mut self.driver, buffer, |driver, buffer| {
            driver.start_recv_claimed(id, buffer)
        })
    }

    /// Starts to receive a claimed message.
    pub fn irecv_claimed<B: Writable>(&mut self, message: Claimed, buffer: B) -> Request<B> {
        let id = message.into_id(&self.driver);
        Request::start_with_recv_buffer(&mut self.driver, buffer, |driver, buffer| {
            driver.start_recv_claimed(id, buffer)
        })
    }
}
