"""What scripts use of TRL's trainer beyond training."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerodrift.config import TrainingConfig
from zerodrift.rewards.outputs import jsonable
from zerodrift.terminal import printable
from zerodrift.training.evaluations import replacing
from zerodrift.training.inputs import Inputs
from zerodrift.training.model_card import write_model_card
from zerodrift.training.ranks import is_first_rank
from zerodrift.training.state import TrainerState


class Accelerator:
    """The part of `trainer.accelerator` with which scripts speak from one rank only."""

    @property
    def is_main_process(self) -> bool:
        return is_first_rank()

    def print(self, *values: object, **keywords: Any) -> None:
        if is_first_rank():
            print(*values, **keywords)


class TrlMembers:
    """A base of the trainer, which sets the attributes below. Only rank 0 prints or writes."""

    _args: TrainingConfig
    _folder: Path
    _inputs: Inputs[Any]
    _state: TrainerState
    _card: Path | None = None

    # Unlike a plain property, a cached one lets a script assign the name.

    @functools.cached_property
    def hub_model_id(self) -> str:
        """Where `push_to_hub` uploads."""
        return self._args.hub_model_id or self._folder.resolve().name

    @functools.cached_property
    def accelerator(self) -> Accelerator:
        """Only `is_main_process` and `print`."""
        return Accelerator()

    if not TYPE_CHECKING:  # A type checker would take it to mean that every attribute exists.

        def __getattr__(self, name: str) -> Any:
            if name != "model":
                return object.__getattribute__(self, name)  # It raises the usual error.
            raise AttributeError(
                "the engine holds the weights, so there is no trainer.model. Load final/, or what "
                "save_model writes, with transformers."
            )

    def is_world_process_zero(self) -> bool:
        return is_first_rank()

    def end(self) -> None:
        """TRL's scripts call it to close their trackers. Here `train` has closed them."""

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | Sequence[str] | None = None,
    ) -> None:
        """Writes `README.md` in `output_dir`. `push_to_hub()` uploads it with the model."""
        if is_first_rank():
            name = model_name or self.hub_model_id.rpartition("/")[2]
            base, rows = self._inputs.model_name, dataset_name or self._inputs.dataset_path
            method = self._inputs.settings.method
            self._card = write_model_card(self._folder, name, base, rows, tags, method)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Prints them as a table."""
        width = max(map(len, metrics), default=0)
        lines = [f"  {name:<{width}} = {metrics[name]}" for name in sorted(metrics)]
        Accelerator().print(printable("\n".join([f"***** {split} metrics *****", *lines])))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Writes `{split}_results.json` and, with `combined`, adds them to `all_results.json`."""
        self._write_json(f"{split}_results.json", dict(metrics))
        if combined and is_first_rank():
            path = self._folder / "all_results.json"
            earlier = json.loads(path.read_bytes()) if path.exists() else {}
            self._write_json(path.name, {**earlier, **metrics})

    def save_state(self) -> None:
        """Writes `state`, with its log history, to `trainer_state.json`."""
        self._write_json("trainer_state.json", dataclasses.asdict(self._state))

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        if is_first_rank():
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / name) as file:
                json.dump(content, file, indent=2, sort_keys=True, default=jsonable)
