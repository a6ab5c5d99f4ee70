"""Built-in reward functions: `numeric`, and those of `trl.rewards` under their names."""

from zerodrift.rewards.answers import (
    accuracy_reward,
    get_cosine_scaled_reward,
    numeric,
    reasoning_accuracy_reward,
)
from zerodrift.rewards.form import (
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    think_format_reward,
)

__all__ = [
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "numeric",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
