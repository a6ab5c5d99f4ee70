"""Another engine's completions, from rows of ids or from saved OpenAI replies."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from zerodrift.data import Rows
from zerodrift.data.columns import unpack
from zerodrift.data.rows import excerpt
from zerodrift.errors import InputError
from zerodrift.model import Model

_COLUMNS = ("prompt_ids", "completion_ids", "logprobs")
_NAMED_ID = re.compile(r"token_id:(\d{1,10})")
_ROUNDING = 1e-3  # by which an engine's log-prob of a certain token may pass 0


class Sample(NamedTuple):
    row: int
    choice: int | None  # in a reply, or the trajectory of an agent's episode
    prompt: list[int]
    completion: list[int]
    logprobs: list[float | None]  # None for a token that was not sampled


def read_samples(rows: Rows, model: Model) -> Iterator[Sample]:
    for index, row in enumerate(rows.rows):
        place = rows.locate(index)
        reply = _within(row, "response", "body") or row  # as the Batch API wraps one
        if isinstance(choices := unpack(_within(reply, "choices")), list):
            for number, choice in enumerate(choices):
                own = f"{place}, choice {number}"
                yield Sample(index, number, *_checked(_of_choice(reply, choice, own), own, model))
            continue
        if row.get("completion_ids") != []:  # as in an agent's episode that asked for nothing
            yield Sample(index, None, *_of_ids(row, place, model))
        for number, later in enumerate(row.get("agent/later_trajectories") or (), start=1):
            yield Sample(index, number, *_of_ids(later, f"{place}, trajectory {number}", model))


def _of_ids(row: Any, place: str, model: Model) -> tuple[list[int], list[int], list[float | None]]:
    if missing := [name for name in _COLUMNS if _within(row, name) is None]:
        raise InputError(
            f"{place}: a row to audit needs {', '.join(missing)}, or must be a saved reply with "
            f"choices; found {excerpt(list(row) if isinstance(row, Mapping) else row)}"
        )
    prompt, ids, logprobs = _checked({name: unpack(row[name]) for name in _COLUMNS}, place, model)
    mask = unpack(row.get("completion_mask")) or [1] * len(ids)
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise InputError(f"{place}: completion_mask must have an entry for each token")
    return prompt, ids, [one if kept else None for one, kept in zip(logprobs, mask, strict=True)]


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _of_choice(reply: Any, choice: Any, place: str) -> dict[str, Any]:
    if isinstance(content := _within(choice, "logprobs", "content"), list):
        names, logprobs = ([_within(one, key) for one in content] for key in ("token", "logprob"))
    else:
        names, logprobs = (_within(choice, "logprobs", k) for k in ("tokens", "token_logprobs"))
    if logprobs is None:
        raise InputError(f"{place} has no log-probs; ask the server for logprobs")
    ids = _within(choice, "token_ids")
    if ids is None and isinstance(names, list):
        found = [_NAMED_ID.fullmatch(str(name)) for name in names]
        ids = [int(match[1]) for match in found if match] if all(found) else None
    prompt = _within(choice, "prompt_token_ids") or unpack(_within(reply, "prompt_token_ids"))
    if ids is None or prompt is None:
        raise InputError(
            f"{place} lacks token_ids or prompt_token_ids; ask the server for return_token_ids"
        )
    return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}


def _checked(
    cells: dict[str, Any], place: str, model: Model
) -> tuple[list[int], list[int], list[float | None]]:
    *id_cells, (_, logprobs) = cells.items()
    prompt, ids = (model.checked_ids(value, place, name) for name, value in id_cells)
    if not isinstance(logprobs, list):
        raise InputError(f"{place}: logprobs must be a list, not {excerpt(logprobs)}")
    if len(logprobs) != len(ids):
        raise InputError(f"{place}: there are {len(logprobs)} logprobs for {len(ids)} tokens")
    for position, value in enumerate(logprobs):
        is_number = type(value) in (int, float) and -1e30 < value <= _ROUNDING
        if value is not None and not is_number:
            raise InputError(
                f"{place}: logprobs holds {excerpt(value)} at position {position}, but a log-prob "
                "is a finite number of at most 0"
            )
    return prompt, ids, logprobs
