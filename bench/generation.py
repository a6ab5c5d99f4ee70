"""Times the generator beside llama.cpp, on the same model and lengths.

    .venv/bin/python bench/generation.py --llama-bench llama-batched-bench --gguf MODEL.gguf ...

llama.cpp runs its own benchmark of a batch, which does not sample, with each file and with flash
attention on and off; the fastest counts. The sides then take turns in each round.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

from zerodrift.model import Model
from zerodrift.options import resolve

PROMPT_TOKENS, NEW_TOKENS = 64, 128

# By name, functions that do the work once and return its seconds.
Sides = dict[str, Callable[[], float]]


def random_prompts(count: int) -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randrange(100, 40_000) for _ in range(PROMPT_TOKENS)] for _ in range(count)]


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return run


def generator(name: str, sequences: int, **options: object) -> Sides:
    sampling = {"num_generations": 1, "max_completion_length": NEW_TOKENS, "ignore_eos": True}
    model = Model.find(name, resolve({"dtype": "bfloat16", **sampling, **options}))
    policy, prompts = model.load_policy(), random_prompts(sequences)
    return {"generator": timed(lambda: policy.generate(prompts, model.options))}


def llama_seconds(program: str, sequences: int, gguf: str, flash: str) -> float:
    threads = len(os.sched_getaffinity(0))
    flags = {"-m": gguf, "-npp": PROMPT_TOKENS, "-ntg": NEW_TOKENS, "-npl": sequences, "-fa": flash}
    flags |= {"-c": 256 * sequences, "-t": threads, "-tb": threads, "--output-format": "jsonl"}
    words = [program, *map(str, itertools.chain(*flags.items()))]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    return float(json.loads(next(line for line in lines if line.startswith("{")))["t"])


def fastest_llama(arguments: argparse.Namespace, sequences: int) -> Sides:
    """Empty if no file is given."""
    peers = {
        f"llama.cpp, {Path(gguf).name}, flash attention {flash}": partial(
            llama_seconds, arguments.llama_bench, sequences, gguf, flash
        )
        for gguf, flash in itertools.product(arguments.gguf, ["on", "off"])
    }
    return dict(sorted(peers.items(), key=lambda peer: peer[1]())[:1])


def race(sides: Sides, ours: str, sequences: int, rounds: int) -> None:
    """The first round is left out."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, run) in itertools.product(range(rounds + 1), sides.items()):
        times[name].append(run())
    print(harness.hardware())
    harness.table(["Side", "Tokens/s", f"The {ours}'s speed over it"])
    for name, own in times.items():
        ratios = [theirs / mine for theirs, mine in zip(own[1:], times[ours][1:], strict=True)]
        speed = sequences * NEW_TOKENS / statistics.median(own[1:])
        harness.row(name, f"{speed:.0f}", f"{statistics.median(ratios):.2f}")


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-bench", help="llama.cpp's llama-batched-bench")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model, converted")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--quantize-base", choices=["nf4"])
    arguments = parser.parse_args()
    sequences = arguments.sequences
    ours = generator(arguments.model, sequences, quantize_base=arguments.quantize_base)
    race(ours | fastest_llama(arguments, sequences), "generator", sequences, arguments.rounds)


if __name__ == "__main__":
    main()
