"""A dataset of prompts, from any source."""

import datetime
import hashlib
import json
import numbers
import os
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from zerodrift.data import columns
from zerodrift.data.files import read_rows
from zerodrift.data.json_file import rows_of_columns
from zerodrift.data.prompts import Prompt, as_opening, as_prompt, refuse_images, with_system_prompt
from zerodrift.data.rows import ROWS_PER_CHECK, Row, Rows, as_row, collect, excerpt, without_padding
from zerodrift.data.selection import Selection
from zerodrift.errors import InputError
from zerodrift.memory import UNLIMITED, MemoryLimit
from zerodrift.terminal import notice


class _SparseRow(dict[str, Any]):
    __slots__ = ()

    def __missing__(self, _: str) -> None:
        return None


@dataclass
class Dataset(Rows):
    """Rows of `prompt`, `answer` if one was found, and the source's own columns.

    The first row lists every column. In another, one that it lacks reads as None.
    """

    digest: str
    answer_was_named: bool  # by `answer_column`, rather than found

    @staticmethod
    def template_variables(row: Row, shared: Mapping[str, Any] | None) -> dict[str, Any]:
        """`shared`, and over them the row's own `chat_template_kwargs` and `tools` schemas."""
        own = columns.unpack(row.get("chat_template_kwargs")) or {}
        if not isinstance(own, Mapping):
            raise InputError(f"chat_template_kwargs must hold names and values: {excerpt(own)}")
        tools = columns.unpack(row.get("tools"))
        schemas = isinstance(tools, list) and tools and all(isinstance(t, dict) for t in tools)
        return {**(shared or {}), **own, **({"tools": tools} if schemas else {})}


def load_dataset(
    source: str | os.PathLike[str] | Iterable[Any] | Rows,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    system_prompt: str | None = None,
    split: str | None = None,
    config_name: str | None = None,
    held_out: bool = False,
    memory: MemoryLimit = UNLIMITED,
    for_environment: bool = False,
) -> Dataset:
    """Loads and checks a file, a folder, a hub dataset, a list of dicts or a `datasets.Dataset`.

    With a `system_prompt`, a plain prompt becomes a user message, and a conversation that has no
    system message gets this one. An empty one makes the user message alone.

    An environment is given the columns, and may write the prompt itself. So `for_environment`, a
    prompt is optional, and is not sought under other names.
    """
    named = [name for name in (prompt_column, answer_column) if name]
    raw = rows_of(source, Selection(split, config_name, held_out), named, memory)
    rows, answer_was_named = raw.rows, answer_column is not None
    optional = for_environment and not prompt_column
    if not prompt_column:
        prompt_column = "prompt" if optional else columns.find_prompt_column(rows, raw.locate(0))
    answer_column = answer_column or columns.find_answer_column(rows)
    unused = [] if for_environment else columns.find_unused_facts(rows[0], prompt_column)
    names = [k for k in {k: 0 for row in rows for k in row} if columns.fold(k) != "prompt"]
    blank = dict.fromkeys(names)
    # Each row is replaced in place, so that the dataset is never held twice.
    for index, (place, cells) in enumerate(zip(raw.places, rows, strict=True)):
        if index % ROWS_PER_CHECK == 0:
            memory.check(f"reading {place}")
        refuse_images(cells, place)
        prompt = (_opening_of if optional else _prompt_of)(cells, prompt_column, place)
        prompt = with_system_prompt(prompt, system_prompt)
        if index and isinstance(prompt, str) != isinstance(rows[0]["prompt"], str):
            raise InputError(
                f"{place}: plain prompts and conversations are mixed (see {raw.locate(0)}); "
                "use one kind, or set system_prompt to make them all conversations"
            )
        row = rows[index] = _SparseRow(prompt=prompt, **({} if index else blank))
        row.update((key, cell) for key, cell in cells.items() if key in blank)
        if answer_column:
            row["answer"] = columns.require(cells, answer_column, place)
    if unused := [
        name for name in unused if columns.fold(name) != columns.fold(answer_column or "")
    ]:
        notice(
            f"{raw.locate(0)}: the model sees only {prompt_column!r}, and not {unused}. If it "
            "needs that text, put the whole question in a column 'prompt'."
        )
    return Dataset(rows, raw.places, _digest(rows), answer_was_named)


def rows_of(source: Any, selection: Selection, names: list[str], memory: MemoryLimit) -> Rows:
    """The rows of any source, as they are written. `names` are columns that it should have."""
    if isinstance(source, (str, os.PathLike)):
        return read_rows(source, selection, names, memory)
    if isinstance(source, Rows):
        return Rows(list(source.rows), source.places)
    return _rows_in_memory(source, selection, memory)


def holds_several(source: Any) -> bool:
    """Whether it is a dict of datasets, such as a `DatasetDict`, and not one of columns."""
    return isinstance(source, Mapping) and rows_of_columns(source) is None


def _rows_in_memory(source: Any, selection: Selection, memory: MemoryLimit) -> Rows:
    selection.check_unconfigured("the dataset")
    if holds_several(source):
        source = source[selection.split_among(source, "the dataset")]
    else:
        selection.check_unsplit("the dataset")
        source = rows_of_columns(source) if isinstance(source, Mapping) else source
    if hasattr(source, "iloc"):  # Iterating over a DataFrame yields its column names.
        source = source.to_dict("records")
    if not isinstance(source, Sized) or not isinstance(source, Iterable):
        raise InputError(
            "a dataset must be a path, a hub id, a list of dicts or a datasets.Dataset, not "
            f"{type(source).__name__}; make a stream finite with list(stream.take(n))"
        )
    rows = (as_row(row, f"dataset[{index}]") for index, row in enumerate(source))
    if hasattr(source, "features"):  # a `datasets.Dataset`
        rows = ((place, without_padding(row)) for place, row in rows)
        if getattr(source, "format", {}).get("type") == "custom":
            notice(
                "the dataset's transform is applied once to each row, now, and not at each step; "
                "what it returns later is not seen"
            )
    return collect(rows, "the dataset", memory)


def _opening_of(cells: Row, column: str, place: str) -> Prompt:
    value = columns.lookup(cells, column)
    return as_opening(None if value is columns.MISSING else value, place)


def _prompt_of(cells: Row, column: str, place: str) -> Prompt:
    prompt = as_prompt(columns.require(cells, column, place), place)
    if column == "messages" and columns.is_finished(prompt):
        raise InputError(
            f"{place}: 'messages' ends with the assistant's reply, which would give the answer "
            "away; put the messages before it in a column 'prompt'"
        )
    return prompt


def _digest(rows: list[Row]) -> str:
    """Blind to the order and the spelling of column names, and to the file's format."""
    digest, encode = hashlib.blake2b(digest_size=16), json.JSONEncoder(sort_keys=True).encode
    for row in rows:
        cells = {
            encode([columns.fold(name), _canonical(value)])
            for name, value in row.items()
            if value is not None
        }
        digest.update(f"{''.join(sorted(cells))}\n".encode())
    return digest.hexdigest()


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)):
        return [_canonical(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    if isinstance(value, (bytes, datetime.date, datetime.time, numbers.Number)):
        return repr(value)
    # Another object's repr may hold its address, which would make every resume look like new data.
    return type(value).__qualname__
