"""GRPO for mixture-of-experts language models, with a sampler and a learner that agree bit for bit.

The names here and those in `zerodrift.rewards` are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from zerodrift import rewards
from zerodrift.errors import DriftError, InputError, RunError

if TYPE_CHECKING:
    from zerodrift.config import GRPOConfig, SFTConfig
    from zerodrift.mixture import DatasetMixtureConfig, get_dataset
    from zerodrift.script_arguments import (
        ModelConfig,
        ScriptArguments,
        get_peft_config,
        get_quantization_config,
    )
    from zerodrift.sft_trainer import SFTTrainer
    from zerodrift.trainer import GRPOTrainer
    from zerodrift.trl_parser import TrlParser

__all__ = [
    "DatasetMixtureConfig",
    "DriftError",
    "GRPOConfig",
    "GRPOTrainer",
    "InputError",
    "ModelConfig",
    "RunError",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "TrlParser",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
    "rewards",
]

# Imported on use: most commands need none of these, and `--help` should answer at once.
_MODULES = {
    "DatasetMixtureConfig": "mixture",
    "get_dataset": "mixture",
    "GRPOConfig": "config",
    "GRPOTrainer": "trainer",
    "SFTConfig": "config",
    "SFTTrainer": "sft_trainer",
    "TrlParser": "trl_parser",
    **dict.fromkeys(
        ("ModelConfig", "ScriptArguments", "get_peft_config", "get_quantization_config"),
        "script_arguments",
    ),
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'zerodrift' has no attribute {name!r}")
