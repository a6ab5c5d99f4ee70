"""A dataset made ready for the engine: its prompts as token ids, and the rewards that judge it."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from zerodrift import _engine
from zerodrift.data import Dataset, load_dataset
from zerodrift.errors import InputError, RunError
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.rewards.runner import RewardRunner


def read_dataset(source: Any, settings: Settings, split: str | None) -> Dataset:
    return load_dataset(
        source,
        prompt_column=settings["prompt_column"],
        answer_column=settings["answer_column"],
        system_prompt=settings["system_prompt"],
        split=split,
        config_name=settings["dataset_config"],
    )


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
        self._dataset = dataset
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
        """Stands for all that decides the rewards, so that a resume notices a change in it."""
        identity = json.dumps([self._dataset.digest, self._rewards.identity()], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:32]
