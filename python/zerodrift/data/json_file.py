"""JSON Lines and JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from zerodrift.data.columns import PROMPT_NAMES, fold
from zerodrift.data.rows import PlacedRow, Row, as_row, check_size, too_deep
from zerodrift.data.selection import Selection
from zerodrift.errors import InputError
from zerodrift.memory import MemoryLimit

# Files joined with `cat` keep their byte-order marks.
_BLANK = re.compile(r"[\s\ufeff]*")
_NEXT_OBJECT = re.compile(r"\}\s*\n\{")


def parse_json_lines(text: str, source: str) -> Iterator[PlacedRow]:
    """Rows from a series of objects, or of arrays of objects, however they are indented."""
    scanner = _Scanner(text, source)
    while not scanner.at_end():
        if scanner.take("["):
            while not scanner.take("]"):
                yield scanner.row()
                if not (scanner.take(",") or scanner.at("]")):
                    raise InputError(f"{scanner.place()}: not valid JSON: expected ',' or ']'")
        else:
            yield scanner.row()
            scanner.take(",")


def parse_json(
    text: str, source: str, selection: Selection, memory: MemoryLimit
) -> Iterator[PlacedRow]:
    """As `parse_json_lines`, but a file that is one object may also hold a whole table, or several.

    A table is {"column": [cells]} or {"name": [rows]}.
    """
    scanner = _Scanner(text, source)
    if scanner.at("{") and not _NEXT_OBJECT.search(text):  # It is parsed whole.
        memory.check(f"reading {source}", len(text) + 120 * text.count(","))
    document = scanner.value() if scanner.at("{") else {}
    tables = _tables_in(document) if scanner.at_end() else {}
    if len(tables) > 1 or selection.split in tables:
        table = tables[selection.split_among(tables, source)]
    else:
        selection.check_unsplit(source, PurePath(source).name)
        if not tables:
            return parse_json_lines(text, source)
        (table,) = tables.values()
    return (as_row(row, f"{source}, row {n}") for n, row in enumerate(table, 1))


def _tables_in(document: Row) -> dict[str, list[Any]]:
    """There are none if it is itself a row."""
    if any(fold(name) in PROMPT_NAMES for name in document):
        rows = rows_of_columns(document)
        return {} if rows is None else {"": rows}
    return {
        name: value
        for name, value in document.items()
        if _is_list_of(value, dict)
        and "role" not in value[0]  # a conversation
        and not (name == "choices" and "finish_reason" in value[0])  # a server's reply
    }


def rows_of_columns(document: Mapping[str, Any]) -> list[Row] | None:
    """The rows of {"column": [cells]}, or None if it is not that."""
    # pandas writes a column as {"0": cell, "1": cell}.
    columns = [
        list(column.values()) if isinstance(column, dict) and "0" in column else column
        for column in document.values()
    ]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    if not any(_is_list_of(column, str) or _is_list_of(column, list) for column in columns):
        return None
    return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    result: Row = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return result


class _Scanner:
    """Walks over the top level of the text, so that each row has a line number."""

    # Not strict: a raw tab or line break inside a string has only one meaning.
    _decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)

    def __init__(self, text: str, source: str) -> None:
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._source = source
        self._position = 0
        self._line = 1
        self._advance(0)

    def place(self) -> str:
        return f"{self._source}:{self._line}"

    def at_end(self) -> bool:
        return self._position == len(self._text)

    def at(self, mark: str) -> bool:
        return self._text.startswith(mark, self._position)

    def take(self, mark: str) -> bool:
        found = self.at(mark)
        if found:
            self._advance(self._position + len(mark))
        return found

    def value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.place()}: not valid JSON: {error.msg.removesuffix(' at')} "
                f"at line {error.lineno}, column {error.colno}, "
                f"near {self._text[max(error.pos - 15, self._position) : error.pos + 15]!r}"
            ) from None
        except ValueError as error:
            raise InputError(f"{self.place()}: {error}") from None
        except RecursionError:
            raise too_deep(self.place()) from None
        self._advance(end)
        return value

    def row(self) -> PlacedRow:
        place, start = self.place(), self._position
        value = self.value()
        check_size(self._position - start, place)
        return as_row(value, place)

    def _advance(self, position: int) -> None:
        blank = _BLANK.match(self._text, position)
        assert blank is not None
        self._line += self._text.count("\n", self._position, blank.end())
        self._position = blank.end()
