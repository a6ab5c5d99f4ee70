"""A dataset made ready for the engine: its prompts as token ids, and the rewards that judge it."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

from zerodrift import _engine
from zerodrift.data import Dataset, load_dataset
from zerodrift.errors import InputError, RunError
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.rewards.runner import RewardRunner
from zerodrift.terminal import notice

_DATA_OPTIONS = (
    *("prompt_column", "answer_column", "system_prompt", "chat_template_kwargs"),
    *("dataset_config", "dataset_split"),
)


def path_of(source: Any) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def read_dataset(source: Any, settings: Settings) -> Dataset:
    return _read(source, settings, settings["dataset_split"], settings["dataset_config"], False)


def read_held_out(source: Any, settings: Settings, training_path: str | None) -> Dataset:
    shared = training_path is not None and path_of(source) == training_path
    config = settings["eval_config"] or (settings["dataset_config"] if shared else None)
    return _read(source, settings, settings["eval_split"], config, True)


def _read(
    source: Any, settings: Settings, split: str | None, config: str | None, held_out: bool
) -> Dataset:
    dataset = load_dataset(
        source,
        prompt_column=settings["prompt_column"],
        answer_column=settings["answer_column"],
        system_prompt=settings["system_prompt"],
        split=split,
        config_name=config,
        held_out=held_out,
    )
    if settings["chat_template_kwargs"] and isinstance(dataset.rows[0]["prompt"], str):
        notice("chat_template_kwargs has no effect on plain prompts; see system_prompt")
    return dataset


def encode_prompts(dataset: Dataset, model: Model, settings: Settings) -> list[list[int]]:
    prompts = model.require_tokenizer().encode_prompts(
        [row["prompt"] for row in dataset.rows], settings["chat_template_kwargs"]
    )
    for row, ids in enumerate(prompts):
        if not ids:
            raise InputError(f"{dataset.locate(row)}: the prompt has no tokens")
    return prompts


def usable_rows(prompts: list[list[int]], limit: int | None) -> list[int]:
    rows = [row for row, ids in enumerate(prompts) if limit is None or len(ids) <= limit]
    if not rows:
        raise InputError(
            f"every prompt is longer than max_prompt_length ({limit}); "
            f"the shortest has {min(map(len, prompts))} tokens"
        )
    return rows


class Task:
    def __init__(
        self, dataset: Dataset, reward_funcs: Any, model: Model, settings: Settings
    ) -> None:
        self.dataset = dataset
        self._settings = settings
        self._cancelled = False
        self._rewards = RewardRunner(
            reward_funcs,
            dataset,
            model.require_tokenizer(),
            chat_template_kwargs=settings["chat_template_kwargs"],
            timeout=settings["reward_timeout"] or None,
        )
        self._rewards.check()
        self.reward_names = names = self._rewards.names
        self.weights: list[float] = settings["reward_weights"] or [1.0] * len(names)
        if len(self.weights) != len(names):
            raise InputError(
                f"reward_weights has {len(self.weights)} entries, but the reward functions "
                f"number {len(names)}: {', '.join(names)}"
            )
        self.prompts = encode_prompts(dataset, model, settings)
        self.usable_rows = usable_rows(self.prompts, settings["max_prompt_length"])

    def score(self, rollout: _engine.Rollout, trainer_state: object) -> _engine.Scores:
        if self._cancelled:
            raise RunError("scoring was cancelled")
        return self._rewards(rollout, trainer_state)

    def cancel(self) -> None:
        """Fails the `score` in progress, and every later one until `reopen`."""
        self._cancelled = True
        self._rewards.cancel()

    def reopen(self) -> None:
        self._cancelled = False

    def digest(self) -> str:
        """Stands for the rows and the rewards' names, neither of which a resume may change."""
        identity = json.dumps([self.dataset.digest, self.reward_names], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def description(self) -> dict[str, str]:
        """What it was made from, for `run.json`."""
        options = {name: self._settings[name] for name in _DATA_OPTIONS}
        return {
            **{name: str(value) for name, value in options.items() if value is not None},
            "reward_funcs": ", ".join(self.reward_names),
            **{f"the code of {name}": code for name, code in self._rewards.fingerprints().items()},
        }
