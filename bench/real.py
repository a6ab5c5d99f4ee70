"""First LoRA steps of released models, as a share of the FMA loop and beside another build.

A step takes minutes, in which a shared machine's speed drifts. So the sides and the FMA loop take
turns of a few seconds, with the others stopped, and a side's time is the sum of its turns.
"""

import argparse
import contextlib
import json
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any

import harness

# The model, the prompts, and the length of each one's 8 completions.
WORKLOADS = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", 2, 128),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 1024),
}
CHECKOUT = harness.HERE.parent
TURN_SECONDS = 3


class Side:
    """A process that has loaded its model, and waits to take its step."""

    def __init__(self, checkout: Path, words: list[str], log: IO[str]) -> None:
        command = [str(checkout / ".venv/bin/python"), str(harness.HERE / "real_step.py"), *words]
        self.process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True)
        self.log, self.seconds = log, 0.0
        self.figures = self.read_line()
        if not Path(self.figures["engine"]).resolve().is_relative_to(checkout.resolve()):
            sys.exit(f"The .venv of {checkout} imports {self.figures['engine']}.")
        self.process.send_signal(signal.SIGSTOP)
        print(file=self.process.stdin, flush=True)

    def read_line(self) -> dict[str, Any]:
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            sys.exit(f"{self.process.args!r} failed:\n{self.log.read()}")
        return dict(json.loads(line))

    def take_turn(self) -> None:
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        if select.select([self.process.stdout], [], [], TURN_SECONDS)[0]:
            self.figures |= self.read_line()  # while it still runs, as the line may come in parts
        self.process.send_signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start

    def close(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()


def compare(name: str, arguments: argparse.Namespace) -> None:
    model, prompts, length = WORKLOADS[name]
    options = {
        "prompts_per_step": prompts,
        "max_completion_length": length,
        "threads": arguments.threads,
    }
    words = [f"--model={model}", f"--dataset={arguments.gsm8k}", f"--options={json.dumps(options)}"]
    checkouts = {"baseline": arguments.baseline} if arguments.baseline else {}
    fma_loop = [str(CHECKOUT / "build/release/bench/bench_fma_rate"), str(arguments.threads)]
    sides, rates = {}, []
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        for label, checkout in (checkouts | {"this build": CHECKOUT}).items():
            sides[label] = stack.enter_context(contextlib.closing(Side(checkout, words, log)))
        while running := [side for side in sides.values() if "digest" not in side.figures]:
            for side in running:
                side.take_turn()
            rates.append(float(subprocess.check_output(fma_loop)))

    rate, first = statistics.median(rates), next(iter(sides.values()))
    for label, side in sides.items():
        harness.row(
            *(name, label, f"{side.figures['loading']:.1f} s", f"{side.seconds:.1f} s"),
            *(f"{first.seconds / side.seconds:.2f}x", f"{rate:.0f} GFLOP/s"),
            f"{side.figures['flop'] / side.seconds / rate / 1e9:.0%}",
            side.figures["digest"][:8],
        )
    if len({side.figures["digest"] for side in sides.values()}) > 1:
        sys.exit("The digests differ.")


def compare_all(names: list[str], arguments: argparse.Namespace) -> None:
    harness.table(["Model", "Build", "Loading", "Step", "Speed", "FMA loop", "Share", "Digest"])
    for name in names:
        compare(name, arguments)
