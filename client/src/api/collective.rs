//! The collectives of a job, and of a group within it.

use std::pin::pin;
use std::task::Poll;

use zerocopy::IntoBytes;

use crate::borrowed::poll_with;
use crate::collective::agreement::Communicator;
use crate::collective::agreement::signature::{CallSignature, CollectiveKind};
use crate::collective::group::{Group, split_group};
use crate::collective::operator::{ByteOperator, Operator, TypedOperator};
use crate::collective::queue::CollectiveQueue;
use crate::collective::select::{alltoall, broadcast, gather, reduce};
use crate::driver::Driver;
use crate::{Collective, Element, Endpoint, Error, Job, Result, Running};

/// A job's collectives, confined to a [`Group`]. Roots and blocks use the group's ranks.
pub struct Within<'a> {
    endpoint: &'a mut Endpoint,
    group: &'a Group,
}

/// Runs a collective to completion, after all queued collectives.
struct BlockingRunner<'a>(&'a mut Driver, &'a mut CollectiveQueue);

impl BlockingRunner<'_> {
    #[inline]
    fn block_on<T>(self, collective: impl Future<Output = Result<T>>) -> Result<T> {
        let Self(driver, queue) = self;
        let (mut collective, mut result) = (pin!(collective), Poll::Pending);
        driver.wait_until(None, |driver| {
            if queue.advance(driver) {
                result = poll_with(driver, collective.as_mut());
            }
            result.is_ready()
        });
        if let Poll::Ready(result) = result { result } else { Err(Error::Forked) }
    }
}

impl Job {
    /// All of the job's ranks, as a group.
    pub fn world(&self) -> Group {
        self.world.get_or_init(|| Group::world(&self.endpoint.driver)).clone()
    }

    /// Forms a group of the distinct ranks `members`, or of all ranks, without communication.
    /// Returns `None` unless this rank is a member.
    ///
    /// The caller guarantees that all members make the same calls on it, with valid arguments, as
    /// an MPI program does. A large allreduce, allgather or alltoall then omits the argument check.
    /// Create only one group of all ranks, and end with a barrier on it before closing the job.
    #[doc(hidden)]
    pub fn create_trusted_group(&self, members: Option<Vec<u32>>) -> Option<Group> {
        Group::new_trusted(&self.endpoint.driver, members)
    }

    /// The collectives of one of this rank's groups. Panics if it is another endpoint's.
    pub fn within<'a>(&'a mut self, group: &'a Group) -> Within<'a> {
        self.driver.owner_id().assert_owns(group.0.owner);
        Within { endpoint: self, group }
    }

    #[inline]
    fn get_runner_and_group(&mut self) -> (BlockingRunner<'_>, &Communicator) {
        let Endpoint { driver, collectives, .. } = &mut self.endpoint;
        let world = self.world.get_or_init(|| Group::world(driver));
        (BlockingRunner(driver, collectives), &world.0)
    }
}

impl Within<'_> {
    /// [`allreduce_into`](Self::allreduce_into) with an operator that is selected at run time.
    /// Without `input`, it works in place.
    #[doc(hidden)]
    pub fn allreduce_bytes(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        operator: &dyn ByteOperator,
    ) -> Result<()> {
        let (runner, group) = self.get_runner_and_group();
        runner.block_on(reduce::allreduce(group, input, output, operator))
    }

    /// An allgather, or with `is_alltoall` an alltoall, of a trusted group on one node, in which each
    /// rank reads the others' `input`. Without `input`, an allgather works in place. It returns
    /// false on all ranks if an input is not in shared memory, and has then moved no data.
    #[doc(hidden)]
    pub fn try_mapped_exchange(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        is_alltoall: bool,
    ) -> Result<bool> {
        let (runner, group) = self.get_runner_and_group();
        runner.block_on(alltoall::try_mapped_exchange(group, input, output, is_alltoall))
    }

    /// [`reduce`](Self::reduce) with an operator that is selected at run time.
    #[doc(hidden)]
    pub fn reduce_bytes(
        &mut self,
        root: usize,
        input: &[u8],
        output: &mut [u8],
        operator: &dyn ByteOperator,
    ) -> Result<()> {
        let (runner, group) = self.get_runner_and_group();
        runner.block_on(reduce::reduce(group, root, input, output, operator))
    }

    #[inline]
    fn get_runner_and_group(&mut self) -> (BlockingRunner<'_>, &Communicator) {
        (BlockingRunner(&mut self.endpoint.driver, &mut self.endpoint.collectives), &self.group.0)
    }
}

