"""A whole step (GRPO, with a tool or not, or SFT), ours and TRL's in turn, on the same files.

Then the first steps of two released models; see real.py.
"""

import argparse
import os
import subprocess
from pathlib import Path

import harness
import real
from harness import GIB, Command

# The peer's fastest micro-batch for each shape.
PEER_MICRO_BATCH = {
    "moe-s": 8,
    "hybrid-s": 8,
    "dense-135m": 4,
    "tiny": 8,
    "moe-s-agent": 4,
    "tiny-agent": 8,
}
PEER_SFT_MICRO_BATCH = {"moe-s": 4, "hybrid-s": 4, "dense-135m": 2, "tiny": 8}
LORA_RANK = 16
DTYPES = ("float32", "bfloat16")
MATMUL_PROBE = """
import sys, timeit, torch
a = torch.rand(1024, 1024, dtype=getattr(torch, sys.argv[1]))
print(min(timeit.repeat(lambda: a @ a, number=1, repeat=20)))
"""


def matmul_seconds(python: str, dtype: str, library: str | None = None) -> float:
    environment = os.environ | ({"LD_PRELOAD": library} if library else {})
    return float(subprocess.check_output([python, "-c", MATMUL_PROBE, dtype], env=environment))


def tune_peer(arguments: argparse.Namespace) -> None:
    """Keeps `peer_blas` and sets `peer_bfloat16` if PyTorch multiplies faster with them."""
    fastest = matmul_seconds(arguments.peer_python, "float32")
    if library := arguments.peer_blas:
        other = matmul_seconds(arguments.peer_python, "float32", library)
        print(f"PyTorch's matmul is {fastest / other:.2f}x as fast with {Path(library).name}")
        arguments.peer_blas = library if other < fastest else None
        fastest = min(fastest, other)
    narrow = matmul_seconds(arguments.peer_python, "bfloat16")
    print(f"PyTorch's matmul is {fastest / narrow:.2f}x as fast in bfloat16")
    arguments.peer_bfloat16 = narrow < fastest


def peer(arguments: argparse.Namespace, shape: str, *more: object) -> Command:
    micro_batch = (PEER_SFT_MICRO_BATCH if arguments.sft else PEER_MICRO_BATCH)[shape]
    return [
        arguments.peer_python,
        harness.HERE / "trl_step.py",
        *("--model", harness.model_folder(shape), "--threads", arguments.threads),
        *("--micro-batch", micro_batch, *more, *["--sft"] * arguments.sft),
        *(("--blas", arguments.peer_blas) if arguments.peer_blas else ()),
        *["--sgemm-only"] * (shape == "hybrid-s"),
    ]


def ours(arguments: argparse.Namespace, shape: str, **options: object) -> Command:
    command = harness.ours(shape, {"threads": arguments.threads, **options})
    return [*command, *["--sft"] * arguments.sft]


def print_row(shape: str, side: str, result: harness.Result, against: harness.Result) -> None:
    harness.row(
        shape,
        side,
        f"{result.seconds:.2f} s",
        f"{result.speedup(against):.2f}x",
        f"{result.peak / GIB:.2f} GiB",
        f"{result.peak / against.peak:.0%}",
    )


def compare(shape: str, steps: int, sides: dict[str, Command]) -> dict[str, str]:
    """Prints each side against the first, and returns the versions of that one's libraries."""
    results = harness.race(steps, list(sides.values()))
    for side, result in zip(sides, results, strict=True):
        print_row(shape, side, result, results[0])
    return dict(results[0].steps[0]["versions"])


def fastest_peer(arguments: argparse.Namespace, shape: str) -> dict[str, Command]:
    """Races TRL's two types, prints the slower one's row, and returns the faster by name.

    They race apart from our two, since four processes would not fit in memory at once.
    """
    dtypes = DTYPES if arguments.peer_bfloat16 else DTYPES[:1]
    peers = {f"TRL, {dtype}": peer(arguments, shape, "--dtype", dtype) for dtype in dtypes}
    if len(peers) == 1:
        return peers
    results = dict(zip(peers, harness.race(arguments.steps, list(peers.values())), strict=True))
    faster, slower = results
    if results[slower].speedup(results[faster]) > 1:
        faster, slower = slower, faster
    print_row(shape, slower, results[slower], results[faster])
    return {faster: peers[faster]}


def compare_with_trl(shapes: list[str], arguments: argparse.Namespace) -> None:
    print("The median step after the first")
    tune_peer(arguments)
    harness.table(["Model", "Trainer", "Step", "Speed", "Peak memory", "Of TRL's"])
    for shape in shapes:
        sides = fastest_peer(arguments, shape)
        sides |= {f"zerodrift, {dtype}": ours(arguments, shape, dtype=dtype) for dtype in DTYPES}
        versions = compare(shape, arguments.steps, sides)
        if shape == "dense-135m" and not arguments.no_lora:
            sides = {
                f"TRL with PEFT, float32, rank {LORA_RANK}": peer(
                    arguments, shape, "--lora-r", LORA_RANK
                ),
                f"zerodrift, float32, LoRA rank {LORA_RANK}": ours(
                    arguments, shape, lora_r=LORA_RANK
                ),
            }
            compare(shape, arguments.steps, sides)
    print("\n" + ", ".join(f"{name} {number}" for name, number in versions.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--shapes", nargs="+", help="unset means all but the tiny ones")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--peer-blas", help="a BLAS library for the peer, if it is the faster")
    parser.add_argument("--no-lora", action="store_true", help="leave out the LoRA rows")
    parser.add_argument("--sft", action="store_true", help="a supervised step, and not GRPO's")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a file or a hub id")
    parser.add_argument("--baseline", type=Path, help="another checkout, after its `make build`")
    arguments = parser.parse_args()
    shapes = arguments.shapes or [
        *("moe-s", "hybrid-s", "dense-135m"),
        *["moe-s-agent", *real.WORKLOADS] * (not arguments.sft),
    ]

    print(f"{harness.hardware()}; {arguments.threads} threads")
    if drawn := [shape for shape in shapes if shape not in real.WORKLOADS]:
        compare_with_trl(drawn, arguments)
    if released := [shape for shape in shapes if shape in real.WORKLOADS]:
        real.compare_all(released, arguments)


if __name__ == "__main__":
    main()
