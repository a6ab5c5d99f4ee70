"""GRPO for mixture-of-experts language models, with a sampler and a learner that agree bit for bit.

The names here and those in `zerodrift.rewards` are the public interface.
"""

from typing import TYPE_CHECKING, Any

from zerodrift import rewards
from zerodrift.config import GRPOConfig
from zerodrift.errors import DriftError, InputError, RunError

if TYPE_CHECKING:
    from zerodrift.trainer import GRPOTrainer

__all__ = ["DriftError", "GRPOConfig", "GRPOTrainer", "InputError", "RunError", "rewards"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # The trainer brings in the tokenizer and the template engine, which most commands never use.
    if name == "GRPOTrainer":
        from zerodrift.trainer import GRPOTrainer

        return GRPOTrainer
    raise AttributeError(f"module 'zerodrift' has no attribute {name!r}")
