"""One call of `train`: what Python does each time that the engine's loop calls back.

The `_on_*` methods run on the engine's threads. Only the user's own code is relayed to the main
thread, so a reward in progress there holds up no step unless a callback or an evaluation is due.
"""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zerodrift import _engine
from zerodrift.config import TrainingConfig
from zerodrift.errors import RunError
from zerodrift.relay import Relay
from zerodrift.rewards.diagnosis import constant_rewards
from zerodrift.scoring import score_with_answers
from zerodrift.status import displaying, phase
from zerodrift.terminal import notice, unfailing_output
from zerodrift.training.best import BestModel
from zerodrift.training.cadence import Cadence
from zerodrift.training.callbacks import Callbacks
from zerodrift.training.evaluations import COUNTS_FOR_BEST, Evaluations
from zerodrift.training.grpo_inputs import GrpoInputs
from zerodrift.training.history import Entry
from zerodrift.training.inputs import Inputs
from zerodrift.training.journal import Journal
from zerodrift.training.signals import handling_stop_signals
from zerodrift.training.state import TrainerState, TrainOutput
from zerodrift.training.summary import Summary


@dataclasses.dataclass
class Run:
    """What outlives a session."""

    engine: _engine.Trainer
    args: TrainingConfig
    inputs: Inputs[Any]
    eval_tasks: Mapping[str, Any]
    cadence: Cadence
    state: TrainerState
    callbacks: Callbacks
    evaluations: Evaluations
    best: BestModel
    folder: Path  # `output_dir`, absolute, as a reward may change the working directory
    summary: Summary
    publish: Callable[[Path], None]  # is given each checkpoint


