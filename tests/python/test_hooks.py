"""`loss_func`, `advantage_func`, `select_prompts` and dynamic sampling."""

import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
import user_hooks
from mpi_jobs import mpirun, needs_mpi
from runs import SMALL_RUN, command_line, digest, logs, saved_steps
from safetensors.numpy import load_file

from zerodrift import InputError, RunError

HOOKS = {"loss_func": "dapo", "advantage_func": "decaying", "select_prompts": "hardest_first"}
# It ends the process in the middle of a step, once for each step in a file beside it.
KILLING_REWARD = """
def killing(trainer_state, **columns):
    import os, pathlib, signal
    doom = pathlib.Path(__file__).with_name(f"kill-{trainer_state.global_step}")
    if doom.exists():
        doom.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return rarely(**columns)
"""


@pytest.mark.parametrize("schedule", [{}, {"num_iterations": 3, "learning_rate": 0.02}])
def test_dapo_as_a_loss_func_is_the_built_in_one_to_rounding(
    make_trainer, model, tmp_path, schedule
):
    options = {"max_steps": 3, "adam_epsilon": 1e-3, **schedule}
    make_trainer("built-in", **options).train()
    make_trainer("own", loss_func=user_hooks.dapo, **options).train()
    runs = [tmp_path / "built-in", tmp_path / "own"]
    built_in, own = (logs(run)["metrics.jsonl"] for run in runs)
    assert (built_in[-1]["clip_ratio/region_mean"] > 0) == bool(schedule)
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in own] == pytest.approx([s[name] for s in built_in], rel=1e-6)
    start, expected, got = (
        load_file(f / "model.safetensors") for f in (model, *(r / "final" for r in runs))
    )
    for name, weights in expected.items():
        assert np.linalg.norm(got[name] - weights) <= 1e-5 * np.linalg.norm(weights - start[name])


def test_the_hooks_get_what_the_manual_says_on_the_main_thread(make_trainer, prompt_rows, tmp_path):
    seen = {"select": [], "advantage": [], "loss": []}

    def select(step, count, history):
        seen["select"].append((step, count, history))
        return np.array([5, step])

    def advantage(rewards, answer, completions, trainer_state):
        assert threading.current_thread() is threading.main_thread()
        seen["advantage"].append((rewards.copy(), answer, completions, trainer_state.global_step))
        return rewards - 1

    def loss(**keywords):
        assert threading.current_thread() is threading.main_thread()
        seen["loss"].append(keywords)
        return 1.5, keywords["advantages"]

    hooks = {"select_prompts": select, "advantage_func": advantage, "loss_func": loss}
    assert make_trainer(max_steps=2, beta=0.1, **hooks).train().training_loss == 1.5
    lines = logs(tmp_path / "run")["rollouts.jsonl"]
    assert [line["row"] for line in lines[::4]] == [5, 0, 5, 1]
    rewards = np.reshape([line["reward"] for line in lines], (2, 2, 4))
    history = [{"step": 0, "row": r, "rewards": list(rewards[0, i])} for i, r in enumerate([5, 0])]
    assert seen["select"] == [(0, 2, []), (1, 2, history)]
    given, answers, completions, step = seen["advantage"][1]
    assert (given.tolist(), step) == (rewards[1].tolist(), 1)
    assert answers == [prompt_rows[line["row"]]["answer"] for line in lines[8:]]
    assert completions == [line["completion"] for line in lines[8:]]
    for index, line in enumerate(lines[:8]):
        arrays = {name: values[index] for name, values in seen["loss"][0].items()}
        assert all(array.dtype == np.float64 for array in arrays.values())
        for name in ("logprobs", "old_logprobs", "ref_logprobs"):
            assert np.array_equal(arrays[name], np.float32(line["logprobs"]))
        assert set(arrays["advantages"]) == {line["reward"] - 1}
        assert list(arrays["mask"]) == [1] * len(line["completion_ids"])


@needs_mpi
@pytest.mark.parametrize("kind", [*HOOKS, "dynamic_sampling"])
def test_one_answer_under_kills_and_ranks_and_a_replay_without_the_file(
    kind, cli, model, dataset_file, tmp_path
):
    file = tmp_path / "ideas.py"
    shutil.copy(user_hooks.__file__, file)
    with file.open("a") as source:
        source.write(KILLING_REWARD)
    flags = {
        **SMALL_RUN,
        "model": model,
        "dataset": dataset_file,
        "reward_funcs": f"{file}:killing",
    }
    flags |= {"max_steps": 6, "rollout_ahead": 1, "save_steps": 1}
    # Off-policy and with no room, the built-in loss is not the hook's.
    flags["epsilon"] = 0.0
    (plain,) = cli("train", output_dir=tmp_path / "plain", **flags).records()
    flags[kind] = f"{file}:{HOOKS[kind]}" if kind in HOOKS else True
    (expected,) = cli("train", output_dir=tmp_path / "whole", **flags).records()
    assert expected["weights_digest"] != plain["weights_digest"]

    run = tmp_path / "killed"
    for step in (3, 5):
        (tmp_path / f"kill-{step}").touch()
        words = command_line(
            "train", output_dir=run, resume_from_checkpoint=step > 3, **flags | {"threads": 2}
        )
        assert subprocess.run(words, capture_output=True, check=False).returncode == -signal.SIGKILL
    words = command_line("train", output_dir=run, resume_from_checkpoint=True, **flags)
    mpirun(3, [*words, "--sampler_ranks=1"]).records()
    assert "agree, bit for bit, over the 6 steps" in cli("diff", tmp_path / "whole", run).out
    assert logs(run)["rollouts.jsonl"] == logs(tmp_path / "whole")["rollouts.jsonl"]

    file.unlink()
    assert "verified: 6 steps" in cli("verify", run).out


