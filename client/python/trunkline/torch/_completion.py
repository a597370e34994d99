"""The threads that complete a group's futures, and so run their callbacks."""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import Protocol

from ..errors import OperationTimeoutError

# How long a future waits for the callbacks of earlier ones, which may be waiting for it.
CALLBACK_TIMEOUT = 0.1


class PendingWork(Protocol):
    def finish(self) -> None:
        """Waits for the operation."""

    def resolve_future(self) -> None:
        """Completes the future, and runs its callbacks."""


class _CurrentThread(threading.local):
    # The pool to which this thread belongs, if any.
    pool: CompletionThreads | None = None


current_thread = _CurrentThread()


class CompletionThreads:
    """Completes futures in order, except that a blocked callback delays the next only briefly."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[PendingWork | None] = queue.SimpleQueue()
        # Held by the thread that has the oldest operation whose callbacks have not started.
        self._order_lock = threading.Lock()
        # Guards the following attributes.
        self._condition = threading.Condition()
        self._is_stopped = False
        self._threads: list[threading.Thread] = []
        # The threads that are running callbacks, in the order of their futures.
        self._busy_thread_ids: list[int] = []

    def submit_work(self, work: PendingWork) -> None:
        with self._condition:
            # A callback that has started an operation may wait for it.
            if not self._is_stopped and current_thread.pool is not self:
                self._ensure_idle_thread()
                self._queue.put(work)
                return
        work.resolve_future()

    def wait_for_earlier_callbacks(self, timeout: float) -> None:
        """Lets a callback start a collective, in the same order on every rank."""
        with self._condition:
            if not self._condition.wait_for(self._is_oldest_callback, timeout):
                raise OperationTimeoutError(
                    f"a callback cannot start an operation, as the callbacks of earlier futures "
                    f"have not returned after {timeout:g} s"
                )

    def _is_oldest_callback(self) -> bool:
        return threading.get_ident() not in self._busy_thread_ids[1:]

    def _ensure_idle_thread(self) -> None:
        if len(self._busy_thread_ids) == len(self._threads):
            thread = threading.Thread(target=self._run, name="trunkline", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _run(self) -> None:
        current_thread.pool = self
        while True:
            with self._order_lock:
                work = self._queue.get()
                if work is None:
                    self._queue.put(None)
                    return
                work.finish()
                self._start_callbacks()
            try:
                work.resolve_future()
            finally:
                del work
                with self._condition:
                    self._busy_thread_ids.remove(threading.get_ident())
                    self._condition.notify_all()

    def _start_callbacks(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._busy_thread_ids, CALLBACK_TIMEOUT)
            self._busy_thread_ids.append(threading.get_ident())
            if not self._queue.empty():
                # Without a further thread, this one continues afterwards.
                with contextlib.suppress(RuntimeError):
                    self._ensure_idle_thread()

    def stop_threads(self) -> None:
        """Call this once all operations have ended."""
        with self._condition:
            self._is_stopped = True
            self._queue.put(None)
        # The others may be waiting for a thread of the pool.
        if current_thread.pool is not self:
            # The list grows while remaining futures are completed.
            for thread in self._threads:
                thread.join()
