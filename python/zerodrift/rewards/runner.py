"""Calling the reward functions on a batch of rollouts."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zerodrift.errors import InputError, RunError
from zerodrift.rewards.diagnosis import notice_decimal_commas, notice_empty_completions
from zerodrift.rewards.loading import RewardFunction, fingerprint, is_built_in, load_reward, name_of
from zerodrift.rewards.outputs import BatchLog, as_list, checked_rewards, jsonable
from zerodrift.rewards.signature import RENDERED_PROMPTS, bind
from zerodrift.rewards.tags import SpecialTags
from zerodrift.rewards.watchdog import Stopped, Watchdog
from zerodrift.tracebacks import raised, users_frames

if TYPE_CHECKING:
    from zerodrift._engine import Group, Rollout, Scores
    from zerodrift.data import Dataset
    from zerodrift.text import Tokenizer


class RewardRunner:
    """Scores one batch at a time. `timeout` is the seconds that one function may take on it.

    Plain functions run in order on the caller's thread, if that is the main one. Then the
    `async` ones run together, on an event loop that lasts as long as the runner.
    """

    def __init__(
        self,
        reward_funcs: str | RewardFunction | Sequence[str | RewardFunction],
        dataset: Dataset,
        tokenizer: Tokenizer,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        specs: Any = reward_funcs if isinstance(reward_funcs, (list, tuple)) else [reward_funcs]
        if not specs or reward_funcs is None:
            raise InputError("reward_funcs is empty; give at least one, such as 'numeric'")
        self._functions = _by_unique_name(map(load_reward, specs))
        self._dataset = dataset
        self._tokenizer = tokenizer
        self._chat_template_kwargs = chat_template_kwargs
        self._timeout = timeout
        self._watchdog: Watchdog | None = None
        self._cancelled = False
        self._tags = SpecialTags(tokenizer)
        self._watching_for_empty = isinstance(dataset.rows[0]["prompt"], str)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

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

    def __call__(self, rollout: Rollout, trainer_state: object) -> Scores:
        self._cancelled = False
        rows, ids = self._rows_and_ids(rollout)
        texts = self._tokenizer.decode(ids)
        log = BatchLog(len(rows))
        if self._watching_for_empty and notice_empty_completions(texts, self._tokenizer):
            self._watching_for_empty = False
        own = {key: getattr(log, key) for key in ("log_metric", "log_extra")}
        supply = self.supplier(rollout, own | {"trainer_state": trainer_state}, texts)
        rewards = self._call_all(supply, len(rows))
        notes = [
            {"prompt": jsonable(row["prompt"]), "completion": text, **log.extras(index)}
            for index, (row, text) in enumerate(zip(rows, texts, strict=True))
        ]
        return {"rewards": rewards, "notes": notes, "metrics": log.metrics()}

    def supplier(
        self, rollout: Rollout, given: Mapping[str, Any], texts: list[str] | None = None
    ) -> Callable[[str, RewardFunction], Any]:
        """Gives a function the keyword or the column of a name; see `bind`.

        Each function gets lists of its own, so one that edits them harms nothing else.
        """
        rows, ids = self._rows_and_ids(rollout)

        def supply(source: str, function: RewardFunction) -> Any:
            if source in given:
                return given[source]
            if source == "prompts":
                return [_copy_containers(row["prompt"]) for row in rows]
            if source == "completions":
                tagged = self._tags.decode(ids) if self._tags and is_built_in(function) else None
                return list(map(_in_style_of, rows, tagged or texts or self._tokenizer.decode(ids)))
            if source == "completion_ids":
                return [list(sequence) for sequence in ids]
            if source == RENDERED_PROMPTS:
                rendered = [(self._render(group, function), group) for group in rollout["groups"]]
                return [text for text, group in rendered for _ in group["completions"]]
            return [_copy_containers(row[source]) for row in rows]

        return supply

    def _rows_and_ids(self, rollout: Rollout) -> tuple[list[dict[str, Any]], list[list[int]]]:
        """An entry for each completion."""
        groups = rollout["groups"]
        rows = [self._dataset.rows[group["row"]] for group in groups for _ in group["completions"]]
        return rows, [completion["ids"] for group in groups for completion in group["completions"]]

    def _render(self, group: Group, function: RewardFunction) -> str:
        row = self._dataset.rows[group["row"]]
        if isinstance(row["prompt"], str):
            return self._tokenizer.render(row["prompt"], None)
        # A built-in reads only the last tag. Decoding shows that without the template's process.
        if is_built_in(function) and (ids := group.get("prompt_ids")):
            return self._tokenizer.decode([ids], skip_special_tokens=False)[0]
        variables = self._dataset.template_variables(row, self._chat_template_kwargs)
        return self._tokenizer.render(row["prompt"], variables)

    def _bindings(self) -> dict[str, dict[str, str]]:
        return {
            name: bind(function, f"the reward function {name!r}", self._dataset)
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
                name: asyncio.run_coroutine_threadsafe(_awaited(result), self._loop)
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
        watchdog = self._watchdog = Watchdog(self._timeout)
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

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all batches, since an async client stays bound to the loop that first used it."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=[loop], daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop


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


def _in_style_of(row: Mapping[str, Any], text: str) -> Any:
    return text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]


def _copy_containers(value: Any) -> Any:
    """Unlike deepcopy, this shares the user's own objects, which need not be copyable."""
    if type(value) is list:
        return [_copy_containers(item) for item in value]
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return value


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # It would end the loop, and leave the caller waiting.
        raise RuntimeError(f"SystemExit({error.code!r})") from error
