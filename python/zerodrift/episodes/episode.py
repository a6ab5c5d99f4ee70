"""One episode's environment, and the tool calls of its turns."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zerodrift.data.rows import excerpt
from zerodrift.episodes.caller import Caller
from zerodrift.episodes.inspection import Function
from zerodrift.episodes.raised import Raised
from zerodrift.episodes.toolbox import Kind
from zerodrift.episodes.transcript import Message, Transcript
from zerodrift.errors import RunError
from zerodrift.rewards.files import without_module_names
from zerodrift.tracebacks import raised


@dataclass
class Episode:
    place: str  # of its row, for messages
    kind: Kind
    environment: Any
    tools: Mapping[str, Function]
    variables: Mapping[str, Any]  # for the chat template
    ids: list[int] = field(default_factory=list)  # its prompt, and all since
    prompt_length: int = 0
    transcript: Transcript = field(default_factory=Transcript)
    rounds: int = 0  # of tool calls
    busy: bool = False  # a call has not returned, so the environment must not be used again

    async def reset(self, caller: Caller, keywords: Mapping[str, Any]) -> None:
        who = f"{type(self.environment).__name__}.reset, for {self.place},"
        self.busy = True
        observation = await caller.call(who, lambda: self.environment.reset(**keywords))
        if isinstance(observation, Raised):
            raise RunError(f"{who} {raised(observation.error)}") from observation.error
        self.busy = False
        if observation is None:
            return
        text = observation if isinstance(observation, str) else _joined_blocks(observation, who)
        if text is None:
            raise RunError(f"{who} must return text or None, not {excerpt(observation)}")
        self.transcript.observation = text.encode(errors="replace").decode()

    async def run_tools(self, caller: Caller, calls: Sequence[Mapping[str, Any]]) -> list[Message]:
        """A message for each call: first for those of plain tools, and then for the async ones."""
        self.rounds += 1
        self.busy = True
        results: list[tuple[str, Any]] = []
        awaited: list[tuple[str, Awaitable[Any]]] = []
        for call in calls:
            name = call["function"]["name"]
            start = functools.partial(self._start, name, call["function"]["arguments"])
            if name in self.tools and not inspect.iscoroutinefunction(self.tools[name]):
                results.append((name, await caller.call(self._who(name), start)))
                continue
            try:
                awaited.append((name, start()))
            except Exception as error:
                results.append((name, Raised(error)))

        # Methods take turns, in order, or the environment's state would depend on their timing.
        in_use = asyncio.Lock()

        async def finish(name: str, awaitable: Awaitable[Any]) -> tuple[str, Any]:
            async with in_use if name in self.kind.methods else asyncio.Lock():
                return name, await caller.finish(self._who(name), awaitable)

        results += await asyncio.gather(*(finish(*one) for one in awaited))
        self.busy = False
        self.transcript.calls += len(results)
        self.transcript.failures += sum(isinstance(result, Raised) for _, result in results)
        return [
            {"role": "tool", "name": name, "content": self._text_of(name, result)}
            for name, result in results
        ]

    def _start(self, name: str, arguments: Any) -> Any:
        if name not in self.tools:
            raise ValueError(f"Tool {name} not found.")
        return self.tools[name](**copy.deepcopy(arguments))

    def _who(self, name: str) -> str:
        return f"the tool {name}, in an episode of {self.place},"

    def _text_of(self, name: str, result: Any) -> str:
        if isinstance(result, Raised):
            return str({"error": without_module_names(str(result.error))})
        if (blocks := _joined_blocks(result, self._who(name))) is not None:
            return blocks
        try:
            return str(result)
        except Exception as error:
            raise RunError(f"str() of the result of {self._who(name)} {raised(error)}") from error


def _joined_blocks(value: Any, who: str) -> str | None:
    """The text of a list of content blocks, such as `[{"type": "text", "text": "4"}]`."""
    if not isinstance(value, list) or not value or not all(isinstance(b, dict) for b in value):
        return None
    if any(block.get("type") == "image" and "image" in block for block in value):
        raise RunError(f"{who} returned an image, and only text is supported")
    if all(block.get("type") == "text" and isinstance(block.get("text"), str) for block in value):
        return "".join(block["text"] for block in value)
    return None
