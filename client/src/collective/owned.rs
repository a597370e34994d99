//! Nonblocking collectives, which own their buffers.

use std::ops::{Deref, DerefMut};
use std::pin::Pin;

use zerocopy::IntoBytes;

use super::agreement::Communicator;
use super::agreement::signature::{CallSignature, CollectiveKind};
use super::group::{Group, split_group};
use super::operator::{ByteOperator, Operator, TypedOperator};
use super::select::{alltoall, broadcast, gather, reduce};
use crate::driver::OwnerId;
use crate::{Element, Result};

/// A collective that has not started, and returns a `T`.
///
/// Each does what the method of [`Job`](crate::Job) with its name does, on a `Vec` or a
/// [`Buffer`](crate::Buffer), and gives the output back. Other ranks may use either form.
/// [`Job::start`](crate::Job::start) runs it without blocking.
#[must_use = "a collective does nothing until it is started"]
pub struct Collective<T> {
    pub(super) owner: OwnerId,
    pub(super) future: Pin<Box<dyn Future<Output = Result<T>> + Send>>,
}

/// Builds a `Collective` that awaits `$operation` and maps its result with `$output`.
macro_rules! collective {
    ($group:ident, $operation:expr => $output:expr) => {{
        let (owner, layout) = ($group.0.owner, $group.0.clone());
        let future = Box::pin(async move {
            let $group: &Communicator = &layout;
            $operation.await.map($output)
        });
        Collective { owner, future }
    }};
}

impl Collective<()> {
    /// Ends once all members have started it.
    pub fn barrier(group: &Group) -> Self {
        collective!(group, group.agree_on_call(CallSignature::new(CollectiveKind::Barrier, 0), Ok(())) => |()| ())
    }
}

impl Collective<Group> {
    /// Forms a group of the members that give the same `color`.
    pub fn split(group: &Group, color: usize, key: usize) -> Self {
        collective!(group, split_group(group, color, key) => |group| group)
    }
}

impl<T: Element, B: DerefMut<Target = [T]> + Send + 'static> Collective<B> {
    /// Gives every member the root's `data`.
    pub fn broadcast(group: &Group, root: usize, mut data: B) -> Self {
        collective!(group, broadcast::broadcast(group, root, data.as_mut_bytes()) => |()| data)
    }

    /// Combines all members' `values`, for each of them.
    pub fn allreduce(
        group: &Group,
        mut values: B,
        operator: impl Operator<T> + Send + 'static,
    ) -> Self {
        let operator = TypedOperator::new(operator);
        collective!(group, reduce::allreduce(group, None, values.as_mut_bytes(), &operator) => |()| values)
    }

    /// Combines all members' `input` into the root's `output`.
    pub fn reduce(
        group: &Group,
        root: usize,
        input: impl Deref<Target = [T]> + Send + 'static,
        mut output: B,
        operator: impl Operator<T> + Send + 'static,
    ) -> Self {
        let operator = TypedOperator::new(operator);
        collective!(group,
            reduce::reduce(group, root, input.as_bytes(), output.as_mut_bytes(), &operator)
            => |()| output)
    }

    /// Combines all members' `input`, and gives each its block.
    pub fn reduce_scatter(
        group: &Group,
        input: impl Deref<Target = [T]> + Send + 'static,
        mut output: B,
        operator: impl Operator<T> + Send + 'static,
    ) -> Self {
        let operator = TypedOperator::new(operator);
        collective!(group,
            reduce::reduce_scatter(group, input.as_bytes(), output.as_mut_bytes(), &operator)
            => |()| output)
    }

    /// Gathers all members' `input` in the root's `output`.
    pub fn gather(
        group: &Group,
        root: usize,
        input: impl Deref<Target = [T]> + Send + 'static,
        mut output: B,
    ) -> Self {
        collective!(group,
            gather::gather(group, root, input.as_bytes(), output.as_mut_bytes()) => |()| output)
    }

    /// Gives each member its block of the root's `input`.
    pub fn scatter(
        group: &Group,
        root: usize,
        input: impl Deref<Target = [T]> + Send + 'static,
        mut output: B,
    ) -> Self {
        collective!(group,
            gather::scatter(group, root, input.as_bytes(), output.as_mut_bytes()) => |()| output)
    }

    /// Gathers all members' `input` in every member's `output`.
    pub fn allgather(
        group: &Group,
        input: impl Deref<Target = [T]> + Send + 'static,
        mut output: B,
    ) -> Self {
        collective!(group,
            gather::allgather(group, CollectiveKind::Allgather, input.as_bytes(), output.as_mut_bytes())
            => |()| output)
    }

    /// Sends each member its block of `input`, and fills `output` from all of them.
    pub fn alltoall(
        group: &Group,
        input: impl Deref<Target = [T]> + Send + 'static,
        mut output: B,
    ) -> Self {
        collective!(group,
            alltoall::alltoall(group, input.as_bytes(), output.as_mut_bytes()) => |()| output)
    }

    /// Like [`alltoall`](Self::alltoall), with a count of elements for each block.
    pub fn alltoallv(
        group: &Group,
        input: impl Deref<Target = [T]> + Send + 'static,
        input_counts: Vec<usize>,
        mut output: B,
        output_counts: Vec<usize>,
    ) -> Self {
        collective!(group,
            alltoall::alltoallv(
                group,
                (input.as_bytes(), &input_counts),
                (output.as_mut_bytes(), &output_counts),
                size_of::<T>(),
            ) => |()| output)
    }
}

/// Reductions with an operator that is selected at run time.
#[doc(hidden)]
impl<B: DerefMut<Target = [u8]> + Send + 'static> Collective<B> {
    pub fn allreduce_bytes(
        group: &Group,
        mut values: B,
        operator: &'static dyn ByteOperator,
    ) -> Self {
        collective!(group, reduce::allreduce(group, None, &mut values, operator) => |()| values)
    }

    pub fn reduce_bytes(
        group: &Group,
        root: usize,
        input: impl Deref<Target = [u8]> + Send + 'static,
        mut output: B,
        operator: &'static dyn ByteOperator,
    ) -> Self {
        collective!(group, reduce::reduce(group, root, &input, &mut output, operator) => |()| output)
    }

    pub fn reduce_scatter_bytes(
        group: &Group,
        input: impl Deref<Target = [u8]> + Send + 'static,
        mut output: B,
        operator: &'static dyn ByteOperator,
    ) -> Self {
        collective!(group, reduce::reduce_scatter(group, &input, &mut output, operator) => |()| output)
    }
}

impl<T: 'static> Collective<T> {
    /// The same collective, with its output passed through `convert`.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U + Send + 'static) -> Collective<U> {
        let Self { owner, future } = self;
        Collective { owner, future: Box::pin(async move { future.await.map(convert) }) }
    }
}
