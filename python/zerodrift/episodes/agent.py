"""The user's `agent`: a harness that plays an episode through an OpenAI-compatible server."""

from __future__ import annotations

import asyncio
import inspect
from concurrent.futures import Future
from typing import Any

from zerodrift import serving
from zerodrift.episodes.raised import Raised, outcome
from zerodrift.errors import InputError
from zerodrift.event_loop import EventLoop
from zerodrift.rewards.loading import fingerprint, load_function, name_of


class Agent:
    @classmethod
    def of(cls, given: Any, toolbox: object) -> Agent | None:
        if given is not None and toolbox is not None:
            raise InputError(
                "an agent runs its own tools, so it cannot go with tools or environment_factory"
            )
        return None if given is None else cls(given)

    def __init__(self, given: Any) -> None:
        serving.require_extra("agent")
        self._function = load_function(given, "agent")
        self.who = f"the agent {name_of(self._function)}"
        self.loop = EventLoop()  # for async rewards too, which may share a client with it
        try:
            inspect.signature(self._function).bind("base_url", "row")
        except TypeError as error:
            raise InputError(f"{self.who} is called with (base_url, row): {error}") from None

    def description(self) -> dict[str, str]:
        return {"the code of the agent": fingerprint(self._function)}

    def start(self, base_url: str, row: dict[str, Any]) -> Future[Any]:
        """Its result may be a `Raised`. A plain function gets a thread of its own."""

        def call() -> Any:
            try:
                return self._function(base_url, row)
            except BaseException as error:
                return Raised(error)

        async def play() -> Any:
            is_async = inspect.iscoroutinefunction(self._function)
            result = call() if is_async else await asyncio.to_thread(call)
            return await outcome(result) if inspect.isawaitable(result) else result

        return self.loop.submit(play())
