"""What GRPO learns from: prompts, their rewards, and the user's hooks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerodrift import _engine, evaluation
from zerodrift.data import Rows, Selection
from zerodrift.episodes.agent import Agent
from zerodrift.episodes.toolbox import Toolbox
from zerodrift.errors import InputError
from zerodrift.options import Settings
from zerodrift.status import phase
from zerodrift.task import Task, blank_rows, notice_idle_options, read_dataset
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
        tools: Any = None,
        environment_factory: Any = None,
        agent: Any = None,
    ) -> None:
        super().__init__(model, source, settings)
        self._reward_funcs = reward_funcs
        with phase("loading the tools"):
            self._toolbox = toolbox = Toolbox.of(tools, environment_factory)
            self._agent = Agent.of(agent, toolbox)
        notice_idle_options(toolbox, self._agent, settings)
        slices = settings["rollout_slices"]
        if source is None:
            source = self._blank_rows(settings["prompts_per_step"] * slices)
        with phase("reading the dataset"):
            dataset = read_dataset(source, settings, toolbox=toolbox, agent=self._agent)
        found = self._find_model(model, processing_class)
        with phase("preparing the prompts and the rewards"):
            self.task = Task(dataset, reward_funcs, found, settings, toolbox, self._agent)
            self.model = self.task.model
            self.hooks = Hooks(hooks, self.task)
        batches = len(self.task.usable_rows) // (settings["prompts_per_step"] * slices)
        self.epoch_steps = max(1, batches) * (settings["rollout_interval"] or slices)

    def _blank_rows(self, count: int) -> Rows:
        if self._toolbox is None or not self._toolbox.has_environments:
            raise InputError("train_dataset is required")
        rows = blank_rows(self._toolbox, count)
        if (self.settings["max_steps"] or 0) < 1:
            raise InputError("with no dataset to give the run its length, max_steps must be set")
        return rows

    def evaluate(
        self, policy: _engine.Policy, task: Task, state: TrainerState, keep: Keep | None
    ) -> dict[str, Any]:
        settings = self.settings
        group_size = settings["num_generations_eval"] or settings["num_generations"]
        options = {**self.model.options, "num_generations": group_size}
        at_once = None
        if self._toolbox is not None and self._toolbox.has_environments:
            # No more environments than training makes, as a server may have no room for more.
            groups = settings["prompts_per_step"] * settings["rollout_slices"]
            at_once = groups * settings["num_generations"]
        return evaluation.evaluate(policy, task, options, state, keep, at_once)

    def engine_options(self, output_dir: Path) -> dict[str, Any]:
        weights = {"reward_weights": self.task.weights} if self.settings["reward_weights"] else {}
        return super().engine_options(output_dir) | self.task.memory_options() | weights

    @property
    def observation_length(self) -> int | None:
        return self.task.player.max_observation_length if self.task.player else None

    def description(self) -> dict[str, str]:
        return super().description() | self.hooks.description()

    def _held_out(self, source: Any, part: Selection) -> Task:
        dataset = read_dataset(source, self.settings, part, self._toolbox, self._agent)
        return Task(
            dataset, self._reward_funcs, self.model, self.settings, self._toolbox, self._agent
        )

    def _batch_in_words(self) -> str:
        settings, noun = self.settings, "episodes" if self._toolbox else "completions"
        noun = "episodes, with replies" if self._agent else noun
        return (
            f"{settings['prompts_per_step']:,} of {len(self.task.usable_rows):,} prompts x "
            f"{settings['num_generations']} {noun} of up to "
            f"{settings['max_completion_length']:,} tokens"
        )

    def _engine_data(self) -> dict[str, Any]:
        task = self.task
        return {"prompts": task.prompts, "environment": task.player, "agent": task.harness}

    @property
    def has_agent(self) -> bool:
        return self._agent is not None
