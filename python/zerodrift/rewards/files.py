"""Imports users' reward files, each as a submodule whose name spells its path.

Under its own name, a file called math.py or rewards.py could displace another module. This name
cannot, and any process can import it, as the workers of a `spawn` pool must.
"""

import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

__path__: list[str] = []  # It makes this module a package.


def module_name(path: Path) -> str:
    return f"{__name__}.{bytes(path).hex()}"


def without_module_names(text: str) -> str:
    """For text that the model will read, which must not depend on where a file lies."""
    return re.sub(rf"{re.escape(__name__)}\.[0-9a-f]+\.", "", text)


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package, _dot, spelled = name.rpartition(".")
        if package != __name__:
            return None
        path = Path(os.fsdecode(bytes.fromhex(spelled)))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # It may import its neighbours.
        return importlib.util.spec_from_file_location(name, path)


sys.meta_path.append(_Finder())
