"""Writing to a terminal text that a model or a dataset may have chosen."""

import json
import re
import sys
from typing import Any

from zerodrift import _engine

# Control characters start escape sequences or move the cursor, and the bidirectional ones reorder
# what is shown. A lone surrogate cannot be encoded at all.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)


def printable(text: str) -> str:
    """Spells out, as JSON would, each character that a terminal acts on rather than shows."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def say(text: str) -> None:
    """Progress goes to standard error, in one write so that threads cannot split a line."""
    sys.stderr.write(printable(text) + "\n")
    sys.stderr.flush()


def notice(text: str) -> None:
    """Ranks all have the same to say, so the first says it."""
    if _engine.launched_rank() == 0:
        say(f"zerodrift: {text}")


def json_line(record: Any) -> str:
    return printable(json.dumps(record, ensure_ascii=False, allow_nan=False))
