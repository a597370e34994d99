//! The asynchronous endpoint: opening, name resolution, sending and closing.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use trunkline_proto::socket::find_socket;

use super::limit::WaitLimit;
use super::shared_endpoint::{SharedEndpoint, run_blocking};
use super::state::WaitCondition;
use crate::{
    Address, Buffer, Departure, Element, Limits, Peer, Readable, Request, Result, SendTag, Stats,
    Status,
};

/// One attachment to a job, which any number of tasks and threads can use at once.
///
/// Its methods are those of the blocking [`Endpoint`](crate::Endpoint). Dropping the last clone
/// closes it, and blocks while it lingers; [`close`](Self::close) does not block. In a forked
/// child its calls fail, or panic if another thread was using it at the fork.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<SharedEndpoint>, pub(super) WaitLimit);

impl crate::Endpoint {
    /// Converts this into an asynchronous endpoint, and starts its progress thread.
    pub fn into_async(self) -> Result<Endpoint> {
        SharedEndpoint::new(self)
            .map(|shared_endpoint| Endpoint(Arc::new(shared_endpoint), WaitLimit::default()))
    }
}

impl Endpoint {
    /// Attaches to this user's open job of that name on this node, which is created if it does not
    /// exist.
    pub async fn open(job: &str) -> Result<Self> {
        Self::open_at(find_socket(), job).await
    }

    /// Like [`open`](Self::open), through the service at `socket`.
    pub async fn open_at(socket: impl AsRef<Path>, job: &str) -> Result<Self> {
        let (socket, job) = (socket.as_ref().to_owned(), job.to_owned());
        run_blocking(move || crate::Endpoint::open_at(socket, &job)?.into_async()).await
    }

