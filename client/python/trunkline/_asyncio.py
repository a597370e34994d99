"""Connects requests to asyncio. Each event loop reads one descriptor for all endpoints."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from typing import Any

from . import _native
from .errors import Error


class _Dispatcher:
    """Resolves the futures of one event loop as their operations end."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._queue = _native.CompletionQueue()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._tokens = itertools.count()
        loop.add_reader(self._queue.fileno(), self._resolve_futures)

    async def wait(self, request: _native.Request[Any]) -> None:
        token = next(self._tokens)
        future = self._futures[token] = asyncio.get_running_loop().create_future()
        try:
            request.notify(self._queue, token)
            await future
        finally:
            del self._futures[token]

    def _resolve_futures(self) -> None:
        for token in self._queue.take_tokens():
            future = self._futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_dispatchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Dispatcher] = (
    weakref.WeakKeyDictionary()
)


def _repeat_cancellation(task: asyncio.Task[Any], initial_count: int) -> None:
    # An `asyncio.timeout` block that has ended meanwhile has withdrawn its cancellation.
    if task.cancelling() > initial_count and task.cancel():
        task.uncancel()


async def wait_for_request(
    request: _native.Request[Any], cancellation: asyncio.CancelledError | None = None
) -> None:
    """Waits until the operation has ended. Cancelling the task cancels the operation.

    If that succeeds nevertheless, its result must not be lost, so the task is cancelled at its next
    suspension instead. `cancellation` is for a task that was cancelled before its first step.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    dispatcher = _dispatchers.get(loop)
    if dispatcher is None:
        dispatcher = _dispatchers[loop] = _Dispatcher(loop)
    initial_count = task.cancelling()
    while cancellation is None or request.cancel():
        try:
            # After a cancellation too, as the caller may then reuse the buffer at once.
            await dispatcher.wait(request)
            break
        except asyncio.CancelledError as error:
            cancellation = error
    else:
        raise cancellation
    if cancellation is not None:
        try:
            request.complete()
        except Error:
            raise cancellation from None
        loop.call_soon(_repeat_cancellation, task, initial_count)
