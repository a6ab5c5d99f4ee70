"""Running tools and environments, under `tool_timeout`.

Plain functions run one at a time on the relay's thread, which is the user's own. Async ones run
together on the toolbox's loop. The coroutines here run on a loop apart from that, so that a tool
which blocks its loop still times out.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from zerodrift.episodes.raised import Raised, outcome
from zerodrift.episodes.toolbox import Toolbox
from zerodrift.errors import RunError
from zerodrift.relay import Relay
from zerodrift.rewards.watchdog import Stopped, Watchdog
from zerodrift.tracebacks import users_frames

CANCELLED = "the episodes were cancelled"


class Caller:
    """For one batch. A call that takes too long raises RunError; `who` is its subject."""

    def __init__(self, relay: Relay, toolbox: Toolbox, timeout: float | None) -> None:
        self.cancelled = False
        self.interrupt: KeyboardInterrupt | None = None  # that broke into a plain function
        self._relay = relay
        self._toolbox = toolbox
        self._timeout = timeout
        self._watchdog: Watchdog | None = None

    def cancel(self) -> None:
        """Fails the plain call in progress, and all later ones. A signal handler may use it."""
        self.cancelled = True
        if (watchdog := self._watchdog) is not None:
            watchdog.cancel()

    async def call(self, who: str, function: Callable[[], Any]) -> Any:
        """If the function returns an awaitable, that is awaited."""
        result = await asyncio.wrap_future(self._relay.post(lambda: self._guard(who, function)))
        return await self.finish(who, result) if inspect.isawaitable(result) else result

    async def finish(self, who: str, awaitable: Awaitable[Any]) -> Any:
        running = asyncio.wrap_future(self._toolbox.loop.submit(outcome(awaitable)))
        try:
            return await asyncio.wait_for(running, self._timeout)
        except asyncio.TimeoutError:
            raise RunError(self._too_late(who)) from None

    def _guard(self, who: str, function: Callable[[], Any]) -> Any:
        watchdog = self._watchdog = Watchdog(self._timeout, self._toolbox.lane)
        try:
            if not self.cancelled:
                return watchdog.call(function)
        except Stopped as stop:
            if stop.reason == "deadline":
                self.cancelled = True  # or the next in the queue would start, and hang as well
                raise RunError(self._too_late(who) + users_frames(stop.stack)) from None
        except KeyboardInterrupt as interrupt:
            self.cancelled, self.interrupt = True, interrupt
        except BaseException as error:
            return Raised(error)
        finally:
            self._watchdog = None
        raise RunError(CANCELLED)

    def _too_late(self, who: str) -> str:
        return f"{who} did not return within tool_timeout ({self._timeout:g} seconds)"