    /// A clone whose calls each fail with [`TimedOut`](crate::Error::TimedOut) after `timeout`, and
    /// return their buffers as [`wait_or_cancel`](crate::Endpoint::wait_or_cancel) describes.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use trunkline::{Error, Source};
    /// # let service = trunkline_server::Service::private()?;
    /// # let endpoint = trunkline::Endpoint::open_at(service.socket(), "j")?.into_async()?;
    /// # tokio::runtime::Runtime::new()?.block_on(async {
    /// let limited = endpoint.with_timeout(Duration::from_millis(10));
    /// let (result, buffer) = limited.recv(Source::Any, 7, vec![0u8; 64]).await;
    /// assert!(matches!(result, Err(Error::TimedOut)) && buffer.len() == 64);
    /// # });
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self(self.0.clone(), WaitLimit { timeout: Some(timeout), ..self.1.clone() })
    }

    /// Like [`with_timeout`](Self::with_timeout), with one `deadline` for all calls.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self(self.0.clone(), WaitLimit { deadline: Some(deadline), ..self.1.clone() })
    }

    /// Like [`with_timeout`](Self::with_timeout), but calls that have to wait fail with
    /// [`Cancelled`](crate::Error::Cancelled) once `token` is cancelled.
    #[must_use]
    pub fn with_cancellation(&self, token: CancellationToken) -> Self {
        Self(self.0.clone(), WaitLimit { cancellation: Some(token), ..self.1.clone() })
    }

    /// See [`disconnect`](crate::Endpoint::disconnect).
    pub async fn disconnect(&self, peer: impl Into<Peer>) -> Result<()> {
        let peer = peer.into();
        self.0.lock().driver().start_disconnect(peer)?;
        self.0.wait_within(&self.1, WaitCondition::Disconnected(peer), |_| Ok(())).await
    }

    /// See [`reconnect`](crate::Endpoint::reconnect).
    pub async fn reconnect(&self, peer: Peer, timeout: Duration) -> Result<Peer> {
        let limit = WaitLimit { timeout: Some(timeout), ..self.1.start() }.start();
        let reconnection = self.0.lock().driver().start_reconnect(peer)?;
        let Some(reconnection) = reconnection else {
            return self.connect(&self.address_of(peer)?);
        };
        self.0.wait_within(&limit, WaitCondition::Disconnected(peer), |_| Ok(())).await?;
        let exchange = reconnection.create_exchange();
        let reply = run_blocking(move || exchange.run(limit.deadline));
        let reply = self.0.run_limited(&limit, reply).await??;
        let mut state = self.0.lock();
        state.dispatch_events();
        let result = state.driver().finish_reconnect(reconnection, reply);
        state.dispatch_events();
        result
    }

    /// The address by which others reach this endpoint.
    pub fn address(&self) -> Address {
        self.0.lock().endpoint.address()
    }

    /// The peer at `address`. Nothing is sent until it is used.
    pub fn connect(&self, address: &Address) -> Result<Peer> {
        self.0.lock().endpoint.connect(address)
    }

    /// The address of a peer.
    pub fn address_of(&self, peer: impl Into<Peer>) -> Result<Address> {
        self.0.lock().endpoint.address_of(peer)
    }

    /// Gives this endpoint a name on its node, for as long as it lives.
    pub async fn publish(&self, name: &str) -> Result<()> {
        let (shared_endpoint, name) = (self.0.clone(), name.to_owned());
        run_blocking(move || shared_endpoint.lock().endpoint.publish(&name)).await
    }

    /// Finds this user's endpoint that was published as `name` on `node`, which is `HOST`,
    /// `HOST:PORT`, or empty for this one.
    pub async fn resolve(&self, node: &str, name: &str) -> Result<Address> {
        let socket = self.0.lock().driver().get_socket()?.to_owned();
        let (node, name) = (node.to_owned(), name.to_owned());
        let lookup = run_blocking(move || crate::session::resolve_name(&socket, &node, &name));
        self.0.run_limited(&self.1, lookup).await?
    }

    /// Sends all of `data`, and returns it. Sends keep the order of their first polls.
    #[inline]
    pub async fn send<B: Readable>(
        &self,
        to: impl Into<Peer>,
        tag: impl Into<SendTag>,
        data: B,
    ) -> (Result<Status>, B) {
        let (to, tag) = (to.into(), tag.into());
        self.0
            .run_operation(&self.1, |driver| {
                Request::start_with_send_buffer(driver, data, |driver, data| {
                    driver.start_send(to, tag.polled(), data)
                })
            })
            .await
    }

    /// Allocates `len` zeroed elements in a region. Large messages from and to it need no staging.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let regions = self.0.lock().driver().get_region_allocator()?;
        Buffer::new(regions, len)
    }

    /// Waits until every message sent so far, or the request to send of a large one, is in its
    /// receiver's memory. Fails if a peer died or was lost before it had them all.
    pub async fn flush(&self) -> Result<()> {
        self.0.wait_within(&self.1, WaitCondition::Flushed, |state| state.endpoint.flush()).await
    }

    /// Waits for the event that a peer has left this open job. One waiting task gets each.
    pub async fn departure(&self) -> Result<Departure> {
        self.0
            .wait_within(&self.1, WaitCondition::Departure, |state| {
                let driver = state.driver();
                driver.check_usable().map(|()| driver.next_departure().expect("it was waited for"))
            })
            .await
    }

    /// Frees the state of a peer that has left this open job, with any messages from it that
    /// were not received. Using `peer` afterwards gives an error.
    pub fn forget(&self, peer: Peer) -> Result<()> {
        let mut state = self.0.lock();
        state.dispatch_events();
        let result = state.endpoint.forget(peer);
        state.dispatch_events();
        result
    }

    /// This endpoint's limits.
    pub fn limits(&self) -> Limits {
        self.0.lock().endpoint.limits()
    }

    /// What this endpoint has sent so far.
    pub fn stats(&self) -> Stats {
        self.0.lock().endpoint.stats()
    }

    /// Flushes, and drops this clone. If it is the last, the endpoint leaves the job as
    /// [`close`](crate::Endpoint::close) says, or is aborted at this clone's timeout or cancellation.
    pub async fn close(mut self) -> Result<()> {
        let is_unlimited = self.1.is_unlimited();
        self.1 = self.1.start();
        let flush_result = self.flush().await;
        let Self(shared_endpoint, limit) = self;
        let Some(mut shared_endpoint) = Arc::into_inner(shared_endpoint) else {
            return flush_result;
        };
        let close = move |endpoint: crate::Endpoint| match is_unlimited {
            true => endpoint.close(),
            false => endpoint.close_within(limit.deadline, &|| limit.is_cancelled()),
        };
        flush_result.and(run_blocking(move || shared_endpoint.stop().map_or(Ok(()), close)).await)
    }

    /// Like [`close`](Self::close), as [`close_timeout`](crate::Endpoint::close_timeout) says.
    pub async fn close_timeout(mut self, timeout: Duration) -> Result<()> {
        self.1.timeout = Some(timeout);
        self.close().await
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}
