"""What `rollout_ahead 1` gains when a reward waits as long as a step computes.

The reward sleeps, as one that calls a judge or a sandbox would. If its wait is hidden behind the
engine's work in all but the first step, N steps take N + 1 units of time in place of 2N.

    python bench/overlap.py
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from zerodrift import GRPOConfig, GRPOTrainer, toy


def seconds_to_train(model: Path, steps: int, wait: float, **options: Any) -> float:
    def slow_judge(completion_ids: list[list[int]], **_: Any) -> list[float]:
        time.sleep(wait)
        return [float(ids[0] % 2) for ids in completion_ids]

    args = GRPOConfig(
        model.parent / "run",
        overwrite_output_dir=True,
        max_steps=steps,
        prompts_per_step=4,
        max_completion_length=32,
        ignore_eos=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = GRPOTrainer(model, slow_judge, args, toy.rows()[:256])
    return float(trainer.train().metrics["train_runtime"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    steps, threads = options.steps, options.threads

    with tempfile.TemporaryDirectory() as scratch:
        model = toy.write_model(
            Path(scratch) / "model", hidden_size=256, head_dim=64, moe_intermediate_size=256
        )
        speedups = []
        for _ in range(options.repeats):
            step = seconds_to_train(model, steps, 0, threads=threads) / steps
            in_turn = seconds_to_train(model, steps, step, threads=threads)
            ahead = seconds_to_train(model, steps, step, threads=threads, rollout_ahead=1)
            speedups.append(in_turn / ahead)
            print(
                f"a step computes for {step:.3f} s: synchronous {in_turn:.2f} s, "
                f"rollout_ahead 1 {ahead:.2f} s, {in_turn / ahead:.2f}x"
            )
    print(
        f"median speed-up over {steps} steps: {statistics.median(speedups):.2f}x "
        f"(the limit is {2 * steps / (steps + 1):.2f}x)"
    )


if __name__ == "__main__":
    main()
