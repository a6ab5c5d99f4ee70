"""Under mpirun every rank runs the user's script, but only the first runs the user's functions."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from zerodrift import _engine
from zerodrift.errors import InputError
from zerodrift.relay import Relay
from zerodrift.training.signals import handling_stop_signals

# How long another rank holds an error back. The first is sure to report a shared one, though it may
# have logs to close before it exits.
_OWN_ERROR_SECONDS = 3
_SHARED_ERROR_SECONDS = 30
_SHARED = "_zerodrift_on_every_rank"


def is_first_rank() -> bool:
    """True as well for a process that runs alone."""
    return _engine.launched_rank() == 0


@contextlib.contextmanager
def shared_errors() -> Iterator[None]:
    """Surrounds a call whose errors reach every rank."""
    try:
        yield
    except Exception as error:
        vars(error)[_SHARED] = True
        raise


def let_first_rank_report(error: BaseException) -> None:
    """One message a job: if the first rank fails too, the launcher ends the others as they wait."""
    if not is_first_rank():
        time.sleep(_SHARED_ERROR_SECONDS if _SHARED in vars(error) else _OWN_ERROR_SECONDS)


def delay_tracebacks() -> None:
    previous = sys.excepthook

    def delayed(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        let_first_rank_report(error)
        previous(kind, error, at)

    if not is_first_rank() and getattr(previous, "__module__", None) != __name__:
        sys.excepthook = delayed


def together(
    engine: _engine.Trainer, name: str, lead: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Runs `lead` on the first rank, while the others serve it. All get its result or its error."""
    # The result that travels is JSON, which has no NaN; the first rank keeps its own.
    own: dict[str, Any] = {}

    def keep() -> dict[str, Any]:
        own.update(lead())
        return {"name": name, "result": own}

    if is_first_rank():
        engine.together(keep)
        return own
    heard: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        heard.append(number)
        if name == "train":
            engine.request_stop_for(number)

    # This rank goes on serving, since the first needs it for its checkpoint.
    with handling_stop_signals(on_signal), shared_errors():
        answer = Relay().run(lambda: engine.together(keep), abort=lambda: None)
    if heard:  # The call has ended without heeding it.
        signal.raise_signal(heard[0])
    if answer["name"] != name:
        raise InputError(
            f"rank {_engine.launched_rank()} called {name} while rank 0 called {answer['name']}; "
            "every rank must make the same calls"
        )
    return dict(answer["result"])
