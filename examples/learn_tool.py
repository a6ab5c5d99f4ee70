"""Teaches SmolLM2-135M-Instruct to solve word problems with a calculator.

    python examples/learn_tool.py --output_dir learn-tool

A supervised warm start shows how the tool is called, on a few kinds of problem. Then GRPO trains on
other kinds, with a reward for the right answer and nothing else. It prints the held-out accuracy
along the way, before and after, and with the tool taken away. docs/learning.md has the results.
"""

import argparse
import hashlib
import json
import operator
import subprocess
import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

from zerodrift import GRPOConfig, GRPOTrainer, InputError, SFTConfig, SFTTrainer

Row = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's own template knows nothing of tools. This one is saved with the warm start.
CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ '\n' + tool.function | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
HELD_OUT = 200
WARM_START: dict[str, Any] = {
    "max_steps": 16,
    "prompts_per_step": 4,
    "learning_rate": 1e-4,
    "assistant_only_loss": True,
    "chat_template": CHAT_TEMPLATE,
    "save_strategy": "no",
}
RECIPE: dict[str, Any] = {
    "max_steps": 36,
    "prompts_per_step": 8,
    "num_generations": 6,
    "max_completion_length": 96,
    "max_tool_calling_iterations": 1,
    "learning_rate": 2e-5,
    "entropy_coef": 0.2,  # Without it, the model settles on a wrong sign for some stories.
    "eval_on_start": True,
    "eval_steps": 9,
    "num_generations_eval": 1,
    "save_strategy": "no",
}
DRIFT = "sampling/sampling_logp_difference/max"

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}
# In each story, the answer is `a`, its sign, `b`.
SHOWN_STORIES = [
    ("+", "What is {a} plus {b}?"),
    ("-", "What is {a} minus {b}?"),
    ("*", "What is {a} times {b}?"),
    ("/", "What is {a} divided by {b}?"),
    ("+", "I own {a} stamps and buy {b} more. How many do I own now?"),
    ("-", "A tank had {a} litres, but {b} leaked out. How much is in it?"),
    ("*", "A ticket costs {a} dollars. What do {b} tickets cost?"),
    ("/", "A rope of {a} inches is cut into {b} equal parts. How long is one?"),
]
STORIES = [
    ("+", "A farm has {a} goats and {b} sheep. How many animals is that?"),
    ("+", "A bus has {a} miles to go, after driving {b}. How long is its trip?"),
    ("-", "A baker made {a} rolls and sold {b}. How many are left?"),
    ("-", "One tower is {a} feet tall and another {b}. How much taller is the first?"),
    ("*", "A crate holds {a} pears. How many pears are in {b} crates?"),
    ("*", "A hall has {a} rows of {b} seats. How many people can sit there?"),
    ("/", "If {a} coins are shared by {b} pirates, how many does each get?"),
    ("/", "We have {a} eggs, and a box takes {b}. How many boxes can we fill?"),
]


def calculate(a: int, sign: str, b: int) -> str:
    """Does arithmetic.

    Args:
        a: A number.
        sign: One of + - * /.
        b: A number.
    """
    if sign not in OPERATORS:
        raise ValueError("no such sign")
    return str(OPERATORS[sign](operator.index(a), operator.index(b)))


def out_of_order(a: int, sign: str, b: int) -> str:
    raise RuntimeError("out of order")


out_of_order.__name__, out_of_order.__doc__ = calculate.__name__, calculate.__doc__


def numbers(seed: int) -> Iterator[tuple[int, int]]:
    """No pair comes twice.

    A hash picks the numbers, as the output of a random generator may change between versions.
    """
    seen = set()
    for index in count():
        bits = int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest(), "big")
        large, small = 100 + bits % 900, 12 + bits // 900 % 88
        if (large, small) not in seen:
            seen.add((large, small))
            yield large, small


def sums(
    pairs: Iterator[tuple[int, int]], stories: list[tuple[str, str]], size: int
) -> Iterator[tuple[str, int, str, int]]:
    """Each is a question, and the `a`, sign and `b` that answer it."""
    for (large, b), (sign, story) in zip(islice(pairs, size), cycle(stories)):
        a = large * b if sign == "/" else large
        yield story.format(a=a, b=b), a, sign, b


def word_problem(question: str, a: int, sign: str, b: int) -> Row:
    return {"prompt": question, "answer": calculate(a, sign, b)}


def demonstration(question: str, a: int, sign: str, b: int) -> Row:
    call = {"name": "calculate", "arguments": {"a": a, "sign": sign, "b": b}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": calculate(a, sign, b)},
        {"role": "assistant", "content": f"The answer is {calculate(a, sign, b)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def measure(model: Path, tool: str | None, folder: Path, threads: int | None) -> float:
    """Greedy accuracy. The episodes go to a folder of their own."""
    command = [sys.executable, "-m", "zerodrift", "eval", f"--model={model / 'final'}"]
    command += [f"--dataset={folder / 'held_out.jsonl'}", "--reward_funcs=numeric"]
    command += [f"--output_dir={folder / f'greedy-{model.name}-{tool}'}", "--temperature=0"]
    command += [f"--max_completion_length={RECIPE['max_completion_length']}", "--system_prompt="]
    command += [f"--threads={threads or 'none'}"]
    command += [f"--tools={__file__}:{tool}", "--max_tool_calling_iterations=1"] if tool else []
    return float(json.loads(subprocess.check_output(command))["reward"])


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def learn(output_dir: Path, seed: int, threads: int | None) -> None:
    pairs, warm, trained = numbers(seed), output_dir / "warm-start", output_dir / "grpo"
    held_out = [word_problem(*one) for one in sums(pairs, STORIES, HELD_OUT)]
    shown = sums(pairs, SHOWN_STORIES, WARM_START["max_steps"] * WARM_START["prompts_per_step"])
    rows = [demonstration(*one) for one in shown]
    SFTTrainer(
        MODEL, SFTConfig(warm, seed=seed, threads=threads, **WARM_START), train_dataset=rows
    ).train()

    problems = sums(pairs, STORIES, RECIPE["max_steps"] * RECIPE["prompts_per_step"])
    rows = [word_problem(*one) for one in problems]
    args = GRPOConfig(trained, seed=seed, threads=threads, **RECIPE)
    trainer = GRPOTrainer(warm / "final", "numeric", args, rows, held_out, tools=[calculate])
    digest = trainer.train().metrics["weights_digest"]
    del trainer  # The measurements load models of their own.

    print("step  held-out accuracy at temperature 1")
    for entry in read_rows(trained / "eval.jsonl"):
        print(f"{entry['step']:>4}  {entry['eval_reward']:>6.1%}")

    (output_dir / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    print("\ngreedy held-out accuracy", flush=True)
    for name, model, tool in (
        ("the warm start", warm, "calculate"),
        ("after GRPO", trained, "calculate"),
        ("  with the tool out of order", trained, "out_of_order"),
        ("  with no tool", trained, None),
    ):
        print(f"{name:<30}{measure(model, tool, output_dir, threads):>7.1%}", flush=True)

    drift = max(entry[DRIFT] for entry in read_rows(trained / "metrics.jsonl"))
    print(f"\nlargest drift:  {drift:g}\nweights digest: {digest}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output_dir", type=Path, default="learn-tool", help="a new folder")
    parser.add_argument("--seed", type=int, default=0, help="of the problems and the runs (0)")
    parser.add_argument("--threads", type=int, help="it changes no bit (all CPUs)")
    try:
        learn(**vars(parser.parse_args()))
    except InputError as error:
        sys.exit(f"learn_tool: {error}")


if __name__ == "__main__":
    main()
