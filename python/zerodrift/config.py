"""`GRPOConfig` and `SFTConfig`. Their fields come from the tables of options; see config.pyi."""

import copy
import dataclasses
import difflib
import itertools
import logging
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from zerodrift import _engine
from zerodrift.errors import InputError
from zerodrift.options import (
    Method,
    Option,
    Settings,
    accept_all,
    all_options,
    find_option,
    resolve,
    trl,
    trl_config,
)

# `dataclasses.replace` passes the caller's changes to the constructor, and after them every other
# field, in order. The first field is the config itself, which knows the options that were given.
_ORIGIN = "_replaces"
_TYPES: dict[str, Any] = {"bool": bool, "int": int, "float": float}


def _unset_value(option: Option) -> Any:
    # Unset, it follows from TRL's batch size, so that even its default says something.
    return None if option.name == "prompts_per_step" else option.default


def _field(option: Option) -> tuple[str, Any, Any]:
    """Its type and help are there for parsers such as transformers' `HfArgumentParser`."""
    default = _unset_value(option)
    kind = _TYPES.get(type(default).__name__ if option.type == "any" else option.type, str)
    metadata = {"help": option.help.replace("%", "%%")}
    if option.list:
        return option.name, list[kind], dataclasses.field(default_factory=list, metadata=metadata)
    kind = kind | None if default is None and kind is not bool else kind  # A bool needs no value.
    return option.name, kind, dataclasses.field(default=default, metadata=metadata)


def _declare_fields(method: Method) -> type:
    table = all_options(method)
    fields = [(_ORIGIN, dataclasses.InitVar, None), *map(_field, table.values())]
    declared = dataclasses.make_dataclass(
        "_Fields", fields, init=False, repr=False, eq=False, kw_only=True
    )
    for name in vars(declared).keys() & table.keys():
        delattr(declared, name)  # A default would hide the value that follows from other options.
    return declared


class TrainingConfig:
    """What the two configs have in common, which is all but their fields."""

    # The instance's `__dict__` holds the options that were given, and a subclass's own fields.
    __slots__ = ("_frozen",)
    _method: ClassVar[Method]

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        kind, table = type(self), all_options(self._method)
        own, defaults = own_fields(kind), _subclass_defaults(kind)
        if output_dir is not None:
            options = {"output_dir": output_dir, **options}
        if (origin := options.get(_ORIGIN)) is not None:
            options = _replacing(origin, options)
        elif options.keys() >= table.keys() - {"output_dir"}:
            options = _without_defaults(options, table, defaults)  # A parser passes every field.
        options = defaults | options
        if missing := [name for name, field in own.items() if field.init and name not in options]:
            raise InputError(f"{kind.__name__} needs {', '.join(missing)}")
        own_values = {name: options.pop(name) for name in own if name in options}
        accepted = accept_all(options, lambda name: find_option(name, self._method))
        for name, value in (own_values | accepted).items():
            setattr(self, name, value)
        self.__post_init__()

    def __post_init__(self) -> None:
        _engine.check_options(settings_of(self).engine_options())

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Keeps `@dataclass` from writing methods that would set, and show, every field."""
        super().__init_subclass__(**keywords)
        for name in {"__init__", "__repr__"} - vars(cls).keys():
            setattr(cls, name, _forwarding(cls, name))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a trainer's config belongs to no trainer, and so can change."""
        return vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_frozen"):
            raise InputError(f"{name} cannot change once the trainer is built; set it before")
        if not _is_scripts_own(type(self), name):
            value = trl.accept(find_option(name, self._method), value)
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name not in all_options(self._method):
            raise AttributeError(f"{_CONFIGS[self._method].__name__} has no option {name!r}")
        # Between two assignments the options may contradict each other, and yet be read.
        return copy.copy(resolve(given_options(self), self._method, partly=True)[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(all_options(self._method).keys() - vars(self).keys())]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CONFIGS[self._method]) and vars(self) == vars(other)

    def __repr__(self) -> str:
        fields = (f"{name}={_masked(name, value)!r}" for name, value in vars(self).items())
        return f"{_CONFIGS[self._method].__name__}({', '.join(fields)})"

    @property
    def _replaces(self) -> "TrainingConfig":
        return self

    @property
    def n_gpu(self) -> int:
        return int(self.device == "cuda")

    def get_process_log_level(self) -> int:
        """For a script's own loggers: `log_level`, or on other ranks `log_level_replica`."""
        level = self.log_level_replica if _engine.launched_rank() else self.log_level
        return getattr(logging, str(level).upper(), logging.WARNING)

    def to_dict(self) -> dict[str, Any]:
        """Every option of ours with the value in force, fit for a log: the token is masked."""
        settings = settings_of(self)
        ours = {
            name: _masked(name, copy.copy(settings[name]))
            for name, option in all_options(self._method).items()
            if option.role in ("result", "layout", "reporting")
        }
        return ours | {name: getattr(self, name, None) for name in own_fields(type(self))}


