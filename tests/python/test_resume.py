"""Stops of every kind, and the resumes after them."""

import os
import signal
import subprocess
import threading

import pytest
import soak
from runs import SMALL_RUN, command_line, digest, logs, saved_steps, variety

from zerodrift import InputError, RunError


def history(trainer):
    return [
        {key: value for key, value in entry.items() if not soak.is_timing(key)}
        for entry in trainer.state.log_history
    ]


@pytest.mark.parametrize(
    "schedule",
    [{"beta": 0.1}, {"rollout_slices": 2, "rollout_interval": 4}, {"rollout_ahead": 2}],
    ids=["kl", "reused", "ahead"],
)
def test_stopping_after_each_step_in_turn_changes_nothing(
    make_trainer, prompt_rows, tmp_path, schedule
):
    options = {"max_steps": 7, "logging_steps": 3, "eval_steps": 2, **schedule}
    options["eval_dataset"] = prompt_rows[:2]
    unbroken = make_trainer("unbroken", **options)
    unbroken.train()
    for step in range(1, 7):
        trainer = make_trainer(stop_after_steps=step, threads=1 + step % 3, **options)
        result = trainer.train(resume_from_checkpoint=step > 1)
        assert (result.global_step, result.metrics["stopped"]) == (step, True)
    resumed = make_trainer(resume_from_checkpoint=True, **options)
    resumed.train()
    assert logs(tmp_path / "run") == logs(tmp_path / "unbroken")
    assert history(resumed) == history(unbroken)


def test_a_resume_from_an_earlier_checkpoint_doubles_no_line(make_trainer, prompt_rows, tmp_path):
    options = {"save_steps": 2, "eval_steps": 1, "eval_on_start": True, "eval_dataset": prompt_rows}
    make_trainer(**options).train()
    expected = logs(tmp_path / "run")
    make_trainer(**options).train(resume_from_checkpoint=tmp_path / "run" / "checkpoint-2")
    assert logs(tmp_path / "run") == expected
    assert [entry["step"] for entry in expected["eval.jsonl"]] == [0, 1, 2, 3, 4]


