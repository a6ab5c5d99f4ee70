"""A whole GRPO step, ours and TRL's in turn, on the same files and threads."""

import argparse

import harness
from harness import GIB, Result

# The peer's fastest micro-batch for each shape.
PEER_MICRO_BATCH = {"moe-s": 8, "dense-135m": 4, "tiny": 8}
LORA_RANK = 16
# We run under this share of the peak that the peer has just shown.
MEMORY_SHARE = 0.75


def peer(arguments: argparse.Namespace, shape: str, *more: object) -> Result:
    return harness.measure(
        [
            arguments.peer_python,
            harness.HERE / "trl_step.py",
            *("--model", harness.model_folder(shape), "--threads", arguments.threads),
            *("--steps", arguments.peer_steps, "--micro-batch", PEER_MICRO_BATCH[shape], *more),
        ]
    )


def report(shape: str, side: str, result: Result, against: Result) -> None:
    harness.row(
        shape,
        side,
        f"{result.seconds:.2f} s",
        f"{against.seconds / result.seconds:.2f}x",
        f"{result.peak / GIB:.2f} GiB",
        f"{result.peak / against.peak:.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--shapes", nargs="+", default=["moe-s", "dense-135m"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--peer-steps", type=int, default=3)
    parser.add_argument("--no-lora", action="store_true", help="leave out the LoRA rows")
    arguments = parser.parse_args()

    print(f"{harness.hardware()}; {arguments.threads} threads; median step after the first")
    harness.table(["Model", "Trainer", "Step", "Speed", "Peak memory", "Of TRL's"])
    threads = {"threads": arguments.threads}
    for shape in arguments.shapes:
        trl = peer(arguments, shape)
        report(shape, "TRL", trl, trl)
        options = {**threads, "max_memory": int(MEMORY_SHARE * trl.peak)}
        for dtype in ("float32", "bfloat16"):
            result = harness.ours(shape, arguments.steps, {**options, "dtype": dtype})
            report(shape, f"zerodrift, {dtype}", result, trl)
        if shape == "dense-135m" and not arguments.no_lora:
            peft = peer(arguments, shape, "--lora-r", LORA_RANK)
            report(shape, f"TRL with PEFT, rank {LORA_RANK}", peft, peft)
            result = harness.ours(shape, arguments.steps, {**threads, "lora_r": LORA_RANK})
            report(shape, f"zerodrift, LoRA rank {LORA_RANK}", result, peft)
    print("\n" + ", ".join(f"{name} {number}" for name, number in trl.fields["versions"].items()))


if __name__ == "__main__":
    main()
