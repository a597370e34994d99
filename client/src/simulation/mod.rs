//! The entry points through which the service's simulator runs this library. They are not stable.
//!
//! The simulator has one thread, so nothing here blocks.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use trunkline_proto::atomic::AtomicKind;
use trunkline_proto::grpc::AttachReply;
use trunkline_proto::shm::Segment;

use crate::api::build_atomic;
pub use crate::clock::set_virtual_time;
use crate::driver::Driver;
use crate::memory::Stable;
use crate::session::Session;
pub use crate::session::{ServiceConnection, ServiceEvent};
use crate::{
    Buffer, Departure, Endpoint, Handle, Job, Readable, Request, Result, Running, Window, Writable,
};

/// The time as this thread's endpoints read it.
pub fn get_time() -> Instant {
    crate::clock::now()
}

/// The virtual time since its origin.
pub fn get_elapsed_time() -> Duration {
    crate::clock::coarse_now()
}

/// Bytes on the heap or in a region.
pub enum AnyBuffer {
    /// On the heap.
    Heap(Vec<u8>),
    /// In a region.
    Region(Buffer<u8>),
}

impl Deref for AnyBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Region(bytes) => bytes,
        }
    }
}

impl DerefMut for AnyBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Region(bytes) => bytes,
        }
    }
}

impl Stable for AnyBuffer {
    fn get_raw_parts(&mut self) -> (*const u8, usize) {
        match self {
            Self::Heap(bytes) => bytes.get_raw_parts(),
            Self::Region(bytes) => bytes.get_raw_parts(),
        }
    }
}

impl Readable for AnyBuffer {}
impl Writable for AnyBuffer {}

/// An endpoint of a ranked or an open job, with a non-blocking form of each blocking call.
///
/// Dropping it is the abrupt death of its process: it writes nothing more to shared memory.
pub struct SimulatedEndpoint {
    job: Job,
    is_closed: bool,
}

impl SimulatedEndpoint {
    /// Creates the endpoint that `reply` describes. Call [`poll_start`](Self::poll_start) next.
    pub fn new(
        job_name: &str,
        segment: Arc<Segment>,
        reply: &AttachReply,
        connection: Box<dyn ServiceConnection>,
    ) -> Result<Self> {
        let endpoint =
            Endpoint::new(Driver::new(Session::new(job_name, segment, reply, connection)?)?);
        Ok(Self { job: Job { endpoint, world: OnceCell::new() }, is_closed: false })
    }

    /// Returns whether the job is running, as [`Joining::is_ready`](crate::Joining::is_ready) does.
    pub fn poll_start(&mut self) -> Result<bool> {
        self.job.driver.poll_start()
    }

    /// Fails once the endpoint, or its ranked job as a whole, has failed.
    pub fn check_health(&self) -> Result<()> {
        self.job.driver.check_usable().and_then(|()| self.job.driver.check_job())
    }

    /// The earliest departure from an open job that has not been collected.
    pub fn next_departure(&mut self) -> Option<Departure> {
        self.job.driver.next_departure()
    }

    /// Like [`Endpoint::test`], without making progress.
    pub fn is_complete<B: Readable>(&self, request: &Request<B>) -> bool {
        request.get_pending_id(&self.job.driver).is_none_or(|id| self.job.driver.is_complete(id))
    }

    /// Like [`Job::is_finished`], without making progress.
    pub fn has_result<T>(&self, running_collective: &Running<T>) -> bool {
        running_collective.has_result(&self.job.driver)
    }

    /// Starts [`Endpoint::fetch_add`]. Its result is in [`Status::immediate`](crate::Status).
    pub fn start_fetch_add(
        &mut self,
        window: &Handle,
        offset: u64,
        operand: u64,
    ) -> Request<AnyBuffer> {
        let atomic = build_atomic(AtomicKind::FetchAdd, operand, operand);
        Request::start_with_send_buffer(
            &mut self.job.driver,
            AnyBuffer::Heap(Vec::new()),
            |driver, _| driver.start_atomic(window, offset, atomic),
        )
    }

    /// Starts [`Endpoint::revoke`].
    pub fn start_revoke<B: Readable>(&mut self, window: Window<B>) -> Request<B> {
        window.into_revocation(&mut self.job.driver)
    }

    /// Starts [`Endpoint::close`].
    pub fn start_close(&mut self) {
        self.job.driver.start_close();
    }

    /// The result of the close, once it has one. Dropping the endpoint then ends it normally.
    pub fn poll_close(&mut self) -> Option<Result<()>> {
        self.job.driver.poll_close().inspect(|_| self.is_closed = true)
    }
}

impl Deref for SimulatedEndpoint {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl DerefMut for SimulatedEndpoint {
    fn deref_mut(&mut self) -> &mut Job {
        &mut self.job
    }
}

impl Drop for SimulatedEndpoint {
    fn drop(&mut self) {
        if !self.is_closed {
            self.job.driver.simulate_death();
        }
    }
}
