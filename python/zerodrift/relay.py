"""Keeps the engine off the main thread, and the user's code on it.

Python delivers signals only to the main thread, and only between bytecodes. With the engine on
another thread a signal is seen at once, and reward functions that rely on signals, as the
time-outs of math-verify do, work.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

# A signal that the kernel hands to another thread does not wake this one.
_SIGNAL_POLL_SECONDS = 0.1


class Relay:
    """Runs one function on a background thread, and the calls that it asks for on its creator's."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self.serving = False  # An exception raised on the owner's thread now would fail a call.

    def run(self, work: Callable[[], T], abort: Callable[[], None]) -> T:
        """Never leaves while `work` runs: if waiting fails, it calls `abort` and waits again."""
        outcome: Future[T] = Future()

        def background() -> None:
            settle(outcome, work)
            self._jobs.put(None)

        thread = threading.Thread(target=background, name="zerodrift-engine")
        thread.start()
        try:
            self._serve()
        except BaseException:
            abort()
            if not outcome.done():
                self._serve()
            raise
        thread.join()
        return outcome.result()

    def call(self, job: Callable[[], T]) -> T:
        """Runs `job` on the owner's thread, and returns or raises what it does."""
        if threading.get_ident() == self._owner:
            return job()
        return self.post(job).result()

    def post(self, job: Callable[[], T]) -> Future[T]:
        """Queues `job` without waiting, which a signal handler may do too."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while True:
            try:
                item = self._jobs.get(timeout=_SIGNAL_POLL_SECONDS)
            except queue.Empty:
                continue
            if item is None:
                return
            self._serve_one(*item)

    def _serve_one(self, job: Callable[[], Any], future: Future[Any]) -> None:
        def flagged() -> Any:
            try:
                self.serving = True
                return job()
            finally:
                self.serving = False

        if future.set_running_or_notify_cancel():
            settle(future, flagged)


def settle(future: Future[T], job: Callable[[], T]) -> None:
    try:
        result = job()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
