"""Endpoints and jobs: messages, regions and one-sided access."""

from __future__ import annotations

import contextlib
import sys
import weakref
from os import PathLike
from types import TracebackType
from typing import Self

from . import _native
from ._group import Group
from ._native import Address, Departure, Handle, Status
from ._request import Request
from ._types import Buffer, Ranges
from .errors import Error, InvalidArgumentError

CLOSE_TIMEOUT = 30.0
_WORD_MASK = 2**64 - 1


def close_unreferenced(endpoint: _native.Endpoint) -> None:
    """Closes an endpoint that was collected, or is still open when the interpreter exits."""
    # After an uncaught exception the peers may never take part in what is in progress.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        endpoint.abort("the program has failed")
    with contextlib.suppress(Error):
        endpoint.close(CLOSE_TIMEOUT)


def _revoke_unreferenced(endpoint: _native.Endpoint, handle: Handle) -> None:
    with contextlib.suppress(Error):
        endpoint.revoke(handle, None).move_to_background()


def _discard_result(_result: object) -> None:
    pass


def _get_previous_value(status: Status) -> int:
    return status.immediate or 0


def _select_ranges(offset: int, ranges: Ranges | None) -> Ranges | int:
    if ranges is None:
        return offset.__index__()
    if offset != 0:
        raise InvalidArgumentError(f"offset is {offset}, but must be 0 if there are ranges")
    return ranges


class Window:
    """A buffer that peers access through its `handle`. Dropping the window revokes it."""

    def __init__(self, endpoint: Endpoint, handle: Handle) -> None:
        self._endpoint = endpoint
        self.handle = handle
        self._finalizer = weakref.finalize(self, _revoke_unreferenced, endpoint._endpoint, handle)

    def revoke(self, *, timeout: float | None = None) -> None:
        """Refuses further accesses, and waits for those in progress.

        After `timeout`, accesses to a buffer that is not a region continue without that buffer.
        """
        self.irevoke(timeout=timeout).result()

    def irevoke(self, *, timeout: float | None = None) -> Request[None]:
        """Starts `revoke`."""
        request = self._endpoint._endpoint.revoke(self.handle, timeout)
        self._finalizer.detach()
        return Request(self._endpoint, request, _discard_result)


