"""`TrlParser`: transformers' parser of dataclasses, with a YAML file and our table of options."""

import argparse
import copy
import dataclasses
import sys
import typing
from collections.abc import Iterable
from typing import Any

from transformers import HfArgumentParser

from zerodrift.config import TrainingConfig, is_option, method_of, own_fields
from zerodrift.errors import InputError
from zerodrift.options import Option, all_options, find_option
from zerodrift.options.flags import flag_shape, flag_value, read_recipe
from zerodrift.terminal import notice

_OPTION = "option:"  # Prefixes, in argparse's namespace, what goes to the config.


class TrlParser(HfArgumentParser):  # type: ignore[misc]
    """Fills dataclasses from flags, and from the YAML file that `--config` names.

    A name that both the config and another of the dataclasses have, such as `lora_r`, goes to
    the other one, as it does in TRL.
    """

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        types = dataclass_types if isinstance(dataclass_types, Iterable) else [dataclass_types]
        self._types = [kind for kind in types if kind is not None]
        # transformers would pass every option, and so hide which of them were given.
        plain = [_own_part(kind) if _is_config(kind) else kind for kind in self._types]
        super().__init__(plain, **{"allow_abbrev": False, **kwargs})
        self._taken = {field.name for kind in plain for field in dataclasses.fields(kind)}
        configs = list(filter(_is_config, self._types))
        self._has_config = bool(configs)
        self._method = method_of(configs[0]) if configs else "grpo"
        self._from_file: dict[str, Any] = {}
        for option in all_options(self._method).values():
            self._add_option(option)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
    ) -> tuple[Any, ...]:
        """Flags override the file, whose `env` mapping sets environment variables."""
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, words = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        values = read_recipe(found.config) if found.config else {}
        unknown = self.set_defaults_with_config(**values)
        if unknown and not return_remaining_strings:
            keys = ", ".join(flag.removeprefix("--") for flag in unknown[::2])
            if fail_with_unknown_args:
                raise InputError(f"{found.config} has keys that no dataclass takes: {keys}")
            notice(f"{found.config} has keys that no dataclass takes: {keys}")
        parsed = self.parse_args_into_dataclasses(words, return_remaining_strings)
        return (*parsed[:-1], unknown + parsed[-1]) if return_remaining_strings else parsed

    def set_defaults_with_config(self, **values: Any) -> list[str]:
        """Returns, as flags and their text, the values that nothing takes."""
        actions = {action.dest: action for action in self._actions}
        unknown = []
        for name, value in values.items():
            if name in actions:
                actions[name].required = False
                self.set_defaults(**{name: value})
            elif self._has_config and is_option(name, self._method):
                self._from_file[name] = value
            else:
                unknown += [f"--{name}", str(value)]
        return unknown

    def parse_args_into_dataclasses(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        words = sys.argv[1:] if args is None else list(args)
        for word in words:  # The members of a family, such as vllm_*, are in no table.
            name = word.partition("=")[0].removeprefix("--").replace("-", "_")
            if word.startswith("--") and is_option(name, self._method):
                self._add_option(find_option(name, self._method))
        *parsed, remaining = super().parse_args_into_dataclasses(words, True, **kwargs)
        if remaining and not return_remaining_strings:
            raise InputError(f"no dataclass takes the arguments {' '.join(remaining)}")

        rest = dict(vars(parsed.pop())) if len(parsed) > len(self._types) else {}
        options = dict(self._from_file)
        for key in [key for key in rest if key.startswith(_OPTION)]:
            option = find_option(key.removeprefix(_OPTION), self._method)
            options[option.name] = flag_value(option, rest.pop(key))
        return (
            *self._with_configs(parsed, options),
            *([argparse.Namespace(**rest)] if rest else []),
            *([remaining] if return_remaining_strings else []),
        )

    def parse_dict(self, args: dict[str, Any], allow_extra_keys: bool = False) -> tuple[Any, ...]:
        """`parse_json_file` and `parse_yaml_file` come here too."""
        ours = {
            n for n in args if self._has_config and is_option(n, self._method)
        } - self._declared()
        others = {name: value for name, value in args.items() if name not in ours}
        parsed = super().parse_dict(others, allow_extra_keys)
        return self._with_configs(parsed, {name: args[name] for name in args if name in ours})

    def _declared(self) -> set[str]:
        return {field.name for kind in self.dataclass_types for field in dataclasses.fields(kind)}

    def _with_configs(self, parsed: Iterable[Any], options: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(
            kind(**options, **vars(one)) if _is_config(kind) else one
            for kind, one in zip(self._types, parsed, strict=True)
        )

    def _add_option(self, option: Option) -> None:
        name = option.name
        if not self._has_config or name in self._taken:
            return
        self._taken.add(name)
        shared: dict[str, Any] = {"dest": _OPTION + name, "default": argparse.SUPPRESS}
        shown = option.role not in ("tuning", "unsupported")
        text = option.help.replace("%", "%%") if shown else argparse.SUPPRESS
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self.add_argument(*flags, help=text, **shared, **flag_shape(option))
        if option.default is True:
            self.add_argument(
                f"--no_{name}",
                action="store_const",
                const="false",
                help=argparse.SUPPRESS,
                **shared,
            )


def _is_config(kind: type) -> bool:
    return issubclass(kind, TrainingConfig)


def _own_part(kind: type) -> Any:
    """A dataclass of the fields that a subclass of a config adds."""
    fields = [field for field in own_fields(kind).values() if field.init]
    hints = typing.get_type_hints(kind) if fields else {}
    declared = [(field.name, hints[field.name], copy.copy(field)) for field in fields]
    return dataclasses.make_dataclass(kind.__name__, declared)
