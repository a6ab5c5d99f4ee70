"""Writes docs/options.md and python/zerodrift/config.pyi from the table of options.

Run it after changing include/zerodrift/options.def (and rebuilding) or python/zerodrift/options/.
"""

import json
import textwrap
from collections.abc import Iterable
from pathlib import Path

from zerodrift.options import Method, Option, all_options, trl

ROOT = Path(__file__).resolve().parents[1]

PAGE = """\
<!-- Written by tools/generate_options.py. Do not edit. -->

# Options

Each option is a field of `GRPOConfig`, a key in the YAML file that `--config` names, and a flag
in `--snake_case` or `--kebab-case`. A boolean flag takes an optional `true` or `false`, a list
takes several values, a mapping is written as JSON, and `none` unsets a number.
[The last section](#supervised-training) says how `SFTConfig` and `sft` differ.

## Options that define the result

With the model, the data and the rewards, these fix every token and every weight. A resume refuses
a change in them, except for a higher `max_steps`.

{result}

## Options that never change a bit

{layout}

## Logging, evaluation and upload

These change no bit either.

{reporting}

## TRL's spellings

Each sets one of the options above, and is refused if that one is given a different value. Where
neither `prompts_per_step` nor a batch size is given, an update has TRL's 8 completions if
`num_generations` divides 8, and otherwise one prompt group.

{spelling}

## TRL's options that have no effect

They tune an engine that is not there, so they are accepted, and one notice lists them. `optim`
must be an AdamW; the 8-bit and paged ones run as the plain one, in FP32.

{tuning}

## TRL's options that are not supported

Each is accepted when it is unset or has the value shown, and refused otherwise.

{unsupported}

## Supervised training

These options are new, or differ from those above.

{supervised}

{supervised_tuning}

{supervised_unsupported}

{grpo_only}
"""

STUB = """\
# Written by tools/generate_options.py. Do not edit.

import dataclasses
import os
from typing import Any

from zerodrift.options import Method, Settings

@dataclasses.dataclass(init=False)
class TrainingConfig:
{fields}
    def __post_init__(self) -> None: ...
    @property
    def n_gpu(self) -> int: ...
    def get_process_log_level(self) -> int: ...
    def to_dict(self) -> dict[str, Any]: ...

{configs}
def method_of(kind: type[TrainingConfig]) -> Method: ...
def settings_of(config: TrainingConfig) -> Settings: ...
def is_option(name: str, method: Method) -> bool: ...
def given_options(config: TrainingConfig) -> dict[str, Any]: ...
def own_fields(kind: Any) -> dict[str, dataclasses.Field[Any]]: ...
def frozen_copy(args: object, method: Method = ...) -> TrainingConfig: ...
"""

CONFIG_STUB = """\
@dataclasses.dataclass(init=False)
class {name}(TrainingConfig):
{fields}
    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = ...,
        *,
{parameters}
        **other_trl_options: Any,
    ) -> None: ...
"""

OURS = ("result", "layout", "reporting", "spelling")
PYTHON_TYPES = {"bytes": "int | str", "dict": "dict[str, Any]", "bool|str": "bool | str"}


def with_role(*roles: str, method: Method = "grpo") -> list[Option]:
    return [option for option in all_options(method).values() if option.role in roles]


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"`{value:g}`"
    if value is None or value == []:
        return "unset"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def described(option: Option) -> list[str]:
    kind = ", ".join(f"`{choice}`" for choice in option.choices) or option.type.replace("|", " or ")
    kind = f"list of {kind}" if option.list else kind
    return [f"`{option.name}`", kind, shown(option.default), option.help]


def options_table(options: Iterable[Option]) -> str:
    return table(["Option", "Values", "Default", "Meaning"], map(described, options))


def unsupported_table(options: Iterable[Option]) -> str:
    by_advice: dict[str, list[str]] = {}
    for option in options:
        neutral = "" if option.default is None else f" ({shown(option.default)})"
        by_advice.setdefault(option.help, []).append(f"`{option.name}`{neutral}")
    rows = ([", ".join(names), way] for way, names in by_advice.items())
    return table(["Options", "Instead"], rows)


def listing(names: Iterable[str], lead: str = "") -> str:
    return textwrap.fill(lead + ", ".join(f"`{name}`" for name in sorted(names)), 100)


def page() -> str:
    def supervised(*roles: str) -> list[Option]:
        return [o for o in with_role(*roles, method="sft") if o != all_options().get(o.name)]

    tuning = [option.name for option in with_role("tuning")]
    tuning += (f"{family}*" for family in trl.TUNING_FAMILIES)
    return PAGE.format(
        **{role: options_table(with_role(role)) for role in OURS},
        tuning=listing(tuning),
        unsupported=unsupported_table(with_role("unsupported")),
        supervised=options_table(supervised(*OURS)),
        supervised_tuning=listing((o.name for o in supervised("tuning")), "These have no effect: "),
        supervised_unsupported=unsupported_table(supervised("unsupported")),
        grpo_only=listing(
            (o.name for o in with_role(*OURS) if o.name not in all_options("sft")),
            "These belong to GRPO, and are refused: ",
        ),
    )


def annotation(option: Option) -> str:
    kind = PYTHON_TYPES.get(option.type, option.type)
    kind = f"list[{kind}]" if option.list else kind
    return f"{kind} | None" if option.nullable else kind


def parameter(option: Option) -> str:
    """The constructor also takes TRL's other values, and one item in place of a list."""
    kinds = annotation(option).split(" | ") + [option.type] * option.list
    for theirs, _ in trl.SYNONYMS.get(option.name, []):
        kinds.append("None" if theirs is None else type(theirs).__name__)
    ordered = sorted(dict.fromkeys(kinds), key=lambda kind: kind == "None")
    return f"        {option.name}: {' | '.join(ordered)} = ...,"


def stub() -> str:
    def fields(method: Method) -> list[str]:
        return [f"    {o.name}: {annotation(o)} = ..." for o in with_role(*OURS, method=method)]

    shared = [line for line in fields("grpo") if line in fields("sft")]
    methods: list[Method] = ["grpo", "sft"]
    configs = (
        CONFIG_STUB.format(
            name=f"{method.upper()}Config",
            fields="\n".join(line for line in fields(method) if line not in shared),
            parameters="\n".join(
                parameter(o) for o in with_role(*OURS, method=method) if o.name != "output_dir"
            ),
        )
        for method in methods
    )
    return STUB.format(fields="\n".join(shared), configs="\n".join(configs))


def files() -> dict[Path, str]:
    return {ROOT / "docs/options.md": page(), ROOT / "python/zerodrift/config.pyi": stub()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
