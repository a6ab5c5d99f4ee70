"""`GRPOTrainer`: a model, a dataset and rewards, handed to the engine's training loop."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zerodrift import _engine
from zerodrift.config import GRPOConfig
from zerodrift.data import holds_several
from zerodrift.errors import InputError
from zerodrift.evaluation import evaluate
from zerodrift.hub import check_repo_id, name_base_by_hub_id, push_folder
from zerodrift.model import Model
from zerodrift.options import Settings, apply_peft_config, resolve
from zerodrift.task import Task, path_of, read_dataset, read_held_out
from zerodrift.terminal import notice
from zerodrift.text import tokenizer_folder
from zerodrift.training.cadence import Cadence, steps_per_epoch
from zerodrift.training.callbacks import Callbacks
from zerodrift.training.history import Evaluations
from zerodrift.training.launchers import refuse_torch_launchers
from zerodrift.training.progress import show_evaluation
from zerodrift.training.ranks import delay_tracebacks, is_first_rank, shared_errors, together
from zerodrift.training.session import Run, Session
from zerodrift.training.sinks import choose_sinks
from zerodrift.training.state import TrainerState, TrainOutput

Reward = str | Callable[..., Any]
StrPath = str | os.PathLike[str]

_UNSUPPORTED_ARGUMENTS = {
    "quantization_config": "Quantised models are not trained.",
    "reward_processing_classes": "Call a reward model from inside a reward function.",
    "optimizers": "The optimizer is AdamW; set it up through GRPOConfig.",
    "tools": "Training is single-turn, with no tools.",
    "environment_factory": "Training is single-turn, with no tools.",
    "rollout_func": "The engine samples, since the learner must match it bit for bit.",
    "tokenizer": "Pass it as processing_class.",
}


class _FixedConfig(GRPOConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        raise InputError(f"{name} cannot change once the trainer is built; set it before")


class GRPOTrainer:
    """Trains `model`, a hub id or a folder, to raise the rewards of its completions.

    A reward is a function, the name of a built-in one, or `"file.py:function"`. A dataset is a list
    of dicts, a `datasets.Dataset`, a path or a hub id; `eval_dataset` may be a dict of those.
    `processing_class` replaces the model's own tokenizer. `peft_config`, a `LoraConfig` or a dict
    of its fields, sets the `lora_*` options.
    """

    def __init__(
        self,
        model: StrPath,
        reward_funcs: Reward | Sequence[Reward],
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[object] | None = None,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        delay_tracebacks()
        refuse_torch_launchers()
        _refuse_arguments(unsupported)
        if train_dataset is None:
            raise InputError("train_dataset is required")
        self._given_args = GRPOConfig() if args is None else args
        self._args = _fix(self._given_args)
        self._own_args = dict(vars(self._args))
        if peft_config is not None:
            apply_peft_config(peft_config, Settings(vars(self._args)))
        self._settings = settings = resolve(vars(self._args))
        _engine.check_options(settings.engine_options())
        choose_sinks(self._args.report_to)
        if eval_dataset is None and (
            settings["eval_strategy"] != "no" or settings["eval_on_start"]
        ):
            raise InputError(
                "evaluation during training is asked for, but there is no eval_dataset"
            )
        if settings["push_to_hub"]:
            check_repo_id(self._repository())
        for text in settings.notices:
            notice(text)

        self._processing_class = processing_class
        self._state = TrainerState()
        hooks = Callbacks(self._args, self._state, processing_class)
        for callback in callbacks or ():
            hooks.add(callback)

        # The data comes first: a fault in it should not wait for a download.
        dataset = read_dataset(train_dataset, settings)
        own_tokenizer = None
        if processing_class is not None:
            scratch = tempfile.mkdtemp(prefix="zerodrift-")
            weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
            own_tokenizer = tokenizer_folder(processing_class, Path(scratch))
        found = Model.find(model, settings, tokenizer_folder=own_tokenizer)
        self._model = found.for_prompts(dataset, settings)
        self._reward_funcs = reward_funcs
        task = Task(dataset, reward_funcs, self._model, settings)
        self._source = path_of(train_dataset)
        eval_tasks = {} if eval_dataset is None else self._eval_tasks(eval_dataset, settings)
        for prefix, held_out in eval_tasks.items():
            if held_out.dataset.digest == dataset.digest:
                notice(f"the {prefix} dataset has the very rows that are trained on")

        epoch_steps = steps_per_epoch(settings, len(task.usable_rows))
        options = dict(self._model.options)
        if settings["save_strategy"] != "steps":
            options["save_steps"] = epoch_steps if settings["save_strategy"] == "epoch" else 0
        with shared_errors():
            engine = _engine.Trainer(
                str(self._model.folder),
                options,
                task.prompts,
                task.digest(),
                str(own_tokenizer or ""),
                task.description() | ({"dataset": self._source} if self._source else {}),
            )
        self._state.max_steps = engine.total_steps
        cadence = Cadence(settings, engine.total_steps, epoch_steps)
        self._run = Run(
            engine, self._args, task, eval_tasks, cadence, self._state, hooks, Evaluations()
        )
        self._session: Session | None = None
        if is_first_rank():
            hooks.fire("on_init_end")

    @property
    def args(self) -> GRPOConfig:
        """The options in force, which can no longer change."""
        return self._args

    @property
    def state(self) -> TrainerState:
        """`global_step`, `max_steps`, `epoch` and `log_history`."""
        return self._state

    @property
    def processing_class(self) -> Any:
        """What was passed under that name, or None."""
        return self._processing_class

    def add_callback(self, callback: object) -> None:
        self._run.callbacks.add(callback)

    def train(self, resume_from_checkpoint: bool | StrPath | None = None) -> TrainOutput:
        """Runs to the last step and writes `final/`, or stops early and leaves a checkpoint.

        `resume_from_checkpoint` is a checkpoint's folder, or True for the newest in `output_dir`.
        SIGINT and SIGTERM stop the run, and then raise `KeyboardInterrupt` and `SystemExit`.
        """
        if self._session is not None:
            raise InputError("train() is already running")
        if changed := _differences(vars(self._given_args), self._own_args):
            notice(f"changed after this trainer was built, and so not used: {', '.join(changed)}")
        resume = resume_from_checkpoint
        if resume is None:
            resume = self._args.resume_from_checkpoint or False
        source = resume if isinstance(resume, bool) else _expanded(resume)
        fields = together(self._run.engine, "train", lambda: self._train(source)._asdict())
        output = TrainOutput(**fields)
        self._state.global_step = output.global_step
        return output

    def _train(self, resume: bool | str) -> TrainOutput:
        self._session = Session(self._run, self.evaluate, resume)
        try:
            output = self._session.train()
        finally:
            self._session = None
        if self._args.push_to_hub and not output.metrics["stopped"]:
            self._push(Path(self._args.output_dir) / "final")
        return output

    def evaluate(self, eval_dataset: Any = None) -> dict[str, Any]:
        """Mean reward and pass@k of the current weights. It changes nothing about training."""
        return together(self._run.engine, "evaluate", lambda: self._evaluate(eval_dataset))

    def _evaluate(self, eval_dataset: Any) -> dict[str, Any]:
        own = eval_dataset is None
        tasks = self._run.eval_tasks
        if not own:  # The options that choose a part are about the trainer's own source.
            whole = Settings(self._settings.values | {"eval_split": None, "eval_config": None})
            tasks = self._eval_tasks(eval_dataset, whole)
        if not tasks:
            raise InputError("there is no eval_dataset; pass one to the trainer or to evaluate()")
        group_size = self._args.num_generations_eval or self._args.num_generations
        options = {**self._model.options, "num_generations": group_size}
        metrics = {
            f"{prefix}_{name}": value
            for prefix, task in tasks.items()
            for name, value in evaluate(self._run.engine.policy, task, options, self._state).items()
        }
        entry = {"step": self._state.global_step, **metrics}
        if own:
            self._run.evaluations.record(entry)
        if self._session is not None and self._session.journal is not None:
            self._session.journal.log_evaluation(entry)
        else:
            show_evaluation(entry)
            self._state.log_history.append(entry)
        self._run.callbacks.fire("on_log", logs=entry)
        self._run.callbacks.fire("on_evaluate", metrics=metrics)
        return metrics

    def save_model(self, output_dir: StrPath | None = None, *, merge: bool = False) -> None:
        """Writes the current weights, in `save_dtype`, with the config and the tokenizer.

        Adapters are written alone, as PEFT reads them, or with `merge` added into their base.
        """
        folder = self._args.output_dir if output_dir is None else _expanded(output_dir)
        self._run.engine.policy.save(folder, self._args.save_dtype, merge)

    def push_to_hub(self, **model_card: Any) -> str:
        """Uploads the current model to `hub_model_id`, and returns the repository's address."""
        if "token" in model_card or "revision" in model_card:
            raise InputError("push_to_hub() goes to the main branch, with the option hub_token")
        if model_card:
            notice(f"only the model is uploaded, so these are not used: {', '.join(model_card)}")
        pushed = together(self._run.engine, "push_to_hub", lambda: {"address": self._upload()})
        return str(pushed["address"])

    def _upload(self) -> str:
        # Beside the run, where there is room for a model; it stays there if the upload fails.
        Path(self._args.output_dir).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="upload-", dir=self._args.output_dir))
        self.save_model(folder)
        address = self._push(folder)
        shutil.rmtree(folder)
        return address

    def apply_weight_update(
        self, version: int, callback: Callable[[_engine.Weights], None]
    ) -> None:
        """Lets `callback` edit the weights, as NumPy arrays by name, and publishes the result.

        `version` must be above the live one. If the callback raises, nothing has changed.
        """
        self._run.engine.policy.apply_weight_update(version, callback)

    def _eval_tasks(self, source: Any, settings: Settings) -> dict[str, Task]:
        """By the prefix of their metrics."""
        sources = {"eval": source}
        if holds_several(source) and settings["eval_split"] is None:
            sources = {f"eval_{name}": dataset for name, dataset in source.items()}
        return {
            prefix: Task(
                read_held_out(one, settings, self._source),
                self._reward_funcs,
                self._model,
                settings,
            )
            for prefix, one in sources.items()
        }

    def _repository(self) -> str:
        return self._args.hub_model_id or Path(self._args.output_dir).resolve().name

    def _push(self, folder: Path) -> str:
        args = self._args
        name_base_by_hub_id(folder)
        address = push_folder(
            folder, self._repository(), private=args.hub_private_repo, token=args.hub_token
        )
        notice(f"the model is at {address}")
        return address


def _expanded(path: StrPath) -> str:
    return str(Path(path).expanduser())


def _refuse_arguments(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNSUPPORTED_ARGUMENTS:
            raise InputError(f"GRPOTrainer takes no argument {name}; options go in GRPOConfig")
        if value not in (None, (None, None), []):
            raise InputError(f"{name} is not supported. {_UNSUPPORTED_ARGUMENTS[name]}")


def _fix(args: object) -> GRPOConfig:
    if not isinstance(args, GRPOConfig):
        kind = type(args)
        raise InputError(
            f"args must be zerodrift's GRPOConfig, not {kind.__module__}.{kind.__name__}"
        )
    fixed = _FixedConfig()
    vars(fixed).update(
        (name, copy.copy(value) if isinstance(value, list | dict) else value)
        for name, value in vars(args).items()
    )
    return fixed


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]
