"""What the user's functions and classes offer as tools."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from zerodrift.errors import InputError
from zerodrift.rewards.loading import name_of
from zerodrift.terminal import notice

Function = Callable[..., Any]
Schema = dict[str, Any]


def tool_methods(environment: object) -> list[str]:
    """As in TRL, they are the functions of its class; asking the instance would run properties."""
    own = type(environment)
    names = [name for name, _ in inspect.getmembers(own, inspect.isfunction)]
    if "reset" not in names:
        raise InputError(f"the environment {own.__name__} needs a method reset")
    members = dict(inspect.getmembers(own)) | getattr(environment, "__dict__", {})
    if skipped := [
        name
        for name, member in members.items()
        if name not in names
        and not name.startswith("_")
        and (inspect.ismethod(member) or inspect.isfunction(getattr(member, "__wrapped__", member)))
    ]:
        notice(
            f"of the environment {own.__name__}, these are not used, as they are not plain methods "
            f"of its class: {', '.join(skipped)}"
        )
    return [n for n in names if n not in ("reset", "get_reward") and not n.startswith("_")]


def schemas_of(tools: Sequence[Function]) -> list[Schema]:
    schemas: dict[str, Schema] = {}
    for tool in tools:
        schema = _schema(tool)
        if schemas.setdefault(tool.__name__, schema) is not schema:
            raise InputError(f"two tools have the name {tool.__name__}")
    return list(schemas.values())


def _schema(tool: Function) -> Schema:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it finds no PyTorch
    from transformers.utils import get_json_schema

    who = f"the tool {name_of(tool)}"
    if not hasattr(tool, "__name__"):
        kind = "partial" if isinstance(tool, functools.partial) else "callable object"
        raise InputError(f"{who} is a {kind}, which has no schema; call it from a function")
    if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
        raise InputError(f"{who} yields, but a tool must return its result")
    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        hint = "; if this method is no tool, begin its name with _" * inspect.ismethod(tool)
        raise InputError(
            f"{who} must be a function with type hints, and a docstring that describes each "
            f"argument under 'Args:' ({error}){hint}"
        ) from None
