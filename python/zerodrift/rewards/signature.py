"""Which keywords a reward function gets."""

import inspect
from collections.abc import Collection

from zerodrift.data import Dataset
from zerodrift.data.columns import fold
from zerodrift.errors import InputError
from zerodrift.rewards.loading import RewardFunction, is_built_in

_Parameter = inspect.Parameter

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# It costs a pass through the chat template, so only a function that names it gets it.
RENDERED_PROMPTS = "rendered_prompts"


def bind(
    function: RewardFunction, who: str, dataset: Dataset, more_keywords: Collection[str] = ()
) -> dict[str, str]:
    """For each keyword to pass, the column or the standard keyword that supplies it."""
    columns = list(dataset.rows[0])
    offered = {key: key for key in (*columns, *KEYWORDS, *more_keywords) if key != "prompt"}
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # An extension's function may have no signature.
        return offered

    spellings = {fold(key): key for key in (*offered, RENDERED_PROMPTS)}
    if is_built_in(function) and "answer" in offered:
        spellings.setdefault("solution", "answer")
        if dataset.answer_was_named:
            offered["solution"] = "answer"
    bound = dict(offered) if any(p.kind is _Parameter.VAR_KEYWORD for p in parameters) else {}
    for parameter in parameters:
        if parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            continue
        source = offered.get(parameter.name) or spellings.get(fold(parameter.name))
        if source is not None and parameter.kind is not _Parameter.POSITIONAL_ONLY:
            bound[parameter.name] = source
        elif parameter.default is _Parameter.empty:
            raise InputError(_unmatched(who, parameter, columns))
    return bound


def _unmatched(who: str, parameter: inspect.Parameter, columns: Collection[str]) -> str:
    needs = f"{who} needs {parameter.name!r}"
    if parameter.kind is _Parameter.POSITIONAL_ONLY:
        return f"{needs} by position, but it is called with keywords"
    if parameter.name in ("prompt", "completion"):
        return f"{needs}, but it is called once per batch, with the list '{parameter.name}s'"
    hint = "; set answer_column" if parameter.name in ("answer", "solution") else ""
    return f"{needs}, but the dataset's columns are {list(columns)}{hint}"
