"""Operations in progress."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from . import _native

if TYPE_CHECKING:
    from asyncio import CancelledError

T = TypeVar("T")


class Request(Generic[T]):
    """An operation that progresses in the background. `await` it, or call `result`.

    Its buffers cannot be freed or resized until it has ended, even if the request is dropped.
    """

    __slots__ = ("_convert", "_endpoint", "_request", "_steps_by_task")

    def __init__(
        self,
        endpoint: object,
        request: _native.Request[Any],
        convert: Callable[[Any], T] | None = None,
    ) -> None:
        # An endpoint closes when its last reference is dropped.
        self._endpoint = endpoint
        self._request = request
        self._convert = convert
        self._steps_by_task: dict[object, Generator[Any, None, T]] = {}
        request.move_to_background()

    def done(self) -> bool:
        """Returns whether the operation has ended."""
        return self._request.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the operation has ended within `timeout` seconds. It cancels nothing."""
        return self._request.wait(timeout)

    def result(self) -> T:
        """Waits until the operation has ended, and returns its result or raises its error."""
        self._request.wait()
        value = self._request.complete()
        return cast("T", value) if self._convert is None else self._convert(value)

    def cancel(self) -> bool:
        """Asks that the operation end, as at its timeout. `result` then tells whether it succeeded.

        Returns False for a collective in progress, which cannot be cancelled.
        """
        return self._request.cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return self._run_steps(None)

    def _run_steps(self, cancellation: CancelledError | None) -> Generator[Any, None, T]:
        if cancellation is not None or not self.done():
            # Importing asyncio would double the import time of programs that do not use it.
            from ._asyncio import wait_for_request

            yield from wait_for_request(self._request, cancellation).__await__()
        return self.result()

    # With the coroutine protocol, a task that is cancelled before its first step still cancels the
    # operation. Only asyncio calls these methods.

    def send(self, value: None) -> Any:
        return self._resume_task(None)

    def throw(self, error: BaseException) -> Any:
        return self._resume_task(error)

    def close(self) -> None:
        self.cancel()

    def _resume_task(self, error: BaseException | None) -> Any:
        import asyncio

        task = asyncio.current_task()
        steps = self._steps_by_task.pop(task, None)
        if steps is None and isinstance(error, asyncio.CancelledError):
            steps, error = self._run_steps(error), None
        steps = steps or self._run_steps(None)
        future = steps.send(None) if error is None else steps.throw(error)
        self._steps_by_task[task] = steps
        return future
