"""Times a trainer of zerodrift's on the benchmark's workload, with every guarantee on.

After each step it prints a JSON line and waits for a line of input; see `harness.race`.
"""

import argparse
import json
import tempfile
from typing import Any

import agent_workload
import workload

import zerodrift
from zerodrift import GRPOConfig, GRPOTrainer


class Turns:
    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if seconds := logs.get("step_time"):
            share = logs.get("publication/time", 0) / seconds
            workload.end_step(seconds, publication_share=share, digest=logs["weights_digest"])


def grpo_trainer(model: str, options: dict[str, Any]) -> GRPOTrainer:
    options = {
        "prompts_per_step": workload.PROMPTS_PER_STEP,
        "num_generations": workload.NUM_GENERATIONS,
        "max_completion_length": workload.NEW_TOKENS,
        "ignore_eos": True,
        "shuffle_dataset": False,
    } | options
    hooks = {"loss_func": options.pop("loss_func")} if "loss_func" in options else {}
    rows = workload.prompt_rows(model, options["max_steps"] * options["prompts_per_step"])
    return GRPOTrainer(model, workload.reward, GRPOConfig(**options), rows, **hooks)


def agent_trainer(model: str, options: dict[str, Any]) -> GRPOTrainer:
    options = {
        "prompts_per_step": workload.PROMPTS_PER_STEP,
        "num_generations": workload.NUM_GENERATIONS,
        "shuffle_dataset": False,
        "max_observation_length": 0,
        **agent_workload.options(),
    } | options
    rows = agent_workload.prompt_rows(options["max_steps"] * options["prompts_per_step"])
    args, factory = GRPOConfig(**options), agent_workload.Library
    return GRPOTrainer(model, agent_workload.reward, args, rows, environment_factory=factory)


def sft_trainer(model: str, options: dict[str, Any]) -> "zerodrift.SFTTrainer":
    """The class is looked up late, since a baseline that runs this file may not have it."""
    options = {
        "prompts_per_step": len(workload.ROW_TOKENS),
        "train_sampling_strategy": "sequential",
        "router_aux_loss_coef": 0.0,
    } | options
    rows = workload.supervised_rows(model, options["max_steps"])
    return zerodrift.SFTTrainer(model, zerodrift.SFTConfig(**options), train_dataset=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder from workload.make_model")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="more options, as JSON")
    parser.add_argument("--sft", action="store_true", help="a supervised step, and not GRPO's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "output_dir": folder,
            "max_steps": arguments.steps,
            "save_strategy": "no",
            "logging_steps": 1,
            "disable_tqdm": True,
        } | arguments.options
        make = agent_trainer if agent_workload.is_agent(arguments.model) else grpo_trainer
        trainer = (sft_trainer if arguments.sft else make)(arguments.model, options)
        trainer.add_callback(Turns())
        trainer.train()


if __name__ == "__main__":
    main()
