//! Giving up on a peer or on the job, and reconnecting.

use std::time::{Duration, Instant};

use crate::{Endpoint, Error, Job, Peer, Result};

impl Endpoint {
    /// Treats `peer` as unreachable from now on, and waits until its operations have failed. It needs
    /// no reply from the peer, which gets the same error about this endpoint.
    ///
    /// In a ranked job that counts as the failure of a rank.
    pub fn disconnect(&mut self, peer: impl Into<Peer>) -> Result<()> {
        self.disconnect_timeout(peer, Duration::MAX)
    }

    /// Like [`disconnect`](Self::disconnect), but fails with [`TimedOut`](Error::TimedOut) after
    /// `timeout`, as when the service is stopped. The disconnection then continues, and the peer's
    /// operations stay pending until it is complete.
    pub fn disconnect_timeout(&mut self, peer: impl Into<Peer>, timeout: Duration) -> Result<()> {
        let (peer, deadline) = (peer.into(), Instant::now().checked_add(timeout));
        self.driver.start_disconnect(peer)?;
        self.wait_for_disconnect(peer, deadline)
    }

    fn wait_for_disconnect(&mut self, peer: Peer, deadline: Option<Instant>) -> Result<()> {
        let is_done = self.driver.wait_until(deadline, |driver| driver.is_disconnected(peer));
        if is_done { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// Starts again with an open job's `peer` that could not be reached or was disconnected, and
    /// returns its new number. Its address, and the handles of both sides, stay valid.
    ///
    /// The peer must make progress within `timeout`. After an error this may be called again.
    pub fn reconnect(&mut self, peer: Peer, timeout: Duration) -> Result<Peer> {
        let deadline = Instant::now().checked_add(timeout);
        let Some(reconnection) = self.driver.start_reconnect(peer)? else {
            let address = self.address_of(peer)?;
            return self.connect(&address);
        };
        self.wait_for_disconnect(peer, deadline)?;
        // The peer may be reconnecting too, and waiting for this endpoint's reply.
        let reply = self.progress_during(|| reconnection.create_exchange().run(deadline))??;
        self.driver.finish_reconnect(reconnection, reply)
    }

    /// Ends the endpoint as if its process had died. Its operations and collectives fail with
    /// [`Aborted`](Error::Aborted) and `reason`, and so do later calls.
    ///
    /// It waits for a stopped service only if that could still access one of the endpoint's regions.
    pub fn abort(&mut self, reason: &str) {
        let Self { driver, collectives, .. } = self;
        driver.abort_promptly(Error::Aborted(reason.into()));
        driver.wait_until(None, |driver| collectives.advance(driver));
    }

    /// Like [`close`](Self::close), but after `timeout` it [aborts](Self::abort) the endpoint, and
    /// fails with [`TimedOut`](Error::TimedOut).
    pub fn close_timeout(self, timeout: Duration) -> Result<()> {
        self.close_within(Instant::now().checked_add(timeout), &|| false)
    }

    /// Closes the endpoint, or aborts it at `deadline` or once `is_cancelled`.
    pub(crate) fn close_within(
        mut self,
        deadline: Option<Instant>,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<()> {
        let Self { driver, collectives, .. } = &mut self;
        driver.wait_until(deadline, |driver| collectives.advance(driver) || is_cancelled());
        if !driver.is_forked() && !collectives.advance(driver) {
            let error = driver.abort_close(is_cancelled());
            driver.wait_until(None, |driver| collectives.advance(driver));
            return Err(error);
        }
        driver.close_within(deadline, is_cancelled)
    }
}

impl Job {
    /// Leaves the job, as [`Endpoint::close_timeout`] describes.
    pub fn close_timeout(self, timeout: Duration) -> Result<()> {
        self.endpoint.close_timeout(timeout)
    }

    /// Keeps only the endpoint. Collectives on its groups can still be [started](Endpoint::start_collective).
    #[doc(hidden)]
    pub fn into_endpoint(self) -> Endpoint {
        self.endpoint
    }
}
