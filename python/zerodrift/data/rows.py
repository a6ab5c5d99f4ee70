"""Rows that remember where they came from, and the limits on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zerodrift.errors import InputError
from zerodrift.memory import MemoryLimit

Row = dict[str, Any]
PlacedRow = tuple[str, Row]  # with its place for messages, such as "train.jsonl:12"

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")

MAX_FILE_BYTES = 8 << 30
MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 64
ROWS_PER_CHECK = 64  # of the process's memory


@dataclass
class Rows:
    rows: list[Row] = field(repr=False)
    places: list[str] = field(repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def locate(self, index: int) -> str:
        """Where a row came from: "file:line", or "file, row N" in a format without lines."""
        return self.places[index]


def collect(placed_rows: Iterable[PlacedRow], source: str, memory: MemoryLimit) -> Rows:
    result = Rows([], [])
    for place, row in placed_rows:
        if len(result.rows) % ROWS_PER_CHECK == 0:
            memory.check(f"reading {place}")
        check_nesting(row, place)
        result.rows.append(row)
        result.places.append(place)
    if not result.rows:
        raise InputError(f"{source} has no rows")
    return result


def as_row(value: object, place: str) -> PlacedRow:
    if not isinstance(value, Mapping):
        raise InputError(
            f'{place}: a row must have named columns, such as {{"prompt": "..."}}; '
            f"found {excerpt(value)}"
        )
    return place, {str(name): cell for name, cell in value.items()}


def without_padding(row: Row) -> Row:
    """Arrow gives every nested object the fields of all the others, as nulls.

    This drops them from what a chat template may see: messages, tools and template variables.
    """

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return list(map(strip, value)) if isinstance(value, list) else value

    def reaches_template(name: str, cell: Any) -> bool:
        first = cell[0] if isinstance(cell, list) and cell else None
        return name in TEMPLATE_COLUMNS or (isinstance(first, dict) and "role" in first)

    return {name: strip(c) if reaches_template(name, c) else c for name, c in row.items()}


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested more than {MAX_NESTING} levels deep")


def check_size(characters: int, place: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{place}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def check_nesting(value: object, place: str, levels_left: int = MAX_NESTING) -> None:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return
    if levels_left == 0:
        raise too_deep(place)
    for item in value:
        if not isinstance(item, (str, int)):
            check_nesting(item, place, levels_left - 1)
