//! An endpoint, and its blocking calls.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use trunkline_proto::socket::find_socket;

use super::job::attach;
use crate::borrowed::{receive_slice, send_slice};
use crate::collective::CollectiveQueue;
use crate::driver::Driver;
use crate::protocol::OperationId;
use crate::{
    Address, Buffer, Departure, Element, Peer, RecvTag, Result, Scope, SendTag, SharedMemory,
    Source, Status,
};

/// One attachment to a job. A ranked [`Job`](crate::Job) has all of its methods too.
///
/// It works only while one of its methods runs: it has no progress thread. Dropping it
/// [closes](Self::close) it.
///
/// ```
/// # use trunkline::{Endpoint, Source};
/// # let service = trunkline_server::Service::private()?;
/// # let socket = service.socket();
/// let mut server = Endpoint::open_at(socket, "chat")?;
/// server.publish("server")?;
///
/// let mut client = Endpoint::open_at(socket, "chat")?;
/// let address = client.resolve("", "server")?;
/// let peer = client.connect(&address)?;
/// client.send(peer, 7, b"hello")?;
///
/// let mut text = [0u8; 64];
/// let status = server.recv(Source::Any, 7, &mut text)?;
/// assert_eq!(&text[..status.len], b"hello");
/// server.send(status.source, 8, b"welcome")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Endpoint {
    pub(crate) driver: Box<Driver>,
    pub(crate) collectives: CollectiveQueue,
    /// Kept for the next scope.
    scope_operations: Vec<Option<OperationId>>,
}

impl Endpoint {
    pub(crate) fn new(driver: Box<Driver>) -> Self {
        Self { driver, collectives: CollectiveQueue::default(), scope_operations: Vec::new() }
    }

    /// Attaches to this user's open job of that name on this node, which is created if it does not
    /// exist.
    pub fn open(job: &str) -> Result<Self> {
        Self::open_at(find_socket(), job)
    }

    /// Like [`open`](Self::open), through the service at `socket`.
    pub fn open_at(socket: impl AsRef<Path>, job: &str) -> Result<Self> {
        let mut driver = attach(socket.as_ref(), job, None)?;
        driver.start()?;
        Ok(Self::new(driver))
    }

    /// The address by which others reach this endpoint.
    pub fn address(&self) -> Address {
        self.driver.address()
    }

    /// The peer at `address`. Nothing is sent until it is used.
    pub fn connect(&mut self, address: &Address) -> Result<Peer> {
        self.driver.connect(address)
    }

    /// The address of a peer.
    pub fn address_of(&mut self, peer: impl Into<Peer>) -> Result<Address> {
        self.driver.get_peer_address(peer.into())
    }

    /// Gives this endpoint a name on its node, for as long as it lives.
    pub fn publish(&mut self, name: &str) -> Result<()> {
        self.driver.publish_name(name)
    }

    /// Finds this user's endpoint that was published as `name` on `node`, which is `HOST`,
    /// `HOST:PORT`, or empty for this one. Fails with [`NotFound`](crate::Error::NotFound).
    pub fn resolve(&mut self, node: &str, name: &str) -> Result<Address> {
        crate::session::resolve_name(self.driver.get_socket()?, node, name)
    }

    /// Sends `data`, and returns when it may be changed.
    ///
    /// Up to [`Limits::eager_bytes`](crate::Limits) that is as soon as the transport has space. A
    /// longer or [synchronous](SendTag::synchronous) message waits for its receive.
    #[inline]
    pub fn send<T: Element>(
        &mut self,
        to: impl Into<Peer>,
        tag: impl Into<SendTag>,
        data: &[T],
    ) -> Result<()> {
        send_slice(&mut self.driver, to.into(), tag.into(), data)
    }

    /// Receives the earliest message that matches into the start of `buffer`.
    ///
    /// A longer message fills the buffer, and fails with [`Truncated`](crate::Error::Truncated).
    #[inline]
    pub fn recv<T: Element>(
        &mut self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
        buffer: &mut [T],
    ) -> Result<Status> {
        let (from, tag) = (from.into(), tag.into());
        receive_slice(&mut self.driver, buffer, |driver, buffer| {
            driver.start_recv(from, tag, buffer)
        })
    }

