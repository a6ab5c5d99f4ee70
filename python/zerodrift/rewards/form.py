"""Rewards for a completion's form: its tags, its length and its repetitions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zerodrift.errors import InputError

Completion = str | Sequence[Mapping[str, Any]]


def text_of(completion: Completion) -> str:
    return completion if isinstance(completion, str) else str(completion[0]["content"])


def think_format_reward(
    completions: Sequence[Completion], rendered_prompts: Sequence[str] | None = None, **_: Any
) -> list[float]:
    """1 for a completion that starts with one `<think>...</think>` block, and else 0.

    Where the prompt ends in `<think>`, as some chat templates make it, the block is open already.
    """
    rewards = []
    prompts = rendered_prompts or [""] * len(completions)
    for prompt, completion in zip(prompts, completions, strict=True):
        text = "<think>" * prompt.rstrip().endswith("<think>") + text_of(completion)
        opens_once = text.startswith("<think>") and text.count("<think>") == 1
        rewards.append(float(opens_once and "</think>" in text))
    return rewards


def get_repetition_penalty_reward(
    ngram_size: int = 3, max_penalty: float = -1.0
) -> Callable[..., list[float]]:
    """`max_penalty` times the share of a completion's token n-grams that repeat an earlier one."""
    if ngram_size < 1:
        raise InputError(f"ngram_size must be at least 1, not {ngram_size}")
    if max_penalty > 0:
        raise InputError(f"max_penalty must not be positive, but is {max_penalty}")

    def penalty(ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[i : i + ngram_size]) for i in range(len(ids) - ngram_size + 1)]
        distinct = len(set(ngrams))
        return (1 - distinct / len(ngrams)) * max_penalty if distinct < len(ngrams) else 0.0

    def repetition_penalty_reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        return [penalty(ids) for ids in completion_ids]

    return repetition_penalty_reward


def get_soft_overlong_punishment(
    max_completion_len: int, soft_punish_cache: int
) -> Callable[..., list[float]]:
    """DAPO's penalty: it falls from 0 to -1 over the last `soft_punish_cache` tokens allowed."""

    def penalty(length: int) -> float:
        excess = length - (max_completion_len - soft_punish_cache)
        if excess <= 0:
            return 0.0
        return -1.0 if length > max_completion_len else -excess / soft_punish_cache

    def soft_overlong_punishment_reward(
        completion_ids: Sequence[Sequence[int]], **_: Any
    ) -> list[float]:
        return [penalty(len(ids)) for ids in completion_ids]

    return soft_overlong_punishment_reward
