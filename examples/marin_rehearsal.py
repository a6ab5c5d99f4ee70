"""Rehearses Marin's GRPO run of Snowball on one machine, and checks each claim made for it.

The model has the real 26 layers and 256 experts, at a small width and with random weights. It is
trained under marin_recipe.yaml by 4 learner ranks and 8 sampler ranks, and again by one process.

    python examples/marin_rehearsal.py [--output_dir FOLDER]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zerodrift import toy

LAYERS, EXPERTS, WINDOW = 26, 256, 8
LEARNERS, SAMPLERS = 4, 8
SLICES = LAYERS * EXPERTS * 3

SNOWBALL = {
    "architectures": ["GrugMoeForCausalLM"],
    "model_type": "grug_moe",
    "num_hidden_layers": LAYERS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "sliding_window": WINDOW,
    "qk_mult": 1.5703274004183786,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 16,
}
# All that differs from the recipe. There is a group for each sampler, and two fill a pack.
SCALED_DOWN = {
    "max_steps": 2,
    "prompts_per_step": SAMPLERS,
    "max_completion_length": 3,
    "pack_tokens": 60,
}
LAYOUT = {
    "expert_parallel": LEARNERS,
    "sampler_ranks": SAMPLERS,
    "sampler_expert_parallel": SAMPLERS,
}
MPIRUN = [
    *("mpirun", "-n", str(LEARNERS + SAMPLERS), "--oversubscribe", "--bind-to", "none"),
    *("--allow-run-as-root", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
]


class Job(NamedTuple):
    result: dict[str, Any]
    said: str

    def evaluation(self) -> dict[str, Any]:
        return {name: value for name, value in self.result.items() if name.startswith("eval_")}


def write_task(folder: Path) -> None:
    """Sums with a digit for an answer, which a random model sometimes gets right."""
    toy.write_model(folder / "model", "0123456789+= ", **SNOWBALL)
    rows = [
        {"prompt": f"{a} + {b} + 1 = ", "answer": str(a + b + 1)}
        for a in range(4)
        for b in range(4)
    ]
    (folder / "sums.json").write_text(json.dumps(rows))


def train(folder: Path, run: str, launcher: list[str], **options: Any) -> Job:
    flags = {
        "config": Path(__file__).with_name("marin_recipe.yaml"),
        "model": folder / "model",
        "dataset": folder / "sums.json",
        "output_dir": folder / run,
        "threads": 1,
        **SCALED_DOWN,
        **options,
    }
    words = [*launcher, sys.executable, "-m", "zerodrift", "train"]
    words += [f"--{name}={value}" for name, value in flags.items()]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)}\n{done.stderr}")
    return Job(json.loads(done.stdout), done.stderr)


def read_log(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def check_updates(run: Path) -> Iterator[tuple[bool, str]]:
    steps = read_log(run / "metrics.jsonl")
    yield [step["policy_version"] for step in steps] == [1, 2], "two updates make versions 1 and 2"
    for step in steps:
        version = f"version {step['policy_version']}:"
        drift = step["sampling/sampling_logp_difference/max"]
        yield drift == 0, f"{version} the largest drift is {drift}"
        least, most = step["ratio/min"], step["ratio/max"]
        yield least == most == 1, f"{version} ratios run from {least} to {most}"
        clipped = step["clip_ratio/region_mean"]
        yield clipped == 0, f"{version} the share of clipped tokens is {clipped}"
        # Weight decay alone would move the weights.
        norm, change = step["grad_norm"], step["update_l2"]
        yield norm > 0 and change > 0, f"{version} grad_norm is {norm:.4g}, update_l2 {change:.4g}"
        slices = step["publication/slices_verified"]
        yield slices == SLICES, f"{version} {slices:,} expert slices are verified by content"


def check_work(run: Path) -> Iterator[tuple[bool, str]]:
    options = json.loads((run / "run.json").read_text())["options"]
    yield options["dtype"] == "bfloat16", f"the arithmetic is {options['dtype']}"
    yield options["pack_tokens"] == SCALED_DOWN["pack_tokens"], "gradients are sent by the pack"
    shortest = min(
        len(line["prompt_ids"]) + len(line["completion_ids"])
        for line in read_log(run / "rollouts.jsonl")
    )
    yield shortest > WINDOW, f"sequences have {shortest} tokens or more; the window is {WINDOW}"
    # These are the learner's counts. With no drift, the samplers routed the same tokens alike.
    share = EXPERTS // SAMPLERS
    fewest = min(
        sum(sum(layer[first : first + share]) for layer in step["load"])
        for step in read_log(run / "experts.jsonl")
        for first in range(0, EXPERTS, share)
    )
    yield fewest > 0, f"each of the {SAMPLERS} samplers' experts get {fewest:,} or more rows a step"
    saved = [path.name for path in run.glob("*checkpoint*")]
    yield saved == ["checkpoint-2"], f"the checkpoints are {saved}"


def rehearse(folder: Path) -> Iterator[tuple[bool, str]]:
    write_task(folder)
    run, sums = folder / "ranks", folder / "sums.json"
    first = train(folder, "ranks", MPIRUN, **LAYOUT)
    yield from check_updates(run)
    yield from check_work(run)

    steps = read_log(run / "metrics.jsonl")
    second = train(
        folder, "ranks", MPIRUN, **LAYOUT, resume_from_checkpoint=True, eval_dataset=sums
    )
    republished = f"Version 2 is published again, with {SLICES} expert slices verified."
    yield republished in second.said, f"a second job republishes version 2: {SLICES:,} slices"
    digest = first.result["weights_digest"]
    unchanged = second.result["weights_digest"] == digest
    yield unchanged and read_log(run / "metrics.jsonl") == steps, "it trains nothing"

    alone = train(folder, "alone", [], eval_dataset=sums)
    reward = second.result["eval_reward"]
    same = second.evaluation() == alone.evaluation()
    yield same, f"it generates, and its reward of {reward:.4f} is that of one process"
    rollouts = [read_log(folder / name / "rollouts.jsonl") for name in ("ranks", "alone")]
    yield rollouts[0] == rollouts[1], f"one process samples the same {len(rollouts[0])} completions"
    yield alone.result["weights_digest"] == digest, f"one process ends on the same digest, {digest}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output_dir", type=Path, help="keep the model and the runs here")
    output_dir = parser.parse_args().output_dir
    print(f"{LAYERS} layers x {EXPERTS} experts, on {LEARNERS} learners and {SAMPLERS} samplers")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for holds, claim in rehearse(output_dir or Path(scratch)):
            print("ok    " if holds else "FAILED", claim, flush=True)
            failures += not holds
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
