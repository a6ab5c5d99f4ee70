"""`GRPOConfig`. Its fields come from the table of options, and config.pyi spells them out."""

import copy
import os
from typing import Any

from zerodrift import _engine
from zerodrift.options import all_options, find_option, resolve, trl


class GRPOConfig:
    """The options of a run, under TRL's names; `zerodrift train --help` lists them.

    An unknown or unsupported option raises `InputError`. Fields can be assigned until a trainer
    is built from the config.
    """

    # The instance's `__dict__` holds the options that were given, and nothing else.

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        if output_dir is not None:
            self.output_dir = output_dir
        for name, value in options.items():
            setattr(self, name, value)
        _engine.check_options(resolve(vars(self)).engine_options())

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = trl.accept(find_option(name), value)

    def __getattr__(self, name: str) -> Any:
        if name not in all_options():
            raise AttributeError(f"GRPOConfig has no option {name!r}")
        # Between two assignments the options may contradict each other, and yet be read.
        return copy.copy(resolve(vars(self), partly=True)[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in all_options() if name not in vars(self))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GRPOConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        fields = (f"{name}={_masked(name, value)!r}" for name, value in vars(self).items())
        return f"GRPOConfig({', '.join(fields)})"

    def to_dict(self) -> dict[str, Any]:
        """Every option of ours with the value in force, fit for a log: the token is masked."""
        settings = resolve(vars(self))
        return {
            name: _masked(name, copy.copy(settings[name]))
            for name, option in all_options().items()
            if option.role in ("result", "layout", "reporting")
        }


def _masked(name: str, value: Any) -> Any:
    return "<hidden>" if name == "hub_token" and value else value
