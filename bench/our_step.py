"""Times zerodrift's GRPOTrainer on the benchmark's workload, with every guarantee on.

Prints one JSON line: `step_seconds` (one value per step, the first of which includes warm-up),
`publication_share`, `peak_bytes` and `weights_digest`. Under mpirun, the first rank prints it.
"""

import argparse
import json
import tempfile

import workload

from zerodrift import GRPOConfig, GRPOTrainer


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
        trainer = GRPOTrainer(
            model=arguments.model,
            reward_funcs=workload.reward,
            args=GRPOConfig(folder, **options),
            train_dataset=workload.prompt_rows(arguments.model, prompts),
        )
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "step_time" in entry]
    if steps:
        result = {
            "step_seconds": [step["step_time"] for step in steps],
            "publication_share": steps[-1].get("publication/time", 0) / steps[-1]["step_time"],
            "peak_bytes": workload.peak_bytes(),
            "weights_digest": steps[-1]["weights_digest"],
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
