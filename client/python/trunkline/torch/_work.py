"""The `Work` objects of the backend."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _native
from ..errors import Error, MismatchError, OperationTimeoutError, PeerError
from ._completion import CompletionThreads
from ._tensors import Finalizers


class GroupContext:
    """What a group's operations share. It does not refer to the group, so that can be collected."""

    def __init__(
        self, endpoint: _native.Endpoint, global_ranks: Sequence[int], timeout: float
    ) -> None:
        self._endpoint = endpoint
        # Empty for the default group.
        self.global_ranks = global_ranks
        self.timeout = timeout
        self.completion_threads = CompletionThreads()
        # The collectives whose finalizers have not run, in the order of their start.
        self.unfinalized_works: dict[Work, None] = {}

    def get_global_rank(self, member: int) -> int:
        return self.global_ranks[member] if self.global_ranks else member

    def complete_requests(
        self, requests: Sequence[_native.Request[Any]], finalizers: Finalizers
    ) -> None:
        """Waits for `requests`, and runs `finalizers` if all have succeeded."""
        try:
            for request in requests:
                request.complete()
        except PeerError as error:
            if self.global_ranks:
                member, error.peer = error.peer, self.global_ranks[error.peer]
                name = f"rank {error.peer} (rank {member} of its subgroup)"
                error.args = (re.sub(r"^rank \d+", name, str(error)),)
            raise
        except MismatchError:
            if len(requests) > 1:
                # The remaining ones could match other ranks' later collectives.
                self._endpoint.abort("its collectives did not match those of the other ranks")
            raise
        except OperationTimeoutError as error:
            error.args = (
                "a collective exceeded its timeout and this rank has left the process group",
            )
            raise
        if finalizers:
            # Unlike `no_grad`, this also allows changes to inference tensors.
            with torch.inference_mode():
                for finalize in finalizers:
                    finalize()


class Work(dist.Work):
    """A collective in progress. Its timeout runs from its start."""

    def __init__(
        self,
        context: GroupContext,
        requests: Sequence[_native.Request[Any]],
        outputs: list[Tensor],
        finalizers: Finalizers,
    ) -> None:
        super().__init__()
        self._context = context
        self._requests = requests
        self._outputs = outputs
        self._finalizers = finalizers
        self._lock = threading.Lock()
        self._is_finished = False
        self._error: Exception | None = None
        self._source_future: Future | None = None
        self._future: Future | None = None

    def finish(self) -> None:
        """Waits for the operation, and records its result once."""
        for request in self._requests:
            request.wait()
        with self._lock:
            if not self._is_finished:
                try:
                    self._context.complete_requests(self._requests, self._finalizers)
                except Exception as error:
                    self._error = error
                self._is_finished, self._finalizers = True, []
                self._context.unfinalized_works.pop(self, None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and self._requests and not self._requests[-1].wait(timeout.total_seconds()):
            raise OperationTimeoutError(f"the wait for the operation timed out after {timeout}")
        self.finish()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if all(request.wait(0) for request in self._requests):
            self.finish()
        return self._is_finished

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future:
        with self._lock:
            if self._future is not None:
                return self._future
            self._source_future = Future()
            # To C++ callers such as DDP, `set_exception` only sets a value. An exception in a
            # callback is a real error of the future that `then` returns.
            future = self._future = self._source_future.then(Future.wait)
        self._schedule_completion()
        return future

    def _schedule_completion(self) -> None:
        self._context.completion_threads.submit_work(self)

    def resolve_future(self) -> None:
        assert self._source_future is not None
        try:
            self.wait()
        except Exception as error:
            self._source_future.set_exception(error)
        else:
            self._source_future.set_result(self._outputs)


class MessageWork(Work):
    """A send or a receive. As in Gloo, its timeout runs only during `wait`."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        (request,) = self._requests
        if not timeout and not request.wait(self._context.timeout):
            request.cancel()
            try:
                return super().wait()
            except Error as error:
                message = f"the operation timed out after {self._context.timeout:g} s"
                raise OperationTimeoutError(message) from error
        return super().wait(timeout)

    def _source_rank(self) -> int:
        self.wait()
        return int(self._requests[0].complete().source)

    def source_rank(self) -> int:
        return self._source_rank()

    def _schedule_completion(self) -> None:
        # Messages end in any order.
        threading.Thread(target=self.resolve_future, name="trunkline", daemon=True).start()


class CompletedWork(dist.Work):
    """The result of a synchronous collective."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future:
        future = Future()
        future.set_result([])
        return future
