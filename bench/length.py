"""How one recurrent layer's time and memory follow the length, beside one attention layer's."""

import argparse
import sys
import tempfile
import time
from typing import Any

import harness
import workload
from our_step import Turns

from zerodrift import SFTConfig, SFTTrainer, _engine

MIB = 2**20
SEQUENCES = 4


def decode(model: str, tokens: int, steps: int, options: dict[str, Any]) -> None:
    sampling = {"num_generations": SEQUENCES, "max_completion_length": tokens, "ignore_eos": True}
    policy = _engine.Policy(model, options)
    for _ in range(steps):
        start = time.perf_counter()
        policy.generate([[3]], sampling)
        workload.end_step(time.perf_counter() - start)


def train(model: str, tokens: int, steps: int, options: dict[str, Any]) -> None:
    rows = [{"text": text} for text in workload.random_texts(model, [tokens] * SEQUENCES * steps)]
    options |= {"prompts_per_step": SEQUENCES, "max_length": tokens, "max_steps": steps}
    options |= {"pack_tokens": None, "save_strategy": "no", "logging_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(folder, disable_tqdm=True, **options)
        SFTTrainer(model, args, train_dataset=rows, callbacks=[Turns()]).train()


WORK = {"decoding": decode, "training": train}


def compare(arguments: argparse.Namespace) -> None:
    lengths = (arguments.tokens, 10 * arguments.tokens)
    print(f"{harness.hardware()}; {SEQUENCES} sequences; median step after the first")
    headings = [f"{length:,} tokens" for length in lengths]
    harness.table(["Layer", "Work", *headings, "Time", *(f"Peak at {n:,}" for n in lengths)])
    for layer in arguments.layers:
        for work in WORK:
            side = [sys.executable, __file__, "--layers", layer, "--only", work]
            side += ["--threads", arguments.threads, "--dtype", arguments.dtype]
            short, long = harness.race(arguments.steps, [[*side, "--tokens", n] for n in lengths])
            harness.row(
                layer,
                work,
                *(f"{result.seconds:.2f} s" for result in (short, long)),
                f"{short.speedup(long):.1f}x",
                *(f"{result.peak / MIB:.1f} MiB" for result in (short, long)),
            )


def main() -> None:
    layers = ["recurrent", "attention"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=layers, default=layers)
    parser.add_argument("--tokens", type=int, default=512, help="the shorter length")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", choices=WORK, help="be one side of the race; see harness.race")
    arguments = parser.parse_args()
    models = [harness.model_folder(f"{layer}-layer") for layer in arguments.layers]
    if arguments.only:
        options = {"threads": arguments.threads, "dtype": arguments.dtype}
        WORK[arguments.only](models[0], arguments.tokens, arguments.steps, options)
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
