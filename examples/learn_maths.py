"""Teaches SmolLM2-135M-Instruct, by GRPO alone, to find the smallest of three numbers.

    python examples/learn_maths.py --output_dir learn-maths

It prints the held-out accuracy along the way, the accuracy before and after with room for long
answers, the drift and the digest of the final weights. docs/learning.md has the results.
"""

import argparse
import hashlib
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from zerodrift import GRPOConfig, GRPOTrainer, InputError

Row = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS_ID = 2
HELD_OUT = 200
RECIPE: dict[str, Any] = {
    "max_steps": 40,
    "prompts_per_step": 8,
    "num_generations": 8,
    "max_completion_length": 5,  # A space, two digits, a full stop and the EOS.
    "temperature": 0.7,
    "reward_weights": [1, 0.25],
    "learning_rate": 3e-5,
    "eval_on_start": True,
    "eval_steps": 5,
    "num_generations_eval": 2,
    "save_strategy": "no",
}
# Far above the training limit, so that the untrained model loses nothing by being wordy.
ROOM_TO_FINISH = 128
DRIFT = "sampling/sampling_logp_difference/max"

ONES = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve"] + [
    f"{stem}teen" for stem in ("thir", "four", "fif", "six", "seven", "eigh", "nine")
]
TENS = [f"{stem}ty" for stem in ("twen", "thir", "for", "fif", "six", "seven", "eigh", "nine")]
WORDS = dict(zip(ONES + TEENS + TENS, [*range(1, 20), *range(20, 100, 10)], strict=True))
NUMBER = re.compile(
    r"(?P<digits>(?:(?<!\w)-)?\d+(?:\.\d+)?)"
    rf"|\b(?:(?:{'|'.join(TENS)})[- ](?:{'|'.join(ONES)})|{'|'.join(WORDS)})\b"
)


def problems(seed: int) -> Iterator[Row]:
    """Each set of three numbers comes once, so no problem is a rearrangement of another.

    A hash does the shuffling, as the output of a random generator may change between versions.
    """

    def shuffled(numbers: tuple[int, ...]) -> bytes:
        return hashlib.sha256(f"{seed} {list(numbers)}".encode()).digest()

    for triple in sorted(itertools.combinations(range(10, 100), 3), key=shuffled):
        orders = list(itertools.permutations(triple))
        numbers = list(orders[int.from_bytes(shuffled(triple)[-8:], "big") % len(orders)])
        yield {"prompt": f"The smallest number in {numbers} is", "answer": min(numbers)}


def numbers_in(text: str) -> list[Fraction | int]:
    """In digits or in words, whatever surrounds them."""
    return [
        Fraction(match[0])
        if match["digits"]
        else sum(WORDS[word] for word in re.split("[- ]", match[0]))
        for match in NUMBER.finditer(text.lower())
    ]


def correct(completions: list[str], answer: list[int], **_: Any) -> list[float]:
    """The prompt stops where its answer goes, so the first number is the model's answer."""
    pairs = zip(completions, answer, strict=True)
    return [float(numbers_in(text)[:1] == [gold]) for text, gold in pairs]


def finished(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Without this reward, the model learns to answer and then to ramble on."""
    return [float(ids[-1] == EOS_ID) for ids in completion_ids]


def measure(model: str, folder: Path, name: str, temperature: float, threads: int | None) -> str:
    """Completes each held-out prompt once into `name`.jsonl, and returns a row of the table."""
    dataset, output = folder / "held_out.jsonl", folder / f"{name}.jsonl"
    command = [sys.executable, "-m", "zerodrift", "generate", f"--model={model}"]
    command += [f"--dataset={dataset}", f"--temperature={temperature}"]
    command += [f"--max_completion_length={ROOM_TO_FINISH}", f"--threads={threads or 'none'}"]
    with output.open("w") as file:
        subprocess.run(command, stdout=file, check=True)
    samples = read_rows(output)
    texts = [sample["completion"] for sample in samples]
    answers = [row["answer"] for row in read_rows(dataset)]
    counts = (
        sum(correct(texts, answers)),
        # No grader, whatever format it expects, can accept a text that lacks the right number.
        sum(gold in numbers_in(text) for text, gold in zip(texts, answers, strict=True)),
        sum(sample["finish_reason"] == "stop" for sample in samples),
    )
    return f"{name:<16}" + "".join(f"{count / len(samples):>11.1%}" for count in counts)


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def learn(output_dir: Path, seed: int, threads: int | None) -> None:
    count = HELD_OUT + RECIPE["max_steps"] * RECIPE["prompts_per_step"]
    rows = list(itertools.islice(problems(seed), count))
    held_out, training = rows[:HELD_OUT], rows[HELD_OUT:]
    args = GRPOConfig(output_dir, seed=seed, threads=threads, **RECIPE)
    trainer = GRPOTrainer(MODEL, [correct, finished], args, training, held_out)
    digest = trainer.train().metrics["weights_digest"]
    del trainer  # The measurements load models of their own.

    print(f"step  held-out accuracy at temperature {RECIPE['temperature']}")
    for entry in read_rows(output_dir / "eval.jsonl"):
        print(f"{entry['step']:>4}  {entry['eval_rewards/correct/mean']:>6.1%}")

    (output_dir / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    print(f"\n{'':<16}{'correct':>11}{'mentioned':>11}{'finished':>11}", flush=True)
    for decoding, temperature in (("greedy", 0), ("sampled", RECIPE["temperature"])):
        for stage, model in (("before", MODEL), ("after", str(output_dir / "final"))):
            name = f"{decoding}-{stage}"
            print(measure(model, output_dir, name, temperature, threads), flush=True)

    drift = max(entry[DRIFT] for entry in read_rows(output_dir / "metrics.jsonl"))
    print(f"\nlargest drift:  {drift:g}\nweights digest: {digest}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output_dir", type=Path, default="learn-maths", help="a new folder")
    parser.add_argument("--seed", type=int, default=0, help="of the problems and the run (0)")
    parser.add_argument("--threads", type=int, help="it changes no bit (all CPUs)")
    try:
        learn(**vars(parser.parse_args()))
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
