"""From a trainer's arguments to a loaded engine."""

from __future__ import annotations

import abc
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from zerodrift import _engine, worker
from zerodrift.data import Selection, holds_several
from zerodrift.memory import advising
from zerodrift.model import Model
from zerodrift.model_object import name_of
from zerodrift.options import Settings
from zerodrift.status import phase
from zerodrift.supervised import SupervisedTask
from zerodrift.task import Task, held_out_part, memory_limit, path_of
from zerodrift.terminal import notice
from zerodrift.text import tokenizer_folder
from zerodrift.training.ranks import shared_errors
from zerodrift.training.state import TrainerState
from zerodrift.training.summary import Summary

AnyTask = TypeVar("AnyTask", Task, SupervisedTask)
Keep = Callable[[dict[str, Any]], object]


class Inputs(abc.ABC, Generic[AnyTask]):
    """The model's files, and the datasets in the engine's terms. No weight is read yet.

    A subclass reads its data first, since a fault in it should not wait for a download.
    """

    model: Model
    task: AnyTask
    epoch_steps: int
    figures: tuple[str, ...] | None = None  # of an evaluation, if they are known beforehand

    def __init__(self, model: Any, source: Any, settings: Settings) -> None:
        self.model_name = path_of(model) or name_of(model) or type(model).__name__
        self.dataset_path = path_of(source)
        self.settings = settings

    @abc.abstractmethod
    def evaluate(
        self, policy: _engine.Policy, task: AnyTask, state: TrainerState, keep: Keep | None
    ) -> dict[str, Any]:
        """`keep` is given a record of each completion, if any are sampled."""

    @abc.abstractmethod
    def _held_out(self, source: Any, part: Selection) -> AnyTask: ...

    @abc.abstractmethod
    def _batch_in_words(self) -> str: ...

    @abc.abstractmethod
    def _engine_data(self) -> dict[str, Any]:
        """The keywords that hand the rows to the engine's trainer."""

    def eval_tasks(self, source: Any, settings: Settings) -> dict[str, AnyTask]:
        """By the prefix of their metrics."""
        sources = {"eval": source}
        if holds_several(source) and settings["eval_split"] is None:
            sources = {f"eval_{name}": dataset for name, dataset in source.items()}
        tasks = {}
        for prefix, one in sources.items():
            with phase(f"preparing the {prefix} dataset"):
                tasks[prefix] = self._held_out(one, held_out_part(one, settings, self.dataset_path))
        return tasks

    def warn_of_overlap(self, eval_tasks: dict[str, AnyTask]) -> None:
        for prefix, held_out in eval_tasks.items():
            if held_out.digest() == self.task.digest():
                notice(f"the {prefix} dataset has the very rows that are trained on")

    def check_held_out_fits(self, engine: _engine.Trainer, eval_tasks: dict[str, AnyTask]) -> None:
        """Where an evaluation may need more memory than the plan has for training."""

    def engine_options(self, output_dir: Path) -> dict[str, Any]:
        options = self.model.options | {"output_dir": str(output_dir)}
        if (strategy := self.settings["save_strategy"]) != "steps":
            options["save_steps"] = self.epoch_steps if strategy == "epoch" else 0
        return options

    def description(self) -> dict[str, str]:
        """For `run.json`."""
        return self.task.description() | (
            {"dataset": self.dataset_path} if self.dataset_path else {}
        )

    def summary(self, options: dict[str, Any]) -> Summary:
        folder, batch = str(self.model.folder), self._batch_in_words()
        lengths = self.task.longest, self.observation_length, self.has_agent
        return Summary(self.model_name, folder, options, lengths, batch, self.settings)

    @property
    def observation_length(self) -> int | None:
        """None unless the completions are episodes."""
        return None

    @property
    def has_agent(self) -> bool:
        return False

    def load_engine(self, options: dict[str, Any]) -> _engine.Trainer:
        """Its paths are absolute, as a reward may change the working directory."""
        if memory_limit(self.settings).limit is not None:
            worker.stop()  # The engine's plan does not count that process.
        tokenizer = self.model.tokenizer_folder
        with (
            shared_errors(),
            advising(memory_limit(self.settings), options),
            phase("starting the engine"),
        ):
            return _engine.Trainer(
                str(self.model.folder.absolute()),
                options,
                dataset_digest=self.task.digest(),
                tokenizer_folder=str(tokenizer.absolute()) if tokenizer else "",
                description=self.description(),
                **self._engine_data(),
            )

    def _find_model(self, model: Any, processing_class: Any) -> Model:
        with phase(f"opening {self.model_name}"):
            folder = None
            if processing_class is not None:
                scratch = tempfile.mkdtemp(prefix="zerodrift-")
                weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
                folder = tokenizer_folder(processing_class, Path(scratch))
            return Model.find(model, self.settings, tokenizer_folder=folder)
