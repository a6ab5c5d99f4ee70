"""The user's `tools` and `environment_factory`, loaded and checked."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from zerodrift.data import Dataset
from zerodrift.errors import InputError
from zerodrift.event_loop import EventLoop
from zerodrift.rewards.loading import fingerprint, load_function, name_of
from zerodrift.tracebacks import raised

Function = Callable[..., Any]
Schema = dict[str, Any]

ROUTING_COLUMN = "environment"  # names a row's factory, if there is a dict of them
GROUP_SEED = "group_seed"


@dataclass
class Kind:
    """What the episodes of one factory have in common. With `tools` alone there is no factory."""

    factory: Function | None
    schemas: list[Schema]  # of the tools, and then of the methods
    methods: list[str]
    pool: list[Any]  # environments, which are made once and reset for each episode
    environment_type: Any


class Toolbox:
    @classmethod
    def of(cls, tools: Any, environment_factory: Any) -> Toolbox | None:
        """None if there is neither, so that completions have one turn."""
        return cls(tools, environment_factory) if tools or environment_factory is not None else None

    def __init__(self, tools: Any, environment_factory: Any) -> None:
        listed = tools if isinstance(tools, list | tuple) else [tools] if tools else []
        self.functions = [load_function(tool, "tool") for tool in listed]
        self.has_environments = environment_factory is not None
        self.routes = isinstance(environment_factory, Mapping)
        self.loop = EventLoop()  # for async tools and rewards alike, which may share a client
        if self.routes and not environment_factory:
            raise InputError("environment_factory is an empty dict")
        factories = environment_factory if self.routes else {None: environment_factory}
        self.kinds = {name: self._probe(factory) for name, factory in factories.items()}

    def _probe(self, given: Any) -> Kind:
        if not self.has_environments:
            return Kind(None, _schemas(self.functions), [], [], NoneType)
        if not isinstance(given, str) and not callable(given):
            raise InputError(
                "environment_factory must make a new environment each time that it is called; give "
                f"a class or a function, not an instance of {type(given).__name__}"
            )
        factory = load_function(given, "environment_factory")
        try:
            environment = factory()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"the environment_factory {name_of(factory)} {raised(error)}"
            ) from error
        # Asking the instance for its members would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        if "reset" not in names:
            raise InputError(f"the environment {type(environment).__name__} needs a method reset")
        methods = [n for n in names if n not in ("reset", "get_reward") and not n.startswith("_")]
        schemas = _schemas([*self.functions, *(getattr(environment, name) for name in methods)])
        return Kind(factory, schemas, methods, [environment], type(environment))

    @property
    def schemas(self) -> list[Schema]:
        """Those of all kinds."""
        return [schema for kind in self.kinds.values() for schema in kind.schemas]

    def kind_of(self, row: Mapping[str, Any]) -> Kind:
        return self.kinds[row.get(ROUTING_COLUMN) if self.routes else None]

    def template_variables(
        self, row: dict[str, Any], shared: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        return Dataset.template_variables(row, shared) | {
            "tools": self.kind_of(row).schemas or None
        }

    def tools_of(self, kind: Kind, environment: Any) -> dict[str, Function]:
        methods = {name: getattr(environment, name) for name in kind.methods}
        return {tool.__name__: tool for tool in self.functions} | methods

    def reset_keywords(self, kind: Kind, columns: Sequence[str]) -> list[str]:
        """The columns that its `reset` takes, and GROUP_SEED if it names that."""
        offered = [name for name in columns if not (self.routes and name == ROUTING_COLUMN)]
        reset = kind.environment_type.reset
        _, *parameters = inspect.signature(reset).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in (
                *offered,
                GROUP_SEED,
            ):
                raise InputError(
                    f"{kind.environment_type.__name__}.reset needs {parameter.name!r}, but the "
                    f"dataset's columns are {offered}"
                )
        wanted = [p.name for p in named if p.name in (*offered, GROUP_SEED)]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return list(dict.fromkeys([*offered, *wanted])) if takes_all else wanted

    def check_routes(self, dataset: Dataset) -> None:
        for index, row in enumerate(dataset.rows if self.routes else ()):
            if (name := row.get(ROUTING_COLUMN)) not in list(self.kinds):
                raise InputError(
                    f"{dataset.locate(index)}: the column {ROUTING_COLUMN} must name one of the "
                    f"factories {list(self.kinds)}, but has {name!r}"
                )

    def rewards(self) -> list[Function]:
        """One for each class that has `get_reward`."""
        types = dict.fromkeys(kind.environment_type for kind in self.kinds.values())
        return [_EnvironmentReward(one) for one in types if hasattr(one, "get_reward")]

    def description(self) -> dict[str, str]:
        """For `run.json`."""
        names = dict.fromkeys(schema["function"]["name"] for schema in self.schemas)
        code = {tool.__name__: fingerprint(tool) for tool in self.functions} | {
            kind.environment_type.__name__: _class_fingerprint(kind.environment_type)
            for kind in self.kinds.values()
            if kind.factory is not None
        }
        return {"tools": ", ".join(names)} | {f"the code of {k}": v for k, v in code.items()}


class _EnvironmentReward:
    """An environment's `get_reward` as a reward function. It abstains on those of other classes."""

    def __init__(self, environment_type: type) -> None:
        self.__name__ = environment_type.__name__
        self._type: Any = environment_type

    def __call__(self, environments: Sequence[Any]) -> Any:
        if inspect.iscoroutinefunction(self._type.get_reward):
            return self._gather(environments)
        return [one.get_reward() if type(one) is self._type else None for one in environments]

    async def _gather(self, environments: Sequence[Any]) -> list[Any]:
        async def reward(one: Any) -> Any:
            return await one.get_reward() if type(one) is self._type else None

        return list(await asyncio.gather(*map(reward, environments)))


def _schemas(tools: Sequence[Function]) -> list[Schema]:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it finds no PyTorch
    from transformers.utils import get_json_schema

    schemas: dict[str, Schema] = {}
    for tool in tools:
        try:
            name, schema = tool.__name__, get_json_schema(tool)
        except Exception as error:
            hint = "; if this method is no tool, begin its name with _" * inspect.ismethod(tool)
            raise InputError(
                f"the tool {name_of(tool)} must be a function with type hints, and a docstring "
                f"that describes each argument under 'Args:' ({error}){hint}"
            ) from None
        if name in schemas:
            raise InputError(f"two tools have the name {name}")
        schemas[name] = schema
    return list(schemas.values())


def _class_fingerprint(environment_type: type) -> str:
    methods = inspect.getmembers(environment_type, inspect.isfunction)
    return hashlib.sha256("".join(fingerprint(m) for _, m in methods).encode()).hexdigest()[:8]