def method_of(kind: type[TrainingConfig]) -> Method:
    return kind._method


def settings_of(config: TrainingConfig) -> Settings:
    return resolve(given_options(config), config._method)


def is_option(name: str, method: Method) -> bool:
    return name in all_options(method) or trl.match_family(name) is not None


def given_options(config: TrainingConfig) -> dict[str, Any]:
    own = own_fields(type(config))
    return {n: v for n, v in vars(config).items() if is_option(n, config._method) and n not in own}


def own_fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields that a subclass adds, which are its script's business."""
    if kind in _CONFIGS.values():
        return {}
    return {f.name: f for f in dataclasses.fields(kind) if f.name not in all_options(kind._method)}


def frozen_copy(args: object, method: Method = "grpo") -> TrainingConfig:
    """A trainer's own config, from one of ours or one of TRL's."""
    if not isinstance(args, _CONFIGS[method]):
        args = _CONFIGS[method](**trl_config.options_of(args, method))
    frozen = object.__new__(type(args))
    for name, value in vars(args).items():
        vars(frozen)[name] = copy.copy(value) if isinstance(value, list | dict) else value
    for name, option in all_options(method).items():
        if isinstance(getattr(type(args), name, None), property):
            vars(frozen)[name] = trl.accept(option, getattr(args, name))
    object.__setattr__(frozen, "_frozen", True)
    return frozen


def _forwarding(kind: type, name: str) -> Any:
    """A method that does what inheritance would, whichever other bases a subclass has."""

    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(super(kind, self), name)(*arguments, **keywords)  # type: ignore[arg-type]

    return method


def _is_scripts_own(kind: type[TrainingConfig], name: str) -> bool:
    """A subclass may keep attributes of its own, unless one looks like a mistyped option."""
    table = all_options(kind._method)
    if kind in _CONFIGS.values() or name in table:
        return False
    if name in own_fields(kind) or name.startswith("_"):
        return True
    return not (is_option(name, kind._method) or difflib.get_close_matches(name, table, 1, 0.88))


def _replacing(origin: TrainingConfig, passed: Mapping[str, Any]) -> dict[str, Any]:
    changed = set(itertools.takewhile(lambda name: name != _ORIGIN, passed))
    if passed.get("output_dir") == origin.output_dir:  # It has lost its place in the order.
        changed.discard("output_dir")
    kept = changed | own_fields(type(origin)).keys()
    return given_options(origin) | {name: value for name, value in passed.items() if name in kept}


def _without_defaults(
    options: Mapping[str, Any], table: Mapping[str, Option], overridden: Mapping[str, Any]
) -> dict[str, Any]:
    unset = {name: _unset_value(option) for name, option in table.items() if name not in overridden}
    kept = {n: v for n, v in options.items() if n not in unset or v != unset[n]}
    # Without a rollout_interval, even the default contradicts nothing.
    if "num_iterations" in table and "rollout_interval" not in kept:
        kept["num_iterations"] = options["num_iterations"]
    return kept


def _subclass_defaults(kind: Any) -> dict[str, Any]:
    if kind in _CONFIGS.values():
        return {}
    inherited = set(dataclasses.fields(_CONFIGS[kind._method]))
    declared = {
        name: getattr(kind, name) for name in all_options(kind._method) if hasattr(kind, name)
    }
    defaults = {name: value for name, value in declared.items() if not isinstance(value, property)}
    for field in dataclasses.fields(kind):
        if field not in inherited and field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field not in inherited and field.default is not dataclasses.MISSING:
            defaults.setdefault(field.name, field.default)
    return defaults


def _masked(name: str, value: Any) -> Any:
    return "<hidden>" if name == "hub_token" and value else value


class GRPOConfig(TrainingConfig, _declare_fields("grpo")):
    """The options of a run, under TRL's names; `zerodrift train --help` lists them.

    An unknown or unsupported option raises `InputError`. Fields can be assigned until a trainer
    is built from the config. It is a dataclass, and a subclass may add fields and change defaults.
    """

    _method = "grpo"


class SFTConfig(TrainingConfig, _declare_fields("sft")):
    """As `GRPOConfig`, for supervised training; `zerodrift sft --help` lists its options."""

    _method = "sft"


_CONFIGS: dict[Method, type[TrainingConfig]] = {"grpo": GRPOConfig, "sft": SFTConfig}
