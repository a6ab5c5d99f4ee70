"""What a run keeps of its evaluations: their figures, and their completions."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from zerodrift.errors import RunError
from zerodrift.terminal import json_line
from zerodrift.training.history import Entry, read_until

if TYPE_CHECKING:
    from zerodrift import _engine
    from zerodrift.training.inputs import Inputs
    from zerodrift.training.state import TrainerState

ROLLOUTS_FILE = "eval_rollouts.jsonl"
# Marks the evaluations that may choose the best model. A script's call of `evaluate` is not one.
COUNTS_FOR_BEST = "counts_for_best"


class Evaluations:
    """One entry per evaluated step, mirrored in `eval.jsonl` once the run has a folder."""

    def __init__(self) -> None:
        self.by_step: dict[int, Entry] = {}
        self.step_to_mark: int | None = None  # with COUNTS_FOR_BEST, when it is recorded
        self._folder: Path | None = None
        self._unwritten: dict[int, IO[str]] = {}  # completions, in temporary files

    def attach(self, folder: Path, step: int, *, resumed: bool) -> None:
        """Call it only once the engine holds the folder, which could else be another run's."""
        self._folder = folder
        with _reporting(folder):
            if resumed:
                entries = read_until(folder / "eval.jsonl", step)
                self.by_step = {entry["step"]: entry for entry in entries}
                _keep_steps(folder / ROLLOUTS_FILE, self.by_step)
                while self._unwritten:
                    self._unwritten.popitem()[1].close()
            self._write(folder)

    @contextlib.contextmanager
    def recording(self, entry: Entry) -> Iterator[Callable[[str, Entry], None]]:
        """Yields a function of a dataset's name and a completion. The caller fills `entry` in.

        An evaluation that fails leaves nothing, and one that is repeated replaces the last.
        """
        step = entry["step"]
        with _reporting(self._folder), contextlib.ExitStack() as on_failure:
            spool = on_failure.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))

            def keep(dataset: str, record: Entry) -> None:
                if "dataset" in record:  # from a reward's `log_extra`
                    record["extra/dataset"] = record.pop("dataset")
                spool.write(json_line({"step": step, "dataset": dataset, **record}) + "\n")

            yield keep
            on_failure.pop_all()
            if step in self._unwritten:
                self._unwritten[step].close()
            self._unwritten[step] = spool
            if self._folder is not None and step in self.by_step:
                _keep_steps(self._folder / ROLLOUTS_FILE, self.by_step.keys() - {step})
            self.by_step.setdefault(step, {}).update(entry)
            if step == self.step_to_mark:
                self.by_step[step][COUNTS_FOR_BEST] = True
            if self._folder is not None:
                self._write(self._folder)

    def _write(self, folder: Path) -> None:
        # The completions go first: a resume drops those of a step that has no figures.
        for step in list(self._unwritten):
            with self._unwritten.pop(step) as spool:
                if spool.tell() == 0:  # A supervised evaluation samples nothing.
                    continue
                spool.seek(0)
                with (folder / ROLLOUTS_FILE).open("a", encoding="utf-8") as file:
                    shutil.copyfileobj(spool, file)
        if not self.by_step:
            (folder / "eval.jsonl").unlink(missing_ok=True)
            return
        with replacing(folder / "eval.jsonl") as draft:
            draft.writelines(json_line(entry) + "\n" for entry in self.by_step.values())


def measure(
    inputs: Inputs[Any],
    policy: _engine.Policy,
    tasks: Mapping[str, Any],
    state: TrainerState,
    kept: Evaluations | None,
) -> dict[str, Any]:
    """The figures of each task, under its prefix. They go to `kept` too, with the completions."""
    entry: Entry = {"step": state.global_step}
    with kept.recording(entry) if kept else contextlib.nullcontext() as keep:
        for prefix, task in tasks.items():
            figures = inputs.evaluate(policy, task, state, keep and partial(keep, prefix))
            entry |= {f"{prefix}_{name}": value for name, value in figures.items()}
    return {name: value for name, value in entry.items() if name != "step"}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Writes a file whole or not at all, so that no kill can tear a line."""
    draft = path.with_suffix(".tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _keep_steps(path: Path, steps: Container[int]) -> None:
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as lines, replacing(path) as draft:
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill tore it.
                if line.endswith("\n") and json.loads(line)["step"] in steps:
                    draft.write(line)


@contextlib.contextmanager
def _reporting(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or f"the evaluations of {folder or 'the run'}"
        raise RunError(f"cannot write {place}: {error.strerror}") from None
