"""Which evaluation of a run is the best so far, and whether to go on."""

from pathlib import Path

from zerodrift.errors import InputError
from zerodrift.options import Settings
from zerodrift.terminal import notice
from zerodrift.training.history import Entry
from zerodrift.training.state import TrainerState


class BestModel:
    """Keeps the `best_` fields of the state. A resume works them out from eval.jsonl."""

    def __init__(self, settings: Settings, state: TrainerState, folder: Path) -> None:
        name: str | None = settings["metric_for_best_model"]
        self._metric = name and f"eval_{name.removeprefix('eval_')}"
        self._sign = 1 if settings["greater_is_better"] else -1
        self._patience: int | None = settings["early_stopping_patience"]
        self._saves = settings["load_best_model_at_end"] or settings["save_strategy"] == "best"
        self.loads: bool = settings["load_best_model_at_end"]
        self._state, self._folder = state, folder
        self.reset()

    def reset(self) -> None:
        state = self._state
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        self.is_loaded = False  # whether its weights have replaced those of a later step
        self._misses = 0

    @property
    def patience_is_spent(self) -> bool:
        return self._patience is not None and self._misses >= self._patience

    def consider(self, entry: Entry) -> bool:
        """Returns whether the step needs a checkpoint. As in transformers, step 0 never wins."""
        state = self._state
        if self._metric is None or entry["step"] == 0:
            return False
        if self._metric not in entry:
            names = ", ".join(name for name in entry if name != "step")
            raise InputError(
                f"metric_for_best_model is {self._metric}, but an evaluation gives {names}"
            )
        value, best = entry[self._metric], state.best_metric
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

    def warn_if_lost(self) -> None:
        step = self._state.best_global_step
        if self.saved_step() is None and step is not None and self.loads:
            notice(
                f"the best evaluation so far is that of step {step}, which has no checkpoint. "
                "Unless a later one is better, the run ends with its last weights."
            )
