"""The errors that zerodrift raises."""

from zerodrift._engine import DriftError, InputError, RunError

__all__ = ["DriftError", "InputError", "RunError"]
