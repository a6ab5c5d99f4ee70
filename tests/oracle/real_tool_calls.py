"""Takes one LoRA step with a tool on a released model, and prints its episodes and their drift.

PYTHONPATH=python ~/.cache/zerodrift/oracle/bin/python tests/oracle/real_tool_calls.py [MODEL]

It fails unless the tool ran, the drift was zero and the step had a gradient.
"""

import argparse
import json
import tempfile
from pathlib import Path

from zerodrift import GRPOConfig, GRPOTrainer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DRIFT = "sampling/sampling_logp_difference/max"
TOOL_METRICS = ("tools/call_frequency", "tools/failure_frequency")
STOCK = {"bolts": 4172, "hinges": 389}
ROWS = [
    {"prompt": [{"role": "user", "content": f"How many {item} are in stock?"}], "item": item}
    for item in STOCK
]


def count_stock(item: str) -> int:
    """Returns how many of an item are in stock.

    Args:
        item: The item's name.
    """
    return STOCK[item]


def reports_the_count(completions, item, **_):
    """Only the tool knows the count."""
    replies = [messages[-1]["content"].replace(",", "") for messages in completions]
    return [float(str(STOCK[name]) in reply) for name, reply in zip(item, replies, strict=True)]


def one_step(model, threads):
    """The step's metrics, and its lines of rollouts.jsonl."""
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            max_steps=1,
            prompts_per_step=len(ROWS),
            num_generations=4,
            max_completion_length=96,
            dtype="bfloat16",
            max_memory="8GiB",
            save_strategy="no",
            threads=threads,
        )
        GRPOTrainer(
            model, reports_the_count, args, ROWS, tools=[count_stock], peft_config={"r": 8}
        ).train()
        logs = [(Path(folder) / name).read_text() for name in ("metrics.jsonl", "rollouts.jsonl")]
    (metrics,), episodes = ([json.loads(line) for line in log.splitlines()] for log in logs)
    return metrics, episodes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE, help="a hub id or a folder")
    parser.add_argument("--threads", type=int, default=1)
    metrics, episodes = one_step(**vars(parser.parse_args()))
    for episode in episodes:
        print(f"reward {episode['reward']}")
        for message in episode["prompt"] + episode["messages"]:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            print(f"  {message['role']}: {message['content'] or json.dumps(calls)}")
    for name in (DRIFT, "parity/tokens_checked", *TOOL_METRICS, "grad_norm", "weights_digest"):
        print(name, metrics[name])
    assert metrics["tools/call_frequency"] > 0 and metrics["tools/failure_frequency"] < 1
    assert metrics[DRIFT] == 0 and metrics["grad_norm"] > 0
