"""`train` and `sft`."""

from pathlib import Path
from typing import Any

from zerodrift.cli.commands import HOOKS, TOOLS, Request
from zerodrift.cli.inference import with_mixture
from zerodrift.config import GRPOConfig, SFTConfig, TrainingConfig
from zerodrift.sft_trainer import SFTTrainer
from zerodrift.terminal import json_line, unfailing_output
from zerodrift.trainer import GRPOTrainer
from zerodrift.training.ranks import is_first_rank


def train(request: Request) -> None:
    args = GRPOConfig(**request.options)
    request = with_mixture(request)
    model = request.require("model")
    rewards, rows = request.reward_funcs(), request.require_unless_environment("dataset")
    functions = {name: request.arguments.get(name) for name in (*TOOLS, "agent", *HOOKS)}
    held_out = _eval_dataset(request, args)
    _run(GRPOTrainer(model, rewards, args, rows, held_out, **functions), held_out)


def sft(request: Request) -> None:
    args = SFTConfig(**request.options)
    request = with_mixture(request)
    held_out = _eval_dataset(request, args)
    trainer = SFTTrainer(
        request.require("model"),
        args,
        train_dataset=request.require("dataset"),
        eval_dataset=held_out,
        formatting_func=request.arguments.get("formatting_func"),
    )
    _run(trainer, held_out)


def _eval_dataset(request: Request, args: TrainingConfig) -> Any:
    """As in TRL, evaluation takes the held-out split of a dataset that can have one."""
    given, source = request.arguments.get("eval_dataset"), request.arguments.get("dataset")
    has_splits = isinstance(source, str) and not Path(source).expanduser().is_file()
    evaluates = args.eval_strategy != "no" and has_splits
    if given is None and (args.eval_split is not None or evaluates):
        return request.require("dataset")
    return given


def _run(trainer: GRPOTrainer | SFTTrainer, eval_dataset: Any) -> None:
    metrics = trainer.train().metrics
    if eval_dataset is not None and trainer.args.eval_strategy == "no" and not metrics["stopped"]:
        metrics |= trainer.evaluate()
    if is_first_rank():
        with unfailing_output():  # The run is done and saved, whoever is left to read this.
            print(json_line(metrics), flush=True)
