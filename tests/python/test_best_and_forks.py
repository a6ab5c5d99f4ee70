"""Choosing among a run's checkpoints, and starting another run from one."""

import signal

import pytest
from runs import digest, logs, saved_steps

from zerodrift import GRPOConfig, InputError

# By step, what an evaluation gives. Step 2 is the best until step 7, and step 4 only ties it.
SCORES = [9, 1, 5, 3, 5, 2, 4, 6, 0]


def scripted(completion_ids, trainer_state, log_metric, **_):
    log_metric("score", SCORES[trainer_state.global_step])
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.fixture
def scored(make_trainer, prompt_rows):
    shared = {"rewards": scripted, "eval_dataset": prompt_rows[:1], "eval_steps": 1, "max_steps": 6}
    shared |= {"metric_for_best_model": "score", "eval_on_start": True}
    return lambda run="run", **options: make_trainer(run, **shared | options)


def digest_at(run, step):
    return logs(run)["metrics.jsonl"][step - 1]["weights_digest"]


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("stops", [[], [1, 3, 5]])
def test_the_best_checkpoint_outlives_pruning_and_ends_the_run(
    scored, make_trainer, tmp_path, limit, stops
):
    options = {"load_best_model_at_end": True, "save_total_limit": limit, "save_steps": 1}
    for index, step in enumerate([*stops, None]):
        trainer = scored(stop_after_steps=step, **options)
        final = digest(trainer, resume_from_checkpoint=index > 0)
    run, state = tmp_path / "run", trainer.state
    assert saved_steps(run) == [2, 6]
    assert (state.best_metric, state.best_global_step) == (5, 2)
    assert state.best_model_checkpoint == str(run / "checkpoint-2")
    assert final == digest_at(run, 2) != digest_at(run, 6)
    weights = [folder / "model.safetensors" for folder in (run / "final", run / "checkpoint-2")]
    assert weights[0].read_bytes() == weights[1].read_bytes()

    recorded = logs(run)["eval.jsonl"]
    assert trainer.evaluate()["eval_reward"] == recorded[2]["eval_reward"]
    assert logs(run)["eval.jsonl"] == recorded


def test_a_run_that_ended_on_its_best_goes_on_from_its_last_step(scored, tmp_path):
    options = {"load_best_model_at_end": True, "lr_scheduler_type": "constant"}
    scored(**options).train()
    longer = digest(scored(max_steps=8, **options), resume_from_checkpoint=True)
    assert (
        longer == digest(scored("whole", max_steps=8, **options)) == digest_at(tmp_path / "run", 7)
    )


def test_only_improvements_are_saved_under_that_strategy(scored, tmp_path):
    scored(save_strategy="best").train()
    assert saved_steps(tmp_path / "run") == [1, 2]
    scored("pruned", save_strategy="best", save_total_limit=1, stop_after_steps=5).train()
    assert saved_steps(tmp_path / "pruned") == [2, 5]
    scored("low", save_strategy="best", greater_is_better=False).train()
    assert saved_steps(tmp_path / "low") == [1]


@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.parametrize(("stop", "loads"), [(None, False), (3, True), (4, True)])
def test_early_stopping_ends_at_one_step_whatever_the_stops(
    scored, tmp_path, by_callback, stop, loads
):
    from transformers import EarlyStoppingCallback

    def make(**options):
        how = (
            {"callbacks": [EarlyStoppingCallback(3)]}
            if by_callback
            else {"early_stopping_patience": 3}
        )
        return scored(load_best_model_at_end=loads, max_steps=8, **how, **options)

    if stop:
        make(stop_after_steps=stop).train()
    for resume in (bool(stop), True):  # A run that has ended stays ended.
        result = make().train(resume_from_checkpoint=resume)
        assert (result.global_step, result.metrics["stopped"]) == (5, False)
        assert result.metrics["weights_digest"] == digest_at(tmp_path / "run", 2 if loads else 5)
    assert (tmp_path / "run" / "final" / "model.safetensors").exists()


def test_a_best_model_needs_evaluations_that_give_its_metric(scored, tmp_path):
    with pytest.raises(InputError, match="load_best_model_at_end needs evaluations"):
        GRPOConfig(load_best_model_at_end=True)
    with pytest.raises(InputError, match=r"eval_loss, but an evaluation gives eval_reward, "):
        scored(metric_for_best_model="loss").train()
    assert saved_steps(tmp_path / "run") == [0]
    assert scored().train(resume_from_checkpoint=True).global_step == 6


def test_the_runs_own_evaluations_count_after_a_resume_and_a_scripts_never_do(scored, tmp_path):
    class AtStepTwo:
        def on_step_end(self, args, state, control, **_):
            control.should_evaluate |= state.global_step == 2

    options = {"load_best_model_at_end": True, "eval_steps": 5, "callbacks": [AtStepTwo]}
    options |= {"max_steps": 8, "save_total_limit": 1}
    stopped = scored(stop_after_steps=7, **options)
    stopped.train()
    assert stopped.evaluate()["eval_score"] == 6
    for run in ("elsewhere", "run"):
        resumed = digest(
            scored(run, **options), resume_from_checkpoint=tmp_path / "run" / "checkpoint-7"
        )
        assert resumed == digest_at(tmp_path / "run", 2)


def test_a_signal_in_the_last_evaluation_leaves_the_choice_to_the_resume(scored, tmp_path):
    calls = []

    def interrupted(trainer_state, **columns):
        calls.append(trainer_state.global_step)
        if calls.count(2) == 1:
            signal.raise_signal(signal.SIGINT)
        return scripted(trainer_state=trainer_state, **columns)

    options = {"load_best_model_at_end": True, "max_steps": 2, "rewards": interrupted}
    with pytest.raises(KeyboardInterrupt):
        scored(**options).train()
    assert not (tmp_path / "run" / "final").exists()
    assert digest(scored(**options), resume_from_checkpoint=True) == digest_at(tmp_path / "run", 2)


def test_a_fork_keeps_the_moments_and_knows_its_parent(make_trainer, make_sft, cli, tmp_path):
    make_sft("parent", save_steps=2).train()
    checkpoint = tmp_path / "parent" / "checkpoint-2"
    with pytest.raises(InputError, match="fork_from is loaded only by train"):
        make_trainer("fork", fork_from=checkpoint).save_model()
    fork = digest(make_trainer("fork", fork_from=checkpoint))
    assert fork != digest(make_trainer("restart", model=checkpoint))
    # The weights and so the first batch are the same, and only the optimizer differs.
    assert "step 1, in their weights" in cli("diff", tmp_path / "fork", tmp_path / "restart").out

    said = cli("diff", tmp_path / "parent", tmp_path / "fork").out
    assert said.startswith("The second run is a fork of the first at its step 2.")
    make_trainer("other", fork_from=checkpoint, weight_decay=0.1).train()
    assert (
        "part at step 1, in their weights" in cli("diff", tmp_path / "fork", tmp_path / "other").out
    )
    assert "verified: 4 steps" in cli("verify", tmp_path / "fork").out

    make_trainer("stopped", fork_from=checkpoint, stop_after_steps=1).train()
    assert (
        digest(make_trainer("stopped", fork_from=checkpoint), resume_from_checkpoint=True) == fork
    )
