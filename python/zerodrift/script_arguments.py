"""The dataclasses that TRL's scripts parse beside their config, and their readers."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from zerodrift.errors import InputError


@dataclass
class ScriptArguments:
    """Which dataset a script loads. The script reads these, and the trainer does not."""

    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False


@dataclass
class ModelConfig:
    """Which model a script loads, and the adapters that `get_peft_config` gives it."""

    model_name_or_path: str | None = None
    model_revision: str | None = None
    dtype: str | None = "float32"
    attn_implementation: str | None = None
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: str = "CAUSAL_LM"
    use_rslora: bool = False
    use_dora: bool = False
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "nf4"
    use_bnb_nested_quant: bool = False
    bnb_4bit_quant_storage: str | None = None

    def __post_init__(self) -> None:
        if isinstance(targets := self.lora_target_modules, str):
            self.lora_target_modules = [targets]


def get_peft_config(model_args: ModelConfig) -> SimpleNamespace | None:
    """A `peft_config` with the fields of PEFT's `LoraConfig`, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    targets: str | list[str] | None = model_args.lora_target_modules
    if isinstance(targets, list):
        # TRL's examples write `--lora_target_modules "q_proj", "v_proj"`; a shell keeps the comma.
        targets = [name.removesuffix(",") for name in targets]
        if len(targets) == 1 and re.search(r"[^\w.]", targets[0]):
            targets = targets[0]  # PEFT takes "all-linear" and patterns as text.
    return SimpleNamespace(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=targets,
        target_parameters=model_args.lora_target_parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def get_quantization_config(model_args: ModelConfig) -> dict[str, Any] | None:
    """A `quantization_config` with the fields of `BitsAndBytesConfig`, if one is asked for."""
    if model_args.load_in_8bit:
        raise InputError("load_in_8bit is not supported. Use load_in_4bit.")
    if not model_args.load_in_4bit:
        return None
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": model_args.bnb_4bit_quant_type,
        "bnb_4bit_use_double_quant": model_args.use_bnb_nested_quant,
    }
