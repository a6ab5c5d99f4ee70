"""What GRPO learns from: prompts, their rewards, and the user's hooks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerodrift import _engine, evaluation
from zerodrift.data import Selection
from zerodrift.options import Settings
from zerodrift.status import phase
from zerodrift.task import Task, read_dataset
from zerodrift.training.hooks import Hooks
from zerodrift.training.inputs import Inputs, Keep
from zerodrift.training.state import TrainerState


class GrpoInputs(Inputs[Task]):
    def __init__(
        self,
        model: Any,
        processing_class: Any,
        source: Any,
        settings: Settings,
        reward_funcs: Any,
        hooks: Mapping[str, Any],
    ) -> None:
        super().__init__(model, source, settings)
        self._reward_funcs = reward_funcs
        with phase("reading the dataset"):
            dataset = read_dataset(source, settings)
        found = self._find_model(model, processing_class)
        with phase("preparing the prompts and the rewards"):
            self.model = found.for_prompts(dataset, settings)
            self.task = Task(dataset, reward_funcs, self.model, settings)
            self.hooks = Hooks(hooks, self.task)
        slices = settings["rollout_slices"]
        batches = len(self.task.usable_rows) // (settings["prompts_per_step"] * slices)
        self.epoch_steps = max(1, batches) * (settings["rollout_interval"] or slices)

    def evaluate(
        self, policy: _engine.Policy, task: Task, state: TrainerState, keep: Keep | None
    ) -> dict[str, Any]:
        group_size = self.settings["num_generations_eval"] or self.settings["num_generations"]
        options = {**self.model.options, "num_generations": group_size}
        return evaluation.evaluate(policy, task, options, state, keep)

    def engine_options(self, output_dir: Path) -> dict[str, Any]:
        return super().engine_options(output_dir) | self.task.memory_options()

    def description(self) -> dict[str, str]:
        return super().description() | self.hooks.description()

    def _held_out(self, source: Any, part: Selection) -> Task:
        dataset = read_dataset(source, self.settings, part)
        return Task(dataset, self._reward_funcs, self.model, self.settings)

    def _batch_in_words(self) -> str:
        settings = self.settings
        return (
            f"{settings['prompts_per_step']:,} of {len(self.task.usable_rows):,} prompts x "
            f"{settings['num_generations']} completions of up to "
            f"{settings['max_completion_length']:,} tokens"
        )

    def _engine_data(self) -> dict[str, Any]:
        return {"prompts": self.task.prompts}
