"""The user's `select_prompts`, `advantage_func` and `loss_func`, as the engine calls them.

Here their results become arrays. The engine checks that the numbers are finite and fit the batch.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from zerodrift.data.rows import excerpt
from zerodrift.errors import InputError, RunError
from zerodrift.rewards.loading import fingerprint, load_function, name_of
from zerodrift.rewards.signature import bind
from zerodrift.tracebacks import raised

if TYPE_CHECKING:
    from zerodrift._engine import Rollout, ScoredGroup
    from zerodrift.task import Task

Arrays = list[NDArray[np.float64]]

_LOSS_KEYWORDS = ("logprobs", "old_logprobs", "ref_logprobs", "advantages", "mask")


class Hooks:
    def __init__(self, given: Mapping[str, Any], task: Task) -> None:
        """`given` has a function, its name as `file.py:name`, or None, for each kind of hook."""
        self._functions = {k: load_function(v, k) for k, v in given.items() if v is not None}
        self._task = task
        if "select_prompts" in self._functions:
            self._check_call("select_prompts", "step", "count", "history")
        if function := self._functions.get("advantage_func"):
            self._sources = bind(function, self._who("advantage_func"), task.dataset, ["rewards"])
        if function := self._functions.get("loss_func"):
            self._loss_keywords = _accepted_by(function, _LOSS_KEYWORDS)
            self._check_call("loss_func", **dict.fromkeys(self._loss_keywords))

    def description(self) -> dict[str, str]:
        return {f"the code of {kind}": fingerprint(one) for kind, one in self._functions.items()}

    def for_engine(
        self, run: Callable[[Callable[[], Any]], Any], state_at: Callable[[int], object]
    ) -> dict[str, tuple[str, Callable[..., Any]]]:
        """`run` calls a function on the user's thread; `state_at` gives a step's trainer state."""

        def advantages(rollout: Rollout, scored: list[ScoredGroup]) -> Arrays:
            return self._advantages(rollout, scored, state_at(scored[0]["step"]))

        def relayed(call: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *given: run(lambda: call(*given))

        calls = {
            "select_prompts": relayed(self._select_prompts),
            "advantage_func": relayed(advantages),
            "loss_func": relayed(self._loss),
        }
        return {kind: (name_of(one), calls[kind]) for kind, one in self._functions.items()}

    def _select_prompts(self, step: int, count: int, history: list[ScoredGroup]) -> list[int]:
        rows = self._call("select_prompts", step, count, history)
        with self._expecting("select_prompts", f"{count} row numbers", rows):
            return np.array([operator.index(row) for row in rows], np.int64).tolist()  # type: ignore[no-any-return]

    def _advantages(self, rollout: Rollout, scored: list[ScoredGroup], state: object) -> Arrays:
        rewards = np.array([group["rewards"] for group in scored], np.float64)  # None is NaN.
        shape = rewards.shape
        given = {"log_metric": _no_logging, "log_extra": _no_logging}
        supply = self._task.rewards.supplier(
            rollout, {**given, "rewards": rewards, "trainer_state": state}
        )
        function = self._functions["advantage_func"]
        keywords = {key: supply(source, function) for key, source in self._sources.items()}
        returned = self._call("advantage_func", **keywords)
        wanted = "a number for each completion, or one for each of its tokens"
        with self._expecting("advantage_func", wanted, returned):
            values = list(returned)
            if len(values) == shape[0] and all(len(group) == shape[1] for group in values):
                values = [one for group in values for one in group]  # shaped like `rewards`
            return _as_arrays(values)

    def _loss(self, _step: int, arrays: Mapping[str, Arrays | None]) -> tuple[float, Arrays]:
        returned = self._call("loss_func", **{key: arrays[key] for key in self._loss_keywords})
        wanted = "(loss, gradients), with an array of gradients for each completion"
        with self._expecting("loss_func", wanted, returned):
            loss, gradients = returned
            return float(loss), _as_arrays(gradients)

    def _who(self, kind: str) -> str:
        return f"the {kind} {name_of(self._functions[kind])}"

    def _check_call(self, kind: str, *arguments: object, **keywords: object) -> None:
        try:
            inspect.signature(self._functions[kind]).bind(*arguments, **keywords)
        except TypeError as error:
            offered = ", ".join(map(str, arguments or _LOSS_KEYWORDS))
            raise InputError(f"{self._who(kind)} is given {offered}: {error}") from None

    def _call(self, kind: str, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            returned = self._functions[kind](*arguments, **keywords)
            return list(returned) if isinstance(returned, Iterator) else returned
        except (Exception, SystemExit) as error:
            raise RunError(f"{self._who(kind)} {raised(error)}") from error

    @contextmanager
    def _expecting(self, kind: str, wanted: str, returned: object) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            found = " ".join(excerpt(returned).split())
            raise RunError(
                f"{self._who(kind)} must return {wanted}, not {found}: {error}"
            ) from None


def _accepted_by(function: Callable[..., Any], keywords: tuple[str, ...]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return [keyword for keyword in keywords if takes_all or keyword in parameters]


def _as_arrays(values: Any) -> Arrays:
    arrays = [np.array(one, np.float64, ndmin=1, order="C") for one in values]
    for index, array in enumerate(arrays):
        if array.ndim > 1:
            raise ValueError(f"entry {index} has the shape {array.shape}")
    return arrays


def _no_logging(*_: object) -> NoReturn:
    raise RuntimeError("only a reward function can log, since a batch's record is made by now")
