"""Callbacks in the style of transformers."""

import threading

import pytest
from runs import digest, saved_steps

from zerodrift import InputError
from zerodrift.training.callbacks import EVENTS


class TrainerCallback:
    """Like transformers' base class, it has an empty method even for events that we lack."""

    def on_substep_end(self, args, state, control, **kwargs):
        pass


class Recorder(TrainerCallback):
    def __init__(self):
        self.events, self.threads = [], set()
        for event in EVENTS:
            setattr(self, event, self._recording(event.removeprefix("on_")))

    def _recording(self, event):
        def record(args, state, control, **kwargs):
            self.events.append(f"{event} {state.global_step}")
            self.threads.add(threading.current_thread())

        return record


class SetsAtStepTwo:
    def __init__(self, flag):
        self.flag = flag

    def on_step_end(self, args, state, control, **kwargs):
        setattr(control, self.flag, state.global_step == 2)
        return control


def test_events_come_in_order_on_the_main_thread(make_trainer, prompt_rows):
    recorder = Recorder()
    options = {"max_steps": 2, "logging_steps": 2, "eval_steps": 2, "save_steps": 2}
    make_trainer(callbacks=[recorder], eval_dataset=prompt_rows, **options).train()
    assert ", ".join(recorder.events) == (
        "init_end 0, train_begin 0, epoch_begin 0, step_begin 0, step_end 1, step_begin 1, "
        "step_end 2, log 2, log 2, evaluate 2, epoch_end 2, save 2, log 2, train_end 2"
    )
    assert recorder.threads == {threading.main_thread()}


@pytest.mark.parametrize("ahead", [0, 1])
def test_should_training_stop_stops_at_that_step_resumably(make_trainer, tmp_path, ahead):
    trainer = make_trainer(rollout_ahead=ahead)
    trainer.add_callback(SetsAtStepTwo("should_training_stop"))
    assert trainer.train().global_step == 2
    assert saved_steps(tmp_path / "run") == [2]
    resumed = digest(make_trainer(rollout_ahead=ahead), resume_from_checkpoint=True)
    assert resumed == digest(make_trainer("unbroken", rollout_ahead=ahead))


def test_a_callback_can_ask_for_a_save_a_log_and_an_evaluation(make_trainer, prompt_rows, tmp_path):
    callbacks = map(SetsAtStepTwo, ["should_save", "should_log", "should_evaluate"])
    options = {"save_strategy": "no", "logging_strategy": "no", "eval_dataset": prompt_rows}
    trainer = make_trainer(callbacks=list(callbacks), **options)
    trainer.train()
    log, evaluation, _summary = trainer.state.log_history
    assert saved_steps(tmp_path / "run") == [2]
    assert (log["step"], "loss" in log) == (evaluation["step"], "eval_reward" in evaluation)
    assert log["step"] == 2


def test_a_callbacks_exception_reaches_the_caller_after_a_checkpoint(make_trainer, tmp_path):
    class Failing:
        def on_log(self, args, state, control, logs=None, **kwargs):
            raise KeyError(logs["step"])

    with pytest.raises(KeyError, match="3"):
        make_trainer(callbacks=[Failing], logging_steps=3).train()
    assert saved_steps(tmp_path / "run") == [3]


def test_what_a_callback_cannot_have_is_refused_by_name(make_trainer):
    class Gradients(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    with pytest.raises(InputError, match="Gradients defines on_pre_optimizer_step"):
        make_trainer(callbacks=[Gradients()])
    with pytest.raises(InputError, match="has none of the methods"):
        make_trainer(callbacks=[print])
    with pytest.raises(InputError, match="should_epoch_stop"):
        make_trainer(callbacks=[SetsAtStepTwo("should_epoch_stop")]).train()
