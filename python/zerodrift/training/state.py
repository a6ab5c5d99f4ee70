"""What callbacks and reward functions see of a run, under the names that transformers uses."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class TrainerState:
    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    log_history: list[dict[str, Any]] = field(default_factory=list)
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None


@dataclass
class TrainerControl:
    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, Any]