macro_rules! collectives {
    () => {
        /// Returns once all ranks have called it.
        pub fn barrier(&mut self) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            runner.block_on(
                group.agree_on_call(CallSignature::new(CollectiveKind::Barrier, 0), Ok(())),
            )
        }

        /// Copies the root's `data` to every other rank's.
        pub fn broadcast<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            runner.block_on(broadcast::broadcast(group, root, data.as_mut_bytes()))
        }

        /// Combines all ranks' `input`, element by element, into the root's `output`. The others'
        /// is not used, and may be empty.
        pub fn reduce<T: Element>(
            &mut self,
            root: usize,
            input: &[T],
            output: &mut [T],
            operator: impl Operator<T>,
        ) -> Result<()> {
            let ((runner, group), operator) =
                (self.get_runner_and_group(), TypedOperator::new(operator));
            let (input, output) = (input.as_bytes(), output.as_mut_bytes());
            runner.block_on(reduce::reduce(group, root, input, output, &operator))
        }

        /// Replaces each of `values` by that element of all ranks, combined. All get the same bits.
        pub fn allreduce<T: Element>(
            &mut self,
            values: &mut [T],
            operator: impl Operator<T>,
        ) -> Result<()> {
            let ((runner, group), operator) =
                (self.get_runner_and_group(), TypedOperator::new(operator));
            runner.block_on(reduce::allreduce(group, None, values.as_mut_bytes(), &operator))
        }

        /// Like [`allreduce`](Self::allreduce), but does not modify `input`.
        pub fn allreduce_into<T: Element>(
            &mut self,
            input: &[T],
            output: &mut [T],
            operator: impl Operator<T>,
        ) -> Result<()> {
            let ((runner, group), operator) =
                (self.get_runner_and_group(), TypedOperator::new(operator));
            let (input, output) = (input.as_bytes(), output.as_mut_bytes());
            runner.block_on(reduce::allreduce(group, Some(input), output, &operator))
        }

        /// Combines all ranks' `input`, which has a block for each rank, and gives each its block.
        pub fn reduce_scatter<T: Element>(
            &mut self,
            input: &[T],
            output: &mut [T],
            operator: impl Operator<T>,
        ) -> Result<()> {
            let ((runner, group), operator) =
                (self.get_runner_and_group(), TypedOperator::new(operator));
            let (input, output) = (input.as_bytes(), output.as_mut_bytes());
            runner.block_on(reduce::reduce_scatter(group, input, output, &operator))
        }

        /// Gathers all ranks' `input` in the root's `output`, in the order of their ranks. The
        /// others' is not used, and may be empty.
        pub fn gather<T: Element>(
            &mut self,
            root: usize,
            input: &[T],
            output: &mut [T],
        ) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            runner.block_on(gather::gather(group, root, input.as_bytes(), output.as_mut_bytes()))
        }

        /// Gives each rank its block of the root's `input`. The others' is not used, and may be
        /// empty.
        pub fn scatter<T: Element>(
            &mut self,
            root: usize,
            input: &[T],
            output: &mut [T],
        ) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            runner.block_on(gather::scatter(group, root, input.as_bytes(), output.as_mut_bytes()))
        }

        /// Gathers all ranks' `input` in every rank's `output`, in the order of their ranks.
        pub fn allgather<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            let (input, output) = (input.as_bytes(), output.as_mut_bytes());
            runner.block_on(gather::allgather(group, CollectiveKind::Allgather, input, output))
        }

        /// Sends each rank its block of `input`, and fills each block of `output` from its rank.
        pub fn alltoall<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            runner.block_on(alltoall::alltoall(group, input.as_bytes(), output.as_mut_bytes()))
        }

        /// Like [`alltoall`](Self::alltoall), with a count of elements for each block. The blocks
        /// are contiguous, from offset zero.
        pub fn alltoallv<T: Element>(
            &mut self,
            input: &[T],
            input_counts: &[usize],
            output: &mut [T],
            output_counts: &[usize],
        ) -> Result<()> {
            let (runner, group) = self.get_runner_and_group();
            let input = (input.as_bytes(), input_counts);
            let output = (output.as_mut_bytes(), output_counts);
            runner.block_on(alltoall::alltoallv(group, input, output, size_of::<T>()))
        }

        /// Forms a group of the ranks that give the same `color`, numbered in the order of their
        /// `key`s and then of their ranks.
        pub fn split(&mut self, color: usize, key: usize) -> Result<Group> {
            let (runner, group) = self.get_runner_and_group();
            runner.block_on(split_group(group, color, key))
        }
    };
}

/// Collectives. Every rank must make the same calls in the same order. If they differ in kind,
/// length, root or operator, all get [`Error::Mismatch`] and can continue.
///
/// ```
/// use trunkline::{Max, Sum};
///
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let mut field = vec![1.5; 100_000];
/// job.allreduce(&mut field, Sum)?;
/// assert_eq!(field[0], 1.5 * job.size() as f64);
///
/// let (own, mut last) = ([job.rank()], [0]);
/// job.allreduce_into(&own, &mut last, Max)?;
/// assert_eq!(last[0], job.size() - 1);
///
/// // The lowest cost, and the rank that has it.
/// let mut best = [[70, job.rank()]];
/// job.allreduce(&mut best, |left: [usize; 2], right| left.min(right))?;
/// assert_eq!(best, [[70, 0]]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl Job {
    collectives!();
}

impl Within<'_> {
    collectives!();
}

impl Endpoint {
    /// [`Job::start`] for a library that keeps only the endpoint.
    #[doc(hidden)]
    pub fn start_collective<T: Send + 'static>(&mut self, collective: Collective<T>) -> Running<T> {
        let running = self.collectives.push(&self.driver, collective);
        self.collectives.advance(&mut self.driver);
        running
    }
}

impl Job {
    /// Starts a collective, after any in progress. It progresses in calls of
    /// [`progress`](Endpoint::progress), [`is_finished`](Self::is_finished),
    /// [`finish`](Self::finish) and other collectives. Panics if its group is another endpoint's.
    pub fn start<T: Send + 'static>(&mut self, collective: Collective<T>) -> Running<T> {
        self.endpoint.start_collective(collective)
    }

    /// Makes progress, and returns whether [`finish`](Self::finish) would return at once.
    pub fn is_finished<T>(&mut self, running: &Running<T>) -> bool {
        self.progress();
        running.has_result(&self.driver) || self.driver.is_forked()
    }

    /// Waits for a collective, and returns its result.
    pub fn finish<T>(&mut self, running: Running<T>) -> Result<T> {
        let Endpoint { driver, collectives, .. } = &mut self.endpoint;
        driver.wait_until(None, |driver| {
            let is_queue_empty = collectives.advance(driver);
            running.has_result(driver) || is_queue_empty
        });
        running.into_result(driver)
    }
}
