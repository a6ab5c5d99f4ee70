"""A dataset's episodes, as the engine's `Environment`; `_engine.pyi` gives the protocol."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import re
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, Any, TypeVar

from zerodrift.episodes.caller import CANCELLED, Caller
from zerodrift.episodes.dialect import LONGEST_RESULTS, Dialect
from zerodrift.episodes.episode import Episode
from zerodrift.episodes.raised import Raised
from zerodrift.episodes.toolbox import Kind, Toolbox
from zerodrift.episodes.transcript import Message
from zerodrift.errors import InputError, RunError
from zerodrift.event_loop import EventLoop
from zerodrift.relay import Relay
from zerodrift.rewards.loading import name_of
from zerodrift.rewards.outputs import copy_containers
from zerodrift.terminal import notice
from zerodrift.tracebacks import raised

if TYPE_CHECKING:
    from zerodrift import _engine
    from zerodrift.data import Dataset
    from zerodrift.model import Model
    from zerodrift.options import Settings

T = TypeVar("T")

_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")


class Player:
    """It has one batch at a time, whose environments stay as they ended until the next reset."""

    def __init__(
        self, toolbox: Toolbox, dialect: Dialect, dataset: Dataset, model: Model, settings: Settings
    ) -> None:
        self.max_observation_length = observation_length(toolbox, settings)
        self._toolbox = toolbox
        self._dialect = dialect
        self._dataset = dataset
        self._model = model
        self._settings = settings
        self._reset_keywords = {
            id(kind): toolbox.reset_keywords(kind, list(dataset.rows[0]))
            for kind in toolbox.kinds.values()
            if kind.factory is not None
        }
        toolbox.notice_unused_prompts(dataset)
        self._loop = EventLoop()
        self._caller: Caller | None = None
        self._rows: Sequence[int] = range(len(dataset))  # by the engine's number for them
        self._episodes: list[Episode] = []
        self._running: set[Future[Any]] = set()
        self._failure: BaseException | None = None
        self._noticed: set[str] = set()

    @property
    def environments(self) -> list[Any]:
        return [episode.environment for episode in self._episodes]

    @contextlib.contextmanager
    def playing(self, relay: Relay, rows: Sequence[int] | None = None) -> Iterator[None]:
        """Surrounds the engine's call, on the engine's thread. `relay` runs the user's code."""
        timeout = self._settings["tool_timeout"] or None
        caller = self._caller = Caller(relay, self._toolbox, timeout)
        self._rows = range(len(self._dataset)) if rows is None else rows
        self._failure = None
        try:
            yield
        except RunError:
            # The engine knows a failure only by its text.
            if failure := caller.interrupt or self._failure:
                raise failure from failure.__cause__
            raise
        finally:
            self.cancel()
            self._caller = None
            for episode in self._episodes:
                pool = episode.kind.pool
                pool[:] = [one for one in pool if not (episode.busy and one is episode.environment)]

    def cancel(self) -> None:
        """Fails the batch in progress, and every later one of this `playing`."""
        if (caller := self._caller) is not None:
            caller.cancel()
        for future in self._running.copy():
            future.cancel()

    def reset(self, starts: Sequence[tuple[int, int]]) -> list[list[int]]:
        """Each start is a row and its group's seed."""
        try:
            return self._submit(
                self._reset([(self._rows[row], seed) for row, seed in starts])
            ).result()
        except CancelledError:
            raise RunError(CANCELLED) from None

    def step(self, turns: Sequence[tuple[int, list[int], int]], reply: _engine.Reply) -> None:
        """Each turn is an episode's number, the ids that it sampled, and its room for more."""

        def report(future: Future[None]) -> None:
            if future.cancelled():
                reply(turns[0][0], [], "", CANCELLED)
            elif (error := future.exception()) is not None:
                self._failure = self._failure or error
                reply(turns[0][0], [], "", str(error) or repr(error))

        self._submit(self._step(turns, reply)).add_done_callback(report)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        future = self._loop.submit(coroutine)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        if self._caller is None or self._caller.cancelled:
            future.cancel()
        return future

    async def _reset(self, starts: Sequence[tuple[int, int]]) -> list[list[int]]:
        assert self._caller is not None
        caller, rows = self._caller, [self._dataset.rows[row] for row, _ in starts]
        taken: collections.Counter[int] = collections.Counter()
        episodes = self._episodes = []
        for (number, _), row in zip(starts, rows, strict=True):
            kind = self._toolbox.kind_of(row)
            environment = await self._environment(caller, kind, taken[id(kind)])
            taken[id(kind)] += 1
            tools = self._toolbox.tools_of(kind, environment)
            variables = self._toolbox.template_variables(
                row, self._settings["chat_template_kwargs"]
            )
            episodes.append(
                Episode(self._dataset.locate(number), kind, environment, tools, variables)
            )
        if self._toolbox.has_environments:
            await _all(
                episode.reset(caller, self._keywords(episode.kind, row, seed))
                for episode, row, (_, seed) in zip(episodes, rows, starts, strict=True)
            )
        self._encode_prompts(episodes, rows)
        return [episode.ids for episode in episodes]

    async def _environment(self, caller: Caller, kind: Kind, index: int) -> Any:
        if kind.factory is None:
            return None
        if index == len(kind.pool):
            who = f"the environment_factory {name_of(kind.factory)}"
            made = await caller.call(who, kind.factory)
            if isinstance(made, Raised):
                raise RunError(f"{who} {raised(made.error)}") from made.error
            if any(made is other for other in kind.pool):
                raise RunError(f"{who} returned one object twice, but each episode needs its own")
            kind.pool.append(made)
        return kind.pool[index]

    def _keywords(self, kind: Kind, row: Mapping[str, Any], seed: int) -> dict[str, Any]:
        columns = self._dataset.rows[0]
        return {
            name: copy_containers(row[name]) if name in columns else seed
            for name in self._reset_keywords[id(kind)]
        }

    def _encode_prompts(self, episodes: Sequence[Episode], rows: Sequence[dict[str, Any]]) -> None:
        """Episodes that begin alike are encoded once."""
        keys = [(id(r), e.transcript.observation) for e, r in zip(episodes, rows, strict=True)]
        tokenizer, chats = self._model.require_tokenizer(), {}
        special_tokens = tokenizer.special_tokens.values()
        for key, episode, row in zip(keys, episodes, rows, strict=True):
            prompt = episode.transcript.prompt(row["prompt"])
            if not any(message.get("content") for message in prompt):
                raise InputError(
                    f"{episode.place} has no prompt, and reset returned none; return one from "
                    "reset, or give the dataset a column 'prompt'"
                )
            # As in a tool's result, text that spells a special token must not become it.
            forges = any(token in episode.transcript.observation for token in special_tokens)
            safely = {"sanitize_control_tokens": True} if forges else {}
            chats[key] = prompt, {**episode.variables, **safely}
        encoded = tokenizer.encode_each(chats.values())
        ids = dict(zip(chats, encoded, strict=True))
        for key, episode in zip(keys, episodes, strict=True):
            episode.ids, episode.prompt_length = list(ids[key]), len(ids[key])

    async def _step(
        self, turns: Sequence[tuple[int, list[int], int]], reply: _engine.Reply
    ) -> None:
        async def answer(number: int, ids: list[int], room: int, message: Message) -> None:
            episode = self._episodes[number]
            episode.ids += ids
            fed = await self._respond(episode, message, room)
            episode.ids += fed
            reply(number, fed, "" if 0 < len(fed) < room else episode.transcript.dumps(), "")

        messages = self._dialect.read([(self._episodes[number], ids) for number, ids, _ in turns])
        await _all(answer(*turn, message) for turn, message in zip(turns, messages, strict=True))

    async def _respond(self, episode: Episode, message: Message, room: int) -> list[int]:
        """The ids to feed; none end the episode."""
        assert self._caller is not None
        settings, transcript = self._settings, episode.transcript
        transcript.messages.append(message)
        if (
            not message.get("tool_calls")
            or episode.rounds == settings["max_tool_calling_iterations"]
        ):
            return []
        if room < episode.prompt_length + settings["max_completion_length"] - len(episode.ids):
            self._notice("one of stop_strings ended an episode before its tool call was made")
            return []
        results = await episode.run_tools(self._caller, message["tool_calls"])
        for result in results:
            if _ADDRESS.search(result["content"]):
                self._notice(
                    f"the tool {result['name']} returned text with an object's address, which "
                    "changes from run to run, and the weights with it"
                )
        if (context := self._model.context_length) is not None:
            room = min(room, context - 1 - len(episode.ids))
        if (fed := self._dialect.write(episode, results, room)) is None:
            transcript.overlong = True
            self._notice(
                "an episode ended at a tool call, since the result would pass "
                f"max_completion_length, the model's context or {LONGEST_RESULTS:,} characters; "
                "tools/overlong_frequency counts those"
            )
            return []
        transcript.messages += results
        return fed

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            notice(text)


def observation_length(toolbox: Toolbox, settings: Settings) -> int:
    return int(settings["max_observation_length"]) if toolbox.has_environments else 0


async def _all(coroutines: Iterator[Coroutine[Any, Any, None]]) -> None:
    """Runs them together. The first that fails cancels the rest."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
