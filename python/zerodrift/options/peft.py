"""PEFT's `LoraConfig` as options of ours. It is read by its fields, so PEFT need not be there."""

import enum
import math
from collections.abc import Mapping
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options import trl
from zerodrift.options.resolve import Settings
from zerodrift.options.table import find_option

_DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0}
_READ = {*_DEFAULTS, "use_rslora", "target_modules", "target_parameters"}
# Bookkeeping, and settings that matter only to a variant that is refused by its own field.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
}
# Every other field must be empty or false.
_PLAIN = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "init_lora_weights": True}


def apply_peft_config(config: object, settings: Settings) -> None:
    """`config` is a `LoraConfig`, or a mapping of its fields."""
    given = config if isinstance(config, Mapping) else getattr(config, "__dict__", None)
    if not given:
        raise InputError(
            f"peft_config must be a LoraConfig or a dict of its fields, not {config!r}"
        )
    fields = {
        name: value.value if isinstance(value, enum.Enum) else value
        for name, value in given.items()
        if value is not None and not name.startswith("_")
    }
    for name, value in fields.items():
        plain = value == _PLAIN[name] if name in _PLAIN else not value
        if not plain and name not in _READ | _WITHOUT_EFFECT:
            raise InputError(
                f"peft_config's {name}={value!r} is not supported. Adapters are plain LoRA, "
                "set by r, lora_alpha, use_rslora, target_modules and target_parameters."
            )

    fields = _DEFAULTS | fields
    options = {
        name: find_option(name).check(value)
        for name, value in {
            "lora_r": fields["r"],
            "lora_alpha": fields["lora_alpha"],
            "lora_dropout": fields["lora_dropout"],
            "lora_target_modules": _targets(fields),
        }.items()
    }
    if fields.get("use_rslora") and options["lora_r"] > 0:
        options["lora_alpha"] *= math.sqrt(options["lora_r"])
    for name, value in options.items():
        settings.derive(name, value, "peft_config")


def _targets(fields: Mapping[str, Any]) -> list[str]:
    modules, tensors = fields.get("target_modules"), fields.get("target_parameters") or ()
    if modules is None:
        if tensors:  # PEFT would add its default targets in some architectures, and not in others.
            raise InputError("peft_config has target_parameters; give target_modules too, even []")
        modules = trl.PEFT_TARGETS
    if isinstance(modules, str):
        if modules != "all-linear":
            raise InputError(
                f"peft_config's target_modules={modules!r} is a regular expression, which is not "
                "supported. Give a list of names, or 'all-linear'."
            )
        modules = [modules]
    # As a parameter, a bare `down_proj` names the routed experts' and no dense layer's.
    experts = [name if "." in name else f"experts.{name}" for name in map(str, tensors)]
    if not modules and not experts:
        raise InputError("peft_config's target_modules is empty, so nothing would be trained")
    # PEFT holds sets, and a resume compares the lists.
    return sorted({*map(str, modules), *experts})
