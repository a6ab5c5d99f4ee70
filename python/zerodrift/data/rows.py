"""Rows that remember where they came from, and the limits on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zerodrift.errors import InputError

Row = dict[str, Any]
PlacedRow = tuple[str, Row]  # with its place for messages, such as "train.jsonl:12"

MAX_FILE_BYTES = 8 << 30
MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 64


@dataclass
class Rows:
    rows: list[Row] = field(repr=False)
    places: list[str] = field(repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def locate(self, index: int) -> str:
        """Where a row came from: "file:line", or "file, row N" in a format without lines."""
        return self.places[index]


def collect(placed_rows: Iterable[PlacedRow], source: str) -> Rows:
    result = Rows([], [])
    for place, row in placed_rows:
        _check_nesting(row, place, MAX_NESTING)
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


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested more than {MAX_NESTING} levels deep")


def check_size(characters: int, place: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{place}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _check_nesting(value: object, place: str, levels_left: int) -> None:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return
    if levels_left == 0:
        raise too_deep(place)
    for item in value:
        if not isinstance(item, (str, int)):
            _check_nesting(item, place, levels_left - 1)
