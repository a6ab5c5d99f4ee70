"""Calling the reward functions on a batch of rollouts."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zerodrift.errors import InputError, RunError
from zerodrift.event_loop import EventLoop
from zerodrift.rewards.batch import AgentBatch, Batch, EpisodeBatch
from zerodrift.rewards.diagnosis import notice_decimal_commas, notice_empty_completions
from zerodrift.rewards.loading import RewardFunction, fingerprint, is_built_in, load_reward, name_of
from zerodrift.rewards.outputs import BatchLog, as_list, checked_rewards
from zerodrift.rewards.signature import bind
from zerodrift.rewards.tags import SpecialTags
from zerodrift.rewards.watchdog import Lane, Stopped, Watchdog
from zerodrift.tracebacks import raised, users_frames

if TYPE_CHECKING:
    from zerodrift._engine import Rollout, Scores
    from zerodrift.data import Dataset
    from zerodrift.episodes.agent import Agent
    from zerodrift.episodes.toolbox import Toolbox
    from zerodrift.text import Tokenizer

AGENT = "agent"  # the name of the reward that an agent returns


class RewardRunner:
    """Scores one batch at a time. `timeout` is the seconds that one function may take on it.

    Plain functions run in order on the caller's thread, if that is the main one. Then the
    `async` ones run together, on an event loop that lasts as long as the runner.
    """

    def __init__(
        self,
        reward_funcs: str | RewardFunction | Sequence[str | RewardFunction] | None,
        dataset: Dataset,
        tokenizer: Tokenizer,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        toolbox: Toolbox | None = None,
        agent: Agent | None = None,
    ) -> None:
        specs: Any = reward_funcs if isinstance(reward_funcs, (list, tuple)) else [reward_funcs]
        functions = [] if reward_funcs is None else [load_reward(spec) for spec in specs]
        self.given_count = len(functions)  # The environments' own follow those.
        has_environments = toolbox is not None and toolbox.has_environments
        self._functions = _by_unique_name([*functions, *(toolbox.rewards() if toolbox else ())])
        if agent is not None and AGENT in self._functions:
            raise InputError(f"a reward function is called {AGENT!r}, like the agent's; rename it")
        if not self._functions and agent is None:
            raise InputError(
                "reward_funcs is empty; give at least one, such as 'numeric'"
                + ", or give the environment a method get_reward" * has_environments
            )
        self._toolbox = toolbox
        self._more_keywords = ["environments"] if has_environments else []
        self._has_agent = agent is not None
        self._loop = owner.loop if (owner := toolbox or agent) else EventLoop()
        self._lane = toolbox.lane if toolbox else Lane()
        self._dataset = dataset
        self._tokenizer = tokenizer
        self._chat_template_kwargs = chat_template_kwargs
        self._timeout = timeout
        self._watchdog: Watchdog | None = None
        self._cancelled = False
        self._tags = SpecialTags(tokenizer)
        self._watching_for_empty = agent is None and isinstance(dataset.rows[0]["prompt"], str)

    @property
    def names(self) -> list[str]:
        return [*self._functions, *[AGENT] * self._has_agent]

    def fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(function) for name, function in self._functions.items()}

    def check(self) -> None:
        """Fails if a function needs a parameter that nothing supplies, and warns of traps."""
        graded = {
            binding[keyword]
            for name, binding in self._bindings().items()
            if is_built_in(function := self._functions[name])
            for keyword in inspect.signature(function).parameters.keys() & {"answer", "solution"}
            if keyword in binding
        }
        for column in sorted(graded):
            notice_decimal_commas(self._dataset, column)
        self._tags.announce()

    def cancel(self) -> None:
        """Makes a call in progress raise RunError. Safe on any thread and in a signal handler."""
        self._cancelled = True
        if (watchdog := self._watchdog) is not None:
            watchdog.cancel()

    def __call__(
        self, rollout: Rollout, trainer_state: object, environments: Sequence[Any] = ()
    ) -> Scores:
        self._cancelled = False
        batch = self._batch(rollout)
        log = BatchLog(len(batch.rows), episodes=self._toolbox is not None or self._has_agent)
        if self._watching_for_empty and notice_empty_completions(batch.texts, self._tokenizer):
            self._watching_for_empty = False
        own = {key: getattr(log, key) for key in ("log_metric", "log_extra")}
        own["trainer_state"] = trainer_state
        if self._more_keywords:
            own["environments"] = list(environments)
        rewards = self._call_all(functools.partial(batch.supply, own), len(batch.rows))
        if isinstance(batch, AgentBatch):
            rewards[AGENT] = [one.reward for one in batch.transcripts]
            if not self._functions and set(rewards[AGENT]) == {None}:
                raise RunError("the agent returned None in every episode; return each one's reward")
        notes = [note | log.extras(index) for index, note in enumerate(batch.notes())]
        return {"rewards": rewards, "notes": notes, "metrics": batch.metrics() | log.metrics()}

    def supplier(
        self, rollout: Rollout, given: Mapping[str, Any]
    ) -> Callable[[str, RewardFunction], Any]:
        """Gives a function the keyword or the column of a name; see `bind`."""
        return functools.partial(self._batch(rollout).supply, given)

    def _batch(self, rollout: Rollout) -> Batch:
        kind = AgentBatch if self._has_agent else EpisodeBatch if self._toolbox else Batch
        return kind(rollout, self._dataset, self._tokenizer, self._tags, self._chat_template_kwargs)

    def _bindings(self) -> dict[str, dict[str, str]]:
        return {
            name: bind(
                function, f"the reward function {name!r}", self._dataset, self._more_keywords
            )
            for name, function in self._functions.items()
        }

    def _call_all(
        self, supply: Callable[[str, RewardFunction], Any], count: int
    ) -> dict[str, list[float | None]]:
        results: dict[str, Any] = {}
        with contextlib.ExitStack() as unfinished:
            for name, binding in self._bindings().items():
                function = self._functions[name]
                keywords = {key: supply(source, function) for key, source in binding.items()}
                call = functools.partial(function, **keywords)
                results[name] = self._guard(name, call)
                if inspect.iscoroutine(results[name]):
                    unfinished.callback(results[name].close)
            futures = {
                name: self._loop.submit(_awaited(result))
                for name, result in results.items()
                if inspect.isawaitable(result)
            }
            unfinished.pop_all()  # The loop owns the coroutines from here on.
            for future in futures.values():
                unfinished.callback(future.cancel)
            for name, future in futures.items():
                results[name] = self._guard(name, future.result)
        return {name: checked_rewards(result, name, count) for name, result in results.items()}

    def _guard(self, name: str, call: Callable[[], Any]) -> Any:
        who = f"the reward function {name!r}"
        watchdog = self._watchdog = Watchdog(self._timeout, self._lane)
        try:
            if self._cancelled:  # between two functions, when there was no watchdog to tell
                raise Stopped("cancelled", traceback.StackSummary())
            return watchdog.call(lambda: as_list(call()))
        except Stopped as stop:
            if stop.reason == "cancelled":
                raise RunError(f"{who} was cancelled") from None
            raise RunError(
                f"{who} did not return within {self._timeout:g} seconds{users_frames(stop.stack)}"
            ) from None
        except (Exception, SystemExit) as error:
            raise RunError(f"{who} {raised(error)}") from error
        finally:
            self._watchdog = None


def _by_unique_name(functions: Iterable[RewardFunction]) -> dict[str, RewardFunction]:
    named: dict[str, RewardFunction] = {}
    for function in functions:
        name = stem = name_of(function)
        number = 1
        while name in named:
            number += 1
            name = f"{stem}_{number}"
        named[name] = function
    return named


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # It would end the loop, and leave the caller waiting.
        raise RuntimeError(f"SystemExit({error.code!r})") from error
