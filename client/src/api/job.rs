//! A rank of a ranked job, and how it joins.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use trunkline_proto::grpc::Ranked;
use trunkline_proto::socket::find_socket;

use crate::driver::{Driver, read_wait_mode};
use crate::launcher::Placement;
use crate::session::Session;
use crate::{
    Element, Endpoint, Group, Peer, Readable, RecvTag, Request, Result, SendTag, Source, Status,
    Writable,
};

/// This process's rank of a ranked job. It is an [`Endpoint`], whose peers are the ranks.
///
/// ```
/// # use trunkline::Source;
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// # /*
/// let mut job = trunkline::Job::join()?;
/// # */
/// let next = (job.rank() + 1) % job.size();
/// job.send(next, 0, &[1.5, 2.5])?;
/// let mut values = [0.0f64; 2];
/// job.recv(Source::Any, 0, &mut values)?;
/// assert_eq!(values, [1.5, 2.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Job {
    pub(crate) endpoint: Endpoint,
    /// Created by the first collective.
    pub(crate) world: OnceCell<Group>,
}

/// A rank that has attached, and waits for the others.
pub struct Joining(pub(crate) Box<Driver>);

pub(super) fn attach(socket: &Path, job: &str, ranked: Option<Ranked>) -> Result<Box<Driver>> {
    // An invalid mode is reported before other ranks can see this one.
    read_wait_mode()?;
    Driver::new(Session::attach(socket, job, ranked, None)?)
}

impl Job {
    /// Joins the job that the launcher started this process in, and waits for all its ranks.
    /// Without a launcher, the job has this one rank.
    pub fn join() -> Result<Self> {
        Self::start_joining(find_socket(), &Placement::from_env()?)?.wait()
    }

    /// Starts a job of one rank, through the service at `socket`.
    pub fn alone(socket: impl AsRef<Path>) -> Result<Self> {
        Self::start_joining(socket, &Placement::alone())?.wait()
    }

    /// Attaches with `placement`, through the service at `socket`, and does not wait for the
    /// other ranks. One thread can thus hold many ranks.
    pub fn start_joining(socket: impl AsRef<Path>, placement: &Placement) -> Result<Joining> {
        let Placement { job, rank, size, root, preconnect } = placement.clone();
        attach(socket.as_ref(), &job, Some(Ranked { rank, size, root, preconnect })).map(Joining)
    }

    /// This rank, from zero.
    #[inline]
    pub fn rank(&self) -> usize {
        self.endpoint.driver.rank().index()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.endpoint.driver.segment().job_kind().rank_count() as usize
    }

    /// Leaves the job, as [`Endpoint::close`] describes.
    pub fn close(self) -> Result<()> {
        self.endpoint.close()
    }
}

/// Methods that a [`Job`] has of its own. Through `DerefMut`, their arguments could not call
/// [`Job::rank`].
macro_rules! forward {
    ($($name:ident<$type:ident: $bound:ident>($peer:ident: $peers:ty, $tags:ty, $data:ident: $buffer:ty) -> $result:ty;)+) => {
        impl Job {$(
            #[doc = concat!("See [`Endpoint::", stringify!($name), "`].")]
            #[inline(always)]
            pub fn $name<$type: $bound>(
                &mut self,
                $peer: impl Into<$peers>,
                tag: impl Into<$tags>,
                $data: $buffer,
            ) -> $result {
                self.endpoint.$name($peer, tag, $data)
            }
        )+}
    };
}

forward! {
    send<T: Element>(to: Peer, SendTag, data: &[T]) -> Result<()>;
    recv<T: Element>(from: Source, RecvTag, buffer: &mut [T]) -> Result<Status>;
    isend<B: Readable>(to: Peer, SendTag, data: B) -> Request<B>;
    irecv<B: Writable>(from: Source, RecvTag, buffer: B) -> Request<B>;
}

impl Deref for Job {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Job {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}

impl Joining {
    /// Whether all ranks have joined, so that [`wait`](Self::wait) returns at once.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.0.poll_start()
    }

    /// Waits for all ranks, or for the service's `join_timeout`.
    pub fn wait(mut self) -> Result<Job> {
        self.0.wait_for_start()?;
        Ok(Job { endpoint: Endpoint::new(self.0), world: OnceCell::new() })
    }
}
