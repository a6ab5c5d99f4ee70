"""The dataclasses that TRL's scripts parse beside their config, and their readers."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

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


def get_quantization_config(model_args: ModelConfig) -> None:
    """None, unless quantisation is asked for, which is refused."""
    for name in ("load_in_4bit", "load_in_8bit"):
        if getattr(model_args, name):
            raise InputError(f"{name} is not supported. Use use_peft over a bfloat16 base.")
