"""A dataset's episodes, played by an agent; `_engine.pyi` gives the protocol."""

from __future__ import annotations

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any, NamedTuple

from zerodrift.episodes.agent import Agent
from zerodrift.episodes.caller import CANCELLED
from zerodrift.episodes.raised import Raised
from zerodrift.episodes.transcript import AgentTranscript
from zerodrift.errors import InputError, RunError
from zerodrift.rewards.outputs import as_reward, copy_containers
from zerodrift.serving.endpoint import Endpoint
from zerodrift.serving.guards import Access
from zerodrift.serving.history import Episodes, History
from zerodrift.serving.prompts import Prompts
from zerodrift.serving.server import LOOPBACK, Server, listen
from zerodrift.tracebacks import raised

if TYPE_CHECKING:
    from zerodrift import _engine
    from zerodrift.data import Dataset
    from zerodrift.model import Model
    from zerodrift.options import Settings

_EPISODES_AT_ONCE = 128  # Each has a connection, and many systems allow a process only 1,024 files.
_POLL_SECONDS = 0.05
_MODEL_NAME = "policy"


class _Playing(NamedTuple):
    number: int
    place: str
    history: History
    secret: str
    deadline: float


class Harness:
    def __init__(self, agent: Agent, dataset: Dataset, model: Model, settings: Settings) -> None:
        if (length := model.options["max_model_len"]) <= settings["max_completion_length"]:
            raise InputError(
                f"max_model_len ({length}) leaves no room for a prompt beside "
                f"max_completion_length ({settings['max_completion_length']})"
            )
        self._agent = agent
        self._dataset = dataset
        self._settings = settings
        self._prompts = Prompts(model, settings)
        self._episodes = Episodes()
        self._origin = ""
        self.cancelled = False

    @contextlib.contextmanager
    def playing(self, policy: _engine.Policy) -> Iterator[None]:
        """Surrounds the engine's call. The server that it runs answers only these episodes."""
        endpoint = Endpoint(_MODEL_NAME, policy, self._prompts, self._settings)
        server = Server(endpoint, listen(LOOPBACK, 0), Access(episodes=self._episodes), 1)
        self._origin = server.origin
        with server.running():
            yield

    def play(self, starts: Sequence[tuple[int, int]], cancelled: Callable[[], bool]) -> list[str]:
        """Each start is a row, and the engine's number for the episode."""
        waiting, transcripts = collections.deque(enumerate(starts)), [""] * len(starts)
        at_once = self._settings["max_running_sequences"] or _EPISODES_AT_ONCE
        running: dict[Future[Any], _Playing] = {}
        try:
            while waiting or running:
                if self.cancelled or cancelled():
                    raise RunError(CANCELLED)
                while waiting and len(running) < at_once:
                    index, (row, episode) = waiting.popleft()
                    running |= self._start(index, row, episode)
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    playing = running.pop(future)
                    self._episodes.close(playing.secret)
                    transcripts[playing.number] = self._transcript(playing, future.result())
                for playing in running.values():
                    if time.monotonic() > playing.deadline:
                        raise RunError(
                            f"{self._agent.who} did not finish {playing.place} within "
                            f"agent_timeout ({self._settings['agent_timeout']:g} seconds)"
                        )
        finally:
            for future, playing in running.items():
                self._episodes.close(playing.secret)
                future.cancel()
        return transcripts

    def _start(self, index: int, row: int, episode: int) -> dict[Future[Any], _Playing]:
        history, cells = History(episode), self._dataset.rows[row]
        secret = self._episodes.open(history)
        columns = {name: copy_containers(cells[name]) for name in self._dataset.rows[0]}
        if columns["prompt"][-1] == {"role": "user", "content": ""}:  # The row had no prompt.
            del columns["prompt"]
        deadline = time.monotonic() + (self._settings["agent_timeout"] or math.inf)
        future = self._agent.start(f"{self._origin}/episodes/{secret}/v1", columns)
        return {future: _Playing(index, self._dataset.locate(row), history, secret, deadline)}

    def _transcript(self, playing: _Playing, result: Any) -> str:
        who = f"{self._agent.who}, on {playing.place},"
        if isinstance(result, Raised):
            raise RunError(f"{who} {raised(result.error)}") from result.error
        reward = as_reward(result, who)
        return AgentTranscript(*playing.history.conversation(), reward).dumps()
