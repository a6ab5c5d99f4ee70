"""From flags and a YAML file to a request. The flags follow from the table of options."""

import argparse
import difflib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from zerodrift import _engine
from zerodrift.cli.commands import ALIASES, ARGUMENTS, COMMANDS, Command, Request, borrow_config
from zerodrift.errors import InputError
from zerodrift.options import Method, Option, accept_all, all_options, find_option
from zerodrift.options.flags import flag_shape, flag_value, read_recipe
from zerodrift.terminal import notice

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(=|\Z)")
_HEADINGS = {
    "result": "options that define the result",
    "layout": "options that never change a bit",
    "reporting": "logging, evaluation and upload",
    "spelling": "TRL's spellings",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)
        # argparse's own pattern would take `-1e-3` for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse(argv: Sequence[str]) -> Request:
    name = _choose_command(argv)
    command, words = COMMANDS[name], list(argv[len(name.split()) :])
    find = functools.partial(_find, method=command.method)
    unknown: dict[str, None] = {}
    typed = {}  # Every flag gets a parser entry, if only to be refused for what it is.
    for index, word in enumerate(words):
        if (flag := _FLAG.match(word)) and flag[1] not in ("help", "config"):
            try:
                option = find(flag[1])
            except InputError:
                unknown[flag[1]] = None
                continue
            typed[option.name] = option
            words[index] = f"--{option.name}{word[flag.end(1) :]}"
    accept_all(unknown, find)  # It refuses them, in one message.
    flags = vars(_parser(name, command, typed).parse_args(words))

    folders = {folder: flags.pop(folder) for folder in command.folders}
    values = _read_config(flags.pop("config"), find) if "config" in flags else {}
    if command.shares_config:
        values = borrow_config(name, values, flags)
    values |= accept_all({key: flag_value(typed[key], text) for key, text in flags.items()}, find)

    if values.get("bf16") and values.get("dtype") == "float32":
        # To `trl grpo` that means FP32 master weights under BF16 arithmetic, as `bf16` does here.
        del values["dtype"]

    # A training run's file names that run's folder, which another command must not write into.
    borrowed = {"output_dir"} - flags.keys() if command.shares_config else set()
    if unused := [key for key in values if key in borrowed or not _takes(command, find(key))]:
        refused = [key for key in unused if key in ARGUMENTS and key in flags]
        if refused or not command.shares_config:
            raise InputError(f"{name} does not take {', '.join(refused or unused)}")
        notice(f"{name} has no use for {', '.join(unused)}")
    arguments = {key: values[key] for key in command.arguments if key in values}
    options = {key: values[key] for key in values if key not in (*ARGUMENTS, *unused)}
    return Request(name, {**arguments, **folders}, {**command.defaults, **options})


def _choose_command(argv: Sequence[str]) -> str:
    for name in (" ".join(argv[:2]), *argv[:1]):
        if name in COMMANDS:
            return name
    if argv and argv[0] == "--version":
        print(f"zerodrift {_package_version()} (numerics version {_engine.NUMERICS_VERSION})")
        raise SystemExit(0)
    if argv and argv[0] in ("-h", "--help"):
        print("usage: zerodrift COMMAND [--help] ...\n")
        for name, command in COMMANDS.items():
            print(f"  {name:<10}{command.summary}")
        raise SystemExit(0)
    problem = f"unknown command {argv[0]}" if argv else "no command was given"
    nearest = difflib.get_close_matches(argv[0], COMMANDS, n=1) if argv else []
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(COMMANDS)}."
    raise InputError(f"{problem}. {hint}")


def _package_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("zerodrift")
    except metadata.PackageNotFoundError:
        return "from a source tree"


def _find(spelling: str, method: Method) -> Option:
    name = spelling.replace("-", "_")
    name = ALIASES.get(name, name)
    return ARGUMENTS.get(name) or find_option(name, method, [*ARGUMENTS, "config"])


def _takes(command: Command, option: Option) -> bool:
    if option.name in ARGUMENTS:
        return option.name in command.arguments
    return command.uses is not None and command.uses(option)


def _read_config(path: str, find: Callable[[str], Option]) -> dict[str, Any]:
    values = read_recipe(path)
    try:
        return accept_all(values, find)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parser(name: str, command: Command, typed: Mapping[str, Option]) -> _Parser:
    parser = _Parser(
        prog=f"zerodrift {name}",
        usage=" ".join(["%(prog)s", *map(str.upper, command.folders), "[options]"]),
        description=command.summary,
        epilog=command.uses and "Each flag may also be written in --kebab-case.",
    )
    for folder in command.folders:
        parser.add_argument(folder, metavar=folder.upper(), help="A run's `output_dir`.")
    if command.uses is not None:
        parser.add_argument(
            "--config", metavar="FILE", help="A YAML file of the same names; flags override it."
        )
    groups = {role: parser.add_argument_group(heading) for role, heading in _HEADINGS.items()}
    for option in {**ARGUMENTS, **all_options(command.method), **typed}.values():
        listed = _takes(command, option) and option.role in groups
        if listed or option.name in typed:
            group = groups[option.role] if listed and option.name not in ARGUMENTS else parser
            text = _help(option, command) if listed else argparse.SUPPRESS
            group.add_argument(f"--{option.name}", help=text, **flag_shape(option))
    return parser


def _help(option: Option, command: Command) -> str:
    default = command.defaults.get(option.name, option.default)
    unset = default is None or default is False or default == []
    return (option.help if unset else f"{option.help} Default: {default}.").replace("%", "%%")
