"""How time and memory follow the work, the memory limit and the rank count."""

import argparse
from collections.abc import Callable
from typing import Any

import harness
import workload
from harness import GIB

from zerodrift import _engine

WORKLOAD = {
    "prompts_per_step": workload.PROMPTS_PER_STEP,
    "num_generations": workload.NUM_GENERATIONS,
    "max_completion_length": workload.NEW_TOKENS,
}
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n"]
STATE = ("weights", "snapshots", "gradients", "moments")


def plan(shape: str, options: dict[str, Any], ranks: int = 1) -> dict[str, Any]:
    folder = harness.model_folder(shape)
    return _engine.plan(folder, WORKLOAD | options, workload.PROMPT_TOKENS, ranks)


def arithmetic(options: dict[str, Any]) -> float:
    """Multiply-adds of one forward pass of moe-s over a step, attention's included."""
    sizes, config = WORKLOAD | options, workload.MOE
    prompt, length = workload.PROMPT_TOKENS, sizes["max_completion_length"]
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    experts = 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"]
    tokens = sizes["num_generations"] * length
    pairs = prompt * prompt / 2 + tokens * (prompt + length / 2)
    per_row = layers * hidden * (2 * queries + 2 * keys + experts + config["num_experts"])
    group = (prompt + tokens) * per_row + tokens * hidden * config["vocab_size"]
    return float(sizes["prompts_per_step"] * (group + layers * 2 * queries * pairs))


def growth() -> None:
    harness.table(["moe-s", "Step", "Time", "Arithmetic", "Peak memory"])
    base = None
    for name, steps, options in (
        ("the benchmark's step", 3, {}),
        ("10x the completion length", 1, {"max_completion_length": 10 * workload.NEW_TOKENS}),
        ("10x the prompts", 1, {"prompts_per_step": 10 * workload.PROMPTS_PER_STEP}),
    ):
        result = harness.ours("moe-s", steps, options)
        base = base or result
        harness.row(
            name,
            f"{result.seconds:.1f} s",
            f"{result.seconds / base.seconds:.1f}x",
            f"{arithmetic(options) / arithmetic({}):.1f}x",
            f"{result.peak / GIB:.2f} GiB",
        )


def within_limit(name: str, shape: str, steps: int, options: dict[str, Any]) -> None:
    planned = plan(shape, options)
    result = harness.ours(shape, steps, options)
    harness.row(
        name,
        *(f"{size / GIB:.2f} GiB" for size in (planned["limit_bytes"], planned["peak_bytes"])),
        f"{result.peak / GIB:.2f} GiB",
        f"{result.seconds:.1f} s",
        result.fields["weights_digest"][:8],
    )


LIMIT_COLUMNS = ["Run", "max_memory", "Planned", "Peak resident", "Step", "Digest"]


def limits() -> None:
    harness.table(LIMIT_COLUMNS)
    one_group = {"prompts_per_step": 1}
    for shape, options in (
        ("moe-s", one_group),
        ("dense-135m", one_group),
        ("moe-s", {**one_group, "max_completion_length": 256, "dtype": "bfloat16"}),
    ):
        least = plan(shape, {**options, "max_memory": 1})["peak_bytes"]
        most = plan(shape, {**options, "max_memory": "1TiB"})["peak_bytes"]
        name = f"{shape}, 8 x {(WORKLOAD | options)['max_completion_length']} tokens"
        for limit in (least + 2**20, (least + most) // 2, most + 2**20):
            within_limit(name, shape, 1, {**options, "max_memory": limit})


def long_completions() -> None:
    harness.table(LIMIT_COLUMNS)
    options = {"prompts_per_step": 1, "num_generations": 2, "max_completion_length": 16256}
    within_limit("moe-s, 2 x 16,256 tokens", "moe-s", 1, {**options, "max_memory": "4GiB"})


def ranks() -> None:
    harness.table(
        ["moe-s", "Step", "Speed", "Publication", "Planned state", "Peak resident", "Digest"]
    )
    alone = None
    for count, threads, steps in ((1, 2, 4), (2, 1, 4), (4, 1, 4)):
        options = {"threads": threads, "expert_parallel": count}
        result = harness.ours("moe-s", steps, options, [*MPIRUN, str(count)])
        state = sum(plan("moe-s", options, count)["parts"][part] for part in STATE)
        alone = alone or (result.seconds, state)
        harness.row(
            f"{count} rank(s) of {threads} thread(s)",
            f"{result.seconds:.2f} s",
            f"{alone[0] / result.seconds:.0%}",
            f"{result.fields['publication_share']:.1%} of a step",
            f"{state / GIB:.2f} GiB ({state / alone[1]:.0%})",
            f"{result.peak / GIB:.2f} GiB",
            result.fields["weights_digest"][:8],
        )


SECTIONS: dict[str, Callable[[], None]] = {
    "growth": growth,
    "limits": limits,
    "long": long_completions,
    "ranks": ranks,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    print(harness.hardware())
    for section in parser.parse_args().sections:
        SECTIONS[section]()


if __name__ == "__main__":
    main()