def test_raising_max_steps_is_announced_and_equals_a_longer_run(make_trainer, capsys):
    options = {"lr_scheduler_type": "constant", "save_steps": 2}
    make_trainer(max_steps=2, **options).train()
    capsys.readouterr()
    resumed = digest(make_trainer(**options), resume_from_checkpoint=True)
    assert "max_steps" in capsys.readouterr().err
    assert resumed == digest(make_trainer("longer", **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run": "empty"}, "checkpoint"),
        ({"learning_rate": 0.5}, "learning_rate"),
        ({"rewards": lambda completions, **_: [0] * len(completions)}, "data|reward"),
        ({"system_prompt": "be brief"}, "data|prompts"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(make_trainer, change, message):
    make_trainer(stop_after_steps=1).train()
    with pytest.raises(InputError, match=message):
        make_trainer(**change).train(resume_from_checkpoint=True)


def test_a_changed_answer_column_is_a_changed_dataset(make_trainer, prompt_rows):
    make_trainer(stop_after_steps=1).train()
    rows = [{**row, "answer": "0"} for row in prompt_rows]
    with pytest.raises(InputError, match="data"):
        make_trainer(rows=rows).train(resume_from_checkpoint=True)


def test_a_folder_that_holds_a_run_is_replaced_only_on_request(make_trainer, prompt_rows, tmp_path):
    make_trainer(eval_steps=2, eval_dataset=prompt_rows).train()
    before = logs(tmp_path / "run")
    second = make_trainer(eval_dataset=prompt_rows[:1])
    second.evaluate()
    with pytest.raises(InputError, match=r"resume.*overwrite_output_dir"):
        second.train()
    assert logs(tmp_path / "run") == before
    make_trainer(max_steps=1, overwrite_output_dir=True).train()
    after = logs(tmp_path / "run")
    assert (len(after["metrics.jsonl"]), "eval.jsonl" in after) == (1, False)


def at_step_two(action):
    def variety_(trainer_state, **columns):
        if trainer_state.global_step == 2:
            action()
        return variety(**columns)

    variety_.__name__ = variety.__name__
    return variety_


def hang():
    threading.Event().wait()


def signal_and_hang(number):
    os.kill(os.getpid(), number)
    hang()


@pytest.mark.parametrize(
    ("action", "options", "error", "message"),
    [
        (lambda: 1 / 0, {}, RunError, r"(?s)'variety' raised ZeroDivisionError.*1 / 0"),
        (hang, {"reward_timeout": 0.5}, RunError, "'variety' did not return"),
        (lambda: signal_and_hang(signal.SIGINT), {}, KeyboardInterrupt, None),
        (lambda: signal_and_hang(signal.SIGTERM), {}, SystemExit, "143"),
    ],
    ids=["exception", "deadline", "SIGINT", "SIGTERM"],
)
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_run_cut_short_in_a_reward_is_resumable(
    make_trainer, tmp_path, capsys, action, options, error, message, ahead
):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(error, match=message):
        make_trainer(rewards=at_step_two(action), rollout_ahead=ahead, **options).train()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert "--resume_from_checkpoint" in capsys.readouterr().err
    assert not (tmp_path / "run" / "final").exists()

    make_trainer(rollout_ahead=ahead).train(resume_from_checkpoint=True)
    make_trainer("unbroken", rollout_ahead=ahead).train()
    assert logs(tmp_path / "run") == logs(tmp_path / "unbroken")


def test_an_evaluation_cut_short_is_made_up_by_the_same_trainer(make_trainer, tmp_path):
    signals = [signal.SIGINT]

    def reward(prompts, **columns):
        if prompts[0] == "held out" and signals:
            signal_and_hang(signals.pop())
        return variety(**columns)

    options = {"rewards": reward, "eval_steps": 2, "eval_dataset": [{"prompt": "held out"}]}
    trainer = make_trainer(**options)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train(resume_from_checkpoint=True)
    make_trainer("unbroken", **options).train()
    assert logs(tmp_path / "run") == logs(tmp_path / "unbroken")


def test_a_second_sigint_breaks_into_a_callback_that_never_returns(make_trainer, tmp_path):
    class Stuck:
        def on_step_end(self, *_, **__):
            signal.raise_signal(signal.SIGINT)
            signal_and_hang(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        make_trainer(callbacks=[Stuck]).train()
    assert saved_steps(tmp_path / "run") == [1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_with_a_checkpoint(model, dataset_file, tmp_path, number):
    flags = {**SMALL_RUN, "model": model, "dataset": dataset_file, "reward_funcs": "numeric"}
    flags |= {"max_steps": 10**6, "logging_steps": 1, "output_dir": tmp_path / "run"}
    command = command_line("train", **flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 2/") for line in process.stderr)
        process.send_signal(number)
        rest = process.stderr.read()
    (step,) = saved_steps(tmp_path / "run")
    assert process.returncode == 128 + number
    assert len(logs(tmp_path / "run")["metrics.jsonl"]) == step
    assert f"checkpoint-{step}" in rest.splitlines()[-1]
    assert "Traceback" not in rest


def test_a_run_survives_sigkill(tmp_path):
    assert soak.soak(tmp_path, kills=4, seed=1).endswith("the unbroken run's")


def test_a_changed_reward_is_announced_and_changed_data_is_named(make_trainer, capsys):
    make_trainer(stop_after_steps=1).train()
    assert "raise or drop stop_after_steps" in capsys.readouterr().err
    with pytest.raises(InputError, match='system_prompt was null and is now "hi"'):
        make_trainer(system_prompt="hi").train(resume_from_checkpoint=True)
    make_trainer(stop_after_steps=2).train(resume_from_checkpoint=True)
    assert "Since the checkpoint" not in capsys.readouterr().err
    make_trainer(rewards=at_step_two(list)).train(resume_from_checkpoint=True)
    assert "Since the checkpoint, the code of variety was" in capsys.readouterr().err
