"""What the trainers have in common: all but what they learn from."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from zerodrift import _engine
from zerodrift.config import TrainingConfig, frozen_copy, given_options, settings_of
from zerodrift.errors import InputError
from zerodrift.hub import check_push, push_checkpoint, push_folder
from zerodrift.options import Method, Settings, apply_peft_config, apply_quantization_config
from zerodrift.status import Display, displaying, phase
from zerodrift.terminal import notice, occupy_closed_descriptors
from zerodrift.training.best import STATE_FIELDS, BestModel
from zerodrift.training.cadence import Cadence
from zerodrift.training.callbacks import Callbacks
from zerodrift.training.evaluations import Evaluations, measure
from zerodrift.training.generation import generate
from zerodrift.training.inputs import Inputs
from zerodrift.training.launchers import refuse_torch_launchers
from zerodrift.training.progress import show_evaluation
from zerodrift.training.ranks import delay_tracebacks, is_first_rank, together
from zerodrift.training.refusals import check_assignment, refuse_arguments, refuse_overrides
from zerodrift.training.session import Run, Session
from zerodrift.training.sinks import choose_sinks
from zerodrift.training.state import TrainerState, TrainOutput
from zerodrift.training.trl_members import TrlMembers

StrPath = str | os.PathLike[str]
Config = TypeVar("Config", bound=TrainingConfig)


class BaseTrainer(TrlMembers, Generic[Config]):
    def __init__(
        self,
        method: Method,
        open_inputs: Callable[[Settings], Inputs[Any]],
        *,
        args: object,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: Sequence[object] | None,
        peft_config: Any,
        quantization_config: Any,
        unsupported: Mapping[str, Any],
    ) -> None:
        delay_tracebacks()
        occupy_closed_descriptors()
        refuse_torch_launchers()
        refuse_overrides(type(self), method)
        refuse_arguments(unsupported, method)
        if train_dataset is None and method == "sft":
            raise InputError("train_dataset is required")
        self._configure(args, method, peft_config, quantization_config)
        settings = self._settings
        if eval_dataset is None and (
            settings["eval_strategy"] != "no" or settings["eval_on_start"]
        ):
            raise InputError(
                "evaluation during training is asked for, but there is no eval_dataset"
            )
        if settings["push_to_hub"] and is_first_rank():
            check_push(self.hub_model_id, **self._hub_access())
        for text in settings.notices:
            notice(text)

        self._processing_class = processing_class
        self._state = TrainerState()
        self._session: Session | None = None
        self._base_url: str | None = None
        self._awaits_fork = settings["fork_from"] is not None
        listeners = Callbacks(self._args, self._state, processing_class)
        for callback in callbacks or ():
            listeners.add(callback)
        with self._displaying() as display:
            self._inputs = inputs = open_inputs(settings)
            eval_tasks = {} if eval_dataset is None else inputs.eval_tasks(eval_dataset, settings)
            inputs.warn_of_overlap(eval_tasks)
            best = BestModel(settings, self._state, self._folder)
            best.check_metric(eval_tasks, inputs.figures)
            options = inputs.engine_options(self._folder)
            summary = inputs.summary(options)
            # In a pipe it waits for the run to start, or to be slow, so that a refusal is one line.
            display.before_line = summary.show
            if display.is_live:
                summary.show()
            engine = inputs.load_engine(options)
            inputs.check_held_out_fits(engine, eval_tasks)
        self._state.max_steps = engine.total_steps
        self._run = Run(
            engine=engine,
            args=self._args,
            inputs=inputs,
            eval_tasks=eval_tasks,
            cadence=Cadence(settings, engine.total_steps, inputs.epoch_steps),
            state=self._state,
            callbacks=listeners,
            evaluations=Evaluations(),
            best=best,
            folder=self._folder,
            summary=summary,
            publish=self._push_checkpoint,
        )
        if is_first_rank():
            listeners.fire("on_init_end")

    def _configure(
        self, args: object, method: Method, peft_config: Any, quantization_config: Any
    ) -> None:
        self._given_args = args
        self._args = frozen_copy(args, method)
        self._own_options = given_options(self._args)
        asked = Settings(vars(self._args), method)
        if peft_config is not None:
            apply_peft_config(peft_config, asked)
        if quantization_config is not None:
            apply_quantization_config(quantization_config, asked)
        self._settings = settings_of(self._args)
        self._settings.notices += asked.notices
        _engine.check_options(self._settings.engine_options())
        choose_sinks(self._args.report_to)
        # Absolute, as a reward may change the working directory.
        self._folder = Path(self._args.output_dir).absolute()

    def __setattr__(self, name: str, value: Any) -> None:
        check_assignment(name)
        super().__setattr__(name, value)

    @property
    def args(self) -> Config:
        """The options in force, which can no longer change."""
        return cast(Config, self._args)

    @property
    def state(self) -> TrainerState:
        """`global_step`, `max_steps`, `epoch`, `log_history` and the `best_` fields."""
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
        SIGINT stops the run and raises `KeyboardInterrupt`; SIGTERM and SIGHUP, `SystemExit`.
        """
        if self._session is not None:
            raise InputError("train() is already running")
        given_now = given_options(frozen_copy(self._given_args, self._settings.method))
        if changed := _differences(given_now, self._own_options):
            notice(f"changed after this trainer was built, and so not used: {', '.join(changed)}")
        resume = resume_from_checkpoint
        if resume is None:
            resume = self._args.resume_from_checkpoint or False
        source = resume if isinstance(resume, bool) else _expanded(resume)

        def lead() -> dict[str, Any]:
            fields = self._train(source)._asdict()
            return fields | {"state": {name: getattr(self._state, name) for name in STATE_FIELDS}}

        self._awaits_fork = False
        fields = together(self._run.engine, "train", lead)
        vars(self._state).update(fields.pop("state"))
        output = TrainOutput(**fields)
        self._state.global_step = output.global_step
        return output

    def _train(self, resume: bool | str) -> TrainOutput:
        self._session = Session(self._run, self.evaluate, resume)
        try:
            with self._serving() as self._base_url:
                output = self._session.train()
        finally:
            self._session = self._base_url = None
        if self._args.push_to_hub and not output.metrics["stopped"]:
            self._push(self._folder / "final")
        return output

    def _serving(self) -> AbstractContextManager[str | None]:
        if self._settings["serve_port"] is None:
            return nullcontext()
        from zerodrift.serving.live import serving

        inputs = self._inputs
        return serving(inputs.model_name, self._run.engine.policy, inputs.model, self._settings)

    @property
    def base_url(self) -> str | None:
        """Where `serve_port` serves the live policy, during `train` and on the first rank."""
        return self._base_url

    def generate(self, prompts: Any, **sampling: Any) -> list[dict[str, Any]]:
        """Samples the live policy, from any thread, and changes nothing about training.

        A prompt is text, a conversation or token ids. `sampling` holds options such as `seed`,
        `temperature` and `num_generations`, which here defaults to 1. Each completion's record
        has the fields of `zerodrift generate`, and `policy_version`.
        """
        self._require_weights("generate")
        engine, model = self._run.engine, self._inputs.model
        return generate(engine.policy, model, self._settings, prompts, sampling)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, Any]:
        """Measures the current weights on held-out rows. It changes nothing about training."""
        self._require_weights("evaluate")
        return together(self._run.engine, "evaluate", lambda: self._measure(eval_dataset))

    def _measure(self, eval_dataset: Any) -> dict[str, Any]:
        own = eval_dataset is None
        tasks = self._run.eval_tasks
        if not own:  # The options that choose a part are about the trainer's own source.
            values = self._settings.values | {"eval_split": None, "eval_config": None}
            whole = Settings(values, self._settings.method)
            tasks = self._inputs.eval_tasks(eval_dataset, whole)
        if not tasks:
            raise InputError("there is no eval_dataset; pass one to the trainer or to evaluate()")
        # Once the best model is loaded, the weights are no longer those of the last step.
        kept = self._run.evaluations if own and not self._run.best.is_loaded else None
        with self._displaying():
            metrics = measure(self._inputs, self._run.engine.policy, tasks, self._state, kept)
        entry = {"step": self._state.global_step, **metrics}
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
        self._require_weights("save_model")
        folder = str(self._folder) if output_dir is None else _expanded(output_dir)
        with self._displaying():
            self._run.engine.policy.save(folder, self._args.save_dtype, merge)
        if merge:
            self._inputs.model.note_what_merging_loses()

    def push_to_hub(self, **model_card: Any) -> str:
        """Uploads the current model to `hub_model_id`, and returns the repository's address.

        The keywords of `create_model_card` make a card to go with it.
        """
        if "token" in model_card or "revision" in model_card:
            raise InputError("push_to_hub() goes to the main branch, with the option hub_token")
        card = {
            k: model_card.pop(k) for k in ("model_name", "dataset_name", "tags") if k in model_card
        }
        if model_card:
            notice(f"push_to_hub() has no use for {', '.join(model_card)}")
        if card:
            self.create_model_card(**card)
        pushed = together(self._run.engine, "push_to_hub", lambda: {"address": self._upload()})
        return str(pushed["address"])

    def _upload(self) -> str:
        # Beside the run, where there is room for a model; it stays there if the upload fails.
        self._folder.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="upload-", dir=self._folder))
        self.save_model(folder)
        if self._card is not None:
            shutil.copy(self._card, folder / "README.md")
        address = self._push(folder)
        shutil.rmtree(folder)
        return address

    def apply_weight_update(
        self, version: int, callback: Callable[[_engine.Weights], None]
    ) -> None:
        """Lets `callback` edit the weights, as NumPy arrays by name, and publishes the result.

        `version` must be above the live one. If the callback raises, nothing has changed.
        """
        self._require_weights("apply_weight_update")
        self._run.engine.policy.apply_weight_update(version, callback)

    def _require_weights(self, method: str) -> None:
        if self._awaits_fork:
            raise InputError(
                f"{method}() would see `model`, as fork_from is loaded only by train(). Use "
                "eval_on_start, or a callback's on_train_begin."
            )

    def _displaying(self) -> AbstractContextManager[Display]:
        return displaying(quiet=bool(self._args.disable_tqdm))

    def _hub_access(self) -> dict[str, Any]:
        return {"private": self._args.hub_private_repo, "token": self._args.hub_token}

    def _push_checkpoint(self, folder: Path) -> None:
        if self._args.push_to_hub:
            with phase(f"uploading {folder.name}"):
                push_checkpoint(
                    folder, self.hub_model_id, self._args.hub_strategy, **self._hub_access()
                )

    def _push(self, folder: Path) -> str:
        with self._displaying(), phase(f"uploading to {self.hub_model_id}"):
            address = push_folder(folder, self.hub_model_id, **self._hub_access())
        notice(f"the model is at {address}")
        return address


def _expanded(path: StrPath) -> str:
    return str(Path(path).expanduser())


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]
