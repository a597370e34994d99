"""Collectives."""

from __future__ import annotations

from collections.abc import Sequence

from . import _native
from ._request import Request
from ._types import Buffer, ReduceOp


class Group:
    """Some or all of a job's ranks, numbered from zero. `Job` is the group of all of them.

    Ranks must start collectives in the same order, also on different groups of one job. A
    collective cannot be cancelled, so at its `timeout` this rank's endpoint is aborted.
    """

    def __init__(self, group: _native.Group, job: Group | None = None) -> None:
        self._group = group
        # It keeps the job from being closed.
        self._job = job

    @property
    def rank(self) -> int:
        """This rank's number in the group."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return self._group.size

    def list_job_ranks(self) -> list[int]:
        """Returns each member's rank in the job, for messages to and from it."""
        return self._group.list_job_ranks()

    def _wrap_subgroup(self, group: _native.Group) -> Group:
        return Group(group, self)

    def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once all ranks have called it."""
        self._group.barrier(timeout).complete()

    def ibarrier(self, *, timeout: float | None = None) -> Request[None]:
        """Starts `barrier`."""
        return Request(self, self._group.barrier(timeout))

    def broadcast(self, data: Buffer, root: int = 0, *, timeout: float | None = None) -> None:
        """Copies the root's `data` to every other rank's."""
        self._group.broadcast(data, root, timeout).complete()

    def ibroadcast(
        self, data: Buffer, root: int = 0, *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `broadcast`."""
        return Request(self, self._group.broadcast(data, root, timeout))

    def allreduce(
        self, data: Buffer, op: ReduceOp = "sum", *, timeout: float | None = None
    ) -> None:
        """Combines all ranks' `data` element by element, in place. All get the same bits."""
        self._group.allreduce(data, op, timeout).complete()

    def iallreduce(
        self, data: Buffer, op: ReduceOp = "sum", *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `allreduce`."""
        return Request(self, self._group.allreduce(data, op, timeout))

    def reduce(
        self,
        input: Buffer,
        output: Buffer,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        timeout: float | None = None,
    ) -> None:
        """Combines all ranks' `input` into the root's `output`. The others' may be None."""
        self._group.reduce(input, output, root, op, timeout).complete()

    def ireduce(
        self,
        input: Buffer,
        output: Buffer,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        timeout: float | None = None,
    ) -> Request[None]:
        """Starts `reduce`."""
        return Request(self, self._group.reduce(input, output, root, op, timeout))

    def reduce_scatter(
        self, input: Buffer, output: Buffer, op: ReduceOp = "sum", *, timeout: float | None = None
    ) -> None:
        """Combines all ranks' `input`, and gives each rank its block of the result."""
        self._group.reduce_scatter(input, output, op, timeout).complete()

    def ireduce_scatter(
        self, input: Buffer, output: Buffer, op: ReduceOp = "sum", *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `reduce_scatter`."""
        return Request(self, self._group.reduce_scatter(input, output, op, timeout))

    def gather(
        self, input: Buffer, output: Buffer, root: int = 0, *, timeout: float | None = None
    ) -> None:
        """Gathers all ranks' `input` in the root's `output`. The others' may be None."""
        self._group.gather(input, output, root, timeout).complete()

    def igather(
        self, input: Buffer, output: Buffer, root: int = 0, *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `gather`."""
        return Request(self, self._group.gather(input, output, root, timeout))

    def scatter(
        self, input: Buffer, output: Buffer, root: int = 0, *, timeout: float | None = None
    ) -> None:
        """Gives each rank its block of the root's `input`. The others' may be None."""
        self._group.scatter(input, output, root, timeout).complete()

    def iscatter(
        self, input: Buffer, output: Buffer, root: int = 0, *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `scatter`."""
        return Request(self, self._group.scatter(input, output, root, timeout))

    def allgather(self, input: Buffer, output: Buffer, *, timeout: float | None = None) -> None:
        """Gathers all ranks' `input` in every rank's `output`, in rank order."""
        self._group.allgather(input, output, timeout).complete()

    def iallgather(
        self, input: Buffer, output: Buffer, *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `allgather`."""
        return Request(self, self._group.allgather(input, output, timeout))

    def alltoall(self, input: Buffer, output: Buffer, *, timeout: float | None = None) -> None:
        """Sends each rank its block of `input`, and fills `output` from all ranks."""
        self._group.alltoall(input, output, timeout).complete()

    def ialltoall(
        self, input: Buffer, output: Buffer, *, timeout: float | None = None
    ) -> Request[None]:
        """Starts `alltoall`."""
        return Request(self, self._group.alltoall(input, output, timeout))

    def alltoallv(
        self,
        input: Buffer,
        input_counts: Sequence[int],
        output: Buffer,
        output_counts: Sequence[int],
        *,
        timeout: float | None = None,
    ) -> None:
        """Like `alltoall`, with a count of elements for each of the contiguous blocks."""
        self._group.alltoallv(input, input_counts, output, output_counts, timeout).complete()

    def ialltoallv(
        self,
        input: Buffer,
        input_counts: Sequence[int],
        output: Buffer,
        output_counts: Sequence[int],
        *,
        timeout: float | None = None,
    ) -> Request[None]:
        """Starts `alltoallv`."""
        return Request(
            self, self._group.alltoallv(input, input_counts, output, output_counts, timeout)
        )

    def split(self, color: int, key: int = 0, *, timeout: float | None = None) -> Group:
        """Forms a group of the ranks with the same `color`, ordered by `key` and then by rank."""
        return self._wrap_subgroup(self._group.split(color, key, timeout).complete())

    def isplit(self, color: int, key: int = 0, *, timeout: float | None = None) -> Request[Group]:
        """Starts `split`."""
        return Request(self, self._group.split(color, key, timeout), self._wrap_subgroup)
