"""The engine's service, for coroutines."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from zerodrift import _engine
from zerodrift.serving.refusal import Refusal

_POLL_MILLISECONDS = 100

Scored = tuple[int, float, float]  # a token, its log-prob, and that before top-k, top-p and min-p
Drawn = tuple[Scored, list[Scored]]  # with its alternatives


class Output(NamedTuple):
    choice: int
    version: int
    tokens: list[Drawn]
    finish: str
    error: str


class Sampler:
    def __init__(self, policy: _engine.Policy) -> None:
        self.client = _engine.ServiceClient(policy)
        self._queues: dict[int, asyncio.Queue[Output]] = {}

    @contextlib.contextmanager
    def delivering_to(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """`submit` works within it, on that loop."""
        done = threading.Event()

        def pump() -> None:
            while not done.is_set():
                if outputs := self.client.take(_POLL_MILLISECONDS):
                    loop.call_soon_threadsafe(self._dispatch, outputs)

        thread = threading.Thread(target=pump, name="zerodrift-sampler")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def submit(
        self, cleanup: contextlib.ExitStack, choices: int, **job: Any
    ) -> tuple[int, AsyncIterator[Output]]:
        """Returns the job's number and its outputs. It starts now, and `cleanup` aborts it."""
        number = self.client.submit(**job)
        queue = self._queues[number] = asyncio.Queue()
        cleanup.callback(self._queues.pop, number)
        cleanup.callback(self.client.abort, number)
        return number, _outputs(queue, choices)

    def _dispatch(self, outputs: list[tuple[Any, ...]]) -> None:
        for number, *fields in outputs:
            if (queue := self._queues.get(number)) is not None:
                queue.put_nowait(Output(*fields))


async def _outputs(queue: asyncio.Queue[Output], unfinished: int) -> AsyncIterator[Output]:
    while unfinished:
        output = await queue.get()
        if output.error:
            raise Refusal(output.error, status=500)
        unfinished -= bool(output.finish)
        yield output