class Endpoint:
    """One attachment to a job, which any number of threads and tasks can use at once.

    A peer is an integer: a rank, or in an open job the result of `connect` or a `Status.source`.
    Each call that waits has a form that starts with `i` and returns a `Request`. At its `timeout`,
    in seconds, an operation is cancelled and releases its buffer, whatever the peer does.
    """

    def __init__(self, endpoint: _native.Endpoint) -> None:
        self._endpoint = endpoint
        weakref.finalize(self, close_unreferenced, endpoint)

    @staticmethod
    def open(job: str, *, socket: str | PathLike[str] | None = None) -> Endpoint:
        """Attaches to this user's open job named `job`, which is created if it does not exist."""
        return Endpoint(_native.Endpoint.open(job, socket))

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Cancels receives, revokes windows, waits for sends and collectives, and leaves the job.

        After `timeout` it aborts the endpoint, and raises `OperationTimeoutError`.
        """
        self._endpoint.close(timeout)

    def abort(self, reason: str = "abort was called") -> None:
        """Leaves the job at once. Peers are told that this endpoint has died."""
        self._endpoint.abort(reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exception is None or isinstance(exception, SystemExit):
            self.close()
        else:
            self.abort(f"its block raised {exception!r}")

    @property
    def address(self) -> Address:
        """The address by which others reach this endpoint."""
        return self._endpoint.get_address(None)

    def address_of(self, peer: int) -> Address:
        """Returns the address of `peer`."""
        return self._endpoint.get_address(peer)

    def connect(self, address: Address) -> int:
        """Returns the peer at `address`. Nothing is sent until it is used."""
        return self._endpoint.connect(address)

    def publish(self, name: str) -> None:
        """Gives this endpoint a name on its node, for as long as it lives."""
        self._endpoint.publish(name)

    def resolve(self, name: str, node: str = "") -> Address:
        """Finds the endpoint with `name` on `node`: `HOST`, `HOST:PORT`, or empty for this one."""
        return self._endpoint.resolve(name, node)

    def forget(self, peer: int) -> None:
        """Frees the state of a peer that has departed, with its messages that were not received."""
        self._endpoint.forget(peer)

    def reconnect(self, peer: int, *, timeout: float | None = 30.0) -> int:
        """Starts again with an unreachable or disconnected `peer`, and returns its new number."""
        return self._endpoint.reconnect(peer, timeout)

    def alloc(self, nbytes: int) -> memoryview:
        """Allocates a zeroed region: shared memory that is transferred with no staging copy."""
        return memoryview(self._endpoint.alloc(nbytes))

    def expose(self, buffer: Buffer, *, writable: bool = False) -> Window:
        """Lets the job's endpoints read `buffer`, and with `writable` also write it."""
        return Window(self, self._endpoint.expose(buffer, writable))

    def _start_atomic(
        self,
        name: str,
        handle: Handle,
        target: tuple[int, int],
        operand: int,
        expected: int,
        timeout: float | None,
    ) -> _native.Request[Status]:
        operands = (int(operand) & _WORD_MASK, int(expected) & _WORD_MASK)
        return self._endpoint.atomic(name, handle, target, operands, timeout)

    def send(
        self,
        peer: int,
        data: Buffer,
        tag: int = 0,
        *,
        immediate: int | None = None,
        synchronous: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Sends `data`, and returns when it may be changed.

        A large or `synchronous` send waits for its receive. `immediate` is 64 more bits of data.
        """
        self._endpoint.send(peer, data, tag, immediate, synchronous, timeout).complete()

    def isend(
        self,
        peer: int,
        data: Buffer,
        tag: int = 0,
        *,
        immediate: int | None = None,
        synchronous: bool = False,
        timeout: float | None = None,
    ) -> Request[None]:
        """Starts `send`."""
        return Request(
            self,
            self._endpoint.send(peer, data, tag, immediate, synchronous, timeout),
            _discard_result,
        )

    def recv(
        self,
        buffer: Buffer,
        source: int | None = None,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Status:
        """Receives the earliest matching message into the start of `buffer`.

        None matches any `source` or `tag`. The bits of `ignore` are not compared.
        """
        return self._endpoint.recv(buffer, (source, tag, ignore), timeout).complete()

    def irecv(
        self,
        buffer: Buffer,
        source: int | None = None,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Request[Status]:
        """Starts `recv`."""
        return Request(self, self._endpoint.recv(buffer, (source, tag, ignore), timeout))

    def recv_bytes(
        self,
        source: int | None = None,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> tuple[bytes, Status]:
        """Like `recv`, but returns a copy of a message of any length."""
        return self._endpoint.recv_bytes((source, tag, ignore), timeout).complete()

    def irecv_bytes(
        self,
        source: int | None = None,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Request[tuple[bytes, Status]]:
        """Starts `recv_bytes`."""
        return Request(self, self._endpoint.recv_bytes((source, tag, ignore), timeout))

    def probe(
        self,
        source: int | None = None,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Status:
        """Waits for a message that `recv` would take, and describes it."""
        return self._endpoint.probe((source, tag, ignore), timeout).complete()

    def iprobe(
        self,
        source: int | None = None,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Request[Status]:
        """Starts `probe`."""
        return Request(self, self._endpoint.probe((source, tag, ignore), timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until every message that was sent is in its receiver's memory."""
        self._endpoint.flush(timeout).complete()

    def iflush(self, *, timeout: float | None = None) -> Request[None]:
        """Starts `flush`."""
        return Request(self, self._endpoint.flush(timeout))

    def departure(self, *, timeout: float | None = None) -> Departure:
        """Waits for the event that a peer has left this open job."""
        return self._endpoint.departure(timeout).complete()

    def ideparture(self, *, timeout: float | None = None) -> Request[Departure]:
        """Starts `departure`."""
        return Request(self, self._endpoint.departure(timeout))

    def disconnect(self, peer: int, *, timeout: float | None = None) -> None:
        """Treats `peer` as unreachable from now on, and waits until its operations have failed.

        After `timeout` it raises `OperationTimeoutError`, and the disconnection continues.
        """
        self._endpoint.disconnect(peer, timeout).complete()

    def idisconnect(self, peer: int, *, timeout: float | None = None) -> Request[None]:
        """Starts `disconnect`."""
        return Request(self, self._endpoint.disconnect(peer, timeout))

    def put(
        self,
        handle: Handle,
        data: Buffer,
        offset: int = 0,
        *,
        ranges: Ranges | None = None,
        notify: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Writes `data` at `offset` bytes into a window, or each of its `ranges`.

        A range is (local offset, remote offset, length) in bytes. Once all are written, the
        window's owner gets an empty message with the tag `notify`, unless that is None.
        """
        self._endpoint.access(
            True, handle, data, _select_ranges(offset, ranges), notify, timeout
        ).complete()

    def iput(
        self,
        handle: Handle,
        data: Buffer,
        offset: int = 0,
        *,
        ranges: Ranges | None = None,
        notify: int | None = None,
        timeout: float | None = None,
    ) -> Request[None]:
        """Starts `put`."""
        return Request(
            self,
            self._endpoint.access(
                True, handle, data, _select_ranges(offset, ranges), notify, timeout
            ),
            _discard_result,
        )

    def get(
        self,
        handle: Handle,
        buffer: Buffer,
        offset: int = 0,
        *,
        ranges: Ranges | None = None,
        notify: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Fills `buffer` from `offset` bytes into a window; otherwise like `put`."""
        self._endpoint.access(
            False, handle, buffer, _select_ranges(offset, ranges), notify, timeout
        ).complete()

    def iget(
        self,
        handle: Handle,
        buffer: Buffer,
        offset: int = 0,
        *,
        ranges: Ranges | None = None,
        notify: int | None = None,
        timeout: float | None = None,
    ) -> Request[None]:
        """Starts `get`."""
        return Request(
            self,
            self._endpoint.access(
                False, handle, buffer, _select_ranges(offset, ranges), notify, timeout
            ),
            _discard_result,
        )

    def fetch_add(
        self,
        handle: Handle,
        offset: int,
        value: int,
        *,
        width: int = 8,
        timeout: float | None = None,
    ) -> int:
        """Adds to the unsigned word of `width` bytes at `offset`. Returns its previous value."""
        return _get_previous_value(
            self._start_atomic("fetch_add", handle, (offset, width), value, 0, timeout).complete()
        )

    def ifetch_add(
        self,
        handle: Handle,
        offset: int,
        value: int,
        *,
        width: int = 8,
        timeout: float | None = None,
    ) -> Request[int]:
        """Starts `fetch_add`."""
        return Request(
            self,
            self._start_atomic("fetch_add", handle, (offset, width), value, 0, timeout),
            _get_previous_value,
        )

    def swap(
        self,
        handle: Handle,
        offset: int,
        value: int,
        *,
        width: int = 8,
        timeout: float | None = None,
    ) -> int:
        """Replaces the word at `offset`, and returns its previous value."""
        return _get_previous_value(
            self._start_atomic("swap", handle, (offset, width), value, 0, timeout).complete()
        )

    def iswap(
        self,
        handle: Handle,
        offset: int,
        value: int,
        *,
        width: int = 8,
        timeout: float | None = None,
    ) -> Request[int]:
        """Starts `swap`."""
        return Request(
            self,
            self._start_atomic("swap", handle, (offset, width), value, 0, timeout),
            _get_previous_value,
        )

    def compare_swap(
        self,
        handle: Handle,
        offset: int,
        expected: int,
        value: int,
        *,
        width: int = 8,
        timeout: float | None = None,
    ) -> int:
        """Replaces the word at `offset` if it is `expected`, and returns its previous value."""
        return _get_previous_value(
            self._start_atomic(
                "compare_swap", handle, (offset, width), value, expected, timeout
            ).complete()
        )

    def icompare_swap(
        self,
        handle: Handle,
        offset: int,
        expected: int,
        value: int,
        *,
        width: int = 8,
        timeout: float | None = None,
    ) -> Request[int]:
        """Starts `compare_swap`."""
        return Request(
            self,
            self._start_atomic("compare_swap", handle, (offset, width), value, expected, timeout),
            _get_previous_value,
        )


class Job(Endpoint, Group):
    """A rank of a ranked job: an `Endpoint` whose peers are the ranks, and a `Group`."""

    def __init__(self, endpoint: _native.Endpoint) -> None:
        world = endpoint.get_world()
        assert world is not None
        Endpoint.__init__(self, endpoint)
        Group.__init__(self, world)

    @staticmethod
    def join(*, socket: str | PathLike[str] | None = None, timeout: float | None = None) -> Job:
        """Joins the job that the launcher started this process in, and waits for all its ranks.

        Without a launcher, the job has this one rank.
        """
        return Job(_native.Endpoint.join(None, socket, timeout))

    @staticmethod
    def join_as(
        name: str,
        rank: int,
        size: int,
        *,
        root: str = "",
        socket: str | PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> Job:
        """Like `join`, without a launcher. `root` is the bootstrap node, or empty for this one."""
        return Job(_native.Endpoint.join((name, rank, size, root), socket, timeout))
