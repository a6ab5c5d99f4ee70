"""Evaluation, in Python and by `zerodrift eval`."""

import itertools
import math
from pathlib import Path

import pytest
from runs import SMALL_RUN, VARIETY, logs

from zerodrift.evaluation import pass_at_k


@pytest.mark.parametrize(("passed", "k"), list(itertools.product(range(6), range(1, 6))))
def test_pass_at_k_is_the_share_of_draws_that_hold_a_pass(passed, k):
    draws = list(itertools.combinations(range(5), k))
    assert pass_at_k(5, passed, k) == sum(min(draw) < passed for draw in draws) / len(draws)


def test_figures_treat_a_prompt_as_one_observation(make_trainer):
    rows = [
        {"prompt": "1", "scores": [1, 1, 1, 1]},
        {"prompt": "too long", "scores": None},
        {"prompt": "2", "scores": [1, 0, 0, 0]},
        {"prompt": "3", "scores": [0, 0, None, 0]},
    ]

    def first(scores, **_):
        return [row[index % 4] for index, row in enumerate(scores)]

    def second(scores, **_):
        return [2] * len(scores)

    options = {"rewards": [first, second], "reward_weights": [1, 0.5], "max_prompt_length": 1}
    metrics = make_trainer(rows=rows, eval_dataset=rows, **options).evaluate()
    expected = {
        "reward": (2 + 1.25 + 1) / 3,
        "reward_stderr": math.sqrt(13) / 12,
        "pass@1": (1 + 0.25 + 0) / 3,
        "pass@2": (1 + 0.5 + 0) / 3,
        "pass@4": 2 / 3,
        "pass@4_stderr": 1 / 3,
        "rewards/first/mean": 5 / 11,
        "prompts": 3,
        "skipped_prompts": 1,
    }
    assert {name: metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("ahead", [0, 1])
def test_evaluating_never_affects_training(make_trainer, prompt_rows, tmp_path, ahead):
    make_trainer("plain", rollout_ahead=ahead).train()
    make_trainer(rollout_ahead=ahead, eval_strategy="epoch", eval_dataset=prompt_rows).train()
    written = logs(tmp_path / "run")
    assert [entry["step"] for entry in written.pop("eval.jsonl")] == [3, 4]
    assert written == logs(tmp_path / "plain")


def test_evaluations_around_training_reach_the_file_and_the_history(
    make_trainer, prompt_rows, tmp_path
):
    trainer = make_trainer(eval_dataset={"a": prompt_rows[:2], "b": prompt_rows[2:]})
    before = {"step": 0, **trainer.evaluate()}
    trainer.train()
    after = {"step": 4, **trainer.evaluate()}
    other = {"step": 4, **trainer.evaluate(prompt_rows)}
    assert (before["eval_a_prompts"], after["eval_b_prompts"], other["eval_prompts"]) == (2, 4, 6)
    assert logs(tmp_path / "run")["eval.jsonl"] == [before, after]
    history = trainer.state.log_history
    assert [history[0], *history[-2:]] == [before, after, other]


def test_the_command_on_the_saved_model_repeats_the_trainers_evaluation(
    make_trainer, cli, dataset_file, tmp_path
):
    trainer = make_trainer(eval_dataset=dataset_file)
    trainer.train()
    expected = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    flags = {name: SMALL_RUN[name] for name in ("num_generations", "max_completion_length")}
    done = cli(
        "eval", model=tmp_path / "run/final", dataset=dataset_file, reward_funcs=VARIETY, **flags
    )
    assert done.records() == [expected]


def test_a_row_that_cannot_be_graded_is_no_failure_and_logged_metrics_are_reported(make_trainer):
    def graded(gold, log_metric, **_):
        log_metric("seen", 3)
        log_metric("reward", 7)
        return gold

    rows = [{"prompt": "1", "gold": 1}, {"prompt": "2", "gold": None}]
    trainer = make_trainer(rewards=graded, rows=rows, eval_dataset=rows, max_steps=1)
    metrics = trainer.evaluate()
    names = ("pass@1", "reward", "seen", "extra/reward")
    assert [metrics[f"eval_{name}"] for name in names] == [1, 1, 3, 7]
    trainer.train()
    (step,) = logs(Path(trainer.args.output_dir))["metrics.jsonl"]
    assert [step[name] for name in names[1:]] == [1, 3, 7]


def test_evaluating_on_the_training_rows_is_announced(make_trainer, prompt_rows, capsys):
    make_trainer(eval_dataset=prompt_rows[:3])
    assert capsys.readouterr().err == ""
    make_trainer(eval_dataset=prompt_rows)
    assert "the very rows that are trained on" in capsys.readouterr().err


def test_eval_takes_the_held_out_data_of_a_training_config(cli, model, dataset_file, tmp_path):
    rows = dataset_file.read_text().splitlines(keepends=True)
    for name, count in {"a/main/train": 6, "a/main/test": 3, "a/other/test": 1, "b": 2}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.jsonl").write_text("".join(rows[:count]))
    config = tmp_path / "run.yaml"
    shared = {**SMALL_RUN, "model": model, "reward_funcs": VARIETY, "dataset": tmp_path / "a"}
    shared |= {"dataset_config": "main", "output_dir": tmp_path / "run", "max_steps": 1}
    for choice, count in (
        ({"eval_split": "test"}, 3),
        ({"eval_dataset": tmp_path / "a"}, 3),
        ({"eval_dataset": tmp_path / "a", "eval_config": "other"}, 1),
        ({"eval_dataset": tmp_path / "b.jsonl"}, 2),
    ):
        config.write_text("".join(f"{key}: {value}\n" for key, value in (shared | choice).items()))
        assert cli("eval", config=config).records()[0]["prompts"] == count
        (trained,) = cli("train", config=config, overwrite_output_dir=True).records()
        assert trained["eval_prompts"] == count
    for flags, count in (
        ({"dataset": dataset_file}, 6),
        ({"dataset_split": "test"}, 3),
        ({"dataset": tmp_path / "a", "eval_config": "other"}, 1),
    ):
        assert cli("eval", config=config, **flags).records()[0]["prompts"] == count


def test_eval_split_is_about_the_trainers_own_dataset(make_trainer, prompt_rows):
    splits = {"train": prompt_rows, "test": prompt_rows[:2]}
    trainer = make_trainer(eval_dataset=splits, eval_split="test")
    assert trainer.evaluate()["eval_prompts"] == 2
    assert trainer.evaluate(prompt_rows[:3])["eval_prompts"] == 3
