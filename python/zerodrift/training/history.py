"""The log history: steps folded into entries, and the evaluations of `eval.jsonl`."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zerodrift.errors import RunError
from zerodrift.terminal import json_line

Entry = dict[str, Any]

_LATEST = {
    *("step", "epoch", "policy_version", "rollout_version", "learning_rate"),
    *("num_tokens", "rollouts_dropped"),
}


def fold(steps: list[Entry]) -> Entry:
    """One entry for several steps: the mean of each metric, but true extremes and latest counts."""
    entry: Entry = {}
    for name in dict.fromkeys(name for step in steps for name in step):
        values = [step[name] for step in steps if step.get(name) is not None]
        words = name.rpartition("/")[2].split("_")
        if not values:
            entry[name] = None
        elif name in _LATEST or not all(isinstance(value, int | float) for value in values):
            entry[name] = values[-1]
        elif "max" in words or "min" in words:
            entry[name] = max(values) if "max" in words else min(values)
        else:
            entry[name] = math.fsum(values) / len(values)
    return entry


def read_until(path: Path, step: int) -> Iterator[Entry]:
    """The lines of a run's log up to `step`. Later ones belong to steps that will be made again."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                entry = json.loads(line)
                if entry["step"] > step:
                    return
            except (ValueError, KeyError, TypeError):
                raise RunError(f"{path}, line {number}, is damaged") from None
            yield entry


class Evaluations:
    """One entry per evaluated step, mirrored in `eval.jsonl` once the run has a folder."""

    def __init__(self) -> None:
        self.by_step: dict[int, Entry] = {}
        self._path: Path | None = None

    def attach(self, folder: Path, step: int, *, resumed: bool) -> None:
        """Call it only once the engine holds the folder, which could else be another run's."""
        self._path = folder / "eval.jsonl"
        if resumed:
            self.by_step = {entry["step"]: entry for entry in read_until(self._path, step)}
        self._write()

    def record(self, entry: Entry) -> None:
        self.by_step.setdefault(entry["step"], {}).update(entry)
        self._write()

    def _write(self) -> None:
        if self._path is None:
            return
        try:
            if not self.by_step:
                self._path.unlink(missing_ok=True)
                return
            # The file is small, and replacing it whole means that no kill can tear a line.
            draft = self._path.with_suffix(".tmp")
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(json_line(entry) + "\n" for entry in self.by_step.values())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}") from None
