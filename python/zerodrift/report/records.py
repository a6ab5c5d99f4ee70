"""Reading a run's logs, which may be huge and may be written to meanwhile."""

import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zerodrift.errors import InputError

Record = dict[str, Any]

_WINDOW_BYTES = 4 << 20


@dataclass
class Series:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass
class Log:
    series: dict[str, Series] = field(default_factory=dict)
    last: Record = field(default_factory=dict)


def number(value: object) -> float | None:
    if isinstance(value, (int, float)) and abs(value) < 1e300 and math.isfinite(value):
        return float(value)
    return None


def read_log(path: Path) -> Log:
    """Each numeric field as a series over `step`. A missing file is an empty log."""
    log = Log()
    for record in _records(path):
        if (step := number(record.get("step"))) is None:
            continue
        log.last = record
        for key, value in record.items():
            if (finite := number(value)) is not None:
                if key not in log.series:
                    log.series[key] = Series()
                log.series[key].steps.append(step)
                log.series[key].values.append(finite)
    return log


def records_near(path: Path, position: float) -> list[Record]:
    """The whole lines in a window of the file, from its start (position 0) to its end (1)."""
    if not path.is_file():
        return []
    size = path.stat().st_size
    window = min(_WINDOW_BYTES, size // 8 + 1)
    with path.open("rb") as file:
        while True:
            file.seek(int(position * max(size - window, 0)))
            # A line that the window cuts does not parse, and so drops out.
            records = [r for line in file.read(window).split(b"\n") if (r := _parse(line))]
            if records or window >= min(size, 64 * _WINDOW_BYTES):
                return records
            window *= 2


def read_description(path: Path) -> Record:
    return (_parse(path.read_bytes()) or {}) if path.is_file() else {}


def _records(path: Path) -> Iterator[Record]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if (record := _parse(line)) is not None:
                yield record
            elif line.strip() and line.endswith(b"\n"):  # Only the last line can be torn.
                raise InputError(f"{path}:{line_number}: the line is not a JSON object")


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
