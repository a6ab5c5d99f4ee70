"""Times zerodrift's GRPOTrainer on the benchmark's workload, with every guarantee on.

After each step it prints a JSON line and waits for a line of input; see `harness.race`.
"""

import argparse
import json
import tempfile
from typing import Any

import workload

from zerodrift import GRPOConfig, GRPOTrainer


class Turns:
    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if seconds := logs.get("step_time"):
            share = logs.get("publication/time", 0) / seconds
            workload.end_step(seconds, publication_share=share, digest=logs["weights_digest"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder from workload.make_model")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="more options, as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "max_steps": arguments.steps,
            "prompts_per_step": workload.PROMPTS_PER_STEP,
            "num_generations": workload.NUM_GENERATIONS,
            "max_completion_length": workload.NEW_TOKENS,
            "ignore_eos": True,
            "shuffle_dataset": False,
            "save_strategy": "no",
            "logging_steps": 1,
            "disable_tqdm": True,
        } | arguments.options
        prompts = arguments.steps * options["prompts_per_step"]
        GRPOTrainer(
            model=arguments.model,
            reward_funcs=workload.reward,
            args=GRPOConfig(folder, **options),
            train_dataset=workload.prompt_rows(arguments.model, prompts),
            callbacks=[Turns()],
        ).train()


if __name__ == "__main__":
    main()
