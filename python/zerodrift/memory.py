"""Holding `max_memory` while data is read, which is before the engine has made its plan."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zerodrift.errors import InputError

MIB = 1 << 20
# What may be allocated between two checks. The plan sets aside more than this, so a run that is
# refused for want of it would not have fitted anyway.
_MARGIN = 48 * MIB
# If the data takes less than this, it is not the cause, and the plan gives the better message.
_NEGLIGIBLE = 16 * MIB
_ADVICE = re.compile(r"\(max_memory (\d+)MiB\), but max_memory is [\d.]+ \w+")


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class MemoryLimit:
    limit: int | None = None
    _at_start: int = field(default_factory=resident_bytes)

    def check(self, what: str, more_bytes: int = 0) -> None:
        """Refuses `what` unless the process can take `more_bytes` and stay within the limit."""
        if self.limit is None:
            return
        needed = resident_bytes() + more_bytes
        if needed + _MARGIN > self.limit and needed > self._at_start + _NEGLIGIBLE:
            raise InputError(
                f"{what} would pass max_memory ({self.limit // MIB:,} MiB); the data is held in "
                "memory, so use less of it, or raise max_memory"
            )


@contextlib.contextmanager
def advising(whole: MemoryLimit, options: Mapping[str, Any]) -> Iterator[None]:
    """Where the engine was given only a part of `max_memory`, its refusal speaks of the whole."""
    try:
        yield
    except InputError as error:
        part, found = options.get("max_memory"), _ADVICE.search(str(error))
        if found and whole.limit is not None and isinstance(part, int) and part < whole.limit:
            outside = (whole.limit - part) // MIB
            advice = (
                f"and {outside} MiB outside the engine "
                f"(max_memory {int(found[1]) + outside + _NEGLIGIBLE // MIB}MiB), "
                f"but max_memory is {whole.limit // MIB:,} MiB"
            )
            error.args = (str(error).replace(found[0], advice),)
        raise


UNLIMITED = MemoryLimit()
