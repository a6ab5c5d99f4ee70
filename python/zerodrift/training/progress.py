"""What a run shows of its steps on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from zerodrift.status import displaying
from zerodrift.terminal import say
from zerodrift.training.history import Entry

if TYPE_CHECKING:
    from rich.console import RenderableType

_DRIFT = "sampling/sampling_logp_difference/max"

# With no bar, a step that is not logged still gets a line if no step has had one for this long.
_QUIET_SECONDS = 10.0


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


class Progress:
    def __init__(self, first_step: int, total_steps: int, *, quiet: bool) -> None:
        self._first_step = self._step = first_step
        self._total_steps = total_steps
        self._quiet = quiet
        self._started = self._last_line = time.monotonic()
        self._latest = ""
        self._exit = contextlib.ExitStack()
        self._display = self._exit.enter_context(displaying(quiet=quiet))
        self._display.heading = self._bar
        self._advance(first_step)

    def step(self, metrics: Entry, *, will_log: bool) -> None:
        self._advance(metrics["step"])
        self._latest = self._status(metrics)
        overdue = time.monotonic() - self._last_line > _QUIET_SECONDS
        if overdue and not (self._display.is_live or self._quiet or will_log):
            self.log(metrics, steps=1)

    def log(self, entry: Entry, *, steps: int) -> None:
        """`entry` is the mean of this many steps."""
        self._last_line = time.monotonic()
        step, loss = entry["step"], _figure(entry.get("loss"), ".4g")
        span = f"mean of steps {step - steps + 1}-{step}" if steps > 1 else "this step"
        say(f"step {step}/{self._total_steps}  loss {loss}  {self._status(entry)}  ({span})")

    def close(self) -> None:
        self._exit.close()
        self._display.heading, self._display.prefix = None, ""

    def _advance(self, step: int) -> None:
        self._step = step
        self._display.prefix = f"step {step}/{self._total_steps} done  "

    def _status(self, metrics: Entry) -> str:
        step = metrics["step"]
        pace = (time.monotonic() - self._started) / max(1, step - self._first_step)
        quality = (
            f"reward {_figure(metrics['reward'], '.3f')}  drift {_figure(metrics.get(_DRIFT), 'g')}"
            if "reward" in metrics
            else f"token accuracy {_figure(metrics.get('mean_token_accuracy'), '.3f')}"
        )
        return (
            f"{quality}  "
            f"{_figure(metrics.get('tokens_per_second'), ',.0f')} tokens/s  "
            f"{timedelta(seconds=round(pace * (self._total_steps - step)))} left"
        )

    def _bar(self) -> RenderableType:
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table

        row = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
        figures = f"{self._step}/{self._total_steps} {self._latest}"
        row.add_row(ProgressBar(self._total_steps, self._step), figures)
        return row


def show_evaluation(entry: Entry) -> None:
    figures = (
        f"{name} {_figure(value, '.3f')}"
        for name, value in entry.items()
        if name.endswith(("_reward", "_pass@1", "_loss", "_token_accuracy"))
    )
    say(f"step {entry['step']}  {'  '.join(figures)}")


def show_completions(step: int, samples: Sequence[dict[str, Any]]) -> None:
    """Every line of a sample is indented, so that no model can pass its text off as ours."""
    for number, sample in enumerate(samples, start=1):
        lines = [f"step {step}, completion {number}"]
        lines += (f"{name}: {as_text(value)}" for name, value in sample.items())
        say("\n".join(lines).replace("\n", "\n  | "))


def as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return "\n".join(f"[{message.get('role')}] {message.get('content')}" for message in value)
    return str(value)
