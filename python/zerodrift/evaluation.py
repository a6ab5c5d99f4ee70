"""Sampling many prompts in batches, and measuring a policy on a task."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zerodrift import _engine
from zerodrift.task import Task

# Enough to keep the sampler's batch full, and few enough that results arrive as they are made.
_COMPLETIONS_PER_BATCH = 128


def sample_in_batches(
    policy: _engine.Policy, prompts: Sequence[Sequence[int]], options: Mapping[str, Any]
) -> Iterator[_engine.Rollout]:
    """Each prompt has a random stream of its own, so the batching changes no token."""
    completions = max(_COMPLETIONS_PER_BATCH, options.get("max_running_sequences") or 0)
    size = max(1, completions // options["num_generations"])
    for first in range(0, len(prompts), size):
        yield policy.generate(prompts[first : first + size], options, first)


def evaluate(
    policy: _engine.Policy, task: Task, options: Mapping[str, Any], trainer_state: Any
) -> dict[str, float | None]:
    """Mean reward and pass@k. A prompt is one observation, since its samples are correlated."""
    group_size = options["num_generations"]
    rewards: dict[str, list[float | None]] = {name: [] for name in task.reward_names}
    logged: dict[str, list[float]] = {}  # by `log_metric`: a batch's mean, once for each prompt
    lengths: list[float] = []
    truncated: list[float] = []
    rows = iter(task.usable_rows)
    prompts = [task.prompts[row] for row in task.usable_rows]
    for rollout in sample_in_batches(policy, prompts, options):
        for group in rollout["groups"]:
            group["row"] = next(rows)
            lengths += (len(completion["ids"]) for completion in group["completions"])
            truncated += (not completion["finished"] for completion in group["completions"])
        scores = task.score(rollout, trainer_state)
        for name, values in scores["rewards"].items():
            rewards[name] += values
        for name, value in scores["metrics"].items():
            logged.setdefault(name, []).extend([value] * len(rollout["groups"]))

    totals = [_weighted_sum(values, task.weights) for values in zip(*rewards.values(), strict=True)]
    by_prompt = [_mean(group) for group in _groups(totals, group_size)]
    results = {"reward": _mean(by_prompt), "reward_stderr": _standard_error(by_prompt)}
    passes = [
        sum(value is not None and value >= 1 for value in group)
        for group in _groups(rewards[task.reward_names[0]], group_size)
        if _known(group)
    ]
    for k in sorted({2**power for power in range(group_size.bit_length())} | {group_size}):
        chances = [pass_at_k(group_size, passed, k) for passed in passes]
        results |= {f"pass@{k}": _mean(chances), f"pass@{k}_stderr": _standard_error(chances)}
    results |= {
        **{f"rewards/{name}/mean": _mean(values) for name, values in rewards.items()},
        "completions/mean_length": _mean(lengths),
        "completions/clipped_ratio": _mean(truncated),
        "prompts": len(prompts),
        "skipped_prompts": len(task.prompts) - len(prompts),
    }
    return results | {
        f"extra/{name}" if name in results else name: _mean(means) for name, means in logged.items()
    }


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - passed, k)) / draws


def _groups(values: Sequence[float | None], size: int) -> list[Sequence[float | None]]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None and not math.isnan(value)]


def _weighted_sum(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    terms = _known([None if v is None else v * w for v, w in zip(values, weights, strict=True)])
    return math.fsum(terms) if terms else None


def _mean(values: Sequence[float | None]) -> float | None:
    known = _known(values)
    return math.fsum(known) / len(known) if known else None


def _standard_error(values: Sequence[float | None]) -> float | None:
    known = _known(values)
    if len(known) < 2:
        return None
    mean = math.fsum(known) / len(known)
    variance = math.fsum((value - mean) ** 2 for value in known) / (len(known) - 1)
    return math.sqrt(variance / len(known))
