"""Whole runs against TRL's and transformers': schedules, weights, and a user's script."""

import json
import runpy
import sys
from pathlib import Path

import harness
import numpy as np
import pytest
import torch
import workload
from safetensors.numpy import load_file
from tiny_models.draws import completions_of
from transformers import TrainingArguments, get_scheduler
from trl_replay import VARIANT, assert_same_weights, replaying_trainer, write_tiny_model

from zerodrift import _engine

PROMPTS = [[5, 17, 30], [8, 44, 9, 21, 12], [7], [33, 3, 50, 4]]
SAMPLING = {"num_generations": 4, "max_completion_length": 16}


def sometimes_length(completion_ids, **_):
    return [len(ids) / 16 if ids[0] % 3 else None for ids in completion_ids]


REWARDS = [workload.reward, sometimes_length]


def train(folder, **options):
    """Runs the engine, and returns each batch's groups and each step's metrics."""
    batches = []

    def score(rollout, step):
        batches.append(rollout["groups"])
        ids = [completion["ids"] for completion in completions_of(rollout["groups"])]
        return {"rewards": {function.__name__: function(ids) for function in REWARDS}}

    def ignore(_):
        pass

    write_tiny_model(folder)
    options |= SAMPLING | {"threads": 1, "output_dir": str(folder / "run")}
    _engine.Trainer(str(folder), options, PROMPTS).train(score, ignore, ignore, ignore, ignore)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return batches, [json.loads(line) for line in lines]


@pytest.mark.parametrize("warmup_steps", [0, 3, 0.25])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "constant_with_warmup"])
def test_learning_rates_follow_transformers_schedules(schedule, warmup_steps, tmp_path):
    steps, options = 9, {"warmup_steps": warmup_steps, "lr_scheduler_type": schedule}
    _, metrics = train(tmp_path, max_steps=steps, learning_rate=3e-4, **options)

    warmup = TrainingArguments(str(tmp_path), use_cpu=True, **options).get_warmup_steps(steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    scheduler, expected = get_scheduler(schedule, optimizer, warmup, steps), []
    for _ in range(steps):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose([line["learning_rate"] for line in metrics], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("prompts_per_step", "extra"),
    [
        (2, {"beta": 0.05, "temperature": 0.8}),
        (1, {"router_aux_loss_coef": 0.1}),
        (2, {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2}),
        (2, {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}),
        (2, {"use_adaptive_entropy": True, "entropy_coef": 0.1, "top_entropy_quantile": 0.4}),
        (2, {"multi_objective_aggregation": "normalize_then_sum"}),
    ],
    ids=["kl", "balance", "moving-reference", "low-entropy", "high-entropy", "decoupled"],
)
def test_trl_trains_the_same_weights_from_the_same_rollouts(prompts_per_step, extra, tmp_path):
    options = {
        "max_steps": 6,
        "learning_rate": 1e-2,
        "warmup_steps": 1,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "reward_weights": [1.0, 0.5],
        **extra,
    }
    batches, ours = train(
        tmp_path, prompts_per_step=prompts_per_step, rollout_interval=2, **options
    )
    trainer = replaying_trainer(tmp_path, batches, REWARDS, num_iterations=2, **SAMPLING, **options)
    trainer.train()

    assert max(line["clip_ratio/region_mean"] for line in ours) > 0
    for line, expected in zip(ours, trainer.state.log_history[:-1], strict=True):
        for name in expected.keys() & line.keys() - {"step_time", "epoch"}:
            if line[name] is None or expected[name] is None:
                # Of no values, or the deviation of one: either side may write null or 0.
                assert not line[name] and not expected[name], name
            else:
                assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name
    assert_same_weights(VARIANT, tmp_path / "run" / "final", trainer.model)


QUICK_START = """
from datasets import load_dataset
from LIBRARY import GRPOConfig, GRPOTrainer
from LIBRARY.rewards import accuracy_reward

dataset = load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")

def reward_num_unique_words(completions, **kwargs):
    return [float(len(set(completion[0]["content"].split()))) for completion in completions]

trainer = GRPOTrainer(
    model="model",
    reward_funcs=[accuracy_reward, reward_num_unique_words],
    args=GRPOConfig("run", max_steps=2, max_completion_length=16, learning_rate=1e-3, use_cpu=True),
    train_dataset=dataset,
)
result = trainer.train()
trainer.save_model("tuned")
"""


@pytest.mark.parametrize("library", ["trl", "zerodrift"])
def test_trls_quick_start_runs_with_only_its_imports_changed(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload.make_model("tiny", "model")
    rows = [{"prompt": [{"role": "user", "content": f"w{n} w9"}], "solution": "4"} for n in (3, 4)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("script.py").write_text(QUICK_START.replace("LIBRARY", library))

    script = runpy.run_path("script.py")

    assert script["trainer"].state.global_step == 2
    assert np.isfinite(script["result"].metrics["train_loss"])
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("model", "tuned"))
    # Adam moves a weight by at most about the learning rate: 1e-3, then half of that.
    moved = np.abs(after["lm_head.weight"] - before["lm_head.weight"]).max()
    assert moved == pytest.approx(1.5e-3, rel=0.02)


@pytest.mark.parametrize("flags", [[], ["--sft"]], ids=["grpo", "sft"])
def test_the_benchmarks_sides_run_the_workload_in_turn(flags, tmp_path):
    workload.make_model("tiny", tmp_path)
    commands = [
        [sys.executable, harness.HERE / script, "--model", tmp_path, *flags]
        for script in ("trl_step.py", "our_step.py")
    ]
    theirs, ours = harness.race(2, commands)
    assert len(theirs.steps) == len(ours.steps) == 2
    assert "trl" in theirs.steps[0]["versions"]
    assert ours.steps[0]["digest"] != ours.steps[1]["digest"]
