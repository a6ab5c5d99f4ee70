"""How time and memory follow the work, the mode, the memory limit and the rank count."""

import argparse
import statistics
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
    sizes: dict[str, dict[str, Any]] = {
        "the benchmark's step": {},
        "10x the completion length": {"max_completion_length": 10 * workload.NEW_TOKENS},
        "10x the prompts": {"prompts_per_step": 10 * workload.PROMPTS_PER_STEP},
    }
    results = harness.race(6, [harness.ours("moe-s", options) for options in sizes.values()])
    for (name, options), result in zip(sizes.items(), results, strict=True):
        harness.row(
            name,
            f"{result.seconds:.1f} s",
            f"{results[0].speedup(result):.1f}x",
            f"{arithmetic(options) / arithmetic({}):.1f}x",
            f"{result.peak / GIB:.2f} GiB",
        )


def modes() -> None:
    harness.table(["Model", "Mode", "Step", "Speed"])
    sides = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "LoRA rank 16": {"lora_r": 16}}
    for shape in ("moe-s", "dense-135m"):
        results = harness.race(10, [harness.ours(shape, options) for options in sides.values()])
        for name, result in zip(sides, results, strict=True):
            harness.row(
                shape, name, f"{result.seconds:.2f} s", f"{result.speedup(results[0]):.2f}x"
            )


def replay() -> None:
    """What it costs to emulate tensor cores."""
    harness.table(["Model", "Arithmetic", "Step", "Portable steps"])
    sides = {
        name: {"dtype": "bfloat16", "arithmetic": name} for name in ("portable", "hopper", "ampere")
    }
    for shape in ("moe-s", "dense-135m"):
        results = harness.race(3, [harness.ours(shape, options) for options in sides.values()])
        for name, result in zip(sides, results, strict=True):
            harness.row(shape, name, f"{result.seconds:.2f} s", f"{results[0].speedup(result):.1f}")


def within_limit(name: str, shape: str, steps: int, options: dict[str, Any]) -> None:
    planned = plan(shape, options)
    (result,) = harness.race(steps, [harness.ours(shape, options)])
    harness.row(
        name,
        *(f"{size / GIB:.2f} GiB" for size in (planned["limit_bytes"], planned["peak_bytes"])),
        f"{result.peak / GIB:.2f} GiB",
        f"{result.seconds:.1f} s",
        result.digest,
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
    packed = {"pack_tokens": workload.pack_tokens(workload.PROMPTS_PER_STEP // 2)}
    layouts = [
        (count, {"threads": 1 if count > 1 else 2, "expert_parallel": count} | packs)
        for count, packs in ((1, {}), (2, {}), (2, packed), (4, {}))
    ]
    commands = [[*MPIRUN, count, *harness.ours("moe-s", own)] for count, own in layouts]
    results = harness.race(10, commands)
    states = [
        sum(plan("moe-s", options, count)["parts"][part] for part in STATE)
        for count, options in layouts
    ]
    for (count, options), result, state in zip(layouts, results, states, strict=True):
        share = statistics.median(step["publication_share"] for step in result.steps)
        note = ", with packs" if "pack_tokens" in options else ""
        harness.row(
            f"{count} rank(s) of {options['threads']} thread(s){note}",
            f"{result.seconds:.2f} s",
            f"{result.speedup(results[0]):.0%}",
            f"{share:.1%} of a step",
            f"{state / GIB:.2f} GiB ({state / states[0]:.0%})",
            f"{result.peak / GIB:.2f} GiB",
            result.digest,
        )


def hook() -> None:
    """A side's place in the round can bias it, so each has two places."""
    dapo = {"loss_func": f"{harness.HERE.parent / 'tests/python/user_hooks.py'}:dapo"}
    harness.table(["Model", "Built in", "As a loss_func", "Time", "Digests"])
    for shape in ("moe-s", "dense-135m"):
        sides = [harness.ours(shape, options) for options in ({}, dapo, dapo, {})]
        first, second, third, fourth = harness.race(7, sides)
        harness.row(
            shape,
            f"{statistics.median(first.times + fourth.times):.2f} s",
            f"{statistics.median(second.times + third.times):.2f} s",
            f"{(first.speedup(second) + fourth.speedup(third)) / 2 - 1:+.1%}",
            f"{first.digest}, {second.digest}",
        )


SECTIONS: dict[str, Callable[[], None]] = {
    "growth": growth,
    "hook": hook,
    "limits": limits,
    "long": long_completions,
    "modes": modes,
    "ranks": ranks,
    "replay": replay,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    print(harness.hardware())
    for section in parser.parse_args().sections:
        SECTIONS[section]()


if __name__ == "__main__":
    main()
