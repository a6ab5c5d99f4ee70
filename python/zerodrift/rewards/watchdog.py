"""Stopping a call that runs past its deadline, or is cancelled."""

import contextlib
import ctypes
import queue
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Literal, TypeVar

T = TypeVar("T")
Job = Callable[[], None]
Reason = Literal["deadline", "cancelled"]

# SIGALRM belongs to math-verify and to users, and mpirun forwards SIGUSR1 and SIGUSR2.
_SIGNAL = signal.SIGURG
_REPEAT_SECONDS = 0.1  # for a function that swallows the interruption and goes on


class Interrupted(BaseException):
    """Not an Exception, so that `except Exception: return 0` cannot make a score of it."""


class Stopped(Exception):
    def __init__(self, reason: Reason, stack: traceback.StackSummary) -> None:
        self.reason = reason
        self.stack = stack  # where the call was, innermost last


class Lane:
    """One thread for a series of calls, as an object may be bound to the thread that made it."""

    def __init__(self) -> None:
        self._current: tuple[threading.Thread, queue.SimpleQueue[Job | None]] | None = None

    def start(self, job: Job) -> threading.Thread:
        if self._current is None:
            jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            self._current = threading.Thread(target=_run_jobs, args=[jobs], daemon=True), jobs
            self._current[0].start()
            weakref.finalize(self, jobs.put, None)
        self._current[1].put(job)
        return self._current[0]

    def abandon(self) -> None:
        """Leaves the thread to a call that does not return."""
        self._current = None


def _run_jobs(jobs: "queue.SimpleQueue[Job | None]") -> None:
    with contextlib.suppress(Interrupted):
        while job := jobs.get():
            job()
            del job  # It may refer to the lane, which would then never end.


class Watchdog:
    """Guards one call. `cancel` takes no lock, so any thread or signal handler may use it."""

    def __init__(self, timeout: float | None, lane: Lane | None = None) -> None:
        """The call runs in `lane`, unless it is made from the main thread."""
        self._lane = lane or Lane()
        self._timeout = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        self._events: queue.SimpleQueue[Reason | None] = queue.SimpleQueue()  # None: it ended
        self._reason: Reason | None = None
        self._stack = traceback.StackSummary()

    def cancel(self) -> None:
        self._events.put("cancelled")

    def call(self, function: Callable[[], T]) -> T:
        """Raises Stopped if the call was interrupted, whatever the function made of that."""
        on_main = threading.current_thread() is threading.main_thread()
        try:
            result = self._call_here(function) if on_main else self._call_aside(function)
        except (Exception, Interrupted):
            if self._reason is None:
                raise
        if self._reason is not None:
            raise Stopped(self._reason, self._stack)
        return result

    def _wait(self) -> bool:
        """Whether the call ended by itself."""
        try:
            self._reason = self._events.get(timeout=self._timeout)
        except queue.Empty:
            self._reason = "deadline"
        return self._reason is None

    def _call_here(self, function: Callable[[], T]) -> T:
        """A signal breaks into sleeps and blocking reads as well as loops."""
        ended = threading.Event()

        def interrupt(_signal: int, frame: FrameType | None) -> None:
            # Only inside the function: raising in the clean-up below would cut it short.
            if self._reason is not None and (stack := _stack_within_call(frame)) is not None:
                self._stack = self._stack or stack
                raise Interrupted

        def watch(target: int) -> None:
            if not self._wait():
                signal.pthread_kill(target, _SIGNAL)
                while not ended.wait(_REPEAT_SECONDS):
                    signal.pthread_kill(target, _SIGNAL)

        watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
        with _handling(_SIGNAL, interrupt), _sharing_the_gil():
            watcher.start()
            try:
                return _enter(function)
            finally:
                ended.set()
                self._events.put(None)
                watcher.join()

    def _call_aside(self, function: Callable[[], T]) -> T:
        """Other threads take no signals, so the call gets one that can be left behind."""
        outcome: Future[T] = Future()

        def work() -> None:
            with contextlib.suppress(Interrupted):
                try:
                    outcome.set_result(_enter(function))
                except BaseException as error:
                    outcome.set_exception(error)
                self._events.put(None)

        worker = self._lane.start(work)
        if self._wait():
            return outcome.result()
        self._lane.abandon()
        assert worker.ident is not None
        frame = sys._current_frames().get(worker.ident)
        if (stack := _stack_within_call(frame)) is not None:
            self._stack = stack
            # This ends a busy loop, which would otherwise compete for the GIL for ever.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(worker.ident), ctypes.py_object(Interrupted)
            )
        raise Interrupted


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        # One of ours may still be on its way to another thread, and the default can be fatal.
        signal.signal(number, previous if callable(previous) else signal.SIG_IGN)


@contextlib.contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """Lets the watching thread run beside a runaway regular expression or a huge power.

    Those hold the GIL throughout, but they do run signal handlers, and entering one hands it over.
    """
    with _handling(signal.SIGVTALRM, lambda _signal, _frame: None):
        signal.siginterrupt(signal.SIGVTALRM, False)  # Any thread may get it, the engine's too.
        previous = signal.setitimer(signal.ITIMER_VIRTUAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, *previous)


def _enter(function: Callable[[], T]) -> T:
    """Its frame marks the stack while the guarded function runs."""
    return function()


def _stack_within_call(frame: FrameType | None) -> traceback.StackSummary | None:
    inner: list[tuple[FrameType, int]] = []
    while frame is not None:
        if frame.f_code is _enter.__code__:
            return traceback.StackSummary.extract(reversed(inner))
        inner.append((frame, frame.f_lineno))
        frame = frame.f_back
    return None
