"""One option, and how a Python value or a flag's text becomes its value."""

import enum
import json
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from zerodrift.errors import InputError

Method = Literal["grpo", "sft"]  # Each way of training has a table of options of its own.

Type = Literal["bool", "int", "float", "str", "bytes", "dict", "bool|str", "any"]

Role = Literal[
    "result",  # takes part in defining the trained weights
    "layout",  # speed, memory and files: never changes a bit
    "reporting",  # what the run shows and sends
    "spelling",  # TRL's name for something that one of ours says
    "tuning",  # tunes TRL's engine, and has nothing to act on here
    "unsupported",  # accepted only at a value that asks for nothing
]

_EXPECTED: dict[Type, str] = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a finite number",
    "str": "text",
    "bytes": "a number of bytes, or a size such as 6GiB",
    "dict": "a mapping (in a flag, a JSON object)",
    "bool|str": "true, false or text",
}
_PATHS = {
    "output_dir",
    "logging_dir",
    "resume_from_checkpoint",
    "checkpoint",
    "output",
    "fork_from",
}
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class Option:
    name: str
    type: Type
    default: Any
    help: str
    role: Role = "reporting"
    optional: bool = False
    list: bool = False
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    engine: bool = False

    @property
    def nullable(self) -> bool:
        return self.optional or self.default is None

    def check(self, value: Any) -> Any:
        """The value as a plain Python one. The engine checks the ranges of its own options."""
        if self.type == "any" or (value is None and self.nullable):
            return value
        if not self.list:
            return self._check_item(value)
        if hasattr(value, "tolist"):
            value = value.tolist()
        items = value if isinstance(value, list | tuple) else [value]
        return [self._check_item(item) for item in items]

    def parse(self, text: str) -> Any:
        """What a flag's text means. Text that means nothing is left for `check` to refuse."""
        word = text.strip().lower()
        if word in ("none", "null") and self.type != "str" and not self.choices:
            return None
        if self.type in ("bool", "bool|str", "any") and word in _BOOLEANS:
            return _BOOLEANS[word]
        if self.type in ("str", "bool", "bool|str"):
            return text
        for read in (int, float, json.loads):
            try:
                return read(text)
            except (ValueError, RecursionError):
                continue
        return text

    def _check_item(self, value: Any) -> Any:
        plain = _plain(value)
        if self.type == "dict" and isinstance(plain, str):  # TRL takes a mapping as JSON too.
            plain = self.parse(plain)
        if self.type in ("int", "bytes") and isinstance(plain, float) and plain.is_integer():
            plain = int(plain)
        if not _has_type(plain, self.type):
            raise InputError(f"{self.name} must be {_EXPECTED[self.type]}, not {value!r}")
        if self.choices and isinstance(plain, str) and plain not in self.choices:
            raise InputError(f"{self.name} must be one of {', '.join(self.choices)}, not {plain!r}")
        if self.minimum is not None and plain < self.minimum:
            raise InputError(f"{self.name} must be at least {self.minimum:g}, not {value!r}")
        if self.name in _PATHS and isinstance(plain, str):
            return os.path.expanduser(plain)  # noqa: PTH111 (Path would also respell it)
        return float(plain) if self.type == "float" else plain


def _plain(value: Any) -> Any:
    """Unwraps what scripts commonly pass: enums, paths, NumPy scalars and other mappings."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return value


def _has_type(value: Any, expected: Type) -> bool:
    if isinstance(value, bool):
        return expected in ("bool", "bool|str")
    if isinstance(value, int):
        return expected in ("int", "float", "bytes") and abs(value) < 2**63
    if isinstance(value, float):
        return expected == "float" and math.isfinite(value)
    if isinstance(value, str):
        return expected in ("str", "bytes", "bool|str")
    return isinstance(value, dict) and expected == "dict"
