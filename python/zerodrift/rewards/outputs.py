"""What reward functions return and log, checked and made fit for strict JSON."""

import math
import statistics
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any

from zerodrift.data.rows import excerpt
from zerodrift.errors import RunError

_ROLLOUT_FIELDS = {
    *("step", "policy_version", "row", "prompt", "prompt_ids", "completion", "completion_ids"),
    *("logprobs", "finish_reason", "reward", "rewards", "advantage"),
    *("batch", "group", "weights_digest", "dynamic_sampling/place", "advantage_func/values"),
    *("agent/requests", "agent/later_trajectories"),
}
_EPISODE_FIELDS = {"messages", "completion_mask"}
_LARGEST_REWARD = 1e100  # Beyond it, squares overflow.


def checked_rewards(returned: Any, name: str, count: int) -> list[float | None]:
    """One finite float or None per completion; NaN counts as None."""
    who = f"the reward function {name!r}"
    if not isinstance(returned, list):
        raise RunError(f"{who} must return a list of {count} rewards, not {excerpt(returned)}")
    if len(returned) != count:
        raise RunError(f"{who} returned {len(returned)} rewards for {count} completions")
    return [as_reward(value, who, completion=index) for index, value in enumerate(returned)]


def as_reward(value: Any, who: str, *, completion: int | None = None) -> float | None:
    number = math.nan if value is None else _as_float(value)
    if number is None or abs(number) > _LARGEST_REWARD:
        place = "" if completion is None else f" for completion {completion}"
        raise RunError(
            f"{who} returned {excerpt(value)}{place}; a reward is a finite number or None, "
            f"and at most {_LARGEST_REWARD:g} in size"
        )
    return None if math.isnan(number) else number


def as_list(returned: Any) -> Any:
    """Unpacks an array, a tensor, a tuple or a generator; anything else stays as it is."""
    if hasattr(returned, "tolist"):
        return returned.tolist()
    if isinstance(returned, (str, bytes, Mapping, set, Awaitable)):
        return returned
    return list(returned) if isinstance(returned, Iterable) else returned


class BatchLog:
    """Receives `log_metric` and `log_extra` for one batch."""

    def __init__(self, count: int, *, episodes: bool = False) -> None:
        self._count = count
        self._taken = _ROLLOUT_FIELDS | (_EPISODE_FIELDS if episodes else set())
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        number = _as_float(value)
        if number is None:
            raise TypeError(f"log_metric({name!r}, ...) takes a number, not {excerpt(value)}")
        if math.isfinite(number):
            self._metrics.setdefault(jsonable(str(name)), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        cells = as_list(values)
        if not isinstance(cells, list) or len(cells) != self._count:
            raise ValueError(f"log_extra({column!r}, ...) takes a list of {self._count} values")
        name = f"extra/{column}" if column in self._taken else jsonable(str(column))
        self._columns[name] = [jsonable(cell) for cell in cells]

    def metrics(self) -> dict[str, float]:
        return {name: statistics.mean(values) for name, values in self._metrics.items()}

    def extras(self, index: int) -> dict[str, Any]:
        return {name: cells[index] for name, cells in self._columns.items()}


def jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    if isinstance(value, Mapping):
        return {jsonable(str(key)): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    return str(value).encode(errors="replace").decode()


def copy_containers(value: Any) -> Any:
    """Unlike deepcopy, this shares the user's own objects, which need not be copyable."""
    if type(value) is list:
        return [copy_containers(item) for item in value]
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return value


def _as_float(value: Any) -> float | None:
    if isinstance(value, (str, bytes)):  # float() would parse them
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
