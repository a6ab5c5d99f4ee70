"""An error of the user's code, carried as a value."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Raised:
    """Stands in the place of a result."""

    error: BaseException


async def outcome(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except BaseException as error:  # SystemExit would end the loop, and leave the caller waiting.
        return Raised(error)
