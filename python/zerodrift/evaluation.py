"""Sampling many prompts in batches, and measuring a policy on a task."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zerodrift import _engine
from zerodrift.averages import known, mean, standard_error
from zerodrift.episodes.transcript import Transcript, tool_metrics
from zerodrift.model import Model
from zerodrift.relay import Relay
from zerodrift.scoring import score_with_answers
from zerodrift.status import phase
from zerodrift.task import Task

# Enough to keep the sampler's batch full, and few enough that results arrive as they are made.
_COMPLETIONS_PER_BATCH = 128


def sample_in_batches(
    policy: _engine.Policy,
    prompts: Sequence[Sequence[int]],
    options: Mapping[str, Any],
    purpose: str = "generating",
) -> Iterator[_engine.Rollout]:
    """Each prompt has a random stream of its own, so the batching changes no token."""
    completions = max(_COMPLETIONS_PER_BATCH, options.get("max_running_sequences") or 0)
    size = max(1, completions // options["num_generations"])
    for first in range(0, len(prompts), size):
        with phase(purpose, len(prompts), "prompts") as progress:
            progress.done = first
            rollout = policy.generate(prompts[first : first + size], options, first)
        yield rollout


def _play_in_batches(
    policy: _engine.Policy, task: Task, options: Mapping[str, Any], episodes: int
) -> Iterator[_engine.Rollout]:
    """The engine plays each on another thread, so that the tools can run on this one."""
    player, rows = task.player, task.usable_rows
    assert player is not None

    def play(relay: Relay, first: int) -> _engine.Rollout:
        prompts = [task.prompts[row] for row in rows[first : first + size]]
        with player.playing(relay, rows):
            task.check_open()
            return policy.generate(prompts, options, first, player)

    size = max(1, episodes // options["num_generations"])
    for first in range(0, len(rows), size):
        with phase("evaluating", len(rows), "prompts") as progress:
            progress.done, relay = first, Relay()
            rollout = relay.run(functools.partial(play, relay, first), abort=player.cancel)
        yield rollout


def _agent_batches(
    policy: _engine.Policy, task: Task, options: Mapping[str, Any]
) -> Iterator[_engine.Rollout]:
    harness, rows = task.harness, task.usable_rows
    assert harness is not None
    size = max(1, _COMPLETIONS_PER_BATCH // options["num_generations"])
    for first in range(0, len(rows), size):
        with phase("evaluating", len(rows), "prompts") as progress, harness.playing(policy):
            progress.done = first
            rollout = policy.play(harness, rows[first : first + size], options, first)
        yield rollout


def completion_records(rollout: _engine.Rollout, model: Model) -> Iterator[dict[str, Any]]:
    """What `generate` gives for each completion."""
    for group in rollout["groups"]:
        for completion in group["completions"]:
            ids = completion["ids"]
            yield {
                "prompt_ids": group["prompt_ids"],
                "completion_ids": ids,
                "completion": model.tokenizer.decode([ids])[0] if model.tokenizer else None,
                "logprobs": completion["logprobs"],
                "finish_reason": "stop" if completion["finished"] else "length",
            }


def evaluate(
    policy: _engine.Policy,
    task: Task,
    options: Mapping[str, Any],
    trainer_state: Any,
    keep: Callable[[dict[str, Any]], object] | None = None,
    episodes_at_once: int | None = None,
) -> dict[str, float | None]:
    """Mean reward and pass@k. A prompt is one observation, since its samples are correlated.

    `keep` is given a record of each completion.
    """
    group_size = options["num_generations"]
    rewards: dict[str, list[float | None]] = {name: [] for name in task.reward_names}
    logged: dict[str, list[float]] = {}  # by `log_metric`: a batch's mean, once for each prompt
    totals: list[float | None] = []
    lengths: list[float] = []
    truncated: list[float] = []
    counts: list[Transcript] = []  # of episodes' tool calls
    rows = iter(task.usable_rows)
    prompts = [task.prompts[row] for row in task.usable_rows]
    if task.harness is not None:
        rollouts = _agent_batches(policy, task, options)
    elif task.player is None:
        rollouts = sample_in_batches(policy, prompts, options, "evaluating")
    else:
        rollouts = _play_in_batches(
            policy, task, options, episodes_at_once or _COMPLETIONS_PER_BATCH
        )
    for rollout in rollouts:
        for group in rollout["groups"]:
            group["row"] = next(rows)
        scores = score_with_answers(task, rollout, trainer_state)
        for record in _records(rollout, scores, task.weights):
            totals.append(record["reward"])
            truncated.append(record["finish_reason"] == "length")
            if keep is not None:
                keep(record)
        lengths += (_sampled(one) for group in rollout["groups"] for one in group["completions"])
        for name, values in scores["rewards"].items():
            rewards[name] += values
        for group in rollout["groups"] if task.player else ():
            counts += (replace(Transcript.of(one), messages=[]) for one in group["completions"])
        for name, value in scores["metrics"].items():
            logged.setdefault(name, []).extend([value] * len(rollout["groups"]))

    by_prompt = [mean(group) for group in _groups(totals, group_size)]
    results = {"reward": mean(by_prompt), "reward_stderr": standard_error(by_prompt)}
    passes = [
        sum(value is not None and value >= 1 for value in group)
        for group in _groups(rewards[task.reward_names[0]], group_size)
        if known(group)
    ]
    for k in sorted({2**power for power in range(group_size.bit_length())} | {group_size}):
        chances = [pass_at_k(group_size, passed, k) for passed in passes]
        results |= {f"pass@{k}": mean(chances), f"pass@{k}_stderr": standard_error(chances)}
    results |= {
        **{f"rewards/{name}/mean": mean(values) for name, values in rewards.items()},
        "completions/mean_length": mean(lengths),
        "completions/clipped_ratio": mean(truncated),
        "prompts": len(prompts),
        "skipped_prompts": len(task.prompts) - len(prompts),
    }
    results |= {
        f"extra/{name}" if name in results else name: mean(means) for name, means in logged.items()
    }
    # A mean of the batches' failure rates would depend on how they were cut.
    return {**results, **(tool_metrics(counts) if counts else {})}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - passed, k)) / draws


def _records(
    rollout: _engine.Rollout, scores: _engine.Scores, weights: Sequence[float]
) -> Iterator[dict[str, Any]]:
    """One for each completion, under the names of rollouts.jsonl."""
    pairs = ((group, one) for group in rollout["groups"] for one in group["completions"])
    for index, (group, completion) in enumerate(pairs):
        rewards = {name: values[index] for name, values in scores["rewards"].items()}
        yield {
            "row": group["row"],
            "reward": _weighted_sum(list(rewards.values()), weights),
            "rewards": rewards,
            "finish_reason": "stop" if completion["finished"] else "length",
            **scores["notes"][index],
            "completion_ids": completion["ids"],
            **({"completion_mask": mask} if (mask := completion.get("completion_mask")) else {}),
        }


def _sampled(completion: Mapping[str, Any]) -> int:
    later = sum(map(_sampled, completion.get("agent/later_trajectories", ())))
    return int(len(completion["ids"]) - completion.get("completion_mask", []).count(0) + later)


def _groups(values: Sequence[float | None], size: int) -> list[Sequence[float | None]]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def _weighted_sum(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    terms = known([None if v is None else v * w for v, w in zip(values, weights, strict=True)])
    return math.fsum(terms) if terms else None
