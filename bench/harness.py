"""Runs the two sides of a benchmark, each in a process of its own."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import workload

HERE = Path(__file__).parent
GIB = 2**30


@dataclass(frozen=True)
class Result:
    fields: dict[str, Any]

    @property
    def seconds(self) -> float:
        """The median step, leaving out the first, which touches its memory for the first time."""
        steps: list[float] = self.fields["step_seconds"]
        return statistics.median(steps[1:] or steps)

    @property
    def peak(self) -> int:
        return int(self.fields["peak_bytes"])


def model_folder(shape: str) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "zerodrift" / "bench" / shape
    if not (folder / "tokenizer_config.json").exists():
        workload.make_model(shape, folder)
    return str(folder)


def measure(command: Sequence[object]) -> Result:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return Result(json.loads(done.stdout.splitlines()[-1]))


def ours(
    shape: str, steps: int, options: Mapping[str, Any], launcher: Sequence[str] = ()
) -> Result:
    arguments = ["--model", model_folder(shape), "--steps", steps, "--options", json.dumps(options)]
    return measure([*launcher, sys.executable, HERE / "our_step.py", *arguments])


def hardware() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    facts = [re.search(rf"^{key}\s*: (.*)", cpu, re.M) for key in ("model name", "cpu family")]
    name = f"{facts[0][1]} (family {facts[1][1]})" if facts[0] and facts[1] else platform.machine()
    vectors = "AVX-512" if "avx512f" in cpu else "AVX2" if "avx2" in cpu else "NEON"
    return f"{name}, {vectors}, {len(os.sched_getaffinity(0))} cores"


def table(header: Sequence[str]) -> None:
    print()
    row(*header)
    print("|---" * len(header) + "|")


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
