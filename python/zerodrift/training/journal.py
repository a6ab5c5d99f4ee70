"""Where the figures of one run go: the log history, standard error and the sinks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zerodrift import _engine
from zerodrift.config import TrainingConfig
from zerodrift.training.cadence import Cadence
from zerodrift.training.evaluations import COUNTS_FOR_BEST, Evaluations
from zerodrift.training.history import Entry, fold, read_until
from zerodrift.training.progress import Progress, show_completions, show_evaluation
from zerodrift.training.sinks import Sink, choose_sinks


class Journal:
    """Made once the engine holds the output folder. It works on any thread, one at a time."""

    def __init__(
        self, args: TrainingConfig, folder: Path, cadence: Cadence, history: list[Entry], step: int
    ) -> None:
        self._folder = folder
        self._args = args
        self._cadence = cadence
        self._history = history
        self._first_step = step
        self._unlogged: list[Entry] = []
        self._losses: list[float] = []
        self._batches: dict[int, _engine.Scores] = {}
        with contextlib.ExitStack() as opened:
            self._sinks: list[Sink] = [
                opened.enter_context(contextlib.closing(open_sink(args, folder, step)))
                for open_sink in choose_sinks(args.report_to)
            ]
            self._progress = Progress(step, cadence.total_steps, quiet=bool(args.disable_tqdm))
            opened.callback(self._progress.close)
            self.close = opened.pop_all().close

    def recall(self, evaluations: Evaluations) -> None:
        """Rebuilds the history up to the first step, as an unbroken run would have it."""
        entries = [
            {name: value for name, value in entry.items() if name != COUNTS_FOR_BEST}
            for entry in evaluations.by_step.values()
        ]
        for metrics in read_until(self._folder / "metrics.jsonl", self._first_step):
            self._take(metrics)
            if self._cadence.logs_at(metrics["step"]):
                entries.append(self._fold())
        self._history[:] = sorted(entries, key=lambda entry: (entry["step"], "loss" not in entry))

    def keep_batch(self, step: int, scores: _engine.Scores) -> None:
        """Batches are scored ahead of the steps that `log_completions` shows them with."""
        if self._cadence.settings["log_completions"]:
            self._batches[step] = scores

    def add_step(self, metrics: Entry) -> None:
        self._take(metrics)
        self._progress.step(metrics, will_log=self._cadence.logs_at(metrics["step"]))
        for used in [first for first in list(self._batches) if first < metrics["step"]][:-1]:
            del self._batches[used]

    def log_steps(self) -> Entry | None:
        """Makes one entry of the steps since the last, if there are any."""
        if not self._unlogged:
            return None
        steps = len(self._unlogged)
        entry = self._fold()
        samples = self._samples(entry["step"])
        self._progress.log(entry, steps=steps)
        show_completions(
            entry["step"], samples[: self._cadence.settings["num_completions_to_print"]]
        )
        self._publish(entry, samples)
        return entry

    def log_evaluation(self, entry: Entry) -> None:
        show_evaluation(entry)
        self._publish(entry, [])

    def mean_loss(self) -> float:
        return math.fsum(self._losses) / max(1, len(self._losses))

    def _take(self, metrics: Entry) -> None:
        self._unlogged.append(metrics)
        self._losses.append(metrics.get("loss") or 0.0)

    def _fold(self) -> Entry:
        entry, self._unlogged = fold(self._unlogged), []
        return entry

    def _publish(self, entry: Entry, samples: Sequence[dict[str, Any]]) -> None:
        self._history.append(entry)
        for sink in self._sinks:
            sink.write(entry, samples)

    def _samples(self, step: int) -> list[dict[str, Any]]:
        firsts = [first for first in list(self._batches) if first < step]
        if not firsts:
            return []
        scores = self._batches[firsts[-1]]
        return [
            {**note, **{name: values[index] for name, values in scores["rewards"].items()}}
            for index, note in enumerate(scores["notes"])
        ]
