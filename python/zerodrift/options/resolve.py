"""From the options that a user gave to the settings of a run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options import trl
from zerodrift.options.table import all_options, find_option

_MODEL_TUNING = (
    "attn_implementation",
    "experts_implementation",
    "device_map",
    "low_cpu_mem_usage",
    "trust_remote_code",
    "use_cache",
)


@dataclass
class Settings:
    """Options under our own names: those given, and those that follow from TRL's spellings."""

    values: dict[str, Any]
    notices: list[str] = field(default_factory=list)
    tuning: list[str] = field(default_factory=list)  # what was given and has nothing to act on

    def __getitem__(self, name: str) -> Any:
        return self.values[name] if name in self.values else all_options()[name].default

    def engine_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if find_option(name).engine}

    def derive(self, name: str, value: Any, source: str) -> None:
        """Sets an option that `source` implies, unless the user has said otherwise."""
        if self.values.get(name) not in (None, value):
            raise InputError(
                f"{name} is {self[name]!r}, but {source} means {value!r}. Give only one of them."
            )
        self.values[name] = value


def resolve(given: Mapping[str, Any], *, partly: bool = False) -> Settings:
    """`given` holds values that have passed their own checks; this relates them to each other.

    With `partly`, options that contradict each other stay as they are, and the rest are resolved.
    """
    settings = Settings(dict(given), tuning=[n for n in given if find_option(n).role == "tuning"])
    for step in (
        _read_model_init_kwargs,
        _translate_batch,
        _translate_renamed,
        _translate_use_peft,
        _settle_strategies,
    ):
        with contextlib.suppress(InputError) if partly else contextlib.nullcontext():
            step(settings)
    if settings["loss_type"] == "cispo" and settings["epsilon_high"] is None:
        # There the option is the cap itself, and `epsilon` in its place would clip every ratio.
        settings.values["epsilon_high"] = 5.0
    if tuning := ", ".join(settings.tuning):
        settings.notices.append(
            f"these options only tune TRL's engine, and have no effect here: {tuning}"
        )
    return settings


def _translate_batch(settings: Settings) -> None:
    """TRL counts completions and micro-batches; we count prompt groups and updates."""
    given = {name for name, value in settings.values.items() if value is not None}
    group = settings["num_generations"]
    accumulation = settings["gradient_accumulation_steps"]
    completions = settings["per_device_train_batch_size"] * accumulation
    if group < 1:
        return  # The engine's check names the option.
    if given & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        product = f"per_device_train_batch_size x gradient_accumulation_steps ({completions})"
        if completions % group:
            raise InputError(
                f"{product} must be a multiple of num_generations ({group}): an update takes "
                "whole prompt groups. prompts_per_step sets their number directly."
            )
        settings.derive("prompts_per_step", completions // group, f"{product} / num_generations")
    elif completions % group == 0:
        settings.values.setdefault("prompts_per_step", completions // group)

    if {"steps_per_generation", "generation_batch_size"} <= given:
        raise InputError("give steps_per_generation or generation_batch_size, not both")
    if "steps_per_generation" in given:
        _derive_slices(
            settings, "steps_per_generation", accumulation, "gradient_accumulation_steps"
        )
    if "generation_batch_size" in given:
        per_update = max(settings["prompts_per_step"], 1) * group
        _derive_slices(settings, "generation_batch_size", per_update, "an update's completions")
    if "num_iterations" in given:
        interval = settings["num_iterations"] * settings["rollout_slices"]
        settings.derive("rollout_interval", interval, "num_iterations x rollout_slices")


def _derive_slices(settings: Settings, name: str, per_update: int, unit: str) -> None:
    if settings[name] % per_update:
        raise InputError(
            f"{name} ({settings[name]}) must be a multiple of {unit} ({per_update}): a batch of "
            "rollouts serves whole updates. To sample fewer at once, set max_running_sequences."
        )
    settings.derive("rollout_slices", settings[name] // per_update, name)


def _translate_renamed(settings: Settings) -> None:
    for theirs, ours in (
        ("activation_checkpointing", "gradient_checkpointing"),
        ("evaluation_strategy", "eval_strategy"),
    ):
        if settings[theirs] is not None:
            settings.derive(ours, settings[theirs], theirs)
    if settings["bf16"]:
        settings.derive("dtype", "bfloat16", "bf16")
    if settings["use_cpu"] and settings["device"] != "reference":
        settings.derive("device", "cpu", "use_cpu")
    if settings["data_seed"] not in (None, settings["seed"]):
        raise InputError("data_seed cannot differ from seed, which also orders the data")
    if ratio := settings["warmup_ratio"]:
        if ratio >= 1:
            raise InputError(f"warmup_ratio must be below 1, not {ratio:g}")
        if not settings["warmup_steps"]:
            settings.values.pop("warmup_steps", None)
        settings.derive("warmup_steps", ratio, "warmup_ratio")


def _translate_use_peft(settings: Settings) -> None:
    if settings["use_peft"]:
        rank = settings["lora_r"]
        settings.values["lora_r"] = 16 if rank is None else rank
        targets = settings["lora_target_modules"]
        settings.values["lora_target_modules"] = targets or list(trl.PEFT_TARGETS)
    elif settings["use_peft"] is not None:
        settings.derive("lora_r", None, "use_peft=False")


def _read_model_init_kwargs(settings: Settings) -> None:
    for name, key in (("model_revision", "revision"), ("torch_dtype", "torch_dtype")):
        keywords = settings["model_init_kwargs"] or {}
        if (value := settings[name]) is None:
            continue
        if keywords.get(key) not in (None, value):
            raise InputError(
                f"{name} and model_init_kwargs[{key!r}] differ. Give only one of them."
            )
        settings.values["model_init_kwargs"] = {**keywords, key: value}
    for key, value in (settings["model_init_kwargs"] or {}).items():
        name = f"model_init_kwargs[{key!r}]"
        dtype = str(value).removeprefix("torch.") if key in ("dtype", "torch_dtype") else None
        if value is None or (key == "revision" and isinstance(value, str)):
            continue
        if key in _MODEL_TUNING or dtype == "auto":
            settings.tuning.append(name)
        elif dtype == "bfloat16":
            settings.derive("dtype", dtype, name)
        elif dtype is None:
            raise InputError(
                f"{name}={value!r} is not supported. It takes dtype and revision; "
                "a model is trained as its files define it, with no quantisation."
            )
        elif dtype != "float32":  # Master weights are FP32 under either dtype.
            raise InputError(f"{name} must be float32 or bfloat16, not {dtype}")


def _settle_strategies(settings: Settings) -> None:
    if settings["eval_strategy"] is None:
        settings.values["eval_strategy"] = "steps" if settings["eval_steps"] else "no"
    for kind in ("save", "eval", "logging"):
        strategy, steps = settings[f"{kind}_strategy"], settings.values.get(f"{kind}_steps")
        if steps is not None and steps > 1 and steps != int(steps):
            raise InputError(f"{kind}_steps must be whole, or a fraction below 1, not {steps:g}")
        if steps is not None and strategy != "steps":
            settings.notices.append(f"{kind}_steps has no effect: {kind}_strategy is {strategy!r}")
