"""From what a user names as a reward to a function."""

import contextlib
import difflib
import functools
import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from zerodrift.errors import InputError
from zerodrift.rewards import answers, files, form

RewardFunction = Callable[..., Any]

_BUILT_IN: dict[str, RewardFunction] = {
    "numeric": answers.numeric,
    "accuracy_reward": answers.accuracy_reward,
    "reasoning_accuracy_reward": answers.reasoning_accuracy_reward,
    "think_format_reward": form.think_format_reward,
}
_FACTORIES: tuple[RewardFunction, ...] = (
    answers.get_cosine_scaled_reward,
    form.get_repetition_penalty_reward,
    form.get_soft_overlong_punishment,
)
_NO_REWARD_MODELS = "reward models are not supported; call the model inside a reward function"


def load_reward(spec: str | RewardFunction) -> RewardFunction:
    """A function as it is, a built-in by its name, or `file.py:name` or `module.name`."""
    if isinstance(spec, str):
        file, _, name = spec.rpartition(":")
        function: RewardFunction = (
            _from_file(file, name) if file.endswith(".py") else _by_name(spec)
        )
    else:
        function = spec
    if hasattr(function, "forward") and hasattr(function, "parameters"):
        raise InputError(f"{type(function).__name__} is a model, and {_NO_REWARD_MODELS}")
    if not callable(function):
        raise InputError(f"a reward must be a function, but {spec!r} is {type(function).__name__}")
    if function in _FACTORIES:
        raise _needs_arguments(function.__name__)
    return function


def load_function(spec: str | Callable[..., Any], role: str) -> Callable[..., Any]:
    """The same for the user's other functions, of which none is built in."""
    function: Any = spec
    if isinstance(spec, str):
        file, _, name = spec.rpartition(":")
        if file.endswith(".py"):
            function = _from_file(file, name, role)
        elif "." in spec and not spec.endswith(".py"):
            module, _, name = spec.rpartition(".")
            function = _from_module(module, name, role)
    if not callable(function):
        raise InputError(
            f"{role} must be a function, file.py:function or module.function, not {spec!r}"
        )
    return function  # type: ignore[no-any-return]


def name_of(function: RewardFunction) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))
    return name.encode(errors="replace").decode()


def is_built_in(function: RewardFunction) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None)
    return module in (answers.__name__, form.__name__)


def fingerprint(function: RewardFunction) -> str:
    """Changes with the function's source and the plain values bound to it, not with its globals."""
    return hashlib.sha256(repr(_makings(function, depth=4)).encode()).hexdigest()[:8]


def _makings(value: Any, depth: int) -> Any:
    if not callable(value) or depth == 0:
        return value if isinstance(value, str | int | float) else None
    source, bound = "", []
    if isinstance(value, functools.partial):
        bound = [value.func, *value.args, *value.keywords.values()]
    else:
        with contextlib.suppress(TypeError, ValueError):  # Not every callable has these.
            bound = list(inspect.getclosurevars(value).nonlocals.values())
        with contextlib.suppress(OSError, TypeError):
            code = value if inspect.isroutine(value) else type(value)
            source = "" if is_built_in(value) else inspect.getsource(code)
    return source, [_makings(item, depth - 1) for item in bound]


def _by_name(spec: str) -> Any:
    name = spec.removeprefix("trl.rewards.").removeprefix("zerodrift.rewards.")
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name in map(name_of, _FACTORIES):
        raise _needs_arguments(name)
    if name.endswith(".py"):
        raise InputError(f"name the reward function too, as in {spec}:my_reward")
    if "/" in name and ":" not in name:
        raise InputError(f"{spec!r} looks like a model, and {_NO_REWARD_MODELS}")
    if name == spec and "." in name and all(map(str.isidentifier, name.split("."))):
        return _from_module(*spec.rsplit(".", 1))
    raise InputError(
        f"unknown reward {spec!r}{_suggestion(name, list(_BUILT_IN))}; "
        f"use file.py:function, module.function or one of {', '.join(_BUILT_IN)}"
    )


def _needs_arguments(factory: str) -> InputError:
    return InputError(
        f"{factory} makes a reward function from its arguments; write `reward = {factory}(...)` "
        "in Python, and pass that, or file.py:reward"
    )


def _from_module(module_name: str, name: str, role: str = "reward") -> Any:
    """As with `trl grpo`, the module may lie in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"the {role} {module_name}.{name} failed to load: {type(error).__name__}: {error}"
        ) from error
    return _member(module, name, module_name)


def _from_file(file: str, name: str, role: str = "reward") -> Any:
    return _member(_import_file(Path(file).expanduser(), role), name, file)


def _member(module: ModuleType, name: str, source: str) -> Any:
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{source} defines no {name!r}{_suggestion(name, functions)}")
    return getattr(module, name)


def _import_file(path: Path, role: str) -> ModuleType:
    """Runs the file once, however many functions are taken from it."""
    if not path.is_file():
        raise InputError(f"the {role} file {path} does not exist")
    location = path.resolve()
    try:
        return importlib.import_module(files.module_name(location))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = "".join([f":{f.lineno}" for f in frames if f.filename == str(location)][-1:])
        raise InputError(f"{path}{line} failed to load: {type(error).__name__}: {error}") from error


def _suggestion(name: str, choices: list[str]) -> str:
    return "".join(f" (did you mean {c!r}?)" for c in difflib.get_close_matches(name, choices, 1))
