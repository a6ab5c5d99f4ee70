"""Which evaluation of a run is the best so far, and whether to go on."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options import Settings
from zerodrift.terminal import notice
from zerodrift.training.history import Entry
from zerodrift.training.state import TrainerState

STATE_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class BestModel:
    """Keeps the `best_` fields of the state. A resume works them out from eval.jsonl."""

    def __init__(self, settings: Settings, state: TrainerState, folder: Path) -> None:
        name: str | None = settings["metric_for_best_model"]
        self.metric = name and f"eval_{name.removeprefix('eval_')}"
        self.loads: bool = settings["load_best_model_at_end"]
        self._sign = 1 if settings["greater_is_better"] else -1
        self._patience: int | None = settings["early_stopping_patience"]
        self._saves = self.loads or settings["save_strategy"] == "best"
        self._state, self._folder = state, folder
        self.reset()

    def reset(self) -> None:
        vars(self._state).update(dict.fromkeys(STATE_FIELDS))
        self.is_loaded = False  # whether its weights have replaced those of a later step
        self._misses = 0

    @property
    def patience_is_spent(self) -> bool:
        return self._patience is not None and self._misses >= self._patience

    def check_metric(self, prefixes: Collection[str], figures: Collection[str] | None) -> None:
        """Before training. `figures` is None where a reward may log any."""
        if self.metric is None or not prefixes:
            return
        if figures is not None:
            self._require([f"{prefix}_{name}" for prefix in prefixes for name in figures])
        elif not self.metric.startswith(tuple(f"{prefix}_" for prefix in prefixes)):
            self._require([f"{prefix}_reward" for prefix in prefixes])

    def consider(self, entry: Entry) -> bool:
        """Returns whether the step needs a checkpoint. As in transformers, step 0 never wins."""
        if self.metric is None:
            return False
        self._require([name for name in entry if name.startswith("eval_")])
        if entry["step"] == 0:
            return False
        state = self._state
        value, best = entry[self.metric], state.best_metric
        if value is None or (best is not None and self._sign * value <= self._sign * best):
            self._misses += 1
            return False
        self._misses = 0
        state.best_metric, state.best_global_step = value, entry["step"]
        state.best_model_checkpoint = None
        return bool(self._saves)

    def saved_step(self) -> int | None:
        """The best step, if its checkpoint is there."""
        step = self._state.best_global_step
        path = self._folder / f"checkpoint-{step}"
        self._state.best_model_checkpoint = str(path) if path.is_dir() else None
        return step if path.is_dir() else None

    def recover(self, resume: bool | str) -> None:
        """A resume into another folder leaves the best checkpoint behind, so this fetches it."""
        step = self._state.best_global_step
        if self.saved_step() is not None or step is None or not self.loads:
            return
        name = f"checkpoint-{step}"
        if isinstance(resume, str) and (source := Path(resume).parent / name).is_dir():
            draft = shutil.copytree(source, self._folder / "best.tmp", dirs_exist_ok=True)
            draft.rename(self._folder / name)
            self.saved_step()
            return
        notice(
            f"the best evaluation so far is that of step {step}, which has no checkpoint. "
            "Unless a later one is better, the run ends with its last weights."
        )

    def _require(self, names: Collection[Any]) -> None:
        if self.metric not in names:
            raise InputError(
                f"metric_for_best_model is {self.metric}, but an evaluation gives "
                f"{', '.join(names)}"
            )
