"""Runs the sides of a benchmark, each in a process of its own, a step at a time in turn."""

import contextlib
import itertools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

import agent_workload
import workload

HERE = Path(__file__).parent
GIB = 2**30

Command = Sequence[object]


@dataclass
class Result:
    steps: list[dict[str, Any]]

    @property
    def times(self) -> list[float]:
        """Without the first step, which touches its memory for the first time."""
        return [step["seconds"] for step in self.steps[1:] or self.steps]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    @property
    def peak(self) -> int:
        return int(self.steps[-1]["peak_bytes"])

    @property
    def digest(self) -> str:
        return str(self.steps[-1]["digest"])[:8]

    def speedup(self, other: "Result") -> float:
        """The median of each round's own ratio, which holds while the machine's speed drifts."""
        rounds = zip(self.times, other.times, strict=True)
        return statistics.median(theirs / ours for ours, theirs in rounds)


def model_folder(shape: str) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "zerodrift" / "bench" / shape
    if not (folder / "tokenizer_config.json").exists():
        (agent_workload if shape in agent_workload.SHAPES else workload).make_model(shape, folder)
    return str(folder)


def race(steps: int, commands: Sequence[Command]) -> list[Result]:
    """One process works at a time, and the others wait between two of their steps."""
    results = [Result([]) for _ in commands]
    with contextlib.ExitStack() as running:
        processes: list[subprocess.Popen[str]] = []
        log = running.enter_context(tempfile.TemporaryFile("w+"))
        for step, (index, command) in itertools.product(range(steps), enumerate(commands)):
            if step == 0:
                words = [*map(str, command), f"--steps={steps}"]
                process = subprocess.Popen(words, stdin=PIPE, stdout=PIPE, stderr=log, text=True)
                processes.append(running.enter_context(process))
            else:
                print(file=processes[index].stdin, flush=True)
            if not (line := processes[index].stdout.readline()):
                for process in processes:
                    process.terminate()
                log.seek(0)
                sys.exit(f"{command} failed:\n{log.read()}")
            results[index].steps.append(json.loads(line))
    return results


def ours(shape: str, options: Mapping[str, Any]) -> Command:
    arguments = ["--model", model_folder(shape), "--options", json.dumps(options)]
    return [sys.executable, HERE / "our_step.py", *arguments]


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
