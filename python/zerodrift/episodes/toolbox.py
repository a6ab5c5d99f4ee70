"""The user's `tools` and `environment_factory`, loaded and checked."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from zerodrift.data import Dataset
from zerodrift.data.columns import PROMPT_NAMES, fold
from zerodrift.episodes.inspection import Function, Schema, schemas_of, tool_methods
from zerodrift.errors import InputError
from zerodrift.event_loop import EventLoop
from zerodrift.rewards.loading import fingerprint, load_function, name_of
from zerodrift.rewards.watchdog import Lane, Watchdog
from zerodrift.terminal import notice
from zerodrift.tracebacks import raised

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
    reset: inspect.Signature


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
        self.lane = Lane()
        if self.routes and not environment_factory:
            raise InputError("environment_factory is an empty dict")
        factories = environment_factory if self.routes else {None: environment_factory}
        self.kinds = {name: self._probe(factory) for name, factory in factories.items()}

    def _probe(self, given: Any) -> Kind:
        if not self.has_environments:
            return Kind(None, schemas_of(self.functions), [], [], NoneType, inspect.Signature())
        if not isinstance(given, str) and not callable(given):
            raise InputError(
                "environment_factory must make a new environment each time that it is called; give "
                f"a class or a function, not an instance of {type(given).__name__}"
            )
        factory = load_function(given, "environment_factory")
        if inspect.iscoroutinefunction(factory):
            raise InputError(
                f"the environment_factory {name_of(factory)} is async; do that work in reset"
            )
        try:
            environment = Watchdog(None, self.lane).call(factory)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"the environment_factory {name_of(factory)} {raised(error)}"
            ) from error
        methods = tool_methods(environment)
        schemas = schemas_of([*self.functions, *(getattr(environment, name) for name in methods)])
        reset = inspect.signature(environment.reset)
        return Kind(factory, schemas, methods, [environment], type(environment), reset)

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
        parameters = kind.reset.parameters.values()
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

    def notice_unused_prompts(self, dataset: Dataset) -> None:
        """Of a column that would be the prompt, were there no environment."""
        first = dataset.rows[0]
        named = {name for kind in self.kinds.values() for name in kind.reset.parameters}
        for name in () if first["prompt"][-1].get("content") else first:
            if name != "prompt" and fold(name) in PROMPT_NAMES and name not in named:
                notice(
                    f"the column {name!r} is not put in the prompt. Unless reset does that, set "
                    "prompt_column."
                )

    def check_routes(self, dataset: Dataset) -> None:
        for index, row in enumerate(dataset.rows if self.routes else ()):
            if (name := row.get(ROUTING_COLUMN)) not in list(self.kinds):
                raise InputError(
                    f"{dataset.locate(index)}: the column {ROUTING_COLUMN} must name one of the "
                    f"factories {list(self.kinds)}, but has {name!r}"
                )

    def rewards(self) -> list[Function]:
        """One for each class that has `get_reward`."""
        by_type: dict[type, list[Kind]] = {}
        for kind in self.kinds.values():
            if hasattr(kind.environment_type, "get_reward"):
                by_type.setdefault(kind.environment_type, []).append(kind)
        return [_EnvironmentReward(one.__name__, kinds) for one, kinds in by_type.items()]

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
    """`get_reward` as a reward function. It abstains on the environments of other kinds."""

    def __init__(self, name: str, kinds: Sequence[Kind]) -> None:
        self.__name__ = name
        self._kinds = kinds

    def __call__(self, environments: Sequence[Any]) -> Any:
        own = {id(one) for kind in self._kinds for one in kind.pool}
        rewards = [one.get_reward() if id(one) in own else None for one in environments]
        return _gathered(rewards) if any(map(inspect.isawaitable, rewards)) else rewards


async def _gathered(rewards: Sequence[Any]) -> list[Any]:
    waits = (one if inspect.isawaitable(one) else asyncio.sleep(0, one) for one in rewards)
    return list(await asyncio.gather(*waits))


def _class_fingerprint(environment_type: type) -> str:
    methods = inspect.getmembers(environment_type, inspect.isfunction)
    return hashlib.sha256("".join(fingerprint(m) for _, m in methods).encode()).hexdigest()[:8]
