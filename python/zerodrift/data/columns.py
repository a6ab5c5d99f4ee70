"""Finding the prompt and the answer among a dataset's columns."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from zerodrift.data.rows import Row, excerpt
from zerodrift.errors import InputError

Prompt = str | list[dict[str, Any]]

PROMPT_NAMES = ("prompt", "question", "problem", "query", "instruction", "input", "messages")
# By priority: a worked `solution` is the answer only where there is no shorter one.
ANSWER_NAMES = (
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "gold",
    "target",
    "solution",
)

MISSING: Any = object()

_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def fold(name: str) -> str:
    """What the spellings of one column name have in common."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def lookup(row: Mapping[str, Any], name: str) -> Any:
    """The cell under `name`, in any spelling, or MISSING. A dot reaches into a nested value."""
    if name in row:
        return row[name]
    wanted = fold(name)
    for key, value in row.items():
        if fold(str(key)) == wanted:
            return value
    outer, dot, inner = name.partition(".")
    if dot and isinstance(parent := _unpack(lookup(row, outer)), Mapping):
        return lookup(parent, inner)
    return MISSING


def require(row: Row, name: str, place: str) -> Any:
    value = lookup(row, name)
    if value is MISSING:
        raise InputError(f"{place}: the row has no {name!r}; its keys are {list(row)}")
    if name not in row and len(spellings := [k for k in row if fold(k) == fold(name)]) > 1:
        raise InputError(f"{place}: each of {spellings} could be the column {name!r}")
    return value


def find_prompt_column(row: Row, place: str) -> str:
    found = [name for name in PROMPT_NAMES if lookup(row, name) is not MISSING]
    if not found:
        raise InputError(
            f"{place}: found no prompt among the keys {list(row)}; call its column 'prompt', or "
            "set prompt_column"
        )
    if len(found) > 1 and found[0] != "prompt":
        raise InputError(f"{place}: each of {found} could be the prompt; set prompt_column")
    return found[0]


def find_answer_column(rows: list[Row]) -> str | None:
    # One row of each shape is enough, and the first row alone is not: it may be the faulty one.
    shapes = {tuple(row): row for row in rows}.values()
    for name in ANSWER_NAMES:
        if any(lookup(row, name) is not MISSING for row in shapes):
            return name
    return None


def as_prompt(value: Any, place: str) -> Prompt:
    """Checks that a cell is text or a conversation in text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str) and _STARTS_AS_MESSAGES.match(value):
        value = _unpack(value)
    if isinstance(value, str) and value.strip():
        return _checked_text(value, place)
    if isinstance(value, (list, tuple)):
        messages = [_as_message(message, place) for message in value]
        if any(message["content"].strip() for message in messages):
            return messages
    if value is None or isinstance(value, (str, list, tuple)):
        raise InputError(f"{place}: the prompt is empty")
    raise InputError(
        f"{place}: a prompt must be text or a list of {{role, content}}; found {excerpt(value)}"
    )


def _as_message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{place}: a message needs a role and content; found {excerpt(message)}")
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text_of_part(part, place) for part in content)
    if not isinstance(content, str):
        raise InputError(f"{place}: a message's content must be text; found {excerpt(message)}")
    # Arrow gives every message every field that any message has, as null.
    fields = {key: value for key, value in message.items() if value is not None}
    # A template compares roles exactly, and may drop a message from "User" without a word.
    role = fields.pop("role").strip().lower()
    return {"role": role, **fields, "content": _checked_text(content, place)}


def _text_of_part(part: Any, place: str) -> str:
    if isinstance(part, Mapping) and isinstance(text := part.get("text"), str):
        return text
    raise InputError(f"{place}: images and other media are not supported; found {excerpt(part)}")


def _checked_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: the prompt holds half a character, {text[error.start]!a}"
        ) from None
    return text


def _unpack(cell: Any) -> Any:
    """A CSV cell holds a nested value as JSON or, when pandas wrote it, as a Python literal."""
    if isinstance(cell, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell
