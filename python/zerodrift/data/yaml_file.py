"""YAML, with the scalars of YAML 1.2.

PyYAML follows 1.1, where `1e-5` is text, `no` is false, `010` is 8 and `1:30` is 90.
"""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from zerodrift.data.decoding import read_text
from zerodrift.data.rows import MAX_NESTING, excerpt, too_deep
from zerodrift.errors import InputError

_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000  # counting each use of an alias, so that a few lines cannot stand for 2^60
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        None: [(_TAG + name, re.compile(rf"({rule})\Z")) for name, rule in _SCALARS.items()]
    }


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping that a YAML (or JSON) file holds; an empty file gives an empty one."""
    path = Path(path).expanduser()
    return parse_yaml(read_text(path, _MAX_BYTES), str(path))


def parse_yaml(text: str, source: str) -> dict[str, Any]:
    try:
        _check_nesting(text, source)
        documents = [node for node in yaml.compose_all(text, _Loader) if node.tag != _TAG + "null"]
        if not documents:
            return {}
        if len(documents) > 1:
            raise InputError(f"{_place(source, documents[1])}: a second YAML document starts here")
        _check_nodes(documents[0], source)
        value = _Loader("").construct_document(documents[0])
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        # The fault is often invisible, and on the line before: a tab, or a no-break space.
        near = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
        raise InputError(
            f"{source}:{line + 1}: not valid YAML: {error.problem}, near {excerpt(near)}"
        ) from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, TypeError) as error:
        # An explicit tag on the wrong text, such as `!!bool maybe`, surfaces as a built-in error.
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(value, dict):
        raise InputError(f"{source} must hold `name: value` lines; found {excerpt(value)}")
    return {str(name): item for name, item in value.items()}


def _place(source: str, node: yaml.Node) -> str:
    return f"{source}:{node.start_mark.line + 1}"


def _check_nesting(text: str, source: str) -> None:
    """Counts in the event stream, since composing the nodes recurses."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise too_deep(source)


def _check_nodes(root: yaml.Node, source: str) -> None:
    pending = [root]
    for node in pending:
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, yaml.Node] = {}
            for key, value in node.value:
                pending += (key, value)
                if isinstance(key, yaml.ScalarNode) and seen.setdefault(key.value, key) is not key:
                    raise InputError(
                        f"{_place(source, key)}: {key.value!r} is set twice; "
                        f"it is also on line {seen[key.value].start_mark.line + 1}"
                    )
        if len(pending) > _MAX_VALUES:
            raise InputError(f"{source} is over the limit of {_MAX_VALUES:,} values")
