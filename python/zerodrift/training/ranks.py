"""Under mpirun every rank runs the user's script, but only the first runs the user's functions."""

from collections.abc import Callable
from typing import Any

from zerodrift import _engine
from zerodrift.training.relay import handling_stop_signals


def is_first_rank() -> bool:
    """True as well for a process that runs alone."""
    return _engine.launched_rank() == 0


def together(engine: _engine.Trainer, lead: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Runs `lead` on the first rank, while the others serve it. All get its result or its error."""
    if not is_first_rank():
        # The first rank hears the same signal, and needs the others for its checkpoint.
        with handling_stop_signals(lambda _: None):
            return engine.together(lead)
    # The result that travels is JSON, which has no NaN; this rank keeps its own.
    own: dict[str, Any] = {}

    def keep() -> dict[str, Any]:
        own.update(lead())
        return own

    engine.together(keep)
    return own
