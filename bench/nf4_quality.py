"""What `quantize_base nf4` costs a model, on the worked answers of GSM8K."""

import argparse
import itertools
import json
from pathlib import Path

import harness
import numpy as np

from zerodrift.model import Model
from zerodrift.options import resolve


def answer_logprobs(name: str, rows: list[dict[str, str]], quantize_base: str) -> np.ndarray:
    model = Model.find(name, resolve({"dtype": "bfloat16", "quantize_base": quantize_base}))
    tokenizer = model.require_tokenizer()
    prompts = tokenizer.encode_prompts([[{"role": "user", "content": r["question"]}] for r in rows])
    answers = (tokenizer.encode_completion(row["answer"]) for row in rows)
    return np.concatenate(model.load_policy().score(list(zip(prompts, answers, strict=True)), {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rows", type=int, default=40)
    arguments = parser.parse_args()
    with arguments.dataset.open() as file:
        rows = list(map(json.loads, itertools.islice(file, arguments.rows)))

    scores = {kind: answer_logprobs(arguments.model, rows, kind) for kind in ("none", "nf4")}
    harness.table(["quantize_base", "Tokens", "Loss", "Perplexity", "Mean change of a log-prob"])
    for kind, logprobs in scores.items():
        loss, change = -logprobs.mean(), np.abs(logprobs - scores["none"]).mean()
        harness.row(kind, str(logprobs.size), f"{loss:.4f}", f"{np.exp(loss):.3f}", f"{change:.3f}")


if __name__ == "__main__":
    main()
