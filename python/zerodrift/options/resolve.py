"""From the options that a user gave to the settings of a run."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options import trl
from zerodrift.options.batches import translate_batch
from zerodrift.options.option import Method, Option
from zerodrift.options.quantization import MODEL_KEYWORDS, translate_quantization
from zerodrift.options.schedules import translate_schedule
from zerodrift.options.sft import translate_supervised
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
    method: Method = "grpo"
    notices: list[str] = field(default_factory=list)
    tuning: list[str] = field(default_factory=list)  # what was given and has nothing to act on

    def __getitem__(self, name: str) -> Any:
        """Code that serves both methods may read an option of GRPO's alone, as its default."""
        if name in self.values:
            return self.values[name]
        return (all_options(self.method).get(name) or all_options()[name]).default

    def engine_options(self) -> dict[str, Any]:
        options = {n: v for n, v in self.values.items() if find_option(n, self.method).engine}
        if options.get("router_aux_loss_coef", 0) is None:  # It is for the model's config to say.
            del options["router_aux_loss_coef"]
        return options

    def derive(self, name: str, value: Any, source: str) -> None:
        """Sets an option that `source` implies, unless the user has said otherwise."""
        if self.values.get(name) not in (None, value):
            raise InputError(
                f"{name} is {self[name]!r}, but {source} means {value!r}. Give only one of them."
            )
        self.values[name] = value


def accept_all(
    values: Mapping[str, Any], find: Callable[[str], Option] = find_option
) -> dict[str, Any]:
    """Checks each value alone, under its option's own name. One error lists all that fail."""
    accepted: dict[str, Any] = {}
    problems = []
    for key, value in values.items():
        try:
            option = find(key)
            if option.name in accepted:
                raise InputError(f"{option.name} is set twice")
            accepted[option.name] = trl.accept(option, value)
        except InputError as error:
            problems.append(str(error))
    if len(problems) > 1:
        listed = " ".join(f"({number}) {text}" for number, text in enumerate(problems, start=1))
        raise InputError(f"{len(problems)} options are refused: {listed}")
    if problems:
        raise InputError(problems[0])
    return accepted


def resolve(given: Mapping[str, Any], method: Method = "grpo", *, partly: bool = False) -> Settings:
    """`given` holds values that have passed their own checks; this relates them to each other.

    With `partly`, options that contradict each other stay as they are, and the rest are resolved.
    """
    idle = [name for name in given if find_option(name, method).role == "tuning"]
    settings = Settings(dict(given), method, tuning=idle)
    for step in (
        _read_model_init_kwargs,
        translate_quantization,
        translate_batch if method == "grpo" else translate_supervised,
        translate_schedule,
        _note_optimizer,
        _translate_renamed,
        _translate_use_peft,
        _settle_strategies,
        _settle_best,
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


def _note_optimizer(settings: Settings) -> None:
    if not re.fullmatch(r"adamw_torch(_fused)?", optim := settings["optim"]):
        settings.tuning.remove("optim")
        settings.notices.append(f"optim={optim!r} runs as plain AdamW, with FP32 moments")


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
        if value is None or key in MODEL_KEYWORDS or (key == "revision" and isinstance(value, str)):
            continue
        if key in _MODEL_TUNING or dtype == "auto":
            settings.tuning.append(name)
        elif dtype == "bfloat16":
            settings.derive("dtype", dtype, name)
        elif dtype is None:
            raise InputError(
                f"{name}={value!r} is not supported. It takes dtype, revision and "
                "quantization_config; otherwise a model is trained as its files define it."
            )
        elif dtype != "float32":  # Master weights are FP32 under either dtype.
            raise InputError(f"{name} must be float32 or bfloat16, not {dtype}")


def _settle_strategies(settings: Settings) -> None:
    if settings["eval_strategy"] is None:
        settings.values["eval_strategy"] = "steps" if settings["eval_steps"] else "no"
    if settings["hub_strategy"] != "end" and not settings["push_to_hub"]:
        settings.notices.append("hub_strategy has no effect without push_to_hub")
    if not {"trackio", "all"} & set(settings["report_to"]):
        for name in ("project", "trackio_space_id", "trackio_bucket_id"):
            if settings[name] and settings[name] != all_options()[name].default:
                settings.notices.append(f"{name} has no effect: report_to does not name trackio")
    for kind in ("save", "eval", "logging"):
        strategy, steps = settings[f"{kind}_strategy"], settings.values.get(f"{kind}_steps")
        if steps is not None and steps > 1 and steps != int(steps):
            raise InputError(f"{kind}_steps must be whole, or a fraction below 1, not {steps:g}")
        if steps is not None and strategy != "steps":
            settings.notices.append(f"{kind}_steps has no effect: {kind}_strategy is {strategy!r}")


def _settle_best(settings: Settings) -> None:
    users = [
        name for name in ("load_best_model_at_end", "early_stopping_patience") if settings[name]
    ]
    users += ["save_strategy='best'"] * (settings["save_strategy"] == "best")
    if users and settings["metric_for_best_model"] is None:
        settings.values["metric_for_best_model"] = "loss" if settings.method == "sft" else "reward"
    if (metric := settings["metric_for_best_model"]) is None:
        if settings["greater_is_better"] is not None:
            settings.notices.append("greater_is_better has no effect without metric_for_best_model")
    elif settings["greater_is_better"] is None:
        settings.values["greater_is_better"] = not metric.endswith("loss")
    if users and settings["eval_strategy"] == "no":
        raise InputError(f"{users[0]} needs evaluations; set eval_strategy or eval_steps")
