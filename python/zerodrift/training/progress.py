"""What a run shows on standard error: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from zerodrift.terminal import say
from zerodrift.training.history import Entry

if TYPE_CHECKING:
    import rich.progress

_DRIFT = "sampling/sampling_logp_difference/max"

# With no bar, a step that is not logged still gets a line after this much silence.
_QUIET_SECONDS = 10.0


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


class Progress:
    def __init__(self, first_step: int, total_steps: int, *, quiet: bool) -> None:
        self._first_step = first_step
        self._total_steps = total_steps
        self._quiet = quiet
        self._started = self._last_line = time.monotonic()
        self._bar = (
            None if quiet or not sys.stderr.isatty() else _start_bar(first_step, total_steps)
        )

    def step(self, metrics: Entry, *, will_log: bool) -> None:
        if self._bar is not None:
            self._bar.update(
                self._bar.task_ids[0], completed=metrics["step"], description=self._status(metrics)
            )
        elif not (self._quiet or will_log) and time.monotonic() - self._last_line > _QUIET_SECONDS:
            self.log(metrics)

    def log(self, entry: Entry) -> None:
        self._last_line = time.monotonic()
        loss = _figure(entry.get("loss"), ".4g")
        say(f"step {entry['step']}/{self._total_steps}  loss {loss}  {self._status(entry)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _status(self, metrics: Entry) -> str:
        step = metrics["step"]
        pace = (time.monotonic() - self._started) / max(1, step - self._first_step)
        return (
            f"reward {_figure(metrics.get('reward'), '.3f')}  "
            f"drift {_figure(metrics.get(_DRIFT), 'g')}  "
            f"{_figure(metrics.get('tokens_per_second'), ',.0f')} tokens/s  "
            f"{timedelta(seconds=round(pace * (self._total_steps - step)))} left"
        )


def _start_bar(first_step: int, total_steps: int) -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        expand=True,
        transient=True,
        refresh_per_second=4,
        # What a reward prints must reach the file that standard output was sent to.
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("sampling the first batch", total=total_steps, completed=first_step)
    bar.start()
    return bar


def show_evaluation(entry: Entry) -> None:
    figures = (
        f"{name} {_figure(value, '.3f')}"
        for name, value in entry.items()
        if name.endswith(("_reward", "_pass@1"))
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
