"""Loads a released model and takes a first LoRA step on GSM8K, in BF16.

It prints a JSON line and waits for a line of input before the step, and prints another after it.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import workload

from zerodrift import GRPOConfig, GRPOTrainer, _engine
from zerodrift.hub import resolve_model

LORA_RANK = 16


def report(**figures: Any) -> None:
    print(json.dumps(figures), file=sys.__stdout__, flush=True)


class Turn:
    def __init__(self, config: dict[str, Any], loading: float) -> None:
        self.config, self.loading = config, loading

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        report(loading=self.loading, engine=_engine.__file__)
        sys.stdin.readline()

    def on_log(self, args: GRPOConfig, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "step_time" in logs:
            report(
                digest=logs["weights_digest"], flop=step_flop(self.config, args, logs["num_tokens"])
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder or a hub id")
    parser.add_argument("--dataset", required=True, help="GSM8K, as a file or a hub id")
    parser.add_argument("--options", type=json.loads, default={}, help="more options, as JSON")
    arguments = parser.parse_args()
    model = resolve_model(arguments.model)

    start = time.perf_counter()
    _engine.Policy(str(model), {"dtype": "bfloat16", "threads": arguments.options.get("threads")})
    loading = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            max_steps=1,
            dtype="bfloat16",
            lora_r=LORA_RANK,
            ignore_eos=True,
            shuffle_dataset=False,
            prompt_column="question",
            dataset_config=None if Path(arguments.dataset).exists() else "main",
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            **arguments.options,
        )
        turn = Turn(json.loads((model / "config.json").read_text()), loading)
        GRPOTrainer(model, workload.reward, args, arguments.dataset, callbacks=[turn]).train()


def step_flop(config: dict, args: GRPOConfig, tokens: int) -> float:
    """The products that the step needs, with each prompt once and nothing computed again."""
    completions, length = args.prompts_per_step * args.num_generations, args.max_completion_length
    prompt = tokens / completions - length
    hidden, width = config["hidden_size"], config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    active = config.get("num_experts_per_tok", 1)
    weights = 2 * hidden * (hidden + keys) + 3 * active * hidden * width
    weights += hidden * config.get("num_local_experts", 0)
    adapters = LORA_RANK * (6 * hidden + 2 * keys + active * 3 * width)
    adapters += LORA_RANK * hidden * (2 * active if "num_local_experts" in config else 3)
    rows = args.prompts_per_step * prompt + completions * (length - 1)
    pairs = args.prompts_per_step * prompt**2 / 2 + completions * length * (prompt + length / 2)
    # Sampling, the learner's forward pass, and the gradient of the input. An adapter has one more
    # pass for its own gradient, and attention two products forward and four back.
    layer = rows * (3 * weights + 4 * adapters) + 8 * pairs * hidden
    head = 3 * completions * length * hidden * config["vocab_size"]
    return float(2 * (config["num_hidden_layers"] * layer + head))


if __name__ == "__main__":
    main()
