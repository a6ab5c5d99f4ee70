"""An asyncio loop on a thread of its own."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from zerodrift.relay import settle

T = TypeVar("T")


class EventLoop:
    """It starts at its first use, and ends with this object.

    Keep one for all of a run's batches: an async client stays bound to the loop that first used it.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(_ThreadPerCall())
                threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
                weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


class _ThreadPerCall(ThreadPoolExecutor):
    """For `asyncio.to_thread`.

    In the default pool, calls would queue for a few threads while their deadlines ran, and one that
    never returned would keep the process from ending.
    """

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        call = functools.partial(function, *args, **kwargs)
        threading.Thread(target=settle, args=[future, call], daemon=True).start()
        return future


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
