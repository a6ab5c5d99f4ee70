"""Launchers that belong to PyTorch, under which each process would start a run of its own."""

import os
import shlex
import sys
from pathlib import Path

from zerodrift.errors import InputError

# A variable that each sets, and that a scheduler or transformers does not. accelerate comes first
# because it may start torchrun.
_LAUNCHERS = {
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": "accelerate launch",
    "TORCHELASTIC_RUN_ID": "torchrun",
}


def refuse_torch_launchers() -> None:
    for variable, launcher in _LAUNCHERS.items():
        if variable in os.environ:
            raise InputError(f"zerodrift does not run under {launcher}. Run: {_command()}")


def _command() -> str:
    script = Path(sys.argv[0])
    start = ["-m", script.parent.name] if script.name == "__main__.py" else [str(script)]
    words = ["python", *start, *sys.argv[1:]]
    ranks = os.environ.get("WORLD_SIZE", "1")
    if ranks != "1":
        words = ["mpirun", "-n", ranks, *words]
    return shlex.join(words)
