"""First LoRA steps of released models on GSM8K, as a share of the FMA loop and beside another build."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import harness

WORKLOADS = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", 2, 128),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 1024),
}
CHECKOUT = harness.HERE.parent


def step(checkout: Path, name: str, arguments: argparse.Namespace) -> dict:
    """In a process of its own, since a first step touches its memory for the first time."""
    model, prompts, length = WORKLOADS[name]
    options = {"prompts_per_step": prompts, "max_completion_length": length}
    command = [
        *(
            str(checkout / ".venv/bin/python"),
            str(harness.HERE / "real_step.py"),
            f"--model={model}",
        ),
        f"--dataset={arguments.dataset}",
        f"--options={json.dumps(options | {'threads': arguments.threads})}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    figures = json.loads(done.stdout.splitlines()[-1])
    if not Path(figures["engine"]).resolve().is_relative_to(checkout.resolve()):
        sys.exit(f"The .venv of {checkout} imports {figures['engine']}.")
    rate = [str(CHECKOUT / "build/release/bench/bench_fma_rate"), str(arguments.threads)]
    return {**figures, "fma": float(subprocess.check_output(rate))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dataset", default="openai/gsm8k", help="a file or a hub id")
    parser.add_argument("--baseline", type=Path, help="another checkout, after its `make build`")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    sides = {"this build": CHECKOUT}
    if arguments.baseline:
        sides = {"baseline": arguments.baseline, **sides}

    print(f"{harness.hardware()}; {arguments.threads} threads; median of {arguments.rounds} rounds")
    harness.table(["Model", "Build", "Loading", "Step", "Speed", "FMA loop", "Share", "Digest"])
    for name in arguments.workloads:
        rounds = [
            [step(checkout, name, arguments) for checkout in sides.values()]
            for _ in range(arguments.rounds)
        ]
        for one, first in ((one, steps[0]) for steps in rounds for one in steps):
            one["speed"] = first["seconds"] / one["seconds"]
            one["share"] = one["flop"] / one["seconds"] / one["fma"] / 1e9
        for side, steps in zip(sides, zip(*rounds, strict=True), strict=True):
            figures = {"loading": "{:.1f} s", "seconds": "{:.1f} s", "speed": "{:.2f}x"}
            figures |= {"fma": "{:.0f} GFLOP/s", "share": "{:.0%}"}
            cells = (
                f.format(statistics.median(s[key] for s in steps)) for key, f in figures.items()
            )
            harness.row(name, side, *cells, steps[0]["digest"][:8])
        if len({one["digest"] for steps in rounds for one in steps}) > 1:
            sys.exit("The digests differ.")


if __name__ == "__main__":
    main()