class Session:
    def __init__(self, run: Run, evaluate: Callable[[], Entry], resume: bool | str) -> None:
        self.journal: Journal | None = None
        self._run = run
        self._evaluate = evaluate
        self._resume = resume
        self._relay = Relay()
        self._signal: signal.Signals | None = None
        self._checkpoint: str | None = None
        self._first_step = 0
        self._named_as_constant: set[str] = set()
        self._tasks = (run.inputs.task, *run.eval_tasks.values())

    def train(self) -> TrainOutput:
        with unfailing_output(), displaying(quiet=bool(self._run.args.disable_tqdm)) as display:
            display.before_line = self._run.summary.show
            return self._train()

    def _train(self) -> TrainOutput:
        started = time.monotonic()
        self._run.callbacks.begin_run()
        try:
            with handling_stop_signals(self._on_signal):
                outcome = self._relay.run(self._drive_engine, abort=self._stop)
            output = self._conclude(outcome, time.monotonic() - started)
        except BaseException:
            self._say_how_to_resume()
            raise
        finally:
            for task in self._tasks:
                task.reopen()
            if self.journal is not None:
                self.journal.close()
        if outcome["stopped"]:
            self._say_how_to_resume()
        self._raise_if_signalled()
        return output

    def _raise_if_signalled(self) -> None:
        """The script must not go on as if its training were done."""
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal is not None:
            raise SystemExit(128 + self._signal)

    def _drive_engine(self) -> _engine.Outcome:
        resume = self._resume
        source = resume if isinstance(resume, bool) else str(Path(resume).absolute())
        run, reward, hooks = self._run, None, {}
        playing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if isinstance(run.inputs, GrpoInputs):
            reward = self._on_rollout
            hooks = run.inputs.hooks.for_engine(self._relay.call, self._state_at)
            if (player := run.inputs.task.player) is not None:
                playing = player.playing(self._relay)
            if (harness := run.inputs.task.harness) is not None:
                playing = harness.playing(run.engine.policy)
        listeners = (self._on_step, notice, self._on_start, self._on_save)
        with phase("training"), playing:
            return run.engine.train(
                reward, *listeners, source, hooks, run.best.saved_step, run.best.loads
            )

    def _on_start(self, step: int) -> None:
        run = self._run
        run.summary.show()
        self._first_step = step
        if self._resume:
            self._checkpoint = (
                self._resume if isinstance(self._resume, str) else run.args.output_dir
            )
        self._advance_state(step)
        run.evaluations.attach(run.folder, step, resumed=bool(self._resume))
        # Weights & Biases installs signal handlers, which only the main thread may.
        self.journal = self._relay.call(
            lambda: Journal(run.args, run.folder, run.cadence, run.state.log_history, step)
        )
        self.journal.recall(run.evaluations)
        self._fire("on_train_begin")
        self._on_main_thread(self._recall_best)
        # A stop may have cut short the evaluation of the step that it saved.
        if self._owes_evaluation(step):
            self._on_main_thread(lambda: self._evaluate_step(is_saved=True))
        self._begin_step(opens_epoch=True)

    def _owes_evaluation(self, step: int) -> bool:
        run = self._run
        entry = run.evaluations.by_step.get(step)
        done = entry is not None and (COUNTS_FOR_BEST in entry or not (step and run.best.metric))
        return run.cadence.evaluates_at(step) and not done

    def _recall_best(self) -> None:
        run = self._run
        run.best.reset()
        for entry in run.evaluations.by_step.values():
            if self._resume and run.best.metric and COUNTS_FOR_BEST in entry:
                run.callbacks.recall_evaluation(entry)
                run.best.consider(entry)
        run.best.recover(self._resume)

    def _evaluate_step(self, *, is_saved: bool = False) -> None:
        """Callbacks see the best figure from before this evaluation, as in transformers."""
        run = self._run
        run.evaluations.step_to_mark = run.state.global_step if run.best.metric else None
        try:
            metrics = self._evaluate()
        finally:
            run.evaluations.step_to_mark = None
        if run.best.consider({"step": run.state.global_step, **metrics}) and not is_saved:
            run.callbacks.control.should_save = True

    def _state_at(self, step: int) -> TrainerState:
        """The live step depends on timing when batches are scored ahead, and a reward must not."""
        epoch = step / self._run.cadence.epoch_steps
        return dataclasses.replace(self._run.state, global_step=step, epoch=epoch)

    def _on_rollout(self, rollout: _engine.Rollout, step: int) -> _engine.Scores:
        task, state = self._run.inputs.task, self._state_at(step)
        scores = self._relay.call(lambda: score_with_answers(task, rollout, state))
        self._name_constant_rewards(scores, step + 1)
        assert self.journal is not None
        self.journal.keep_batch(step, scores)
        return scores

    def _name_constant_rewards(self, scores: _engine.Scores, step: int) -> None:
        for name in constant_rewards(
            scores["rewards"], self._run.cadence.settings["num_generations"]
        ):
            if name not in self._named_as_constant:
                self._named_as_constant.add(name)
                notice(
                    f"at step {step}, the reward function {name!r} was constant in every group, "
                    "and so taught nothing. This is said once."
                )

    def _on_step(self, metrics: Entry) -> None:
        step, cadence, callbacks = metrics["step"], self._run.cadence, self._run.callbacks
        assert self.journal is not None
        if self._signal is None and (number := self._run.engine.stop_signal):
            self._on_signal(signal.Signals(number))
        self._advance_state(step)
        self.journal.add_step(metrics)
        callbacks.control.should_log |= cadence.logs_at(step)
        callbacks.control.should_evaluate |= cadence.evaluates_at(step)
        self._fire("on_step_end")
        self._log_and_evaluate()
        closes_epoch = step % cadence.epoch_steps == 0
        if closes_epoch or step == cadence.total_steps:
            self._fire("on_epoch_end")
            self._log_and_evaluate()
        self._begin_step(opens_epoch=closes_epoch)

    def _on_save(self, folder: str) -> None:
        self._checkpoint = folder
        self._run.best.saved_step()
        self._run.publish(Path(folder))
        self._fire("on_save")
        self._obey_control()

    def _on_signal(self, number: signal.Signals) -> None:
        repeated = self._signal is not None
        self._signal = self._signal or number
        self._stop()
        if not repeated:
            self._relay.post(lambda: notice(f"{number.name}: stopping after a checkpoint"))
        elif number == signal.SIGINT and self._relay.serving:
            raise KeyboardInterrupt  # It breaks into a callback that does not return.

    def _stop(self) -> None:
        self._run.engine.request_stop()
        for task in self._tasks:
            task.cancel()

    def _advance_state(self, step: int) -> None:
        self._run.state.global_step = step
        self._run.state.epoch = step / self._run.cadence.epoch_steps

    def _begin_step(self, *, opens_epoch: bool) -> None:
        state = self._run.state
        # A signal has cancelled this step's evaluation. Leave now: at the last step, the engine
        # would otherwise choose the best model without it.
        if self._run.best.loads and self._owes_evaluation(state.global_step):
            self._raise_if_signalled()
        last_step = min(state.max_steps, self._run.args.stop_after_steps or state.max_steps)
        if state.global_step < last_step and not self._stopping():
            if opens_epoch:
                self._fire("on_epoch_begin")
            self._fire("on_step_begin")
        self._obey_control()

    def _log_and_evaluate(self) -> None:
        callbacks = self._run.callbacks
        if callbacks.control.should_log:
            self._log()
        if callbacks.control.should_evaluate:
            self._on_main_thread(self._evaluate_step)
        callbacks.control.should_log = callbacks.control.should_evaluate = False

    def _log(self) -> None:
        assert self.journal is not None
        if entry := self.journal.log_steps():
            self._fire("on_log", logs=entry)

    def _obey_control(self) -> None:
        control = self._run.callbacks.control
        if control.should_save:
            control.should_save = False
            self._run.engine.request_save()
        best = self._run.best
        if self._patience_is_spent() or (control.should_training_stop and best.loads):
            self._run.engine.request_finish()
        elif self._stopping():
            self._run.engine.request_stop()

    def _patience_is_spent(self) -> bool:
        return self._run.best.patience_is_spent or self._run.callbacks.patience_is_spent

    def _stopping(self) -> bool:
        asked = self._run.callbacks.control.should_training_stop
        return self._signal is not None or asked or self._patience_is_spent()

    def _fire(self, event: str, **details: Any) -> None:
        if self._run.callbacks.listen_to(event):
            with phase(f"callbacks' {event}"):
                self._on_main_thread(lambda: self._run.callbacks.fire(event, **details))

    def _on_main_thread(self, job: Callable[[], object]) -> None:
        try:
            self._relay.call(job)
        except RunError:
            if self._signal is None:  # Else it is an evaluation that the signal cancelled.
                raise

    def _conclude(self, outcome: _engine.Outcome, seconds: float) -> TrainOutput:
        state = self._run.state
        assert self.journal is not None
        best = self._run.best
        if best.loads and not outcome["stopped"]:
            best.is_loaded = best.saved_step() not in (None, outcome["step"])
        if self._patience_is_spent() and outcome["step"] < state.max_steps:
            notice(
                f"stopped early: no evaluation has been better since step {state.best_global_step}"
            )
        if self._run.args.logging_strategy != "no":
            self._log()
        loss = self.journal.mean_loss()
        metrics = {
            "step": outcome["step"],
            "epoch": state.epoch,
            "train_loss": loss,
            "train_runtime": seconds,
            "train_steps_per_second": (outcome["step"] - self._first_step) / seconds,
            "weights_digest": outcome["weights_digest"],
            "stopped": outcome["stopped"],
        }
        state.log_history.append(dict(metrics))
        self._fire("on_log", logs=state.log_history[-1])
        self._fire("on_train_end")
        return TrainOutput(outcome["step"], loss, metrics)

    def _say_how_to_resume(self) -> None:
        if self._checkpoint is None:
            return
        last = self._run.args.stop_after_steps
        reached = last is not None and self._run.state.global_step >= last
        notice(
            f"the run is saved in {self._checkpoint}. To go on, "
            f"{'raise or drop stop_after_steps, and ' * reached}add --resume_from_checkpoint "
            "to the same command, or call train(resume_from_checkpoint=True)."
        )