    /// Runs `action`, which starts operations on borrowed slices, and waits for all of them.
    ///
    /// It returns the first error. If `action` fails or panics, what can be cancelled is.
    ///
    /// ```
    /// # let service = trunkline_server::Service::private()?;
    /// # let mut job = trunkline::Job::alone(service.socket())?;
    /// let (rank, size) = (job.rank(), job.size());
    /// let mut row = [0.0, 1.0, 2.0, 3.0];
    /// let (ghost, own) = row.split_at_mut(1);
    /// job.scope(|scope| {
    ///     scope.recv((rank + size - 1) % size, 0, ghost)?;
    ///     scope.send((rank + 1) % size, 0, &own[2..])?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(row[0], 3.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &mut self,
        action: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        Scope::run(&mut self.driver, &mut self.scope_operations, action)
    }

    /// Allocates `len` zeroed elements in a region. Large messages from and to it, or any part of
    /// it, need no staging.
    ///
    /// ```
    /// # let service = trunkline_server::Service::private()?;
    /// # let mut job = trunkline::Job::alone(service.socket())?;
    /// let mut field = job.alloc::<f64>(1 << 20)?;
    /// field[5] = 1.5;
    /// assert_eq!(field.iter().sum::<f64>(), 1.5);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn alloc<T: Element>(&mut self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self.driver.get_region_allocator()?, len)
    }

    /// Turns `memory` into a region of this endpoint, with its contents. An endpoint can register
    /// 15 memories in its life. They count towards the limits on regions.
    pub fn register<T: Element>(&mut self, memory: SharedMemory<T>) -> Result<Buffer<T>> {
        self.driver.register_memory(memory)
    }

    /// Advances operations and serves windows on the heap, without waiting. Returns whether
    /// anything happened.
    pub fn progress(&mut self) -> bool {
        let has_progress = self.driver.poll();
        self.collectives.advance(&mut self.driver);
        has_progress
    }

    /// A descriptor through which `poll` or an event loop can wait for this endpoint, together with
    /// other descriptors. Call [`prepare_wait`](Self::prepare_wait) before each wait.
    ///
    /// The first call starts a thread, which lives as long as the endpoint.
    ///
    /// ```
    /// use rustix::event::{PollFd, PollFlags, poll};
    ///
    /// # let service = trunkline_server::Service::private()?;
    /// # let mut job = trunkline::Job::alone(service.socket())?;
    /// let descriptor = job.wait_descriptor()?.try_clone_to_owned()?;
    /// let receive = job.irecv(0, 7, vec![0u8; 5]);
    /// # job.send(0, 7, b"hello")?;
    /// while !job.test(&receive) {
    ///     if let Some(timeout) = job.prepare_wait() {
    ///         poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout.try_into()?))?;
    ///     }
    /// }
    /// assert_eq!(job.wait(receive).1, b"hello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn wait_descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.driver.get_wait_descriptor()
    }

    /// Makes progress, and returns `None` if anything happened. Otherwise the
    /// [descriptor](Self::wait_descriptor) becomes readable when there is work. Wait for it for at
    /// most the returned time, with no other call on this endpoint in between, and then call this
    /// again.
    pub fn prepare_wait(&mut self) -> Option<Duration> {
        let collective_count = self.collectives.len();
        self.collectives.advance(&mut self.driver);
        let timeout = self.driver.run_as_waiter(Driver::prepare_sleep);
        timeout.filter(|_| self.collectives.len() == collective_count)
    }

    /// The interface for libraries that manage buffers themselves.
    ///
    /// # Safety
    /// An id that the driver returns must not be used after its operation has been collected, its
    /// claim received or its window revoked: it may then identify a part of a request, whose buffer
    /// would be freed in flight. The driver must stay in its endpoint.
    #[inline]
    #[allow(unsafe_code, reason = "it is the entry to the foreign interface")]
    pub unsafe fn raw(&mut self) -> &mut Driver {
        &mut self.driver
    }

    /// Waits until every message sent so far, or the request to send of a large one, is in its
    /// receiver's memory. Fails if a peer died or was lost before it had them all.
    pub fn flush(&mut self) -> Result<()> {
        self.driver.flush()
    }

    /// Waits at most `timeout` for the event that a peer has left this open job. It concerns a peer
    /// that this endpoint has sent to, received from or waited for.
    pub fn departure(&mut self, timeout: Duration) -> Option<Departure> {
        let mut departure = None;
        self.driver.wait_until(Instant::now().checked_add(timeout), |driver| {
            departure = driver.next_departure();
            departure.is_some() || driver.check_usable().is_err()
        });
        departure
    }

    /// Frees the state of a peer that has left this open job, with any messages
    /// from it that were not received. Using `peer` afterwards gives an error.
    pub fn forget(&mut self, peer: Peer) -> Result<()> {
        self.driver.forget_peer(peer)
    }

    /// Leaves the job. Receives are cancelled and windows revoked; then it lingers until every
    /// send has ended and been acknowledged. Fails as [`flush`](Self::flush) does.
    ///
    /// While its service is down, messages to other nodes wait up to `restart_timeout` for the next.
    ///
    /// An endpoint that is dropped in a panic does not linger, and its peers learn that it died.
    pub fn close(mut self) -> Result<()> {
        self.collectives.close(&mut self.driver)?;
        self.driver.close()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = self.collectives.close(&mut self.driver);
        self.print_stats_if_enabled();
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}