def test_dynamic_sampling_trains_only_on_groups_whose_rewards_differ(
    make_trainer, tmp_path, capsys
):
    make_trainer(rewards=user_hooks.rarely, dynamic_sampling=True).train()
    run = logs(tmp_path / "run")
    assert {step["frac_reward_zero_std"] for step in run["metrics.jsonl"]} == {0}
    assert max(step["dynamic_sampling/tries"] for step in run["metrics.jsonl"]) > 1

    assert "dynamic_sampling_tries" not in capsys.readouterr().err

    def only_the_first(completions, trainer_state, **_):
        calls.append(trainer_state.global_step)
        return [calls.count(calls[-1]) == 1, *[0] * (len(completions) - 1)]

    calls = []
    make_trainer(
        "flat", rewards=only_the_first, dynamic_sampling=True, dynamic_sampling_tries=3
    ).train()
    assert {
        step["dynamic_sampling/tries"] for step in logs(tmp_path / "flat")["metrics.jsonl"]
    } == {3}
    assert "dynamic_sampling_tries" in capsys.readouterr().err


FAULTS = [
    ("loss_func", lambda good: 1 / 0, "raised ZeroDivisionError"),
    ("loss_func", lambda good: good[0], r"must return \(loss, gradients\)"),
    ("loss_func", lambda good: (np.nan, good[1]), "returned a loss of nan"),
    ("loss_func", lambda good: (0, good[1][1:]), "for 7 completions, but there are 8"),
    ("loss_func", lambda good: (0, [np.zeros(99)] * 8), "99 gradients for completion 0"),
    ("loss_func", lambda good: (0, [one[:, None] for one in good[1]]), "has the shape"),
    ("loss_func", lambda good: (0, [one + np.inf for one in good[1]]), "returned inf"),
    ("advantage_func", lambda good: None, "must return a number for each completion"),
    ("advantage_func", lambda good: [None] * 8, "returned nan"),
    ("advantage_func", lambda good: good[:3], "for 3 completions"),
    ("select_prompts", lambda good: [0.5, 1], "must return 2 row numbers"),
    ("select_prompts", lambda good: [0], "returned 1 rows"),
    ("select_prompts", lambda good: [0, 6], "returned the row 6"),
]


@pytest.mark.parametrize(("kind", "spoil", "message"), FAULTS)
def test_a_faulty_hook_is_named_and_the_run_resumes(make_trainer, tmp_path, kind, spoil, message):
    calls = []

    def mine(*arguments, **keywords):
        calls.append(None)
        good = getattr(user_hooks, HOOKS[kind])(*arguments, **keywords)
        return spoil(good) if len(calls) == 3 else good

    with pytest.raises(RunError, match=f"the {kind} mine .*{message}"):
        make_trainer(**{kind: mine}).train()
    assert saved_steps(tmp_path / "run") == [2]
    resumed = digest(make_trainer(**{kind: mine}), resume_from_checkpoint=True)
    assert resumed == digest(make_trainer("unbroken", **{kind: mine}))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"loss_func": lambda logits: 0}, "is given logprobs, old_logprobs.*'logits'"),
        ({"select_prompts": lambda step: 0}, "is given step, count, history"),
        ({"advantage_func": lambda rewards, level: 0}, "advantage_func <lambda> needs 'level'"),
        ({"loss_func": "dapo"}, "loss_func must be a function, file.py:function"),
        ({"loss_func": "missing.py:dapo"}, "the loss_func file missing.py does not exist"),
    ],
)
def test_a_hook_that_cannot_be_called_is_refused_before_training(make_trainer, hooks, message):
    with pytest.raises(InputError, match=message):
        make_trainer(**hooks)


def test_a_resume_refuses_to_drop_a_hook(make_trainer):
    make_trainer(loss_func=user_hooks.dapo, stop_after_steps=1).train()
    with pytest.raises(InputError, match="loss_func"):
        make_trainer().train(resume_from_checkpoint=True)
