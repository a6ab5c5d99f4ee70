"""How a failure of the user's own code is told."""

import concurrent.futures
import threading
import traceback
from pathlib import Path

_PLUMBING = (Path(__file__).parent, Path(concurrent.futures.__file__).parent)


def raised(error: BaseException) -> str:
    """Completes a sentence whose subject is the user's function."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    return f"raised {summary}{users_frames(traceback.extract_tb(error.__traceback__))}"


def users_frames(stack: traceback.StackSummary) -> str:
    """The user's part of a traceback, on lines of its own."""
    frames = [
        frame
        for frame in stack
        if not any(map(Path(frame.filename).is_relative_to, _PLUMBING))
        and frame.filename != threading.__file__
    ]
    lines = "".join(traceback.format_list(frames)).rstrip()
    return f"\nTraceback (most recent call last):\n{lines}" if frames else ""
