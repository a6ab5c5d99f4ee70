"""A config object of TRL's own as options of ours. It is read by its fields, with no import."""

import dataclasses
import enum
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options.option import Method
from zerodrift.options.table import all_options

# What TRL fills in for its own engine, whatever the script said.
_FILLED_IN = {
    *("accelerator_config", "activation_checkpointing", "gradient_checkpointing"),
    *("pad_to_multiple_of", "dataloader_pin_memory", "do_eval"),
}


def options_of(config: Any, method: Method) -> dict[str, Any]:
    """The options that differ from TRL's defaults."""
    wanted = f"{method.upper()}Config"
    classes = {("trl", wanted)}
    if method == "sft" and not hasattr(config, "loss_type"):  # It is no other trainer's config.
        classes.add(("transformers", "TrainingArguments"))
    bases = type(config).__mro__
    theirs = next((k for k in bases if (k.__module__.split(".")[0], k.__name__) in classes), None)
    if theirs is None:
        kind = type(config)
        raise InputError(
            f"args must be zerodrift's {wanted} or TRL's, not {kind.__module__}.{kind.__name__}"
        )
    defaults = {field.name: _default(field) for field in dataclasses.fields(theirs)}
    options = {}
    for field in dataclasses.fields(config):
        name, value = field.name, _plain(getattr(config, field.name, None))
        # A subclass's own fields are its script's business, unless they name an option.
        known = name in defaults or name in all_options(method)
        if known and field.init and name not in _FILLED_IN and value != defaults.get(name):
            options[name] = value
    if not options.get("disable_tqdm"):  # TRL turns None into False.
        options.pop("disable_tqdm", None)
    options.pop("generation_batch_size", None)  # TRL derives it and steps_per_generation alike.
    options["per_device_train_batch_size"] = config.per_device_train_batch_size
    options["learning_rate"] = config.learning_rate  # Its default differs from class to class.
    return options


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return _plain(field.default if factory is dataclasses.MISSING else factory())


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value
